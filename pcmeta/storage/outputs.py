"""Checks that a command's `--out` overwrites neither its inputs nor a file of any run or grid."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pcmeta.config.specs import FILE_FAMILY, PYTHON_FAMILY, TaskSpec
from pcmeta.errors import PcmetaError, check_input
from pcmeta.storage.directories import FIGURES_LOCK_FILE, LOCK_FILE, STAGING_DIRECTORY
from pcmeta.storage.manifests import (
    GRID_MANIFEST,
    GROWTH_MANIFEST,
    RUN_MANIFEST,
    SEARCH_MANIFEST,
    is_run_or_grid,
)
from pcmeta.utils.files import get_temporary_path

if TYPE_CHECKING:
    from pcmeta.storage.runs import Run

# Everything that `sweep`, `tune`, `figures` and `machines` write at the top level of a directory.
RUN_ENTRIES = (
    *(RUN_MANIFEST, GRID_MANIFEST, GROWTH_MANIFEST),
    *(LOCK_FILE, FIGURES_LOCK_FILE, STAGING_DIRECTORY),
    *("machines", "machines.csv", "machine_sizes.csv", "bayes_states.csv"),
    *("checkpoints", "models", "analysis", "figures"),
    *("summary.csv", "curves.csv", "curves.png", "curves.pdf", "report.html"),
    *("dissimilarity.csv", "dissimilarity_statistics.csv", "welch.csv", "floor.csv", "claims.csv"),
    *("over_training.csv", "onsets.csv", "episode_returns.csv"),
    *(SEARCH_MANIFEST, "candidates.csv", "search.png", "search.pdf", "best.toml"),
)
_TASK_SOURCE_SUFFIXES = (".pomdp", ".py")


class _InputFile(NamedTuple):
    description: str  # for error messages
    path: Path


def resolve_output_path(
    out: Path,
    inputs: Mapping[str, Path | None] | None = None,
    run: Run | None = None,
    task_specs: Sequence[str] = (),
) -> Path:
    """Check that a command may write the file `out`, and resolve its symlinks.

    Args:
        out: The output path as the user gave it.
        inputs: The files that the command reads, by their descriptions in error messages.
        run: A run that the command reads, along with the source files of its tasks.
        task_specs: Other tasks that the command loads.

    Returns:
        The absolute path of the file that writing to `out` changes.

    Raises:
        PcmetaError: If that file is not writable, is an input, or belongs to a run or a grid.
    """
    target = _resolve_symlinks(out)
    input_files = [_InputFile(name, path) for name, path in (inputs or {}).items() if path]
    for spec in (*task_specs, *(run.config.tasks if run else ())):
        description = f"a file of the task {spec}"
        input_files += [_InputFile(description, path) for path in _list_task_files(spec)]

    _check_writable(out, target)
    _check_not_input(out, target, input_files)
    _check_not_run_file(out, target, run.path if run else None)
    return target


def _check_writable(out: Path, target: Path) -> None:
    check_input(not target.is_dir(), f"--out must name a file, but {out} is a directory")
    if out.exists():
        is_writable = out.is_file() and os.access(out, os.W_OK)
        check_input(is_writable, f"--out {out} is not a file that can be written")
    ancestor = next(parent for parent in target.parents if parent.exists())
    check_input(ancestor.is_dir(), f"cannot write {out}: {ancestor} is not a directory")
    check_input(os.access(ancestor, os.W_OK), f"cannot write {out}: {ancestor} is read-only")


def _check_not_input(out: Path, target: Path, input_files: Sequence[_InputFile]) -> None:
    for description, path in input_files:
        check_input(
            not _is_same_file(target, path), f"{out} is {description}; choose another --out"
        )
        for temporary_path in map(get_temporary_path, (out, target)):
            check_input(
                not _is_same_file(temporary_path, path),
                f"{out} is first written as {temporary_path.name}, which is {description}; "
                "choose another --out",
            )
    # Not every source file can be found: a run's specs are relative to the directory in which it
    # was trained, and a task's module may import others.
    may_be_source = target.suffix.lower() in _TASK_SOURCE_SUFFIXES and target.exists()
    check_input(not may_be_source, f"{out} may be the source of a task; choose another --out")


def _check_not_run_file(out: Path, target: Path, input_run_directory: Path | None) -> None:
    # A symlink may lead into a run or out of one, so search both the given and the resolved path.
    candidates = [*target.parents, *out.absolute().parents]
    if input_run_directory:
        possible_grid_directory = _resolve_symlinks(input_run_directory).parent
        candidates += [input_run_directory, possible_grid_directory]
    for directory in filter(is_run_or_grid, dict.fromkeys(candidates)):
        for name in RUN_ENTRIES:
            entry = directory / name
            is_temporary_file = _is_same_file(get_temporary_path(entry), target)
            check_input(
                not (is_temporary_file or _contains_file(entry, target)),
                f"{out} would write to {name} of the run {directory}; choose another --out",
            )


def _contains_file(entry: Path, target: Path) -> bool:
    """Return whether `target` is `entry` or is inside it, also through a symlink or a hard link."""
    if any(_is_same_file(entry, path) for path in (target, *target.parents)):
        return True
    has_hard_links = target.exists() and target.stat().st_nlink > 1
    if not (has_hard_links and entry.is_dir()):
        return False
    return any(_is_same_file(target, path) for path in entry.rglob("*"))


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths refer to one file, which need not exist yet."""
    first, second = _resolve_symlinks(first), _resolve_symlinks(second)
    try:
        return first.samefile(second)
    except OSError:
        return first == second


def _resolve_symlinks(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a symlink loop


def _list_task_files(spec: str) -> Iterator[Path]:
    """Yield the .POMDP file or the Python modules that the task `spec` names."""
    try:
        parsed = TaskSpec.from_string(spec)
    except PcmetaError:
        return  # a task that was made in Python has a name, but no spec
    if parsed.family == FILE_FAMILY:
        yield Path(parsed.source)
    elif parsed.family == PYTHON_FAMILY:
        yield from _list_module_files(parsed.source)


def _list_module_files(import_path: str) -> Iterator[Path]:
    """Yield the file of each package and module along `import_path`, without importing any."""
    top_level_name, *submodule_names = import_path.split(".")
    try:
        module_spec = importlib.util.find_spec(top_level_name)
    except ImportError, ValueError:
        return  # loading the task reports the error
    while module_spec:
        if module_spec.has_location and module_spec.origin:
            yield Path(module_spec.origin)
        search_path = list(module_spec.submodule_search_locations or ())
        if not (submodule_names and search_path):
            return
        module_spec = PathFinder.find_spec(submodule_names.pop(0), search_path)
