"""Model recovery and parameter recovery of the choice models, on simulated subjects.

No network is trained. Each subject's parameters are drawn uniformly from `PARAMETER_RANGES`.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import pcmeta
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.compilation_cache import enable_compilation_cache
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import print_dataframe


class TaskDesign(NamedTuple):
    """The trials per episode of a task, and the scale of its rewards relative to 0/1 rewards."""

    horizon: int
    reward_scale: float


TASKS = {
    "reversal": TaskDesign(horizon=100, reward_scale=1),
    "two_step": TaskDesign(horizon=100, reward_scale=1),
    "gaussian": TaskDesign(horizon=10, reward_scale=10),
}
PARAMETER_RANGES = {
    "lapse": (0.05, 0.6),
    "learning_rate": (0.1, 0.9),
    "inverse_temperature": (1, 10),
    "perseveration": (0.5, 2),
    "model_based_weight": (0.2, 1),
}
_Q_LEARNING_PARAMETERS = ("learning_rate", "inverse_temperature")
# The parameters of each model.
MODELS = {
    "chance": (),
    "win_stay_lose_shift": ("lapse",),
    "q_learning": _Q_LEARNING_PARAMETERS,
    "q_learning_perseveration": (*_Q_LEARNING_PARAMETERS, "perseveration"),
    "hybrid": (*_Q_LEARNING_PARAMETERS, "perseveration", "model_based_weight"),
    "bayes_rewards": ("inverse_temperature",),
    "bayes_values": ("inverse_temperature",),
}
# These models are used on one task only. On the others a greedy policy is optimal, so
# `bayes_values` equals `bayes_rewards`.
ONLY_TASK_BY_MODEL = {"hybrid": "two_step", "bayes_values": "gaussian"}


@dataclass(frozen=True)
class RecoveryOptions:
    """Simulate subjects from each model, fit every model to them, and write the recovery tables."""

    out: Path = Path("runs/recovery")
    """The output directory, for subjects.csv, confusion.csv and parameters.csv."""
    subjects: int = 100
    """The number of simulated subjects for each task and model."""
    trials: int = 500
    """The number of trials for each subject."""
    seed: int = 0
    """The random seed of the parameters and the simulations."""


class SimulatedSubjects(NamedTuple):
    """Simulated subjects of one task.

    Attributes:
        ground_truth: Each subject's parameters, and its model in the column `true`.
        trials: Their trials, as `pcmeta.fit` reads them.
    """

    ground_truth: pd.DataFrame
    trials: pd.DataFrame


def run_command(args: Sequence[str]) -> None:
    """Run the study with the command-line arguments `args`."""
    options = parse_options(RecoveryOptions, args, "python -m experiments.recovery")
    enable_compilation_cache()
    options.out.mkdir(parents=True, exist_ok=True)
    subjects, confusion, parameters = {}, {}, {}
    for task in TASKS:
        models = [model for model in MODELS if ONLY_TASK_BY_MODEL.get(model, task) == task]
        simulated = simulate_subjects(task, models, options)
        fits = pcmeta.fit(simulated.trials, task, models=models)
        subjects[task] = join_fit_results(simulated.ground_truth, fits)
        confusion[task] = compute_confusion_matrix(subjects[task])
        parameters[task] = compute_parameter_recovery(subjects[task])
        print(f"{task}: confusion matrix of true models (rows) and best-fitting models (columns)")
        _print_rounded_table(confusion[task])
        print(f"{task}: correlations of true and fitted parameters")
        _print_rounded_table(parameters[task])
    results = {"subjects": subjects, "confusion": confusion, "parameters": parameters}
    for name, tables_by_task in results.items():
        pd.concat(tables_by_task, names=["task"]).to_csv(options.out / f"{name}.csv")
    print(f"The tables are in {options.out}")


def simulate_subjects(
    task: str, models: Sequence[str], options: RecoveryOptions
) -> SimulatedSubjects:
    """Simulate `options.subjects` subjects on `task` from each of `models`."""
    horizon, reward_scale = TASKS[task]
    rng = np.random.default_rng(options.seed)
    ground_truths, trial_tables = [], []
    for model in models:
        parameters = {
            name: rng.uniform(*PARAMETER_RANGES[name], options.subjects) for name in MODELS[model]
        }
        if "inverse_temperature" in parameters:
            parameters["inverse_temperature"] /= reward_scale
        trials = pcmeta.simulate(
            f"{task}:horizon={horizon}",
            model,
            parameters,
            subjects=options.subjects,
            episodes=max(options.trials // horizon, 1),
            seed=rng.integers(2**31),
        )
        trials = trials.assign(subject=f"{model} " + trials.subject.astype(str))
        trial_tables.append(trials)
        ground_truths.append(pd.DataFrame(parameters | {"true": model}, trials.subject.unique()))
    return SimulatedSubjects(pd.concat(ground_truths), pd.concat(trial_tables))


def join_fit_results(ground_truth: pd.DataFrame, fits: pd.DataFrame) -> pd.DataFrame:
    """Join the results of `pcmeta.fit` to the subjects' ground truth.

    Args:
        ground_truth: Each subject's true model and parameters, indexed by subject.
        fits: One row for each subject and model.

    Returns:
        `ground_truth`, with the true model's fitted parameters in the columns `fitted_*`, and the
        model with the lowest BIC in the column `winner`.
    """
    best_models = fits.loc[fits.groupby("subject").bic.idxmin()].set_index("subject").model
    true_model_fits = fits[fits.model == fits.subject.map(ground_truth.true)].set_index("subject")
    fitted = true_model_fits.filter([*PARAMETER_RANGES, "at_bound"]).add_prefix("fitted_")
    return ground_truth.join(fitted).assign(winner=best_models).rename_axis("subject")


def compute_confusion_matrix(subjects: pd.DataFrame) -> pd.DataFrame:
    """Compute, for each true model, the fraction of its `subjects` that each model fits best."""
    models = pd.Index(subjects.true.unique(), name="true")
    fractions = pd.crosstab(subjects.true, subjects.winner, normalize="index")
    return fractions.reindex(index=models, columns=list(models), fill_value=0.0)


def compute_parameter_recovery(subjects: pd.DataFrame) -> pd.DataFrame:
    """Correlate true and fitted parameters, over all of a model's subjects.

    Args:
        subjects: A result of `join_fit_results`.

    Returns:
        One row for each model and parameter. `at_bound` counts the subjects with any fitted
        parameter at a bound, and `pearson_without_them` excludes those.
    """
    rows = {}
    for model, model_subjects in subjects.groupby("true", sort=False):
        is_at_bound = model_subjects.fitted_at_bound != ""
        for name in MODELS[model]:
            true_values, fitted_values = model_subjects[name], model_subjects[f"fitted_{name}"]
            rows[model, name] = {
                "pearson": true_values.corr(fitted_values),
                "spearman": true_values.corr(fitted_values, method="spearman"),
                "at_bound": is_at_bound.sum(),
                "pearson_without_them": true_values.corr(fitted_values[~is_at_bound]),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["true", "parameter"])


def _print_rounded_table(table: pd.DataFrame) -> None:
    print_dataframe(table.round(2).reset_index().map(str))


if __name__ == "__main__":
    run_with_error_handling(run_command, sys.argv[1:])
