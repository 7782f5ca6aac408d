"""The validated options of a sweep, merged from flags or keyword arguments and a config file."""

import dataclasses
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pcmeta.config.agents import AGENT_KINDS, AgentSpec
from pcmeta.config.grid import expand_grid
from pcmeta.config.presets import DEFAULT_EVAL_STEPS, PRESETS
from pcmeta.config.run_config import Condition, RunConfig
from pcmeta.config.setting_values import (
    CODE_SETTINGS,
    OBJECT_PREFIX,
    PYTHON_PREFIX,
    validate_settings,
)
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.config.specs import TaskSpec
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.config.trust import CodeSpec, TrustPolicy
from pcmeta.config.validation import INT32_MAX, validate_number
from pcmeta.errors import PcmetaError, check_input
from pcmeta.storage.manifests import read_config

if TYPE_CHECKING:
    from pcmeta.tasks import Task

DEFAULT_KEEP = 8
# The options of a sweep that are not settings.
DEFAULT_OPTIONS: dict[str, Any] = {
    "out": "runs/sweep",
    "tasks": ("bernoulli", "oracle"),
    "agents": AGENT_KINDS,
    "seeds": 32,
    "first_seed": 0,
    "preset": "fast",
    "eval_steps": DEFAULT_EVAL_STEPS,
    "curve_points": 32,
    "keep": None,  # an existing run's value, or else DEFAULT_KEEP
    "init_from": None,
    "grid": None,
    "conditions": (),
}


class ConditionKey(NamedTuple):
    """The names of a task and of an agent, as in a run's tables."""

    task: str
    agent: str


@dataclass(frozen=True)
class SavedTask:
    """A task that another run's config names. That run's directory may hold its model.

    Attributes:
        manifest: The path of the run's config.json.
        name: The task's name in that run.
    """

    manifest: Path
    name: str


@dataclass(frozen=True)
class SweepRequest:
    """What a sweep trains and how it evaluates, before the preset is applied.

    Attributes:
        output_directory: The directory of the run or the grid.
        tasks: The tasks, none of which has been loaded from a spec yet.
        agents: The agents, none of which has been imported yet.
        seeds: The number of seeds.
        first_seed: The first of the consecutive seeds.
        preset: The preset that supplies each setting that is not overridden.
        eval_steps: The environment steps per seed in the final evaluation.
        curve_points: The number of evaluations during training.
        keep: The number of parameter snapshots to keep, or None for the default.
        init_from: The directory of a run to warm-start from.
        grid_points: The settings of each grid point by label, or None for a single run.
        settings: The settings that are overridden for all agents.
        condition_settings: The settings that are overridden for one agent on one task.
        template_config: Another run's config, whose settings replace the preset's.
        trust: Which of the specs in any run's config may be imported.
    """

    default_options: ClassVar[dict[str, Any]] = DEFAULT_OPTIONS

    output_directory: Path
    tasks: Sequence[TaskSpec | SavedTask | Task]
    agents: Sequence[AgentSpec]
    seeds: int
    first_seed: int
    preset: str
    eval_steps: int
    curve_points: int
    keep: int | None
    init_from: Path | None
    grid_points: Mapping[str, Mapping[str, Any]] | None
    settings: Mapping[str, Any]
    condition_settings: Mapping[ConditionKey, Mapping[str, Any]]
    template_config: RunConfig | None = field(default=None, repr=False)
    trust: TrustPolicy = field(default_factory=TrustPolicy)

    @classmethod
    def from_options(cls, config: Any = None, trust_code: Any = False, **options: Any) -> Self:
        """Validate the arguments of `sweep`.

        Args:
            config: The path of a TOML file of options, or of a run's config.json.
            trust_code: Whether any `python:` spec that a run names may be imported.
            **options: Keys of `default_options`, for which None means not given, and settings.
                They override `config`.

        Returns:
            The request.

        Raises:
            PcmetaError: If an option is unknown or invalid, or `config` cannot be read.
        """
        file_options, run_config = _read_config_file(config)
        options = {
            name: value
            for name, value in options.items()
            if value is not None or name not in cls.default_options
        }
        request = cls._from_merged_options(_merge_options(file_options, options))
        if "conditions" not in options:
            request = request._override_file_conditions(options)
        if run_config and run_config.preset == request.preset:
            request = dataclasses.replace(request, template_config=run_config)
        # Anyone can write a run's config.json, so its specs do not count as typed by the user.
        untrusted_options = file_options.keys() - options.keys() if run_config else ()
        trust = TrustPolicy(trust_code).add_specs(request._list_typed_specs(untrusted_options))
        if "agents" in untrusted_options:
            for agent in request.agents:
                trust.check_spec(CodeSpec("agent", agent.name), config)
        return dataclasses.replace(request, trust=trust)

    def specialize_agent(self, agent: AgentSpec, task_name: str) -> AgentSpec:
        """Return `agent` with its `condition_settings` on the task `task_name` as options."""
        settings = self.condition_settings.get(ConditionKey(task_name, agent.name), {})
        return dataclasses.replace(agent, options={**agent.options, **settings})

    def check_conditions_exist(self, task_names: Collection[str]) -> None:
        """Raise `PcmetaError` if `condition_settings` has an agent or a task that is unlisted."""
        agent_names = [agent.name for agent in self.agents]
        for task, agent in self.condition_settings:
            check_input(
                task in task_names and agent in agent_names,
                f"conditions has the agent {agent!r} on the task {task!r}; expected one of the "
                f"agents {agent_names} on one of the tasks {list(task_names)}",
            )

    @classmethod
    def _from_merged_options(cls, merged_options: dict[str, Any]) -> Self:
        defaults = cls.default_options
        options = defaults | merged_options
        settings = {name: value for name, value in options.items() if name not in defaults}
        for name in settings:
            if name not in SETTING_FIELDS:  # it may be a misspelled option, too
                valid_names = [*defaults, *SETTING_FIELDS]
                raise PcmetaError(format_unknown_name("setting", name, valid_names))
        settings = validate_settings(settings)
        if options["preset"] not in PRESETS:
            raise PcmetaError(format_unknown_name("preset", options["preset"], PRESETS))
        seeds = validate_number("seeds", options["seeds"], int, 1, INT32_MAX)
        max_first_seed = INT32_MAX - seeds + 1
        keep, init_from, grid = options["keep"], options["init_from"], options.get("grid")
        return cls(
            output_directory=_validate_path("out", options["out"]),
            tasks=_parse_tasks(options["tasks"]),
            agents=_parse_agents(options["agents"]),
            seeds=seeds,
            first_seed=validate_number("first_seed", options["first_seed"], int, 0, max_first_seed),
            preset=options["preset"],
            eval_steps=validate_number("eval_steps", options["eval_steps"], int, 1, 10**9),
            curve_points=validate_number("curve_points", options["curve_points"], int, 1, 10**4),
            keep=None if keep is None else validate_number("keep", keep, int, 1, 1000),
            init_from=None if init_from is None else _validate_path("init_from", init_from),
            grid_points=None if grid is None else expand_grid(grid, settings),
            settings=settings,
            condition_settings=_parse_conditions(options["conditions"]),
        )

    def _override_file_conditions(self, options: Mapping[str, Any]) -> Self:
        """Remove from a config file's conditions whatever the given `options` replace."""
        given_names = set(options)
        if "grid" in options:
            given_names.update(*(self.grid_points or {}).values())
        task_names = [getattr(task, "name", None) for task in self.tasks]
        agent_names = [agent.name for agent in self.agents]
        condition_settings = {
            key: {name: value for name, value in settings.items() if name not in given_names}
            for key, settings in self.condition_settings.items()
            if "tasks" not in options or key.task in task_names
            if "agents" not in options or key.agent in agent_names
        }
        return dataclasses.replace(self, condition_settings=condition_settings)

    def _list_typed_specs(self, untrusted_options: Collection[str]) -> Iterator[CodeSpec]:
        """Yield the specs in all options except `untrusted_options`."""
        for task in self.tasks:
            if isinstance(task, TaskSpec):
                yield CodeSpec("task", task.name)
        if "agents" not in untrusted_options:
            for agent in self.agents:
                yield CodeSpec("cell", agent.options.get("cell"))
        if "cell" not in untrusted_options:
            yield CodeSpec("cell", self.settings.get("cell"))
        for point in (self.grid_points or {}).values():
            yield CodeSpec("cell", point.get("cell"))


def _merge_options(file_options: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Override `file_options` by `options`, even if a setting is a grid axis in only one."""
    merged = dict(file_options)
    if isinstance(axes := options.get("grid"), Mapping):
        merged = {name: value for name, value in merged.items() if name not in axes}
    if isinstance(file_axes := file_options.get("grid"), Mapping):
        remaining_axes = {name: values for name, values in file_axes.items() if name not in options}
        merged["grid"] = remaining_axes or None
    return merged | options


def _validate_path(name: str, value: Any) -> Path:
    check_input(isinstance(value, str | os.PathLike), f"{name} must be a path, not {value!r}")
    return Path(value)


def _to_nonempty_list(name: str, value: Any) -> list:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value]
    check_input(value, f"{name} must have at least one entry, not {value!r}")
    for entry in value:
        if isinstance(entry, str) and entry.startswith(OBJECT_PREFIX):  # as in a search's best.toml
            raise PcmetaError(
                f"{name} has {entry!r}, which was made in Python; give it again there"
            )
    return list(value)


def _parse_tasks(tasks: Any) -> list:
    return [
        TaskSpec.from_string(task) if isinstance(task, str) else task
        for task in _to_nonempty_list("tasks", tasks)
    ]


def _parse_agents(agents: Any) -> list[AgentSpec]:
    specs = [AgentSpec.from_spec(agent) for agent in _to_nonempty_list("agents", agents)]
    names = [spec.name for spec in specs]
    for name in names:
        check_input(
            names.count(name) == 1, f"the agent {name} is listed twice; each needs its own name"
        )
    return specs


def _parse_conditions(conditions: Any) -> dict[ConditionKey, dict[str, Any]]:
    """Return the validated settings of each entry of the option `conditions`."""
    check_input(
        isinstance(conditions, list | tuple), f"conditions must be a list, not {conditions!r}"
    )
    condition_settings: dict[ConditionKey, dict[str, Any]] = {}
    for entry in conditions:
        check_input(
            isinstance(entry, Mapping)
            and all(isinstance(entry.get(name), str) for name in ConditionKey._fields),
            f"an entry of conditions must have the names of a task and an agent, not {entry!r}",
        )
        settings = dict(entry)
        key = ConditionKey(settings.pop("task"), settings.pop("agent"))
        check_input(
            key not in condition_settings, f"conditions has {key.agent} on {key.task} twice"
        )
        for name in CODE_SETTINGS:
            check_input(
                name not in settings, f"conditions cannot set {name}; give it in the agent's spec"
            )
        condition_settings[key] = validate_settings(settings)
    return condition_settings


class _ConfigFile(NamedTuple):
    options: dict[str, Any]
    run_config: RunConfig | None  # if the file is a run's config.json


def _read_config_file(config: Any) -> _ConfigFile:
    if config is None:
        return _ConfigFile({}, None)
    path = _validate_path("config", config)
    if path.suffix.lower() == ".json":
        run_config, _ = read_config(path)
        return _ConfigFile(_recover_options(run_config, path), run_config)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PcmetaError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise PcmetaError(f"{path} is not TOML in UTF-8: {error}") from error
    return _ConfigFile(_normalize_keys(table, path), None)


def _normalize_keys(value: Any, path: Path) -> Any:
    """Replace hyphens by underscores in all nested keys, which may be spelled like flags."""
    if isinstance(value, list):
        return [_normalize_keys(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    normalized: dict[str, Any] = {}
    for key, item in value.items():
        name = key.replace("-", "_")
        check_input(name not in normalized, f"{path} has {name} twice, with - and with _")
        normalized[name] = _normalize_keys(item, path)
    return normalized


def _recover_options(run_config: RunConfig, manifest: Path) -> dict[str, Any]:
    """Return the options of the sweep that produced `run_config`."""
    run_options = run_config.get_run_options()
    options = {name: value for name, value in run_options.items() if name in DEFAULT_OPTIONS}
    for condition in run_config.conditions:
        for name in run_config.overridden:
            if name not in condition.options:
                options[name] = getattr(condition.settings, name)
    # An object with no import path cannot be recovered, so the caller must pass it again.
    options = {
        name: value for name, value in options.items() if not str(value).startswith(OBJECT_PREFIX)
    }
    agents = {name: _recover_agent(run_config, name) for name in run_config.agents}
    return options | {
        "tasks": [SavedTask(manifest, name) for name in run_config.tasks],
        "agents": list(agents.values()),
        "conditions": [
            {"task": condition.task, "agent": condition.agent, **settings}
            for condition in run_config.conditions
            if (settings := _recover_condition_settings(condition, agents[condition.agent]))
        ],
        "init_from": run_config.started_from,
    }


def _recover_agent(run_config: RunConfig, name: str) -> AgentSpec:
    if name.startswith(PYTHON_PREFIX):
        return AgentSpec.from_spec(name)
    first, *others = (condition for condition in run_config.conditions if condition.agent == name)
    shared_options = {
        key: value
        for key, value in _get_options(first).items()
        if all((key, value) in _get_options(other).items() for other in others)
    }
    return AgentSpec(name, first.kind, shared_options, first.losses)


def _recover_condition_settings(condition: Condition, agent: AgentSpec) -> dict[str, Any]:
    """Return the options of `condition` that `agent` lacks."""
    excluded_names = {*agent.options, *CODE_SETTINGS}
    options = _get_options(condition)
    return {name: value for name, value in options.items() if name not in excluded_names}


def _get_options(condition: Condition) -> dict[str, Any]:
    return {name: getattr(condition.settings, name) for name in condition.options}
