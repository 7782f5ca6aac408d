"""Signals, the input symbols of a controller. A signal is a step's reward and next observation.

An episode's first observation is also a signal, with a reward of 0.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcmeta.envs.outcomes import REWARD_TOLERANCE
from pcmeta.errors import PcmetaError
from pcmeta.pomdp.beliefs import hash_rows

MAX_SIGNAL_COUNT = 1024


class NotFiniteError(PcmetaError):
    """A task has too many actions or signals for a finite-state controller."""


class SignalAlphabet(NamedTuple):
    """A list of distinct signals: signal i is `rewards[i]` with `observations[i]`."""

    rewards: Float[np.ndarray, " signals"]
    observations: Float[np.ndarray, "signals features"]

    @classmethod
    def from_samples(
        cls, rewards: Float[np.ndarray, " rows"], observations: Float[np.ndarray, "rows features"]
    ) -> tuple[Self, Int[np.ndarray, " rows"]]:
        """Deduplicate the pairs of `rewards` and `observations`, compared in float32.

        Returns:
            The alphabet, sorted by observation and then by reward, and each row's index in it.
        """
        # Adding 0 turns −0 into 0, so that equal values have equal bits.
        rows = np.column_stack([rewards, observations]).astype(np.float32) + 0
        keys = hash_rows(rows.view(np.int32).astype(np.int64))
        _, first_occurrence, key_index = np.unique(keys, return_index=True, return_inverse=True)
        order = np.lexsort(rows[first_occurrence].T)
        distinct = rows[first_occurrence[order]]
        return cls(distinct[:, 0], distinct[:, 1:]), order.argsort()[key_index]

    @property
    def size(self) -> int:
        """The number of signals."""
        return len(self.rewards)

    def find_index(self, reward: Any, observation: Any, xp: Any = jnp) -> Int[Array, ""]:
        """Return the index of a signal, or `size` if it is not in the alphabet.

        Args:
            reward: The signal's reward, which must match within `REWARD_TOLERANCE`, relatively.
            observation: The signal's observation, which must match exactly.
            xp: The array module to compute with: `jax.numpy` or `numpy`.
        """
        has_observation = xp.all(self.observations == observation, -1)
        errors = xp.where(has_observation, xp.abs(self.rewards - reward), xp.inf)
        is_close = errors.min() <= REWARD_TOLERANCE * xp.abs(reward)
        return xp.where(is_close, errors.argmin(), self.size)

    def find_indices(self, others: SignalAlphabet) -> Int[np.ndarray, " others"]:
        """Return `find_index` of each signal in `others`."""
        return np.array([self.find_index(*signal, np) for signal in zip(*others, strict=True)], int)

    def format_labels(self, observation_names: Sequence[str]) -> list[str]:
        """Return a label for each signal, from the task's `observation_names`.

        The reward is omitted where the observation alone identifies the signal.
        """
        labels = [format_observation(row, observation_names) for row in self.observations]
        return [
            label if label and labels.count(label) == 1 else append_reward(label, reward)
            for label, reward in zip(labels, self.rewards, strict=True)
        ]


def format_observation(observation: Float[np.ndarray, " features"], names: Sequence[str]) -> str:
    """List the nonzero entries of `observation` by their `names`, or else as o0, o1 and so on."""
    if len(names) != len(observation):
        names = [f"o{index}" for index in range(len(observation))]
    return "+".join(
        names[index] + (f"={observation[index]:.6g}" if observation[index] != 1 else "")
        for index in np.flatnonzero(observation).tolist()
    )


def append_reward(observation_label: str, reward: float) -> str:
    """Return `observation_label` followed by `reward`, as in "heard-left r=-1"."""
    return f"{observation_label} r={reward:.6g}".strip()
