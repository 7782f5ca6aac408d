"""The display of the current stage on stderr: a bar on a terminal, and otherwise log lines."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from pcmeta.utils.progress import ProgressStage, get_current_stage

TERMINAL_DELAY_SECONDS = 2  # before the bar appears
LOG_INTERVAL_SECONDS = 10  # before the first log line, and between two
_REFRESH_INTERVAL_SECONDS = 0.2


class ProgressDisplay:
    """Writes the current stage and the elapsed time, once the work has run for long enough.

    Args:
        console: The stream to write to.
        clock: Returns the time in seconds.
    """

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console, self._clock = console, clock
        self._start_time = self._last_log_time = clock()
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )

    def refresh_output(self) -> None:
        """Redraw the bar, or write a log line if one is due."""
        stage, now = get_current_stage(), self._clock()
        if stage is None:
            return
        elapsed_seconds = now - self._start_time
        line = _format_stage(stage, elapsed_seconds)
        if self._console.is_interactive:
            if elapsed_seconds >= TERMINAL_DELAY_SECONDS:
                self._draw_bar(stage.fraction, line)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            print(line, file=self._console.file, flush=True)
            self._last_log_time = now

    def close(self) -> None:
        """Erase the bar, if it was drawn."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _draw_bar(self, fraction: float | None, line: str) -> None:
        self._bar.start()
        # An existing task's `total` cannot be reset to None, which draws an indeterminate bar.
        for task_id in self._bar.task_ids:
            self._bar.remove_task(task_id)
        total = None if fraction is None else 1000
        self._bar.add_task(line, total=total, completed=int(1000 * (fraction or 0)))
        self._bar.refresh()


@contextlib.contextmanager
def refresh_in_background(display: ProgressDisplay) -> Iterator[None]:
    """Refresh `display` from a thread, so that it advances during a long call. Close it on exit."""
    stop_event = threading.Event()

    def refresh_until_stopped() -> None:
        with contextlib.suppress(OSError):  # the reader of stderr has exited
            while not stop_event.wait(_REFRESH_INTERVAL_SECONDS):
                display.refresh_output()

    thread = threading.Thread(target=refresh_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        display.close()


def _format_stage(stage: ProgressStage, elapsed_seconds: float) -> str:
    fraction = stage.fraction
    percentage = "" if fraction is None else f"{fraction:4.0%}  "
    return f"[{timedelta(seconds=int(elapsed_seconds))}] {percentage}{stage.description}"
