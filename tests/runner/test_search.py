"""The search algorithm of `tune` on synthetic returns, with no training."""

import json
import math

import numpy as np
import pytest

from pcmeta.config.search import SearchRange, make_default_space
from pcmeta.config.settings import Settings
from pcmeta.runner.tuning.candidates import Candidate
from pcmeta.runner.tuning.search import PRESET_INDEX, Search, get_max_trial_count

BASE_SETTINGS = Settings(learning_rate=0.01, entropy_weight=0.1)
SPACE = {"learning_rate": SearchRange(1e-3, 1), "entropy_weight": SearchRange(0.01, 1)}


def run_search(compute_return, budget=20, search=None):
    """Run a search on `compute_return(settings, fraction, trial)`, and check its accounting."""
    search = search or Search(BASE_SETTINGS, SPACE)
    while stage := search.plan_stage(budget):
        assert len(stage.trials) <= get_max_trial_count(budget)
        expected_cost = search.cost + search.compute_cost(stage)
        returns = [
            compute_return(search.resolve_settings(trial.candidate_index), stage.fraction, trial)
            for trial in stage.trials
        ]
        search.record_stage(stage, returns)
        assert search.cost == expected_cost
    return search


def get_winner_settings(search):
    return search.resolve_settings(search.select_winner())


def score_learning_rate(settings, fraction, trial):
    return -abs(math.log(settings.learning_rate / 0.1))


@pytest.mark.parametrize("budget", [3, 4, 5, 8, 13, 20, 47])
def test_search_spends_exactly_its_budget(budget):
    search = run_search(score_learning_rate, budget)
    assert search.cost == budget
    assert search.candidates[PRESET_INDEX].settings == {
        "learning_rate": 0.01,
        "entropy_weight": 0.1,
    }
    assert search.candidates[PRESET_INDEX].is_complete
    assert sum(candidate.is_stopped for candidate in search.candidates) > len(search.candidates) / 2
    for candidate in search.candidates:
        assert all(low <= candidate.settings[name] <= high for name, (low, high) in SPACE.items())


def test_search_finds_the_optimum_and_more_budget_keeps_the_old_candidates():
    search = run_search(score_learning_rate)
    old_settings = [candidate.settings for candidate in search.candidates]
    old_return = search.candidates[search.select_winner()].mean_return
    assert get_winner_settings(search).learning_rate == pytest.approx(0.1, rel=0.25)

    run_search(score_learning_rate, 30, search)
    assert search.cost == 30 and len(search.candidates) > len(old_settings)
    assert [candidate.settings for candidate in search.candidates][
        : len(old_settings)
    ] == old_settings
    assert search.candidates[search.select_winner()].mean_return >= old_return


def test_high_entropy_wins_although_it_is_worst_at_the_early_rungs():
    def compute_return(settings, fraction, trial):
        return settings.entropy_weight if fraction == 1 else -settings.entropy_weight

    assert get_winner_settings(run_search(compute_return)).entropy_weight > 0.3


def test_preset_wins_against_candidates_that_are_better_only_on_their_first_seed():
    def compute_return(settings, fraction, trial):
        if trial.candidate_index == PRESET_INDEX:
            return 1.0
        return 0.0 if trial.seed_index else 1.1

    assert run_search(compute_return).select_winner() == PRESET_INDEX


@pytest.mark.parametrize("constant", [0.0, math.nan])
def test_preset_wins_ties(constant):
    assert run_search(lambda *args: constant).select_winner() == PRESET_INDEX


def test_diverged_candidates_lose_and_are_saved_as_standard_json():
    def compute_return(settings, fraction, trial):
        return math.nan if settings.learning_rate > 0.05 else settings.learning_rate

    search = run_search(compute_return)
    assert 0.01 < get_winner_settings(search).learning_rate <= 0.05
    text = json.dumps([candidate.to_dict() for candidate in search.candidates], allow_nan=False)
    restored = [Candidate.from_dict(saved) for saved in json.loads(text)]
    np.testing.assert_equal(list(map(vars, restored)), list(map(vars, search.candidates)))


def test_narrow_range_that_excludes_the_preset_keeps_distinct_values():
    search = Search(BASE_SETTINGS, {"square_decay": SearchRange(0.9991, 0.9999)})
    _, *sampled = run_search(lambda settings, *_: settings.square_decay, search=search).candidates
    values = {candidate.settings["square_decay"] for candidate in sampled}
    assert len(values) > 16 and 0.9991 <= min(values) < max(values) <= 0.9999


def test_default_space_has_valid_ranges_and_omits_settings_that_are_off():
    space = make_default_space(Settings(final_entropy=1, entropy_weight=0))
    assert space["final_entropy"].high == 1
    assert not {"entropy_weight", "first_penalty"} & space.keys()
    assert make_default_space(Settings(first_penalty=0))["first_penalty"] == (0, 1)
