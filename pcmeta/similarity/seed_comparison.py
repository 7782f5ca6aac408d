"""State machine simulation for one seed: fit a map in each direction, and measure its errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.agents.bayes import BayesAgent
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.envs.action_masks import ActionMask, read_action_mask
from pcmeta.envs.actions import ActionSpace
from pcmeta.envs.rollout import map_over_timesteps, track_states, vmap_over_steps
from pcmeta.evaluation.histories import PLOTTED_EPISODE_COUNT, TRAIN_EPISODE_COUNT, split_train_test
from pcmeta.nn.losses import StepArray
from pcmeta.protocols import Agent, Experience, History
from pcmeta.similarity.coordinates import (
    Coordinates,
    PrincipalCoordinates,
    ScrambledCoordinates,
    StateMoments,
    States,
)
from pcmeta.similarity.dissimilarity import (
    DIRECTIONS,
    MEASURES,
    Payoffs,
    PerAction,
    compute_output_bounds,
    compute_output_errors,
    compute_state_errors,
)
from pcmeta.similarity.mappers import MAPPERS, Mapper, map_states
from pcmeta.similarity.state_machines import VectorStateMachine
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree


@jax.tree_util.register_static
@dataclass(frozen=True)
class ComparisonSpec:
    """Which vector of an agent to compare with the Bayes state, and with which mapper.

    Attributes:
        view: The name of the agent's view.
        component_count: If given, the view is reduced to this size by PCA.
        scramble: Whether the view is passed through `ScrambledCoordinates`.
        mapper: The regression model to fit in both directions.
    """

    view: str = "paper"
    component_count: int | None = None
    scramble: bool = False
    mapper: Mapper = MAPPERS["fast"]


class ComparisonCandidate(NamedTuple):
    """An agent to compare with the Bayes agent. If `agent` is None, it is the Bayes agent too."""

    agent: Agent | None
    spec: ComparisonSpec


@jax.tree_util.register_static
@dataclass(frozen=True)
class SeedComparisonOptions:
    """The static arguments of `compare_seed`.

    Attributes:
        bayes_view: The name of the Bayes agent's view.
        has_action_values: Whether the reference has action values. If not, d_q is NaN.
        sampled_candidates: The indices of the candidates whose states are returned for plotting.
    """

    bayes_view: str
    has_action_values: bool
    sampled_candidates: tuple[int, ...]


class SharedComparisonInputs(NamedTuple):
    """The arguments of `compare_seed` that all seeds share."""

    task: Task
    bayes_agent: BayesAgent
    options: SeedComparisonOptions
    bayes_projection: PrincipalCoordinates | None = None


class SeedComparisonInputs(NamedTuple):
    """The arguments of `compare_seed` that an executor maps over seeds."""

    candidates: list[ComparisonCandidate]
    history: History
    seed: Array | np.ndarray


class CandidateResult(NamedTuple):
    """The result of comparing one candidate.

    Attributes:
        measures: A scalar for each direction and measure.
        state_samples: Arrays with leading axes (time, episodes), or none if they were not
            requested. `agent` and `bayes` are the two machines' states, each direction holds its
            mapped states, `NAME_policy` is the policy at each of those four, and `mask` is 1 until
            an episode's end.
    """

    measures: dict[str, dict[str, Array]]
    state_samples: dict[str, Array]


class _HistoryData(NamedTuple):
    """What all candidates share of one seed's histories."""

    train_mask: StepArray
    test_mask: StepArray
    test_steps: Experience
    test_action_masks: ActionMask | None
    payoffs: Payoffs  # in the test episodes, under the exact belief
    output_bounds: dict[str, Array]


class _MachineOutput(NamedTuple):
    """A machine's policy and transition error at a given vector for each test step."""

    states: States
    policy: PerAction
    transition_error: Array | None


class _MachineTrajectories(NamedTuple):
    """A machine's states along one seed's histories."""

    machine: VectorStateMachine
    train_states: States
    test_states: States
    test_policy: PerAction
    baseline: _MachineOutput  # at the mean training state, which a constant map would predict


def compare_seed(
    shared: SharedComparisonInputs, inputs: SeedComparisonInputs
) -> list[CandidateResult]:
    """Compare each candidate with the Bayes agent, along one seed's histories.

    Args:
        shared: The task, its Bayes agent, the static options and any projection of Bayes states.
        inputs: The seed's candidates, and its training and test episodes in one `History`.

    Returns:
        A result for each candidate.
    """
    task, bayes_agent, options, bayes_projection = shared
    candidates, history, seed = inputs
    scramble_key, *mapper_keys = _derive_keys(seed)
    data = _prepare_history(
        task.actions, bayes_agent, history, task.gamma, options.has_action_values
    )
    bayes_machine = VectorStateMachine(
        bayes_agent, options.bayes_view, task, projection=bayes_projection
    )
    bayes_trajectories = _run_machine(bayes_machine, history, data)

    results = []
    for index, (agent, spec) in enumerate(candidates):
        if agent is None:
            machine = bayes_machine.replace(view_name=spec.view)
        else:
            machine = VectorStateMachine(agent, spec.view, task)
        if spec.component_count or spec.scramble:
            train_states, _ = split_train_test(machine.compute_states(history))
            coordinates = _fit_coordinates(
                train_states, data.train_mask, scramble_key, spec.component_count
            )
            machine = machine.replace(coordinates=coordinates)
        trajectories = {"agent": _run_machine(machine, history, data), "bayes": bayes_trajectories}
        measures, states = _compare_both_directions(trajectories, data, spec.mapper, mapper_keys)
        samples = _select_plotted_episodes(states) if index in options.sampled_candidates else {}
        results.append(CandidateResult(measures, samples))
    return results


def _compare_both_directions(
    trajectories: dict[str, _MachineTrajectories],
    data: _HistoryData,
    mapper: Mapper,
    keys: Sequence[PRNGKeyArray],
) -> CandidateResult:
    """Fit and test a map from `trajectories["agent"]` to `trajectories["bayes"]`, and back."""
    measures, samples = {}, {"mask": data.test_mask}
    for name, trajectory in trajectories.items():
        samples |= {name: trajectory.test_states, f"{name}_policy": trajectory.test_policy}
    # d_t is reported in both directions or in neither.
    has_transitions = trajectories["agent"].baseline.transition_error is not None
    for direction, key in zip(DIRECTIONS, keys, strict=True):
        source, target = (trajectories[name] for name in direction.split("_to_"))
        mapped_states, batch_count = map_states(
            key,
            source.train_states,
            target.train_states,
            data.train_mask,
            source.test_states,
            mapper,
        )
        output = _evaluate_machine(target.machine, mapped_states, data, has_transitions)
        baseline = target.baseline
        if not has_transitions:
            baseline = baseline._replace(transition_error=None)
        baseline_errors = _compute_errors(source, target, baseline, data)
        measures[direction] = {
            **_compute_errors(source, target, output, data),
            **{f"{measure}_constant": baseline_errors[measure] for measure in MEASURES},
            **data.output_bounds,
            "mapper_batches": batch_count,
        }
        samples |= {direction: mapped_states, f"{direction}_policy": output.policy}
    return CandidateResult(measures, samples)


def _run_machine(
    machine: VectorStateMachine, history: History, data: _HistoryData
) -> _MachineTrajectories:
    train_states, test_states, mean_states = _split_states(
        machine.compute_states(history), data.train_mask
    )
    baseline = _evaluate_machine(machine, mean_states, data, with_transitions=True)
    test_policy = machine.compute_policy(test_states, data.test_action_masks)
    return _MachineTrajectories(machine, train_states, test_states, test_policy, baseline)


def _evaluate_machine(
    machine: VectorStateMachine, states: States, data: _HistoryData, with_transitions: bool
) -> _MachineOutput:
    transition_error = None
    if with_transitions:
        transition_error = machine.compute_transition_error(states, data.test_steps, data.test_mask)
    policy = machine.compute_policy(states, data.test_action_masks)
    return _MachineOutput(states, policy, transition_error)


def _compute_errors(
    source: _MachineTrajectories,
    target: _MachineTrajectories,
    output: _MachineOutput,
    data: _HistoryData,
) -> dict[str, Array]:
    """Compute all measures of a map, from the target machine's `output` at the mapped states."""
    transition_error: Any = output.transition_error
    if transition_error is None:
        transition_error = np.float32(np.nan)
    state_errors = compute_state_errors(
        output.states, target.test_states, data.test_mask, transition_error
    )
    output_errors = compute_output_errors(
        source.test_policy, output.policy, data.payoffs, data.test_mask, target.machine.task.gamma
    )
    return state_errors | output_errors


@jax.jit
def _derive_keys(seed: Array) -> list[PRNGKeyArray]:
    """Return a key for scrambling, and then one for each direction's mapper."""
    return list(jax.random.split(derive_key(seed, Stream.ANALYSIS, 1), 3))


@jax.jit(static_argnames="component_count")
def _fit_coordinates(
    states: States, mask: StepArray, key: PRNGKeyArray, component_count: int | None
) -> Coordinates:
    if component_count:
        return PrincipalCoordinates.from_states(states, mask, component_count)
    return ScrambledCoordinates.from_states(states, mask, key)


@jax.jit(static_argnames=("actions", "has_action_values"))
def _prepare_history(
    actions: ActionSpace,
    bayes_agent: BayesAgent,
    history: History,
    gamma: float,
    has_action_values: bool,
) -> _HistoryData:
    reference = bayes_agent.reference
    train_mask, test_mask = split_train_test(history.mask)
    _, (steps, ended) = split_train_test((history.steps, history.ended))
    test_history = History(history.first_observation[TRAIN_EPISODE_COUNT:], steps, ended)
    beliefs = track_states(reference, test_history)
    rewards = vmap_over_steps(reference.expected_rewards)(beliefs)
    # The gaps of an index policy only rank the actions, and are not differences of values.
    gaps = map_over_timesteps(reference.gaps, beliefs) if has_action_values else jnp.nan * rewards
    action_masks = read_action_mask(actions, test_history.observations)
    payoffs = {
        measure: jnp.where(test_mask[..., None], _replace_invalid(values, action_masks), 0)
        for measure, values in {"d_o": rewards, "d_q": -gaps}.items()
    }
    bounds = compute_output_bounds(payoffs, gamma)
    return _HistoryData(train_mask, test_mask, steps, action_masks, payoffs, bounds)


def _replace_invalid(payoffs: PerAction, action_masks: ActionMask | None) -> PerAction:
    """Give invalid actions the payoff of a valid one, so that they do not widen the bounds."""
    if action_masks is None:
        return payoffs
    valid_payoff = jnp.take_along_axis(payoffs, action_masks.argmax(-1, keepdims=True), -1)
    return jnp.where(action_masks, payoffs, valid_payoff)


@jax.jit
def _split_states(states: States, train_mask: Float[Array, "time train"]) -> tuple:
    """Return the training states, the test states, and the training mean in the test shape."""
    train_states, test_states = split_train_test(states)
    mean = StateMoments.from_states(train_states, train_mask).mean
    return train_states, test_states, jnp.broadcast_to(mean, test_states.shape)


@jax.jit
def _select_plotted_episodes(arrays: dict[str, Array]) -> dict[str, Array]:
    return index_tree(arrays, np.s_[:, :PLOTTED_EPISODE_COUNT])
