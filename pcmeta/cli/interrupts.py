"""Immediate exit on SIGINT (Ctrl-C) and SIGTERM, even while the main thread is blocked."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator

from pcmeta.storage.locks import delete_soft_locks

_EXIT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STDERR_DESCRIPTOR = 2
_SHOW_CURSOR = b"\x1b[?25h\n"  # the progress bar hides the cursor
_MESSAGE = b"pcmeta: interrupted; run the same command to resume\n"
_exit_lock = threading.RLock()  # only one of the handler and the listener prints the message


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit the process on SIGINT or SIGTERM, within this context.

    Python runs no signal handler while JAX waits for another process, so a thread also listens
    on the wakeup descriptor.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_listen_for_signals, args=(receiver,), daemon=True).start()
    previous_handlers = {number: signal.signal(number, _exit_process) for number in _EXIT_SIGNALS}
    previous_descriptor = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        sender.close()  # this stops the listener
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _listen_for_signals(receiver: socket.socket) -> None:
    with receiver:
        while received := receiver.recv(1):
            if received[0] in _EXIT_SIGNALS:
                _exit_process(received[0])


def _exit_process(signal_number: int, frame: object = None) -> None:
    """Exit without unwinding, which would wait for every worker. Checkpoints survive a kill."""
    with _exit_lock:
        with contextlib.suppress(OSError):  # the terminal may have been closed
            prefix = _SHOW_CURSOR if os.isatty(_STDERR_DESCRIPTOR) else b""
            os.write(_STDERR_DESCRIPTOR, prefix + _MESSAGE)
        delete_soft_locks()
        os._exit(128 + signal_number)
