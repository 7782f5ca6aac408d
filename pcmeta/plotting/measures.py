"""Axis labels and caption text for the dissimilarity measures."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

# In the order of their panels.
AXIS_LABELS = {
    "d_s": "$D_s$ (share of variance)",
    "d_o": "$D_o$ (return)",
    "d_q": "$D_q$ (return)",
    "d_t": "$D_t$ (share of variance)",
    "tv": "Total variation",
}
_DEFINITIONS = {
    "d_s": "D_s is the squared error of the mapped states.",
    "d_o": "D_o is the difference in expected rewards between the two policies.",
    "d_q": "D_q is the same with the Bayes action values in the place of rewards.",
    "d_t": "D_t is the error of one step of the target machine from a mapped state.",
    "tv": "Total variation is the distance between the policies.",
}


class MeasurePanel(NamedTuple):
    """The column, and the value of the column `direction`, that one panel shows."""

    measure: str
    direction: str


class MeasureMetadata(NamedTuple):
    """What a figure needs to know about a table of dissimilarities.

    Attributes:
        directions: The title of each value of the column `direction`, in the order of the panels.
        output_measures: The measure of policies to show for each task: `d_o`, or `d_q` where d_o
            is uninformative.
        mapper: The name of the mapper that produced the table.
    """

    directions: Mapping[str, str]
    output_measures: Mapping[str, str]
    mapper: str

    def list_paper_panels(self, task: str) -> list[MeasurePanel]:
        """Return the panels of the paper's Fig. 3 for `task`: two measures, in each direction."""
        return [
            MeasurePanel(measure, direction)
            for measure in ("d_s", self.output_measures[task])
            for direction in self.directions
        ]

    def describe_measures(self, measures: Collection[str] = ("d_s", "d_o")) -> str:
        """Return caption text that defines `measures`, says where d_q is used, and the mapper."""
        d_q_tasks = [task for task, measure in self.output_measures.items() if measure == "d_q"]
        defined = {*measures, "d_q"} if d_q_tasks else measures
        sentences = [text for measure, text in _DEFINITIONS.items() if measure in defined]
        if d_q_tasks:
            sentences.append(
                f"D_o is blind on {' and '.join(d_q_tasks)}, where all actions pay alike at once, "
                "so D_q stands in for it."
            )
        return " ".join([*sentences, f"Mapper: {self.mapper}."])
