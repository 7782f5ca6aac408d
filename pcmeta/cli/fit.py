"""`pcmeta fit`: fit choice models to recorded trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from pcmeta.cli.parsing import RepeatedOption, TrustCode, flatten_values, parse_options
from pcmeta.cli.printing import open_progress_bar, print_deferred_warnings, print_table
from pcmeta.cli.trial_options import TrialFileOptions, TrialsPath, parse_name_value_pairs
from pcmeta.errors import PcmetaError, check_input

if TYPE_CHECKING:
    import pandas as pd

_FIGURE_SUFFIXES = (".png", ".pdf")
_RANKING_HEADER = (
    "model",
    "best for",
    "BIC above the first",
    "held-out log-likelihood per trial",
    "at a bound",
)


@dataclass(frozen=True)
class FitOptions:
    """Fit choice models to each subject by maximum likelihood, and compare them by ΔBIC and
    held-out log-likelihood."""

    trials: TrialsPath
    out: Path
    """The CSV file to write. The figure is written to the same path with the suffixes .png and
    .pdf, and overwrites only an earlier figure of pcmeta fit."""
    task: Annotated[str | None, tyro.conf.arg(metavar="SPEC")] = None
    """The task that the subjects performed, such as reversal:p=0.7. By default, the only task of
    --run."""
    run: Path | None = None
    """An output directory of pcmeta sweep. Each of its agents is fitted as a model too."""
    trust_code: TrustCode = False
    models: Annotated[RepeatedOption, tyro.conf.arg(metavar="NAME [NAME ...]")] = field(
        default_factory=list
    )
    """The models to fit. By default, all that apply to the task."""
    bounds: Annotated[RepeatedOption, tyro.conf.arg(metavar="NAME=LOW,HIGH [...]")] = field(
        default_factory=list
    )
    """Parameter bounds that override the models' defaults, such as inverse_temperature=0,20."""
    starts: int = 4
    """The number of starting points of each multi-start optimization."""
    file: TrialFileOptions = field(default_factory=TrialFileOptions)


def run_command(args: Sequence[str]) -> None:
    """Run `pcmeta fit` with the command-line arguments `args`."""
    options = parse_options(FitOptions, args, "pcmeta fit")
    file_options = options.file.to_keyword_arguments()
    bounds = _parse_bounds(options.bounds)
    check_input(options.task or options.run, "name the trials' task with --task (see pcmeta tasks)")
    check_input(
        options.out.suffix.lower() not in _FIGURE_SUFFIXES,
        f"--out is a CSV file; {options.out} is for the figure",
    )

    from pcmeta.choices.fitting.fit import fit
    from pcmeta.storage.outputs import resolve_output_path
    from pcmeta.storage.runs import Run
    from pcmeta.utils.csv_files import write_csv

    run = Run(options.run, trust_code=options.trust_code) if options.run else None
    inputs = {"the file of trials": options.trials}
    specs = [options.task] if options.task else []
    output_path = resolve_output_path(options.out, inputs, run, specs)
    for suffix in _FIGURE_SUFFIXES:  # raises if a figure would overwrite an input
        resolve_output_path(options.out.with_suffix(suffix), inputs, run, specs)
    with print_deferred_warnings(), open_progress_bar("reading the trials") as update_progress:
        fits = fit(
            options.trials,
            options.task,
            run=run,
            models=flatten_values(options.models) or None,
            bounds=bounds,
            starts=options.starts,
            figure=options.out.with_suffix(""),
            on_progress=lambda fraction: update_progress(fraction, "fitting models"),
            **file_options,
        )
        write_csv(fits, output_path)
    _print_ranking(fits)
    print(f"The fits are in {options.out}, and the figure in {options.out.with_suffix('.png')}")


def _parse_bounds(option: RepeatedOption) -> dict[str, tuple[float, float]]:
    bounds = {}
    for name, text in parse_name_value_pairs("--bounds", option).items():
        try:
            low, high = map(float, text.split(","))
        except ValueError:
            raise PcmetaError(f"--bounds {name}= takes LOW,HIGH, not {text!r}") from None
        bounds[name] = low, high
    return bounds


def _print_ranking(fits: pd.DataFrame) -> None:
    from pcmeta.choices.fitting.ranking import rank_models

    rows = [
        [
            row.model,
            str(row.best_for),
            _format_estimate(row, "bic_above_best", "z.1f"),
            _format_estimate(row, "held_out_per_trial", "z.4f"),
            str(row.at_bound),
        ]
        for _, row in rank_models(fits).iterrows()
    ]
    print_table(_RANKING_HEADER, rows)
    trial_counts = fits.groupby("subject").trials.first()
    print(
        f"Subjects: {len(trial_counts):,}, with {trial_counts.sum():,} trials that were not "
        "missed. Means over subjects, with 95% intervals."
    )
    if (fits.at_bound != "").any():
        print("A parameter at a bound may not be identified; the column at_bound names each one.")


def _format_estimate(row: pd.Series, column: str, format_spec: str) -> str:
    from pcmeta.utils.intervals import Estimate

    estimate = Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])
    return estimate.format_with_interval(format_spec)
