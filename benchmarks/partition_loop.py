"""The transfer study's baseline: one partition on one task at a time, in plain NumPy."""

from typing import NamedTuple

import numpy as np

from pcmeta.abstraction.config import PartitionScoringConfig
from pcmeta.abstraction.mdp import MDP


class _AbstractModel(NamedTuple):
    """The MDP over a partition's blocks."""

    membership: np.ndarray  # (state, block), one-hot
    transitions: np.ndarray  # (action, block, next block)
    rewards: np.ndarray  # (action, block)


class LoopScorer:
    """Scores partitions of `mdp` as Lehnert, Littman and Frank describe, under `scoring`."""

    def __init__(self, mdp: MDP, scoring: PartitionScoringConfig) -> None:
        self.mdp, self.scoring, self.transitions = mdp, scoring, mdp.transitions

    def __call__(self, partition: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
        """Return the total reward and the reward-sequence error of `partition`.

        Args:
            partition: Each state's block index.
            rng: The source of sampled episodes. Exact scoring does not use it.
        """
        membership = np.eye(partition.max() + 1)[partition]
        averaging = (membership / membership.sum(0)).T
        model = _AbstractModel(
            membership, averaging @ self.transitions @ membership, self.mdp.rewards @ averaging.T
        )
        policy = self._plan_policy(model, partition)
        if self.scoring.sampled:
            return self._sample_return(policy, rng), self._sample_absolute_error(model, rng)
        return self._compute_expected_return(policy), self._compute_squared_error(model)

    def _plan_policy(self, model: _AbstractModel, partition: np.ndarray) -> np.ndarray:
        """Return the (action, state) policy that value iteration on `model` gives."""
        values = np.zeros(model.rewards.shape[1])
        while True:
            action_values = model.rewards + self.mdp.discount * model.transitions @ values
            values, previous = action_values.max(0), values
            if np.abs(values - previous).max() < 1e-5:
                break
        is_optimal = (action_values >= values - 1e-9)[:, partition]
        return is_optimal / is_optimal.sum(0)

    def _sample_return(self, policy: np.ndarray, rng: np.random.Generator) -> float:
        mdp, total = self.mdp, 0.0
        for _ in range(self.scoring.episodes):
            state = rng.choice(mdp.state_count, p=mdp.start)
            for _ in range(self.scoring.horizon):
                action = rng.choice(mdp.action_count, p=policy[:, state])
                total += mdp.rewards[action, state]
                state = rng.choice(mdp.state_count, p=self.transitions[action, state])
        return total / self.scoring.episodes

    def _sample_absolute_error(self, model: _AbstractModel, rng: np.random.Generator) -> float:
        mdp, total = self.mdp, 0.0
        for _ in range(self.scoring.episodes):
            actual = np.eye(mdp.state_count)[rng.choice(mdp.state_count, p=mdp.start)]
            predicted = actual @ model.membership
            for action in rng.integers(mdp.action_count, size=self.scoring.horizon):
                total += abs(actual @ mdp.rewards[action] - predicted @ model.rewards[action])
                actual = actual @ self.transitions[action]
                predicted = predicted @ model.transitions[action]
        return total / (self.scoring.episodes * self.scoring.horizon)

    def _compute_expected_return(self, policy: np.ndarray) -> float:
        chain = (policy[..., None] * self.transitions).sum(0)
        rewards = (policy * self.mdp.rewards).sum(0)
        occupancy, total = self.mdp.start, 0.0
        for _ in range(self.scoring.horizon):
            total, occupancy = total + occupancy @ rewards, occupancy @ chain
        return total

    def _compute_squared_error(self, model: _AbstractModel) -> float:
        # Both MDPs form one block-diagonal linear system, whose output is the reward error.
        mdp, size = self.mdp, sum(model.membership.shape)
        dynamics = np.zeros((mdp.action_count, size, size))
        dynamics[:, : mdp.state_count, : mdp.state_count] = self.transitions
        dynamics[:, mdp.state_count :, mdp.state_count :] = model.transitions
        output = np.hstack([mdp.rewards, -model.rewards])
        initial_states = np.hstack([np.eye(mdp.state_count), model.membership])
        second_moment, total = initial_states.T * mdp.start @ initial_states, 0.0
        for _ in range(self.scoring.horizon):
            total += np.sum(output @ second_moment * output) / mdp.action_count
            second_moment = (dynamics.swapaxes(1, 2) @ second_moment @ dynamics).mean(0)
        return total / self.scoring.horizon
