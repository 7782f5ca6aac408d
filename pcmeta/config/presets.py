"""Resolution of an agent's settings from the presets `fast` and `paper`.

The values are in the TOML files of `preset_data/`. Each table in a preset file holds settings. A
table with a `when` key applies only if every criterion in it has the given value, or one of the
listed values. Later tables override earlier ones. `rules.toml` holds the constants of the settings
that are computed from the task.
"""

import dataclasses
import functools
import importlib.resources
import math
import tomllib
from collections.abc import Mapping
from typing import Any, Protocol

from pcmeta.config.settings import Settings

PRESETS = ("fast", "paper")
DEFAULT_EVAL_STEPS = 327_680  # per seed in a full evaluation, under either preset
_GENERAL_FILE = "fast/general"

# Settings by name, for each table that applies. A key has the form FILE:TABLE.
_PresetTables = dict[str, dict[str, Any]]


class TaskProperties(Protocol):
    """The properties of a `pcmeta.tasks.Task` that presets read."""

    @property
    def family(self) -> str: ...
    @property
    def horizon(self) -> int: ...
    @property
    def env(self) -> Any: ...
    @property
    def actions(self) -> Any: ...
    @property
    def observation_size(self) -> int: ...
    @property
    def fixed_episode_length(self) -> int | None: ...
    @property
    def random_episodes(self) -> Any: ...


@functools.cache
def load_preset_file(name: str) -> dict[str, Any]:
    """Return the tables of `preset_data/{name}.toml`. All callers share the one cached result."""
    path = importlib.resources.files("pcmeta.config") / "preset_data" / f"{name}.toml"
    return tomllib.loads(path.read_text(encoding="utf-8"))


def resolve_settings(
    preset: str,
    task: TaskProperties,
    kind: str,
    overrides: Mapping[str, Any],
    template: Settings | None = None,
) -> Settings:
    """Compute all settings of one agent on one task.

    Args:
        preset: One of `PRESETS`.
        task: The task.
        kind: The kind of agent, `rl2` or `predictive`.
        overrides: Validated settings, which are used unchanged.
        template: The settings of an earlier run, to use instead of the preset's tables.

    Returns:
        The settings. Under `fast`, the training length and the learning rates that `overrides`
        does not set are rescaled for its batch size, hidden size and algorithm.
    """
    base = template or _build_preset_settings(preset, task, kind, overrides)
    derived: dict[str, Any] = {}
    if overrides.get("algorithm", base.algorithm) != base.algorithm:
        episodes = overrides.get("episodes", base.episodes)
        derived = _select_epochs_and_minibatches(overrides["algorithm"], episodes)
    if preset == "fast":
        requested = dataclasses.replace(base, **derived | dict(overrides))
        derived |= _rescale_steps_and_learning_rates(base, requested, kind)
    return dataclasses.replace(base, **derived | dict(overrides))


def list_preset_tables(
    preset: str, task: TaskProperties, kind: str, overrides: Mapping[str, Any]
) -> tuple[str, ...]:
    """Return the tables that `resolve_settings` applies for the same arguments, in order.

    Each has the form FILE:TABLE, such as `fast/oracle:rl2`.
    """
    return tuple(_select_preset_tables(preset, task, kind, overrides))


def get_paper_settings(family: str) -> Settings:
    """Return the paper's settings for the task `family`. They are the same for both agents."""
    return Settings(**_merge_tables(_select_tables("paper", family=family)))


def select_segment_length(task: TaskProperties) -> int:
    """Return the `segment` setting for `task`, under either preset.

    Episodes of one fixed length are not truncated, so that gradients reach their first step.
    """
    rule = load_preset_file("rules")["segment"]
    episode_length = task.fixed_episode_length
    if episode_length is None or episode_length > rule["max_untruncated_length"]:
        return rule["truncated_length"]
    return episode_length if task.env.can_end_early else 0


def _build_preset_settings(
    preset: str, task: TaskProperties, kind: str, overrides: Mapping[str, Any]
) -> Settings:
    values = _merge_tables(_select_preset_tables(preset, task, kind, overrides))
    if preset == "paper":
        return Settings(**values, segment=select_segment_length(task))
    if not _has_tuned_file(task):
        values |= _derive_general_settings(task, values["entropy_weight"])
    update_count = values.pop("updates")
    settings = Settings(**values)
    steps = update_count * settings.count_steps_per_update(task.horizon)
    return dataclasses.replace(settings, steps=steps)


def _select_preset_tables(
    preset: str, task: TaskProperties, kind: str, overrides: Mapping[str, Any]
) -> _PresetTables:
    if preset == "paper":
        return _select_tables("paper", family=task.family)
    if _has_tuned_file(task):
        task_tables = _select_tables(
            f"fast/{task.family}",
            kind=kind,
            cell=overrides.get("cell"),
            bottleneck=bool(overrides.get("bottleneck")),
        )
    else:
        task_tables = _select_tables(
            _GENERAL_FILE,
            kind=kind,
            fixed_length=task.fixed_episode_length == _get_rollout_length(task),
            has_observation=task.observation_size > 0,
            has_mixed_rewards=_has_mixed_rewards(task),
        )
    return _select_tables("fast/common") | task_tables


def _select_tables(file_name: str, **criteria: Any) -> _PresetTables:
    """Return the tables of a preset file whose `when` matches `criteria`."""
    tables = {}
    for table_name, table in load_preset_file(file_name).items():
        settings = dict(table)
        required = settings.pop("when", {})
        if all(_is_match(criteria[name], value) for name, value in required.items()):
            tables[f"{file_name}:{table_name}"] = settings
    return tables


def _is_match(actual: Any, required: Any) -> bool:
    return actual in required if isinstance(required, list) else actual == required


def _merge_tables(tables: _PresetTables) -> dict[str, Any]:
    return {name: value for table in tables.values() for name, value in table.items()}


def _has_tuned_file(task: TaskProperties) -> bool:
    action_counts = load_preset_file("rules")["tuned_action_counts"]
    return action_counts.get(task.family) == task.actions.head_size


def _get_rollout_length(task: TaskProperties) -> int:
    return select_segment_length(task) or task.horizon


def _has_mixed_rewards(task: TaskProperties) -> bool:
    """Return whether the uniform policy gets negative rewards and non-negligible positive ones."""
    rewards = task.random_episodes.steps.reward
    positive_sum, negative_sum = rewards.clip(min=0).sum(), -rewards.clip(max=0).sum()
    min_ratio = load_preset_file("rules")["mixed_rewards"]["min_positive_ratio"]
    return bool(0 < min_ratio * negative_sum < positive_sum)


def _derive_general_settings(task: TaskProperties, entropy_weight: float) -> dict[str, Any]:
    """Compute the settings of the general recipe that depend on the size of `task`."""
    rules = load_preset_file("rules")
    budget, bank = rules["training_budget"], rules["bank"]
    rollout_length = _get_rollout_length(task)
    # With no observation, everything must be inferred from noisy rewards, which takes longest.
    task_size = task.actions.head_size * (task.observation_size or math.inf) * rollout_length
    scale = min(max(task_size / budget["base_task_size"], 1) ** 0.5, budget["max_scale"])
    episodes = _round_to_multiple(
        scale * budget["steps_per_update"] / rollout_length, budget["episode_multiple"]
    )
    bank_size = bank["units_per_interval"] * math.ceil(rollout_length / bank["interval_steps"])
    return {
        "updates": _round_to_multiple(scale * budget["updates"], budget["update_multiple"]),
        "episodes": min(episodes, budget["max_episodes"]),
        "segment": select_segment_length(task),
        "bank": min(bank_size, bank["max_units"]),
        "final_entropy": rules["entropy"]["final_weight"] / entropy_weight,
    }


def _round_to_multiple(value: float, multiple: int) -> int:
    """Return the positive multiple of `multiple` that is nearest to `value`."""
    return multiple * max(round(value / multiple), 1)


def _select_epochs_and_minibatches(algorithm: str, episodes: int) -> dict[str, int]:
    if algorithm != "ppo":
        return {"epochs": 1, "minibatches": 1}
    ppo = load_preset_file("rules")["ppo"]
    return {"epochs": ppo["epochs"], "minibatches": math.gcd(episodes, ppo["minibatches"])}


def _rescale_steps_and_learning_rates(
    tuned: Settings, requested: Settings, kind: str
) -> dict[str, Any]:
    """Apply square-root scaling for the batch size, gradient steps and hidden size."""
    batch_ratio = requested.episodes / tuned.episodes
    gradient_step_ratio = requested.gradient_steps_per_update / tuned.gradient_steps_per_update
    rate_scale = (min(batch_ratio, 1) / gradient_step_ratio) ** 0.5
    cell_rate_scale = rate_scale * min(tuned.hidden / requested.hidden, 1) ** 0.5
    return {
        "steps": round(tuned.steps * (max(batch_ratio, 1) / gradient_step_ratio) ** 0.5),
        # The predictive agent's `learning_rate` does not train the cell.
        "learning_rate": tuned.learning_rate * (cell_rate_scale if kind == "rl2" else rate_scale),
        "model_learning_rate": tuned.model_learning_rate * cell_rate_scale,
    }
