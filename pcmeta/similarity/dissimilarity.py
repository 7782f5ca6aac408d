"""The dissimilarity measures of a map φ from one machine's states s to another's states s′.

D_s and D_o are from the paper's appendix A.4. D_q, D_t and the total variation are controls.
"""

import jax
import jax.numpy as jnp
import pandas as pd
from jaxtyping import Array, Float

from pcmeta.nn.losses import StepArray, masked_mean
from pcmeta.similarity.coordinates import StateMoments, States

MEASURES = ("d_s", "d_o", "d_q", "d_t", "tv")
# The values of the tables' `direction` column, and their display names.
DIRECTIONS = {"agent_to_bayes": "agent → Bayes", "bayes_to_agent": "Bayes → agent"}
# D_o is uninformative ("blind") if its upper bound is under this fraction of D_q's.
MIN_D_O_BOUND_RATIO = 0.01

PerAction = Float[Array, "time episodes actions"]
# The value of each action, by measure: r(b, a) for d_o, and Q(b, a) up to a constant for d_q.
Payoffs = dict[str, PerAction]


@jax.jit
def compute_state_errors(
    mapped: States, target: States, mask: StepArray, transition_error: Array
) -> dict[str, Array]:
    """Compute the dissimilarities of states.

    Args:
        mapped: The mapped states φ(s).
        target: The target machine's states s′.
        mask: 1 at the steps to average over.
        transition_error: The mean squared error of one step of the target machine from φ(s).

    Returns:
        `d_s_raw` = mean (φ(s) − s′)², `d_s` = d_s_raw / var s′, and `d_t` = transition_error /
        var s′. The last two are NaN if the target is constant.
    """
    variance = StateMoments.from_states(target, mask).variance.mean()
    variance = jnp.where(variance > 0, variance, jnp.nan)
    error = masked_mean(jnp.mean((mapped - target) ** 2, -1), mask)
    return {"d_s": error / variance, "d_s_raw": error, "d_t": transition_error / variance}


@jax.jit
def compute_output_errors(
    source: PerAction, target: PerAction, payoffs: Payoffs, mask: StepArray, gamma: float
) -> dict[str, Array]:
    """Compute the dissimilarities of policies.

    Args:
        source: The source machine's action probabilities π(a | s).
        target: The target machine's action probabilities π′(a | φ(s)).
        payoffs: The action values x(b_t, a) of each measure.
        mask: 1 at the steps to include.
        gamma: The discount factor γ.

    Returns:
        For each measure in `payoffs`, the mean over episodes of |Σ_t γ^t Σ_a (π − π′) x(b_t, a)|,
        and the total variation `tv` = mean ½ Σ_a |π − π′|.
    """
    difference = jnp.where(mask[..., None], source - target, 0)
    errors = {
        measure: _compute_mean_absolute_return(jnp.sum(difference * values, -1), gamma)
        for measure, values in payoffs.items()
    }
    return errors | {"tv": masked_mean(jnp.abs(difference).sum(-1), mask) / 2}


def compute_output_bounds(payoffs: Payoffs, gamma: float) -> dict[str, Array]:
    """Return `MEASURE_bound`, the largest possible value, for each measure in `payoffs`.

    It is the difference between the best and the worst action at each step, discounted by `gamma`.
    """
    return {
        f"{measure}_bound": _compute_mean_absolute_return(jnp.ptp(values, -1), gamma)
        for measure, values in payoffs.items()
    }


def select_output_measure(rows: pd.DataFrame) -> str:
    """Return `d_o` for one task's `rows`, or `d_q` if the action hardly affects the next reward."""
    is_d_o_uninformative = rows.d_o_bound.mean() < MIN_D_O_BOUND_RATIO * rows.d_q_bound.mean()
    return "d_q" if is_d_o_uninformative else "d_o"


def select_output_measures(table: pd.DataFrame) -> dict[str, str]:
    """Return `select_output_measure` for each task in `table`, in order of appearance."""
    by_task = table.groupby("task", sort=False)
    return {task: select_output_measure(rows) for task, rows in by_task}


def select_paper_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` with the paper's state view and the paper's histories."""
    return table[(table.state == "paper") & (table.reference == "bayes")]


def _compute_mean_absolute_return(rewards: StepArray, gamma: float) -> Float[Array, ""]:
    return jnp.abs(gamma ** jnp.arange(len(rewards)) @ rewards).mean()
