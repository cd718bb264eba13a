"""The process behind `worker.py`. It loads TVM once, then forks a fresh child for each caller.

It never runs a kernel itself: a child hangs in a parallel loop if its parent ever ran one.
"""

import contextlib
import gc
import os
import signal
import socket
import struct
import sys
import traceback
from functools import cache
from importlib import import_module
from typing import IO

from mlckit.runtime import wire
from mlckit.runtime.sandbox import inside
from mlckit.runtime.sandbox.rules import Rules

STATUS = struct.Struct("<i")


def run_jobs(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run generator functions as they are asked for, and send back everything that they yield."""
    # What a job prints must not fill a pipe that nobody reads.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    try:
        hello = wire.receive(requests)
        import_module(hello["module"])
        rules = hello["rules"] and Rules(**hello["rules"])
        wire.send(replies, {"started": rules and inside.enter(rules, hello["scratch"])})
        while request := wire.receive(requests):
            job = getattr(import_module(request["module"]), request["function"])
            for value in job(**request["arguments"]):
                wire.send(replies, {"value": value})
            wire.send(replies, {"done": True})
    except Exception:
        wire.send(replies, {"bug": traceback.format_exc()})


@cache
def _prepare(module: str) -> None:
    """Whatever is done before the fork is done once for all jobs."""
    with contextlib.suppress(ImportError):  # the child meets the same error, and reports it
        getattr(import_module(module), "warm_up", lambda: None)()
    gc.freeze()  # or a child's collections would copy every page


def serve(control: socket.socket) -> None:
    """For each job: take its socket, fork, wait to be told to stop, then send the exit status."""
    if sys.platform == "win32":
        raise NotImplementedError("Windows cannot fork.")
    import resource

    from mlckit.runtime.native import warm_up

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warm_up()
    inside.warm_up()
    while True:
        module, descriptors, _, _ = socket.recv_fds(control, 1024, 1)
        if not descriptors:
            return
        _prepare(module.decode())
        child = os.fork()
        if child == 0:
            try:
                os.setpgid(0, 0)
                control.close()
                os.set_inheritable(descriptors[0], False)
                link = socket.socket(fileno=descriptors[0])
                run_jobs(link.makefile("rb"), link.makefile("wb"))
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
        run_jobs(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
