"""A learned agent's network: a cell over (o_t, a_{t−1}, r_{t−1}), a head, and an optional model."""

from typing import Any, NamedTuple

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcmeta.agents.predictive_model import ModelLoss, PredictiveModel
from pcmeta.agents.states import Hidden, RecurrentState
from pcmeta.config.agents import AgentConfig
from pcmeta.config.setting_values import is_custom_code
from pcmeta.config.settings import ModelSettings
from pcmeta.envs.actions import ActionSpace
from pcmeta.envs.base import Environment
from pcmeta.errors import check_input
from pcmeta.nn.cells import make_cell
from pcmeta.nn.cells.base import SegmentContext
from pcmeta.nn.layers import ActorCritic, LayerInitializer, Linear
from pcmeta.protocols import Experience, History, RolloutSegments, TrajectoryBatch
from pcmeta.utils.pytrees import select_tree


class _Initializers(NamedTuple):
    hidden: LayerInitializer  # of the posterior, and of the head's hidden layers
    head_output: LayerInitializer
    decoder: LayerInitializer


# By the `layer_init` setting.
_INITIALIZERS = {
    "normal": _Initializers(
        hidden=LayerInitializer(),
        head_output=LayerInitializer(gain=0.01),  # the initial policy is nearly uniform
        decoder=LayerInitializer(),
    ),
    "normc": _Initializers(
        hidden=LayerInitializer("normc", 5 / 3),
        head_output=LayerInitializer("normc", 5 / 3),
        decoder=LayerInitializer("uniform"),
    ),
}


class AgentNetwork(nn.Module):
    """The layers of a learned agent. Its methods take normalized inputs.

    RL² is a cell and a linear head. The predictive agent adds a belief, and a model that trains it.
    The network holds no training coefficient, so agents that differ only in those share programs.

    Attributes:
        encoder: The recurrent cell.
        posterior: The layer from the cell's output to the belief, if there is a belief.
        head: The actor and the critic.
        model: The decoders of the predictive loss, if there is one.
        actions: The action space.
        observation_size: The length of an observation.
        has_bottleneck: Whether the head reads the belief, and not the cell's output.
        stops_gradient: Whether the head's gradient is stopped at its input.
        has_built_in_cell: Whether `encoder` is a `SequenceCell`, and not a user's cell.
        code_digest: Distinguishes the `jit` cache entries of a user's cell whose globals changed.
    """

    encoder: nn.RNNCellBase
    posterior: Linear | None
    head: ActorCritic
    model: PredictiveModel | None
    actions: ActionSpace
    observation_size: int
    has_bottleneck: bool
    stops_gradient: bool
    has_built_in_cell: bool
    code_digest: str = ""

    def setup(self) -> None:
        if self.model is not None:
            nn.share_scope(self, self.model)  # checkpoints store the decoders at the top level

    def __call__(self, history: History, key: PRNGKeyArray, settings: ModelSettings) -> Any:
        """Call every layer once, so that `init` creates all parameters."""
        state = self.initial_state(history.first_observation[0])
        hidden = jnp.broadcast_to(state.hidden, (*history.mask.shape, len(state.hidden)))
        policy = self.policy(state)
        return policy, self.model and self.compute_model_loss(hidden, history, key, settings)

    def initial_state(self, observation: Array) -> RecurrentState:
        """Return the state at step 0, given the first `observation`."""
        inputs = self._make_first_input(observation)
        return self._step_cell(self._init_carry(inputs), inputs)

    def update(self, state: RecurrentState, experience: Experience) -> RecurrentState:
        """Return `state` after one step's `experience`."""
        return self._step_cell(state.carry, self._make_input(experience))

    def step_lane(self, carry: Any, last_transition: Experience, timestep: Array) -> RecurrentState:
        """Compute `initial_state` if `timestep` is 0 and `update` otherwise, in one cell step.

        See `LearnedAgent.step_lane` for the arguments.
        """
        inputs = self._make_lane_input(last_transition, timestep)
        initial_carry = self._init_carry(inputs)
        return self._step_cell(select_tree(timestep > 0, carry, initial_carry), inputs)

    def unroll(self, history: TrajectoryBatch, rollout_states: RecurrentState | None) -> Hidden:
        """Compute a built-in cell's outputs along `history`. See `LearnedAgent.unroll`."""
        cached = rollout_states and (rollout_states.carry, rollout_states.gates)
        if isinstance(history, RolloutSegments):
            inputs = self._make_lane_input(history.last_transition, history.clock)
            return self.encoder.unroll(inputs, cached, SegmentContext(history.carry, history.clock))
        first_input = self._make_first_input(history.first_observation)
        inputs = jnp.concatenate([first_input[None], self._make_input(history.steps)[:-1]])
        return self.encoder.unroll(inputs, cached)

    def policy(self, state: RecurrentState) -> distrax.Distribution:
        """Return the action distribution in `state`."""
        policy, _ = self.compute_policy_and_critic(state.hidden)
        return policy

    def compute_policy_and_critic(self, hidden: Hidden) -> tuple[distrax.Distribution, Array]:
        """Return the action distribution and the critic's output, from the cell's `hidden`."""
        return self.apply_head(self.compute_head_input(hidden))

    def compute_belief(self, hidden: Hidden) -> Array:
        """Return the belief's mean, and then a Gaussian belief's log-variance, from `hidden`.

        The log-variance excludes the constant offset in the `log_variance` setting.
        """
        assert self.posterior is not None
        return self.posterior(hidden)

    def compute_head_input(self, hidden: Hidden) -> Array:
        """Return the features that the head reads: the belief, or `hidden` itself."""
        features = self.compute_belief(hidden) if self.has_bottleneck else hidden
        return jax.lax.stop_gradient(features) if self.stops_gradient else features

    def apply_head(self, features: Array) -> tuple[distrax.Distribution, Array]:
        """Return the action distribution and the critic's output, from the head's `features`."""
        actor_output, critic_output = self.head(features)
        return self.actions.make_distribution(actor_output), critic_output[..., 0]

    def compute_model_loss(
        self, hidden: Hidden, history: TrajectoryBatch, key: PRNGKeyArray, settings: ModelSettings
    ) -> ModelLoss:
        """Compute the loss of `PredictiveModel`, on the beliefs of the cell's outputs `hidden`."""
        assert self.model is not None and self.posterior is not None
        belief = self.posterior.apply_split(hidden, 2 if self.model.is_gaussian else 1)
        return self.model(belief, history, key, settings)

    def _init_carry(self, inputs: Array) -> Any:
        return self.encoder.initialize_carry(jax.random.key(0), inputs.shape)

    def _step_cell(self, carry: Any, inputs: Array) -> RecurrentState:
        if self.has_built_in_cell:
            return RecurrentState.from_cell_outputs(*self.encoder.step(carry, inputs))
        results = self.encoder(carry, inputs)
        is_pair = isinstance(results, tuple) and len(results) == 2
        check_input(
            is_pair and getattr(results[1], "ndim", None) == inputs.ndim,
            f"the cell {type(self.encoder).__name__} returns shapes "
            f"{jax.tree.map(lambda leaf: getattr(leaf, 'shape', ()), results)}; "
            "expected a pair of its carry and one vector",
        )
        return RecurrentState.from_cell_outputs(*results)

    def _make_input(self, experience: Experience) -> Array:
        action = self.actions.encode_action(experience.action)
        return jnp.concatenate([experience.observation, action, experience.reward[..., None]], -1)

    def _make_lane_input(self, last_transition: Experience, timestep: Array) -> Array:
        """Return `_make_input`, with the action and the reward set to 0 where `timestep` is 0."""
        action = self.actions.encode_action(last_transition.action)
        action, reward = SegmentContext.reset_at_episode_start(
            (action, last_transition.reward[..., None]), timestep
        )
        return jnp.concatenate([last_transition.observation, action, reward], -1)

    def _make_first_input(self, observation: Array) -> Array:
        # No action is encoded as all zeros, so the first input differs from every later one.
        action_size = jax.eval_shape(self.actions.encode_action, self.actions.example_action).size
        zeros = jnp.zeros((*observation.shape[:-1], action_size + 1), jnp.float32)
        return jnp.concatenate([observation, zeros], -1)


def make_network(agent: AgentConfig, env: Environment, horizon: int, gamma: float) -> AgentNetwork:
    """Build the network of an agent for a task.

    Args:
        agent: The agent's configuration.
        env: It gives the sizes of observations and actions.
        horizon: The task's horizon, from which some cells take their time constants.
        gamma: The discount of any successor features.
    """
    settings = agent.settings
    initializers = _INITIALIZERS[settings.layer_init]
    # Only the ELBO trains a variance.
    is_gaussian = settings.belief == "gaussian" and settings.objective != "successor"
    posterior = model = None
    if agent.has_model or agent.has_bottleneck:
        posterior = Linear((2 if is_gaussian else 1) * settings.latent, initializers.hidden)
    if agent.has_model:
        model = PredictiveModel.from_settings(
            settings, env, gamma, is_gaussian, initializers.decoder
        )
    hidden_sizes = (settings.policy_units,) if agent.has_bottleneck else ()
    separate_critic = settings.separate_critic and agent.has_bottleneck
    head = ActorCritic(
        hidden_sizes,
        env.actions.head_size,
        separate_critic,
        initializers.hidden,
        initializers.head_output,
    )
    return AgentNetwork(
        encoder=make_cell(settings, horizon),
        posterior=posterior,
        head=head,
        model=model,
        actions=env.actions,
        observation_size=env.observation_size,
        has_bottleneck=agent.has_bottleneck,
        stops_gradient=agent.kind == "predictive" and not settings.end_to_end,
        has_built_in_cell=not is_custom_code("cell", settings.cell),
        code_digest=agent.code_digest,
    )
