"""Trains and evaluates the trials of one search in memory, as rows of one stacked trainer."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.compile_options import Workload, select_effort
from pcmeta.backend.executors import Executor
from pcmeta.config.run_config import Condition
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.runner.planning import PlannedRun
from pcmeta.runner.training_group import MAX_STEPS_PER_CALL
from pcmeta.runner.tuning.search import Search, Stage, Trial
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.training.soap_refresh import drop_unused_refresh
from pcmeta.training.trainer import Trainer, TrainState
from pcmeta.utils.batching import make_batch_indices
from pcmeta.utils.pytrees import copy_to_host, index_tree, stack_trees

_EVALUATION_SEED = -1  # negative, as `Trial.seed` is


class TrialBatch:
    """The training state of this process's trials in the current stage of one search.

    Args:
        run: The untuned run.
        condition: One of its conditions.
        search: The search for that condition.
        executor: Runs the programs.
        batch_size: A vectorizing executor's stages are padded to this many rows, so that they share
            one compiled program.
        warm_start: The run of `--init-from`, if any. All trials start from its first seed.
    """

    _state: TrainState  # set by `start_stage`

    def __init__(
        self,
        run: PlannedRun,
        condition: Condition,
        search: Search,
        executor: Executor,
        batch_size: int,
        warm_start: WarmStartRun | None,
    ) -> None:
        # Without a planner, evaluation sums the sampled rewards and cannot use the Bayes reference.
        self._task = dataclasses.replace(run.task(condition.task), planner=None)
        self._agent_config = run.get_agent_config(condition)
        self._eval_steps = run.config.eval_steps
        self._condition, self._search, self._warm_start = condition, search, warm_start
        self._executor, self._batch_size = executor, batch_size
        self._trials: list[Trial] = []
        self._updates = self._start_updates = self._stop_updates = 0

    def start_stage(self, stage: Stage) -> None:
        """Prepare to train the trials of `stage`.

        Trials of the previous stage continue from their state. Others start from initialization.
        """
        trials = stage.trials
        previous_trials, self._trials = self._trials, trials
        row_count = max(self._batch_size, len(trials)) if self._executor.batched else len(trials)
        rows = [trials[index] for index in make_batch_indices(len(trials), row_count)[0]]
        self._trainers = stack_trees([self._build_trainer(trial) for trial in rows])
        if set(trials) <= set(previous_trials):
            previous_rows = np.array([previous_trials.index(trial) for trial in rows])
            self._state = index_tree(copy_to_host(self._state), previous_rows)
        else:
            self._initialize_state(rows)
        self._start_updates = self._updates
        self._stop_updates = math.ceil(stage.fraction * self._condition.update_count)

    def train_until(self, stage_fraction: float) -> int:
        """Train until `stage_fraction` of the stage is done, and return the environment steps."""
        condition = self._condition
        stage_updates = self._stop_updates - self._start_updates
        target = self._start_updates + round(stage_fraction * stage_updates)
        total_steps = condition.update_count * condition.steps_per_update
        effort = select_effort(Workload.TRAINING, total_steps, condition.update_count)
        executor = self._executor.with_options(effort=effort)
        step_count = 0
        while self._updates < target:
            max_updates = max(MAX_STEPS_PER_CALL // condition.steps_per_update, 1)
            stop = min(target, self._updates + max_updates)
            self._state, env_steps = train_seeds(
                executor, self._trainers, self._state, self._updates, stop
            )
            self._updates = stop
            step_count += int(np.asarray(env_steps, int)[: len(self._trials)].sum())
        return step_count

    def evaluate_trials(self) -> list[float]:
        """Return each trial's mean sampled return, on episodes that are common to all trials."""
        weights = copy_to_host((self._state.params, self._state.scales))
        agents = LearnedAgent(self._trainers.network, *weights)
        seeds = np.full(len(self._trainers.total_updates), _EVALUATION_SEED)
        step_count = math.ceil(self._eval_steps * self._updates / self._condition.update_count)
        metrics = evaluate_agents(self._task, agents, seeds, step_count, self._executor)
        return metrics.returns[: len(self._trials)].tolist()

    def _build_trainer(self, trial: Trial) -> Trainer:
        settings = self._search.resolve_settings(trial.candidate_index)
        config = dataclasses.replace(self._agent_config, settings=settings)
        earlier_updates = self._condition.origin.updates if self._condition.origin else 0
        trainer = make_trainer(self._task, config, self._executor.batched, earlier_updates)
        return drop_unused_refresh(trainer)

    def _initialize_state(self, rows: Sequence[Trial]) -> None:
        weights = None
        if self._warm_start and self._condition.origin:
            source_seeds = np.full(len(rows), self._warm_start.seeds[0])
            weights = self._warm_start.load_weights(self._condition.origin, source_seeds)
        seeds = np.array([trial.seed for trial in rows])
        self._state = init_seeds(self._executor, self._trainers, seeds, weights)
        self._updates = 0
