"""What the Bayes references of finite POMDPs share, however they represent a belief."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from pcmeta.protocols import Experience, Vector

# `gaps` counts as costly if it reads more entries of alpha vectors than this.
COSTLY_VECTOR_ENTRIES = 50_000
_TIE_TOLERANCE = 1e-6  # the relative rounding error of a backup in float32


class FiniteReference(struct.PyTreeNode):
    """The returns of a `FiniteEnvironment`, for an agent that observes its rewards.

    Attributes:
        gamma: The discount γ.
        value: V_0 at the initial belief, a lower bound on the optimal return.
        upper: An upper bound on the optimal return.
        random: The return of the uniform policy.
        blind: A lower bound on the return of the best open-loop policy.
        blind_upper: An upper bound on that return.
        observation_size: The length of the environment's one-hot observations.
    """

    gamma: float
    value: float = struct.field(pytree_node=False)
    upper: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)
    blind: float = struct.field(pytree_node=False)
    blind_upper: float = struct.field(pytree_node=False)
    observation_size: int = struct.field(pytree_node=False)

    def merge_tied_gaps(self, gaps: Float[Array, " actions"]) -> Float[Array, " actions"]:
        """Set those of `gaps` that are minimal up to rounding error to the minimum."""
        is_tied = gaps <= gaps.min() + _TIE_TOLERANCE * (jnp.abs(gaps).max() + abs(self.value))
        return jnp.where(is_tied, gaps.min(), gaps)

    def make_experiences(
        self, action: Array, rewards: Float[Array, " signals"], observations: Int[Array, " signals"]
    ) -> Experience:
        """Return the experience of each signal of `action`, from its reward and its observation."""
        one_hots = jax.nn.one_hot(observations, self.observation_size)
        return Experience(jnp.full(len(rewards), action), rewards, one_hots)


def match_signals(
    rewards: Float[Array, " signals"], observations: Int[Array, " signals"], experience: Experience
) -> Bool[Array, " signals"]:
    """Return whether each signal has the reward and the observation index of `experience`."""
    is_match = jnp.float32(rewards) == jnp.float32(experience.reward)
    if experience.observation.size:
        is_match &= experience.observation[observations] > 0.5
    return is_match


def normalize_vector(vector: Vector, is_allowed: Array | bool = True) -> Vector:
    """Convert any `vector` to a distribution over the entries where `is_allowed` is true."""
    positive = jnp.maximum(vector, 1e-12) * is_allowed
    return positive / positive.sum()
