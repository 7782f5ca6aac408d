"""The figure of `pcmeta fit`: the model comparison, one session, and stay probabilities."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from pcmeta.errors import check_input
from pcmeta.plotting.colors import BLUE, GREEN, GREY, ORANGE, make_distinct_colors
from pcmeta.plotting.panels import add_subfigure_rows, label_rows, shade_alternate_rows
from pcmeta.plotting.text_layout import LINE_HEIGHT, measure_extra_height, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme
from pcmeta.utils.intervals import estimate_statistic

_WIDTH = 8.0
_MAX_LABEL_WIDTH = 1.7
_MAX_BELIEF_LABELS = 7  # a larger belief has no legend
_MODEL_COLORS = (BLUE, ORANGE, GREEN)
_MEASURE_TITLES = {
    "bic_above_best": "BIC above the first model's (lower is better)",
    "held_out_per_trial": "Held-out log-likelihood per trial",
}
_CREATOR = "pcmeta fit"
# By suffix: the first bytes that Matplotlib writes, and the metadata entry. The first bytes exclude
# a LaTeX document that includes the figure, and with it the figure's metadata.
_FILE_MARKERS = {
    ".png": (b"\x89PNG", f"tEXtCreator\0{_CREATOR}".encode()),
    ".pdf": (b"%PDF-1.4\n%\xac\xdc \xab\xba", f"/Creator ({_CREATOR})".encode()),
}


class ExampleSession(NamedTuple):
    """The trials of one recorded episode.

    Attributes:
        name: The subject and the episode, for the title. It may be empty.
        trial: The trial numbers.
        action: The subject's actions.
        reward: The rewards.
        belief: The Bayes agent's belief, or None if the task has no reference.
        belief_labels: The name of each entry of `belief`.
        policies: The fitted action probabilities of up to three models, by name.
    """

    name: str
    trial: Int[np.ndarray, " trials"]
    action: Int[np.ndarray, " trials"]
    reward: Float[np.ndarray, " trials"]
    belief: Float[np.ndarray, "trials size"] | None
    belief_labels: tuple[str, ...]
    policies: Mapping[str, Float[np.ndarray, "trials actions"]]


class FitOverview(NamedTuple):
    """The content of the figure.

    Attributes:
        ranking: The result of `rank_models`.
        subjects: The ranking's measures for each subject and model.
        session: The episode to show.
        stay_probabilities: The probability of repeating an action, indexed by the previous outcome
            and the subject. The first column is the subjects' own, and the others are models'. If
            None, the panel is omitted.
    """

    ranking: pd.DataFrame
    subjects: pd.DataFrame
    session: ExampleSession
    stay_probabilities: pd.DataFrame | None


def check_figure_paths(stem: Path) -> None:
    """Raise `PcmetaError` if `stem`.png or `stem`.pdf exists and was not written by `draw_fits`."""
    for suffix, (signature, creator_entry) in _FILE_MARKERS.items():
        path = stem.with_name(stem.name + suffix)
        if not path.exists(follow_symlinks=False):
            continue
        content = path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else b""
        check_input(
            content.startswith(signature) and creator_entry in content,
            f"the figure would replace {path}, which is not marked as a figure of pcmeta fit; "
            "move that file, or choose another name for the output",
        )


@with_theme
def draw_fits(overview: FitOverview, stem: Path) -> None:
    """Draw `overview`, and write it to `stem`.png and `stem`.pdf."""
    model_labels = [wrap_text(name, _MAX_LABEL_WIDTH) for name in overview.ranking.model]
    model_height = 1.6 * LINE_HEIGHT + measure_extra_height(model_labels)
    heights = [0.7 + model_height * len(model_labels), 3.4]
    if overview.stay_probabilities is not None:
        heights.append(2.0)
    figure = Figure(figsize=(_WIDTH, sum(heights)))
    subfigures = add_subfigure_rows(figure, heights)
    _plot_model_comparison(subfigures[0], overview, model_labels)
    _plot_session(subfigures[1], overview.session)
    if overview.stay_probabilities is not None:
        _plot_stay_probabilities(subfigures[2].subplots(), overview.stay_probabilities)
    save_figure(figure, stem, metadata={"Creator": _CREATOR})


def _plot_model_comparison(
    subfigure: SubFigure, overview: FitOverview, model_labels: list[str]
) -> None:
    ranking, subjects = overview.ranking, overview.subjects
    model_y = range(len(model_labels))
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(subjects))
    subject_y = subjects.model.map(dict(zip(ranking.model, model_y, strict=True))) + jitter
    panels = subfigure.subplots(1, 2, sharey=True)
    for axes, (measure, title) in zip(panels, _MEASURE_TITLES.items(), strict=True):
        shade_alternate_rows(axes, len(model_labels))
        axes.plot(subjects[measure], subject_y, ".", color=GREY, alpha=0.4, ms=3, mew=0)
        low, high = ranking[f"{measure}_low"], ranking[f"{measure}_high"]
        axes.hlines(model_y, low, high, color="black", zorder=3)
        axes.plot(ranking[measure], model_y, "o", color="black", ms=4)
        axes.set_title(title)
    label_rows(panels[0], model_labels)


def _plot_session(subfigure: SubFigure, session: ExampleSession) -> None:
    heights = [1, 2] if session.belief is None else [1, 1.5, 2]
    panels = subfigure.subplots(len(heights), sharex=True, height_ratios=heights)
    title = f"One session: {session.name}" if session.name else "One session"
    panels[0].set_title(wrap_text(title, 0.7 * _WIDTH, TITLE_SIZE))
    _plot_choices(panels[0], session)
    if session.belief is not None:
        _plot_belief(panels[1], session)
    _plot_policies(panels[-1], session)


def _plot_choices(axes: Axes, session: ExampleSession) -> None:
    has_binary_rewards = np.isin(session.reward, (0, 1)).all()
    is_high = session.reward > (0.5 if has_binary_rewards else np.median(session.reward))
    for is_selected, face_color in [(is_high, "black"), (~is_high, "white")]:
        trials, actions = session.trial[is_selected], session.action[is_selected]
        axes.plot(trials, actions, "o", color="black", mfc=face_color, ms=2.5, mew=0.5)
    axes.set(ylabel="Action", ylim=(max(session.action.max(), 1) + 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    if has_binary_rewards:
        _add_side_legend(axes, axes.lines, ["rewarded", "unrewarded"])
    else:
        _add_side_legend(axes, axes.lines, ["reward above the median", "the rest"])


def _plot_belief(axes: Axes, session: ExampleSession) -> None:
    labels = session.belief_labels
    axes.set_prop_cycle(color=make_distinct_colors(len(labels)))
    axes.plot(session.trial, np.asarray(session.belief), lw=1)
    axes.set_ylabel("Bayes belief")
    if len(labels) <= _MAX_BELIEF_LABELS:
        _add_side_legend(axes, axes.lines, labels)


def _plot_policies(axes: Axes, session: ExampleSession) -> None:
    for policy, color in zip(session.policies.values(), _MODEL_COLORS, strict=False):
        has_two_actions = policy.shape[1] == 2
        actions = 0 if has_two_actions else session.action
        axes.plot(session.trial, policy[np.arange(len(policy)), actions], color=color, lw=1)
        axes.set_ylabel("Fitted P(action 0)" if has_two_actions else "Fitted P(choice)")
    axes.set(xlabel="Trial", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_side_legend(axes, axes.lines, session.policies)


def _plot_stay_probabilities(axes: Axes, table: pd.DataFrame) -> None:
    """Plot a bar for each outcome and column: the mean over subjects, with its 95% interval."""
    outcomes = table.index.unique(0)
    column_count = table.shape[1]
    bar_width = 0.8 / column_count
    for index, color in zip(range(column_count), (GREY, *_MODEL_COLORS), strict=False):
        estimates = [estimate_statistic(table.loc[outcome].iloc[:, index]) for outcome in outcomes]
        means, low, high = np.transpose(estimates)
        centers = np.arange(len(outcomes)) - 0.4 + (index + 0.5) * bar_width
        axes.bar(centers, means, bar_width, color=color)
        axes.vlines(centers, low, high, color="black", lw=1)
    axes.set_xticks(range(len(outcomes)), outcomes)
    axes.set(
        title="Repeats, by the previous trial's outcome", ylabel="Stay probability", ylim=(0, 1)
    )
    _add_side_legend(axes, axes.containers, table.columns)


def _add_side_legend(axes: Axes, handles: Iterable[Any], labels: Iterable[str]) -> None:
    labels = [wrap_text(label, _MAX_LABEL_WIDTH) for label in labels]
    axes.legend(list(handles), labels, loc="center left", bbox_to_anchor=(1, 0.5))
