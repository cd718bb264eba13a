"""First mistakes in a TIRx kernel."""

import ast

from mlckit.errors.site import Mistake, Site, last_name, parts, within
from mlckit.text import plural

_INDICES = ("cta_id", "thread_id", "warp_id", "lane_id")


def bare_return(site: Site) -> Mistake | None:
    statement = site.statement
    if not (site.in_script and isinstance(statement, ast.Return) and statement.value is None):
        return None
    cause, advice = "TVMScript has no bare `return`.", "On a GPU, end this thread with a call."
    return Mistake(statement, cause, advice, {statement: "T.thread_return()"})


def only_named(site: Site) -> Mistake | None:
    """`T.cuda.cta_sync`, with no brackets."""
    statement = site.statement
    if not (site.in_script and isinstance(statement, ast.Expr) and "'function'" in site.message):
        return None
    if not isinstance(named := statement.value, ast.Attribute):
        return None
    cause = f"This names {site.text(named)}, but does not call it."
    return Mistake(statement, cause, "Call it.", {named: f"{site.text(named)}()"})


def extent_without_a_list(site: Site) -> Mistake | None:
    """`T.thread_id(128)`."""
    for call in ast.walk(site.statement) if site.in_script else ():
        if isinstance(call, ast.Call) and last_name(call.func) in _INDICES and len(call.args) == 1:
            (extent,) = call.args
            if isinstance(site.value(extent), int):
                cause = f"{site.text(call.func)} takes a list, with an extent for each axis."
                edits: dict[ast.AST, str] = {extent: f"[{site.text(extent)}]"}
                return Mistake(site.statement, cause, "Put it in square brackets.", edits)
    return None


def miscounted_indices(site: Site) -> Mistake | None:
    """`t = T.thread_id([32, 4])`."""
    if not (site.in_script and isinstance(statement := site.statement, ast.Assign)):
        return None
    call, names = statement.value, parts(statement.targets[0])
    if not (isinstance(call, ast.Call) and last_name(call) in _INDICES and call.args):
        return None
    what, extents = site.text(call.func), call.args[0]
    if not isinstance(extents, ast.List | ast.Tuple) or len(extents.elts) == len(names):
        return None
    cause = f"{what} is given {plural(len(extents.elts), 'extent')} for "
    cause += f"{plural(len(names), 'name')}."
    return Mistake(statement, cause, f"Give each extent a name, as in x, y = {what}([32, 4]).")


def in_a_kernel(site: Site) -> bool:
    functions = site.around(site.node, ast.FunctionDef)[:1] if site.in_script else []
    return any(last_name(call) in _INDICES for f in functions for call in within(f, ast.Call))
