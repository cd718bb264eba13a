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
from mlckit.runtime.processes import START_SECONDS, OneShot, stop_servers, take_server
from mlckit.runtime.sandbox import inside
from mlckit.runtime.sandbox.rules import MAX_MESSAGE_MB, MB, Rules
from mlckit.runtime.sandbox.watch import INTERVAL_SECONDS, Watch, scratch_folder

__all__ = ["Crashed", "JobFailed", "OverLimit", "TimedOut", "confined", "stop_servers", "stream"]

CAN_FORK = hasattr(os, "fork")

_rules: ContextVar[Rules | None] = ContextVar("rules", default=None)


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


def stream(
    job: Callable[..., Iterator[Any]], timeout: float, /, **arguments: Any
) -> Generator[Any, None, None]:
    """What `job(**arguments)` yields, as it comes. It has `timeout` seconds for each value.

    The job is a top-level generator function. Arguments and values are JSON types and arrays.
    """
    request = {"module": job.__module__, "function": job.__name__, "arguments": arguments}
    if inside.active is not None:  # an answer that checks itself: no new process can start here
        yield from job(**arguments)
    elif rules := _rules.get():
        with scratch_folder() as scratch:
            yield from _run(request | {"rules": asdict(rules), "scratch": scratch}, timeout, rules)
    else:
        yield from _run(request, timeout, None)


def _run(request: dict[str, Any], timeout: float, rules: Rules | None) -> Iterator[Any]:
    process = take_server(bool(rules)) if CAN_FORK else OneShot(bool(rules))
    line = _Line(*process.begin(request["module"]), request, rules)
    hello, watch = None, None
    try:
        if hello := line.next(START_SECONDS):
            if "bug" in hello:
                raise JobFailed(hello["bug"])
            watch = Watch(rules, request["scratch"], **hello["started"]) if rules else None
            while "value" in (message := line.next(timeout, watch)):
                yield message["value"]
            if "bug" in message:
                raise JobFailed(message["bug"])
            if "done" in message:
                return
    except TimedOut:
        if hello:
            raise
    finally:
        if watch:
            watch.end()
        status = process.end()
        line.close()
    if not hello:
        raise RuntimeError(f"mlckit's worker did not start. Run `mlckit doctor`.\n{process.log()}")
    raise Crashed(line.damage or describe_exit(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    with contextlib.suppress(ValueError):
        return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"signal {-status}"


class _Line:
    """Blocking reads and writes live in a thread, so that the caller can keep a deadline."""

    def __init__(
        self, requests: IO[bytes], replies: IO[bytes], request: object, rules: Rules | None
    ) -> None:
        self.damage = ""
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._room = threading.Semaphore(2)  # or a job could fill our memory with messages
        self._closed = False
        most = MAX_MESSAGE_MB * MB if rules else wire.MAX_BYTES
        arguments = (requests, replies, request, most)
        threading.Thread(target=self._exchange, args=arguments, daemon=True).start()

    def next(self, seconds: float, watch: Watch | None = None) -> dict[str, Any]:
        """An empty message means that the job is gone."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if watch and (limit := watch.breach()):
                raise OverLimit(limit)
            with contextlib.suppress(queue.Empty):
                message = self._inbox.get(timeout=min(left, INTERVAL_SECONDS) if watch else left)
                self._room.release()
                return message
        raise TimedOut

    def close(self) -> None:
        self._closed = True
        self._room.release()

    def _exchange(
        self, requests: IO[bytes], replies: IO[bytes], request: object, most: int
    ) -> None:
        try:
            with contextlib.suppress(EOFError, OSError), requests, replies:
                wire.send(requests, request)
                while self._room.acquire() and not self._closed:
                    message = wire.receive(replies, most)
                    self._inbox.put(message if isinstance(message, dict) else {})
        except ValueError as error:
            self.damage = str(error)
        except TypeError as error:
            self._inbox.put({"bug": str(error)})
        finally:
            self._inbox.put({})
