"""Reads the loops and graphs of a student's saved module. Only a worker may load one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlckit.ir import program as programs
from mlckit.ir.graph import read_model
from mlckit.ir.stores import read_lowered
from mlckit.records.graph import Model
from mlckit.records.params import Array
from mlckit.records.stores import Lowered
from mlckit.worker.client import Stopped, Worker


@dataclass(frozen=True)
class LoweringRequest:
    saved: str
    func: str
    inputs: Sequence[Array]  # whose shapes give the symbolic sizes their values


def structure_of(saved: str, worker: Worker, timeout: float) -> Model | None:
    """Read a saved module's nests and graphs in the worker. None if it cannot be read."""
    try:
        (model,) = worker.run(read_structure, saved, timeout)
    except Stopped:
        return None
    return model


def read_structure(saved: str) -> Iterator[Model]:
    yield read_model(programs.load(saved), with_script=False)


def lowered_form(request: LoweringRequest, worker: Worker, timeout: float) -> Lowered:
    """Lower one of a saved module's functions in the worker. Raises LookupError if that fails."""
    try:
        (lowered,) = worker.run(read_lowered_form, request, timeout)
    except Stopped as stop:
        raise LookupError(f"{request.func} could not be lowered for the CPU.") from stop
    return lowered


def read_lowered_form(request: LoweringRequest) -> Iterator[Lowered]:
    module = programs.isolate(programs.load(request.saved), request.func)
    yield read_lowered(module, request.inputs)
