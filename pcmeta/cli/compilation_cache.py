"""Configuration and repair of JAX's persistent compilation cache, for command-line programs."""

import contextlib
import functools
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

MAX_CACHE_BYTES = 10**9  # above this, JAX evicts the least recently used entries
# JAX's warning when an entry does not decompress, with zstd or with zlib.
_CORRUPT_ENTRY = re.compile(
    r"Error reading persistent compilation cache entry for '([\w.-]+)': (ZstdError|error):"
)


def enable_compilation_cache() -> None:
    """Enable the cache, keeping the user's own settings. JAX reads these variables on import."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        # Python's version selects JAX's compression format, but is no part of an entry's key.
        directory = Path(cache_home, "pcmeta", sys.implementation.cache_tag)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    _install_repair_hook()


@functools.cache
def _install_repair_hook() -> None:
    """Remove a corrupt entry when JAX warns of it, so that JAX stores the recompiled program.

    JAX writes entries in place, so a killed process can truncate one. It never overwrites one.
    """
    show_warning = warnings.showwarning

    def repair_or_show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        failure = _CORRUPT_ENTRY.match(str(message))
        if not (failure and _remove_entries(program_name=failure[1])):
            show_warning(message, *args, **kwargs)

    warnings.showwarning = repair_or_show_warning


def _remove_entries(program_name: str) -> bool:
    """Remove all entries of `program_name` (the warning has no key); return True on success."""
    directory = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    with contextlib.suppress(OSError):  # the cache may be read-only
        for entry in directory.glob(f"{program_name}-*-cache"):
            entry.unlink(missing_ok=True)
        return True
    return False
