"""Beam search for the most probable history after which a controller first acts suboptimally."""

from typing import NamedTuple

import numpy as np

from pcmeta.abstraction.beliefs import compute_belief_keys
from pcmeta.controllers.beliefs import TaskBeliefs
from pcmeta.controllers.controller import START_NODE, Controller, format_action
from pcmeta.controllers.signals import SignalAlphabet, append_reward, format_observation
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

BEAM_WIDTH = 512  # histories kept at each length


class PolicyDivergence(NamedTuple):
    """A controller's first suboptimal action along one history.

    Attributes:
        history: The actions and signals before it, as text.
        action: The controller's action.
        optimal_action: An action of the Bayes agent.
        probability: The probability of the history.
        cost: V − Q of the controller's action, discounted to the first step.
    """

    history: str
    action: str
    optimal_action: str
    probability: float
    cost: float


def find_likeliest_divergence(
    task: Task, beliefs: TaskBeliefs, controller: Controller, tolerance: float
) -> PolicyDivergence | None:
    """Search the histories of `controller`, in order of length, for a first suboptimal action.

    Args:
        task: The task.
        beliefs: The task's belief dynamics.
        controller: The controller to follow.
        tolerance: An action whose cost is at most this counts as optimal.

    Returns:
        The divergence with the most probable history, or None if the search finds none.
    """
    likeliest = None
    # The beam has a node, a probability and a text for each history. `branches` extends it by one
    # signal, and `next_beliefs` has the belief after each branch.
    nodes, probabilities, texts = np.array([START_NODE]), np.ones(1), [""]
    branches, next_beliefs = beliefs.initial_branches, beliefs.initial_beliefs
    for step in range(task.horizon):
        experience = branches.experience
        signals, signal = SignalAlphabet.from_samples(experience.reward, experience.observation)
        nodes = controller.get_transition_table(signals)[nodes[branches.source], signal]
        probabilities = probabilities[branches.source] * branches.probability
        beam = _select_beam(probabilities, nodes, compute_belief_keys(next_beliefs))
        nodes, probabilities, beam_beliefs = index_tree((nodes, probabilities, next_beliefs), beam)
        signal_texts = _format_signals(task, signals, include_reward=step > 0)
        texts = [texts[branches.source[index]] + signal_texts[signal[index]] for index in beam]

        actions, gaps = controller.actions[nodes], beliefs.compute_gaps(beam_beliefs, step)
        costs = gaps[np.arange(len(nodes)), actions] - gaps.min(1)
        index = np.argmax(costs > tolerance)  # The beam is sorted by decreasing probability.
        is_likeliest = likeliest is None or probabilities[index] > likeliest.probability
        if costs[index] > tolerance and is_likeliest:
            likeliest = PolicyDivergence(
                history=texts[index].removeprefix("; ") or "the start",
                action=format_action(actions[index], task.labels),
                optimal_action=format_action(gaps[index].argmin(), task.labels),
                probability=float(probabilities[index]),
                cost=float(task.gamma**step * costs[index]),
            )

        # Extend only the histories that are optimal so far, and can still beat `likeliest`.
        branches = beliefs.expand_beliefs(beam_beliefs, actions).branches
        min_probability = likeliest.probability if likeliest else 0
        is_likelier = probabilities[branches.source] * branches.probability > min_probability
        branches = index_tree(branches, is_likelier & (costs <= tolerance)[branches.source])
        if not len(branches.source):
            break
        next_beliefs = beliefs.update_beliefs(beam_beliefs, branches)
        texts = [
            f"{text}; {format_action(action, task.labels)} → "
            for text, action in zip(texts, actions, strict=True)
        ]
    return likeliest


def _select_beam(
    probabilities: np.ndarray, nodes: np.ndarray, belief_keys: np.ndarray
) -> np.ndarray:
    """Return the indices of the `BEAM_WIDTH` most probable histories, in decreasing order.

    Histories with the same node and belief have the same future, so only the likeliest is kept.
    """
    order = np.argsort(-probabilities, kind="stable")
    _, belief_indices = np.unique(belief_keys, return_inverse=True)
    pair_keys = belief_indices * (nodes.max() + 1) + nodes
    _, first_occurrence = np.unique(pair_keys[order], return_index=True)
    return order[np.sort(first_occurrence)[:BEAM_WIDTH]]


def _format_signals(task: Task, signals: SignalAlphabet, include_reward: bool) -> list[str]:
    texts = [format_observation(row, task.labels.observations) for row in signals.observations]
    if not include_reward:
        return texts
    return [append_reward(*pair) for pair in zip(texts, signals.rewards, strict=True)]
