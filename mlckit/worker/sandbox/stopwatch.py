"""Counts the time that a job has used, which does not depend on how busy the machine is.

A job uses the time in which it runs, and the time in which it sleeps. It does not use time in which
it is ready to run but gets no CPU, is paused, or waits for the disk.
"""

import sys
import time
from contextlib import suppress

import psutil

_LONGEST_SLEEP_STEP = 0.25  # seconds. In a longer gap between readings, we were stalled ourselves


class Stopwatch:
    """Call `advance` often, about every 0.1 s, for as long as the job is being timed."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._time = time.monotonic()
        self._cpu_seconds = 0.0
        self._idle_seconds = 0.0
        self.advance()

    def advance(self) -> float:
        """The seconds that the job has used since the last call."""
        now = time.monotonic()
        passed = now - self._time
        self._time = now
        with suppress(psutil.Error):  # the process, or one of its threads, may have ended
            process = psutil.Process(self._pid)
            times = process.cpu_times()
            # Several threads at once use no more time than one does.
            used = min(times.user + times.system - self._cpu_seconds, passed)
            self._cpu_seconds = times.user + times.system
            if self._is_asleep(process, passed):
                return max(used, min(passed, _LONGEST_SLEEP_STEP))
            return used
        return 0

    def _is_asleep(self, process: psutil.Process, passed: float) -> bool:
        if sys.platform == "linux":
            threads = (psutil.Process(thread.id) for thread in process.threads())
            return all(thread.status() == psutil.STATUS_SLEEPING for thread in threads)
        # Other systems call a sleeping process "running". It could have run if a core was idle.
        before = self._idle_seconds
        self._idle_seconds = psutil.cpu_times().idle
        was_idle = self._idle_seconds - before > passed / 2
        return was_idle and process.status() != psutil.STATUS_STOPPED
