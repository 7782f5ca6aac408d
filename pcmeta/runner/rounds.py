"""Schedules training in short rounds, with progress reports and checkpoints between them.

All conditions advance by the same fraction in a round, so the workers stay busy even with one seed,
and an interrupted run has results for every condition. The length of a round adapts to the elapsed
time, which has no effect on what is learned.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pcmeta.backend import hosts
from pcmeta.backend.dry_run import LoweredProgram, compile_in_background
from pcmeta.backend.executors import Executor
from pcmeta.runner.training_group import TrainingGroup, TrainingJob, group_by_program

ROUND_SECONDS = 5.0
# With many seeds, rounds lengthen so that each of the executor's jobs outweighs its dispatch.
MIN_JOB_SECONDS = 0.05
SAVE_INTERVAL_SECONDS = 15.0
_MAX_STRIDE_GROWTH = 8  # from one round to the next


class Progress(NamedTuple):
    """The argument of `on_progress`.

    Attributes:
        fraction: The fraction of the updates that is done.
        steps_per_second: The environment steps per second, over all seeds and conditions. None
            until compilation has finished.
        seconds_left: The estimated time that remains. None until compilation has finished.
    """

    fraction: float
    steps_per_second: float | None
    seconds_left: float | None


class Milestone(NamedTuple):
    """The state of training at the end of a round."""

    time: float
    env_steps: int
    fraction: float

    def estimate_progress(self, baseline: Milestone) -> Progress:
        """Return the progress, with the rates that were measured since `baseline`."""
        seconds = self.time - baseline.time
        steps_per_second = (self.env_steps - baseline.env_steps) / seconds
        seconds_left = seconds * (1 - self.fraction) / (self.fraction - baseline.fraction)
        return Progress(self.fraction, steps_per_second, seconds_left)


class _SharedClock:
    """A clock that reads the same in all processes, so that they schedule the same rounds."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()

    def get_time(self) -> float:
        """Return the seconds since the clock's creation. All processes must call this."""
        return max(hosts.gather_results(lambda: time.monotonic() - self._start_time))


def train_in_rounds(
    jobs: Sequence[TrainingJob],
    executor: Executor,
    on_round: Callable[[Progress, Sequence[TrainingGroup]], None],
) -> None:
    """Train `jobs` to completion, and save their checkpoints. All processes must call this.

    Args:
        jobs: The unfinished blocks of seeds.
        executor: Runs the programs.
        on_round: Called before compilation, and then after each round, with the progress and the
            training groups.
    """
    clock = _SharedClock()
    update_counts = [job.condition.update_count for job in jobs]
    fraction = min((job.saved_updates or 0) / job.condition.update_count for job in jobs)
    on_round(Progress(fraction, None, None), [])
    with (
        # These threads only wait. The executor's workers do the training.
        ThreadPoolExecutor(len(executor.workers) + 2) as pool,
        compile_in_background() as queue_compilation,
    ):
        groups: list[TrainingGroup] = []
        hosts.gather_results(
            lambda: groups.extend(_start_groups(jobs, executor, pool, queue_compilation))
        )
        next_save_time = _save_groups(groups, clock)
        round_seconds = _select_round_seconds(groups, len(executor.workers))

        stride = 1 / min(update_counts)  # one update of each group, which finishes compilation
        baseline = None
        while fraction < 1:
            start_time = clock.get_time()
            fraction = min(fraction + stride, 1.0)
            train_round = functools.partial(_train_groups, groups, fraction, pool)
            env_steps = sum(hosts.gather_results(train_round))
            milestone = Milestone(clock.get_time(), env_steps, fraction)
            if fraction == 1 or milestone.time >= next_save_time:
                next_save_time = _save_groups(groups, clock)
            if baseline is None:
                baseline = milestone
                on_round(Progress(fraction, None, None), groups)
                continue
            on_round(milestone.estimate_progress(baseline), groups)
            elapsed = max(milestone.time - start_time, round_seconds / _MAX_STRIDE_GROWTH)
            stride = max(stride * round_seconds / elapsed, 1 / max(update_counts))


def _start_groups(
    jobs: Sequence[TrainingJob],
    executor: Executor,
    pool: ThreadPoolExecutor,
    queue_compilation: Callable[[LoweredProgram], object],
) -> list[TrainingGroup]:
    """Group `jobs` by program, queue their compilation, and initialize or restore their state."""
    groups, seed_count = [], 0
    for group_jobs in group_by_program(jobs):
        # Each group starts on the device after the previous one's, so small groups spread out.
        groups.append(TrainingGroup(group_jobs, executor.rotate_devices(seed_count)))
        seed_count += sum(len(job.local_seeds) for job in group_jobs)
    for group in groups:
        group.lower_programs(queue_compilation)
    list(pool.map(TrainingGroup.start_training, groups))
    return groups


def _train_groups(
    groups: Sequence[TrainingGroup], fraction: float, pool: ThreadPoolExecutor
) -> int:
    """Train all groups up to `fraction`, and return this process's total environment steps."""
    list(pool.map(TrainingGroup.train_until, groups, itertools.repeat(fraction)))
    return sum(int(group.env_steps.sum()) for group in groups)


def _save_groups(groups: Sequence[TrainingGroup], clock: _SharedClock) -> float:
    """Save checkpoints, and return the time of the next save. A save of over 1 s delays it."""
    start_time = clock.get_time()
    for group in groups:
        group.save_checkpoints()
    end_time = clock.get_time()
    return end_time + SAVE_INTERVAL_SECONDS * max(end_time - start_time, 1)


def _select_round_seconds(groups: Sequence[TrainingGroup], worker_count: int) -> float:
    """Return the target duration of a round, which is the same in all processes."""
    job_count = sum(len(group.executor.make_groups(len(group.seeds))) for group in groups)
    minimum_seconds = hosts.gather_results(lambda: MIN_JOB_SECONDS * job_count / worker_count)
    return max(ROUND_SECONDS, *minimum_seconds)
