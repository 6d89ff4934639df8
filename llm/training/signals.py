"""Turns SIGINT and SIGTERM into a request to stop, which the loop honours between steps."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llm.arguments.launch import is_first_process, world_size


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        # A signal that came too late for the last `listening` block. The next one acts on it.
        self.missed = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.signal = self.missed
        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            self.missed = 0
            yield
            self.missed = self.signal
        finally:
            self.signal = 0
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: object) -> None:
        # A rank may get one Ctrl-C twice, from the terminal and from its launcher.
        is_alone = world_size() == 1
        if self.signal and number == signal.SIGINT and is_alone:
            raise KeyboardInterrupt
        self.signal = number
        # Not through logging or print, whose locks the interrupted code may hold.
        with suppress(OSError):
            if is_first_process():
                advice = b" Ctrl-C again quits at once." if is_alone else b""
                os.write(2, b"\nSaving, then stopping.%b\n" % advice)
