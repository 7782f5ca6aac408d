"""The stages of work that are in progress in this process.

Library code only records its stages here. A command displays them with `cli.progress`, so Python
callers see no output.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class ProgressStage:
    """A stage of work.

    Attributes:
        description: What the stage does, such as "drawing fig3".
        fraction: The completed fraction of the stage, from 0 to 1, or None if it is unknown.
    """

    description: str
    fraction: float | None = None


_active_stages: list[ProgressStage] = []  # of all threads, in the order in which they began
_active_stages_lock = threading.Lock()


@contextlib.contextmanager
def track_stage(description: str) -> Iterator[ProgressStage]:
    """Record a stage with `description` while this context, or a function that it decorates, runs.

    Yields:
        The stage, whose attributes the caller may update.
    """
    stage = ProgressStage(description)
    with _active_stages_lock:
        _active_stages.append(stage)
    try:
        yield stage
    finally:
        with _active_stages_lock:
            _active_stages.remove(stage)


def get_current_stage() -> ProgressStage | None:
    """Return the active stage that began last, or None if no stage is active."""
    with _active_stages_lock:
        return _active_stages[-1] if _active_stages else None
