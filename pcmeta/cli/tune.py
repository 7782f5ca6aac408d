"""`pcmeta tune`: search each agent's hyperparameters, and train the winners."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from pcmeta.cli.parsing import RepeatedOption, flatten_values, parse_options
from pcmeta.cli.printing import print_table
from pcmeta.cli.sweep import TrainingOptions, open_training_progress, print_results, show_default
from pcmeta.config.grid import parse_value_lists
from pcmeta.config.search import DEFAULT_BUDGET
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.runner.tuning.request import DEFAULT_TUNE_OPTIONS, TuneRequest

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class TuneOptions(TrainingOptions):
    """Search the hyperparameters of each agent on each task, with an equal budget, and train the
    winners on --seeds new seeds. A setting that is given is not searched. Repeat the command to
    resume an interrupted search, or to add budget, seeds, agents or tasks."""

    out: Annotated[Path | None, show_default(DEFAULT_TUNE_OPTIONS["out"])] = None
    """The output directory. The winners' run is its subdirectory best."""
    budget: Annotated[int | None, show_default(DEFAULT_BUDGET)] = None
    """The cost of the search for each task and agent, in multiples of one seed's training."""
    space: Annotated[RepeatedOption, tyro.conf.arg(metavar="NAME=LOW,HIGH ...")] = field(
        default_factory=list
    )
    """The search space, instead of the default one: real-valued settings and their bounds. A range
    is sampled log-uniformly if LOW is positive, and otherwise uniformly."""

    def to_request(self) -> TuneRequest:
        """Validate the options that were given, and merge them with the config file."""
        arguments = flatten_values(self.space)
        space = parse_value_lists(arguments, "space", "a range must be NAME=LOW,HIGH") or None
        return TuneRequest.from_options(**self.get_given_values(), budget=self.budget, space=space)


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta tune` with the command-line arguments `args`."""
    options = parse_options(TuneOptions, args, "pcmeta tune")
    request = options.to_request()

    from pcmeta.backend import hosts

    # This must precede the import of gymnax, which initializes JAX's backend.
    hosts.initialize_distributed(**vars(options.hosts))

    from pcmeta.backend.executors import detect_executor
    from pcmeta.runner.tuning.api import run_tuning

    executor = detect_executor()
    with open_training_progress(executor) as report_progress:
        result = run_tuning(
            request,
            executor,
            on_search_progress=lambda progress: report_progress(progress, "searching: "),
            on_winner_progress=lambda progress: report_progress(progress, "training the winners: "),
        )
    hosts.shutdown_distributed()
    if hosts.is_primary_process():
        _print_winners(result.candidates)
        print_results(result.best)
        print(f"Its settings are in {result.best.path}.toml, for --config")
        if result.previous_best:
            print(f"The run of the previous winners is now in {result.previous_best}")


def _print_winners(candidates: pd.DataFrame) -> None:
    rows = []
    for (task, agent), group in candidates.groupby(["task", "agent"], sort=False):
        preset, winner = group[group.is_preset].iloc[0], group[group.is_winner].iloc[0].dropna()
        values = [f"{name}={value:.4g}" for name, value in winner.items() if name in SETTING_FIELDS]
        returns = [f"{group['return'][row.name]:z.4g}" for row in (preset, winner)]
        description = "the preset" if winner.is_preset else " ".join(values)
        rows.append([str(task), str(agent), str(len(group)), *returns, description])
    print_table(
        ["task", "agent", "candidates", "preset's return", "winner's return", "winner"], rows
    )
    print("Those returns are from the search's seeds. On new seeds, the winners have:")
