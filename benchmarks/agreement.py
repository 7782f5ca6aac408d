"""Compare an executor's training and evaluation results with those of CPU threads."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend import resources
from pcmeta.backend.executors import Executor, ThreadExecutor
from pcmeta.config.agents import AgentConfig
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.storage.curves import EvaluationMetrics
from pcmeta.tasks import Task
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.training.trainer import TrainState
from pcmeta.utils.pytrees import copy_to_host, stack_trees


class Discrepancy(NamedTuple):
    """The difference between two executors in one quantity, and its tolerance."""

    quantity: str
    size: float
    tolerance: float

    @property
    def is_within_tolerance(self) -> bool:
        return self.size <= self.tolerance  # False for NaN


class _TrainingStates(NamedTuple):
    initial: TrainState
    after_first_update: TrainState
    final: TrainState


def measure_discrepancies(
    task: Task, agent: AgentConfig, seeds: np.ndarray, executor: Executor
) -> Iterator[Discrepancy]:
    """Train `seeds` of `agent` on `executor` and on CPU threads, and yield their differences.

    Training amplifies rounding errors, so only its first update is compared seed by seed. The
    final returns are compared as means over seeds.
    """
    cpu = ThreadExecutor(resources.get_core_count())
    actual = _record_training_states(task, agent, seeds, executor)
    expected = _record_training_states(task, agent, seeds, cpu)

    def evaluate_state(state: TrainState, evaluator: Executor) -> EvaluationMetrics:
        network = task.build_network(agent.to_static_config())
        agents = LearnedAgent(network, state.params, state.scales)
        return evaluate_agents(task, agents, seeds, 1, evaluator)

    weights = (_flatten_params(states.initial) for states in (actual, expected))
    yield Discrepancy("initial weights, relative", _compute_relative_error(*weights), 0.01)
    norms = (
        np.asarray(states.after_first_update.diagnostic_sums["gradient_norm"])
        for states in (actual, expected)
    )
    yield Discrepancy("first gradient's norm, relative", _compute_relative_error(*norms), 0.05)

    on_cpu = evaluate_state(expected.final, cpu)
    on_executor = evaluate_state(expected.final, executor)
    z_scores = np.abs(on_executor.returns - on_cpu.returns) / (on_cpu.sem + 1e-6)
    yield Discrepancy("return of the same weights, in standard errors", z_scores.max(), 3)

    returns = evaluate_state(actual.final, cpu).returns, on_cpu.returns
    standard_error = np.sqrt(np.var(returns, axis=1, ddof=1).sum() / len(seeds))
    z_score = abs(returns[0].mean() - returns[1].mean()) / (standard_error + 1e-6)
    yield Discrepancy("mean return after training, in standard errors", z_score, 4)


def _record_training_states(
    task: Task, agent: AgentConfig, seeds: np.ndarray, executor: Executor
) -> _TrainingStates:
    trainers = stack_trees([make_trainer(task, agent, executor.batched)] * len(seeds))
    initial = init_seeds(executor, trainers, seeds)
    after_first_update, _ = train_seeds(executor, trainers, initial, 0, 1)
    update_count = agent.settings.count_updates(task.horizon)
    final, _ = train_seeds(executor, trainers, after_first_update, 1, update_count)
    return copy_to_host(_TrainingStates(initial, after_first_update, final))


def _flatten_params(state: TrainState) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state.params)])


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
