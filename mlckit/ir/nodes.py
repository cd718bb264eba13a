"""Small tools for walking TVM's IR.

A node is identified by `key(node)`, and never by `==`. A `Path` is the statements that enclose a
statement, outermost first.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

Node = Any  # TVM builds its node classes at run time, so a type checker knows nothing of them.
Path = tuple[Node, ...]
SourcePlace = tuple[tuple[int, int], ...]  # a line and column for each level of inlining
DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


_NUMPY_FUNCTIONS: dict[type, Callable[..., Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.Cast: np.asarray,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
    tirx.Not: np.logical_not,
}


def key(node: Node) -> int:
    """Return a node's identity. `==` cannot serve, since on expressions it builds a comparison."""
    return int(node.__chandle__())


def keys(nodes: Iterable[Node]) -> set[int]:
    return set(map(key, nodes))


def is_among(node: Node, others: Iterable[Node]) -> bool:
    """Return whether a node is structurally equal to any of the others."""
    return any(tvm_ffi.structural_equal(node, other) for other in others)


def constant(expr: Node) -> int | None:
    """Return the value of an integer literal, or None for any other expression."""
    return int(expr.value) if isinstance(expr, tirx.IntImm) else None


def find(root: Node, *kinds: type) -> list[Node]:
    """Return every node of these classes under `root`, children before their parents."""
    found: list[Node] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found


def variables(root: Node) -> set[int]:
    """Return the keys of all variables and buffers that appear under `root`."""
    return keys(find(root, tirx.Var))


def buffers_in(root: Node) -> list[Node]:
    """Return every mention of a buffer under `root`."""
    return list(filter(tirx.is_buffer_var, find(root, tirx.Var)))


def loads(root: Node, buffer: Node = None) -> list[Node]:
    """Return every read of an element under `root`, or only the reads of one buffer."""
    found = find(root, tvm.ir.TensorLoad)
    return found if buffer is None else [load for load in found if load.source.same_as(buffer)]


def stores_in(root: Node) -> list[Node]:
    return find(root, tirx.BufferStore)


def allocated_in(root: Node) -> list[Node]:
    """Return the scratch buffers that blocks and statements allocate under `root`."""
    in_blocks = [buffer for block in find(root, s_tir.SBlock) for buffer in block.alloc_buffers]
    return in_blocks + [allocation.buffer for allocation in find(root, tirx.AllocBuffer)]


def indices_in(root: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each index of each load and store under `root`, with the size of its axis."""
    for load in loads(root):
        yield from zip(load.indices, load.source.shape, strict=True)
    for store in stores_in(root):
        yield from zip(store.indices, store.buffer.shape, strict=True)


def accumulates(store: Node) -> bool:
    """Return whether a store's value reads the buffer that it writes, as `C[i] += x` does."""
    return bool(loads(store.value, store.buffer))


def is_call(node: Node, *names: str) -> bool:
    """Return whether a node is a call of one of the named functions."""
    return isinstance(node, tvm.ir.Call) and op_name(node) in names


def calls_in(root: Node, *names: str) -> list[Node]:
    """Return every call under `root`, or only the calls of the named functions."""
    return [call for call in find(root, tvm.ir.Call) if not names or op_name(call) in names]


def op_name(call: Node) -> str:
    """Return the name of what a call calls, such as "exp" for `T.exp`."""
    if isinstance(call.op, tvm.ir.Op):
        return str(call.op.name).split(".", 1)[-1]
    return str(getattr(call.op, "name_hint", "a function"))


def place_of(stmt: Node) -> SourcePlace:
    """Return a statement's position in its TVMScript source, or () if it has none.

    For a statement in an inline helper, the positions of the calls come first.
    """
    spans = [] if stmt.span is None else getattr(stmt.span, "spans", [stmt.span])
    return tuple((int(span.line), int(span.column)) for span in spans)


def tile_operations(root: Node) -> list[Node]:
    """Return the calls such as `Tx.copy`, as objects that know what they read and write."""
    return [tirx.TilePrimitiveCall.downcast(call) for call in find(root, tirx.TilePrimitiveCall)]


def pointer_variables(root: Node) -> dict[int, Node]:
    """Return the address that each pointer variable is set to, by the variable's key."""
    return {
        key(var): value
        for var, value in assignments_in(root)
        if isinstance(value, tvm.ir.Call)
        if not isinstance(value.ty, tvm.ir.PrimType) or "cvta" in op_name(value)
    }


def scalar_variables(body: Node) -> set[int]:
    """Return the keys of the one-element buffers that TVMScript makes for `x = ...`."""
    return {
        key(first.buffer)
        for sequence in find(body, tirx.SeqStmt)
        for first, second in pairwise(sequence.seq)
        if isinstance(first, tirx.AllocBuffer) and isinstance(second, tirx.BufferStore)
        if place_of(first) and place_of(first) == place_of(second)
    }


def children(stmt: Node) -> list[Node]:
    """Return the statements that are directly inside a statement."""
    if isinstance(stmt, tirx.SeqStmt):
        inside = list(stmt.seq)
    elif isinstance(stmt, s_tir.SBlockRealize):
        inside = [stmt.block.init, stmt.block.body]
    elif isinstance(stmt, tirx.IfThenElse):
        inside = [stmt.then_case, stmt.else_case]
    else:
        inside = [getattr(stmt, "body", None)]
    return [child for child in inside if child is not None]


def walk(stmt: Node, path: Path = ()) -> Iterator[tuple[Node, Path]]:
    """Yield every statement in program order, with the path of statements that enclose it."""
    yield stmt, path
    for child in children(stmt):
        yield from walk(child, (*path, stmt))


def placed(body: Node, kind: type) -> list[tuple[Node, Path]]:
    """Return the statements of one class in program order, each with its path."""
    return [(stmt, path) for stmt, path in walk(body) if isinstance(stmt, kind)]


def assignments_in(body: Node) -> list[tuple[Node, Node]]:
    """Return the variable of each `Bind` and the buffer of each store, with the value given."""
    pairs = [(stmt.var, stmt.value) for stmt in find(body, tirx.Bind)]
    return pairs + [(stmt.buffer, stmt.value) for stmt in stores_in(body)]


def loops_in(path: Iterable[Node]) -> list[Node]:
    return [stmt for stmt in path if isinstance(stmt, tirx.For)]


def range_of(loop: Node) -> list[Node]:
    """Return the arguments of Python's `range` for a loop, leaving out the default ones."""
    if loop.step is not None and constant(loop.step) != 1:
        return [loop.min, loop.min + loop.extent, loop.step]
    return [loop.extent] if constant(loop.min) == 0 else [loop.min, loop.min + loop.extent]


def thread_of(stmt: Node) -> tuple[Node, str, Node] | None:
    """Return the variable, GPU axis and extent of a bound loop or a `T.launch_thread`, or None."""
    if isinstance(stmt, tirx.For) and stmt.thread_binding is not None:
        return stmt.loop_var, str(stmt.thread_binding.thread_tag), stmt.extent
    if isinstance(stmt, tirx.AttrStmt) and stmt.attr_key in ("thread_extent", "virtual_thread"):
        return stmt.node.var, str(stmt.node.thread_tag), stmt.value
    return None


def launches_as_loops(body: Node) -> Node:
    """Rewrite each `T.launch_thread` as a bound loop, so that there is one form to read."""

    def as_loop(attr: Node) -> Node:
        if not (thread := thread_of(attr)):
            return attr
        var, _, extent = thread
        start = tirx.const(0, var.ty.dtype)
        return tirx.For(var, start, extent, tirx.ForKind.THREAD_BINDING, attr.body, attr.node)

    return tvm_ffi.structural_map(body, (tirx.AttrStmt, as_loop))


def definitions(stmt: Node) -> list[tuple[Node, Node]]:
    """Return the variables that a statement defines, each with its defining expression."""
    if isinstance(stmt, tirx.Bind):
        return [(stmt.var, stmt.value)]
    if isinstance(stmt, s_tir.SBlockRealize):
        axes = zip(stmt.block.iter_vars, stmt.iter_values, strict=True)
        return [(axis.var, value) for axis, value in axes]
    return []


def views(stmt: Node) -> list[tuple[Node, Node]]:
    """Return the views that a statement declares, each with the memory that it aliases."""
    if isinstance(stmt, tirx.DeclBuffer):
        return [(stmt.buffer, stmt.data)]
    if isinstance(stmt, s_tir.SBlockRealize):
        return [(view.buffer, view.source) for view in stmt.block.match_buffers]
    return []


class Dependencies:
    """Finds the variables and buffers from which an expression's value comes, at any distance.

    By default, values flow through the definitions and views in `body`. Pass `assignments`, pairs
    of a target and its value, to follow those instead.
    """

    def __init__(self, body: Node, assignments: Iterable[tuple[Node, Node]] | None = None) -> None:
        if assignments is None:
            assignments = (
                pair for stmt, _ in walk(body) for pair in definitions(stmt) + views(stmt)
            )
        self._direct = defaultdict[int, set[int]](set)
        for target, value in assignments:
            self._direct[key(target)] |= variables(value)

    def of(self, expr: Node) -> set[int]:
        """Return the keys of the variables in `expr`, and of all that those depend on."""
        found = variables(expr)
        pending = list(found)
        while pending:
            new = self._direct[pending.pop()] - found
            found |= new
            pending += new
        return found


def substitute(expr: Node, values: dict[int, Node]) -> Node:
    """Replace variables in an expression. `values` maps their keys to the replacements."""
    return tvm_ffi.structural_map(expr, (tirx.Var, lambda var: values.get(key(var), var)))


def operands(expr: Node) -> list[Node]:
    """Return the direct subexpressions of an arithmetic, vector or select expression."""
    fields = ("a", "b", "value", "base", "stride", "condition", "true_value", "false_value")
    return [getattr(expr, field) for field in fields if hasattr(expr, field)]


def evaluate(expr: Node, values: Mapping[int, Any]) -> Any:
    """Evaluate an index or a condition with NumPy, so that many iterations can go at once.

    `values` maps the keys of variables to numbers or arrays. Raises KeyError if a variable is
    missing, or if the expression reads memory.
    """
    if isinstance(expr, tirx.IntImm):
        return int(expr.value)
    if isinstance(expr, tirx.Var):
        return values[key(expr)]
    if is_call(expr, "likely"):
        return evaluate(expr.args[0], values)
    with np.errstate(divide="ignore"):
        return _NUMPY_FUNCTIONS[type(expr)](*(evaluate(part, values) for part in operands(expr)))
