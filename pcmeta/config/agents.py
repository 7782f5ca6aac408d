"""Agent specs, which are independent of the task, and agent configs, which are resolved for one."""

import dataclasses
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pcmeta.config import settings as groups
from pcmeta.config.columns import RESERVED_COLUMNS
from pcmeta.config.setting_values import (
    PYTHON_PREFIX,
    format_setting_value,
    is_custom_code,
    parse_setting_value,
    validate_settings,
)
from pcmeta.config.settings import TRACED_SETTINGS, Settings, list_setting_names
from pcmeta.config.specs import split_options
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.errors import PcmetaError, check_input, wrap_user_errors

AGENT_KINDS = ("rl2", "predictive")
_RESERVED_AGENT_NAMES = ("bayes", "old bayes", "scrambled_bayes")  # rows of the result tables
_SPEC_PATTERN = rf"(?P<kind>{PYTHON_PREFIX}[^:,]+|[^:,]*)(?:[:,](?P<options>.*))?"
_UNGATED_CELLS = ("linear", "attention")


@dataclass(frozen=True, eq=False)
class CustomLoss:
    """A user-defined loss term. It compares by identity, because a module may hold arrays.

    Attributes:
        name: Its column in the learning curves.
        function: A Flax module or a function. None if only the name was read from a manifest.
    """

    name: str
    function: Any = None


CustomLosses = tuple[CustomLoss, ...]  # sorted by name


@dataclass(frozen=True)
class AgentSpec:
    """An agent to train on any task, as `make_agent` returns it.

    Attributes:
        name: Its name in result tables.
        kind: One of `AGENT_KINDS`, or a `python:` import path before `resolve_import`.
        options: The validated settings that override the sweep's and the preset's.
        losses: The terms that are added to its loss.
    """

    name: str
    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    losses: CustomLosses = ()

    @classmethod
    def from_spec(cls, spec: Any) -> Self:
        """Parse a `spec` such as `rl2:cell=lstm`, importing nothing. An instance is returned as is.

        Raises:
            PcmetaError: If the kind of agent, a setting or a value is invalid.
        """
        if isinstance(spec, cls):
            return spec
        check_input(
            isinstance(spec, str),
            f"an agent is a spec or comes from make_agent, not a {type(spec).__name__}",
        )
        name = spec.strip()
        match = re.fullmatch(_SPEC_PATTERN, name, re.DOTALL)
        kind, option_text = (match["kind"], match["options"] or "") if match else (name, "")
        if kind not in AGENT_KINDS and not kind.startswith(PYTHON_PREFIX):
            valid_kinds = [*AGENT_KINDS, f"{PYTHON_PREFIX}MODULE.NAME"]
            raise PcmetaError(format_unknown_name("agent", kind, valid_kinds))
        options = {
            key.replace("-", "_"): parse_setting_value(text)
            for key, text in split_options(name, option_text).items()
        }
        try:
            return cls(name, kind, validate_settings(options))
        except PcmetaError as error:
            raise PcmetaError(f"{name}: {error}") from None

    def resolve_import(self) -> AgentSpec:
        """Import a `python:` agent, and return it with this spec's name and options applied.

        A spec of a built-in kind is returned unchanged.

        Raises:
            PcmetaError: If the import fails, or gives neither an agent nor a function for one.
        """
        if self.kind in AGENT_KINDS:
            return self
        with wrap_user_errors(f"could not load {self.name}"):
            imported = pkgutil.resolve_name(self.kind.removeprefix(PYTHON_PREFIX))
            if callable(imported) and not isinstance(imported, type):
                imported = imported()
        check_input(
            isinstance(imported, AgentSpec | str),
            f"{self.kind} must come from pcmeta.make_agent; for a cell, write rl2:cell={self.kind}",
        )
        base = AgentSpec.from_spec(imported).resolve_import()
        return AgentSpec(self.name, base.kind, {**base.options, **self.options}, base.losses)


def make_agent(
    spec: str | AgentSpec = "rl2",
    *,
    name: str | None = None,
    losses: Mapping[str, Any] | None = None,
    **settings: Any,
) -> AgentSpec:
    """Define an agent for `sweep`, optionally with a custom cell, losses and optimizer.

    Args:
        spec: The agent to start from: `rl2`, `predictive`, a spec with options, or another agent.
        name: Its name in result tables. By default, a spec built from the other arguments.
        losses: Terms to add to its loss, by their column names in the learning curves. Each is a
            Flax module or a function of `(hidden, history)` that returns a scalar, or an array of
            shape (time, episodes).
        **settings: Settings that override the sweep's. `cell` may be a subclass of
            `flax.linen.RNNCellBase`, and `optimizer` an `optax.GradientTransformation`.

    Returns:
        An entry for the `agents` argument of `sweep`.

    Raises:
        PcmetaError: If `spec`, `name`, a loss or a setting is invalid.
    """
    base = AgentSpec.from_spec(spec).resolve_import()
    options = validate_settings(settings)
    added_losses = _validate_losses(losses or {})
    if name is None:
        name = _format_default_name(base.name, options, added_losses)
    check_input(
        isinstance(name, str) and name.strip(), f"name must be a non-empty string, not {name!r}"
    )
    check_input(
        name not in _RESERVED_AGENT_NAMES,
        f"name {name!r} is reserved for a row of the result tables; choose another",
    )
    losses_by_name = {loss.name: loss for loss in base.losses} | added_losses
    sorted_losses = tuple(losses_by_name[loss_name] for loss_name in sorted(losses_by_name))
    return AgentSpec(name, base.kind, {**base.options, **options}, sorted_losses)


def _format_default_name(
    base_name: str, options: Mapping[str, Any], losses: Mapping[str, CustomLoss]
) -> str:
    changes = [f"{key}={format_setting_value(value)}" for key, value in options.items()]
    changes += [f"loss={loss_name}" for loss_name in losses]
    if not changes:
        return base_name
    separator = ":" if base_name in AGENT_KINDS else ","
    return base_name + separator + ",".join(changes)


def _validate_losses(losses: Any) -> dict[str, CustomLoss]:
    check_input(
        isinstance(losses, Mapping),
        f"losses must be a dictionary from names to losses, not a {type(losses).__name__}",
    )
    for name, loss in losses.items():
        check_input(
            isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII),
            f"a loss name must be a letter, then letters, digits and underscores, not {name!r}",
        )
        check_input(
            name not in RESERVED_COLUMNS,
            f"loss name {name!r} is reserved for a column of the learning curves; choose another",
        )
        if isinstance(loss, type) or not callable(loss):
            raise PcmetaError(
                f"loss {name!r} must be a function or a Flax module instance, not {loss!r}"
            )
    return {name: CustomLoss(name, function) for name, function in losses.items()}


@dataclass(frozen=True)
class AgentConfig:
    """One agent on one task, with every setting resolved.

    Attributes:
        kind: One of `AGENT_KINDS`.
        settings: All hyperparameters.
        losses: The terms that are added to its loss.
        code_digest: A digest of the custom cell, losses and optimizer. It is part of `jit`'s cache
            key, so code whose globals have changed is traced again. It is never saved.
    """

    kind: str
    settings: Settings
    losses: CustomLosses = ()
    code_digest: str = ""

    @property
    def has_model(self) -> bool:
        """Whether the agent has decoders and a predictive loss."""
        return self.kind == "predictive" or self.settings.auxiliary

    @property
    def has_bottleneck(self) -> bool:
        """Whether the policy reads the latent belief instead of the cell's output."""
        return self.kind == "predictive" or self.settings.bottleneck

    @property
    def has_buffer(self) -> bool:
        """Whether the predictive loss is computed on episodes from a replay buffer."""
        return self.has_model and self.settings.replay_capacity > 0

    def replace_settings(self, **settings: Any) -> Self:
        """Return a copy with new values for `settings`."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **settings))

    def to_static_config(self) -> Self:
        """Reset the traced settings to defaults, so that agents that share a program are equal."""
        defaults = Settings()
        names = [*TRACED_SETTINGS, "steps"]
        return self.replace_settings(**{name: getattr(defaults, name) for name in names})

    def find_unused_settings(self) -> dict[str, str]:
        """Return each setting that has no effect, with a reason such as "has no hybrid cell"."""
        return {name: reason for reason, names in self._list_unused_groups() for name in names}

    def _list_unused_groups(self) -> Iterator[tuple[str, list[str]]]:
        """Yield pairs of a reason and the settings that are unused for that reason."""
        settings, get_names = self.settings, list_setting_names
        if self.kind == "rl2":
            yield "is RL²", get_names(groups.PredictiveSettings, groups.ModelOptimizerSettings)
        else:
            yield "is not RL²", get_names(groups.RL2Settings, groups.HeadOptimizerSettings)
        if not self.has_model:
            yield "has no predictive loss", get_names(groups.ModelSettings)
        if not self.has_bottleneck:
            yield "has a linear policy", get_names(groups.BeliefPolicySettings)
        if not self.has_model and not self.has_bottleneck:
            yield "has no belief", get_names(groups.BeliefSettings)
        if settings.algorithm != "ppo":
            yield f"is trained by {settings.algorithm}", get_names(groups.PPOSettings)
        if settings.cell != "hybrid":
            yield "has no hybrid cell", get_names(groups.HybridSettings)
        else:
            yield "has the cell hybrid", ["input_init", "input_spread"]
        if settings.cell in _UNGATED_CELLS:
            yield f"has the cell {settings.cell}", get_names(groups.GatedCellSettings)
        if is_custom_code("cell", settings.cell):
            yield "has a custom cell", get_names(groups.GatedCellSettings, groups.InputSettings)
        if is_custom_code("optimizer", settings.optimizer):
            names = get_names(
                groups.OptimizerSettings,
                groups.HeadOptimizerSettings,
                groups.ModelOptimizerSettings,
            )
            yield "has a custom optimizer", [name for name in names if name != "optimizer"]
