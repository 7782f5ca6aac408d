"""`pcmeta figures`: from a run's checkpoints to its tables, figures and HTML report."""

import collections
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pcmeta.config.validation import validate_choice
from pcmeta.errors import check_input
from pcmeta.evaluation.episode_returns import tabulate_episode_returns
from pcmeta.plotting.diagnostics import draw_diagnostics, select_diagnostic_columns
from pcmeta.plotting.episode_returns import draw_episode_returns
from pcmeta.plotting.settings import draw_settings
from pcmeta.reports.html_page import write_report
from pcmeta.reports.omissions import FigureName, list_omissions
from pcmeta.reports.paper_figures import (
    write_dissimilarity_figure,
    write_learning_figure,
    write_mapping_figure,
    write_training_figure,
)
from pcmeta.similarity.claims import evaluate_claims
from pcmeta.similarity.dissimilarity import DIRECTIONS, select_output_measures
from pcmeta.similarity.mappers import MAPPERS
from pcmeta.similarity.onsets import tabulate_checkpoints, tabulate_onsets
from pcmeta.similarity.results import ComparisonResults
from pcmeta.similarity.run_comparison import compare_run, compute_comparisons
from pcmeta.similarity.seed_statistics import aggregate_over_seeds
from pcmeta.similarity.significance import compute_welch_tests
from pcmeta.storage.directories import lock_figures
from pcmeta.storage.grids import Grid, open_run_or_grid
from pcmeta.storage.runs import Run
from pcmeta.utils.csv_files import write_csv

FIGURES: tuple[FigureName, ...] = (2, 3, 4, 5, "controls", "training", "diagnostics")
# The paper's number for the mapping figure of a task family. Other families are Fig. 4 too.
_MAPPING_FIGURE_NUMBERS = {"bernoulli": 4, "oracle": 5}


class FigureReport(NamedTuple):
    """The result of `make_figures`.

    Attributes:
        tables: The tables by name. Each is also saved as NAME.csv.
        figures: The paths of the PNG files. Each has a PDF beside it.
        left_out: A sentence for each thing that the results lack.
    """

    tables: dict[str, pd.DataFrame]
    figures: list[Path]
    left_out: list[str]


class FigureJob(NamedTuple):
    """A figure that a run has data for.

    Attributes:
        name: The entry of FIGURES that requests it.
        stem: The name of its files, without a suffix.
        draw: Writes the files, given their path without a suffix.
    """

    name: FigureName
    stem: str
    draw: Callable[[Path], None]


def make_figures(
    run: Run | Grid | str | Path,
    figures: Sequence[FigureName] = FIGURES,
    on_progress: Callable[[float], None] | None = None,
    mapper: str = "fast",
) -> FigureReport:
    """Compare the run's agents with the Bayes agent, and write the tables, figures and report.

    A run that is unfinished, or has one seed or agent, gets partial results. The comparisons are
    cached in the run's directory, so a second call only draws.

    Args:
        run: A run or a grid, or the path of its directory. Each setting of a grid gets its own
            results, and the grid's directory gets the joined tables and figures of all settings.
        figures: Any of the paper's Figs. 2 to 5, "controls", "training" and "diagnostics". The
            tables have the comparisons of Fig. 3, those that the other figures need, and any that
            are cached. With an empty list, all comparisons are computed and nothing is drawn.
        on_progress: Called with the completed fraction of the comparisons, from 0 to 1.
        mapper: `fast`, or `paper` for the network and optimiser of the paper's A.4.

    Returns:
        A named tuple: `tables`, by the names of their CSV files; `figures`, the paths of the PNG
        files; and `left_out`, a sentence for each thing that the results lack.

    Raises:
        PcmetaError: If an argument is invalid, or another process is writing the run's figures.
    """
    check_input(
        isinstance(figures, Collection) and all(name in FIGURES for name in figures),
        f"figures must be a list of some of {FIGURES}, not {figures!r}",
    )
    validate_choice("mapper", mapper, MAPPERS)
    run = open_run_or_grid(run)
    on_progress = on_progress or (lambda fraction: None)
    if isinstance(run, Grid):
        return _make_grid_figures(run, figures, on_progress, mapper)
    return _make_run_figures(run, figures, on_progress, mapper)


def list_figure_jobs(
    run: Run, results: ComparisonResults, checkpoint_table: pd.DataFrame
) -> list[FigureJob]:
    """Return a job for each figure that there is data for, except the diagnostics.

    Args:
        run: The run that is reported.
        results: Its comparisons.
        checkpoint_table: The result of `tabulate_checkpoints`.
    """
    jobs = [FigureJob(2, "fig2", partial(write_learning_figure, run, results))]
    if results.table.empty:
        return jobs
    write_figure_3 = partial(write_dissimilarity_figure, results)
    jobs.append(FigureJob(3, "fig3", write_figure_3))
    jobs.append(FigureJob("controls", "fig3-controls", partial(write_figure_3, controls=True)))
    counts: collections.Counter[int] = collections.Counter()
    for task in results.table.task.unique():
        number = _MAPPING_FIGURE_NUMBERS.get(run.task(task).family, 4)
        counts[number] += 1
        stem = f"fig{number}" if counts[number] == 1 else f"fig{number}-{counts[number]}"
        jobs.append(FigureJob(number, stem, partial(write_mapping_figure, run, results, task)))
    if not checkpoint_table.empty:
        draw = partial(write_training_figure, checkpoint_table)
        jobs.append(FigureJob("training", "training", draw))
    return jobs


def _make_run_figures(
    run: Run, figures: Sequence[FigureName], on_progress: Callable[[float], None], mapper: str
) -> FigureReport:
    analyses = {"paper", *map(str, figures or FIGURES)}
    with lock_figures(run.path):
        results = compute_comparisons(run, analyses, mapper, on_progress)
        tables = _compute_tables(run, results)
        _write_tables(tables, run.path)

        jobs = list_figure_jobs(run, results, tables["over_training"])
        if "episode_returns" in tables:  # it shows behaviour, so it is drawn with Fig. 2
            draw = partial(draw_episode_returns, tables["episode_returns"])
            jobs.insert(1, FigureJob(2, "episode_returns", draw))
        paths = []
        for job in jobs:
            if job.name in figures:
                job.draw(run.path / "figures" / job.stem)
                paths.append(run.path / "figures" / f"{job.stem}.png")
        if "diagnostics" in figures:
            paths += _write_diagnostics_figure(run, run.config.diagnostic_columns)

        notes = list_omissions(
            run,
            requested=figures,
            unrequested=[name for name in FIGURES if name not in figures],
            available=[job.name for job in jobs],
        )
        write_report(run, tables, paths, notes)
    return FigureReport(tables, paths, notes)


def _compute_tables(run: Run, results: ComparisonResults) -> dict[str, pd.DataFrame]:
    checkpoint_table = tabulate_checkpoints(run, results)
    tables = {
        "dissimilarity": results.table,
        "dissimilarity_statistics": aggregate_over_seeds(results.table),
        "welch": compute_welch_tests(results.table, run.summary()),
        "floor": results.floor,
        "claims": evaluate_claims(run, results.table),
        "over_training": checkpoint_table,
        "onsets": tabulate_onsets(checkpoint_table),
    }
    episode_returns = tabulate_episode_returns(run)
    return tables if episode_returns.empty else tables | {"episode_returns": episode_returns}


def _write_tables(tables: dict[str, pd.DataFrame], directory: Path) -> None:
    for name, table in tables.items():
        write_csv(table, directory / f"{name}.csv")


def _write_diagnostics_figure(run: Run | Grid, columns: Sequence[str]) -> list[Path]:
    """Return the path of the figure, or no path if the run is too old to have diagnostics."""
    curves = run.curves()
    if not select_diagnostic_columns(curves, columns):
        return []
    draw_diagnostics(curves, run.path / "figures" / "diagnostics", columns)
    return [run.path / "figures" / "diagnostics.png"]


def _make_grid_figures(
    grid: Grid, figures: Sequence[FigureName], on_progress: Callable[[float], None], mapper: str
) -> FigureReport:
    """Report each run of `grid`, join their tables, and draw the figures of all settings."""
    reports: dict[Run, FigureReport] = {}

    def report_run_progress(fraction: float) -> None:
        on_progress((len(reports) + fraction) / len(grid.runs))

    def join_tables(name: str) -> pd.DataFrame:
        return grid.table(lambda run: reports[run].tables[name])

    for run in grid.runs.values():
        reports[run] = _make_run_figures(run, figures, report_run_progress, mapper)
    tables = {name: join_tables(name) for name in reports[run].tables}
    _write_tables(tables, grid.path)

    paths = [_write_settings_figure(grid, tables["dissimilarity"], mapper)]
    paths += [path for report in reports.values() for path in report.figures]
    if "diagnostics" in figures:
        columns = [column for run in reports for column in run.config.diagnostic_columns]
        paths += _write_diagnostics_figure(grid, columns)
    notes = dict.fromkeys(note for report in reports.values() for note in report.left_out)
    return FigureReport(tables, paths, list(notes))


def _write_settings_figure(grid: Grid, dissimilarities: pd.DataFrame, mapper: str) -> Path:
    """Draw the regret, and each measure that Fig. 3 shows for any task, for all settings."""
    table = grid.table(lambda run: compare_run(run, "bayes", mapper))
    output_measures = select_output_measures(dissimilarities[dissimilarities.reference == "bayes"])
    titles = {"regret": "Regret"} | {
        f"{measure}_{direction}_bayes": f"${measure.capitalize()}$, {label}"
        for measure in ("d_s", *sorted(set(output_measures.values())))
        for direction, label in DIRECTIONS.items()
    }
    titles = {name: titles[name] for name in titles if name in table and table[name].count()}
    draw_settings(table, grid.path / "figures" / "settings", titles or {"return": "Return"})
    return grid.path / "figures" / "settings.png"
