"""Rules for a TVM function or schedule primitive that is called with the wrong arguments.

A call is compared with a correct example of it, or with the primitive's signature.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
from tvm import IRModule, ir, s_tir, te, tirx

from mlckit.explanations import Mistake, Phase, rule
from mlckit.explanations.site import UNKNOWN, Site, is_from_tvm, reason_lines
from mlckit.explanations.syntax import (
    around,
    header_nodes,
    last_name,
    literal,
    nodes_under,
    text_of,
)
from mlckit.ir.nest import read_nest
from mlckit.ir.program import pick_function
from mlckit.text import listed, plural

_EXAMPLES = {
    last_name(call): (text, call.args)
    for text in (
        'T.Buffer((m, n), "float32")',
        'T.sblock_alloc_buffer((m, n), "float32")',
        'T.sblock("name")',
        "T.init()",
        "T.grid(m, n, k)",
        "T.axis.spatial(extent, loop)",
        "T.axis.reduce(extent, loop)",
        'T.axis.remap("SSR", [i, j, k])',
        'T.thread_binding(extent, thread="threadIdx.x")',
        "T.if_then_else(condition, a, b)",
        'te.placeholder((m, n), "float32", name="A")',
        'te.reduce_axis((0, n), name="k")',
        'te.compute((m, n), lambda i, j: A[i, j] + 1, name="B")',
        "te.create_prim_func([A, B, C])",
        'R.Tensor((m, n), "float32")',
        'R.call_tir(Module.f, (x, w), out_ty=R.Tensor((m, n), "float32"))',
        'R.call_dps_packed("name", (x, w), out_ty=R.Tensor((m, n), "float32"))',
        "R.reshape(x, (m, n))",
        "builder.emit_te(topi.add, x, y)",
        'relax.TensorType((m, n), "float32")',
        'relax.Var("x", relax.TensorType((m, n), "float32"))',
    )
    if isinstance(call := ast.parse(text, mode="eval").body, ast.Call)
}
_REFUSED = re.compile(
    r"Mismatched type on argument|unknown dtype|dom need to be|list of ranges|unsupported callable"
    r"|must be int or Expr|object is not iterable|[sS]hape must be a|We expect shape"
    r"|Cannot convert from type|'int' has no len|not supported type in emit_te"
)
# The forms of an argument, as a message names them.
_LIST = "a list or a tuple"
_STRING = "a string"
_ONE = "one value"
_Argument = tuple[str | None, str]  # its form and its text


LoopRV = s_tir.schedule.LoopRV
BlockRV = s_tir.schedule.SBlockRV

# What a parameter holds, by the end of its name.
_MEANINGS = {
    "block_or_loop": "a block or a loop",
    "loop": "one loop, from sch.get_loops(block)",
    "loops": "loops, from sch.get_loops(block)",
    "block": 'a block, from sch.get_sblock("name"), or its name',
    "factors": "a list of whole numbers, such as [None, 8]",
    "buffer_index": "the number of one of the block's buffers, from 0",
    "scope": '"global", "shared" or "local"',
    "thread_axis": 'a string, such as "blockIdx.x" or "threadIdx.x"',
    "factor_axis": "the place of the new dimension, such as 0",
    "buffer": 'a buffer\'s name, or a pair such as ("write", 0)',
    "tensor_intrin": "the name that an intrinsic was registered under",
    "name": 'the name of a block, such as "C"',
    "target": "a loop",
    "mod": "a PrimFunc or an IRModule",
}

_WRONG_FACTORS = {
    float: "A factor cannot be a float, and `/` always gives one. Divide with `//`.",
    list: "One factor is a list itself. Pass what sample_perfect_tile returns as it is.",
    np.integer: "TVM does not take NumPy's integers. Convert each with int().",
}


@rule(Phase.SOURCE)
def wrong_call(site: Site) -> Mistake | None:
    """Explain arguments that do not fit a TVM function, and rearrange them if that helps."""
    call = site.node
    if not isinstance(call, ast.Call) or not is_from_tvm(function := site.value(call.func)):
        return None
    if ast.Starred in map(type, call.args) or not callable(function):
        return None
    name = text_of(call.func)
    usage, example = _EXAMPLES.get(last_name(call), ("", []))
    if last_name(call) == "sum" and not site.in_script and name.startswith("te."):
        usage = "te.sum(value, axis=k), where k is from te.reduce_axis"
    cause = _binding_error(function, call, len(call.args))
    if not cause and not _REFUSED.search(site.message):
        return None
    wanted = [_argument_form(arg, literal(arg)) for arg in example]

    def misfit(arguments: list[_Argument]) -> str:
        for (form, text), want in zip(arguments, wanted, strict=False):
            if form not in (want, None):
                return f"{name} needs {want} where it is given {text}."
        return ""

    advice = f"Call it as in {usage}." if usage else _signature_advice(function, name)
    if dtype := re.search(r"unknown dtype `(.*)`", site.message):
        cause = f'"{dtype[1]}" is not a dtype, such as "float32", "float64" or "int32".'
        return Mistake(cause, advice)
    given = [(_argument_form(arg, site.value(arg)), text_of(arg)) for arg in call.args]
    if not (cause := cause or misfit(given)):
        quoted = "" if usage else f" {reason_lines(site.error)[0]}"
        return Mistake(f"{name} is given an argument of the wrong kind.{quoted}", advice)
    # The pair that reduce_axis takes is a range, so bracketing its arguments would mislead.
    if last_name(call) != "reduce_axis":
        for fixed in _rearranged(given):
            count = len(fixed)
            if count <= len(wanted) and not (
                misfit(fixed) or _binding_error(function, call, count)
            ):
                texts = [*(text for _, text in fixed), *map(text_of, call.keywords)]
                return Mistake(cause, advice, call, f"{name}({', '.join(texts)})")
    return Mistake(cause, advice)


@rule(Phase.PYTHON | Phase.COMPUTE)
def not_a_function(site: Site) -> Mistake | None:
    """Explain a program or a schedule that is called as if it were a Python function."""
    match site.node:
        case ast.Call(callee) if isinstance(
            site.value(callee), IRModule | tirx.PrimFunc | s_tir.Schedule
        ):
            name = text_of(callee)
            return Mistake(
                f"{name} only describes a computation, so it cannot be called.",
                f"Compile it with mk.build({name}), and call that with the inputs.",
            )
    return None


@rule(Phase.SOURCE, r"IntImm supports only int|must be int or Expr, but got \d+\.")
def fractional_size(site: Site) -> Mistake | None:
    """Explain a size that is a float, usually because it was computed with `/`."""
    for node in header_nodes(site.node):
        if isinstance(size := site.value(node), float):
            cause = f"A size must be a whole number, but {text_of(node)} is the float {size}."
            return Mistake(cause, "`/` always gives a float. Work the size out with `//`.", node)
    return None


@rule(Phase.SOURCE)
def wrong_lambda(site: Site) -> Mistake | None:
    """Explain a te.compute lambda that does not take one index for each dimension."""
    shape = site.inside.get("compute", {}).get("shape")
    calls = (call for call in around(site.node, ast.Call) if last_name(call) == "compute")
    match next((call.args for call in calls if is_from_tvm(site.value(call.func))), None):
        case [given, ast.Lambda(ast.arguments(vararg=None) as signature) as function, *_] if (
            shape is not None
        ):
            indices = [parameter.arg for parameter in signature.args]
            required = len(indices) - len(signature.defaults)
            if required > len(shape) or 0 < len(indices) < len(shape):
                return Mistake(
                    f"The shape {text_of(given)} has {len(shape)} dimensions, but the lambda takes "
                    f"{listed(indices)}.",
                    "Give the lambda one index for each dimension. A reduce axis is not one of "
                    "them.",
                    function,
                )
    return None


@rule(Phase.SOURCE)
def wrong_operand(site: Site) -> Mistake | None:
    """Explain a schedule primitive whose arguments fail TVM's type check."""
    checker = site.inside.get("wrap", {})  # the frame of TVM's check of a primitive's arguments
    call = site.node
    if not (isinstance(site.error, TypeError) and "sig" in checker):
        return None
    primitive = checker["func"].__name__
    sch, *given = checker["args"]
    if "bound_args" not in checker:
        return _wrong_count(site, primitive, checker["sig"], len(given))
    if not (refusal := re.search(r'has wrong type\. Expected "(.*?)"', site.message)):
        return None
    parameter = checker["param"]
    value = checker["bound_args"].arguments[parameter.name]
    if several := parameter.kind is parameter.VAR_POSITIONAL:
        value = next(item for item in value if not isinstance(item, LoopRV))
    placed = (
        _argument_values(call, given, checker["kwargs"]) if last_name(call) == primitive else {}
    )
    node = next((node for node, item in placed.items() if item is value), None)
    text = text_of(node) if node else "what it is given"
    wanted = _describe_parameter(parameter.name) or f"a value of type {refusal[1]}"
    who = "A schedule" if primitive == "__init__" else primitive
    noun = next((n for n in ("loop", "block") if parameter.name.rstrip("s").endswith(n)), "")
    needed = f"a {noun}" if noun else wanted.partition(", such as")[0]
    cause = f"{who} needs {needed}, but {text} is {_describe_value(sch, value)}."

    takes_a_loop = [name == "loop" for name in checker["sig"].parameters][1:3]
    is_a_loop = [isinstance(item, LoopRV) for item in given]
    if noun and len(placed) == 2 and any(takes_a_loop) and takes_a_loop == is_a_loop[::-1]:
        edits = dict(zip(placed, map(text_of, reversed(placed)), strict=True))
        return Mistake(cause, "The arguments are the wrong way round.", call, edits)
    advice = f"Pass {wanted}."
    new = ""
    if value is None and noun:
        advice = (
            "Primitives such as parallel, vectorize, bind and reorder return nothing. Keep using "
            "the loop that you gave them, and do not assign their result."
        )
    elif parameter.name == "factors":
        advice, new = _fix_factors(text if node else "", value, given[1:])
        if new and given[2:] and isinstance(call, ast.Call):
            new = f"{text_of(call.func)}({text_of(call.args[0])}, {new})"
            node = call
    elif noun == "loop":
        advice, new = _fix_loop(site, sch, value, text, several)
    elif noun == "block":
        advice = f"Pass {wanted}. The blocks are {listed(_block_names(sch))}."
    return Mistake(cause, advice, call, {node: new} if node and new else "")


def _argument_form(node: ast.expr, value: object) -> str | None:
    """Return the form of an argument in words, or None if its value is unknown."""
    if isinstance(node, ast.List | ast.Tuple) or isinstance(value, list | tuple | ir.Array):
        return _LIST
    if isinstance(node, ast.Lambda) or inspect.isfunction(value):
        return "a function"
    if isinstance(value, str):
        return _STRING
    return None if value is UNKNOWN else _ONE


def _rearranged(given: list[_Argument]) -> Iterator[list[_Argument]]:
    """Yield the arguments with two swapped, a run bracketed, or one quoted."""
    for (a, (first, _)), (b, (second, _)) in combinations(enumerate(given), 2):
        if first and second and first != second:
            yield [given[{a: b, b: a}.get(n, n)] for n in range(len(given))]
    runs = combinations(range(len(given) + 1), 2)
    for start, end in sorted(runs, key=lambda run: run[0] - run[1]):
        forms, texts = zip(*given[start:end], strict=True)
        if set(forms) == {_ONE}:
            yield [*given[:start], (_LIST, f"[{', '.join(texts)}]"), *given[end:]]
    for n, (form, text) in enumerate(given):
        if form == _ONE and re.fullmatch(r"[A-Za-z_][\w.]*", text):
            yield [*given[:n], (_STRING, f'"{text.rpartition(".")[2]}"'), *given[n + 1 :]]


def _binding_error(function: Any, call: ast.Call, count: int) -> str:
    """Say why `count` arguments and the call's keywords do not fit, or return ""."""
    name = text_of(call.func)
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    try:
        signature = inspect.signature(function)
        if len(keywords) == len(call.keywords):
            # A partial binding reports an unknown keyword ahead of a missing argument.
            for bind in (signature.bind_partial, signature.bind):
                bind(*range(count), **keywords)
    except TypeError as error:
        if "missing" in str(error):
            return f"{name} is given too few arguments."
        if unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            return f"{name} has no parameter called {unknown[1]}."
        return f"{name} is given too many arguments."
    except ValueError:  # it has no signature
        pass
    return ""


def _signature_advice(function: object, name: str) -> str:
    """Return advice that shows a function's parameters."""
    try:
        found = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except ValueError:
        return f"See help({name})."
    shown = [p.name if p.default is p.empty else f"{p.name}=..." for p in found if p.name != "span"]
    return f"Call it as in {name}({', '.join(shown[:6])})."


def _describe_parameter(parameter: str) -> str:
    """Describe what a primitive's parameter takes, or return "" for an unfamiliar one."""
    return next((text for end, text in _MEANINGS.items() if parameter.endswith(end)), "")


def _argument_values(
    call: ast.AST, given: list[Any], keywords: dict[str, Any]
) -> dict[ast.AST, Any]:
    """Map the syntax of each argument of a call to its value."""
    if not isinstance(call, ast.Call) or nodes_under(call, ast.Starred):
        return {}
    named = [(keyword.value, keywords[keyword.arg]) for keyword in call.keywords if keyword.arg]
    return dict([*zip(call.args, given, strict=True), *named])


def _wrong_count(site: Site, primitive: str, signature: inspect.Signature, count: int) -> Mistake:
    """Explain a primitive that is given the wrong number of arguments, or an unknown keyword."""
    needed = [p.name for p in signature.parameters.values() if p.default is p.empty][1:]
    keywords = getattr(site.node, "keywords", [])
    cause = (
        f"{primitive} takes {plural(len(needed), 'argument')}, but is given "
        f"{count + len(keywords)}."
    )
    for keyword in (k for k in keywords if k.arg and k.arg not in signature.parameters):
        cause = f"{primitive} has no parameter called {keyword.arg}."
        if primitive == "split" and keyword.arg in ("factor", "nparts"):
            size = text_of(keyword.value)
            factors = f"None, {size}" if keyword.arg == "factor" else f"{size}, None"
            advice = "Give the extent of each new loop, or None."
            return Mistake(cause, advice, edits={keyword: f"factors=[{factors}]"})
    meanings = "; then ".join(_describe_parameter(name) or f"its {name}" for name in needed)
    return Mistake(cause, f"Pass {meanings}.")


def _are_loops(values: Iterable[object]) -> bool:
    return set(map(type, values)) == {LoopRV}


def _describe_value(sch: Any, value: object) -> str:
    """Describe a wrongly typed argument in a few words."""
    if isinstance(value, list | tuple):
        return (
            f"a list of {plural(len(value), 'loop')}"
            if _are_loops(value)
            else "a list of other things"
        )
    if isinstance(value, te.Tensor | tirx.IterVar):
        return "from Tensor Expression, whose tensors and axes a schedule does not know"
    if isinstance(value, str):
        return "the name of a block" if f'"{value}"' in _block_names(sch) else "a string"
    kinds = {LoopRV: "a loop", BlockRV: "a block", int: "a number", type(None): "None"}
    if hasattr(value, "__wrapped__"):  # as each of mk.wmma's is
        return "a function, which you have not called"
    return kinds.get(type(value), f"of type {type(value).__name__}")


def _block_names(sch: Any) -> list[str]:
    """Return the quoted name of each block in a schedule."""
    return [f'"{block.name}"' for block in read_nest(*pick_function(sch, None)).blocks]


def _fix_factors(text: str, value: object, rest: list[Any]) -> tuple[str, str]:
    """Return advice for invalid split factors, and their replacement text or ""."""
    if text and isinstance(value, int):
        factors = ", ".join(map(str, rest)) if rest[1:] else f"None, {text}"
        return (
            "List the extent of each new loop, with None for one that TVM works out.",
            f"[{factors}]",
        )
    if text and isinstance(value, tuple):
        return "Use square brackets.", f"list({text})"
    for kind, advice in _WRONG_FACTORS.items():
        if isinstance(value, list) and any(isinstance(factor, kind) for factor in value):
            is_divided = kind is float and " / " in text
            return advice, text.replace(" / ", " // ") if is_divided else ""
    return f"Pass {_MEANINGS['factors']}.", ""


def _fix_loop(site: Site, sch: Any, value: Any, text: str, several: bool) -> tuple[str, str]:
    """Return advice for a value given in place of a loop, and its replacement text or ""."""
    if isinstance(value, list | tuple) and _are_loops(value):
        if several:
            return "Pass the loops one by one, or unpack the list with `*`.", f"*{text}"
        if len(value) == 1:
            return "Take the loop out of its list.", f"{text}[0]"
        return f"Pick one: {text}[0] is the outermost, and {text}[-1] the innermost.", ""
    if isinstance(value, str) and isinstance(site.names.get(value), LoopRV):
        return "Pass the variable that holds the loop, without quotes.", value
    nest = read_nest(*pick_function(sch, None))
    name = sch.get(value).name_hint if isinstance(value, BlockRV) else value
    for block in nest.blocks:
        loops = [loop.name for loop in nest.loops_around(block)]
        if loops and (block.name == name or name in loops):
            fetch = f'{", ".join(loops)}{"" if loops[1:] else ","} = sch.get_loops("{block.name}")'
            return f"Fetch the loops with {fetch}, and pass one of those.", ""
    return f"Pass {_MEANINGS['loop']}.", ""
