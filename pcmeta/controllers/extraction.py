"""Extraction of a finite-state controller from an agent, and comparison with the Bayes agent's."""

import functools
import math
from typing import NamedTuple

import jax

from pcmeta.config.controllers import (
    DEFAULT_MAX_NODES,
    DEFAULT_TOLERANCE,
    validate_controller_limits,
)
from pcmeta.config.validation import INT32_MAX, validate_number
from pcmeta.controllers.belief_mdp import BeliefMDP
from pcmeta.controllers.beliefs import TaskBeliefs
from pcmeta.controllers.controller import Controller
from pcmeta.controllers.demonstrations import (
    Demonstrations,
    check_finite_task,
    collect_demonstrations,
    get_episode_count,
)
from pcmeta.controllers.divergence import PolicyDivergence, find_likeliest_divergence
from pcmeta.controllers.merging import ControllerGraph, merge_states
from pcmeta.controllers.pruning import (
    HIGH_AGREEMENT,
    compute_agreement,
    compute_mean_matched_steps,
    prune_graph,
)
from pcmeta.controllers.tabular_model import TabularModel, build_hidden_state_model
from pcmeta.evaluation.returns import evaluate
from pcmeta.protocols import Agent
from pcmeta.tasks import Task

# If no small controller matches the agent, strict state merging spends its nodes on a few long
# histories. It is then repeated with these limits.
_RELAXED_TOLERANCE = 0.2
_RELAXED_MAX_COMPARISONS = 300
# In long episodes every size may have an agreement near 0. Below this best agreement, sizes are
# ranked by their mean number of matched steps instead.
_MIN_INFORMATIVE_AGREEMENT = 0.1
# Relative to the larger of the Bayes agent's and the uniform policy's absolute returns.
_VALUE_TOLERANCE = 1e-9


class ControllerCandidate(NamedTuple):
    """The controller of one size that matches the agent best.

    Attributes:
        controller: The controller.
        agreement: The fraction of held-out episodes in which it reproduces every action.
        value: Its expected discounted return.
        score: `value` normalized so that the uniform policy has 0 and the Bayes agent 1.
    """

    controller: Controller
    agreement: float
    value: float
    score: float


class ExtractedMachine(NamedTuple):
    """An agent's controller, and its comparison with the Bayes agent.

    Attributes:
        controller: The selected controller.
        agreement: The fraction of held-out episodes in which it reproduces every action.
        value: Its expected discounted return.
        score: `value` normalized so that the uniform policy has 0 and the Bayes agent 1.
        exact: Whether `value` is exact rather than a Monte Carlo estimate.
        sizes: The candidates by increasing size. Each matches the agent better than all before it.
        equivalent: Whether `value` equals the optimal one or the Bayes machine's, or None if that
            cannot be decided.
        parting: If it is not equivalent, its most probable first suboptimal action, if found.
    """

    controller: Controller
    agreement: float
    value: float
    score: float
    exact: bool
    sizes: list[ControllerCandidate]
    equivalent: bool | None = None
    parting: PolicyDivergence | None = None


@jax.enable_x64(False)  # Agents run in float32, as in training, whatever the caller's setting.
def extract_machine(
    task: Task,
    agent: Agent,
    max_nodes: int = DEFAULT_MAX_NODES,
    tolerance: float = DEFAULT_TOLERANCE,
    seed: int = 0,
) -> ExtractedMachine:
    """Find a small finite-state controller that reproduces an agent's greedy actions.

    Args:
        task: A task with discrete actions, and finitely many rewards and observations.
        agent: Any object with `initial_state`, `update` and `policy`, such as one from `Run.agent`.
        max_nodes: The maximum number of nodes.
        tolerance: The loss of agreement that is accepted for a smaller controller.
        seed: The seed of the sampled episodes.

    Returns:
        A named tuple: the `controller`, which is an agent; its `agreement`, `value` and `score`;
        whether the last two are `exact`; the best controllers of other `sizes`; whether it is
        `equivalent` to the Bayes machine; and if not, its most probable first suboptimal action, as
        `parting`.

    Raises:
        PcmetaError: If `task` is not finite, or an argument is out of range.
    """
    seed = validate_number("seed", seed, int, 0, INT32_MAX)
    max_nodes, tolerance = validate_controller_limits(max_nodes, tolerance)
    return ControllerExtractor(task, max_nodes, tolerance).extract_machine(agent, seed)


class _RankedCandidate(NamedTuple):
    fidelity: float  # the agreement, or its substitute for long episodes; from 0 to 1
    candidate: ControllerCandidate


class ControllerExtractor:
    """Extracts controllers on one task, and caches the task's model and Bayes machine.

    Args:
        task: A task with discrete actions, and finitely many rewards and observations.
        max_nodes: The maximum number of nodes.
        tolerance: The loss of agreement that is accepted for a smaller controller.

    Attributes:
        beliefs: The task's belief dynamics, or None if its reference cannot enumerate them.

    Raises:
        NotFiniteError: If `task` is not finite.
    """

    def __init__(self, task: Task, max_nodes: int, tolerance: float) -> None:
        check_finite_task(task)
        self.task = task
        self.max_nodes = max_nodes
        self.tolerance = tolerance
        self.reference_returns = task.reference_returns
        self.beliefs = TaskBeliefs.from_task(task)

    @functools.cached_property
    def belief_mdp(self) -> BeliefMDP | None:
        """The task's belief MDP, or None without `beliefs`."""
        return None if self.beliefs is None else BeliefMDP.from_task(self.task, self.beliefs)

    @functools.cached_property
    def model(self) -> TabularModel | None:
        """The model for exact values: over hidden states, or else a whole episode's beliefs."""
        if hidden_state_model := build_hidden_state_model(self.task):
            return hidden_state_model
        if self.belief_mdp and self.belief_mdp.step_count == self.task.horizon:
            return self.belief_mdp.model
        return None

    @functools.cached_property
    def bayes_machine(self) -> ExtractedMachine | None:
        """The Bayes agent's controller, or None if the task has no reference."""
        return self._fit_machine(self.task.bayes_agent(), 0) if self.task.has_reference else None

    def extract_machine(self, agent: Agent, seed: int) -> ExtractedMachine:
        """Fit a controller to `agent` on episodes from `seed`, and compare it with the optimum."""
        machine = self._fit_machine(agent, seed)
        references = self.reference_returns
        if self.bayes_machine is None or references.kind == "not optimal":
            return machine
        tolerance = _VALUE_TOLERANCE * max(abs(references.value), abs(references.random))
        if machine.exact:
            # A suboptimal action lowers the value, and a choice between tied actions does not.
            target_values = [references.upper]
            if self.bayes_machine.agreement >= HIGH_AGREEMENT:
                target_values.append(self.bayes_machine.value)
            is_equivalent = any(abs(machine.value - value) <= tolerance for value in target_values)
            machine = machine._replace(equivalent=is_equivalent)
        if machine.equivalent or self.beliefs is None:
            return machine
        divergence = find_likeliest_divergence(
            self.task, self.beliefs, machine.controller, tolerance
        )
        return machine._replace(parting=divergence)

    def _fit_machine(self, agent: Agent, seed: int) -> ExtractedMachine:
        """Select the smallest candidate within `tolerance` and one standard error of the best."""
        ranked = self._fit_candidates(agent, seed)
        best = ranked[-1].fidelity
        standard_error = math.sqrt(max(best * (1 - best), 0) / get_episode_count(self.task))
        min_fidelity = best - standard_error - self.tolerance
        selected = next(candidate for fidelity, candidate in ranked if fidelity >= min_fidelity)
        sizes = [entry.candidate for entry in ranked]
        return ExtractedMachine(*selected, exact=self.model is not None, sizes=sizes)

    def _fit_candidates(self, agent: Agent, seed: int) -> list[_RankedCandidate]:
        """Return the Pareto front of held-out fidelity against size, from the smallest."""
        task = self.task
        signals, train, test = collect_demonstrations(task, agent, seed)
        graphs = self._learn_graphs(train, signals.size)
        agreements = fidelities = [compute_agreement(graph, test) for graph in graphs]
        if max(agreements) < _MIN_INFORMATIVE_AGREEMENT:
            step_counts = [compute_mean_matched_steps(graph, test) for graph in graphs]
            fidelities = [count / (max(step_counts) or 1) for count in step_counts]

        front: list[_RankedCandidate] = []
        for graph, agreement, fidelity in zip(graphs, agreements, fidelities, strict=True):
            if front and fidelity <= front[-1].fidelity:
                continue
            controller = Controller(*graph, signals, task.actions.head_size, task.labels)
            value = self._evaluate_controller(controller, seed)
            score = self.reference_returns.compute_score(value)
            candidate = ControllerCandidate(controller, agreement, value, score)
            front = [
                entry
                for entry in front
                if entry.candidate.controller.node_count < controller.node_count
            ]
            front.append(_RankedCandidate(fidelity, candidate))
        return front

    def _learn_graphs(self, train: Demonstrations, signal_count: int) -> list[ControllerGraph]:
        """Return graphs of up to `max_nodes` nodes that fit `train`, from the smallest."""
        # State merging is greedy, so it may create extra nodes, which pruning then removes.
        merge_limit = 2 * max(self.max_nodes, DEFAULT_MAX_NODES)
        merged = merge_states(train, signal_count, merge_limit, self.tolerance)
        if compute_agreement(merged, train) < HIGH_AGREEMENT:
            tolerance = max(self.tolerance, _RELAXED_TOLERANCE)
            merged = merge_states(
                train, signal_count, merge_limit, tolerance, _RELAXED_MAX_COMPARISONS
            )
        graphs = list(prune_graph(merged, train))
        return [graph for graph in reversed(graphs) if graph.node_count <= self.max_nodes]

    def _evaluate_controller(self, controller: Controller, seed: int) -> float:
        """Return the exact value if there is a `model`, and otherwise a Monte Carlo estimate."""
        if self.model:
            return self.model.evaluate_controller(controller, self.task.horizon, self.task.gamma)
        padded = controller.pad_to_size(self.max_nodes, 2 ** controller.signals.size.bit_length())
        return evaluate(self.task, padded, seed=seed)["return"]
