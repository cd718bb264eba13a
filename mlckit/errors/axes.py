"""A block's axes that are declared without one name for each."""

import ast
import re

from mlckit.errors import script
from mlckit.errors.site import Mistake, Site, last_name, parts, within
from mlckit.text import plural


def unnamed(site: Site) -> Mistake | None:
    """`T.axis.remap(...)` or `T.axis.spatial(...)` as a statement, with nothing on its left."""
    if not site.in_script:
        return None
    block = script.block_around(site, site.node)
    # TVM blames the whole function for a loop variable that is used in a block.
    blocks = [block] if block else within(site.node, ast.With)
    for block in blocks:
        declarations = [
            statement
            for statement in block.body
            if isinstance(statement, ast.Expr) and script.declares_axes(statement)
        ]
        unknown = _undefined_indices(site, block)
        for statement in declarations:
            names = [f"v{last_name(loop) or 'i'}" for loop in _bindings(statement.value)]
            if len(declarations) == len(names) == len(unknown) == 1:
                names = list(unknown)
            # With other names in use, each undefined index needs an unnamed axis to account for it.
            lacking = unknown if len(unknown) == len(declarations) else {*names}
            if not names or not _is_the_cause(site, block, statement, lacking):
                continue
            cause = (
                f"The result of {site.text(statement.value).partition('(')[0]} is not assigned, so "
                f"{script.block_name(site, block)} has no name for what it declares."
            )
            named = f"{', '.join(names)} = {site.text(statement.value)}"
            if unknown and not unknown >= {*names}:
                advice = f"Name each axis, as in {named}, and index with those names."
                return Mistake(statement, cause, advice)
            advice = "Put a name on the left for each axis, and index with those names."
            return Mistake(statement, cause, advice, {statement: named})
    return None


def miscounted(site: Site) -> Mistake | None:
    """`vi = T.axis.remap("SS", [i, j])`."""
    statement = site.statement
    if not (site.in_script and isinstance(statement, ast.Assign)):
        return None
    if not script.declares_axes(statement) or not re.search("unpack|inference", site.message):
        return None
    names = plural(len(parts(statement.targets[0])), "name")
    cause = f"There is not one name on the left for each axis on the right: it has {names}."
    advice = "Give each axis one name, one letter and one loop, in T.axis.remap."
    return Mistake(statement, cause, advice)


def _bindings(call: ast.expr) -> list[ast.expr]:
    """What each axis of a declaration is bound to."""
    return parts(call.args[1]) if isinstance(call, ast.Call) and call.args[1:] else []


def _undefined_indices(site: Site, block: ast.With) -> set[str]:
    """The names that a block indexes with, and that nothing gives a value."""
    subscripts = within(block, ast.Subscript)
    used = {name.id for subscript in subscripts for name in within(subscript.slice, ast.Name)}
    function = script.function_of(site, block)
    defined = {*site.names, *(parameter.arg for parameter in within(function, ast.arg))}
    visible = [None, *site.around(block, ast.With)]
    for name in within(function, ast.Name):
        if isinstance(name.ctx, ast.Store) and script.block_around(site, name) in visible:
            defined.add(name.id)
    return used - defined


def _is_the_cause(site: Site, block: ast.With, statement: ast.Expr, lacking: set[str]) -> bool:
    """One axis with no name is valid TVMScript, so the error has to point to this one."""
    if statement is site.statement:
        return "Parsing resulted in unexpected type" in site.message
    if undefined := re.search(r"Undefined variable: (\w+)", site.message):
        return undefined[1] in lacking
    loop = re.search(r'var (\w+) is defined outside of any block.* block "(.*)"', site.message)
    if not loop or loop[2] not in script.block_name(site, block):
        return False
    return loop[1] in map(last_name, _bindings(statement.value))
