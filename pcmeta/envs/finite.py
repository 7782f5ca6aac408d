"""An environment that simulates any finite POMDP."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.environment import EnvState
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy import sparse

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.base import Environment, StepResult
from pcmeta.pomdp.model import POMDP


@struct.dataclass
class FiniteState(EnvState):
    """The step count `time`, and `hidden_state`, the index of the POMDP's state."""

    time: Array
    hidden_state: Array


class _SparseSampler(NamedTuple):
    """Categorical distributions in CSR form. Sampling a row is logarithmic in its nonzeros.

    Attributes:
        row_starts: The index of each row's first entry, and then the number of entries.
        cumulative: Each entry's cumulative probability within its row.
        columns: Each entry's column.
    """

    row_starts: Int[np.ndarray, " rows+1"]
    cumulative: Float[np.ndarray, " entries"]
    columns: Int[np.ndarray, " entries"]

    @classmethod
    def from_distributions(cls, distributions: sparse.coo_array) -> Self:
        """Build a sampler over the last axis of `distributions`. The other axes become rows."""
        rows = distributions.reshape(-1, distributions.shape[-1]).tocsr()
        running_sums = np.append(0, rows.data.cumsum())
        boundary_sums, entry_counts = running_sums[rows.indptr], np.diff(rows.indptr)
        sums_within_row = running_sums[1:] - boundary_sums[:-1].repeat(entry_counts)
        cumulative = sums_within_row / np.diff(boundary_sums).repeat(entry_counts)
        return cls(rows.indptr, cumulative.astype(np.float32), rows.indices.astype(np.int32))

    def sample_row(self, row: Array | int, noise: Array) -> tuple[Array, Array]:
        """Return the column at quantile `noise` of `row`, and its entry index, by binary search."""
        entry = _take_clipped(self.row_starts, row)
        last_entry = _take_clipped(self.row_starts[1:] - 1, row)
        search_depth = int(np.diff(self.row_starts).max() - 1).bit_length()
        for stride in 2 ** np.arange(search_depth, dtype=np.int32)[::-1]:
            candidate = jnp.minimum(entry + stride - 1, last_entry)
            entry += stride * (_take_clipped(self.cumulative, candidate) <= noise)
        return _take_clipped(self.columns, entry), entry


class _SamplingTables(NamedTuple):
    """A POMDP's tables in the form that a step reads.

    Attributes:
        start: The initial state distribution, as one row.
        transitions: T, with a row for each action and state.
        observations: O, with a row for each action and next state.
        rewards: The reward of each outcome: a pair of an entry of T and an entry of O.
        outcome_offsets: For each entry of T, what to add to an entry of O to get the outcome index.
    """

    start: _SparseSampler
    transitions: _SparseSampler
    observations: _SparseSampler
    rewards: Float[np.ndarray, " outcomes"]
    outcome_offsets: Int[np.ndarray, " entries"]

    @classmethod
    def from_model(cls, model: POMDP) -> Self:
        observations = _SparseSampler.from_distributions(model.observations)
        action, _, next_state = model.transitions.coords
        observation_rows = action * len(model.start) + next_state
        counts = np.diff(observations.row_starts)[observation_rows]
        _, rewards = model.list_outcomes()
        return cls(
            start=_SparseSampler.from_distributions(sparse.coo_array(model.start)),
            transitions=_SparseSampler.from_distributions(model.transitions),
            observations=observations,
            rewards=rewards.astype(np.float32),
            outcome_offsets=counts.cumsum() - counts - observations.row_starts[observation_rows],
        )


@dataclass(frozen=True)
class FiniteEnvironment(Environment):
    """A finite POMDP. Observations are one-hot, and all zeros at the start of an episode.

    Observations are empty arrays if they carry no information beyond the action and the reward.

    Attributes:
        model: The POMDP.
        digest: The model's digest, by which environments are compared and hashed.
    """

    model: POMDP = field(compare=False)
    digest: str
    observation_size: int = 0
    binary_rewards: bool = False
    can_end_early: bool = False

    has_first_observation = False

    @classmethod
    def from_model(cls, model: POMDP) -> Self:
        """Return the environment that simulates `model`."""
        dynamics = model.dynamics()
        # An observation is informative if it separates two outcomes that are otherwise equal.
        signals = [
            (action, dynamics.reward[action, outcome], dynamics.is_terminal[action, outcome])
            for action, outcome in np.argwhere(dynamics.is_possible)
        ]
        is_informative = len(set(signals)) < len(signals)
        return cls(
            model,
            model.digest,
            observation_size=model.observations.shape[-1] if is_informative else 0,
            binary_rewards=bool(np.isin(dynamics.reward, (0, 1)).all()),
            can_end_early=bool(dynamics.is_terminal[dynamics.is_possible].any()),
        )

    @property
    def actions(self) -> DiscreteActions:
        return DiscreteActions(self.model.transitions.shape[0])

    @cached_property
    def _tables(self) -> _SamplingTables:
        return _SamplingTables.from_model(self.model)

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, FiniteState]:
        noise = jax.random.uniform(key, dtype=jnp.float32)
        hidden_state, _ = self._tables.start.sample_row(0, noise)
        observation = jnp.zeros(self.observation_size, jnp.float32)
        return observation, FiniteState(jnp.int32(0), hidden_state)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, (*shape, 2), jnp.float32)

    def step_with_noise(self, noise: Array, state: FiniteState, action: Array) -> StepResult:
        tables, first_row = self._tables, jnp.int32(action) * len(self.model.start)
        hidden_state, transition_entry = tables.transitions.sample_row(
            first_row + state.hidden_state, noise[0]
        )
        observation_index, observation_entry = tables.observations.sample_row(
            first_row + hidden_state, noise[1]
        )
        outcome_index = _take_clipped(tables.outcome_offsets, transition_entry) + observation_entry
        reward = _take_clipped(tables.rewards, outcome_index)
        terminated = self.can_end_early and jnp.asarray(self.model.terminal)[hidden_state]
        observation = jnp.float32(jnp.arange(self.observation_size) == observation_index)
        next_state = FiniteState(state.time + 1, hidden_state)
        return StepResult(observation, next_state, reward, terminated)


def _take_clipped(table: np.ndarray, index: Array | int) -> Array:
    return jnp.take(table, index, mode="clip")
