"""`python -m benchmarks.fitting`: `pcmeta.fit` against NumPy loops under `scipy.optimize`."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import pcmeta
from benchmarks import fitting_loop
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import print_table
from pcmeta.config.validation import validate_number

_TRIALS_PER_EPISODE = 100
_PARAMETER_RANGES = {
    "learning_rate": (0.1, 0.9),
    "inverse_temperature": (1, 8),
    "perseveration": (0, 1),
    "model_based_weight": (0, 1),
}


@dataclass(frozen=True)
class FittingBenchmarkOptions:
    """Fit the classic models to simulated subjects on two_step, and time it."""

    subjects: int = 100
    trials: int = 1000
    """The trials of each subject, in episodes of 100."""
    starts: int = 4
    loop_subjects: int = 2
    """The subjects on which the loop is timed, to extrapolate to all. It fits no folds."""
    models: tuple[str, ...] = ()
    """By default, all."""
    json: bool = False


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(FittingBenchmarkOptions, args, "python -m benchmarks.fitting")
    validate_number("loop_subjects", options.loop_subjects, int, 0, options.subjects)
    rng = np.random.default_rng(0)
    true_parameters = {
        name: rng.uniform(*bounds, options.subjects) for name, bounds in _PARAMETER_RANGES.items()
    }
    task = f"two_step:horizon={min(options.trials, _TRIALS_PER_EPISODE)}"
    trials = pcmeta.simulate(
        task, "hybrid", true_parameters, episodes=max(options.trials // _TRIALS_PER_EPISODE, 1)
    )

    def fit_models() -> pd.DataFrame:
        return pcmeta.fit(trials, "two_step", models=options.models or None, starts=options.starts)

    report = {}
    report["first_call"], fits = _time_call(fit_models)
    report["second_call"], _ = _time_call(fit_models)
    if options.loop_subjects:
        sampled_fits = fits[fits.subject.astype(int) < options.loop_subjects]
        report |= _compare_with_loop(trials, sampled_fits, options)
        report["speedup"] = {
            clock: report["loop"][clock] / seconds
            for clock, seconds in report["first_call"].items()
        }
    if options.json:
        print(json.dumps(report))
    else:
        rows = ([name, *(f"{k} {x:.4g}" for k, x in each.items())] for name, each in report.items())
        print_table(["seconds, or as named", "", ""], rows)


def _compare_with_loop(
    trials: pd.DataFrame, fits: pd.DataFrame, options: FittingBenchmarkOptions
) -> dict[str, dict[str, float]]:
    """Repeat `fits` with SciPy. Return the time for all subjects, and the likelihood gains."""
    fits = fits[fits.model.isin(fitting_loop.MODELS)]
    rows = {
        name: fitting_loop.extract_trial_rows(trials[trials.subject == int(name)])
        for name in set(fits.subject)
    }
    seconds, optima = _time_call(
        lambda: [
            fitting_loop.maximize_likelihood(fit.model, rows[fit.subject], options.starts)[1]
            for fit in fits.itertuples()
        ]
    )
    gains = fits.log_likelihood - optima
    scale = options.subjects / options.loop_subjects
    return {
        "loop": {clock: scale * elapsed for clock, elapsed in seconds.items()},
        "log_likelihood_above_scipy": {"min": gains.min(), "max": gains.max()},
    }


def _time_call(function: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    """Return the wall and CPU seconds of `function()`, and its result."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}, result


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
