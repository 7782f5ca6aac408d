"""A run identifies its task by the task's behavior."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from flax import struct
from support import TINY_SETTINGS, Cue

import pcmeta
from pcmeta import PcmetaError, Run, custom_task
from pcmeta.storage.fingerprints.tasks import ENVIRONMENT, compute_analysis_digest, fingerprint_task

OPTIONS = TINY_SETTINGS | {"agents": "rl2", "seeds": 1, "steps": 1}


@struct.dataclass
class StaticParams:
    scale: float = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True)
class DataclassParams:
    scale: float


def make_reward_task(reward_fn, params=None):
    """Return a task on `Cue` whose reward at each step is `reward_fn(key, action, params)`."""

    class RewardEnv(Cue):
        def step_env(self, key, state, action, params):
            observation, state, _, *rest = super().step_env(key, state, action, params)
            return observation, state, reward_fn(key, action, params), *rest

    return custom_task(RewardEnv(), params, horizon=3)


def make_scaled_task(params):
    return make_reward_task(lambda key, action, params: action * params.scale, params)


def make_rare_reward_task(reward_fn):
    """Return a task that pays `reward_fn(action)` too rarely for random episodes to show it."""
    return make_reward_task(
        lambda key, action, params: jax.random.bernoulli(key, 1e-6) * reward_fn(action)
    )


def fingerprint_environment(task):
    return fingerprint_task(task)[ENVIRONMENT]


def fingerprint_coin(probability, sample_fn=jax.random.bernoulli):
    return fingerprint_environment(make_reward_task(lambda key, *_: sample_fn(key, probability)))


def make_task_with_reference(reward_scale=1.0, view_exponent=1.0):
    class CueReference:
        def __init__(self, horizon, gamma):
            self.value, self.random = gamma**2, gamma**2 / 2

        def initial_state(self, observation):
            return jnp.array([observation[0] < 0, observation[0] > 0], float)

        def update(self, cue, experience):
            return cue

        def expected_rewards(self, cue):
            return reward_scale * cue

        def gaps(self, cue, step):
            return (1 - cue) * (step == 2)

        def views(self):
            return {"cue": pcmeta.View(lambda cue: cue**view_exponent, lambda vector, step: vector)}

    return custom_task(Cue(), reference=CueReference)


@pytest.mark.parametrize(
    "make_task",
    [
        lambda value: make_scaled_task(StaticParams(value)),
        lambda value: make_scaled_task(DataclassParams(value)),
        lambda value: make_scaled_task(types.SimpleNamespace(scale=value)),
        lambda value: make_rare_reward_task(lambda action: value * action),
        lambda value: make_rare_reward_task(lambda action: jnp.array([1, value])[action]),
        lambda value: make_rare_reward_task(jnp.sin if value == 1 else jnp.cos),
    ],
    ids=["static field", "dataclass", "namespace", "literal", "array", "operation"],
)
def test_fingerprint_changes_only_with_the_environment(make_task):
    original, identical, changed = make_task(1.0), make_task(1.0), make_task(1.001)
    assert original.identity == identical.identity != changed.identity
    assert fingerprint_environment(original).is_equivalent_to(fingerprint_environment(identical))
    assert not fingerprint_environment(original).is_equivalent_to(fingerprint_environment(changed))


def test_fingerprint_tolerates_rounding_and_another_jax_version_but_no_change_in_behavior():
    def fingerprint_after_upgrade(probability, sample_fn):
        return fingerprint_coin(probability, sample_fn)._replace(tracer="a later jax")

    def sample_same_stream(key, probability):
        return -jax.random.uniform(key) > -probability

    def sample_other_stream(key, probability):
        return jax.random.normal(jax.random.fold_in(key, 1)) < jax.scipy.special.ndtri(probability)

    saved = fingerprint_coin(0.5)
    assert saved.is_equivalent_to(fingerprint_coin(float(np.nextafter(np.float32(0.5), 1))))
    assert saved.is_equivalent_to(fingerprint_after_upgrade(0.5, sample_same_stream))
    assert saved.is_equivalent_to(fingerprint_after_upgrade(0.5, sample_other_stream))
    assert not saved.is_equivalent_to(fingerprint_after_upgrade(0.6, sample_same_stream))
    assert not saved.is_equivalent_to(fingerprint_after_upgrade(0.9, sample_other_stream))


def test_task_ignores_later_mutation_of_its_params():
    params = types.SimpleNamespace(scale=1.0)
    env = make_reward_task(lambda key, action, params: params.scale, params).env
    params.scale = 5.0
    key = jax.random.key(0)
    _, state = env.reset_fn(key)
    _, _, reward, *_ = env.step_fn(key, state, 0)
    assert reward == 1


def test_sweep_and_run_reject_a_changed_task_and_name_the_change(tmp_path):
    summary = pcmeta.sweep(tmp_path, tasks=make_task_with_reference(), **OPTIONS).summary()
    repeated = pcmeta.sweep(tmp_path, tasks=make_task_with_reference(), **OPTIONS)
    assert repeated.summary().equals(summary)
    doubled = custom_task(Cue(prize=2))
    changed_env_task = dataclasses.replace(
        make_task_with_reference(), env=doubled.env, original_env=doubled.original_env
    )
    for changed_task, expected_message in [
        (make_task_with_reference(reward_scale=2.0), "its Bayes reference have changed"),
        (changed_env_task, "its environment have changed"),
        (custom_task(Cue()), "reference=True, not .*reference=False"),
        (custom_task(Cue(), horizon=2), "horizon was 3, not 2"),
    ]:
        with pytest.raises(PcmetaError, match=expected_message):
            pcmeta.sweep(tmp_path, tasks=changed_task, **OPTIONS)
        with pytest.raises(PcmetaError, match=expected_message):
            Run(tmp_path, tasks=[changed_task])

    # Another view invalidates the cached analysis, but not the run.
    changed_view_task = make_task_with_reference(view_exponent=2.0)
    Run(tmp_path, tasks=[changed_view_task])
    digest = compute_analysis_digest(make_task_with_reference())
    assert compute_analysis_digest(make_task_with_reference()) == digest
    assert compute_analysis_digest(changed_view_task) != digest


def test_sweep_rejects_ineffective_bootstrap(tmp_path):
    with pytest.raises(PcmetaError, match="bootstrap=true has no effect on Cue"):
        pcmeta.sweep(tmp_path / "run", tasks=custom_task(Cue(), bootstrap=True), **OPTIONS)
    assert not (tmp_path / "run").exists()


def test_two_tasks_of_one_class_need_names(tmp_path):
    with pytest.raises(PcmetaError, match=r"two tasks are called Cue; .*name="):
        pcmeta.sweep(tmp_path, tasks=[custom_task(Cue(prize)) for prize in (1, 2)])
