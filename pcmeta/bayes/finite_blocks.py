"""The Bayes reference of a large finite POMDP whose beliefs each lie in one block of states.

The cost of a step depends on the size of a block, and not on the number of states.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.bayes.finite_base import (
    COSTLY_VECTOR_ENTRIES,
    FiniteReference,
    match_signals,
    normalize_vector,
)
from pcmeta.pomdp.block_planning import BlockPlan
from pcmeta.pomdp.blocks import PADDING, StateBlocks
from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.protocols import Experience, StepIndex, Vector, View
from pcmeta.utils.pytrees import index_tree, select_tree

_UNROLLED_SLOT_COUNT = 8


class BlockBelief(NamedTuple):
    """The index of a `block`, and the `probabilities` of its states."""

    block: Any  # an integer scalar
    probabilities: Any  # [slots]


class _BlockDynamics(NamedTuple):
    """The model, with the leading axes (block, action).

    Each pair lists its own possible signals and its own non-zeros of the kernel, padded with zeros.

    Attributes:
        source_slot: Each entry's state, as a slot of the block.
        target: Each entry's signal × slots + the slot of its next state.
        probability: Each entry's P(z, s′ | s, a).
        next_block: The block after each signal. It is arbitrary after a terminal signal.
        observation: The observation of each signal.
        reward: The reward of each signal.
        is_terminal: Whether each signal ends the episode. It is true for padding.
        expected_reward: r(s, a), by slot.
    """

    source_slot: Any
    target: Any
    probability: Any
    next_block: Any
    observation: Any
    reward: Any
    is_terminal: Any
    expected_reward: Any

    @classmethod
    def from_dynamics(cls, dynamics: Dynamics, blocks: StateBlocks) -> Self:
        reachable_states = np.flatnonzero(blocks.state_block != PADDING)
        entries = dynamics.kernel[reachable_states].tocoo()
        state, next_state = reachable_states[entries.row], dynamics.next_state[entries.col]
        block, action = blocks.state_block[state], dynamics.action[entries.col]
        branch, pair = dynamics.branch[entries.col], block * dynamics.action_count + action
        entry = _rank_within_groups(pair, np.arange(len(pair)))
        signal = _rank_within_groups(pair, branch)

        def tabulate_by_block(
            index: np.ndarray, values: np.ndarray, padding: float = 0
        ) -> np.ndarray:
            shape = len(blocks.states), dynamics.action_count, index.max() + 1
            table = np.full(shape, padding, np.int32 if values.dtype.kind == "i" else values.dtype)
            table[block, action, index] = values
            return table

        return cls(
            source_slot=tabulate_by_block(entry, blocks.state_slot[state]),
            target=tabulate_by_block(
                entry, signal * blocks.block_size + blocks.state_slot[next_state]
            ),
            probability=tabulate_by_block(entry, entries.data),
            next_block=tabulate_by_block(signal, np.maximum(blocks.state_block[next_state], 0)),
            observation=tabulate_by_block(signal, dynamics.observation.take(branch)),
            reward=tabulate_by_block(signal, dynamics.reward.take(branch)),
            is_terminal=tabulate_by_block(signal, dynamics.is_terminal.take(branch), padding=True),
            expected_reward=dynamics.expected_reward[:, blocks.states].swapaxes(0, 1).copy(),
        )

    def compute_joint_probabilities(
        self, probabilities: Float[Array, " slots"]
    ) -> Float[Array, "signals slots"]:
        """Return P(z, s′ | b, a) for one (block, action), where b has the given `probabilities`."""
        terms = probabilities[self.source_slot] * self.probability
        joint = jnp.zeros_like(terms, shape=len(self.reward) * len(probabilities))
        return joint.at[self.target].add(terms).reshape(len(self.reward), -1)


class BlockBayes(FiniteReference):
    """The Bayes reference of a `FiniteEnvironment`, whose belief is a `BlockBelief`.

    Attributes:
        dynamics: The model.
        start: The initial belief.
        vectors: The alpha vectors of a `BlockPlan`.
        states: Each block's states, followed by `PADDING`.
        color: Each block's colour.
        block_by_color: The block of each colour at each timestep, or `PADDING` if it has none.
        state_count: The number of states of the model.
    """

    dynamics: _BlockDynamics
    start: BlockBelief
    vectors: Float[np.ndarray, "time+1 colors slots vectors"]
    states: Int[np.ndarray, "blocks slots"]
    color: Int[np.ndarray, " blocks"]
    block_by_color: Int[np.ndarray, "time colors"]
    state_count: int = struct.field(pytree_node=False)

    @classmethod
    def from_plan(
        cls, plan: BlockPlan, dynamics: Dynamics, start: np.ndarray, **shared_fields: Any
    ) -> Self:
        """Wrap the `plan` of `dynamics` and `start`. `shared_fields` are `FiniteReference`'s."""
        blocks = plan.blocks
        start_block = blocks.state_block[start.argmax()]
        start_states = blocks.states[start_block]
        steps, reachable_blocks = blocks.is_reachable.nonzero()
        block_by_color = np.full((len(blocks.is_reachable), blocks.color_count), PADDING, np.int32)
        block_by_color[steps, blocks.color[reachable_blocks]] = reachable_blocks
        return cls(
            dynamics=_BlockDynamics.from_dynamics(dynamics, blocks),
            start=BlockBelief(
                np.int32(start_block), start[start_states] * (start_states != PADDING)
            ),
            vectors=plan.vectors,
            states=np.int32(blocks.states),
            color=np.int32(blocks.color),
            block_by_color=block_by_color,
            state_count=len(start),
            **shared_fields,
        )

    @property
    def has_costly_gaps(self) -> bool:
        """Whether `gaps` costs so much more than a step that evaluation should sum rewards."""
        return self.dynamics.reward[0].size * self.vectors[0, 0].size > COSTLY_VECTOR_ENTRIES

    def initial_state(self, observation: Array) -> BlockBelief:
        return jax.tree.map(jnp.asarray, self.start)

    def update(self, state: BlockBelief, experience: Experience) -> BlockBelief:
        """Apply Bayes' rule, given no termination. An impossible step leaves `state` unchanged."""
        dynamics = self._get_dynamics(state.block, experience.action)
        is_match = match_signals(dynamics.reward, dynamics.observation, experience)
        is_match &= ~dynamics.is_terminal
        signal = is_match.argmax()
        joint = dynamics.compute_joint_probabilities(state.probabilities)[signal] * is_match.any()
        posterior = BlockBelief(dynamics.next_block[signal], joint / joint.sum())
        return select_tree(joint.sum() > 0, posterior, state)

    def expected_rewards(self, belief: BlockBelief) -> Array:
        return jnp.sum(self._get_dynamics(belief.block).expected_reward * belief.probabilities, -1)

    def gaps(self, belief: BlockBelief, step: StepIndex) -> Array:
        """Return V_t(b) − r(b, a) − γ E V_{t+1}(b′), for b = `belief` and t = `step`."""
        dynamics = self._get_dynamics(belief.block)
        joint = jax.vmap(_BlockDynamics.compute_joint_probabilities, (0, None))(
            dynamics, belief.probabilities
        )
        # V is positively homogeneous, so V of the unnormalised b′ includes the factor P(z | b, a).
        branch_values = self.belief_value(BlockBelief(dynamics.next_block, joint), step + 1)
        next_values = jnp.sum(branch_values, -1, where=~dynamics.is_terminal)
        action_values = self.expected_rewards(belief) + self.gamma * next_values
        return self.merge_tied_gaps(self.belief_value(belief, step) - action_values)

    def belief_value(self, belief: BlockBelief, step: StepIndex) -> Array:
        """Return V_t(b), for t = `step`. `belief` may have leading axes, and be unnormalised."""
        vectors, color = jnp.asarray(self.vectors)[step], jnp.asarray(self.color)[belief.block]

        def add_slot(values: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
            slot_vectors, probability = inputs
            return values + probability[..., None] * slot_vectors[color], None

        # A product would first copy each belief's vectors, and take four times as long on a CPU.
        slots = vectors.swapaxes(0, 1), jnp.moveaxis(belief.probabilities, -1, 0)
        zeros = jnp.zeros((*color.shape, vectors.shape[-1]), jnp.result_type(*slots))
        return jax.lax.scan(add_slot, zeros, slots, unroll=_UNROLLED_SLOT_COUNT)[0].max(-1)

    def outcomes(self, belief: BlockBelief, action: Array) -> tuple[Array, Experience]:
        """Return one outcome for each signal of `action`, with its probability at `belief`."""
        dynamics = self._get_dynamics(belief.block, action)
        probabilities = dynamics.compute_joint_probabilities(belief.probabilities).sum(-1)
        return probabilities, self.make_experiences(action, dynamics.reward, dynamics.observation)

    def ends(self, belief: BlockBelief, action: Array) -> Array:
        return self._get_dynamics(belief.block, action).is_terminal

    def views(self) -> dict[str, View]:
        """Return `factored`, which with the timestep determines the belief, and the `belief`."""
        return {
            "factored": View(self._read_factored, self._write_factored),
            "belief": View(self._read_dense, self._write_dense),
        }

    def _get_dynamics(self, *index: Array) -> _BlockDynamics:
        return index_tree(jax.tree.map(jnp.asarray, self.dynamics), index)

    def _read_factored(self, belief: BlockBelief) -> Vector:
        """Concatenate the one-hot colour of the block of `belief` and its probabilities."""
        color = jnp.asarray(self.color)[belief.block]
        one_hot = jax.nn.one_hot(color, self.block_by_color.shape[1])
        return jnp.concatenate([one_hot, belief.probabilities])

    def _write_factored(self, vector: Vector, step: StepIndex) -> BlockBelief:
        """Select the block of timestep `step` whose colour has the largest entry in `vector`."""
        candidates = jnp.asarray(self.block_by_color)[step]
        scores, probabilities = jnp.split(vector, [len(candidates)])
        block = candidates[jnp.where(candidates == PADDING, -jnp.inf, scores).argmax()]
        return self._make_belief(jnp.maximum(block, 0), probabilities)

    def _read_dense(self, belief: BlockBelief) -> Vector:
        states = jnp.asarray(self.states)[belief.block]  # padding has probability 0
        zeros = jnp.zeros_like(belief.probabilities, shape=self.state_count)
        return zeros.at[states].add(belief.probabilities)

    def _write_dense(self, vector: Vector, step: StepIndex) -> BlockBelief:
        """Select the block with the most probability in `vector`."""
        probabilities = jnp.maximum(vector, 0)[self.states] * (self.states != PADDING)
        block = jnp.int32(probabilities.sum(-1).argmax())
        return self._make_belief(block, probabilities[block])

    def _make_belief(self, block: Array, weights: Vector) -> BlockBelief:
        is_state = jnp.asarray(self.states)[block] != PADDING
        return BlockBelief(block, normalize_vector(weights, is_state))


def _rank_within_groups(
    groups: Int[np.ndarray, " entries"], keys: Int[np.ndarray, " entries"]
) -> Int[np.ndarray, " entries"]:
    """Return each entry's index among the distinct `keys` that occur with its entry of `groups`."""
    key_count = int(keys.max()) + 1
    distinct, indices = np.unique(groups * key_count + keys, return_inverse=True)
    return indices - np.searchsorted(distinct, groups * key_count)
