"""The adapter of NAVIX (Pignatelli et al., 2024)."""

from typing import Any

import navix
from jaxtyping import Array, PRNGKeyArray
from navix import observations
from navix.environments.environment import MAX_CATEGORICAL_VALUE
from navix.rendering.registry import PALETTE

from pcmeta.envs.suites.base import (
    SuiteAdapter,
    SuiteParams,
    SuiteState,
    encode_grid,
    flatten_features,
)
from pcmeta.errors import check_input

_ENTITY_STATE_COUNT = 4  # the player's four directions; a door has three states
_CATEGORY_COUNTS = (MAX_CATEGORICAL_VALUE, len(PALETTE.as_string()), _ENTITY_STATE_COUNT)


class NavixAdapter(SuiteAdapter):
    """A NAVIX environment with gymnax's interface, for `custom_task`.

    Args:
        env: The environment, as from `navix.make`. Its observations must be symbolic.
    """

    library = "navix"

    def __init__(self, env: Any) -> None:
        check_input(
            env.observation_fn in (observations.symbolic, observations.symbolic_first_person),
            f"observation_fn is {env.observation_fn!r}; expected navix.observations.symbolic or "
            "symbolic_first_person",
        )
        super().__init__(len(env.action_set), env.max_steps)
        self.env = env

    def reset_env(self, key: PRNGKeyArray, params: SuiteParams) -> tuple[Array, SuiteState]:
        return _convert_timestep(self.env.reset(key))

    def step_env(
        self, key: PRNGKeyArray, state: SuiteState, action: Array, params: SuiteParams
    ) -> tuple:
        env = self.env.replace(max_steps=params.max_steps_in_episode)
        previous = state.inner_state
        # Under `vmap`, the public `step` would also compute a reset, even with `disable_autoreset`.
        timestep = env._step(previous.replace(state=previous.state.replace(key=key)), action)
        return *_convert_timestep(timestep), timestep.reward, timestep.is_termination(), {}


def list_names() -> list[str]:
    """Return the names of the registered environments."""
    return list(navix.registry())


def make_env(name: str, first_person: bool = False) -> NavixAdapter:
    """Construct a registered environment.

    Args:
        name: One of `list_names()`.
        first_person: Whether the agent sees only the cells ahead of it, and not the whole grid.
    """
    observation_fn = observations.symbolic_first_person if first_person else observations.symbolic
    return NavixAdapter(navix.make(name, observation_fn=observation_fn))


def _convert_timestep(timestep: Any) -> tuple[Array, SuiteState]:
    grid = encode_grid(timestep.observation, _CATEGORY_COUNTS)
    observation = flatten_features([grid], "Give first_person=true")
    # The cache is an image of the grid, which only rendering reads.
    inner_state = timestep.replace(observation=None, state=timestep.state.replace(cache=None))
    return observation, SuiteState(timestep.t, inner_state)
