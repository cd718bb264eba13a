"""Simulates a student's GPU program once more, for the counts that only requirements need."""

from collections.abc import Iterator, Sequence

from mlckit.backends import limits, resolve
from mlckit.backends.base import Call
from mlckit.backends.gpu.program import gpu_program
from mlckit.backends.jobs import RunRequest
from mlckit.ir import program as programs
from mlckit.records.launches import Activity
from mlckit.records.params import Array
from mlckit.simulator.activity import ActivityCounter
from mlckit.simulator.threads import Shape
from mlckit.worker.client import Stopped, Worker

_TIMEOUT_SECONDS = 4 * limits.TIMEOUT_SECONDS  # counting slows a run that has already ended in time


def activity_of(saved: str, inputs: Sequence[Array], worker: Worker) -> tuple[Activity, ...]:
    """The activity of each launch of a function that has passed a check, or none if it stops."""
    request = RunRequest(saved, resolve("sim"), inputs)
    try:
        return tuple(worker.run(count_activity, request, _TIMEOUT_SECONDS))
    except Stopped:
        return ()


def count_activity(request: RunRequest) -> Iterator[Activity]:
    call = Call.of(programs.load(request.saved), request.inputs)
    counters: list[ActivityCounter] = []

    def watcher(number: int, shape: Shape) -> ActivityCounter:
        counters.append(ActivityCounter(shape))
        return counters[-1]

    gpu_program(call.module).simulate(call.given, len(call.given), watcher)
    for counter in counters:
        yield counter.result()
