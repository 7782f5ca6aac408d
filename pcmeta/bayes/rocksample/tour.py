"""A lower bound on RockSample's value at any belief, from the policies that follow one fixed tour.

Such a policy visits the rocks in the tour's order. It skips a rock, samples it unchecked, or checks
it in its own cell, where the sensor is exact, and samples it if it is good. Rocks are independent,
so one backward pass along the tour gives the exact return of the best such policy.
"""

import itertools
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.envs.rocksample import EXIT_REWARD, ROCK_REWARD, RockSample

# The maximum steps at a rock for each option: sample it unchecked, or check it first.
_MAX_STEPS_AT_ROCK = np.array([1, 2], np.int32)
_MEAN_STEPS_AT_ROCK = 1.5  # a check, and a sample with probability ½
# Orders are compared at a discount of at most this, because at γ = 1 they all have the same value.
_MAX_ORDERING_GAMMA = 0.99


class RockTour(struct.PyTreeNode):
    """An order in which to visit the rocks. All `rocks` axes are in that order.

    Attributes:
        order: The environment's index of each rock.
        rock_cells: The cell of each rock.
        travel_discounts: γ to the power of the distance from each cell to each rock.
        steps_to_finish: The maximum steps from each cell to the exit, if the tour is joined at each
            rock. The steps spent at that rock are excluded.
        exit_values: The return of driving straight to the exit.
        exit_steps: The number of steps that this takes.
        gamma: The discount γ.
    """

    order: Int[np.ndarray, " rocks"]
    rock_cells: Int[np.ndarray, " rocks"]
    travel_discounts: Float[np.ndarray, "cells rocks"]
    steps_to_finish: Int[np.ndarray, "cells rocks"]
    exit_values: Float[np.ndarray, " cells"]
    exit_steps: Int[np.ndarray, " cells"]
    gamma: float

    @classmethod
    def plan(cls, env: RockSample, gamma: float) -> Self:
        """Choose an order for the rocks of `env`, and tabulate it for the discount `gamma`."""
        order = _optimize_order(env, min(gamma, _MAX_ORDERING_GAMMA))
        rock_cells, distances = env.rock_cells[order], env.rock_distances[:, order]
        exit_steps = env.exit_distances + 1
        next_rock_distances = distances[rock_cells[:-1], np.arange(1, env.rocks)]
        leg_steps = np.append(
            next_rock_distances + _MAX_STEPS_AT_ROCK.max(), exit_steps[rock_cells[-1]]
        )
        return cls(
            order,
            rock_cells,
            travel_discounts=gamma**distances,
            steps_to_finish=distances + leg_steps[::-1].cumsum()[::-1],
            exit_values=EXIT_REWARD * gamma**env.exit_distances,
            exit_steps=exit_steps,
            gamma=gamma,
        )

    def compute_value(
        self, cell: Array, good_probabilities: Float[Array, " rocks"], remaining_steps: Array
    ) -> Array:
        """Compute the best return of joining the tour at any rock, or of exiting directly.

        Args:
            cell: The rover's cell.
            good_probabilities: The probability that each rock is good, in the environment's order.
            remaining_steps: The steps until the horizon. Options that may take more count as 0.

        Returns:
            The return, a scalar.
        """
        tour = jax.tree.map(jnp.asarray, self)
        can_finish = tour.steps_to_finish[cell, :, None] + _MAX_STEPS_AT_ROCK <= remaining_steps
        discounts = can_finish * tour.travel_discounts[cell, :, None]
        join_values = discounts * tour._compute_rock_values(good_probabilities[tour.order])
        exit_value = (tour.exit_steps[cell] <= remaining_steps) * tour.exit_values[cell]
        return jnp.maximum(join_values.max(), exit_value)

    def _compute_rock_values(
        self, good_probabilities: Float[Array, " rocks"]
    ) -> Float[Array, "rocks 2"]:
        """Return the value at each rock of sampling it unchecked, and of checking it first."""
        gamma = self.gamma

        def back_up_rock(departure_values: Array, rock: tuple[Array, ...]) -> tuple[Array, Array]:
            # `departure_values` is the value of leaving each rock for a later one or for the exit.
            index, p_good, travel_discounts = rock
            next_value = departure_values[index]
            unchecked = ROCK_REWARD * (2 * p_good - 1) + gamma * next_value
            checked = gamma * (
                p_good * (ROCK_REWARD + gamma * next_value) + (1 - p_good) * next_value
            )
            visit_values = travel_discounts * jnp.maximum(unchecked, checked)
            return jnp.maximum(departure_values, visit_values), jnp.stack([unchecked, checked])

        indices = jnp.arange(len(good_probabilities))
        rocks = indices, good_probabilities, self.travel_discounts[self.rock_cells].T
        exit_values = jnp.asarray(self.exit_values[self.rock_cells])
        return jax.lax.scan(back_up_rock, exit_values, rocks, reverse=True)[1]


def _optimize_order(env: RockSample, gamma: float) -> Int[np.ndarray, " rocks"]:
    """Search locally for the order with the highest return, if every rock is checked."""
    distances, rock_cells = env.rock_distances, env.rock_cells

    def estimate_returns(orders: np.ndarray) -> np.ndarray:
        visited_cells: np.ndarray = rock_cells[orders]
        previous_cells = np.insert(visited_cells[:, :-1], 0, env.start_cell, axis=1)
        finish_times = (distances[previous_cells, orders] + _MEAN_STEPS_AT_ROCK).cumsum(1)
        exit_times = finish_times[:, -1] + env.exit_distances.take(visited_cells[:, -1])
        return ROCK_REWARD / 2 * (gamma**finish_times).sum(1) + EXIT_REWARD * gamma**exit_times

    order = np.argsort(rock_cells % env.size, kind="stable").tolist()  # from west to east
    while True:
        candidates = np.array([order, *_generate_neighbours(order)])
        best_index = estimate_returns(candidates).argmax()
        if best_index == 0:
            return candidates[0]
        order = candidates[best_index].tolist()


def _generate_neighbours(order: list[int]) -> Iterator[list[int]]:
    """Yield `order` with one segment reversed (2-opt) or rotated (Or-opt), in every way."""
    for first, last in itertools.combinations(range(len(order)), 2):
        prefix, segment, suffix = order[:first], order[first : last + 1], order[last + 1 :]
        yield prefix + segment[::-1] + suffix
        for shift in range(1, len(segment)):
            yield prefix + segment[shift:] + segment[:shift] + suffix
