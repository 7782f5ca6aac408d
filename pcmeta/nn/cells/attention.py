"""Causal self-attention as a cell, whose carry is a cache of the latest keys and values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcmeta.nn.cells.base import InputSequence, OutputSequence, SegmentContext, SequenceCell
from pcmeta.nn.layers import Linear

MAX_WINDOW = 128
_HEAD_COUNT = 2


class KeyValueCache(NamedTuple):
    """A ring buffer with step t in row t modulo the window. The field names are checkpoint keys."""

    keys: Float[Array, "*batch window features"]
    values: Float[Array, "*batch window features"]
    steps: Int[Array, "..."]  # the number of steps written so far


class CausalAttention(SequenceCell):
    """One layer of sliding-window attention, between an embedding and a gated linear unit.

    The layer attends over e = tanh(x U + b). The output is y₁ σ(y₂), where y is linear in e and in
    the layer's result. The first head has no position bias, and the second has a bias that is
    linear in the distance (ALiBi, Press et al. 2022). Each softmax also has a sink with a constant
    logit and a zero value, so that the result encodes the number of steps as well as their mean.

    Attributes:
        horizon: The maximum length of an episode. Capped at MAX_WINDOW, it is the window's length.
    """

    horizon: int = MAX_WINDOW

    @property
    def window(self) -> int:
        return min(self.horizon, MAX_WINDOW)

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> KeyValueCache:
        zeros = jnp.zeros((*input_shape[:-1], self.window, self.features), jnp.float32)
        return KeyValueCache(zeros, zeros, jnp.int32(0))

    def __call__(self, carry: KeyValueCache, inputs: Array) -> tuple[KeyValueCache, Array]:
        def attend_to_cache(query: Array, key: Array, value: Array) -> tuple[KeyValueCache, Array]:
            row = carry.steps % self.window
            keys = carry.keys.at[..., row, :].set(key)
            values = carry.values.at[..., row, :].set(value)
            distances = (row - jnp.arange(self.window)) % self.window
            distances = jnp.where(distances <= carry.steps, distances, -1)
            result = self._compute_attention(query[..., None, :], keys, values, distances[None])
            return KeyValueCache(keys, values, carry.steps + 1), result[..., 0, :]

        return self._apply_layers(inputs, attend_to_cache)

    def unroll(
        self, inputs: InputSequence, cached: Any = None, segment: SegmentContext | None = None
    ) -> OutputSequence:
        """Compute all steps at once, in window-sized blocks that also see the previous block."""
        length = len(inputs)
        block_size = self.window if segment else min(self.window, length)
        block_count = math.ceil(length / block_size)
        has_previous_block = block_count > 1 or segment is not None
        timestep = segment.timestep if segment else jnp.arange(length)[:, None]
        cache = segment.carry if segment else None

        def split_into_blocks(sequence: Array) -> Array:
            """Reshape (time, episodes, size) to (episodes, blocks, block_size, size)."""
            time_padding = [(0, 0), (0, block_count * block_size - length), (0, 0)]
            padded = jnp.pad(sequence.swapaxes(0, 1), time_padding)
            return padded.reshape(len(padded), block_count, block_size, padded.shape[-1])

        def split_with_context(sequence: Array, ring_buffer: Array | None) -> Array:
            """Split into blocks, and prefix each with the previous one or with `ring_buffer`."""
            blocks = split_into_blocks(sequence)
            if not has_previous_block:
                return blocks
            context = jnp.zeros_like(blocks[:, 0])
            if cache is not None:
                roll_oldest_first = jax.vmap(lambda rows, steps: jnp.roll(rows, -steps, 0))
                context = roll_oldest_first(ring_buffer, cache.steps)
            previous_blocks = jnp.concatenate([context[:, None], blocks[:, :-1]], 1)
            return jnp.concatenate([previous_blocks, blocks], 2)

        def attend_in_blocks(query: Array, key: Array, value: Array) -> tuple[None, Array]:
            key_positions = np.arange(-block_size if has_previous_block else 0, block_size)
            offsets = np.arange(block_size)[:, None] - key_positions
            is_in_episode = offsets <= split_into_blocks(timestep[..., None])
            distances = jnp.where((offsets < self.window) & is_in_episode, offsets, -1)
            keys = split_with_context(key, cache and cache.keys)
            values = split_with_context(value, cache and cache.values)
            result = self._compute_attention(split_into_blocks(query), keys, values, distances)
            return None, jax.lax.collapse(result, 1, 3)[:, :length].swapaxes(0, 1)

        return self._apply_layers(inputs, attend_in_blocks)[1]

    @nn.compact
    def _apply_layers(self, inputs: Array, attend: Callable) -> tuple[Any, Array]:
        """Return (cache, output). `attend` maps (query, key, value) to (cache, result)."""
        embedding = self.embed_inputs(inputs)
        query, key, value = (
            Linear(self.features, name=name)(embedding) for name in ("query", "key", "value")
        )
        cache, result = attend(query, key, value)
        features = jnp.concatenate([result, embedding], -1)
        output, gate = (Linear(self.features, name=name)(features) for name in ("output", "gate"))
        return cache, output * jax.nn.sigmoid(gate)

    @nn.nowrap
    def _compute_attention(
        self, queries: Array, keys: Array, values: Array, distances: Any
    ) -> Array:
        """Compute multi-head attention. `distances` is (queries, keys), and negative if masked."""
        head_count = min(_HEAD_COUNT, self.features)
        by_head = (jnp.array_split(array, head_count, -1) for array in (queries, keys, values))
        sink_logit = math.log(self.window / 4)
        results = []
        for head, (query, key, value) in enumerate(zip(*by_head, strict=True)):
            logits = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
            logits += jnp.where(distances >= 0, -head * distances * (4 / self.window), -jnp.inf)
            max_logit = jnp.maximum(logits.max(-1, keepdims=True), sink_logit)
            max_logit = jax.lax.stop_gradient(max_logit)
            weights = jnp.exp(logits - max_logit)
            normalizer = weights.sum(-1, keepdims=True) + jnp.exp(sink_logit - max_logit)
            results.append(weights @ value / normalizer)
        return jnp.concatenate(results, -1)
