"""Runs a job in another process, so that a crash or a hang costs that job and nothing else."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from dataclasses import asdict
from typing import IO, Any

from mlckit.runtime import wire
from mlckit.runtime.processes import START_SECONDS, OneShot, take_server
from mlckit.runtime.sandbox import inside
from mlckit.runtime.sandbox.rules import MAX_MESSAGE_MB, MB, Rules
from mlckit.runtime.sandbox.watch import INTERVAL_SECONDS, Watch, scratch_folder

CAN_FORK = hasattr(os, "fork")

_rules: ContextVar[Rules | None] = ContextVar("rules", default=None)
_here = ContextVar("here", default=False)
_kept: ContextVar[list["_Child"] | None] = ContextVar("kept", default=None)


class Crashed(Exception):
    """The job's process died. The text says how."""


class OverLimit(Crashed):
    """A confined job was ended. The text names the limit."""


class TimedOut(Exception):
    """The job went too long without yielding."""


class JobFailed(RuntimeError):
    """The job raised an exception. The text is its traceback."""


@contextlib.contextmanager
def confined(rules: Rules | None) -> Iterator[None]:
    """Jobs that this thread starts inside the `with` run in the sandbox. None undoes that."""
    token = _rules.set(rules)
    try:
        yield
    finally:
        _rules.reset(token)


@contextlib.contextmanager
def one_process() -> Iterator[None]:
    """Jobs inside the `with` share a process for as long as it lives: a fresh one starts cold."""
    if _kept.get() is not None:
        yield
        return
    token = _kept.set([])
    try:
        yield
    finally:
        retire()
        _kept.reset(token)


@contextlib.contextmanager
def in_this_process() -> Iterator[None]:
    """For a job that needs something which only the caller has. Nothing guards the caller."""
    token = _here.set(True)
    try:
        yield
    finally:
        _here.reset(token)


def retire() -> None:
    """End the shared process, if a job may have damaged it."""
    while kept := _kept.get():
        kept.pop().end()


def stream(
    job: Callable[..., Iterator[Any]], timeout: float, /, **arguments: Any
) -> Generator[Any, None, None]:
    """What `job(**arguments)` yields, as it comes. It has `timeout` seconds for each value.

    The job is a top-level generator function. Arguments and values are JSON types and arrays.
    """
    if _here.get() or inside.active is not None:  # no process can start inside the sandbox
        yield from job(**arguments)
        return
    kept, rules, reusable = _kept.get(), _rules.get(), False
    if kept and kept[0].rules != rules:
        retire()
    child = kept.pop() if kept else _Child(job.__module__, rules)
    try:
        child.send({"module": job.__module__, "function": job.__name__, "arguments": arguments})
        while "value" in (message := child.receive(timeout)):
            yield message["value"]
        if "bug" in message:
            raise JobFailed(message["bug"])
        if "done" in message:
            reusable = True
            return
    finally:
        if reusable and kept is not None:
            kept.append(child)
        else:
            status = child.end()
    raise Crashed(child.damage or describe_exit(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    with contextlib.suppress(ValueError):
        return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"signal {-status}"


class _Child:
    """One process. Blocking reads and writes live in threads, so that deadlines can be kept."""

    def __init__(self, module: str, rules: Rules | None) -> None:
        self.rules, self.damage = rules, ""
        self._watch: Watch | None = None
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._room = threading.Semaphore(2)  # or a job could fill our memory with messages
        self._ended = False
        self._folders = contextlib.ExitStack()
        scratch = self._folders.enter_context(scratch_folder()) if rules else ""
        self._process = take_server(bool(rules)) if CAN_FORK else OneShot(bool(rules))
        self._requests, replies = self._process.begin(module)
        threading.Thread(target=self._read, args=[replies], daemon=True).start()
        try:
            self.send({"module": module, "rules": rules and asdict(rules), "scratch": scratch})
            hello = self.receive(START_SECONDS)
        except BaseException as error:
            self.end()
            raise self._did_not_start() if isinstance(error, TimedOut) else error from None
        if "started" not in hello:
            self.end()
            raise JobFailed(hello["bug"]) if "bug" in hello else self._did_not_start()
        self._watch = Watch(rules, scratch, **hello["started"]) if rules else None

    def _did_not_start(self) -> RuntimeError:
        log = self._process.log()
        return RuntimeError(f"mlckit's worker did not start. Run `mlckit doctor`.\n{log}")

    def send(self, request: object) -> None:
        threading.Thread(target=self._write, args=[request], daemon=True).start()

    def receive(self, seconds: float) -> dict[str, Any]:
        """An empty message means that the process is gone."""
        deadline, watch = time.monotonic() + seconds, self._watch
        while (left := deadline - time.monotonic()) > 0:
            if watch and (limit := watch.breach()):
                raise OverLimit(limit)
            with contextlib.suppress(queue.Empty):
                message = self._inbox.get(timeout=min(left, INTERVAL_SECONDS) if watch else left)
                self._room.release()
                return message
        raise TimedOut

    def end(self) -> int:
        if self._watch:
            self._watch.end()
        status, self._ended = self._process.end(), True
        self._room.release()
        with self._folders, contextlib.suppress(OSError):
            self._requests.close()
        return status

    def _write(self, request: object) -> None:
        try:
            with contextlib.suppress(OSError, ValueError):
                wire.send(self._requests, request)
        except TypeError as error:
            self._inbox.put({"bug": str(error)})

    def _read(self, replies: IO[bytes]) -> None:
        most = MAX_MESSAGE_MB * MB if self.rules else wire.MAX_BYTES
        try:
            with contextlib.suppress(EOFError, OSError), replies:
                while self._room.acquire() and not self._ended:
                    message = wire.receive(replies, most)
                    self._inbox.put(message if isinstance(message, dict) else {})
        except ValueError as error:
            self.damage = str(error)
        finally:
            self._inbox.put({})
