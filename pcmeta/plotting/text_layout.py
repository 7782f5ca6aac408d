"""Escaping, measuring and wrapping of text that may come from the user."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from pcmeta.plotting.theme import FONT_SIZE, POINTS_PER_INCH, TITLE_SIZE

LINE_HEIGHT = 1.3 * TITLE_SIZE / POINTS_PER_INCH
_DEFAULT_WRAP_WIDTH = 2.8
# A line may end after a space, a comma, a colon, or a dot that is not part of a number.
_BREAK_PATTERN = re.compile(r"(?<=[ ,:])(?! )|(?<=\.)(?=[^\d ])")


def escape_mathtext(text: Any) -> str:
    """Escape the dollar signs in `text`, so that Matplotlib draws it literally."""
    return str(text).replace("$", r"\$")


def wrap_text(text: Any, width: float = _DEFAULT_WRAP_WIDTH, font_size: float = FONT_SIZE) -> str:
    """Escape `text`, and break it into lines of at most `width` inches at `font_size`."""
    lines = [""]
    for word in _BREAK_PATTERN.split(str(text).replace("\n", " ")):
        pieces = [word] if measure_text_width(word, font_size) <= width else list(word)
        for piece in pieces:
            if lines[-1] and measure_text_width(lines[-1] + piece, font_size) > width:
                lines.append("")
            lines[-1] += piece
    return escape_mathtext("\n".join(line.rstrip() for line in lines))


def measure_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    """Return the width of the longest line of `text` at `font_size`, in inches."""
    relative_width = max(sum(map(_measure_advance_width, line)) for line in text.split("\n"))
    return relative_width * font_size / POINTS_PER_INCH


def measure_extra_height(texts: Sequence[str]) -> float:
    """Return the height of the tallest of `texts` beyond its first line, in inches."""
    return LINE_HEIGHT * max((text.count("\n") for text in texts), default=0)


def wrap_heading(text: Any, figure_width: float) -> str:
    """Escape and wrap `text` for `add_heading`, in a figure that is `figure_width` inches wide."""
    # A heading is bold, and so wider than measured.
    return wrap_text(text, 0.8 * figure_width, TITLE_SIZE)


def add_heading(subfigure: SubFigure, text: str) -> None:
    """Put `text`, from `wrap_heading`, at the top left of `subfigure`."""
    subfigure.suptitle(text, x=0.005, ha="left", fontweight="bold")


@functools.cache
def _measure_advance_width(character: str) -> float:
    """Return the width of `character` as a fraction of the font size."""
    font = FontProperties(size=1)
    # It is measured between two bars, so that its side bearings are included.
    with_character, without_character = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{character}|", "||")
    )
    return with_character - without_character
