"""The agents of the standard models of choice. Each resets its state in every episode.

An agent's free parameters are fields, whose names are columns of the result of `fit`.
"""

from typing import NamedTuple

import distrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcmeta.protocols import Experience

_ActionVector = Float[Array, " actions"]


def apply_lapse(probabilities: _ActionVector, lapse: ArrayLike) -> distrax.Categorical:
    """Mix the action `probabilities` with the uniform distribution, at the weight `lapse`."""
    return distrax.Categorical(probs=(1 - lapse) * probabilities + lapse / len(probabilities))


class WinStayLoseShiftAgent(NamedTuple):
    """Repeats an action after a win, and chooses uniformly among the others after a loss.

    Its state is its action probabilities before lapses.

    Attributes:
        baseline_reward: The reward that a win must exceed, repeated for each action.
        lapse: The probability of a uniformly random action.
    """

    baseline_reward: _ActionVector
    lapse: ArrayLike

    def initial_state(self, observation: Array) -> _ActionVector:
        return jnp.full(len(self.baseline_reward), 1 / len(self.baseline_reward))

    def update(self, state: _ActionVector, experience: Experience) -> _ActionVector:
        stay = jax.nn.one_hot(experience.action, len(state))
        is_win = experience.reward > self.baseline_reward
        return jnp.where(is_win, stay, (1 - stay) / (len(state) - 1))

    def policy(self, state: _ActionVector) -> distrax.Categorical:
        return apply_lapse(state, self.lapse)


class QLearningState(NamedTuple):
    """The action values, and the previous action, one-hot. It is zero on the first trial."""

    q_values: _ActionVector
    previous_action: _ActionVector


class QLearningAgent(NamedTuple):
    """Learns action values by the delta rule, and chooses by softmax.

    Q(a) ← Q(a) + α (r − Q(a)), and π(a) ∝ exp(β Q(a) + κ [a is the previous action]).

    Attributes:
        initial_values: Q at the start of an episode.
        learning_rate: α.
        inverse_temperature: β.
        perseveration: κ, also called stickiness.
    """

    initial_values: _ActionVector
    learning_rate: ArrayLike
    inverse_temperature: ArrayLike
    perseveration: ArrayLike = 0.0

    def initial_state(self, observation: Array) -> QLearningState:
        return QLearningState(self.initial_values, jnp.zeros_like(self.initial_values))

    def update(self, state: QLearningState, experience: Experience) -> QLearningState:
        action = jax.nn.one_hot(experience.action, len(state.q_values))
        q_values = _apply_delta_rule(state.q_values, action, experience.reward, self.learning_rate)
        return QLearningState(q_values, action)

    def policy(self, state: QLearningState) -> distrax.Categorical:
        logits = (
            self.inverse_temperature * state.q_values + self.perseveration * state.previous_action
        )
        return distrax.Categorical(logits=logits)


class HybridLearningState(NamedTuple):
    """The model-free learner's state, and the value V of each second stage."""

    model_free: QLearningState
    stage_values: Float[Array, " stages"]


class HybridLearningAgent(NamedTuple):
    """Mixes model-based and model-free action values on the two-step task.

    It chooses like `QLearningAgent`, by w Q_MB + (1 − w) Q_MF. Q_MF is that agent's Q, and
    Q_MB(a) = Σ_s P(s | a) V(s), where V is learned by the same rule and at the same rate.

    Attributes:
        initial_values: Q_MF and V at the start of an episode.
        transition_probabilities: P(s | a), which the agent knows.
        learning_rate: α, as in `QLearningAgent`.
        inverse_temperature: β.
        perseveration: κ.
        model_based_weight: w.
    """

    initial_values: _ActionVector
    transition_probabilities: Float[Array, "actions stages"]
    learning_rate: ArrayLike
    inverse_temperature: ArrayLike
    perseveration: ArrayLike
    model_based_weight: ArrayLike

    @property
    def _model_free_agent(self) -> QLearningAgent:
        return QLearningAgent(
            self.initial_values, self.learning_rate, self.inverse_temperature, self.perseveration
        )

    def initial_state(self, observation: Array) -> HybridLearningState:
        model_free = self._model_free_agent.initial_state(observation)
        return HybridLearningState(model_free, self.initial_values)

    def update(self, state: HybridLearningState, experience: Experience) -> HybridLearningState:
        stage_values = _apply_delta_rule(
            state.stage_values, experience.observation, experience.reward, self.learning_rate
        )
        model_free = self._model_free_agent.update(state.model_free, experience)
        return HybridLearningState(model_free, stage_values)

    def policy(self, state: HybridLearningState) -> distrax.Categorical:
        model_based_values = jnp.sum(self.transition_probabilities * state.stage_values, -1)
        weight = self.model_based_weight
        q_values = weight * model_based_values + (1 - weight) * state.model_free.q_values
        return self._model_free_agent.policy(state.model_free._replace(q_values=q_values))


def _apply_delta_rule(
    values: Array, one_hot_index: Array, reward: Array, learning_rate: ArrayLike
) -> Array:
    return values + learning_rate * one_hot_index * (reward - values)
