"""Locking the directory of a run or a grid, and writing its manifest."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pcmeta.errors import check_input
from pcmeta.storage.locks import lock_file
from pcmeta.storage.manifests import GRID_MANIFEST, GROWTH_MANIFEST, RUN_MANIFEST, SEARCH_MANIFEST
from pcmeta.storage.migrations import FORMAT_VERSION
from pcmeta.utils.files import get_temporary_path, write_atomically
from pcmeta.version import __version__

STAGING_DIRECTORY = ".draft-results"  # holds a sweep's tables and plots until all are written
LOCK_FILE = ".lock"
FIGURES_LOCK_FILE = ".figures.lock"
_DIRECTORY_KINDS = {RUN_MANIFEST: "run", GRID_MANIFEST: "grid", SEARCH_MANIFEST: "search"}
_RECORDED_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "chex", "distrax"),
    *("gymnax", "numpy", "scipy", "orbax-checkpoint"),
)


def read_manifest_bytes(manifest_path: Path) -> bytes | None:
    """Return the bytes of a manifest and of any growth manifest beside it, to detect a change.

    Returns:
        The concatenated bytes, or None if `manifest_path` does not exist and may be created.

    Raises:
        PcmetaError: If there is no manifest and its directory contains other files.
    """
    directory = manifest_path.parent
    if manifest_path.exists():
        growth_path = directory / GROWTH_MANIFEST
        growth_bytes = growth_path.read_bytes() if growth_path.exists() else b""
        return manifest_path.read_bytes() + growth_bytes
    check_input(
        directory.is_dir() or not directory.exists(), f"{directory} is a file, not a directory"
    )
    own_files = {directory / LOCK_FILE, get_temporary_path(manifest_path)}
    check_input(
        set(directory.glob("*")) <= own_files,
        f"{directory} is not empty and is not a {_DIRECTORY_KINDS[manifest_path.name]}; "
        "choose another directory",
    )
    return None


@contextlib.contextmanager
def lock_directory(manifest_path: Path, expected_bytes: bytes | None) -> Iterator[None]:
    """Create the directory of `manifest_path`, and lock it against other processes.

    Raises:
        PcmetaError: If it cannot be locked, or `read_manifest_bytes` no longer returns
            `expected_bytes`.
    """
    directory = manifest_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / LOCK_FILE, f"{directory} is in use: another process is running it"):
        check_input(
            read_manifest_bytes(manifest_path) == expected_bytes,
            f"another process has just changed {directory}; try again",
        )
        yield


def lock_figures(directory: Path) -> contextlib.AbstractContextManager:
    """Lock the figures and the report of the run in `directory`, which may still be training."""
    busy_message = f"another process is drawing the figures of {directory}"
    return lock_file(directory / FIGURES_LOCK_FILE, busy_message)


def write_manifest(manifest_path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `manifest_path` as JSON, with the format and library versions."""
    manifest = {"format_version": FORMAT_VERSION, "versions": get_library_versions(), **content}
    with write_atomically(manifest_path) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def get_library_versions() -> dict[str, str]:
    """Return the versions of pcmeta, Python and the libraries that can affect results."""
    libraries = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    return {"pcmeta": __version__, "python": platform.python_version(), **libraries}
