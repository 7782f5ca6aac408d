"""Planners for a finite POMDP: exact if few beliefs are reachable, and otherwise with bounds."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.pomdp.arrays import normalize_distributions
from pcmeta.pomdp.backups import (
    AlphaVectorsByStep,
    BellmanOperator,
    deduplicate_vectors,
    pad_and_stack_vectors,
)
from pcmeta.pomdp.beliefs import BeliefMatrix, enumerate_reachable
from pcmeta.pomdp.block_planning import BlockPlan, plan_in_blocks
from pcmeta.pomdp.blocks import StateBlocks
from pcmeta.pomdp.chains import solve_discounted_values
from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.limits import MAX_ENTRIES
from pcmeta.pomdp.model import POMDP
from pcmeta.pomdp.search import (
    BASE_BUDGET,
    ReturnBounds,
    TailBounds,
    compute_vector_limit,
    tighten_bounds,
)
from pcmeta.pomdp.storage import optimize_matrix_format
from pcmeta.utils.progress import track_stage

MAX_HORIZON = 10_000
MAX_PLAN_SIZE = 10_000_000_000  # horizon × actions × possible outcomes
MAX_ENUMERATED_BELIEFS = 20_000  # for an exact plan, at effort 1
# The open-loop policy is only a baseline, so it gets a smaller budget than the optimal policy.
OPEN_LOOP_EFFORT = 0.1
# With an infinite horizon, each iteration of the search backs up until γ^steps falls to this.
_ITERATION_DISCOUNT = 0.05
_MAX_ITERATION_STEPS = 1_000


class FiniteHorizonPlan(NamedTuple):
    """Bounds on the optimal return, and the alpha vectors that attain the lower bound.

    Attributes:
        lower: A lower bound on the optimal return from the initial belief.
        upper: An upper bound on it.
        exact: Whether `vectors` are optimal at every reachable belief. Then `lower == upper`.
        vectors: The alpha vectors of each timestep. `max(vectors[t] @ belief)` is a lower bound on
            the optimal return from timestep t, discounted from t.
    """

    lower: float
    upper: float
    exact: bool
    vectors: Float[np.ndarray, "horizon+1 vectors states"]


@track_stage("planning")
def plan(
    dynamics: Dynamics,
    start: ArrayLike,
    horizon: int,
    gamma: float,
    effort: float = 1.0,
) -> FiniteHorizonPlan:
    """Plan for a finite horizon: exactly if few beliefs are reachable, and otherwise with bounds.

    V_t(b) = max_a [r(b, a) + γ Σ_z P(z | b, a) V_{t+1}(b′)], with V_horizon = 0, where b′ is the
    belief after action a and signal z.

    Args:
        dynamics: A result of `POMDP.dynamics`.
        start: The initial belief, [states].
        horizon: The number of steps, at most 10,000.
        gamma: The discount γ, from 0 to 1.
        effort: Scales the computation budget. The budget counts operations, not time, so results
            are reproducible.

    Returns:
        The bounds on V_0(start), whether the plan is exact, and each timestep's alpha vectors.

    Raises:
        PcmetaError: If an argument is invalid, or the problem exceeds `MAX_PLAN_SIZE`.
    """
    horizon = _validate_horizon(horizon)
    _check_discount(gamma, horizon)
    start = _validate_start(start, dynamics)
    _check_planning_limits(dynamics, horizon, effort)
    bellman = BellmanOperator(dynamics, gamma)
    start_row = sparse.csr_array(start[None])
    if vectors := _plan_exactly(bellman, start_row, horizon, effort):
        value = float((vectors[0] @ start).max())
        return FiniteHorizonPlan(value, value, exact=True, vectors=pad_and_stack_vectors(vectors))
    (lower, upper), vectors = tighten_bounds(bellman, start_row, horizon, effort * BASE_BUDGET)
    return FiniteHorizonPlan(lower, upper, exact=False, vectors=pad_and_stack_vectors(vectors))


@track_stage("planning")
def plan_blocks(
    dynamics: Dynamics, start: ArrayLike, horizon: int, gamma: float, effort: float = 1.0
) -> BlockPlan | None:
    """Plan for a finite horizon, with alpha vectors that each cover one of the `StateBlocks`.

    The arguments and the errors are those of `plan`.

    Returns:
        The plan, or None if the model is small or has no useful blocks.
    """
    horizon = _validate_horizon(horizon)
    _check_discount(gamma, horizon)
    start = _validate_start(start, dynamics)
    _check_planning_limits(dynamics, horizon, effort)
    blocks = StateBlocks.from_dynamics(dynamics, start, horizon)
    if blocks is None:
        return None
    budget, max_belief_count = effort * BASE_BUDGET, int(effort * MAX_ENUMERATED_BELIEFS)
    return plan_in_blocks(dynamics, start, blocks, gamma, budget, max_belief_count)


@track_stage("planning")
def plan_endless(
    dynamics: Dynamics, start: ArrayLike, gamma: float, effort: float = 1.0
) -> ReturnBounds:
    """Bound the optimal return for an infinite horizon.

    V(b) = max_a [r(b, a) + γ Σ_z P(z | b, a) V(b′)], where b′ is the belief after action a and
    signal z.

    Args:
        dynamics: A result of `POMDP.dynamics`.
        start: The initial belief, [states].
        gamma: The discount γ, below 1.
        effort: Scales the computation budget, as in `plan`. A discount near 1 needs more.

    Returns:
        A lower and an upper bound on V(start).

    Raises:
        PcmetaError: If an argument is invalid, or one step exceeds `MAX_PLAN_SIZE`.
    """
    _check_discount(gamma, horizon=None)
    start = _validate_start(start, dynamics)
    _check_planning_limits(dynamics, 1, effort)
    bellman = BellmanOperator(dynamics, gamma)
    decay_steps = math.ceil(math.log(_ITERATION_DISCOUNT) / math.log(max(gamma, 0.5)))
    step_count = min(decay_steps, _MAX_ITERATION_STEPS, _compute_max_horizon(dynamics))
    tail = _initialize_tail_bounds(bellman, step_count)
    start_row = sparse.csr_array(start[None])
    return tighten_bounds(bellman, start_row, step_count, effort * BASE_BUDGET, tail).bounds


def blind_return(
    model: POMDP, horizon: int | None, gamma: float, effort: float = OPEN_LOOP_EFFORT
) -> ReturnBounds:
    """Bound the return of the best open-loop policy, which is a fixed sequence of actions.

    Args:
        model: The POMDP. The policy observes neither its observations nor its rewards.
        horizon: The number of steps, or None for an infinite horizon.
        gamma: The discount γ. It must be below 1 if the horizon is infinite.
        effort: Scales the computation budget, as in `plan`.

    Returns:
        The return of the best sequence that was found, and an upper bound for all sequences.
    """
    dynamics = model.build_open_loop_dynamics()
    return bound_optimal_return(dynamics, model.start, horizon, gamma, effort)


def bound_optimal_return(
    dynamics: Dynamics, start: ArrayLike, horizon: int | None, gamma: float, effort: float = 1.0
) -> ReturnBounds:
    """Bound the optimal return, by `plan_endless`, `plan_blocks` or `plan`.

    Args:
        dynamics: A result of `POMDP.dynamics`.
        start: The initial belief, [states].
        horizon: The number of steps, or None for an infinite horizon.
        gamma: The discount γ. It must be below 1 if the horizon is infinite.
        effort: Scales the computation budget, as in `plan`.

    Returns:
        A lower and an upper bound.
    """
    if horizon is None:
        return plan_endless(dynamics, start, gamma, effort)
    arguments = dynamics, start, horizon, gamma, effort
    result = plan_blocks(*arguments) or plan(*arguments)
    return ReturnBounds(result.lower, result.upper)


def compute_uniform_return(
    dynamics: Dynamics, start: ArrayLike, horizon: int | None, gamma: float
) -> float:
    """Compute the exact return of the uniformly random policy.

    Args:
        dynamics: A result of `POMDP.dynamics`.
        start: The initial belief, [states].
        horizon: The number of steps, or None for an infinite horizon.
        gamma: The discount γ. It must be below 1 if the horizon is infinite.

    Returns:
        E Σ_t γ^t r_t.
    """
    _check_discount(gamma, horizon)
    occupancy = _validate_start(start, dynamics)
    nonterminal = dynamics.drop_terminal_arrivals()
    transitions = nonterminal.kernel @ nonterminal.next_state_one_hot / dynamics.action_count
    rewards = dynamics.expected_reward.mean(0)
    if horizon is None:
        return float(occupancy @ solve_discounted_values(transitions, rewards, gamma))
    total, discounted_transitions = 0.0, optimize_matrix_format(gamma * transitions.T)
    for _ in range(_validate_horizon(horizon)):
        total += occupancy @ rewards
        occupancy = discounted_transitions @ occupancy
    return float(total)


def _plan_exactly(
    bellman: BellmanOperator, start: BeliefMatrix, horizon: int, effort: float
) -> AlphaVectorsByStep | None:
    """Back up every reachable belief. Return None if beliefs, vectors or cost exceed a limit."""
    max_belief_count = int(effort * MAX_ENUMERATED_BELIEFS)
    reachable = enumerate_reachable(bellman.belief_filter, start, horizon, max_belief_count)
    if reachable is None:
        return None
    beliefs = optimize_matrix_format(reachable.beliefs)
    all_edges = bellman.belief_filter.expand_beliefs(reachable.beliefs).optimize_format()
    vectors, cost = [np.zeros((1, bellman.state_count))], 0.0
    for belief_count in reversed(reachable.counts):
        edges, next_vectors = all_edges.limit_sources(belief_count), vectors[-1]
        cost += bellman.estimate_backup_cost(edges, len(next_vectors), belief_count)
        if cost > effort * BASE_BUDGET or belief_count * bellman.state_count > MAX_ENTRIES:
            return None
        backup = bellman.back_up_beliefs(beliefs[:belief_count], edges, next_vectors)
        built = bellman.build_alpha_vectors(backup, edges, next_vectors, np.arange(belief_count))
        vectors.append(built[deduplicate_vectors(built).first_indices])
        if len(vectors[-1]) > compute_vector_limit(bellman, horizon):
            return None
    return vectors[::-1]


def _initialize_tail_bounds(bellman: BellmanOperator, step_count: int) -> TailBounds:
    """Bound the infinite-horizon value by constant-action policies and the fast informed bound."""
    dynamics = bellman.belief_filter.dynamics
    next_state_one_hot = dynamics.next_state_one_hot
    lower_vectors = np.empty_like(bellman.rewards)
    for action, rewards in enumerate(bellman.rewards):
        arrivals = np.flatnonzero(dynamics.action == action)
        transitions = dynamics.kernel[:, arrivals] @ next_state_one_hot[arrivals]
        lower_vectors[action] = solve_discounted_values(transitions, rewards, bellman.gamma)
    max_return = max(bellman.rewards.max(), 0) / (1 - bellman.gamma)
    informed_vectors = np.full((1, bellman.state_count), max_return)
    for _ in range(2 * step_count):
        informed_vectors = bellman.back_up_informed_bound(informed_vectors)
    return TailBounds(lower_vectors, informed_vectors, upper_values=informed_vectors.max())


def _check_discount(gamma: float, horizon: int | None) -> None:
    validate_number("gamma", gamma, float, 0, 1)
    check_input(
        horizon is not None or gamma < 1,
        f"gamma must be below 1 for an infinite horizon, not {gamma}; give a horizon",
    )


def _validate_start(start: ArrayLike, dynamics: Dynamics) -> Float[np.ndarray, " states"]:
    return normalize_distributions(start, dynamics.kernel.shape[:1], "start")


def _validate_horizon(horizon: int) -> int:
    return validate_number("horizon", horizon, int, 1, MAX_HORIZON)


def _compute_max_horizon(dynamics: Dynamics) -> int:
    return MAX_PLAN_SIZE // (dynamics.action_count * dynamics.kernel.nnz)


def _check_planning_limits(dynamics: Dynamics, horizon: int, effort: float) -> None:
    validate_number("effort", effort, float, 0, exclusive_minimum=True)
    check_input(
        horizon <= _compute_max_horizon(dynamics),
        f"too large to plan: {horizon:,} steps × {dynamics.action_count:,} actions × "
        f"{dynamics.kernel.nnz:,} possible outcomes is over the limit of {MAX_PLAN_SIZE:,}",
    )
