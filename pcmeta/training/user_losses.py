"""User-defined losses: Flax modules or functions of the hidden states and the history."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import Hidden
from pcmeta.config.agents import CustomLoss
from pcmeta.errors import check_input, wrap_user_errors
from pcmeta.nn.losses import Scalar, masked_mean
from pcmeta.protocols import TrajectoryBatch

PARAMS_KEY = "losses"  # the entry of an agent's params that holds each loss's params by name
_KEY_STREAM = 2**20  # folded into a key that the network also uses


def init_loss_params(
    loss: CustomLoss, key: PRNGKeyArray, hidden: Hidden, history: TrajectoryBatch
) -> PyTree:
    """Initialize the parameters of `loss` from `key`, for inputs like `hidden` and `history`.

    Returns:
        The module's parameters. A plain function has none.

    Raises:
        PcmetaError: If the module raises an exception, or has variables other than `params`.
    """
    if not isinstance(loss.function, nn.Module):
        return {}
    with wrap_user_errors(f"the loss {loss.name} fails"):
        variables = dict(loss.function.init(key, hidden, history))
    params = variables.pop("params", {})
    check_input(
        not variables,
        f"the loss {loss.name} has the variable collections {', '.join(variables)}; "
        "expected only params",
    )
    return params


def compute_user_loss(
    loss: CustomLoss, params: PyTree, key: PRNGKeyArray, hidden: Hidden, history: TrajectoryBatch
) -> Scalar:
    """Evaluate one loss, and reduce it to a scalar.

    Args:
        loss: The loss.
        params: Its own parameters.
        key: The PRNG key that a module may draw from.
        hidden: The cell's outputs, of shape (time, episode, features).
        history: The normalized episodes.

    Returns:
        The loss's value if that is a scalar, and otherwise its mean over the unmasked steps.

    Raises:
        PcmetaError: If the loss raises an exception, or returns another shape.
    """
    with wrap_user_errors(f"the loss {loss.name} fails"):
        if isinstance(loss.function, nn.Module):
            value = loss.function.apply({"params": params}, hidden, history, rngs=key)
        else:
            value = loss.function(hidden, history)
        value = jnp.asarray(value, jnp.float32)
    if not value.ndim:
        return value
    check_input(
        value.shape == history.mask.shape,
        f"the loss {loss.name} returns shape {value.shape}; expected a scalar, or one value for "
        f"each step and episode, {history.mask.shape}",
    )
    return masked_mean(jnp.where(history.mask > 0, value, 0), history.mask)


def init_all_loss_params(
    losses: Sequence[CustomLoss],
    key: PRNGKeyArray,
    hidden_shape: jax.ShapeDtypeStruct,
    history: TrajectoryBatch,
) -> PyTree:
    """Apply `init_loss_params` to each of `losses`, with zeros of `hidden_shape` as the states.

    Returns:
        The entries to add to the network's params: none if no loss has parameters.
    """
    params_by_name = {}
    for loss, loss_key in zip(losses, _make_loss_keys(key, len(losses)), strict=True):
        if params := init_loss_params(loss, loss_key, jnp.zeros_like(hidden_shape), history):
            params_by_name[loss.name] = params
    return {PARAMS_KEY: params_by_name} if params_by_name else {}


def compute_user_losses(
    losses: Sequence[CustomLoss],
    agent: LearnedAgent,
    key: PRNGKeyArray,
    hidden: Hidden,
    history: TrajectoryBatch,
) -> dict[str, Scalar]:
    """Apply `compute_user_loss` to each of `losses`, with the params and scales of `agent`."""
    params_by_name, normalized = agent.params.get(PARAMS_KEY, {}), agent.normalize_batch(history)
    return {
        loss.name: compute_user_loss(
            loss, params_by_name.get(loss.name, {}), loss_key, hidden, normalized
        )
        for loss, loss_key in zip(losses, _make_loss_keys(key, len(losses)), strict=True)
    }


def merge_pretrained_params(initial: PyTree, pretrained: PyTree) -> PyTree:
    """Return the entries of `pretrained` that `initial` has, and `initial`'s for any new loss."""
    params = {name: pretrained[name] for name in initial if name != PARAMS_KEY}
    if PARAMS_KEY in initial:
        pretrained_losses = pretrained.get(PARAMS_KEY, {})
        params[PARAMS_KEY] = {
            name: pretrained_losses.get(name, loss_params)
            for name, loss_params in initial[PARAMS_KEY].items()
        }
    return params


def _make_loss_keys(key: PRNGKeyArray, count: int) -> list[PRNGKeyArray]:
    """Return `count` Threefry keys, the only kind that every `jax.random` function accepts."""
    bits = jax.random.bits(jax.random.fold_in(key, _KEY_STREAM), (count, 2), jnp.uint32)
    return list(jax.random.wrap_key_data(bits, impl="threefry2x32"))
