"""Warm starts (`--init-from`): selects and loads trained weights of another run."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from pcmeta.config.agents import AgentConfig, AgentSpec
from pcmeta.config.run_config import Condition, WarmStartOrigin
from pcmeta.config.setting_values import format_setting_value, may_be_equal
from pcmeta.config.settings import ARCHITECTURE_SETTINGS
from pcmeta.config.trust import TrustPolicy
from pcmeta.errors import PcmetaError, check_input
from pcmeta.storage.manifests import RUN_MANIFEST
from pcmeta.storage.runs import Run, open_run
from pcmeta.storage.task_matching import find_compatible_tasks
from pcmeta.tasks import Task
from pcmeta.training import user_losses
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.trainer import Weights
from pcmeta.utils.pytrees import index_tree


class ResolvedOrigin(NamedTuple):
    """The origin of a condition's initial weights, and the settings that those depend on."""

    origin: WarmStartOrigin | None
    architecture: dict[str, Any]


class WarmStartRun:
    """The source run of a warm start. It is opened lazily, since a resumed sweep may not need it.

    Args:
        path: The source run's directory.
        seeds: The seeds of the sweep, each of which starts from the same seed of the source run.
        trust: Which of the source run's specs may be imported.
    """

    def __init__(self, path: Path, seeds: range, trust: TrustPolicy) -> None:
        self.path = path
        self.seeds = seeds
        self.trust = trust

    @functools.cached_property
    def run(self) -> Run:
        """The source run, which must be finished and have all of `seeds`."""
        check_input(
            self.path.exists(),
            f"{self.path} is not a run: it does not exist, and new seeds, agents and tasks need "
            "the weights of --init-from",
        )
        run = open_run(self.path, trust=self.trust)
        check_input(
            not run.unfinished_conditions,
            f"{self.path} is unfinished; resume it before giving it to --init-from",
        )
        check_input(
            run.seeds[0] <= self.seeds[0] and self.seeds[-1] <= run.seeds[-1],
            f"seeds {self.seeds[0]} to {self.seeds[-1]} start from the same seeds of {self.path}, "
            f"which has only the seeds {run.seeds[0]} to {run.seeds[-1]}; give --seeds and "
            "--first-seed within those",
        )
        return run

    def resolve_origin(
        self, task: Task, agent: AgentSpec, saved: Condition | None
    ) -> ResolvedOrigin:
        """Select the condition of the source run from which `agent` on `task` starts.

        Args:
            task: The task to train on.
            agent: The agent to train.
            saved: The same condition in the sweep's directory, if it has already been planned.
        """
        if saved and not (saved.origin and (self.path / RUN_MANIFEST).exists()):
            return ResolvedOrigin(saved.origin, _get_architecture(saved))
        # Keep an earlier selection, since the source run may have gained candidates since then.
        source = None
        if saved and saved.origin:
            source = self.run.config.find_condition(saved.origin.task, saved.origin.agent)
        source = source or self._select_condition(task, self._select_agent(agent))

        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(self.run.load_weights(source, seed=self.seeds[0])):
            digest.update(np.asarray(leaf).tobytes())
        total_updates = source.update_count + (source.origin.updates if source.origin else 0)
        origin = WarmStartOrigin(source.task, source.agent, total_updates, digest.hexdigest()[:16])
        return ResolvedOrigin(origin, _get_architecture(source))

    def load_weights(self, origin: WarmStartOrigin, seeds: np.ndarray) -> Weights:
        """Return the trained weights of `origin` for `seeds`, stacked along a first axis."""
        weights = self.run.load_weights(self._get_condition(origin))
        return index_tree(weights, seeds - self.run.seeds[0])

    def check_compatible(self, origin: WarmStartOrigin, task: Task, config: AgentConfig) -> None:
        """Raise `PcmetaError` unless the weights of `origin` fit the agent `config` on `task`."""
        source = self._get_condition(origin)
        subject = f"the weights of {origin.agent} on {origin.task} in {self.path}"
        for name, expected in _get_architecture(source).items():
            actual = getattr(config.settings, name)
            check_input(
                may_be_equal(name, expected, actual),
                f"{subject} need {name}={format_setting_value(expected)}, "
                f"not {format_setting_value(actual)}",
            )
        saved_shapes = _get_shapes(self.run.load_weights(source, seed=self.seeds[0]).params)
        trainer = make_trainer(task, config)
        expected_shapes = _get_shapes(jax.eval_shape(lambda: trainer.init(0).params))
        for name, shape in expected_shapes.items():
            is_new_loss = name.startswith(f"{user_losses.PARAMS_KEY}/") and name not in saved_shapes
            check_input(
                is_new_loss or saved_shapes.get(name) == shape,
                f"{subject} do not fit {task.name}, which needs the same actions and "
                f"observations: {name} is {saved_shapes.get(name, 'missing')}, not {shape}",
            )

    def _get_condition(self, origin: WarmStartOrigin) -> Condition:
        condition = self.run.config.find_condition(origin.task, origin.agent)
        assert condition is not None
        return condition

    def _select_agent(self, agent: AgentSpec) -> str:
        """Return the source agent with the name of `agent`, or else the only one of its kind."""
        config = self.run.config
        same_kind = [name for name, kind in config.agent_kinds.items() if kind == agent.kind]
        candidates = [agent.name] if agent.name in same_kind else same_kind
        check_input(
            len(candidates) == 1,
            f"{self.path} has no agent {agent.name} to start from, only "
            f"{' and '.join(config.agents)}",
        )
        return candidates[0]

    def _select_condition(self, task: Task, agent_name: str) -> Condition:
        """Return that agent's condition on the same task, or else family, or else spaces."""
        conditions = {
            condition.task: condition
            for condition in self.run.config.conditions
            if condition.agent == agent_name
        }
        for condition in conditions.values():
            if condition.identity == task.identity or condition.task == task.name:
                return condition
        names = [name for name in conditions if conditions[name].family == task.family]
        names = names or list(conditions)
        # A sole candidate is not loaded, since that may need the user's code.
        if len(names) > 1:
            names = find_compatible_tasks(self.run, task, names)
        if len(names) != 1:
            raise PcmetaError(
                f"{task.name} must have the actions and observations of just one task of "
                f"{self.path}, but it has those of {'each' if names else 'none'} of "
                f"{' and '.join(names or conditions)}"
            )
        return conditions[names[0]]


def _get_architecture(condition: Condition) -> dict[str, Any]:
    """Return the settings of `condition` that its trained weights depend on."""
    unused = condition.agent_config.find_unused_settings()
    names = [name for name in ARCHITECTURE_SETTINGS if name not in unused]
    return {name: getattr(condition.settings, name) for name in names}


def _get_shapes(params: PyTree) -> dict[str, tuple[int, ...]]:
    """Return the shape of each leaf of `params`, by its slash-separated path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(params)
    }
