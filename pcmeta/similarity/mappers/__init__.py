"""Mappers: MLP probes that predict one machine's states from another's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.backend.executors import call_with_cpu_options
from pcmeta.config.validation import validate_choice
from pcmeta.nn.losses import StepArray
from pcmeta.similarity.coordinates import StateMoments, States
from pcmeta.similarity.mappers.datasets import EpisodeDataset
from pcmeta.similarity.mappers.fast import FastMapper
from pcmeta.similarity.mappers.paper import PaperMapper

Mapper = FastMapper | PaperMapper
MAPPERS: dict[str, Mapper] = {"fast": FastMapper(), "paper": PaperMapper()}
# States are zero-padded to a multiple of this size, so that most pairs share a compiled program.
_SIZE_MULTIPLE = 16

SourceStates = Float[Array, "time episodes source"]
TargetStates = Float[Array, "time episodes target"]
TestSourceStates = Float[Array, "time test_episodes source"]
TestTargetStates = Float[Array, "time test_episodes target"]


def get_mapper(name: str) -> Mapper:
    """Return the mapper called `name`. Raise `PcmetaError` if MAPPERS has none."""
    return MAPPERS[validate_choice("mapper", name, MAPPERS)]


def map_states(
    key: PRNGKeyArray,
    source: SourceStates,
    target: TargetStates,
    mask: StepArray,
    test_source: TestSourceStates,
    mapper: Mapper,
) -> tuple[TestTargetStates, Array]:
    """Fit a map from `source` to `target`, and apply it to `test_source`.

    Args:
        key: The PRNG key of the initial weights and the minibatches.
        source: The inputs in the training episodes.
        target: The outputs in the training episodes.
        mask: 1 at the training steps to fit.
        test_source: The inputs in the test episodes, which do not affect the fit.
        mapper: The regression model.

    Returns:
        The predicted target states in the test episodes, and the number of minibatches trained on.
    """
    source_size, target_size = source.shape[-1], target.shape[-1]
    predictions, batch_count = call_with_cpu_options(
        _map_padded_states,
        key,
        _pad_states(source),
        _pad_states(target),
        mask,
        _pad_states(test_source),
        source_size,
        target_size,
        mapper,
    )
    return _remove_padding(predictions, target_size), batch_count


@jax.jit
def _map_padded_states(
    key: PRNGKeyArray,
    source: SourceStates,
    target: TargetStates,
    mask: StepArray,
    test_source: TestSourceStates,
    source_size: int,
    target_size: int,
    mapper: Mapper,
) -> tuple[TestTargetStates, Array]:
    # Standardising makes the fit independent of both states' units, and of the padding. The 1e-5
    # term keeps rounding noise in a constant entry from being amplified.
    source_mean, source_variance = StateMoments.from_states(source, mask)
    target_mean, target_variance = StateMoments.from_states(target, mask)
    source_scale = jnp.sqrt(source_variance) + 1e-5 * jnp.abs(source).max() + 1e-30
    target_scale = jnp.sqrt(target_variance.sum() / target_size) + 1e-30
    dataset = EpisodeDataset(
        inputs=(source - source_mean) / source_scale,
        outputs=(target - target_mean) / target_scale,
        mask=mask,
        input_size=source_size,
        output_size=target_size,
    )
    test_inputs = (test_source - source_mean) / source_scale
    predictions, batch_count = mapper.fit_predict(key, dataset, test_inputs)
    # A unit that is saturated in training has a tiny scale, and so is a huge input if it changes in
    # a test episode. Clip to the targets' range, extended by its own width on each side.
    low, high = target.min((0, 1)), target.max((0, 1))
    predictions = predictions * target_scale + target_mean
    return jnp.clip(predictions, 2 * low - high, 2 * high - low), batch_count


def _pad_states(states: States) -> Float[Array, "time episodes padded"]:
    padding = -states.shape[-1] % _SIZE_MULTIPLE
    return jnp.pad(states, [(0, 0), (0, 0), (0, padding)]) if padding else states


@jax.jit(static_argnames="size")
def _remove_padding(states: States, size: int) -> Float[Array, "time episodes unpadded"]:
    return states[..., :size]
