"""Statements of the wrong form: loops, `with`, and too many names or too few."""

import ast
import re

from tvm import s_tir

from mlckit.errors import script
from mlckit.errors.site import Mistake, Site, is_tvms, last_name, parts
from mlckit.text import listed, plural


def miscounted(site: Site) -> Mistake | None:
    """More names on the left than there are loops or axes on the right, or fewer."""
    if not site.in_script:
        return _miscounted_loops(site)
    statement = site.statement
    for loop in site.around(site.node, ast.For):
        call, names = loop.iter, parts(loop.target)
        if not isinstance(call, ast.Call) or site.dialect != "T" or _starred([*names, *call.args]):
            continue
        if loop is not statement and "Undefined variable" not in site.message:
            continue
        if last_name(call) == "range" and names[1:]:
            cause = f"range makes one loop, but there are names for {len(names)}."
            fits = len(call.args) == len(names)
            return Mistake(
                loop,
                cause,
                "Use T.grid, with an extent for each.",
                {call.func: "T.grid"} if fits else {},
            )
        if last_name(call) == "grid" and len(call.args) != len(names):
            first = call.args[0] if len(call.args) == 1 else None
            if first and (isinstance(first, ast.Tuple | ast.List) or last_name(first) == "shape"):
                cause = "T.grid takes its extents one by one, and not as a tuple."
                return Mistake(
                    loop, cause, "Unpack them with `*`.", {first: f"*{site.text(first)}"}
                )
            cause = (
                f"T.grid is given {plural(len(call.args), 'extent')} for "
                f"{plural(len(names), 'name')}."
            )
            return Mistake(loop, cause, "Give each loop one name and one extent.")
    return None


def _starred(nodes: list[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def _miscounted_loops(site: Site) -> Mistake | None:
    statement = site.statement
    if not (
        isinstance(statement, ast.Assign) and re.search("to unpack|cannot unpack", site.message)
    ):
        return None
    call, target = statement.value, statement.targets[0]
    if not (
        isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and not site.inside
    ):
        return None
    if not isinstance(sch := site.value(call.func.value), s_tir.Schedule):
        return None
    primitive, names = last_name(call), plural(len(parts(target)), "name")
    if primitive == "get_loops" and call.args:
        block = site.value(call.args[0])
        if isinstance(inner := call.args[0], ast.Call) and last_name(inner) == "get_sblock":
            block = site.value(inner.args[0])
        name, twin = block if isinstance(block, str) else sch.get(block).name_hint, sch.copy()
        loops = [str(twin.get(loop).loop_var.name) for loop in twin.get_loops(name)]
        cause = (
            f'Block "{name}" has {plural(len(loops), "loop")}, {listed(loops)}, but there are '
            f"{names} on the left."
        )
        wanted = ", ".join(loops) if loops[1:] else f"({''.join(loops)},)"
        return Mistake(statement, cause, "Give each loop a name.", {target: wanted})
    gives = {"split": "one loop for each factor", "sample_perfect_tile": "n factors"}.get(primitive)
    gives = gives or (
        "nothing"
        if "NoneType" in site.message
        else "one thing"
        if "non-iter" in site.message
        else ""
    )
    cause = f"{primitive} returns {gives}, but there are {names} on the left."
    return Mistake(statement, cause, "Assign as many names as it returns.") if gives else None


def not_a_loop(site: Site) -> Mistake | None:
    if not isinstance(loop := site.statement, ast.For) or not site.in_script:
        return None
    over, text = loop.iter, site.text(loop.iter)
    if "Expect the for loop" in site.message:
        cause = f"A TensorIR loop counts over a range, and cannot go over {text}."
        advice = "Loop over range(n), or over T.grid(m, n) for several loops."
        if isinstance(over, ast.Name) and over.id in script.buffers(site, loop):
            return Mistake(loop, cause, advice, {over: f"range({text}.shape[0])"})
        return Mistake(
            loop,
            cause,
            advice,
            {over: f"range({text})"} if isinstance(site.value(over), int) else {},
        )
    if last_name(over) == "range" and "Mismatched type" in site.message and site.node is loop:
        cause = f"{text} is not given a whole number."
        return Mistake(loop, cause, "Give it one extent, such as n or A.shape[0].")
    return None


def not_called(site: Site) -> Mistake | None:
    """`with T.init:`."""
    refused = re.search("context|__enter__", site.message)  # the second is Python 3.10's
    if isinstance(statement := site.statement, ast.With) and refused:
        opened = statement.items[0].context_expr
        if not isinstance(opened, ast.Call) and is_tvms(site.value(opened)):
            text, arguments = site.text(opened), '"name"' if last_name(opened) == "sblock" else ""
            cause = f"{text} is a function, and `with` needs what it returns."
            return Mistake(statement, cause, "Call it.", {opened: f"{text}({arguments})"})
    return None


def misplaced(site: Site) -> Mistake | None:
    """An axis or an init that is not directly in a block."""
    pattern = r"last frame is not SBlockFrame|outside of any T\.sblock|did occur within the block"
    if not (site.in_script and re.search(pattern, site.message)):
        return None
    statement = site.statement
    what = site.text(site.node.func) if isinstance(site.node, ast.Call) else "T.init"
    parent, block = site.parents[statement], script.block_around(site, statement)
    if not block:
        cause = f"{what} belongs to a block, but there is none around it."
        return Mistake(statement, cause, 'Put it directly under `with T.sblock("name"):`.')
    rule = f"{what} must sit directly in {script.block_name(site, block)}, but here it"
    if isinstance(parent, ast.For):
        loop = f"loop {site.text(parent.target)}"
        bind = "" if script.declares_axes(statement) else ", and bind it as a reduce axis"
        return Mistake(
            statement, f"{rule} is inside {loop}.", f"Move {loop} outside the block{bind}."
        )
    place = "comes after other statements" if parent is block else "is inside another statement"
    return Mistake(
        statement, f"{rule} {place}.", "Move it up, to just under the block's first line."
    )


def not_in_a_graph(site: Site) -> Mistake | None:
    """A Relax function is a list of assignments to new names."""
    statement = site.statement
    if site.dialect != "R" or not re.search("not implemented|Invalid type in assign", site.message):
        return None
    if isinstance(statement, ast.For | ast.While):
        advice = (
            "Write each step out, or put the loop in a @T.prim_func and call that with R.call_tir."
        )
        return Mistake(statement, "A Relax function cannot hold a loop.", advice)
    cause, advice = (
        "A Relax tensor cannot be changed.",
        "Compute a new one, and assign it to a name.",
    )
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
        value = ast.unparse(ast.BinOp(statement.target, statement.op, statement.value))
        return Mistake(statement, cause, advice, {statement: f"{statement.target.id} = {value}"})
    return (
        Mistake(statement, cause, advice)
        if isinstance(statement, ast.Assign | ast.AugAssign)
        else None
    )
