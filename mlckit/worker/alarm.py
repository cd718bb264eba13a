"""Interrupts Python code that runs for too long, as Jupyter's stop button does."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from mlckit.worker.sandbox import inside

_AGAIN_SECONDS = 1
_SHORTEST_SECONDS = 0.1


class OutOfTime(BaseException):
    """It is no Exception, so that a student's code and TVM's parser do not swallow it."""


class _ThreadTimer:
    """Stands in for `setitimer` on Windows. It sends SIGINT, since no other signal ends a sleep."""

    def __init__(self) -> None:
        self.rang = False  # which tells its signal from the user's own
        self._due = 0.0
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None

    def set(self, seconds: float, again: float) -> tuple[float, float]:
        """Replace the setting, and return what was left of the last one. 0 s means never."""
        self._cancelled.set()
        thread, self._thread = self._thread, None
        if thread:
            thread.join()
        left = max(self._due - time.monotonic(), 0.001) if thread else 0
        if seconds:
            self._due = time.monotonic() + seconds
            self._cancelled.clear()
            self._thread = threading.Thread(target=self._ring, args=[seconds, again], daemon=True)
            self._thread.start()
        return left, again

    def _ring(self, seconds: float, again: float) -> None:
        while not self._cancelled.wait(min(seconds, threading.TIMEOUT_MAX)):
            self.rang, seconds = True, again
            signal.raise_signal(signal.SIGINT)


_thread_timer = _ThreadTimer()
if sys.platform == "win32":
    _SIGNAL, _set_timer = signal.SIGINT, _thread_timer.set
else:
    _SIGNAL, _set_timer = signal.SIGALRM, partial(signal.setitimer, signal.ITIMER_REAL)


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Raise OutOfTime after this long, and then each second. Off the main thread, do nothing.

    In the sandbox, it waits for this much CPU time too. There a sleep is ended from outside.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    due = time.process_time() + seconds

    def on_signal(number: int, frame: FrameType | None) -> None:
        rang, _thread_timer.rang = _thread_timer.rang, False
        if number == signal.SIGINT and not rang:
            raise KeyboardInterrupt
        left = due - time.process_time()
        if left <= 0 or not inside.confined:
            raise OutOfTime
        _set_timer(max(left, _SHORTEST_SECONDS), _AGAIN_SECONDS)

    handler = signal.signal(_SIGNAL, on_signal)
    timer = _set_timer(seconds, _AGAIN_SECONDS)
    try:
        yield
    finally:
        _set_timer(*timer)
        signal.signal(_SIGNAL, handler)
