import json

import numpy as np
import pytest
from support import format_flags

from benchmarks import convergence, suite, throughput
from pcmeta.backend.executors import detect_executor


def test_throughput_reports_consistent_numbers(capsys):
    options = format_flags(agents="rl2", presets="paper", hidden=8, seeds=1, seconds=0.01)
    throughput.run_benchmark([*options, "--json"])
    report = json.loads(capsys.readouterr().out)
    (row,) = report["results"]
    flops = row["tuned_steps_per_second"] * 6 * 8**2
    assert row["matmul_share"] == pytest.approx(flops / report["matmul_gflops"] / 1e9)
    assert report["geometric_mean_ratio"] == pytest.approx(row["speedup"])
    assert row["tuned_bytes"] > 4 * 8 * 16 * 40  # the hidden states alone


def test_the_full_mode_has_every_size():
    cases = list(throughput.generate_cases(throughput.ThroughputOptions(full=True)))
    assert {case.seeds for case in cases} == {1, 3, 32, 256}
    assert {case.episodes for case in cases} == {16, 256, 4096}
    assert len(set(cases)) == len(cases)


@pytest.mark.usefixtures("enable_optimizations")
def test_convergence_distinguishes_a_reached_score_from_a_lower_bound(capsys):
    options = [
        *format_flags(
            tasks="tiger:horizon=2", agents="rl2:cell=rnn", presets="fast", seeds=1, hidden=8
        )
    ]
    convergence.run_benchmark([*options, "--json", "--cap", "1e9"])
    goals = json.loads(capsys.readouterr().out)["results"][0]["goals"]
    assert [goal["seeds"] for goal in goals] == [1, 1, 1]
    assert 0 < goals[0]["steps"] <= goals[2]["steps"] < 1500 * 32 * 64
    convergence.run_benchmark([*options, "--cap", "1e-9", "--scores", "0.999"])
    printed = capsys.readouterr().out
    assert "over 0.05" in printed and "to 0.999" in printed and "to 0.95" not in printed


def test_the_suite_compares_seconds_to_the_outside_agents_return_and_resumes(tmp_path, capsys):
    directory = tmp_path / "tmaze"
    directory.mkdir()
    agent_curve = {"steps": 10**6, "seconds": [1, 2, 3], "score": [0.5, 1.0], "regret": [1, 0]}
    agent_curve["compile_seconds"] = 7
    for agent, returns in [("rl2", [[0, 4, 4], [4, 4, 4]]), ("predictive", [[0, 1, 2]] * 2)]:
        (directory / f"{agent}-seeds-0+2.json").write_text(
            json.dumps(agent_curve | {"total_return": returns})
        )
    ppo_curve = {"seconds": [10, 20, 30, 40, 50, 60], "total_return": [None, 4, 4, 4, 4, 4]}
    (directory / "outside-0.json").write_text(json.dumps(ppo_curve | {"compile_seconds": 9}))
    suite.run_benchmark([*format_flags(tasks="tmaze", seeds=2, outside_seeds=1, out=tmp_path)])
    last_row = capsys.readouterr().out.strip().splitlines()[-1]
    cells = last_row.replace("|", " ").split()
    assert cells == ["tmaze", "4", "60", "20", "1.5", "inf", "9", "7", "7"]


def test_the_suite_trains():
    options = suite.SuiteOptions(seeds=1, steps=20_000)
    curve = suite.measure_learning_curve(
        "tiger:horizon=2", "rl2:hidden=8,cell=rnn", options, detect_executor()
    )
    assert 20_000 <= curve["steps"] < 22_100 and np.all(np.diff(curve["seconds"]) > 0)
    assert np.shape(curve["total_return"]) == (1, len(curve["seconds"]))
    assert 0 < curve["score"][0] <= 1
