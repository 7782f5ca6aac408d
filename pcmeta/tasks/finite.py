"""Construction of tasks from finite POMDPs, given as arrays or as .POMDP files."""

import dataclasses
import functools
import math
from pathlib import Path

from pcmeta.bayes.finite import FiniteBayes
from pcmeta.config.specs import MAX_HORIZON, TaskSpec
from pcmeta.config.validation import validate_number
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.errors import check_input
from pcmeta.pomdp.model import POMDP
from pcmeta.pomdp.reader import parse_names, read_pomdp
from pcmeta.tasks.repeated import repeat_task
from pcmeta.tasks.task import OBJECT_FAMILY, SpaceLabels, Task, TaskComponents


def build_pomdp_components(model: POMDP) -> TaskComponents:
    """Return the environment of `model`, and the planner of its Bayes reference."""
    planner = functools.partial(FiniteBayes.plan, model=model)
    return TaskComponents(FiniteEnvironment.from_model(model), planner)


def pomdp_task(
    model: POMDP,
    horizon: int | None = None,
    gamma: float | None = None,
    name: str = "pomdp",
    episode_count: int = 1,
) -> Task:
    """Construct a task from a finite POMDP. A run on it saves a copy of the model's arrays.

    Args:
        model: The POMDP.
        horizon: The maximum number of steps in an episode; by default 3 / (1 − γ), up to 3,000.
        gamma: The discount γ; by default the model's.
        name: The task's name in tables.
        episode_count: The number of episodes that share their start state and the agent's memory.
            If there are several, a run does not save the arrays.

    Returns:
        A task with a Bayes reference, unless several episodes make the model too large.

    Raises:
        PcmetaError: If an argument is out of range, or the discount is 1 and there is no horizon.
    """
    gamma = validate_number("gamma", model.discount if gamma is None else gamma, float, 0, 1)
    if horizon is None:
        check_input(gamma < 1, f"{name} has discount 1, so it needs a horizon: add :horizon=N")
        horizon = min(math.ceil(round(3 / (1 - gamma), 6)), MAX_HORIZON)
    horizon = validate_number("horizon", horizon, int, 1, MAX_HORIZON)
    components = build_pomdp_components(model)
    identity = f"{model.digest[:16]}:horizon={horizon},gamma={gamma}"
    task = Task(name, OBJECT_FAMILY, identity, components.env, horizon, gamma, components.planner)
    return repeat_task(task, episode_count)


def load_file_task(spec: TaskSpec, path: Path) -> Task:
    """Construct the task of `spec` from the .POMDP file at `path`."""
    model = read_pomdp(path, spec.given_options.get("gamma"))
    task = pomdp_task(model, **spec.given_options, name=spec.name)
    content = path.read_bytes()
    labels = SpaceLabels(
        actions=tuple(parse_names(content, "actions")),
        observations=tuple(parse_names(content, "observations")),
    )
    return dataclasses.replace(task, family=spec.family, labels=labels, model_file_content=content)
