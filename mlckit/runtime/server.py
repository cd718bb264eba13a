"""The process behind `worker.py`. It loads TVM once, then forks a fresh child for each job.

It never runs a kernel itself: a child hangs in a parallel loop if its parent ever ran one.
"""

import contextlib
import os
import signal
import socket
import struct
import sys
import traceback
from importlib import import_module
from typing import IO

from mlckit.runtime import wire
from mlckit.runtime.sandbox import inside
from mlckit.runtime.sandbox.rules import Rules

STATUS = struct.Struct("<i")


def run_job(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run one generator function, and send back everything that it yields."""
    # What a job prints must not fill a pipe that nobody reads.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    request = wire.receive(requests)
    try:
        job = getattr(import_module(request["module"]), request["function"])
        started = {}
        if "rules" in request:
            started = inside.enter(Rules(**request["rules"]), request["scratch"])
        wire.send(replies, {"started": started})
        for value in job(**request["arguments"]):
            wire.send(replies, {"value": value})
        wire.send(replies, {"done": True})
    except Exception:
        wire.send(replies, {"bug": traceback.format_exc()})


def serve(control: socket.socket) -> None:
    """For each job: take its socket, fork, wait to be told to stop, then send the exit status."""
    if sys.platform == "win32":
        raise NotImplementedError("Windows cannot fork.")
    import resource

    from mlckit.runtime.native import warm_up

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warm_up()
    while True:
        module, descriptors, _, _ = socket.recv_fds(control, 1024, 1)
        if not descriptors:
            return
        with contextlib.suppress(ImportError):  # the child meets the same error, and reports it
            import_module(module.decode())
        child = os.fork()
        if child == 0:
            try:
                os.setpgid(0, 0)
                control.close()
                os.set_inheritable(descriptors[0], False)
                link = socket.socket(fileno=descriptors[0])
                run_job(link.makefile("rb"), link.makefile("wb"))
            finally:
                os._exit(0)
        os.close(descriptors[0])
        with contextlib.suppress(OSError):
            control.recv(1)  # also returns when the notebook dies, so no job outlives it
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(OSError):
                kill(child, signal.SIGKILL)
        control.sendall(STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(socket.socket(fileno=int(sys.argv[1])))
    else:
        run_job(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
