"""The rewrites of older GPU code: TIRx kernels, targets and devices.

TIRx used to open each level of threads with a `with` block, and a target used to be a string of
options. Each rule's decorator shows the code before and after.
"""

import ast
import json
import re

from mlckit.explanations.syntax import (
    argument,
    around,
    context_of,
    dotted,
    end_of,
    is_string,
    last_name,
    literal,
    parent_of,
    start_of,
    verbatim,
    with_keyword,
)
from mlckit.explanations.upgrade import SUPPORT
from mlckit.explanations.upgrade.source import Context, T, rule

_SCOPES = ("world", "kernel", "cluster", "cta", "warpgroup", "warp", "thread")
# The current function for the index of each scope within a parent scope.
_INDICES = {
    ("cluster", "kernel"): "cluster_id",
    ("cta", "kernel"): "cta_id",
    ("cta", "cluster"): "cta_id_in_cluster",
    ("warpgroup", "cta"): "warpgroup_id",
    ("warp", "cta"): "warp_id",
    ("warp", "warpgroup"): "warp_id_in_wg",
    ("thread", "cta"): "thread_id",
    ("thread", "warpgroup"): "thread_id_in_wg",
    ("thread", "warp"): "lane_id",
}
_TILE_OPERATIONS = (
    "add", "binary_chain", "binary_reduce", "cast", "copy", "copy_async", "exp", "exp2", "fdiv",
    "fill", "fma", "gemm", "gemm_async", "log2", "max", "maximum", "memset", "min", "minimum",
    "mul", "reciprocal", "reduce_negate", "select", "silu", "sqrt", "sub", "sum", "unary_reduce",
    "zero",
)  # fmt: skip


_KINDS = "llvm|c|cuda|nvptx|rocm|opencl|metal|vulkan|webgpu"
_TARGET = re.compile(rf"({_KINDS})((?: +--?[\w-]+(?:=\S+| \w\S*)?)+) *")
_TARGET_NAME = re.compile("target|tgt", re.IGNORECASE)
_BY_HAND = 'TVM no longer reads options from a string. Write Target({"kind": ..., "option": ...}).'
_LIST_OPTIONS = ("mattr", "libs", "keys")
_TARGET_CLASS = "tvm.target.Target"
_DEVICE = ("tvm.device", "tvm.runtime.device")
_SHORTHANDS = ("tvm.target.cuda", "tvm.target.rocm")
_DEVICES = {
    "llvm": "cpu",
    "c": "cpu",
    "stackvm": "cpu",
    "gpu": "cuda",
    "nvptx": "cuda",
    "cl": "opencl",
}


@rule("`with T.kernel():`", "T.device_entry()", ast.With, symptom="attribute 'kernel'")
def kernel_scope(at: Context, node: ast.With) -> None:
    """Rewrite `with T.kernel():` as a device entry.

    T.device_entry() lasts to the end of the function, so any kernel but the last keeps a `with`
    block.
    """
    if _scope_of(at, node) != "kernel":
        return
    owner = parent_of(node)
    if isinstance(owner, ast.FunctionDef) and owner.body[-1] is node:
        _unwrap(at, node, f"{at.spell(f'{T}.device_entry')}()")
    else:
        entry = f'{at.spell(f"{T}.attr")}({{"tirx.device_entry": True}})'
        at.replace(context_of(node), entry)


@rule(
    "`with T.cta():`, or a scope like it,",
    "left out, or an `if`",
    ast.With,
    symptom="is not callable|attribute 'world'",
)
def inner_scope(at: Context, node: ast.With) -> None:
    """Remove a thread scope, or turn it into an `if` when it selects only some threads."""
    if (scope := _scope_of(at, node)) in ("", "kernel"):
        return
    head = context_of(node)
    if not isinstance(head, ast.Subscript):
        _unwrap(at, node, "")
    elif condition := _condition(at, node, head, scope):
        at.splice(start_of(node), end_of(head), f"if {condition}")
    else:
        at.leave(head, at.row, f"Write an `if` on the {scope}'s index, and leave out the `with`.")


@rule("Tx.copy inside `with T.cta():`", "Tx.cta.copy", ast.Expr)
def tile_scope(at: Context, node: ast.Expr) -> None:
    """Add to a tile operation the scope that it used to take from the enclosing block."""
    match node.value:
        case ast.Call(ast.Attribute(module, name) as callee):
            is_operation = _name_in_tirx(at, callee) in _TILE_OPERATIONS
            if is_operation and (scope := _scope_around(at, node)) not in ("", "world", "kernel"):
                at.replace(callee, f"{verbatim(module)}.{scope}.{name}")


@rule(
    "An index's parent=",
    'part of its name: T.thread_id([n]) for "cta", and T.lane_id([n]) for "warp"',
    ast.Call,
    symptom="argument 'parent'|Mismatched type|dtype",
)
def index_parent(at: Context, node: ast.Call) -> None:
    """Replace the `parent=` argument of a thread index with the function for that parent."""
    parent = argument(node, 1, "parent")
    if parent and (name := _index_call(at, node)) and isinstance(node.func, ast.Attribute):
        end = end_of(node.func)
        at.splice(end - len(node.func.attr), end, name, SUPPORT)
        _drop_argument(at, node, with_keyword(parent))


@rule("@T.prim_func(tirx=True)", "@T.prim_func", f"{T}.prim_func")
def tirx_flag(at: Context, node: ast.Call) -> None:
    """Remove `tirx=True` from a T.prim_func decorator."""
    for flag in (keyword for keyword in node.keywords if keyword.arg == "tirx"):
        if node.args or node.keywords[1:]:
            _drop_argument(at, node, flag)
        else:
            at.replace(node, verbatim(node.func))


@rule(
    '"llvm -mcpu=x"',
    'Target({"kind": "llvm", "mcpu": "x"})',
    ast.Constant,
    symptom="Cannot parse target string",
)
def target_string(at: Context, node: ast.Constant) -> None:
    """Rewrite a target string that has options as a Target built from a dictionary."""
    if isinstance(parent := parent_of(node), ast.JoinedStr):
        if re.match(rf"({_KINDS}) +-", str(node.value)) and at.uses_tvm():
            at.leave(parent, at.row, _BY_HAND)
        return
    if not (found := _TARGET.fullmatch(str(node.value))):
        return
    callee = getattr(parent_of(with_keyword(node)), "func", node)
    if at.path(callee) in _DEVICE:
        return
    if not at.names.is_tvm(callee):
        names = _names_given_to(node)
        if not (_TARGET_NAME.search(" ".join(names)) and at.uses_tvm()):
            return
        if _used_as_text(at, names):
            return at.leave(node, at.row, _BY_HAND)
    config: dict[str, object] = {"kind": found[1]}
    for name, value in re.findall(r" --?([\w-]+)(?:[= ](?![- ])(\S+))?", found[2]):
        listed = value.split(",") if name in _LIST_OPTIONS else value
        config[name] = int(value) if value.isdecimal() and name != "model" else listed or True
    text = json.dumps(config).replace(": true", ": True")
    is_inside_one = at.path(callee) == _TARGET_CLASS
    at.replace(node, text if is_inside_one else f"{at.spell(_TARGET_CLASS)}({text})")


@rule("tvm.target.cuda()", 'tvm.target.Target("cuda")', *_SHORTHANDS)
def target_shorthand(at: Context, node: ast.Call) -> None:
    if not node.args and not node.keywords:
        at.replace(node, f'{at.spell(_TARGET_CLASS)}("{at.path(node).rpartition(".")[2]}")')


@rule('tvm.device("llvm")', 'tvm.device("cpu")', *_DEVICE, symptom="Unknown device")
def device_name(at: Context, node: ast.Call) -> None:
    """Replace a target's name that is passed to tvm.device with the device's name."""
    given = argument(node, 0, "device_type")
    if given and _kind(given) in _DEVICES:
        at.replace(given, f'"{_DEVICES[_kind(given)]}"')


@rule(
    "tvm.device(target)",
    "tvm.device_from_target(target)",
    *_DEVICE,
    symptom="Unknown device|an integer is required",
)
def device_of_target(at: Context, node: ast.Call) -> None:
    given = argument(node, 0, "device_type")
    if not given or is_string(given):
        return
    if target := _target_in(at, node):
        at.replace(node.func, at.spell("tvm.device_from_target"))
        at.replace(given, verbatim(target), SUPPORT)
    elif _TARGET_NAME.search(verbatim(given)) and not _is_device(at, given):
        at.leave(node, at.row, 'If it is a target such as "llvm", write tvm.device_from_target.')


def _name_in_tirx(at: Context, node: ast.AST) -> str:
    """Return `cta` for T.cta or Tx.cta, and "" for a name outside those two modules."""
    module, _, name = at.path(node).rpartition(".")
    return name if module in (T, f"{T}.tile") else ""


def _scope_of(at: Context, node: ast.With) -> str:
    """Return `warp` for `with T.warp():` or `with T.warp()[0:2]:`, and "" for other statements."""
    match node.items:
        case [ast.withitem(ast.Call(callee) | ast.Subscript(ast.Call(callee)))]:
            if (name := _name_in_tirx(at, callee)) in _SCOPES:
                return name
    return ""


def _scope_around(at: Context, node: ast.stmt) -> str:
    scopes = (_scope_of(at, outer) for outer in around(parent_of(node), ast.With))
    return next(filter(None, scopes), "")


def _index_call(at: Context, call: ast.Call) -> str:
    """Return the current name for a call such as `T.thread_id([32], parent="warp")`, or ""."""
    scope, _, suffix = _name_in_tirx(at, call).partition("_")
    return _INDICES.get((scope, literal(argument(call, 1, "parent"))), "") if suffix == "id" else ""


def _condition(at: Context, node: ast.With, head: ast.Subscript, scope: str) -> str:
    """Return the test for the threads that `T.thread()[...]` selects, or "" if none is known."""
    part = head.slice
    if not isinstance(part, ast.Slice):
        return "" if isinstance(part, ast.Tuple) else verbatim(part)
    named = argument(head.value, 0, "parent")
    wanted = _INDICES.get((scope, literal(named) if named else _scope_around(at, node)))
    functions = around(node, ast.FunctionDef)
    if not functions or part.step:
        return ""
    for line in ast.walk(functions[0]):
        match line:
            case ast.Assign([ast.Name(index)], ast.Call() as call):
                if (_index_call(at, call) or _name_in_tirx(at, call)) == wanted:
                    ends = (">=", part.lower), ("<", part.upper)
                    tests = (f"{index} {sign} {verbatim(end)}" for sign, end in ends if end)
                    return " and ".join(tests)
    return ""


def _drop_argument(at: Context, call: ast.Call, dropped: ast.expr | ast.keyword) -> None:
    """Remove one of several arguments, with the comma on one side of it."""
    given = sorted(call.args + call.keywords, key=start_of)
    if number := given.index(dropped):
        comma = at.source.data.index(b",", end_of(given[number - 1]))  # after any closing brackets
        at.splice(comma, end_of(dropped), "")
    else:
        at.splice(start_of(dropped), start_of(given[1]) if given[1:] else end_of(dropped), "")


def _names_given_to(value: ast.expr) -> list[str]:
    """Return the names of the variables, keyword or parameter that a value is given to."""
    match parent_of(value):
        case ast.keyword(str(name)):
            return [name]
        case ast.arguments() as signature:
            pairs = [
                *zip(reversed(signature.args), reversed(signature.defaults), strict=False),
                *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
            ]
            return [parameter.arg for parameter, default in pairs if default is value]
        case parent:
            return list(
                map(last_name, getattr(parent, "targets", [getattr(parent, "target", value)]))
            )


def _unwrap(at: Context, node: ast.With, instead: str) -> None:
    """Replace a `with` line by the statement `instead`, or by nothing, and dedent its body."""
    source = at.source
    first = node.body[0]
    start = start_of(node)
    colon = source.data.index(b":", end_of(context_of(node))) + 1
    header_line = source.line_of(colon - 1)
    if first.lineno == header_line:
        at.splice(start, start_of(first), f"{instead}; " if instead else "")
        return
    next_line = source.line_start(header_line + 1)
    comment = source.between(colon, next_line).strip()
    if instead:
        at.splice(start, colon, instead)
    elif comment:
        at.splice(start, source.data.index(b"#", colon), "")
    else:
        at.splice(source.line_start(node.lineno), next_line, "")
    indent = source.data[source.line_start(first.lineno) : start_of(first)]
    for line in range(header_line + 1, (node.end_lineno or 0) + 1):
        begins = source.line_start(line)
        if source.data.startswith(indent, begins):
            at.splice(begins + node.col_offset, begins + len(indent), "", SUPPORT)


def _used_as_text(at: Context, names: list[str]) -> bool:
    """Return whether any of these variables is used as a string, so that it must stay one."""
    for user in (parent_of(n) for n in at.source.nodes if getattr(n, "id", None) in names):
        if isinstance(user, ast.BinOp | ast.Compare | ast.Attribute | ast.Subscript):
            return True
        if isinstance(user, ast.Call) and at.path(user) in _DEVICE and not _target_in(at, user):
            return True
    return False


def _kind(text: ast.AST) -> str:
    """Return the first word of a string constant, which for a target is its kind."""
    return str(literal(text)).partition(" ")[0]


def _is_device(at: Context, node: ast.expr) -> bool:
    """Return whether every value of an expression is a string that needs no renaming."""
    return all(is_string(v) and _kind(v) not in _DEVICES for v in at.names.values_of(node))


def _target_in(at: Context, call: ast.Call) -> ast.expr | None:
    """Return `t` from a first argument `t.kind.name`, `str(t)` or `t`, if it is surely a target."""
    match call.args:
        case [ast.Attribute(ast.Attribute(target, "kind"), "name"), *_] if dotted(target):
            return target
        case [ast.Call(ast.Name("str"), [target, *_]) | target, *_]:
            values = at.names.values_of(target)
        case _:
            return None

    def is_target(value: ast.expr) -> bool:
        if isinstance(value, ast.Call):
            return at.path(value) in (_TARGET_CLASS, *_SHORTHANDS)
        return _kind(value) in _KINDS.split("|")

    has_options = any(_TARGET.fullmatch(str(literal(value))) for value in values)
    is_no_device = has_options or not _is_device(at, target)
    return target if is_no_device and all(map(is_target, values)) else None
