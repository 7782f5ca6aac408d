"""State spaces as scatter plots, coloured by the policy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pcmeta.envs.actions import ActionSpace, ContinuousActions
from pcmeta.plotting.colors import COLORMAP
from pcmeta.utils.pca import compute_pca

_MAX_TRAJECTORY_STEPS = 10  # a longer line would hide the points
_MAX_SPARSE_STATE_COUNT = 400
_TRAJECTORY_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.7}
_START_STYLE: dict[str, Any] = {"color": "black", "marker": "s", "ms": 8, "mfc": "none", "ls": ""}


class StateSample(NamedTuple):
    """A machine's states in some episodes.

    Attributes:
        states: The state vectors.
        policy: The action probabilities at each state.
        mask: 1 until an episode's end.
        entry_labels: The axis label of each entry of a state, if it has any.
    """

    states: Float[np.ndarray, "time episodes size"]
    policy: Float[np.ndarray, "time episodes actions"]
    mask: Float[np.ndarray, "time episodes"]
    entry_labels: tuple[str, ...] = ()


class PlaneProjection(NamedTuple):
    """The map (state − `mean`) @ `axes` onto a plane, and the `labels` of its two axes."""

    mean: Float[np.ndarray, " size"]
    axes: Float[np.ndarray, "size 2"]
    labels: tuple[str, ...]

    @classmethod
    def from_sample(cls, sample: StateSample) -> Self:
        """Use the entries of `sample` if it has at most two, and otherwise its leading PCs."""
        points = sample.states[sample.mask > 0]
        size = points.shape[1]
        if size <= 2:
            labels = (*sample.entry_labels, "entry 1", "entry 2")[:2]
            return cls(np.zeros(size), np.eye(size, 2), labels)
        variances, axes = compute_pca(points)
        fractions = variances[:2] / max(variances.sum(), 1e-30)
        labels = tuple(f"PC {index + 1} ({abs(fractions[index]):.0%})" for index in range(2))
        # A component that is only rounding noise would be stretched over the whole panel.
        return cls(points.mean(0), axes[:, :2] * (fractions > 1e-9), labels)


class PolicyColorScale(NamedTuple):
    """Colours for policies.

    Attributes:
        mappable: Converts a scalar to a colour.
        label: The label of the colour bar.
        summarize_policy: Reduces the last axis of action probabilities to that scalar.
    """

    mappable: ScalarMappable
    label: str
    summarize_policy: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_actions(cls, actions: ActionSpace) -> Self:
        """Colour by the mean of continuous `actions`, by P(1) of two, or by the mode of more."""
        if isinstance(actions, ContinuousActions):
            mappable = ScalarMappable(Normalize(*actions.grid[[0, -1]]), COLORMAP)
            return cls(mappable, "Mean action", lambda policy: policy @ actions.grid)
        if actions.count == 2:
            mappable = ScalarMappable(Normalize(0, 1), COLORMAP)
            return cls(mappable, "Probability of action 1", lambda policy: policy[..., 1])
        colormap = mpl.colormaps[COLORMAP].resampled(actions.count)
        mappable = ScalarMappable(Normalize(-0.5, actions.count - 0.5), colormap)
        return cls(mappable, "Likeliest action", lambda policy: policy.argmax(-1))

    def add_colorbar(self, panels: Sequence[Axes]) -> None:
        """Add a colour bar to the right of `panels`."""
        bar = panels[0].figure.colorbar(self.mappable, ax=list(panels), label=self.label, pad=0.02)
        is_continuous = self.mappable.cmap.N > 99
        bar.locator = MaxNLocator(6, integer=True, min_n_ticks=3 if is_continuous else 1)


def plot_states(
    axes: Axes, sample: StateSample, projection: PlaneProjection, color_scale: PolicyColorScale
) -> None:
    """Plot each state as a point, and the first episode as a line from a hollow square.

    Args:
        axes: The panel to draw into.
        sample: The states.
        projection: Maps the states onto the panel.
        color_scale: Maps the policy at each state to its colour.
    """
    is_valid = sample.mask > 0
    x, y = np.moveaxis((sample.states - projection.mean) @ projection.axes, -1, 0)
    # Few distinct states get large points above the line. Many would hide it, so they go below.
    is_dense = len(np.unique(x[is_valid].round(4))) > _MAX_SPARSE_STATE_COUNT
    size, zorder = (4, 1) if is_dense else (20, 3)
    colors = color_scale.mappable.to_rgba(color_scale.summarize_policy(sample.policy[is_valid]))
    axes.scatter(x[is_valid], y[is_valid], s=size, c=colors, lw=0, zorder=zorder, rasterized=True)
    trajectory_steps = np.flatnonzero(is_valid[:_MAX_TRAJECTORY_STEPS, 0])
    axes.plot(x[trajectory_steps, 0], y[trajectory_steps, 0], **_TRAJECTORY_STYLE)
    axes.plot(x[0, 0], y[0, 0], **_START_STYLE)
    axes.set(xlabel=projection.labels[0], ylabel=projection.labels[1])
    axes.locator_params(nbins=4)


def make_trajectory_handles() -> list[Line2D]:
    """Return the legend handles of the line and the square that `plot_states` draws."""
    trajectory_label = f"one episode, up to {_MAX_TRAJECTORY_STEPS} steps"
    return [
        Line2D([], [], **_TRAJECTORY_STYLE, label=trajectory_label),
        Line2D([], [], **_START_STYLE, label="its first state"),
    ]


def describe_state_plots(episode_count: int) -> str:
    """Return caption text for panels of `plot_states` with `episode_count` episodes each."""
    return (
        f"A point is a state in one of {episode_count} episodes, coloured by the policy there. "
        "Actions are numbered from 0. PC is a principal component, with its share of the variance."
    )
