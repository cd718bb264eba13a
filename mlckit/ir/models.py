"""Whole models: modules whose entry is a Relax function."""

import re
from collections.abc import Iterator

import tvm
from tvm import relax, tirx, topi
from tvm.s_tir import dlight

from mlckit.ir.lowering import gpu_target
from mlckit.ir.nodes import Node, constant, find, key, op_name, substitute
from mlckit.ir.program import Module, Param, Program, Shape, as_module, function_names

HOOK = "mlckit.kernel"  # see `with_hooks`


def graph_names(module: Module) -> list[str]:
    """The module's Relax functions, `main` first."""
    names = (str(v.name_hint) for v, f in module.functions_items() if isinstance(f, relax.Function))
    return sorted(names, key=lambda name: (name != "main", name))


def pick_model(program: Program, func: str | None) -> Module | None:
    """A module whose `main` is the Relax function meant, or None if TensorIR is meant."""
    module = as_module(program)
    names = graph_names(module)
    if func is None:
        working = getattr(program, "func_working_on", None) is not None
        if working or not names or "main" in function_names(module):
            return None
        if "main" not in names and len(names) > 1:
            choices = ", ".join(map(repr, names))
            raise ValueError(
                f"This module has several functions. Pass func= with one of: {choices}."
            )
        func = names[0]
    if func not in names:
        return None
    functions = {v: f for v, f in module.functions_items() if v.name_hint != "main"}
    entry = module.get_global_var(func) if func == "main" else "main"
    functions[entry] = module[func].with_attr("global_symbol", "main")
    return tvm.IRModule(functions, attrs=module.attrs, global_infos=module.global_infos)


def tensors_in(kind: Node) -> Iterator[Node]:
    if isinstance(kind, relax.TupleType):
        for field in kind.fields:
            yield from tensors_in(field)
    else:
        yield kind


def shape_of(kind: Node) -> Shape:
    sizes = getattr(kind.shape, "values", None)
    if sizes is None:
        return ("?",) * max(kind.ndim, 0) if kind.ndim >= 0 else ("...",)
    texts = (
        re.sub(r"T\.int64\((\d+)\)", r"\1", str(s)) if constant(s) is None else int(s)
        for s in sizes
    )
    return tuple(texts)


def parameters(model: Module) -> tuple[Param, ...]:
    """The inputs, then the results as if they were outputs."""
    func, params = model["main"], []
    for var in func.params:
        if not isinstance(var.ty, relax.TensorType) or "..." in shape_of(var.ty):
            raise TypeError(f"Parameter {var.name} has no shape. Declare it with R.Tensor.")
        params.append(Param(str(var.name), shape_of(var.ty), str(var.ty.dtype)))
    results = list(tensors_in(func.ret_ty))
    for number, kind in enumerate(results):
        known = isinstance(kind, relax.TensorType)
        layout = (shape_of(kind), str(kind.dtype)) if known else (("...",), "")
        params.append(Param("result" + f"{number}" * (len(results) > 1), *layout, written=True))
    return tuple(params)


def sample_sizes(model: Module) -> list[tuple[int, ...]]:
    """Shapes for the inputs. Symbolic sizes get small values, all different."""
    parameters(model)
    shapes = [
        list(getattr(var.ty.shape, "values", [tirx.const(5, "int64")] * var.ty.ndim))
        for var in model["main"].params
    ]
    symbols = {key(var): var for var in find(shapes, tirx.Var)}
    values = {k: tirx.const(5 + 2 * n, var.ty.dtype) for n, (k, var) in enumerate(symbols.items())}
    simplify = tvm.sym.Analyzer().simplify
    return [tuple(int(simplify(substitute(size, values))) for size in shape) for shape in shapes]


def legalized(model: Module, for_gpu: bool) -> Module:
    """With a kernel for each operator. On a GPU, dlight schedules those, as in `tvm.compile`."""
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


def _multiply_add(builder: Node, call: Node) -> Node:
    """TVM has this operator, but no loops for it."""
    return builder.call_te(
        lambda a, b, c: topi.add(topi.multiply(a, b), c), *call.args, primfunc_name_hint="ewise_fma"
    )


def callee_of(call: Node, module: Module) -> str | None:
    """The TensorIR function that a call runs, if it is one that allocates its outputs."""
    if not isinstance(call.op, tvm.ir.Op) or op_name(call) not in ("call_tir", "call_dps_packed"):
        return None
    name = getattr(call.args[0], "name_hint", None) or getattr(call.args[0], "global_symbol", None)
    return str(name) if name in function_names(module) else None


def with_hooks(model: Module) -> tuple[Module, set[tuple[str, int]]]:
    """Each kernel's call goes to the packed function `HOOK.name.count`, for its count of outputs.

    So the real VM runs the graph, while the kit runs each kernel. Also gives those pairs.
    """
    hooks = set()

    @relax.expr_functor.mutator
    class Divert(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Node) -> Node:
            call = self.visit_expr_post_order(call)
            if not (name := callee_of(call, model)):
                return call
            results = list(tensors_in(call.ty_args[0]))
            hooks.add((name, len(results)))
            return relax.call_dps_packed(f"{HOOK}.{name}.{len(results)}", call.args[1], results)

    graphs = {name: Divert(model).visit_expr(model[name]) for name in graph_names(model)}
    called = {str(var.name_hint) for var in find(list(graphs.values()), tvm.ir.GlobalVar)}
    kept = graphs | {name: model[name] for name in function_names(model) if name in called}
    return tvm.IRModule({model.get_global_var(name): f for name, f in kept.items()}), hooks
