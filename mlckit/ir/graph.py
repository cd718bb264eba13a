"""A Relax function as frozen records: one node for each input, constant and binding."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import tvm
from tvm import relax

from mlckit.display import Displayed
from mlckit.ir.changes import found_families
from mlckit.ir.models import callee_of, graph_names, shape_of
from mlckit.ir.nest import read_nest
from mlckit.ir.nodes import Node, find, key, op_name
from mlckit.ir.program import Module, describe, function_names
from mlckit.ir.records import Nest
from mlckit.ir.steps import script_of

Kind = Literal["input", "constant", "operator", "kernel", "library", "function", "other"]
_CALLS = ("operator", "kernel", "library", "function")


@dataclass(frozen=True)
class Value:
    name: str
    kind: Kind
    op: str  # "matmul", "nn.relu", or the name of the function called
    type: str
    inputs: tuple[str, ...] = ()  # the names of other values
    in_dataflow: bool = False


@dataclass(frozen=True)
class Graph:
    name: str
    values: tuple[Value, ...]  # in the order in which they are computed
    results: tuple[str, ...]

    @property
    def calls(self) -> list[Value]:
        return [value for value in self.values if value.kind in _CALLS]

    @property
    def ops(self) -> list[str]:
        return [call.op for call in self.calls]

    def __getitem__(self, name: str) -> Value:
        return {value.name: value for value in self.values}[name]

    def users(self, value: Value) -> list[Value]:
        return [other for other in self.values if value.name in other.inputs]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Graph":
        values = (Value(**value | {"inputs": tuple(value["inputs"])}) for value in data["values"])
        return cls(data["name"], tuple(values), tuple(data["results"]))


@dataclass(frozen=True, repr=False)
class Model(Displayed):
    """What `mk.show` gives for a module with Relax in it. The first graph is its entry."""

    graphs: dict[str, Graph]
    nests: dict[str, Nest]
    script: str = ""

    @property
    def graph(self) -> Graph:
        return next(iter(self.graphs.values()))


def read_model(module: Module, entry: str = "main", with_script: bool = True) -> Model:
    names = sorted(graph_names(module), key=lambda name: name != entry)
    graphs = {name: _Reader(module).read(name) for name in names}
    nests = {name: found_families(read_nest(module, name)) for name in function_names(module)}
    return Model(graphs, nests, script_of(module) if with_script else "")


def type_text(kind: Node) -> str:
    if isinstance(kind, relax.TupleType):
        return f"({', '.join(map(type_text, kind.fields))})"
    return describe(kind.dtype, shape_of(kind)) if isinstance(kind, relax.TensorType) else str(kind)


class _Reader:
    def __init__(self, module: Module) -> None:
        self.module, self.values = module, list[Value]()
        self.names: dict[int, str] = {}
        self.taken: Counter[str] = Counter()

    def read(self, name: str) -> Graph:
        func = self.module[name]
        for var in func.params:
            self.add(var, "input", "")
        for block in getattr(func.body, "blocks", ()):
            for binding in block.bindings:
                if key(binding.value) in self.names:  # another name for the same value
                    self.names[key(binding.var)] = self.names[key(binding.value)]
                    continue
                inputs, inside = (
                    self.operands(binding.value),
                    isinstance(block, relax.DataflowBlock),
                )
                self.add(binding.var, *self.operation(binding.value), inputs, inside)
        results = self.operands(getattr(func.body, "body", func.body))
        return Graph(name, tuple(self.values), results)

    def add(
        self, node: Node, kind: Kind, op: str, inputs: tuple[str, ...] = (), inside: bool = False
    ) -> str:
        name = str(getattr(node, "name", "constant"))
        self.taken[name] += 1
        name += f" {self.taken[name]}" * (self.taken[name] > 1)
        self.names[key(node)] = name
        self.values.append(Value(name, kind, op, type_text(node.ty), inputs, inside))
        return name

    def operands(self, expr: Node) -> tuple[str, ...]:
        if key(expr) in self.names:
            return (self.names[key(expr)],)
        if isinstance(expr, tvm.ir.GenericConst):
            is_tensor = isinstance(expr.ty, relax.TensorType)
            return (self.add(expr, "constant", ""),) if is_tensor else ()
        parts = getattr(expr, "args", None) or getattr(expr, "fields", None)
        if parts is None:
            parts = {key(v): v for v in find(expr, tvm.ir.Var) if key(v) in self.names}.values()
        return tuple(name for part in parts for name in self.operands(part))

    def operation(self, expr: Node) -> tuple[Kind, str]:
        if isinstance(expr, relax.TupleGetItem):
            return "other", f"item {expr.index}"
        if isinstance(expr, relax.If):
            branches = (find(side, tvm.ir.Call) for side in (expr.true_branch, expr.false_branch))
            then, otherwise = (", ".join(self.operation(c)[1] for c in calls) for calls in branches)
            return "other", f"if: {then or '–'} | else: {otherwise or '–'}"
        if not isinstance(expr, tvm.ir.Call):
            return "other", "constant" if isinstance(expr, tvm.ir.GenericConst) else type(
                expr
            ).__name__.lower()
        if kernel := callee_of(expr, self.module):
            return "kernel", kernel
        packed = (part for part in (expr.op, *expr.args) if isinstance(part, relax.ExternFunc))
        if library := next(packed, None):
            return "library", str(library.global_symbol)
        if isinstance(expr.op, tvm.ir.Op):
            return "operator", op_name(expr)
        return "kernel" if op_name(expr) in function_names(self.module) else "function", op_name(
            expr
        )
