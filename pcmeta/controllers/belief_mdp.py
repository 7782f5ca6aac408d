"""The MDP over a task's reachable beliefs, and its minimal Bayes states."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from pcmeta.abstraction.beliefs import BeliefBranches, build_belief_graph
from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.mdp import MDP, make_episodic_mdp
from pcmeta.abstraction.partitions import Partition
from pcmeta.controllers.beliefs import TaskBeliefs
from pcmeta.controllers.tabular_model import START_ROW, TabularModel, TabularTransitions
from pcmeta.tasks import Task
from pcmeta.utils.progress import track_stage
from pcmeta.utils.pytrees import concatenate_trees

MAX_BELIEF_COUNT = 300_000
_MAX_OUTCOME_ELEMENTS = 40_000_000  # array elements in the outcomes of all beliefs


@dataclass(frozen=True)
class BeliefMDP:
    """An MDP whose states are the distinct beliefs of a task's first steps.

    States have no timestep: equal beliefs at different steps are one state. A belief that first
    occurs at the last step has no successors.

    Attributes:
        model: The rewards and transitions, with the signal of each transition.
        step_count: The number of steps covered: the horizon, unless there are too many beliefs.
    """

    model: TabularModel
    step_count: int

    @classmethod
    @track_stage("enumerating beliefs")
    def from_task(cls, task: Task, beliefs: TaskBeliefs) -> Self:
        """Expand `beliefs` up to the horizon of `task`, or as far as the size limits allow."""
        action_count = task.actions.head_size
        # An outcome has a belief, an observation, a reward and a probability.
        elements_per_outcome = beliefs.belief_size + task.observation_size + 2
        elements_per_belief = action_count * beliefs.outcome_count * elements_per_outcome
        graph = build_belief_graph(
            beliefs,
            action_count,
            task.horizon,
            max_belief_count=min(MAX_BELIEF_COUNT, _MAX_OUTCOME_ELEMENTS // elements_per_belief),
            merge_equal_beliefs=True,
        )
        starts = _make_transitions(beliefs.initial_branches, graph.initial_indices)
        starts = starts._replace(row=np.full_like(starts.row, START_ROW))
        transitions = concatenate_trees(
            [starts, _make_transitions(graph.branches, graph.successors)]
        )
        return cls(TabularModel.from_transitions(graph.rewards, transitions), graph.step_count)

    @property
    def belief_count(self) -> int:
        """The number of distinct beliefs."""
        return len(self.model.rewards)

    @functools.cached_property
    def mdp(self) -> MDP:
        """The model as an `MDP`, which has an additional terminal state."""
        model = self.model
        is_step = model.row != START_ROW
        row, probability = model.row[is_step], model.probability[is_step]
        continuation_probability = np.bincount(row, probability, model.rewards.size)
        return make_episodic_mdp(
            model.rewards,
            np.maximum(1.0 - continuation_probability, 0).reshape(model.rewards.shape),
            source=row,
            successor=model.successor[is_step],
            probability=probability,
        )

    @functools.cached_property
    def classes(self) -> Partition:
        """Each belief's minimal Bayes state: its block in the coarsest bisimulation."""
        return bisimulation(self.mdp)[:-1]

    def track_beliefs(
        self, actions: Int[np.ndarray, "time episodes"], signals: Int[np.ndarray, "time episodes"]
    ) -> Int[np.ndarray, "time episodes"]:
        """Return the belief index at each step of some episodes.

        Args:
            actions: Each step's action.
            signals: The index in `model.signals` of the signal before each action.

        Returns:
            The indices, which are −1 from the first impossible signal on.
        """
        model = self.model
        stride = model.signals.size + 1  # An unknown signal has the index `size`.
        transition_keys = model.row * stride + model.signal
        beliefs = np.empty_like(signals)
        row, is_possible = START_ROW, np.ones(signals.shape[1], bool)
        for step, signal in enumerate(signals):
            keys = row * stride + signal
            transition = np.searchsorted(transition_keys, keys).clip(max=len(transition_keys) - 1)
            is_possible &= transition_keys[transition] == keys
            beliefs[step] = np.where(is_possible, model.successor[transition], -1)
            row = beliefs[step] * self.mdp.action_count + actions[step]
        return beliefs

    def predict_rewards(
        self, actions: Int[np.ndarray, " length"]
    ) -> Float[np.ndarray, "beliefs length"]:
        """Return the expected reward of each step of the sequence `actions`, from each belief."""
        rewards = np.empty((self.mdp.state_count, 0))
        for action in actions[::-1]:
            future_rewards = self._action_transitions[action] @ rewards
            rewards = np.column_stack([self.mdp.rewards[action], future_rewards])
        return rewards[:-1]

    @functools.cached_property
    def _action_transitions(self) -> list[sparse.csr_array]:
        return [self.mdp.get_action_transitions(action) for action in range(self.mdp.action_count)]


def _make_transitions(branches: BeliefBranches, successors: np.ndarray) -> TabularTransitions:
    return TabularTransitions(
        row=branches.source,
        probability=branches.probability,
        reward=branches.experience.reward,
        observation=branches.experience.observation,
        successor=successors,
    )
