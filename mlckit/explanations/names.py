"""Rules for undefined names, missing attributes, and assignments that declare something else."""

import ast
import importlib.util
import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import filterfalse
from types import ModuleType
from typing import Any

from tvm import IRModule, ir, s_tir, te, tirx, topi

from mlckit.explanations import Mistake, Phase, rule
from mlckit.explanations.elements import (
    OTHER_IN_TE,
    SUM_ADVICE,
    dialect_equivalent,
    reduction_advice,
    tvm_equivalent,
)
from mlckit.explanations.script import (
    assigned_names,
    axes_around,
    block_around,
    block_name,
    buffers,
    declares_axes,
    definitions_of,
    function_of,
    loops_around,
    opens,
    parameters_of,
)
from mlckit.explanations.site import Site, is_from_tvm
from mlckit.explanations.syntax import (
    arguments_of,
    around,
    callee_of,
    context_of,
    header_nodes,
    is_stored,
    last_name,
    names_under,
    nodes_under,
    parent_of,
    parts,
    text_of,
)
from mlckit.ir.nest import is_handle
from mlckit.text import listed

_IMPORTS = {"T": "from tvm.script import tirx as T", "R": "from tvm.script import relax as R"}
_STRINGS = r"[SR]{2,}|(u?int|b?float)\d+"  # remap's letters, and dtypes
_ALLOCATE = 'T.sblock_alloc_buffer(shape, "float32")'


_PRIMITIVES = {*vars(s_tir.Schedule)} - {"mod", "copy", "get", "show"}


@rule(Phase.SCRIPT, r"(?:Undefined variable: |name '(?=\w+' is not defined))(\w+)")
def undefined_name(site: Site, name: str) -> Mistake | None:
    """Explain an undefined name in TVMScript, from where else the function defines it."""
    uses = (use for use in header_nodes(site.node, ast.Name) if use.id == name)
    if not (node := next(filterfalse(is_stored, uses), None)):
        return None
    found = definitions_of(node, name)
    if around(node, ast.GeneratorExp):
        cause = "TVMScript cannot read a generator such as `... for x in ...`."
        return Mistake(cause, SUM_ADVICE[site.dialect], node)
    # Python does not capture an outer variable in a function that also assigns that name.
    if found and name in site.sizes:
        what = "loop" if isinstance(found[0], ast.For) else "variable"
        cause = f"The {what} {name} has the same name as the size {name}, and so hides that size."
        return Mistake(cause, f"Rename the {what}, here and wherever it is used.", found[0])
    if isinstance(site.statement, ast.For) and site.statement in found:
        cause = f"The loop {name} is used in its own extent."
        return Mistake(cause, f"Use a size there. If one is called {name}, rename the loop.", node)
    here = around(node, ast.AST)
    later = [s for s in found if s.lineno > node.lineno and parent_of(s) in here]
    if later and not isinstance(later[0], ast.For):
        cause = f"{name} is used before line {later[0].lineno}, which defines it."
        return Mistake(cause, f"Move line {later[0].lineno} above this one.", node)
    for definition in [s for s in found if s.lineno < node.lineno][-1:]:
        scopes = around(definition, ast.For, ast.With, ast.If, ast.While)
        if ended := [scope for scope in scopes if scope not in here]:
            return Mistake(*_out_of_scope(node, definition, ended), node)
    return _never_defined(site, node)


@rule(Phase.SOURCE, r"buffer (\w+) is used at .* without a prior")
def assignment_in_block(site: Site, name: str) -> Mistake | None:
    """Explain `x = ...` in a block. It allocates a one-element buffer, which a block forbids."""
    candidates = list(filterfalse(declares_axes, definitions_of(site.node, name)))
    for statement in candidates:
        if isinstance(statement, ast.Assign) and last_name(statement.value) == "Buffer":
            cause = f"T.Buffer only describes a parameter. It gives {name} no memory."
            edits = {callee_of(statement.value): "T.sblock_alloc_buffer"}
            return Mistake(cause, "Allocate it.", statement, edits)
    match inner := list(filter(block_around, candidates)) or candidates:
        case [
            ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target) as first,
            *_,
        ]:
            value = first.value or target
        case _:
            return None
    block = block_around(first)
    if name in (ranks := buffers(first)):
        spatial = axes_around(first, spatial_only=True)
        fits = len(spatial) == ranks[name] and isinstance(target, ast.Name)
        return Mistake(
            f"This gives the name {name} a new meaning. It stores nothing in the buffer {name}.",
            "Assign to one element, with its indices.",
            first,
            {target: f"{name}[{', '.join(spatial)}]"} if fits else "",
        )
    if block and block in map(block_around, inner[1:]):
        return Mistake(
            f"A block cannot keep a running value in a variable such as {name}.",
            "Keep it in the output's element: make its loop a reduce axis of the block, set the "
            "element under `with T.init():`, and update it after that, as in Y[vi] += A[vi, vk].",
            first,
        )
    if block and names_under(value).intersection(loops_around(block)):
        return _axis_by_equals(block, target, value)
    plain = isinstance(first, ast.Assign) and isinstance(target, ast.Name)
    return Mistake(
        f"In TVMScript, `{name} = ...` makes a buffer of one element, and not a name for a value.",
        "Use the value itself, or name it with T.meta_var.",
        first,
        {value: f"T.meta_var({text_of(value)})"} if plain else "",
    )


@rule(Phase.SOURCE, r"(?:has no attribute '|Cannot find the function `)(\w+)['`]")
def no_such_member(site: Site, name: str) -> Mistake | None:
    """Explain an attribute that TVM lacks, such as `T.spatial` or `sch.vectorise`."""
    if not (
        node := next((n for n in header_nodes(site.node, ast.Attribute) if n.attr == name), None)
    ):
        return None
    owner = site.value(node.value)
    prefix = text_of(node.value)
    if not is_from_tvm(owner) or type(owner).__module__ == site.names.get("__name__"):
        return None
    cause = f"{prefix} has no {name}."
    choices = dir(owner)
    is_module = isinstance(owner, ModuleType)
    if "Cannot find the function" in site.message:
        choices = [f.name for f in nodes_under(around(node, ast.ClassDef)[0], ast.FunctionDef)]
    elif _describes_elements(site, owner) and (reduction := reduction_advice(name, site.dialect)):
        return Mistake(f"There is no {prefix}.{name}." if is_module else cause, reduction, node)
    elif is_module:
        inner = f"{owner.__name__}.{name}"
        if hasattr(owner, "__path__") and importlib.util.find_spec(inner):
            return Mistake(f"{inner} has not been imported.", f"Write import {inner} first.", node)
        if path := tvm_equivalent(name, owner):
            return Mistake(cause, f"It is {prefix}.{path}.", node, f"{prefix}.{path}")
        if name == "relu" and site.phase in Phase.ELEMENT:
            return Mistake(cause, f"A ReLU of x is {prefix}.max(x, 0).", node)
    elif isinstance(owner, ir.Expr | te.Tensor) and site.phase in Phase.ELEMENT:
        return _not_numpy(site, node)
    elif name in _PRIMITIVES and (is_handle(owner) or isinstance(owner, IRModule | tirx.PrimFunc)):
        cause = f"{name} is a method of a schedule, but {prefix} is not one."
        make = f"Make one with sch = mk.schedule({prefix}), and call sch.{name}."
        given = text_of(node.value, *arguments_of(parent_of(node)))
        return Mistake(cause, f"Write sch.{name}({given})." if is_handle(owner) else make, node)
    is_reduction = owner is te and _is_given_an_axis(parent_of(node))
    if close := _closest(name, ("sum", "min", "max") if is_reduction else choices):
        return Mistake(cause, f"Did you mean {close}?", node, f"{prefix}.{close}")
    if is_reduction:
        return Mistake(cause, OTHER_IN_TE, node)
    if site.in_script or owner is te or isinstance(owner, s_tir.Schedule):
        return Mistake(cause, f"dir({prefix}) lists what it has.", node)
    return None


@rule(Phase.SOURCE)
def not_a_reduction(site: Site) -> Mistake | None:
    """Explain `te.var(x, axis=k)`, where TE uses NumPy's name for something else."""
    callee = callee_of(site.node)
    if not _is_given_an_axis(site.node) or site.value(callee) not in (te.var, te.all, te.any):
        return None
    cause = f"{text_of(callee)} is not a reduction, and takes no axis."
    return Mistake(cause, reduction_advice(last_name(callee), "te") or OTHER_IN_TE)


@rule(Phase.SOURCE, "use of undefined variable")
def empty_number(site: Site) -> Mistake | None:
    """Explain `T.float32()` used as a number. Without an argument, it declares a variable."""
    for call in nodes_under(site.node, ast.Call):
        is_declaration = isinstance(getattr(parent_of(call), "targets", [0])[0], ast.Name)
        if re.fullmatch(r"T\.(int|float)\d+\(\)", text_of(call)) and not is_declaration:
            cause = f"{text_of(call)} is a variable with no value."
            return Mistake(cause, "Give it a number.", call, f"{text_of(call.func)}(0)")
    return None


def _out_of_scope(node: ast.Name, definition: ast.stmt, ended: list[Any]) -> tuple[str, str]:
    """Return the cause and the advice for a name that is used after its scopes have `ended`."""
    name = node.id
    statement = around(node, ast.stmt)[0]
    owner = ended[0]
    follows = ended[-1] in getattr(parent_of(statement), "body", [])
    indent = f"Indent this line as deep as line {definition.lineno}, to put it inside."
    if opens(owner, "dataflow"):
        cause = f"{name} is made in a dataflow block, which keeps all that R.output does not list."
        is_output = last_name(getattr(statement, "value", node)) == "output"
        return cause, indent if is_output else f"End it with R.output({name})."
    if isinstance(owner, ast.With) and declares_axes(definition):
        cause = f"{name} is an axis of {block_name(owner)}, but this line is outside it."
        if own := listed(axes_around(node)):
            return cause, f"Use this block's own axes, {own}, or declare {name}."
        return cause, indent if follows else _declare(node)
    if isinstance(owner, ast.With) and "device_entry" in text_of(context_of(owner)):
        cause = f"{name} belongs to the kernel at line {owner.lineno}, which has ended here."
        return cause, "Each kernel has its own variables, T.cta_id and T.thread_id."
    what = "loop" if isinstance(owner, ast.For) else "statement"
    cause = f"{name} belongs to the {what} at line {owner.lineno}, which has ended by this line."
    if follows:
        return cause, indent
    if loops := listed(loops_around(node)):
        return cause, f"Use a loop that is around this line: {loops}."
    return cause, f"Define {name} above that line."


def _free_loops(node: ast.AST) -> dict[str, str]:
    """Return the loops around a node that its block has no axis for, with their extents."""
    taken = axes_around(node).values()
    return {loop: extent for loop, extent in loops_around(node).items() if loop not in taken}


def _declare(node: ast.Name) -> str:
    """Return advice on declaring an axis for an enclosing loop that has no axis yet."""
    free = _free_loops(node)
    loop = node.id[1:] if node.id[1:] in free else "loop"
    line = f"{node.id} = T.axis.spatial({free.get(loop) or 'extent'}, {loop})"
    return f"Declare it at the top of a block, with {line}, or with T.axis.reduce for a sum's axis."


def _never_defined(site: Site, node: ast.Name) -> Mistake:
    """Explain a name that the function never defines, and suggest what was meant."""
    name = node.id
    parent = parent_of(node)
    cause = f"Nothing here defines {name}."
    module = parent_of(function_of(node))
    if name in ("cls", "self") and isinstance(module, ast.ClassDef):
        advice = "A module's functions go by the name of its class."
        return Mistake(cause, advice, node, module.name)
    if around(node, ast.arg) and name in site.sizes:
        cause = f"TVMScript has lost the size {name}, as it can when only annotations use one."
        return Mistake(cause, "Use it somewhere in a function's body too.", node)
    if name[0] == "v" and name[1:] in _free_loops(node):
        return Mistake(f"No axis {name} has been declared.", _declare(node), node)
    if isinstance(parent, ast.Attribute) and name in _IMPORTS:
        return Mistake(cause, f"Import it first: {_IMPORTS[name]}.", node)
    if callee_of(parent) is node:
        if reduction := reduction_advice(name, site.dialect):
            return Mistake(cause, reduction, node)
        if path := dialect_equivalent(site, name):
            return Mistake(cause, "It is one of TVM's.", node, f"{site.dialect}.{path}")
    elif isinstance(parent, ast.Call | ast.keyword) and re.fullmatch(_STRINGS, name):
        return Mistake(cause, "Put it in quotes.", node, f'"{name}"')
    indexed = site.dialect == "T" and isinstance(parent, ast.Subscript) and parent.value is node
    known = list(buffers(node)) if indexed else _defined_above(site, node)
    modules = _IMPORTS if isinstance(parent, ast.Attribute) else ()
    if close := _closest(name, {*known, *modules} - {name}):
        return Mistake(cause, f"Did you mean {close}?", node, close)
    if indexed:
        advice = f"Make it a parameter, or allocate it above the loops: {name} = {_ALLOCATE}."
        return Mistake(f"There is no buffer {name}.", advice, node)
    if around(node, ast.Subscript) and (axes := axes_around(node)):
        return Mistake(cause, f"Declare it as an axis, or use one of {listed(axes)}.", node)
    return Mistake(cause, f"Define it, or use one of {listed(known[:20])}.", node)


def _defined_above(site: Site, node: ast.Name) -> list[str]:
    """Return the sizes, parameters and variables that are defined above a node."""
    sizes = [name for name in site.sizes if name[0] != "_"]
    stored = [name.id for name in assigned_names(node) if name.lineno < node.lineno]
    return list(dict.fromkeys(sizes + parameters_of(node) + stored))


def _closest(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice that differs from `name` only in case or by a letter or two, if any."""
    public = [choice for choice in choices if not choice.startswith("_")]
    same = [choice for choice in sorted(public) if choice.lower() == name.lower()]
    return next(iter(same or get_close_matches(name, public, n=1, cutoff=0.75)), None)


def _axis_by_equals(block: ast.With, target: ast.expr, value: ast.expr) -> Mistake:
    """Explain `vi = i` written in place of an axis declaration."""
    loops = loops_around(block)
    names = list(map(last_name, parts(target)))
    bound = list(map(text_of, parts(value)))
    cause = (
        f"A plain `=` does not declare a block's axis, so {listed(names)} cannot be used as one."
    )
    advice = "Declare an axis with T.axis.spatial(extent, value), or T.axis.reduce for a sum's."
    if not all(map(loops.get, bound)):
        return Mistake(cause, advice, parent_of(target))
    # An axis that picks the element written is spatial. Any other is summed over.
    stores = [node.slice for node in nodes_under(block, ast.Subscript) if is_stored(node)]
    kinds = "".join("S" if name in names_under(*stores) or not stores else "R" for name in names)
    one = f"T.axis.{'spatial' if kinds == 'S' else 'reduce'}({loops[bound[0]]}, {bound[0]})"
    several = f'T.axis.remap("{kinds}", [{", ".join(bound)}])'
    return Mistake(cause, advice, parent_of(target), {value: several if names[1:] else one})


def _is_given_an_axis(call: ast.AST) -> bool:
    return any(keyword.arg == "axis" for keyword in getattr(call, "keywords", ()))


def _describes_elements(site: Site, owner: object) -> bool:
    """Return whether a module or a value is used to write TE or TensorIR."""
    if owner is te or owner is topi or isinstance(owner, te.Tensor):
        return True
    is_operand = isinstance(owner, ModuleType | ir.Expr | te.TensorSlice)
    return is_operand and site.phase in Phase.ELEMENT


def _not_numpy(site: Site, member: ast.Attribute) -> Mistake:
    """Explain a NumPy method called on a TVM value, such as `x.reshape(...)` or `C.fill(0)`."""
    owner = text_of(member.value)
    call = parent_of(member)
    cause = f"{owner} is not a NumPy array, and has no {member.attr}."
    if site.dialect != "R":
        return Mistake(cause, "Work on one element at a time. The sizes are in .shape.", member)
    if not (path := dialect_equivalent(site, "transpose" if member.attr == "T" else member.attr)):
        return Mistake(cause, "Use one of the operators under R or R.nn.", member)
    if callee_of(call) is not member:
        return Mistake(cause, f"Use R.{path}.", member, f"R.{path}({owner})")
    arguments = text_of(member.value, *call.args, *call.keywords)
    return Mistake(cause, f"Use R.{path}.", call, f"R.{path}({arguments})")
