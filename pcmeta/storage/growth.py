"""The transaction that adds seeds, agents or tasks to a run, which is called a growth.

Its config is in growth.json and its checkpoints are in directories that config.json does not list,
so readers see the old run. Renaming growth.json to config.json commits the growth.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Self

from pcmeta.storage import models
from pcmeta.storage.fingerprints import change_detection
from pcmeta.storage.manifests import GROWTH_MANIFEST, RUN_MANIFEST, RunManifest, read_config
from pcmeta.storage.runs import Run
from pcmeta.utils.files import replace_file


class PendingGrowth(Run):
    """A run with the config of its unfinished growth."""

    @classmethod
    def from_directory(cls, path: Path) -> Self | None:
        """Open the unfinished growth of the run in `path`, or return None if it has none."""
        return cls(path) if (path / GROWTH_MANIFEST).exists() else None

    def _read_manifest(self) -> RunManifest:
        return read_config(self.path / GROWTH_MANIFEST)


def commit_growth(path: Path) -> None:
    """Make the pending growth of the run in `path`, if there is one, part of the run."""
    if (path / GROWTH_MANIFEST).exists():
        replace_file(path / GROWTH_MANIFEST, path / RUN_MANIFEST)


def delete_blocks_except(run: Run, retained_directories: Collection[Path]) -> int:
    """Delete seed blocks, and the fingerprints and models of conditions and tasks left with none.

    Checkpoints are deleted before the fingerprints that identify their code.

    Args:
        run: A run with the config of a growth.
        retained_directories: The checkpoint directories of the seed blocks to keep.

    Returns:
        The number of deleted blocks.
    """
    retained_tasks, deleted_count = set(), 0
    for condition in run.config.conditions:
        blocks = run.get_seed_blocks(condition)
        for block in reversed(blocks):
            if block.checkpoints.path not in retained_directories:
                deleted_count += 1
                block.checkpoints.delete_checkpoints()
                _remove_empty_directories(block.checkpoints.path, run.path)
        if blocks[0].checkpoints.path in retained_directories:
            retained_tasks.add(condition.task)
        else:
            _delete_record(run.get_agent_fingerprint_path(condition), run.path)
    for task in set(run.config.tasks) - retained_tasks:
        for name in (
            models.MODEL_TEXT_FILE,
            models.MODEL_ARRAYS_FILE,
            change_detection.TASK_FINGERPRINT_FILE,
        ):
            _delete_record(run.get_task_directory("models", task) / name, run.path)
    return deleted_count


def _delete_record(path: Path, run_directory: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_empty_directories(path.parent, run_directory)


def _remove_empty_directories(directory: Path, run_directory: Path) -> None:
    """Remove `directory` and its parents below `run_directory`, as far as they are empty."""
    with contextlib.suppress(OSError):
        while directory != run_directory:
            directory.rmdir()
            directory = directory.parent
