"""Each built-in cell against autodiff through its steps, and against an independent definition."""

import pkgutil

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from pcmeta.config.registry import CELLS
from pcmeta.config.settings import Settings
from pcmeta.nn.cells import make_cell
from pcmeta.nn.cells.attention import CausalAttention
from pcmeta.nn.cells.base import SegmentContext
from pcmeta.nn.cells.gru import GRU
from pcmeta.nn.cells.linear import LinearMemory
from pcmeta.nn.cells.lstm import LSTM

KEY = jax.random.key(0)
INPUTS = np.float32(np.random.default_rng(0).normal(size=(7, 2, 3)))  # (time, episodes, inputs)


def make_random_weights(cell):
    shapes = jax.eval_shape(cell.init, KEY, cell.initialize_carry(KEY, (3,)), INPUTS[0, 0])
    random = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: np.float32(random.normal(0, 0.5, leaf.shape)), shapes)


def scan_steps(cell, weights, inputs):
    """Return the outputs, and the pair of carries and activations that `unroll` can reuse."""

    def step(carry, step_inputs):
        carry, output, activations = cell.apply(weights, carry, step_inputs, method="step")
        return carry, (output, (carry, activations))

    return jax.lax.scan(step, cell.initialize_carry(KEY, inputs.shape[1:]), inputs)[1]


def compute_outputs_and_gradients(function, weights, inputs):
    outputs, vjp = jax.vjp(function, weights, inputs)
    return outputs, vjp(jax.random.normal(KEY, outputs.shape))


parametrize_cells = pytest.mark.parametrize(
    "cell",
    [
        *(pkgutil.resolve_name(path)(4) for path in CELLS.values()),
        CausalAttention(3, horizon=3),
        GRU(17),
    ],
    ids=[*CELLS, "attention past its window", "gru with one matmul for all gates"],
)


@parametrize_cells
def test_unroll_equals_autodiff_for_weights_and_inputs(cell):
    @jax.jit
    def run_variants(weights, inputs):
        _, cached = scan_steps(cell, weights, inputs)
        variants = (
            lambda weights, inputs: scan_steps(cell, weights, inputs)[0],
            lambda weights, inputs: cell.apply(weights, inputs, method="unroll"),
            lambda weights, inputs: cell.apply(weights, inputs, cached, method="unroll"),
        )
        return [compute_outputs_and_gradients(variant, weights, inputs) for variant in variants]

    expected, *actual = run_variants(make_random_weights(cell), INPUTS)
    _, (_, input_gradients) = expected
    assert np.abs(input_gradients).min() > 0
    chex.assert_trees_all_close(expected, *actual, atol=2e-5, rtol=1e-4)


@parametrize_cells
def test_a_segment_continues_its_episode_and_resets_at_the_next(cell):
    # The first segment has steps 2 to 4 of an episode, then a new one. The second has two new ones.
    timestep = np.array([[2, 3, 4, 0, 1], [0, 1, 0, 1, 2]]).T

    @jax.jit
    def run_variants(weights, inputs):
        def compute_final_carry(inputs):
            _, (carries, _) = scan_steps(cell, weights, inputs)
            return jax.tree.map(lambda leaf: leaf[-1], carries)

        carry = jax.vmap(compute_final_carry, 1)(INPUTS[:2])

        def run_each_episode(weights, inputs):
            def run_episode(carry, inputs):
                return jax.lax.scan(lambda *args: cell.apply(weights, *args), carry, inputs)[1]

            continued = jax.tree.map(lambda leaf: leaf[0], carry)
            initial = cell.initialize_carry(KEY, (3,))
            first = run_episode(continued, inputs[:3, 0]), run_episode(initial, inputs[3:, 0])
            second = run_episode(initial, inputs[:2, 1]), run_episode(initial, inputs[2:, 1])
            return jnp.stack([jnp.vstack(first), jnp.vstack(second)], 1)

        def unroll_segments(weights, inputs):
            segment = SegmentContext(carry, timestep)
            return cell.apply(weights, inputs, segment=segment, method="unroll")

        variants = run_each_episode, unroll_segments
        return [compute_outputs_and_gradients(variant, weights, inputs) for variant in variants]

    expected, actual = run_variants(make_random_weights(cell), INPUTS[2:])
    chex.assert_trees_all_close(expected, actual, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_takes_its_fields_from_the_settings(name):
    cell = make_cell(Settings(cell=name, hidden=6, input_scale=0.25), horizon=9)
    assert (cell.features, cell.input_scale) == (6, 0.25)


def test_a_field_that_matches_no_setting_raises_an_error():
    class MisspelledCell(LSTM):
        recurent_gain: float = 1.0

    with pytest.raises(TypeError, match=r"recurent_gain.* of MisspelledCell match no setting"):
        MisspelledCell.from_settings(Settings(), horizon=9)


def test_the_lstm_equals_the_lstm_of_flax():
    weights = make_random_weights(LSTM(4))
    blocks = {name: np.split(leaf, 4, -1) for name, leaf in weights["params"]["weights"].items()}
    flax_params = {}
    for index, gate in enumerate("ifgo"):
        recurrent, bias = blocks["recurrent"][index], blocks["bias"][index]
        flax_params[f"i{gate}"] = {"kernel": blocks["input"][index]}
        flax_params[f"h{gate}"] = {"kernel": recurrent, "bias": bias}
    flax_lstm = nn.RNN(nn.LSTMCell(4), time_major=True)
    expected = flax_lstm.apply({"params": {"cell": flax_params}}, INPUTS)
    np.testing.assert_allclose(scan_steps(LSTM(4), weights, INPUTS)[0], expected, atol=1e-6)


def compute_embedding(weights):
    embedding_weights = weights["params"]["embedding"]
    return np.tanh(INPUTS @ embedding_weights[:-1] + embedding_weights[-1])


def apply_layer(weights, name, inputs):
    params = weights["params"][name]
    return inputs @ params["kernel"] + params["bias"]


def test_the_linear_memory_is_a_convolution_with_damped_oscillations():
    cell = LinearMemory(8, horizon=5)
    weights = make_random_weights(cell)
    rates = -1 / np.r_[10, 40, [5] * 6] + 1j * np.pi * np.r_[0, 0, np.arange(1, 12, 2) / 12]
    kernel = np.exp(np.arange(7)[::-1, None, None] * rates)
    expected = (
        np.sum(kernel * apply_layer(weights, "drive", compute_embedding(weights)), 0) / 5**0.5
    )
    _, ((real, imaginary), _) = scan_steps(cell, weights, INPUTS)
    np.testing.assert_allclose(real[-1] + 1j * imaginary[-1], expected, atol=1e-5)


def test_attention_is_a_softmax_over_its_window_and_a_sink():
    cell = CausalAttention(2, horizon=4)
    weights = make_random_weights(cell)
    embedding = compute_embedding(weights)
    query, key, value = (
        apply_layer(weights, name, embedding) for name in ("query", "key", "value")
    )
    logits = query[-1] * key[-4:] - np.arange(4)[::-1, None, None] * [0, 1]
    attention = scipy.special.softmax(np.concatenate([logits, 0 * logits[:1]]), 0)
    features = np.hstack([np.sum(attention[:-1] * value[-4:], 0), embedding[-1]])
    gate = scipy.special.expit(apply_layer(weights, "gate", features))
    expected = apply_layer(weights, "output", features) * gate
    np.testing.assert_allclose(scan_steps(cell, weights, INPUTS)[0][-1], expected, atol=1e-6)
