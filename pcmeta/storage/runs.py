"""A run's directory: its config, its saved agents, and the tables derived from its checkpoints."""

import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import jax
import numpy as np
import pandas as pd

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.network import AgentNetwork
from pcmeta.config.agents import AgentSpec
from pcmeta.config.run_config import Condition
from pcmeta.config.setting_values import PYTHON_PREFIX, is_custom_code
from pcmeta.config.trust import CodeSpec, TrustPolicy, UntrustedCodeError
from pcmeta.errors import PcmetaError, check_input
from pcmeta.storage.checkpoints import Checkpoint, CheckpointStore
from pcmeta.storage.fingerprints import change_detection
from pcmeta.storage.fingerprints.agents import compute_code_digest, fingerprint_cell
from pcmeta.storage.fingerprints.change_detection import TaskMatch
from pcmeta.storage.manifests import RUN_MANIFEST, RunManifest, read_config
from pcmeta.storage.migrations.tasks import match_legacy_task
from pcmeta.storage.models import load_saved_task
from pcmeta.tasks import Task
from pcmeta.training.trainer import Weights
from pcmeta.utils.pytrees import concatenate_trees, index_tree
from pcmeta.utils.reference_returns import ReferenceReturns

Stage = Literal["untrained", "trained"]


class SeedBlock(NamedTuple):
    """Seeds of one condition that were added to the run together, and share their checkpoints."""

    seeds: np.ndarray
    checkpoints: CheckpointStore


class Run:
    """A run's directory, finished or not. Opening one changes nothing in it.

    Args:
        path: The directory.
        tasks: Those of its tasks that were made in Python from an environment.
        agents: Those of its agents whose cell cannot be imported. Loading a trained agent needs
            these and `tasks`; the tables need neither.
        trust_code: Whether to import any task, agent or cell that the run names, which executes
            its code. By default only the specs that this user has given to a sweep are imported.

    Attributes:
        path: The directory.
        config: Every setting of every task and agent.
        versions: The versions of the libraries that wrote the config.
        trust: Which of the run's specs may be imported.
    """

    trust = TrustPolicy()

    def __init__(
        self,
        path: str | Path,
        tasks: Sequence[Task] = (),
        agents: Sequence[AgentSpec] = (),
        *,
        trust_code: bool = False,
    ) -> None:
        self.path = Path(path)
        self.trust = TrustPolicy(trust_code)
        self.config, self.versions = self._read_manifest()
        self._tasks: dict[str, Task] = {}
        self._given_cells: dict[str, object] = {}
        self._networks: dict[tuple[str, str], AgentNetwork] = {}
        self._seed_blocks: dict[tuple[str, str], list[SeedBlock]] = {}
        for task in tasks:
            self._register_task(task, self._order_task_names(task))
        for agent in map(AgentSpec.from_spec, agents):
            self._get_condition(self.config.tasks[0], agent.name)  # raises for an unknown agent
            self._given_cells[agent.name] = agent.resolve_import().options.get("cell")

    @property
    def seeds(self) -> np.ndarray:
        """The run's seeds, in ascending order."""
        return self.config.first_seed + np.arange(self.config.seeds)

    @property
    def unfinished_conditions(self) -> list[Condition]:
        """The conditions in which some seed has no final checkpoint."""
        return [
            condition
            for condition in self.config.conditions
            if self.get_saved_updates(condition) != condition.update_count
        ]

    def task(self, name: str) -> Task:
        """Return the task called `name` in the tables. A finite one is the run's own copy."""
        if name not in self._tasks:
            condition = self._get_condition(name)
            model_directory = self.get_task_directory("models", name)
            task = load_saved_task(condition, model_directory, self.trust, self.path)
            self._register_task(task, [name])
        return self._tasks[name]

    def agent(
        self,
        task: str,
        agent: str,
        seed: int | None = None,
        stage: Stage = "trained",
        *,
        updates: int | None = None,
    ) -> LearnedAgent:
        """Load a saved agent.

        Args:
            task: The task's name in the tables.
            agent: The agent's name in the tables.
            seed: The seed. Without it, the weights of all seeds are stacked along a first axis.
            stage: `trained` for the latest weights, or `untrained` for the initial ones.
            updates: Instead of `stage`, one of the update counts that `kept` returns.

        Returns:
            An agent for `evaluate`, `compare_states` and `Task.play`.
        """
        condition = self._get_condition(task, agent)
        check_input(stage in get_args(Stage), f"stage must be untrained or trained, not {stage!r}")
        check_input(
            stage == "trained" or not updates,
            f"give stage or updates, not both; got stage={stage!r} and updates={updates}",
        )
        weights = self.load_weights(condition, 0 if stage == "untrained" else updates, seed)
        learned_agent = LearnedAgent(self._get_network(condition), *weights)
        return learned_agent if seed is None else jax.device_put(learned_agent)

    def kept(self, task: str, agent: str) -> list[int]:
        """Return the update counts at which every seed of `agent` on `task` has saved weights."""
        blocks = self._get_started_blocks(self._get_condition(task, agent))
        updates_per_block = [set(block.checkpoints.list_weight_updates()) for block in blocks]
        return sorted(set.intersection(*updates_per_block))

    def curves(self) -> pd.DataFrame:
        """Return a row for each task, agent, seed and saved evaluation, as in curves.csv."""
        return self._build_table(CheckpointStore.load_evaluations)

    def summary(self) -> pd.DataFrame:
        """Return the last evaluation of each task, agent and seed, as in summary.csv."""
        return self._build_table(lambda store: store.load_evaluations().select_last_evaluation())

    def get_saved_updates(self, condition: Condition) -> int | None:
        """Return the update count that all seeds of `condition` have saved. None if one has not."""
        update_counts = []
        for block in self.get_seed_blocks(condition):
            updates = block.checkpoints.get_latest_updates()
            if updates is None:
                return None
            update_counts.append(updates)
        return min(update_counts)

    def get_updates_per_seed(self, task: str, agent: str) -> np.ndarray:
        """Return the update count of the latest checkpoint of each seed of `agent` on `task`."""
        blocks = self._get_started_blocks(self._get_condition(task, agent))
        return np.concatenate(
            [np.full(len(block.seeds), block.checkpoints.get_latest_updates()) for block in blocks]
        )

    def load_weights(
        self, condition: Condition, updates: int | None = None, seed: int | None = None
    ) -> Weights:
        """Load the parameters and the input scales of `condition`.

        Args:
            condition: One of the run's conditions.
            updates: The update count of the weights; by default the latest.
            seed: The seed. Without it, all seeds are stacked along a first axis.
        """
        if seed is None:
            blocks = self._get_started_blocks(condition)
            return concatenate_trees([block.checkpoints.load_weights(updates) for block in blocks])
        check_input(
            np.ndim(seed) == 0 and seed in self.seeds,
            f"{self.path} has no seed {seed}; its seeds are {self.seeds[0]} to {self.seeds[-1]}",
        )
        (block,) = (block for block in self.get_seed_blocks(condition) if seed in block.seeds)
        return index_tree(block.checkpoints.load_weights(updates), int(seed - block.seeds[0]))

    def get_seed_blocks(self, condition: Condition) -> list[SeedBlock]:
        """Return the seed blocks of `condition`, in the order in which they were added."""
        key = condition.task, condition.agent
        if key not in self._seed_blocks:
            task_directory = self.get_task_directory("checkpoints", condition.task)
            directory = task_directory / sanitize_filename(condition.agent)
            boundaries = list(itertools.accumulate(condition.blocks))[:-1]
            first_seeds, *added_seeds = np.split(self.seeds, boundaries)
            self._seed_blocks[key] = [SeedBlock(first_seeds, CheckpointStore(directory))] + [
                SeedBlock(seeds, CheckpointStore(directory / f"seeds-{seeds[0]}-{seeds[-1]}"))
                for seeds in added_seeds
            ]
        return self._seed_blocks[key]

    def get_task_directory(self, subdirectory: str, task: str) -> Path:
        """Return the directory of `task` in a `subdirectory` of the run, such as "models"."""
        return self.path / subdirectory / sanitize_filename(task)

    def get_agent_fingerprint_path(self, condition: Condition) -> Path:
        """Return the file with the fingerprints of the user's code in the agent of `condition`."""
        directory = self.get_task_directory("models", condition.task) / "agents"
        return directory / f"{sanitize_filename(condition.agent)}.json"

    def find_task_name(self, task: Task) -> str | None:
        """Return the run's name for `task`, or None if it is not one of the run's tasks."""
        names = self._order_task_names(task)
        return next((name for name in names if not self.describe_task_change(task, name)), None)

    def describe_task_change(self, task: Task, name: str) -> str | None:
        """Describe how `task` differs from the run's task called `name`. None if it does not."""
        return self._match_task(task, name).change

    def _read_manifest(self) -> RunManifest:
        return read_config(self.path / RUN_MANIFEST)

    def _build_table(
        self, load_checkpoint: Callable[[CheckpointStore], Checkpoint]
    ) -> pd.DataFrame:
        loaded_blocks = [
            (condition, seeds, load_checkpoint(checkpoints))
            for condition in self.config.conditions
            for seeds, checkpoints in self.get_seed_blocks(condition)
            if checkpoints.get_latest_updates() is not None
        ]
        check_input(loaded_blocks, f"{self.path} has no checkpoints; run the sweep first")
        # Releases may plan different bounds for a task. All its seeds are scored against the best.
        references: dict[str, ReferenceReturns] = {}
        for condition, _, checkpoint in loaded_blocks:
            reference = checkpoint.reference_returns
            if reference.value > references.setdefault(condition.task, reference).value:
                references[condition.task] = reference
        tables = [
            checkpoint._replace(reference_returns=references[condition.task]).to_curve_table(
                condition, seeds, self.config.diagnostic_columns
            )
            for condition, seeds, checkpoint in loaded_blocks
        ]
        return pd.concat(tables, ignore_index=True)

    def _get_condition(self, task: str, agent: str | None = None) -> Condition:
        """Return the condition of `agent`, by default the first, on `task`."""
        agent = agent or self.config.agents[0]
        if condition := self.config.find_condition(task, agent):
            return condition
        available = ", ".join(f"{other.agent} on {other.task}" for other in self.config.conditions)
        raise PcmetaError(f"{self.path} has no {agent} on {task}, only {available}")

    def _get_started_blocks(self, condition: Condition) -> list[SeedBlock]:
        """Return the seed blocks of `condition`, which must all have a checkpoint."""
        check_input(
            self.get_saved_updates(condition) is not None,
            f"{self.path} lacks checkpoints of {condition.agent} on {condition.task}; "
            "resume the sweep",
        )
        return self.get_seed_blocks(condition)

    def _order_task_names(self, task: Task) -> list[str]:
        """Return the names of the run's tasks, with `task.name` first if it is among them."""
        return sorted(self.config.tasks, key=lambda name: name != task.name)

    def _match_task(self, task: Task, name: str) -> TaskMatch:
        condition = self._get_condition(name)
        model_directory = self.get_task_directory("models", name)
        change = change_detection.describe_task_change(task, condition, model_directory)
        if change is None:
            return TaskMatch(task, None)
        return match_legacy_task(task, condition, model_directory) or TaskMatch(None, change)

    def _register_task(self, task: Task, candidate_names: Sequence[str]) -> None:
        """Use `task` for the first of `candidate_names` that was trained on it."""
        reason = ""
        for name in candidate_names:
            match = self._match_task(task, name)
            if match.trained_task:
                self._tasks[name] = match.trained_task
                return
            if name == task.name:
                reason = f": {match.change}"
        raise PcmetaError(f"{task.name} is not the task that {self.path} was trained on{reason}")

    def _get_network(self, condition: Condition) -> AgentNetwork:
        key = condition.task, condition.agent
        if key not in self._networks:
            self._networks[key] = self._build_network(condition)
        return self._networks[key]

    def _build_network(self, condition: Condition) -> AgentNetwork:
        """Build the network of `condition`, and check that a user's cell has not changed."""
        task = self.task(condition.task)
        try:
            config = condition.agent_config.replace_settings(cell=self._resolve_cell(condition))
            fingerprints = fingerprint_cell(task, config)
        except UntrustedCodeError:
            raise
        except PcmetaError as error:
            raise PcmetaError(
                f"the agent {condition.agent} of {self.path} needs its code: {error}. Put its "
                "module on the import path, or open the run as Run(path, agents=[agent])"
            ) from error
        fingerprint_path = self.get_agent_fingerprint_path(condition)
        change = change_detection.describe_code_change(fingerprints, fingerprint_path)
        check_input(not change, f"{condition.agent} is not what {self.path} trained: {change}")
        config = dataclasses.replace(config, code_digest=compute_code_digest(fingerprints))
        return task.build_network(config.to_static_config())

    def _resolve_cell(self, condition: Condition) -> object:
        """Return the `cell` setting of `condition`. A user's cell is a class or a trusted spec."""
        saved_cell = condition.settings.cell
        if not (isinstance(saved_cell, str) and is_custom_code("cell", saved_cell)):
            return saved_cell
        cell = self._given_cells.get(condition.agent)
        is_agent_importable = condition.agent.startswith(PYTHON_PREFIX)
        if cell is None and is_agent_importable and not saved_cell.startswith(PYTHON_PREFIX):
            self.trust.check_spec(CodeSpec("agent", condition.agent), self.path)
            cell = AgentSpec.from_spec(condition.agent).resolve_import().options.get("cell")
        if cell is not None and is_custom_code("cell", cell):
            return cell
        self.trust.check_spec(CodeSpec("cell", saved_cell), self.path)
        return saved_cell


def open_run(
    run: object, *, typed_tasks: Iterable[object] = (), trust: TrustPolicy | None = None
) -> Run:
    """Return `run` as a `Run`, and set which of its specs may be imported.

    Args:
        run: A `Run`, which is updated in place, or the path of its directory.
        typed_tasks: Task arguments that come from the user, and never from a run. Those that are
            specs become trusted.
        trust: A policy that replaces the run's.

    Raises:
        PcmetaError: If `run` has another type, or its directory is not a run.
    """
    if isinstance(run, str | os.PathLike):
        run = Run(Path(run))
    if not isinstance(run, Run):
        raise PcmetaError(
            f"run must be a Run or the path of its directory, got {type(run).__name__}"
        )
    run.trust = (trust or run.trust).add_specs(CodeSpec("task", task) for task in typed_tasks)
    return run


def sanitize_filename(name: str) -> str:
    """Return a portable file name for `name`, with a digest as suffix if it had to be altered."""
    sanitized = re.sub(r"[^a-z0-9]+", "-", name.lower())[-60:].strip("-")
    if sanitized == name:
        return name
    return f"{sanitized}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
