"""The preset files, and the selection of their tables."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pcmeta.config import presets
from pcmeta.config.presets import list_preset_tables, load_preset_file, resolve_settings
from pcmeta.config.setting_values import validate_settings

DATA_DIRECTORY = Path(presets.__file__).with_name("preset_data")
PRESET_FILES = ["paper", *(f"fast/{path.stem}" for path in sorted(DATA_DIRECTORY.glob("fast/*")))]


def make_task_stub(family, action_count=2, observation_size=0, length=40, rewards=(0, 1)):
    """Return `TaskProperties` with the horizon 40. Episodes vary in length if `length` is None."""
    return SimpleNamespace(
        family=family,
        horizon=40,
        env=SimpleNamespace(can_end_early=length != 40),
        actions=SimpleNamespace(head_size=action_count),
        observation_size=observation_size,
        fixed_episode_length=length,
        random_episodes=SimpleNamespace(steps=SimpleNamespace(reward=np.array(rewards))),
    )


@pytest.mark.parametrize("file_name", PRESET_FILES)
def test_preset_values_are_valid_and_have_their_fields_types(file_name):
    for table in load_preset_file(file_name).values():
        settings = {name: value for name, value in table.items() if name not in ("when", "updates")}
        assert repr(validate_settings(settings)) == repr(settings)


@pytest.mark.parametrize(
    ("task", "overrides", "expected_tables"),
    [
        (make_task_stub("bernoulli"), {}, "bernoulli:settings bernoulli:rl2"),
        (
            make_task_stub("oracle", action_count=11),
            {"cell": "attention", "bottleneck": True},
            "oracle:settings oracle:rl2 oracle:rl2_linear_or_attention oracle:bottleneck",
        ),
        (
            make_task_stub("bernoulli", action_count=3),
            {},
            "general:settings general:fixed_length general:fixed_length_rl2 general:bandit_rl2",
        ),
        (
            make_task_stub("tiger", observation_size=2, length=None, rewards=(-100, 10)),
            {},
            "general:settings general:variable_length general:variable_length_rl2 "
            "general:mixed_rewards",
        ),
    ],
)
def test_fast_selects_tables_by_task_and_agent(task, overrides, expected_tables):
    expected = tuple(f"fast/{name}" for name in ["common:settings", *expected_tables.split()])
    assert list_preset_tables("fast", task, "rl2", overrides) == expected


def test_later_tables_and_then_overrides_take_precedence():
    task = make_task_stub("bernoulli")
    learning_rates = [
        resolve_settings("fast", task, "rl2", overrides).learning_rate
        for overrides in [{}, {"cell": "rnn"}, {"cell": "rnn", "learning_rate": 0.5}]
    ]
    tables = load_preset_file("fast/bernoulli")
    expected = [tables["rl2"]["learning_rate"], tables["rl2_rnn"]["learning_rate"], 0.5]
    assert learning_rates == expected


def test_fast_rescales_for_another_batch_size_and_paper_does_not():
    task = make_task_stub("bernoulli")
    for preset, factor in [("fast", 2), ("paper", 1)]:
        base = resolve_settings(preset, task, "rl2", {})
        larger = resolve_settings(preset, task, "rl2", {"episodes": base.episodes * 4})
        smaller = resolve_settings(preset, task, "rl2", {"episodes": base.episodes // 4})
        assert (larger.steps, larger.learning_rate) == (base.steps * factor, base.learning_rate)
        assert (smaller.steps, smaller.learning_rate) == (base.steps, base.learning_rate / factor)
