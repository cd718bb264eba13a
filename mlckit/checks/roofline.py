"""`mk.roofline`: measured programs, under the measured limits of this machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlckit.checks.bench import bench
from mlckit.checks.build import build
from mlckit.checks.kernel import Kernel
from mlckit.display import Displayed, chart
from mlckit.ir.cost import read_cost
from mlckit.ir.models import graph_names
from mlckit.ir.program import is_program
from mlckit.ir.steps import listing
from mlckit.ir.traffic import moved_bytes
from mlckit.runtime.peaks import Peaks, peaks
from mlckit.runtime.timing import Timing, Timings


@dataclass(frozen=True)
class Point:
    label: str
    seconds: float
    gflops: float
    intensity: float | None  # flops for each byte loaded or stored; None where it is not known
    parallel: bool


@dataclass(frozen=True, repr=False)
class Roofline(Displayed):
    """Index it by label."""

    peaks: Peaks
    points: tuple[Point, ...] = ()

    def __getitem__(self, label: str) -> Point:
        return {point.label: point for point in self.points}[label]

    def add(
        self,
        entries: Mapping[str, Any],
        *,
        inputs: Sequence[Any] | None = None,
        flops: float | None = None,
    ) -> "Roofline":
        """A roofline with these timed too, as by `mk.bench`. A label used again is replaced."""
        if not isinstance(entries, Mapping) or not entries:
            raise TypeError('A roofline takes a dict of things to time: {"plain": program}.')
        built = {str(name): build(e) if is_program(e) else e for name, e in entries.items()}
        for label, entry in built.items():
            if isinstance(entry, Kernel) and entry.ran_on != "cpu":
                raise ValueError(f"The roofline is the CPU's, but {label!r} is on {entry.ran_on}.")
        timings = bench(built, inputs=inputs, flops=flops, repeats=5)
        assert isinstance(timings, Timings)
        points = {point.label: point for point in self.points}
        points |= {timing.label: _point(timing, built[timing.label]) for timing in timings}
        return replace(self, points=tuple(points.values()))

    def chart(self) -> Any:
        """The picture, as a matplotlib Figure."""
        return chart(self)


def roofline(
    entries: Mapping[str, Any] | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    flops: float | None = None,
) -> Roofline:
    """This CPU's peak and bandwidths, measured once, with `entries` timed under them."""
    empty = Roofline(peaks())
    return empty if entries is None else empty.add(entries, inputs=inputs, flops=flops)


def _point(timing: Timing, entry: object) -> Point:
    if not timing.gflops:
        raise ValueError(f"{timing.label!r} does no float arithmetic that is known. Pass flops=.")
    if not isinstance(entry, Kernel) or graph_names(entry.module):
        return Point(timing.label, timing.median, timing.gflops, None, parallel=True)
    (nest,) = listing(entry.module, None).nests
    moved = moved_bytes(nest)
    return Point(
        timing.label,
        timing.median,
        timing.gflops,
        (moved and read_cost(entry.module).flops / moved) or None,
        any(loop.kind == "parallel" and loop.extent != 1 for loop in nest.loops.values()),
    )
