"""Reads the loop nest of someone else's saved module. Only the worker may load one."""

from collections.abc import Iterator
from typing import Any

from mlckit.ir import program as programs
from mlckit.ir.changes import found_families
from mlckit.ir.nest import read_nest
from mlckit.ir.records import Nest
from mlckit.runtime import worker


def nest_of(saved: str, timeout: float) -> Nest | None:
    try:
        (rows,) = worker.stream(read_rows, timeout, saved=saved)
    except (worker.Crashed, worker.TimedOut, worker.JobFailed):
        return None
    return Nest.from_data("main", rows)


def read_rows(saved: str) -> Iterator[list[Any]]:
    yield found_families(read_nest(programs.load(saved), "main")).as_data()
