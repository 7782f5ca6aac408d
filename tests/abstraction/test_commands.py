import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pcmeta.abstraction.families import column_world
from pcmeta.abstraction.files import load_mdps
from pcmeta.cli import main

IDENTITY_TRANSITIONS = np.tile(np.eye(3), (2, 1, 1))
TASK_REWARDS = np.arange(12.0).reshape(2, 2, 3) % 5
VALID_ARRAYS = {"transitions": IDENTITY_TRANSITIONS, "rewards": TASK_REWARDS}


def run_study(study, directory, *args, **arrays):
    """Save `arrays` as custom.npz in `directory`, and run `pcmeta abstraction STUDY` on it."""
    path = directory / "custom.npz"
    np.savez(path, **arrays)
    main(["abstraction", study, "--mdps", str(path), "--out", str(directory / "out"), *args])


def test_features_command_on_custom_mdp(tmp_path):
    mdp = column_world(2)
    run_study(
        "features", tmp_path, "--seeds", "2", transitions=mdp.transitions, rewards=mdp.rewards
    )
    table = pd.read_csv(tmp_path / "out/features.csv")
    rows = table[["seed", "clusters", "matches_bisimulation"]].values.tolist()
    assert rows == [[0, 3, True], [1, 3, True]]
    assert table.value_error.max() < 0.01
    assert (tmp_path / "out/features.png").stat().st_size


def test_transfer_command_on_custom_family(tmp_path):
    run_study("transfer", tmp_path, **VALID_ARRAYS)
    table = pd.read_csv(tmp_path / "out/transfer.csv")
    assert set(table.family) == {"custom.npz"}
    assert table.selected_by.tolist() == ["reward", "error", "size_matched"]
    assert table.p_value.isna().all()  # Two tasks are too few for a test.
    assert table.transfer_reward.between(0, 40).all()
    assert (tmp_path / "out/transfer.png").stat().st_size


def test_arrays_without_task_axis_are_shared(tmp_path):
    np.savez(tmp_path / "tasks.npz", **VALID_ARRAYS, discount=[0.5, 0.7], start=[1, 0, 0])
    first, second = load_mdps(tmp_path / "tasks.npz")
    assert (first.discount, second.discount, second.start.tolist()) == (0.5, 0.7, [1, 0, 0])
    np.testing.assert_array_equal(second.rewards, TASK_REWARDS[1])


@pytest.mark.parametrize(
    ("study", "args", "arrays", "message"),
    [
        (
            "features",
            [],
            {"transitions": IDENTITY_TRANSITIONS / 2},
            "task 0: transitions from state 0",
        ),
        (
            "features",
            [],
            {"rewards": TASK_REWARDS * [[[1]], [[np.nan]]]},
            "task 1: rewards contains NaN",
        ),
        ("features", [], {"rewards": np.zeros((3, 2))}, "rewards must have shape"),
        ("features", [], {"gamma": 0.5}, "it holds transitions, rewards, gamma"),
        ("features", [], {"rewards": np.array([{}])}, "not an .npz file of numeric arrays"),
        ("features", ["--task", "2"], {}, "from 0 to 1"),
        ("features", ["--seeds", "0"], {}, "seeds must be an integer of at least 1"),
        ("features", ["--alpha", "-1"], {}, "alpha must be a number of at least 0"),
        ("features", ["--noise", "0.1"], {}, "needs --samples"),
        ("features", ["--steps", "3000000000"], {}, "steps must be an integer"),
        ("transfer", ["--top", "0"], {}, "top must be"),
        ("transfer", [], {"discount": [0.9] * 3}, "expected equal lengths"),
        ("transfer", [], {"rewards": TASK_REWARDS[0]}, "at least 2 tasks"),
        (
            "transfer",
            [],
            {"transitions": [np.eye(13)], "rewards": np.zeros((2, 1, 13))},
            "12 states",
        ),
        ("transfer", ["--families", "maze"], {}, "maze"),
        ("other", [], {}, "unknown study"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    tmp_path, capsys, study, args, arrays, message
):
    with pytest.raises(SystemExit, match="2"):
        run_study(study, tmp_path, *args, **(VALID_ARRAYS | arrays))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_input_validation_does_not_import_jax():
    modules = "pcmeta.cli.abstraction, pcmeta.abstraction.files, pcmeta.abstraction.families"
    script = f"import sys, {modules}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
