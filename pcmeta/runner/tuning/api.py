"""`tune`, which searches the settings of each task and agent and then trains the winners."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pcmeta.backend import hosts
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.plotting.search import draw_search
from pcmeta.runner import sweeps
from pcmeta.runner.memory import check_memory_available, reserve_state_memory
from pcmeta.runner.rounds import Progress
from pcmeta.runner.tuning import winners
from pcmeta.runner.tuning.planning import PlannedSearch, plan_search
from pcmeta.runner.tuning.request import TuneRequest
from pcmeta.runner.tuning.search import get_max_trial_count
from pcmeta.runner.tuning.stages import run_stages
from pcmeta.runner.tuning.table import RUNG_COLUMNS, build_candidate_table
from pcmeta.storage.runs import Run
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.csv_files import write_csv


class TuneResult(NamedTuple):
    """The result of `tune`.

    Attributes:
        best: The finished run of the winning settings, in the subdirectory `best`.
        candidates: A row for each task, agent and candidate, as in candidates.csv.
        previous_best: The new path of the run of earlier winners, if this call has replaced them.
    """

    best: Run
    candidates: pd.DataFrame
    previous_best: Path | None


def tune(
    out: str | Path | None = None,
    *,
    on_progress: Callable[[Progress], None] | None = None,
    on_chunk: Callable[[pd.DataFrame], None] | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> TuneResult:
    """Search the settings of each agent on each task with an equal budget, and train the winners.

    The search selects on the sampled return, on seeds that no run uses. It never reads the Bayes
    reference. A setting that is given is not searched.

    Args:
        out: The output directory; by default runs/tune. It may hold this search unfinished, or the
            same with a lower budget or fewer seeds, agents or tasks.
        on_progress: As for `sweep`. Its `fraction` runs from 0 to 1 for the search, and then again
            for the winners.
        on_chunk: As for `sweep`. It receives only the winners' curves.
        executor: The CPU cores or GPUs to train on; by default all.
        **options: Those of `sweep` but `grid`. Also `budget`, the cost of each search in multiples
            of one seed's training, by default 20; and `space`, a dictionary from the settings to
            search to their bounds `(low, high)`.

    Returns:
        The run of the winners, and the table of all candidates.

    Raises:
        PcmetaError: If an option is invalid, the search does not fit in memory, or `out` is locked
            or holds something else.
    """
    request = TuneRequest.from_options(out=out, **options)
    return run_tuning(request, executor or detect_executor(), on_progress, on_progress, on_chunk)


def run_tuning(
    request: TuneRequest,
    executor: Executor,
    on_search_progress: Callable[[Progress], None] | None = None,
    on_winner_progress: Callable[[Progress], None] | None = None,
    on_chunk: Callable[[pd.DataFrame], None] | None = None,
) -> TuneResult:
    """Run the validated `request`, as `tune` does, with a progress callback for each phase."""
    hosts.get_seed_slices(request.seeds)  # raises if the winners would have too few seeds
    warm_start = sweeps.open_warm_start(request)
    plan = plan_search(request, warm_start)
    trial_count = get_max_trial_count(plan.budget)
    row_count = max(trial_count, request.seeds)
    hosts.gather_results(lambda: check_memory_available([plan.base], executor, row_count))

    with contextlib.ExitStack() as locks:
        hosts.run_on_primary(plan.lock_and_save, locks)
        with limit_blas_threads():
            search_executor = reserve_state_memory([plan.base], executor, row_count)
            run_stages(plan, search_executor, warm_start, on_search_progress)
        candidates = build_candidate_table(plan.searches)
        hosts.run_on_primary(_write_search_results, plan, candidates)

        winners_request = winners.make_winners_request(request, plan)
        archives: list[Path | None] = [None]
        hosts.run_on_primary(lambda: archives.append(winners.archive_outdated_run(winners_request)))
        best = sweeps.run_sweep(winners_request, on_winner_progress, on_chunk, executor)
        hosts.run_on_primary(winners.write_winners_config, request, winners_request, plan)
    assert isinstance(best, Run)
    return TuneResult(best, candidates, archives[-1])


def _write_search_results(plan: PlannedSearch, candidates: pd.DataFrame) -> None:
    write_csv(candidates, plan.path / "candidates.csv")
    draw_search(candidates, RUNG_COLUMNS, plan.path / "search")
