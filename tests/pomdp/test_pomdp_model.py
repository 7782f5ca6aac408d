"""The validation, digest and dynamics of `POMDP`, and the example models."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from pcmeta.errors import PcmetaError
from pcmeta.pomdp.arrays import normalize_distributions
from pcmeta.pomdp.examples import make_dynamic_bandit, tiger
from pcmeta.pomdp.model import POMDP
from tests.pomdp.random_models import (
    enumerate_outcomes,
    sample_distributions,
    sample_model,
    to_dense_kernel,
)


@pytest.mark.parametrize("sees_rewards", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_signals_are_the_distinct_possible_outcomes(seed, sees_rewards):
    model = sample_model(seed, states=4, actions=3, has_terminal_state=seed % 2)
    dynamics = model.dynamics(sees_rewards)
    belief = np.array([0.1, 0.2, 0.3, 0.4])
    for action, kernel in enumerate(to_dense_kernel(dynamics)):
        expected, posteriors = enumerate_outcomes(model, belief, action, sees_rewards)
        labels = (
            dynamics.observation[action],
            dynamics.reward[action],
            dynamics.is_terminal[action],
        )
        signals = sorted(posteriors)
        assert list(zip(*labels, strict=True))[: len(signals)] == signals
        np.testing.assert_allclose(
            belief @ kernel[: len(signals)], [posteriors[key] for key in signals]
        )
        assert not kernel[len(signals) :].any()
        assert dynamics.expected_reward[action] @ belief == pytest.approx(expected)


def test_rewards_equal_as_float32_share_a_signal():
    rewards = np.array([0.1, 0.1 + 1e-12]).reshape(1, 2, 1, 1)
    dynamics = POMDP(np.eye(2)[None], np.ones((1, 2, 1)), rewards, [0.5, 0.5]).dynamics()
    assert dynamics.reward.tolist() == [[0.1]]
    assert dynamics.expected_reward.tolist() == [[0.1, 0.1 + 1e-12]]


def test_too_many_outcomes_raise_error():
    model = POMDP(
        np.full((1, 300, 300), 1 / 300), np.full((1, 300, 300), 1 / 300), [[[[0]]]], np.eye(300)[0]
    )
    with pytest.raises(PcmetaError, match="27,000,000 possible outcomes"):
        model.dynamics()


def test_sparse_and_dense_inputs_give_equal_models():
    model = sample_model(0)
    by_action = [sparse.csr_matrix(matrix) for matrix in model.transitions.toarray()]
    assert dataclasses.replace(model, transitions=by_action).digest == model.digest
    with pytest.raises(PcmetaError, match="the same shape"):
        dataclasses.replace(model, transitions=[by_action[0], by_action[1][:2]])
    with pytest.raises(PcmetaError, match="negative probability"):
        dataclasses.replace(model, transitions=[by_action[0], -by_action[1]])


def test_digest_is_compatible_with_saved_runs():
    rows = sample_distributions(np.random.default_rng(0), 2, 40, 40, density=0.5).round(7)
    model = POMDP(rows, np.ones((2, 40, 1)), [[[[0]]]], np.eye(40)[0])
    np.testing.assert_array_equal(
        model.transitions.toarray(), normalize_distributions(rows, rows.shape, "T")
    )
    assert tiger().digest.startswith("d53f3e4d")


def test_arrays_are_copied_and_renormalised():
    start = np.array([0.333333, 0.333333, 0.333333, 0])
    model = dataclasses.replace(tiger(), start=start)
    start[0] = 9
    np.testing.assert_allclose(model.start, [1 / 3, 1 / 3, 1 / 3, 0], atol=1e-15)
    assert model.rewards.shape == (3, 1, 4, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": np.eye(4)}, "transitions has shape .* expected the non-empty axes"),
        ({"transitions": np.ones((3, 4, 1))}, r"expected \(3, 4, 4\)"),
        ({"transitions": np.full((3, 4, 4), 0.2)}, r"transitions\[0, 0\] sums to 0.8"),
        ({"observations": np.ones((2, 4, 1))}, "observations has shape"),
        ({"observations": [[[1], [0, 1]]]}, "observations has rows of different lengths"),
        ({"rewards": np.zeros((2, 1, 1, 1))}, "any axis may be 1"),
        ({"rewards": np.full((1, 1, 1, 1), np.nan)}, "rewards contains NaN"),
        (
            {"rewards": np.full((1, 1, 1, 1), 1j)},
            "rewards has dtype complex128; expected real numbers",
        ),
        ({"rewards": np.full((1, 1, 1, 1), 1e39)}, "float32"),
        ({"start": [1.5, -0.5, 0, 0]}, "negative probability"),
        ({"start": [0.5, 0.4999, 0, 0]}, "start sums to 0.9999"),
        ({"discount": 1.1}, "discount must be"),
        ({"terminal": [2, 3]}, "terminal has shape"),
        ({"terminal": [0, 1, 2, 3]}, "terminal contains 2; expected True or False"),
    ],
)
def test_error_names_the_invalid_array(overrides, message):
    with pytest.raises(PcmetaError, match=message):
        dataclasses.replace(tiger(), **overrides)


def test_digest_depends_on_every_field():
    model = sample_model(0)
    other = sample_model(1, has_terminal_state=True)
    changes = [{"discount": 0.5}] + [
        {name: getattr(other, name)}
        for name in ("transitions", "observations", "rewards", "start", "terminal")
    ]
    digests = {dataclasses.replace(model, **overrides).digest for overrides in changes}
    assert len(digests - {model.digest}) == 6
    assert dataclasses.replace(model).digest == model.digest


def test_tiger_observation_precedes_transition():
    listen, open_left, _ = to_dense_kernel(dynamics := tiger(0.8, 0.9).dynamics())
    belief_after_hearing_left = tiger().start @ listen[0] / 0.5
    left_probability = 0.8 * 0.9 + 0.2 * 0.1
    assert dynamics.expected_reward[1] @ belief_after_hearing_left == pytest.approx(
        10 - 110 * left_probability
    )
    assert dynamics.is_terminal[1][open_left.any((1, 2))].all()


def test_examples_reject_invalid_options():
    with pytest.raises(PcmetaError, match="accuracy must be a number from 0 to 1"):
        tiger(accuracy=1.2)
    with pytest.raises(PcmetaError, match="symmetric, reward, transition"):
        make_dynamic_bandit("other")


def test_package_does_not_import_jax():
    code = "import sys, pcmeta.pomdp.planning, pcmeta.pomdp.reader; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_solving_a_file_does_not_import_jax(tmp_path):
    text = "discount: 0.5 values: reward states: 1 actions: 1 observations: 1"
    (tmp_path / "one.POMDP").write_text(f"{text} T: 0 identity O: 0 uniform R: 0 : 0 : 0 : 0 3")
    command = [sys.executable, "-X", "importtime", "-m", "pcmeta", "solve", "--json"]
    result = subprocess.run([*command, tmp_path / "one.POMDP"], capture_output=True, text=True)
    assert json.loads(result.stdout)["value"] == pytest.approx(6)
    assert "jax" not in {line.split()[-1] for line in result.stderr.splitlines()}
