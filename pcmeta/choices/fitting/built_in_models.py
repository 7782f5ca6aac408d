"""The built-in models of a task with their default bounds, and the selection among them."""

import collections
import copy
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from pcmeta.agents.uniform import UniformAgent, get_cached_random_episodes
from pcmeta.bayes import sum_discounts
from pcmeta.choices.fitting.model import Model
from pcmeta.choices.fitting.model_agents import (
    HybridLearningAgent,
    QLearningAgent,
    WinStayLoseShiftAgent,
)
from pcmeta.choices.fitting.readouts import (
    BayesScorer,
    NetworkScorer,
    ReadoutModel,
    make_ensemble_policy,
    make_softmax_policy,
)
from pcmeta.choices.trained_agents import StackedSeeds
from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.switching import TwoStep
from pcmeta.errors import check_input
from pcmeta.tasks import Task

_Bounds = dict[str, tuple[float, ...]]  # (low, high) or (low, high, knee), by parameter
_LAPSE: _Bounds = {"lapse": (1e-4, 1, 0.05)}  # positive, so that no held-out choice is impossible
_LEARNING_RATE: _Bounds = {"learning_rate": (0, 1, 0.05)}
_PERSEVERATION: _Bounds = {"perseveration": (-10, 10, 1)}
_MODEL_BASED_WEIGHT: _Bounds = {"model_based_weight": (0, 1)}
_NETWORK_INVERSE_TEMPERATURE: _Bounds = {"inverse_temperature": (0, 100, 0.1)}
_MAX_SAMPLED_HORIZON = 100  # of the random episodes from which the reward scale is estimated


class _RewardScale(NamedTuple):
    mean: float  # under the uniform policy
    unit: float  # the power of ten that is nearest to the standard deviation


def require_discrete_actions(task: Task) -> None:
    """Raise `PcmetaError` unless `task` has at least two discrete actions."""
    check_input(
        isinstance(task.actions, DiscreteActions) and task.actions.count > 1,
        f"models of choice need two or more discrete actions, which {task.name} does not have",
    )


def resolve_models(
    requested: Any, task: Task, agents: Mapping[str, StackedSeeds], bayes_task: Task | None = None
) -> list[Model]:
    """Resolve the argument `models` of `fit`.

    Args:
        requested: A name, a `Model`, or a list of those. None and "all" mean every built-in model.
        task: The task of the trials.
        agents: Trained agents by name, each of which is a built-in model too.
        bayes_task: The task whose plan the agents of the Bayes models use. Defaults to `task`. A
            fit takes their scores from its recording, so it can pass a task with a cheap plan.

    Returns:
        The models, in the requested order.

    Raises:
        PcmetaError: If a name is unknown or repeated, or no model is requested.
    """
    built_in_models = list(_make_built_in_models(task, agents, bayes_task or task))
    if requested is None:
        requested = "all"
    if isinstance(requested, str | Model):
        requested = [requested]
    check_input(
        np.iterable(requested), f"models must list names and Models, not {reprlib.repr(requested)}"
    )
    models = [model for entry in requested for model in _find_models(entry, built_in_models, task)]
    check_input(models, "models must list at least one model")
    for name, count in collections.Counter(model.name for model in models).items():
        check_input(count == 1, f"two models are called {name}")
    return models


def override_bounds(models: list[Model], bounds: Any) -> list[Model]:
    """Return copies of `models` in which every parameter named in `bounds` has those bounds."""
    check_input(
        isinstance(bounds, Mapping),
        f"bounds must map parameter names to (low, high), not {reprlib.repr(bounds)}",
    )
    names = dict.fromkeys(parameter.name for model in models for parameter in model.parameters)
    for name in bounds:
        check_input(
            name in names, f"no model has the parameter {name!r}; choose from {', '.join(names)}"
        )
    copies = [copy.copy(model) for model in models]
    for model in copies:
        model.parameters = tuple(
            parameter.with_bounds(bounds[parameter.name]) if parameter.name in bounds else parameter
            for parameter in model.parameters
        )
    return copies


def _find_models(entry: Any, built_in_models: list[Model], task: Task) -> list[Model]:
    """Return the models that one `entry` of the argument `models` stands for."""
    if isinstance(entry, Model):
        return [entry]
    is_name = isinstance(entry, str)
    matches = [model for model in built_in_models if is_name and entry in ("all", model.name)]
    check_input(
        matches,
        f"there is no model {reprlib.repr(entry)} for {task.name}; choose from "
        + ", ".join(model.name for model in built_in_models),
    )
    return matches


def _make_built_in_models(
    task: Task, agents: Mapping[str, StackedSeeds], bayes_task: Task
) -> Iterator[Model]:
    scale = _estimate_reward_scale(task)
    mean_rewards = np.full(task.actions.head_size, scale.mean)
    # A slow learner's values differ by about α, so a tighter bound on β would bias its α upwards.
    inverse_temperature: _Bounds = {"inverse_temperature": (0, 1000 / scale.unit, 1 / scale.unit)}
    q_learning_bounds = _LEARNING_RATE | inverse_temperature
    q_learning_agent = Partial(QLearningAgent, mean_rewards)

    yield Model("chance", Partial(_return_agent, UniformAgent(task.actions)))
    yield Model("win_stay_lose_shift", Partial(WinStayLoseShiftAgent, mean_rewards), _LAPSE)
    yield Model("q_learning", q_learning_agent, q_learning_bounds)
    yield Model("q_learning_perseveration", q_learning_agent, q_learning_bounds | _PERSEVERATION)
    if isinstance(task.env, TwoStep):
        hybrid = Partial(HybridLearningAgent, mean_rewards, task.env.source_probabilities)
        yield Model("hybrid", hybrid, q_learning_bounds | _PERSEVERATION | _MODEL_BASED_WEIGHT)
    if task.has_reference:
        for name, uses_action_values in [("bayes_rewards", False), ("bayes_values", True)]:
            scorer = BayesScorer(bayes_task.bayes_agent(), uses_action_values)
            yield ReadoutModel(name, scorer, make_softmax_policy, inverse_temperature)
    for name, stacked in agents.items():
        bounds = _NETWORK_INVERSE_TEMPERATURE | _LAPSE
        yield ReadoutModel(name, NetworkScorer(stacked.agents), make_ensemble_policy, bounds)


def _return_agent(agent: UniformAgent) -> UniformAgent:
    """Return `agent`. Unlike a lambda, this is one function in all fits, so `jit` caches it."""
    return agent


def _estimate_reward_scale(task: Task) -> _RewardScale:
    """Return the scale of the rewards, with an exact mean if the task's reference gives one."""
    exact_mean = None
    if task.has_reference and not task.env.can_end_early:
        discounted_step_count = sum_discounts(task.horizon, task.gamma)
        exact_mean = round(task.compute_uniform_return() / discounted_step_count, 12)
        if task.env.binary_rewards:
            return _RewardScale(exact_mean, 1.0)
    history = get_cached_random_episodes(task.env, min(task.horizon, _MAX_SAMPLED_HORIZON))
    rewards = np.asarray(history.steps.reward, float)[np.asarray(history.mask) > 0]
    unit = 10 ** np.round(np.log10(rewards.std() or 1))
    return _RewardScale(float(rewards.mean() if exact_mean is None else exact_mean), float(unit))
