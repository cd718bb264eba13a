"""A name after a dot that TVM does not have, such as `T.spatial` or `sch.vectorise`."""

import ast
import importlib.util
import re
from types import ModuleType

from tvm import IRModule, ir, s_tir, te, tirx, topi

from mlckit.errors.elements import in_this_dialect, tvms_name_for
from mlckit.errors.names import closest
from mlckit.errors.reductions import OTHER_IN_TE, how_to_write
from mlckit.errors.site import Mistake, Site, head, is_tvms, last_name, within
from mlckit.ir.handles import is_handle

_PRIMITIVES = {*vars(s_tir.Schedule)} - {"mod", "copy", "get", "show"}


def no_such_member(site: Site) -> Mistake | None:
    missing = re.findall(r"has no attribute '(\w+)'|Cannot find the function `(\w+)`", site.message)
    members = (node for node in head(site.node) if isinstance(node, ast.Attribute))
    if not (node := next((n for n in members if any(n.attr in m for m in missing)), None)):
        return None
    owner, prefix, name = site.value(node.value), site.text(node.value), node.attr
    if not is_tvms(owner) or type(owner).__module__ == site.names.get("__name__"):
        return None
    cause, choices = f"{prefix} has no {name}.", dir(owner)
    if "Cannot find the function" in site.message:
        choices = [f.name for f in within(site.around(node, ast.ClassDef)[0], ast.FunctionDef)]
    elif _describes_elements(site, owner) and (reduction := how_to_write(name, site.dialect)):
        is_module = isinstance(owner, ModuleType)
        return Mistake(node, f"There is no {prefix}.{name}." if is_module else cause, reduction)
    elif isinstance(owner, ModuleType) and (mistake := _elsewhere(site, node, owner)):
        return mistake
    elif isinstance(owner, ir.Expr | te.Tensor) and (site.in_script or site.in_compute):
        return _not_numpy(site, node)
    elif name in _PRIMITIVES and (is_handle(owner) or isinstance(owner, IRModule | tirx.PrimFunc)):
        cause = f"{name} is a method of a schedule, but {prefix} is not one."
        make = f"Make one with sch = mk.schedule({prefix}), and call sch.{name}."
        given = ", ".join([prefix, *map(site.text, getattr(site.parents[node], "args", []))])
        return Mistake(node, cause, f"Write sch.{name}({given})." if is_handle(owner) else make)
    is_reduction = owner is te and _is_given_an_axis(site.parents[node])
    if close := closest(name, ("sum", "min", "max") if is_reduction else choices):
        return Mistake(node, cause, f"Did you mean {close}?", {node: f"{prefix}.{close}"})
    if is_reduction:
        return Mistake(node, cause, OTHER_IN_TE)
    if site.in_script or owner is te or isinstance(owner, s_tir.Schedule):
        return Mistake(node, cause, f"dir({prefix}) lists what it has.")
    return None


def not_a_reduction(site: Site) -> Mistake | None:
    """`te.var(x, axis=k)`: TE has the name of NumPy's reduction, but for something else."""
    call = site.node
    if not (isinstance(call, ast.Call) and _is_given_an_axis(call)):
        return None
    if site.value(call.func) not in (te.var, te.all, te.any):
        return None
    cause = f"{site.text(call.func)} is not a reduction, and takes no axis."
    return Mistake(call, cause, how_to_write(last_name(call), "te") or OTHER_IN_TE)


def _is_given_an_axis(call: ast.AST) -> bool:
    return isinstance(call, ast.Call) and any(keyword.arg == "axis" for keyword in call.keywords)


def _describes_elements(site: Site, owner: object) -> bool:
    """Whether this module or value is used to write TE or TensorIR."""
    if owner is te or owner is topi or isinstance(owner, te.Tensor):
        return True
    is_operand = isinstance(owner, ModuleType | ir.Expr | te.TensorSlice)
    return is_operand and (site.in_script or site.in_compute)


def _elsewhere(site: Site, node: ast.Attribute, module: ModuleType) -> Mistake | None:
    """The thing is there, but under another name, further in, or not yet imported."""
    prefix, name = site.text(node.value), node.attr
    cause, inner = f"{prefix} has no {name}.", f"{module.__name__}.{name}"
    if hasattr(module, "__path__") and importlib.util.find_spec(inner):
        return Mistake(node, f"{inner} has not been imported.", f"Write import {inner} first.")
    if path := tvms_name_for(name, module):
        return Mistake(node, cause, f"It is {prefix}.{path}.", {node: f"{prefix}.{path}"})
    if name == "relu" and (site.in_script or site.in_compute):
        return Mistake(node, cause, f"A ReLU of x is {prefix}.max(x, 0).")
    return None


def _not_numpy(site: Site, member: ast.Attribute) -> Mistake:
    """`x.reshape(...)` or `C.fill(0)`."""
    owner, call = site.text(member.value), site.parents[member]
    cause = f"{owner} is not a NumPy array, and has no {member.attr}."
    if site.dialect != "R":
        return Mistake(member, cause, "Work on one element at a time. The sizes are in .shape.")
    if not (path := in_this_dialect(site, "transpose" if member.attr == "T" else member.attr)):
        return Mistake(member, cause, "Use one of the operators under R or R.nn.")
    if not (isinstance(call, ast.Call) and call.func is member):
        return Mistake(member, cause, f"Use R.{path}.", {member: f"R.{path}({owner})"})
    arguments = ", ".join([owner, *map(site.text, [*call.args, *call.keywords])])
    return Mistake(call, cause, f"Use R.{path}.", {call: f"R.{path}({arguments})"})
