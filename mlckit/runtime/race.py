"""A compiled kernel against NumPy, on equal terms."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from threadpoolctl import ThreadpoolController

from mlckit.runtime import pools
from mlckit.runtime.targets import thread_count
from mlckit.runtime.timing import Timer, measure, python_timer

_WAKING_SECONDS = 0.03


def race(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, tuple[float, ...]]:
    """Seconds for each call in each turn. All get the same threads, clock and treatment."""
    with same_threads():
        return measure({label: _from_rest(call) for label, call in calls.items()}, turns)


def same_threads() -> Any:
    """A context in which NumPy's BLAS has as many threads as TVM."""
    return ThreadpoolController().limit(limits=thread_count(), user_api="blas")


def _from_rest(call: Callable[[], object]) -> Timer:
    timer = python_timer(call)

    def seconds(calls: int) -> float:
        pools.wait_until_idle()
        waking = 0.0
        while waking < _WAKING_SECONDS:  # its own threads, the caches and the clock rate
            waking += timer(1)
        return timer(calls)

    return seconds


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Above 1 where ours is faster. Turn by turn, so that a change in the load cancels out."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=False))


def blas() -> str:
    """NumPy's BLAS and the kernels that it chose, as threadpoolctl reports them."""
    found = ThreadpoolController().select(user_api="blas").info()
    for library in sorted(found, key=lambda library: "numpy" not in library["filepath"]):
        kernels = f" ({library['architecture']})" if library.get("architecture") else ""
        return f"{library['internal_api']} {library['version']}{kernels}"
    return "a BLAS that threadpoolctl does not know"
