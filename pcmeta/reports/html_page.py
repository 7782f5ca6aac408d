"""The content of report.html that `pcmeta figures` writes."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pcmeta.plotting.captions import format_seed_count
from pcmeta.reports.behaviour import format_behaviour_table, format_episode_table
from pcmeta.reports.html_document import (
    render_collapsed_table,
    render_element,
    render_image,
    render_page,
    render_table,
    write_page,
)
from pcmeta.reports.machines_section import read_current_section
from pcmeta.similarity.claims import VERDICT_RULES
from pcmeta.similarity.dissimilarity import MEASURES, select_paper_rows
from pcmeta.similarity.onsets import ONSET_FRACTION
from pcmeta.similarity.seed_statistics import CONTEXT_COLUMNS
from pcmeta.storage.runs import Run
from pcmeta.utils.intervals import MEDIANS_CAPTION, MIN_SAMPLE_SIZE, Estimate

_MEASURES_TEXT = f"""\
D_s is the mapped states' squared error, as a share of the target's variance; d_s_raw is not
divided. D_o is the difference in discounted expected return between the two policies, D_q the
same with the Bayes action values for rewards, and tv their total-variation distance.
D_t is the error of one step of the target machine from a mapped state.
Cells give the median over seeds, with its 95% confidence interval for {MIN_SAMPLE_SIZE} or more
seeds, and then the mean ± SEM."""
_ONSETS_TEXT = f"""\
The environment steps at which regret, and D_s on exploring histories, had made \
{ONSET_FRACTION:.0%} of
their fall: medians over the seeds in which both fall by half or more. The ratio is that of D_s's
steps to regret's, with its 95% interval. Under 1, the state is Bayes-like before the behaviour."""


def write_report(
    run: Run, tables: dict[str, pd.DataFrame], figures: Iterable[Path], notes: list[str]
) -> None:
    """Write the run's report.html. The section of `pcmeta machines` is kept if it is up to date.

    Args:
        run: The run that is reported.
        tables: The tables of `make_figures`, by name.
        figures: The PNG files to embed.
        notes: What the report lacks, from `list_omissions`.
    """
    elements = [
        render_element("p", _describe_training(run)),
        *(render_element("p", f"Left out: {note}") for note in notes),
        render_element("h2", "The paper's claims"),
        render_table(tables["claims"]),
        render_element("p", VERDICT_RULES),
        render_element("h2", "Behaviour"),
        render_table(format_behaviour_table(run.summary())),
        render_element("p", MEDIANS_CAPTION),
        *_render_episode_section(tables.get("episode_returns")),
        render_element("h2", "Figures"),
        *map(render_image, figures),
        read_current_section(run),
        *_render_dissimilarity_section(tables),
        *_render_onsets_section(tables["onsets"]),
        *_render_config_section(run),
    ]
    write_page(run, render_page(run, elements))


def _describe_training(run: Run) -> str:
    preset = run.config.preset_description
    recipe = "the paper's recipe" if preset == "paper" else "not the paper's recipe"
    return f"{format_seed_count(run.config.seeds)}, from the preset {preset}, which is {recipe}."


def _render_episode_section(episode_returns: pd.DataFrame | None) -> list[str]:
    if episode_returns is None:
        return []
    by_task = episode_returns.groupby("task", sort=False)
    return [
        render_element("h2", "Return in each episode"),
        *(render_table(format_episode_table(rows)) for _, rows in by_task),
        render_element("p", f"Undiscounted. {MEDIANS_CAPTION}"),
    ]


def _render_dissimilarity_section(tables: dict[str, pd.DataFrame]) -> list[str]:
    dissimilarities = tables["dissimilarity"]
    statistics = _format_statistics(tables["dissimilarity_statistics"])
    floor_groups = tables["floor"].groupby(["task", "reference", "direction"], sort=False)
    overlaps = dissimilarities.groupby(["task", "reference"], sort=False).test_overlap.mean()
    return [
        render_element("h2", "Dissimilarities"),
        render_element("p", _MEASURES_TEXT),
        *(render_element("p", f"Mapper: {name}.") for name in dissimilarities.mapper.unique()),
        render_table(select_paper_rows(statistics).drop(columns=["reference", "state"])),
        render_collapsed_table("Every state and reference", statistics),
        render_collapsed_table(
            "Welch's tests between the agents (two-sided; p_holm is corrected within each family)",
            tables["welch"],
        ),
        render_collapsed_table("The floor", floor_groups[list(MEASURES)].mean().reset_index()),
        render_element(
            "p", "The share of test episodes that also occur in the mappers' training set:"
        ),
        render_table(overlaps.reset_index()),
    ]


def _format_statistics(statistics: pd.DataFrame) -> pd.DataFrame:
    """Pivot `statistics` to a column per measure, with "median [interval]; mean ± SEM" cells."""
    cells = []
    for row in statistics.itertuples():
        cell = Estimate(row.median, row.median_low, row.median_high).format_with_interval(".3g")
        cells.append(f"{cell}; {row.mean:.3g} ± {row.sem:.2g}" if row.seeds > 1 else cell)
    index = [*CONTEXT_COLUMNS, "agent", "state"]
    wide = statistics.assign(cell=cells).pivot(index=index, columns="measure", values="cell")
    return wide.rename_axis(columns=None).reset_index()


def _render_onsets_section(onsets: pd.DataFrame) -> list[str]:
    if onsets.empty:
        return []
    return [
        render_element("h2", "Over training"),
        render_element("p", _ONSETS_TEXT),
        render_table(onsets),
    ]


def _render_config_section(run: Run) -> list[str]:
    settings_by_condition = {
        f"{condition.agent} on {condition.task}": {
            name: str(value) for name, value in condition.to_dict()["settings"].items()
        }
        for condition in run.config.conditions
    }
    options = run.config.get_run_options() | run.versions
    return [
        render_element("h2", "Config"),
        render_table(pd.DataFrame(settings_by_condition).reset_index(names="setting")),
        render_element("p", ", ".join(f"{name} {value}" for name, value in options.items())),
    ]
