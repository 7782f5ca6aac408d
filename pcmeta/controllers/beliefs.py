"""The belief dynamics of a task's Bayes reference, with one branch for each distinct signal."""

from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pcmeta.abstraction.beliefs import BeliefBranches, BeliefDynamics, BeliefExpansion
from pcmeta.controllers.demonstrations import get_finite_tracker
from pcmeta.controllers.signals import SignalAlphabet
from pcmeta.protocols import (
    Experience,
    HasFirstObservations,
    HasTermination,
    State,
    implements_protocol,
)
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree


class TaskBeliefs(BeliefDynamics):
    """The `BeliefDynamics` of a task, with its initial distribution and its action gaps.

    Args:
        task: A task whose Bayes reference lists its outcomes.
        probabilities: The probability of each of `observations`.
        observations: The observations that an episode can begin with.

    Attributes:
        initial_branches: The branch to each of `initial_beliefs`. Its source, action and reward
            are 0.
    """

    def __init__(
        self,
        task: Task,
        probabilities: Float[np.ndarray, " starts"],
        observations: np.ndarray,
    ) -> None:
        is_possible = probabilities > 0
        first_observations = observations[is_possible].astype(np.float32)
        reference: Any = task.bayes_in_float64
        super().__init__(reference, first_observations, use_expected_rewards=True)
        zeros: Any = np.zeros(len(first_observations), np.int32)
        experience = Experience(zeros, zeros.astype(np.float32), first_observations)  # type: ignore[arg-type]
        self.initial_branches = BeliefBranches(zeros, probabilities[is_possible], experience)

    @classmethod
    @jax.enable_x64()
    def from_task(cls, task: Task) -> Self | None:
        """Return the beliefs of `task`, or None if its reference cannot enumerate them.

        The reference must list its outcomes. It must also list terminations if episodes can end
        early, and first observations if those vary.
        """
        reference = get_finite_tracker(task)
        if reference is None:
            return None
        can_end_early = task.fixed_episode_length != task.horizon
        if can_end_early and not implements_protocol(reference, HasTermination):
            return None
        if implements_protocol(reference, HasFirstObservations):
            return cls(task, *jax.device_get(reference.first_observations()))
        observations = np.unique(task.random_episodes.first_observation, axis=0)
        return cls(task, np.ones(1), observations) if len(observations) == 1 else None

    def expand_beliefs(self, beliefs: State, actions: Int[np.ndarray, " pairs"]) -> BeliefExpansion:
        """List the outcomes of `actions[i]` in `beliefs[i]`, merged and sorted by signal."""
        expansion = super().expand_beliefs(beliefs, actions)
        source, probability, experience = expansion.branches
        # A reference may list several outcomes with the same signal.
        signals, signal = SignalAlphabet.from_samples(experience.reward, experience.observation)
        _, first_outcome, branch = np.unique(
            source * signals.size + signal, return_index=True, return_inverse=True
        )
        branches = BeliefBranches(
            source=source[first_outcome],
            probability=np.bincount(branch, probability),
            experience=index_tree(experience, first_outcome),
        )
        return expansion._replace(branches=branches)

    def compute_gaps(self, beliefs: State, step: int) -> Float[np.ndarray, "beliefs actions"]:
        """Return V(b) − Q(b, a) for each of `beliefs` at timestep `step`."""
        return self._map_rows(
            lambda reference, batch: _compute_gaps(reference, batch, np.int32(step)), beliefs
        )


@jax.jit
def _compute_gaps(reference: Any, beliefs: State, step: Array) -> Array:
    return jax.vmap(reference.gaps, (0, None))(beliefs, step)
