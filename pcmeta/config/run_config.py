"""The fully resolved configuration of a run. Field names are the keys of its config.json."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pcmeta.config.agents import AGENT_KINDS, AgentConfig, CustomLoss, CustomLosses
from pcmeta.config.columns import DIAGNOSTIC_COLUMNS
from pcmeta.config.presets import get_paper_settings
from pcmeta.config.setting_values import serialize_setting_value
from pcmeta.config.settings import Settings


class WarmStartOrigin(NamedTuple):
    """The condition of another run whose trained parameters initialize a condition.

    Attributes:
        task: The task's name in the source run.
        agent: The agent's name in the source run.
        updates: The number of updates that the parameters have had, summed over all earlier runs.
        digest: A digest of the first seed's parameters.
    """

    task: str
    agent: str
    updates: int
    digest: str


@dataclass(frozen=True)
class Condition:
    """One agent on one task.

    Attributes:
        task: The task's name.
        family: The task's family, such as `bernoulli`.
        identity: The task's canonical name, which is equal for all spellings of its spec.
        horizon: The maximum episode length.
        gamma: The discount factor.
        agent: The agent's name.
        kind: One of `AGENT_KINDS`.
        settings: All hyperparameters.
        options: The names of the settings that the agent's spec overrides.
        losses: The agent's custom losses.
        blocks: The number of seeds that the run started with, and that each later sweep added.
        origin: The source of the initial parameters, or None if they are random.
        preset_tables: The preset tables that `settings` was resolved from, in order. None in a
            run that predates this field. It is informational, and is never compared.
    """

    task: str
    family: str
    identity: str
    horizon: int
    gamma: float
    agent: str
    kind: str
    settings: Settings
    options: tuple[str, ...]
    losses: CustomLosses
    blocks: tuple[int, ...]
    origin: WarmStartOrigin | None = None
    preset_tables: tuple[str, ...] | None = field(default=None, compare=False)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Deserialize `saved`, a result of `to_dict`. Custom code is named, but not imported."""
        if saved["kind"] not in AGENT_KINDS:  # `AgentSpec.resolve_import` would import it
            raise ValueError(f"kind is {saved['kind']!r}; expected one of {', '.join(AGENT_KINDS)}")
        tables = saved["preset_tables"]
        converted = {
            "settings": Settings(**saved["settings"]),
            "options": tuple(saved["options"]),
            "losses": tuple(map(CustomLoss, saved["losses"])),
            "blocks": tuple(saved["blocks"]),
            "origin": saved["origin"] and WarmStartOrigin(**saved["origin"]),
            "preset_tables": None if tables is None else tuple(tables),
        }
        return cls(**{**saved, **converted})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with custom code replaced by its name."""
        settings = vars(self.settings)
        return vars(self) | {
            "settings": {name: serialize_setting_value(value) for name, value in settings.items()},
            "losses": [loss.name for loss in self.losses],
            "origin": self.origin and self.origin._asdict(),
        }

    @property
    def agent_config(self) -> AgentConfig:
        """The agent's kind, settings and losses."""
        return AgentConfig(self.kind, self.settings, self.losses)

    @property
    def steps_per_update(self) -> int:
        """The environment steps in one batch of one seed."""
        return self.settings.count_steps_per_update(self.horizon)

    @property
    def update_count(self) -> int:
        """The number of updates in the whole training."""
        return self.settings.count_updates(self.horizon)


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines the results of a run.

    Attributes:
        preset: The preset's name.
        seeds: The number of seeds.
        first_seed: The first of the consecutive seeds.
        eval_steps: The environment steps per seed in the final evaluation.
        curve_points: The number of evaluations during training.
        keep: The number of parameter snapshots that are kept, including the final one.
        started_from: The directory of the run that `init_from` named, if any.
        overridden: The names of the settings that the sweep overrides for all agents.
        conditions: One entry for each pair of a task and an agent.
    """

    preset: str
    seeds: int
    first_seed: int
    eval_steps: int
    curve_points: int
    keep: int
    started_from: str | None
    overridden: tuple[str, ...]
    conditions: tuple[Condition, ...]

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Deserialize `saved`, a result of `to_dict`."""
        conditions = tuple(map(Condition.from_dict, saved["conditions"]))
        return cls(**{**saved, "overridden": tuple(saved["overridden"]), "conditions": conditions})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        conditions = [condition.to_dict() for condition in self.conditions]
        return self.get_run_options() | {"conditions": conditions}

    def get_run_options(self) -> dict[str, Any]:
        """Return all fields except `conditions`, by name."""
        names = [entry.name for entry in dataclasses.fields(self) if entry.name != "conditions"]
        return {name: getattr(self, name) for name in names}

    def find_condition(self, task: str | None, agent: str) -> Condition | None:
        """Return the condition with the names `task` and `agent`, or None if there is none."""
        for condition in self.conditions:
            if (condition.task, condition.agent) == (task, agent):
                return condition
        return None

    @property
    def preset_description(self) -> str:
        """The preset's name and the deviations from it, such as "fast with other hidden"."""
        changed_names = set(self.overridden)
        if self.preset == "paper":
            changed_names.update(*map(_find_deviations_from_paper, self.conditions))
        description = self.preset
        if changed_names:
            description += f" with other {', '.join(sorted(changed_names))}"
        if self.started_from:
            description += ", from trained weights"
        return description

    @property
    def agent_kinds(self) -> dict[str, str]:
        """The kind of each agent, by its name."""
        return {condition.agent: condition.kind for condition in self.conditions}

    @property
    def agents(self) -> list[str]:
        """The agents' names."""
        return list(self.agent_kinds)

    @property
    def tasks(self) -> list[str]:
        """The tasks' names."""
        return list(dict.fromkeys(condition.task for condition in self.conditions))

    @property
    def diagnostic_columns(self) -> list[str]:
        """The training diagnostics in the learning curves, including the custom losses."""
        loss_names = [loss.name for condition in self.conditions for loss in condition.losses]
        return [*DIAGNOSTIC_COLUMNS, *dict.fromkeys(loss_names)]


def _find_deviations_from_paper(condition: Condition) -> set[str]:
    """Return the effective settings of `condition` that differ from the paper's.

    The values are compared because the `paper` preset of an earlier release differed in some.
    """
    paper_settings = vars(get_paper_settings(condition.family))
    ignored = {*condition.agent_config.find_unused_settings(), "segment"}  # the task sets `segment`
    settings = vars(condition.settings)
    return {name for name, value in settings.items() if value != paper_settings[name]} - ignored
