"""`pcmeta tune` and `pcmeta.tune`, from their options to the files that they write."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, format_flags, read_files

import pcmeta
from pcmeta import PcmetaError
from pcmeta.backend.executors import DeviceExecutor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.config.validation import INT32_MAX
from pcmeta.runner.request import SweepRequest
from pcmeta.runner.tuning import api, trials
from pcmeta.runner.tuning.api import tune
from pcmeta.runner.tuning.search import Search, Trial

TASKS = ["oracle:horizon=3", "oracle:horizon=3,gamma=0.9"]
AGENTS = ["rl2", "rl2:entropy_weight=0.5"]  # these share their compiled programs
OPTIONS = TINY_SETTINGS | {"steps": 960, "latent": 2, "seeds": 2, "budget": 4}
ALL_CONDITIONS = {"tasks": TASKS, "agents": AGENTS}
ONE_CONDITION = {"tasks": TASKS[0], "agents": AGENTS[0]}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return tune(tmp_path_factory.mktemp("tune"), **OPTIONS, **ALL_CONDITIONS)


@pytest.fixture(autouse=True)
def stub_search_figure(monkeypatch):
    monkeypatch.setattr(api, "draw_search", lambda *args: None)


def select_first_condition(candidates):
    return candidates[(candidates.task == TASKS[0]) & (candidates.agent == AGENTS[0])]


def test_each_condition_has_the_same_budget_and_trains_its_own_winner(result):
    directory = result.best.path.parent
    candidates = pd.read_csv(directory / "candidates.csv")
    assert candidates.groupby(["task", "agent"]).cost.sum().tolist() == [4] * 4
    assert candidates.query("not is_preset").status.value_counts().to_dict() == {
        "stopped": 12,
        "complete": 4,
    }
    winners = candidates.query("is_winner")
    assert len(winners) == 4 and not winners.is_preset.all()
    for winner in winners.itertuples():
        settings = result.best.config.find_condition(winner.task, winner.agent).settings
        assert settings.learning_rate == pytest.approx(winner.learning_rate)
        assert settings.head_rate == pytest.approx(winner.head_rate)
        assert (settings.entropy_weight == 0.5) == (winner.agent == AGENTS[1])
    assert candidates[candidates.agent == AGENTS[1]].entropy_weight.isna().all()
    assert "model_learning_rate" not in candidates
    assert result.best.seeds.tolist() == [0, 1] and (directory / "search.png").stat().st_size


@pytest.mark.parametrize("config_path", ["best.toml", "best/config.json"])
def test_config_file_reproduces_the_winners(result, tmp_path, config_path):
    run = pcmeta.sweep(tmp_path, config=result.best.path.parent / config_path)
    assert run.curves().equals(result.best.curves())


def test_options_override_the_conditions_of_a_config_file(result, tmp_path):
    config = result.best.path.with_suffix(".toml")
    request = SweepRequest.from_options(config, tasks=TASKS[1], learning_rate=0.5)
    assert [key.task for key in request.condition_settings] == [TASKS[1]] * 2
    for settings in request.condition_settings.values():
        assert "head_rate" in settings and "learning_rate" not in settings
    with pytest.raises(PcmetaError, match="conditions has the agent 'rl2' on the task 'orcale'"):
        pcmeta.sweep(tmp_path, conditions=[{"task": "orcale", "agent": "rl2", "clip": 1}])


def test_interrupted_search_resumes_with_the_same_results(result, tmp_path, monkeypatch):
    def interrupt_at_last_rung(search, stage, returns):
        if stage.fraction == 1:
            raise KeyboardInterrupt
        record_stage(search, stage, returns)

    def record_seeds(executor, trainers, seeds, weights):
        seed_counts.append(len(seeds))
        return init_seeds(executor, trainers, seeds, weights)

    record_stage, init_seeds, seed_counts = Search.record_stage, trials.init_seeds, []
    monkeypatch.setattr(trials, "init_seeds", record_seeds)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Search, "record_stage", interrupt_at_last_rung)
        tune(tmp_path, **OPTIONS, **ONE_CONDITION)
    resumed = tune(tmp_path, **OPTIONS | {"budget": None}, **ONE_CONDITION)
    assert resumed.candidates.equals(select_first_condition(result.candidates))
    assert seed_counts == [5, 2, 1]  # all candidates, then those still running, then a repeat


def test_more_budget_keeps_the_candidates_and_the_run_of_an_outdated_winner(tmp_path, monkeypatch):
    def return_candidate_indices(batch):
        return [float(trial.candidate_index) for trial in batch._trials]

    monkeypatch.setattr(trials.TrialBatch, "evaluate_trials", return_candidate_indices)
    first = tune(tmp_path, **OPTIONS, **ONE_CONDITION)
    old_run, old_config = read_files(first.best.path), (tmp_path / "best.toml").read_text()
    fractions = []
    second = tune(
        tmp_path,
        on_progress=lambda progress: fractions.append(progress.fraction),
        **OPTIONS | {"budget": 8},
        **ONE_CONDITION,
    )
    assert second.candidates.cost.sum() == 8 and second.candidates.is_winner.iloc[-1]
    assert second.candidates.learning_rate[:5].equals(first.candidates.learning_rate)
    search_fractions = fractions[: fractions.index(1)]
    assert search_fractions[0] > 0.5 and search_fractions == sorted(search_fractions)
    assert second.previous_best == tmp_path / "best-1"
    assert read_files(second.previous_best) == old_run
    assert (tmp_path / "best-1.toml").read_text() == old_config
    assert not second.best.summary().equals(pcmeta.Run(second.previous_best).summary())


def test_search_grows_by_an_agent_and_by_seeds(result, tmp_path):
    tune(tmp_path, **OPTIONS | {"seeds": 1}, **ONE_CONDITION)
    grown = tune(tmp_path, **OPTIONS, tasks=TASKS[0], agents=AGENTS)
    assert grown.previous_best is None
    assert grown.candidates.equals(result.candidates.query(f"task == {TASKS[0]!r}"))
    assert grown.best.summary().equals(result.best.summary().query(f"task == {TASKS[0]!r}"))


def test_search_does_not_plan_the_bayes_reference(result, tmp_path):
    def fail_to_plan(horizon, gamma):
        raise PcmetaError("the planner was called")

    task = dataclasses.replace(pcmeta.make_task(TASKS[0]), planner=fail_to_plan)
    with pytest.raises(PcmetaError, match="the planner was called"):  # by the winners' sweep
        tune(tmp_path, tasks=task, agents=AGENTS[0], **OPTIONS)
    expected = select_first_condition(result.candidates)["return"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "candidates.csv")["return"], expected)


def test_search_seeds_have_keys_that_no_valid_seed_has():
    search_seeds = [Trial(index, repeat).seed for index in (0, 1, 2000) for repeat in (0, 1, 999)]
    assert max(search_seeds) < 0 and min(search_seeds) >= -INT32_MAX
    seeds = np.array([*search_seeds, *np.abs(search_seeds), 0, INT32_MAX])
    keys = jax.vmap(lambda seed: jax.random.key_data(derive_key(seed, Stream.INIT)))(seeds)
    assert len(np.unique(keys, axis=0)) == len(seeds)


def test_batched_stages_have_one_size_and_match_sequential_ones(result, tmp_path, monkeypatch):
    def record_batch_size(executor, trainers, *args):
        batch_sizes.add(len(trainers.total_updates))
        return train_seeds(executor, trainers, *args)

    train_seeds, batch_sizes = trials.train_seeds, set()
    monkeypatch.setattr(trials, "train_seeds", record_batch_size)
    executor = DeviceExecutor(tuple(jax.devices()[:1]))
    batched = tune(tmp_path, executor=executor, **OPTIONS | {"seeds": 5}, **ONE_CONDITION)
    assert batch_sizes == {5}
    expected = select_first_condition(result.candidates)
    for column in ("return_at_25", "return_at_50", "return"):
        np.testing.assert_allclose(batched.candidates[column], expected[column], atol=0.01)


def test_warm_start_and_an_agent_without_a_spec(result, tmp_path):
    agent = pcmeta.make_agent("rl2", name="rl2", clip=1.0)
    options = OPTIONS | {"tasks": TASKS[0], "init_from": result.best.path, "budget": 3}
    tuned = tune(tmp_path / "tune", agents=agent, space={"learning_rate": (0, 1e-9)}, **options)
    # These candidates do not learn, so they keep the return of their common initial weights.
    assert tuned.candidates.query("not is_preset").return_at_25.std() < 1e-6
    config = tmp_path / "tune" / "best.toml"
    with pytest.raises(PcmetaError, match="agents has 'object:rl2', which was made in Python"):
        pcmeta.sweep(tmp_path / "repeated", config=config)
    run = pcmeta.sweep(tmp_path / "repeated", config=config, agents=agent)
    assert run.curves().equals(tuned.best.curves())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"budget": 3}, "budget is 3; expected at least the 4"),
        ({"space": {"clip": [1, 2]}}, "different space for rl2 on oracle:horizon=3"),
        ({"steps": 480}, "steps is 960"),
        ({"agents": "rl2"}, "it has the agent rl2:entropy_weight=0.5"),
    ],
)
def test_changed_search_is_refused_and_left_unchanged(result, changes, expected):
    directory = result.best.path.parent
    files = read_files(directory)
    with pytest.raises(PcmetaError, match=expected):
        tune(directory, **OPTIONS | ALL_CONDITIONS | changes)
    assert read_files(directory) == files


def test_search_is_not_mistaken_for_a_run(result, tmp_path):
    with pytest.raises(PcmetaError, match="is a search; name the run of its winners"):
        pcmeta.Run(result.best.path.parent)
    with pytest.raises(PcmetaError, match="is not empty and is not a search"):
        tune(result.best.path, **OPTIONS, **ALL_CONDITIONS)
    shutil.copy(result.best.path / "config.json", tmp_path / "search.json")
    with pytest.raises(PcmetaError, match=r"search\.json is damaged"):
        tune(tmp_path, **OPTIONS, **ALL_CONDITIONS)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--budget 2", "budget must be an integer from 3 to 1,000, not 2"),
        ("--grid clip=1,2", "unknown option --grid"),
        ("--space clip", "must be NAME=LOW,HIGH with no spaces, not 'clip'"),
        ("--space clip=2,1", "with LOW < HIGH, not [2.0, 1.0]"),
        ("--space gae-lambda=0.5,2", "gae_lambda must be a number from 0 to 1, not 2.0"),
        ("--space lr=0.1,1", "did you mean 'learning_rate'?"),
        ("--space hidden=8,16", "space cannot have hidden"),
        ("--space clip=1,2 --clip 1", "clip is given both alone and in space"),
        ("--space kl_weight=0.1,1", "nothing is left to search for rl2 on bernoulli"),
    ],
)
def test_invalid_options_print_one_line_and_create_no_directory(
    get_cli_error, tmp_path, args, expected
):
    assert expected in get_cli_error("tune", "--out", tmp_path / "tune", *args.split())
    assert not (tmp_path / "tune").exists()


def test_manual_page(run_cli, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text("utf-8")
    (shell,), (snippet,) = (
        re.findall(rf"```{name}\n(.*?)```", page, re.S) for name in ("sh", "python")
    )
    tune_args, sweep_args = (shlex.split(line)[1:] for line in shell.splitlines())
    monkeypatch.chdir(tmp_path)
    for name in ("--tasks", "--agents"):  # a repeated flag would add to these
        tune_args[tune_args.index(name) + 1] = ONE_CONDITION[name.lstrip("-")]
    assert "| preset's return | winner's return |" in run_cli(*tune_args, *format_flags(**OPTIONS))
    run_cli(*sweep_args)
    assert pcmeta.Run("runs/tuned").summary()[:2].equals(pcmeta.Run("runs/tune/best").summary())

    monkeypatch.setattr(
        pcmeta, "tune", lambda out, **options: tune(out, **options | OPTIONS | ONE_CONDITION)
    )
    namespace = {}
    exec(snippet, namespace)
    assert list(namespace["result"].candidates)[-2:] == ["entropy_weight", "learning_rate"]
