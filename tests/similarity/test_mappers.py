"""The mappers, on synthetic regression problems."""

import jax
import numpy as np
import pytest

from pcmeta.similarity.dissimilarity import compute_state_errors
from pcmeta.similarity.mappers import MAPPERS, map_states

TRAIN, TEST = np.s_[:, :500], np.s_[:, 500:]


def compute_test_error(source, target, mask, mapper):
    """Fit `mapper` on the first 500 episodes, and return its d_s on the others."""
    mapped, _ = map_states(
        jax.random.key(0), source[TRAIN], target[TRAIN], mask[TRAIN], source[TEST], mapper
    )
    return compute_state_errors(mapped, target[TEST], mask[TEST], 0.0)["d_s"]


@pytest.mark.parametrize("mapper", MAPPERS.values(), ids=MAPPERS)
def test_mapper_ignores_scale_and_masked_steps(mapper):
    rng = np.random.default_rng(0)
    source = rng.normal(size=(12, 800, 3)).astype(np.float32)
    mask = np.float32(np.arange(12)[:, None] < rng.integers(1, 6, 800))
    target = np.where(mask[..., None], 1e4 * np.abs(source[..., :2]) + 1e5, 0)
    assert compute_test_error(source / 1e4, target, mask, mapper) < 0.01


def test_input_that_varies_only_in_a_test_episode_does_not_dominate_the_error():
    source = np.random.default_rng(0).normal(size=(12, 800, 3)).astype(np.float32)
    source[..., 2] = 1
    source[5, 600, 2] = -1
    target, mask = np.tanh(source[..., :2]), np.ones((12, 800), np.float32)
    assert compute_test_error(source, target, mask, MAPPERS["fast"]) < 0.02


def test_fast_mapper_decodes_a_low_variance_axis_of_a_large_state():
    rng = np.random.default_rng(0)
    latents = np.float32(rng.normal(size=(4, 800, 3)))
    source = np.float32(latents * [1, 1, 0.03] @ rng.normal(size=(3, 40)))
    target, mask = np.tanh(latents[..., 2:]), np.ones((4, 800), np.float32)
    assert compute_test_error(source, target, mask, MAPPERS["fast"]) < 0.01
