"""Keeps thread pools, TVM's and the BLAS's, from spoiling each other's timings."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_WINDOW_SECONDS = 0.01
_PATIENCE_SECONDS = 1.0  # a thread that is busy for longer is not a pool's


def wait_until_idle() -> None:
    """A pool's threads spin for a while after their work, before they sleep."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_WINDOW_SECONDS)
        if time.process_time() - before < _WINDOW_SECONDS / 10:
            return


@contextmanager
def kept_apart() -> Iterator[None]:
    """Keep the other threads off this thread's CPU, where the system allows it.

    Linux may wake a pool's thread beside its caller, and leave it there for many calls.
    """
    before: dict[int, set[int]] = {}
    try:
        if sys.platform == "linux":
            with suppress(OSError, psutil.Error):
                me, here = threading.get_native_id(), {psutil.Process().cpu_num()}
                if elsewhere := os.sched_getaffinity(me) - here:
                    for thread in psutil.Process().threads():
                        before[thread.id] = os.sched_getaffinity(thread.id)
                        os.sched_setaffinity(thread.id, here if thread.id == me else elsewhere)
        yield
    finally:
        for thread_id, cpus in before.items():
            with suppress(OSError):  # it has ended
                os.sched_setaffinity(thread_id, cpus)


@contextmanager
def started_apart() -> Iterator[None]:
    """The same for good, for threads that start inside the `with`: they inherit its CPUs.

    This is the only way in the sandbox, where a thread may move none but itself.
    """
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    if len(allowed) > 1:
        os.sched_setaffinity(0, allowed - {min(allowed)})
    yield
    if len(allowed) > 1:
        os.sched_setaffinity(0, {min(allowed)})
