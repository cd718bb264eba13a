"""Reads a TensorIR function into a `Nest`.

A row keeps its id from one schedule step to the next, which is how the stepper tells what moved. A
loop's id comes from its variable, and a block's from its name. `LoopRef` and `BlockRef` name rows
in the same way.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.kernels import is_tirx
from mlckit.ir.nodes import (
    Node,
    children,
    constant,
    find,
    key,
    launches_as_loops,
    loads,
    stores_in,
    variables,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module
from mlckit.ir.records import Axis, AxisKind, Block, Buffer, Loop, LoopKind, Nest, Row, Statement
from mlckit.ir.signature import shape_of, written_buffers

LOOP_KINDS: dict[int, LoopKind] = {
    tirx.ForKind.SERIAL: "serial",
    tirx.ForKind.PARALLEL: "parallel",
    tirx.ForKind.VECTORIZED: "vectorized",
    tirx.ForKind.UNROLLED: "unrolled",
    tirx.ForKind.THREAD_BINDING: "thread",
}
AXIS_KINDS: dict[int, AxisKind] = {
    tirx.IterVar.DataPar: "spatial",
    tirx.IterVar.CommReduce: "reduce",
    tirx.IterVar.Ordered: "scan",
}


def read_nest(module: Module, name: str) -> Nest:
    """Return the loop nest of the module's function `name`."""
    return Nest(name, NestReader().read(module[name]), is_tirx(module[name]))


def loop_id(loop: Node) -> str:
    """Return a loop's row id."""
    # A loop's variable is the same object for as long as a schedule keeps the loop.
    return f"loop {key(loop.loop_var)}"


def _is_copy(block: Node) -> bool:
    stores = stores_in(block)
    return len(stores) == 1 and isinstance(stores[0].value, tvm.ir.TensorLoad)


class NestReader:
    """Walks one function in program order, and appends a row for each line."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.print = Printer()
        self.seen: Counter[str] = Counter()
        self.around: tuple[str, ...] = ()
        self.families: dict[str, int] = {}  # by loop name, so that every `i` gets one colour
        self.owner = ""  # the enclosing block
        self.strides: dict[int, dict[str, int]] = {}  # variable -> loop -> its step in the variable
        self.indexes: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)

    def read(self, func: Node) -> tuple[Row, ...]:
        written = written_buffers(func)
        if is_tirx(func):
            self.print.scalars = nodes.scalar_variables(func.body)
        for param in func.params:
            if tirx.is_buffer_var(param):
                self.buffer(param, 0, "output" if key(param) in written else "input")
            else:
                self.line(f"{self.print.define(param)}: {param.ty}", 0)
        body = func.body
        if find(body, tirx.AttrStmt):
            body = launches_as_loops(body)
        if isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars:
            for annotation in self.annotations(body.block):
                self.line(f"# {annotation}", 0)
            self.block_body(body.block, 0)
        else:
            self.statement(body, 0)
        return tuple(
            replace(row, indexes=frozenset(self.indexes[row.id])) if isinstance(row, Loop) else row
            for row in self.rows
        )

    def add(self, record: type[Row], identity: str, depth: int, **fields: Any) -> str:
        """Append a row, and return its id, which gets a number if it is already taken."""
        self.seen[identity] += 1
        if self.seen[identity] > 1:
            identity += f" #{self.seen[identity]}"
        self.rows.append(record(id=identity, depth=depth, around=self.around, **fields))
        return identity

    def line(self, text: str, depth: int, slot: str = "line", node: int = 0) -> None:
        self.add(Statement, f"{self.owner} {slot}", depth, text=text, node=node)

    def buffer(self, buffer: Node, depth: int, role: str = "scratch") -> None:
        name = self.print.define(buffer)
        layout = {"shape": shape_of(buffer), "dtype": str(buffer.dtype), "scope": buffer.scope()}
        self.add(Buffer, f"buffer {name}", depth, name=name, role=role, **layout)

    def annotations(self, node: Node) -> tuple[str, ...]:
        return tuple(sorted(f"{name}={value}" for name, value in node.annotations.items()))

    def size(self, expr: Node) -> int | str:
        return self.print(expr) if constant(expr) is None else int(expr)

    def stride_of(self, expr: Node) -> dict[str, int]:
        """Return how far `expr` moves in one iteration of each loop that it depends on.

        If the expression is not linear, the loops are right but the distances are not.
        """
        if isinstance(expr, tirx.Var):
            return self.strides.get(key(expr), {})
        if isinstance(expr, tirx.Add):
            return self.stride_of(expr.a) | self.stride_of(expr.b)
        if isinstance(expr, tirx.Mul) and (factor := constant(expr.b)):
            return {loop: step * factor for loop, step in self.stride_of(expr.a).items()}
        if isinstance(expr, tirx.IntImm):
            return {}
        return {loop: 1 for var in variables(expr) for loop in self.strides.get(var, ())}

    def statement(self, stmt: Node, depth: int, slot: str = "line") -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for child in stmt.seq:
                self.statement(child, depth, slot)
        elif isinstance(stmt, tirx.For):
            self.loop(stmt, depth)
        elif isinstance(stmt, s_tir.SBlockRealize):
            self.block(stmt, depth)
        elif isinstance(stmt, tirx.AllocBuffer | tirx.DeclBuffer):
            if key(stmt.buffer) not in self.print.scalars:
                self.buffer(stmt.buffer, depth)
        else:
            self.line(self.print.header(stmt), depth, slot, key(stmt))
            if isinstance(stmt, tirx.Bind):
                self.strides[key(stmt.var)] = self.stride_of(stmt.value)
            if isinstance(stmt, tirx.BufferStore):
                self.note_indexes(stmt)
            for position, child in enumerate(children(stmt)):
                if position:
                    self.line("else:", depth, slot)
                self.statement(child, depth + 1, slot)

    def note_indexes(self, store: Node) -> None:
        """Record which dimensions of which buffers each loop indexes in this store."""
        accesses = [(load.source, load.indices) for load in loads(store.value)]
        for buffer, indices in [(store.buffer, store.indices), *accesses]:
            name = self.print(buffer)
            for dimension, index in enumerate(indices):
                for loop in self.stride_of(index):
                    self.indexes[loop].add((name, dimension))

    def loop(self, loop: Node, depth: int) -> None:
        outer = self.around
        with self.print.scope():
            name = self.print.define(loop.loop_var)
            identity = self.add(
                Loop,
                loop_id(loop),
                depth,
                name=name,
                extent=self.size(loop.extent),
                bounds=self.print.join(nodes.range_of(loop)),
                kind=LOOP_KINDS[loop.kind],
                thread=None if loop.thread_binding is None else str(loop.thread_binding.thread_tag),
                annotations=self.annotations(loop),
                indexes=frozenset(),
                families=(self.families.setdefault(name, len(self.families)),),
            )
            self.strides[key(loop.loop_var)] = {identity: 1}
            self.around = (*outer, identity)
            self.statement(loop.body, depth + 1)
        self.around = outer

    def block(self, realize: Node, depth: int) -> None:
        block = realize.block
        outer = self.owner
        self.owner = self.add(
            Block,
            f"block {block.name_hint}",
            depth,
            name=str(block.name_hint),
            annotations=self.annotations(block),
            reads=tuple(self.print(region.source) for region in block.reads),
            writes=tuple(self.print(region.source) for region in block.writes),
            has_init=block.init is not None,
            is_copy=_is_copy(block),
        )
        with self.print.scope():
            for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
                strides = self.strides[key(axis.var)] = self.stride_of(value)
                order = [loop for loop in self.around if loop in strides]
                self.add(
                    Axis,
                    f"{self.owner} axis {axis.var.name}",
                    depth + 1,
                    block=self.owner,
                    binding=self.print(value),
                    name=self.print.define(axis.var),
                    kind=AXIS_KINDS.get(axis.iter_type, "opaque"),
                    extent=self.size(axis.dom.extent),
                    loops=tuple(sorted(order, key=lambda loop: -abs(strides[loop]))),
                )
            if constant(realize.predicate) != 1:
                self.line(f"where {self.print(realize.predicate)}", depth + 1, "where")
            self.block_body(block, depth + 1)
        self.owner = outer

    def block_body(self, block: Node, depth: int) -> None:
        for buffer in block.alloc_buffers:
            self.buffer(buffer, depth)
        for view in block.match_buffers:
            source = self.print.region(view.source)
            self.line(f"{self.print.define(view.buffer)} = view of {source}", depth, "view")
        if isinstance(block.init, tirx.BufferStore):
            self.line(f"init: {self.print.header(block.init)}", depth, "init", key(block.init))
        elif block.init is not None:
            self.line("init:", depth, "init")
            self.statement(block.init, depth + 1, "init")
        self.statement(block.body, depth)


@dataclass(frozen=True)
class LoopRef:
    """The loop that a Schedule's handle stands for."""

    id: str


@dataclass(frozen=True)
class BlockRef:
    """The block that a Schedule's handle stands for."""

    name: str

    @property
    def id(self) -> str:
        return f"block {self.name}"


Operand = LoopRef | BlockRef | int | float | None


def is_handle(value: object) -> bool:
    """Return whether a value is one of a Schedule's random variables: a loop, block or number."""
    return isinstance(value, s_tir.schedule.LoopRV | s_tir.schedule.SBlockRV | tirx.Var)


def operand_of(sch: Node, handle: Node) -> Operand:
    """Return the loop, block or number that a schedule's handle stands for now."""
    try:
        value = sch.get(handle)
    except TypeError:
        return None  # sample_compute_location can answer "inline" or "root", which are no loops
    if isinstance(value, tirx.For):
        return LoopRef(loop_id(value))
    if isinstance(value, s_tir.SBlock):
        return BlockRef(str(value.name_hint))
    number: int | float = getattr(value, "value", value)
    return number
