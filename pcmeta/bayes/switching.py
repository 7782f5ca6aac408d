"""The exact belief and plan of `SwitchingBandit`. A belief is P(source 0 is the good one).

A reward from one source is the same evidence as no reward from the other, so both actions are
equally informative. Future rewards therefore do not depend on the action: the greedy policy is
optimal, and the gaps are exact. Only the values, which do not affect the policy, use a grid.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from pcmeta.bayes import sum_discounts
from pcmeta.envs.switching import SwitchingBandit
from pcmeta.protocols import Experience, StepIndex, Vector, View

SourceBelief = Float[Array, ""]

_BELIEF_GRID = np.linspace(0, 1, 1001)
_MIN_DECODED_PROBABILITY = 1e-6  # so that evidence can still change a decoded belief


class _FilterStep(NamedTuple):
    """The probability of one step's evidence, and the belief at the next step."""

    probability: Any
    next_belief: Any


class SwitchingBayes(struct.PyTreeNode):
    """The Bayes reference of `SwitchingBandit`.

    Attributes:
        env: The environment.
        continuation_values: γ E V_{t+1}(b′), on a grid of beliefs b.
        value: The optimal return.
        random: The return of the uniform policy.
    """

    env: SwitchingBandit = struct.field(pytree_node=False)
    continuation_values: Float[np.ndarray, "time beliefs"]
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    is_time_invariant = True  # see `ReferenceInfo`

    @classmethod
    def plan(cls, horizon: int, gamma: float, env: SwitchingBandit) -> Self:
        """Run value iteration on `env`, for `horizon` steps at discount `gamma`.

        V_t(b) = max_a r(b, a) + γ E V_{t+1}(b′), with V interpolated linearly between grid points.
        """
        max_rewards = 0.5 + np.abs(_compute_advantage(env, _BELIEF_GRID))
        branches = [
            _filter_belief(env, _BELIEF_GRID, likelihood) for likelihood in (env.p, 1 - env.p)
        ]
        continuation_values = np.empty((horizon, len(_BELIEF_GRID)))
        values = np.zeros(len(_BELIEF_GRID))
        for step in reversed(range(horizon)):
            continuation_values[step] = gamma * sum(
                probability * np.interp(next_belief, _BELIEF_GRID, values)
                for probability, next_belief in branches
            )
            values = max_rewards + continuation_values[step]
        return cls(
            env,
            continuation_values,
            value=float(values[len(_BELIEF_GRID) // 2]),
            random=sum_discounts(horizon, gamma) / 2,
        )

    def initial_state(self, observation: Array) -> SourceBelief:
        return jnp.full((), 0.5, float)

    def update(self, state: SourceBelief, experience: Experience) -> SourceBelief:
        action, reward, observation = experience
        source = observation.argmax() if observation.size else action
        favours_first = (source == 0) == (reward > 0.5)
        likelihood = jnp.where(favours_first, self.env.p, 1 - self.env.p)
        return _filter_belief(self.env, state, likelihood).next_belief

    def expected_rewards(self, belief: SourceBelief) -> Array:
        return 0.5 + jnp.array([1, -1]) * _compute_advantage(self.env, belief)

    def gaps(self, belief: SourceBelief, step: StepIndex) -> Array:
        return jnp.maximum(jnp.array([-2, 2]) * _compute_advantage(self.env, belief), 0)

    def belief_value(self, belief: SourceBelief, step: StepIndex) -> Array:
        grid = jnp.linspace(0, 1, len(_BELIEF_GRID))
        continuation_value = jnp.interp(belief, grid, jnp.asarray(self.continuation_values)[step])
        return self.expected_rewards(belief).max() + continuation_value

    def outcomes(self, belief: SourceBelief, action: Array) -> tuple[Array, Experience]:
        """Return the four outcomes of `action` at `belief`: each source with reward 0 and 1."""
        sources, rewards = jnp.array([0, 0, 1, 1]), jnp.array([0.0, 1.0, 0.0, 1.0])
        likelihoods = jnp.where(sources != rewards, self.env.p, 1 - self.env.p)
        probabilities = jnp.asarray(self.env.source_probabilities)[action, sources]
        probabilities *= _filter_belief(self.env, belief, likelihoods).probability
        observations = jax.nn.one_hot(sources, self.env.observation_size)
        return probabilities, Experience(jnp.full(4, action), rewards, observations)

    def views(self) -> dict[str, View]:
        source_name = "stage" if self.env.observation_size else "arm"
        labels = (f"P({source_name} 0 is good)",)
        return {"belief": View(lambda belief: belief[None], _decode_belief, labels=labels)}


def _decode_belief(vector: Vector, step: StepIndex) -> SourceBelief:
    return jnp.clip(vector[0], _MIN_DECODED_PROBABILITY, 1 - _MIN_DECODED_PROBABILITY)


def _compute_advantage(env: SwitchingBandit, belief: Any) -> Any:
    """Return r(b, 0) − ½, which equals ½ − r(b, 1)."""
    return (belief - 0.5) * (2 * env.p - 1) * (2 * env.common - 1)


def _filter_belief(env: SwitchingBandit, belief: Any, likelihood: Any) -> _FilterStep:
    """Condition `belief` on one step's evidence, and then account for a possible switch.

    The evidence has probability `likelihood` if source 0 is good, and 1 − `likelihood` otherwise.
    Impossible evidence is ignored.
    """
    joint = belief * likelihood
    probability = joint + (1 - belief) * (1 - likelihood)
    is_impossible = probability == 0
    posterior = (joint + is_impossible * belief) / (probability + is_impossible)
    return _FilterStep(probability, env.switch + (1 - 2 * env.switch) * posterior)
