"""Turns whatever a student calls a program into an IRModule, and answers basic questions about it.

The rest of the kit works on a module whose entry is called `main`: see `pick_entry`. That entry is
a TensorIR function, or for a "model" a Relax function. A module may also call code that it does not
contain, which the sanitizer cannot see: see `outside_calls`.
"""

import re
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx
from tvm_ffi.serialization import from_json_graph_str

from mlckit.ir.nodes import Node, calls_in, find, key, op_name

Program = Any  # a PrimFunc, an IRModule, a Schedule, or a list of TE tensors
Module = Any  # tvm.IRModule


_OUTSIDE_CALL = re.compile(r"call|extern|packed|llvm|asm|TVMBackend|tvm_struct")
_PURE = 1  # TVM's CallEffectKind: annotations and pure functions come first
_STATEMENTS = ("break_loop", "continue_loop", "assume", "tvm_storage_sync")
_IMPORTS_CODE = re.compile(r"import_|external_mods|c_source")

_KERNEL_CALLS = ("call_tir", "call_tir_inplace", "call_dps_packed")


def as_module(program: Program) -> Module:
    """Convert a PrimFunc, a Relax function, a Schedule or a list of TE tensors to an IRModule."""
    if isinstance(program, s_tir.Schedule):
        return program.mod
    if isinstance(program, tvm.IRModule):
        return program
    if isinstance(program, tirx.PrimFunc | relax.Function):
        return tvm.IRModule({"main": program})
    if isinstance(program, list | tuple) and any(isinstance(t, te.Tensor) for t in program):
        return tvm.IRModule({"main": te.create_prim_func(list(program))})
    hint = ""
    if isinstance(program, te.Tensor):
        hint = " List every tensor, inputs first: [A, B, C]."
    elif callable(program):
        hint = " Call it first if it makes a program, or decorate it with @T.prim_func(s_tir=True)."
    raise TypeError(
        "Expected a program (a PrimFunc, an IRModule, a Schedule or a list of TE tensors), "
        f"but got {type(program).__name__}.{hint}"
    )


def is_program(value: object) -> bool:
    """Return whether a value is of a type that `as_module` accepts."""
    kinds = s_tir.Schedule | tvm.IRModule | tirx.PrimFunc | relax.Function | list | tuple
    return isinstance(value, kinds)


def function_names(module: Module) -> list[str]:
    """Return the names of the module's TensorIR functions, sorted."""
    functions = module.functions_items()
    return sorted(str(var.name_hint) for var, f in functions if isinstance(f, tirx.PrimFunc))


def graph_names(module: Module) -> list[str]:
    """Return the names of the module's Relax functions, with `main` first."""
    names = (str(v.name_hint) for v, f in module.functions_items() if isinstance(f, relax.Function))
    return sorted(names, key=lambda name: (name != "main", name))


def is_model(module: Module) -> bool:
    """Return whether the module's `main` is a Relax function."""
    return "main" in graph_names(module)


def pick_function(program: Program, func: str | None) -> tuple[Module, str]:
    """Return the program's module, and the name of the TensorIR function that the user means.

    That is `func` if given. Otherwise it is the one that a Schedule works on, or `main`, or the
    only one.
    """
    module = as_module(program)
    names = function_names(module)
    if func is None and isinstance(program, s_tir.Schedule) and program.func_working_on is not None:
        func = str(program.func_working_on.name_hint)
    if not names:
        advice = " LegalizeOps makes one for each operator." if len(module.functions) else ""
        raise ValueError(f"This module has no TensorIR function (@T.prim_func).{advice}")
    if func is None and (len(names) == 1 or "main" in names):
        func = "main" if "main" in names else names[0]
    if func not in names:
        problem = "several functions" if func is None else f"no TensorIR function {func!r}"
        choices = ", ".join(map(repr, names))
        raise ValueError(f"This module has {problem}. Pass func= with one of: {choices}.")
    return module, str(func)


def isolated(program: Program, func: str | None = None) -> Module:
    """Pick a program's TensorIR function, and return it as the `main` of a module of its own."""
    return isolate(*pick_function(program, func))


def isolate(module: Module, name: str) -> Module:
    """Return a module whose `main` is the named function, with only the functions that it calls."""
    functions = {"main": module[name].with_attr("global_symbol", "main")}
    pending = [module[name]]
    while pending:
        for callee in find(pending.pop().body, tvm.ir.GlobalVar):
            if callee not in functions:
                functions[callee] = module[callee].without_attr("global_symbol")
                pending.append(module[callee])
    return tvm.IRModule(functions)


def with_main(module: Module, func: Node) -> Module:
    """Return a copy of the module in which `func` is the function `main`."""
    result = module.clone()
    result["main"] = func
    return result


def function_bodies(module: Module) -> list[Node]:
    """Return the body of each TensorIR function in a module."""
    return [func.body for func in _functions(module)]


def _functions(module: Module) -> list[Node]:
    return [module[name] for name in function_names(module)]


def save(module: Module) -> str:
    """Serialise a module as JSON, for sending to a worker."""
    return str(tvm.ir.save_json(module))


def load(saved: str) -> Module:
    """Read a module from `save`.

    Damaged text can crash TVM, so load a student's only in a worker.
    """
    return from_json_graph_str(saved)  # load_json would first try to upgrade it, in slow Python


def same(first: Module, second: Module) -> bool:
    """Return whether two modules are structurally equal."""
    return bool(tvm_ffi.structural_equal(first, second))


def script_of(module: Module, name: str | None = None) -> str:
    """Return the TVMScript of one function, or of the whole module."""
    lines = str(module[name].script(name=name) if name else module.script()).splitlines()
    return "\n".join(line for line in lines if not line.startswith("# from")).strip()


def has_assertions(module: Module) -> bool:
    return bool(find(function_bodies(module), tirx.AssertStmt))


def outside_calls(module: Module, graphs_only: bool = False) -> set[str]:
    """Return the names of the functions that a module calls but does not contain.

    A call with no name is listed by its construct. `graphs_only` leaves out the calls in TensorIR
    functions.
    """
    graphs = [f for _, f in module.functions_items() if not isinstance(f, tirx.PrimFunc)]
    names = {str(extern.global_symbol) for extern in find(graphs, relax.ExternFunc)}
    names -= set(function_names(module))
    if graphs_only:
        return names
    names |= {op_name(call) for call in calls_in(graphs)} & {"call_py_func", "print"}
    names |= {_callee(c) for c in calls_in(_functions(module)) if _calls_outside(module, c)}
    return names | imports_code(module)


def opaque_calls(module: Module) -> set[str]:
    """Return the names of the calls in TensorIR functions whose effect on memory is unknown."""
    bodies = function_bodies(module)
    aliased = {key(declaration.data) for declaration in find(bodies, tirx.DeclBuffer)}
    calls = [call for call in calls_in(bodies) if key(call) not in aliased]
    has_own_code = bool(imports_code(module))
    opaque = [c for c in calls if not is_pure(c, has_own_code) and op_name(c) not in _STATEMENTS]
    # If any call leaves the module, the others only make its pointers.
    leaving = [call for call in opaque if _calls_outside(module, call)]
    return set(map(_callee, leaving or opaque))


def calls_unknown_code(module: Module) -> bool:
    """Return whether a TensorIR function calls code that may crash, or may not exist."""
    calls = calls_in(function_bodies(module))
    return bool(opaque_calls(module)) or any("extern" in op_name(call) for call in calls)


def is_pure(call: Node, has_own_code: bool) -> bool:
    """Return whether a call only maps values to a value, without touching memory.

    If the module `has_own_code` in C or LLVM, an external call may run that code, and does not
    count as pure.
    """
    if not isinstance(call.op, tvm.ir.Op) or (has_own_code and "extern" in op_name(call)):
        return False
    if any(isinstance(part.ty, tvm.ir.PointerType) for part in (call, *call.args)):
        return False
    effect = call.op.get_attr("TCallEffectKind")
    return effect is not None and effect <= _PURE


def imports_code(module: Module) -> set[str]:
    """Return the attributes and annotations by which a module brings in C or LLVM code."""
    funcs = _functions(module)
    names = [attr.attr_key for attr in find(funcs, tirx.AttrStmt)]
    for owner in (module, *funcs):
        names += owner.attrs.keys()
    for node in find(funcs, tirx.For, s_tir.SBlock):
        names += node.annotations
    return set(filter(_IMPORTS_CODE.search, map(str, names)))


def _calls_outside(module: Module, call: Node) -> bool:
    if isinstance(call.op, tvm.ir.Op):
        return bool(_OUTSIDE_CALL.search(op_name(call)))
    return op_name(call) not in function_names(module)


def _callee(call: Node) -> str:
    if not isinstance(call.op, tvm.ir.Op):
        return op_name(call)
    name = getattr(call.args[0], "value", None) if call.args else None
    return name if isinstance(name, str) else f"T.{op_name(call)}"


def numpy_function(name: str) -> Any:
    """Return the NumPy ufunc that a model calls by a name such as "numpy.matmul", or None."""
    found = getattr(np, name.removeprefix("numpy."), None) if name.startswith("numpy.") else None
    return found if isinstance(found, np.ufunc) else None


def registered_calls(model: Module) -> list[str]:
    """Return the packed functions that a model calls and that the user must register.

    Only the process that registered them can run such a model.
    """
    return sorted(
        name for name in outside_calls(model, graphs_only=True) if not numpy_function(name)
    )


def is_registered_here(module: Module) -> bool:
    """Return whether a program calls a packed function that another process may lack."""
    names = (name for name in outside_calls(module) if not numpy_function(name))
    return any(tvm.get_global_func(name, allow_missing=True) for name in names)


def pick_entry(program: Program, func: str | None) -> tuple[Module, str]:
    """Return a module whose `main` is the function meant, and that function's own name."""
    if (model := pick_model(program, func)) is not None:
        return model, func or "main"
    module, name = pick_function(program, func)
    return isolate(module, name), name


def pick_model(program: Program, func: str | None) -> Module | None:
    """Return a module whose `main` is the Relax function meant, or None if TensorIR is meant."""
    module = as_module(program)
    names = graph_names(module)
    if func is None:
        working = getattr(program, "func_working_on", None) is not None
        if working or not names or "main" in function_names(module):
            return None
        if "main" not in names and len(names) > 1:
            advice = f"Pass func= with one of: {', '.join(map(repr, names))}."
            raise ValueError(f"This module has several functions. {advice}")
        func = names[0]
    if func not in names:
        return None
    functions = {v: f for v, f in module.functions_items() if v.name_hint != "main"}
    entry = module.get_global_var(func) if func == "main" else "main"
    functions[entry] = module[func].with_attr("global_symbol", "main")
    return tvm.IRModule(functions, attrs=module.attrs, global_infos=module.global_infos)


def callee_of(call: Node, module: Module) -> str | None:
    """Return the name of the TensorIR function that a `call_tir` or the like runs, or None."""
    if not isinstance(call.op, tvm.ir.Op) or op_name(call) not in _KERNEL_CALLS:
        return None
    name = getattr(call.args[0], "name_hint", None) or getattr(call.args[0], "global_symbol", None)
    return str(name) if name in function_names(module) else None
