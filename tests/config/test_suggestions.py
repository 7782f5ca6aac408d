"""Suggestions for unknown names, in every place where a user can name a setting."""

import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.config import suggestions
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.config.specs import TaskSpec
from pcmeta.runner.request import DEFAULT_OPTIONS
from pcmeta.runner.tuning.request import DEFAULT_TUNE_OPTIONS

UNKNOWN_AND_SUGGESTED = [
    ("lr", "learning_rate"),
    ("ent_coef", "entropy_weight"),
    ("num_envs", "episodes"),
    ("batch_size", "episodes"),
    ("max_grad_norm", "clip"),
    ("total_timesteps", "steps"),
    ("vf_coef", "value_weight"),
    ("beta1", "momentum"),
    ("beta2", "square_decay"),
    ("hiden", "hidden"),
    ("entcoef", "entropy_weight"),  # a misspelled synonym
]


@pytest.mark.parametrize(("unknown", "suggested"), UNKNOWN_AND_SUGGESTED)
def test_unknown_flag_is_rejected_with_a_suggestion(get_cli_error, unknown, suggested):
    flag, suggested_flag = (f"--{name.replace('_', '-')}" for name in (unknown, suggested))
    expected = f"unknown option {flag}; did you mean {suggested_flag}?"
    assert expected in get_cli_error("sweep", "--tasks", "oracle", flag, 1)


@pytest.mark.parametrize(("unknown", "suggested"), UNKNOWN_AND_SUGGESTED)
def test_unknown_setting_is_rejected_with_a_suggestion(tmp_path, unknown, suggested):
    config_path = tmp_path / "study.toml"
    config_path.write_text(f"{unknown.replace('_', '-')} = 1")
    expected = f"unknown setting '{unknown}'; did you mean '{suggested}'"
    for options in [
        {unknown: 1},
        {"config": config_path},
        {"agents": f"rl2:{unknown}=1"},
        {"grid": {unknown: [1, 2]}},
    ]:
        with pytest.raises(PcmetaError, match=expected):
            pcmeta.sweep(tmp_path / "run", **options)
    with pytest.raises(PcmetaError, match=expected):
        pcmeta.make_agent(**{unknown: 1})


@pytest.mark.parametrize("name", ["gamma", "discount"])
def test_discount_is_referred_to_the_task_spec(get_cli_error, name):
    expected = "gamma is an option of the task spec, as in bernoulli:gamma=0.9"
    assert expected in get_cli_error("sweep", f"--{name}", 0.9)
    assert expected in get_cli_error("sweep", "--agents", f"rl2:{name}=0.9")


def test_task_spec_gets_suggestions():
    with pytest.raises(PcmetaError, match="unknown option 'discount'; did you mean 'gamma'"):
        TaskSpec.from_string("oracle:discount=0.9")
    with pytest.raises(PcmetaError, match="unknown task 'bernouli'; did you mean 'bernoulli'"):
        TaskSpec.from_string("bernouli:horizon=3")


def test_sweep_options_are_suggested_only_where_they_are_valid(tmp_path):
    with pytest.raises(PcmetaError, match="did you mean 'seeds'"):
        pcmeta.sweep(tmp_path, num_seeds=3)
    with pytest.raises(PcmetaError, match="unknown setting 'output_dir'; choose from steps, "):
        pcmeta.make_agent(output_dir="runs")


def test_every_synonym_refers_to_a_valid_name_and_is_not_one():
    task_options = TaskSpec.from_string("oracle").options
    valid_names = {*SETTING_FIELDS, *DEFAULT_OPTIONS, *DEFAULT_TUNE_OPTIONS, *task_options}
    assert set(suggestions._NAME_BY_SYNONYM.values()) <= valid_names
    assert not suggestions._NAME_BY_SYNONYM.keys() & valid_names
