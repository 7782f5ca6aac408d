"""The interfaces of agents and Bayes references, and the trajectory records that they exchange.

One time convention holds everywhere: the state at step t has seen o_0..o_t and the actions and
rewards before t. It chooses a_t, and predicts r_t and o_{t+1}.

The methods of agents and references are pure JAX functions of one episode's state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeGuard

import distrax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

State = Any  # a pytree of arrays
Vector = Float[Array, " size"]
StepIndex = Int[Array, ""]  # the zero-based timestep within an episode


class Experience(NamedTuple):
    """The transition at step t, with any leading batch axes.

    Attributes:
        action: a_t. A continuous action has one more axis than `reward`.
        reward: r_t.
        observation: o_{t+1}.
    """

    action: Shaped[Array, "..."]
    reward: Float[Array, "*batch"]
    observation: Float[Array, "*batch features"]


class History(NamedTuple):
    """A batch of whole episodes, padded to one length.

    Attributes:
        first_observation: o_0.
        steps: The transitions, with leading axes (time, episodes). Rewards and observations after
            an episode's last step are zero.
        ended: Whether the episode has terminated after each step. None if the task never
            terminates before its horizon.
    """

    first_observation: Float[Array, "episodes features"]
    steps: Experience
    ended: Bool[Array, "time episodes"] | None = None

    @property
    def mask(self) -> Float[Array, "time episodes"]:
        """1 for valid steps, and 0 for the padding after termination."""
        ones = jnp.ones(self.steps.reward.shape, jnp.float32)
        if self.ended is None:
            return ones
        return jnp.concatenate([ones[:1], ones[1:] * ~self.ended[:-1]])

    @property
    def clock(self) -> Int[np.ndarray, "time 1"]:
        """The timestep t within the episode."""
        return np.arange(len(self.steps.reward))[:, None]

    @property
    def observations(self) -> Float[Array, "time episodes features"]:
        """o_t, the observation on which each action was chosen."""
        return jnp.concatenate([self.first_observation[None], self.steps.observation[:-1]])


class RolloutSegments(NamedTuple):
    """A batch of fixed-length rollouts from lanes, which are auto-resetting environments.

    Every field except `carry` has the leading axes (time, lanes). As on a `History`, a loss can
    read `steps`, `clock`, `mask` and `observations`.

    Attributes:
        carry: The recurrent cell's carry before the first step.
        last_transition: a_{t−1}, r_{t−1} and o_t. The action and the reward are undefined where
            `clock` is 0.
        clock: The timestep t within the current episode.
        steps: a_t, r_t and o_{t+1}.
        ended: Whether the environment terminated the episode at this step.
        is_last: Whether the episode terminated, or was truncated by the horizon, at this step.
    """

    carry: State
    last_transition: Experience
    clock: Int[Array, "time episodes"]
    steps: Experience
    ended: Bool[Array, "time episodes"]
    is_last: Bool[Array, "time episodes"]

    @property
    def mask(self) -> Float[Array, "time episodes"]:
        """1 for every step, because a lane has no padding."""
        return jnp.ones(self.clock.shape, jnp.float32)

    @property
    def observations(self) -> Float[Array, "time episodes features"]:
        """o_t, the observation on which each action was chosen."""
        return self.last_transition.observation


TrajectoryBatch = History | RolloutSegments


class View(NamedTuple):
    """A representation of a state as a vector, for state machine simulation.

    Give `write` if the vector determines the whole state, and `policy` if it determines only the
    action distribution.

    Args:
        read: Maps a state to its vector.
        write: Maps a vector and the timestep to a state, which must be valid for any vector.
        policy: Maps a vector and the timestep to the action distribution.
        labels: The names of the vector's entries.
    """

    read: Callable[[State], Vector]
    write: Callable[[Vector, StepIndex], State] | None = None
    policy: Callable[[Vector, StepIndex], distrax.Distribution] | None = None
    labels: tuple[str, ...] = ()


class StateTracker(Protocol):
    """A recurrent state that is updated by each transition.

    It may also implement `HasViews`. Otherwise its only view is its flattened state.
    """

    def initial_state(self, observation: Float[Array, " features"]) -> State:
        """Return the state at step 0, given the first `observation` o_0."""

    def update(self, state: State, experience: Experience) -> State:
        """Return the state at step t + 1, given the `state` and the `experience` of step t."""


class Agent(StateTracker, Protocol):
    """A state tracker with a policy. Learned agents and the Bayes agent both implement it."""

    def policy(self, state: State) -> distrax.Distribution:
        """Return the distribution of a_t, given the `state` at step t."""


class BayesReference(StateTracker, Protocol):
    """An exact belief tracker, with the solution of the belief MDP (its plan).

    Plans are float64 tables. They are read as float64 inside `with jax.enable_x64():`, and are
    rounded to float32 outside it. The first of its views is used on optimal histories, and the
    last is the whole belief.

    It may also implement `HasValues` and `FiniteBeliefTracker`, and have these attributes:

    - `upper`: an upper bound on the optimal return, if `value` is only a lower bound.
    - `optimal = False`: `gaps` only ranks the actions, and `value` is that policy's return.
    - `blind`: the return of the best open-loop policy, which sees neither observations nor rewards.
    - `blind_upper`: an upper bound on that return, if `blind` is only a lower bound.
    """

    @property
    def value(self) -> float:
        """The Bayes-optimal expected return."""

    @property
    def random(self) -> float:
        """The expected return of the uniform policy."""

    def gaps(self, belief: State, step: StepIndex) -> Float[Array, " choices"]:
        """Return V(b) − Q(b, a), each action's negative advantage, discounted from `step`."""

    def expected_rewards(self, belief: State) -> Float[Array, " choices"]:
        """Return r(b, a), the expected immediate reward of each action under `belief`."""


class FiniteBeliefTracker(StateTracker, Protocol):
    """A belief tracker that can enumerate the next transitions."""

    def outcomes(self, belief: State, action: Array) -> tuple[Float[Array, " n"], Experience]:
        """Enumerate the n transitions that can follow `action` under `belief`.

        Returns:
            Their probabilities, of which some may be 0, and the transitions with a leading axis n.
        """


class HasTermination(Protocol):
    """A `FiniteBeliefTracker` of a task whose episodes can terminate before the horizon."""

    def ends(self, belief: State, action: Array) -> Bool[Array, " n"]:
        """Return whether each transition of `outcomes(belief, action)` is terminal."""


class HasFirstObservations(Protocol):
    """A `FiniteBeliefTracker` of a task whose first observation is random."""

    def first_observations(self) -> tuple[Float[Array, " n"], Float[Array, "n features"]]:
        """Return the probabilities of the n possible first observations, and the observations."""


class HasViews(Protocol):
    """A state tracker that defines the vectors through which its state is analysed."""

    def views(self) -> dict[str, View]:
        """Return the views by name."""


class HasValues(Protocol):
    """A Bayes reference that has state values, and so action values, in addition to gaps."""

    def belief_value(self, belief: State, step: StepIndex) -> Float[Array, ""]:
        """Return V(b), the optimal expected return from `belief`, discounted from `step`."""


class HasPosteriorSampling(Protocol):
    """A Bayes reference that also provides posterior sampling, as a baseline."""

    def make_posterior_sampling_agent(self) -> Agent:
        """Return the agent that acts for a sample from its posterior during each episode."""


def implements_protocol[Interface](
    instance: object, protocol: Callable[..., Interface]
) -> TypeGuard[Interface]:
    """Return whether `instance` has the methods that `protocol` itself defines.

    Unlike `isinstance`, this sees through the proxy that passes an ordinary object to `jit`.
    """
    return all(hasattr(instance, name) for name in vars(protocol) if not name.startswith("_"))
