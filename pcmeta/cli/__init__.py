"""The `pcmeta` command. Each subcommand is a module of this package with a `run_command(args)`.

Those modules import JAX only after parsing, so that help and usage errors appear immediately.
"""

import atexit
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pcmeta.backend.out_of_memory import is_out_of_memory
from pcmeta.cli.compilation_cache import enable_compilation_cache
from pcmeta.cli.interrupts import exit_on_signals
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.errors import HostLostError, PcmetaError
from pcmeta.storage.manifests import is_run_or_grid
from pcmeta.version import __version__

COMMANDS = {
    "sweep": "train agents on tasks, with many seeds in parallel",
    "tune": "search each agent's hyperparameters with an equal budget, and train the winners",
    "solve": "print a task's Bayes-optimal return",
    "tasks": "list the tasks and their options",
    "figures": "compare a run's agents with the Bayes agent; write figures and a report",
    "machines": "extract finite-state controllers from a run's agents and the Bayes agent",
    "evaluate": "evaluate a run's agents on tasks that they were not trained on",
    "replay": "compute the Bayes agent's and a run's agents' states along recorded trials",
    "fit": "fit choice models to each subject's recorded trials, and compare the models",
    "abstraction": "learn model features, and test how state abstractions transfer",
}
_CPU_ONLY_COMMANDS = ("solve", "tasks", "replay")
_ERROR_STATUS = 2
_BROKEN_PIPE_STATUS = 141  # as a shell reports SIGPIPE


def main(args: Sequence[str] | None = None) -> None:
    """Run `pcmeta` with `args`, or by default with the arguments of this process."""
    run_with_error_handling(_run_pcmeta, sys.argv[1:] if args is None else args)


def run_with_error_handling(command: Callable[[Any], None], args: Sequence[str]) -> None:
    """Set up this process as a command-line program, and call `command(args)`.

    A `PcmetaError`, an `OSError` or an out-of-memory error is printed as one line, and the process
    exits with status 2. Any other exception is a bug, and propagates with its traceback.
    """
    sys.unraisablehook = _report_unraisable_exception
    _reduce_garbage_collection()
    _set_utf8_output()
    try:
        with exit_on_signals():
            command(args)
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the final flush
        sys.exit(_BROKEN_PIPE_STATUS)
    except Exception as error:
        if is_out_of_memory(error):
            message = "out of memory: " + str(error).partition("\n")[0]
        elif isinstance(error, PcmetaError | OSError | MemoryError):
            message = " ".join(str(error).split()) or "out of memory"  # MemoryError has no text
        else:
            raise
        print("pcmeta: error:", message, file=sys.stderr, flush=True)
        if isinstance(error, HostLostError):
            os._exit(_ERROR_STATUS)  # JAX's exit handler would wait for the lost process
        sys.exit(_ERROR_STATUS)


def dispatch_subcommand(
    args: Sequence[str],
    program_name: str,
    category: str,
    summaries: Mapping[str, str | None],
    run_subcommand: Callable[[str, list[str]], None],
) -> None:
    """Run the subcommand that the first argument names, or list the subcommands for `--help`.

    Args:
        args: The subcommand's name and its arguments.
        program_name: The command that precedes `args`.
        category: What messages call a subcommand, such as "command" or "study".
        summaries: One line of help for each subcommand, by name.
        run_subcommand: Called with the subcommand's name and its arguments.

    Raises:
        PcmetaError: If the subcommand is unknown.
    """
    name, *subcommand_args = args or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program_name} {category.upper()} [--help]\n")
        name_width = max(map(len, summaries))
        for subcommand, summary in summaries.items():
            print(f"  {subcommand:<{name_width}}  {summary}")
    elif name in summaries:
        run_subcommand(name, subcommand_args)
    else:
        raise PcmetaError(format_unknown_name(category, name, summaries))


def _run_pcmeta(args: Sequence[str]) -> None:
    if list(args) == ["--version"]:
        print("pcmeta", __version__)
    else:
        dispatch_subcommand(args, "pcmeta", "command", COMMANDS, _run_subcommand)


def _run_subcommand(name: str, args: list[str]) -> None:
    # As under `python -m`, a python: task may be in the current directory. Libraries probe for
    # optional modules, so a run's directory on the path would execute a tensorflow.py in it.
    if not any(map(is_run_or_grid, [Path.cwd(), *Path.cwd().parents])):
        sys.path.append("")
    enable_compilation_cache()
    if name in _CPU_ONLY_COMMANDS and "jax" not in sys.modules:  # JAX reads this on import
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    importlib.import_module(f"pcmeta.cli.{name}").run_command(args)


def _set_utf8_output() -> None:
    """Encode stdout and stderr as UTF-8. A redirect on Windows has cp1252, which lacks Greek."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


@functools.cache
def _reduce_garbage_collection() -> None:
    """Collect rarely: imports and traces allocate millions of objects that live until exit."""
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)  # otherwise Python spends a second freeing them at exit


def _report_unraisable_exception(event: Any) -> None:
    """Report `event`, unless it is from one of Orbax's pending operations after another failed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
