"""The Bayes reference of a repeated finite POMDP, which is itself a larger finite POMDP.

A state of that *product* model also holds the start state, the episode and the step within it. Its
observations are the original ones, and then a copy of each for the last step of an episode.
"""

import collections
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float
from scipy import sparse

from pcmeta.bayes.finite import FiniteBayes
from pcmeta.bayes.finite_blocks import BlockBayes
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.envs.repeated import RepeatedEnvironment
from pcmeta.pomdp.model import POMDP
from pcmeta.protocols import Experience, State

MAX_PRODUCT_STATES = 2000
_MAX_PRODUCT_OUTCOMES = 200_000


class _ProductState(NamedTuple):
    """The original `state` after `step_count` steps of an episode that began in `start`."""

    start: int
    episode_index: int
    step_count: int
    state: int


def can_plan_repeated_pomdp(env: RepeatedEnvironment) -> bool:
    """Return whether `env` repeats a finite POMDP, and has a small and exact product model."""
    inner = env.inner
    if not isinstance(inner, FiniteEnvironment):
        return False
    # Observations are omitted if the action, the reward and termination imply them. The flag does
    # not show a termination at the step limit, so the product's observations could reveal more.
    if inner.can_end_early and not inner.observation_size:
        return False
    copy_count = np.count_nonzero(inner.model.start) * env.episode_count * env.episode_length
    if copy_count * len(inner.model.start) > MAX_PRODUCT_STATES:
        return False
    _, rewards = inner.model.list_outcomes()
    return bool(copy_count * len(rewards) <= _MAX_PRODUCT_OUTCOMES)


class RepeatedFiniteBayes(struct.PyTreeNode):
    """The reference of the product model, with the observations of a `RepeatedEnvironment`.

    Attributes:
        inner: The product model's reference, to which all other attributes are forwarded.
        observation_vectors: The environment's observation, for each of the product model's.
    """

    inner: FiniteBayes | BlockBayes
    observation_vectors: Float[np.ndarray, "observations features"]

    @classmethod
    def plan(cls, horizon: int, gamma: float, env: RepeatedEnvironment) -> Self:
        """Plan `env` for at most `horizon` steps over all of its episodes, at discount `gamma`."""
        assert isinstance(env.inner, FiniteEnvironment)
        observation_count = env.inner.model.observations.shape[-1]
        one_hot = np.eye(observation_count, env.inner.observation_size)
        flags = np.arange(2).repeat(observation_count)
        vectors = np.float32(np.column_stack([np.vstack([one_hot, one_hot]), flags]))
        product = build_product_model(env.inner.model, env.episode_length, env.episode_count)
        inner = FiniteBayes.plan(horizon, gamma, product)
        return cls(inner.replace(observation_size=len(vectors)), vectors)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def update(self, state: State, experience: Experience) -> State:
        is_match = jnp.all(experience.observation == self.observation_vectors, 1)
        return self.inner.update(state, experience._replace(observation=jnp.float32(is_match)))

    def outcomes(self, belief: State, action: Array) -> tuple[Array, Experience]:
        probabilities, experiences = self.inner.outcomes(belief, action)
        observations = jnp.asarray(self.observation_vectors)[experiences.observation.argmax(1)]
        return probabilities, experiences._replace(observation=observations)


def build_product_model(model: POMDP, episode_length: int, episode_count: int) -> POMDP:
    """Return the POMDP of `episode_count` episodes of `model`, which share their start state.

    Args:
        model: The POMDP of one episode.
        episode_length: The maximum number of steps in each episode.
        episode_count: The number of episodes.

    Returns:
        A model of the reachable states, which terminates when the last episode ends.
    """
    action_count, _, observation_count = model.observations.shape
    outcomes_by_state = _group_outcomes(model)

    def is_episode_end(node: _ProductState) -> bool:
        is_terminal = model.terminal is not None and model.terminal[node.state]
        return node.step_count == episode_length or (node.step_count > 0 and bool(is_terminal))

    def is_last_episode_end(node: _ProductState) -> bool:
        return is_episode_end(node) and node.episode_index == episode_count - 1

    starts = np.flatnonzero(model.start).tolist()
    nodes = [_ProductState(start, 0, 0, start) for start in starts]
    indices = {node: index for index, node in enumerate(nodes)}
    transitions: dict[tuple[int, ...], float] = {}
    rewards: dict[tuple[int, ...], float] = {}
    for index, node in enumerate(nodes):  # the list grows during this breadth-first search
        if is_last_episode_end(node):
            transitions |= {(action, index, index): 1.0 for action in range(action_count)}
            continue
        if is_episode_end(node):
            node = _ProductState(node.start, node.episode_index + 1, 0, node.start)
        for outcome in outcomes_by_state[node.state]:
            successor = node._replace(step_count=node.step_count + 1, state=outcome.next_state)
            if successor not in indices:
                indices[successor] = len(nodes)
                nodes.append(successor)
            key = outcome.action, index, indices[successor]
            transitions[key] = transitions.get(key, 0.0) + outcome.probability
            observation = outcome.observation + observation_count * is_episode_end(successor)
            rewards[*key, observation] = outcome.reward

    observations = model.observations.toarray()[:, [node.state for node in nodes]]
    is_end = np.array([is_episode_end(node) for node in nodes])[:, None]
    shape = action_count, len(nodes), len(nodes)
    return POMDP(
        transitions=_make_sparse_array(transitions, shape),
        observations=np.concatenate([observations * ~is_end, observations * is_end], -1),
        rewards=_make_sparse_array(rewards, (*shape, 2 * observation_count)),
        start=np.pad(model.start[starts], (0, len(nodes) - len(starts))),
        discount=model.discount,
        terminal=np.array([is_last_episode_end(node) for node in nodes]),
    )


class _Outcome(NamedTuple):
    action: int
    next_state: int
    observation: int
    probability: float
    reward: float


def _group_outcomes(model: POMDP) -> dict[int, list[_Outcome]]:
    """Return the outcomes of all actions in `model`, by the state in which they are taken."""
    outcomes, rewards = model.list_outcomes()
    columns = outcomes.action, outcomes.next_state, outcomes.observation, outcomes.probability
    rows = zip(*(column.tolist() for column in (outcomes.state, *columns, rewards)), strict=True)
    outcomes_by_state = collections.defaultdict(list)
    for state, *fields in rows:
        outcomes_by_state[state].append(_Outcome(*fields))
    return outcomes_by_state


def _make_sparse_array(entries: dict[Any, float], shape: tuple[int, ...]) -> sparse.coo_array:
    return sparse.coo_array((list(entries.values()), tuple(np.array(list(entries)).T)), shape)
