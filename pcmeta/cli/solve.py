"""`pcmeta solve`: print a task's Bayes-optimal return and its baselines."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tyro

from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar, print_table
from pcmeta.config.specs import FILE_FAMILY, TaskSpec

# Row labels of the table, by key of the solution. The first rows depend on its "reference".
_REFERENCE_LABELS = {
    "optimal": {"value": "Bayes-optimal"},
    "bounded": {"value": "Bayes-optimal, at least", "upper": "Bayes-optimal, at most"},
    "not optimal": {"value": "reference policy; not optimal"},
}
_OPTIONAL_LABELS = {
    "value_with_rewards": "seeing rewards too, at least",
    "upper_with_rewards": "seeing rewards too, at most",
    "value_without_rewards": "with observations only, at least",
    "upper_without_rewards": "with observations only, at most",
    "gittins": "Gittins",
    "greedy": "greedy",
}
_EXACT_BLIND_LABELS = {"blind": "best blind, exact"}
_BOUNDED_BLIND_LABELS = {"blind": "best blind, at least", "blind_upper": "best blind, at most"}


@dataclass(frozen=True)
class SolveOptions:
    """Print the expected returns of a task's Bayes-optimal policy and of baseline policies."""

    spec: tyro.conf.Positional[str]
    """A task spec, such as oracle:horizon=4,gamma=0.9 or maze.POMDP; see `pcmeta tasks`."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of the table."""


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta solve` with the command-line arguments `args`."""
    options = parse_options(SolveOptions, args, "pcmeta solve")
    with open_progress_bar("solving"):
        solution = _solve_spec(options.spec)
    if options.json:
        print(json.dumps(solution))
    else:
        _print_solution(solution)


def _solve_spec(text: str) -> dict[str, Any]:
    spec = TaskSpec.from_string(text)
    # This solver avoids importing JAX, which takes seconds.
    if spec.family == FILE_FAMILY and spec.episode_count == 1:
        from pcmeta.pomdp.solutions import solve_file

        return solve_file(spec)

    from pcmeta.tasks.solutions import solve

    return solve(text)


def _print_solution(solution: dict[str, Any]) -> None:
    from pcmeta.utils.reference_returns import ReferenceReturns

    references = ReferenceReturns(solution["value"], solution["upper"], solution["random"])
    has_blind_return = solution["blind"] is not None
    labels = _REFERENCE_LABELS[solution["reference"]] | _OPTIONAL_LABELS
    if has_blind_return:
        is_exact = references.are_bounds_equal(solution["blind"], solution["blind_upper"])
        labels |= _EXACT_BLIND_LABELS if is_exact else _BOUNDED_BLIND_LABELS
    labels["random"] = "uniform"
    rows = [
        (label, f"{solution[key]:.11g}", f"{references.compute_score(solution[key]):.4f}")
        for key, label in labels.items()
        if key in solution
    ]
    horizon = solution["horizon"] or "infinite"
    suffix = "" if solution.get("sees_rewards", True) else ", observations only"
    print(f"{solution['task']}: horizon {horizon}, gamma {solution['gamma']}{suffix}")
    print_table(["policy", "return", "score"], rows)
    if has_blind_return:
        print("A blind (open-loop) policy sees neither observations nor rewards.")
    if "value_sem" in solution:
        print(f"The exact plan is too large. Gittins is sampled, to ±{solution['value_sem']:.2g}.")
