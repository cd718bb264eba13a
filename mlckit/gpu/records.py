"""Frozen records of a lowered GPU program, and of what the simulator counts while it runs one.

The records hold no TVM objects, so they are cheap to walk, hash and edit. Every buffer is flat,
and every pointer has been resolved to the buffer that it points into.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlckit.core.report import Dim3
from mlckit.gpu.instruction_set import INSTRUCTIONS

WARP = 32  # threads
EXITS = frozenset({"thread_return", "break_loop", "continue_loop"})  # calls that skip what follows


@dataclass(frozen=True)
class Const:
    """A literal. A string argument of an intrinsic has the dtype "str"."""

    value: int | float | str
    dtype: str = "int32"


@dataclass(frozen=True)
class Var:
    """A scalar or vector variable."""

    name: str  # unique in its function. A thread index goes by its axis, such as "threadIdx.x"
    dtype: str = "int32"  # the type of one lane


@dataclass(frozen=True)
class Op:
    """An operator or a call to an intrinsic."""

    name: str  # a node's class, such as "Add", or an intrinsic, such as "exp"
    args: tuple["Expr", ...] = ()
    dtype: str = "int32"  # the type of one lane
    lanes: int = 1


@dataclass(frozen=True)
class Place:
    """The elements `start + step` of a flat buffer, for each step.

    As an expression, it is a load.
    """

    memory: str
    dtype: str
    start: "Expr"
    steps: tuple[int, ...]
    axes: tuple[tuple["Expr", "Expr"], ...] = ()  # (index, size) by axis, for bounds checks


@dataclass(frozen=True)
class Address:
    """A pointer to a place, passed as an argument to an intrinsic."""

    place: Place

    @property
    def dtype(self) -> str:
        """The type of the elements that the pointer points at."""
        return self.place.dtype


Expr = Const | Var | Op | Place | Address


@dataclass(frozen=True)
class Statement:
    """The base class of statements. `text` is the statement as a message quotes it.

    Two statements may be equal, so analyses tell them apart by identity. Each cached summary
    covers the nested statements too.
    """

    text: str
    # In an inline helper, the lines of the calls come first, starting with the kernel's own.
    lines: tuple[int, ...] = field(default=(0,), kw_only=True)

    @property
    def line(self) -> int:
        """The statement's line in the source, or 0 if it was not written by hand."""
        return self.lines[-1]

    @cached_property
    def children(self) -> "Body":
        """The statements directly inside this one."""
        return sum(bodies_of(self).values(), ())

    @cached_property
    def calls(self) -> set[str]:
        """The names of all operators and intrinsics that the statement evaluates."""
        own = {node.name for node in expressions_in(self) if isinstance(node, Op)}
        return own.union(*(child.calls for child in self.children))

    @cached_property
    def barriers(self) -> set[str]:
        """The scopes of all barriers that the statement waits at, including those in intrinsics."""
        if isinstance(self, Barrier):
            return {self.scope}
        own = {INSTRUCTIONS[name].barrier for name in self.calls if name in INSTRUCTIONS}
        return own.union(*(child.barriers for child in self.children)) - {""}


Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Store(Statement):
    """The assignment `place = value`."""

    place: Place
    value: Expr


@dataclass(frozen=True)
class Evaluate(Statement):
    """An expression that is evaluated for its side effect, usually a call to an intrinsic."""

    call: Expr


@dataclass(frozen=True)
class Let(Statement):
    """The binding of a variable to a value."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class If(Statement):
    """A conditional statement."""

    test: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class For(Statement):
    """A counted loop from `start` up to, but not including, `start + extent`."""

    var: Var
    start: Expr
    extent: Expr
    step: Expr
    body: Body


@dataclass(frozen=True)
class While(Statement):
    """A loop that runs as long as its test holds."""

    test: Expr
    body: Body


@dataclass(frozen=True)
class Allocate(Statement):
    """The allocation of a buffer of `size` elements."""

    memory: str
    space: str  # "global", "shared", "local", or a fragment's scope
    dtype: str
    size: int


@dataclass(frozen=True)
class Declare(Statement):
    """The declaration of a buffer that occupies part of a pool of shared memory."""

    memory: str
    pool: str
    dtype: str
    first_byte: int
    size: int


@dataclass(frozen=True)
class Barrier(Statement):
    """A point at which all threads of a block or a warp wait for each other."""

    scope: str  # "block" or "warp"


@dataclass(frozen=True)
class KernelLaunch(Statement):
    """The host's launch of a kernel."""

    kernel: str
    arguments: tuple[str | Expr, ...]  # a string is the name of a buffer
    sizes: tuple[tuple[str, Expr], ...]  # the extent of each axis


@dataclass(frozen=True)
class Function(Statement):
    """The host function or one kernel. Its `text` is its name."""

    params: tuple[str, ...]
    body: Body

    @cached_property
    def writes(self) -> set[str]:
        """The names of all variables and buffers that the function may write."""
        return {name for inner in statements_in(self.body) for name in names_written(inner)}


class Allocations(list[tuple[str, int]]):
    """The name and the bytes of each buffer that a kernel allocates in one scope."""

    @property
    def bytes(self) -> int:
        return sum(size for _, size in self)

    def __str__(self) -> str:
        return ", ".join(f"{name} takes {size:,}" for name, size in self)


@dataclass(frozen=True)
class Footprint:
    """The memory that one kernel allocates."""

    static: Allocations  # static shared memory
    dynamic: Allocations  # dynamic shared memory, which the launch asks for
    local: Allocations
    unplaced: Allocations  # global memory, which a kernel cannot allocate

    @property
    def shared_bytes(self) -> int:
        return self.static.bytes + self.dynamic.bytes


def bodies_of(statement: Statement) -> dict[str, Body]:
    """Return the bodies directly inside a statement, keyed by field name."""
    names = ("then", "otherwise", "body")
    return {name: getattr(statement, name) for name in names if hasattr(statement, name)}


def map_bodies(statement: Statement, edit: Callable[[Body], Any]) -> Statement:
    """Return a copy of a statement in which each body has been edited."""
    return replace(statement, **{name: edit(body) for name, body in bodies_of(statement).items()})


def statements_in(body: Body) -> Iterator[Statement]:
    """Yield every statement in a body, including nested ones, in program order."""
    for statement in body:
        yield statement
        yield from statements_in(statement.children)


def names_written(statement: Statement) -> set[str]:
    """Return the variables and buffers that a statement writes itself, ignoring its body."""
    names = set()
    if isinstance(statement, Let | For):
        names.add(statement.var.name)
    elif isinstance(statement, Store):
        names.add(statement.place.memory)
    for node in expressions_in(statement):
        if isinstance(node, Op) and node.name not in ("ptx.ld", "ptx.ldmatrix"):
            pointers = [arg.place.memory for arg in node.args if isinstance(arg, Address)]
            names.update(pointers[-1:] if node.name == "tvm_store_matrix_sync" else pointers[:1])
    return names


def names_read(*roots: Expr) -> set[str]:
    """Return the variables and buffers that some expressions mention."""
    return {
        node.name if isinstance(node, Var) else node.memory
        for node in subexpressions(*roots)
        if isinstance(node, Var | Place)
    }


def buffers_read(*roots: Expr) -> set[str]:
    """Return the buffers that some expressions load from or point into."""
    return {node.memory for node in subexpressions(*roots) if isinstance(node, Place)}


def bytes_of(dtype: str) -> int:
    """Return the size of one element of a type."""
    return np.dtype(dtype).itemsize


def expressions_in(statement: Statement) -> Iterator[Expr]:
    """Yield every expression that a statement evaluates itself, ignoring its body."""
    return subexpressions(*roots_of(statement))


def roots_of(statement: Statement) -> tuple[Expr, ...]:
    """Return the top-level expressions of a statement."""
    match statement:
        case Store():
            return statement.place.start, statement.value
        case Let():
            return (statement.value,)
        case Evaluate():
            return (statement.call,)
        case If() | While():
            return (statement.test,)
        case For():
            return statement.start, statement.extent, statement.step
    return ()


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """Yield some expressions and all expressions nested in them."""
    for root in roots:
        yield root
        yield from subexpressions(*operands_of(root))


def operands_of(expr: Expr) -> tuple[Expr, ...]:
    """Return the direct operands of an expression."""
    match expr:
        case Op():
            return expr.args
        case Address():
            return (expr.place,)
        case Place():
            return (expr.start,)
    return ()


def used_axes(extents: Dim3) -> Dim3:
    """Return a grid's or a block's extents without the trailing ones, keeping at least x."""
    last = max((axis for axis, extent in enumerate(extents) if extent != 1), default=0)
    return tuple(extents[: last + 1])


def position(number: int, extents: Dim3) -> str:
    """Format a block's or a thread's number as coordinates along the `used_axes`, as `(5, 0)`."""
    first, *others = map(int, np.unravel_index(number, used_axes(extents), order="F"))
    return str((first, *others) if others else first)


@dataclass(frozen=True)
class AccessCounts:
    """Counts of one kind of access to one buffer, and of how a launch's threads share them."""

    buffer: str
    space: str
    verb: str  # "reads", "writes", or their subsets "copies" and "atomics"
    elements: int  # summed over threads
    threads: int  # the number of threads that make such an access
    most: int  # the elements of the busiest thread
    exchanged: int  # elements read that another thread of this launch wrote
    # The rest are for global memory only.
    patch: tuple[int, ...]  # by axis, the longest range of indices that one block writes
    distinct: int  # elements, counting once those that one request touches several times
    long_runs: int  # runs of adjacent addresses in a request that fill a sector or a row
    short_runs: int


@dataclass(frozen=True)
class Activity:
    """Counts of how one launch divides its work among threads. Dead code is not counted."""

    steps: int  # arithmetic instructions on the critical path
    workers: int  # threads that do any arithmetic
    workers_a_block: int  # in the block that has most
    by_warps: dict[str, int]  # executed instructions by name, summed over warps
    by_threads: dict[str, int]  # the same, summed over threads
    accesses: tuple[AccessCounts, ...]
    overlapped: int  # elements whose asynchronous copy was in flight during arithmetic
    not_overlapping: int  # arithmetic with no copy in flight, summed over threads
