"""Non-finite rewards and observations that are too rare for validation to find."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from support import TINY_SETTINGS, Cue, Memoryless, build_trainer

from pcmeta import PcmetaError, custom_task, evaluate
from pcmeta.backend.executors import ThreadExecutor
from pcmeta.training.execution import train_seeds
from pcmeta.utils.pytrees import stack_trees


class RareNan(Cue):
    """Returns a NaN after 24 consecutive steps of action 1, which a random policy never takes."""

    def __init__(self, field):
        self.field = field

    def reset_env(self, key, params):
        return jnp.zeros(2), 0

    def step_env(self, key, streak, action, params):
        streak = (streak + 1) * action
        outputs = {"observations": jnp.zeros(2), "rewards": 1.0 * action}
        outputs[self.field] += jnp.where(streak >= 24, jnp.nan, 0)
        return outputs["observations"], streak, outputs["rewards"], False, {}


@pytest.mark.parametrize("field", ["rewards", "observations"])
def test_evaluation_error_names_the_environment(field):
    task = custom_task(RareNan(field), horizon=24)
    with pytest.raises(PcmetaError, match=f"environment of RareNan returns {field} that are NaN"):
        evaluate(task, Memoryless(0, 1), steps=1)


def test_training_error_names_the_environment():
    settings = {name: TINY_SETTINGS[name] for name in ("hidden", "episodes", "optimizer")}
    trainer = build_trainer(
        custom_task(RareNan("rewards"), horizon=24), "rl2", cell="rnn", **settings
    )
    state = jax.device_get(jax.jit(type(trainer).init)(trainer, 0))
    trainers, states = stack_trees([(trainer, state)])
    train_seeds(ThreadExecutor(1), trainers, states, 0, 1)
    states.params["head"]["output"]["bias"][0, 1] = 100  # the policy always takes action 1
    with pytest.raises(PcmetaError, match="environment of RareNan returns rewards that are NaN"):
        train_seeds(ThreadExecutor(1), trainers, states, 0, 1)


def test_nan_action_is_not_attributed_to_the_environment():
    class ActionAsReward(Cue):
        def step_env(self, key, state, action, params):
            return jnp.tile(action, 2), state, action[0], False, {}

        def action_space(self, params):
            return spaces.Box(-1, 1, (1,))

    class NanAgent(Memoryless):
        def policy(self, state):
            return distrax.Independent(distrax.Normal(jnp.full(1, jnp.nan), 1.0), 1)

    assert np.isnan(evaluate(custom_task(ActionAsReward(), horizon=2), NanAgent(), 1)["return"])
