"""A task's tree of histories as an MDP, whose bisimulation blocks are the task's Bayes states."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from pcmeta.abstraction.beliefs import BeliefDynamics, build_belief_graph
from pcmeta.abstraction.config import DEFAULT_DISCOUNT
from pcmeta.abstraction.mdp import MDP, make_episodic_mdp
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.protocols import FiniteBeliefTracker, State

MAX_HISTORY_COUNT = 2_000_000


class HistoryTree(NamedTuple):
    """The result of `history_tree`.

    Attributes:
        mdp: An MDP whose states are the histories, shortest first, and then one terminal state.
        clock: Each state's timestep. That of the terminal state is the horizon.
        beliefs: The reference's belief after each history, stacked.
    """

    mdp: MDP
    clock: Int[np.ndarray, " states"]
    beliefs: State


def history_tree(
    reference: FiniteBeliefTracker,
    first_observation: ArrayLike,
    actions: int,
    horizon: int,
    discount: float = DEFAULT_DISCOUNT,
) -> HistoryTree:
    """Enumerate every history of positive probability with fewer than `horizon` steps.

    Histories are never merged, even if their beliefs are equal. A step that ends the episode leads
    to the terminal state.

    Args:
        reference: A belief tracker that lists each action's `outcomes`, such as `BernoulliBayes`.
        first_observation: The observation that every history begins with, [features].
        actions: The number of actions.
        horizon: The number of steps in an episode.
        discount: The MDP's γ, strictly between 0 and 1.

    Returns:
        The MDP over histories with their expected rewards, and each history's timestep and belief.

    Raises:
        PcmetaError: If there are over 2,000,000 histories.
    """
    action_count = validate_number("actions", actions, int, 1)
    horizon = validate_number("horizon", horizon, int, 1)
    tree = build_belief_graph(
        BeliefDynamics(reference, np.asarray(first_observation)[None]),
        action_count,
        horizon,
        max_belief_count=MAX_HISTORY_COUNT,
        merge_equal_beliefs=False,
    )
    check_input(
        tree.step_count == horizon,
        f"horizon={horizon} exceeds the limit of {MAX_HISTORY_COUNT:,} histories at step "
        f"{tree.step_count}; expected a horizon of at most {tree.step_count}",
    )
    clock = np.append(tree.depth, horizon)
    mdp = make_episodic_mdp(
        tree.rewards,
        tree.termination_probability,
        source=tree.branches.source,
        successor=tree.successors,
        probability=tree.branches.probability,
        discount=discount,
        start=clock == 0,
    )
    return HistoryTree(mdp, clock, tree.beliefs)
