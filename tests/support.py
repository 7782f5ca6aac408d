"""Shared test helpers, and small environments and agents with known results."""

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

from pcmeta.config.agents import AgentConfig, make_agent
from pcmeta.config.presets import resolve_settings
from pcmeta.tasks import make_task
from pcmeta.training import loop
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.gradients import compute_gradients
from pcmeta.training.rollouts import Rollout, collect_rollout
from pcmeta.training.trainer import Trainer
from pcmeta.utils.pytrees import index_tree

# Tests that use these settings share compiled programs.
TINY_SETTINGS = {
    "hidden": 8,
    "episodes": 16,
    "optimizer": "adam",
    "curve_points": 3,
    "eval_steps": 1,
}


def format_flags(**options):
    """Yield the command-line arguments that set `options`."""
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        yield from map(str, value if isinstance(value, list) else [value])


def read_files(directory):
    """Return the content of every file but the locks, by its path relative to `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {p.relative_to(directory): p.read_bytes() for p in paths if p.name != ".lock"}


def build_trainer(task, agent, preset="fast", trainer_class=None, batched=False, **overrides):
    """Return the trainer of the `agent` spec on `task`, with `overrides` of the preset."""
    task, spec = make_task(task), make_agent(agent, **overrides)
    settings = resolve_settings(preset, task, spec.kind, spec.options)
    create = trainer_class.create if trainer_class else make_trainer
    return create(task, AgentConfig(spec.kind, settings, spec.losses), batched)


@jax.jit
def run_updates(trainer, update_count, seed=0):
    """Return the state after the first `update_count` updates, and their environment steps."""
    return loop.run_updates(trainer, trainer.init(seed), 0, update_count)


def train_agent(trainer, update_count, seed=0):
    """Return the agent after `update_count` updates, and the number of environment steps."""
    state, env_steps = run_updates(trainer, update_count, seed)
    return trainer.get_agent(state), int(env_steps)


def make_perturbed_agent(trainer):
    """Return an initial agent with noise added to every parameter, and the initial state."""
    state, rng = jax.jit(Trainer.init)(trainer, 0), np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + np.float32(rng.normal(0, 0.1, leaf.shape)), state.params
    )
    return trainer.get_agent(state._replace(params=params)), state


def collect_test_episodes(trainer):
    """Return a perturbed agent, 16 of its episodes, and its states in them."""
    agent, _ = make_perturbed_agent(trainer)
    return agent, *jax.jit(lambda agent: trainer.task.play(agent, jax.random.key(0), 16))(agent)


def collect_lane_segments(trainer):
    """Return a perturbed agent and two consecutive rollouts. The second starts mid-episode."""
    agent, state = make_perturbed_agent(trainer)
    first = _collect_segment(trainer, agent, jax.random.key(0), index_tree(state.lanes, 0))
    return agent, first, _collect_segment(trainer, agent, jax.random.key(1), first.lanes)


@jax.jit
def _collect_segment(trainer, agent, key, lanes):
    return collect_rollout(trainer.task, trainer.settings, agent, key, lanes)


@jax.jit
def compute_a2c_gradients(trainer, agent, history, states, lanes=None):
    """Return the gradients of all losses on one rollout, halfway through training."""
    policy_loss_fn = trainer.make_policy_loss(Rollout(history, states, lanes), 0.5)
    key = jax.random.key(0)
    return compute_gradients(trainer.config, agent, policy_loss_fn, history, states, key).gradients


@jax.jit
def compute_policy_gradients(trainer, agent, history, states):
    """Return the gradients of A2C's actor-critic loss alone, by plain autodiff."""
    policy_loss_fn = trainer.make_policy_loss(Rollout(history, states), 0.5)

    def compute_loss(params):
        learner = agent.replace(params=params)
        return policy_loss_fn(learner, learner.unroll_stepwise(history))[0]

    return jax.grad(compute_loss)(agent.params)


class Leaky(nn.RNNCellBase):
    """A user's cell with a counter in its dictionary carry, and params of ranks 0 and 3."""

    features: int
    leak: float = 0.5

    @nn.compact
    def __call__(self, carry, x):
        gain = self.param("gain", nn.initializers.ones, ())
        mixing = self.param("mixing", nn.initializers.normal(0.5), (2, x.shape[-1], self.features))
        trace = self.leak * carry["trace"] + gain * jnp.tanh(x @ mixing[0])
        return {"trace": trace, "steps": carry["steps"] + 1}, jnp.tanh(trace + x @ mixing[1])

    def initialize_carry(self, rng, input_shape):
        return {"trace": jnp.zeros(self.features), "steps": jnp.int32(0)}


class NextReward(nn.Module):
    """A user's loss with parameters: the squared error of a linear reward prediction."""

    weight: float = 1.0

    @nn.compact
    def __call__(self, hidden, history):
        return self.weight * (nn.Dense(1)(hidden)[..., 0] - history.steps.reward) ** 2


def make_custom_agent(weight=1.0, rate=0.01, **options):
    """Return an agent with a user's cell, loss and optimizer."""
    optimizer = optax.chain(optax.add_noise(1e-8, 0.5, key=0), optax.adamw(rate))
    options = {"cell": Leaky, "optimizer": optimizer, "name": "mine"} | options
    return make_agent("rl2", losses={"next_reward": NextReward(weight)}, **options)


class Memoryless:
    """An agent with fixed action probabilities, proportional to `weights`. It is not a pytree."""

    def __init__(self, *weights):
        self.weights = jnp.array(weights, float)

    def initial_state(self, observation):
        return ()

    def update(self, state, experience):
        return ()

    def policy(self, state):
        return distrax.Categorical(probs=self.weights)


@struct.dataclass
class CueState(environment.EnvState):
    cue: jax.Array


class Cue(environment.Environment):
    """Shows a binary cue at reset. At the third and last step, repeating it earns `prize`."""

    def __init__(self, prize=1, offset=0):
        self.prize, self.offset = prize, offset

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=1000)

    def reset_env(self, key, params):
        cue = jax.random.randint(key, (), 0, 2)
        return jnp.array([2.0 * cue - 1, 0]), CueState(time=0, cue=cue)

    def step_env(self, key, state, action, params):
        is_last = state.time == 2
        reward = self.offset + self.prize * (is_last & (action == state.cue))
        state = state.replace(time=state.time + 1)
        return jnp.array([0.0, state.time]), state, reward, is_last, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-1, 1, (2,))


class Wide(Cue):
    """`Cue` with its observation tiled to `size` entries."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return jnp.resize(observation, self.size), state

    def step_env(self, key, state, action, params):
        observation, *rest = super().step_env(key, state, action, params)
        return jnp.resize(observation, self.size), *rest


class Rally(Cue):
    """From the second step on, any action but 0 ends the episode."""

    default_params = environment.EnvParams(max_steps_in_episode=50)

    def step_env(self, key, state, action, params):
        observation, state, *_ = super().step_env(key, state, action, params)
        return observation, state, action % 2, (state.time > 1) & (action > 0), {}

    def action_space(self, params):
        return spaces.Discrete(300)


class Halved(GymnaxWrapper):
    """Halves every reward."""

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = self._env.step(key, state, action, params)
        return observation, state, reward / 2, *rest


MAZE_POMDP = """\
discount: 0.9
values: reward
states: left right
actions: peek go-left go-right
observations: dark see-left see-right
T: peek identity
T: go-left uniform
T: go-right uniform
O: peek : left : see-left 1
O: peek : right : see-right 1
O: go-left : * : dark 1
O: go-right : * : dark 1
R: go-left : left : * : * 1
R: go-left : right : * : * -1
R: go-right : left : * : * -1
R: go-right : right : * : * 1
"""
