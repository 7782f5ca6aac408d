"""One run of pobax's PPO. `benchmarks.outside_ppo` starts this with pobax on the path.

Imports of JAX and pobax come late, after the process is pinned to one core and pobax is patched.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.outside_ppo import PobaxCurve, PobaxSettings
from pcmeta.errors import PcmetaError, check_input

_CURVE_POINT_COUNT = 50
# What pobax imports for its own environments and files. Its wheel does not ship `definitions`.
_UNUSED_MODULES = (
    *("brax", "brax.base", "brax.envs.base", "brax.envs.wrappers.training", "navix"),
    *("sympy.physics.units", "pobax.envs.jax.battleship", "pobax.utils.file_system"),
)


def _import_learner() -> Any:
    """Import `pobax.algos.ppo`, without executing `pobax.envs`, which imports every suite."""
    sys.modules.update({name: mock.MagicMock() for name in _UNUSED_MODULES})
    spec = importlib.util.find_spec("pobax.envs")
    assert spec is not None
    envs_module = sys.modules["pobax.envs"] = importlib.util.module_from_spec(spec)
    vars(envs_module).update(get_env=None, brax_envs=[])
    vars(importlib.import_module("pobax.models.discrete")).update(
        SimpleNN=_make_published_embedding
    )
    return importlib.import_module("pobax.algos.ppo")


def _make_published_embedding(hidden_size: int) -> Callable:
    """Return the single layer before the GRU with which pobax's repository tuned its settings.

    The wheel has four there, three of them at a gain of 0.01, which would handicap the baseline.
    """
    import flax.linen as nn

    layer = nn.Dense(hidden_size, kernel_init=nn.initializers.orthogonal(2**0.5))
    return nn.Sequential([layer, nn.relu])


def _make_train_function(spec: str, settings: PobaxSettings) -> tuple[Callable, int]:
    """Return the training function, and the environment steps of one update.

    The function maps a PRNG key to each update's sum of returns and count of finished episodes.
    """
    learner = _import_learner()

    import jax
    from pobax.config import PPOHyperparams
    from pobax.envs.wrappers import gymnax as wrappers
    from pobax.envs.wrappers.observation import GeneralObservationWrapper

    from benchmarks.pobax_env import AutoResetEnvironment
    from pcmeta.tasks import make_task

    task = make_task(spec)
    gamma = task.gamma if settings.gamma is None else settings.gamma
    env = wrappers.ActionConcatWrapper(AutoResetEnvironment(task))
    env = wrappers.VecEnv(wrappers.LogWrapper(env, gamma))
    if settings.normalize_rewards:
        env = wrappers.NormalizeVecReward(env, gamma)
    learner.get_env = lambda *_, **__: (GeneralObservationWrapper(env), task.params)

    args = PPOHyperparams().parse_args([])
    vars(args).update(vars(settings), env=spec, gamma=gamma)
    train = learner.make_train(args, jax.random.PRNGKey(0))
    default_coefficients = args.vf_coeff[0], args.ld_weight[0], args.alpha[0], args.lambda1[0]

    def train_and_sum_returns(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The other results are dropped, so pobax's closing evaluation is neither run nor timed.
        logged = train(*default_coefficients, settings.lambda0, settings.lr, key)["metric"]
        ended = logged["returned_episode"]
        return (logged["returned_episode_returns"] * ended).sum((1, 2)), ended.sum((1, 2))

    update_steps = args.num_envs * args.num_steps
    min_steps = _CURVE_POINT_COUNT * update_steps
    check_input(
        settings.total_steps >= min_steps,
        f"total_steps must be at least {min_steps:,}, not {settings.total_steps:,}",
    )
    return train_and_sum_returns, update_steps


def _train_and_time(task: str, seed: int, settings: dict[str, Any]) -> PobaxCurve:
    """Train one seed, and return its learning curve."""
    import jax

    from benchmarks.timing import select_clock

    clock = select_clock()
    train_and_sum_returns, update_steps = _make_train_function(task, PobaxSettings(**settings))
    key = jax.random.PRNGKey(seed)
    start = clock()
    compiled = jax.jit(train_and_sum_returns).lower(key).compile()
    compile_seconds = clock() - start
    per_update = jax.device_get(compiled(key))
    seconds = clock() - start - compile_seconds

    # Training is one compiled scan, whose updates all do the same work.
    edges = np.linspace(0, len(per_update[0]), _CURVE_POINT_COUNT + 1).astype(int)
    returns, episodes = np.add.reduceat(np.array(per_update, float), edges[:-1], axis=1).tolist()
    return PobaxCurve(
        task=task,
        seed=seed,
        settings=settings,
        compile_seconds=compile_seconds,
        steps=(edges[1:] * update_steps).tolist(),
        seconds=(edges[1:] / edges[-1] * seconds).tolist(),
        total_return=[total / n if n else None for total, n in zip(returns, episodes, strict=True)],
    )


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job.pop("platform") == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    try:
        print(json.dumps(_train_and_time(**job)))
    except PcmetaError as error:
        sys.exit(str(error))
