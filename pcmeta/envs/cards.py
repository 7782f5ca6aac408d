"""POPGym's card games of recall. An action is an answer, and does not affect the cards dealt."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments.environment import EnvParams, EnvState
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.base import Environment, StepResult

SUIT_COUNT, COLOUR_COUNT = 4, 2
NO_CARD = -1  # also the answer at a step that has no question


@struct.dataclass
class CardGameState(EnvState):
    """The shuffled decks of one episode.

    Attributes:
        time: The number of steps taken.
        card_types: The type (suit or colour) of each step's card from each deck.
        answers: The correct action at each step.
    """

    time: Array
    card_types: Int[Array, "cards decks"]
    answers: Int[Array, " cards"]


@dataclass(frozen=True)
class CardGame(Environment):
    """Deals one card from each deck at each step. The total reward is between −1 and 1.

    An observation is the one-hot type of each deck's card, and is all zeros after the last card.

    Attributes:
        cards: The number of cards in a deck, which is the length of an episode.
        deck_count: The number of decks.
        type_count: The number of card types. A deck has equally many cards of each.
    """

    cards: int

    deck_count = 1
    type_count = 1

    @property
    def question_count(self) -> int:
        """The number of steps that ask for an answer. They are the last ones of an episode."""
        return self.cards

    @property
    def default_params(self) -> EnvParams:
        return EnvParams(max_steps_in_episode=self.cards)

    def compute_answers(self, card_types: Int[Array, "cards decks"]) -> Int[Array, " cards"]:
        """Return the correct action at each step of an episode that deals `card_types`."""
        raise NotImplementedError

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, CardGameState]:
        unshuffled = jnp.indices((self.cards, self.deck_count), jnp.int32)[0] % self.type_count
        card_types = jax.random.permutation(key, unshuffled, independent=True)
        observation = self.make_observation(card_types[0])
        state = CardGameState(jnp.int32(0), card_types, self.compute_answers(card_types))
        return observation, state

    def step_with_noise(self, noise: Any, state: CardGameState, action: Array) -> StepResult:
        reward = jnp.float32(self.compute_reward(state.answers[state.time], action))
        time = state.time + 1
        observation = self.make_observation(state.card_types[time]) * (time < self.cards)
        return StepResult(observation, CardGameState(time, state.card_types, state.answers), reward)

    def make_observation(self, card_types: Int[Array, " decks"]) -> Float[Array, " features"]:
        """Return the observation of a step that deals `card_types`."""
        return jax.nn.one_hot(card_types, self.type_count, dtype=jnp.float32).ravel()

    def compute_reward(self, answer: Array, action: Array) -> Array:
        """Return ±1 / `question_count` by whether `action` is `answer`, or 0 for no question."""
        return jnp.where(action == answer, 1.0, -1.0) * (answer != NO_CARD) / self.question_count


@dataclass(frozen=True)
class RepeatPrevious(CardGame):
    """From step `k` on, the answer is the suit that was dealt `k` steps earlier."""

    cards: int = 104
    k: int = 32

    type_count = SUIT_COUNT
    actions = DiscreteActions(SUIT_COUNT)
    observation_size = SUIT_COUNT

    @property
    def question_count(self) -> int:
        return self.cards - self.k

    def compute_answers(self, card_types: Int[Array, "cards decks"]) -> Int[Array, " cards"]:
        return jnp.pad(card_types[: self.question_count, 0], (self.k, 0), constant_values=NO_CARD)


@dataclass(frozen=True)
class CountRecall(CardGame):
    """The answer is the number of earlier cards of the first deck in the second deck's colour."""

    cards: int = 52

    deck_count = 2
    type_count = COLOUR_COUNT
    observation_size = 2 * COLOUR_COUNT

    @property
    def actions(self) -> DiscreteActions:
        return DiscreteActions(self.cards // COLOUR_COUNT + 1)

    def compute_answers(self, card_types: Int[Array, "cards decks"]) -> Int[Array, " cards"]:
        is_black, is_query_black = card_types.T
        black_counts = jnp.cumsum(is_black) - is_black
        red_counts = jnp.arange(self.cards, dtype=jnp.int32) - black_counts
        return jnp.where(is_query_black, black_counts, red_counts)
