"""Runs the stages of all searches concurrently, with progress reports and a save after each."""

import functools
import itertools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from pcmeta.backend import hosts
from pcmeta.backend.executors import Executor
from pcmeta.runner.request import ConditionKey
from pcmeta.runner.rounds import Milestone, Progress
from pcmeta.runner.tuning.planning import PlannedSearch
from pcmeta.runner.tuning.search import Stage, Trial, get_max_trial_count
from pcmeta.runner.tuning.trials import TrialBatch
from pcmeta.runner.warm_start import WarmStartRun

_REPORTS_PER_STAGE = 16


def run_stages(
    plan: PlannedSearch,
    executor: Executor,
    warm_start: WarmStartRun | None,
    on_progress: Callable[[Progress], None] | None,
) -> None:
    """Spend the rest of the budget of each search in `plan`. All processes must call this.

    Args:
        plan: The searches, which are updated in place and saved after each stage.
        executor: Runs the programs.
        warm_start: The run of `--init-from`, if any.
        on_progress: Called several times in each stage.
    """
    batch_size = -(-get_max_trial_count(plan.budget) // jax.process_count())  # ceiling division
    batches = {
        key: TrialBatch(
            plan.base, plan.get_condition(key), search, executor, batch_size, warm_start
        )
        for key, search in plan.searches.items()
    }
    meter = _ProgressMeter(plan, on_progress)
    # These threads only wait. The executor's workers do the training.
    with ThreadPoolExecutor(len(executor.workers) + 2) as pool:
        while stages := _plan_stages(plan):
            meter.start_stages(stages)
            run_local_trials = functools.partial(_run_local_trials, stages, batches, pool, meter)
            returns_by_process = hosts.gather_results(run_local_trials)
            for position, (key, stage) in enumerate(stages.items()):
                iterators = [iter(returns[position]) for returns in returns_by_process]
                returns = [next(iterators[_get_process_index(trial)]) for trial in stage.trials]
                plan.searches[key].record_stage(stage, returns)
            hosts.run_on_primary(plan.save_manifest)


def _plan_stages(plan: PlannedSearch) -> dict[ConditionKey, Stage]:
    """Return the next stage of each unfinished search."""
    stages = {key: search.plan_stage(plan.budget) for key, search in plan.searches.items()}
    return {key: stage for key, stage in stages.items() if stage}


def _get_process_index(trial: Trial) -> int:
    """Return the process that trains `trial`. It is the same at every rung."""
    return trial.candidate_index % jax.process_count()


def _run_local_trials(
    stages: Mapping[ConditionKey, Stage],
    batches: Mapping[ConditionKey, TrialBatch],
    pool: ThreadPoolExecutor,
    meter: _ProgressMeter,
) -> list[list[float]]:
    """Train and evaluate this process's trials, and return their returns for each of `stages`."""
    process_index = jax.process_index()
    local_stages = {
        key: Stage(trials, stage.fraction)
        for key, stage in stages.items()
        if (
            trials := [
                trial for trial in stage.trials if _get_process_index(trial) == process_index
            ]
        )
    }
    local_batches = [batches[key] for key in local_stages]
    list(pool.map(TrialBatch.start_stage, local_batches, local_stages.values()))
    for index in range(1, _REPORTS_PER_STAGE + 1):
        stage_fraction = index / _REPORTS_PER_STAGE
        steps = pool.map(TrialBatch.train_until, local_batches, itertools.repeat(stage_fraction))
        meter.report_progress(stage_fraction, sum(steps) * jax.process_count())
    evaluations = pool.map(TrialBatch.evaluate_trials, local_batches)
    returns = dict(zip(local_stages, evaluations, strict=True))
    return [returns.get(key, []) for key in stages]


class _ProgressMeter:
    """Reports the fraction of the total budget that is spent, with rates since the first report."""

    def __init__(self, plan: PlannedSearch, on_progress: Callable[[Progress], None] | None) -> None:
        self._plan, self._on_progress = plan, on_progress
        self._baseline: Milestone | None = None
        self._env_steps = 0
        self._start_cost = self._stage_cost = 0.0

    def start_stages(self, stages: Mapping[ConditionKey, Stage]) -> None:
        """Record the cost that is spent before `stages`, and their own."""
        searches = self._plan.searches
        self._start_cost = sum(search.cost for search in searches.values())
        self._stage_cost = sum(searches[key].compute_cost(stage) for key, stage in stages.items())

    def report_progress(self, stage_fraction: float, new_env_steps: int) -> None:
        """Call `on_progress`, now that `stage_fraction` of the current stages is done."""
        self._env_steps += new_env_steps
        cost = self._start_cost + stage_fraction * self._stage_cost
        fraction = cost / (self._plan.budget * len(self._plan.searches))
        milestone = Milestone(time.perf_counter(), self._env_steps, fraction)
        if self._baseline:
            progress = milestone.estimate_progress(self._baseline)
        else:  # the time until now is mostly compilation
            self._baseline, progress = milestone, Progress(fraction, None, None)
        if self._on_progress:
            self._on_progress(progress)
