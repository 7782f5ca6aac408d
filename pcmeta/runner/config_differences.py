"""Differences between a requested sweep and a saved run, which prevent resuming that run."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from pcmeta.config.run_config import Condition, RunConfig
from pcmeta.config.setting_values import format_setting_value, may_be_equal
from pcmeta.errors import check_input

_IMMUTABLE_OPTIONS = ("preset", "first_seed", "eval_steps", "curve_points", "keep")
_MAX_REPORTED_DIFFERENCES = 4


def describe_condition_differences(
    saved: Condition, requested: Condition, setting_names: Iterable[str]
) -> Iterator[str]:
    """Yield a clause for each way in which `requested` differs from `saved`.

    Of the settings, only those in `setting_names` are compared.
    """
    subject = f"for {saved.agent} on {saved.task}"
    if saved.kind != requested.kind:
        yield f"the kind is {saved.kind} {subject}, not {requested.kind}"
    saved_losses, requested_losses = _format_losses(saved), _format_losses(requested)
    if saved_losses != requested_losses:
        yield f"the added losses are {saved_losses} {subject}, not {requested_losses}"
    if saved.origin and requested.origin and saved.origin.digest != requested.origin.digest:
        yield f"the initial weights {subject} are not those of that --init-from"
    for name in dict.fromkeys(setting_names):
        values = getattr(saved.settings, name), getattr(requested.settings, name)
        if not may_be_equal(name, *values):
            saved_text, requested_text = map(format_setting_value, values)
            yield f"{name} is {saved_text} {subject}, not {requested_text}"


def describe_run_differences(saved: RunConfig, requested: RunConfig) -> Iterator[str]:
    """Yield a clause for each option of `requested` that neither equals nor extends `saved`."""
    for kind, saved_names, requested_names in [
        ("task", saved.tasks, requested.tasks),
        ("agent", saved.agents, requested.agents),
    ]:
        if omitted := " and ".join(name for name in saved_names if name not in requested_names):
            yield f"it has the {kind} {omitted}, not just {' and '.join(requested_names)}"
    if requested.seeds < saved.seeds:
        yield f"seeds is {saved.seeds}, not {requested.seeds}"
    for name in _IMMUTABLE_OPTIONS:
        if getattr(saved, name) != getattr(requested, name):
            yield f"{name} is {getattr(saved, name)}, not {getattr(requested, name)}"
    if bool(saved.started_from) != bool(requested.started_from):
        yield f"init_from is {saved.started_from}, not {requested.started_from}"


def check_no_differences(run_directory: Path, differences: Iterable[str]) -> None:
    """Raise `PcmetaError` with the first few `differences` from the run in `run_directory`."""
    summary = "; ".join(itertools.islice(differences, _MAX_REPORTED_DIFFERENCES))
    check_input(not summary, f"{run_directory} holds a run with a different config: {summary}")


def _format_losses(condition: Condition) -> str:
    return ", ".join(loss.name for loss in condition.losses) or "none"
