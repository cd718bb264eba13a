"""Marks a class in parallel, and skips what an earlier run has already marked."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Protocol

import psutil

from mlckit.classroom.intake.roster import Files, Submission
from mlckit.classroom.runner.record import Answer, Record
from mlckit.classroom.runner.settings import Settings, digest
from mlckit.classroom.runner.submission import mark
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import unscored
from mlckit.worker.client import JobFailed, MachineFault

_RESTING_MB = 250  # a worker with TVM loaded


class Markers(Protocol):
    @property
    def capacity(self) -> int:
        """How many submissions to have in hand at once."""

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]: ...

    def close(self) -> None: ...


class Local:
    """Marks on this machine, in threads, since the work itself happens in worker processes."""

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
    bases = {source.id: digest(source.grading_files(), settings.digest()) for source in sources}
    running: dict[Future[Record], tuple[Submission, dict[str, Answer], dict[str, str]]] = {}

    def finished(until: int) -> Iterator[tuple[Submission, Record, bool]]:
        while len(running) > until:
            # On Windows, Ctrl-C does not end a wait.
            for future in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                work, kept, stamps = running.pop(future)
                try:
                    record = future.result()
                except Exception as error:  # a student's own faults are all in the record
                    record = _not_graded([s for s in sources if s.id in stamps], error)
                new = {n: replace(a, stamp=stamps[n]) for n, a in record.exercises.items()}
                yield work, replace(record, exercises=kept | new), True

    for work in submissions:
        try:
            files = work.read()
        except OSError as error:
            yield work, _not_graded(sources, error), True
            continue
        content = digest(files.contents, files.problems, files.ages)
        record = earlier(work) or Record({})
        stamps = {name: f"{content}-{basis}" for name, basis in bases.items()}
        stored = {name: answer.stamp for name, answer in record.exercises.items()}
        stale = [source for source in sources if stored.get(source.id) != stamps[source.id]]
        if not stale:
            yield work, record, False
            continue
        job = markers.submit(files, stale)
        running[job] = work, record.exercises, {s.id: stamps[s.id] for s in stale}
        yield from finished(until=markers.capacity)
    yield from finished(until=0)


def _not_graded(sources: Sequence[Source], error: Exception) -> Record:
    cause = str(error).strip().rpartition("\n")[2][:300]
    blanks = {s.id: Answer(unscored(s, "not graded", "The grader failed.")) for s in sources}
    if not isinstance(error, JobFailed | MachineFault):
        cause = f"{type(error).__name__}: {cause}"
    return Record(blanks, f"Not graded, through a fault of the grader or its machine. {cause}")
