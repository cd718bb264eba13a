"""Static analysis of blocks: the mistakes in a function that show without running it.

Each function here yields facts, and `core/lint.py` turns those into findings.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from mlckit.ir.nest import AXIS_KINDS
from mlckit.ir.nodes import (
    Dependencies,
    Node,
    Path,
    accumulates,
    allocated_in,
    children,
    constant,
    evaluate,
    find,
    is_call,
    key,
    keys,
    loads,
    loops_in,
    placed,
    scalar_variables,
    stores_in,
    thread_of,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module


@dataclass(frozen=True)
class MisdeclaredAxis:
    """An axis that is declared spatial but is a reduction, or the reverse."""

    block: str
    axis: str
    declared: str
    target: str  # the element written, such as `O[vr]`
    statement: str
    has_init: bool


@dataclass(frozen=True)
class Rerun:
    """A block that recomputes the same elements in several iterations of a loop."""

    block: str
    loop: str
    times: int
    overwrites: bool  # its inputs do change, but only the last result is used


@dataclass(frozen=True)
class HiddenRead:
    """A read that a schedule would not expect from the block's declarations."""

    block: str
    element: str
    own_result: bool  # another iteration of this block wrote it; otherwise T.reads omits it


@dataclass(frozen=True)
class Attribute:
    """The key of a function's attribute, or of an annotation on a block or loop."""

    key: str
    owner: str  # "the function", 'block "Y"' or "loop i"


def misdeclared_axes(module: Module) -> Iterator[MisdeclaredAxis]:
    """Yield the axes of the wrong kind. An axis is spatial if it picks the element written."""
    depends = Dependencies(module["main"].body)
    show = Printer()
    for realize, _ in placed(module["main"].body, s_tir.SBlockRealize):
        block = realize.block
        own = keys(allocated_in(block))
        stores = [s for s in stores_in(block.body) if key(s.buffer) not in own]
        if not stores or any(loads(store.indices) for store in stores):
            continue  # a scatter chooses its elements from the data
        last = stores[-1]
        chosen_by = [depends.of([s.buffer, *s.indices]) for s in stores]
        rereads = loads(block.body, last.buffer)
        in_place = [tvm_ffi.structural_equal(read.indices, last.indices) for read in rereads]

        for axis in block.iter_vars:
            kind = AXIS_KINDS.get(axis.iter_type)
            chooses = [key(axis.var) in c for c in chosen_by]
            if constant(axis.dom.extent) == 1:
                continue
            if kind == "spatial":
                wrong = not any(chooses) and (block.init is not None or any(in_place))
            else:
                # A scan reads along the axis, and a scatter-add mixes two axes in one index.
                alone = [n for n, index in enumerate(last.indices) if index.same_as(axis.var)]
                if alone:
                    independent = all(read.indices[alone[0]].same_as(axis.var) for read in rereads)
                else:
                    independent = all(in_place) and (block.init is not None or not rereads)
                wrong = kind == "reduce" and all(chooses) and independent
            if wrong:
                yield MisdeclaredAxis(
                    str(block.name_hint),
                    str(axis.var.name),
                    str(kind),
                    show.element(last.buffer, last.indices),
                    show.header(last),
                    block.init is not None,
                )


def swapped_axes(module: Module) -> Iterator[tuple[str, str, int]]:
    """Yield the axes whose extent and value are swapped, as (axis, loop, number)."""
    for realize, path in placed(module["main"].body, s_tir.SBlockRealize):
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
            for loop in loops_in(path):
                if axis.dom.extent.same_as(loop.loop_var) and (number := constant(value)):
                    yield str(axis.var.name), str(loop.loop_var.name), number


def comparisons_for_stores(module: Module) -> Iterator[tuple[str, str]]:
    """Yield both sides of each line `C[i] == ...` where nothing is ever stored in C."""
    body = module["main"].body
    show = Printer()
    stored = {key(store.buffer) for store in stores_in(body)}
    for value in (stmt.value for stmt in find(body, tirx.Evaluate)):
        is_element = isinstance(value, tirx.EQ) and isinstance(value.a, tvm.ir.TensorLoad)
        if is_element and key(value.a.source) not in stored:
            yield show(value.a), show(value.b)


def stores_without_axes(module: Module) -> Iterator[str]:
    """Yield the text of each store that a loop repeats with no block's axis in between."""
    body = module["main"].body
    show = Printer()
    scalars = scalar_variables(body)
    for stmt, path in placed(body, tirx.BufferStore):
        if key(stmt.buffer) in scalars and not accumulates(stmt):
            continue  # `x = ...` only gives a value a name
        inside = takewhile(lambda outer: not _declares_axes(outer), reversed(path))
        if loops_in(inside):
            yield show.header(stmt)


def _declares_axes(stmt: Node) -> bool:
    """Return whether a statement is a block with axes, none of them opaque."""
    axes = stmt.block.iter_vars if isinstance(stmt, s_tir.SBlockRealize) else ()
    return len(axes) > 0 and all(axis.iter_type in AXIS_KINDS for axis in axes)


def hidden_reads(module: Module) -> Iterator[HiddenRead]:
    """Yield the reads that contradict a block's declarations, and so could mislead a schedule."""
    prove = tvm.sym.Analyzer().can_prove
    show = Printer()
    for realize, _ in placed(module["main"].body, s_tir.SBlockRealize):
        block = realize.block
        store = block.body
        if not isinstance(store, tirx.BufferStore) or block.match_buffers:
            continue
        spatial = all(axis.iter_type == tirx.IterVar.DataPar for axis in block.iter_vars)
        for read in loads(store.value):
            regions = [r.region for r in block.reads if r.source.same_as(read.source)]
            own = read.source.same_as(store.buffer)
            if own:
                hidden = spatial and not tvm_ffi.structural_equal(read.indices, store.indices)
            else:
                hidden = all(
                    any(
                        constant(part.extent) == 1
                        and not prove(tirx.EQ(index, part.min.astype(index.ty.dtype)))
                        for index, part in zip(read.indices, region, strict=True)
                        if index.ty.is_scalar()
                    )
                    for region in regions
                )
            if hidden and block.iter_vars:
                yield HiddenRead(str(block.name_hint), show(read), own)


def reruns(module: Module) -> Iterator[Rerun]:
    """Yield the blocks that a loop makes do the same arithmetic several times."""
    found = placed(module["main"].body, s_tir.SBlockRealize)
    leaves = [_Leaf(r, path) for r, path in found if len(find(r, s_tir.SBlock)) == 1]
    for leaf in leaves:
        if all(_only_copies(store.value) for store in stores_in(leaf.realize.block.body)):
            continue  # caches, packing and padding are meant to repeat
        for loop in loops_in(leaf.path):
            times = _repeats(leaf, loop)
            if times == 1 or thread_of(loop):
                continue
            others = [
                other for other in leaves if other is not leaf and key(loop) in keys(other.path)
            ]
            paths = (path for _, path in placed(loop.body, tirx.BufferStore))
            loose = any(s_tir.SBlockRealize not in map(type, path) for path in paths)
            if loose or leaf.feeds(leaf) or any(leaf.writes & other.writes for other in others):
                continue  # it accumulates, so each run counts
            fed_by = (other for other in others if other.feeds(leaf))
            changing = any(_repeats(other, loop) == 1 or leaf.feeds(other) for other in fed_by)
            if not (changing and any(map(leaf.feeds, others))) and not leaf.is_in_cycle(others):
                yield Rerun(
                    str(leaf.realize.block.name_hint), str(loop.loop_var.name), times, changing
                )
                break


class _Leaf:
    """A block that holds no other, with the keys of the buffers that it reads and writes."""

    def __init__(self, realize: Node, path: Path) -> None:
        self.realize = realize
        self.path = path
        self.writes = _writes(realize.block)
        self.reads = keys(region.source for region in realize.block.reads)
        if realize.block.init is not None:
            self.reads -= self.writes

    def feeds(self, other: "_Leaf") -> bool:
        return bool(self.writes & other.reads)

    def is_in_cycle(self, others: list["_Leaf"]) -> bool:
        """Return whether the other blocks feed its result back to it, as across time steps."""
        reached = self.writes
        for _ in others:
            reached = reached.union(*(other.writes for other in others if other.reads & reached))
        return bool(reached & self.reads)


def _writes(block: Node) -> set[int]:
    return {key(region.source) for region in block.writes}


def _only_copies(value: Node) -> bool:
    """Return whether a value only selects or converts elements, with no arithmetic."""
    if isinstance(value, tirx.Cast):
        return _only_copies(value.value)
    if isinstance(value, tirx.Select):
        return _only_copies(value.true_value) and _only_copies(value.false_value)
    if is_call(value, "if_then_else"):
        return all(map(_only_copies, list(value.args)[1:]))
    return isinstance(value, tvm.ir.TensorLoad | tvm.ir.expr.Constant)


def _repeats(leaf: _Leaf, loop: Node) -> int:
    """Count the iterations of `loop` that give the block exactly the same axis values."""
    realize = leaf.realize
    extent = constant(loop.extent) or 1
    var = key(loop.loop_var)
    inside = takewhile(lambda stmt: not stmt.same_as(loop), reversed(leaf.path))
    fields = ("min", "extent", "condition")
    conditions = [getattr(stmt, name) for stmt in inside for name in fields if hasattr(stmt, name)]
    depends = Dependencies(loop.body)
    if var in depends.of([realize.predicate, *conditions]):
        return 1
    if var not in depends.of([*realize.iter_values, realize.block.body]):
        return extent
    if not find(realize.iter_values, tirx.FloorDiv, tirx.FloorMod):
        return 1

    # A fused loop may matter only in part: its bindings then repeat, in runs or in cycles.
    iterations = defaultdict[int, Any](int, {var: np.arange(extent)})  # with the other loops at 0
    try:
        values = np.array(
            [np.broadcast_to(evaluate(v, iterations), extent) for v in realize.iter_values]
        )
    except KeyError:
        return 1
    for size in (d for d in range(2, min(extent, 4096)) if extent % d == 0):
        in_runs = values.reshape(len(values), -1, size)
        in_cycles = values.reshape(len(values), size, -1)
        if (in_runs == in_runs[:, :, :1]).all() or (in_cycles == in_cycles[:, :1]).all():
            distinct = np.unique(values, axis=1).shape[1]
            return int(extent // distinct) if distinct > 1 else 1
    return 1


def attributes(module: Module) -> Iterator[Attribute]:
    """Yield the key of every attribute and annotation in `main`."""
    func = module["main"]
    yield from (Attribute(str(name), "the function") for name in func.attrs.keys())  # noqa: SIM118
    for node in find(func.body, s_tir.SBlock, tirx.For):
        is_loop = isinstance(node, tirx.For)
        owner = f"loop {node.loop_var.name}" if is_loop else f'block "{node.name_hint}"'
        yield from (Attribute(str(name), owner) for name in node.annotations)


def unschedulable_buffers(module: Module) -> list[str]:
    """Return the names of the `T.alloc_buffer` buffers that blocks write.

    A schedule mistakes such a buffer for an output.
    """
    names = []
    for stmt, path in placed(module["main"].body, tirx.AllocBuffer):
        inner = find(children(path[-1]), s_tir.SBlock) if path else []
        if any(key(stmt.buffer) in _writes(block) for block in inner):
            names.append(str(stmt.buffer.name))
    return names


def variables_by_equals(module: Module) -> list[Node]:
    """Return the one-element buffers that TVMScript makes for `s = ...`."""
    made = (allocation.buffer for allocation in find(module["main"].body, tirx.AllocBuffer))
    return [b for b in made if b.scope() == "local" and [constant(n) for n in b.shape] == [1]]
