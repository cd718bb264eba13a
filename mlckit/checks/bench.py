"""`mk.bench`: programs, kernels and NumPy functions, timed side by side on the same inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlckit.checks.build import build
from mlckit.checks.kernel import Kernel
from mlckit.display import Displayed
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.models import graph_names
from mlckit.ir.recording import Schedule
from mlckit.launches import Counters
from mlckit.runtime.targets import resolve
from mlckit.runtime.timing import Timer, Timing, Timings, from_rest, measure, python_timer


@dataclass(frozen=True, repr=False)
class Counts(Displayed):
    """The outcome of `mk.bench` on the simulator. Index it by label."""

    counters: dict[str, Counters]
    left_out: tuple[str, ...]  # the entries that did not run on the simulator
    note: str
    ran_on: str = "sim"

    def __getitem__(self, label: str) -> Counters:
        return self.counters[label]


def bench(
    entries: Mapping[str, Any],
    target: Any = "cpu",
    *,
    func: str | None = None,
    inputs: Sequence[Any] | None = None,
    repeats: int = 7,
    flops: float | None = None,
) -> Timings | Counts:
    """Time each entry: a warm-up, then `repeats` samples taken in turns.

    A NumPy function gets the inputs of the first program, and is credited with its `flops`.
    The simulator gives counts in place of times.
    """
    if not isinstance(entries, Mapping) or not entries:
        raise TypeError('mk.bench takes a dict of things to time: {"plain": program, "NumPy": fn}.')
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}.")
    if flops is not None and not flops > 0:
        raise ValueError(f"flops must be above 0, not {flops}.")
    where = resolve(target)
    kernels = {
        str(label): entry if isinstance(entry, Kernel) else build(entry, target, func=func)
        for label, entry in entries.items()
        if not is_function(entry)
    }
    if not kernels and inputs is None:
        raise ValueError("With no program to take shapes from, mk.bench needs inputs=[...].")

    def inputs_of(kernel: Kernel) -> Sequence[Any]:
        return kernel.sample_inputs(0) if inputs is None else inputs

    if simulated := {label: k for label, k in kernels.items() if k.ran_on == "sim"}:
        for each in simulated.values():
            each(*inputs_of(each))
        counters = {label: Counters.of(kernel.launches) for label, kernel in simulated.items()}
        return Counts(
            counters, tuple(str(n) for n in entries if str(n) not in simulated), where.note
        )

    timers: dict[str, Timer] = {}
    work: dict[str, float] = {}
    shared = inputs
    for label, kernel in kernels.items():
        given = inputs_of(kernel)
        shared = given if shared is None else shared
        arrays = kernel.prepare(given)
        timers[label] = kernel.timer(arrays)
        work[label] = kernel.flops(arrays)
    for label, entry in entries.items():
        if isinstance(entry, Schedule) and not graph_names(kernels[str(label)].module):
            work[str(label)] = _before_padding(entry, func) or work[str(label)]
        elif str(label) not in kernels:
            timers[str(label)] = python_timer(partial(entry, *(shared or ())))
    if 0 < len(kernels) < len(timers):  # NumPy's threads, and TVM's
        timers = {label: from_rest(timer) for label, timer in timers.items()}

    samples = measure({str(label): timers[str(label)] for label in entries}, repeats)
    # A schedule that repeats work must not be credited for it: like shapes get the first's at most.
    first = next(iter(kernels), "")

    def useful_work(label: str) -> float | None:
        if flops or label not in kernels:
            return flops or work.get(first)
        alike = _shapes(kernels[label]) == _shapes(kernels[first])
        return min(work[label], work[first]) if alike and work[first] else work[label]

    places = {label: kernels[label].ran_on if label in kernels else "cpu" for label in samples}
    timings = (
        Timing(label, times, useful_work(label), places[label]) for label, times in samples.items()
    )
    return Timings(tuple(timings), "cuda" if "cuda" in places.values() else "cpu")


def is_function(entry: object) -> bool:
    """Of NumPy arrays. Kernels and some programs are callable too."""
    return callable(entry) and not isinstance(entry, Kernel) and not programs.is_program(entry)


def _shapes(kernel: Kernel) -> list[object]:
    return [param.shape for param in kernel.params]


def _before_padding(sch: Schedule, func: str | None) -> float:
    """The flops of a schedule's start, or 0 where they depend on the call."""
    start = programs.isolate(sch.start, programs.pick_function(sch, func)[1])
    params = programs.parameters(start)
    varies = any(p.scalar or any(isinstance(size, str) for size in p.shape) for p in params)
    return 0 if varies else read_cost(start).flops
