"""`pcmeta abstraction features` and `pcmeta abstraction transfer`: state-abstraction studies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

import tyro

from pcmeta.abstraction.config import (
    DEFAULT_LEARNING_CONFIG,
    DEFAULT_SCORING_CONFIG,
    DEFAULT_TOP_FRACTION,
    FeatureLearningConfig,
    PartitionScoringConfig,
    validate_top_fraction,
)
from pcmeta.cli import dispatch_subcommand
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input

MDPFamilyName = Literal["column", "random", "grid", "grid_walls"]
_FAMILIES_METAVAR = "{" + ",".join(get_args(MDPFamilyName)) + "} [...]"
_CURVE_POINTS = 40  # of features-curves.csv


@dataclass(frozen=True)
class FeaturesOptions:
    """Learn model features from transitions; compare them with the exact bisimulation."""

    out: Path
    """The output directory, for features.csv, features-curves.csv and the figure."""
    seeds: int = 32
    """The number of random seeds to train."""
    mdps: Path | None = None
    """An .npz file of MDPs to use instead of the 90-state column world."""
    task: int = 0
    """The index of the MDP in that file."""
    slip: float = 0.0
    """The probability that a move in the column world fails."""
    paid_on: Literal["arrival", "occupancy"] = "arrival"
    """Whether the column world rewards entering the right column or being in it."""
    samples: int | None = None
    """The number of transitions to sample for each state and action. By default, every transition
    is used, weighted by its probability."""
    noise: float | None = None
    """Learn from observation vectors with Gaussian noise of this standard deviation, instead of
    from state indices. Requires --samples."""
    learning: FeatureLearningConfig = DEFAULT_LEARNING_CONFIG

    def __post_init__(self) -> None:
        validate_number("seeds", self.seeds, int, 1)
        if self.samples is not None:
            validate_number("samples", self.samples, int, 1)
        if self.noise is not None:
            validate_number("noise", self.noise, float, 0, exclusive_minimum=True)
        check_input(self.samples or not self.noise, "--noise needs --samples")
        check_input(
            self.mdps is None or (self.slip, self.paid_on) == (0, "arrival"),
            "--slip and --paid-on configure the column world, so they cannot go with --mdps",
        )


@dataclass(frozen=True)
class TransferOptions:
    """Select state abstractions on one task, by reward or by prediction; test them on others."""

    out: Path
    """The output directory, for transfer.csv and the figure."""
    families: Annotated[
        tuple[MDPFamilyName, ...] | None, tyro.conf.arg(metavar=_FAMILIES_METAVAR)
    ] = None
    """The paper's task families to study. By default all four, or none if --mdps is given."""
    mdps: Path | None = None
    """An .npz file with a custom task family: 2 or more MDPs of at most 12 states."""
    top: float = DEFAULT_TOP_FRACTION
    """The fraction of the state partitions to select, from the best-scoring ones."""
    seed: int = 0
    """The random seed for --sampled."""
    scoring: PartitionScoringConfig = DEFAULT_SCORING_CONFIG

    def __post_init__(self) -> None:
        validate_top_fraction(self.top)
        validate_number("seed", self.seed, int, 0)
        check_input(self.families != (), "--families needs at least one name")


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta abstraction` with the command-line arguments `args`."""
    summaries = {"features": FeaturesOptions.__doc__, "transfer": TransferOptions.__doc__}
    dispatch_subcommand(args, "pcmeta abstraction", "study", summaries, _run_study)


def _run_study(name: str, args: list[str]) -> None:
    program_name = f"pcmeta abstraction {name}"
    if name == "features":
        _run_features_study(parse_options(FeaturesOptions, args, program_name))
    else:
        _run_transfer_study(parse_options(TransferOptions, args, program_name))


def _run_features_study(options: FeaturesOptions) -> None:
    from pcmeta.abstraction.families import column_world
    from pcmeta.abstraction.files import load_mdps

    if options.mdps:
        tasks = load_mdps(options.mdps)
    else:
        tasks = [column_world(slip=options.slip, paid_on=options.paid_on)]
    validate_number("--task", options.task, int, 0, len(tasks) - 1)
    _create_output_directory(options.out, "features", options.mdps, "features-curves.csv")

    from pcmeta.abstraction.recovery import run_recovery_study
    from pcmeta.plotting.abstraction import draw_recovery
    from pcmeta.utils.csv_files import write_csv

    with open_progress_bar("learning features") as update_progress:
        recovery = run_recovery_study(
            tasks[options.task],
            options.learning,
            seeds=range(options.seeds),
            samples=options.samples,
            noise=options.noise,
            checkpoints=_CURVE_POINTS,
        )
        update_progress(None, "writing the tables and the figure")
        table = recovery.table
        write_csv(table, options.out / "features.csv")
        write_csv(recovery.curves, options.out / "features-curves.csv")
        draw_recovery(recovery, options.out / "features")
    block_count, feature_count = recovery.true_partition.max() + 1, options.learning.features
    print(
        f"{table.matches_bisimulation.sum()} of {options.seeds} seeds found the bisimulation's "
        f"{block_count} blocks among {recovery.true_partition.size} states.\n"
        f"Value error: median {table.value_error.median():.2g}, "
        f"worst {table.value_error.max():.2g}."
    )
    if block_count > feature_count:
        print(f"{feature_count} features may be too few: try --features {block_count}.")
    print(f"Wrote features.csv and features.png in {options.out}")


def _run_transfer_study(options: TransferOptions) -> None:
    from pcmeta.abstraction.families import TASK_FAMILIES
    from pcmeta.abstraction.files import load_mdps
    from pcmeta.abstraction.partitions import check_task_family

    families = {}
    if options.mdps:
        families[options.mdps.name] = load_mdps(options.mdps)
        check_task_family(families[options.mdps.name])
    for name in options.families or (() if options.mdps else TASK_FAMILIES):
        families[name] = TASK_FAMILIES[name]()
    _create_output_directory(options.out, "transfer", options.mdps)

    import pandas as pd

    from pcmeta.abstraction.transfer import MIN_SOURCE_COUNT, transfer_study
    from pcmeta.plotting.abstraction import draw_transfer
    from pcmeta.utils.csv_files import write_csv

    task_counter, task_count = itertools.count(1), sum(map(len, families.values()))
    with open_progress_bar("scoring partitions") as update_progress:
        studies = {
            name: transfer_study(
                tasks,
                options.scoring,
                top=options.top,
                seed=options.seed,
                on_task=lambda: update_progress(
                    next(task_counter) / task_count, "scoring partitions"
                ),
            )
            for name, tasks in families.items()
        }
        update_progress(None, "writing the table and the figure")
        tables = {name: study.table() for name, study in studies.items()}
        table = pd.concat(tables, names=["family"]).reset_index("family")
        write_csv(table, options.out / "transfer.csv")
        draw_transfer(studies, options.out / "transfer")
    summary = table.drop(columns=["std", "blocks", "all_partitions"])
    print(summary.to_string(index=False, float_format="{:.3g}".format, na_rep="-"))
    if table.p_value.isna().any():
        print(f"A family of fewer than {MIN_SOURCE_COUNT} tasks has no p-values.")
    print(f"Wrote transfer.csv and transfer.png in {options.out}")


def _create_output_directory(
    directory: Path, study_name: str, mdps_path: Path | None, *other_file_names: str
) -> None:
    """Check that the study's table, figure and other files may be written; create `directory`."""
    from pcmeta.storage.outputs import resolve_output_path

    file_names = [f"{study_name}.{suffix}" for suffix in ("csv", "png", "pdf")]
    for file_name in (*file_names, *other_file_names):
        resolve_output_path(directory / file_name, {"the file of --mdps": mdps_path})
    directory.mkdir(parents=True, exist_ok=True)
