"""The exact belief and plan of the oracle bandit.

The posterior is uniform over the arms that can still be the target, so a belief is a set of arms.
The plan covers all 1,024 sets, including those that the optimal policy never reaches.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from pcmeta.bayes import compute_gaps, sum_discounts
from pcmeta.bayes.uniform_sets import find_nearest_uniform_set
from pcmeta.envs.oracle import ORACLE_ARM, PAYOUTS, TARGET_COUNT
from pcmeta.protocols import Experience, StepIndex, Vector, View

# A set of targets is indexed by its bit mask.
_TARGET_BITS = 2 ** np.arange(TARGET_COUNT, dtype=np.int32)
# Half of the smallest difference between two payouts.
_PAYOUT_TOLERANCE = 0.05


class OracleBelief(NamedTuple):
    """The arms that can still be the target, and the oracle's payout (0 until it is pulled)."""

    candidates: Bool[Array, " targets"]
    oracle_payout: Float[Array, ""]


class OracleBayes(struct.PyTreeNode):
    """The Bayes reference of `OracleBandit`.

    Attributes:
        gap_table: V_t(S) − Q_t(S, a), for each set S of candidates.
        value_table: V_t(S).
        value: The optimal return.
        random: The return of the uniform policy.
    """

    gap_table: Float[np.ndarray, "time sets arms"]
    value_table: Float[np.ndarray, "time sets"]
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    is_time_invariant = True  # see `ReferenceInfo`

    @classmethod
    def plan(cls, horizon: int, gamma: float) -> Self:
        """Run backward induction for `horizon` steps at discount `gamma`.

        Q_t(S, a) is the mean over the targets k in S of payout(k, a) + γ V_{t+1}(S′), where S′ has
        the members of S for which arm a has that payout.
        """
        sets = np.arange(2**TARGET_COUNT)
        is_member = (sets[:, None] & _TARGET_BITS) > 0
        posterior = is_member / np.maximum(is_member.sum(1, keepdims=True), 1)
        same_payout_sets = np.einsum("kja,j->ka", PAYOUTS[:, None] == PAYOUTS, _TARGET_BITS)
        next_sets = sets[:, None, None] & same_payout_sets  # [sets, targets, arms]
        action_values = np.zeros((horizon + 1, len(sets), TARGET_COUNT + 1))
        for step in reversed(range(horizon)):
            next_values = action_values[step + 1].max(1)[next_sets]
            action_values[step] = np.einsum("sk,ska->sa", posterior, PAYOUTS + gamma * next_values)
        return cls(
            gap_table=compute_gaps(action_values[:-1]),
            value_table=action_values[:-1].max(-1),
            value=float(action_values[0, -1].max()),
            random=float(PAYOUTS.mean()) * sum_discounts(horizon, gamma),
        )

    def initial_state(self, observation: Array) -> OracleBelief:
        return OracleBelief(jnp.ones(TARGET_COUNT, bool), jnp.float32(0))

    def update(self, state: OracleBelief, experience: Experience) -> OracleBelief:
        action, reward = experience.action, jnp.float32(experience.reward)
        is_consistent = jnp.abs(jnp.asarray(PAYOUTS.T)[action] - reward) < _PAYOUT_TOLERANCE
        oracle_payout = jnp.where(action == ORACLE_ARM, reward, state.oracle_payout)
        return OracleBelief(state.candidates & is_consistent, oracle_payout)

    def gaps(self, belief: OracleBelief, step: StepIndex) -> Array:
        return jnp.asarray(self.gap_table)[step, belief.candidates @ _TARGET_BITS]

    def belief_value(self, belief: OracleBelief, step: StepIndex) -> Array:
        return jnp.asarray(self.value_table)[step, belief.candidates @ _TARGET_BITS]

    def expected_rewards(self, belief: OracleBelief) -> Array:
        # A copy, because JAX may reuse its cached float32 conversion of an array in 64-bit mode.
        payouts = PAYOUTS.astype(jnp.result_type(float))
        return jnp.matmul(_compute_posterior(belief), payouts, precision="highest")

    def outcomes(self, belief: OracleBelief, action: Array) -> tuple[Array, Experience]:
        """Return one outcome of `action` per target, weighted by `belief`. Some may be equal."""
        rewards = jnp.asarray(PAYOUTS.T)[action]
        actions, observations = jnp.full(TARGET_COUNT, action), jnp.zeros((TARGET_COUNT, 0))
        return _compute_posterior(belief), Experience(actions, rewards, observations)

    def views(self) -> dict[str, View]:
        oracle_labels = ("Oracle pulled", "Oracle's payout")
        return {
            "oracle": View(_encode_oracle_payout, _decode_oracle_payout, labels=oracle_labels),
            "posterior": View(_compute_posterior, _decode_posterior),
        }


def _compute_posterior(belief: OracleBelief) -> Vector:
    candidates = belief.candidates.astype(float)
    return candidates / candidates.sum()


def _decode_posterior(vector: Vector, step: StepIndex) -> OracleBelief:
    return OracleBelief(find_nearest_uniform_set(vector), jnp.float32(0))


def _encode_oracle_payout(belief: OracleBelief) -> Vector:
    return jnp.stack([belief.oracle_payout > 0, belief.oracle_payout])


def _decode_oracle_payout(vector: Vector, step: StepIndex) -> OracleBelief:
    is_pulled = vector[0] > 0.5
    payouts = jnp.asarray(PAYOUTS[:, ORACLE_ARM], jnp.float32)
    target = jnp.argmin(jnp.abs(payouts - vector[1]))
    candidates = (jnp.arange(TARGET_COUNT) == target) | ~is_pulled
    return OracleBelief(candidates, is_pulled * payouts[target])
