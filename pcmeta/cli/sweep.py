"""`pcmeta sweep`: train agents on tasks."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from pcmeta.cli.parsing import RepeatedOption, TrustCode, flatten_values, parse_options
from pcmeta.cli.printing import open_progress_bar, print_dataframe, print_omissions
from pcmeta.config.grid import parse_grid_axes
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.runner.request import DEFAULT_KEEP, DEFAULT_OPTIONS, SweepRequest

if TYPE_CHECKING:
    from pcmeta.backend.executors import Executor
    from pcmeta.runner.rounds import Progress
    from pcmeta.storage.grids import Grid
    from pcmeta.storage.runs import Run

_NO_DEFAULT = tyro.conf.arg(help_behavior_hint="")


def _annotate_setting(setting: dataclasses.Field) -> Any:
    """Return the annotation of the option for `setting`. `SweepRequest` validates its value."""
    value_type: Any = setting.type
    metavar = None
    if choices := setting.metadata.get("choices"):
        value_type, metavar = str, "{" + ",".join(choices) + "}"
    elif setting.type is int:
        value_type, metavar = float, "INT"  # so that 2e7 is accepted
    option = tyro.conf.arg(help=setting.metadata["help"], help_behavior_hint="", metavar=metavar)
    return Annotated[value_type | None, option]


SettingOverrides = dataclasses.make_dataclass(
    "SettingOverrides",
    [(name, _annotate_setting(setting), None) for name, setting in SETTING_FIELDS.items()],
    frozen=True,
)


def show_default(default: Any, metavar: str | None = None) -> Any:
    """Show `default` in the help of an option that is unset, so that a config file can set it."""
    text = " ".join(default) if isinstance(default, tuple) else default
    return tyro.conf.arg(help_behavior_hint=f"(default: {text})", metavar=metavar)


@dataclass(frozen=True)
class HostOptions:
    """The arguments of `jax.distributed.initialize`."""

    coordinator: Annotated[str | None, _NO_DEFAULT] = None
    """The coordinator address, HOST:PORT, at which process 0 listens."""
    processes: Annotated[int | None, _NO_DEFAULT] = None
    """The number of processes (world size) among which the seeds are divided."""
    process_id: Annotated[int | None, _NO_DEFAULT] = None
    """The zero-based index (rank) of this process."""

    def __post_init__(self) -> None:
        if self.coordinator is None and self.process_id is None and self.processes in (None, 1):
            return
        check_input(
            None not in vars(self).values(),
            "give --coordinator, --processes and --process-id together",
        )
        check_input(
            re.fullmatch(r".+:\d+", str(self.coordinator)),
            f"--coordinator must be HOST:PORT, not {self.coordinator!r}",
        )
        process_count = validate_number("processes", self.processes, int, 1, 10**5)
        validate_number("process_id", self.process_id, int, 0, process_count - 1)


@dataclass(frozen=True)
class TrainingOptions:
    """The options that `pcmeta sweep` and `pcmeta tune` share."""

    tasks: Annotated[RepeatedOption, show_default(DEFAULT_OPTIONS["tasks"], "SPEC [SPEC ...]")] = (
        field(default_factory=list)
    )
    """Task (environment) specs, such as oracle:horizon=4,gamma=0.9 or maze.POMDP; see
    `pcmeta tasks`."""
    agents: Annotated[
        RepeatedOption, show_default(DEFAULT_OPTIONS["agents"], "SPEC [SPEC ...]")
    ] = field(default_factory=list)
    """Agent specs: rl2, predictive or python:MODULE.NAME, with any settings, as in
    rl2:cell=lstm,hidden=64."""
    seeds: Annotated[int | None, show_default(DEFAULT_OPTIONS["seeds"])] = None
    """The number of random seeds to train."""
    first_seed: Annotated[int | None, show_default(DEFAULT_OPTIONS["first_seed"])] = None
    """The first of the consecutive seeds. A seed's results do not depend on the other seeds."""
    preset: Annotated[str | None, show_default(DEFAULT_OPTIONS["preset"], "{fast,paper}")] = None
    """The default hyperparameters: tuned for speed, or the paper's."""
    eval_steps: Annotated[int | None, show_default(DEFAULT_OPTIONS["eval_steps"])] = None
    """Environment steps per seed in the final evaluation. The default is 8,192 episodes of
    bernoulli."""
    curve_points: Annotated[int | None, show_default(DEFAULT_OPTIONS["curve_points"])] = None
    """The number of evaluations during training, which form the learning curves."""
    keep: Annotated[int | None, show_default(DEFAULT_KEEP)] = None
    """The number of parameter snapshots (checkpoints) to keep, including the final one."""
    out: Annotated[Path | None, show_default(DEFAULT_OPTIONS["out"])] = None
    """The output directory."""
    init_from: Annotated[Path | None, _NO_DEFAULT] = None
    """The directory of a finished run whose parameters initialize this one (warm start)."""
    config: Annotated[Path | None, _NO_DEFAULT] = None
    """A TOML file of these options, or a run's config.json. Flags override it."""
    trust_code: TrustCode = False
    hosts: HostOptions = field(default_factory=HostOptions)
    """Distributed training on hosts that share the output directory. Under srun, these are read
    from SLURM."""
    settings: SettingOverrides = field(default_factory=SettingOverrides)  # type: ignore[valid-type]
    """Hyperparameters. Each overrides the preset for all tasks and agents, and is overridden by an
    option in an agent's spec."""

    def get_given_values(self) -> dict[str, Any]:
        """Return those of these options and settings that were given, by name."""
        names = [option.name for option in dataclasses.fields(TrainingOptions)]
        values = {name: getattr(self, name) for name in names if name not in ("hosts", "settings")}
        values |= vars(self.settings)
        values["tasks"] = flatten_values(self.tasks) if self.tasks else None
        values["agents"] = flatten_values(self.agents) if self.agents else None
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class SweepOptions(TrainingOptions):
    """Train agents on tasks, with many seeds in parallel. Repeat the command to resume an
    interrupted run, or to add seeds, agents, tasks or grid values to a run."""

    grid: Annotated[RepeatedOption, tyro.conf.arg(metavar="NAME=V1,V2 ...")] = field(
        default_factory=list
    )
    """Hyperparameter grid search: train every combination of these values, each in a subdirectory
    of the output directory."""

    def to_request(self) -> SweepRequest:
        """Validate the options that were given, and merge them with the config file."""
        grid = parse_grid_axes(flatten_values(self.grid)) or None
        return SweepRequest.from_options(**self.get_given_values(), grid=grid)


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta sweep` with the command-line arguments `args`."""
    options = parse_options(SweepOptions, args, "pcmeta sweep")
    request = options.to_request()

    from pcmeta.backend import hosts

    # This must precede the import of gymnax, which initializes JAX's backend.
    hosts.initialize_distributed(**vars(options.hosts))

    from pcmeta.backend.executors import detect_executor
    from pcmeta.runner import sweeps

    executor = detect_executor()
    with open_training_progress(executor) as report_progress:
        run = sweeps.run_sweep(request, report_progress, executor=executor)
    hosts.shutdown_distributed()
    if hosts.is_primary_process():
        print_results(run)


@contextlib.contextmanager
def open_training_progress(executor: Executor) -> Iterator[Callable[..., None]]:
    """Show the progress of training on `executor`, in the primary process.

    Yields:
        A function of a `Progress` and an optional prefix of its description.
    """
    from pcmeta.backend import hosts

    is_primary, has_started = hosts.is_primary_process(), False
    with open_progress_bar("preparing the tasks", enabled=is_primary) as update_progress:

        def report_progress(progress: Progress, prefix: str = "") -> None:
            nonlocal has_started
            if is_primary and not has_started:
                print(f"Training on {executor}", file=sys.stderr)
            has_started = True
            update_progress(progress.fraction, prefix + format_progress(progress))

        yield report_progress


def format_progress(progress: Progress) -> str:
    """Format the throughput and the remaining time of `progress`, or else the current phase."""
    if progress.steps_per_second is None or progress.seconds_left is None:
        return "compiling programs" if progress.fraction < 1 else "trained"
    remaining_time = timedelta(seconds=round(progress.seconds_left))
    return f"{progress.steps_per_second:,.0f} steps/s  {remaining_time} left"


def print_results(run: Run | Grid) -> None:
    """Print the medians of the finished `run`, which a sweep has returned, and its path."""
    from pcmeta.reports.behaviour import format_behaviour_table, list_behaviour_caveats
    from pcmeta.runner.writing import list_runs
    from pcmeta.utils.intervals import MEDIANS_CAPTION

    summary = run.summary()
    print_dataframe(format_behaviour_table(summary))
    print(MEDIANS_CAPTION)
    print_omissions(list_behaviour_caveats(summary))
    if any(planned_run.deleted_block_count for planned_run in list_runs(run)):
        print("Deleted the parts of an unfinished growth that this command does not include.")
    print(f"The run is in {run.path}")
