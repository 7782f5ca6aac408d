"""The checkpoints of a block of seeds. They hold NumPy arrays, so they load on any device."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from pcmeta.agents.scales import InputScales
from pcmeta.backend import hosts
from pcmeta.config.run_config import Condition
from pcmeta.errors import HostLostError, PcmetaError, check_input
from pcmeta.storage.checkpoint_directories import (
    delete_checkpoint,
    delete_temporary_directories,
    list_checkpoints,
)
from pcmeta.storage.checkpoint_errors import describe_error
from pcmeta.storage.curves import CurveColumns, build_curve_table
from pcmeta.storage.migrations import FORMAT_VERSION, check_format_version
from pcmeta.storage.migrations.checkpoints import migrate_checkpoint
from pcmeta.storage.named_trees import flatten_by_path, unflatten_like
from pcmeta.storage.orbax_io import restore_tree, save_tree
from pcmeta.training.trainer import Weights
from pcmeta.utils.pytrees import index_tree
from pcmeta.utils.reference_returns import ReferenceReturns

_LARGE_KEYS = ("params", "scales", "kept", "resume")  # which tables do not need


class SeedArrays(NamedTuple):
    """The arrays of a checkpoint whose first axis is the seed.

    Attributes:
        weights: The current weights.
        curve: The evaluations so far.
        weight_snapshots: Earlier weights, stacked along a second axis, or None if there are none.
        resume_state: The rest of the training state, or None before and after training.
    """

    weights: Weights
    curve: CurveColumns
    weight_snapshots: Weights | None
    resume_state: PyTree


class Checkpoint(NamedTuple):
    """The state of several seeds after the same number of updates.

    Attributes:
        updates: That number.
        evaluation_updates: The update count at each evaluation of the curve.
        snapshot_updates: The update count at each weight snapshot.
        reference_returns: The task's, so that tables need neither the task nor its planner.
        seed_arrays: The arrays of each seed.
    """

    updates: int
    evaluation_updates: np.ndarray
    snapshot_updates: list[int]
    reference_returns: ReferenceReturns
    seed_arrays: SeedArrays

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Invert `to_tree`, but leave the resume state keyed by path. Weights may be absent."""
        curve = dict(tree["curve"])
        evaluation_updates = curve.pop("updates")
        snapshots = tree.get("kept")
        seed_arrays = SeedArrays(
            weights=_weights_from_tree(tree),
            curve=curve,
            weight_snapshots=snapshots and _weights_from_tree(snapshots),
            resume_state=tree.get("resume"),
        )
        if "rows" in tree:
            seed_arrays = index_tree(seed_arrays, tree["rows"])
        return cls(
            updates=tree["updates"],
            evaluation_updates=evaluation_updates,
            snapshot_updates=snapshots["updates"].tolist() if snapshots else [],
            reference_returns=ReferenceReturns(**tree["reference_returns"]),
            seed_arrays=seed_arrays,
        )

    def to_tree(self) -> dict[str, Any]:
        """Return the tree that is saved, whose layout docs/runs.md describes."""
        weights, curve, snapshots, resume_state = self.seed_arrays
        snapshot_updates = np.array(self.snapshot_updates)
        return _weights_to_tree(weights) | {
            "format_version": FORMAT_VERSION,
            "updates": self.updates,
            "curve": curve | {"updates": self.evaluation_updates},
            "kept": snapshots and _weights_to_tree(snapshots) | {"updates": snapshot_updates},
            "reference_returns": self.reference_returns._asdict(),
            "resume": flatten_by_path(resume_state) or None,
        }

    def select_seeds(self, index: slice | np.ndarray) -> Self:
        """Return the checkpoint of the seeds at `index`."""
        return self._replace(seed_arrays=index_tree(self.seed_arrays, index))

    def select_last_evaluation(self) -> Self:
        """Return the checkpoint with only the last evaluation of its curve."""
        curve = index_tree(self.seed_arrays.curve, np.s_[:, -1:])
        return self._replace(
            evaluation_updates=self.evaluation_updates[-1:],
            seed_arrays=self.seed_arrays._replace(curve=curve),
        )

    def to_curve_table(
        self, condition: Condition, seeds: np.ndarray, diagnostic_names: Sequence[str]
    ) -> pd.DataFrame:
        """Return the evaluations as rows of curves.csv. `build_curve_table` has the arguments."""
        return build_curve_table(
            condition,
            seeds,
            self.evaluation_updates,
            self.seed_arrays.curve,
            self.reference_returns,
            diagnostic_names,
        )


class CheckpointStore:
    """A directory with the first and the latest checkpoint, each named by its update count.

    Args:
        path: The directory, which need not exist.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cache: dict[int, Checkpoint] = {}
        self._cached_evaluations: Checkpoint | None = None

    def get_latest_updates(self) -> int | None:
        """Return the update count of the latest checkpoint, or None if there is none."""
        return max(list_checkpoints(self.path), default=None)

    def save(self, checkpoint: Checkpoint, seed_count: int) -> None:
        """Save `checkpoint`, and then delete the previous one. All processes must call this.

        Args:
            checkpoint: The checkpoint of this process's seeds.
            seed_count: The number of seeds of all processes.

        Raises:
            PcmetaError: If the save fails. With several processes it is a `HostLostError`.
        """
        path = self.path / str(checkpoint.updates)
        is_distributed = jax.process_count() > 1
        tree = _make_global_tree(checkpoint, seed_count) if is_distributed else checkpoint.to_tree()
        hosts.run_on_primary(self.delete_old_checkpoints)
        try:
            save_tree(path, tree)
        except Exception as error:  # Orbax and TensorStore raise many types
            message = f"could not save {path}: {describe_error(error)}"
            if is_distributed:  # the other processes wait inside Orbax until this one exits
                raise HostLostError(message) from error
            self.delete_old_checkpoints()
            raise PcmetaError(message) from error
        hosts.run_on_primary(self.delete_old_checkpoints)
        is_final = checkpoint.updates > 0 and checkpoint.seed_arrays.resume_state is None
        if is_final and not is_distributed:  # the tables are built from it next
            self._cache = {checkpoint.updates: checkpoint}

    def load(self, updates: int, skip_keys: Collection[str] = ()) -> Checkpoint:
        """Load the checkpoint at `updates`, without its resume state or the saved `skip_keys`."""
        return Checkpoint.from_tree(self._load_tree(updates, skip_keys) | {"resume": None})

    def load_for_resume(
        self, updates: int, seed_slice: slice, initial_resume_state: PyTree
    ) -> SeedArrays:
        """Load the arrays that continue the training of some seeds.

        Args:
            updates: The update count of the checkpoint.
            seed_slice: The indices of those seeds in the checkpoint.
            initial_resume_state: Their resume state before the first update. It gives the tree
                structure, and is returned if the checkpoint has no resume state.

        Raises:
            PcmetaError: If the saved resume state has other paths or shapes.
        """
        tree = self._load_tree(updates, resume_template=flatten_by_path(initial_resume_state))
        arrays = Checkpoint.from_tree(tree).select_seeds(seed_slice).seed_arrays
        if not arrays.resume_state:
            return arrays._replace(resume_state=initial_resume_state)
        try:
            resume_state = unflatten_like(initial_resume_state, arrays.resume_state)
        except PcmetaError as error:
            raise PcmetaError(f"cannot resume from {self.path}: {error}") from error
        return arrays._replace(resume_state=resume_state)

    def load_cached(self, first: bool = False) -> Checkpoint:
        """Return the latest checkpoint, or with `first` the untrained one. Each is loaded once."""
        latest_updates = self.get_latest_updates() or 0
        updates = 0 if first else latest_updates
        if updates not in self._cache:
            for stale_updates in self._cache.keys() - {0, latest_updates}:
                self._cache.pop(stale_updates, None)
            self._cache[updates] = self.load(updates)
        return self._cache[updates]

    def load_evaluations(self) -> Checkpoint:
        """Return the latest checkpoint without loading its weights, which may be far larger."""
        updates = self.get_latest_updates() or 0
        if updates in self._cache:
            return self._cache[updates]
        if self._cached_evaluations is None or self._cached_evaluations.updates != updates:
            self._cached_evaluations = self.load(updates, skip_keys=_LARGE_KEYS)
        return self._cached_evaluations

    def list_weight_updates(self) -> list[int]:
        """Return the update counts at which weights were saved, in ascending order."""
        latest = self.load_cached()
        return sorted({0, *latest.snapshot_updates, latest.updates})

    def load_weights(self, updates: int | None = None) -> Weights:
        """Return all seeds' weights after `updates` updates, or by default the latest."""
        checkpoint = self.load_cached(first=updates == 0)
        if updates is None or updates == checkpoint.updates:
            return checkpoint.seed_arrays.weights
        if updates not in checkpoint.snapshot_updates:
            available = ", ".join(map(str, self.list_weight_updates()))
            raise PcmetaError(
                f"{self.path} has the weights after {available} updates, not after {updates}"
            )
        snapshot_index = checkpoint.snapshot_updates.index(updates)
        return index_tree(checkpoint.seed_arrays.weight_snapshots, np.s_[:, snapshot_index])

    def delete_old_checkpoints(self) -> None:
        """Delete all checkpoints but the first and the latest, and any incomplete ones."""
        delete_temporary_directories(self.path)
        for updates in list_checkpoints(self.path)[:-1]:
            if updates > 0:
                delete_checkpoint(self.path / str(updates))

    def delete_checkpoints(self) -> None:
        """Delete all checkpoints, the latest first, so that training can resume at any point."""
        delete_temporary_directories(self.path)
        for updates in reversed(list_checkpoints(self.path)):
            delete_checkpoint(self.path / str(updates))

    def _load_tree(
        self,
        updates: int,
        skip_keys: Collection[str] = (),
        resume_template: dict[str, np.ndarray] | None = None,
    ) -> dict[str, Any]:
        """Restore a checkpoint's tree, and migrate it to the current format."""
        path = self.path / str(updates)
        tree = restore_tree(path, skip_keys)
        missing_keys = sorted({"curve", "updates"} - tree.keys())
        check_input(
            not missing_keys, f"{path} is damaged: it has no {' and no '.join(missing_keys)}"
        )
        tree = migrate_checkpoint(tree, resume_template)
        check_format_version(tree["format_version"], path)
        return tree


def _weights_to_tree(weights: Weights) -> dict[str, Any]:
    params, scales = weights
    return {"params": params, "scales": scales and scales._asdict()}


def _weights_from_tree(tree: dict[str, Any]) -> Weights:
    scales = tree.get("scales")
    return Weights(tree.get("params", {}), scales and InputScales(**scales))


def _make_global_tree(local_checkpoint: Checkpoint, seed_count: int) -> dict[str, Any]:
    """Return the tree of all processes' seeds, of which each process writes only its own shard.

    JAX needs shards of equal size, so a smaller one is padded with copies of its last seed. The
    tree's `rows` are the indices of the seeds that are not padding.
    """
    shard_sizes = np.array(
        [shard.stop - shard.start for shard in hosts.get_seed_slices(seed_count)]
    )
    shard_indices = np.arange(shard_sizes.max())
    padded_indices = np.minimum(shard_indices, shard_sizes[jax.process_index()] - 1)
    padded_arrays = index_tree(local_checkpoint.seed_arrays, padded_indices)
    global_arrays = jax.tree.map(hosts.make_global_array, padded_arrays)
    unpadded_indices = np.flatnonzero(shard_indices < shard_sizes[:, None])
    tree = local_checkpoint._replace(seed_arrays=global_arrays).to_tree()
    return tree | {"rows": unpadded_indices}
