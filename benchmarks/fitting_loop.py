"""The classic models on `two_step` as plain NumPy loops, fitted with SciPy.

Nothing here is shared with pcmeta, so the tests use it as an independent check. Each
`score_*` function returns the log-probability of every recorded choice under one model.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import scipy.optimize

COMMON = 0.8  # the probability of the common transition
REWARD = 0.9  # the probability of a reward in the good stage
SWITCH = 0.025  # the probability that the good stage changes after a trial
TRANSITIONS = np.array([[COMMON, 1 - COMMON], [1 - COMMON, COMMON]])  # (action, stage)

# Each trial's (index in its episode, action, reward, stage).
TrialRows = list[tuple[int, int, float, int]]


def extract_trial_rows(trials: pd.DataFrame) -> TrialRows:
    """Return the rows of one subject's table `trials`."""
    columns = trials[["trial", "action", "reward", "observation"]]
    return list(columns.itertuples(index=False, name=None))


def log_softmax(logits: np.ndarray, action: int) -> float:
    """Return the log-probability of `action` under two `logits`."""
    return logits[action] - np.logaddexp(logits[0], logits[1])


def score_chance(rows: TrialRows) -> np.ndarray:
    """Score `rows` under uniformly random choice."""
    return np.full(len(rows), np.log(0.5))


def score_win_stay_lose_shift(rows: TrialRows, lapse: float) -> np.ndarray:
    """Score `rows` under win-stay, lose-shift, with random choice at the rate `lapse`."""
    probabilities, preferred = np.empty(len(rows)), 0
    for i, (trial, action, reward, _) in enumerate(rows):
        probability = 1 - lapse / 2 if action == preferred else lapse / 2
        probabilities[i] = 0.5 if trial == 0 else probability
        preferred = action if reward else 1 - action
    return np.log(probabilities)


def score_q_learning(
    rows: TrialRows, learning_rate: float, inverse_temperature: float, perseveration: float = 0
) -> np.ndarray:
    """Score `rows` under softmax Q-learning."""
    log_probs = np.empty(len(rows))
    for i, (trial, action, reward, _) in enumerate(rows):
        if trial == 0:
            q, previous = np.full(2, 0.5), None
        logits = inverse_temperature * q
        if previous is not None:
            logits[previous] += perseveration
        log_probs[i] = log_softmax(logits, action)
        q[action] += learning_rate * (reward - q[action])
        previous = action
    return log_probs


def score_hybrid(
    rows: TrialRows,
    learning_rate: float,
    inverse_temperature: float,
    perseveration: float,
    model_based_weight: float,
) -> np.ndarray:
    """Score `rows` under a mixture of model-based values and Q-learning's."""
    log_probs, weight = np.empty(len(rows)), model_based_weight
    for i, (trial, action, reward, stage) in enumerate(rows):
        if trial == 0:
            q, v, previous = np.full(2, 0.5), np.full(2, 0.5), None
        logits = inverse_temperature * (weight * TRANSITIONS @ v + (1 - weight) * q)
        if previous is not None:
            logits[previous] += perseveration
        log_probs[i] = log_softmax(logits, action)
        q[action] += learning_rate * (reward - q[action])
        v[stage] += learning_rate * (reward - v[stage])
        previous = action
    return log_probs


def score_bayes_rewards(rows: TrialRows, inverse_temperature: float) -> np.ndarray:
    """Score `rows` under a softmax of the exact belief's expected rewards."""
    log_probs = np.empty(len(rows))
    reward_rates = np.array([[REWARD, 1 - REWARD], [1 - REWARD, REWARD]])  # (stage, good stage)
    for i, (trial, action, reward, stage) in enumerate(rows):
        if trial == 0:
            belief = np.full(2, 0.5)
        log_probs[i] = log_softmax(
            inverse_temperature * (TRANSITIONS @ reward_rates @ belief), action
        )
        belief = belief * (reward_rates[stage] if reward else 1 - reward_rates[stage])
        belief = ((1 - SWITCH) * belief + SWITCH * belief[::-1]) / belief.sum()
    return log_probs


_Q_LEARNING = {"learning_rate": (0, 1), "inverse_temperature": (0, 1000)}
_PERSEVERATION = _Q_LEARNING | {"perseveration": (-10, 10)}
# Each model's scoring function, and its parameters' bounds.
MODELS: dict[str, tuple[Callable[..., np.ndarray], dict]] = {
    "chance": (score_chance, {}),
    "win_stay_lose_shift": (score_win_stay_lose_shift, {"lapse": (1e-4, 1)}),
    "q_learning": (score_q_learning, _Q_LEARNING),
    "q_learning_perseveration": (score_q_learning, _PERSEVERATION),
    "hybrid": (score_hybrid, _PERSEVERATION | {"model_based_weight": (0, 1)}),
    "bayes_rewards": (score_bayes_rewards, {"inverse_temperature": (0, 1000)}),
}


def maximize_likelihood(
    model: str, rows: TrialRows, start_count: int, included_trials: np.ndarray | slice = slice(None)
) -> tuple[np.ndarray, float]:
    """Return `model`'s best parameters on `included_trials` of `rows`, and their log-likelihood."""
    function, bounds = MODELS[model]
    if not bounds:
        return np.zeros(0), function(rows)[included_trials].sum()
    low, high = np.transpose(list(bounds.values()))
    start_range = np.maximum(low, -1), np.where(high > 10, 10, 1)
    results = [
        scipy.optimize.minimize(
            lambda values: -function(rows, *values)[included_trials].sum(),
            start,
            method="L-BFGS-B",
            bounds=list(bounds.values()),
        )
        for start in np.random.default_rng(0).uniform(*start_range, (start_count, len(bounds)))
    ]
    best = min(results, key=lambda result: result.fun)
    return best.x, -best.fun
