"""Fingerprints of a user's cell, losses and optimizer. Computing them also checks that they run."""

import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.uniform import collect_random_episodes
from pcmeta.config.agents import AgentConfig, CustomLoss
from pcmeta.config.setting_values import format_setting_value, is_custom_code
from pcmeta.errors import wrap_user_errors
from pcmeta.protocols import History
from pcmeta.storage.fingerprints.fingerprint import Fingerprint
from pcmeta.tasks import Task
from pcmeta.training import user_losses
from pcmeta.training.algorithms import make_trainer

_EPISODE_COUNT = 2  # in the batch on which a loss is evaluated


def fingerprint_cell(task: Task, config: AgentConfig) -> dict[str, Fingerprint]:
    """Return `fingerprint_agent(task, config)` for only the cell, which is all that acting uses."""
    if not is_custom_code("cell", config.settings.cell):
        return {}
    cell = task.build_network(config.to_static_config()).encoder
    encoded_action = jax.eval_shape(task.actions.encode_action, task.actions.example_action)
    input_size = task.observation_size + encoded_action.size + 1  # the last input is the reward
    with wrap_user_errors(f"the cell {format_setting_value(config.settings.cell)} fails"):
        return {"cell": Fingerprint.from_function(functools.partial(_run_cell, cell, input_size))}


@jax.enable_x64(False)
def fingerprint_agent(task: Task, config: AgentConfig) -> dict[str, Fingerprint]:
    """Fingerprint each component of an agent that is the user's code.

    Args:
        task: The task, which determines the shapes of the inputs.
        config: The agent.

    Returns:
        The fingerprints under the keys that runs save: "cell", "loss NAME" and "optimiser".

    Raises:
        PcmetaError: If a component fails on inputs of those shapes.
    """
    fingerprints = fingerprint_cell(task, config)
    optimizer = config.settings.optimizer
    has_custom_optimizer = is_custom_code("optimizer", optimizer)
    if not (config.losses or has_custom_optimizer):
        return fingerprints

    trainer = make_trainer(task, config.replace_settings(optimizer="adam", replay_capacity=0))
    params = jax.eval_shape(lambda: trainer.init(0).params)
    history = jax.eval_shape(lambda: _collect_small_batch(task))
    hidden = jax.eval_shape(LearnedAgent.unroll, LearnedAgent(trainer.network, params), history)
    for loss in config.losses:
        run_loss = functools.partial(_run_loss, loss, (hidden, history))
        fingerprints[f"loss {loss.name}"] = Fingerprint.from_function(run_loss)
    if has_custom_optimizer:
        with wrap_user_errors("the optimiser fails"):
            run_optimizer = functools.partial(_run_optimizer, optimizer, params)
            fingerprints["optimiser"] = Fingerprint.from_function(run_optimizer)
    return fingerprints


def compute_code_digest(fingerprints: Mapping[str, Fingerprint]) -> str:
    """Return the `AgentConfig.code_digest` of an agent with `fingerprints`.

    `jit` compares a user's class or function by identity. With this digest in its static arguments,
    it traces the code again after a change in a global variable that the code reads.
    """
    return "".join(fingerprint.signature.digest for fingerprint in fingerprints.values())


def _run_cell(cell: nn.RNNCellBase, input_size: int, key: PRNGKeyArray) -> PyTree:
    """Initialize `cell`, and return its carry and output after two random inputs."""
    init_key, input_key = jax.random.split(key)
    first_input, second_input = jax.random.normal(input_key, (2, input_size))
    carry = cell.initialize_carry(jax.random.key(0), first_input.shape)
    (carry, _), variables = cell.init_with_output(init_key, carry, first_input)
    return cell.apply({"params": variables.get("params", {})}, carry, second_input)


def _run_loss(loss: CustomLoss, input_shapes: PyTree, key: PRNGKeyArray) -> PyTree:
    """Return `loss` on random inputs, and its gradient with respect to the hidden states."""
    input_key, loss_key = jax.random.split(key)
    hidden, history = _sample_like(input_key, input_shapes)
    params = user_losses.init_loss_params(loss, loss_key, hidden, history)
    loss_fn = functools.partial(user_losses.compute_user_loss, loss, params, loss_key)
    return jax.value_and_grad(loss_fn)(hidden, history)


def _run_optimizer(
    optimizer: optax.GradientTransformation, param_shapes: PyTree, key: PRNGKeyArray
) -> PyTree:
    """Return the first updates of `optimizer` for random parameters and gradients."""
    params, gradients = _sample_like(key, (param_shapes, param_shapes))
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    return updates


def _collect_small_batch(task: Task) -> History:
    history = collect_random_episodes(task.env, task.horizon, 0)
    per_step_fields = jax.tree.map(lambda leaf: leaf[:, :_EPISODE_COUNT], history[1:])
    return History(history.first_observation[:_EPISODE_COUNT], *per_step_fields)


def _sample_like(key: PRNGKeyArray, shapes: PyTree) -> PyTree:
    """Return a tree like `shapes`, with standard normal floats and zeros of other dtypes."""

    def sample_leaf(key: PRNGKeyArray, shape: jax.ShapeDtypeStruct) -> Array:
        if jnp.issubdtype(shape.dtype, jnp.floating):
            return jax.random.normal(key, shape.shape, shape.dtype)
        return jnp.zeros_like(shape)

    leaves, structure = jax.tree.flatten(shapes)
    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(structure, map(sample_leaf, keys, leaves, strict=True))
