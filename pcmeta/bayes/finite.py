"""The Bayes reference of a finite POMDP: the exact filter, and gaps from the alpha vectors."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from pcmeta.bayes.finite_base import (
    COSTLY_VECTOR_ENTRIES,
    FiniteReference,
    match_signals,
    normalize_vector,
)
from pcmeta.bayes.finite_blocks import BlockBayes
from pcmeta.bayes.kernels import (
    BranchGroup,
    BranchKernels,
    StaticMatrix,
    multiply_vector_matrix,
    to_static_matrix,
)
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.model import POMDP
from pcmeta.pomdp.planning import blind_return, compute_uniform_return, plan, plan_blocks
from pcmeta.protocols import Experience, StepIndex, View
from pcmeta.utils.blas import limit_blas_threads

StateBelief = Float[Array, " states"]


class _StaticDynamics(NamedTuple):
    """`Dynamics` as a pytree of arrays with static shapes."""

    kernels: BranchKernels
    groups: tuple[BranchGroup, ...]
    signal_probabilities: StaticMatrix  # P(z | s, a), [states, actions × signals]
    is_possible: Bool[np.ndarray, "actions signals"]
    observation: Int[np.ndarray, "actions signals"]
    reward: Float[np.ndarray, "actions signals"]
    is_terminal: Bool[np.ndarray, "actions signals"]
    expected_reward: Float[np.ndarray, "actions states"]

    @classmethod
    def from_dynamics(cls, dynamics: Dynamics) -> Self:
        branch_one_hot = sparse.eye_array(dynamics.is_possible.size, format="csr")[dynamics.branch]
        return cls(
            kernels=BranchKernels.from_dynamics(dynamics),
            groups=BranchGroup.partition_branches(dynamics),
            signal_probabilities=to_static_matrix(dynamics.kernel @ branch_one_hot),
            is_possible=dynamics.is_possible,
            observation=dynamics.observation,
            reward=dynamics.reward,
            is_terminal=dynamics.is_terminal,
            expected_reward=dynamics.expected_reward,
        )


class FiniteBayes(FiniteReference):
    """The Bayes reference of a `FiniteEnvironment`, whose belief is a vector over all states.

    Attributes:
        dynamics: The model.
        start: The initial belief.
        vectors: Each timestep's alpha vectors: V_t(b) = max(vectors[t] @ b).
    """

    dynamics: _StaticDynamics
    start: Float[np.ndarray, " states"]
    vectors: Float[np.ndarray, "time vectors states"]

    @classmethod
    def plan(cls, horizon: int, gamma: float, model: POMDP) -> Self | BlockBayes:
        """Plan `model` for `horizon` steps at discount `gamma`, with the default effort.

        Returns:
            A `BlockBayes` if the model is large and has `StateBlocks`, and else a `FiniteBayes`.
        """
        dynamics = model.dynamics()
        with limit_blas_threads():  # so that rounding does not depend on the number of cores
            block_plan = plan_blocks(dynamics, model.start, horizon, gamma)
            optimal = block_plan or plan(dynamics, model.start, horizon, gamma)
            open_loop = blind_return(model, horizon, gamma)
        shared_fields: dict[str, Any] = {
            "gamma": gamma,
            "value": optimal.lower,
            "upper": optimal.upper,
            "random": compute_uniform_return(dynamics, model.start, horizon, gamma),
            "blind": open_loop.lower,
            "blind_upper": open_loop.upper,
            "observation_size": FiniteEnvironment.from_model(model).observation_size,
        }
        if block_plan:
            return BlockBayes.from_plan(block_plan, dynamics, model.start, **shared_fields)
        return cls(
            dynamics=_StaticDynamics.from_dynamics(dynamics),
            start=model.start,
            vectors=optimal.vectors,
            **shared_fields,
        )

    @property
    def has_costly_gaps(self) -> bool:
        """Whether `gaps` costs so much more than a step that evaluation should sum rewards."""
        return self.vectors[0].size > COSTLY_VECTOR_ENTRIES

    def initial_state(self, observation: Array) -> StateBelief:
        return jnp.asarray(self.start)

    def update(self, state: StateBelief, experience: Experience) -> StateBelief:
        """Apply Bayes' rule, given no termination. An impossible step leaves `state` unchanged."""
        action, dynamics = experience.action, jax.tree.map(jnp.asarray, self.dynamics)
        is_match = dynamics.is_possible[action] & ~dynamics.is_terminal[action]  # by signal
        is_match &= match_signals(dynamics.reward[action], dynamics.observation[action], experience)
        branch = jnp.int32(action) * len(is_match) + is_match.argmax()
        joint = dynamics.kernels.compute_joint_probabilities(state, branch) * is_match.any()
        return jnp.where(joint.sum() > 0, joint / joint.sum(), state)

    def expected_rewards(self, belief: StateBelief) -> Array:
        return jnp.matmul(jnp.asarray(self.dynamics.expected_reward), belief, precision="highest")

    def gaps(self, belief: StateBelief, step: StepIndex) -> Array:
        """Return V_t(b) − r(b, a) − γ E V_{t+1}(b′), for b = `belief` and t = `step`.

        The discounted sum of these gaps telescopes, so it estimates V_0 minus the return without
        bias even if V is only a lower bound.
        """
        action_values = self.expected_rewards(belief)
        next_vectors = jnp.asarray(self.vectors)[step + 1]
        for group in self.dynamics.groups:
            action_one_hot = jax.nn.one_hot(group.action, len(action_values))
            branch_values = group.compute_weighted_values(belief, next_vectors)
            action_values += self.gamma * multiply_vector_matrix(branch_values, action_one_hot)
        return self.merge_tied_gaps(self.belief_value(belief, step) - action_values)

    def belief_value(self, belief: StateBelief, step: StepIndex) -> Array:
        return jnp.matmul(jnp.asarray(self.vectors)[step], belief, precision="highest").max()

    def outcomes(self, belief: StateBelief, action: Array) -> tuple[Array, Experience]:
        """Return one outcome for each signal of `action`, with its probability at `belief`."""
        dynamics = jax.tree.map(jnp.asarray, self.dynamics)
        branch_probabilities = multiply_vector_matrix(belief, dynamics.signal_probabilities)
        probabilities = branch_probabilities.reshape(dynamics.is_terminal.shape)[action]
        rewards, observations = dynamics.reward[action], dynamics.observation[action]
        return probabilities, self.make_experiences(action, rewards, observations)

    def ends(self, belief: StateBelief, action: Array) -> Array:
        return jnp.asarray(self.dynamics.is_terminal)[action]

    def views(self) -> dict[str, View]:
        return {
            "belief": View(lambda belief: belief, lambda vector, step: normalize_vector(vector))
        }
