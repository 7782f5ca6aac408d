"""Resolves each requested agent on each task, and decides which saved checkpoints it resumes."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pcmeta.config.agents import AgentConfig, AgentSpec
from pcmeta.config.presets import list_preset_tables, resolve_settings
from pcmeta.config.run_config import Condition
from pcmeta.config.setting_values import CODE_SETTINGS, OBJECT_PREFIX, is_custom_code
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.config.trust import CodeSpec
from pcmeta.config.validation import INT32_MAX
from pcmeta.errors import PcmetaError, check_input
from pcmeta.runner.config_differences import check_no_differences, describe_condition_differences
from pcmeta.runner.request import SweepRequest
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.storage.fingerprints.agents import fingerprint_agent
from pcmeta.storage.fingerprints.change_detection import describe_code_change
from pcmeta.storage.growth import PendingGrowth
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.tasks.time_limits import check_bootstrap


class ConditionPlan(NamedTuple):
    """A condition to train, and the number of its leading seed blocks with valid checkpoints."""

    condition: Condition
    retained_block_count: int


@dataclasses.dataclass(frozen=True)
class ConditionPlanner:
    """Matches each requested condition against the saved run, and then against its pending growth.

    Attributes:
        request: The sweep's options.
        overrides: The settings that are given for all agents, including those of a grid point.
        warm_start: The run of `--init-from`, if any.
        saved_run: The run that the directory already holds, if any.
        pending_growth: The unfinished growth of that run, if any.
    """

    request: SweepRequest
    overrides: Mapping[str, Any]
    warm_start: WarmStartRun | None
    saved_run: Run | None
    pending_growth: PendingGrowth | None

    def plan_condition(self, task_name: str, task: Task, agent: AgentSpec) -> ConditionPlan:
        """Plan `agent` on `task`, which the run calls `task_name`.

        A condition that differs from the one in the pending growth is trained from the start.

        Raises:
            PcmetaError: If the condition cannot be trained, or differs from the saved run's.
        """
        run, growth = self.saved_run, self.pending_growth
        committed = run.config.find_condition(task_name, agent.name) if run else None
        pending = growth.config.find_condition(task_name, agent.name) if growth else None
        blocks = _select_retained_blocks(committed, pending, self.request.seeds)
        if run and committed:
            requested = self._resolve_condition(task_name, task, agent, committed)
            check_no_differences(run.path, self._describe_differences(run, committed, requested))
            return self._continue_condition(run, committed, requested, blocks)
        if growth and pending and blocks and not growth.describe_task_change(task, task_name):
            requested = self._resolve_condition(task_name, task, agent, pending)
            if not any(self._describe_differences(growth, pending, requested)):
                plan = self._continue_condition(growth, pending, requested, blocks)
                if _has_same_code(growth, plan.condition, task):
                    return plan
        new_condition = self._resolve_condition(task_name, task, agent, saved=None)
        return ConditionPlan(new_condition, retained_block_count=0)

    def _resolve_condition(
        self, task_name: str, task: Task, agent: AgentSpec, saved: Condition | None
    ) -> Condition:
        """Return the condition as in a new run. An agent's options override the sweep's."""
        request = self.request
        overrides = {**self.overrides, **agent.options}
        origin = None
        if self.warm_start:
            origin, architecture = self.warm_start.resolve_origin(task, agent, saved)
            overrides = architecture | overrides

        template_config = request.template_config
        template = template_config and template_config.find_condition(task_name, agent.name)
        arguments = request.preset, task, agent.kind, overrides
        settings = resolve_settings(*arguments, template.settings if template else None)
        preset_tables = template.preset_tables if template else list_preset_tables(*arguments)

        request.trust.check_spec(CodeSpec("cell", settings.cell), "the config of a run")
        config = AgentConfig(agent.kind, settings, agent.losses)
        _check_trainable(agent, config, task)
        if saved is None:
            check_bootstrap(task)
            if self.warm_start and origin:
                self.warm_start.check_compatible(origin, task, config)
        return Condition(
            task=task_name,
            family=task.family,
            identity=task.identity,
            horizon=task.horizon,
            gamma=task.gamma,
            agent=agent.name,
            kind=agent.kind,
            settings=settings,
            options=tuple(sorted(agent.options)),
            losses=agent.losses,
            blocks=(request.seeds,),
            origin=origin,
            preset_tables=preset_tables,
        )

    def _describe_differences(
        self, run: Run, saved: Condition, requested: Condition
    ) -> Iterator[str]:
        # A run keeps the preset values that it began with, even if a release has retuned them. So
        # if the same settings are overridden, only those are compared.
        has_same_overrides = (
            run.config.overridden == tuple(sorted(self.overrides))
            and saved.options == requested.options
        )
        if has_same_overrides and not self.request.template_config:
            setting_names = [*self.overrides, *requested.options]
        else:
            setting_names = list(SETTING_FIELDS)
        return describe_condition_differences(saved, requested, setting_names)

    def _continue_condition(
        self, run: Run, saved: Condition, requested: Condition, retained_blocks: tuple[int, ...]
    ) -> ConditionPlan:
        """Add any new seeds to `saved`, and replace the names of user code with its objects."""
        custom_code = {
            name: value
            for name in CODE_SETTINGS
            if is_custom_code(name, value := getattr(requested.settings, name))
        }
        new_seed_count = self.request.seeds - sum(retained_blocks)
        condition = dataclasses.replace(
            saved,
            settings=dataclasses.replace(saved.settings, **custom_code),
            losses=requested.losses,
            blocks=(*retained_blocks, new_seed_count) if new_seed_count > 0 else retained_blocks,
        )
        self.request.trust.check_spec(CodeSpec("cell", condition.settings.cell), run.path)
        return ConditionPlan(condition, len(retained_blocks))


def _select_retained_blocks(
    committed: Condition | None, pending: Condition | None, seed_count: int
) -> tuple[int, ...]:
    """Return the sizes of the committed blocks, then of the pending ones within `seed_count`."""
    committed_blocks = committed.blocks if committed else ()
    if not pending or pending.blocks[: len(committed_blocks)] != committed_blocks:
        return committed_blocks
    fitting_count = sum(total <= seed_count for total in itertools.accumulate(pending.blocks))
    return pending.blocks[: max(fitting_count, len(committed_blocks))]


def _has_same_code(growth: PendingGrowth, condition: Condition, task: Task) -> bool:
    """Return whether `condition` has the cell, losses and optimizer that `growth` recorded."""
    fingerprints = fingerprint_agent(task, condition.agent_config)
    return not describe_code_change(fingerprints, growth.get_agent_fingerprint_path(condition))


def _check_trainable(agent: AgentSpec, config: AgentConfig, task: Task) -> None:
    settings = config.settings
    unused_reasons = config.find_unused_settings()
    for name in agent.options:
        if name in unused_reasons:
            raise PcmetaError(
                f"{name} does nothing for the agent {agent.name}, which {unused_reasons[name]}"
            )

    missing_code = [f"loss {loss.name}" for loss in config.losses if loss.function is None]
    missing_code += [
        name for name in CODE_SETTINGS if _is_placeholder(name, getattr(settings, name))
    ]
    check_input(
        not missing_code,
        f"the agent {agent.name} had its {' and '.join(missing_code)} from Python; "
        "give it again there",
    )

    gradient_steps = settings.count_updates(task.horizon) * settings.gradient_steps_per_update
    check_input(
        gradient_steps <= INT32_MAX,
        f"steps={settings.steps} gives {gradient_steps:,} gradient steps; expected fewer than 2^31",
    )
    check_input(
        settings.algorithm != "ppo" or settings.episodes % settings.minibatches == 0,
        f"minibatches must divide the {settings.episodes} episodes of {agent.name} on {task.name}, "
        f"and {settings.minibatches} does not",
    )


def _is_placeholder(setting_name: str, value: Any) -> bool:
    """Return whether `value` only names a Python object, as it does in a run's config.json."""
    if not (isinstance(value, str) and is_custom_code(setting_name, value)):
        return False
    return setting_name == "optimizer" or value.startswith(OBJECT_PREFIX)
