"""The settings that a trainer receives from the presets."""

import pytest
from support import Cue, build_trainer

from pcmeta import custom_task


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("tiger", (64, 1, 0)),
        ("cart", (0, 2, 1)),  # its few positive rewards are noise
        ("dynamic:horizon=600", (64, 1, 1)),
        (custom_task(Cue(), horizon=9), (3, 2, 1)),
    ],
    ids=["variable length", "fixed length", "long horizon", "fixed length below the horizon"],
)
def test_segment_siblings_and_penalty_depend_on_random_episodes(task, expected):
    settings = build_trainer(task, "rl2").settings
    assert (settings.segment, settings.siblings, settings.first_penalty) == expected


@pytest.mark.parametrize("task", ["bernoulli", "oracle"])
def test_preset_head_rate_applies_only_to_a_linear_head(task):
    def get_head_rate(**options):
        return build_trainer(task, "rl2", "fast", **options).settings.head_rate

    assert get_head_rate(bottleneck=True) == 1 < get_head_rate()
    assert get_head_rate(bottleneck=True, head_rate=2) == 2


@pytest.mark.parametrize(
    ("agent", "setting"), [("rl2", "learning_rate"), ("predictive", "model_learning_rate")]
)
def test_rnn_learning_rate_on_bernoulli_is_at_most_half_the_gru_rate(agent, setting):
    rnn, gru = (build_trainer("bernoulli", agent, cell=cell).settings for cell in ("rnn", "gru"))
    assert getattr(rnn, setting) <= getattr(gru, setting) / 2


@pytest.mark.parametrize(
    ("task", "latent", "entropy_weight"), [("bernoulli", 4, 0.03), ("oracle", 8, 0.3)]
)
def test_paper_preset_matches_appendix_a3(task, latent, entropy_weight):
    settings = build_trainer(task, "predictive", "paper").settings
    expected = {
        "cell": "rnn",
        "hidden": 256,
        "latent": latent,
        "policy_units": 32,
        "decoder_units": 32,
        "optimizer": "adam",
        "learning_rate": 5e-5,
        "model_learning_rate": 7e-5,
        "kl_weight": 0.01,
        "entropy_weight": entropy_weight,
        "value_weight": 0.05,
    }
    assert {name: getattr(settings, name) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("task", ["bernoulli", "oracle", "tiger"])
def test_auxiliary_loss_of_rl2_has_the_kl_weight_of_the_predictive_agent(task):
    rl2 = build_trainer(task, "rl2", auxiliary=True).settings
    assert rl2.kl_weight == build_trainer(task, "predictive").settings.kl_weight > 0
