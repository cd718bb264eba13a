"""Whole models: modules whose entry is a Relax function."""

from collections.abc import Collection
from typing import NamedTuple

import tvm
from tvm import relax, topi
from tvm.s_tir import dlight

from mlckit.ir import program as programs
from mlckit.ir.lowering import gpu_target
from mlckit.ir.nodes import Node, find, op_name
from mlckit.ir.program import Module, Program, as_module, function_names, graph_names
from mlckit.ir.signature import tensors_in

HOOK = "mlckit.kernel"  # see `with_hooks`
_OPAQUE = 8  # the pattern that FuseOps leaves alone
_KERNEL_CALLS = ("call_tir", "call_tir_inplace", "call_dps_packed")


class Hook(NamedTuple):
    """A packed function that stands for a kernel."""

    kernel: str
    outputs: int  # that are allocated for it
    in_place: tuple[int, ...]  # the positions of the inputs that it updates

    @property
    def name(self) -> str:
        return ".".join(map(str, [HOOK, self.kernel, self.outputs, *self.in_place]))


def pick_entry(program: Program, func: str | None) -> tuple[Module, str]:
    """A module whose `main` is the Relax or TensorIR function meant, and that function's name."""
    if (model := pick_model(program, func)) is not None:
        return model, func or "main"
    module, name = programs.pick_function(program, func)
    return programs.isolate(module, name), name


def pick_model(program: Program, func: str | None) -> Module | None:
    """A module whose `main` is the Relax function meant, or None if TensorIR is meant."""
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


def legalized(model: Module, for_gpu: bool) -> Module:
    """Give each operator a kernel. For a GPU, dlight schedules those, as in `tvm.compile`."""
    result = relax.transform.LegalizeOps({"relax.ewise_fma": _multiply_add})(model).clone()
    made = set(function_names(result)) - set(function_names(model))
    if for_gpu and made:
        rules = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction)
        rules += (dlight.gpu.GeneralReduction, dlight.gpu.Fallback)  # type: ignore[assignment]
        with gpu_target():
            schedule = dlight.ApplyDefaultSchedule(*(rule() for rule in rules))
            kernels = schedule(tvm.IRModule({name: result[name] for name in made}))
        for name in made:
            result.update_func(result.get_global_var(name), kernels[name])
    return result


def as_scheduled(func: Node) -> Node:
    """Mark a kernel, so that later passes neither schedule it again nor fuse it."""
    return func.with_attr({"tirx.is_scheduled": True, "op_pattern": _OPAQUE})


def _multiply_add(builder: Node, call: Node) -> Node:
    """Make the loops for ewise_fma, which TVM lacks."""
    return builder.call_te(
        lambda a, b, c: topi.add(topi.multiply(a, b), c), *call.args, primfunc_name_hint="ewise_fma"
    )


def callee_of(call: Node, module: Module) -> str | None:
    """The TensorIR function that a call runs, if it is one that gives its outputs as results."""
    if not isinstance(call.op, tvm.ir.Op) or op_name(call) not in _KERNEL_CALLS:
        return None
    name = getattr(call.args[0], "name_hint", None) or getattr(call.args[0], "global_symbol", None)
    return str(name) if name in function_names(module) else None


def updated_by(call: Node) -> list[int]:
    """For each result of a call in place, the input that it overwrites, or -1 if it is new."""
    in_place = op_name(call) == "call_tir_inplace"
    return list(map(int, call.attrs.inplace_indices)) if in_place else []


def given_counts(model: Module) -> dict[str, set[int]]:
    """For each kernel that is called, how many of its arguments hold values at those calls."""
    counts: dict[str, set[int]] = {}
    for call in find([model[name] for name in graph_names(model)], tvm.ir.Call):
        if name := callee_of(call, model):
            places = updated_by(call)
            outputs = places.count(-1) if places else len(list(tensors_in(call.ty_args[0])))
            counts.setdefault(name, set()).add(len(model[name].params) - outputs)
    return counts


def called_directly(model: Module) -> set[str]:
    """The kernels that a graph calls as plain functions, as it does once call_tir is lowered."""
    calls = find([model[name] for name in graph_names(model)], tvm.ir.Call)
    names = {op_name(call) for call in calls if isinstance(call.op, tvm.ir.GlobalVar)}
    return names & set(function_names(model))


def has_fixed_calls(model: Module) -> bool:
    """Whether the shapes of the inputs decide which kernels run, and at which sizes."""
    return not find([model[name] for name in graph_names(model)], relax.If, relax.MatchCast)


def with_hooks(model: Module, kernels: Collection[str]) -> tuple[Module, set[Hook]]:
    """Redirect each call of these kernels to a packed function, and list those.

    So the real VM runs the graph, while the kit runs the kernels.
    """
    hooks = set()

    @relax.expr_functor.mutator
    class Divert(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Node) -> Node:
            call = self.visit_expr_post_order(call)
            if not (name := callee_of(call, model)) or name not in kernels:
                return call
            results, places = list(tensors_in(call.ty_args[0])), updated_by(call)
            new = [kind for n, kind in enumerate(results) if not places or places[n] < 0]
            hooks.add(hook := Hook(name, len(new), tuple(n for n in places if n >= 0)))
            if not places:
                return relax.call_dps_packed(hook.name, call.args[1], new)
            # One more output, of one element, since TVM cannot make a call with none.
            new.append(relax.TensorType((1,), "int32"))
            made = self.builder_.emit(relax.call_dps_packed(hook.name, call.args[1], new))
            fresh = (relax.TupleGetItem(made, n) for n in range(hook.outputs))
            parts = [call.args[1].fields[n] if n >= 0 else next(fresh) for n in places]
            return parts[0] if len(parts) == 1 else relax.Tuple(parts)

    graphs = {name: Divert(model).visit_expr(model[name]) for name in graph_names(model)}
    called = {str(var.name_hint) for var in find(list(graphs.values()), tvm.ir.GlobalVar)}
    called |= set(function_names(model)) - set(kernels)
    kept = graphs | {name: model[name] for name in function_names(model) if name in called}
    return tvm.IRModule({model.get_global_var(name): f for name, f in kept.items()}), hooks
