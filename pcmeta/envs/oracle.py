"""The oracle bandit, in which the reward of one suboptimal arm identifies the best arm."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import EnvParams
from jaxtyping import Array, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.bandit import Bandit

TARGET_COUNT = 10
ORACLE_ARM = TARGET_COUNT  # the last action

# PAYOUTS[target, arm] is the reward: 5 for the target, 1 for another ordinary arm, and
# (target + 1) / 10 for the oracle arm.
PAYOUTS = np.column_stack([1 + 4 * np.eye(TARGET_COUNT), np.arange(1, TARGET_COUNT + 1) / 10])


@dataclass(frozen=True)
class OracleBandit(Bandit):
    """Ten ordinary arms, of which one is the target, and an oracle arm whose reward encodes it."""

    actions = DiscreteActions(TARGET_COUNT + 1)
    reward_levels = tuple(np.unique(PAYOUTS).tolist())
    default_params = EnvParams(max_steps_in_episode=6)

    def sample_means(self, key: PRNGKeyArray) -> Array:
        return jnp.asarray(PAYOUTS, jnp.float32)[jax.random.randint(key, (), 0, TARGET_COUNT)]
