"""A sweep that does not fit in memory is rejected with the changes that would help."""

import jax
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor

OPTIONS = {"tasks": "bernoulli", "agents": "rl2", "seeds": 1}


@pytest.fixture(autouse=True)
def limit_free_memory(monkeypatch):
    monkeypatch.setattr("pcmeta.backend.resources.get_free_memory", lambda: 10**8)


def get_suggestions(directory, executor, **options):
    with pytest.raises(PcmetaError, match="GB is free") as error:
        pcmeta.sweep(directory, executor=executor, **OPTIONS | options)
    return str(error.value).partition("what saves most is ")[2].split(", then ")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seeds": 10**6}, ["a lower --seeds"]),
        ({"hidden": 10**5}, ["a lower --hidden", "--optimizer adam"]),
        ({"tasks": "gymnax:Pong-misc:horizon=4", "widest_basis": 10**6}, ["--optimizer adam"]),
        ({"eval_steps": 10**9}, ["a lower --eval-steps"]),
        (
            {"agents": "predictive", "replay_capacity": 10**7},
            ["a lower --replay-capacity", "a shorter horizon of bernoulli"],
        ),
    ],
)
def test_only_the_dominant_sizes_are_suggested(tmp_path, options, expected):
    assert sorted(get_suggestions(tmp_path, ThreadExecutor(64), **options)) == sorted(expected)


def test_fewer_seeds_are_not_suggested_for_device_memory(tmp_path):
    executor = DeviceExecutor(tuple(jax.devices()[:1]), device_memory=10**8)
    suggestions = get_suggestions(tmp_path, executor, seeds=32, episodes=2**17)
    assert "a lower --episodes" in suggestions
    assert "a lower --seeds" not in suggestions
