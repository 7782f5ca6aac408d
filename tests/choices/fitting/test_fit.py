"""`fit`, compared with plain NumPy loops and SciPy's optimizers.

Most tables here have 129 to 256 trials, so that they share their compiled programs.
"""

import functools
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import distrax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special

import pcmeta
from benchmarks import fitting as fitting_benchmark
from benchmarks import fitting_loop
from experiments import recovery
from pcmeta import Model, PcmetaError
from pcmeta.choices.fitting import fit as fit_module
from pcmeta.choices.fitting.model_agents import QLearningAgent
from pcmeta.plotting.fits import check_figure_paths, draw_fits
from pcmeta.pomdp import planning
from tests.choices.helpers import TIGER_RUN_PATH

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")

TRUE_PARAMETERS = {
    "learning_rate": [0.6, 0.3],
    "inverse_temperature": [4, 2],
    "perseveration": 0.5,
    "model_based_weight": [0.8, 0.3],
}
SMALL_SIZE_OPTIONS = ["--subjects", "2", "--trials", "100"]


@pytest.fixture(scope="module")
def trials():
    """Two subjects, with 120 trials and with 80."""
    simulated = pcmeta.simulate("two_step:horizon=40", "hybrid", TRUE_PARAMETERS, episodes=3)
    return simulated.query("subject == 0 or episode < 2")


@pytest.fixture(scope="module")
def fits(trials):
    return pcmeta.fit(trials, "two_step")


@pytest.fixture
def documented_command(trials, tmp_path, monkeypatch):
    """The arguments of the command in docs/fitting.md, with its input file in place."""
    monkeypatch.chdir(tmp_path)
    columns = {
        "subjID": "=$m_" + trials.subject.astype(str) + "$",
        "block": trials.episode,
        "choice": trials.action + 1,
        "outcome": 2 * trials.reward - 1,
        "stage": trials.observation + 1,
    }
    pd.DataFrame(columns).to_csv("lab.tsv", sep="\t", index=False)
    page = (Path(__file__).parents[3] / "docs" / "fitting.md").read_text("utf-8")
    command = re.search(r"^pcmeta (fit lab.*?)```", page, re.MULTILINE | re.DOTALL)[1]
    return shlex.split(command.replace("\\", ""))


def extract_subject_rows(trials, subject):
    return fitting_loop.extract_trial_rows(trials[trials.subject == int(subject)])


@pytest.mark.parametrize("model", fitting_loop.MODELS)
def test_likelihood_matches_a_loop_and_optimum_matches_scipy(trials, fits, model):
    score_trials, bounds = fitting_loop.MODELS[model]
    for _, fit in fits[fits.model == model].iterrows():
        rows = extract_subject_rows(trials, fit.subject)
        loop_log_likelihood = score_trials(rows, *fit[list(bounds)]).sum()
        _, scipy_maximum = fitting_loop.maximize_likelihood(model, rows, start_count=2)
        assert fit.log_likelihood == pytest.approx(loop_log_likelihood, abs=1e-9)
        assert fit.log_likelihood > scipy_maximum - 1e-6
        assert fit.bic == pytest.approx(len(bounds) * np.log(len(rows)) - 2 * fit.log_likelihood)
        assert all(low <= fit[name] <= high for name, (low, high) in bounds.items())


def test_held_out_fold_is_scored_at_the_optimum_of_the_other(trials, fits):
    for fit in fits[fits.model == "bayes_rewards"].itertuples():
        rows, expected = extract_subject_rows(trials, fit.subject), 0
        is_first_fold = np.arange(len(rows)) // 10 % 2 == 0
        for is_held_out in (is_first_fold, ~is_first_fold):
            parameters, _ = fitting_loop.maximize_likelihood(fit.model, rows, 1, ~is_held_out)
            expected += fitting_loop.score_bayes_rewards(rows, *parameters)[is_held_out].sum()
        assert fit.held_out_log_likelihood == pytest.approx(expected, abs=1e-3)


def test_missed_trials_and_row_order_do_not_change_the_fit(trials, fits):
    missed = trials.sample(20, random_state=0).assign(action=np.nan, reward=np.nan, late=1)
    with_missed = pd.concat([trials.assign(late=0), missed, missed[:1].assign(subject=9)])
    with_missed = with_missed.sort_values(["episode", "trial", "late"], ignore_index=True)
    with_missed["trial"] = with_missed.groupby(["subject", "episode"]).cumcount()
    with pytest.warns(UserWarning, match="missed every trial, and are excluded: 9"):
        result = pcmeta.fit(with_missed, "two_step", models=["q_learning", "bayes_values"])
    expected = fits[fits.model.isin(result.model)].reset_index(drop=True)
    pd.testing.assert_frame_equal(result, expected[result.columns])


def test_documented_command_writes_the_fits_and_their_figure(
    trials, fits, documented_command, run_cli, get_cli_error, monkeypatch
):
    figure_data = []

    def record_and_draw(data, path):
        figure_data.append(data)
        draw_fits(data, path)

    monkeypatch.setattr(fit_module, "draw_fits", record_and_draw)
    stdout = run_cli(*documented_command, "--models", "chance", "q_learning")
    assert stdout.index("q_learning") < stdout.index("chance") and "200 trials" in stdout
    result = pd.read_csv("fit.csv").query("model == 'q_learning'")
    assert result.subject.tolist() == ["'=$m_0$", "'=$m_1$"] and Path("fit.png").exists()
    np.testing.assert_allclose(result.bic, fits.query("model == 'q_learning'").bic)

    session = figure_data[0].session
    parameters = result.iloc[0][["learning_rate", "inverse_temperature"]]
    session_rows = fitting_loop.extract_trial_rows(trials[:40])
    expected = np.exp(fitting_loop.score_q_learning(session_rows, *parameters))
    np.testing.assert_allclose(session.policies["q_learning"][range(40), session.action], expected)

    subject = trials.query("subject == 0")
    is_stay = subject.action == subject.action.shift(-1)
    is_rare_win = (subject.reward == 1) & (subject.action != subject.observation)
    expected = is_stay[is_rare_win & (subject.trial < 39)].mean()
    stay_probabilities = figure_data[0].stay_probabilities
    assert stay_probabilities.loc["rewarded, rare", 0].subjects == pytest.approx(expected)

    # A figure of `fit` may be replaced. Any other file may not, even if it embeds such a figure.
    check_figure_paths(Path("fit"))
    embedding_pdf = b"%PDF-1.5\n" + Path("fit.pdf").read_bytes()
    for name, content in [("smith.pdf", embedding_pdf), ("jones.png", b"\x89PNG")]:
        Path(name).write_bytes(content)
        output_path = Path(name).with_suffix(".csv")
        assert f"would replace {name}" in get_cli_error(*documented_command, "--out", output_path)
        assert Path(name).read_bytes() == content and not output_path.exists()


def test_command_rejects_invalid_options(documented_command, get_cli_error):
    assert "takes LOW,HIGH" in get_cli_error(*documented_command, "--bounds", "lapse=1")
    Path("lab.tsv").rename("lab.pdf")
    get_error = functools.partial(get_cli_error, "fit", "lab.pdf", "--task=tiger")
    assert "is the file of trials" in get_error("--out=lab.csv")
    assert "is for the figure" in get_error("--out=fit.png")


def test_network_model_averages_tempered_policies_with_lapses(tiger_run):
    true_parameters = {"inverse_temperature": 0.5, "lapse": 0.2}
    trials = pcmeta.simulate(None, "rl2", true_parameters, episodes=100, run=tiger_run)
    (fit,) = pcmeta.fit(trials, "tiger", run=tiger_run, models="rl2").itertuples()
    replays = [pcmeta.replay(tiger_run, trials, seed=seed) for seed in tiger_run.seeds]
    logits = np.log(np.array([table.filter(like="rl2_p") for table in replays], float))
    policy = scipy.special.softmax(fit.inverse_temperature * logits, -1).mean(0)
    likelihoods = (1 - fit.lapse) * policy[range(len(trials)), trials.action] + fit.lapse / 3
    assert fit.log_likelihood == pytest.approx(np.log(likelihoods).sum(), abs=1e-3)


class BiasedChoiceAgent(NamedTuple):
    """Chooses action 0 with probability `bias`. Its initial state has another dtype than later."""

    bias: float

    def initial_state(self, observation):
        return 0

    def update(self, total_reward, experience):
        return total_reward + experience.reward

    def policy(self, total_reward):
        return distrax.Categorical(probs=jnp.array([self.bias, 1 - self.bias]))


def test_custom_model_matches_closed_form_and_respects_bounds(trials):
    model = Model("biased", BiasedChoiceAgent, {"bias": (0, 1)})
    frequencies = 1 - trials.groupby("subject").action.mean()
    result = pcmeta.fit(trials, "two_step", models=model)
    np.testing.assert_allclose(result.bias, frequencies, atol=1e-5)
    bounded = pcmeta.fit(trials, "two_step", models=[model], bounds={"bias": (0.001, 0.01)})
    assert bounded.bias.tolist() == [0.01, 0.01]
    assert bounded.at_bound.tolist() == ["bias", "bias"]
    assert pcmeta.rank_models(bounded).at_bound.tolist() == [2]


def test_default_bounds_do_not_bias_a_slow_learner():
    """The expected value is the optimum of a NumPy loop with no upper bound on β."""
    true_parameters = {"learning_rate": 0.03, "inverse_temperature": 60}
    bounds = {"learning_rate": (0, 1), "inverse_temperature": (0, 100)}
    model = Model("slow", functools.partial(QLearningAgent, np.full(2, 0.5)), bounds)
    trials = pcmeta.simulate("two_step", model, true_parameters, episodes=2)
    fit = pcmeta.fit(trials, "two_step", models="q_learning").iloc[0]
    rows = fitting_loop.extract_trial_rows(trials)
    expected = scipy.optimize.minimize(
        lambda log_parameters: -fitting_loop.score_q_learning(rows, *np.exp(log_parameters)).sum(),
        np.log([0.03, 60]),
    )
    np.testing.assert_allclose(fit[list(true_parameters)].tolist(), np.exp(expected.x), rtol=1e-3)
    assert fit.inverse_temperature > 30 and fit.at_bound == ""


def test_saturating_likelihood_is_reported_at_its_bound():
    episodes = np.repeat(range(13), 10)
    trials = pd.DataFrame({"episode": episodes, "action": 0, "observation": 0, "reward": 1})
    fits = pcmeta.fit(trials, "two_step", models="bayes_rewards", allow_mismatch=True)
    assert fits.inverse_temperature.tolist() == [1000]
    assert fits.at_bound.tolist() == ["inverse_temperature"]


def test_plan_limit_applies_only_to_a_model_that_needs_a_plan(monkeypatch):
    rng = np.random.default_rng(0)
    trials = pd.DataFrame({"action": rng.integers(2, size=101), "reward": rng.normal(0, 3, 101)})
    assert pcmeta.fit(trials, "gaussian", models="bayes_rewards").trials.tolist() == [101]
    with pytest.raises(PcmetaError, match=r"bayes_values cannot be fitted: .* at most 100"):
        pcmeta.fit(trials, "gaussian", models="bayes_values")
    monkeypatch.setattr(planning, "MAX_PLAN_SIZE", 1000)
    trials["reward"] = rng.integers(2, size=101)
    assert pcmeta.fit(trials, "dynamic", models="chance").trials.tolist() == [101]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": None}, "neither task nor run is given"),
        ({"task": "cart"}, "two or more discrete actions"),
        ({"task": "reversal", "models": "hybrid"}, "no model 'hybrid' for reversal; choose from"),
        ({"models": ["all", "chance"]}, "two models are called chance"),
        ({"run": TIGER_RUN_PATH}, "has no task compatible with two_step"),
        ({"starts": 0}, "starts must be"),
        ({"bounds": {"alpha": (0, 1)}}, "no model has the parameter 'alpha'"),
        ({"bounds": {"lapse": (1, 0)}}, "upper bound of lapse must be a number above 1"),
        (
            {"models": Model("typo", BiasedChoiceAgent, {"bais": (0, 1)})},
            "the model typo fails: TypeError",
        ),
        (
            {"models": Model("deterministic", lambda: BiasedChoiceAgent(1.0))},
            "subject '0' a probability of 0",
        ),
    ],
)
def test_invalid_argument_is_rejected(trials, arguments, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.fit(**{"trials": trials, "task": "two_step"} | arguments)


def test_undeclared_subject_column_is_rejected(trials):
    unique_episodes = trials.assign(episode=10 * trials.subject + trials.episode)
    with pytest.raises(PcmetaError, match="--columns subject=Participant"):
        pcmeta.fit(unique_episodes.rename(columns={"subject": "Participant"}), "two_step")


def test_benchmark_agrees_with_scipy(capsys):
    options = [*SMALL_SIZE_OPTIONS, "--models", "win_stay_lose_shift", "--json"]
    fitting_benchmark.run_benchmark(options)
    report = json.loads(capsys.readouterr().out)
    assert abs(report["log_likelihood_above_scipy"]["min"]) < 1e-6


def test_recovery_experiment_recovers_the_model_and_its_parameter(monkeypatch, tmp_path):
    monkeypatch.setattr(recovery, "TASKS", {"two_step": (100, 1)})
    monkeypatch.setattr(recovery, "MODELS", {"win_stay_lose_shift": ("lapse",)})
    recovery.run_command([*SMALL_SIZE_OPTIONS, "--out", str(tmp_path)])
    subjects = pd.read_csv(tmp_path / "subjects.csv")
    np.testing.assert_allclose(subjects.fitted_lapse, subjects.lapse, atol=0.35)
    assert pd.read_csv(tmp_path / "confusion.csv").win_stay_lose_shift.tolist() == [1]
