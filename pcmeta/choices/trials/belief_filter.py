"""Compute the Bayes belief along recorded trials, without a plan for the sessions' length."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pcmeta.agents.views import get_views
from pcmeta.choices.trials.parsing import ParsedTrials
from pcmeta.choices.trials.task_options import get_max_horizon
from pcmeta.choices.trials.teacher_forcing import TrialOutputs, unroll_on_trials
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.envs.outcomes import match_outcomes
from pcmeta.protocols import (
    Experience,
    FiniteBeliefTracker,
    HasTermination,
    State,
    StepIndex,
    View,
    implements_protocol,
)
from pcmeta.tasks import Task


def make_filter_task(task: Task, step_count: int) -> Task:
    """Return `task` with the cheapest plan whose belief filter is valid for `step_count` steps.

    The filters of pcmeta's references do not depend on the horizon. A user's reference may.
    """
    horizon = 1
    if isinstance(task.env, GymnaxAdapter):
        horizon = max(task.horizon, min(step_count, get_max_horizon(task)))
    return task if horizon == task.horizon else dataclasses.replace(task, horizon=horizon)


def filter_beliefs(filter_task: Task, trials: ParsedTrials) -> TrialOutputs:
    """Run the belief filter of `filter_task` along `trials`, in float64.

    Returns:
        Arrays with an entry per trial, or none if the task has no Bayes reference:

        - `belief`: the belief before the trial.
        - `expected_reward`: each action's expected reward under that belief.
        - `observation_probability`: the predictive probability of the trial's observation.
        - `outcome_probability`: that of its observation and its reward together.
        - `is_impossible`: whether the outcome has probability 0.
        - `is_terminal`: whether the outcome ends the episode, if the reference can tell.

        The last four need a reference with a finite set of outcomes.
    """
    if not filter_task.has_reference:
        return {}
    reference = filter_task.bayes_in_float64
    with jax.enable_x64():
        return unroll_on_trials(filter_task, reference, _step_filter, trials)


def get_belief_view(task: Task, reference: Any) -> View:
    """Return the view of the complete belief of `reference` on `task`, which is its last view."""
    *_, view = get_views(reference, task.observation_size).values()
    return view


def update_belief(reference: Any, belief: State, experience: Experience) -> State:
    """Update `belief` by `reference`, with a rounded reward in `experience` made exact."""
    if implements_protocol(reference, FiniteBeliefTracker):
        _, exact_reward = match_outcomes(reference, belief, experience)
        experience = experience._replace(reward=exact_reward)
    return reference.update(belief, experience)


def _step_filter(
    task: Task, reference: Any, belief: State, experience: Experience, step: StepIndex
) -> tuple[TrialOutputs, State]:
    outputs = {
        "belief": get_belief_view(task, reference).read(belief),
        "expected_reward": reference.expected_rewards(belief),
    }
    if implements_protocol(reference, FiniteBeliefTracker):
        is_match, exact_reward = match_outcomes(reference, belief, experience)
        probabilities, outcomes = reference.outcomes(belief, experience.action)
        is_same_observation = jnp.all(outcomes.observation == experience.observation, -1)
        outputs["observation_probability"] = jnp.sum(probabilities, where=is_same_observation)
        outputs["outcome_probability"] = jnp.sum(probabilities, where=is_match)
        outputs["is_impossible"] = ~is_match.any()
        if implements_protocol(reference, HasTermination):
            is_terminal = reference.ends(belief, experience.action)
            outputs["is_terminal"] = jnp.all(is_terminal, where=is_match)
        experience = experience._replace(reward=exact_reward)
    return outputs, reference.update(belief, experience)
