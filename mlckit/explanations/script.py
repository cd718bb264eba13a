"""Rules for the loops, blocks and axes of a TVMScript function.

TVM has failed to parse the function, so the helpers here read its structure from Python's syntax
tree.
"""

import ast
import re

from mlckit.explanations import Mistake, Phase, rule
from mlckit.explanations.site import Site, is_from_tvm
from mlckit.explanations.syntax import (
    arguments_of,
    around,
    callee_of,
    context_of,
    header_nodes,
    is_stored,
    last_name,
    literal,
    names_under,
    nodes_under,
    parent_of,
    parts,
    text_of,
)
from mlckit.text import plural

_LOOP_IN_BLOCK = r'var (\w+) is defined outside of any block.* block "(.*)"'
_MAKES_A_BUFFER = re.compile(r"Buffer|(\w*_)?buffer|alloc_shared|alloc_local")


_THREAD_INDICES = ("cta_id", "thread_id", "warp_id", "lane_id")


def function_of(node: ast.AST) -> ast.AST:
    """Return the innermost function or class definition that contains a node."""
    return around(node, ast.FunctionDef, ast.ClassDef)[0]


def definitions_of(node: ast.AST, name: str) -> list[ast.stmt]:
    """Return the statements that assign `name`, anywhere in the function around `node`."""
    stores = (n for n in assigned_names(node) if n.id == name and not around(n, ast.comprehension))
    return [around(store, ast.stmt)[0] for store in stores]


def assigned_names(node: ast.AST) -> list[ast.Name]:
    """Return every name that is assigned to in the function around `node`."""
    return list(filter(is_stored, nodes_under(function_of(node), ast.Name)))


def parameters_of(node: ast.AST) -> list[str]:
    """Return the names of the parameters of the function around `node`."""
    return [parameter.arg for parameter in nodes_under(function_of(node), ast.arg)]


def buffers(node: ast.AST) -> dict[str, int | None]:
    """Map each buffer of the function around `node` to its rank, or to None if that is unknown."""
    found: dict[str, int | None] = {}
    for call in nodes_under(function_of(node), ast.Call):
        match parent_of(call):
            case ast.arg(name) | ast.Assign([ast.Name(name), *_]):
                if _MAKES_A_BUFFER.fullmatch(last_name(call)):
                    shapes = [arg for arg in call.args if isinstance(arg, ast.Tuple | ast.List)]
                    plain = shapes and not nodes_under(shapes[0], ast.Starred)
                    rank = len(shapes[0].elts) if plain else None
                    found[name] = rank if found.get(name, rank) == rank else None
    return found


def opens(statement: ast.AST, name: str) -> bool:
    """Return whether a statement is a `with` of the named context, such as "sblock"."""
    return isinstance(statement, ast.With) and last_name(context_of(statement)) == name


def block_around(node: ast.AST) -> ast.With | None:
    """Return the innermost `with T.sblock` statement that contains a node, if any."""
    return next((s for s in around(node, ast.With) if opens(s, "sblock")), None)


def block_name(block: ast.With) -> str:
    """Return a phrase that names a block in a message, such as `block "C"`."""
    arguments = arguments_of(context_of(block))
    return f"block {text_of(arguments[0])}" if arguments else "the block"


def declares_axes(statement: ast.AST) -> bool:
    """Return whether a statement calls a function of `T.axis`."""
    match getattr(statement, "value", None):
        case ast.Call(ast.Attribute(owner)):
            return last_name(owner) == "axis"
    return False


def axes_around(node: ast.AST, spatial_only: bool = False) -> dict[str, str]:
    """Map each axis of the block around a node to the source text of its binding."""
    found = {}
    for statement in filter(declares_axes, getattr(block_around(node), "body", [])):
        match statement:
            case ast.Assign([names, *_], ast.Call(callee, [first, bindings, *_])):
                kinds = last_name(callee).upper()
                if kinds == "REMAP":
                    kinds = str(literal(first) or "")
                for name, kind, bound in zip(parts(names), kinds, parts(bindings), strict=False):
                    if kind == "S" or not spatial_only:
                        found[last_name(name)] = ast.unparse(bound)
    return found


def loops_around(node: ast.AST) -> dict[str, str]:
    """Map each loop variable around a node, outermost first, to its extent's text or ""."""
    found: dict[str, str] = {}
    for loop in reversed(around(node, ast.For)):
        if function_of(node) in around(loop, ast.AST):
            names = parts(loop.target)
            extents = arguments_of(loop.iter)
            for position, name in enumerate(names):
                found[last_name(name)] = (
                    text_of(extents[position]) if len(extents) == len(names) else ""
                )
    return found


@rule(Phase.SCRIPT)
def unnamed_axis(site: Site) -> Mistake | None:
    """Explain a call of `T.axis.remap` or `T.axis.spatial` whose result is not assigned."""
    block = block_around(site.node)
    # TVM blames the whole function for a loop variable that is used in a block.
    blocks = [block] if block else nodes_under(site.node, ast.With)
    for block in blocks:
        declarations = [s for s in block.body if isinstance(s, ast.Expr) and declares_axes(s)]
        unknown = _undefined_indices(site, block)
        for statement in declarations:
            call = statement.value
            loops = [last_name(loop) for given in arguments_of(call)[1:2] for loop in parts(given)]
            names = [f"v{loop or 'i'}" for loop in loops]
            if len(declarations) == len(names) == len(unknown) == 1:
                names = list(unknown)
            # An unnamed axis is valid TVMScript, so the error has to point to it.
            if statement is site.statement:
                is_the_cause = "Parsing resulted in unexpected type" in site.message
            elif lost := re.search(r"Undefined variable: (\w+)", site.message):
                # With other names in use, each undefined index needs an unnamed axis of its own.
                is_the_cause = lost[1] in (unknown if len(unknown) == len(declarations) else names)
            else:
                used = re.search(_LOOP_IN_BLOCK, site.message)
                is_the_cause = (
                    used is not None and used[1] in loops and used[2] in block_name(block)
                )
            if not (names and is_the_cause):
                continue
            cause = (
                f"The result of {text_of(callee_of(call))} is not assigned, so "
                f"{block_name(block)} has no name for what it declares."
            )
            named = f"{', '.join(names)} = {text_of(call)}"
            if unknown and not unknown.issuperset(names):
                advice = f"Name each axis, as in {named}, and index with those names."
                return Mistake(cause, advice, statement)
            advice = "Put a name on the left for each axis, and index with those names."
            return Mistake(cause, advice, statement, named)
    return None


@rule(Phase.SCRIPT, "unpack|inference")
def miscounted_axes(site: Site) -> Mistake | None:
    """Explain a wrong number of axis names, as in `vi = T.axis.remap("SS", [i, j])`."""
    statement = site.statement
    if not (isinstance(statement, ast.Assign) and declares_axes(statement)):
        return None
    names = plural(len(parts(statement.targets[0])), "name")
    cause = f"There is not one name on the left for each axis on the right: it has {names}."
    advice = "Give each axis one name, one letter and one loop, in T.axis.remap."
    return Mistake(cause, advice, statement)


@rule(Phase.SCRIPT)
def miscounted_loop_names(site: Site) -> Mistake | None:
    """Explain a `for` statement whose number of names differs from its number of extents."""
    for loop in around(site.node, ast.For):
        call = loop.iter
        names = parts(loop.target)
        if not isinstance(call, ast.Call) or site.dialect != "T":
            continue
        is_blamed = loop is site.statement or "Undefined variable" in site.message
        if not is_blamed or ast.Starred in map(type, names + call.args):
            continue
        fits = len(call.args) == len(names)
        if last_name(call) == "range" and names[1:]:
            return Mistake(
                f"range makes one loop, but there are names for {len(names)}.",
                "Use T.grid, with an extent for each.",
                loop,
                {call.func: "T.grid"} if fits else {},
            )
        if last_name(call) != "grid" or fits:
            continue
        match call.args:
            case [
                ast.Tuple() | ast.List() | ast.Name("shape") | ast.Attribute(_, "shape") as shape
            ]:
                cause = "T.grid takes its extents one by one, and not as a tuple."
                return Mistake(cause, "Unpack them with `*`.", loop, {shape: f"*{text_of(shape)}"})
        cause = (
            f"T.grid is given {plural(len(call.args), 'extent')} for {plural(len(names), 'name')}."
        )
        return Mistake(cause, "Give each loop one name and one extent.", loop)
    return None


@rule(Phase.SCRIPT)
def not_a_loop(site: Site) -> Mistake | None:
    """Explain a `for` statement over something other than a range of integers."""
    if not isinstance(loop := site.statement, ast.For):
        return None
    over = loop.iter
    text = text_of(over)
    if "Expect the for loop" in site.message:
        cause = f"A TensorIR loop counts over a range, and cannot go over {text}."
        advice = "Loop over range(n), or over T.grid(m, n) for several loops."
        if text in buffers(loop):
            return Mistake(cause, advice, over, f"range({text}.shape[0])")
        return Mistake(
            cause, advice, over, f"range({text})" if isinstance(site.value(over), int) else ""
        )
    if last_name(over) == "range" and "Mismatched type" in site.message and site.node is loop:
        cause = f"{text} is not given a whole number."
        return Mistake(cause, "Give it one extent, such as n or A.shape[0].")
    return None


@rule(Phase.SOURCE, "context|__enter__")
def context_not_called(site: Site) -> Mistake | None:
    """Explain a context that is named but not called, as in `with T.init:`."""
    statement = site.statement
    if not (isinstance(statement, ast.With) and is_from_tvm(site.value(context_of(statement)))):
        return None
    opened = context_of(statement)
    arguments = '"name"' if last_name(opened) == "sblock" else ""
    cause = f"{text_of(opened)} is a function, and `with` needs what it returns."
    return Mistake(cause, "Call it.", statement, {opened: f"{text_of(opened)}({arguments})"})


@rule(
    Phase.SCRIPT,
    r"last frame is not SBlockFrame|outside of any T\.sblock|did occur within the block",
)
def misplaced_declaration(site: Site) -> Mistake | None:
    """Explain an axis declaration or a T.init that is not directly inside a block."""
    statement = site.statement
    what = text_of(site.node.func) if isinstance(site.node, ast.Call) else "T.init"
    parent = parent_of(statement)
    block = block_around(statement)
    if not block:
        cause = f"{what} belongs to a block, but there is none around it."
        return Mistake(cause, 'Put it directly under `with T.sblock("name"):`.', statement)
    opening = f"{what} must sit directly in {block_name(block)}, but here it"
    if isinstance(parent, ast.For):
        loop = f"loop {text_of(parent.target)}"
        bind = "" if declares_axes(statement) else ", and bind it as a reduce axis"
        return Mistake(
            f"{opening} is inside {loop}.", f"Move {loop} outside the block{bind}.", statement
        )
    place = "comes after other statements" if parent is block else "is inside another statement"
    return Mistake(
        f"{opening} {place}.", "Move it up, to just under the block's first line.", statement
    )


@rule(Phase.SCRIPT, _LOOP_IN_BLOCK)
def loop_in_block(site: Site, loop: str, _block_name: str) -> Mistake | None:
    """Explain a loop variable that a block's body uses in place of a block axis."""
    for use in nodes_under(site.node, ast.Name):
        block = block_around(use)
        statement = around(use, ast.stmt)[0]
        binds = declares_axes(statement) or last_name(getattr(statement, "value", use)) == "where"
        if use.id != loop or not block or binds or loop in axes_around(use):
            continue
        cause = (
            f"The loop variable {loop} is used in the body of {block_name(block)}. "
            "A block may use only its own axes, so that schedules can change the loops around it."
        )
        for axis, bound in axes_around(use).items():
            if bound == loop:
                edits = {
                    node: axis for node in header_nodes(statement, ast.Name) if node.id == loop
                }
                return Mistake(
                    cause, f"Write the block axis {axis} in place of {loop}.", statement, edits
                )
        advice = f"Bind {loop} to an axis with T.axis.spatial or T.axis.reduce, and use that."
        return Mistake(cause, advice, use)
    return None


@rule(Phase.SCRIPT, "'function'")
def function_not_called(site: Site) -> Mistake | None:
    """Explain a statement that names a function without calling it, as `T.cuda.cta_sync`."""
    match site.statement:
        case ast.Expr(ast.Attribute() as named):
            cause = f"This names {text_of(named)}, but does not call it."
            return Mistake(cause, "Call it.", named, f"{text_of(named)}()")
    return None


@rule(Phase.SCRIPT)
def extent_without_a_list(site: Site) -> Mistake | None:
    """Explain a thread index whose extent is not in a list: `T.thread_id(128)`."""
    for call in _thread_indices(site.statement):
        match call.args:
            case [extent] if isinstance(site.value(extent), int):
                cause = f"{text_of(call.func)} takes a list, with an extent for each axis."
                advice = "Put it in square brackets."
                return Mistake(cause, advice, site.statement, {extent: f"[{text_of(extent)}]"})
    return None


@rule(Phase.SCRIPT)
def miscounted_indices(site: Site) -> Mistake | None:
    """Explain a wrong number of index names, as in `t = T.thread_id([32, 4])`."""
    match site.statement:
        case ast.Assign(
            [target, *_], ast.Call(callee, [ast.List(extents) | ast.Tuple(extents), *_])
        ):
            names = len(parts(target))
            if last_name(callee) in _THREAD_INDICES and len(extents) != names:
                what = text_of(callee)
                return Mistake(
                    f"{what} is given {plural(len(extents), 'extent')} for "
                    f"{plural(names, 'name')}.",
                    f"Give each extent a name, as in x, y = {what}([32, 4]).",
                    site.statement,
                )
    return None


def in_a_kernel(site: Site) -> bool:
    """Return whether the failing function is a TIRx kernel, which declares thread indices."""
    return site.in_script and any(_thread_indices(function_of(site.node)))


def _thread_indices(root: ast.AST) -> list[ast.Call]:
    return [call for call in nodes_under(root, ast.Call) if last_name(call) in _THREAD_INDICES]


@rule(Phase.SCRIPT, "not implemented|Invalid type in assign")
def not_in_a_graph(site: Site) -> Mistake | None:
    """Explain a loop or a mutation in Relax, which allows only assignments to new names."""
    if site.dialect != "R":
        return None
    cause = "A Relax tensor cannot be changed."
    advice = "Compute a new one, and assign it to a name."
    match statement := site.statement:
        case ast.For() | ast.While():
            return Mistake(
                "A Relax function cannot hold a loop.",
                "Write each step out, or put the loop in a @T.prim_func and call that with "
                "R.call_tir.",
                statement,
            )
        case ast.AugAssign(ast.Name(name) as target, operator, value):
            new = ast.unparse(ast.BinOp(target, operator, value))
            return Mistake(cause, advice, statement, f"{name} = {new}")
        case ast.Assign() | ast.AugAssign():
            return Mistake(cause, advice, statement)
    return None


def _undefined_indices(site: Site, block: ast.With) -> set[str]:
    """Return the undefined names that a block uses as indices."""
    used = names_under(*(subscript.slice for subscript in nodes_under(block, ast.Subscript)))
    visible = [None, *around(block, ast.With)]
    assigned = (name.id for name in assigned_names(block) if block_around(name) in visible)
    return used.difference(site.names, parameters_of(block), assigned)
