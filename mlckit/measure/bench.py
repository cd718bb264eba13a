"""`mk.bench`, which times programs, kernels and NumPy functions side by side on the same inputs.

The module also has the worker job that grading uses to compare a kernel's speed with NumPy's.
"""

import os
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mlckit.core.backend import Call, MachineCode, resolve
from mlckit.core.compiling import in_custom_pass_context
from mlckit.core.display import Displayed, Table, render
from mlckit.core.guard import GuardedFunction
from mlckit.core.jobs import RunRequest, reporting_errors
from mlckit.core.kernel import Kernel, build
from mlckit.core.limits import interruptibly, is_still_running
from mlckit.core.report import Counters
from mlckit.core.steps import Schedule
from mlckit.core.timing import Timer, python_timer, sample_timers, thread_count
from mlckit.gpu.threads import COUNTED
from mlckit.ir import program as programs
from mlckit.ir.cost import count_flops
from mlckit.ir.findings import Finding
from mlckit.ir.program import isolate, pick_function
from mlckit.ir.signature import parameters
from mlckit.measure.charts import BLUE, INK, as_image, label_point, new_figure
from mlckit.measure.machine import started_apart, with_idle_start
from mlckit.text import duration, format_number, unit_for

_DISTURBED = (
    "A call that you interrupted is still running, so these times may be too long. "
    "Restarting the kernel ends it."
)


_ROUNDS = 7

_LONG_SECONDS = 0.25


@dataclass(frozen=True)
class Timing:
    """The samples of one entry of `mk.bench`."""

    label: str
    samples: tuple[float, ...]  # seconds per call
    flops: float | None
    ran_on: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The range from the fastest sample to the slowest, as a fraction of the median."""
        return (max(self.samples) - min(self.samples)) / self.median

    @property
    def gflops(self) -> float | None:
        return self.flops / self.median / 1e9 if self.flops else None


@dataclass(frozen=True, repr=False)
class Timings(Displayed):
    """The result of `mk.bench`. Indexing it by label gives a `Timing`."""

    timings: tuple[Timing, ...]
    ran_on: str
    note: str = ""  # about the device

    def __getitem__(self, label: str) -> Timing:
        return {timing.label: timing for timing in self.timings}[label]

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)

    def chart(self) -> Any:
        """Return a matplotlib bar chart of the medians, with a whisker for each spread."""
        size, unit = unit_for(max(timing.median for timing in self))
        figure, (axes,) = new_figure(0.65 + 0.28 * len(self))
        for row, timing in enumerate(self):
            middle = timing.median
            axes.barh(row, middle / size, 0.56, color=BLUE)
            # The whisker runs under the bar, which leaves the bar's end free for its time.
            whisker = [min(timing.samples) / size, max(timing.samples) / size]
            axes.plot(whisker, [row + 0.42] * 2, "|-", color=INK, lw=1, markersize=3)
            label_point(axes, duration(middle), (middle / size, row), (4, 0), va="center")
        axes.set_yticks(range(len(self)), [t.label[:40] for t in self], parse_math=False)
        axes.set_xlabel(f"{unit} a call (shorter is faster)")
        axes.margins(x=0.14)
        axes.set_ylim(len(self) - 0.3, -0.5)
        axes.tick_params(left=False)
        return figure

    def as_html(self) -> str:
        alt = "A bar chart of the times in the table below"
        return render("timings.html", table=_table(self), image=as_image(self.chart()), alt=alt)

    def as_text(self) -> str:
        return _table(self).text()


@dataclass(frozen=True, repr=False)
class Counts(Displayed):
    """The result of `mk.bench` on the simulator. Indexing it by label gives the `Counters`."""

    counters: dict[str, Counters]
    left_out: tuple[str, ...]  # the entries that did not run on the simulator
    note: str
    ran_on: str = "sim"

    def __getitem__(self, label: str) -> Counters:
        return self.counters[label]

    def as_html(self) -> str:
        return _counts_table(self).html()

    def as_text(self) -> str:
        return _counts_table(self).text()


def bench(
    entries: Mapping[str, Any],
    target: Any = "cpu",
    *,
    func: str | None = None,
    inputs: Sequence[Any] | None = None,
    repeats: int = 7,
    flops: float | None = None,
) -> Timings | Counts:
    """Time several programs or functions side by side. The simulator gives counts instead.

    Each entry is warmed up, and then the entries are sampled in interleaved rounds.

    Args:
        entries: Programs, built kernels or NumPy functions, by label. A NumPy function gets the
            inputs of the first program, and is credited with that program's flops.
        target: The target to build the programs for.
        func: The function to time, if a module has several.
        inputs: The input arrays. By default they are random.
        repeats: The number of samples of each entry.
        flops: The flops of one call, in place of the kit's own count.

    Example:
        timings = mk.bench({"plain": mk.ops.matmul(64, 64, 64), "NumPy": lambda a, b: a @ b})
        timings["plain"].median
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
    moved = next((k.backend for k in built.values() if k.ran_on != backend.name), None)
    if moved:
        backend = moved  # one cannot run on this GPU, so all use the fallback backend
        kernels |= {label: build(entries[label], moved.name, func=func) for label in built}
    simulated = {label: k for label, k in kernels.items() if k.backend.simulated}
    if simulated:
        counters = {label: _count(kernel, inputs) for label, kernel in simulated.items()}
        left_out = tuple(label for label in entries if label not in simulated)
        return Counts(counters, left_out, backend.note)
    given = {label: inputs_for(kernel, inputs) for label, kernel in kernels.items()}
    calls = {label: kernel.prepare(given[label]) for label, kernel in kernels.items()}
    timers = {
        label: timer_of(kernels[label], calls[label])
        if label in kernels
        else python_timer(partial(entry, *next(iter(given.values()), inputs or ())))
        for label, entry in entries.items()
    }
    if 0 < len(kernels) < len(timers):  # NumPy's threads and TVM's would disturb each other
        timers = {label: with_idle_start(timer) for label, timer in timers.items()}

    note = _DISTURBED if is_still_running() else ""
    work = _useful_flops(entries, kernels, calls, func)
    places = {label: kernel.ran_on for label, kernel in kernels.items()}
    timings = tuple(
        Timing(label, samples, flops or work.get(label), places.get(label, "cpu"))
        for label, samples in sample_timers(timers, repeats).items()
    )
    for kernel in kernels.values():
        if kernel.backend.is_real_gpu:
            return Timings(timings, kernel.ran_on, f"The kernels ran on {kernel.backend.timed_on}.")
    return Timings(timings, "cpu", note)


def is_function(entry: object) -> bool:
    """Return whether an entry is a plain function. Kernels and some programs are callable too."""
    return callable(entry) and not isinstance(entry, Kernel) and not programs.is_program(entry)


def timer_of(kernel: Kernel, call: Call) -> Timer:
    """Return a timer for a kernel's call that can be interrupted."""
    if kernel.backend.is_gpu:  # it runs in another process, which an interrupt ends
        return kernel.executable.timer(call)
    # To make a model's timer, each of its kernels is run.
    return interruptible_timer(interruptibly(partial(kernel.executable.timer, call)))


@dataclass(frozen=True)
class SpeedRequest(RunRequest):
    """A request to time a program against a NumPy ufunc."""

    ufunc: str  # the name of NumPy's function


def blas() -> str:
    """Describe NumPy's BLAS library and the kernels that it chose for this CPU."""
    found = ThreadpoolController().select(user_api="blas").info()
    for library in sorted(found, key=lambda library: "numpy" not in library["filepath"]):
        kernels = f" ({library['architecture']})" if library.get("architecture") else ""
        return f"{library['internal_api']} {library['version']}{kernels}"
    # threadpoolctl cannot see some libraries, such as Apple's Accelerate.
    built_with = np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
    return f"{built_with} (which chooses its own threads)"


@dataclass(frozen=True)
class SpeedFigures:
    """The result of a comparison with NumPy. A `ratio` above 1 means that the program is faster."""

    ratio: float
    seconds: float
    numpy_seconds: float
    threads: int
    blas: str


def warm_up() -> None:
    """Find the BLAS before entering the sandbox, since threadpoolctl may start a process."""
    blas()


def time_against_numpy(request: SpeedRequest) -> Iterator[SpeedFigures | Finding]:
    """Run the worker job that times a program against NumPy.

    It needs a process whose thread pools have not started.
    """
    yield from reporting_errors(_time_both(request))


def time_side_by_side(
    calls: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, tuple[float, ...]]:
    """Return each function's seconds per call in each round, with the same threads for all."""
    timers = {label: with_idle_start(python_timer(call)) for label, call in calls.items()}
    with _with_equal_threads():
        return sample_timers(timers, rounds)


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Return the median over rounds of their time divided by ours, which cancels out load."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=False))


def inputs_for(kernel: Kernel, inputs: Sequence[Any] | None) -> Sequence[Any]:
    """Return the given inputs, or else random ones for the kernel."""
    return kernel.sample_inputs() if inputs is None else inputs


def _build(program: Any, target: Any, func: str | None) -> Kernel:
    """Build a program, in another thread if possible, so that a slow build can be interrupted.

    A PassContext applies only to its own thread, so inside one the build stays in this thread.
    """
    if resolve(target).is_gpu or in_custom_pass_context():
        return build(program, target, func=func)
    return interruptibly(partial(build, program, target, func=func))


def _count(kernel: Kernel, inputs: Sequence[Any] | None) -> Counters:
    """Run a kernel on the simulator, and return its memory traffic."""
    kernel.run(kernel.prepare(inputs_for(kernel, inputs)))
    return Counters.of(kernel.launches)


def _useful_flops(
    entries: Mapping[str, Any], kernels: dict[str, Kernel], calls: dict[str, Call], func: str | None
) -> dict[str, float]:
    """Return each entry's flops, capped at the first kernel's if their shapes are the same.

    The cap keeps redundant work from raising an entry's GFLOP/s.
    """
    work: dict[str, float] = {}
    first = next(iter(kernels), "")
    shapes = {label: [p.shape for p in kernel.params] for label, kernel in kernels.items()}
    for label, kernel in kernels.items():
        count = partial(kernel.executable.flops, calls[label])  # this runs a model's kernels
        work[label] = count() if kernel.backend.is_gpu else interruptibly(count)
        if isinstance(entries[label], Schedule) and not kernel.is_model:
            work[label] = _before_padding(entries[label], func) or work[label]
        if work[first] and shapes[label] == shapes[first]:
            work[label] = min(work[label], work[first])
    return {label: work.get(label, work[first]) for label in entries if kernels}


def _before_padding(sch: Schedule, func: str | None) -> float:
    """Return the flops of a schedule's original program, or 0 if they depend on the call."""
    start = isolate(sch.start, pick_function(sch, func)[1])
    varies = any(param.scalar or param.is_symbolic for param in parameters(start))
    return 0 if varies else count_flops(start)


def _table(timings: Timings) -> Table:
    first = timings.timings[0].median
    rows = []
    for timing in timings:
        place = "" if timing.ran_on == timings.ran_on else f" (on {timing.ran_on})"
        gflops = format_number(timing.gflops) if timing.gflops else "–"
        speed_up = f"{format_number(first / timing.median)}×"
        rows.append(
            (
                timing.label + place,
                duration(timing.median),
                f"{timing.spread:.0%}",
                gflops,
                speed_up,
            )
        )
    note = "The spread runs from the fastest sample to the slowest. Speed-up is over the first row."
    headings = ("", "median", "spread", "GFLOP/s", "speed-up")
    return Table(
        f"Time for one call on {timings.ran_on}", headings, rows, f"{timings.note} {note}".strip()
    )


def _counts_table(counts: Counts) -> Table:
    def row(label: str, c: Counters) -> tuple[str, ...]:
        totals = c.kernels, c.global_loads, c.global_stores, c.shared_loads, c.shared_stores
        costs = f"{c.sectors_per_request:.3g}", f"{c.bank_conflicts:,}"
        return label, *(f"{n:,}" for n in totals), *costs

    headings = [
        "",
        "kernels",
        "global loads",
        "global stores",
        "shared loads",
        "shared stores",
        "sectors a request",
        "bank conflicts",
    ]
    note = f"{COUNTED} {counts.note}".strip()
    if counts.left_out:
        note += f" Not on the simulator, so not counted: {', '.join(counts.left_out)}."
    rows = [row(*entry) for entry in counts.counters.items()]
    return Table("Memory traffic on sim", headings, rows, note)


def _time_both(request: SpeedRequest) -> Iterator[SpeedFigures]:
    # A tenth of the default, so that the pool idles sooner.
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "30000"
    program, call = request.load()
    assert isinstance(program, GuardedFunction) and isinstance(program.code, MachineCode)
    # A ufunc takes its outputs after its inputs, so neither side allocates one.
    arrays = call.arrays()
    ufunc = getattr(np, request.ufunc)
    calls: dict[str, Callable[[], object]] = {
        "ours": program.code.bind(arrays),
        "NumPy": partial(ufunc, *arrays),
    }
    with started_apart(), _with_equal_threads():
        for each in calls.values():
            each()
    ours, numpy = time_side_by_side(calls, _ROUNDS).values()
    medians = statistics.median(ours), statistics.median(numpy)
    yield SpeedFigures(speed_ratio(ours, numpy), *medians, thread_count(), blas())


def _with_equal_threads() -> Any:
    """Return a context manager in which NumPy's BLAS has as many threads as TVM."""
    return ThreadpoolController().limit(limits=thread_count(), user_api="blas")


def interruptible_timer(timer: Timer) -> Timer:
    """Wrap a timer so that long calls can be interrupted. Short ones stay in this thread."""
    is_long: bool | None = None
    cpus = os.sched_getaffinity(0) if sys.platform == "linux" else set()

    def on_every_cpu(calls: int) -> float:
        if sys.platform == "linux":  # `pools.kept_apart` holds this thread's parent to one
            os.sched_setaffinity(0, cpus)
        return timer(calls)

    def seconds(calls: int) -> float:
        nonlocal is_long
        if is_long is not False:
            taken = interruptibly(lambda: on_every_cpu(calls))
            if is_long := is_long or taken > _LONG_SECONDS:
                return taken
        return timer(calls)

    return seconds
