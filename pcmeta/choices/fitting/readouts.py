"""Models whose parameters only map action scores to a policy.

The scores are the Bayes agent's or a trained network's. They do not depend on the parameters, so
a fit computes them once, before it optimizes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import distrax
import jax
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from pcmeta.agents.bayes import BayesAgent, BayesState
from pcmeta.agents.learned import LearnedAgent
from pcmeta.choices.fitting.model import Model
from pcmeta.choices.fitting.model_agents import apply_lapse
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.teacher_forcing import TrialOutputs, unroll_on_trials
from pcmeta.protocols import Experience, State, StateTracker, StepIndex
from pcmeta.tasks import Task


class ActionScorer(StateTracker, Protocol):
    """Tracks a state, and scores each action from it."""

    def compute_scores(self, state: State) -> Array:
        """Return the scores in `state`, with shape [..., actions]."""

    def score_trials(self, recording: Recording) -> np.ndarray:
        """Return the scores before each trial of `recording`, with shape [trials, ..., actions]."""


class ReadoutAgent(NamedTuple):
    """An agent whose policy is `policy_fn` of the scores of `scorer`."""

    scorer: ActionScorer
    policy_fn: Callable[[Array], distrax.Categorical]

    def initial_state(self, observation: Array) -> State:
        return self.scorer.initial_state(observation)

    def update(self, state: State, experience: Experience) -> State:
        return self.scorer.update(state, experience)

    def policy(self, state: State) -> distrax.Categorical:
        return self.policy_fn(self.scorer.compute_scores(state))


class ReadoutModel(Model):
    """A model whose agent is a `ReadoutAgent`.

    Args:
        name: The model's name in tables.
        scorer: Computes the scores.
        policy_fn: Maps the scores, and the parameters as keywords, to a policy.
        parameters: The bounds of each parameter, as for `Model`.
    """

    def __init__(
        self,
        name: str,
        scorer: ActionScorer,
        policy_fn: Callable[..., distrax.Categorical],
        parameters: Mapping[str, Sequence[float]],
    ) -> None:
        super().__init__(name, Partial(_make_readout_agent, scorer, Partial(policy_fn)), parameters)
        self.scorer, self.policy_fn = scorer, policy_fn


class BayesScorer(struct.PyTreeNode):
    """Scores actions by the Bayes agent's belief.

    Attributes:
        agent: The Bayes agent.
        uses_action_values: Whether the scores are Q − V, or else the expected immediate rewards.
    """

    agent: BayesAgent
    uses_action_values: bool = struct.field(pytree_node=False)

    def initial_state(self, observation: Array) -> BayesState:
        return self.agent.initial_state(observation)

    def update(self, state: BayesState, experience: Experience) -> BayesState:
        return self.agent.update(state, experience)

    def compute_scores(self, state: BayesState) -> Float[Array, " actions"]:
        reference = self.agent.reference
        if self.uses_action_values:
            return -reference.gaps(*state)
        return reference.expected_rewards(state.belief)

    def score_trials(self, recording: Recording) -> np.ndarray:
        outputs = recording.bayes_outputs
        return -outputs["gap"] if self.uses_action_values else outputs["expected_reward"]


class NetworkScorer(struct.PyTreeNode):
    """Scores actions by the log-probabilities of each seed of the stacked `agents`."""

    agents: LearnedAgent

    def initial_state(self, observation: Array) -> State:
        return jax.vmap(lambda agent: agent.initial_state(observation))(self.agents)

    def update(self, state: State, experience: Experience) -> State:
        return jax.vmap(lambda agent, state: agent.update(state, experience))(self.agents, state)

    def compute_scores(self, state: State) -> Float[Array, "seeds actions"]:
        return jax.vmap(lambda agent, state: agent.policy(state).logits)(self.agents, state)

    @jax.enable_x64(False)  # as in training
    def score_trials(self, recording: Recording) -> np.ndarray:
        scorer = jax.device_put(self)
        return unroll_on_trials(recording.task, scorer, _step_scorer, recording.trials)["scores"]


def make_softmax_policy(
    scores: Float[Array, " actions"], inverse_temperature: ArrayLike
) -> distrax.Categorical:
    """Return the policy π(a) ∝ exp(`inverse_temperature` × `scores`[a])."""
    return distrax.Categorical(logits=inverse_temperature * scores)


def make_ensemble_policy(
    logits: Float[Array, "seeds actions"], inverse_temperature: ArrayLike, lapse: ArrayLike
) -> distrax.Categorical:
    """Return the mean over seeds of softmax(`inverse_temperature` × `logits`), with `lapse`."""
    # The long axis of seeds goes last, where it is vectorized. That is three times as fast.
    policies = jax.nn.softmax(inverse_temperature * logits.T, axis=0)
    return apply_lapse(policies.mean(1), lapse)


def _make_readout_agent(
    scorer: ActionScorer, policy_fn: Callable, **parameters: ArrayLike
) -> ReadoutAgent:
    return ReadoutAgent(scorer, functools.partial(policy_fn, **parameters))


def _step_scorer(
    task: Task, scorer: ActionScorer, state: State, experience: Experience, step: StepIndex
) -> tuple[TrialOutputs, State]:
    return {"scores": scorer.compute_scores(state)}, scorer.update(state, experience)
