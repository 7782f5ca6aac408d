import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pcmeta
from pcmeta.reports import machines, machines_section
from pcmeta.storage.outputs import RUN_ENTRIES

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run with one seed of each agent on `tiger:horizon=3`, at the path that the docs use."""
    monkeypatch.chdir(tmp_path)
    return pcmeta.Run(shutil.copytree(TESTS_DIRECTORY / "data" / "run-v1", Path("runs/sweep")))


def test_command_and_documented_snippet(run, run_cli, monkeypatch):
    report_path = run.path / "report.html"
    report_path.write_text("<body>earlier results</body>")
    assert "tiger:horizon=3" in run_cli("machines", run.path)
    row, _ = pd.read_csv(run.path / "machines.csv").itertuples()
    # The Bayes agent listens twice, and opens a door if the two observations agree.
    assert (row.bayes_nodes, row.bayes_score, row.exact) == (5, pytest.approx(1), True)
    assert row.equivalent == (row.value == pytest.approx(-1.95 + 0.95**2 * (6.4 - 4 - 0.32)))
    belief = pd.read_csv(run.path / "bayes_states.csv").query("agent == 'bayes'").iloc[0]
    assert (belief.beliefs, belief.classes, belief.sufficiency) == (5, 5, 1)
    assert belief.reward_r2 > 0.99
    graphviz_files = {path.name for path in run.path.glob("machines/*/*")}
    assert graphviz_files == {"bayes.dot", "rl2-0.dot", "predictive-0.dot"}
    assert {path.name for path in run.path.iterdir()} <= set(RUN_ENTRIES)
    page = report_path.read_text("utf-8")
    assert "earlier results" in page and page.count("data:image/png") == 2

    # The report's section is valid until the run trains further.
    section = machines_section.read_current_section(run)
    assert section in page and "<h2>" in section
    with monkeypatch.context() as patch:
        patch.setattr(run, "get_saved_updates", lambda condition: 10**6)
        assert "<h2>" not in machines_section.read_current_section(run)

    monkeypatch.setattr(machines, "_write_figures", lambda *args: [])
    documentation = (TESTS_DIRECTORY.parent / "docs" / "machines.md").read_text("utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", documentation, re.S)[1], namespace)
    metrics = namespace["measures"]
    assert metrics["return"] == pytest.approx(row.value, abs=0.01 + 4 * metrics["sem"])
    assert report_path.read_text("utf-8").count("<h2>State machines") == 1

    trials = pd.DataFrame({"action": [0], "reward": [-1], "observation": ["heard-left"]})
    (bayes,) = namespace["made"].bayes.values()
    assert pcmeta.replay(run, trials, agents={"fsc": bayes.controller}).fsc_p_0.tolist() == [1]
    with pytest.raises(pcmeta.PcmetaError, match="already has an agent named rl2"):
        pcmeta.replay(run, trials, agents={"rl2": bayes.controller})


def test_invalid_input_is_rejected(run, get_cli_error, monkeypatch):
    assert "max_nodes must be" in get_cli_error("machines", run.path, "--max-nodes", 0)
    monkeypatch.setattr("pcmeta.controllers.demonstrations.MAX_SIGNAL_COUNT", 1)
    assert "needs a finite task, but tiger" in get_cli_error("machines", run.path)
    assert not list(run.path.glob("machine*"))
