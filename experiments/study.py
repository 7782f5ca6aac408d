"""The options and the command-line entry point that the training studies share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import pcmeta
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.compilation_cache import enable_compilation_cache
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar
from pcmeta.cli.sweep import format_progress

# Columns of `pcmeta.compare_run`, with their plot titles. These use exploring histories, on which
# the mappers' test episodes differ from their training episodes.
MEASURE_TITLES = {
    "regret": "Regret",
    "d_s_agent_to_bayes_exploring": "$D_s$, agent → Bayes",
    "d_s_bayes_to_agent_exploring": "$D_s$, Bayes → agent",
    "d_o_agent_to_bayes_exploring": "$D_o$, agent → Bayes",
    "d_o_bayes_to_agent_exploring": "$D_o$, Bayes → agent",
}


@dataclass(frozen=True)
class StudyOptions:
    """Run the study, and write its table and figure. Repeat the command to resume it."""

    out: Path
    """The output directory. By default, runs/ followed by the study's name."""
    seeds: int = 8
    """The number of random seeds to train."""
    first_seed: int = 0
    """The first of the consecutive seeds."""
    steps: float | None = None
    """Environment steps per seed, instead of the study's default."""

    def run_sweep(self, subdirectory: str, **sweep_options: Any) -> Any:
        """Train the study's seeds with `pcmeta.sweep`, and show its progress.

        Args:
            subdirectory: The sweep's output directory, relative to `out`.
            **sweep_options: Other arguments of `pcmeta.sweep`.

        Returns:
            The finished `pcmeta.Run` or `pcmeta.Grid`.
        """
        if self.steps is not None:
            sweep_options["steps"] = self.steps
        print(f"Training in {self.out / subdirectory}", file=sys.stderr)
        with open_progress_bar() as update_progress:

            def report_progress(progress: Any) -> None:
                update_progress(progress.fraction, format_progress(progress))

            return pcmeta.sweep(
                self.out / subdirectory,
                seeds=self.seeds,
                first_seed=self.first_seed,
                on_progress=report_progress,
                **sweep_options,
            )


def run_study_command(name: str, run_study: Callable[[StudyOptions], pd.DataFrame]) -> None:
    """Call `run_study` with the command line's options, and write its table to `{name}.csv`."""

    def run_command(args: list[str]) -> None:
        args = ["--out", f"runs/{name}", *args]  # a later --out overrides this default
        options = parse_options(StudyOptions, args, f"python -m experiments.{name}")
        enable_compilation_cache()
        run_study(options).to_csv(options.out / f"{name}.csv", index=False)
        print(f"The table and the figures are in {options.out}")

    run_with_error_handling(run_command, sys.argv[1:])
