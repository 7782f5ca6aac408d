"""The tables of `evaluate_run` and `replay`, for agents with arbitrary names."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from synthetic import SPECIAL_CHARACTER_NAME

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.replay_csv import write_replay_csv
from pcmeta.evaluation import generalization
from pcmeta.storage.curves import EvaluationMetrics

SAVED_RUN = Path(__file__).parents[1] / "data" / "run-v1"
TRIALS = pd.DataFrame({"episode": ["e"], "action": 0, "reward": -1, "observation": 0})


class RenamedRun(pcmeta.Run):
    """The saved run, with its RL² agent under each of `names`."""

    unfinished_conditions = ()

    def __init__(self, names):
        super().__init__(SAVED_RUN)
        saved_run = pcmeta.Run(SAVED_RUN)
        (task,) = saved_run.config.tasks
        self.task = saved_run.task
        self.agent = lambda task, name, *args: saved_run.agent(task, "rl2", *args)
        self.get_saved_updates = lambda condition: 7
        self.get_updates_per_seed = lambda task, name: 7 + self.seeds
        self.config = SimpleNamespace(
            agents=names,
            tasks=[task],
            conditions=[SimpleNamespace(task=task, family="tiger", agent=name) for name in names],
            seeds=saved_run.config.seeds,
            first_seed=saved_run.config.first_seed,
        )


def test_evaluation_keeps_agent_names_and_per_seed_updates(monkeypatch):
    def evaluate_agents(task, agents, seeds, *args):
        return EvaluationMetrics(*np.ones((4, len(seeds))))

    monkeypatch.setattr(generalization, "evaluate_agents", evaluate_agents)
    monkeypatch.setattr(generalization, "evaluate", lambda *args: {"return": 1.0})
    run = RenamedRun([SPECIAL_CHARACTER_NAME, '=a,"b"'])
    table = pcmeta.evaluate_run(run, run.config.tasks, eval_steps=1)
    assert list(table.agent.unique()) == [*run.config.agents, "bayes", "old bayes"]
    assert table.updates[table.agent == SPECIAL_CHARACTER_NAME].tolist() == list(7 + run.seeds)


def test_replay_header_quotes_and_escapes_agent_names(tmp_path):
    names = ["rl2", "rl2_p", "rl2:hidden=8,cell=lstm", '=a,"b"']
    table = pcmeta.replay(RenamedRun(names), TRIALS)
    write_replay_csv(table, tmp_path / "out.csv")
    header, row = csv.reader((tmp_path / "out.csv").read_text("utf-8").splitlines())
    cells = dict(zip(header, row, strict=True))
    assert len(cells) == len(table.columns)
    for name in [*names[:3], "'" + names[3]]:
        assert float(cells[f"{name}_p_0"]) == pytest.approx(table.rl2_p_0[0])


def test_names_that_collide_after_escaping_are_rejected(tmp_path):
    table = pcmeta.replay(RenamedRun(["=a", "'=a"]), TRIALS)
    with pytest.raises(PcmetaError, match=r"two columns .*'=a_regret"):
        write_replay_csv(table, tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())
