"""Jobs for the worker's tests. The worker imports them by name."""

import ctypes
import os
import subprocess


def echo(value):
    print("noise " * 100_000)
    yield value


def segfault():
    yield "before"
    ctypes.string_at(0)


def hang_with_child():
    child = subprocess.Popen(["sleep", "120"])
    yield [os.getpid(), child.pid]
    while True:
        pass


def attempt(code):
    try:
        exec(code, {})
    except (OSError, MemoryError, ValueError) as error:
        yield type(error).__name__
    else:
        yield "done"


def own_pid():
    yield os.getpid()
