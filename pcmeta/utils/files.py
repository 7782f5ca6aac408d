"""Atomic writes: a process that is killed leaves either the old file or the complete new one."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pcmeta.errors import PcmetaError


def get_temporary_path(path: Path) -> Path:
    """Return the path at which `write_atomically` writes `path` until it is complete."""
    return path.with_name(f".draft-{path.name}")


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` on success and is removed on failure.

    Missing parent directories are created. An existing `path` keeps its mode and its group.

    Raises:
        PcmetaError: If the write raises OSError.
    """
    temporary_path = get_temporary_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # If it is a link, writing to it would change another file.
        temporary_path.unlink(missing_ok=True)
        if path.exists():
            temporary_path.touch(0o600)  # private while it is written, in case `path` is
        yield temporary_path
        replace_file(temporary_path, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError):
            raise PcmetaError(f"cannot write {path}: {error.strerror or error}") from error
        raise


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target` atomically. An existing `target` keeps its mode and its group."""
    if target.exists():
        _copy_permissions(target.stat(), source)
    source.replace(target)


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    """Apply the mode and the group of `original`, where the user and the file system allow it."""
    if path.stat().st_gid != original.st_gid:
        with contextlib.suppress(PermissionError):
            os.chown(path, -1, original.st_gid)
    with contextlib.suppress(PermissionError):  # FAT and SMB mounts have one fixed mode
        path.chmod(stat.S_IMODE(original.st_mode))
