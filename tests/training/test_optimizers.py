"""Schedules, and the optimizer that applies them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from support import build_trainer

from pcmeta.config.settings import Settings
from pcmeta.training import schedules


def test_penalty_weight_rises_linearly_to_one():
    settings = Settings(first_penalty=0.2, penalty_ramp=0.5)
    weights = schedules.get_penalty_weight(settings, jnp.array([0, 0.25, 0.5, 1]))
    assert weights.tolist() == pytest.approx([0.2, 0.6, 1, 1])


def test_learning_rate_and_entropy_weight_decay_to_their_final_values():
    settings = Settings(entropy_weight=2, final_entropy=0.01, final_rate=0.2, warm_up=0)
    progress = jnp.array([0, 0.5, 1])
    factors = schedules.get_learning_rate_factor(settings, progress)
    np.testing.assert_allclose(factors, [1, 0.6, 0.2], rtol=1e-6)
    with_warm_up = dataclasses.replace(settings, warm_up=0.8)
    factors = schedules.get_learning_rate_factor(with_warm_up, progress)
    np.testing.assert_allclose(factors, [0, 0.375, 0.2], rtol=1e-6)
    weights = schedules.get_entropy_weight(settings, progress)
    np.testing.assert_allclose(weights, [2, 0.2, 0.02], rtol=1e-6)


@pytest.mark.parametrize(
    ("agent", "options", "encoder_rate", "head_rate"),
    [
        ("rl2", {"head_rate": 3}, 0.01, 0.03),
        ("predictive", {"model_learning_rate": 0.002}, 0.002, 0.01),
    ],
)
@pytest.mark.parametrize(("progress", "factor"), [(0.0, 1), (1.0, 0.2)])
def test_head_and_encoder_have_their_own_scheduled_learning_rates(
    agent, options, encoder_rate, head_rate, progress, factor
):
    shared = {"optimizer": "adam", "learning_rate": 0.01, "final_rate": 0.2, "warm_up": 0}
    optimizer = build_trainer("oracle", agent, **shared, **options).optimizer
    gradients = {"encoder": jnp.array([2.0, -0.1]), "head": jnp.array([-5.0])}
    updates, _ = optimizer.update(
        gradients, optimizer.init(gradients), gradients, step=0, progress=jnp.float32(progress)
    )
    # The magnitude of Adam's first update is the learning rate, for a gradient of any size.
    np.testing.assert_allclose(updates["encoder"] / factor, [-encoder_rate, encoder_rate], 1e-4)
    np.testing.assert_allclose(updates["head"] / factor, [head_rate], 1e-4)
