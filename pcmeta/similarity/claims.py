"""The paper's claims about the predictive agent and RL², evaluated on a run."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from pcmeta.similarity.convergence import find_score_crossings, is_still_improving
from pcmeta.similarity.dissimilarity import DIRECTIONS, select_output_measure, select_paper_rows
from pcmeta.similarity.verdicts import MAPPER_RESOLUTION, Claim, SeedValues, decide_claim
from pcmeta.storage.runs import Run
from pcmeta.utils.intervals import MIN_SAMPLE_SIZE

PAPER_AGENTS = ("predictive", "rl2")
NEAR_OPTIMAL_SCORE = 0.95
MAX_DECODABLE_D_S = 0.1
# If more of the test episodes also occur in training, a low error may be due to memorisation.
MAX_TEST_OVERLAP = 0.5
VERDICT_RULES = f"""\
A claim says that one median over seeds is lower than another, or than a threshold. It \
holds if the first 95% confidence interval lies wholly below the second, and does not hold if it \
lies wholly above. Otherwise it is unclear, as it is with fewer than {MIN_SAMPLE_SIZE} seeds, or \
where both medians are under {MAPPER_RESOLUTION}, which the mappers cannot resolve. A claim \
about trained agents is also unclear while one of them is still improving: its training is \
unfinished, its mean score is under 0.1, or the last third of training added more than 2% to that \
score. Steps to a score of {NEAR_OPTIMAL_SCORE} are interpolated between evaluations. A seed that \
never reaches it is censored: it counts with its whole training in an interval's lower limit, and \
as infinite otherwise. That claim is unclear if the lead is less than the steps between two \
evaluations. \
The evidence says where an agent's seeds split into two clusters, and where a verdict rests on \
recall, because over {MAX_TEST_OVERLAP:.0%} of the test episodes also occur in the mappers' \
training set."""


def evaluate_claims(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """Decide the paper's claims on each task that has dissimilarities.

    Args:
        run: The run, for its learning curves and its configuration.
        table: The run's dissimilarities, with a row per seed.

    Returns:
        The rows of claims.csv, one per task and claim.
    """
    curves = run.curves()
    paper_rows = select_paper_rows(table)
    agents = select_claim_agents(run.config.agent_kinds)
    unfinished = {(condition.task, condition.agent) for condition in run.unfinished_conditions}
    rows = []
    for task, task_curves in curves[curves.task.isin(table.task)].groupby("task", sort=False):
        curves_by_agent = {agent: task_curves[task_curves.agent == agent] for agent in agents}
        improving_agents = {
            agent
            for agent in agents
            if (task, agent) in unfinished or is_still_improving(curves_by_agent[agent])
        }
        claims = iterate_claims(
            run.task(task).family,
            curves_by_agent,
            paper_rows[paper_rows.task == task],
            is_warm_start=run.config.started_from is not None,
        )
        for claim in claims:
            decision = decide_claim(claim, improving_agents)
            rows.append((task, claim.text, run.config.preset_description, *decision))
    return pd.DataFrame(rows, columns=["task", "claim", "preset", "verdict", "evidence"])


def select_claim_agents(agent_kinds: Mapping[str, str]) -> list[str]:
    """Select the agents that represent the paper's predictive agent and its RL², in that order.

    Args:
        agent_kinds: The kind of each agent in the run, by name.

    Returns:
        PAPER_AGENTS if the run has both, and otherwise the first agent of each kind. For a kind
        that the run lacks, a placeholder that is no agent's name.
    """
    if all(agent_kinds.get(kind) == kind for kind in PAPER_AGENTS):
        return list(PAPER_AGENTS)

    def find_first_agent(kind: str) -> str:
        placeholder = f"the kind {kind}" if kind in agent_kinds else kind
        return next((name for name in agent_kinds if agent_kinds[name] == kind), placeholder)

    return [find_first_agent(kind) for kind in PAPER_AGENTS]


def iterate_claims(
    family: str,
    curves_by_agent: dict[str, pd.DataFrame],
    table: pd.DataFrame,
    is_warm_start: bool = False,
) -> Iterator[Claim]:
    """Yield the claims that apply to one task.

    Args:
        family: The task's family.
        curves_by_agent: The learning curves of the predictive agent and then of RL², by name.
        table: The task's dissimilarities, in the paper's view and on the paper's histories.
        is_warm_start: Whether the run began with trained weights, and so has no untrained RNN.
    """
    agents = tuple(curves_by_agent)
    _, rl2 = agents

    def select_values(agent: str, stage: str, direction: str, measure: str) -> SeedValues:
        is_selected = (
            (table.agent == agent) & (table.stage == stage) & (table.direction == direction)
        )
        return SeedValues(agent, table[is_selected][measure].to_numpy())

    # The paper makes each of these two claims about one task only.
    if family == "bernoulli":
        yield make_convergence_claim(curves_by_agent)
    if family == "oracle":
        last_evaluations = curves_by_agent[rl2].groupby("seed").tail(1)
        final_scores = SeedValues(rl2, last_evaluations.score.to_numpy())
        yield Claim("RL² stays suboptimal (score)", (rl2,), final_scores, NEAR_OPTIMAL_SCORE)

    overlap_remarks = _describe_test_overlap(table)
    for measure in ("d_s", select_output_measure(table)):
        measure_remarks = ("D_o is blind here, so D_q stands in",) if measure == "d_q" else ()
        for direction, label in DIRECTIONS.items():
            lower, higher = (select_values(name, "trained", direction, measure) for name in agents)
            text = f"{measure.capitalize()}, {label}, is lower for the predictive agent"
            yield Claim(text, agents, lower, higher, remarks=measure_remarks + overlap_remarks)
    if not is_warm_start:
        untrained = select_values(rl2, "untrained", "agent_to_bayes", "d_s")
        text = "An untrained RNN can be decoded (D_s, agent → Bayes)"
        yield Claim(text, (), untrained, MAX_DECODABLE_D_S, remarks=overlap_remarks)


def make_convergence_claim(curves_by_agent: dict[str, pd.DataFrame]) -> Claim:
    """Return the claim that the first agent in `curves_by_agent` reaches a high score sooner."""
    crossings = {
        agent: find_score_crossings(curves, NEAR_OPTIMAL_SCORE) / 1e6  # in millions of steps
        for agent, curves in curves_by_agent.items()
    }
    lower, higher = (
        SeedValues(agent, rows.steps.to_numpy(), rows.lower_bound.to_numpy())
        for agent, rows in crossings.items()
    )
    difference = np.ptp([rows.lower_bound.median() for rows in crossings.values()])
    is_unresolved = any(difference < rows.spacing.mean() for rows in crossings.values())
    objections = ("the evaluations are too far apart to tell",) if is_unresolved else ()
    remarks = tuple(
        f"{censored_count} of {sample.seed_count} seeds of {sample.agent} never reached the score"
        for sample in (lower, higher)
        if (censored_count := np.isinf(sample.values).sum())
    )
    text = (
        f"The predictive agent converges faster (million steps to a score of {NEAR_OPTIMAL_SCORE})"
    )
    return Claim(text, tuple(curves_by_agent), lower, higher, objections, remarks)


def _describe_test_overlap(table: pd.DataFrame) -> tuple[str, ...]:
    overlap = table.test_overlap.mean()
    if overlap > MAX_TEST_OVERLAP:
        return (f"rests on recall: {overlap:.0%} of the test episodes occur in training",)
    return ()
