"""Marks a class in parallel, and skips what an earlier run has already marked."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Protocol

import psutil

from mlckit.classroom.intake.roster import Submission
from mlckit.classroom.marking.settings import Settings, digest
from mlckit.classroom.marking.submission import Answer, Files, Record, mark
from mlckit.grading.catalogue import Source
from mlckit.grading.rubric import missing

_RESTING_MB = 250  # a worker with TVM loaded


class Markers(Protocol):
    @property
    def capacity(self) -> int:
        """How many submissions to have in hand at once."""

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]: ...

    def close(self) -> None: ...


class Local:
    """Threads suffice: the work happens in their worker processes."""

    def __init__(self, settings: Settings, jobs: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        fit = psutil.virtual_memory().available // 2**20 // (settings.memory_mb + _RESTING_MB)
        self.capacity = jobs or max(1, min(cores or 1, fit))
        self._settings, self._threads = settings, ThreadPoolExecutor(self.capacity)

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]:
        return self._threads.submit(mark, files, sources, self._settings)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def mark_class(
    submissions: Sequence[Submission],
    sources: Sequence[Source],
    settings: Settings,
    markers: Markers,
    earlier: Callable[[Submission], Record | None],
) -> Iterator[tuple[Submission, Record, bool]]:
    """Each submission as it is done, with its record, and whether any of that is new."""
    bases = {s.id: digest(s.grading_files(), settings.digest()) for s in sources}
    running: dict[Future[Record], tuple[Submission, Record, dict[str, str]]] = {}

    def finished(until: int) -> Iterator[tuple[Submission, Record, bool]]:
        while len(running) > until:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                work, kept, stamps = running.pop(future)
                try:
                    record = future.result()
                except Exception as error:  # with no stamp, the next run tries it again
                    record, stamps = _unmarked(sources, stamps, error), {}
                for name, stamp in stamps.items():
                    record["exercises"][name]["stamp"] = stamp
                yield work, record | {"exercises": kept | record["exercises"]}, True

    for work in submissions:
        files = Files(*work.read(), work.ages)
        content = digest(files.contents, files.problems, files.ages)
        record = earlier(work) or {"exercises": {}}
        stamps = {name: f"{content}-{basis}" for name, basis in bases.items()}
        stale = [
            s for s in sources if record["exercises"].get(s.id, {}).get("stamp") != stamps[s.id]
        ]
        if not stale:
            yield work, record, False
            continue
        job = markers.submit(files, stale)
        running[job] = work, record["exercises"], {s.id: stamps[s.id] for s in stale}
        yield from finished(until=markers.capacity)
    yield from finished(until=0)


def _unmarked(sources: Sequence[Source], ids: dict[str, str], error: Exception) -> Record:
    cause = str(error).strip().rpartition("\n")[2][:300]
    blanks = {s.id: Answer(missing(s, "Not graded.")) for s in sources if s.id in ids}
    return {
        "problem": f"The grader failed, and will try again. {type(error).__name__}: {cause}",
        "unmarked": True,
        "notes": [],
        "exercises": {name: asdict(answer) for name, answer in blanks.items()},
    }
