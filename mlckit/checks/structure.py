"""Reads the structure of someone else's saved module. Only the worker may load one."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mlckit.ir import program as programs
from mlckit.ir.graph import Graph, Model, read_model
from mlckit.ir.records import Nest
from mlckit.runtime import worker


def structure_of(saved: str, timeout: float) -> dict[str, Any] | None:
    """Its `graphs` and `nests` by function, in JSON's types. `as_model` makes records of them."""
    try:
        (structure,) = worker.stream(read_structure, timeout, saved=saved)
    except (worker.Crashed, worker.TimedOut, worker.JobFailed):
        return None
    return dict(structure)


def as_model(structure: dict[str, Any]) -> Model:
    return Model(
        {name: Graph.from_dict(graph) for name, graph in structure["graphs"].items()},
        {name: Nest.from_data(name, rows) for name, rows in structure["nests"].items()},
    )


def read_structure(saved: str) -> Iterator[dict[str, Any]]:
    model = read_model(programs.load(saved), with_script=False)
    yield {
        "graphs": {name: asdict(graph) for name, graph in model.graphs.items()},
        "nests": {name: nest.as_data() for name, nest in model.nests.items()},
    }
