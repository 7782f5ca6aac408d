"""An agent's optimizer, as one optax transformation.

The step count and the training progress are arguments of `update` and not part of the state, so
the state that checkpoints store holds no counter for the schedules.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree
from optax import GradientTransformationExtraArgs as Optimizer

from pcmeta.backend.matmul import get_max_padding_cost
from pcmeta.config.agents import AgentConfig
from pcmeta.config.setting_values import is_custom_code
from pcmeta.config.settings import OptimizerSettings
from pcmeta.training.schedules import get_learning_rate_factor
from pcmeta.training.soap import scale_by_soap


def make_optimizer(config: AgentConfig, batched: bool = False) -> Optimizer:
    """Return the optimizer of all of an agent's parameters.

    The predictive agent's head and its other parameters have separate optimizers, each with its
    own learning rate and gradient clipping. A user's optimizer gets no schedule and no clipping.

    Args:
        config: The agent's configuration. Its coefficients may be traced.
        batched: Whether seeds are vectorized, as on a GPU. This sets how much SOAP may pad.

    Returns:
        A transformation whose `update` takes two keyword arguments: `step`, the number of earlier
        gradient steps, and `progress`, the completed fraction of training.
    """
    settings = config.settings
    if is_custom_code("optimizer", settings.optimizer):
        return _wrap_user_optimizer(settings.optimizer)
    policy_optimizer = _make_chain(settings, settings.learning_rate, settings.clip, batched)
    if config.kind == "predictive":
        model_optimizer = _make_chain(
            settings, settings.model_learning_rate, settings.model_clip, batched
        )
        optimizer = optax.partition(
            {"head": policy_optimizer, "model": model_optimizer},
            lambda params: {name: "head" if name == "head" else "model" for name in params},
        )
    else:
        optimizer = _scale_head_updates(policy_optimizer, settings.head_rate)
    return _add_schedule(optimizer, functools.partial(get_learning_rate_factor, settings))


def _make_chain(
    settings: OptimizerSettings, learning_rate: float, max_grad_norm: float, batched: bool
) -> Optimizer:
    """Chain clipping, the preconditioner and the learning rate. A norm of 0 disables clipping."""
    norm_limit = jnp.where(max_grad_norm > 0, max_grad_norm, jnp.inf)
    return optax.chain(
        optax.flatten(optax.clip_by_global_norm(norm_limit)),  # the norm is then one reduction
        _make_preconditioner(settings, batched),
        _scale_by_learning_rate(learning_rate),
    )


def _make_preconditioner(
    settings: OptimizerSettings, batched: bool
) -> optax.GradientTransformation:
    b1, b2 = settings.momentum, settings.square_decay
    if settings.optimizer == "adam":
        return optax.scale_by_adam(b1, b2)
    if settings.optimizer == "soap":
        soap = scale_by_soap(b1, b2, settings.widest_basis, get_max_padding_cost(batched))
        return _apply_to_layer_matrices(soap)
    axes = optax.contrib.MuonDimensionNumbers()
    muon = optax.contrib.scale_by_muon(
        beta=b1, weight_dimension_numbers=lambda matrices: [axes] * len(matrices)
    )
    return _apply_to_layer_matrices(muon)


def _add_schedule(optimizer: Optimizer, schedule: Callable[[Array], Array]) -> Optimizer:
    """Evaluate `schedule(progress)` once, and pass it as `rate_factor` to all of `optimizer`."""

    def update(*args: Any, progress: Array, **extra_args: Any) -> tuple[PyTree, PyTree]:
        return optimizer.update(*args, rate_factor=schedule(progress), **extra_args)

    return Optimizer(optimizer.init, update)


def _scale_by_learning_rate(learning_rate: float) -> Optimizer:
    """Scale updates by −`learning_rate` × `rate_factor`, which `_add_schedule` supplies."""

    def update(
        updates: PyTree, state: PyTree, params: Any = None, *, rate_factor: Array, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        return optax.tree.scale(-(rate_factor * learning_rate), updates), state

    return Optimizer(optax.init_empty_state, update)


def _scale_head_updates(optimizer: Optimizer, factor: float) -> Optimizer:
    """Return `optimizer` with the head's updates multiplied by `factor`, and the same state."""

    def update(*args: Any, **extra_args: Any) -> tuple[PyTree, PyTree]:
        updates, state = optimizer.update(*args, **extra_args)
        return updates | {"head": optax.tree.scale(factor, updates["head"])}, state

    return Optimizer(optimizer.init, update)


def _wrap_user_optimizer(optimizer: optax.GradientTransformation) -> Optimizer:
    """Drop the extra arguments, and store PRNG keys in the state as data that NumPy can hold."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    def unwrap_key(leaf: Any) -> Any:
        return jax.random.key_data(leaf) if is_key(jax.typeof(leaf)) else leaf

    def wrap_key(template: Any, leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=template.dtype) if is_key(template) else leaf

    def init(params: PyTree) -> PyTree:
        return jax.tree.map(unwrap_key, optimizer.init(params))

    def update(
        gradients: PyTree, state: PyTree, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        state = jax.tree.map(wrap_key, jax.eval_shape(optimizer.init, params), state)
        updates, state = optimizer.update(gradients, state, params)
        return updates, jax.tree.map(unwrap_key, state)

    return Optimizer(init, update)


def _apply_to_layer_matrices(transform: optax.GradientTransformation) -> Optimizer:
    """Apply `transform` to one matrix for each layer: its bias and kernels, stacked by rows.

    A matrix preconditioner then captures the correlations between all of a layer's inputs.
    """
    transform = optax.with_extra_args_support(transform)

    def init(params: PyTree) -> PyTree:
        return transform.init(_stack_layers(params))

    def update(
        gradients: PyTree, state: PyTree, params: Any = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        matrices, state = transform.update(_stack_layers(gradients), state, **extra_args)
        return _unstack_layers(matrices, gradients), state

    return Optimizer(init, update)


def _group_by_layer(tree: PyTree) -> list[dict[tuple, Array]]:
    """Group leaves by their module and output size. A group maps each path to a 2-D block."""
    layers: dict[tuple, dict[tuple, Array]] = collections.defaultdict(dict)
    for path, leaf in jax.tree.leaves_with_path(tree):
        output_size = leaf.shape[-1] if leaf.ndim else 1
        layers[path[:-1], output_size][path] = leaf.reshape(-1, output_size)
    return list(layers.values())


def _stack_layers(tree: PyTree) -> list[Array]:
    return [jnp.vstack(list(blocks.values())) for blocks in _group_by_layer(tree)]


def _unstack_layers(matrices: list[Array], template: PyTree) -> PyTree:
    """Invert `_stack_layers`, for a tree with the structure and shapes of `template`."""
    blocks_by_path: dict[tuple, Array] = {}
    for blocks, matrix in zip(_group_by_layer(template), matrices, strict=True):
        row_ends = np.cumsum([len(block) for block in blocks.values()])
        blocks_by_path |= dict(zip(blocks, jnp.split(matrix, row_ends[:-1]), strict=True))
    return jax.tree.map_with_path(
        lambda path, leaf: blocks_by_path[path].reshape(leaf.shape), template
    )
