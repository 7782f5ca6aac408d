"""Figure captions, and the letters that label panels."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcmeta.plotting.text_layout import LINE_HEIGHT, measure_extra_height, wrap_text
from pcmeta.plotting.theme import FONT_SIZE, TITLE_SIZE

_MARGIN = 0.08
# A measure's symbol in its definition, as in "D_s is ...". It is typeset as mathtext.
_MEASURE_SYMBOL_PATTERN = re.compile(r"(?<=\s)D_[soqt](?=\s(is|stands)\s)")


class Caption(NamedTuple):
    """Wrapped `text` below a figure, whose height is known before the figure is created."""

    text: str

    @classmethod
    def from_sentences(cls, width: float, *sentences: str) -> Self:
        """Join `sentences`, and wrap them for a figure that is `width` inches wide."""
        # Rendered text is hinted, and so slightly wider than measured.
        text = wrap_text(" ".join(sentences), 0.96 * width)
        return cls(_MEASURE_SYMBOL_PATTERN.sub(r"$\g<0>$", text))

    @property
    def height(self) -> float:
        return LINE_HEIGHT + measure_extra_height([self.text]) + _MARGIN

    def add_to(self, figure: Figure) -> None:
        """Add the caption at the bottom of `figure`, and a letter to each of its panels."""
        left = _MARGIN / figure.get_figwidth()
        figure.supxlabel(self.text, x=left, ha="left", fontsize=FONT_SIZE, linespacing=1.35)
        _add_panel_letters(axes for axes in figure.axes if axes.get_label() != "<colorbar>")


def format_seed_count(count: int) -> str:
    """Return "1 seed", "2 seeds" and so on, for `count`."""
    return "1 seed" if count == 1 else f"{count} seeds"


def _add_panel_letters(panels: Iterable[Axes]) -> None:
    for axes, letter in zip(panels, _iterate_letters(), strict=False):
        axes.annotate(
            letter,
            xy=(0, 1),
            xytext=(-5, 6),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="right",
            fontsize=TITLE_SIZE + 1,
            fontweight="bold",
        )


def _iterate_letters() -> Iterator[str]:
    """Yield a to z, then aa, ab and so on."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))
