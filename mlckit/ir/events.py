"""Reduces a function to its memory events: what it allocates, reads and writes, and in which loops.

The values that it computes are dropped. An expression is *known* if it is made only of loop
variables, sizes, and indices that are read from inputs which the function never writes. Events are
described by known expressions alone, so they can be replayed without running the function.

Each index and divisor gives a claim, such as `0 <= i < n`. TVM's analyzer proves most claims from
the loops' ranges. Only the others become events.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from mlckit.ir.nodes import (
    Dependencies,
    Node,
    assignments_in,
    calls_in,
    constant,
    find,
    is_call,
    key,
    keys,
    op_name,
    stores_in,
    substitute,
    variables,
)
from mlckit.ir.program import Module
from mlckit.ir.rewriter import CONCURRENT_KINDS, Access, Code, Rewriter, can_overflow, sequence
from mlckit.ir.signature import buffer_params, written_buffers

Kind = Literal["allocate", "read", "write", "claim"]
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop around an event, whose range is known."""

    var: Node
    start: Node
    extent: Node
    step: Node
    is_concurrent: bool  # it is parallel or vectorized


@dataclass(frozen=True, eq=False)
class Event:
    """An allocation, a read, a write, or a claim that the analyzer could not prove."""

    kind: Kind
    buffer: Node = None
    terms: tuple[Node, ...] = ()  # an access's indices, or the one condition that a claim states
    loops: tuple[Loop, ...] = ()  # around it, outermost first
    conditions: tuple[Node, ...] = ()  # the known ones under which it happens
    branches: tuple[object, ...] = ()  # one for each enclosing condition that is not known


@dataclass(frozen=True)
class Events:
    """All the events of one function."""

    func: Node
    events: list[Event]  # in program order
    escaped: set[int]  # the buffers that outside code gets a pointer to
    is_complete: bool  # false if an index, a divisor or a loop depends on computed values


def read_events(module: Module) -> Events:
    """Return the memory events of `main`. Raises Unsupported if an access cannot be followed."""
    marker = _EventMarker(module)
    return _EventReader(marker, sequence(marker.statement(marker.func.body))).read()


class _EventMarker(Rewriter):
    """Leaves a numbered marker in the serial program at the place of each event."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.marked: list[Event] = []
        self.concurrent: set[int] = set()
        self.escaped: set[int] = set()
        self.written = written_buffers(self.func)

    def mark(self, kind: Kind, buffer: Node, *terms: Node) -> Code:
        self.marked.append(Event(kind, buffer, terms))
        return [tirx.Evaluate(tirx.const(len(self.marked)))]

    def within(self, value: Node, start: Node, stop: Node) -> Code:
        return self.mark("claim", None, value >= start) + self.mark("claim", None, value < stop)

    def in_bounds(self, access: Access | None) -> Code:
        if access is None:
            return []
        code: Code = []
        for index, size in zip(access.indices, access.buffer.shape, strict=True):
            is_narrow = index.ty.dtype.bits < 32 or str(index.ty.dtype).startswith("uint")
            code += self.within(index.astype("int64") if is_narrow else index, 0, size)
        return code + self.in_bounds(access.parent)

    def touch(self, kind: Kind, access: Access) -> Code:
        root = access.root
        return self.in_bounds(access) + self.mark(kind, root.buffer, *root.indices)

    def on_read(self, access: Access) -> Code:
        return self.touch("read", access)

    def on_write(self, access: Access) -> Code:
        return self.touch("write", access)

    def on_allocate(self, buffer: Node) -> Code:
        return self.mark("allocate", buffer)

    def on_divide(self, dividend: Node, divisor: Node, written_as: Node) -> Code:
        safe = tirx.NE(divisor, tirx.const(0, divisor.ty.dtype))
        if can_overflow(divisor):
            safe = tirx.And(safe, tirx.NE(divisor, tirx.const(-1, divisor.ty.dtype)))
        return self.mark("claim", None, safe)

    def on_axis(self, axis: Node, binding: Node) -> Code:
        if constant(axis.dom.min) is None or constant(axis.dom.extent) is None:
            return []
        return self.within(axis.var, axis.dom.min, axis.dom.min + axis.dom.extent)

    def on_loop(self, loop: Node) -> tuple[Code, Code]:
        if isinstance(loop, tirx.For) and loop.kind in CONCURRENT_KINDS:
            self.concurrent.add(key(loop.loop_var))
        return [], []

    def on_opaque_call(self, call: Node) -> Code:
        """Record the buffers that escape to outside code, and claim that their views fit."""
        code: Code = []
        for argument in call.args:
            buffer = argument.source if op_name(call) == "address_of" else argument
            if tirx.is_buffer_var(buffer):
                last = [size - 1 for size in buffer.shape]
                corners = [self.access(buffer, [n * 0 for n in last]), self.access(buffer, last)]
                code += [line for corner in corners for line in self.in_bounds(corner.parent)]
                self.escaped.add(key(corners[0].root.buffer))
            else:
                code += self.watch(argument)
        return code


class _EventReader:
    """Walks the marked program, and gives each event its loops and conditions."""

    def __init__(self, marker: _EventMarker, body: Node) -> None:
        self._marker = marker
        self._body = body
        self._events: list[Event] = []
        self._is_complete = True
        self._analyzer = tvm.sym.Analyzer()
        self._values: dict[int, Node] = {}  # of block axes, bound variables and scalar variables
        self._stores = Counter(key(store.buffer) for store in stores_in(body))
        self._allocated_at: dict[int, Event] = {}
        buffers = buffer_params(marker.func)
        self._read_only = keys(buffers) - marker.written - marker.escaped
        integers = {key(buffer) for buffer in buffers if "float" not in str(buffer.dtype)}
        self._known = marker.sizes | (
            self._read_only & integers & _addressing_variables(marker.marked, body)
        )
        self._exact = variables([buffer.shape for buffer in buffers])
        for param in buffers:
            for size in param.shape:
                if isinstance(size, tirx.Var):
                    self._analyzer.update(size, tvm.sym.ConstIntBound(0, 2**31 - 1), override=True)

    def read(self) -> Events:
        self._statement(self._body, Event("claim"))
        return Events(self._marker.func, self._events, self._marker.escaped, self._is_complete)

    def _statement(self, stmt: Node, place: Event) -> None:
        """Read a statement that runs in the loops and under the conditions of `place`."""
        match stmt:
            case tirx.SeqStmt():
                for child in stmt.seq:
                    self._statement(child, place)
            case tirx.Bind():
                self._values[key(stmt.var)] = self._resolved(stmt.value)
            case tirx.BufferStore():
                self._note_scalar_variable(stmt, place)
            case tirx.For():
                self._loop(stmt, place)
            case tirx.IfThenElse():
                self._branch(stmt, place)
            case tirx.Evaluate() if (number := constant(stmt.value)) is not None:
                if number:
                    self._add(self._marker.marked[number - 1], place)
            case _:  # a `while`, a `break` or a `return`
                self._is_complete = False

    def _resolved(self, expr: Node) -> Node:
        """Replace each axis and scalar variable in `expr` with its definition."""

        def scalar_variable(load: Node) -> Node:
            return self._values.get(key(load.source), load)

        expr = tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, scalar_variable))
        return substitute(expr, self._values)

    def _is_known(self, *exprs: Node) -> bool:
        only_selects = all(is_call(call, "if_then_else") for call in calls_in(exprs))
        return only_selects and variables(exprs) <= self._known

    def _note_scalar_variable(self, store: Node, place: Event) -> None:
        """Treat `x = ...` as a name for its value, if that is the only store to x."""
        allocation = self._allocated_at.get(key(store.buffer))
        if allocation is None or self._stores[key(store.buffer)] > 1:
            return
        is_scalar = all(constant(size) == 1 for size in store.buffer.shape)
        is_unconditional = _depth(place) == _depth(allocation)
        if is_scalar and is_unconditional and key(allocation.buffer) not in self._marker.escaped:
            value = self._resolved(store.value)
            if self._is_known(value):
                self._values[key(store.buffer)] = value

    def _loop(self, stmt: Node, place: Event) -> None:
        start = self._resolved(stmt.min)
        extent = self._resolved(stmt.extent)
        step = None if stmt.step is None else self._resolved(stmt.step)
        if not self._is_known(start, extent) or (step is not None and (constant(step) or 0) < 1):
            self._is_complete = False
            return
        self._known.add(key(stmt.loop_var))
        ends = list(map(self._provable, (start, extent)))
        if variables(ends) <= self._exact:
            self._exact.add(key(stmt.loop_var))
            self._analyzer.bind(stmt.loop_var, tvm.ir.Range.from_min_extent(*ends), True)
        is_concurrent = key(stmt.loop_var) in self._marker.concurrent
        loop = Loop(stmt.loop_var, start, extent, step, is_concurrent)
        self._statement(stmt.body, replace(place, loops=(*place.loops, loop)))

    def _branch(self, stmt: Node, place: Event) -> None:
        condition = self._resolved(stmt.condition)
        sides = [(condition, stmt.then_case), (tirx.Not(condition), stmt.else_case)]
        writes: list[list[Event]] = []
        for holds, body in sides:
            if body is None:
                return
            parts = _conjuncts(holds)
            known = [part for part in parts if self._is_known(part)]
            inside = replace(place, conditions=(*place.conditions, *known))
            if len(known) < len(parts):
                inside = replace(inside, branches=(*place.branches, object()))
            first = len(self._events)
            with ExitStack() as assumptions:
                for part in known:
                    assumptions.enter_context(self._analyzer.constraint_scope(self._provable(part)))
                self._statement(body, inside)
            direct = (event for event in self._events[first:] if _depth(event) == _depth(inside))
            writes.append([event for event in direct if event.kind == "write"])
        # An element that both sides write is written, whichever side the data chooses.
        if self._is_known(condition):
            return
        for event in writes[0]:
            if any(same_element(event, other) for other in writes[1]):
                written = replace(event, conditions=place.conditions, branches=place.branches)
                self._events.append(written)

    def _add(self, event: Event, place: Event) -> None:
        """Record an event, unless it is provably safe."""
        if event.kind == "read" and key(event.buffer) in self._read_only:
            return  # reading an input is always safe, once its indices are
        terms = tuple(map(self._resolved, event.terms))
        if event.kind == "claim" and self._proves(terms[0]):
            return
        if not self._is_known(*terms):
            self._is_complete = False
            return
        self._events.append(replace(place, kind=event.kind, buffer=event.buffer, terms=terms))
        if event.kind == "allocate":
            self._allocated_at[key(self._marker.storage[key(event.buffer)])] = self._events[-1]

    def _proves(self, claim: Node) -> bool:
        strength = tvm.sym.ProofStrength.SYMBOLIC_BOUND
        return bool(self._analyzer.can_prove(self._provable(claim), strength))

    def _provable(self, expr: Node) -> Node:
        return without_wrapping(expr, self._exact)


def _addressing_variables(marked: list[Event], body: Node) -> set[int]:
    """Return the variables and buffers that reach an index, a divisor or a loop's range."""
    ranges = [[loop.min, loop.extent] for loop in find(body, tirx.For)]
    return Dependencies(body, assignments_in(body)).of([ranges, [event.terms for event in marked]])


def without_wrapping(expr: Node, exact: set[int]) -> Node:
    """Replace each integer subexpression that may overflow with an unknown.

    TVM's analyzer assumes that integers never wrap around. That holds only for wide, signed
    arithmetic on the `exact` variables, which are the sizes and the loop counters.
    """

    def hide(node: Node) -> Node:
        if isinstance(node, tirx.Cast):
            source = str(node.value.ty.dtype)
            target = str(node.ty.dtype)
            is_exact = source in _INTEGERS and target in _INTEGERS and np.can_cast(source, target)
        else:
            is_exact = str(node.ty.dtype) in ("int32", "int64") and variables(node) <= exact
        return node if is_exact else tirx.Var("unknown", node.ty)

    kinds = tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.Cast
    return tvm_ffi.structural_map(expr, (kinds, hide))


def _conjuncts(condition: Node) -> list[Node]:
    if isinstance(condition, tirx.And):
        return _conjuncts(condition.a) + _conjuncts(condition.b)
    return [condition]


def _depth(event: Event) -> tuple[int, int, int]:
    return len(event.loops), len(event.conditions), len(event.branches)


def same_element(first: Event, second: Event) -> bool:
    """Return whether two accesses are to one buffer, with the same index expressions."""
    same_indices = tvm_ffi.structural_equal(first.terms, second.terms)
    return bool(first.buffer.same_as(second.buffer) and same_indices)
