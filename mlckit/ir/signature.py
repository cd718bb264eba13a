"""Reads a function's parameters, and replaces their symbolic sizes with numbers.

A call's arrays fix the symbolic sizes, and most analyses then work on the specialised function. A
check that draws its own inputs chooses the sizes with `sample_symbols`.
"""

import itertools
import json
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from mlckit.ir import program as programs
from mlckit.ir.kernels import written_through_pointers
from mlckit.ir.nodes import (
    Node,
    buffers_in,
    calls_in,
    constant,
    find,
    key,
    keys,
    loads,
    op_name,
    stores_in,
    substitute,
    variables,
    views,
    walk,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module, is_model, outside_calls
from mlckit.ir.records import Array, Param, Shape
from mlckit.text import numbered

SMALLEST_SAMPLE = 5  # the smallest value that a symbolic size gets in a test

Values = dict[int, tuple[Node, Node]]  # a variable and its value, by the variable's key

_COARSEST_FIRST = ("bfloat16", "float16", "float32")
_COUNTS_BITS = re.compile("reinterpret|ptx|as_uint|as_float")


def shape_of(buffer: Node) -> Shape:
    """Return a buffer's shape, with each symbolic size as text."""
    printer = Printer()
    return tuple(printer(size) if constant(size) is None else int(size) for size in buffer.shape)


def parameters(module: Module, name: str = "main") -> tuple[Param, ...]:
    """Return the parameters of a TensorIR function, or the inputs and results of a Relax one."""
    func = module[name]
    if isinstance(func, relax.Function):
        return _model_parameters(func)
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


def buffer_params(func: Node) -> list[Node]:
    """Return the parameters of a TensorIR function that are buffers, and not numbers."""
    return list(filter(tirx.is_buffer_var, func.params))


def scalar_flags(module: Module) -> list[bool]:
    """Return, for each parameter of `main`, whether it is a number and not a buffer."""
    return [not tirx.is_buffer_var(param) for param in module["main"].params]


def size_variables(func: Node) -> list[Node]:
    """Return the integer variables that a call's arguments fix: sizes and scalar parameters."""
    sizes = [list(p.shape) if tirx.is_buffer_var(p) else [p] for p in func.params]
    found = {key(var): var for var in find(sizes, tirx.Var) if "float" not in str(var.ty)}
    return list(found.values())


def written_buffers(func: Node, within: Node = None) -> set[int]:
    """Return the keys of the buffers that a function writes, directly or through a view.

    With `within`, only that statement is considered.
    """
    part = func.body if within is None else within
    written = {key(store.buffer) for store in stores_in(part)}
    written |= {key(region.source) for block in find(part, s_tir.SBlock) for region in block.writes}
    written |= keys(written_through_pointers(part))
    for stmt, _ in reversed(list(walk(func.body))):
        for view, source in views(stmt):
            if key(view) in written:
                written |= keys(buffers_in(source))
    if within is None and not written & keys(func.params):
        # All the work is done by calls that take pointers. Outputs come last, by convention.
        read = {key(load.source) for load in loads(func.body)}
        written |= keys(list(func.params)[-1:]) - read
    return written


def symbol_values(func: Node, leading: Sequence[Array]) -> Values:
    """Return the symbolic sizes and scalars that the leading arguments fix.

    The result maps each variable's key to the variable and its value.
    """
    values: Values = {}
    formulas = []
    for param, array in zip(func.params, leading, strict=False):
        if tirx.is_buffer_var(param):
            pairs = list(zip(param.shape, array.shape, strict=False))
        else:
            pairs = [(param, array.astype(str(param.ty.dtype)).item())] if array.ndim == 0 else []
        for var, value in pairs:
            if isinstance(var, tirx.Var):
                values.setdefault(key(var), (var, tirx.const(value, var.ty.dtype)))
            elif constant(var) is None:
                formulas.append((var, value))
    for formula, size in formulas * 2:  # twice, since one may need a symbol that a later one fixes
        values |= _solve(formula, size, values)
    return values


def specialize(module: Module, leading: Sequence[Array]) -> Module:
    """Return the module with the sizes and scalars of `main` fixed by its leading arguments.

    The list of parameters stays as it is. A size on which the arguments disagree takes the first
    value.
    """
    func = module["main"]
    values = symbol_values(func, leading)
    # te.extern leaves each buffer's offset open. Our arrays start at their first element.
    for offset in (p.elem_offset for p in buffer_params(func)):
        if isinstance(offset, tirx.Var):
            values[key(offset)] = offset, tirx.const(0, offset.ty.dtype)
    try:
        return _with_values(module, values)
    except (tvm.error.InternalError, ValueError):  # such as a guarded division by a scalar of 0
        scalars = keys(func.params) - variables(_symbolic_shapes(module))
        return _with_values(module, {k: pair for k, pair in values.items() if k not in scalars})


def _with_values(module: Module, values: Values) -> Module:
    if not values:
        return module
    func = module["main"]
    # TVM can fix only parameters, and then drops them. So add the sizes, and put the scalars back.
    listed = keys(func.params)
    sizes = [var for var, _ in values.values() if key(var) not in listed]
    widened = tirx.PrimFunc([*func.params, *sizes], func.body, func.ret_type, func.attrs)
    special = widened.specialize(dict(values.values()))
    remaining = iter(special.params)
    params = [param if key(param) in values else next(remaining) for param in func.params]
    fixed = tirx.PrimFunc(params, special.body, special.ret_type, special.attrs)
    return programs.with_main(module, fixed)


def _solve(formula: Node, size: int, known: Values) -> Values:
    """Solve a size such as `p + n` for its one unknown symbol.

    The result is empty if that fails.
    """
    unknown = {key(var): var for var in find(formula, tirx.Var) if key(var) not in known}
    if len(unknown) != 1:
        return {}
    ((symbol, var),) = unknown.items()
    values = {k: value for k, (_, value) in known.items()}

    def at(guess: int) -> int:
        return int(_simplified(formula, values | {symbol: tirx.const(guess, var.ty.dtype)}))

    value = bisect_left(range(2**24), size, key=at)
    return {symbol: (var, tirx.const(value, var.ty.dtype))} if at(value) == size else {}


def tensors_in(kind: Node) -> Iterator[Node]:
    """Yield the leaves of a Relax type, flattening any tuples."""
    if isinstance(kind, relax.TupleType):
        for field in kind.fields:
            yield from tensors_in(field)
    else:
        yield kind


def tensor_shape(kind: Node) -> Shape:
    """Return a Relax tensor's shape. An unknown size is "?", and an unknown rank is ("...",)."""
    sizes = getattr(kind.shape, "values", None)
    if sizes is None:
        return ("?",) * kind.ndim if kind.ndim >= 0 else ("...",)
    return tuple(
        re.sub(r"T\.int64\((\d+)\)", r"\1", str(size)) if constant(size) is None else int(size)
        for size in sizes
    )


def _model_parameters(func: Node) -> tuple[Param, ...]:
    """Return a Relax function's inputs, and then its results as written parameters."""
    params = []
    for var in func.params:
        if not isinstance(var.ty, relax.TensorType) or "..." in tensor_shape(var.ty):
            raise TypeError(f"Parameter {var.name} has no shape. Declare it with R.Tensor.")
        params.append(Param(str(var.name), tensor_shape(var.ty), str(var.ty.dtype)))
    results = list(tensors_in(func.ret_ty))
    for name, kind in zip(numbered("result", len(results)), results, strict=True):
        known = isinstance(kind, relax.TensorType)
        layout = (tensor_shape(kind), str(kind.dtype)) if known else (("...",), "")
        params.append(Param(name, *layout, written=True))
    return tuple(params)


def sample_symbols(
    module: Module, count: int, known: Mapping[int, Array] | None = None
) -> dict[int, int]:
    """Choose small, distinct values for the symbolic sizes of the first `count` parameters.

    `known` maps positions to arrays that are already chosen, whose sizes are kept. The result is by
    each symbol's key.
    """
    params = list(module["main"].params)
    shapes = _symbolic_shapes(module)
    sizes = itertools.count(SMALLEST_SAMPLE, 2) if is_model(module) else itertools.count(13, 6)
    scalars = [param for param in params[:count] if key(param) in variables(shapes)]
    symbols = dict.fromkeys(map(key, [*find(shapes[:count], tirx.Var), *scalars]))
    values = dict(zip(symbols, sizes, strict=False))
    for n, array in (known or {}).items():
        pairs = zip(shapes[n], array.shape, strict=True) if array.ndim else [(params[n], array)]
        values |= {key(size): int(value) for size, value in pairs if key(size) in values}
    return values


def free_symbols(module: Module, count: int, known: Mapping[int, Array]) -> dict[int, str]:
    """Return, by key, the names of the symbolic sizes that the `known` arrays do not fix."""
    params = list(module["main"].params)
    shapes = _symbolic_shapes(module)
    fixed = variables([shapes[n] if array.ndim else [params[n]] for n, array in known.items()])
    symbols = sample_symbols(module, count).keys() - fixed
    return {key(var): str(var.name) for var in find(shapes, tirx.Var) if key(var) in symbols}


def sample_sizes(
    module: Module, count: int, symbols: dict[int, int] | None = None
) -> list[tuple[int, ...]]:
    """Return the shapes of the first `count` parameters, given the symbols' values by key.

    The default values are those of `sample_symbols`.
    """
    shapes = _symbolic_shapes(module)[:count]
    chosen = symbols or sample_symbols(module, count)
    values = {key(v): tirx.const(chosen[key(v)], v.ty.dtype) for v in find(shapes, tirx.Var)}
    return [tuple(int(_simplified(size, values)) for size in shape) for shape in shapes]


def _symbolic_shapes(module: Module) -> list[list[Node]]:
    params = module["main"].params
    if not is_model(module):
        return [list(p.shape) if tirx.is_buffer_var(p) else [] for p in params]
    unknown = tirx.const(SMALLEST_SAMPLE, "int64")
    return [list(getattr(p.ty.shape, "values", [unknown] * p.ty.ndim)) for p in params]


def _simplified(size: Node, values: dict[int, Node]) -> Node:
    return tvm.sym.Analyzer().simplify(substitute(size, values))


def in_float64(module: Module, dtypes: set[str]) -> Module | None:
    """Return the same function with its floats widened to float64.

    Its results show how much of an error is rounding. A type that is coarser than all of `dtypes`
    is left alone, since the program chose to use it. Returns None if the function's meaning depends
    on the bits of its floats.
    """
    module = module.clone()
    for var, func in module.functions_items():
        module[var] = func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _decoded)))
    bodies = [func.body for func in module.functions.values()]
    if outside_calls(module) or any(map(_COUNTS_BITS.search, map(op_name, calls_in(bodies)))):
        return None
    views = find(bodies, tirx.DeclBuffer)
    if any(str(view.data.ty.element_type.dtype) != str(view.buffer.dtype) for view in views):
        return None
    first = min((n for n, name in enumerate(_COARSEST_FIRST) if name in dtypes), default=2)
    narrow = re.compile(f"^({'|'.join(_COARSEST_FIRST[first:])})")
    graph = json.loads(programs.save(module))
    for node in graph["nodes"]:
        if node["type"] == "ir.PrimType":
            dtype = node["data"]["dtype"] = narrow.sub("float64", node["data"]["dtype"])
            if sys.platform == "win32" and dtype.startswith("float16"):
                return None  # there, TVM's cast from float64 to float16 gives noise
    return programs.load(json.dumps(graph))


def _decoded(call: Node) -> Node:
    """Replace a float32 that is made from its bits, as in a fast `exp`, with arithmetic."""
    if op_name(call) != "reinterpret" or str(getattr(call.ty, "dtype", "")) != "float32":
        return call
    if str((bits := call.args[0]).ty.dtype) != "int32":
        return call
    exponent = (bits >> 23) & 255
    digits = (bits & (2**23 - 1)) + tirx.min(exponent, 1) * 2**23
    size = digits.astype("float32") * tirx.exp2((tirx.max(exponent, 1) - 150).astype("float32"))
    return tirx.Select(bits < 0, -size, size)
