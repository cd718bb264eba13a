"""Runs jobs in another process, so that a crash or a hang costs one job and nothing else.

This is the caller's side: it starts the process, sends it jobs, and enforces their deadlines. The
other side is in `worker_process.py`, and the messages are in `wire.py`.
"""

import atexit
import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from mlckit.core import parts, wire
from mlckit.core.wire import INTERVAL_SECONDS, MB, THIS_PROCESS, Rules
from mlckit.core.worker_process import START_SECONDS, spawn_process, take_server

# macOS has the call, but its child can crash in Accelerate or Objective-C, which NumPy loads.
CAN_FORK = sys.platform == "linux"
_WINDOWS_FAULTS = {  # by exit status
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC0000095: "integer overflow",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "aborted",
}
# A sandboxed job's time limit counts the time that it uses. It gets this long in all to use it.
_STALL_FACTOR = 5
_STALL_SECONDS = 30
_ENDED = object()  # in place of a message, once the process has ended

Request = TypeVar("Request")
Message = TypeVar("Message")

MAX_MESSAGE_MB = 32


class Stopped(Exception):
    """A job did not finish."""


class Crashed(Stopped):
    """The job's process died, or sent an invalid message. The exception's text says which."""


class OverLimit(Crashed):
    """A job broke a limit of its sandbox. The text names the limit."""


class Faulted(Crashed):
    """A GPU failed during the job. The exception's text is the driver's message."""


class TimedOut(Stopped):
    """The job went too long without a message."""


class JobFailed(Stopped, RuntimeError):
    """The job raised an exception. The text is its last line, and the cause its traceback."""


class MachineError(RuntimeError):
    """The machine kept a sandboxed job from finishing. This says nothing about the job itself."""


class Killed(MachineError):
    """A sandboxed job's process was killed, and not by us."""


@dataclass(kw_only=True)
class Worker:
    """Runs jobs one after another in a process of its own. Use it in a `with`.

    A job is a top-level generator function with annotations. It takes one dataclass, its request,
    and yields dataclasses, its messages.
    """

    sandbox: Rules | None  # None only for code that is trusted
    in_this_process: bool = False  # for a job that needs something which only the caller has
    reuse: bool = True  # False gives each job a new fork, and its memory back at once
    spawn: bool = False  # start the process afresh, since a GPU's driver fails in a forked one
    used_seconds: float = field(default=0, init=False)  # by its jobs so far, if it has a sandbox
    _child: "_Child | None" = field(default=None, init=False)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        if self._child and self._keeps_its_process:
            _idle_children.append(self._child)
            self._child = None
        self.restart()

    @property
    def _spawns(self) -> bool:
        return self.spawn or not CAN_FORK

    @property
    def _keeps_its_process(self) -> bool:
        """Whether the process outlives this Worker. Spawning is slow, so a trusted one does."""
        return self._spawns and not self.sandbox

    def _take_child(self, module: str) -> "_Child":
        """Return an idle process that can be reused, or else a new one."""
        with contextlib.suppress(IndexError):
            while self._keeps_its_process:
                if (child := _idle_children.pop()).is_alive:
                    return child
                child.end()
        return _Child(module, self.sandbox, self._spawns)

    def restart(self) -> None:
        """End the process, as after a job that may have damaged it. The next job gets a new one."""
        child = self._child
        self._child = None
        if child:
            child.end()

    def run(
        self, job: Callable[[Request], Iterator[Message]], request: Request, timeout: float
    ) -> Generator[Message, None, None]:
        """Run a job, and yield its messages as they arrive. It has `timeout` seconds for each.

        In a sandbox, only the time that the job itself uses is counted: see `sandbox/watchdog.py`.
        """
        if self.in_this_process or THIS_PROCESS.is_confined:  # a sandbox can start no process
            yield from job(request)
            return
        child = self._child or self._take_child(job.__module__)
        self._child = None
        expected = wire.job_types(job)[1] | wire.Done
        try:
            child.send(wire.Order(f"{job.__module__}:{job.__name__}"), request)
            while (message := child.receive(expected, timeout)) is not _ENDED:
                self.used_seconds += child.used_seconds
                if isinstance(message, wire.Done):
                    if self.reuse or self._keeps_its_process:  # never after an unfinished job
                        self._child = child
                    return
                yield message
            died_by_itself = not child.protocol_error and child.has_died()
        except TimedOut:
            self.used_seconds += timeout
            raise
        finally:
            if self._child is not child:
                status = child.end()
        if died_by_itself and sys.platform != "win32" and status == -signal.SIGKILL:
            raise Killed("Its process was killed, as happens when a machine runs out of memory.")
        raise Crashed(child.protocol_error or _describe_exit(status))


_idle_children: list["_Child"] = []  # idle processes that were spawned, and have never faulted


@atexit.register
def stop_kept_processes() -> None:
    """End the spawned processes that are waiting to be reused."""
    while _idle_children:
        _idle_children.pop().end()


if CAN_FORK:
    os.register_at_fork(after_in_child=_idle_children.clear)


def protections_in_effect() -> tuple[str, ...]:
    """Start a confined process, and return the protections that it reports."""
    child = _Child(__name__, Rules(), spawn=False)
    child.end()
    return child.protections


def _describe_exit(status: int) -> str:
    """Describe a process's exit status, naming the signal or the Windows exception."""
    if status in _WINDOWS_FAULTS:
        return f"0x{status:X}, {_WINDOWS_FAULTS[status]}"
    if status >= 0:
        return f"exit status {status}"
    with contextlib.suppress(ValueError):
        return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"signal {-status}"


class _Child:
    """One worker process. Its reads and writes are in threads, so that deadlines can be kept."""

    def __init__(self, module: str, rules: Rules | None, spawn: bool) -> None:
        self._rules = rules
        self.protocol_error = ""
        self.used_seconds = 0.0  # for the last message
        self._watch: Any = None
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._room = threading.Semaphore(2)  # or a job could fill our memory with messages
        self._ended = False
        self._folders = contextlib.ExitStack()
        scratch = self._folders.enter_context(parts.scratch_folder()) if rules else ""
        clean = bool(rules)
        self._process = spawn_process(clean, module) if spawn else take_server(clean)
        self._requests, replies = self._process.begin(module)
        threading.Thread(target=self._read, args=[replies], daemon=True).start()
        try:
            self.send(wire.Hello(module, rules, scratch))
            if (started := self.receive(wire.Started, START_SECONDS)) is _ENDED:
                raise TimedOut
        except BaseException as error:
            advice = f"Run `mlckit doctor`.\n{self._process.log()}"
            self.end()
            if not isinstance(error, TimedOut):
                raise
            raise RuntimeError(f"mlckit's worker did not start. {advice}") from None
        self.protections: tuple[str, ...] = started.protections
        self._watch = parts.Watchdog(rules, scratch, started) if rules else None

    @property
    def is_alive(self) -> bool:
        return self._process.popen.poll() is None

    def has_died(self) -> bool:
        """Return whether a sandboxed process that has closed its connection has also ended."""
        return bool(self._watch and self._watch.has_ended())

    def send(self, *messages: object) -> None:
        threading.Thread(target=self._write, args=messages, daemon=True).start()

    def receive(self, expected: Any, seconds: float) -> Any:
        """Return the next message, which must have an `expected` type, or `_ENDED`."""
        message = self._next(seconds)
        if message is not _ENDED and not isinstance(message, wire.Failed):
            try:
                message = wire.parse(message, expected | wire.Failed)
            except ValueError as error:
                raise Crashed("it sent a message that cannot be read") from error
        if isinstance(message, wire.Failed):
            if message.on_device and not self._rules:
                raise Faulted(message.summary)
            raise JobFailed(message.summary) from RuntimeError(message.traceback)
        return message

    def _next(self, seconds: float) -> object:
        """Wait for the next raw message, while enforcing the limits on time and resources."""
        watch = self._watch
        longest = _STALL_FACTOR * seconds + _STALL_SECONDS if watch else seconds
        deadline = time.monotonic() + longest
        self.used_seconds = watch.newly_used_seconds() if watch else 0  # before this wait began
        allowed = self.used_seconds + seconds
        while (left := deadline - time.monotonic()) > 0:
            if watch:
                self.used_seconds += watch.newly_used_seconds()
                if limit := watch.breach():
                    raise OverLimit(limit)
            with contextlib.suppress(queue.Empty):
                # A short wait even with no watch, since on Windows no interrupt ends one.
                message = self._inbox.get(timeout=min(left, INTERVAL_SECONDS))
                self._room.release()
                return message
            if self.used_seconds >= allowed:
                raise TimedOut
        if watch:
            raise MachineError(
                f"The machine gave it only {self.used_seconds:.1f} s of CPU time in {longest:g} s."
            )
        raise TimedOut

    def end(self) -> int:
        """Kill the process, and return its exit status."""
        if self._watch:
            self._watch.end()
        status = self._process.end()
        self._ended = True
        self._room.release()
        with self._folders, contextlib.suppress(OSError):
            self._requests.close()
        return status

    def _write(self, *messages: object) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):
                for message in messages:
                    wire.send(self._requests, message)
        except TypeError as error:
            self._inbox.put(wire.Failed("", str(error)))

    def _read(self, replies: IO[bytes]) -> None:
        most = MAX_MESSAGE_MB * MB if self._rules else wire.MAX_BYTES
        try:
            with contextlib.suppress(EOFError, OSError), replies:
                while self._room.acquire() and not self._ended:
                    self._inbox.put(wire.receive(replies, most))
        except ValueError as error:
            self.protocol_error = str(error)
        finally:
            self._inbox.put(_ENDED)
