"""Converts a lowered kernel's expressions and calls to records, with CUDA's semantics.

A pointer is never a value at run time. It is resolved here to the `Place` that it points at.

A PTX instruction names the registers that it writes, and may have a predicate. It becomes a call
that returns a vector, a store for each lane of that vector, and an `if` around them.
"""

import re
from collections import Counter
from dataclasses import replace

import tvm
from tvm import tirx

from mlckit.gpu.instruction_set import INSTRUCTIONS, NUMBERS, PTX_TYPES, table_name
from mlckit.gpu.lowering import INDEX_TEST, REGION_TEST
from mlckit.gpu.records import (
    Address,
    Body,
    Const,
    Evaluate,
    Expr,
    If,
    Let,
    Op,
    Place,
    Statement,
    Store,
    Var,
    bytes_of,
)
from mlckit.ir import nodes
from mlckit.ir.findings import Unsupported
from mlckit.ir.kernels import ptx_results
from mlckit.ir.nodes import Node, constant, key, op_name, operands
from mlckit.ir.printer import Printer, ptx_parts

ZERO = Const(0)
ONE = Const(1)
_ADDS_BYTES = ("ptr_byte_offset", "handle_add_byte_offset", "ptx.addr")
_SAME_ADDRESS = ("buffer_data", "reinterpret", "cuda.cvta_generic_to_shared")
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


_PAIR_CAST = re.compile(r"tvm_builtin_cast_(\w+)x2_(\w+)x2")  # what Tx.cast calls


def scalar_type(dtype: Node) -> str:
    """Return the type of one lane: "float32" for "float32x4"."""
    return str(dtype).split("x")[0]


def element_type(dtype: Node) -> str:
    """Return the type of one lane. Raises Unsupported if the simulator lacks that type."""
    name = scalar_type(dtype)
    if name not in NUMBERS:
        raise Unsupported(f"the type {name}")
    return name


def cast(value: Expr, dtype: str, lanes: int = 1) -> Expr:
    """Wrap a value in a cast, unless it already has the type."""
    return value if value.dtype == dtype else Op("Cast", (value,), dtype, lanes)


def advanced(place: Place, elements: Expr) -> Place:
    """Return the place that is `elements` elements after `place`."""
    if place.start == ZERO:
        return replace(place, start=elements)
    terms = cast(place.start, "int32"), cast(elements, "int32")
    return replace(place, start=Op("Add", terms))


def retyped(place: Place, dtype: str) -> Place:
    """Return the same address as a pointer to another type.

    Raises Unsupported if it may be misaligned.
    """
    old = bytes_of(place.dtype)
    new = bytes_of(dtype)
    first, remainder = divmod(place.steps[0] * old, new)
    if remainder or (old < new and place.start != ZERO):
        raise Unsupported(f"a pointer to {dtype} into {place.memory}, which may be misaligned")
    return replace(place, dtype=dtype, start=_times(place.start, old // new), steps=(first,))


class ExpressionReader:
    """Converts the expressions of one function, and tracks where its pointers point."""

    def __init__(self, body: Node) -> None:
        self.print = Printer()
        self.axes: dict[int, str] = {}  # the name of each thread index
        self.pointers: dict[int, Place] = {}  # where each buffer or pointer variable starts
        self.constants = _immutable_scalars(body)
        self._index_tests: list[Node] = []

    def expr(self, node: Node) -> Expr:
        """Convert an expression to a record of the expression's declared type."""
        return cast(self._promoted(node), element_type(node.ty.dtype))

    def _promoted(self, node: Node) -> Expr:
        """Convert an expression with C++'s integer promotion, which may widen its type."""
        if self.is_pointer(node):
            raise Unsupported(f"the address {self.print(node)}, used as a number")
        dtype = element_type(node.ty.dtype)
        lanes = node.ty.dtype.lanes
        match node:
            case tirx.Var():
                return Var(self.axes.get(key(node)) or self.print.define(node), dtype)
            case tvm.ir.TensorLoad() if key(node.source) in self.constants:
                return Var(self.print.define(node.source), dtype)
            case tvm.ir.TensorLoad():
                return self.place(node.source, node.indices)
            case tirx.Let():
                return self.expr(nodes.substitute(node.body, {key(node.var): node.value}))
            case tirx.IntImm() | tirx.FloatImm():
                return Const(node.value, dtype)
            case tvm.ir.Call():
                return self.call(node)
            case tirx.Shuffle():
                return self._shuffle(node, dtype)
        name = type(node).__name__
        args = operands(node)
        if lanes > 1 or not any(map(_is_narrow, args)):
            return Op(name, tuple(map(self.expr, args)), dtype, lanes)
        values = tuple(
            cast(self._promoted(arg), "int32") if _is_narrow(arg) else self.expr(arg)
            for arg in args
        )
        if isinstance(node, (tirx.Cast, *_COMPARISONS)):
            return Op(name, values, dtype)
        result = Op(name, values)
        # TVM keeps a signed quotient in a variable, unless it divides by a constant.
        is_kept = name == "FloorDiv" and dtype.startswith("int") and constant(node.b) is None
        return cast(result, dtype) if is_kept else result

    def _shuffle(self, node: Node, dtype: str) -> Op:
        """Convert a vector shuffle to the extraction of one lane, or to a vector of such lanes."""
        if len(node.vectors) == len(node.indices) == 1:
            return Op("Lane", (self.expr(node.vectors[0]), self.expr(node.indices[0])), dtype)
        lanes = [tirx.Shuffle([v], [n]) for v in node.vectors for n in range(v.ty.dtype.lanes)]
        chosen = tuple(self.expr(lanes[int(n)]) for n in node.indices)
        return Op("Vector", chosen, dtype, len(chosen))

    def call(self, call: Node) -> Expr:
        """Convert a call that returns a value.

        Raises Unsupported if the instruction table lacks it.
        """
        name = op_name(call)
        args = list(call.args)
        if name == "call_pure_extern" and args[0].value == INDEX_TEST:
            self._index_tests = args[1:]
            return ZERO
        if name == "call_extern" and args[0].value == REGION_TEST:
            return self.argument(args[1])
        if name == "cuda.ldg" and len(args) == 2:
            return self.load(args[0], "global", element_type(args[1].value), 1)
        if name not in INSTRUCTIONS or name.startswith("ptx."):
            raise Unsupported(f"a call to {self.print.callee(call)}")
        values = tuple(map(self.argument, args))
        if not str(call.ty).isalnum() or str(call.ty) == "void":
            return Op(name, values)
        return Op(name, values, element_type(call.ty.dtype), call.ty.dtype.lanes)

    def load(self, pointer: Node, space: str, dtype: str, lanes: int) -> Op:
        """Return a PTX load of `lanes` elements through a pointer."""
        args = self.argument(pointer), _string(space), _string(dtype), Const(lanes)
        return Op("ptx.ld", args, dtype, lanes)

    def argument(self, node: Node) -> Expr:
        """Convert an argument of an intrinsic, which may be a string, a pointer or a number."""
        if isinstance(node, tvm.ir.StringImm):
            return _string(str(node.value))
        return Address(self.address(node)) if self.is_pointer(node) else self.expr(node)

    def is_pointer(self, node: Node) -> bool:
        """Return whether an expression is an address. A shared-memory address may be a uint32."""
        if not isinstance(node.ty, tvm.ir.PrimType):
            return True
        if str(node.ty.dtype) != "uint32":
            return False
        match node:
            case tirx.Add():
                return self.is_pointer(node.a) or self.is_pointer(node.b)
            case tvm.ir.Call():
                return op_name(node) in ("cuda.cvta_generic_to_shared", "ptx.addr")
            case tvm.ir.TensorLoad():
                return key(node.source) in self.constants and key(node.source) in self.pointers
        return key(node) in self.pointers

    def address(self, pointer: Node) -> Place:
        """Resolve a pointer to a place, typed as the pointer's declared element type."""
        place = self.untyped_address(pointer)
        dtype = getattr(getattr(pointer.ty, "element_type", None), "dtype", None)
        if dtype is None or not dtype.bits or (place.dtype == "uint8" and place.start != ZERO):
            return place
        return retyped(place, element_type(dtype))

    def untyped_address(self, pointer: Node) -> Place:
        """Resolve a pointer to a place, keeping the element type of what it was derived from."""
        variable = pointer.source if isinstance(pointer, tvm.ir.TensorLoad) else pointer
        if key(variable) in self.pointers:
            return self.pointers[key(variable)]
        if isinstance(pointer, tirx.Add):
            base, amount = sorted((pointer.a, pointer.b), key=self.is_pointer, reverse=True)
            return _advanced_by_bytes(self.address(base), self.expr(amount))
        name = op_name(pointer) if isinstance(pointer, tvm.ir.Call) else ""
        args = list(pointer.args) if name else []
        if name in _SAME_ADDRESS and self.is_pointer(args[0]):
            return self.address(args[0])
        if name in _ADDS_BYTES:
            return _advanced_by_bytes(self.address(args[0]), self.expr(args[1]))
        if name == "address_of" and isinstance(args[0], tvm.ir.TensorLoad):
            place = self.place(args[0].source, args[0].indices)
            return replace(place, steps=place.steps[:1])
        if name == "tvm_access_ptr":
            start = retyped(self.untyped_address(args[1]), element_type(args[0].ty.dtype))
            return advanced(start, self.expr(args[2]))
        if name == "cuda.func_call" and args[0].value == "tvm_builtin_pointer_offset":
            return advanced(self.address(args[1]), self.expr(args[2]))
        raise Unsupported(f"a pointer from {self.print.callee(pointer) if name else 'a number'}")

    def place(self, buffer: Node, indices: Node) -> Place:
        """Convert an access to a flat buffer, with any per-axis bounds checks in its index."""
        if buffer.scope().startswith("wmma"):
            raise Unsupported(f"an access to one element of the fragment {buffer.name}")
        (index,) = indices
        width = buffer.dtype.lanes
        base = retyped(self.untyped_address(buffer), element_type(buffer.dtype))
        rows = [0]
        if isinstance(index, tirx.Ramp) and (stride := constant(index.stride)) is not None:
            rows = [lane * stride for lane in range(int(index.lanes))]
            index = index.base
        elif isinstance(index, tirx.Broadcast):  # every lane has the same element
            rows = [0] * int(index.lanes)
            index = index.value
        elif width > 1 and not index.ty.is_scalar():
            raise Unsupported(f"a vector of indices into the vectors of {buffer.name}")
        outer = self._index_tests
        self._index_tests = []
        start = self._promoted(index)
        tests = tuple(map(self.expr, self._index_tests))
        self._index_tests = outer
        axes = tuple(zip(tests, tests[len(tests) // 2 :], strict=False))
        steps = tuple(base.steps[0] + row * width + lane for row in rows for lane in range(width))
        return replace(advanced(base, _times(start, width)), steps=steps, axes=axes)


def read_call(reader: ExpressionReader, call: Node, text: str) -> Body:
    """Convert a call that is made for its side effect to statements."""
    name = op_name(call)
    args = list(call.args)
    if name.startswith("ptx."):
        return _read_ptx(reader, call, text)
    if name == "s_tir.cp_async_raw":  # from a software pipeline
        target, source = (
            Address(advanced(reader.address(args[n]), reader.expr(args[n + 1]))) for n in (0, 2)
        )
        size = reader.expr(args[4])
        read = Op("Select", (reader.expr(args[5]), size, ZERO)) if args[5:] else size
        return (Evaluate(text, Op("copy", (target, source, size, read, _string("ca")))),)
    if name == "cuda.ldg" and len(args) > 2:
        *targets, source, dtype, _, _ = args
        value = reader.load(source, "global", element_type(dtype.value), len(targets))
        return _store_lanes(value, [reader.address(target) for target in targets], call, text)
    if name == "cuda.func_call" and (types := _PAIR_CAST.fullmatch(str(args[0].value))):
        old, new = types.groups()
        converted = cast(_pair(reader.address(args[2]), old), new, lanes=2)
        return (Store(text, _pair(reader.address(args[1]), new), converted),)
    return (Evaluate(text, reader.call(call)),)


def _is_narrow(expr: Node) -> bool:
    """Return whether an expression is an integer of fewer than 32 bits."""
    return str(expr.ty) in ("int8", "uint8", "int16", "uint16")


def _times(index: Expr, factor: int) -> Expr:
    """Multiply an index by a constant."""
    if factor == 1 or index == ZERO:
        return index
    return Op("Mul", (index, Const(factor)))


def _advanced_by_bytes(place: Place, amount: Expr) -> Place:
    """Return the place that is `amount` bytes after `place`."""
    if isinstance(amount, Const) and int(amount.value) % bytes_of(place.dtype) == 0:
        return replace(place, steps=(place.steps[0] + int(amount.value) // bytes_of(place.dtype),))
    return advanced(retyped(place, "uint8"), cast(amount, "int32"))


def _immutable_scalars(body: Node) -> set[int]:
    """Return the keys of the scalar buffers that are stored once and whose address is never taken.

    TIRx makes such a buffer for each `x = ...`. Simulating it as a variable is faster.
    """
    stores = Counter(key(store.buffer) for store in nodes.stores_in(body))
    once = {buffer for buffer in nodes.scalar_variables(body) if stores[buffer] == 1}
    for call in nodes.calls_in(body):
        escaping = (
            call.args if op_name(call) in ("address_of", "buffer_data") else ptx_results(call)
        )
        once -= {key(getattr(each, "source", each)) for each in escaping}
    return once


def _string(text: str) -> Const:
    return Const(text, "str")


def _pair(place: Place, dtype: str) -> Place:
    """Return the place of two adjacent elements of `dtype` at an address."""
    place = retyped(place, dtype)
    return replace(place, steps=(place.steps[0], place.steps[0] + 1))


def _as_register(value: Expr, dtype: str) -> Expr:
    """Reinterpret a value's bits as another type of the same size, or else cast it."""
    if value.dtype == dtype or bytes_of(value.dtype) != bytes_of(dtype):
        return cast(value, dtype)
    return Op("reinterpret", (value,), dtype)


def _vector(reader: ExpressionReader, registers: list[Node], dtype: str) -> Op:
    """Pack PTX registers into one vector."""
    lanes = tuple(_as_register(reader.expr(register), dtype) for register in registers)
    return Op("Vector", lanes, dtype, len(lanes))


def _store_lanes(value: Op, places: list[Place], call: Node, text: str) -> Body:
    """Return statements that evaluate a vector once, and store one lane in each place."""
    vector = Var(f"the result of call {key(call)}", value.dtype)
    statements: list[Statement] = [Let(text, vector, value)]
    for n, place in enumerate(places):
        lane = Op("Lane", (vector, Const(n)), value.dtype)
        statements.append(Store(text, place, _as_register(lane, place.dtype)))
    return tuple(statements)


def _read_ptx(reader: ExpressionReader, call: Node, text: str) -> Body:
    """Convert a PTX instruction with its result registers and its predicate."""
    name = table_name(op_name(call))
    operands, words, flags = ptx_parts(call)
    known = INSTRUCTIONS[name].modifiers if name in INSTRUCTIONS else ()
    has_a_sink = any(re.fullmatch(r"s\d+", flag) for flag in flags)
    if not known or has_a_sink or not set(words) <= set(known):
        raise Unsupported(f"a call to {reader.print.callee(call)}")
    predicate = reader.expr(operands.pop()) if "pred" in flags else None
    results = [reader.place(result.source, result.indices) for result in ptx_results(call)]
    operation = _ptx_operation(reader, call, operands[len(results) :], words, len(results))
    body = _store_lanes(operation, results, call, text) if results else (Evaluate(text, operation),)
    if predicate is None:
        return body
    lost = [] if "keep" in flags else results
    otherwise = tuple(Store(text, place, Op("undefined", (), place.dtype)) for place in lost)
    return (If(text, cast(predicate, "bool"), body, otherwise),)


def _ptx_operation(
    reader: ExpressionReader, call: Node, inputs: list[Node], words: list[str], results: int
) -> Op:
    """Build the intrinsic for a PTX instruction. `words` are the modifiers in its name."""
    name = table_name(op_name(call))
    dtypes = [PTX_TYPES[word] for word in words if word in PTX_TYPES]
    space = next(
        (word.split(":")[0] for word in words if word.startswith(("global", "shared"))), ""
    )
    args: tuple[Expr, ...]
    if name == "ptx.ld":
        return reader.load(inputs[0], space, dtypes[0], results)
    if name == "ptx.st":  # it has the arguments of a load, and then the value
        value = _vector(reader, inputs[1:], dtypes[0])
        return Op(name, (*reader.load(inputs[0], space, dtypes[0], value.lanes).args, value))
    if name == "ptx.ldmatrix":
        args = reader.argument(inputs[0]), Const(results), Const("trans" in words, "bool")
        return Op(name, args, "uint32", results)
    if name == "ptx.mma":
        steps = 2 if "m16n8k16" in words else 1
        a = _vector(reader, inputs[: 2 * steps], "uint32")
        b = _vector(reader, inputs[2 * steps : 3 * steps], "uint32")
        sums = _vector(reader, inputs[3 * steps :], "float32")
        return Op(name, (a, b, sums, _string(dtypes[1]), Const(8 * steps)), "float32", 4)
    args = tuple(map(reader.argument, inputs))
    if name == "copy":
        read = args[3] if args[3:] else args[2]
        if op_name(call).endswith("ignore_src"):
            read = Op("Select", (cast(args[3], "bool"), ZERO, args[2]))
        args = *args[:3], read, _string("cg" if "cg" in words else "ca")
    return Op(name, args)
