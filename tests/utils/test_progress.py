"""Stages of work, and their display. Time comes from an injected clock."""

import io
import threading

import pytest
from rich.console import Console

from pcmeta.cli import printing, progress
from pcmeta.pomdp.examples import tiger
from pcmeta.pomdp.planning import plan
from pcmeta.utils.progress import get_current_stage, track_stage


class DisplayHarness:
    """A `ProgressDisplay` that writes to a string, at the times given to `refresh_at`."""

    def __init__(self, is_terminal):
        self._time, self._stream = 0, io.StringIO()
        console = Console(
            file=self._stream, force_terminal=is_terminal, force_interactive=is_terminal, width=100
        )
        self.display = progress.ProgressDisplay(console, clock=lambda: 500 + self._time)

    def refresh_at(self, *times):
        for self._time in times:
            self.display.refresh_output()

    @property
    def output(self):
        return self._stream.getvalue()


@pytest.mark.parametrize(("is_terminal", "duration"), [(False, 9.9), (True, 1.9)])
def test_short_command_prints_nothing(is_terminal, duration):
    harness = DisplayHarness(is_terminal)
    with track_stage("planning"):
        harness.refresh_at(0, duration)
    harness.display.close()
    assert harness.output == ""


def test_log_has_the_innermost_stage_every_ten_seconds():
    harness = DisplayHarness(is_terminal=False)
    with track_stage("comparing states") as stage:
        stage.fraction = 0.25
        with track_stage("planning"):
            harness.refresh_at(*range(21))
        harness.refresh_at(29, 75)
    harness.refresh_at(100)
    harness.display.close()
    assert harness.output.splitlines() == [
        "[0:00:10] planning",
        "[0:00:20] planning",
        "[0:01:15]  25%  comparing states",
    ]


def test_terminal_bar_keeps_markup_as_text_and_is_erased(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    harness = DisplayHarness(is_terminal=True)
    with track_stage("fitting [bold]") as stage:
        harness.refresh_at(2)
        stage.fraction = 0.5
        harness.refresh_at(3)
    harness.display.close()
    assert "[0:00:02] fitting [bold]" in harness.output
    assert "[0:00:03]  50%  fitting [bold]" in harness.output
    final_output = harness.output.rpartition("fitting")[2]
    assert "\x1b[?25h" in final_output  # shows the cursor
    assert final_output.endswith("\x1b[2K")  # erases the line


def test_stages_end_on_an_error_and_in_any_order():
    first = track_stage("first")
    first.__enter__()
    with pytest.raises(ZeroDivisionError), track_stage("second") as second:
        first.__exit__(None, None, None)  # as another thread would
        assert get_current_stage() is second
        _ = 1 / 0
    assert get_current_stage() is None


def test_progress_bar_is_refreshed_while_the_caller_blocks(monkeypatch):
    stages, refreshed = [], threading.Event()

    def record_stage(display):
        stages.append(get_current_stage().description)
        refreshed.set()

    monkeypatch.delenv("PCMETA_PROGRESS", raising=False)
    monkeypatch.setattr(progress.ProgressDisplay, "refresh_output", record_stage)
    with printing.open_progress_bar("loading"):
        assert refreshed.wait(timeout=60)
    assert set(stages) == {"loading"}


@pytest.mark.parametrize(("enabled", "variable"), [(False, "1"), (True, "0")])
def test_disabled_progress_bar_starts_no_thread(monkeypatch, enabled, variable):
    monkeypatch.setenv("PCMETA_PROGRESS", variable)
    threads = set(threading.enumerate())
    with printing.open_progress_bar(enabled=enabled) as update_progress:
        update_progress(0.5, "training")
        assert set(threading.enumerate()) <= threads


def test_python_callers_see_no_output(monkeypatch, capfd):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    plan(tiger().dynamics(), tiger().start, horizon=5, gamma=0.9)
    assert tuple(capfd.readouterr()) == ("", "")
