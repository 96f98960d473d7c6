"""What Ctrl-C, SIGTERM and a hang-up do to a command.

Python runs its handlers only between two steps of the main thread, so not while XLA compiles or SentencePiece learns,
and an exception thrown into either can crash them. So the handlers here do nothing, and a thread acts on the signals.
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
    """Says whether a signal has come. From the first time that it is asked, a signal no longer ends the process, but
    for a second Ctrl-C. Until then there is nothing to save."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_saving, self._interrupted_at = False, 0.0

    def __call__(self) -> bool:
        self._is_saving = True
        return bool(self.signal)

    def release(self) -> None:
        """All is saved, so signals end the process again."""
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


@contextmanager
def handling_signals() -> Iterator[None]:
    """One that the process was told to ignore, as by `nohup`, stays ignored."""
    handled = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def watch() -> None:
        with receiver:
            while byte := receiver.recv(1):
                if byte[0] in handled:
                    stop_request.note(byte[0])

    threading.Thread(target=watch, daemon=True).start()
    earlier_descriptor = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    earlier_handlers = {number: signal.signal(number, lambda *_: None) for number in handled}
    try:
        yield
    finally:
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
