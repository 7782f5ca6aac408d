"""Tests that need no CUDA compiler. CI runs `benchmarks.gpu_plan` itself."""

import copy
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import report, thunks
from benchmarks.recorded_counts import find_regressions, read_recorded_counts
from pcmeta import PcmetaError
from pcmeta.backend.executors import DeviceExecutor

SEQUENCE = """\
001: kCopy  [source | sink] kCopy
002: kWhile [source | sink]
condition:
    003: kCustomKernel [source | sink] compare
  body:
    004: kWhile [source | sink]
condition:
        005: kCustomKernel [source | sink] compare
      body:
        000: kCommandBuffer [source | sink]
            006: kCustomKernel [source | sink] add
            009: kConditional [source | sink]
              false_branch:
                007: kCustomKernel [source | sink] dot
                008: kCopy [source | sink] kCopy
              true_branch:
                No thunks.
    011: kConditional [source | sink]
      false_branch:
        No thunks.
      true_branch:
        010: kCustomCall [source | sink] kCustomCall
"""
METADATA = (
    'profile_annotation: "while.1"\n thunk_id: 2\nprofile_annotation: "while.2"\n thunk_id: 4'
)
PROGRAM = '%while.1 = () while(%a)\n%while.2 = () while(%b), {"known_trip_count":{"n":"10"}}'


def test_a_graph_is_one_launch_and_only_the_hosts_decisions_are_waits():
    program = thunks.parse_thunks(SEQUENCE, METADATA, PROGRAM)
    (blocks,) = thunks.find_loops(program)
    (updates,) = thunks.find_loops(blocks.body)
    assert thunks.count_operations(updates.body) == (3, 1, 0)
    assert thunks.count_operations(program) == (1 + 1 + 30 + 1, 1 + 1 + 10 + 1, 2)


def read_ci_counts(name):
    return read_recorded_counts(Path(__file__).parents[2] / ".ci" / name)


def test_the_recorded_counts_meet_the_targets():
    default_sweep = [row for row in read_ci_counts("gpu-plan.json") if row["task"] != "tiger"]
    assert len(default_sweep) == 4
    for row in default_sweep:
        assert row["kernels"] <= 700 and row["host_launches"] <= 40
    (long_run,) = read_ci_counts("gpu-plan-long.json")
    assert (long_run["host_launches"], long_run["host_waits"]) == (1, 0)


def test_counts_may_not_grow():
    recorded = read_ci_counts("gpu-plan.json")
    rows = copy.deepcopy(recorded)
    rows[0]["kernels"] -= 1
    assert not list(find_regressions(rows, recorded))
    rows[1]["evaluation"]["host_waits"] += 1
    rows[2]["card"] = "another"
    regression, unknown = find_regressions(rows, recorded)
    assert "evaluation host_waits went from" in regression and "no record" in unknown


@pytest.mark.parametrize("content", [{}, [], [{"card": "RTX 4090"}]])
def test_a_file_that_is_not_a_record_is_rejected(tmp_path, content):
    (tmp_path / "x.json").write_text(json.dumps(content))
    with pytest.raises(PcmetaError, match="not the output of --json"):
        read_recorded_counts(tmp_path / "x.json")


class FaultyExecutor(DeviceExecutor):
    """Multiplies every floating-point result by 1.1."""

    def map(self, *args, **options):
        results = super().map(*args, **options)
        return jax.tree.map(lambda x: 1.1 * np.asarray(x) if x.dtype.kind == "f" else x, results)


def test_the_report_shows_agreement_times_and_failures(tmp_path, monkeypatch):
    commands = ("platform", "json.tool RUN", "timeit -n 1 __import__('time').sleep(99)")
    plan = report.ReportPlan(
        "oracle:horizon=3", ["rl2:hidden=8,optimizer=adam"], 1000, commands[:2]
    )
    monkeypatch.setattr(report, "_SMALL_PLAN", plan)
    monkeypatch.setattr(report, "_SWEEP_MODULE", "platform")
    with pytest.raises(PcmetaError, match=r"failed: `python -m json.tool RUN`$"):
        report.run_benchmark(["--small", "--out", str(tmp_path / "page.md")])
    page = (tmp_path / "page.md").read_text("utf-8")
    assert page.count("| yes") == 4 and "s**, cold" in page and "Failed with status 1" in page
    assert page.count("With a warm cache") == 1 and tempfile.gettempdir() not in page
    assert (
        "Stopped after" in report.time_command(commands[2], tmp_path, time.monotonic() + 0.1).text
    )

    faulty = report.check_agreement(plan, FaultyExecutor(tuple(jax.devices()[:1])))
    assert faulty.failed and faulty.text.count("| NO") >= 3
