"""The built-in task `count_recall`."""

import functools

from pcmeta.bayes.cards import CountRecallBayes
from pcmeta.envs.cards import COLOUR_COUNT, CountRecall
from pcmeta.errors import check_input
from pcmeta.tasks.task import TaskComponents


def build_components(cards: int) -> TaskComponents:
    """Build POPGym's CountRecall, with two decks of `cards` cards each."""
    check_input(cards % COLOUR_COUNT == 0, f"cards must be even, so that half are red, not {cards}")
    game = CountRecall(cards)
    return TaskComponents(game, functools.partial(CountRecallBayes.plan, game=game))
