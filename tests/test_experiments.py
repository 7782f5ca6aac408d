"""The studies in `experiments/`, each reduced to one small task and one or two variants."""

import ast
import sys
from pathlib import Path

import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS

import pcmeta
from experiments import (
    ablations,
    exploration,
    generalization,
    horizons,
    memories,
    paper,
    study,
)
from pcmeta.config.grid import expand_grid
from pcmeta.similarity.run_comparison import compute_comparisons

TASK = "oracle:horizon=3"
RL2_WITH_ADAM = {"optimizer": "adam", "agents": "rl2"}
SMALL_SWEEP_OPTIONS = {
    "tasks": TASK,
    "latent": 2,
    "replay_capacity": 0,
    **{name: TINY_SETTINGS[name] for name in ("hidden", "episodes", "curve_points", "eval_steps")},
}


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Return a function that runs a study's module with small sweeps, and returns its CSV table."""
    run_sweep = study.StudyOptions.run_sweep

    def run_small_sweep(self, subdirectory, **options):
        defaults = SMALL_SWEEP_OPTIONS | ({} if "grid" in options else RL2_WITH_ADAM)
        return run_sweep(self, subdirectory, **defaults | options)

    monkeypatch.setattr(study.StudyOptions, "run_sweep", run_small_sweep)
    monkeypatch.setattr(sys, "argv", ["", "--seeds", "2", "--steps", "96"])
    monkeypatch.chdir(tmp_path)

    def run_module(module):
        name = module.__name__.rpartition(".")[2]
        study.run_study_command(name, module.run_study)
        assert Path(f"runs/{name}/{name}.png").exists()
        return pd.read_csv(f"runs/{name}/{name}.csv")

    return run_module


def test_ablations_study(run_study, monkeypatch):
    for agent, grid in ablations.GRIDS_BY_AGENT.items():
        assert len(expand_grid(grid + ablations.list_optimizer_variants("oracle", agent), {})) > 5
    monkeypatch.setattr(ablations, "TASKS", [TASK])
    monkeypatch.setattr(
        ablations, "GRIDS_BY_AGENT", {"rl2": [{"optimizer": "adam", "bottleneck": True}]}
    )
    monkeypatch.setattr(ablations, "list_optimizer_variants", lambda task, agent: [])
    table = run_study(ablations)
    assert table.bottleneck.all()
    assert table[list(study.MEASURE_TITLES)].notna().all(axis=None)
    run = pcmeta.Run(next(Path("runs/ablations").glob("*/bottleneck*")))
    results = pcmeta.make_figures(run, figures=[3])
    assert set(results.tables["dissimilarity"].state) == {"paper"}
    assert set(compute_comparisons(run, [], "fast").agents_with_belief) == {"rl2"}


def test_horizons_study(run_study, monkeypatch):
    monkeypatch.setattr(horizons, "TASKS", [TASK])
    monkeypatch.setattr(horizons, "OBJECTIVE_GRID", {"objective": "both", "optimizer": "adam"})
    assert run_study(horizons).million_steps.tolist() == [float("inf")] * 2  # score not reached


def test_generalization_study(run_study, monkeypatch):
    monkeypatch.setattr(generalization, "TASK_SHIFTS", {"oracle": ["horizon=3"]})
    max_regret = run_study(generalization).query("task == @TASK").groupby("agent").regret.max()
    assert max_regret["rl2"] > 1 > max_regret["bayes"]


def test_paper_study(run_study, monkeypatch):
    monkeypatch.setattr(paper, "STEPS_BY_TASK", {TASK: 1})
    steps_by_preset = run_study(paper).groupby("setting").env_steps.max()
    assert steps_by_preset.to_dict() == {"fast": 96, "paper": 96}


def test_exploration_study(run_study, monkeypatch):
    for options in exploration.SWEEPS_BY_PRESET.values():
        assert len(expand_grid(options["grid"], {})) == 3
    monkeypatch.setattr(exploration, "TASK", TASK)
    monkeypatch.setattr(
        exploration, "SWEEPS_BY_PRESET", {"paper": RL2_WITH_ADAM | {"grid": [{"input_spread": 3}]}}
    )
    assert run_study(exploration).setting.str.fullmatch("paper: input_spread=3.0").all()


def test_memories_study(run_study, monkeypatch):
    assert len({pcmeta.make_agent(spec).name for spec in memories.label_agent_specs()}) == 12
    monkeypatch.setattr(memories, "SETTINGS_BY_TASK", {TASK: {}})
    monkeypatch.setattr(memories, "AGENT_KINDS", ["rl2"])
    monkeypatch.setattr(memories, "OPTIONS_BY_VARIANT", {"LSTM": "cell=lstm"})
    table = run_study(memories)
    assert table[["agent", "variant"]].drop_duplicates().values.tolist() == [["rl2", "LSTM"]]
    assert table[list(study.MEASURE_TITLES)].notna().all(axis=None)


@pytest.mark.parametrize(
    "path", sorted(Path(study.__file__).parent.glob("*.py")), ids=lambda path: path.stem
)
def test_experiment_uses_only_the_public_api(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pcmeta"):
            assert node.module.startswith(("pcmeta.cli", "pcmeta.protocols"))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pcmeta":
            assert node.attr in pcmeta.__all__
