"""Where a program runs."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import tvm

from mlckit.runtime.cuda.device import load_runtime
from mlckit.runtime.cuda.driver import Unavailable, find_device


@dataclass(frozen=True)
class Target:
    ran_on: str
    config: str = ""  # JSON for `tvm.target.Target`, on the CPU
    note: str = ""  # why this is not what was asked for


def resolve(target: Any) -> Target:
    """`target` is a name, or a `tvm.target.Target`. Raises `driver.Unavailable` for "cuda"."""
    if isinstance(target, tvm.target.Target):
        if target.kind.name == "llvm":
            return Target("cpu", str(target))
        if target.kind.name != "cuda":
            raise ValueError(f'mlckit runs "llvm" and "cuda" targets, not "{target.kind.name}".')
        target = "cuda"
    if target == "cpu":
        return _this_processor()
    if target == "sim":
        return Target("sim")
    if target not in ("cuda", "gpu"):
        names = '"cpu", "gpu", "cuda", "sim"'
        raise ValueError(f"Unknown target {target!r}. Use {names} or a tvm.target.Target.")
    try:
        find_device()
        load_runtime()
    except Unavailable as error:
        if target == "cuda":
            raise
        return Target("sim", note=f"This ran on the simulator ({error.cause}).")
    return Target("cuda")


@cache
def _this_processor() -> Target:
    # Plain "llvm" means a generic processor, without the vector instructions that this one has.
    config = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    return Target("cpu", str(tvm.target.Target(config)))


def thread_count() -> int:
    """The threads behind a parallel loop. Asking TVM would start them."""
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        if (setting := os.environ.get(name, "")).isdecimal():
            return max(1, int(setting))
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def use_every_core() -> None:
    """TVM takes half the processors on x86, which is wrong where there are no hyper-threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("TVM_NUM_THREADS", str(thread_count()))
    # Pinned threads would make every worker and notebook fight over the same first cores.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
