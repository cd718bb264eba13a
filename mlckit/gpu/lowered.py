"""Converts a lowered TVM program to the simulator's records, and measures its memory.

Each record keeps the text and the line of the statement that the student wrote, where there is
one. A construct that has no record raises Unsupported.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import tirx

from mlckit.gpu.instruction_set import is_legal_vector
from mlckit.gpu.lowered_expressions import (
    ONE,
    ZERO,
    ExpressionReader,
    element_type,
    read_call,
    scalar_type,
)
from mlckit.gpu.lowering import TILE_OPERATION, kernels_of, lines_as_written, loops_as_written
from mlckit.gpu.records import (
    Allocate,
    Allocations,
    Barrier,
    Body,
    Declare,
    Evaluate,
    Footprint,
    For,
    Function,
    If,
    KernelLaunch,
    Let,
    Op,
    Place,
    Store,
    Var,
    While,
    bytes_of,
    map_bodies,
)
from mlckit.ir import nodes
from mlckit.ir.findings import Unsupported
from mlckit.ir.nodes import (
    Node,
    SourcePlace,
    calls_in,
    children,
    constant,
    find,
    key,
    op_name,
    thread_of,
)
from mlckit.ir.program import Module

_SCOPES = (
    "global",
    "shared",
    "shared.dyn",
    "local",
    "wmma.matrix_a",
    "wmma.matrix_b",
    "wmma.accumulator",
)


def read_functions(lowered: Module, module: Module) -> dict[str, Function]:
    """Convert the host function and each kernel to records. Raises Unsupported.

    `module` is the program before lowering, which supplies the text that findings quote.
    """
    source = _Source(lines_as_written(module), loops_as_written(module), _pool_offsets(module))
    sizes = dynamic_bytes(lowered)
    names = ["main", *kernels_of(lowered)]
    return {name: _Reader(lowered[name], source, sizes.get(name, 0)).read(name) for name in names}


def read_host(lowered: Module) -> Function:
    """Convert only the host function to records. Raises Unsupported."""
    return _Reader(lowered["main"], _Source({}, {}, {}), 0).read("main")


def footprints(lowered: Module) -> dict[str, Footprint]:
    """Return the memory that each kernel allocates, by the kernel's name."""

    def sizes(name: str, scope: str) -> Allocations:
        # A pool of dynamic shared memory is declared with size 0, and the launch gives its size.
        default = at_launch.get(name, 0) if scope == "shared.dyn" else 0
        buffers = [allocation.buffer for allocation in find(lowered[name].body, tirx.AllocBuffer)]
        return Allocations(
            (str(buffer.name), size_of(buffer) * max(1, buffer.dtype.bits // 8) or default)
            for buffer in buffers
            if re.fullmatch(scope, buffer.scope())
        )

    at_launch = dynamic_bytes(lowered)
    scopes = ("shared", "shared.dyn", "local.*", "global.*")
    return {
        name: Footprint(*(sizes(name, scope) for scope in scopes)) for name in kernels_of(lowered)
    }


def dynamic_bytes(lowered: Module) -> dict[str, int]:
    """Return the dynamic shared memory that each kernel's launch asks for, or 0 if it varies."""
    return {
        str(call.args[0].value): constant(call.args[-1]) or 0
        for call in _launches(lowered)
        if list(call.attrs.launch_params)[-1:] == ["tirx.use_dyn_shared_memory"]
    }


def host_allocated_buffers(lowered: Module) -> list[tuple[str, str]]:
    """Return the name and scope of each shared or local buffer that the host passes to a kernel."""
    body = lowered["main"].body
    passed = nodes.variables(_launches(lowered))
    buffers = [stmt.buffer for stmt in find(body, tirx.AllocBuffer, tirx.DeclBuffer)]
    return [(str(b.name), b.scope()) for b in buffers if b.scope() != "global" and key(b) in passed]


def overwide_vectors(lowered: Module) -> list[str]:
    """Return the program's vector types that are too wide for TVM's CUDA to compile."""
    illegal = set()
    for vector in find(list(lowered.functions.values()), tirx.Broadcast, tvm.ir.TensorLoad):
        dtype = vector.ty.dtype
        is_broadcast = isinstance(vector, tirx.Broadcast)
        if not is_legal_vector(scalar_type(dtype), dtype.lanes, is_broadcast):
            illegal.add(str(dtype))
    return sorted(illegal)


def size_of(buffer: Node) -> int:
    """Return the number of scalars in a buffer, or 0 if its shape is not constant."""
    return int(math.prod(constant(size) or 0 for size in buffer.shape) * buffer.dtype.lanes)


def _launches(lowered: Module) -> list[Node]:
    """Return the host function's calls to kernels."""
    calls = calls_in(lowered["main"].body)
    return [call for call in calls if op_name(call) == "call_ffi_kernel"]


@dataclass(frozen=True)
class _Source:
    """Facts about the program as it was written, which lowering loses."""

    lines: Mapping[SourcePlace, str]
    loops: Mapping[tuple[str, SourcePlace], SourcePlace]
    pool_offsets: Mapping[str, int]


def _pool_offsets(module: Module) -> dict[str, int]:
    """Return the element offset of each buffer that may be part of a shared-memory pool.

    Lowering adds this offset to the buffer's indices.
    """
    buffers = [declaration.buffer for declaration in find(module["main"].body, tirx.DeclBuffer)]
    names = Counter(str(buffer.name) for buffer in buffers)
    firsts = {str(buffer.name): constant(buffer.elem_offset) for buffer in buffers}
    return {name: first for name, first in firsts.items() if names[name] == 1 and first is not None}


def _copies_onto_itself(stmt: Node) -> bool:
    """Return whether a statement is `shared[i] = shared[i]`.

    A reduction across warps leaves such a store, and TVM drops it from the generated code.
    """
    return (
        isinstance(stmt, tirx.BufferStore)
        and isinstance(stmt.value, tvm.ir.TensorLoad)
        and stmt.buffer.scope().startswith("shared")
        and key(stmt.buffer) == key(stmt.value.source)
        and tvm_ffi.structural_equal(stmt.indices, stmt.value.indices)
    )


class _Reader(ExpressionReader):
    """Converts the statements of one lowered function to records."""

    def __init__(self, func: Node, source: _Source, dynamic: int) -> None:
        super().__init__(func.body)
        self.func = func
        self.source = source
        self.dynamic_bytes = dynamic
        self.pools: set[str] = set()

    def read(self, function_name: str) -> Function:
        params = tuple(self.print.define(param) for param in self.func.params)
        for var, name in zip(self.func.params, params, strict=True):
            if not isinstance(var.ty, tvm.ir.PrimType):
                self.pointers[key(var)] = Place(name, "uint8", ZERO, (0,))
        return Function(function_name, params, self.body(self.func.body))

    def body(self, stmt: Node) -> Body:
        """Convert any statement to zero or more records, labelled with their source lines."""
        if thread := thread_of(stmt):
            self.axes[key(thread[0])] = thread[1]
            self.print.rename(thread[0], thread[1])
        if thread or isinstance(stmt, tirx.SeqStmt | tirx.AttrStmt):
            inside = tuple(line for child in children(stmt) for line in self.body(child))
            return self.annotated(stmt, inside)
        place = nodes.place_of(stmt)
        match stmt:
            case tirx.AllocBuffer():
                return () if key(stmt.buffer) in self.constants else self.allocation(stmt.buffer)
            case tirx.DeclBuffer():
                return self.declaration(stmt)
            case tirx.For():
                name = str(stmt.loop_var.name)
                keys = ((name, nodes.place_of(inner)) for inner, _ in nodes.walk(stmt))
                place = next(filter(None, map(self.source.loops.get, keys)), ())
        return self.located(self.statement(stmt), place, isinstance(stmt, tirx.Evaluate))

    def located(self, body: Body, place: SourcePlace, is_deep: bool) -> Body:
        """Give statements the text and the lines of a place in the source, if it is known.

        `is_deep` also gives them to nested statements.
        """
        if place not in self.source.lines:
            return body
        if is_deep:
            body = tuple(map_bodies(s, lambda b: self.located(b, place, is_deep)) for s in body)
        lines = tuple(line for line, _ in place)
        return tuple(replace(s, text=self.source.lines[place], lines=lines) for s in body)

    def annotated(self, stmt: Node, inside: Body) -> Body:
        """Apply a statement's attribute, if it has one, to the records inside it.

        TVM represents a software pipeline's commits and waits as attributes.
        """
        attribute = getattr(stmt, "attr_key", "")
        if attribute == "async_commit_queue_scope":
            return *inside, Evaluate("commit the copies", Op("ptx.cp_async_commit_group"))
        if attribute == "async_wait_inflight_count":
            wait = Op("ptx.cp_async_wait_group", (self.expr(stmt.value),))
            return Evaluate("wait for the copies", wait), *inside
        if attribute == TILE_OPERATION:
            return self.located(inside, nodes.place_of(stmt), is_deep=True)
        return inside

    def statement(self, stmt: Node) -> Body:
        """Convert a statement that is not a sequence, an attribute or a buffer's definition."""
        if isinstance(stmt, tirx.Evaluate) and not isinstance(stmt.value, tvm.ir.Call):
            return ()
        if _copies_onto_itself(stmt):
            return ()
        text = self.print.header(stmt)
        match stmt:
            case tirx.Bind():
                return self.binding(stmt.var, stmt.value, text)
            case tirx.BufferStore() if key(stmt.buffer) in self.constants:
                return self.binding(stmt.buffer, stmt.value, text)
            case tirx.BufferStore():
                return (Store(text, self.place(stmt.buffer, stmt.indices), self.expr(stmt.value)),)
            case tirx.IfThenElse():
                return (If(text, self.expr(stmt.condition), *map(self.body, children(stmt))),)
            case tirx.For():
                var = Var(self.print.define(stmt.loop_var))
                start = self.expr(stmt.min)
                step = ONE if stmt.step is None else self.expr(stmt.step)
                return (For(text, var, start, self.expr(stmt.extent), step, self.body(stmt.body)),)
            case tirx.While():
                return (While(text, self.expr(stmt.condition), self.body(stmt.body)),)
            case tirx.Evaluate(value=call) if op_name(call) == "tvm_storage_sync":
                return (Barrier(text, "warp" if call.args[0].value == "warp" else "block"),)
            case tirx.Evaluate(value=call) if op_name(call) == "call_ffi_kernel":
                return (self.launch(call),)
            case tirx.Evaluate(value=call):
                return read_call(self, call, text)
        raise Unsupported(f"a {type(stmt).__name__} statement")

    def binding(self, var: Node, value: Node, text: str) -> Body:
        """Convert a variable's definition. For a pointer, only the offset is kept at run time."""
        name = self.print.define(var)
        if not self.is_pointer(value):
            bound = self.expr(value)
            return (Let(text, Var(name, bound.dtype), bound),)
        place = self.address(value)
        if place.start == ZERO:
            self.pointers[key(var)] = place
            return ()
        start = Var(name, place.start.dtype)
        self.pointers[key(var)] = replace(place, start=start, axes=())
        return (Let(text, start, place.start),)

    def allocation(self, buffer: Node) -> Body:
        """Convert a buffer's allocation, and register the buffer as a pointer."""
        name = self.print.define(buffer)
        scope = buffer.scope()
        size = size_of(buffer)
        if scope not in _SCOPES:
            raise Unsupported(f'buffer {name} in the scope "{scope}"')
        dtype = element_type(buffer.dtype)
        if scope == "shared.dyn" and not size:  # the launch gives its size
            size = self.dynamic_bytes // bytes_of(dtype)
        if not size:
            raise Unsupported(f"buffer {name}, whose shape is only known while it runs")
        space = scope.removesuffix(".dyn")
        if space == "shared" and dtype == "uint8":
            self.pools.add(name)
        self.pointers[key(buffer)] = Place(name, dtype, ZERO, (0,))
        return (Allocate(name, name, space, dtype, size),)

    def declaration(self, stmt: Node) -> Body:
        """Convert a view of another buffer. Only a part of a pool becomes a buffer of its own."""
        buffer = stmt.buffer
        if buffer.scope() == "tmem":
            raise Unsupported(f"{buffer.name}, which is in Blackwell's tensor memory")
        base = self.untyped_address(stmt.data)
        first = self.source.pool_offsets.get(str(buffer.name))
        if base.memory not in self.pools or first is None or base.start != ZERO:
            self.pointers[key(buffer)] = base
            return ()
        name = self.print.define(buffer)
        dtype = element_type(buffer.dtype)
        first *= buffer.dtype.lanes
        first_byte = base.steps[0] * bytes_of(base.dtype) + first * bytes_of(dtype)
        self.pointers[key(buffer)] = Place(name, dtype, ZERO, (-first,))
        return (Declare(name, name, base.memory, dtype, first_byte, size_of(buffer)),)

    def launch(self, call: Node) -> KernelLaunch:
        """Convert the host's call to a kernel. Its last arguments are the launch's extents."""
        kernel, *rest = call.args
        axes = list(map(str, call.attrs.launch_params))
        passed = rest[: len(rest) - len(axes)]
        arguments = tuple(
            self.untyped_address(value).memory if self.is_pointer(value) else self.expr(value)
            for value in passed
        )
        sizes = tuple(zip(axes, map(self.expr, rest[len(passed) :]), strict=True))
        return KernelLaunch(str(kernel.value), str(kernel.value), arguments, sizes)
