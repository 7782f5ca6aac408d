"""Unroll an agent or a belief filter on recorded episodes, with the recorded actions as inputs.

Episodes of similar length are batched and advance one step per call. So a few compiled programs
serve every table, and time and memory grow with the row count, not with episodes × horizon.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int

from pcmeta.backend.compile_options import Workload, select_effort
from pcmeta.backend.executors import detect_executor
from pcmeta.choices.trials.parsing import ParsedTrials
from pcmeta.protocols import Experience, State, StepIndex
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

# A table uses the smallest of these that holds all its episodes, or else the largest.
_BATCH_SIZES = (16, 64, 256)

TrialOutputs = dict[str, Any]
# (task, tracker, state, experience, step) -> (the outputs for one trial, the next state)
TrialStepFn = Callable[[Task, Any, State, Experience, StepIndex], tuple[TrialOutputs, State]]


class _BatchStep(NamedTuple):
    """One step of a batch of episodes."""

    step: int
    rows: Int[np.ndarray, " batch"]
    is_active: Bool[np.ndarray, " batch"]  # false after the end of the episode


def unroll_on_trials(
    task: Task,
    tracker: Any,
    step_fn: TrialStepFn,
    trials: ParsedTrials,
    step_offsets: Int[np.ndarray, " rows"] | None = None,
) -> TrialOutputs:
    """Apply `step_fn` along each episode of `trials`, from `tracker.initial_state`.

    Args:
        task: The task of the trials. It is a static argument of the compiled programs.
        tracker: An agent or a Bayes reference, as a pytree.
        step_fn: Computes one trial's outputs and the next state.
        trials: The recorded trials.
        step_offsets: Added to each row's step before it is passed to `step_fn`.

    Returns:
        Each output of `step_fn`, as an array of shape [rows, ...].
    """
    experiences = Experience(*map(_to_32_bit, (trials.action, trials.reward, trials.observation)))
    lengths = np.bincount(trials.episodes.episode_index)
    batch_size = next((size for size in _BATCH_SIZES if size >= len(lengths)), _BATCH_SIZES[-1])
    effort = select_effort(Workload.REPLAY, int(max(batch_size * lengths.max(), lengths.sum())))
    executor = detect_executor().with_options(effort=effort)
    init_batch, step_batch = executor.jit(_init_batch), executor.jit(_step_batch)

    outputs: TrialOutputs = {}
    for step, rows, is_active in _iterate_batch_steps(trials, lengths, batch_size):
        if step == 0:
            states = init_batch(task, tracker, _to_32_bit(trials.first_observation[rows]))
        steps = np.asarray(step if step_offsets is None else step + step_offsets[rows], np.int32)
        batch_outputs, states = step_batch(
            Partial(step_fn), task, tracker, states, index_tree(experiences, rows), steps
        )
        for name, values in batch_outputs.items():
            if name not in outputs:
                outputs[name] = np.empty((len(trials.reward), *values.shape[1:]), values.dtype)
            outputs[name][rows[is_active]] = np.asarray(values)[is_active]
    return outputs


def encode_observations(task: Task, observations: Any) -> Any:
    """Return `observations` of `task` with shape [rows, size], one-hot encoding any indices."""
    if observations.ndim == 2:
        return observations
    return jax.nn.one_hot(observations, task.observation_size, dtype=np.float32)


def _iterate_batch_steps(
    trials: ParsedTrials, lengths: Int[np.ndarray, " episodes"], batch_size: int
) -> Iterator[_BatchStep]:
    """Yield every step of each batch of episodes, with the longest episodes first."""
    sorted_rows = np.lexsort((trials.episodes.step, trials.episodes.episode_index))
    offsets = lengths.cumsum() - lengths
    longest_first = np.argsort(-lengths, kind="stable")
    for start in range(0, len(lengths), batch_size):
        # A short batch is padded with repeated episodes, and an ended episode with its last row.
        episodes = np.resize(longest_first[start : start + batch_size], batch_size)
        last_steps = lengths[episodes] - 1
        for step in range(last_steps[0] + 1):
            rows = sorted_rows[offsets[episodes] + np.minimum(step, last_steps)]
            yield _BatchStep(step, rows, step <= last_steps)


def _to_32_bit(values: np.ndarray) -> Any:
    """Cast `values` to the dtype that an environment returns: float32 or int32."""
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


def _init_batch(task: Task, tracker: Any, observations: Array) -> State:
    return jax.vmap(tracker.initial_state)(encode_observations(task, observations))


def _step_batch(
    step_fn: TrialStepFn,
    task: Task,
    tracker: Any,
    states: State,
    experiences: Experience,
    steps: Array,
) -> tuple[TrialOutputs, State]:
    observations = encode_observations(task, experiences.observation)
    experiences = experiences._replace(observation=observations)
    in_axes = None, None, 0, 0, (0 if steps.ndim else None)
    return jax.vmap(step_fn, in_axes)(task, tracker, states, experiences, steps)
