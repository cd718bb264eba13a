"""Starts a worker: `trusted` or `confined`, then a socket for a fork server or a job's module."""

import socket
import sys

from mlckit.files import load_tvm_without_torch

if __name__ == "__main__":
    trust, source = sys.argv[1:]
    if trust == "trusted":
        load_tvm_without_torch()  # which would begin CUDA. Only a student's cells need it
    from mlckit.worker import server

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if source.isdecimal():
        server.serve(socket.socket(fileno=int(source)))
    else:
        server.serve_alone(source)
