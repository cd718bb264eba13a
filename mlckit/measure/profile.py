"""`mk.profile`, which shows which of a program's kernels cost the most, and why.

A CPU or a real GPU supplies times. The simulator supplies counts, from which come the advice and a
lower bound on the time for a reference card.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from mlckit.core import limits
from mlckit.core.backend import Call
from mlckit.core.display import Displayed, Table, render
from mlckit.core.guard import require_declared
from mlckit.core.kernel import Kernel, build
from mlckit.core.report import Launch
from mlckit.core.timing import sample_timers
from mlckit.gpu.program import GpuProgram, gpu_program
from mlckit.gpu.simulator.threads import SECTOR_BYTES, LaunchShape
from mlckit.ir.cost import count_flops
from mlckit.ir.findings import KernelError, naming_function
from mlckit.ir.nest import read_nest
from mlckit.ir.program import Program, registered_calls
from mlckit.ir.records import Array
from mlckit.measure.bench import inputs_for, timer_of
from mlckit.measure.charts import BLUE, INK, ORANGE, as_image, label_point, new_figure
from mlckit.measure.machine import CARD, peaks
from mlckit.measure.slowdowns import (
    Slowdown,
    idle_share,
    memory_work,
    percent,
    slowdowns,
    wasted_share,
)
from mlckit.measure.tally import Tally
from mlckit.models.run import KernelByKernel, LegalizedModel, apply_in_place_updates
from mlckit.text import duration, format_number, listed, plural, unit_for

_peaks = cache(peaks)  # measuring them takes a second or two


_MAX_ROWS = 6  # in the notebook view
_MAX_ADVICE = 3


@dataclass(frozen=True)
class Simulated:
    """The simulator's counts for one kernel, and their meaning on the reference card."""

    work: int  # the total memory cost, by which kernels are ranked
    wasted_sectors: float  # as a share of all
    bank_conflicts: int
    divergence: float  # the share of idle lanes in running warps
    occupancy: float  # the share of the whole card's warps that this grid can fill
    theoretical_occupancy: float  # the same, for a grid that is large enough
    blocks: int  # in the grid
    peak: float  # flops per second of the units that the kernel uses


@dataclass(frozen=True)
class Row:
    """One kernel or operator in a profile. Its figures are summed over its calls."""

    name: str
    calls: int
    seconds: float | None  # None on the simulator
    flops: int
    bytes: int  # moved in global memory if simulated, or else the size of its arrays
    limit: str  # "memory" or "arithmetic": the roof that its intensity lies under
    slowdowns: tuple[Slowdown, ...] = ()
    simulated: Simulated | None = None
    min_seconds: float | None = None  # the roofline's lower bound on `CARD`; None on the CPU

    @property
    def intensity(self) -> float:
        """The flops for each of `bytes`. `mk.roofline` counts loaded and stored bytes instead."""
        return self.flops / max(1, self.bytes)

    @property
    def cost(self) -> float:
        """The figure by which rows are ranked: the time, or else the simulated memory cost."""
        return self.seconds or (self.simulated.work if self.simulated else 0)

    @property
    def advice(self) -> str:
        """A line for each slowdown, starting with the most important."""
        return "\n".join(map(str, self.slowdowns))


@dataclass(frozen=True, repr=False)
class Profile(Displayed):
    """The result of `mk.profile`, with a `Row` for each kernel."""

    rows: tuple[Row, ...]  # the costliest first
    ran_on: str
    on_a_gpu: bool
    is_simulated: bool
    note: str = ""

    def chart(self) -> Any:
        """Return a matplotlib roofline of simulated kernels, or else a bar chart of times."""
        rows = self.rows[:_MAX_ROWS]
        # A kernel with no flops has no place on a roofline's logarithmic axes.
        if self.is_simulated and all(row.flops for row in rows):
            figure, (axes,) = new_figure(2)
            _draw_roofline(axes, rows)
            return figure
        figure, (axes,) = new_figure(0.65 + 0.25 * len(rows))
        if self.is_simulated:
            times = [row.min_seconds or 0 for row in rows]
            labels = [
                f"≥ {duration(row.min_seconds or 0)}, for {row.bytes:,} bytes" for row in rows
            ]
            meaning = f"at least, by the roofline of an {CARD.name}"
            margin = 0.5
        else:
            times = [row.cost for row in rows]
            labels = list(map(duration, times))
            meaning = "over all of its calls"
            margin = 0.14
        size, unit = unit_for(max(times, default=0))
        bars = axes.barh(range(len(rows)), [time / size for time in times], 0.6, color=BLUE)
        axes.bar_label(bars, labels, padding=4, color=INK)
        axes.set_yticks(range(len(rows)), [row.name[:40] for row in rows], parse_math=False)
        axes.set(xlabel=f"{unit}, {meaning}", ylim=(len(rows) - 0.4, -0.6), xmargin=margin)
        return figure

    def as_html(self) -> str:
        advice = [(row.name, slowdown) for row in self.rows for slowdown in row.slowdowns]
        room = max(1, _MAX_ADVICE - (len(self.rows) - 1) // 2)  # two rows take the place of one
        return render(
            "profile.html",
            table=_table(self, _MAX_ROWS),
            image=as_image(self.chart()),
            advice=advice[:room],
            named=len(self.rows) > 1,
        )

    def as_text(self) -> str:
        lines = (f"{row.name}: {slowdown}" for row in self.rows for slowdown in row.slowdowns)
        return "\n".join([_table(self, len(self.rows)).text(), *lines])


def profile(
    program: Program,
    target: Any = "cpu",
    inputs: Sequence[Any] | None = None,
    *,
    func: str | None = None,
) -> Profile:
    """Time each kernel of a program or a model, and explain what slows it down.

    On the simulator, counts and lower bounds take the place of times.

    Args:
        program: A program, a Relax model or a built kernel.
        target: The target to build the program for.
        inputs: The input arrays. By default they are random.
        func: The function to profile, if the module has several.

    Example:
        sch = mk.recipes.matmul(mk.ops.matmul(64, 64, 64), "sim")
        mk.profile(sch, "sim").rows[0].advice
    """
    kernel = program if isinstance(program, Kernel) else build(program, target, func=func)
    if kernel.backend.edit and kernel.backend.simulated:
        raise ValueError("The simulator cannot read edited code. Profile the program itself.")
    call = kernel.prepare(inputs_for(kernel, inputs))
    notes = [kernel.note]
    if kernel.backend.is_real_gpu:
        notes.append(f"The kernels ran on {kernel.backend.timed_on}.")
    if kernel.is_model and (outside := registered_calls(kernel.module)):
        notes.append(f"Calls to {listed(outside)} are left out.")
    rows = _model_rows(kernel, call) if kernel.is_model else _function_rows(kernel, call)
    return Profile(
        _ranked(_merged(rows)),
        kernel.ran_on,
        kernel.backend.is_gpu,
        kernel.backend.simulated,
        " ".join(filter(None, notes)),
    )


def _model_rows(model: Kernel, call: Call) -> list[Row]:
    """Run a model kernel by kernel, and return the rows of every call.

    Each kernel is profiled only once for each set of sizes.
    """
    known: dict[object, tuple[Kernel, list[Row]]] = {}
    rows: list[Row] = []

    def run_kernel(name: str, inner: Call, expected: Sequence[Array]) -> Sequence[Array]:
        with naming_function(name):
            require_declared(inner.params, [*inner.given, *expected])
            if (name, inner.sizes) not in known:
                # Its values only feed the timing of later kernels, so a GPU may skip the test.
                is_too_large = model.backend.is_real_gpu and limits.too_large_to_simulate(
                    inner.cost
                )
                sanitize = model.sanitize and not is_too_large
                kernel = Kernel(inner.module, "main", model.backend, sanitize, as_declared=True)
                found = _function_rows(kernel, inner)
                named = [replace(row, name=_row_name(name, row.name)) for row in found]
                known[name, inner.sizes] = kernel, named
            kernel, named = known[name, inner.sizes]
            rows.extend(named)
            return apply_in_place_updates(inner, kernel.run(inner).arrays)

    KernelByKernel(LegalizedModel(model.module, model.backend)).run(call, run_kernel)
    return rows


def _row_name(function: str, kernel: str) -> str:
    """Name a launch after its function: `softmax`, then `softmax_kernel_1`, and so on."""
    return function + kernel.removeprefix("main").removesuffix("_kernel")


def _ranked(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Sort rows with the costliest first."""
    return tuple(sorted(rows, key=lambda row: -row.cost))


def _merged(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield one row for each name, which sums its calls and keeps the costliest call's advice."""
    groups = defaultdict[str, list[Row]](list)
    for row in _ranked(rows):
        groups[row.name].append(row)
    for group in groups.values():
        row = _summed(group, "calls", "seconds", "flops", "bytes", "min_seconds")
        if row.simulated:
            counts = [each.simulated for each in group if each.simulated]
            row = replace(row, simulated=_summed(counts, "work", "bank_conflicts"))
        yield row


def _summed(records: Sequence[Any], *names: str) -> Any:
    """Return the first record, with each named field summed over all records unless it is None."""
    first = records[0]
    present = (name for name in names if getattr(first, name) is not None)
    return replace(
        first, **{name: sum(getattr(each, name) or 0 for each in records) for name in present}
    )


def _function_rows(kernel: Kernel, call: Call) -> list[Row]:
    """Profile one call. The simulator gives a row for each launch, and a device one row in all."""
    if kernel.backend.simulated:
        return _simulate(call)
    seconds = statistics.median(sample_timers({"": timer_of(kernel, call)}, repeats=3)[""])
    flops = count_flops(call.module)
    size = sum(array.nbytes for array in call.arrays())
    if not kernel.backend.is_gpu:
        return [_with_cpu_limit(Row(kernel.name, 1, seconds, flops, size, ""), call)]
    too_large = (
        kernel.backend.edit or not kernel.sanitize or limits.too_large_to_simulate(call.cost)
    )
    launches = () if too_large else _ranked(_simulate(call))
    if not launches:
        times = CARD.seconds(flops, size)
        return [Row(kernel.name, 1, seconds, flops, size, _limit(*times), min_seconds=max(times))]
    whole: Row = _summed(launches, "flops", "bytes", "min_seconds")
    return [replace(whole, name=kernel.name, seconds=seconds)]


def _limit(arithmetic_seconds: float, memory_seconds: float) -> str:
    return "arithmetic" if arithmetic_seconds > memory_seconds else "memory"


def _with_cpu_limit(row: Row, call: Call) -> Row:
    """Add a CPU row's limiting roof, and advice to vectorize if it is far below that roof."""
    machine = _peaks()
    kinds = {loop.kind for loop in read_nest(call.module, "main").loops.values()}
    times = row.flops / (machine.one_core * 1e9), row.bytes / (machine.bandwidth["memory"] * 1e9)
    row = replace(row, limit=_limit(*times))
    share = max(times) / row.cost
    if share > 0.25 or row.cost < 1e-5 or "vectorized" in kinds:
        return row
    cause = f"It reaches {share:.0%} of one core's limit, and none of its loops is vectorized."
    fix = "Make the innermost loop run along the last axis, and vectorize it."
    return replace(row, slowdowns=(Slowdown("scalar loops", cause, "", fix),))


def _simulate(call: Call) -> list[Row]:
    """Simulate a call, and return a row for each launch. Raises KernelError for any finding."""
    gpu = gpu_program(call.module)
    tallies = list[Tally]()

    def watch(_: int, shape: LaunchShape) -> Tally:
        tallies.append(Tally(shape))
        return tallies[-1]

    outcome = gpu.simulate(call.given, 0, watch)
    if outcome.findings:
        raise KernelError(outcome.findings)
    return [_simulated_row(gpu, *each) for each in zip(outcome.launches, tallies, strict=True)]


def _simulated_row(gpu: GpuProgram, launch: Launch, tally: Tally) -> Row:
    """Build the row for one simulated launch."""
    counted = Simulated(
        work=memory_work(tally),
        wasted_sectors=wasted_share(tally),
        bank_conflicts=sum(each.conflicts for each in launch.traffic),
        divergence=idle_share(tally),
        occupancy=CARD.occupancy(launch),
        theoretical_occupancy=CARD.theoretical_occupancy(launch),
        blocks=tally.shape.blocks,
        peak=CARD.tensor_flops if tally.tensor_flops else CARD.flops,
    )
    found = tuple(slowdowns(launch, tally, gpu))
    flops = tally.flops + tally.tensor_flops
    size = SECTOR_BYTES * sum(each.sectors for each in launch.traffic)
    times = CARD.seconds(tally.flops, size, tally.tensor_flops)
    return Row(launch.kernel, 1, None, flops, size, _limit(*times), found, counted, max(times))


def _cells(row: Row, total: float) -> list[str]:
    """Format a row for the table. `total` is the cost of all rows."""
    cells = [row.name, str(row.calls), f"{row.cost / total:.0%}" if total else "–"]
    if row.seconds:
        cells.append(duration(row.seconds))
    if row.min_seconds is not None:
        cells.append(f"≥ {duration(row.min_seconds)}")
    cells += [format_number(row.intensity), row.limit]
    counted = row.simulated
    if counted and not row.seconds:
        cells += [
            f"{counted.wasted_sectors:.0%}",
            f"{counted.bank_conflicts:,}",
            f"{counted.divergence:.0%}",
            percent(counted.occupancy),
        ]
    return cells


def _table(profile: Profile, count: int) -> Table:
    """Return the table of a profile's first `count` rows."""
    total = sum(row.cost for row in profile.rows)
    notes = [profile.note]
    if profile.is_simulated:
        title = f"Counts on the simulator, for an {CARD.name}"
        headings = [
            "",
            "calls",
            "share",
            "time bound",
            "intensity",
            "limit",
            "wasted sectors",
            "bank conflicts",
            "idle lanes",
            "occupancy",
        ]
        notes.append("These are not times, but counts with no caches. The bound is the roofline's.")
        notes.append("The share is of the work in memory.")
    else:
        title = f"Measured time on {profile.ran_on}"
        bound = ["time bound"] if profile.on_a_gpu else []
        headings = ["", "calls", "share", "time", *bound, "intensity", "limit"]
        if profile.on_a_gpu:
            notes.append(
                f"The bound, the limit and the advice are for an {CARD.name} with no caches, "
                "and are not measured."
            )
    notes.append(_intensity_note(profile))
    if profile.is_simulated and len(profile.rows) == 1:
        notes.append(_small_grid_note(profile.rows[0]))
    if len(profile.rows) > count:
        notes.append(f".rows has {len(profile.rows) - count} more.")
    cells = [_cells(row, total) for row in profile.rows[:count]]
    return Table(title, headings, cells, " ".join(filter(None, notes)))


def _intensity_note(profile: Profile) -> str:
    """Return the note that says which bytes the intensity counts."""
    simulated = [row.simulated is not None for row in profile.rows]
    if not any(simulated):
        return "Intensity is flops for each byte of a kernel's arrays."
    rest = "" if all(simulated) else ", or of its arrays if a kernel was too large to simulate"
    return f"Intensity is flops for each byte moved in global memory{rest}."


def _small_grid_note(row: Row) -> str:
    """Return a note if the grid is too small to reach the theoretical occupancy, or else ""."""
    counted = row.simulated
    if not counted or counted.occupancy >= counted.theoretical_occupancy:
        return ""
    return (
        f"The grid has only {plural(counted.blocks, 'block')}; "
        f"with enough, occupancy would be {percent(counted.theoretical_occupancy)}."
    )


def _draw_roofline(axes: Any, rows: Sequence[Row]) -> None:
    """Draw the card's roofs, and each kernel at the highest rate that its intensity allows."""
    intensities = np.geomspace(min([0.05, *(row.intensity / 2 for row in rows)]), 1000, 200)
    for peak in {CARD.flops, *(row.simulated.peak for row in rows if row.simulated)}:
        axes.loglog(intensities, np.minimum(intensities * CARD.bandwidth, peak) / 1e9, color=INK)
        name, side = ("float32", -12) if peak == CARD.flops else ("tensor cores", 4)
        label_point(axes, name, (intensities[-1], peak / 1e9), (0, side), ha="right", fontsize=9)
    axes.set_ymargin(0.14)
    for row, colour, marker in zip(rows, (ORANGE, BLUE) * 3, "oossDD", strict=False):
        most = min(row.intensity * CARD.bandwidth, row.simulated.peak if row.simulated else 0)
        axes.plot(row.intensity, most / 1e9, marker, color=colour, label=row.name[:24])
    axes.set(xlabel="flops for each byte moved in global memory", ylabel="GFLOP/s, at most")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    if rows:
        axes.legend(
            loc="lower right", facecolor="none", edgecolor=INK, labelcolor=INK, ncols=2, fontsize=9
        )
