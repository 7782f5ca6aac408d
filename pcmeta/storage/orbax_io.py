"""Saving and restoring a tree of NumPy arrays with Orbax, from one process or several."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from pcmeta.storage.checkpoint_errors import translate_load_errors


def save_tree(path: Path, tree: dict[str, Any]) -> None:
    """Save `tree` to the directory `path`, atomically. All processes must call this."""
    with _suppress_orbax_warnings():
        _make_checkpointer(set(range(jax.process_count()))).save(path.absolute(), tree)


def restore_tree(path: Path, skip_keys: Collection[str] = ()) -> dict[str, Any]:
    """Restore the tree in `path` in this process alone, without the top-level `skip_keys`.

    Raises:
        PcmetaError: If the checkpoint is damaged or unreadable.
    """
    checkpointer = _make_checkpointer({jax.process_index()})
    handler = checkpointer.handler
    with translate_load_errors(path, lambda: handler.restore(path.absolute())):
        args = ocp.args.PyTreeRestore()
        if skip_keys:
            # On a failure, `checkpointer.metadata` would log the exception and return None.
            metadata = handler.metadata(path.absolute()).tree
            branches = {key: branch for key, branch in metadata.items() if key not in skip_keys}
            args = ocp.args.PyTreeRestore(branches, partial_restore=True)
        return checkpointer.restore(path.absolute(), args=args)


class _ShardedNumpyHandler(ocp.type_handlers.ArrayHandler):
    """Saves a sharded `jax.Array` with the type of a NumPy array, so it restores on any devices."""

    def typestr(self) -> str:
        return "np.ndarray"


def _make_checkpointer(process_indices: set[int]) -> ocp.Checkpointer:
    """Return a checkpointer for these processes. With explicit ones, its barriers use no GPU."""
    multiprocessing_options = ocp.options.MultiprocessingOptions(
        primary_host=min(process_indices), active_processes=process_indices
    )
    # OCDBT finds its files by a glob of the whole path, which fails under a name such as [a].
    options: dict[str, Any] = {"use_ocdbt": False}
    if len(process_indices) > 1:
        handlers = [
            (leaf_type, ocp.type_handlers.get_type_handler(leaf_type))
            for leaf_type in (int, float, np.number, np.ndarray)
        ]
        options["type_handler_registry"] = ocp.type_handlers.create_type_handler_registry(
            *handlers, (jax.Array, _ShardedNumpyHandler(enable_write_sharding_file=False))
        )
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=multiprocessing_options, **options),
        multiprocessing_options=multiprocessing_options,
    )


@contextlib.contextmanager
def _suppress_orbax_warnings() -> Iterator[None]:
    """Drop Orbax's log records from the warning level up.

    Each of its threads logs a traceback of the exception that is then raised, and every save warns
    that there are no OCDBT files to merge.
    """

    def is_below_warning(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    logger = logging.getLogger("absl")
    logger.addFilter(is_below_warning)
    try:
        yield
    finally:
        logger.removeFilter(is_below_warning)
