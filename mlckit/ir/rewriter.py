"""Rewrites a function as plain serial loops, with a hook at every access, loop and block.

Blocks, views and scratch allocations disappear, and buffers keep their shapes. A subclass fills in
the hooks with statements of its own, and the result compiles like any other function.
"""

from dataclasses import dataclass
from functools import reduce

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.findings import Unsupported
from mlckit.ir.nodes import (
    DIVISIONS,
    Node,
    children,
    constant,
    find,
    is_call,
    key,
    keys,
    loads,
    op_name,
    thread_of,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module, imports_code, is_pure
from mlckit.ir.signature import size_variables

PIPELINE = "mlckit.plain"

Code = list[Node]  # a sequence of statements
CONCURRENT_KINDS = (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED)


@dataclass(frozen=True)
class Access:
    """An access to one element of a buffer.

    For a view, `parent` is the same access in its source.
    """

    buffer: Node
    indices: list[Node]  # ready to run
    written_as: list[Node]  # as the student wrote them
    parent: "Access | None" = None

    @property
    def root(self) -> "Access":
        """The same access, in the buffer that owns the memory."""
        return self.parent.root if self.parent else self


def sequence(code: Code) -> Node:
    """Combine any number of statements into one."""
    if len(code) > 1:
        return tirx.SeqStmt(code)
    return code[0] if code else tirx.Evaluate(0)


def when(condition: Node, then: Code, otherwise: Code | None = None) -> Code:
    """Return an `if` statement as code. A constant condition is folded away."""
    if constant(condition) is not None:
        return then if constant(condition) else otherwise or []
    if not then and not otherwise:
        return []
    return [tirx.IfThenElse(condition, sequence(then), sequence(otherwise) if otherwise else None)]


def any_of(conditions: list[Node]) -> Node:
    """Return the disjunction of the conditions, which is false if there are none."""
    return reduce(tirx.Or, conditions) if conditions else tirx.const(False)


def as_int64(value: Node) -> Node:
    """Convert a number or an expression to int64."""
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def equals(value: Node, number: int) -> Node:
    """Return the condition that an integer of any type has this value."""
    return tirx.EQ(as_int64(value), as_int64(number))


def leave(status: int = 0) -> Node:
    """Return a statement that ends the function."""
    return tirx.Return(tirx.const(status))


def serial_loop(var: Node, start: Node, extent: Node, body: Code, step: Node = None) -> Node:
    return tirx.For(var, start, extent, tirx.ForKind.SERIAL, sequence(body), step=step)


def can_overflow(divisor: Node) -> bool:
    """Return whether a divisor is signed, so that dividing the lowest integer by -1 traps."""
    return str(divisor.ty.dtype).startswith("int")


def load(buffer: Node, *indices: Node) -> Node:
    return tirx.BufferLoad(buffer, list(map(tirx.convert, indices)))


def store(buffer: Node, value: Node, *indices: Node) -> Node:
    return tirx.BufferStore(buffer, value, list(map(tirx.convert, indices)))


def new_module(params: list[Node], body: Node) -> Module:
    """Wrap generated code as the `main` of a module. The function returns an int32."""
    func = tirx.PrimFunc(params, body, tvm.ir.PrimType("int32"))
    attributes = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
    return tvm.IRModule({"main": func.with_attrs(attributes)})


def is_out_of_bounds(indices: Node, shape: Node) -> Node:
    """Return the condition that some index is outside its axis."""
    sides = zip(map(as_int64, indices), map(as_int64, shape), strict=True)
    return any_of([tirx.Or(index < 0, index >= size) for index, size in sides])


class Rewriter:
    """Rewrites `main`. A subclass overrides the `on_` hooks, which return statements to insert."""

    def __init__(self, module: Module) -> None:
        self._imports_code = bool(imports_code(module))
        module = s_tir.transform.LowerInitBlock()(module)
        # TVM moves each scratch buffer into the innermost loop that holds all its uses. Inside a
        # parallel loop that gives each iteration its own copy, so do the same here.
        func = s_tir.transform.PlanAndUpdateBufferAllocationLocation()(module)["main"]
        self.func = func.with_body(nodes.launches_as_loops(func.body))
        self.on_gpu = any(map(thread_of, find(self.func.body, tirx.For)))
        self.depends = nodes.Dependencies(self.func.body)
        self.extra: list[Node] = []  # parameters to add; the caller passes zeros for them
        self.loops: list[Node] = []  # around the statement being rewritten
        self.block = ""
        self.statement_text = ""
        self.print = Printer()
        self.storage = {key(param): param for param in self.func.params}
        self.sizes = keys(size_variables(self.func))
        self._views: dict[int, Node] = {}

    def on_read(self, access: Access) -> Code:
        return []

    def on_write(self, access: Access) -> Code:
        return []

    def on_divide(self, dividend: Node, divisor: Node, written_as: Node) -> Code:
        return []

    def on_opaque_call(self, call: Node) -> Code:
        """Return the code for a call whose effect on memory is unknown."""
        prefix = "T." if isinstance(call.op, tvm.ir.Op) else ""
        raise Unsupported(f"a call to {prefix}{op_name(call)}")

    def on_allocate(self, buffer: Node) -> Code:
        return []

    def on_axis(self, axis: Node, binding: Node) -> Code:
        return []

    def on_loop(self, loop: Node) -> tuple[Code, Code]:
        """Return the code to put before a loop, and the code to start each iteration with."""
        return [], []

    def new_buffer(self, shape: Node, dtype: str, name: str) -> Node:
        """Add a buffer as an extra parameter of the rewritten function, and return it."""
        self.extra.append(tirx.decl_buffer(list(shape), dtype, name, layout=None))
        return self.extra[-1]

    def finish(self, code: Code) -> Module:
        """Return the module whose `main` has this code, and the original and extra parameters."""
        return new_module([*self.func.params, *self.extra], sequence(code))

    def statement(self, stmt: Node) -> Code:
        """Return the rewritten code for a statement, with the hooks' code inserted."""
        if isinstance(stmt, tirx.SeqStmt | tirx.AttrStmt):
            return [line for child in children(stmt) for line in self.statement(child)]
        if isinstance(stmt, s_tir.SBlockRealize):
            return self._block(stmt)
        if isinstance(stmt, tirx.AllocBuffer):
            return self._allocate(stmt.buffer)
        if isinstance(stmt, tirx.DeclBuffer):
            return self._alias(stmt)
        self.statement_text = self.print.header(stmt)
        match stmt:
            case tirx.BufferStore():
                return self.store_statement(stmt)
            case tirx.For() | tirx.While():
                return self._loop(stmt)
            case tirx.Bind(value=value):
                return [*self.watch(value), tirx.Bind(stmt.var, self.value(value))]
            case tirx.IfThenElse(condition=test):
                return self.watch(test) + when(
                    self.value(test), *map(self.statement, children(stmt))
                )
            case tirx.AssertStmt():
                return self.watch(stmt.condition)  # the real run enforces it
            case tirx.Return():
                return [*self.watch(stmt.value), leave()]
            case tirx.Evaluate(value=value):
                if is_call(value, "break_loop", "continue_loop"):
                    return [stmt]
                return [] if is_call(value, "assume", "tvm_storage_sync") else self.watch(value)
        raise Unsupported(f"a {type(stmt).__name__} statement")

    def store_statement(self, stmt: Node) -> Code:
        code = self.watch(stmt.value) + self._each_lane(stmt.buffer, stmt.indices, self.on_write)
        target = self.access(stmt.buffer, stmt.indices).root
        memory = self.storage[key(target.buffer)]
        return [*code, store(memory, self.value(stmt.value), *target.indices)]

    def watch(self, expr: Node) -> Code:
        """Return the hooks' code for each read and division in `expr`, in evaluation order."""
        if isinstance(expr, tirx.Var) and not isinstance(expr.ty, tvm.ir.PrimType):
            raise Unsupported(f"a pointer to {expr.name}")
        if isinstance(expr, tirx.Var | tvm.ir.expr.Constant):
            return []
        if isinstance(expr, tvm.ir.TensorLoad):
            return self._each_lane(expr.source, expr.indices, self.on_read)
        if isinstance(expr, tirx.Let):
            return self.watch(expr.value) + self.watch(_inline(expr))
        if branches := self._branches(expr):
            test, *sides = branches
            return self.watch(test) + when(self.value(test), *map(self.watch, sides))
        if isinstance(expr, tvm.ir.Call) and not is_pure(expr, self._imports_code):
            return self.on_opaque_call(expr)
        code = [line for operand in _operands(expr) for line in self.watch(operand)]
        if isinstance(expr, DIVISIONS) and "int" in str(expr.ty):
            for dividend, divisor in zip(_lanes(expr.a), _lanes(expr.b), strict=True):
                if not constant(divisor):
                    code += self.on_divide(self.value(dividend), self.value(divisor), expr.b)
        return code

    def _branches(self, expr: Node) -> list[Node]:
        """Split a short-circuit expression into its condition, its true side and its false side.

        Returns [] if both sides are always evaluated. On a CPU, TVM evaluates both sides of `and`
        and `or`. It does so for T.Select too, unless a side loads something and the expression is
        not in a vectorized loop.
        """
        if is_call(expr, "if_then_else"):
            return list(expr.args)
        if self.on_gpu and isinstance(expr, tirx.And | tirx.Or) and expr.ty.is_scalar():
            if isinstance(expr, tirx.And):  # in CUDA these stop early, as in C
                return [expr.a, expr.b, tirx.const(False)]
            return [expr.a, tirx.const(True), expr.b]
        if isinstance(expr, tirx.Select) and expr.condition.ty.is_scalar():
            sides = [expr.true_value, expr.false_value]
            in_vector = any(loop.kind == tirx.ForKind.VECTORIZED for loop in self.loops)
            return [expr.condition, *sides] if loads(sides) and not in_vector else []
        return []

    def value(self, expr: Node) -> Node:
        """Return `expr` with its loads redirected to the rewritten function's buffers."""

        def redirect(node: Node) -> Node:
            source = self._resolve(node.source, list(node.indices), []).root
            return load(self.storage[key(source.buffer)], *source.indices)

        def make_lazy(node: Node) -> Node:
            return tirx.if_then_else(*branches) if (branches := self._branches(node)) else node

        lazy = (tirx.Select, tirx.And, tirx.Or), make_lazy
        expr = tvm_ffi.structural_map(
            expr, [(tirx.Let, _inline), (tvm.ir.Call, _without_likely), lazy]
        )
        return tvm_ffi.structural_map(expr, (tvm.ir.TensorLoad, redirect))

    def access(self, buffer: Node, indices: Node) -> Access:
        return self._resolve(buffer, list(map(self.value, indices)), list(indices))

    def _resolve(self, buffer: Node, indices: list[Node], written_as: list[Node]) -> Access:
        """Follow an access through any views to the buffer that owns the memory."""
        view = self._views.get(key(buffer))
        if view is None:
            if key(buffer) not in self.storage:
                raise Unsupported(f"buffer {buffer.name}, whose memory comes from elsewhere")
            return Access(buffer, indices, written_as)
        source, outer = view(indices)
        return Access(buffer, indices, written_as, self._resolve(source, outer, outer))

    def _each_lane(self, buffer: Node, indices: Node, hook: Node) -> Code:
        """Return a hook's code for an access, repeated for each lane if it is a vector."""
        code = [line for index in indices for line in self.watch(index)]
        if all(index.ty.is_scalar() for index in indices):
            return [*code, *hook(self.access(buffer, indices))]
        *leading, last = indices
        if not isinstance(last, tirx.Ramp):
            accesses = (self.access(buffer, [*leading, index]) for index in _lanes(last))
            return [*code, *(line for access in accesses for line in hook(access))]
        lane = tirx.Var("lane", last.base.ty)
        body = hook(self.access(buffer, [*leading, last.base + lane * last.stride]))
        lanes = last.lanes.astype(lane.ty.dtype)
        return [*code, serial_loop(lane, lanes * 0, lanes, body)]

    def _loop(self, loop: Node) -> Code:
        if isinstance(loop, tirx.While):
            before, body = self.on_loop(loop)
            body += self.watch(loop.condition)
            body += when(tirx.Not(self.value(loop.condition)), [tirx.Evaluate(tirx.break_loop())])
            always = tirx.likely(tirx.const(True))  # TVM refuses a constant as a loop's condition
            return [*before, tirx.While(always, sequence(body + self.statement(loop.body)))]
        code = self.watch(loop.min) + self.watch(loop.extent)
        self.loops.append(loop)
        before, body = self.on_loop(loop)
        body += self.statement(loop.body)
        self.loops.pop()
        start = self.value(loop.min)
        extent = self.value(loop.extent)
        rewritten = serial_loop(loop.loop_var, start, extent, body, loop.step)
        return [*code, *before, *when(self._repeats_for_other_threads(loop), [], [rewritten])]

    def _repeats_for_other_threads(self, loop: Node) -> Node:
        """Return the condition under which a bound loop is skipped.

        All the threads of a block share one pass of a cooperative fetch, so the serial program runs
        it only once.
        """
        if not (thread := thread_of(loop)):
            return tirx.const(False)
        bound = filter(thread_of, self.loops)
        same = (other for other in bound if other.thread_binding.thread_tag == thread[1])
        unused = [other for other in same if key(other.loop_var) not in self.depends.of(loop)]
        return any_of([tirx.NE(other.loop_var, other.min) for other in unused])

    def _block(self, realize: Node) -> Code:
        block = realize.block
        outer = self.block
        self.block = str(block.name_hint) if block.name_hint not in ("", "root") else outer
        self.statement_text = f"T.where({self.print(realize.predicate)})"
        test = self.watch(realize.predicate)
        code = []
        for axis, binding in zip(block.iter_vars, realize.iter_values, strict=True):
            self.statement_text = f"{axis.var.name} = {self.print(binding)}"
            value = self.value(binding).astype(axis.var.ty.dtype)
            code += [*self.watch(binding), tirx.Bind(axis.var, value), *self.on_axis(axis, binding)]
        for buffer in block.alloc_buffers:
            code += self._allocate(buffer)
        for view in block.match_buffers:
            self._match(view)
        code += self.statement(block.body)
        self.block = outer
        return test + when(self.value(realize.predicate), code)

    def _allocate(self, buffer: Node) -> Code:
        self._require_known_shape(buffer)
        self.storage[key(buffer)] = self.new_buffer(buffer.shape, buffer.dtype, buffer.name)
        return self.on_allocate(buffer)

    def _require_known_shape(self, buffer: Node) -> None:
        if not nodes.variables(buffer.shape) <= self.sizes:
            raise Unsupported(f"buffer {buffer.name}, whose shape is only known while it runs")

    def _match(self, view: Node) -> None:
        """Record a `T.match_buffer` view, so that its accesses can be mapped to its source."""
        self._require_known_shape(view.buffer)
        starts = [self.value(part.min) for part in view.source.region]
        dropped = len(starts) - len(view.buffer.shape)

        def locate(indices: list[Node]) -> tuple[Node, list[Node]]:
            pairs = zip(starts[dropped:], indices, strict=True)
            return view.source.source, starts[:dropped] + [start + index for start, index in pairs]

        self._views[key(view.buffer)] = locate

    def _alias(self, declaration: Node) -> Code:
        """Record a second shape for the same memory, as in `T.decl_buffer(shape, data=A.data)`."""
        alias = declaration.buffer
        data = declaration.data
        whole = is_call(data, "buffer_data")
        source = data.args[0] if whole else alias
        if not whole or source.dtype != alias.dtype or source.strides or alias.strides:
            raise Unsupported(f"buffer {alias.name}, which reinterprets other memory")

        def locate(indices: list[Node]) -> tuple[Node, list[Node]]:
            flat = 0
            for index, size in zip(indices, alias.shape, strict=True):
                flat = flat * size + index
            flat += alias.elem_offset - source.elem_offset
            outer: list[Node] = []
            for size in reversed(list(source.shape)[1:]):
                outer.insert(0, flat % size)
                flat = flat // size
            return source, [flat, *outer]

        self._views[key(alias)] = locate
        return []


def _lanes(value: Node) -> list[Node]:
    """Return the elements of a vector expression. A scalar is its own only element."""
    if value.ty.is_scalar():
        return [value]
    count = range(value.ty.dtype.lanes)
    if isinstance(value, tirx.Broadcast):
        return [value.value for _ in count]
    return [tirx.Shuffle([value], [tirx.const(lane)]) for lane in count]


def _inline(let: Node) -> Node:
    return nodes.substitute(let.body, {key(let.var): let.value})


def _without_likely(call: Node) -> Node:
    """Drop T.likely. The pass that removes it is not in this pipeline."""
    return call.args[0] if op_name(call) == "likely" else call


def _operands(expr: Node) -> list[Node]:
    if isinstance(expr, tvm.ir.Call):
        return list(expr.args)
    if isinstance(expr, tirx.Shuffle):
        return list(expr.vectors)
    if not (found := nodes.operands(expr)):
        raise Unsupported(f"a {type(expr).__name__} expression")
    return found


def _pipeline() -> tuple[Node, Node, Node]:
    """Return only the passes that code generation needs, since an optimisation could hide a bug."""
    passes = tirx.transform
    needed = [
        passes.FlattenBuffer(),
        passes.BF16ComputeLegalize(),
        passes.FP8ComputeLegalize(),
        passes.AnnotateEntryFunc(),
        passes.MakePackedAPI(),
        passes.SkipAssert(),
        passes.FP8StorageLegalize(),
        passes.BF16StorageLegalize(),
    ]
    return tvm.transform.Sequential(needed), *tirx.get_tir_pipeline("s_tir")[1:]


tirx.register_tir_pipeline(PIPELINE, _pipeline)
