"""Tables, progress bars and warnings, for a terminal or a log file."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from pcmeta.cli.progress import ProgressDisplay, refresh_in_background
from pcmeta.utils.progress import track_stage

if TYPE_CHECKING:
    import pandas as pd


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `header` and `rows` as a Markdown table, without wrapping to the terminal's width."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=1000, markup=False, emoji=False).print(table)


def print_dataframe(table: pd.DataFrame) -> None:
    """Print a `table` of strings as a Markdown table, without its index."""
    print_table(list(table), table.itertuples(index=False))


def print_omissions(notes: Iterable[str]) -> None:
    """Print one line for each of `notes`, which describe results that were not computed."""
    for note in notes:
        print(f"Left out: {note}")


@contextlib.contextmanager
def print_deferred_warnings() -> Iterator[None]:
    """Record warnings within this context, and print each as one line if no error is raised."""
    with warnings.catch_warnings(record=True) as recorded_warnings:
        yield
    for warning in recorded_warnings:
        print("pcmeta: warning:", warning.message, file=sys.stderr)


@contextlib.contextmanager
def open_progress_bar(
    description: str = "starting", *, enabled: bool = True
) -> Iterator[Callable[[float | None, str], None]]:
    """Show the current stage on stderr, if this context lasts longer than a few seconds.

    A stage that library code records with `track_stage` is shown instead while it is active.

    Args:
        description: The initial stage.
        enabled: Whether to show anything. PCMETA_PROGRESS=0 in the environment also disables it.

    Yields:
        A function that sets the completed fraction, or None if it is unknown, and the description.
    """
    with contextlib.ExitStack() as contexts:
        stage = contexts.enter_context(track_stage(description))
        if enabled and os.environ.get("PCMETA_PROGRESS") != "0":
            contexts.enter_context(refresh_in_background(ProgressDisplay(Console(stderr=True))))

        def update_progress(fraction: float | None, description: str) -> None:
            stage.fraction, stage.description = fraction, description

        yield update_progress
