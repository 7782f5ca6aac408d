"""Traceable kernels that compress, solve and score one small MDP under a chunk of partitions.

The last axis of each array indexes the partitions of the chunk. The matrices are tiny, so this is
the only axis long enough to vectorize over, and a chunk fits in the cache. A partition with fewer
blocks than the arrays' block axis is padded with zero rows, which do not affect the results.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Policies = Float[Array, "actions states chunk"]
ChunkScores = Float[Array, " chunk"]

_BELLMAN_TOLERANCE = 1e-13  # relative to the largest possible value
# Policy iteration usually takes a few iterations. With a discount very near 1, rounding errors can
# keep it from converging.
_MAX_POLICY_ITERATIONS = 100


class DenseMDP(NamedTuple):
    """The attributes of an `MDP` as a pytree of dense arrays, with rewards scaled into [−1, 1]."""

    transitions: Float[Array, "actions states states"]
    rewards: Float[Array, "actions states"]
    start: Float[Array, " states"]
    discount: Float[Array, ""]
    resolution: Float[Array, ""]


class CompressedMDPs(NamedTuple):
    """The MDP over blocks for each partition of a chunk.

    Attributes:
        membership: Φ, which is 1 where a state is in a block and 0 elsewhere.
        transitions: M_a, the transition matrix between blocks.
        rewards: w_a, the expected reward in each block.
    """

    membership: Float[Array, "states blocks chunk"]
    transitions: Float[Array, "actions blocks blocks chunk"]
    rewards: Float[Array, "actions blocks chunk"]


class SampledEpisodes(NamedTuple):
    """The common random numbers of sampled scoring, shared by all partitions.

    Attributes:
        start: Each episode's first state.
        action: The random action sequences whose rewards are predicted.
        priority: A random permutation of 1..actions at each step, which breaks a policy's ties.
        next_state: The state that would follow each state and action at each step.
    """

    start: Int[Array, " episodes"]
    action: Int[Array, "horizon episodes"]
    priority: Int[Array, "horizon episodes actions"]
    next_state: Int[Array, "horizon episodes actions states"]


class _RewardModel(NamedTuple):
    """The arrays that predict reward sequences. The true MDP has a chunk axis of size 1."""

    transitions: Float[Array, "actions size size #chunk"]
    rewards: Float[Array, "actions size #chunk"]


class _PolicyIterationState(NamedTuple):
    action_values: Float[Array, "actions blocks chunk"]
    bellman_residual: Float[Array, ""]
    iteration: Int[Array, ""] | int


def compress_mdp(
    mdp: DenseMDP, partitions: Int[Array, "states chunk"], block_count: int
) -> CompressedMDPs:
    """Compute M_a = Φ⁺T_aΦ and w_a = Φ⁺r_a, where Φ⁺ averages within a block.

    Args:
        mdp: The MDP, with transitions T and rewards r.
        partitions: Each state's block index under each partition.
        block_count: The size of the block axis; it must exceed every index in `partitions`.
    """
    membership = (partitions[:, None] == jnp.arange(block_count)[:, None]).astype(float)
    averaging = membership / jnp.maximum(membership.sum(0), 1)
    state_to_block = jnp.einsum("ast,tjp->asjp", mdp.transitions, membership)
    return CompressedMDPs(
        membership=membership,
        transitions=_multiply_matrices(averaging.swapaxes(0, 1), state_to_block),
        rewards=jnp.einsum("as,sip->aip", mdp.rewards, averaging),
    )


def compute_optimal_policies(mdp: DenseMDP, compressed: CompressedMDPs) -> Policies:
    """Solve each of `compressed` by policy iteration, and lift its policy to the states of `mdp`.

    Returns:
        π(a | s), [actions, states, chunk], uniform over the optimal actions of the block of s.
    """
    identity = jnp.eye(compressed.rewards.shape[1])[..., None]
    value_scale = 1 / (1 - mdp.discount)

    def make_greedy_policy(action_values: Array, tolerance: Array | float) -> Array:
        is_best = (action_values >= _unrolled_max(action_values) - tolerance).astype(float)
        return is_best / sum(is_best)

    def should_continue(state: _PolicyIterationState) -> Array:
        has_residual = state.bellman_residual > _BELLMAN_TOLERANCE * value_scale
        return has_residual & (state.iteration < _MAX_POLICY_ITERATIONS)

    def improve_policy(state: _PolicyIterationState) -> _PolicyIterationState:
        policy = make_greedy_policy(state.action_values, 0.0)
        policy_transitions = _unrolled_dot(policy[:, :, None], compressed.transitions)
        values = _solve_linear_system(
            identity - mdp.discount * policy_transitions, _unrolled_dot(policy, compressed.rewards)
        )
        action_values = compressed.rewards + mdp.discount * _multiply_matrix_vector(
            compressed.transitions, values
        )
        residual = (_unrolled_max(action_values) - values).max()
        return _PolicyIterationState(action_values, residual, state.iteration + 1)

    initial_state = _PolicyIterationState(jnp.zeros_like(compressed.rewards), jnp.array(jnp.inf), 0)
    action_values = jax.lax.while_loop(should_continue, improve_policy, initial_state).action_values
    block_policy = make_greedy_policy(action_values, mdp.resolution * value_scale)
    return _multiply_matrix_vector(compressed.membership, block_policy)


def compute_expected_return(mdp: DenseMDP, policies: Policies, horizon: int) -> ChunkScores:
    """Compute the expected undiscounted sum of `horizon` rewards of `policies` in `mdp`."""
    policy_transitions = _unrolled_dot(policies[:, :, None], mdp.transitions[..., None])
    rewards = _unrolled_dot(policies, mdp.rewards[..., None])
    return mdp.start @ jax.lax.fori_loop(
        1,
        horizon,
        lambda _, values: rewards + _multiply_matrix_vector(policy_transitions, values),
        rewards,
    )


def compute_squared_error(mdp: DenseMDP, compressed: CompressedMDPs, horizon: int) -> ChunkScores:
    """Compute the mean squared error with which `compressed` predicts the rewards of `mdp`.

    The mean of (u_t(s) − Φû_t(s))² is over start states s, steps t up to `horizon` and all action
    sequences. Here u_t = T_{a_1}…T_{a_{t−1}} r_{a_t}, and û_t is the same product in the compressed
    MDP. Prepending a uniform action maps the moment E[û uᵀ] to mean_a M_a E[û uᵀ] T_aᵀ, and
    likewise E[u uᵀ] and E[û ûᵀ], so the cost is linear in `horizon`.
    """
    action_count = len(mdp.rewards)
    true = _RewardModel(mdp.transitions[..., None], mdp.rewards[..., None])
    predicted = _RewardModel(compressed.transitions, compressed.rewards)

    def sum_moments(left: _RewardModel, right: _RewardModel) -> Array:
        """Return Σ_t E[u_t v_tᵀ], where `left` predicts u and `right` predicts v."""
        one_step = _unrolled_dot(left.rewards[:, :, None], right.rewards[:, None]) / action_count

        def prepend_action(_: int, moment: Array) -> Array:
            by_action = _multiply_matrices(
                _multiply_matrices(left.transitions, moment), right.transitions.swapaxes(1, 2)
            )
            return one_step + sum(by_action) / action_count

        return jax.lax.fori_loop(1, horizon, prepend_action, one_step)

    true_squares = jnp.diagonal(sum_moments(true, true)).T
    predicted_squares = jnp.diagonal(sum_moments(predicted, predicted)).T
    cross_terms = sum_moments(predicted, true).swapaxes(0, 1)
    errors = true_squares + (compressed.membership * (predicted_squares - 2 * cross_terms)).sum(1)
    return jnp.maximum(mdp.start @ errors, 0) / horizon


def estimate_return(mdp: DenseMDP, policies: Policies, samples: SampledEpisodes) -> ChunkScores:
    """Compute the mean undiscounted return of `policies` in `mdp` over the episodes of `samples`.

    Among its actions of positive probability, a policy takes the one of highest priority, which is
    a uniform choice.
    """
    episode_count, chunk_size = len(samples.start), policies.shape[-1]

    def step(state: Array, step_samples: tuple[Array, Array]) -> tuple[Array, Array]:
        priorities, next_states = step_samples
        masked_priorities = [
            (_gather_elements(probability, state, jnp.arange(chunk_size)) > 0) * priority[:, None]
            for probability, priority in zip(policies, priorities.T, strict=True)
        ]
        highest = _unrolled_max(masked_priorities)
        action = _unrolled_max(
            [(priority == highest) * index for index, priority in enumerate(masked_priorities)]
        )
        episode = jnp.arange(episode_count)[:, None]
        next_state = _gather_elements(next_states, episode, action, state)
        return next_state, _gather_elements(mdp.rewards, action, state)

    start = jnp.broadcast_to(samples.start[:, None], (episode_count, chunk_size))
    _, rewards = jax.lax.scan(step, start, (samples.priority, samples.next_state))
    return rewards.sum((0, 1)) / episode_count


def estimate_absolute_error(
    mdp: DenseMDP, compressed: CompressedMDPs, samples: SampledEpisodes
) -> ChunkScores:
    """Compute the mean absolute error with which `compressed` predicts the rewards of `mdp`.

    The mean of |u_t(s) − Φû_t(s)| is over the start states, action sequences and steps of
    `samples`. See `compute_squared_error` for u and û.
    """

    def predict_rewards(transitions: Array, rewards: Array, membership: Array) -> Array:
        def step(distribution: Array, action: Array) -> tuple[Array, Array]:
            reward = _unrolled_dot(distribution.swapaxes(0, 1), rewards[action].swapaxes(0, 1))
            return _multiply_matrix_vector(transitions[action].swapaxes(1, 2), distribution), reward

        return jax.lax.scan(step, membership[samples.start], samples.action)[1]

    identity = jnp.eye(len(mdp.start))[..., None]
    true = predict_rewards(mdp.transitions[..., None], mdp.rewards[..., None], identity)
    predicted = predict_rewards(compressed.transitions, compressed.rewards, compressed.membership)
    return jnp.abs(true - predicted).mean((0, 1))


def _gather_elements(table: Array, *indices: Array) -> Array:
    """Return `table[indices]` by one flat gather without bounds checks."""
    flat_indices = jnp.ravel_multi_index(indices, table.shape, mode="clip")
    return table.ravel().at[flat_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _unrolled_dot(left: Array, right: Array) -> Array:
    """Return Σ_i left[i]·right[i] by elementwise operations, which fuse, unlike a reduction."""
    products = (row * other_row for row, other_row in zip(left, right, strict=True))
    return functools.reduce(jnp.add, products)


def _unrolled_max(rows: Array | list[Array]) -> Array:
    return functools.reduce(jnp.maximum, rows)


def _multiply_matrices(
    left: Float[Array, "*#batch i j #chunk"], right: Float[Array, "*#batch j k #chunk"]
) -> Float[Array, "*batch i k #chunk"]:
    return _unrolled_dot(
        jnp.moveaxis(left, -2, 0)[..., None, :], jnp.moveaxis(right, -3, 0)[..., None, :, :]
    )


def _multiply_matrix_vector(
    matrix: Float[Array, "*#batch i j #chunk"], vector: Float[Array, "*#batch j #chunk"]
) -> Float[Array, "*batch i #chunk"]:
    return _multiply_matrices(matrix, vector[..., None, :])[..., 0, :]


def _solve_linear_system(
    matrix: Float[Array, "n n chunk"], vector: Float[Array, "n chunk"]
) -> Float[Array, "n chunk"]:
    """Solve by Gauss–Jordan elimination. I − γP is diagonally dominant, so it needs no pivoting."""

    def eliminate_column(index: int, augmented: Array) -> Array:
        pivot_row = augmented[index] / augmented[index, index]
        return (augmented - augmented[:, index, None] * pivot_row).at[index].set(pivot_row)

    augmented = jnp.concatenate([matrix, vector[:, None]], axis=1)
    return jax.lax.fori_loop(0, len(matrix), eliminate_column, augmented)[:, -1]
