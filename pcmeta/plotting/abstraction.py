"""Figures 1 and 2 of Lehnert, Littman and Frank: feature recovery, and transfer of abstractions."""

import math
from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from pcmeta.abstraction.recovery import EPSILONS, RecoveryResult, format_error_column
from pcmeta.abstraction.transfer import MIN_SOURCE_COUNT, TransferResult
from pcmeta.plotting.colors import BLUE, COLORMAP, GREY, ORANGE
from pcmeta.plotting.theme import save_figure, with_theme
from pcmeta.utils.pca import compute_pca

_SNAPSHOT_FRACTIONS = (0, 0.004, 0.012, 1)  # of training, at which the features are drawn
_GROUP_LABELS = {
    "reward": "highest total reward",
    "error": "lowest reward-sequence error",
    "size_matched": "random, with as many blocks as the low-error group",
}
_GROUP_COLORS = {"reward": ORANGE, "error": BLUE, "size_matched": GREY}


@with_theme
def draw_recovery(recovery: RecoveryResult, stem: Path) -> None:
    """Draw the loss, the value errors and one seed's features of `recovery`, and save at `stem`."""
    figure = Figure(figsize=(8, 5.2))
    grid = figure.add_gridspec(2, height_ratios=(1.15, 1))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    loss_axes, error_axes = top.subplots(1, 2)
    by_step = recovery.curves.groupby("step")
    medians, steps = by_step.median(), np.array(list(by_step.groups))

    low, high = by_step.loss.min(), by_step.loss.max()
    loss_axes.fill_between(steps, low, high, color=BLUE, alpha=0.2, lw=0)
    loss_axes.loglog(steps, medians.loss, color=BLUE)
    title = f"Loss: median and range of {len(recovery.table)} seeds"
    loss_axes.set(xlabel="step", ylabel="loss", title=title)
    _plot_value_errors(error_axes, steps, medians)
    _plot_feature_snapshots(bottom, steps, recovery)
    save_figure(figure, stem)


@with_theme
def draw_transfer(studies: Mapping[str, TransferResult], stem: Path) -> None:
    """Draw histograms of transfer rewards for each task family in `studies`, and save at `stem`."""
    column_count = min(2, len(studies))
    row_count = math.ceil(len(studies) / column_count)
    figure = Figure(figsize=(8, 0.4 + 2.6 * row_count))
    for position, (family, study) in enumerate(studies.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, position)
        _plot_histograms(axes, study)
        axes.set_title(f"{family}\n{_describe_tests(study)}", parse_math=False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(_GROUP_LABELS))
    save_figure(figure, stem)


def _plot_value_errors(axes: Axes, steps: np.ndarray, medians: pd.DataFrame) -> None:
    colors = mpl.colormaps[COLORMAP](np.linspace(0, 0.9, len(EPSILONS)))
    for epsilon, color in zip(EPSILONS, colors, strict=True):
        errors = medians[format_error_column(epsilon)]
        axes.loglog(steps, errors, color=color, label=f"ε = {epsilon:g}")
    axes.set(
        xlabel="step",
        ylabel="largest error over states",
        title="Values of ε-greedy policies: median",
    )
    axes.legend(loc="lower left")


def _plot_feature_snapshots(
    subfigure: SubFigure, steps: np.ndarray, recovery: RecoveryResult
) -> None:
    """Plot the features at several steps, all on the final features' two leading PCs."""
    centered = recovery.features - recovery.features.mean(1, keepdims=True)
    centered = np.pad(centered, ((0, 0), (0, 0), (0, 1)))  # so that one feature has two PCs too
    projection = compute_pca(centered[-1]).axes[:, :2]
    panels = subfigure.subplots(1, len(_SNAPSHOT_FRACTIONS), sharex=True, sharey=True)
    for axes, fraction in zip(panels, _SNAPSHOT_FRACTIONS, strict=True):
        index = np.abs(steps - fraction * steps[-1]).argmin()
        x, y = (centered[index] @ projection).T
        axes.scatter(
            x, y, c=recovery.true_partition, cmap=COLORMAP, s=16, edgecolors=GREY, linewidths=0.3
        )
        axes.set(xlabel="first principal axis", title=f"step {steps[index]:,}")
    panels[0].set_ylabel("second principal axis")
    subfigure.suptitle("The first seed's features, a point a state, coloured by bisimulation block")


def _describe_tests(study: TransferResult) -> str:
    if study.source_count < MIN_SOURCE_COUNT:
        return f"no test with fewer than {MIN_SOURCE_COUNT} source tasks"
    return (
        f"p = {study.compute_p_value('error', 'reward'):.1g} against reward, "
        f"{study.compute_p_value('error', 'size_matched'):.1g} against random"
    )


def _plot_histograms(axes: Axes, study: TransferResult) -> None:
    groups = {name: study.groups[name] for name in _GROUP_LABELS}
    rewards = np.concatenate(
        [group.transfer_rewards[group.weights > 0] for group in groups.values()]
    )
    margin = 1e3 * study.tolerance  # gives the bins a width when all rewards are equal
    bins = np.linspace(rewards.min() - margin, rewards.max() + margin, 41)
    for name, group in groups.items():
        counts, _ = np.histogram(group.transfer_rewards, bins, weights=group.weights)
        color, is_control = _GROUP_COLORS[name], name == "size_matched"
        alpha = 1 if is_control else 0.55
        axes.stairs(
            counts, bins, fill=not is_control, color=color, alpha=alpha, label=_GROUP_LABELS[name]
        )
        axes.axvline(group.mean(), color=color, linestyle="--", linewidth=1)
    axes.set(xlabel="total reward on the other tasks (dashed: mean)", ylabel="partitions")
