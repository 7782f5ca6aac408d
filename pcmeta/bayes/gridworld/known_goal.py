"""The optimal values of a grid whose goal is known."""

from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from pcmeta.envs.gridworld import GoalGrid


class KnownGoalValues(NamedTuple):
    """The hits from each timestep on, discounted from that timestep. The last row is zero.

    Attributes:
        current_episode: The hits in that timestep's episode, by the distance to the goal.
        later_episodes: The hits in all later episodes, by the goal's distance from the start.
    """

    current_episode: Float[np.ndarray, "timesteps distances"]
    later_episodes: Float[np.ndarray, "timesteps distances"]

    @classmethod
    def plan(cls, env: GoalGrid, horizon: int, gamma: float) -> Self:
        """Run backward induction in `env`, for `horizon` steps at discount `gamma`."""
        distances = np.arange(2 * env.size - 1)
        next_distances = np.maximum(distances - 1, 0)
        current, later = np.zeros((2, horizon + 1, len(distances)))
        for step in reversed(range(horizon)):
            current[step] = next_distances == 0
            later[step] = gamma * later[step + 1]
            if env.is_episode_start(step + 1):
                later[step] += gamma * current[step + 1]
            else:
                current[step] += gamma * current[step + 1, next_distances]
        return cls(current, later)

    def get_value(self, step: Any, distance: Any, start_distance: Any) -> Any:
        """Return the hits from `step` on, for a goal at `distance` and at `start_distance`."""
        return self.current_episode[step, distance] + self.later_episodes[step, start_distance]

    def get_discovery_value(self, step: Any, start_distance: Any) -> Any:
        """Return the hits from `step` on, if that step ends on a goal at `start_distance`."""
        return self.get_value(step, 0, start_distance)
