"""A legend below a figure, whose size is known before the figure is created."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from pcmeta.plotting.text_layout import LINE_HEIGHT, measure_extra_height, measure_text_width

_HANDLE_WIDTH = 0.55  # including its padding
_ENTRY_SPACING = 0.04


class FigureLegend(NamedTuple):
    """The labelled `handles`, in `column_count` columns."""

    handles: Sequence[Line2D]
    column_count: int

    @classmethod
    def from_handles(cls, width: float, handles: Sequence[Line2D], max_columns: int = 6) -> Self:
        """Arrange `handles` in as many columns as fit in `width`, from 1 to `max_columns`."""
        legends = [cls(handles, count) for count in range(1, min(len(handles), max_columns) + 1)]
        return next((legend for legend in reversed(legends) if legend.width <= width), legends[0])

    @property
    def width(self) -> float:
        return sum(
            _HANDLE_WIDTH + max(map(measure_text_width, labels))
            for labels in self._split_labels_by_column()
        )

    @property
    def height(self) -> float:
        return max(
            sum(LINE_HEIGHT + measure_extra_height([label]) + _ENTRY_SPACING for label in labels)
            for labels in self._split_labels_by_column()
        )

    def add_to(self, figure: Figure | SubFigure) -> None:
        """Add the legend at the bottom of `figure`."""
        figure.legend(handles=self.handles, loc="outside lower center", ncols=self.column_count)

    def _split_labels_by_column(self) -> list[list[str]]:
        """Split the labels as Matplotlib does, with the longer columns first."""
        labels = [str(handle.get_label()) for handle in self.handles]
        columns = []
        for remaining_columns in range(self.column_count, 0, -1):
            row_count = math.ceil(len(labels) / remaining_columns)
            columns.append(labels[:row_count])
            labels = labels[row_count:]
        return columns
