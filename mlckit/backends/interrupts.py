"""Lets an interrupt through while machine code runs.

Python handles a signal only between its own instructions. So a long call runs in another thread,
while this one waits. Nothing can stop that call: after an interrupt it runs on, to its end.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from mlckit.backends.timing import Timer
from mlckit.worker.sandbox import inside

Result = TypeVar("Result")

_NAME = "mlckit-long-call"
_LONG_SECONDS = 0.25
_WAIT_SECONDS = 0.1  # on Windows, no interrupt ends a wait


def interruptibly(call: Callable[[], Result], waiting: Callable[[], None] = lambda: None) -> Result:
    """Make a call in another thread. `waiting` is called in this one, about ten times a second."""
    if inside.confined:  # nobody interrupts the sandbox, and its memory is counted
        return call()
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor's thread, for which Python would wait at exit.
    thread = threading.Thread(target=run, name=_NAME, daemon=True)
    thread.start()
    while not wait([outcome], _WAIT_SECONDS).done:
        waiting()
    thread.join()
    return outcome.result()


def interruptible_timer(timer: Timer) -> Timer:
    """A timer whose long calls can be interrupted. Short ones keep this thread's pool."""
    is_long: bool | None = None
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else set()

    def on_every_cpu(calls: int) -> float:
        if sys.platform == "linux":  # `pools.kept_apart` holds this thread's parent to one
            os.sched_setaffinity(0, cpus)
        return timer(calls)

    def seconds(calls: int) -> float:
        nonlocal is_long
        if is_long is not False:
            taken = interruptibly(lambda: on_every_cpu(calls))
            if is_long := is_long or taken > _LONG_SECONDS:
                return taken
        return timer(calls)

    return seconds


def is_still_running() -> bool:
    """Whether a call that was interrupted has yet to end."""
    return any(thread.name == _NAME for thread in threading.enumerate())
