"""Policy evaluation in a Markov reward process, for POMDPs and MDPs."""

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse.linalg import gmres, spsolve


def solve_discounted_values(
    transitions: sparse.csr_array, rewards: Float[np.ndarray, " states"], gamma: float
) -> Float[np.ndarray, " states"]:
    """Solve the Bellman equation V = r + γ P V of a Markov reward process.

    Args:
        transitions: P, [states, states]. A row sums to less than 1 where episodes can terminate.
        rewards: r, [states].
        gamma: The discount γ.

    Returns:
        V = (I − γ P)⁻¹ r.
    """
    system = sparse.eye_array(len(rewards)) - gamma * transitions
    # GMRES converges quickly if the chain mixes quickly. Otherwise its LU factors are sparse.
    values, has_failed = gmres(system, rewards, rtol=1e-13, restart=50, maxiter=4)
    return spsolve(system.tocsc(), rewards) if has_failed else values
