"""`pcmeta tasks`: list the task families and their options."""

from collections.abc import Sequence
from dataclasses import dataclass

from pcmeta.cli.parsing import parse_options
from pcmeta.config.specs import MAX_EPISODE_COUNT, TASK_FAMILIES


@dataclass(frozen=True)
class TasksOptions:
    """List the task families, with the default and the valid range of each option."""


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta tasks` with the command-line arguments `args`."""
    parse_options(TasksOptions, args, "pcmeta tasks")
    for family_name, family in TASK_FAMILIES.items():
        print(f"{family_name}: {family.summary}")
        for name, option in family.options.items():
            separator = ", " if option.value_type is str else " to "
            label = name if option.default is None else f"{name}={option.default}"
            print(f"    {label:<19} {separator.join(map(str, option.allowed))}")
        if family.accepts_env_options:
            print("    and the environment's own options and parameters")
    print(
        f"\nEvery task takes episode_count, from 1 to {MAX_EPISODE_COUNT}: the number of episodes"
    )
    print("that share the hidden task and the agent's memory.")
    print("Options follow a colon, as in tiger:accuracy=0.7,horizon=30")
