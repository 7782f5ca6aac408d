"""Small random POMDPs, and brute-force reference implementations on their dense arrays."""

from collections import defaultdict
from functools import cache

import numpy as np

from pcmeta.pomdp.model import POMDP


def sample_distributions(rng, *shape, density=0.7):
    """Sample distributions along the last axis, with about the fraction `density` non-zero."""
    rows = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    rows *= (rng.random(shape) < density) | (rows == rows.max(-1, keepdims=True))
    return rows / rows.sum(-1, keepdims=True)


def sample_model(seed, states=3, actions=2, observations=2, has_terminal_state=False):
    """Sample a POMDP with zero probabilities, repeated rewards and broadcast reward axes."""
    rng = np.random.default_rng(seed)
    reward_shape = [actions, states, *np.where(rng.random(2) < 0.3, [states, observations], 1)]
    return POMDP(
        sample_distributions(rng, actions, states, states),
        sample_distributions(rng, actions, states, observations),
        rng.choice([-2.0, 0.0, 1.5], reward_shape),
        sample_distributions(rng, states),
        discount=0.9,
        terminal=np.arange(states) == 0 if has_terminal_state else None,
    )


@cache
def to_dense_arrays(model):
    """Return T, O and R as dense arrays, with R broadcast to its full shape."""
    transitions, observations = model.transitions.toarray(), model.observations.toarray()
    full_shape = (*transitions.shape, observations.shape[2])
    return transitions, observations, np.broadcast_to(model.rewards.toarray(), full_shape)


def to_dense_kernel(dynamics):
    """Return P(signal, s′ | s, a), with the axes (action, signal, state, next state)."""
    states = dynamics.kernel.shape[0]
    kernel = np.zeros((dynamics.is_possible.size, states, states))
    kernel[dynamics.branch, :, dynamics.next_state] = dynamics.kernel.T.toarray()
    return kernel.reshape(*dynamics.is_possible.shape, states, states)


def enumerate_outcomes(model, belief, action, sees_rewards):
    """Return the expected reward, and the unnormalised posterior of each signal."""
    transitions, observations, rewards = to_dense_arrays(model)
    expected_reward, posteriors = 0.0, defaultdict(lambda: np.zeros(len(belief)))
    for (state, next_state, observation), reward in np.ndenumerate(rewards[action]):
        mass = belief[state] * transitions[action, state, next_state]
        mass *= observations[action, next_state, observation]
        if mass:
            is_terminal = model.terminal is not None and model.terminal[next_state]
            posteriors[observation, reward if sees_rewards else 0.0, is_terminal][next_state] += (
                mass
            )
            expected_reward += mass * reward
    return expected_reward, posteriors


def enumerate_branches(model, belief, sees_rewards):
    """Yield each action's expected reward, and its unnormalised non-terminal posteriors."""
    for action in range(model.transitions.shape[0]):
        expected_reward, posteriors = enumerate_outcomes(model, belief, action, sees_rewards)
        yield (
            expected_reward,
            [mass for (_, _, is_terminal), mass in posteriors.items() if not is_terminal],
        )


def compute_tree_value(
    model, belief, remaining_steps, gamma, sees_rewards, aggregate=np.max, visited=None
):
    """Run expectimax. Append each (remaining steps, belief, value) to `visited`."""
    if remaining_steps == 0:
        return 0.0
    recursion_args = (remaining_steps - 1, gamma, sees_rewards, aggregate, visited)
    value = aggregate(
        [
            expected_reward
            + gamma * sum(compute_tree_value(model, mass, *recursion_args) for mass in next_beliefs)
            for expected_reward, next_beliefs in enumerate_branches(model, belief, sees_rewards)
        ]
    )
    if visited is not None:
        visited.append((remaining_steps, belief / belief.sum(), value / belief.sum()))
    return value
