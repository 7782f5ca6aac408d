"""The dissimilarity measures, against values computed by hand."""

import jax.numpy as jnp
import pytest

from pcmeta.similarity.dissimilarity import (
    compute_output_bounds,
    compute_output_errors,
    compute_state_errors,
)

MASK = jnp.array([[1.0], [1], [0]])  # one episode, which ends after two of three steps


def repeat_over_steps(values):
    return jnp.tile(jnp.array(values), (3, 1, 1))


def test_state_errors():
    target = jnp.array([[[0.0]], [[4]], [[99]]])
    mapped = jnp.array([[[1.0]], [[1]], [[0]]])
    errors = compute_state_errors(mapped, target, MASK, 2.0)
    assert errors == pytest.approx({"d_s": 5 / 4, "d_s_raw": 5, "d_t": 0.5})


def test_output_errors_and_bounds():
    source_policy, target_policy = repeat_over_steps([1.0, 0]), repeat_over_steps([0.25, 0.75])
    payoffs = {"d_o": repeat_over_steps([3.0, 1])}
    errors = compute_output_errors(source_policy, target_policy, payoffs, MASK, 0.5)
    assert errors == pytest.approx({"d_o": 0.75 * 2 * 1.5, "tv": 0.75})
    assert compute_output_bounds(payoffs, 0.5) == pytest.approx({"d_o_bound": 2 * 1.75})
