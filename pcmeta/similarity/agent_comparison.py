"""State machine simulation over a batch of seeds: sample their histories, and tabulate results."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, PyTree

from pcmeta.agents.bayes import BayesAgent
from pcmeta.agents.views import get_views
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.config.validation import INT32_MAX, validate_number
from pcmeta.envs.action_masks import read_action_mask
from pcmeta.errors import check_input
from pcmeta.evaluation.histories import (
    PLOTTED_EPISODE_COUNT,
    TOTAL_EPISODE_COUNT,
    compute_padded_lengths,
    compute_train_test_overlap,
    sample_histories,
    select_bayes_view,
    truncate_histories,
)
from pcmeta.protocols import Agent, History
from pcmeta.similarity.bayes_projection import fit_bayes_projection
from pcmeta.similarity.dissimilarity import DIRECTIONS
from pcmeta.similarity.mappers import get_mapper
from pcmeta.similarity.seed_comparison import (
    CandidateResult,
    ComparisonCandidate,
    ComparisonSpec,
    SeedComparisonInputs,
    SeedComparisonOptions,
    SharedComparisonInputs,
    compare_seed,
)
from pcmeta.similarity.state_machines import VectorStateMachine
from pcmeta.tasks import Task
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import copy_to_host, index_tree, stack_trees
from pcmeta.utils.static import as_pytree

# The history steps held in memory at once, unless more are needed to occupy all workers.
_MAX_BLOCK_STEPS = 4_000_000


class AgentComparison(NamedTuple):
    """The comparison of one candidate with the Bayes agent, over seeds.

    Attributes:
        table: The measures, with a row per seed and direction.
        state_samples: One seed's `CandidateResult.state_samples`, or an empty dictionary.
    """

    table: pd.DataFrame
    state_samples: dict[str, np.ndarray]


def compare_states(
    task: Task,
    agent: Agent,
    *,
    epsilon: float = 0.0,
    seed: int = 0,
    state: str | None = None,
    mapper: str = "fast",
) -> pd.DataFrame:
    """Compare one agent's states with the Bayes agent's, by state machine simulation (paper, A.4).

    Both agents are fed the same histories. In each direction, an MLP probe φ is fitted from the
    source's states s to the target's states s′ on 500 episodes, and tested on 300 more:
    d_s = mean (φ(s) − s′)² / var s′.

    Args:
        task: A task with a Bayes reference.
        agent: Any object with `initial_state`, `update` and `policy`. Its `views()`, if it has that
            method, define the vectors to compare.
        epsilon: The histories come from the Bayes agent, acting at random with this probability.
            Above zero, the Bayes state is the full belief.
        seed: The seed of the histories, and of the mappers' initial weights and minibatches.
        state: The name of the one view to compare. By default all are compared.
        mapper: `fast`, or `paper` for the network and optimiser of A.4.

    Returns:
        A row for each `state` and `direction`, with the dissimilarities of states (`d_s`),
        transitions (`d_t`), rewards (`d_o`), action values (`d_q`) and policies (`tv`). The columns
        `d_s_constant` and so on hold those of a constant map.

    Raises:
        PcmetaError: If an argument is invalid, or the task has no Bayes reference.
    """
    epsilon = validate_number("epsilon", epsilon, float, 0, 1)
    seed = validate_number("seed", seed, int, 0, INT32_MAX)
    selected_mapper = get_mapper(mapper)
    views = list(get_views(agent, task.observation_size))
    check_input(
        state in (None, *views),
        f"state must be one of the agent's views ({', '.join(views)}), not {state!r}",
    )
    if state:
        views = [state]
    stacked_agent = stack_trees([as_pytree(agent)])
    candidates = [
        ComparisonCandidate(stacked_agent, ComparisonSpec(view, mapper=selected_mapper))
        for view in views
    ]
    with limit_blas_threads():
        comparisons = compare_agents(task, candidates, np.array([seed]), epsilon, detect_executor())
    tables = [comparison.table for comparison in comparisons]
    table = pd.concat(tables, keys=views, names=["state"])
    return table.reset_index("state").reset_index(drop=True)


def compare_agents(
    task: Task,
    candidates: Sequence[ComparisonCandidate],
    seeds: np.ndarray,
    epsilon: float,
    executor: Executor,
    sampled_seeds: Mapping[int, int] | None = None,
    on_seeds_done: Callable[[int], None] = lambda count: None,
) -> list[AgentComparison]:
    """Compare several candidates with the Bayes agent, along the same histories.

    Args:
        task: A task with a Bayes reference.
        candidates: The agents, whose leaves have the seed as their first axis, and their specs.
        seeds: The seed numbers, of shape (seeds,).
        epsilon: The probability of a random action in the Bayes agent's histories.
        executor: Maps the work over seeds.
        sampled_seeds: Maps a candidate's index to the index of the seed whose states to return.
            Other candidates get no state samples.
        on_seeds_done: Called with the number of newly compared seeds, from any thread.

    Returns:
        A comparison for each candidate.
    """
    sampled_seeds = sampled_seeds or {}
    bayes_agent = task.bayes_agent()
    options = SeedComparisonOptions(
        bayes_view=select_bayes_view(task, epsilon),
        has_action_values=task.reference_info.has_action_values,
        sampled_candidates=tuple(sampled_seeds),
    )
    shared = SharedComparisonInputs(task, bayes_agent, options, fit_bayes_projection(task, epsilon))

    measures_by_seed: list[PyTree] = [None] * len(seeds)
    overlaps = np.empty(len(seeds))
    samples: dict[int, dict[str, np.ndarray]] = {}
    batches = _iterate_history_batches(task, task.bayes_agent(epsilon), seeds, executor)
    for seed_indices, histories in batches:
        inputs = SeedComparisonInputs(
            index_tree(list(candidates), seed_indices), histories, seeds[seed_indices]
        )
        batch_results = _compare_seeds(executor, shared, inputs, on_seeds_done)
        for batch_index, seed_index in enumerate(seed_indices.tolist()):
            results = index_tree(batch_results, batch_index)
            measures_by_seed[seed_index] = [result.measures for result in results]
            overlaps[seed_index] = compute_train_test_overlap(index_tree(histories, batch_index))
            for index, result in enumerate(results):
                if sampled_seeds.get(index) == seed_index:
                    # A view would keep the whole batch in memory.
                    samples[index] = jax.tree.map(np.copy, result.state_samples)

    return [
        AgentComparison(_tabulate_measures(measures, seeds, overlaps), samples.get(index, {}))
        for index, measures in enumerate(stack_trees(measures_by_seed))
    ]


def sample_on_policy_states(task: Task, agent: Agent, seed: int) -> AgentComparison:
    """Record the states of `agent` in its own episodes, for a `task` with no Bayes reference.

    The episodes are sampled from `seed`. The result has state samples and an empty table.
    """
    with jax.enable_x64(False):
        samples = copy_to_host(_collect_on_policy_states(task, agent, seed))
    return AgentComparison(pd.DataFrame({"seed": []}), samples)


@jax.jit
def _collect_on_policy_states(task: Task, agent: Agent, seed: Array) -> dict[str, Array]:
    machine = VectorStateMachine(agent, "paper", task)
    history = task.play(agent, derive_key(seed, Stream.ANALYSIS, 0), PLOTTED_EPISODE_COUNT)[0]
    states = machine.compute_states(history)
    policy = machine.compute_policy(states, read_action_mask(task.actions, history.observations))
    return {"agent": states, "agent_policy": policy, "mask": history.mask}


def _compare_seeds(
    executor: Executor,
    shared: SharedComparisonInputs,
    inputs: SeedComparisonInputs,
    on_seeds_done: Callable[[int], None],
) -> list[CandidateResult]:
    """Map `compare_seed` over `inputs`, and report seeds to `on_seeds_done` as they finish."""
    if executor.batched:
        results = executor.map(compare_seed, shared, inputs, jit=False)
        on_seeds_done(len(inputs.seed))
        return results

    def compare_and_report(*arguments: PyTree) -> list[CandidateResult]:
        results = jax.block_until_ready(compare_seed(*arguments))
        on_seeds_done(1)
        return results

    return executor.map(compare_and_report, shared, inputs, jit=False)


def _tabulate_measures(
    measures: dict[str, dict], seeds: np.ndarray, overlaps: np.ndarray
) -> pd.DataFrame:
    tables = [
        pd.DataFrame(
            {"seed": seeds, "direction": direction, **measures[direction], "test_overlap": overlaps}
        )
        for direction in DIRECTIONS
    ]
    return pd.concat(tables, ignore_index=True)


def _iterate_history_batches(
    task: Task, behaviour_agent: BayesAgent, seeds: np.ndarray, executor: Executor
) -> Iterator[tuple[np.ndarray, History]]:
    """Yield indices into `seeds`, and those seeds' histories, truncated to a common length."""
    compiled_lengths = set()
    for block in _split_seed_indices(task, len(seeds), executor):
        histories = executor.map(sample_histories, (task, behaviour_agent), seeds[block])
        lengths = compute_padded_lengths(histories)
        for length in np.unique(lengths):
            indices = np.flatnonzero(lengths == length)
            truncated = truncate_histories(histories, length)
            # On a CPU one seed runs first, or all workers would block while its programs compile.
            warmup_count = 0 if executor.batched or length in compiled_lengths else 1
            compiled_lengths.add(length)
            for batch in filter(len, np.split(indices, [warmup_count])):
                yield block[batch], index_tree(truncated, batch)


def _split_seed_indices(task: Task, seed_count: int, executor: Executor) -> list[np.ndarray]:
    """Split the seed indices into blocks whose histories fit in memory."""
    if executor.batched:  # each block size would need another compilation
        return [np.arange(seed_count)]
    steps_per_seed = task.horizon * TOTAL_EPISODE_COUNT
    max_block_size = max(_MAX_BLOCK_STEPS // steps_per_seed, 2 * len(executor.workers))
    return np.array_split(np.arange(seed_count), math.ceil(seed_count / max_block_size))
