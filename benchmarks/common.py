import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    ours: float
    peer_name: str
    peer: float
    unit: str
    goal: str
    ratio: float | None = None  # where it is taken turn by turn, and not from the two figures
    our_share: float | None = None  # of the processor's peak
    peer_share: float | None = None


def side_by_side(*calls: Callable[[], object], repeats: int = 9) -> list[float]:
    """Each call's median seconds. They are warmed up once, and then take turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in samples]
