"""File locks between processes.

The operating system releases a lock when its process dies. On a file system without `flock`,
`filelock` falls back to a soft lock: it writes the holder's host and process ID into the file, and
only that host can detect that the holder has died.
"""

import contextlib
import errno
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from pcmeta.errors import PcmetaError

_READ_ONLY_ERRNOS = (errno.EROFS, errno.EACCES, errno.EPERM)
_held_lock_paths: set[Path] = set()


class ReadOnlyError(PcmetaError):
    """The directory of a lock file is not writable."""


class LockHeldError(PcmetaError):
    """Another process holds the lock."""


@contextlib.contextmanager
def lock_file(path: Path, busy_message: str) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, without waiting for another holder.

    Raises:
        LockHeldError: If another process holds it. The message starts with `busy_message`.
        ReadOnlyError: If the file cannot be written.
        PcmetaError: If locking fails for another reason.
    """
    path = path.absolute()
    with _acquire_lock(path, busy_message):
        _held_lock_paths.add(path)
        try:
            yield
        finally:
            _held_lock_paths.discard(path)


def delete_soft_locks() -> None:
    """Delete the locks that would outlive this process, which must exit immediately afterwards."""
    for path in list(_held_lock_paths):
        with contextlib.suppress(OSError):
            if path.stat().st_size:  # with `flock` the file is empty
                path.unlink()


def _acquire_lock(path: Path, busy_message: str) -> contextlib.AbstractContextManager:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flock not supported")
            return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise LockHeldError(f"{busy_message}; if that process was killed, delete {path}") from None
    except OSError as error:
        reason = error.strerror or error
        if error.errno in _READ_ONLY_ERRNOS:
            raise ReadOnlyError(f"cannot write {path}: {reason}; use a writable copy") from error
        raise PcmetaError(f"could not lock {path}: {reason}") from error
