"""Integer action spaces, PRNG keys in the state, adapters to other libraries, and `**kwargs`."""

import itertools
import sys
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper
from support import Cue

from pcmeta import PcmetaError, custom_task, make_task
from pcmeta.envs.actions import ContinuousActions, DiscreteActions
from pcmeta.envs.gymnax_actions import adapt_action_space
from pcmeta.storage.migrations.legacy_envs import make_legacy_task


class EchoAction(Cue):
    """Observes its action, from an integer Box."""

    def step_env(self, key, state, action, params):
        return action, *super().step_env(key, state, action[0], params)[1:]

    def action_space(self, params):
        return spaces.Box(np.array([-1, 2]), np.array([1, 3]), (2,), jnp.int32)


def test_integer_box_is_enumerated_in_row_major_order():
    task = custom_task(EchoAction(), horizon=3)
    actions, _, observations = task.random_episodes.steps
    elements = np.array(list(itertools.product([-1, 0, 1], [2, 3])))
    assert task.actions == DiscreteActions(6)
    assert set(actions.ravel()) == set(range(6))
    np.testing.assert_array_equal(observations, elements[actions])
    assert make_legacy_task(task, 3).actions == ContinuousActions((-1, 2), (1, 3))


@pytest.mark.parametrize(
    ("box", "last_element"),
    [
        (spaces.Box(0, 1, (2, 1), jnp.bool), [[True], [True]]),
        (spaces.Box(0, 255, (), jnp.uint8), 255),
        (spaces.Box(np.array([4, 0]), np.array([4, 2]), (2,), np.int64), [4, 2]),
    ],
)
def test_decoded_action_has_shape_and_kind_of_box(box, last_element):
    space, decode = adapt_action_space("Env", box)
    action = decode(jnp.int32(space.count - 1))
    assert action.tolist() == last_element
    assert action.dtype.kind == np.dtype(box.dtype).kind


def test_large_integer_box_is_rounded():
    space, decode = adapt_action_space("Env", spaces.Box(0, 255, (3,), jnp.uint8))
    assert space == ContinuousActions((-0.5,) * 3, (255.5,) * 3)
    assert decode(jnp.array([-0.5, 6.7, 255.5])).tolist() == [0, 7, 255]


class Timestep(NamedTuple):
    time: jax.Array
    key: jax.Array
    reward: jax.Array
    is_done: jax.Array


class GridWorld(struct.PyTreeNode):
    """Has the structure of a navix environment: its own API, and a PRNG key in its state."""

    max_steps: int = struct.field(pytree_node=False, default=6)

    def reset(self, key):
        return Timestep(jnp.int32(0), key, jnp.float32(0), jnp.bool(False))

    def step(self, timestep, action):
        key, goal_key = jax.random.split(timestep.key)
        at_goal, time = jax.random.bernoulli(goal_key), timestep.time + 1
        return Timestep(time, key, jnp.float32(at_goal), at_goal | (time >= self.max_steps))


class ToGymnax(environment.Environment):
    """Has the structure of navix's adapter, which defines no `reset_env` or `step_env`."""

    def __init__(self, env):
        self.env = env

    @property
    def default_params(self):
        return environment.EnvParams(self.env.max_steps)

    def reset(self, key, params=None):
        timestep = self.env.reset(key)
        return timestep.time, timestep

    def step(self, key, state, action, params):
        timestep = self.env.step(state, action)
        return timestep.time, timestep, timestep.reward, timestep.is_done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 6, ())


@pytest.mark.parametrize("env", [ToGymnax(GridWorld()), GymnaxWrapper(ToGymnax(GridWorld()))])
def test_adapter_with_key_in_state_has_geometric_episode_lengths(env):
    task = custom_task(env)
    history = task.random_episodes
    lengths = np.asarray(history.mask).sum(0)
    assert task.horizon == 6
    assert lengths.mean() == pytest.approx(2 * (1 - 0.5**6), abs=0.4)
    np.testing.assert_array_equal(history.steps.observation.max((0, 2)), lengths)
    # Lanes are fetched to the host and checkpointed as NumPy arrays.
    state = jax.eval_shape(task.env.reset_env, jax.random.key(0), None)[1]
    assert all(isinstance(leaf.dtype, np.dtype) for leaf in jax.tree.leaves(state))


class ForwardsKwargs(Cue):
    def __init__(self, **options):
        super().__init__(**options)


def make_with_required_kwarg(**options):
    return Cue(offset=options["offset"])


@pytest.fixture
def user_module(monkeypatch):
    module = types.SimpleNamespace(Env=ForwardsKwargs, make=make_with_required_kwarg)
    monkeypatch.setitem(sys.modules, "user_module", module)


def test_options_reach_kwargs_unless_they_are_parameters(user_module):
    env, params = make_task("python:user_module.Env:prize=4,max_steps_in_episode=2").original_env
    assert (env.prize, params.max_steps_in_episode) == (4, 2)
    assert make_task("python:user_module.make:offset=2,horizon=2").original_env[0].offset == 2
    with pytest.raises(PcmetaError, match="unexpected keyword argument 'price'"):
        make_task("python:user_module.Env:price=4")
