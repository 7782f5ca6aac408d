"""Validation of a user's Bayes reference against simulated episodes of its environment.

Regret and score depend on `value`, `random` and `gaps`. For every policy, return + regret = `value`
in expectation, where regret is the discounted sum of gaps. That identity is checked for three
ε-greedy policies, and the declared returns for the greedy and the uniform one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from pcmeta.agents.bayes import BayesAgent, BayesState
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.bayes import make_trapezoid_weights
from pcmeta.envs.action_masks import MaskedAgent, MaskedAgentState
from pcmeta.envs.actions import ACTION_GRID_SIZE, DiscreteActions
from pcmeta.envs.nonfinite import NonfiniteFlags, check_finite, detect_nonfinite
from pcmeta.errors import PcmetaError, check_input, wrap_user_errors
from pcmeta.protocols import Experience
from pcmeta.tasks.task import Task
from pcmeta.utils.reference_returns import ReferenceReturns

_REQUIRED_MEMBERS = ("initial_state", "update", "gaps", "expected_rewards", "value", "random")
_STEPS_PER_BATCH = 2**16
_MIN_BATCH_EPISODES = 64
_BATCH_COUNT = 16  # for each policy
_MAX_STANDARD_ERRORS = 5
# An outcome with this expected count is missing from a sample with probability exp(−15).
_RARE_OUTCOME_COUNT = 15
_RELATIVE_TOLERANCE = 1e-3  # allows for rounding in the declared returns
_INTERMEDIATE_EPSILON = 0.3


class _EpisodeSample(NamedTuple):
    """Discounted sums for each episode of one policy."""

    returns: Float[np.ndarray, " episodes"]
    regrets: Float[np.ndarray, " episodes"]


class _MeanEstimate(NamedTuple):
    """A simulated mean, and how far a correct declared value may be from it."""

    mean: float
    tolerance: float

    def is_within(self, low: float, high: float) -> bool:
        """Return whether the true mean may lie between `low` and `high`."""
        return low - self.tolerance <= self.mean <= high + self.tolerance

    def __str__(self) -> str:
        return f"{self.mean:.5g} ± {self.tolerance:.2g}"


class _MixtureAgent(struct.PyTreeNode):
    """The greedy policy, mixed with the action probabilities `exploration`, which sum to ε."""

    greedy: BayesAgent
    exploration: Array

    def initial_state(self, observation: Array) -> BayesState:
        return self.greedy.initial_state(observation)

    def update(self, state: BayesState, experience: Experience) -> BayesState:
        return self.greedy.update(state, experience)

    def policy(self, state: BayesState) -> distrax.Categorical:
        greedy_weight = jnp.maximum(1 - self.exploration.sum(), 0)
        probabilities = greedy_weight * self.greedy.policy(state).probs + self.exploration
        return distrax.Categorical(probs=probabilities)


def check_reference(task: Task) -> None:
    """Raise `PcmetaError` if the reference of `task` is incomplete or contradicts simulation."""
    prefix = f"the Bayes reference of {task.name}"
    with wrap_user_errors(f"{prefix} fails"):
        for member in _REQUIRED_MEMBERS:
            check_input(hasattr(task.bayes, member), f"{prefix} has no {member}")
        declared = task.reference_returns
        check_input(
            math.isfinite(declared.value) and math.isfinite(declared.random),
            f"{prefix} declares value={declared.value} and random={declared.random}; "
            "both must be finite",
        )
        _check_output_shapes(task, prefix)
        samples = {
            name: _simulate_policy(task, exploration)
            for name, exploration in _make_explorations(task).items()
        }
    is_finite = all(np.isfinite(sample.regrets).all() for sample in samples.values())
    check_input(is_finite, f"{prefix} returns gaps that are NaN or infinite")
    if mismatch := next(_find_mismatches(declared, samples), None):
        raise PcmetaError(f"{prefix} {mismatch}")


def _count_actions(task: Task) -> int:
    """Return the number of discrete actions, or of grid points for continuous ones."""
    return task.actions.count if isinstance(task.actions, DiscreteActions) else ACTION_GRID_SIZE


def _check_output_shapes(task: Task, prefix: str) -> None:
    def call_methods(observation: Array) -> dict[str, Array]:
        belief = task.bayes.initial_state(observation)
        gaps = task.bayes.gaps(belief, jnp.int32(0))
        return {"gaps": gaps, "expected_rewards": task.bayes.expected_rewards(belief)}

    expected = (_count_actions(task),)
    for method, output in jax.eval_shape(call_methods, jnp.zeros(task.observation_size)).items():
        check_input(
            output.shape == expected,
            f"{prefix}: {method} returns shape {output.shape}; expected {expected}",
        )


def _make_explorations(task: Task) -> dict[str, np.ndarray]:
    """Return the `exploration` of each policy to simulate, by the policy's name."""
    uniform = np.full(_count_actions(task), 1 / _count_actions(task))
    explorations = {
        "greedy": 0 * uniform,
        "epsilon-greedy": _INTERMEDIATE_EPSILON * uniform,
        "uniform": uniform,
    }
    if not isinstance(task.actions, DiscreteActions):
        # `random` may average over the grid or over the whole interval: the trapezoidal rule.
        explorations["interval"] = make_trapezoid_weights(ACTION_GRID_SIZE)
    return explorations


def _simulate_policy(task: Task, exploration: np.ndarray) -> _EpisodeSample:
    agent = jax.device_put(_MixtureAgent(task.bayes_agent(), jnp.float32(exploration)))
    batches = [_simulate_batch(task, agent, index) for index in range(_BATCH_COUNT)]
    rewards, gaps, flags = jax.tree.map(lambda *parts: np.hstack(parts), *batches)
    check_finite(task.name, task.env, flags)
    discounts = task.gamma ** np.arange(task.horizon)
    return _EpisodeSample(discounts @ rewards, discounts @ gaps)


@jax.jit
def _simulate_batch(
    task: Task, agent: _MixtureAgent, batch_index: Array
) -> tuple[Array, Array, NonfiniteFlags | None]:
    """Return the reward and the policy's expected gap at each (step, episode)."""
    masked_agent = MaskedAgent(agent, task.actions)

    def compute_expected_gap(state: MaskedAgentState) -> Array:
        probabilities = masked_agent.policy(state).probs
        return jnp.sum(probabilities * agent.greedy.reference.gaps(*state.inner_state))

    episode_count = max(_STEPS_PER_BATCH // task.horizon, _MIN_BATCH_EPISODES)
    key = derive_key(0, Stream.REFERENCE, batch_index)
    history, gaps = task.play(masked_agent, key, episode_count, record_fn=compute_expected_gap)
    flags = detect_nonfinite(task.env, history)
    return history.steps.reward, jnp.where(history.mask, gaps, 0), flags


def _find_mismatches(
    declared: ReferenceReturns, samples: dict[str, _EpisodeSample]
) -> Iterator[str]:
    """Yield a description of each declaration that `samples` contradict."""
    value, upper, random = declared.value, declared.upper, declared.random
    return_range = np.ptp([sample.returns for sample in samples.values()])
    rounding = _RELATIVE_TOLERANCE * max(abs(value), abs(random))

    def estimate_mean(values: np.ndarray) -> _MeanEstimate:
        sampling_error = _MAX_STANDARD_ERRORS * values.std() / math.sqrt(len(values))
        rare_outcome_error = _RARE_OUTCOME_COUNT * return_range / len(values)
        return _MeanEstimate(values.mean(), sampling_error + rare_outcome_error + rounding)

    returns = {name: estimate_mean(sample.returns) for name, sample in samples.items()}
    if upper < value - rounding:
        yield f"declares upper={upper:.5g}, which is below value={value:.5g}"
    is_bounded = declared.kind == "bounded"
    if not returns["greedy"].is_within(value, upper if is_bounded else value):
        bounds = f"value={value:.5g}" + (f" and upper={upper:.5g}" if is_bounded else "")
        yield (
            f"declares {bounds}, but its policy earns {returns['greedy']} in simulation. "
            "For a heuristic, set value to its own return and optimal = False"
        )
    uniform_returns = [returns["uniform"], returns.get("interval", returns["uniform"])]
    if not any(estimate.is_within(random, random) for estimate in uniform_returns):
        yield (
            f"declares random={random:.5g}, but the uniform policy earns {returns['uniform']} "
            "in simulation"
        )
    if declared.kind == "not optimal":
        return
    for name in ("uniform", "epsilon-greedy", "greedy"):
        total = estimate_mean(samples[name].returns + samples[name].regrets)
        if not total.is_within(value, value):
            yield (
                f"has gaps that are not V - Q: the {name} policy's return plus its discounted gaps "
                f"is {total} in simulation; expected value={value:.5g}. If gaps only rank the "
                "actions, set optimal = False"
            )
