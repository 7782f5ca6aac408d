"""Trains, evaluates and saves the seeds and settings that share one compiled program."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend import hosts
from pcmeta.backend.compile_options import Workload, select_effort
from pcmeta.backend.dry_run import DryRunExecutor, LoweredProgram
from pcmeta.backend.executors import Executor
from pcmeta.config.run_config import Condition
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.runner.planning import PlannedRun
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.storage.checkpoints import Checkpoint, SeedArrays
from pcmeta.storage.curves import (
    CurveColumns,
    average_diagnostics,
    build_curve_table,
    concatenate_curves,
)
from pcmeta.storage.runs import Run, SeedBlock
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.training.soap import pack_soap_states, unpack_soap_states
from pcmeta.training.soap_refresh import drop_unused_refresh
from pcmeta.training.trainer import Trainer, Weights
from pcmeta.utils.pytrees import concatenate_trees, copy_to_host, index_tree, stack_trees

MAX_STEPS_PER_CALL = 2**31  # a compiled program counts environment steps in 32 bits


class TrainingJob(NamedTuple):
    """One block of seeds of one condition, in one run.

    Attributes:
        run: The run.
        condition: The task and the agent.
        block: The seeds and their checkpoints.
        warm_start: The run of `--init-from`, if any.
    """

    run: PlannedRun
    condition: Condition
    block: SeedBlock
    warm_start: WarmStartRun | None = None

    @property
    def saved_updates(self) -> int | None:
        """The update count of the latest checkpoint, or None if there is none."""
        return self.block.checkpoints.get_latest_updates()

    @property
    def local_seed_slice(self) -> slice:
        """The indices in the block of the seeds that this process trains."""
        return hosts.get_local_seed_slice(len(self.block.seeds))

    @property
    def local_seeds(self) -> np.ndarray:
        """The seeds that this process trains."""
        return self.block.seeds[self.local_seed_slice]

    def build_trainer(self, batched: bool) -> Trainer:
        """Return the condition's trainer. `batched` is whether the executor vectorizes seeds."""
        task = self.run.task(self.condition.task)
        config = self.run.get_agent_config(self.condition)
        earlier_updates = self.condition.origin.updates if self.condition.origin else 0
        return drop_unused_refresh(make_trainer(task, config, batched, earlier_updates))

    def load_initial_weights(self) -> Weights | None:
        """Return the local seeds' warm-start weights, or None if a checkpoint supersedes them."""
        if not (self.warm_start and self.condition.origin) or self.saved_updates is not None:
            return None
        return self.warm_start.load_weights(self.condition.origin, self.local_seeds)


class ResumeState(NamedTuple):
    """What resuming needs besides the weights, with the seed as the first axis of every array.

    The paths of its leaves are keys in checkpoints, so renaming or reordering any of them needs a
    migration. `opt_state` has SOAP's statistics unpacked. The other fields but `env_steps` are as
    in `TrainState`.
    """

    env_steps: np.ndarray
    opt_state: PyTree
    replay_buffer: PyTree
    diagnostic_sums: PyTree
    lanes: PyTree


def group_by_program(jobs: Iterable[TrainingJob]) -> list[list[TrainingJob]]:
    """Group the `jobs` that differ only in traced coefficients and seeds, at equal progress."""
    groups = collections.defaultdict(list)
    for job in jobs:
        condition = job.condition
        key = (
            condition.task,
            condition.agent_config.to_static_config(),
            condition.update_count,
            condition.origin and condition.origin.agent,
            job.saved_updates,
        )
        groups[key].append(job)
    return list(groups.values())


def make_quadratic_schedule(update_count: int, point_count: int) -> np.ndarray:
    """Return 0 and up to `point_count` further update counts, the last being `update_count`.

    They are denser early in training, where most is learned.
    """
    fractions = np.linspace(0, 1, point_count + 1) ** 2
    return np.unique(np.ceil(fractions * update_count).astype(int))


class TrainingGroup:
    """The training state of this process's seeds of several jobs, stacked along a first axis.

    On GPUs the state stays on the devices. Only evaluations and saves copy from it.

    Args:
        jobs: One of the lists from `group_by_program`.
        executor: Runs the programs.

    Attributes:
        seeds: The seed of each row.
        updates: The number of completed updates.
        env_steps: The environment steps so far of each row.
        state: The stacked `TrainState`, once `start_training` has been called.
    """

    def __init__(self, jobs: Sequence[TrainingJob], executor: Executor) -> None:
        self.jobs = jobs
        self.executor = executor
        self.seeds = np.concatenate([job.local_seeds for job in jobs])
        self.updates = 0
        self.env_steps = np.zeros(len(self.seeds), int)

        # The jobs agree in everything that is read from the first.
        condition, config = jobs[0].condition, jobs[0].run.config
        self._update_count = condition.update_count
        self._max_updates_per_call = max(MAX_STEPS_PER_CALL // condition.steps_per_update, 1)
        self._eval_steps = config.eval_steps
        self._evaluation_schedule = make_quadratic_schedule(self._update_count, config.curve_points)
        # The first and the last weights have checkpoints of their own.
        self._snapshot_schedule = make_quadratic_schedule(self._update_count, config.keep)[1:-1]
        total_steps = self._update_count * condition.steps_per_update
        self._effort = select_effort(Workload.TRAINING, total_steps, self._update_count)

        trainers = [job.build_trainer(executor.batched) for job in jobs]
        self._task, self._network = trainers[0].task, trainers[0].network
        self._seed_counts = [len(job.local_seeds) for job in jobs]
        job_indices = np.arange(len(jobs)).repeat(self._seed_counts)
        self._trainers = index_tree(stack_trees(trainers), job_indices)
        self._initial_weights = concatenate_trees([job.load_initial_weights() for job in jobs])

        self._curve: CurveColumns = {}
        self._weight_snapshots: Weights | None = None
        self._saved_updates = jobs[0].saved_updates
        self._reported_updates = -1 if self._saved_updates is None else self._saved_updates

    def lower_programs(self, on_program: Callable[[LoweredProgram], object]) -> None:
        """Pass the programs of initialization, training and evaluation to `on_program`."""
        dry_run = DryRunExecutor(self.executor, on_program)
        state = init_seeds(dry_run, self._trainers, self.seeds, self._initial_weights)
        train_seeds(dry_run.with_options(effort=self._effort), self._trainers, state, 0, 1)
        agents = LearnedAgent(self._network, state.params, state.scales)
        evaluate_agents(self._task, agents, self.seeds, 1, dry_run)

    def start_training(self) -> None:
        """Initialize `state`. Then restore the latest checkpoint, or evaluate if there is none."""
        self.state = init_seeds(self.executor, self._trainers, self.seeds, self._initial_weights)
        if self._saved_updates is None:
            self._record_evaluation()
        else:
            self._restore_checkpoints(self._saved_updates)

    def train_until(self, fraction: float) -> None:
        """Train until `fraction` of the updates is done, with the evaluations and snapshots due."""
        target = round(fraction * self._update_count)
        events = np.union1d(self._evaluation_schedule, self._snapshot_schedule)
        executor = self.executor.with_options(effort=self._effort)
        while self.updates < target:
            next_event = int(events[events > self.updates][0])
            stop = min(next_event, target, self.updates + self._max_updates_per_call)
            self.state, env_steps = train_seeds(
                executor, self._trainers, self.state, self.updates, stop
            )
            self.updates = stop
            self.env_steps = self.env_steps + np.asarray(env_steps)
            if stop in self._evaluation_schedule:
                self._record_evaluation()
            if stop in self._snapshot_schedule:
                self._record_snapshot()

    def save_checkpoints(self) -> None:
        """Save a checkpoint of each job, if it has advanced. All processes must call this."""
        if self._saved_updates == self.updates:
            return
        # The initial state is recomputed from the seeds, and the final one is never resumed.
        is_resumable = 0 < self.updates < self._update_count
        checkpoint = Checkpoint(
            updates=self.updates,
            evaluation_updates=self._evaluation_updates,
            snapshot_updates=[int(due) for due in self._snapshot_schedule if due <= self.updates],
            reference_returns=self._task.reference_returns,
            seed_arrays=SeedArrays(
                weights=self._copy_weights(),
                curve=self._curve,
                weight_snapshots=self._weight_snapshots,
                resume_state=self._copy_resume_state() if is_resumable else None,
            ),
        )
        for job, rows in self._list_job_rows():
            job.block.checkpoints.save(checkpoint.select_seeds(rows), len(job.block.seeds))
        self._saved_updates = self.updates

    def collect_new_rows(self) -> Iterator[tuple[Run, pd.DataFrame]]:
        """Yield each job's run and its rows of curves.csv since the previous call.

        All processes must call this.
        """
        previous_updates, self._reported_updates = self._reported_updates, self.updates
        if self._evaluation_updates[-1] <= previous_updates:
            return
        for job, rows in self._list_job_rows():
            table = build_curve_table(
                job.condition,
                job.block.seeds,
                self._evaluation_updates,
                _gather_curve(index_tree(self._curve, rows)),
                self._task.reference_returns,
                job.run.config.diagnostic_columns,
            )
            yield job.run, table[table.updates > previous_updates]

    @property
    def _evaluation_updates(self) -> np.ndarray:
        """The update count at each evaluation so far."""
        return self._evaluation_schedule[self._evaluation_schedule <= self.updates]

    def _list_job_rows(self) -> list[tuple[TrainingJob, slice]]:
        """Return each job with the slice of the stacked arrays that holds its seeds."""
        stops = np.cumsum(self._seed_counts)
        return [
            (job, slice(stop - count, stop))
            for job, count, stop in zip(self.jobs, self._seed_counts, stops, strict=True)
        ]

    def _copy_weights(self) -> Weights:
        return copy_to_host(Weights(self.state.params, self.state.scales))

    def _copy_resume_state(self) -> ResumeState:
        resume_state = ResumeState(
            env_steps=self.env_steps,
            opt_state=unpack_soap_states(copy_to_host(self.state.opt_state)),
            replay_buffer=self.state.replay_buffer,
            diagnostic_sums=self.state.diagnostic_sums,
            lanes=self.state.lanes,
        )
        return copy_to_host(resume_state)

    def _restore_checkpoints(self, updates: int) -> None:
        initial_resume_state = self._copy_resume_state()
        saved_per_job = [
            job.block.checkpoints.load_for_resume(
                updates, job.local_seed_slice, index_tree(initial_resume_state, rows)
            )
            for job, rows in self._list_job_rows()
        ]
        weights = concatenate_trees([saved.weights for saved in saved_per_job])
        resume_state = concatenate_trees([saved.resume_state for saved in saved_per_job])
        snapshots = concatenate_trees([saved.weight_snapshots for saved in saved_per_job])
        self._curve = concatenate_curves([saved.curve for saved in saved_per_job])
        self._weight_snapshots = snapshots
        self.updates = updates
        self.env_steps = resume_state.env_steps
        self.state = self.state._replace(
            params=weights.params,
            scales=weights.scales,
            opt_state=pack_soap_states(self.state.opt_state, resume_state.opt_state),
            replay_buffer=resume_state.replay_buffer,
            diagnostic_sums=resume_state.diagnostic_sums,
            lanes=resume_state.lanes,
        )

    def _record_evaluation(self) -> None:
        """Append an evaluation to the curve, and reset the sums of the diagnostics."""
        if self.updates == self._update_count:
            # The final evaluation is long, and its episodes do not depend on `curve_points`.
            step_count, evaluation_index = self._eval_steps, 0
        else:
            step_count, evaluation_index = 1, len(self._evaluation_updates)  # one batch of episodes
        agents = LearnedAgent(self._network, *self._copy_weights())
        metrics = evaluate_agents(
            self._task, agents, self.seeds, step_count, self.executor, evaluation_index
        )
        sums = copy_to_host(self.state.diagnostic_sums)
        point = {"env_steps": self.env_steps, **metrics._asdict(), **average_diagnostics(sums)}
        self._curve = concatenate_curves([self._curve, index_tree(point, np.s_[:, None])], axis=1)
        self.state = self.state._replace(diagnostic_sums=jax.tree.map(np.zeros_like, sums))

    def _record_snapshot(self) -> None:
        snapshots = index_tree(self._copy_weights(), np.s_[:, None])
        if self._weight_snapshots:
            snapshots = concatenate_trees([self._weight_snapshots, snapshots], 1)
        self._weight_snapshots = snapshots


def _gather_curve(local_curve: CurveColumns) -> CurveColumns:
    """Concatenate the seeds of each process's `local_curve`. All processes must call this."""
    curves = hosts.gather_results(
        lambda: {name: column.tolist() for name, column in local_curve.items()}
    )
    return {name: np.concatenate([curve[name] for curve in curves]) for name in local_curve}
