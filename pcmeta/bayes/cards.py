"""The Bayes references of the card games.

The observed cards determine every answer, and actions do not affect the deal. So the optimal policy
always answers correctly, and an action's gap is the difference in immediate reward.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.envs.cards import NO_CARD, CardGame, CountRecall, RepeatPrevious
from pcmeta.protocols import Experience, StepIndex, Vector, View


class CardBelief(NamedTuple):
    """The cards observed so far, including the current ones. The rest are in uniform random order.

    Attributes:
        recent_types: The types of the most recent cards, newest first, padded with `NO_CARD`.
        dealt_counts: The number of cards of each type that have been dealt.
    """

    recent_types: Int[Array, "window decks"]
    dealt_counts: Int[Array, "decks types"]


class CardGameBayes(struct.PyTreeNode):
    """The base of the games' references. A subclass defines the memory and the answer.

    Attributes:
        values: V_t, which does not depend on the belief.
        game: The environment.
        value: The optimal return.
        random: The return of the uniform policy.
        blind: The return of the best open-loop policy.
    """

    values: Float[np.ndarray, " time"]
    game: CardGame = struct.field(pytree_node=False)
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)
    blind: float = struct.field(pytree_node=False)

    counted_deck_count = 0  # the answer depends on the `dealt_counts` of this many leading decks

    @property
    def window_length(self) -> int:
        """The number of timesteps in `CardBelief.recent_types`."""
        return 1

    def get_answer(self, belief: CardBelief) -> Int[Array, ""]:
        """Return the correct action at `belief`, or `NO_CARD` if the step asks no question."""
        raise NotImplementedError

    @staticmethod
    def compute_open_loop_accuracy(game: CardGame, horizon: int) -> Float[np.ndarray, " time"]:
        """Return the prior probability of the likeliest answer at `horizon` steps of `game`."""
        return np.full(horizon, 1 / game.num_actions)

    @classmethod
    def plan(cls, horizon: int, gamma: float, game: CardGame) -> Self:
        """Compute the values of `game` in closed form, for `horizon` steps at discount `gamma`."""
        steps = np.arange(horizon)
        max_rewards = (steps >= game.cards - game.question_count) / game.question_count
        values = np.array([max_rewards[step:] @ gamma ** steps[: horizon - step] for step in steps])

        def compute_return(accuracy: np.ndarray | float) -> float:
            return float(gamma**steps @ (max_rewards * (2 * accuracy - 1)))

        return cls(
            values,
            game,
            value=compute_return(1.0),
            random=compute_return(1 / game.num_actions),
            blind=compute_return(cls.compute_open_loop_accuracy(game, horizon)),
        )

    def initial_state(self, observation: Array) -> CardBelief:
        recent_types = jnp.full((self.window_length, self.game.deck_count), NO_CARD, jnp.int8)
        dealt_counts = jnp.zeros((self.game.deck_count, self.game.type_count), jnp.int32)
        return _add_observed_cards(CardBelief(recent_types, dealt_counts), observation)

    def update(self, state: CardBelief, experience: Experience) -> CardBelief:
        return _add_observed_cards(state, experience.observation)

    def expected_rewards(self, belief: CardBelief) -> Array:
        return self.game.compute_reward(self.get_answer(belief), jnp.arange(self.game.num_actions))

    def gaps(self, belief: CardBelief, step: StepIndex) -> Array:
        rewards = self.expected_rewards(belief)
        return rewards.max() - rewards

    def belief_value(self, belief: CardBelief, step: StepIndex) -> Array:
        return jnp.asarray(self.values)[step]

    def outcomes(self, belief: CardBelief, action: Array) -> tuple[Array, Experience]:
        """Return one outcome for each combination of card types, and a last one for empty decks."""
        game = self.game
        remaining = game.cards // game.type_count - belief.dealt_counts
        type_probabilities = remaining / jnp.maximum(remaining.sum(1, keepdims=True), 1)
        draws = np.indices([game.type_count] * game.deck_count).reshape(game.deck_count, -1).T
        draw_probabilities = type_probabilities[np.arange(game.deck_count), draws].prod(1)
        probabilities = jnp.append(draw_probabilities, ~remaining.any())
        card_types = jnp.vstack([draws, jnp.full(game.deck_count, NO_CARD)])
        observations = jax.vmap(game.make_observation)(card_types)
        actions = jnp.full(len(probabilities), action)
        rewards = game.compute_reward(self.get_answer(belief), actions)
        return probabilities, Experience(actions, rewards, observations)

    def first_observations(self) -> tuple[Array, Array]:
        """Return the probabilities and the observations of a draw from full decks."""
        full_decks = self.initial_state(jnp.zeros(self.game.observation_size))
        probabilities, experiences = self.outcomes(full_decks, jnp.int32(0))
        return probabilities, experiences.observation

    def views(self) -> dict[str, View]:
        """Return views of the one-hot recent cards, followed by counts of dealt cards.

        `memory` has only the counts that answers depend on, and `belief` has all of them.
        """
        deck_counts = {"memory": self.counted_deck_count, "belief": self.game.deck_count}
        return {
            name: View(
                functools.partial(self._encode_belief, deck_count=count), self._decode_belief
            )
            for name, count in deck_counts.items()
        }

    def _encode_belief(self, belief: CardBelief, deck_count: int) -> Vector:
        one_hot_types = jax.nn.one_hot(belief.recent_types, self.game.type_count)
        return jnp.append(one_hot_types, belief.dealt_counts[:deck_count])

    def _decode_belief(self, vector: Vector, step: StepIndex) -> CardBelief:
        """Return a valid belief near `vector`. Counts that it omits are equal across types."""
        deck_count, type_count = self.game.deck_count, self.game.type_count
        scores, counts = jnp.split(vector, [self.window_length * deck_count * type_count])
        omitted_counts = jnp.full(deck_count * type_count - len(counts), (step + 1) / type_count)
        scores = scores.reshape(-1, deck_count, type_count)
        counts = jnp.append(counts, omitted_counts).reshape(deck_count, type_count)
        decode_deck = functools.partial(
            _decode_deck, step=step, cards_per_type=self.game.cards // type_count
        )
        return CardBelief(*jax.vmap(decode_deck, in_axes=(1, 0), out_axes=(1, 0))(scores, counts))


class RepeatPreviousBayes(CardGameBayes):
    """The Bayes reference of `RepeatPrevious`."""

    game: RepeatPrevious = struct.field(pytree_node=False)

    @property
    def window_length(self) -> int:
        return self.game.k + 1

    def get_answer(self, belief: CardBelief) -> Int[Array, ""]:
        return belief.recent_types[-1, 0]


class CountRecallBayes(CardGameBayes):
    """The Bayes reference of `CountRecall`."""

    game: CountRecall = struct.field(pytree_node=False)

    counted_deck_count = 1

    def get_answer(self, belief: CardBelief) -> Int[Array, ""]:
        card, query = belief.recent_types[0]
        return belief.dealt_counts[0, query] - (card == query)

    @staticmethod
    def compute_open_loop_accuracy(game: CardGame, horizon: int) -> Float[np.ndarray, " time"]:
        # A colour's count is hypergeometric, with its mode at half of the earlier cards.
        earlier_count = np.arange(horizon)
        mode = earlier_count // 2
        return scipy.stats.hypergeom.pmf(mode, game.cards, game.cards // 2, earlier_count)


def _add_observed_cards(belief: CardBelief, observation: Array) -> CardBelief:
    is_observed = observation.reshape(belief.dealt_counts.shape) > 0.5
    newest_types = jnp.int8(jnp.where(is_observed.any(1), is_observed.argmax(1), NO_CARD))
    recent_types = jnp.vstack([newest_types, belief.recent_types[:-1]])
    return CardBelief(recent_types, belief.dealt_counts + is_observed)


def _decode_deck(
    scores: Float[Array, "window types"],
    counts: Float[Array, " types"],
    step: StepIndex,
    cards_per_type: int,
) -> tuple[Int[Array, " window"], Int[Array, " types"]]:
    """Greedily round `scores` and `counts` to one deck's part of a valid belief at `step`."""
    window_length, type_count = scores.shape

    def select_type(used_counts: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        type_scores, is_dealt = inputs
        best_available = jnp.where(used_counts < cards_per_type, type_scores, -jnp.inf).argmax()
        card_type = jnp.where(is_dealt, best_available, NO_CARD)
        return used_counts + (jnp.arange(type_count) == card_type), jnp.int8(card_type)

    inputs = scores, jnp.arange(window_length) <= step
    min_counts, recent_types = jax.lax.scan(select_type, jnp.zeros(type_count, jnp.int32), inputs)

    dealt_counts, unassigned = [], step + 1
    for card_type in range(type_count):
        # The remaining types must be able to account for the remaining cards.
        remaining_capacity = cards_per_type * (type_count - 1 - card_type)
        low = jnp.maximum(min_counts[card_type], unassigned - remaining_capacity)
        high = jnp.minimum(cards_per_type, unassigned - min_counts[card_type + 1 :].sum())
        dealt_counts.append(jnp.int32(jnp.clip(jnp.round(counts[card_type]), low, high)))
        unassigned -= dealt_counts[-1]
    return recent_types, jnp.stack(dealt_counts)
