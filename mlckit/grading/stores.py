"""A CPU function as TVM lowers it: what each statement computes, and what memory it needs.

A loop nest shows a program as it was written. These records, which `Work.lowered()` returns, show
what runs: each buffer has shrunk to the part that is in use at once, and each vectorized loop
either became vector code or stayed serial.

The function is read just before TVM vectorizes it. At that point its blocks are gone and its
buffers are flat with their final sizes, but each loop is still a loop and each buffer has its name.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import tvm
from tvm import tirx

from mlckit.core.compiling import lower_for_cpu
from mlckit.ir import nodes
from mlckit.ir.nest import LOOP_KINDS
from mlckit.ir.nodes import (
    Dependencies,
    Node,
    Path,
    evaluate,
    find,
    key,
    keys,
    loads,
    loops_in,
    op_name,
    substitute,
    variables,
)
from mlckit.ir.program import Module
from mlckit.ir.records import Array, LoopKind
from mlckit.ir.signature import symbol_values, written_buffers

Inputs = tuple[int, ...]  # positions among the function's parameters

_HUGE = 2**20  # a symbolic size at which any tile has stopped growing
_OPERATIONS = (
    tirx.Add,
    tirx.Sub,
    tirx.Mul,
    tirx.Div,
    tirx.Min,
    tirx.Max,
    tirx.Cast,
    tirx.Select,
    tvm.ir.Call,
)


@dataclass(frozen=True)
class Scratch:
    """A buffer that the function allocates for itself."""

    name: str
    size: int  # in elements, at this case's sizes
    grows: bool  # whether its size grows without bound with a symbolic size


@dataclass(frozen=True)
class Repeat:
    """A loop around a statement. Loops with one iteration are left out."""

    extent: int  # an upper bound, at this case's sizes
    kind: LoopKind


@dataclass(frozen=True)
class Access:
    """A load or a store of one buffer element."""

    buffer: str
    is_scratch: bool
    inputs: Inputs  # the inputs that the buffer's values are computed from
    # The stride in elements along each enclosing loop. It is 0 only if the index does not depend on
    # the loop, and None if there is no simple stride, as in `i // 4`.
    strides: tuple[int | None, ...]


@dataclass(frozen=True)
class Operation:
    """One floating-point operation."""

    name: str  # such as "Add", "Mul", "Max", "Cast" or "exp"
    dtype: str
    operands: tuple[Inputs, ...]  # for each operand, the inputs that it is computed from


@dataclass(frozen=True)
class Store:
    """A statement that writes a buffer element, or binds a float to a variable."""

    target: Access
    loads: tuple[Access, ...]
    operations: tuple[Operation, ...]
    loops: tuple[Repeat, ...]  # outermost first
    on_vectors: bool  # False too in a vectorized loop that TVM had to make serial

    @property
    def runs(self) -> int:
        """An upper bound on how often the statement runs, counting each vector lane."""
        return math.prod(loop.extent for loop in self.loops)

    @property
    def in_parallel(self) -> bool:
        """Whether a parallel loop encloses the statement."""
        return any(loop.kind == "parallel" for loop in self.loops)


@dataclass(frozen=True)
class Lowered:
    """A lowered CPU function: its stores in program order, and its scratch buffers."""

    stores: tuple[Store, ...]
    scratch: tuple[Scratch, ...]
    sum_dtypes: tuple[str, ...]  # the float types that hold a sum, or anything made from one


def read_lowered(module: Module, inputs: Sequence[Array]) -> Lowered:
    """Lower a module's `main` and read it. The shapes of `inputs` fix its symbolic sizes."""
    lowered = lower_for_cpu(module, until="VectorizeLoop")
    func = lowered["main"]
    # Vectorizing keeps the stores in their order, so the two lists can be paired.
    vectorized = tirx.transform.VectorizeLoop()(lowered)["main"]
    before, after = (_statements(each, tirx.BufferStore) for each in (func, vectorized))
    vector_stores = {
        key(a) for (a, _), (b, _) in zip(before, after, strict=True) if _is_vector(b.value)
    }

    reader = _StoreReader(func, inputs)
    allocations = _statements(func, tirx.AllocBuffer)
    return Lowered(
        tuple(
            reader.store(stmt, path, key(stmt) in vector_stores)
            for stmt, path in reader.assignments
        ),
        tuple(reader.scratch(stmt.buffer) for stmt, _ in allocations),
        tuple(sorted(set(reader.sum_dtypes()))),
    )


def _statements(func: Node, *kinds: type) -> list[tuple[Node, Path]]:
    """Return each statement of these kinds, with the path of statements that enclose it."""
    return [(stmt, path) for stmt, path in nodes.walk(func.body) if isinstance(stmt, kinds)]


def _is_vector(expr: Node) -> bool:
    return not expr.ty.is_scalar()


def _float_type(expr: Node) -> str | None:
    """Return the scalar type of a floating-point expression or vector, and otherwise None."""
    is_float = isinstance(expr.ty, tvm.ir.PrimType) and "float" in str(expr.ty.dtype)
    return str(expr.ty.dtype).split("x")[0] if is_float else None


def _operands(operation: Node) -> list[Node]:
    return list(operation.args) if isinstance(operation, tvm.ir.Call) else nodes.operands(operation)


def _target(stmt: Node) -> Node:
    """Return the variable or the buffer that a statement assigns."""
    return stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer


class _StoreReader:
    """Analyses a lowered function: its loop bounds, and which inputs flow into each buffer."""

    def __init__(self, func: Node, inputs: Sequence[Array]) -> None:
        self._sizes = symbol_values(func, inputs)
        self._params = keys(func.params)
        self._bindings: dict[int, Node] = {}  # what each named index stands for
        self._base_buffers: dict[int, Node] = {}  # the buffer under each view
        self._analyzer = tvm.sym.Analyzer()
        self._extents: dict[int, int] = {}
        self.assignments: list[tuple[Node, Path]] = []
        for stmt, path in nodes.walk(func.body):
            self._record(stmt, path)
        written = written_buffers(func)
        self._inputs = {
            key(param): position
            for position, param in enumerate(func.params)
            if tirx.is_buffer_var(param) and key(param) not in written
        }
        self._flows = [(self._base_buffer(_target(s)), s.value) for s, _ in self.assignments]
        buffers = (stmt.buffer for stmt, _ in _statements(func, tirx.DeclBuffer))
        views = [(buffer, self._base_buffer(buffer)) for buffer in buffers]
        self._sources = Dependencies(func.body, self._flows + views).of

    def _record(self, stmt: Node, path: Path) -> None:
        """Record a buffer view, a loop's range, an index binding or an assignment."""
        if isinstance(stmt, tirx.DeclBuffer):
            under = [var for var in find(stmt.data, tirx.Var) if tirx.is_buffer_var(var)]
            self._base_buffers[key(stmt.buffer)] = (
                self._base_buffer(under[0]) if under else stmt.buffer
            )
        elif isinstance(stmt, tirx.For):
            self._extents[key(stmt)] = extent = self._upper_bound(stmt.extent)
            if not self._analyzer.const_int_bound_is_bound(stmt.loop_var):
                bound = tirx.const(max(1, extent), stmt.loop_var.ty.dtype)
                span = tvm.ir.Range.from_min_extent(self._with_sizes(stmt.min), bound)
                self._analyzer.bind(stmt.loop_var, span)
        elif isinstance(stmt, tirx.Bind) and not (_float_type(stmt.var) or loads(stmt.value)):
            self._bindings[key(stmt.var)] = substitute(stmt.value, self._bindings)
        elif isinstance(stmt, tirx.Bind | tirx.BufferStore):
            self.assignments.append((stmt, path))

    def _base_buffer(self, buffer: Node) -> Node:
        """Return the buffer that owns the memory of a view."""
        return self._base_buffers.get(key(buffer), buffer)

    def _with_sizes(self, expr: Node) -> Node:
        """Inline the index bindings in an expression, and substitute the symbolic sizes."""
        values = {symbol: value for symbol, (_, value) in self._sizes.items()}
        return substitute(substitute(expr, self._bindings), values)

    def _upper_bound(self, extent: Node) -> int:
        """Return an upper bound on an extent, or 1 if the extent depends on the data."""
        most = int(self._analyzer.const_int_bound(self._with_sizes(extent)).max_value)
        return max(0, most) if most < 2**30 else 1

    def _inputs_of(self, expr: Node) -> Inputs:
        """Return the positions of the inputs that an expression is computed from."""
        sources = self._sources(expr)
        return tuple(position for param, position in self._inputs.items() if param in sources)

    def store(self, stmt: Node, path: Path, on_vectors: bool) -> Store:
        loops = [loop for loop in loops_in(path) if self._extents[key(loop)] != 1]
        is_binding = isinstance(stmt, tirx.Bind)
        return Store(
            self._access(_target(stmt), [] if is_binding else stmt.indices, loops),
            tuple(self._access(load.source, load.indices, loops) for load in loads(stmt.value)),
            tuple(self._operations(stmt.value)),
            tuple(Repeat(self._extents[key(loop)], LOOP_KINDS[loop.kind]) for loop in loops),
            on_vectors or (is_binding and any(x.kind == tirx.ForKind.VECTORIZED for x in loops)),
        )

    def _operations(self, value: Node) -> Iterator[Operation]:
        for node in find(value, *_OPERATIONS):
            if dtype := _float_type(node):
                name = op_name(node) if isinstance(node, tvm.ir.Call) else type(node).__name__
                yield Operation(name, dtype, tuple(map(self._inputs_of, _operands(node))))

    def _access(self, buffer: Node, indices: Sequence[Node], loops: Sequence[Node]) -> Access:
        base = self._base_buffer(buffer)
        resolved = [self._with_sizes(index) for index in indices]
        resolved = [index.base if isinstance(index, tirx.Ramp) else index for index in resolved]
        return Access(
            str(base.name),
            key(base) not in self._params,
            self._inputs_of(base),
            tuple(_stride(resolved, loop) for loop in loops),
        )

    def scratch(self, buffer: Node) -> Scratch:
        def size_at(value: int) -> int:
            values = defaultdict[int, int](lambda: value)
            with suppress(KeyError):
                return math.prod(int(evaluate(side, values)) for side in buffer.shape)
            return value  # the value depends on the data

        size = math.prod(map(self._upper_bound, buffer.shape)) * int(buffer.dtype.lanes)
        return Scratch(str(buffer.name), size, size_at(2 * _HUGE) > size_at(_HUGE))

    def sum_dtypes(self) -> Iterator[str]:
        """Yield the float type of each sum, and of each value that is computed from a sum."""

        def adds(expr: Node) -> bool:
            return any(map(self._is_sum, find(expr, tirx.Add, tvm.ir.Call)))

        holders = {key(target) for target, value in self._flows if adds(value)}
        for _, value in self._flows:
            for part in find(value, *_OPERATIONS):
                if (dtype := _float_type(part)) and (self._sources(part) & holders or adds(part)):
                    yield dtype

    def _is_sum(self, node: Node) -> bool:
        """Return whether a node adds floats that all come from the inputs, unlike `x + 1`."""
        adds = isinstance(node, tirx.Add) or op_name(node) == "fma"
        return adds and bool(_float_type(node)) and all(map(self._inputs_of, _operands(node)))


def _stride(resolved: Sequence[Node], loop: Node) -> int | None:
    """Return how far the loop's first iteration moves an index. See `Access.strides`."""
    if key(loop.loop_var) not in variables(resolved):
        return 0
    with suppress(KeyError):  # the value depends on the data
        first, second = (
            evaluate(resolved[-1], defaultdict(int, {key(loop.loop_var): value}))
            for value in (0, 1)
        )
        return int(second - first) or None
    return None
