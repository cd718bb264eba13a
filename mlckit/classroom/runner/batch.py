"""Grades a class in parallel, reusing the stored grades that are still valid.

Each stored answer has a stamp: a digest of the student's files, the exercise, the settings and the
kit. An exercise is graded again only if its stamp has changed.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from mlckit.classroom.intake.roster import Files, Submission
from mlckit.classroom.runner.settings import Answer, Record, Settings, digest, kit_digest
from mlckit.classroom.runner.submission import mark
from mlckit.core.worker import JobFailed, MachineError
from mlckit.files import how_to_install, write_atomically
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import unscored

_IDLE_WORKER_MB = 250  # a worker with TVM loaded

CONNECT_SECONDS = 10
WORKER_SECONDS = 60

_files_of = cache(Source.grading_files)
_source = cache(Source)  # so that each exercise is loaded once
_unpacking = threading.Lock()


class LocalExecutor:
    """Grades on this machine. Threads suffice, since the work runs in worker processes."""

    def __init__(self, settings: Settings, jobs: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        fit = psutil.virtual_memory().available // 2**20 // (settings.memory_mb + _IDLE_WORKER_MB)
        self.capacity = jobs or max(1, min(cores or 1, fit))
        self._settings = settings
        self._threads = ThreadPoolExecutor(self.capacity)

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]:
        return self._threads.submit(mark, files, sources, self._settings)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class DaskExecutor:
    """Grades on Dask workers. Each job carries its files, so no shared disk is needed."""

    def __init__(self, settings: Settings, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError(f"--scheduler needs Dask. {how_to_install('cluster')}") from error
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"No Dask scheduler answers at {address}: {error}") from error
        self._settings = settings
        try:
            self._require_workers(address)
        except ValueError:
            self.close()
            raise
        self._executor: futures.Executor = self._client.get_executor(pure=False)

    def _require_workers(self, address: str) -> None:
        """Raise ValueError unless the workers have this kit, and can isolate students' code."""
        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
            kits = self._client.run(kit_digest)
        except Exception as error:  # a worker can fail to import the kit in any way
            raise ValueError(
                f"{address} has no worker ready. Install the kit with its cluster extra on each "
                f"machine, and start `dask worker {address}`.\n{type(error).__name__}: {error}"
            ) from error
        if others := [worker for worker, kit in kits.items() if kit != kit_digest()]:
            raise ValueError(f"These workers have another version of mlckit: {', '.join(others)}")
        try:
            self._client.run(self._settings.require_isolation)
        except ValueError as error:
            raise ValueError(f"A worker of {address} refuses. {error}") from error

    @property
    def capacity(self) -> int:
        return 2 * max(1, sum(map(int, self._client.nthreads().values())))

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]:
        packed = {f"{s.chapter}/{s.id}": _files_of(s) for s in sources}
        return self._executor.submit(grade_on_worker, files, packed, self._settings, kit_digest())

    def close(self) -> None:
        self._client.close()


# An executor's `capacity` is the number of submissions that it should be given at once.
Executor = LocalExecutor | DaskExecutor


def grade_submissions(
    submissions: Sequence[Submission],
    sources: Sequence[Source],
    settings: Settings,
    executor: Executor,
    earlier: Callable[[str, str], Record],
) -> Iterator[tuple[Submission, Record, bool]]:
    """Yield each submission as it finishes, with its record and whether any of that is new."""
    bases = {source.id: digest(source.grading_files(), settings.digest()) for source in sources}
    running: dict[Future[Record], tuple[Submission, Record, list[Source], str]] = {}

    def finished(until: int) -> Iterator[tuple[Submission, Record, bool]]:
        """Yield finished submissions until at most `until` are still running."""
        while len(running) > until:
            # On Windows, Ctrl-C does not end a wait.
            for future in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                work, kept, stale, content = running.pop(future)
                try:
                    record = future.result()
                except Exception as error:  # the grader failed: a student's errors never raise
                    record = _not_graded(stale, error)
                new = {
                    name: replace(answer, stamp=f"{content}-{bases[name]}")
                    for name, answer in record.exercises.items()
                }
                yield work, replace(record, exercises=kept.exercises | new), True

    for work in submissions:
        try:
            files = work.read()
        except OSError as error:
            yield work, _not_graded(sources, error), True
            continue
        content = digest(files.contents, files.problems, files.ages)
        record = earlier(work.student, work.id)
        stored = {name: answer.stamp for name, answer in record.exercises.items()}
        stale = [s for s in sources if stored.get(s.id) != f"{content}-{bases[s.id]}"]
        if not stale:
            yield work, record, False
            continue
        running[executor.submit(files, stale)] = work, record, stale, content
        yield from finished(until=executor.capacity)
    yield from finished(until=0)


def grade_on_worker(
    files: Files, exercises: dict[str, dict[str, bytes]], settings: Settings, kit: str
) -> Record:
    """Unpack the exercises, given by "chapter/id", on a Dask worker, and grade one submission."""
    if kit != kit_digest():
        raise RuntimeError("A worker has another version of mlckit.")
    settings.require_isolation()  # this worker may have joined after the run began
    sources = []
    with _unpacking:
        root = _exercise_folder().name
        for name, contents in exercises.items():
            folder = Path(root, digest(contents), name)
            if not folder.exists():
                for file, data in contents.items():
                    write_atomically(folder / file, data)
            sources.append(_source(folder))
    return mark(files, sources, replace(settings, secret=(root,)))


def _not_graded(sources: Sequence[Source], error: Exception) -> Record:
    """Return a record that marks these exercises as not graded, because the grader failed."""
    cause = str(error).strip().rpartition("\n")[2][:300]
    blanks = {s.id: Answer(unscored(s, "not graded", "The grader failed.")) for s in sources}
    if not isinstance(error, JobFailed | MachineError):
        cause = f"{type(error).__name__}: {cause}"
    return Record(blanks, f"Not graded, because the grader or its machine failed. {cause}")


@cache
def _exercise_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mlckit-exercises-")
