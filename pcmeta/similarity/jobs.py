"""The comparison jobs of a run: listing them, and running them in parallel."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pcmeta.agents.learned import LearnedAgent, detect_divergence
from pcmeta.backend import resources
from pcmeta.backend.executors import Executor, ThreadExecutor, detect_executor
from pcmeta.config.run_config import Condition
from pcmeta.evaluation.histories import HISTORY_EPSILONS, TOTAL_EPISODE_COUNT, select_bayes_view
from pcmeta.similarity.agent_comparison import (
    AgentComparison,
    compare_agents,
    sample_on_policy_states,
)
from pcmeta.similarity.mappers import Mapper
from pcmeta.similarity.mappers.fast import MAX_WIDTH
from pcmeta.similarity.results import FLOOR_AGENT, STAGES, TRACKED_HISTORIES, ComparisonKey
from pcmeta.similarity.seed_comparison import ComparisonCandidate, ComparisonSpec
from pcmeta.storage.runs import Run
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import index_tree

TRACKED_SEED_COUNT = 8  # the seeds whose intermediate checkpoints are compared too
_FLOOR_SEED_COUNT = 4
# Several groups run at once, so that one's compilation or slowest seed leaves no worker idle.
_CONCURRENT_GROUP_COUNT = 3
_CPU_MEMORY_FRACTION = 0.3  # of `_estimate_bytes_per_seed`, that a seed typically uses on a CPU


class ComparisonJob(NamedTuple):
    """The inputs of one comparison.

    Attributes:
        key: The comparison's identity.
        agents: The agents, stacked over `seeds`, or None for the floor.
        seeds: The seed numbers.
        spec: What to compare, or None if the task has no Bayes reference.
    """

    key: ComparisonKey
    agents: Any
    seeds: np.ndarray
    spec: ComparisonSpec | None

    @property
    def has_diverged(self) -> np.ndarray:
        """A boolean for each seed."""
        return detect_divergence(self.agents) if self.agents else np.zeros(len(self.seeds), bool)

    @property
    def plotted_seed_index(self) -> int:
        """The index of the first seed that did not diverge."""
        return int(self.has_diverged.argmin())


def list_comparison_jobs(run: Run, mapper: Mapper) -> list[ComparisonJob]:
    """Return a job with `mapper` for each comparison that the checkpoints of `run` allow."""
    jobs: list[ComparisonJob] = []
    for condition in run.config.conditions:
        if run.get_saved_updates(condition) is not None:
            jobs += _iterate_agent_jobs(run, condition, mapper)
    for task in run.config.tasks:
        if not run.task(task).has_reference:
            continue
        for histories, epsilon in HISTORY_EPSILONS.items():
            key = ComparisonKey(task, FLOOR_AGENT, "trained", "paper", histories)
            view = select_bayes_view(run.task(task), epsilon)
            spec = ComparisonSpec(view, scramble=True, mapper=mapper)
            jobs.append(ComparisonJob(key, None, run.seeds[:_FLOOR_SEED_COUNT], spec))
    return jobs


def run_comparison_jobs(
    run: Run,
    jobs: Sequence[ComparisonJob],
    on_result: Callable[[ComparisonKey, AgentComparison], None],
    on_progress: Callable[[float], None],
) -> None:
    """Run `jobs`, in groups that share their histories and the Bayes agent's states.

    Args:
        run: The run that the jobs belong to.
        jobs: Any of the jobs from `list_comparison_jobs`.
        on_result: Called with each job's key and result, from a background thread.
        on_progress: Called with the completed fraction, from 0 to 1, from any thread.
    """
    if not jobs:
        on_progress(1)
        return
    on_progress(0)
    groups = collections.defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.key.reference):
        groups[job.key.task, job.key.agent, job.key.reference, len(job.seeds)].append(job)
    executor = _select_executor(run, jobs)

    total_count, completed_count = sum(len(job.seeds) for job in jobs), 0
    progress_lock = threading.Lock()

    def process_group(group: list[ComparisonJob]) -> None:
        def report_seeds(seed_count: int) -> None:
            nonlocal completed_count
            with progress_lock:
                completed_count += seed_count * len(group)
                on_progress(completed_count / total_count)

        comparisons = _compare_group(run, group, executor, report_seeds)
        for job, comparison in zip(group, comparisons, strict=True):
            on_result(job.key, _mask_diverged_seeds(job, comparison))

    with limit_blas_threads(), ThreadPoolExecutor(_CONCURRENT_GROUP_COUNT) as pool:
        list(pool.map(process_group, groups.values()))


def _iterate_agent_jobs(run: Run, condition: Condition, mapper: Mapper) -> Iterator[ComparisonJob]:
    task, agent = condition.task, condition.agent
    saved_updates = run.get_saved_updates(condition) or 0
    stages = STAGES if saved_updates else STAGES[:1]
    agents_by_stage = {stage: run.agent(task, agent, stage=stage) for stage in stages}
    # Reading `reference_returns` plans the reference, once and before any thread needs it.
    if run.task(task).reference_returns.kind == "none":
        for stage, agents in agents_by_stage.items():
            key = ComparisonKey(task, agent, stage, "paper", "bayes")
            yield ComparisonJob(key, agents, run.seeds, None)
        return

    specs = _make_specs(condition, agents_by_stage["untrained"], mapper)
    for stage, agents in agents_by_stage.items():
        for histories in HISTORY_EPSILONS:
            for state, spec in specs.items():
                key = ComparisonKey(task, agent, stage, state, histories)
                yield ComparisonJob(key, agents, run.seeds, spec)
    tracked_seeds = slice(TRACKED_SEED_COUNT)
    for updates in run.kept(task, agent):
        if 0 < updates < saved_updates:
            agents = index_tree(run.agent(task, agent, updates=updates), tracked_seeds)
            key = ComparisonKey(task, agent, updates, "paper", TRACKED_HISTORIES)
            yield ComparisonJob(key, agents, run.seeds[tracked_seeds], specs["paper"])


def _make_specs(
    condition: Condition, agents: LearnedAgent, mapper: Mapper
) -> dict[str, ComparisonSpec]:
    """Return a spec for each view. An agent with no belief also gets a PCA of a belief's size."""
    specs = {view: ComparisonSpec(view, mapper=mapper) for view in index_tree(agents, 0).views()}
    if not agents.network.has_bottleneck:
        belief_size = 2 * condition.settings.latent  # a mean and a log-variance
        specs["pca"] = replace(specs["paper"], component_count=belief_size)
    return specs


def _compare_group(
    run: Run,
    group: Sequence[ComparisonJob],
    executor: Executor,
    on_seeds_done: Callable[[int], None],
) -> list[AgentComparison]:
    """Run jobs that have the same task, histories and seeds."""
    key, seeds = group[0].key, group[0].seeds
    task = run.task(key.task)
    if not task.has_reference:
        samples = [
            sample_on_policy_states(
                task, *index_tree((job.agents, job.seeds), job.plotted_seed_index)
            )
            for job in group
        ]
        on_seeds_done(len(seeds))
        return samples
    candidates = [ComparisonCandidate(job.agents, job.spec or ComparisonSpec()) for job in group]
    sampled_seeds = {
        index: job.plotted_seed_index
        for index, job in enumerate(group)
        if job.agents and "paper" in job.key.analyses
    }
    executor = executor.limit_group_size(_estimate_bytes_per_seed(run, key.task))
    epsilon = HISTORY_EPSILONS[key.reference]
    return compare_agents(task, candidates, seeds, epsilon, executor, sampled_seeds, on_seeds_done)


def _mask_diverged_seeds(job: ComparisonJob, comparison: AgentComparison) -> AgentComparison:
    """Set the measures of diverged seeds to NaN, and drop the state samples if all diverged."""
    table, samples = comparison
    is_diverged_row = table.seed.isin(job.seeds[job.has_diverged])
    for column in table.filter(regex="^(d_|tv)"):
        table[column] = table[column].mask(is_diverged_row)
    if job.has_diverged.all() or not samples:
        return AgentComparison(table, {})
    return AgentComparison(table, samples | {"seed": job.seeds[job.plotted_seed_index]})


def _select_executor(run: Run, jobs: Sequence[ComparisonJob]) -> Executor:
    """Return the default executor, with no more threads than can each hold one seed's states."""
    executor = detect_executor()
    if executor.batched:
        return executor
    tasks = {job.key.task for job in jobs}
    bytes_per_seed = max(_estimate_bytes_per_seed(run, task) for task in tasks)
    max_thread_count = int(resources.get_free_memory() / (_CPU_MEMORY_FRACTION * bytes_per_seed))
    if max_thread_count >= len(executor.workers):
        return executor
    return ThreadExecutor(max(max_thread_count, 1))


def _estimate_bytes_per_seed(run: Run, task: str) -> int:
    """Return an upper bound: 8 float32 copies of a state and a mapper's layer, at every step."""
    unit_count = max(condition.settings.hidden for condition in run.config.conditions) + MAX_WIDTH
    return 8 * 4 * unit_count * run.task(task).horizon * TOTAL_EPISODE_COUNT
