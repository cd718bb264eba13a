"""`mk.bench`: programs, kernels and NumPy functions, timed side by side on the same inputs."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlckit.backends import resolve
from mlckit.backends.base import Call
from mlckit.backends.interrupts import interruptible_timer, interruptibly, is_still_running
from mlckit.backends.timing import Timer, from_rest, python_timer, sample_in_turns
from mlckit.checks.build import build
from mlckit.checks.kernel import Kernel
from mlckit.display import Charted, Displayed
from mlckit.ir import program as programs
from mlckit.ir.flops import count_flops
from mlckit.ir.lowering import in_custom_pass_context
from mlckit.ir.program import isolate, pick_function
from mlckit.ir.signature import parameters
from mlckit.records.launches import Counters
from mlckit.stepper.schedule import Schedule

_DISTURBED = (
    "A call that you interrupted is still running, so these times may be too long. "
    "Restarting the kernel ends it."
)


@dataclass(frozen=True)
class Timing:
    label: str
    samples: tuple[float, ...]  # seconds a call
    flops: float | None
    ran_on: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """From the fastest sample to the slowest, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / self.median

    @property
    def gflops(self) -> float | None:
        return self.flops / self.median / 1e9 if self.flops else None


@dataclass(frozen=True, repr=False)
class Timings(Charted):
    """The outcome of `mk.bench`. Index it by label."""

    timings: tuple[Timing, ...]
    ran_on: str
    note: str = ""  # about the device

    def __getitem__(self, label: str) -> Timing:
        return {timing.label: timing for timing in self.timings}[label]

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)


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
    backend = resolve(target)
    entries = {str(label): entry for label, entry in entries.items()}
    kernels = {
        label: entry if isinstance(entry, Kernel) else _build(entry, target, func)
        for label, entry in entries.items()
        if not is_function(entry)
    }
    if not kernels and inputs is None:
        raise ValueError("With no program to take shapes from, mk.bench needs inputs=[...].")

    built = {label: k for label, k in kernels.items() if k is not entries[label]}
    if moved := next((k.backend for k in built.values() if k.ran_on != backend.name), None):
        backend = moved  # one of them cannot run on this GPU, so all are compared in its stand-in
        kernels |= {label: build(entries[label], moved.name, func=func) for label in built}
    if simulated := {label: k for label, k in kernels.items() if k.backend.simulated}:
        counters = {label: _count(kernel, inputs) for label, kernel in simulated.items()}
        left_out = tuple(label for label in entries if label not in simulated)
        return Counts(counters, left_out, backend.note)
    given = {label: _inputs_for(kernel, inputs) for label, kernel in kernels.items()}
    calls = {label: kernel.prepare(given[label]) for label, kernel in kernels.items()}
    timers = {
        label: timer_of(kernels[label], calls[label])
        if label in kernels
        else python_timer(partial(entry, *next(iter(given.values()), inputs or ())))
        for label, entry in entries.items()
    }
    if 0 < len(kernels) < len(timers):  # NumPy's threads and TVM's would disturb each other
        timers = {label: from_rest(timer) for label, timer in timers.items()}

    note = _DISTURBED if is_still_running() else ""
    work = _useful_flops(entries, kernels, calls, func)
    places = {label: kernel.ran_on for label, kernel in kernels.items()}
    timings = (
        Timing(label, samples, flops or work.get(label), places.get(label, "cpu"))
        for label, samples in sample_in_turns(timers, repeats).items()
    )
    for gpu in (kernel.backend for kernel in kernels.values() if kernel.backend.is_real_gpu):
        return Timings(tuple(timings), gpu.name, f"The kernels ran on {gpu.timed_on}.")
    return Timings(tuple(timings), "cpu", note)


def is_function(entry: object) -> bool:
    """Whether an entry is a plain NumPy function. Kernels and some programs are callable too."""
    return callable(entry) and not isinstance(entry, Kernel) and not programs.is_program(entry)


def _inputs_for(kernel: Kernel, inputs: Sequence[Any] | None) -> Sequence[Any]:
    return kernel.sample_inputs() if inputs is None else inputs


def _build(program: Any, target: Any, func: str | None) -> Kernel:
    """LLVM can take many seconds. But a PassContext holds only in the caller's own thread."""
    if resolve(target).is_gpu or in_custom_pass_context():
        return build(program, target, func=func)
    return interruptibly(partial(build, program, target, func=func))


def timer_of(kernel: Kernel, call: Call) -> Timer:
    if kernel.backend.is_gpu:  # it runs in another process, which an interrupt ends
        return kernel.executable.timer(call)
    # To make a model's timer, each of its kernels is run.
    return interruptible_timer(interruptibly(partial(kernel.executable.timer, call)))


def _count(kernel: Kernel, inputs: Sequence[Any] | None) -> Counters:
    kernel.run(kernel.prepare(_inputs_for(kernel, inputs)))
    return Counters.of(kernel.launches)


def _useful_flops(
    entries: Mapping[str, Any], kernels: dict[str, Kernel], calls: dict[str, Call], func: str | None
) -> dict[str, float]:
    """Each entry's flops. So that repeated work earns nothing, none gets more than the first's."""
    work: dict[str, float] = {}
    first = next(iter(kernels), "")
    for label, kernel in kernels.items():
        count = partial(kernel.executable.flops, calls[label])  # which runs a model's kernels
        work[label] = count() if kernel.backend.is_gpu else interruptibly(count)
        if isinstance(entries[label], Schedule) and not kernel.is_model:
            work[label] = _before_padding(entries[label], func) or work[label]
        if work[first] and _shapes(kernel) == _shapes(kernels[first]):
            work[label] = min(work[label], work[first])
    return {label: work.get(label, work[first]) for label in entries if kernels}


def _shapes(kernel: Kernel) -> list[object]:
    return [param.shape for param in kernel.params]


def _before_padding(sch: Schedule, func: str | None) -> float:
    """The flops of a schedule's start, or 0 where they depend on the call."""
    start = isolate(sch.start, pick_function(sch, func)[1])
    varies = any(param.scalar or param.is_symbolic for param in parameters(start))
    return 0 if varies else count_flops(start)
