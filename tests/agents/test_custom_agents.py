"""Agent specs with options, and agents with a user's cell, loss and optimizer."""

import functools
import json
import shutil

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import (
    TINY_SETTINGS,
    Leaky,
    NextReward,
    build_trainer,
    format_flags,
    make_custom_agent,
    train_agent,
)

import pcmeta
from pcmeta import PcmetaError, Run, make_agent, preset_settings
from pcmeta.protocols import Experience
from pcmeta.runner import rounds

TASK = "tiger:horizon=3"
OPTIONS = TINY_SETTINGS | {"tasks": TASK, "seeds": 2, "steps": 4800}


@pytest.fixture(scope="module")
def custom_agent():
    return make_custom_agent()


@pytest.fixture(scope="module")
def run(tmp_path_factory, custom_agent):
    return pcmeta.sweep(
        tmp_path_factory.mktemp("run"), agents=["rl2:hidden=4", custom_agent], **OPTIONS
    )


def test_spec_option_overrides_the_sweep_setting_and_keeps_the_name(run):
    assert [(each.agent, each.settings.hidden) for each in run.config.conditions] == [
        ("rl2:hidden=4", 4),
        ("mine", 8),
    ]
    assert preset_settings("oracle", " predictive: kl-weight=0.5 ,cell=lstm").kl_weight == 0.5
    unnamed = make_agent("rl2:hidden=4", cell=Leaky, losses={"fit": NextReward()})
    assert unnamed.name == "rl2:hidden=4,cell=Leaky,loss=fit"


def test_user_loss_is_trained_and_reported_as_a_diagnostic(run):
    curves = pd.read_csv(run.path / "curves.csv")
    trained = curves[curves.updates > 0]
    assert curves[curves.updates == 0][run.config.diagnostic_columns].isna().all(axis=None)
    assert trained.next_reward.notna().eq(trained.agent == "mine").all()
    assert trained[["model_loss", "kl"]].isna().all(axis=None)
    assert trained.entropy.between(0, np.log(3) + 1e-6).all()
    first, last = (run.agent(TASK, "mine", 0, stage).params for stage in ("untrained", "trained"))
    for part in ("losses", "encoder"):
        assert optax.tree.norm(optax.tree.sub(first[part], last[part])) > 0.1
    assert (run.path / "figures" / "diagnostics.png").exists()


def test_interrupted_run_resumes_exactly(run, custom_agent, tmp_path, monkeypatch):
    def raise_interrupt(progress):
        if progress.fraction > 0.02:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, agents=custom_agent, on_progress=raise_interrupt, **OPTIONS)
    assert Run(tmp_path).unfinished_conditions
    resumed = pcmeta.sweep(tmp_path, agents=custom_agent, **OPTIONS).curves()
    assert resumed.equals(run.curves().query("agent == 'mine'").reset_index(drop=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": 2.0}, "its loss next_reward have changed"),
        ({"rate": 0.02}, "its optimiser have changed"),
        ({"cell": functools.partial(Leaky, leak=0.6)}, "its cell have changed"),
        ({"cell": "gru"}, "cell is python:support.Leaky for mine .* not gru"),
    ],
)
def test_changed_code_raises_instead_of_reusing_the_run(run, change, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.sweep(run.path, agents=["rl2:hidden=4", make_custom_agent(**change)], **OPTIONS)


def test_run_imports_its_cell_or_reports_the_missing_module(
    run, custom_agent, tmp_path, get_cli_error
):
    saved = run.summary().iloc[-1]
    metrics = pcmeta.evaluate(run.task(TASK), Run(run.path).agent(TASK, "mine", 1), steps=1, seed=1)
    assert metrics["return"] == pytest.approx(saved["return"], rel=1e-6)

    path = shutil.copytree(run.path, tmp_path / "run")
    manifest = path / "config.json"
    manifest.write_text(manifest.read_text().replace("support.Leaky", "elsewhere.Leaky"))
    assert Run(path).summary().equals(run.summary())
    error = get_cli_error("evaluate", path, "--task", TASK, "--trust-code")
    assert "mine" in error and "No module named 'elsewhere'" in error and "agents=[" in error
    chex.assert_trees_all_equal(
        Run(path, agents=[custom_agent]).agent(TASK, "mine").params, run.agent(TASK, "mine").params
    )
    with pytest.raises(PcmetaError, match="its cell have changed"):
        Run(path, agents=[make_custom_agent(cell=functools.partial(Leaky, leak=0.6))]).agent(
            TASK, "mine"
        )
    assert "from Python; give it again" in get_cli_error(
        "sweep", "--config", manifest, "--out", path / "x", "--trust-code"
    )


def test_agent_can_be_given_as_an_import_path(run, tmp_path, run_cli):
    name = "python:support.make_custom_agent"
    assert f"| {name} |" in run_cli("sweep", *format_flags(**OPTIONS, agents=name, out=tmp_path))
    assert Run(tmp_path).summary().regret.tolist() == run.summary().regret.tolist()[2:]
    (condition,) = json.loads((tmp_path / "config.json").read_text())["config"]["conditions"]
    assert (condition["losses"], condition["settings"]["cell"]) == (
        ["next_reward"],
        "python:support.Leaky",
    )


def test_collect_states_returns_each_view_of_a_custom_cell(run):
    collected = pcmeta.collect_states(run.path, player="uniform", episodes=200)
    states, mask = collected.states, collected.mask
    assert {name: list(views) for name, views in states.items()} == {
        "rl2:hidden=4": ["paper"],
        "mine": ["carry", "paper"],
    }
    assert states["mine"]["carry"].shape == (2, 3, 200, 8 + 1 + 8)
    assert mask[0].all() and not mask[2].all()
    assert not states["mine"]["paper"][:, ~mask].any()
    net_left_count = np.cumsum(collected.observation[..., 0] - collected.observation[..., 1], 0)
    expected = 1 / (1 + 4.0 ** -net_left_count[:-1])
    np.testing.assert_allclose(collected.belief[1:, :, 0][mask[1:]], expected[mask[1:]], 1e-5)

    episode, agent = mask[1].argmax(), run.agent(TASK, "mine", 1)
    fields = collected.action, collected.reward, collected.observation
    experience = Experience(*(jnp.asarray(field[0, episode]) for field in fields))
    state = agent.update(agent.initial_state(collected.first_observation[episode]), experience)
    np.testing.assert_allclose(states["mine"]["paper"][1, 1, episode], state.hidden, atol=1e-6)


def test_soap_updates_params_of_any_rank():
    trainer = build_trainer(TASK, "predictive", cell=Leaky, hidden=4, episodes=16, refresh=2)
    before, after = (train_agent(trainer, update_count)[0].params for update_count in (0, 5))
    differences = jax.tree.leaves(optax.tree.sub(before, after))
    assert all(0 < np.abs(difference).max() < 1 for difference in differences)


class UntraceableCell(Leaky):
    def __call__(self, carry, inputs):
        return carry, inputs if inputs.sum() > 0 else -inputs


@pytest.mark.parametrize(
    ("make_spec", "message"),
    [
        (lambda: "rl2:hiden=3", "rl2:hiden=3: unknown setting 'hiden'"),
        (lambda: "rl2:model_learning_rate=0.1", "does nothing for .* which is RL²"),
        (lambda: "rl2:kl_weight=0.1", "has no predictive loss"),
        (lambda: "predictive:epochs=3", "is trained by a2c"),
        (lambda: "rl2:algorithm=ppo,minibatches=5", "minibatches must divide the 16 episodes"),
        (lambda: "rl2:cell=python:support.Cue", "expected a flax.linen.RNNCellBase"),
        (lambda: "rl2:cell=python:nowhere.Cell", "No module named 'nowhere'"),
        (lambda: "python:support.Leaky", "for a cell, write rl2:cell=python:support.Leaky"),
        (lambda: make_agent(cell=Leaky(4)), "must be a class"),
        (lambda: make_agent(cell=UntraceableCell), "UntraceableCell fails under jit"),
        (lambda: make_agent(optimizer=optax.adam), r"as in optax.adam\(1e-3\)"),
        (lambda: make_agent(optimizer=optax.sgd(1), learning_rate=1), "has a custom optimizer"),
        (lambda: make_agent(losses={"kl": NextReward()}), "loss name 'kl' is reserved"),
        (
            lambda: make_agent(losses={"fit": NextReward}),
            "must be a function or a Flax module instance",
        ),
        (
            lambda: make_agent(losses={"fit": lambda hidden, history: hidden}),
            "returns shape .* expected a scalar",
        ),
        (lambda: make_agent(losses={"fit": lambda hidden: 0}), "the loss fit fails: TypeError"),
        (lambda: make_agent(name="bayes"), "name 'bayes' is reserved"),
        (lambda: Leaky, "comes from make_agent"),
    ],
)
def test_invalid_agent_raises_and_creates_no_directory(tmp_path, make_spec, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.sweep(tmp_path / "run", agents=[make_spec()], **OPTIONS)
    assert not (tmp_path / "run").exists()


def test_loss_may_hold_arrays_and_read_a_global_that_changes(tmp_path):
    factor = [1.0]

    class ConstantLoss(nn.Module):
        table: jax.Array

        def __call__(self, hidden, history):
            return factor[0] * self.table.sum()

    agent = make_agent(losses={"constant": ConstantLoss(jnp.ones(2))})
    for factor[0] in (1.0, 3.0):
        # The directory's name contains brackets, which are special characters in a glob.
        run = pcmeta.sweep(tmp_path / str(factor), agents=agent, **OPTIONS | {"steps": 96})
        assert run.summary().constant.tolist() == [2 * factor[0]] * 2
