"""Runs a job in another process, so that a crash or a hang costs that job and nothing else."""

import atexit
import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from mlckit.runtime import wire
from mlckit.runtime.server import STATUS

CAN_FORK = hasattr(os, "fork")
START_SECONDS = 120  # loading TVM on a slow, busy disk


class Crashed(Exception):
    """The job's process died. The text says how."""


class TimedOut(Exception):
    """The job went too long without yielding."""


class JobFailed(RuntimeError):
    """The job raised an exception. The text is its traceback."""


def stream(job: Callable[..., Iterator[Any]], timeout: float, /, **arguments: Any) -> Iterator[Any]:
    """What `job(**arguments)` yields, as it comes. It has `timeout` seconds for each value.

    The job is a top-level generator function. Arguments and values are JSON types and arrays.
    """
    process = _take_server() if CAN_FORK else _OneShot()
    requests, replies = process.begin(job.__module__)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    request = {"module": job.__module__, "function": job.__name__, "arguments": arguments}
    threading.Thread(
        target=_exchange, args=(requests, request, replies, inbox), daemon=True
    ).start()
    started = False
    try:
        while message := inbox.get(timeout=timeout if started else START_SECONDS):
            started = True
            if "bug" in message:
                raise JobFailed(message["bug"])
            if "done" in message:
                return
            if "value" in message:
                yield message["value"]
    except queue.Empty:
        if started:
            raise TimedOut from None
    finally:
        status = process.end()
    if not started:
        raise RuntimeError(f"mlckit's worker did not start. Run `mlckit doctor`.\n{process.log()}")
    raise Crashed(describe_exit(status))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    with contextlib.suppress(ValueError):
        return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"signal {-status}"


def _exchange(
    requests: IO[bytes], request: object, replies: IO[bytes], inbox: queue.SimpleQueue[Any]
) -> None:
    """Blocking reads and writes live in this thread, so that the caller can keep a deadline."""
    try:
        with contextlib.suppress(EOFError, OSError, ValueError), requests, replies:
            wire.send(requests, request)
            while isinstance(message := wire.receive(replies), dict):
                inbox.put(message)
    except TypeError as error:
        inbox.put({"bug": str(error)})
    finally:
        inbox.put(None)


class _Process:
    def __init__(self, *arguments: str, **options: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "mlckit.runtime.server", *arguments],
            cwd=Path(__file__).parents[2],  # or a student's own `random.py` would be imported
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stderr=self._log,
            start_new_session=True,  # an interrupt is for the notebook to handle
            **options,
        )

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")[-2000:]

    def stop(self) -> int:
        self.popen.kill()
        return self.popen.wait()


class _OneShot(_Process):
    """Without fork, each job pays for loading TVM."""

    def __init__(self) -> None:
        super().__init__(stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin(self, module: str) -> tuple[IO[bytes], IO[bytes]]:
        assert self.popen.stdin and self.popen.stdout
        return self.popen.stdin, self.popen.stdout

    def end(self) -> int:
        return self.stop()


class _Server(_Process):
    """Runs one job at a time, each in a fork."""

    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        self.control.settimeout(START_SECONDS)
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        with theirs:
            super().__init__(str(theirs.fileno()), pass_fds=[theirs.fileno()], **quiet)

    def begin(self, module: str) -> tuple[IO[bytes], IO[bytes]]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            with contextlib.suppress(OSError):  # a dead server shows as a job that never starts
                socket.send_fds(self.control, [module.encode()], [theirs.fileno()])
            return ours.makefile("wb"), ours.makefile("rb")

    def end(self) -> int:
        try:
            self.control.sendall(b".")
            (status,) = STATUS.unpack(self.control.recv(STATUS.size) or STATUS.pack(self.stop()))
        except OSError:
            return self.stop()
        _idle.append(self)
        return int(status)


_idle: list[_Server] = []


def _take_server() -> _Server:
    with contextlib.suppress(IndexError):
        while True:
            if (server := _idle.pop()).popen.poll() is None:
                return server
    return _Server()


@atexit.register
def stop_servers() -> None:
    while _idle:
        server = _idle.pop()
        server.control.close()
        server.stop()


if CAN_FORK:
    os.register_at_fork(after_in_child=_idle.clear)  # two processes must not share a server
