"""`pcmeta replay`: compute agents' states and values along recorded trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

from pcmeta.cli.parsing import TrustCode, parse_options
from pcmeta.cli.printing import open_progress_bar, print_deferred_warnings
from pcmeta.cli.trial_options import TrialFileOptions, TrialsPath


@dataclass(frozen=True)
class ReplayOptions:
    """Write, for each recorded trial, the Bayes belief, action values and regret, and each agent's
    state and action probabilities."""

    run: tyro.conf.Positional[Path]
    """An output directory of pcmeta sweep."""
    trials: TrialsPath
    out: Path
    """The CSV file to write."""
    task: str | None = None
    """The run's task on which the trials were recorded. Required if the run has several."""
    seed: int | None = None
    """The training seed whose agents are used. By default, the run's first."""
    stage: Literal["trained", "untrained"] = "trained"
    """Whether to use the agents' final or initial parameters."""
    trust_code: TrustCode = False
    file: TrialFileOptions = field(default_factory=TrialFileOptions)


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta replay` with the command-line arguments `args`."""
    options = parse_options(ReplayOptions, args, "pcmeta replay")
    file_options = options.file.to_keyword_arguments()

    from pcmeta.choices.replay import replay
    from pcmeta.choices.replay_csv import write_replay_csv
    from pcmeta.storage.outputs import resolve_output_path
    from pcmeta.storage.runs import Run

    run = Run(options.run, trust_code=options.trust_code)
    output_path = resolve_output_path(options.out, {"the file of trials": options.trials}, run)
    with print_deferred_warnings(), open_progress_bar("replaying the trials") as update_progress:
        table = replay(
            run,
            options.trials,
            task=options.task,
            seed=options.seed,
            stage=options.stage,
            **file_options,
        )
        update_progress(None, f"writing {options.out}")
        write_replay_csv(table, output_path)
    counts = f"trials: {len(table):,}, episodes: {(table.step == 0).sum():,}"
    if missed_count := table.reward.isna().sum():
        counts += f", missed: {missed_count:,}"
    print(f"Wrote {options.out} ({counts})")
