"""Rules for NumPy habits in code that describes how one element is computed.

They cover whole arrays used as numbers, wrong indexing, and functions that TVM's expressions lack.
The tables give TVM's equivalents of NumPy's functions and reductions.
"""

import ast
import importlib
from contextlib import suppress
from operator import attrgetter
from types import ModuleType
from typing import Any

from tvm import te

from mlckit.explanations import Mistake, Phase, rule
from mlckit.explanations.script import axes_around, block_around, buffers, loops_around
from mlckit.explanations.site import UNKNOWN, Site, is_from_tvm
from mlckit.explanations.syntax import (
    around,
    dotted,
    header_nodes,
    is_stored,
    is_string,
    last_name,
    literal,
    names_under,
    parent_of,
    parts,
    text_of,
)
from mlckit.text import listed, plural

_TAKE_BUFFERS = ("reads", "writes", "match_buffer", "create_prim_func", "emit_te", "call_te")


SUM_ADVICE = {
    "T": "A sum is a loop with a reduce axis: set the element under `with T.init():`, and add to "
    "it after that, as in Y[vi] += A[vi, vk].",
    "te": "Make an axis with k = te.reduce_axis((0, n)), and write te.sum(value, axis=k).",
    "R": "Use R.sum(x, axis=...).",
}


OTHER_IN_TE = "The reductions are te.sum, te.min and te.max. te.comm_reducer makes others."


# Each row has the names, the advice for Tensor Expression, and the advice for TensorIR.
_REDUCTIONS = (
    ("sum reduce_sum dot matmul", SUM_ADVICE["te"], SUM_ADVICE["T"]),
    (
        "mean average avg reduce_mean",
        "A mean is a sum divided by its number of terms. Take te.sum(value, axis=k) in one "
        "te.compute, and divide in a second one.",
        "A mean is a sum divided by its number of terms. Loop over a reduce axis, set the element "
        "to 0 under `with T.init():`, and add to it after that, as in Y[vi] += A[vi, vk] / n.",
    ),
    (
        "prod product reduce_prod",
        "Make the reduction with product = te.comm_reducer(lambda x, y: x * y, lambda dtype: "
        "te.const(1, dtype)), and write product(value, axis=k).",
        "A product is a loop with a reduce axis: set the element to 1 under `with T.init():`, and "
        "multiply it after that, as in Y[vi] *= A[vi, vk].",
    ),
    (
        "amax reduce_max",
        "Write te.max(value, axis=k), where k is from te.reduce_axis.",
        'A maximum is a loop with a reduce axis: set the element to T.min_value("float32") under '
        "`with T.init():`, and then write Y[vi] = T.max(Y[vi], A[vi, vk]).",
    ),
    (
        "amin reduce_min",
        "Write te.min(value, axis=k), where k is from te.reduce_axis.",
        'A minimum is a loop with a reduce axis: set the element to T.max_value("float32") under '
        "`with T.init():`, and then write Y[vi] = T.min(Y[vi], A[vi, vk]).",
    ),
    (
        "cumsum",
        "Sum the terms up to index i: te.sum(te.if_then_else(k <= i, value, 0), axis=k).",
        "Loop over a reduce axis, set the element to 0 under `with T.init():`, and add the terms "
        "up to its index, as in Y[vi] += T.if_then_else(vk <= vi, A[vk], 0).",
    ),
)


# These take several steps, which are the same in both languages.
_REDUCTION_STEPS = {
    "var variance": "the mean, the sum of the squared differences from it, and the division",
    "std": "the mean, the sum of the squared differences from it, and the root of that sum over n",
    "norm": "the sum of the squares, and its square root",
    "softmax": "the maximum, the sum of exp(x - maximum), and each exponential over that sum",
    "logsumexp": "the maximum, the sum of exp(x - maximum), and the maximum plus that sum's log",
    "argmax": "the maximum, and the least index whose element equals it",
    "argmin": "the minimum, and the least index whose element equals it",
}


_MODULES = {"T": "tvm.script.tirx", "R": "tvm.script.relax", "te": "tvm.te"}


_SUBMODULES = ("", "axis.", "nn.", "op.", "op.nn.")


# TVM's name for a function that NumPy or a beginner calls something else.
_SYNONYMS = {
    "maximum": "max", "minimum": "min", "power": "pow", "pow": "power", "fabs": "abs",
    "where": "if_then_else", "float": "float32", "int": "int32", "range": "serial",
    "dot": "matmul", "transpose": "permute_dims", "mul": "multiply", "sub": "subtract",
    "amax": "max", "amin": "min", "average": "mean", "var": "variance",
    **{f"reduce_{name}": name for name in ("sum", "max", "min", "mean", "prod")},
    **dict.fromkeys(("zeros", "empty", "allocate_buffer"), "sblock_alloc_buffer"),
}  # fmt: skip


@rule(Phase.SOURCE)
def whole_arrays(site: Site) -> Mistake | None:
    """Explain arithmetic on whole arrays or slices, such as `C = A + B` or `A[:]`."""
    arrays = _arrays(site)
    if not (whole := [node for node in header_nodes(site.node) if _is_whole(site, node, arrays)]):
        return None
    who = listed(dict.fromkeys(map(text_of, whole)))
    line: Any
    if site.in_script:
        kind = "buffer"
        cause = f"TensorIR computes one element at a time, but is given all of {who}."
        line = site.statement
        indices = [
            *(axes_around(line, spatial_only=True) if block_around(line) else loops_around(line))
        ]
    else:
        kind = "tensor"
        cause = f"The lambda computes one element at a time, but is given all of {who}."
        line = around(whole[0], ast.Lambda)[0]
        indices = [parameter.arg for parameter in line.args.args]
    if any(header_nodes(line, ast.MatMult)):
        return Mistake(cause, SUM_ADVICE[site.dialect], line)
    if not indices:
        advice = (
            "Write a loop for each dimension and a block inside, and there index each buffer, as "
            "in C[vi] = A[vi] + B[vi]."
        )
        return Mistake(cause, advice, line)
    uses = [node for node in header_nodes(line) if _is_whole(site, node, arrays)]
    uses += [node for node in getattr(line, "targets", []) if last_name(node) in arrays]
    # The corrected line can be inferred only if no array has indices of its own already.
    if not all(isinstance(index, ast.Slice) for use in uses for index in _flattened(use)[1]):
        return Mistake(cause, f"Put an axis in place of each `:`. {SUM_ADVICE[site.dialect]}", line)
    names = {use: last_name(_flattened(use)[0]) for use in uses}
    advice = f"Give each {kind} an index for each of its dimensions."
    if any(arrays[name] != len(indices) for name in names.values()):
        return Mistake(cause, advice, line)
    return Mistake(cause, advice, line, {n: f"{names[n]}[{', '.join(indices)}]" for n in uses})


@rule(Phase.SOURCE)
def wrong_indexing(site: Site) -> Mistake | None:
    """Explain `A(i)`, `A[i][j]`, a quoted index, or the wrong number of indices."""
    arrays = _arrays(site)
    calls = [call for call in header_nodes(site.statement, ast.Call) if dotted(call.func) in arrays]
    for node in header_nodes(site.node):
        if site.in_script and node in calls:
            return Mistake(
                f"{last_name(node)} is a buffer, so it cannot be called.",
                "Index it with square brackets.",
                site.statement,
                {call: f"{last_name(call)}[{text_of(*call.args)}]" for call in calls},
            )
        base, indices = _flattened(node)
        name = dotted(base)
        is_outermost = _flattened(parent_of(node))[0] is not base
        if base is node or name not in arrays or not is_outermost:
            continue
        rank = arrays[name]
        if rank not in (None, len(indices)) and ast.Starred not in map(type, indices):
            cause = (
                f"{name} has {plural(rank or 0, 'dimension')}, but is indexed with {len(indices)}."
            )
            return Mistake(cause, f"Give {name} one index for each dimension of its shape.", node)
        if quoted := next(filter(is_string, indices), None):
            cause = f"An index of {name} is a string."
            return Mistake(cause, "Leave the quotes off.", node, {quoted: literal(quoted)})
        if base is not node.value and site.in_script:
            return Mistake(
                "A buffer is not a list of rows, so it cannot be indexed twice.",
                "Put the indices in one pair of brackets.",
                node,
                f"{name}[{text_of(*indices)}]",
            )
        if is_stored(node) and not site.in_script:
            cause = f"{name} is a TE tensor, which describes values and cannot be assigned to."
            return Mistake(cause, "Describe a new tensor with te.compute.", node)
    return None


@rule(Phase.ELEMENT, "indices must be integers|only integers, slices")
def outside_array(site: Site) -> Mistake | None:
    """Explain a Python list or a NumPy array that is indexed with a loop variable or an axis."""
    if not isinstance(site.node, ast.Subscript):
        return None
    array = text_of(site.node.value)
    cause = f"Python indexes {array} now, but the index is known only when the program runs."
    return Mistake(cause, "Pass those values to the program as one more input.")


@rule(Phase.ELEMENT, "'int' object is not subscriptable|PrimType does not support sub")
def indexed_number(site: Site) -> Mistake | None:
    """Explain an indexed scalar, such as `w[i]` where w is a size and W is the buffer."""
    if not isinstance(site.node, ast.Subscript):
        return None
    cause = f"{text_of(site.node.value)} is one number here, so it cannot be indexed."
    return Mistake(cause, f"Index one of {listed(_arrays(site))}, or leave the index out.")


@rule(Phase.SOURCE)
def foreign_function(site: Site) -> Mistake | None:
    """Explain `max`, `np.exp` or `len` applied to a value that exists only at run time."""
    made_an_array = isinstance(site.node, ast.Assign) and "ffi.Tensor" in site.message
    call = getattr(site.node, "value", None) if made_an_array else site.node
    if not isinstance(call, ast.Call) or (function := site.value(call.func)) is UNKNOWN:
        return None
    home = str(getattr(function, "__module__", "")).partition(".")[0]
    if type(function).__module__.startswith("numpy"):  # a ufunc has no __module__ of its own
        home = "numpy"
    owner = {"builtins": "Python", "math": "Python", "numpy": "NumPy"}.get(home)
    symbolic = (is_from_tvm(site.names.get(name)) for name in names_under(*call.args))
    if not owner or not (made_an_array or (site.phase in Phase.ELEMENT and any(symbolic))):
        return None
    name = last_name(call)
    prefix = site.dialect
    cause = f"{owner}'s {name} works on values now, but these exist only when the program runs."
    if name == "len" and call.args:
        shape = f"{text_of(call.args[0])}.shape[0]"
        return Mistake("TVM's arrays have no len.", "Read the shape.", call, shape)
    if reduction := reduction_advice(name, prefix):
        return Mistake(cause, reduction, call)
    if not (path := dialect_equivalent(site, name)):
        return Mistake(cause, f"Build it from TVM's own functions, which are under {prefix}.", call)
    if path.endswith("alloc_buffer"):
        cause = "A TensorIR function cannot hold a NumPy array."
        advice = "Allocate a buffer. It does not start as zeros, so write it before you read it."
        return Mistake(cause, advice, call, {call.func: f"T.{path}"})
    return Mistake(
        cause, f"Write {prefix}.{path} in its place.", call, {call.func: f"{prefix}.{path}"}
    )


def reduction_advice(name: str, dialect: str) -> str | None:
    """Return advice on writing the NumPy reduction `name` in TE or TensorIR, if it is one."""
    if dialect == "R":
        return None
    for names, in_te, in_tensorir in _REDUCTIONS:
        if name in names.split():
            return in_te if dialect == "te" else in_tensorir
    for names, steps in _REDUCTION_STEPS.items():
        if name in names.split():
            stage = "te.compute" if dialect == "te" else "block"
            return f"Write one {stage} for each step: {steps}."
    return None


def tvm_equivalent(name: str, module: ModuleType) -> str | None:
    """Return the path within a TVM module of the function that NumPy would call `name`."""
    for word in (name, _SYNONYMS.get(name, name)):
        for inner in _SUBMODULES:
            with suppress(AttributeError):
                if callable(attrgetter(inner + word)(module)):
                    return inner + word
    return None


def dialect_equivalent(site: Site, name: str) -> str | None:
    """Return the path of the equivalent of `name` in the failing code's dialect."""
    return tvm_equivalent(name, importlib.import_module(_MODULES[site.dialect]))


@rule(Phase.SOURCE)
def missing_operator(site: Site) -> Mistake | None:
    """Explain a Python operator that TVM's expressions do not support for these operands."""
    match node := site.node:
        case ast.BinOp(left, ast.MatMult(), right) if (
            site.dialect == "R" and "for @" in site.message
        ):
            product = f"R.matmul({text_of(left, right)})"
            return Mistake("Relax has no `@`.", "Call its operator.", node, product)
        case ast.BinOp(left, ast.Div(), right) if "integer divisions" in site.message:
            floored = ast.unparse(ast.BinOp(left, ast.FloorDiv(), right))
            return Mistake(
                "`/` on integers has no single meaning in TVM.",
                'Use `//` for an index. For a fraction, convert first: x.astype("float32").',
                node,
                floored if around(node, ast.Subscript) else "",
            )
        case ast.BinOp(left, _, right) if "with `const` first" in site.message:
            for side in (left, right):
                if isinstance(site.value(side), int | float):
                    number = text_of(side)
                    return Mistake(
                        f"Both sides of a Relax operator are tensors, but {number} is a Python "
                        "number.",
                        "Make it a constant of the other's dtype.",
                        node,
                        {side: f'{"R" if site.in_script else "relax"}.const({number}, "float32")'},
                    )
    return None


def _arrays(site: Site) -> dict[str, int | None]:
    """Map the name of each buffer or TE tensor in scope to its rank, or to None if unknown."""
    if site.in_script:
        return buffers(site.node) if site.dialect == "T" else {}
    # Elsewhere in Python, a tensor is an ordinary object, and A[i] may be a row of it.
    if site.phase is Phase.PYTHON and "item assignment" not in site.message:
        return {}
    return {
        name: len(value.shape) for name, value in site.names.items() if isinstance(value, te.Tensor)
    }


def _is_whole(site: Site, node: ast.AST, arrays: dict[str, int | None]) -> bool:
    """Return whether a node is a whole array, or a slice of one, where a number is needed."""
    if isinstance(node, ast.Subscript):
        slices = [index for index in parts(node.slice) if isinstance(index, ast.Slice)]
        # In TVMScript, a slice with both ends can be a vector.
        region = "Region" in site.message or not site.in_script or any(not s.upper for s in slices)
        if not (slices and region and dotted(node.value) in arrays):
            return False
    elif dotted(node) not in arrays:
        return False
    if not (site.in_script or around(node, ast.Lambda)):
        return False  # outside te.compute, TE's tensors do have operators
    match parent := parent_of(node):
        case ast.Call(callee, arguments):
            name = last_name(callee)
            takes_numbers = name not in _TAKE_BUFFERS and (name in dir(te) or name in _SYNONYMS)
            return takes_numbers and node in arguments
        case ast.Assign([ast.Subscript(), *_]):
            return True
    return isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Compare | ast.AugAssign | ast.Lambda)


def _flattened(node: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
    """Return `A` and `[i, j]` for either `A[i][j]` or `A[i, j]`."""
    if not isinstance(node, ast.Subscript):
        return node, []
    base, indices = _flattened(node.value)
    return base, [*indices, *parts(node.slice)]
