"""Farthest-point clustering that also selects the number of clusters."""

import numpy as np
from jaxtyping import Float

from pcmeta.abstraction.partitions import Partition, labels_to_partition

MAX_CLUSTER_COUNT = 256


def find_clusters(points: Float[np.ndarray, "states coordinates"], resolution: float) -> Partition:
    """Cluster by farthest-first traversal, cut where the covering radius shrinks the most.

    While some cluster has no center, the covering radius is a distance between clusters. Once each
    has a center, it drops to the spread within a cluster. Time and memory are linear in the number
    of points.

    Args:
        points: The points to cluster.
        resolution: Distances below this fraction of the largest point's norm count as zero.

    Returns:
        Each point's cluster index, in order of first appearance. There are at most
        `MAX_CLUSTER_COUNT` clusters.
    """
    scale = np.linalg.norm(points, axis=1).max() or 1.0
    nearest_distance = np.full(len(points), np.inf)
    labels = best_labels = np.zeros(len(points), int)
    radius, best_ratio = scale, 0.0
    for center_index in range(MAX_CLUSTER_COUNT):
        distance = np.linalg.norm(points - points[nearest_distance.argmax()], axis=1)
        labels = np.where(distance < nearest_distance, center_index, labels)
        nearest_distance = np.minimum(nearest_distance, distance)
        previous_radius, radius = radius, max(nearest_distance.max(), resolution * scale)
        if previous_radius / radius > best_ratio:
            best_ratio, best_labels = previous_radius / radius, labels
        if radius <= best_ratio * resolution * scale:
            break  # No later ratio can exceed `best_ratio`.
    return labels_to_partition(best_labels)
