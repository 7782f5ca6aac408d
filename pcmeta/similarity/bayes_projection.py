"""The reduction of a large Bayes state to the principal components of the states that occur.

Projecting onto the span of those states preserves their distances, and so the dissimilarities.
Information is lost only if their rank exceeds `MAX_COMPONENT_COUNT`.
"""

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from pcmeta.agents.bayes import BayesAgent
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.evaluation.histories import get_bayes_view_size, select_bayes_view
from pcmeta.similarity.coordinates import PrincipalCoordinates
from pcmeta.similarity.mappers.fast import MAX_WIDTH
from pcmeta.tasks import Task
from pcmeta.utils.pca import compute_leading_axes

MAX_STATE_SIZE = 512  # a Bayes state with more entries is projected
MAX_COMPONENT_COUNT = MAX_WIDTH  # a mapper's predictions cannot have a higher rank
_SAMPLED_STEP_COUNT = 6000
_MIN_EPISODE_COUNT = 4


def needs_projection(task: Task, epsilon: float) -> bool:
    """Return whether the Bayes state on `epsilon`-greedy histories of `task` is too large."""
    return get_bayes_view_size(task, select_bayes_view(task, epsilon)) > MAX_STATE_SIZE


@jax.enable_x64(False)
def fit_bayes_projection(task: Task, epsilon: float) -> PrincipalCoordinates | None:
    """Fit principal axes to the Bayes states of `task`, in `epsilon`-greedy episodes.

    The episodes are sampled for this fit alone, so all seeds and agents get the same axes.

    Returns:
        The projection, or None if the Bayes state is small enough to use as it is.
    """
    if not needs_projection(task, epsilon):
        return None
    view_name = select_bayes_view(task, epsilon)
    states, is_valid = jax.device_get(_sample_states(task, task.bayes_agent(epsilon), view_name))
    points = states[is_valid]
    axes = compute_leading_axes(points, MAX_COMPONENT_COUNT)
    return PrincipalCoordinates(*jax.device_put((points.mean(0), np.float32(axes))))


@jax.jit(static_argnames="view_name")
def _sample_states(
    task: Task, agent: BayesAgent, view_name: str
) -> tuple[Float[Array, "time episodes size"], Bool[Array, "time episodes"]]:
    episode_count = max(_SAMPLED_STEP_COUNT // task.horizon, _MIN_EPISODE_COUNT)
    key, view = derive_key(0, Stream.ANALYSIS, 2), agent.views()[view_name]
    history, states = task.play(agent, key, episode_count, record_fn=view.read)
    return states, history.mask > 0
