"""State machine simulation of a whole run. Each comparison is computed once and then cached."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from pcmeta.config.validation import validate_choice
from pcmeta.evaluation.histories import HISTORY_EPSILONS
from pcmeta.similarity.cache import ComparisonCacheFile
from pcmeta.similarity.dissimilarity import MEASURES
from pcmeta.similarity.jobs import ComparisonJob, list_comparison_jobs, run_comparison_jobs
from pcmeta.similarity.mappers import get_mapper
from pcmeta.similarity.results import FLOOR_AGENT, STAGES, ComparisonKey, ComparisonResults
from pcmeta.storage.fingerprints.tasks import compute_analysis_digest
from pcmeta.storage.runs import Run, open_run, sanitize_filename

# These columns come first, and are present even if no task has a Bayes reference.
_LEADING_COLUMNS = (
    *("task", "agent", "seed", "stage", "direction", "state", "reference", "mapper"),
    *MEASURES,
    *("d_s_raw", "test_overlap", "d_o_bound", "d_q_bound"),
)


def compare_run(
    run: Run | str | Path, histories: str | None = None, mapper: str = "fast"
) -> pd.DataFrame:
    """Return a run's summary, joined with the trained agents' dissimilarities in the paper's view.

    Args:
        run: A run, or the path of its directory.
        histories: `bayes` or `exploring`, to compare on those only. By default both are used.
        mapper: `fast`, or `paper` for the network and optimiser of the paper's A.4.

    Returns:
        A row per task, agent and seed. The added columns are named MEASURE_DIRECTION_HISTORIES,
        such as `d_s_agent_to_bayes_exploring`.
    """
    run = open_run(run)
    references = list(HISTORY_EPSILONS)
    if histories:
        references = [validate_choice("histories", histories, HISTORY_EPSILONS)]
    jobs = [
        job
        for job in list_comparison_jobs(run, get_mapper(mapper))
        if job.key.agent != FLOOR_AGENT
        and (job.key.stage, job.key.state) == ("trained", "paper")
        and job.key.reference in references
    ]
    files = _locate_cache_files(run, jobs, mapper)
    _fill_cache(run, jobs, files)
    table = _load_results(files, mapper).table

    index = ["task", "agent", "seed"]
    wide = table.pivot(index=index, columns=["direction", "reference"], values=list(MEASURES))
    wide.columns = ["_".join(levels) for levels in wide.columns]
    return run.summary().join(wide, on=index)


def compute_comparisons(
    run: Run,
    analyses: Collection[str],
    mapper: str,
    on_progress: Callable[[float], None] | None = None,
) -> ComparisonResults:
    """Compute the comparisons that `analyses` need, unless they are cached.

    Args:
        run: The run whose checkpoints to compare.
        analyses: Any of `paper`, `controls` and `training`. Other names are ignored.
        mapper: `fast` or `paper`.
        on_progress: Called with the completed fraction, from 0 to 1.

    Returns:
        All comparisons in the cache for `mapper`, including those that `analyses` do not need.
    """
    jobs = list_comparison_jobs(run, get_mapper(mapper))
    files = _locate_cache_files(run, jobs, mapper)
    required_jobs = [job for job in jobs if job.key.analyses.intersection(analyses)]
    _fill_cache(run, required_jobs, files, on_progress)
    return _load_results(files, mapper)


def _locate_cache_files(
    run: Run, jobs: Sequence[ComparisonJob], mapper: str
) -> dict[ComparisonKey, ComparisonCacheFile]:
    tasks = {job.key.task for job in jobs}
    task_digests = {task: compute_analysis_digest(run.task(task)) for task in tasks}
    files = {}
    for job in jobs:
        task, agent, stage, state, histories = job.key
        files[job.key] = ComparisonCacheFile.from_inputs(
            directory=run.get_task_directory("analysis", task),
            name=f"{sanitize_filename(agent)}-{stage}-{state}-{histories}-{mapper}",
            settings=(task_digests[task], HISTORY_EPSILONS[histories], job.spec),
            arrays=(job.seeds, job.agents),
        )
    return files


def _fill_cache(
    run: Run,
    jobs: Sequence[ComparisonJob],
    files: Mapping[ComparisonKey, ComparisonCacheFile],
    on_progress: Callable[[float], None] | None = None,
) -> None:
    """Run those of `jobs` whose cache file is missing."""
    run_comparison_jobs(
        run,
        [job for job in jobs if not files[job.key].path.exists()],
        on_result=lambda key, comparison: files[key].write_comparison(comparison),
        on_progress=on_progress or (lambda fraction: None),
    )


def _load_results(
    files: Mapping[ComparisonKey, ComparisonCacheFile], mapper: str
) -> ComparisonResults:
    """Read those of `files` that exist, and join their tables."""
    comparisons = {key: file.read_comparison() for key, file in files.items() if file.path.exists()}
    tables = [
        comparison.table.assign(**key._asdict(), mapper=mapper)
        for key, comparison in comparisons.items()
    ]
    table = pd.concat(tables or [pd.DataFrame()], ignore_index=True)
    table = table.reindex(columns=list(dict.fromkeys([*_LEADING_COLUMNS, *table])))
    is_floor = table.agent == FLOOR_AGENT
    is_intermediate = ~table.stage.isin(STAGES)
    return ComparisonResults(
        table=table[~is_floor & ~is_intermediate].infer_objects(),
        floor=table[is_floor].drop(columns=["agent", "stage", "state"]),
        intermediate=table[is_intermediate],
        state_samples={key: comparison.state_samples for key, comparison in comparisons.items()},
        agents_with_belief={key.agent for key in files if key.state == "hidden"},
    )
