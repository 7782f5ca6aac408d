"""A .POMDP file's reference returns, as `pcmeta solve` prints them."""

from typing import Any

from pcmeta.config.specs import TaskSpec
from pcmeta.errors import check_input
from pcmeta.pomdp.model import POMDP
from pcmeta.pomdp.planning import blind_return, bound_optimal_return, compute_uniform_return
from pcmeta.pomdp.reader import read_pomdp
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.reference_returns import ReferenceReturns


def solve_file(spec: TaskSpec) -> dict[str, Any]:
    """Return the result of `pcmeta.solve` for `spec`, which names a .POMDP file."""
    options = spec.given_options
    model = read_pomdp(spec.source, options.get("gamma"))
    horizon, gamma = options.get("horizon"), options.get("gamma", model.discount)
    check_input(
        horizon or gamma < 1, f"{spec.name} has discount 1, so it needs a horizon: add :horizon=N"
    )
    with limit_blas_threads():
        return {"task": spec.name} | _solve_model(model, horizon, gamma)


def _solve_model(model: POMDP, horizon: int | None, gamma: float) -> dict[str, Any]:
    """Solve `model` for an agent that observes rewards if and only if there is a `horizon`.

    If rewards carry information, the result also has the bounds under the opposite assumption.
    """
    sees_rewards = horizon is not None
    dynamics, other_dynamics = model.dynamics(sees_rewards), model.dynamics(not sees_rewards)
    uniform_return = compute_uniform_return(dynamics, model.start, horizon, gamma)
    optimal = bound_optimal_return(dynamics, model.start, horizon, gamma)
    open_loop = blind_return(model, horizon, gamma)
    returns = ReferenceReturns(optimal.lower, optimal.upper, uniform_return, open_loop.lower)
    summary = returns.make_solution_summary(horizon, gamma, open_loop.upper)
    summary["sees_rewards"] = sees_rewards
    if dynamics.is_possible.sum() != other_dynamics.is_possible.sum():
        suffix = "without_rewards" if sees_rewards else "with_rewards"
        bounds = bound_optimal_return(other_dynamics, model.start, horizon, gamma)
        summary[f"value_{suffix}"], summary[f"upper_{suffix}"] = bounds
    return summary
