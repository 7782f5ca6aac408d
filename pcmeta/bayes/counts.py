"""The exact belief of the Bernoulli bandit: `belief[arm] = (pulls, successes)`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.protocols import Experience, StepIndex, Vector, View

ArmCounts = Int[Array, "arms 2"]


def compute_posterior_mean(bandit: BernoulliBandit, successes: Any, failures: Any) -> Any:
    """Return the reward probability of an arm of `bandit`, given `successes` and `failures`."""
    return (successes + bandit.alpha) / (successes + failures + bandit.alpha + bandit.beta)


class CountTracker(struct.PyTreeNode):
    """The belief filter of `bandit`. Pulls and successes are sufficient for the Beta posterior."""

    bandit: BernoulliBandit = struct.field(pytree_node=False)

    def initial_state(self, observation: Array) -> ArmCounts:
        return jnp.zeros((self.bandit.arms, 2), jnp.int32)

    def update(self, state: ArmCounts, experience: Experience) -> ArmCounts:
        is_pulled = jax.nn.one_hot(experience.action, self.bandit.arms, dtype=jnp.int32)
        return state + jnp.outer(is_pulled, jnp.array([1, experience.reward > 0.5], jnp.int32))

    def expected_rewards(self, belief: ArmCounts) -> Array:
        pulls, successes = jnp.asarray(belief, float).T
        return compute_posterior_mean(self.bandit, successes, pulls - successes)

    def outcomes(self, belief: ArmCounts, action: Array) -> tuple[Array, Experience]:
        """Return the two outcomes of `action` at `belief`: a failure and a success."""
        mean = self.expected_rewards(belief)[action]
        experiences = Experience(jnp.full(2, action), jnp.array([0.0, 1.0]), jnp.zeros((2, 0)))
        return jnp.stack([1 - mean, mean]), experiences

    def views(self) -> dict[str, View]:
        return {"counts": View(lambda belief: belief.ravel().astype(float), _decode_counts)}


def _decode_counts(vector: Vector, step: StepIndex) -> ArmCounts:
    """Round `vector` to counts whose pulls sum to `step`, with no more successes than pulls."""
    pulls, successes = vector.reshape(-1, 2).T
    pulls = jnp.maximum(pulls + (step - pulls.sum()) / len(pulls), 1e-6)
    # Rounding the cumulative sum, and not each count, preserves the total.
    pulls = jnp.diff(jnp.round(step * jnp.cumsum(pulls) / pulls.sum()), prepend=0.0)
    return jnp.column_stack([pulls, jnp.clip(jnp.round(successes), 0, pulls)]).astype(jnp.int32)
