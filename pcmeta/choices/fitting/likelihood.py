"""A model's log-likelihood of recorded choices, batched over subjects and parameter values.

Derivatives are taken in forward mode, which stores nothing per trial and allows a loop of dynamic
length. So one compiled program serves all subjects.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from pcmeta.backend.compile_options import Effort, Workload, select_effort
from pcmeta.backend.executors import detect_executor
from pcmeta.choices.fitting.dataset import (
    FOLD_COUNT,
    ChoiceDataset,
    TrialInputs,
    pad_to_power_of_two,
)
from pcmeta.choices.fitting.derivatives import ValueAndDerivatives, compute_derivatives
from pcmeta.choices.fitting.model import FreeParameter, Model, compute_parameter_values
from pcmeta.choices.fitting.readouts import ReadoutModel
from pcmeta.choices.trials.recording import Recording
from pcmeta.errors import check_input, wrap_user_errors
from pcmeta.protocols import State
from pcmeta.utils.batching import make_batch_indices
from pcmeta.utils.pytrees import index_tree, select_tree

# The queries in one call of a compiled program. A small fit uses the small size.
_BATCH_SIZE = 64
_SMALL_BATCH_SIZE = 16
# The trials gathered from the dataset at once. One gather per trial is much slower.
_CHUNK_SIZE = 64

_ParameterValues = dict[str, Array]


class _TraceableModel(struct.PyTreeNode):
    """A model as a pytree, to pass to compiled programs.

    `function` is the model's `agent`, or its `policy_fn` if the trials have precomputed scores.
    """

    function: Callable
    parameters: tuple[FreeParameter, ...] = struct.field(pytree_node=False)

    def init(self, values: _ParameterValues, trial: TrialInputs) -> State:
        """Return the agent's state at the start of the episode of `trial`."""
        if trial.scores is not None:
            return ()
        agent = self.function(**values)
        state = agent.initial_state(trial.first_observation)
        # A loop's carry needs fixed dtypes, but a user's initial state may be integer or float32.
        next_state = jax.eval_shape(agent.update, state, trial.experience)
        return jax.tree.map(lambda leaf, spec: jnp.asarray(leaf, spec.dtype), state, next_state)

    def step(
        self, values: _ParameterValues, state: State, trial: TrialInputs
    ) -> tuple[State, distrax.Categorical]:
        """Return the state after `trial`, and the policy before it."""
        if trial.scores is not None:
            return state, self.function(trial.scores.astype(float), **values)
        agent = self.function(**values)
        state = select_tree(trial.is_first, self.init(values, trial), state)
        return agent.update(state, trial.experience), agent.policy(state)


class _ModelAndTrials(NamedTuple):
    model: _TraceableModel
    trials: TrialInputs


class _LikelihoodQuery(NamedTuple):
    """One subject at one point in parameter space or, with leading axes, a batch of those."""

    offset: Int[Array, ""]  # of the subject's first trial in the dataset
    trial_count: Int[Array, ""]
    point: Float[Array, " parameters"]
    fold_mask: Bool[Array, " folds"] | None = None  # the folds to differentiate


class _LikelihoodCarry(NamedTuple):
    state: State
    fold_sums: Float[Array, " folds"]


class LogLikelihood:
    """One model's log-likelihood of each subject's choices, in float64.

    Its methods take points in the unit cube of the model's parameters.

    Args:
        model: The model.
        recording: The trials.
        dataset: The same trials, from `ChoiceDataset.from_recording`.
        start_count: The optimizer's starts per fit, from which the workload is estimated.

    Raises:
        PcmetaError: If the model's agent cannot be traced, or its policy has the wrong shape.
    """

    def __init__(
        self, model: Model, recording: Recording, dataset: ChoiceDataset, start_count: int
    ) -> None:
        trials, function = dataset.trials, model.agent
        action_count = recording.task.actions.head_size
        workload_size = len(dataset.rows) * start_count
        if isinstance(model, ReadoutModel):
            scores = model.scorer.score_trials(recording)[dataset.rows]
            trials = trials._replace(scores=pad_to_power_of_two(scores))
            function = Partial(model.policy_fn)
            workload_size *= scores[0].size // action_count  # a network has scores for each seed
        effort = select_effort(Workload.FITTING, workload_size)
        problem_count = len(dataset.trial_counts) * (1 + FOLD_COUNT) * start_count
        is_small = effort is Effort.LOW or problem_count < _BATCH_SIZE

        self._dataset = dataset
        self._executor = detect_executor().with_options(effort=effort)
        self._batch_size = _SMALL_BATCH_SIZE if is_small else _BATCH_SIZE
        with jax.enable_x64():
            traceable_model = _TraceableModel(function, model.parameters)
            self._inputs = jax.device_put(_ModelAndTrials(traceable_model, trials))
            _validate_policy(model.name, self._inputs, action_count)

    def compute_by_fold(
        self,
        subjects: Int[np.ndarray, " queries"],
        points: Float[np.ndarray, "queries parameters"],
    ) -> Float[np.ndarray, "queries folds"]:
        """Return the log-likelihood by fold of each of `subjects`, at its row of `points`."""
        return self._map_queries(_compute_batch_values, subjects, points)

    def compute_with_derivatives(
        self,
        subjects: Int[np.ndarray, " queries"],
        points: Float[np.ndarray, "queries parameters"],
        fold_mask: Bool[np.ndarray, "queries folds"],
    ) -> ValueAndDerivatives:
        """Return `compute_by_fold` summed over the folds in `fold_mask`, and its derivatives."""
        return self._map_queries(_compute_batch_derivatives, subjects, points, fold_mask)

    def compute_action_probabilities(
        self, points: Float[np.ndarray, "subjects parameters"]
    ) -> Float[np.ndarray, "trials actions"]:
        """Return the policy before each recorded trial, at its subject's row of `points`."""
        trial_points = pad_to_power_of_two(np.repeat(points, self._dataset.trial_counts, 0))
        with jax.enable_x64():
            probabilities = _compute_policies(self._inputs, trial_points)
        return np.asarray(probabilities)[np.argsort(self._dataset.rows)]

    def _map_queries(
        self,
        function: Callable,
        subjects: np.ndarray,
        points: np.ndarray,
        fold_mask: np.ndarray | None = None,
    ) -> Any:
        """Apply `function` to the queries in batches, and return the results in their order."""
        trial_counts = self._dataset.trial_counts
        offsets = trial_counts.cumsum() - trial_counts
        columns: Any = offsets[subjects], trial_counts[subjects], points, fold_mask
        queries = _LikelihoodQuery(*columns)
        # A batch runs as long as its longest subject, so similar lengths are batched together.
        order = np.argsort(-trial_counts[subjects], kind="stable")
        batches = index_tree(queries, order[make_batch_indices(len(order), self._batch_size)])
        results = self._executor.map(function, self._inputs, batches, x64=True)
        return index_tree(results, np.divmod(np.argsort(order), self._batch_size))


def _validate_policy(model_name: str, inputs: _ModelAndTrials, action_count: int) -> None:
    def compute_first_logits(model: _TraceableModel, trials: TrialInputs) -> Any:
        values = compute_parameter_values(model.parameters, jnp.zeros(len(model.parameters)))
        trial = index_tree(trials, 0)
        _, policy = model.step(values, model.init(values, trial), trial)
        return policy.logits

    with wrap_user_errors(f"the model {model_name} fails"):
        shape = jax.eval_shape(compute_first_logits, *inputs).shape
    check_input(
        shape == (action_count,),
        f"the policy of {model_name} has logits of shape {shape}; expected ({action_count},), "
        "one for each action of the task",
    )


def _compute_fold_sums(
    inputs: _ModelAndTrials, max_trial_count: Array, query: _LikelihoodQuery
) -> Float[Array, " folds"]:
    """Sum log π(action) over one subject's trials, separately for each fold."""
    model, trials = inputs
    values = compute_parameter_values(model.parameters, query.point)

    def add_trial(
        carry: _LikelihoodCarry, masked_trial: tuple[TrialInputs, Array]
    ) -> tuple[_LikelihoodCarry, None]:
        trial, is_valid = masked_trial
        state, policy = model.step(values, carry.state, trial)
        is_chosen = jnp.arange(len(policy.logits)) == trial.experience.action
        is_own_fold = is_valid & (jnp.arange(FOLD_COUNT) == trial.fold)
        log_probability = jnp.sum(policy.logits, where=is_chosen)  # distrax normalizes the logits
        fold_sums = carry.fold_sums + jnp.where(is_own_fold, log_probability, 0)
        return _LikelihoodCarry(state, fold_sums), None

    def add_chunk(chunk_index: Array, carry: _LikelihoodCarry) -> _LikelihoodCarry:
        indices = chunk_index * _CHUNK_SIZE + jnp.arange(_CHUNK_SIZE)
        chunk = index_tree(trials, query.offset + jnp.minimum(indices, query.trial_count - 1))
        carry, _ = jax.lax.scan(add_trial, carry, (chunk, indices < query.trial_count))
        return carry

    initial_state = model.init(values, index_tree(trials, query.offset))
    chunk_count = -(-max_trial_count // _CHUNK_SIZE)
    carry = _LikelihoodCarry(initial_state, jnp.zeros(FOLD_COUNT))
    return jax.lax.fori_loop(0, chunk_count, add_chunk, carry).fold_sums


def _compute_batch_values(
    inputs: _ModelAndTrials, queries: _LikelihoodQuery
) -> Float[Array, "queries folds"]:
    return jax.vmap(Partial(_compute_fold_sums, inputs, queries.trial_count.max()))(queries)


def _compute_batch_derivatives(
    inputs: _ModelAndTrials, queries: _LikelihoodQuery
) -> ValueAndDerivatives:
    def sum_selected_folds(points: Array) -> Float[Array, " queries"]:
        fold_sums = _compute_batch_values(inputs, queries._replace(point=points))
        return jnp.sum(fold_sums, 1, where=queries.fold_mask)

    return compute_derivatives(sum_selected_folds, queries.point)


@jax.jit
def _compute_policies(
    inputs: _ModelAndTrials, points: Float[Array, "trials parameters"]
) -> Float[Array, "trials actions"]:
    model, trials = inputs

    def step(
        state: State, values_and_trial: tuple[_ParameterValues, TrialInputs]
    ) -> tuple[State, Array]:
        values, trial = values_and_trial
        state, policy = model.step(values, state, trial)
        return state, policy.probs

    sequence = compute_parameter_values(model.parameters, points), trials
    _, probabilities = jax.lax.scan(step, model.init(*index_tree(sequence, 0)), sequence)
    return probabilities
