"""Baselines for RockSample: the uniform policy's return, and an upper bound on any policy's."""

import math

import numpy as np

from pcmeta.envs.rocksample import EXIT_REWARD, ROCK_REWARD, RockSample

MAX_BOUNDED_ROCKS = 12  # the upper bound enumerates 3^rocks knowledge states
_BAD, _GOOD, _UNKNOWN = range(3)


def compute_uniform_return(env: RockSample, horizon: int, gamma: float) -> float:
    """Compute the uniform policy's exact return in `env`, for `horizon` steps at discount `gamma`.

    A rock's first sample has the expected reward 0, and each later one −10. The random walk does
    not depend on the rocks, so each rock's penalties are computed independently.
    """
    cell_count, action_count = env.size**2, env.actions.count
    cells, actions = np.ogrid[:cell_count, :action_count]
    is_exit = env.is_exit(cells, actions)
    transitions = np.zeros((cell_count, cell_count))
    np.add.at(transitions, (cells, env.next_cells), ~is_exit / action_count)
    sample_probability = (env.rock_distances == 0) / action_count  # [cells, rocks]

    exit_values = np.zeros(cell_count)
    # The expected future penalty by cell and rock, before and after the rock's first sample.
    penalty_before, penalty_after = np.zeros((2, *sample_probability.shape))
    for _ in range(horizon):
        exit_values = EXIT_REWARD * is_exit.mean(1) + gamma * transitions @ exit_values
        first_sample_penalty = sample_probability * (penalty_after - penalty_before)
        penalty_before = gamma * (transitions @ penalty_before + first_sample_penalty)
        penalty_after = ROCK_REWARD * sample_probability + gamma * (transitions @ penalty_after)
    return float(exit_values[env.start_cell] - penalty_before[env.start_cell].sum())


def compute_upper_bound(env: RockSample, gamma: float) -> float:
    """Compute the optimal return of a relaxation with a perfect sensor and no time limit.

    In the relaxation, checking before moving is never worse, so decisions are needed only at the
    start cell and at the rocks. A knowledge state is an integer with one base-3 digit per rock.
    Every check or sample lowers a digit, so states are solved by ascending digit sum.

    Args:
        env: The environment.
        gamma: The discount γ.

    Returns:
        The bound, or NaN if there are more than `MAX_BOUNDED_ROCKS` rocks.
    """
    if env.rocks > MAX_BOUNDED_ROCKS:
        return math.nan
    decision_cells = np.append(env.rock_cells, env.start_cell)
    travel_discounts = gamma ** env.rock_distances[decision_cells]
    strides = 3 ** np.arange(env.rocks)
    digits = (np.arange(3**env.rocks)[:, None] // strides % 3).astype(np.int8)
    digit_sums = digits.sum(1)

    exit_values = EXIT_REWARD * gamma ** env.exit_distances[decision_cells]
    values = np.tile(exit_values, (len(digits), 1))  # [knowledge states, decision cells]
    for digit_sum in range(1, _UNKNOWN * env.rocks + 1):
        level = np.flatnonzero(digit_sums == digit_sum)
        for rock, stride in enumerate(strides):
            for status, sample_reward in (_GOOD, ROCK_REWARD), (_UNKNOWN, 0.0):
                states = level[digits[level, rock] == status]
                bad_states = states - (status - _BAD) * stride  # the same, with this rock bad
                value_at_rock = sample_reward + gamma * values[bad_states, rock, None]
                best_values = travel_discounts[:, rock] * value_at_rock
                if status == _UNKNOWN:
                    good_states = bad_states + _GOOD * stride
                    check_values = gamma * (values[bad_states] + values[good_states]) / 2
                    best_values = np.maximum(best_values, check_values)
                values[states] = np.maximum(values[states], best_values)
    return float(values[-1, -1])
