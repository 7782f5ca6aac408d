"""The sweep of the winning settings: its request, its config file, and its replacement."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcmeta.config.agents import AgentSpec
from pcmeta.config.setting_values import (
    CODE_SETTINGS,
    OBJECT_PREFIX,
    serialize_setting_value,
)
from pcmeta.config.specs import PYTHON_FAMILY, TaskSpec
from pcmeta.errors import PcmetaError
from pcmeta.runner.request import ConditionKey, SweepRequest
from pcmeta.runner.tuning.planning import PlannedSearch
from pcmeta.storage import directories
from pcmeta.storage.manifests import BEST_DIRECTORY, RUN_MANIFEST, read_config
from pcmeta.tasks import Task
from pcmeta.tasks.task import OBJECT_FAMILY
from pcmeta.utils.files import write_atomically

_CONFIG_HEADER = f"""\
# The winning settings of pcmeta tune. To train them: pcmeta sweep --config FILE --out DIRECTORY
# A value that starts with "{OBJECT_PREFIX}" was made in Python, and must be given again there.
"""


def make_winners_request(request: SweepRequest, plan: PlannedSearch) -> SweepRequest:
    """Return the request that trains the winner of each finished search in `plan`."""
    condition_settings = {}
    for key, search in plan.searches.items():
        given_settings = request.condition_settings.get(key, {})
        winner = search.candidates[search.select_winner()]
        condition_settings[key] = {**given_settings, **winner.settings}
    return dataclasses.replace(
        request,
        output_directory=plan.path / BEST_DIRECTORY,
        tasks=[_rename_task(plan.base.task(name), name) for name in plan.base.config.tasks],
        keep=plan.base.config.keep,
        condition_settings=condition_settings,
        template_config=plan.base.config,
    )


def archive_outdated_run(winners: SweepRequest) -> Path | None:
    """Rename the run of `winners` and its config file, if it holds other settings.

    Returns:
        The run's new path, such as `best-1`, or None if it was not renamed.
    """
    directory = winners.output_directory
    manifest_path = directory / RUN_MANIFEST
    if not manifest_path.exists():
        return None
    saved_config = read_config(manifest_path).config
    is_current = all(
        getattr(condition.settings, name) == value
        for key, settings in winners.condition_settings.items()
        if (condition := saved_config.find_condition(*key))
        for name, value in settings.items()
    )
    if is_current:
        return None
    paths = (directory.with_name(f"{directory.name}-{index}") for index in itertools.count(1))
    archive = next(
        path for path in paths if not (path.exists() or path.with_suffix(".toml").exists())
    )
    with directories.lock_directory(manifest_path, directories.read_manifest_bytes(manifest_path)):
        pass  # raises if a sweep is training there
    directory.rename(archive)
    if directory.with_suffix(".toml").exists():
        directory.with_suffix(".toml").rename(archive.with_suffix(".toml"))
    return archive


def write_winners_config(request: SweepRequest, winners: SweepRequest, plan: PlannedSearch) -> None:
    """Write the TOML file with which `--config` repeats the sweep `winners`.

    Args:
        request: The user's request.
        winners: The result of `make_winners_request`.
        plan: The finished search.
    """
    config = plan.base.config
    options = {
        "tasks": [
            _format_task(requested_task, name, plan.base.task(name))
            for requested_task, name in zip(request.tasks, config.tasks, strict=True)
        ],
        "agents": list(map(_format_agent, request.agents)),
        "seeds": request.seeds,
        "first_seed": config.first_seed,
        "preset": config.preset,
        "eval_steps": config.eval_steps,
        "curve_points": config.curve_points,
        "keep": config.keep,
        **({"init_from": config.started_from} if config.started_from else {}),
        **{name: serialize_setting_value(value) for name, value in request.settings.items()},
    }
    tables = [_CONFIG_HEADER + _format_table(options)]
    for key, settings in winners.condition_settings.items():
        # The settings of another run's config.json replace the preset's, so all are listed.
        base_settings = _list_used_settings(plan, key) if request.template_config else {}
        tables.append(
            "[[conditions]]\n" + _format_table(key._asdict() | base_settings | dict(settings))
        )
    with write_atomically(winners.output_directory.with_suffix(".toml")) as temporary_path:
        temporary_path.write_text("\n".join(tables), encoding="utf-8")


def _rename_task(task: Task, name: str) -> Task:
    return task if task.name == name else dataclasses.replace(task, name=name)


def _format_task(requested_task: object, name: str, task: Task) -> str:
    """Return the spec `name`, with OBJECT_PREFIX unless it constructs `task` and is trusted."""
    is_user_defined = task.family in (OBJECT_FAMILY, PYTHON_FAMILY)
    has_spec = isinstance(requested_task, TaskSpec) or not is_user_defined
    return name if has_spec else OBJECT_PREFIX + name


def _format_agent(agent: AgentSpec) -> str:
    """Return the name of `agent`, with OBJECT_PREFIX unless it is a spec of the same agent."""
    try:
        has_spec = AgentSpec.from_spec(agent.name) == agent
    except PcmetaError:
        has_spec = False
    return agent.name if has_spec else OBJECT_PREFIX + agent.name


def _list_used_settings(plan: PlannedSearch, key: ConditionKey) -> dict[str, Any]:
    config = plan.get_condition(key).agent_config
    excluded_names = {*config.find_unused_settings(), *CODE_SETTINGS}
    settings = vars(config.settings)
    return {name: value for name, value in settings.items() if name not in excluded_names}


def _format_table(values: Mapping[str, Any]) -> str:
    """Format `values` as TOML, whose strings, finite numbers, booleans and arrays are JSON's."""
    lines = (
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items()
    )
    return "".join(lines)
