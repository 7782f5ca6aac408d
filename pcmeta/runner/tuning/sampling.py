"""Sampling of new candidates with Optuna: a Sobol sequence first, and TPE once there are results.

No Optuna study is kept. Each call rebuilds one from the candidates, so a resumed search samples
what an uninterrupted one would.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from pcmeta.config.search import SearchRange, SearchSpace
from pcmeta.runner.tuning.candidates import Candidate, to_objective

_SIGNIFICANT_DIGITS = 3


def sample_settings(
    space: SearchSpace, candidates: Sequence[Candidate], count: int
) -> list[dict[str, float]]:
    """Sample the settings of new candidates.

    Args:
        space: The ranges to sample from.
        candidates: The earlier candidates, each of which is complete or stopped.
        count: The number of new candidates.

    Returns:
        The value of each setting in `space`, for each new candidate.
    """
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(*bounds, log=bounds.is_logarithmic)
        for name, bounds in space.items()
    }
    with _silence_optuna():
        sampler: optuna.samplers.BaseSampler
        if candidates:
            sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=len(candidates))
        else:
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=0)
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for candidate in candidates:
            if _is_in_space(candidate.settings, space):  # the preset may be outside it
                study.add_trial(_convert_to_trial(candidate, distributions))
        samples = [study.ask(distributions).params for _ in range(count)]
    return [{name: _round_value(sample[name], space[name]) for name in space} for sample in samples]


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    """Suppress Optuna's log and its warnings about experimental classes, within this context."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _is_in_space(settings: Mapping[str, float], space: SearchSpace) -> bool:
    return all(low <= settings[name] <= high for name, (low, high) in space.items())


def _convert_to_trial(
    candidate: Candidate, distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    """Return `candidate` as a trial. TPE ranks pruned trials by their last step, then its value."""
    is_complete = candidate.is_complete
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
        value=to_objective(candidate.mean_return) if is_complete else None,
        intermediate_values=dict(enumerate(map(to_objective, candidate.rung_returns))),
        params=candidate.settings,
        distributions=distributions,
    )


def _round_value(value: float, bounds: SearchRange) -> float:
    """Round `value` to a few digits of itself or of the width of `bounds`, whichever is finer."""
    digits = _SIGNIFICANT_DIGITS
    while abs(float(f"{value:.{digits}g}") - value) > (bounds.high - bounds.low) / 1000:
        digits += 1
    return min(max(float(f"{value:.{digits}g}"), bounds.low), bounds.high)
