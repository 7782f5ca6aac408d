"""The episodes along which agents' states are compared, split into train and test sets."""

import jax
import numpy as np
from jaxtyping import Array, PyTree

from pcmeta.agents.bayes import BayesAgent
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.bayes.finite_blocks import BlockBayes
from pcmeta.protocols import History
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

TRAIN_EPISODE_COUNT = 500
TEST_EPISODE_COUNT = 300
TOTAL_EPISODE_COUNT = TRAIN_EPISODE_COUNT + TEST_EPISODE_COUNT
PLOTTED_EPISODE_COUNT = 60  # test episodes whose states are kept for figures
# For each kind of history, the ε of the ε-greedy Bayes policy that samples it.
HISTORY_EPSILONS = {"bayes": 0.0, "exploring": 0.3}
_MIN_PADDED_LENGTH = 32


def select_bayes_view(task: Task, epsilon: float) -> str:
    """Return the Bayes agent's view that is sufficient on `epsilon`-greedy histories of `task`.

    In general the "paper" view is sufficient only along optimal actions, and other histories take
    the full belief. That of a `BlockBayes` is always sufficient, and much smaller than its belief.
    """
    return "full" if epsilon and not isinstance(task.bayes, BlockBayes) else "paper"


def get_bayes_view_size(task: Task, view_name: str) -> int:
    """Return the length of the vectors in the view `view_name` of the Bayes agent of `task`."""
    agent = task.bayes_agent()
    state = jax.eval_shape(agent.initial_state, np.zeros(task.observation_size, np.float32))
    return jax.eval_shape(agent.views()[view_name].read, state).size


def sample_histories(shared: tuple[Task, BayesAgent], seed: Array) -> History:
    """Sample the train and test episodes of one seed. The signature is that of `Executor.map`.

    Args:
        shared: The task, and the agent that acts in it.
        seed: The seed of the episodes.
    """
    task, agent = shared
    return task.play(agent, derive_key(seed, Stream.ANALYSIS, 0), TOTAL_EPISODE_COUNT)[0]


@jax.jit
def split_train_test(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Split `tree`, whose leaves are [time, episodes, ...], into train and test episodes."""
    train = index_tree(tree, np.s_[:, :TRAIN_EPISODE_COUNT])
    test = index_tree(tree, np.s_[:, TRAIN_EPISODE_COUNT:])
    return train, test


def compute_padded_lengths(histories: History) -> np.ndarray:
    """Return each seed's longest episode length, rounded up to a power of two or to the horizon.

    Rounding limits the number of shapes to compile.

    Args:
        histories: Histories with a leading seed axis.
    """
    seed_count, horizon, _ = histories.steps.reward.shape
    if histories.ended is None:
        return np.full(seed_count, horizon)
    max_lengths = 1 + (~histories.ended).sum(1).max(1)
    padded_lengths = 2 ** np.ceil(np.log2(np.maximum(max_lengths, _MIN_PADDED_LENGTH)))
    return np.minimum(padded_lengths, horizon).astype(int)


def truncate_histories(histories: History, step_count: int) -> History:
    """Return the first `step_count` steps of `histories`, which have a leading seed axis."""
    steps, ended = index_tree((histories.steps, histories.ended), np.s_[:, :step_count])
    return History(histories.first_observation, steps, ended)


def compute_train_test_overlap(history: History) -> float:
    """Return the fraction of the test episodes of `history` that are also train episodes."""
    steps = np.dstack(history.steps)
    if history.ended is not None:
        steps[1:][history.ended[:-1]] = 0
    episode_count = len(history.first_observation)
    rows = np.hstack([history.first_observation, steps.swapaxes(0, 1).reshape(episode_count, -1)])
    train_keys = {row.tobytes() for row in rows[:TRAIN_EPISODE_COUNT]}
    return float(np.mean([row.tobytes() in train_keys for row in rows[TRAIN_EPISODE_COUNT:]]))
