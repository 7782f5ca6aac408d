import pandas as pd
from synthetic import SPECIAL_CHARACTER_NAME, StubRun

from pcmeta import make_figures
from pcmeta.storage.outputs import RUN_ENTRIES


def test_report_has_the_table_and_the_figure_of_episode_returns(tmp_path, monkeypatch):
    rows = [
        ("bernoulli", agent, seed, episode, 10.5 * episode + (seed or 0), 0.1)
        for agent, seeds in [(SPECIAL_CHARACTER_NAME, [0, 1, 2]), ("bayes", [None])]
        for seed in seeds
        for episode in (1, 2)
    ]
    table = pd.DataFrame(rows, columns=["task", "agent", "seed", "episode", "total_return", "sem"])
    run = StubRun(tmp_path, {SPECIAL_CHARACTER_NAME: "rl2"})
    replacements = {
        "open_run_or_grid": lambda run: run,
        "compute_comparisons": lambda run, *args: run.make_comparison_results(),
        "tabulate_episode_returns": lambda run: table,
        "list_figure_jobs": lambda *args: [],
        "list_omissions": lambda *args, **kwargs: [],
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(f"pcmeta.reports.figures.{name}", replacement)

    report = make_figures(run, [2])
    assert [path.name for path in report.figures] == ["episode_returns.png"]
    assert {path.name for path in tmp_path.iterdir()} <= set(RUN_ENTRIES)
    assert len(pd.read_csv(tmp_path / "episode_returns.csv")) == len(table)
    page = (tmp_path / "report.html").read_text("utf-8")
    section = page.partition("Return in each episode")[2].partition("<h2>")[0]
    assert all(f"<td>{median}</td>" in section for median in (11.5, 22, 10.5, 21))
    assert "&lt;b&gt;" in section
