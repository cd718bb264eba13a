"""Times several things fairly: warmed up, in turns, and long enough for the clock to see."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlckit.display import Displayed, chart
from mlckit.runtime import pools

Timer = Callable[[int], float]  # a number of calls -> the seconds that they took

_SAMPLE_SECONDS = 0.01
_WAKING_SECONDS = 0.03  # for a pool's threads, the caches and the clock rate
_BUDGET_SECONDS = 3.0  # for one entry, after which three samples will do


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
class Timings(Displayed):
    """The outcome of `mk.bench`. Index it by label."""

    timings: tuple[Timing, ...]
    ran_on: str

    def __getitem__(self, label: str) -> Timing:
        return {timing.label: timing for timing in self.timings}[label]

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)

    def chart(self) -> Any:
        """The bar chart, as a matplotlib Figure."""
        return chart(self)


def python_timer(call: Callable[[], object]) -> Timer:
    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    return seconds


def from_rest(timer: Timer) -> Timer:
    """For entries with different thread pools: none spins during another's turn, or starts cold."""
    once = 0.0

    def seconds(calls: int) -> float:
        nonlocal once
        pools.wait_until_idle()
        awake = time.perf_counter() + _WAKING_SECONDS
        while once < _BUDGET_SECONDS / 10 and time.perf_counter() < awake:
            once = timer(1)
        return timer(calls)

    return seconds


def measure(timers: Mapping[str, Timer], repeats: int) -> dict[str, tuple[float, ...]]:
    """Entries take turns, so that a change in the machine's load falls on all of them."""
    calls, wanted = {}, {}
    for label, timer in timers.items():
        once = timer(1)  # the warm-up
        if once < _SAMPLE_SECONDS:
            once = max(timer(3) / 3, 1e-8)
        calls[label] = math.ceil(_SAMPLE_SECONDS / once)
        wanted[label] = min(repeats, max(3, int(_BUDGET_SECONDS / once)))
    samples: dict[str, list[float]] = {label: [] for label in timers}
    with pools.kept_apart():  # after the warm-up, which starts the threads
        for turn in range(repeats):
            for label, timer in timers.items():
                if turn < wanted[label]:
                    samples[label].append(max(timer(calls[label]) / calls[label], 1e-12))
    return {label: tuple(values) for label, values in samples.items()}
