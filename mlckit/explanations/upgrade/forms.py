"""The rewrites of TensorIR and Relax that change more than a name.

Each rule's decorator shows the code before and after, and then says which nodes it is given.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from mlckit.explanations.syntax import (
    argument,
    arguments_of,
    around,
    dotted,
    end_of,
    is_string,
    literal,
    names_under,
    nodes_under,
    parent_of,
    parts,
    start_of,
    verbatim,
    with_keyword,
)
from mlckit.explanations.upgrade import FLAGS, OTHER_KEYS, PLAIN_FLAG, SUPPORT, rows
from mlckit.explanations.upgrade.source import EXECUTABLE, RELAX, Context, R, T, is_tvm, rule
from mlckit.text import parse

_BLOCKS = (f"{T}.sblock", f"{T}.sblock_alloc_buffer")
_TENSOR_TYPE = f"{RELAX}.TensorType"
_CALL_TIR = (f"{R}.call_tir", f"{RELAX}.call_tir", f"{RELAX}.op.call_tir")
_CALL_PACKED = tuple(path.replace("call_tir", "call_dps_packed") for path in _CALL_TIR)
_SCALARS = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|handle")
_ON_THE_MODULE = ("time_evaluator", "imported_modules", "imports", "get_source", "inspect_source")
_ONLY_IN_ALLOC_BUFFER = ("annotations", "byte_offset", None)


_KEYS = rows("key")
_TAKES_KEYS = re.compile(r"(func|s?block|with|without|get)_attrs?|(un)?annotate|PassContext")
_CONSTANTS = re.compile(r"bool|Bool|u?int\d+|IntImm|const")


@rule(
    "@T.prim_func",
    "@T.prim_func(s_tir=True)",
    ast.FunctionDef,
    symptom="does not support statement s_tir|only for s_tir",
)
def s_tir_flag(at: Context, node: ast.FunctionDef) -> None:
    """Add `s_tir=True` to the decorator of a function that has blocks."""
    decorator = _decorator(at, node, f"{T}.prim_func")
    if not decorator or not _has_blocks(at, node):
        return
    if not isinstance(decorator, ast.Call):
        at.replace(decorator, f"{verbatim(decorator)}(s_tir=True)")
    elif not decorator.keywords:
        at.insert(end_of(decorator) - 1, "s_tir=True")
    elif all(keyword.arg not in ("s_tir", None) for keyword in decorator.keywords):
        last = decorator.keywords[-1]
        at.replace(last, f"{verbatim(last)}, s_tir=True")


@rule(
    "T.alloc_buffer",
    "T.sblock_alloc_buffer",
    f"{T}.alloc_buffer",
    silent="schedules take it for an output",
)
def alloc_buffer(at: Context, node: ast.Call) -> None:
    """Rename T.alloc_buffer where it is directly in a block or in a function with blocks."""
    owner = parent_of(parent_of(node))
    in_block = any(at.path(item.context_expr) in _BLOCKS for item in getattr(owner, "items", ()))
    in_place = in_block or (_decorator(at, owner, f"{T}.prim_func") and _has_blocks(at, owner))
    fits = all(keyword.arg not in _ONLY_IN_ALLOC_BUFFER for keyword in node.keywords)
    if in_place and fits and not _depends_on_body(at, node, owner):
        at.replace(node.func, at.spell(f"{T}.sblock_alloc_buffer"))


@rule("T.Buffer(..., data=)", "T.decl_buffer(..., data=)", f"{T}.Buffer", symptom="not well-formed")
def buffer_alias(at: Context, node: ast.Call) -> None:
    """Rewrite a T.Buffer that aliases existing data as T.decl_buffer."""
    is_alias = isinstance(parent_of(node), ast.Assign) and argument(node, 2, "data")
    if is_alias and _is_inside(at, node, f"{T}.prim_func"):
        at.replace(node.func, at.spell(f"{T}.decl_buffer"))


@rule("T.Buffer[...]", "T.Buffer(...)", ast.Subscript, silent="TVM only warns")
def buffer_brackets(at: Context, node: ast.Subscript) -> None:
    """Rewrite `T.Buffer[...]` as a call."""
    if at.path(node.value) != f"{T}.Buffer" or not dotted(node.value):
        return
    inside = at.source.between(end_of(node.value), end_of(node) - 1).partition("[")[2]
    items = parts(node.slice)
    bracketed = len(parse(f"[{inside}\n]").body[0].value.elts) == 1  # type: ignore[attr-defined]
    has_dtype = len(items) > 1 and _is_dtype(at, *items[:2])
    if has_dtype is None:
        return  # TVM tells a shape from a type by its value, and only warns
    if bracketed and has_dtype:
        inside = inside.strip()[1:-1]
    elif not bracketed and not has_dtype:
        inside = f"({inside})"  # a shape alone
    at.replace(node, f"{verbatim(node.value)}({inside})")


@rule('T.var("int32")', "T.int32()", f"{T}.var", silent="TVM only warns")
def typed_var(at: Context, node: ast.Call) -> None:
    dtype = str(literal(argument(node, 0, "dtype")))
    if _SCALARS.fullmatch(dtype) and not argument(node, 1, "name"):
        at.replace(node, f"{at.spell(f'{T}.{dtype}')}()")


@rule("Tensor(...)", "R.Tensor(...)", ast.Name, symptom=r"\bTensor\b")
def bare_tensor(at: Context, node: ast.Name) -> None:
    is_undefined = node.id == "Tensor" and node.id not in at.names.bound
    if is_undefined and _is_inside(at, node, f"{R}.function"):
        at.replace(node, at.spell(f"{R}.Tensor"))


@rule("R.call_tir(f, ...)", "R.call_tir(Module.f, ...)", *_CALL_TIR, symptom="Undefined variable")
def sibling_function(at: Context, node: ast.Call) -> None:
    """Qualify the callee of R.call_tir with the name of its module's class."""
    if node.args and (classes := around(node, ast.ClassDef)):
        name = dotted(node.args[0])
        if any(getattr(member, "name", None) == name for member in classes[0].body):
            at.replace(node.args[0], f"{classes[0].name}.{name}")


@rule(
    'R.call_tir("name", ...)',
    'R.call_dps_packed("name", ...)',
    *_CALL_TIR,
    symptom="call_tir|GlobalVar",
)
def packed_call(at: Context, node: ast.Call) -> None:
    """Rewrite call_tir of a function named by a string as call_dps_packed."""
    if node.args and is_string(node.args[0]):
        at.replace(node.func, at.spell(at.path(node).replace("call_tir", "call_dps_packed")))


@rule(
    "call_tir(..., shape, dtype=)",
    "call_tir(..., out_ty=)",
    *_CALL_TIR,
    *_CALL_PACKED,
    symptom="dtype|positional argument",
)
def output_type(at: Context, node: ast.Call) -> None:
    """Combine the shape and dtype arguments of call_tir into `out_ty`."""
    shape = argument(node, 2, "shape")
    dtype = argument(node, 3, "dtype")
    # After a type, the fourth argument is tir_vars.
    if shape and dtype and not _is_type(at, shape) and len(node.args + node.keywords) == 4:
        kind = at.spell(f"{R}.Tensor" if at.path(node).startswith(R) else _TENSOR_TYPE)
        _merge(at, node, [shape, dtype], f"out_ty={kind}({verbatim(shape)}, {verbatim(dtype)})")


@rule("DynTensorType(2, dtype)", "TensorType(ndim=2, dtype=dtype)", _TENSOR_TYPE)
def ranked_type(at: Context, node: ast.Call) -> None:
    """Pass the arguments of the former DynTensorType by keyword."""
    if at.names.path(node.func).endswith(".DynTensorType"):
        for given, name in zip(node.args, ("ndim=", "dtype="), strict=False):
            at.insert(start_of(given), name)


@rule(
    "relax.Var(name, shape, type)",
    "relax.Var(name, type)",
    f"{RELAX}.Var",
    f"{RELAX}.DataflowVar",
    symptom=r"ty\b|argument",
)
def var_type(at: Context, node: ast.Call) -> None:
    """Combine the shape and type arguments of relax.Var into one type."""
    shape = argument(node, 1, "shape_annotation")
    kind = argument(node, 2, "type_annotation")
    if not shape or not kind or _is_type(at, shape) or isinstance(kind, ast.Constant):
        return
    if _is_type(at, kind) and (dtype := argument(kind, 1, "dtype")):
        text = f"{at.spell(_TENSOR_TYPE)}({verbatim(shape)}, {verbatim(dtype)})"
    elif isinstance(kind, ast.Attribute) and "checked_type" in kind.attr:
        text = f"{verbatim(kind.value)}.ty"
    elif isinstance(shape, ast.Tuple | ast.List):
        text = f"{at.spell(_TENSOR_TYPE)}({verbatim(shape)}, {verbatim(kind)}.dtype)"
    else:
        return
    _merge(at, node, [shape, kind], text)


@rule("relax.const(x, type)", "relax.const(x, dtype)", f"{RELAX}.const", symptom="NumPy dtype")
def const_dtype(at: Context, node: ast.Call) -> None:
    """Pass relax.const a dtype in place of a tensor type."""
    kind = argument(node, 1, "dtype")
    if kind and _is_type(at, kind) and (dtype := argument(kind, 1, "dtype")):
        at.replace(kind, verbatim(dtype))


@rule('out_dtype="void"', "out_dtype=None", ast.Call, symptom=r"\bvoid\b")
def void_dtype(at: Context, node: ast.Call) -> None:
    """Replace the dtype "void", which used to ask Relax to infer the dtype, with None."""
    path = at.path(node)
    if not path.startswith((f"{R}.", f"{RELAX}.")) or path.endswith((".Prim", ".Var")):
        return
    is_type = _is_type(at, node)
    given = [keyword.value for keyword in node.keywords if keyword.arg in ("dtype", "out_dtype")]
    if is_type or "matmul" in path:
        given += node.args[1:]
    for value in given:
        if literal(value) == "void" or (literal(value) == "" and not is_type):
            at.replace(value, "None")


@rule("lib.time_evaluator", "lib.mod.time_evaluator", ast.Attribute, symptom="'Executable' object")
def executable(at: Context, node: ast.Attribute) -> None:
    """Insert `.mod` before a runtime module's method that is used on an Executable."""
    if node.attr in _ON_THE_MODULE and at.names.meaning(node.value) == EXECUTABLE:
        at.insert(end_of(node) - len(node.attr), "mod.")


def upgrade_keys(at: Context, node: ast.AST) -> None:
    """Rename the string keys of attributes, annotations and PassContext options at a node."""
    for table, key, value in _entries(node):
        is_read = not value
        if is_read and getattr(table, "attr", "") in ("attrs", "annotations"):
            return _upgrade_key(at, key)
    if not isinstance(node, ast.Call):
        return
    if not _TAKES_KEYS.fullmatch(getattr(node.func, "attr", at.path(node).rpartition(".")[2])):
        return
    arguments = node.args + [keyword.value for keyword in node.keywords]
    for given, following in zip_longest(arguments, arguments[1:]):
        _upgrade_key(at, given, following)
        for key, value in _items(given):
            _upgrade_key(at, key, value)
        if name := dotted(given):  # follow it to where it is created, filled or read
            for other in at.source.nodes:
                for table, key, value in _entries(other):
                    if dotted(table) == name:
                        _upgrade_key(at, key, value)


def _decorator(at: Context, node: ast.AST, path: str) -> ast.expr | None:
    """Return the decorator of a definition that has this dotted path, if any."""
    return next((d for d in getattr(node, "decorator_list", ()) if at.path(d) == path), None)


def _is_inside(at: Context, node: ast.AST, decorator: str) -> bool:
    return any(_decorator(at, outer, decorator) for outer in around(node, ast.stmt))


def _has_blocks(at: Context, function: ast.AST) -> bool:
    return any(at.path(call) in _BLOCKS for call in nodes_under(function, ast.Call))


def _merge(at: Context, call: ast.Call, arguments: list[ast.expr], text: str) -> None:
    """Replace a call's arguments, from the first of these to its last."""
    start = min(start_of(with_keyword(given)) for given in arguments)
    at.splice(start, max(map(end_of, call.args + call.keywords)), text)


def _is_type(at: Context, node: ast.AST) -> bool:
    """Return whether a node constructs a Relax tensor type."""
    return isinstance(node, ast.Call) and at.path(node) in (_TENSOR_TYPE, f"{R}.Tensor")


def _depends_on_body(at: Context, call: ast.Call, owner: Any) -> bool:
    """Return whether an allocation uses a value computed in the body, so cannot be hoisted."""
    bound: list[ast.expr] = []
    for line in owner.body:
        if isinstance(line, ast.AnnAssign):
            bound.append(line.target)
        elif isinstance(line, ast.Assign) and at.path(line.value) == f"{T}.bind":
            bound += line.targets
    return not names_under(call).isdisjoint(map(dotted, bound))


def _is_dtype(at: Context, first: ast.expr, second: ast.expr) -> bool | None:
    """Return whether the second item in `T.Buffer[...]` is a dtype, or None if that is unclear."""
    values = at.names.values_of(second)
    if isinstance(first, ast.Tuple | ast.List) or all(map(is_string, values)):
        return True
    if all(isinstance(value, ast.Constant) for value in values):
        return False
    return True if "type" in verbatim(second) else None


def _entries(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, ast.expr | None]]:
    """Yield the mapping, key and value of each entry that a node sets, or reads with no value."""
    match node:
        case (
            ast.Subscript(table, key, ast.Load())
            | ast.Call(ast.Attribute(table, "get"), [key, *_])
            | ast.Compare(key, _, [ast.Call(ast.Attribute(table, "keys")) | table])
        ):
            yield table, key, None
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Subscript):
                    yield target.value, target.slice, value
                yield from ((target, *item) for item in _items(value))


def _items(node: ast.expr) -> Iterable[tuple[Any, ast.expr]]:
    return zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()


def _upgrade_key(at: Context, node: ast.expr, value: ast.expr | None = None) -> None:
    """Rename one key, and unwrap its value if the key is a flag."""
    key = str(literal(node))
    row = _KEYS.get(key)
    if value and (row.new if row else key) in FLAGS:
        # TVM ignored the old key whatever its value, but reads the new one as a Python number.
        plain = _unwrapped_flag(at, value)
        if row:
            at.replace(value, plain or f"bool({verbatim(value)})", SUPPORT)
        elif plain:
            at.replace(value, plain, PLAIN_FLAG)
    if row:
        at.replace(node, verbatim(node).replace(row.old, row.new), row)
    elif key.startswith("tir.") and at.uses_tvm():
        at.leave(node, OTHER_KEYS)


def _unwrapped_flag(at: Context, value: ast.expr) -> str:
    """Return the source of a flag's value as a plain Python number, or "" if that is unclear."""
    path = at.path(value)
    if is_tvm(path) and _CONSTANTS.fullmatch(path.rpartition(".")[2]):
        return next(map(verbatim, filter(_is_number, arguments_of(value))), "")
    return verbatim(value) if all(map(_is_number, at.names.values_of(value))) else ""


def _is_number(node: ast.AST) -> bool:
    return isinstance(literal(node), int)
