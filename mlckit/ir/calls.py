"""Finds every way in which a module reaches code that is not in it."""

import re

import tvm
from tvm import relax, s_tir, tirx

from mlckit.ir.nodes import Node, find, key, op_name
from mlckit.ir.program import Module, function_names

_LEAVES = re.compile(r"call|extern|packed|llvm|asm|TVMBackend|tvm_struct")
_PURE = 1  # TVM's CallEffectKind: annotations and pure functions come first
_STATEMENTS = ("break_loop", "continue_loop", "assume", "tvm_storage_sync")
_IMPORTS_CODE = re.compile(r"import_|external_mods|c_source")


def outside_calls(module: Module, graphs_only: bool = False) -> set[str]:
    """Name each outside function that a module calls, or the construct if a call has no name."""
    graphs = [f for _, f in module.functions_items() if not isinstance(f, tirx.PrimFunc)]
    names = {str(extern.global_symbol) for extern in find(graphs, relax.ExternFunc)}
    names -= set(function_names(module))
    if graphs_only:
        return names
    names |= {op_name(call) for call in find(graphs, tvm.ir.Call)} & {"call_py_func", "print"}
    for func in (module[name] for name in function_names(module)):
        names |= {_callee(call) for call in find(func, tvm.ir.Call) if _leaves(module, call)}
    return names | imports_code(module)


def opaque_calls(module: Module) -> set[str]:
    """Name each call in the TensorIR functions whose effect on memory is unknown."""
    bodies = [module[name].body for name in function_names(module)]
    aliased = {key(declaration.data) for declaration in find(bodies, tirx.DeclBuffer)}
    calls = [call for call in find(bodies, tvm.ir.Call) if key(call) not in aliased]
    has_own_code = bool(imports_code(module))
    opaque = [c for c in calls if not is_pure(c, has_own_code) and op_name(c) not in _STATEMENTS]
    leaving = [call for call in opaque if _leaves(module, call)]  # the rest only make its pointers
    return set(map(_callee, leaving or opaque))


def calls_unknown_code(module: Module) -> bool:
    """Whether a TensorIR function calls code that may crash, or may not even exist."""
    calls = find([module[name].body for name in function_names(module)], tvm.ir.Call)
    return bool(opaque_calls(module)) or any("extern" in op_name(call) for call in calls)


def is_pure(call: Node, has_own_code: bool) -> bool:
    """Whether a call only maps values to a value, with code that is not the module's own."""
    if not isinstance(call.op, tvm.ir.Op) or (has_own_code and "extern" in op_name(call)):
        return False
    if any(isinstance(part.ty, tvm.ir.PointerType) for part in (call, *call.args)):
        return False
    effect = call.op.get_attr("TCallEffectKind")
    return effect is not None and effect <= _PURE


def imports_code(module: Module) -> set[str]:
    """The attributes and annotations by which a module brings in C or LLVM code."""
    keys = list(map(str, module.attrs.keys()))
    for func in (module[name] for name in function_names(module)):
        keys += map(str, func.attrs.keys())
        keys += (str(attr.attr_key) for attr in find(func, tirx.AttrStmt))
        for node in find(func, tirx.For, s_tir.SBlock):
            keys += map(str, node.annotations)
    return set(filter(_IMPORTS_CODE.search, keys))


def _leaves(module: Module, call: Node) -> bool:
    if isinstance(call.op, tvm.ir.Op):
        return bool(_LEAVES.search(op_name(call)))
    return op_name(call) not in function_names(module)


def _callee(call: Node) -> str:
    if not isinstance(call.op, tvm.ir.Op):
        return op_name(call)
    name = getattr(call.args[0], "value", None) if call.args else None
    return name if isinstance(name, str) else f"T.{op_name(call)}"
