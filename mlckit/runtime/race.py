"""A compiled kernel against NumPy, on equal terms."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from threadpoolctl import ThreadpoolController

from mlckit.runtime.targets import thread_count
from mlckit.runtime.timing import from_rest, measure, python_timer


def race(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, tuple[float, ...]]:
    """Seconds for each call in each turn. All get the same threads, clock and treatment."""
    with same_threads():
        return measure(
            {label: from_rest(python_timer(call)) for label, call in calls.items()}, turns
        )


def same_threads() -> Any:
    """A context in which NumPy's BLAS has as many threads as TVM."""
    return ThreadpoolController().limit(limits=thread_count(), user_api="blas")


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
