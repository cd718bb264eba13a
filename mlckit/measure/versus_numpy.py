"""Times a compiled kernel beside NumPy, on equal terms."""

import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mlckit.backends import pools
from mlckit.backends.base import MachineCode
from mlckit.backends.guarded import GuardedFunction
from mlckit.backends.jobs import RunRequest, reporting_errors
from mlckit.backends.pools import thread_count
from mlckit.backends.timing import from_rest, python_timer, sample_in_turns
from mlckit.records.findings import Finding

_TURNS = 7


@dataclass(frozen=True)
class SpeedRequest(RunRequest):
    ufunc: str  # the name of NumPy's function


@dataclass(frozen=True)
class SpeedFigures:
    ratio: float
    seconds: float
    numpy_seconds: float
    threads: int
    blas: str


def warm_up() -> None:
    """Find the BLAS before the sandbox closes, since threadpoolctl may start a process."""
    blas()


def beside_numpy(request: SpeedRequest) -> Iterator[SpeedFigures | Finding]:
    """Time a program and NumPy. This job needs a process whose thread pools have not started."""
    yield from reporting_errors(_time_both(request))


def _time_both(request: SpeedRequest) -> Iterator[SpeedFigures]:
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "30000"  # a tenth as long to wait for at each turn
    program, call = request.load()
    assert isinstance(program, GuardedFunction) and isinstance(program.code, MachineCode)
    # A ufunc takes its outputs after its inputs, so neither side allocates one.
    arrays, ufunc = call.arrays(), getattr(np, request.ufunc)
    calls = {"ours": partial(program.code.bind(arrays)), "NumPy": partial(ufunc, *arrays)}
    with pools.started_apart(), same_threads():
        for each in calls.values():
            each()
    ours, numpy = time_in_turns(calls, _TURNS).values()
    medians = statistics.median(ours), statistics.median(numpy)
    yield SpeedFigures(speed_ratio(ours, numpy), *medians, thread_count(), blas())


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], turns: int
) -> dict[str, tuple[float, ...]]:
    """Seconds for each call in each turn. All get the same threads, clock and treatment."""
    timers = {label: from_rest(python_timer(call)) for label, call in calls.items()}
    with same_threads():
        return sample_in_turns(timers, turns)


def same_threads() -> Any:
    """A context in which NumPy's BLAS has as many threads as TVM."""
    return ThreadpoolController().limit(limits=thread_count(), user_api="blas")


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of their time over ours, turn by turn, so that a change in load cancels out."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=False))


def blas() -> str:
    """NumPy's BLAS and the kernels that it chose, as threadpoolctl reports them."""
    found = ThreadpoolController().select(user_api="blas").info()
    for library in sorted(found, key=lambda library: "numpy" not in library["filepath"]):
        kernels = f" ({library['architecture']})" if library.get("architecture") else ""
        return f"{library['internal_api']} {library['version']}{kernels}"
    # Such as Apple's Accelerate, whose threads it can neither count nor limit.
    built_with = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    return f"{built_with} (which chooses its own threads)"
