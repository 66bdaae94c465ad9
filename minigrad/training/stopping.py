"""Signals ask a run to stop. It does so between two steps, where there is a state worth saving."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.2  # a launcher may pass on a Ctrl-C that its child has had already


class Stop:
    def __init__(self) -> None:
        self.signal, self._since, self._at_once = 0, 0.0, False

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Nothing is unsaved in this block, and compiling may take minutes, so a signal does not wait for its end."""
        self._at_once = True
        try:
            if self.signal:
                raise KeyboardInterrupt
            yield
        finally:
            self._at_once = False

    @contextlib.contextmanager
    def on_signals(self, announce: bool) -> Iterator[None]:
        """A signal that was being ignored, as under nohup, stays ignored. A second Ctrl-C does not wait."""

        def handle(number: int, frame: Any) -> None:
            if not self.signal:
                self.signal, self._since = number, time.monotonic()
                if self._at_once:
                    raise KeyboardInterrupt
                if announce and os.isatty(2):
                    with contextlib.suppress(OSError):  # not print, which this may have interrupted
                        os.write(2, b"\r\x1b[KStopping after this step. Ctrl-C again stops at once, without saving.\n")
            elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
                raise KeyboardInterrupt

        with contextlib.ExitStack() as undo:
            for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    undo.callback(signal.signal, number, signal.signal(number, handle))
            yield
