"""Times someone else's saved program beside a NumPy ufunc. Only the worker may load one."""

import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mlckit.ir import program as programs
from mlckit.ir.program import Array
from mlckit.runtime import native, pools, race
from mlckit.runtime.targets import Target, thread_count

_TURNS = 7


def warm_up() -> None:
    """threadpoolctl may start a process to find the C library, which the sandbox refuses."""
    race.blas()


def beside_numpy(
    saved: str, inputs: list[Array], ufunc: str, target: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """For a fresh process, whose pools have not started. It is left on one CPU."""
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "30000"  # a tenth as long to wait for at each turn
    module = programs.specialize(programs.load(saved), inputs)
    arrays = native.arguments(programs.parameters(module), inputs)
    calls: dict[str, Callable[[], object]] = {
        "ours": native.Compiled(module, Target(**target)).bind(arrays),
        # A ufunc takes its outputs after its inputs, so neither side allocates one.
        "NumPy": partial(getattr(np, ufunc), *arrays),
    }
    with pools.started_apart(), race.same_threads():
        for call in calls.values():
            call()
    samples = race.race(calls, _TURNS)
    yield {
        "ratio": race.speed_ratio(samples["ours"], samples["NumPy"]),
        "seconds": statistics.median(samples["ours"]),
        "numpy_seconds": statistics.median(samples["NumPy"]),
        "threads": thread_count(),
        "blas": race.blas(),
    }
