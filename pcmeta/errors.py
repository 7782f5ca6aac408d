"""Exceptions that the command line reports in one line, without a traceback."""

import contextlib
from collections.abc import Iterator

_TRACER_ERROR_NAMES = {"JAXTypeError", "JAXIndexError"}  # matched by name, to avoid importing JAX


class PcmetaError(Exception):
    """An error that the user can fix, such as invalid input or an unwritable directory."""


class HostLostError(PcmetaError):
    """Another process of a distributed sweep has exited, or would wait forever for this one."""


def check_input(condition: object, message: str) -> None:
    """Raise `PcmetaError(message)` if `condition` is false."""
    if not condition:
        raise PcmetaError(message)


@contextlib.contextmanager
def wrap_user_errors(message_prefix: str) -> Iterator[None]:
    """Convert any exception from user-supplied code within this context to a `PcmetaError`.

    Args:
        message_prefix: The start of the one-line message, such as "could not load python:my.Env".
            The original exception's type and first line follow it.
    """
    try:
        yield
    except PcmetaError:
        raise
    except Exception as error:
        is_tracer_error = any(cls.__name__ in _TRACER_ERROR_NAMES for cls in type(error).__mro__)
        hint = " under jit (no Python `if` or NumPy on traced values)" if is_tracer_error else ""
        first_line = str(error).partition("\n")[0]
        message = f"{message_prefix}{hint}: {type(error).__name__}: {first_line}"
        raise PcmetaError(message) from error
