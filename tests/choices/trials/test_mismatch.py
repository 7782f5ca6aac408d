"""Trials that contradict their task are rejected, and those of an approximate task are not."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.table_schema import TableSchema


def load_recording(trials, spec, observations=None, rewards=None, **options):
    schema = TableSchema.from_arguments(observations=observations, rewards=rewards)
    return Recording.from_source(trials, pcmeta.make_task(spec), schema, **options)


def make_label_grid(**sizes):
    index = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes))
    return index.to_frame(index=False)


def make_gaussian_trials(mean=0, prior=10, noise=10**0.5, episodes=20, seed=0):
    """Simulate three subjects who repeat an arm if its rounded reward is above `mean`."""
    rng, trials = (
        np.random.default_rng(seed),
        make_label_grid(subject=3, episode=episodes, trial=10),
    )
    means = rng.normal(mean, prior, (3 * episodes, 2))
    actions, rewards = [rng.integers(2, size=len(means))], []
    for _ in range(10):
        rewards.append(rng.normal(means[range(len(means)), actions[-1]], noise).round())
        actions.append(actions[-1] ^ (rewards[-1] <= mean))
    return trials.assign(action=np.ravel(actions[:-1], "F"), reward=np.ravel(rewards, "F"))


def make_two_step_trials(common=0.8, reward_probability=0.9, seed=0):
    """Simulate three subjects who choose at random."""
    rng, trials = np.random.default_rng(seed), make_label_grid(subject=3, trial=200)
    action, is_rare, is_switch, is_error = (
        rng.random((4, 600)) < np.c_[[0.5, 1 - common, 0.025, 1 - reward_probability]]
    )
    stage, good_stage = action ^ is_rare, is_switch.cumsum() % 2
    columns = {"action": action, "observation": stage, "reward": (stage == good_stage) ^ is_error}
    return trials.assign(**columns).astype(int)


@pytest.mark.parametrize("seed", range(5))
def test_trials_of_the_task_or_of_a_similar_one_are_accepted(seed):
    for spec, trials in [
        ("gaussian", make_gaussian_trials(seed=seed)),
        ("gaussian", make_gaussian_trials(episodes=1, seed=seed)),
        ("gaussian", make_gaussian_trials(mean=3, prior=15, noise=5, seed=seed)),
        ("two_step", make_two_step_trials(seed=seed)),
        ("two_step", make_two_step_trials(common=0.7, reward_probability=0.7, seed=seed)),
    ]:
        assert len(load_recording(trials, spec).trials.reward) == len(trials)


@pytest.mark.parametrize(
    "true_options", [{"mean": 50}, {"mean": -40, "prior": 100, "noise": 20}, {"noise": 15}]
)
def test_gaussian_rewards_are_rejected_with_options_that_match_them(true_options):
    trials = make_gaussian_trials(**true_options)
    with pytest.raises(PcmetaError, match=r"contradict gaussian.*near gaussian:") as error:
        load_recording(trials, "gaussian")
    spec = str(error.value).split("near ")[1].split(". ")[0]
    env = load_recording(trials, spec).task.env
    assert {name: getattr(env, name) for name in true_options} == pytest.approx(
        true_options, rel=0.5
    )


def test_offset_in_rewards_and_mean_changes_no_fit():
    models = ["win_stay_lose_shift", "bayes_values"]
    trials = make_gaussian_trials(episodes=5)
    shifted = trials.assign(reward=trials.reward + 50)
    with pytest.raises(PcmetaError, match="rules out mean=0"):
        pcmeta.fit(shifted, "gaussian", models=models)
    fits = pcmeta.fit(shifted, "gaussian:mean=50", models=models)
    pd.testing.assert_frame_equal(fits, pcmeta.fit(trials, "gaussian", models=models))
    assert pcmeta.rank_models(fits).best_for.tolist() == [3, 0]


def test_swapped_stage_codes_are_rejected_with_the_codes_that_agree():
    trials = make_two_step_trials()
    trials["observation"] = 3 - trials.observation
    with pytest.raises(PcmetaError, match=r"common=0\.8; .* --observations 3 2 would give [78]\d%"):
        pcmeta.fit(trials, "two_step", observations=[2, 3], models="chance")
    assert load_recording(trials, "two_step", [3, 2]).trials.observation.max() == 1
    assert load_recording(trials, "two_step", [2, 3], allow_mismatch=True).is_answered.all()


def test_reversed_reward_codes_are_rejected():
    trials = make_gaussian_trials()
    trials["reward"] = np.where(trials.reward > 0, "water", "dry")
    assert load_recording(trials, "bernoulli", rewards=["dry", "water"]).is_answered.all()
    with pytest.raises(PcmetaError, match=r"0% of rewarded .* 100% .* --rewards dry water"):
        load_recording(trials, "bernoulli", rewards=["water", "dry"])


def test_error_names_the_subject_with_swapped_stages():
    trials = make_two_step_trials()
    trials["observation"] ^= trials.subject == 1
    with pytest.raises(PcmetaError, match=r"1 of 3 subjects .* subject '1', .* swapped"):
        load_recording(trials, "two_step")


def test_other_transition_and_reward_probabilities_are_rejected():
    with pytest.raises(PcmetaError, match=r"near two_step:common=0\.[45]"):
        load_recording(make_two_step_trials(common=0.5), "two_step")
    with pytest.raises(PcmetaError, match=r"predicts the rewards worse .*\(p, switch, common\)"):
        load_recording(make_two_step_trials().assign(reward=1), "two_step")


def test_swapped_observations_of_a_finite_pomdp_are_rejected():
    """The tiger is heard twice on the left, and the right door gives the reward."""
    trials = make_label_grid(episode=20, trial=3)
    trials[["action", "reward", "observation"]] = [[0, -1, 0], [0, -1, 0], [2, 10, 2]] * 20
    trials.loc[30:, ["action", "observation"]] = [[0, 1], [0, 1], [1, 2]] * 10
    assert load_recording(trials, "tiger", [0, 1, 2]).is_answered.all()
    with pytest.raises(PcmetaError, match=r"predicts the rewards worse .* --observations"):
        load_recording(trials, "tiger", [1, 0, 2])


def test_continuous_rewards_in_other_units_are_rejected():
    trials = make_label_grid(episode=30, trial=1).assign(action=0.0, observation=0.0, reward=-1.0)
    assert load_recording(trials, "cart:horizon=2").is_answered.all()
    with pytest.raises(PcmetaError, match=r"mean reward is -100, but its expectation .* is -1"):
        load_recording(trials.assign(reward=-100), "cart:horizon=2")
