"""Turns whatever a student calls a program into one IRModule, and reads its parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax, s_tir, te, tirx
from tvm_ffi.serialization import from_json_graph_str

from mlckit.ir.nodes import Node, constant, find, key, loads, substitute, views, walk
from mlckit.ir.printer import Printer

Program = Any  # a PrimFunc, an IRModule, a Schedule, or a list of TE tensors
Module = Any  # tvm.IRModule
Array = NDArray[Any]
Shape = tuple[int | str, ...]  # a string is a symbolic size, such as "n + 1"


def as_module(program: Program) -> Module:
    if isinstance(program, s_tir.Schedule):
        return program.mod
    if isinstance(program, tvm.IRModule):
        return program
    if isinstance(program, tirx.PrimFunc | relax.Function):
        return tvm.IRModule({"main": program})
    if isinstance(program, list | tuple) and any(isinstance(t, te.Tensor) for t in program):
        return tvm.IRModule({"main": te.create_prim_func(list(program))})
    hint = ""
    if isinstance(program, te.Tensor):
        hint = " List every tensor, inputs first: [A, B, C]."
    elif callable(program):
        hint = " Call it first if it makes a program, or decorate it with @T.prim_func(s_tir=True)."
    raise TypeError(
        "Expected a program (a PrimFunc, an IRModule, a Schedule or a list of TE tensors), "
        f"but got {type(program).__name__}.{hint}"
    )


def is_program(value: object) -> bool:
    return isinstance(
        value, s_tir.Schedule | tvm.IRModule | tirx.PrimFunc | relax.Function | list | tuple
    )


def function_names(module: Module) -> list[str]:
    """The module's TensorIR functions, in a stable order."""
    functions = module.functions_items()
    return sorted(str(var.name_hint) for var, f in functions if isinstance(f, tirx.PrimFunc))


def pick_function(program: Program, func: str | None) -> tuple[Module, str]:
    """The module, and the function meant: `func`, the one worked on, `main`, or the only one."""
    module = as_module(program)
    names = function_names(module)
    if func is None and isinstance(program, s_tir.Schedule) and program.func_working_on is not None:
        func = str(program.func_working_on.name_hint)
    if not names:
        advice = " LegalizeOps makes one for each operator." * bool(len(module.functions))
        raise ValueError(f"This module has no TensorIR function (@T.prim_func).{advice}")
    if func is None and (len(names) == 1 or "main" in names):
        func = "main" if "main" in names else names[0]
    if func not in names:
        problem = "several functions" if func is None else f"no TensorIR function {func!r}"
        choices = ", ".join(map(repr, names))
        raise ValueError(f"This module has {problem}. Pass func= with one of: {choices}.")
    return module, str(func)


def isolate(module: Module, name: str) -> Module:
    """A module whose `main` is this function, along with only the functions that it calls."""
    functions = {"main": module[name].with_attr("global_symbol", "main")}
    pending = [module[name]]
    while pending:
        for callee in find(pending.pop().body, tvm.ir.GlobalVar):
            if callee not in functions:
                functions[callee] = module[callee].without_attr("global_symbol")
                pending.append(module[callee])
    return tvm.IRModule(functions)


def save(module: Module) -> str:
    return str(tvm.ir.save_json(module))


def load(saved: str) -> Module:
    """The reverse of `save`. Damaged text can crash TVM: load others' modules in the worker."""
    return from_json_graph_str(saved)  # load_json would first try to upgrade it, in slow Python


def has_assertions(module: Module) -> bool:
    return bool(find([module[name].body for name in function_names(module)], tirx.AssertStmt))


def made_by_te(program: Program) -> bool:
    """TVMScript stamps each statement with its source line. Tensor Expression has none to give."""
    module = as_module(program)
    bodies = [module[name].body for name in function_names(module)]
    return all(store.span is None for store in find(bodies, tirx.BufferStore))


@dataclass(frozen=True)
class Param:
    name: str
    shape: Shape
    dtype: str
    written: bool = False
    scalar: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, which must be known by now."""
        if any(isinstance(size, str) for size in self.shape):
            raise ValueError(f"The inputs do not determine the shape of {self}.")
        return tuple(map(int, self.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.name}: {describe(self.dtype, self.shape)}"


def describe(dtype: object, shape: Shape) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]" if shape else f"{dtype} scalar"


def shape_of(buffer: Node) -> Shape:
    printer = Printer()
    return tuple(printer(size) if constant(size) is None else int(size) for size in buffer.shape)


def parameters(module: Module, name: str = "main") -> tuple[Param, ...]:
    func = module[name]
    written = written_buffers(func)
    params = []
    for var in func.params:
        if tirx.is_buffer_var(var):
            params.append(Param(str(var.name), shape_of(var), str(var.dtype), key(var) in written))
        elif isinstance(var.ty, tvm.ir.PrimType):
            params.append(Param(str(var.name), (), str(var.ty.dtype), scalar=True))
        else:
            raise TypeError(f"Parameter {var.name} has no shape. Declare it with T.Buffer.")
    return tuple(params)


def count_inputs(params: Sequence[Param]) -> int:
    """The parameters up to the last one that is only read. The rest are outputs."""
    return max((n + 1 for n, param in enumerate(params) if not param.written), default=0)


def written_buffers(func: Node, within: Node = None) -> set[int]:
    """The buffers that a function, or one part of it, writes directly or through a view."""
    part = func.body if within is None else within
    written = {key(store.buffer) for store in find(part, tirx.BufferStore)}
    written |= {key(region.source) for block in find(part, s_tir.SBlock) for region in block.writes}
    for stmt, _ in reversed(list(walk(func.body))):
        for view, source in views(stmt):
            if key(view) in written:
                written |= {key(v) for v in find(source, tirx.Var) if tirx.is_buffer_var(v)}
    if within is None and not written & {key(param) for param in func.params}:
        # All the work is done by calls that take pointers. Outputs come last, by convention.
        read = {key(load.source) for load in loads(func.body)}
        written |= {key(param) for param in list(func.params)[-1:]} - read
    return written


def specialize(module: Module, leading: Sequence[Array]) -> Module:
    """`main` with its symbolic sizes and scalar parameters fixed by its leading arguments.

    The parameters stay as they are. A size that the arguments disagree on takes the first value.
    """
    func = module["main"]
    values: dict[int, tuple[Node, Node]] = {}
    for param, array in zip(func.params, leading, strict=False):
        if tirx.is_buffer_var(param):
            pairs = list(zip(param.shape, array.shape, strict=False))
        else:
            pairs = [(param, array.astype(str(param.ty.dtype)).item())] if array.ndim == 0 else []
        for var, value in pairs:
            if isinstance(var, tirx.Var):
                values.setdefault(key(var), (var, tirx.const(value, var.ty.dtype)))
    # te.extern leaves each buffer's offset open. Our arrays start at their first element.
    for offset in (p.elem_offset for p in func.params if tirx.is_buffer_var(p)):
        if isinstance(offset, tirx.Var):
            values[key(offset)] = offset, tirx.const(0, offset.ty.dtype)
    if not values:
        return module

    # TVM can fix only parameters, and then drops them. So add the sizes, and put the scalars back.
    listed = set(map(key, func.params))
    sizes = [var for var, _ in values.values() if key(var) not in listed]
    widened = tirx.PrimFunc([*func.params, *sizes], func.body, func.ret_type, func.attrs)
    special = widened.specialize(dict(values.values()))
    remaining = iter(special.params)
    params = [param if key(param) in values else next(remaining) for param in func.params]
    result = module.clone()
    result["main"] = tirx.PrimFunc(params, special.body, special.ret_type, special.attrs)
    return result


def sample_sizes(module: Module, count: int) -> list[tuple[int, ...]]:
    """Shapes for the first `count` parameters. Symbolic sizes get small values, all different."""
    params = list(module["main"].params)[:count]
    shapes = [list(param.shape) if tirx.is_buffer_var(param) else [] for param in params]
    symbols = {key(var): var for var in find(shapes, tirx.Var)}
    values = {k: tirx.const(13 + 6 * n, var.ty.dtype) for n, (k, var) in enumerate(symbols.items())}
    simplify = tvm.sym.Analyzer().simplify
    return [tuple(int(simplify(substitute(size, values))) for size in shape) for shape in shapes]
