"""Diagnoses why Orbax could not save or restore a checkpoint.

TensorStore raises a plain `ValueError` with no `errno` for every failure. So a failed restore is
diagnosed by inspecting the checkpoint, and no result depends on the format of its messages.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pcmeta.errors import PcmetaError

_MAX_MESSAGE_LENGTH = 200  # TensorStore appends kilobytes of specs and source locations


@contextlib.contextmanager
def translate_load_errors(path: Path, restore_all: Callable[[], object]) -> Iterator[None]:
    """Convert an exception to `PcmetaError` if the checkpoint is unreadable or damaged.

    Any other exception propagates, so that a bug is not reported as damage.

    Args:
        path: The checkpoint's directory.
        restore_all: Restores the whole checkpoint with Orbax's default arguments. The checkpoint
            is damaged if this fails although all of its files are readable.
    """
    try:
        yield
    except Exception as error:
        cause = _get_root_cause(error)
        if isinstance(cause, MemoryError):
            raise cause from None
        if os_message := _get_os_message(cause) or _find_read_error(path):
            raise PcmetaError(f"cannot read {path}: {os_message}") from error
        if _is_damaged(restore_all):
            raise PcmetaError(f"{path} is missing or damaged: {describe_error(cause)}") from error
        raise


def describe_error(error: BaseException) -> str:
    """Return a one-line description of the root cause of `error`."""
    cause = _get_root_cause(error)
    first_line = str(cause).partition("\n")[0]
    return _get_os_message(cause) or first_line[:_MAX_MESSAGE_LENGTH]


def _get_root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _get_os_message(error: BaseException) -> str | None:
    """Return the `os.strerror` text that `error` has or quotes, unless a file is merely missing."""
    if isinstance(error, OSError) and error.errno:
        codes = {error.errno}
    else:
        message = str(error)
        codes = {code for code in errno.errorcode if os.strerror(code) in message}
    return max(map(os.strerror, codes - {errno.ENOENT}), key=len, default=None)


def _find_read_error(directory: Path) -> str | None:
    """Read every file under `directory`, and return the message of the first `OSError`, if any."""
    try:
        for path in directory.iterdir():
            if not path.is_dir():
                path.read_bytes()
            elif not path.is_symlink() and (message := _find_read_error(path)):
                return message
    except OSError as error:
        return _get_os_message(error)
    return None


def _is_damaged(restore_all: Callable[[], object]) -> bool:
    """Return whether `restore_all` fails on a missing file, or on one that it cannot parse."""
    try:
        restore_all()
    except Exception as error:  # Orbax wraps some errors in a plain `Exception`
        return isinstance(_get_root_cause(error), FileNotFoundError | ValueError | KeyError)
    return False
