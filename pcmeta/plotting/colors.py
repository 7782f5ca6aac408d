"""Colours that readers with common forms of colour blindness can distinguish."""

from typing import Any

import matplotlib as mpl

# Okabe and Ito's palette.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
RED = "#D55E00"
SKY_BLUE = "#56B4E9"

GREY = "#666666"
COLORMAP = "viridis"  # for ordered values


def make_distinct_colors(count: int) -> list[Any]:
    """Return `count` colours from the palette, or from COLORMAP if the palette has too few."""
    palette = ["black", BLUE, ORANGE, GREEN, PURPLE, RED, SKY_BLUE]
    return palette[:count] if count <= len(palette) else sample_colormap(COLORMAP, count)


def sample_colormap(name: str, count: int) -> list[Any]:
    """Return `count` evenly spaced colours of the Matplotlib colormap `name`."""
    return list(mpl.colormaps[name].resampled(count)(range(count)))
