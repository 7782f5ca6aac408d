"""A task's reference returns, as `pcmeta solve` prints them."""

from typing import Any

from pcmeta.bayes.gittins import compute_index_policy_returns
from pcmeta.config.specs import FILE_FAMILY, TaskSpec
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.pomdp.solutions import solve_file
from pcmeta.tasks import Task, make_task


def solve(task: str | Task) -> dict[str, Any]:
    """Compute the returns of the Bayes-optimal, the uniform and the best open-loop (blind) policy.

    Args:
        task: A task or its spec. A .POMDP file with no horizon is solved for an infinite horizon
            and an agent that does not observe rewards.

    Returns:
        What `pcmeta solve --json` prints: `value`, its upper bound `upper`, `random`, `blind`, and
        keys that depend on the task.

    Raises:
        PcmetaError: If the spec is invalid, or the task has no Bayes reference.
    """
    spec = TaskSpec.from_string(task) if isinstance(task, str) else None
    if spec and spec.family == FILE_FAMILY and spec.episode_count == 1:
        return solve_file(spec)
    task = make_task(task)
    info = task.reference_info
    summary = info.returns.make_solution_summary(task.horizon, task.gamma, info.blind_upper)
    if info.value_sem is not None:
        summary["value_sem"] = info.value_sem
    if isinstance(task.env, BernoulliBandit):
        summary |= compute_index_policy_returns(task.env, task.horizon, task.gamma)
    return {"task": task.name} | summary
