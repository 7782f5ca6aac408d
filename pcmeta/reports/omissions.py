"""Notes on what a run's report lacks, and why. Each note completes the sentence "Left out: …"."""

from collections.abc import Collection, Iterator, Mapping

from pcmeta.reports.behaviour import list_behaviour_caveats
from pcmeta.similarity.bayes_projection import MAX_COMPONENT_COUNT, MAX_STATE_SIZE, needs_projection
from pcmeta.similarity.claims import PAPER_AGENTS, select_claim_agents
from pcmeta.storage.runs import Run
from pcmeta.utils.intervals import MIN_SAMPLE_SIZE

FigureName = int | str


def list_omissions(
    run: Run,
    requested: Collection[FigureName],
    unrequested: Collection[FigureName],
    available: Collection[FigureName],
) -> list[str]:
    """Return a note for each figure, comparison, claim or seed that the report lacks.

    Args:
        run: The run that is reported.
        requested: The figures that the user asked for.
        unrequested: All other figures.
        available: The figures that the run has data for.
    """
    notes = list(_describe_unavailable_figures(requested, available))
    notes += [
        f"score, regret and every comparison on {task}, which has no Bayes reference."
        for task in run.config.tasks
        if not run.task(task).has_reference
    ]
    notes += [
        f"all but the leading principal components, at most {MAX_COMPONENT_COUNT}, of the Bayes "
        f"state on {task}, which has over {MAX_STATE_SIZE} entries."
        for task in run.config.tasks
        if run.task(task).has_reference and needs_projection(run.task(task), epsilon=1.0)
    ]
    if requested and unrequested:
        names = ", ".join(map(str, unrequested))
        notes.append(f"the figures that were not asked for ({names}), and their comparisons.")
    notes += _describe_missing_agents(run.config.agent_kinds)
    notes += _describe_training_limits(run)
    return notes + list_behaviour_caveats(run.summary())


def _describe_unavailable_figures(
    requested: Collection[FigureName], available: Collection[FigureName]
) -> Iterator[str]:
    for number in (3, 4, 5):
        if number in requested and number not in available:
            yield f"Fig. {number}, because the run has no task for it."
    if "training" in requested and "training" not in available and 3 in available:
        yield "the figure over training, because only the first and the last weights are kept."


def _describe_missing_agents(agent_kinds: Mapping[str, str]) -> Iterator[str]:
    for kind in PAPER_AGENTS:
        if kind in agent_kinds.values():
            continue
        if len(agent_kinds) == 1:
            yield f"{kind} and the tests between agents, because the run does not have that agent."
        else:
            yield f"the claims about {kind}, because the run has no agent of that kind."
    claim_agents = [name for name in select_claim_agents(agent_kinds) if name in agent_kinds]
    if len(claim_agents) < len(agent_kinds):
        yield f"the paper's claims for every agent but {' and '.join(claim_agents)}."


def _describe_training_limits(run: Run) -> Iterator[str]:
    """Yield notes on a warm start, too few seeds and unfinished training."""
    if run.config.started_from is not None:
        yield (
            'the claim about an untrained RNN: the stage "untrained" holds the trained weights of '
            f"{run.config.started_from}, which this run began with, and steps count from there."
        )
    if run.config.seeds == 1:
        yield "SEMs, intervals and tests, because the run has one seed."
    elif run.config.seeds < MIN_SAMPLE_SIZE:
        yield f"intervals and verdicts, because the run has fewer than {MIN_SAMPLE_SIZE} seeds."
    for condition in run.unfinished_conditions:
        saved_updates = run.get_saved_updates(condition) or 0
        yield (
            f"the rest of the unfinished training of {condition.agent} on {condition.task}: "
            f"{saved_updates:,} of {condition.update_count:,} updates are saved."
        )
