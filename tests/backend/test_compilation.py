"""A sweep compiles its programs ahead of their use, and with the same options when it resumes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import pytest
from support import TINY_SETTINGS

import pcmeta
from pcmeta.backend import compile_options, dry_run
from pcmeta.backend.compile_options import Effort, Workload
from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor
from pcmeta.cli.sweep import format_progress
from pcmeta.runner import rounds
from pcmeta.runner.rounds import Progress
from pcmeta.training.execution import run_update_range

OPTIONS = TINY_SETTINGS | {"tasks": "oracle:horizon=3", "agents": "rl2", "seeds": 2, "steps": 480}


class MapCall(NamedTuple):
    function_name: str
    effort: Effort


class Compilation(NamedTuple):
    function_name: str
    thread_name: str


class BlockingThreadPool(ThreadPoolExecutor):
    """Waits for each task, so that training cannot start a compilation before the pool does."""

    def submit(self, function):
        future = super().submit(function)
        assert future.result()
        return future


@pytest.fixture
def compilations():
    """Record every compilation, whether or not it is cached on disk."""
    records = []

    def record_event(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            function_name = fun_name.removeprefix("jit(").removesuffix(")")
            records.append(Compilation(function_name, threading.current_thread().name))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield records
    jax.monitoring.unregister_event_duration_listener(record_event)


def record_map_calls(monkeypatch, executor_type):
    calls, original_map = [], executor_type.map

    def record_call(executor, function, *args, **kwargs):
        calls.append(MapCall(function.__name__, executor.options.effort))
        return original_map(executor, function, *args, **kwargs)

    monkeypatch.setattr(executor_type, "map", record_call)
    return calls


@pytest.mark.parametrize(("batched", "horizon"), [(False, 9), (True, 10)])
def test_every_program_is_compiled_once_and_in_the_background(
    tmp_path, monkeypatch, compilations, batched, horizon
):
    executor = DeviceExecutor(tuple(jax.devices()[:1])) if batched else ThreadExecutor(1)
    calls = record_map_calls(monkeypatch, type(executor))
    monkeypatch.setattr(dry_run, "ThreadPoolExecutor", BlockingThreadPool)
    # No other test has compiled a task with this horizon.
    pcmeta.sweep(tmp_path, executor=executor, **OPTIONS | {"tasks": f"oracle:horizon={horizon}"})
    mapped_names = {call.function_name for call in calls}
    assert len(mapped_names) == 4  # initialization, training, evaluation and regret
    mapped = [record for record in compilations if record.function_name in mapped_names]
    assert sorted(record.function_name for record in mapped) == sorted(mapped_names)
    assert all(record.thread_name.startswith("pcmeta-compile") for record in mapped)


def test_a_resumed_run_selects_the_effort_of_its_total_length(tmp_path, monkeypatch):
    def raise_interrupt(progress):
        if progress.fraction > 0:
            raise KeyboardInterrupt

    calls = record_map_calls(monkeypatch, ThreadExecutor)
    options = OPTIONS | {"executor": ThreadExecutor(2)}
    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setitem(
        compile_options._MAX_LOW_EFFORT_STEPS, Workload.TRAINING, OPTIONS["steps"] - 1
    )
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, on_progress=raise_interrupt, **options)
    run = pcmeta.Run(tmp_path)
    assert run.get_saved_updates(run.config.conditions[0]) == 1
    pcmeta.sweep(tmp_path, **options)
    efforts = {call.effort for call in calls if call.function_name == run_update_range.__name__}
    assert efforts == {Effort.MEDIUM}


def test_the_progress_line_reports_compilation():
    assert format_progress(Progress(0, None, None)) == "compiling programs"
    assert format_progress(Progress(1, None, None)) == "trained"
    assert format_progress(Progress(0.5, 1200, 61)) == "1,200 steps/s  0:01:01 left"
