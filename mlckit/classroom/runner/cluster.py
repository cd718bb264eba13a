"""Marks on Dask workers. Each job carries its files, so the machines share no disk."""

import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from pathlib import Path

from mlckit.classroom.intake.roster import Files
from mlckit.classroom.runner.record import Record
from mlckit.classroom.runner.settings import Settings, digest, kit_digest
from mlckit.classroom.runner.submission import mark
from mlckit.files import how_to_install, write_atomically
from mlckit.grading.catalogue import Source

CONNECT_SECONDS = 10
WORKER_SECONDS = 60

Packed = dict[str, dict[str, bytes]]  # "chapter/id" -> the exercise's files


class Cluster:
    def __init__(self, settings: Settings, address: str) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError(f"--scheduler needs Dask. {how_to_install('cluster')}") from error
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"No Dask scheduler answers at {address}: {error}") from error
        try:
            self._client.wait_for_workers(1, timeout=WORKER_SECONDS)
            kits = self._client.run(kit_digest)
        except Exception as error:  # a worker can fail to import the kit in any way
            self._client.close()
            raise ValueError(
                f"{address} has no worker ready. Install the kit with its cluster extra on each "
                "machine, "
                f"and start `dask worker {address}`.\n{type(error).__name__}: {error}"
            ) from error
        if others := [worker for worker, kit in kits.items() if kit != kit_digest()]:
            self._client.close()
            raise ValueError(f"These workers have another version of mlckit: {', '.join(others)}")
        try:
            self._client.run(settings.require_isolation)
        except ValueError as error:
            self._client.close()
            raise ValueError(f"A worker of {address} refuses. {error}") from error
        self._settings = settings
        self._executor = self._client.get_executor(pure=False)

    @property
    def capacity(self) -> int:
        return 2 * max(1, sum(map(int, self._client.nthreads().values())))

    def submit(self, files: Files, sources: Sequence[Source]) -> Future[Record]:
        packed = {f"{s.chapter}/{s.id}": _files_of(s) for s in sources}
        arguments = files, packed, self._settings, kit_digest()
        job: Future[Record] = self._executor.submit(mark_here, *arguments)
        return job

    def close(self) -> None:
        self._client.close()


_files_of = cache(Source.grading_files)
_source = cache(Source)  # so that each exercise is loaded once
_unpacking = threading.Lock()


@cache
def _exercise_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mlckit-exercises-")


def mark_here(files: Files, exercises: Packed, settings: Settings, kit: str) -> Record:
    """Unpack the exercises on a Dask worker, and mark one submission there."""
    if kit != kit_digest():
        raise RuntimeError("A worker has another version of mlckit.")
    settings.require_isolation()  # this worker may have joined after the run began
    sources = []
    with _unpacking:
        root = _exercise_folder().name
        for name, contents in exercises.items():
            folder = Path(root, digest(contents), name)
            for file, data in () if folder.exists() else contents.items():
                write_atomically(folder / file, data)
            sources.append(_source(folder))
    return mark(files, sources, replace(settings, secret=(root,)))
