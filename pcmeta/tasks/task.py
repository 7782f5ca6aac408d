"""The `Task` class, and the records that it is built from."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnax.environments.environment import EnvParams
from jaxtyping import PRNGKeyArray

from pcmeta.agents.bayes import BayesAgent
from pcmeta.agents.network import AgentNetwork, make_network
from pcmeta.agents.uniform import get_cached_random_episodes
from pcmeta.config.agents import AgentConfig
from pcmeta.envs.actions import ActionSpace
from pcmeta.envs.base import Environment
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.envs.rollout import collect_episodes
from pcmeta.errors import PcmetaError
from pcmeta.pomdp import planning
from pcmeta.protocols import Agent, BayesReference, History, State
from pcmeta.tasks.reference_info import ReferenceInfo
from pcmeta.utils.progress import track_stage
from pcmeta.utils.reference_returns import ReferenceReturns
from pcmeta.utils.static import as_pytree

OBJECT_FAMILY = "object"  # the family of a task that was constructed in Python and has no spec

# Builds a Bayes reference from the horizon and the discount.
ReferencePlanner = Callable[[int, float], BayesReference]


class SpaceLabels(NamedTuple):
    """The names of a task's discrete actions and observations, by index. Empty if it has none."""

    actions: tuple[str, ...] = ()
    observations: tuple[str, ...] = ()


class TaskComponents(NamedTuple):
    """The fields of a `Task` that do not depend on its horizon and discount."""

    env: Environment
    planner: ReferencePlanner | None
    labels: SpaceLabels = SpaceLabels()


class OriginalEnv(NamedTuple):
    """A user's gymnax environment and its parameters, before pcmeta adapts them."""

    env: Any
    params: Any


class RewardStatistics(NamedTuple):
    """The mean and the standard deviation of the reward of one step."""

    mean: np.floating
    std: np.floating


@jax.tree_util.register_static
@dataclass(frozen=True)
class Task:
    """An environment with a horizon, a discount and, optionally, a Bayes reference.

    `jit` treats a task as a static argument. Tasks that have the same `env`, `horizon`, `gamma`
    and `bootstrap` are equal, and so share compiled programs.

    Attributes:
        name: The name in tables and messages.
        family: The family of its spec, or `OBJECT_FAMILY` if it has no spec.
        identity: A canonical description, which is the same for equivalent specs.
        env: The environment.
        horizon: The maximum number of steps in an episode, or in all of `env.episode_count`.
        gamma: The discount γ.
        planner: Builds the Bayes reference from `horizon` and `gamma`. None if there is none.
        bootstrap: Whether the horizon truncates episodes, so that the critic bootstraps there.
        labels: The names of the actions and the observations.
        model_file_content: The content of the .POMDP file that defines the task, if one does.
        original_env: The environment and the parameters that were passed to `custom_task`.
        requested_horizon: The `horizon` that was passed to `custom_task`.
    """

    name: str = field(compare=False)
    family: str = field(compare=False)
    identity: str = field(compare=False)
    env: Environment = field(repr=False)
    horizon: int
    gamma: float
    planner: ReferencePlanner | None = field(compare=False, repr=False)
    bootstrap: bool = False
    labels: SpaceLabels = field(default=SpaceLabels(), compare=False, repr=False)
    model_file_content: bytes | None = field(default=None, compare=False, repr=False)
    original_env: OriginalEnv | None = field(default=None, compare=False, repr=False)
    requested_horizon: int | None = field(default=None, compare=False, repr=False)

    @property
    def params(self) -> Any:
        """The gymnax parameters to pass to `env`."""
        return EnvParams(max_steps_in_episode=self.horizon)

    @property
    def actions(self) -> ActionSpace:
        """The action space."""
        return self.env.actions

    @property
    def observation_size(self) -> int:
        """The length of a flattened observation."""
        return self.env.observation_size

    @property
    def spaces(self) -> tuple[ActionSpace, int]:
        """The action space and the observation size. An agent can act in any task with the same."""
        return self.actions, self.observation_size

    @property
    def random_episodes(self) -> History:
        """A fixed sample of episodes of the uniform policy, from which defaults are derived."""
        return get_cached_random_episodes(self.env, self.horizon)

    @property
    def random_reward_statistics(self) -> RewardStatistics:
        """The statistics of the rewards in `random_episodes`, excluding padding."""
        history = self.random_episodes
        rewards, is_valid = history.steps.reward, np.asarray(history.mask) > 0
        return RewardStatistics(np.mean(rewards, where=is_valid), np.std(rewards, where=is_valid))

    @functools.cached_property
    def fixed_episode_length(self) -> int | None:
        """The length of every episode in `random_episodes`, or None if their lengths differ."""
        if not self.env.can_end_early:
            return self.horizon
        lengths = np.unique(self.random_episodes.mask.sum(0))
        return int(lengths[0]) if len(lengths) == 1 else None

    @property
    def has_reference(self) -> bool:
        """Whether the task has a Bayes reference. Reading this does not plan it."""
        return self.planner is not None

    @functools.cached_property
    def bayes(self) -> BayesReference:
        """The Bayes reference, planned on first use. Raises `PcmetaError` if there is none."""
        if self.planner is None:
            raise PcmetaError(f"{self.name} has no Bayes reference")
        with track_stage(f"planning the Bayes reference of {self.name}"):
            return as_pytree(self.planner(self.horizon, self.gamma))

    @functools.cached_property
    def bayes_in_float64(self) -> BayesReference:
        """`bayes` with its arrays on the device, for use inside `with jax.enable_x64():`."""
        # JAX caches its float32 conversion of an array object, so each array gets a new view.
        views = jax.tree.map(lambda leaf: np.asarray(leaf).view(), self.bayes)
        with jax.enable_x64():
            return jax.device_put(views)

    @functools.cached_property
    def reference_info(self) -> ReferenceInfo:
        """The optional attributes of `bayes`. Raises `PcmetaError` if there is no reference."""
        return ReferenceInfo.from_reference(self.bayes)

    @property
    def reference_returns(self) -> ReferenceReturns:
        """The returns that regret and score are measured against. All NaN without a reference."""
        if not self.has_reference:
            return ReferenceReturns(value=math.nan, upper=math.nan, random=math.nan)
        return self.reference_info.returns

    def compute_uniform_return(self) -> float:
        """Return the exact return of the uniform policy. The task must have a Bayes reference.

        A finite POMDP is not planned for this, so the planner's size limits do not apply.
        """
        if not isinstance(self.env, FiniteEnvironment):
            return self.bayes.random
        model = self.env.model
        return planning.compute_uniform_return(
            model.dynamics(), model.start, self.horizon, self.gamma
        )

    def bayes_agent(self, epsilon: float = 0.0) -> BayesAgent:
        """Return the agent that is `epsilon`-greedy with respect to the Bayes reference."""
        return BayesAgent(self.bayes, self.observation_size, epsilon)

    def build_network(self, agent: AgentConfig) -> AgentNetwork:
        """Return the network that `agent` configures, sized for this task."""
        return make_network(agent, self.env, self.horizon, self.gamma)

    def play(
        self, agent: Agent, key: PRNGKeyArray, episodes: int, **options: Any
    ) -> tuple[History, State]:
        """Collect a batch of complete episodes.

        Args:
            agent: The agent that acts.
            key: The PRNG key of the environment and the policy.
            episodes: The number of episodes.
            **options: Keyword arguments of `collect_episodes`.

        Returns:
            The episodes, and the agent's state before each action, with axes [time, episodes].
        """
        return collect_episodes(agent, self.env, key, self.horizon, episodes, **options)
