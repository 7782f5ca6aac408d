"""Files of earlier run formats load in the current one. tests/runner tests that they resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import Cue, Halved, Rally

import pcmeta
from pcmeta import PcmetaError, Run, custom_task
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.storage import models
from pcmeta.storage.checkpoints import CheckpointStore
from pcmeta.storage.migrations import FORMAT_VERSION
from pcmeta.storage.migrations.checkpoints import migrate_checkpoint
from pcmeta.storage.migrations.manifests import migrate_config

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
MODEL_OPTIMIZER = "inner_states-model-inner_state"


def migrate_resume_keys(saved_keys, current_keys):
    tree = {"resume": dict.fromkeys(saved_keys, np.zeros(1))}
    return list(migrate_checkpoint(tree, dict.fromkeys(current_keys, np.zeros(1)))["resume"])


@pytest.mark.parametrize("run_name", ["run-v1", "foreign-v2", "run-v3", "run-v4", "run-v5"])
def test_migrated_config_has_every_setting(run_name):
    """A new setting needs a migration, or else old runs would silently get its default."""
    manifest = json.loads((DATA_DIRECTORY / run_name / "config.json").read_text())
    config = migrate_config(manifest["config"], manifest["format_version"])
    for condition in config["conditions"]:
        assert condition["settings"].keys() == SETTING_FIELDS.keys()
        assert (condition["preset_tables"] is None) == (manifest["format_version"] < 5)


def test_current_format_has_a_fixture():
    manifest_path = DATA_DIRECTORY / f"run-v{FORMAT_VERSION}" / "config.json"
    assert json.loads(manifest_path.read_text())["format_version"] == FORMAT_VERSION


def test_resume_keys_of_built_in_components_are_renamed():
    new_keys = {
        "env_steps": "env_steps",
        "totals-entropy": "diagnostic_sums-entropy",
        "optimizer-1-0-mean": "opt_state-1-0-first_moment",
        "optimizer-1-0-left_basis": "opt_state-1-0-left_basis",
        f"optimizer-{MODEL_OPTIMIZER}-1-12-right": (
            f"opt_state-{MODEL_OPTIMIZER}-1-12-right_covariance"
        ),
        "buffer-seen-action": "replay_buffer-last_transition-action",
        "buffer-carry-waves-real": "replay_buffer-carry-diagonal-real",
        "lanes-carry-waves-real": "lanes-carry-diagonal-real",
        "lanes-clock": "lanes-timestep",
        "lanes-world-shown": "lanes-env_state-card_types",
    }
    assert migrate_resume_keys(new_keys, new_keys.values()) == list(new_keys.values())


def test_resume_keys_of_a_users_components_are_not_renamed():
    new_keys = {
        "optimizer-1-0-mean": "opt_state-1-0-mean",
        "lanes-carry-waves": "lanes-carry-waves",
        "lanes-carry-clock": "lanes-carry-clock",
        "lanes-world-inner-hidden": "lanes-env_state-inner_state-hidden",
        "lanes-world-inner-inner": "lanes-env_state-inner_state-inner",
    }
    assert migrate_resume_keys(new_keys, new_keys.values()) == list(new_keys.values())


def test_model_saved_as_dense_arrays_matches_its_task(tmp_path):
    arrays = {
        "transitions": np.stack([np.eye(2)] * 2),
        "observations": np.ones((2, 2, 1)),
        "rewards": np.eye(2)[:, :, None, None],
        "start": np.array([0.5, 0.5]),
    }
    np.savez(tmp_path / models.MODEL_ARRAYS_FILE, discount=0.95, **arrays)
    same_task = pcmeta.pomdp_task(pcmeta.POMDP(**arrays), horizon=2)
    other_task = pcmeta.pomdp_task(pcmeta.POMDP(**arrays | {"start": [1, 0]}), horizon=2)
    assert models.matches_saved_model(same_task, tmp_path)
    assert not models.matches_saved_model(other_task, tmp_path)


def test_format_2_run_keeps_its_guessed_horizon_and_bypasses_wrappers(tmp_path):
    path = shutil.copytree(DATA_DIRECTORY / "foreign-v2", tmp_path / "run")
    rally, halved, cue = map(custom_task, (Rally(), Halved(Cue()), Cue(prize=3)))
    run = Run(path, [rally, halved, cue])
    assert (rally.horizon, run.task("Rally").horizon) == (50, 2)
    for row in run.summary().to_dict("records"):
        metrics = pcmeta.evaluate(run.task(row["task"]), run.agent(row["task"], "rl2", 0), steps=1)
        assert metrics["return"] == pytest.approx(row["return"], abs=6 * row["sem"])
    assert run.summary().total_return.isna().all()

    assert "horizon was 2, not 50" in run.describe_task_change(rally, "Rally")
    assert "without its wrappers" in run.describe_task_change(halved, "Halved")
    assert run.find_task_name(cue) == "Cue"
    assert run.find_task_name(custom_task(Rally(), horizon=2)) == "Rally"
    assert run.find_task_name(custom_task(Cue(prize=4))) is None
    assert "layer_init" in run.config.preset_description
    assert json.loads((path / "config.json").read_text())["format_version"] == 2


def test_format_2_grid_opens():
    grid = pcmeta.Grid(DATA_DIRECTORY / "grid-v2")
    (run,) = grid.runs.values()
    (row,) = grid.summary().itertuples()
    metrics = pcmeta.evaluate(run.task(row.task), run.agent(row.task, row.agent, 0), steps=1)
    assert row.siblings == 2
    assert metrics["regret"] == pytest.approx(row.regret, abs=6 * row.sem)


def test_manifest_of_a_later_format_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(PcmetaError, match="format version 99"):
        Run(tmp_path)


def test_agents_that_saved_different_bounds_are_scored_against_the_highest(monkeypatch):
    """A later release may plan a higher lower bound, and then add agents or seeds to a run."""
    run = Run(DATA_DIRECTORY / "run-v1")
    expected_regrets = run.summary().regret + 1
    load_evaluations, increments = CheckpointStore.load_evaluations, iter([0, 1])

    def load_with_raised_bound(store):
        checkpoint = load_evaluations(store)
        returns = checkpoint.reference_returns
        value = returns.value + next(increments)
        return checkpoint._replace(reference_returns=returns._replace(value=value, upper=value))

    monkeypatch.setattr(CheckpointStore, "load_evaluations", load_with_raised_bound)
    np.testing.assert_allclose(run.summary().regret, expected_regrets, rtol=1e-5)
