"""Compute the data of a fit's figure: the ranking, an example session and stay probabilities."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from pcmeta.choices.fitting.ranking import BIC_TIE_TOLERANCE, compute_subject_metrics, rank_models
from pcmeta.choices.trials.belief_filter import get_belief_view
from pcmeta.choices.trials.recording import Recording
from pcmeta.envs.switching import TwoStep
from pcmeta.plotting.fits import ExampleSession, FitOverview

_ActionProbabilities = Float[np.ndarray, "trials actions"]

_MAX_PLOTTED_MODELS = 3
_MAX_PLOTTED_TRIALS = 150


def build_figure_data(
    recording: Recording,
    fits: pd.DataFrame,
    policy_fns: Mapping[str, Callable[[], _ActionProbabilities]],
) -> FitOverview:
    """Compute the data that `draw_fits` draws.

    Args:
        recording: The trials.
        fits: The result of `fit`.
        policy_fns: For each model, a function that computes its fitted policy on every trial. It
            is called only for the best few models that do not tie with a better one.
    """
    ranking = rank_models(fits)
    is_distinct = ranking.bic_above_best.diff().fillna(np.inf) > BIC_TIE_TOLERANCE
    plotted_models = ranking.model[is_distinct][:_MAX_PLOTTED_MODELS]
    policies = {name: policy_fns[name]() for name in plotted_models}
    return FitOverview(
        ranking,
        compute_subject_metrics(fits),
        _select_example_session(recording, policies),
        _compute_stay_probabilities(recording, policies),
    )


def _compute_stay_probabilities(
    recording: Recording, policies: Mapping[str, _ActionProbabilities]
) -> pd.DataFrame | None:
    """Compute the probability of repeating an action, by the previous outcome and by subject.

    The column `subjects` has the observed frequencies, and each other column a model's mean
    probability on the same trials. The result is None unless the rewards are binary and some
    episode has two trials.
    """
    trials, env = recording.trials, recording.task.env
    rows = np.flatnonzero(trials.episodes.step > 0)
    if not env.binary_rewards or not rows.size:
        return None
    previous_rows = trials.episodes.previous_row[rows]
    previous_actions = trials.action[previous_rows]
    outcome = pd.Series(np.where(trials.reward[previous_rows] > 0.5, "rewarded", "unrewarded"))
    if isinstance(env, TwoStep):
        stages = trials.observation[previous_rows]
        is_common = env.source_probabilities[previous_actions, stages] >= 0.5
        outcome += np.where(is_common, ", common", ", rare")
    observed = trials.action[rows] == previous_actions
    predicted = [policy[rows, previous_actions] for policy in policies.values()]
    stays = np.column_stack([observed, *predicted]).astype(float)
    table = pd.DataFrame(stays, columns=["subjects", *policies])
    return table.groupby([outcome, recording.subjects.indices[rows]]).mean()


def _select_example_session(
    recording: Recording, policies: Mapping[str, _ActionProbabilities]
) -> ExampleSession:
    """Return the first trials of the longest episode, or of the first such episode."""
    trials, episodes = recording.trials, recording.trials.episodes
    rows = np.flatnonzero(episodes.episode_index == np.bincount(episodes.episode_index).argmax())
    rows = rows[np.argsort(episodes.step[rows])][:_MAX_PLOTTED_TRIALS]
    roles = [role for role in ("subject", "episode") if role in episodes.labels]
    has_beliefs = "belief" in recording.bayes_outputs
    return ExampleSession(
        name=", ".join(f"{role} {episodes.labels[role][rows[0]]}" for role in roles),
        trial=recording.episodes.step[recording.is_answered][rows] + 1,
        action=trials.action[rows],
        reward=trials.reward[rows],
        belief=recording.bayes_outputs["belief"][rows] if has_beliefs else None,
        belief_labels=_get_belief_labels(recording) if has_beliefs else (),
        policies={name: policy[rows] for name, policy in policies.items()},
    )


def _get_belief_labels(recording: Recording) -> tuple[str, ...]:
    view = get_belief_view(recording.task, recording.filter_task.bayes)
    belief_size = recording.bayes_outputs["belief"].shape[1]
    return view.labels or tuple(f"belief_{index}" for index in range(belief_size))
