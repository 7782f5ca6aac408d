"""Detection of NaN or infinite rewards and observations from a user's environment.

Undetected, they would make the weights NaN, and the agent would be reported as diverged. Built-in
environments cannot produce them, so their programs omit the detection.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from pcmeta.envs.base import Environment
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.errors import check_input
from pcmeta.protocols import History, TrajectoryBatch


class NonfiniteFlags(NamedTuple):
    """Whether the environment has returned a non-finite reward, or a non-finite observation."""

    reward: Array
    observation: Array


def detect_nonfinite(env: Environment, batch: TrajectoryBatch) -> NonfiniteFlags | None:
    """Return the flags of `batch`, or None if `env` is built in.

    Steps from a NaN action onwards are ignored, because the agent caused those.
    """
    if not isinstance(env.unwrapped, GymnaxAdapter):
        return None
    action, reward, observation = batch.steps
    array_api: Any = reward.__array_namespace__()  # NumPy on the host, so that nothing compiles
    is_nan_action = array_api.isnan(action).reshape(*reward.shape, -1).any(-1)
    is_valid = array_api.cumsum(is_nan_action, axis=0) == 0
    if isinstance(batch, History):
        bad_resets = ~array_api.isfinite(batch.first_observation)
    else:
        is_reset = batch.clock[..., None] == 0
        bad_resets = is_reset & ~array_api.isfinite(batch.last_transition.observation)
    has_bad_reward = (is_valid & ~array_api.isfinite(reward)).any()
    has_bad_observation = (is_valid[..., None] & ~array_api.isfinite(observation)).any()
    return NonfiniteFlags(has_bad_reward, has_bad_observation | bad_resets.any())


def check_finite(task_name: str, env: Environment, flags: NonfiniteFlags | None) -> None:
    """Check the result of `detect_nonfinite`.

    Args:
        task_name: The name of the task, for the error message.
        env: The task's environment.
        flags: The flags, which may be stacked over seeds.

    Raises:
        PcmetaError: If any flag is set.
    """
    if flags is None:
        return
    env = env.unwrapped
    prefix = f"the environment of {task_name} returns"
    check_input(not np.asarray(flags.reward).any(), f"{prefix} rewards that are NaN or infinite")
    problem = "are NaN or infinite"
    if env.observation_category_count:
        problem = f"lie outside its observation_space, Discrete({env.observation_category_count})"
    check_input(not np.asarray(flags.observation).any(), f"{prefix} observations that {problem}")
