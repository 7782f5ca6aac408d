"""The `Trainer` base class: a pure `init` and `update` for one seed, and the state they share."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.network import AgentNetwork
from pcmeta.agents.scales import InputScales
from pcmeta.agents.uniform import collect_random_episodes
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.config.agents import AgentConfig
from pcmeta.config.settings import TRACED_SETTINGS, Settings
from pcmeta.envs.nonfinite import NonfiniteFlags, detect_nonfinite
from pcmeta.protocols import History, TrajectoryBatch
from pcmeta.tasks import Task
from pcmeta.training import user_losses
from pcmeta.training.diagnostics import Diagnostics, init_diagnostic_sums
from pcmeta.training.lanes import LaneState
from pcmeta.training.optimizers import make_optimizer
from pcmeta.training.replay_buffer import init_buffer, swap_time_and_episode_axes
from pcmeta.training.rollouts import collect_rollout, init_microbatch_lanes
from pcmeta.utils.pytrees import index_tree


class Weights(NamedTuple):
    """The arrays that define a learned agent.

    Attributes:
        params: The network's parameters, and those of any user losses.
        scales: The input normalization, or None if the `normalize` setting is off.
    """

    params: PyTree
    scales: InputScales | None


class TrainState(NamedTuple):
    """The training state of one seed.

    Attributes:
        seed: The integer from which every PRNG key is derived.
        params: The network's parameters, and those of any user losses.
        scales: The input normalization, or None if the `normalize` setting is off.
        opt_state: The optimizer's state.
        replay_buffer: Past episodes for the model loss, or None if the agent has no buffer.
        lanes: The lanes, with leading axes (microbatch, lane). None if rollouts are whole episodes.
        diagnostic_sums: Each diagnostic's sum over updates, and their count under `updates`.
        nonfinite_flags: Whether a user's environment has returned a non-finite value at any step so
            far. None for a built-in environment.
    """

    seed: Array
    params: PyTree
    scales: InputScales | None
    opt_state: PyTree
    replay_buffer: TrajectoryBatch | None
    lanes: LaneState | None
    diagnostic_sums: Diagnostics
    nonfinite_flags: NonfiniteFlags | None = None


class UpdateInfo(NamedTuple):
    """The metrics of one update.

    Attributes:
        env_steps: The number of environment steps, without padding.
        diagnostics: Losses and other scalars, by name.
    """

    env_steps: Array
    diagnostics: Diagnostics


class Trainer(struct.PyTreeNode):
    """Trains one agent on one task. An algorithm is a subclass that implements `update`.

    Sizes are static and coefficients are traced, so trainers that differ only in coefficients or
    in training length share a compiled program.

    Attributes:
        task: The task to train on.
        static_config: The agent's configuration, with defaults in place of the traced settings.
        batched: Whether to vectorize over microbatches, as suits a GPU. It changes the speed, and
            the result only by rounding.
        coefficients: The values of the traced settings, by name.
        total_updates: The length of training, over which the schedules run.
        earlier_updates: The updates that the initial weights received in earlier runs.
        allows_refresh: False omits SOAP's refresh from the program. See `drop_unused_refresh`.
    """

    task: Task = struct.field(pytree_node=False)
    static_config: AgentConfig = struct.field(pytree_node=False)
    batched: bool = struct.field(pytree_node=False)
    coefficients: Mapping[str, ArrayLike]
    total_updates: ArrayLike
    earlier_updates: ArrayLike
    allows_refresh: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def create(
        cls, task: Task, agent: AgentConfig, batched: bool = False, earlier_updates: int = 0
    ) -> Self:
        """Return a trainer for `agent` on `task`. See the class for the other arguments."""
        settings = agent.settings
        return cls(
            task=task,
            static_config=agent.to_static_config(),
            batched=batched,
            coefficients={name: np.float32(getattr(settings, name)) for name in TRACED_SETTINGS},
            total_updates=np.float32(settings.count_updates(task.horizon)),
            earlier_updates=np.uint32(earlier_updates),
        )

    @property
    def config(self) -> AgentConfig:
        """The agent's configuration, with the traced coefficients filled in."""
        return self.static_config.replace_settings(**self.coefficients)

    @property
    def settings(self) -> Settings:
        """The settings of `config`."""
        return self.config.settings

    @property
    def network(self) -> AgentNetwork:
        """The agent's network, which does not depend on the coefficients."""
        return self.task.build_network(self.static_config)

    @property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        """The optimizer of all parameters, with its learning rate schedules."""
        return make_optimizer(self.config, self.batched)

    def init(self, seed: ArrayLike, initial_weights: Weights | None = None) -> TrainState:
        """Return the training state before the first update.

        Args:
            seed: The integer from which every PRNG key is derived.
            initial_weights: Pretrained weights to use in place of random ones.
        """
        task, settings = self.task, self.settings
        init_key = derive_key(seed, Stream.INIT)
        random_episodes = collect_random_episodes(task.env, task.horizon, seed)
        params, scales = self._init_params(init_key, random_episodes), None
        if initial_weights is not None:
            pretrained_params, scales = initial_weights
            params = user_losses.merge_pretrained_params(params, pretrained_params)
        elif settings.normalize:
            scales = InputScales.from_history(random_episodes, task.env.binary_rewards)
        agent = LearnedAgent(self.network, params, scales)
        lanes_key = derive_key(seed, Stream.LANES, self.earlier_updates)
        lanes = init_microbatch_lanes(task, settings, agent, lanes_key)
        return TrainState(
            seed=jnp.asarray(seed),
            params=params,
            scales=scales,
            opt_state=self.optimizer.init(params),
            replay_buffer=self._init_replay_buffer(agent, lanes),
            lanes=lanes,
            diagnostic_sums=init_diagnostic_sums(self.static_config),
            nonfinite_flags=detect_nonfinite(task.env, random_episodes),
        )

    def update(self, state: TrainState, update_index: Array) -> tuple[TrainState, UpdateInfo]:
        """Collect one batch of experience and learn from it.

        Args:
            state: The training state.
            update_index: The number of earlier updates in this run.

        Returns:
            The new state, with `diagnostic_sums` unchanged, and the update's metrics.
        """
        raise NotImplementedError

    def get_agent(self, state: TrainState) -> LearnedAgent:
        """Return the agent with the weights of `state`."""
        return LearnedAgent(self.network, state.params, state.scales)

    def get_progress(self, update_index: ArrayLike) -> Array:
        """Return the schedules' argument at `update_index`: 0 at the first, and 1 at the last."""
        return jnp.divide(update_index, jnp.maximum(self.total_updates - 1, 1))

    def derive_update_key(
        self, state: TrainState, update_index: Array, stream: Stream
    ) -> PRNGKeyArray:
        """Return the PRNG key of `stream` at `update_index`, for the seed of `state`.

        The index is offset by `earlier_updates`, so pretrained weights train on new episodes.
        """
        return derive_key(state.seed, stream, jnp.uint32(update_index) + self.earlier_updates)

    def _init_params(self, key: PRNGKeyArray, example: History) -> PyTree:
        # Unlike `self.network`, this one has the coefficients, which scale the initial weights.
        network = self.task.build_network(self.config)
        params = network.init(key, example, key, self.settings)["params"]
        hidden_shape = jax.eval_shape(LearnedAgent(self.network, params).unroll, example)
        losses = self.static_config.losses
        return params | user_losses.init_all_loss_params(losses, key, hidden_shape, example)

    def _init_replay_buffer(
        self, agent: LearnedAgent, lanes: LaneState | None
    ) -> TrajectoryBatch | None:
        if not self.static_config.has_buffer:
            return None

        def collect_example() -> TrajectoryBatch:
            key, microbatch_lanes = jax.random.key(0), index_tree(lanes, 0)
            rollout = collect_rollout(self.task, self.settings, agent, key, microbatch_lanes)
            return swap_time_and_episode_axes(rollout.history)

        example = jax.eval_shape(collect_example)
        return init_buffer(self.task, example, self.settings.replay_capacity)
