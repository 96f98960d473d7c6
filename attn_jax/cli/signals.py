"""Handles Ctrl-C, SIGTERM and hang-ups during a command.

Python runs signal handlers only between bytecodes of the main thread, so not while XLA compiles or SentencePiece
trains, and an exception raised into either can crash it. So a thread acts in the place of the handlers.
"""

import atexit
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from attn_jax.files.writing import discard_unfinished

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DUPLICATE_SECONDS = 0.25  # a launcher passes on the Ctrl-C that the terminal has sent us as well
_SHOW_CURSOR = b"\x1b[?25h\n"  # which a progress bar hides


class StopRequest:
    """A callable that returns whether a signal has arrived. Before its first call there is nothing to save, so a signal
    ends the process at once. After that, only a second Ctrl-C does."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_saving, self._interrupted_at = False, 0.0

    def __call__(self) -> bool:
        self._is_saving = True
        return bool(self.signal)

    def release(self) -> None:
        """Lets signals end the process again, once everything is saved."""
        self._is_saving = False

    def note(self, number: int) -> None:
        if not self._is_saving:
            _exit_now(number)
        if number == signal.SIGINT:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() - self._interrupted_at > _DUPLICATE_SECONDS:
                _exit_now(number)
        self.signal = self.signal or number


stop_request = StopRequest()  # one for the process, as its signals are
_unstarted: list[threading.Thread] = []


def watch_signals(*_: object) -> None:
    """Starts the thread that acts on signals, unless it runs already."""
    with suppress(IndexError):
        _unstarted.pop().start()


@contextmanager
def handling_signals() -> Iterator[None]:
    """Passes signals to `stop_request` during the block. An ignored signal, as under `nohup`, stays ignored.

    Call `watch_signals` before any long work outside Python. Until then, a signal itself starts the thread.
    """
    handled = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def watch() -> None:
        with receiver:
            while byte := receiver.recv(1):
                if byte[0] in handled:
                    stop_request.note(byte[0])

    _unstarted.append(threading.Thread(target=watch, daemon=True))
    earlier_descriptor = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    earlier_handlers = {number: signal.signal(number, watch_signals) for number in handled}
    try:
        yield
    finally:
        watch_signals()  # which closes the receiver
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)  # no traceback while Python shuts down
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_descriptor)
        sender.close()
        stop_request.release()


def _exit_now(number: int) -> NoReturn:
    try:
        discard_unfinished()
        with suppress(OSError):
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)
    finally:
        os._exit(128 + number)
