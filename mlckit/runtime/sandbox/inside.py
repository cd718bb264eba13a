"""What a job's process does to itself before it touches a student's work."""

import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tvm

from mlckit.files import course_folder
from mlckit.runtime.sandbox import landlock, seccomp
from mlckit.runtime.sandbox.rules import EVERYWHERE, MAX_SCRATCH_MB, MB, Rules

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/fonts"),
    *("/etc/ld.so.cache", "/etc/localtime", "/dev/urandom", "/sys/devices/system/cpu"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat"),
)
_UNTOUCHED_LIBRARIES_MB = 150  # a fork counts their pages only once it uses them

active: list[str] | None = None  # the protections around this process, if it is confined


def enter(rules: Rules, scratch: str) -> dict[str, Any]:
    """Confine this process for good. Gives what the `Watch` outside needs to know."""
    global active
    resting_bytes = psutil.Process().memory_info().rss + _UNTOUCHED_LIBRARIES_MB * MB
    os.chdir(scratch)
    tempfile.tempdir = scratch
    sys.dont_write_bytecode = True
    os.environ |= dict.fromkeys(("HOME", "TMPDIR", "MLCKIT_HOME"), scratch)
    active = [*EVERYWHERE, *_on_linux(rules, Path(scratch))]
    can_fork = "processes" not in active
    return {"pid": os.getpid(), "resting_bytes": resting_bytes, "can_fork": can_fork}


def warm_up() -> None:
    seccomp.library()
    _libraries()


def protections() -> Iterator[str]:
    """A job that tells which protections this machine has."""
    yield from active or ()


def _on_linux(rules: Rules, scratch: Path) -> Iterator[str]:
    if sys.platform != "linux":
        return
    import resource

    memory = psutil.Process().memory_info().data + rules.memory_mb * MB
    for kind, most in (
        (resource.RLIMIT_DATA, memory),
        (resource.RLIMIT_FSIZE, MAX_SCRATCH_MB * MB),
        (resource.RLIMIT_NOFILE, 256),
    ):
        ceiling = resource.getrlimit(kind)[1]
        most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
        resource.setrlimit(kind, (most, most))
    # If the machine runs out of memory, the job should die and not the grader.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    seccomp.library()  # load it while every folder is still open
    if landlock.version():
        secret = [path.resolve() for path in (*map(Path, rules.secret), course_folder("exercises"))]
        landlock.restrict(scratch, _libraries(), secret)
        yield "files"
    if seccomp.restrict():
        yield from ("network", "processes")


@cache
def _libraries() -> list[Path]:
    """Not all of sys.path, which can hold a whole checkout or home folder."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), *_SYSTEM]
    folders += [f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix)]
    packages = [Path(__file__).parents[2], *(Path(str(m.__file__)).parent for m in (np, tvm))]
    return [*map(Path, folders), *packages]
