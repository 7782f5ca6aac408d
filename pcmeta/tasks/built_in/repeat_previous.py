"""The built-in task `repeat_previous`."""

import functools

from pcmeta.bayes.cards import RepeatPreviousBayes
from pcmeta.envs.cards import SUIT_COUNT, RepeatPrevious
from pcmeta.errors import check_input
from pcmeta.tasks.task import SpaceLabels, TaskComponents

_SUIT_LABELS = ("clubs", "diamonds", "hearts", "spades")


def build_components(cards: int, k: int) -> TaskComponents:
    """Build POPGym's RepeatPrevious, with a deck of `cards` cards and a delay of `k` steps."""
    check_input(
        cards % SUIT_COUNT == 0, f"cards must be a multiple of the {SUIT_COUNT} suits, not {cards}"
    )
    check_input(k < cards, f"k must be less than cards ({cards}), not {k}")
    game = RepeatPrevious(cards, k)
    return TaskComponents(
        game,
        functools.partial(RepeatPreviousBayes.plan, game=game),
        SpaceLabels(_SUIT_LABELS, _SUIT_LABELS),
    )
