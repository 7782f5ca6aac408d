"""The Tiger problem and a restless two-armed bandit, as finite POMDPs.

In both tasks the observation is emitted before the state changes, whereas a POMDP emits it after.
So the POMDP's state is the task's state at the previous observation, and each step applies the
transition first. The extra transition before the first observation has no effect, because it
preserves the uniform initial belief.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcmeta.config.validation import validate_choice, validate_number
from pcmeta.pomdp.model import POMDP


class DriftingArm(NamedTuple):
    """An arm whose reward probability is a two-state Markov chain.

    Attributes:
        low: The reward probability in the first state.
        high: The reward probability in the second state.
        stay: The probability that a step leaves the state unchanged.
    """

    low: float
    high: float
    stay: float


def tiger(accuracy: float = 0.8, stay: float = 1.0) -> POMDP:
    """Build the Tiger problem: listening pays −1, the tiger's door −100, and the other door 10.

    - States: tiger left, tiger right; then the same two with an open door, which are terminal.
    - Actions: listen, open left, open right.
    - Observations: heard left, heard right, and nothing, which follows opening a door.

    Args:
        accuracy: The probability that listening reports the tiger's side correctly.
        stay: The probability that the tiger then stays on that side.

    Returns:
        The model.
    """
    transitions = np.zeros((3, 4, 4))
    transitions[0, :2, :2] = transitions[1:, :2, 2:] = _make_binary_channel(stay, "stay")
    transitions[:, 2:, 2:] = np.eye(2)
    observations = np.zeros((3, 4, 3))
    observations[:, :2, :2] = _make_binary_channel(accuracy, "accuracy")
    observations[:, 2:, 2] = 1
    rewards_by_next_state = np.array([[-1, -1, 0, 0], [0, 0, -100, 10], [0, 0, 10, -100]])
    return POMDP(
        transitions,
        observations,
        rewards=rewards_by_next_state[:, None, :, None],
        start=np.array([0.5, 0.5, 0, 0]),
        terminal=np.array([False, False, True, True]),
    )


def make_dynamic_bandit(variant: str = "symmetric", stay: float = 0.9) -> POMDP:
    """Build a bandit whose two arms each switch between a low and a high probability of reward 1.

    - States: the levels of the first and the second arm: low low, low high, high low, high high.
    - Observations: the reward itself, 0 or 1, since `POMDP.rewards` alone cannot be random.

    Args:
        variant: `symmetric` for equal arms. With `reward` or `transition`, the second arm has other
            reward probabilities or another transition probability.
        stay: The probability that an arm keeps its level.

    Returns:
        The model.
    """
    first = DriftingArm(low=0.1, high=0.9, stay=stay)
    second_arms = {
        "symmetric": first,
        "reward": first._replace(low=0.4, high=0.6),
        "transition": first._replace(stay=0.5),
    }
    second = second_arms[validate_choice("variant", variant, second_arms)]
    transitions = np.kron(*(_make_binary_channel(arm.stay, "stay") for arm in (first, second)))
    reward_probabilities = np.stack(
        [np.repeat([first.low, first.high], 2), np.tile([second.low, second.high], 2)]
    )
    return POMDP(
        transitions=np.stack([transitions, transitions]),
        observations=np.stack([1 - reward_probabilities, reward_probabilities], axis=-1),
        rewards=np.arange(2.0).reshape(1, 1, 1, 2),
        start=np.full(4, 0.25),
    )


def _make_binary_channel(diagonal: float, name: str) -> Float[np.ndarray, "2 2"]:
    """Return the symmetric stochastic matrix with that `diagonal`, which errors call `name`."""
    diagonal = validate_number(name, diagonal, float, 0, 1)
    return np.array([[diagonal, 1 - diagonal], [1 - diagonal, diagonal]])
