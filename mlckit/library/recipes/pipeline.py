"""The passes of `mk.recipes.model`, which turn a graph of operators into fast kernels.

Each pass maps a module to one that computes the same values, and leaves alone what it does not
recognise. So a model with symbolic sizes, or with weights as parameters, still runs: it gets
fewer optimisations. The order matters. A pass that rewrites operators must come before
`fuse_operators`, which replaces them with loops.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi

from mlckit.core.kernel import build
from mlckit.core.steps import Schedule
from mlckit.ir.nodes import Node, constant, find, is_call, key, op_name, variables
from mlckit.ir.program import Module, as_module, function_names, with_main
from mlckit.ir.records import Array
from mlckit.library.legalize import as_scheduled
from mlckit.library.recipes import packed, stages
from mlckit.measure.machine import Processor
from mlckit.models.operators import legalized
from mlckit.models.rewriting import (
    Rule,
    bindings_of,
    find_in_graphs,
    require_operands_first,
    rewrite,
)

# The operators that may become channels-last. TVM's rules for some others change their values.
ANY_LAYOUT = (
    *("nn.conv2d", "nn.max_pool2d", "nn.avg_pool2d", "nn.adaptive_avg_pool2d", "image.resize2d"),
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "mean", "sum", "max"),
    *("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softmax", "sigmoid", "tanh", "exp"),
    *("concat", "split", "permute_dims"),
)


def _rewrite(module: Module, rule: Rule) -> Module:
    return _without_dead_code(rewrite(module, rule))


def _without_dead_code(module: Module) -> Module:
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))


def _call_of(builder: Any, expr: Node, *names: str) -> Node:
    """Return an expression, or a variable's value, if that is a call of one of these operators."""
    if isinstance(expr, tvm.ir.Var):
        expr = builder.lookup_binding(expr)
    return expr if is_call(expr, *names) else None


def _array(builder: Any, expr: Node) -> Array | None:
    """Return the value of a float32 constant, or of a view of one. Returns None for the rest."""
    if isinstance(expr, tvm.ir.GenericConst):
        return np.from_dlpack(expr.value) if _has_fixed_shape(expr) else None
    view = _call_of(builder, expr, "permute_dims", "reshape")
    if view is None or not _has_fixed_shape(view):
        return None
    if (source := _array(builder, view.args[0])) is None:
        return None
    if op_name(view) == "reshape":
        return source.reshape(list(map(int, view.ty.shape.values)))
    return source.transpose(view.attrs.axes and list(map(int, view.attrs.axes)))


def _has_fixed_shape(expr: Node) -> bool:
    """Return whether an expression is a float32 tensor whose sizes are fixed, and not 0."""
    if not isinstance(expr.ty, relax.TensorType) or not isinstance(expr.ty.shape, relax.ShapeExpr):
        return False
    return str(expr.ty.dtype) == "float32" and all(map(constant, expr.ty.shape.values))


def fold_constants(module: Module) -> Module:
    """Compute now each operator of `main` that depends only on constants.

    They run together, as one guarded model. TVM's FoldConstant compiles each by itself, and would
    fold an index that is out of bounds into stray memory.
    """
    require_operands_first(module)
    module = _fold_views(module)
    if _may_change_operands(module):
        return module
    func = module["main"]
    known: dict[int, Node] = {}  # the bindings, by their variables' keys
    used = variables(func.body.body)
    for binding in bindings_of(func):
        operands = variables(binding.value)
        if _is_plain_operator(binding) and operands <= known.keys():
            known[key(binding.var)] = binding
        else:
            used |= operands
    wanted = [each.var for each in known.values() if key(each.var) in used]
    wanted = [var for var in wanted if isinstance(var.ty, relax.TensorType)]
    if not wanted:
        return module
    result = relax.Var("constants", relax.TupleType([var.ty for var in wanted]))
    block = relax.DataflowBlock([*known.values(), relax.VarBinding(result, relax.Tuple(wanted))])
    graph = relax.Function([], relax.SeqExpr([block], result), result.ty)
    results = build(relax.transform.Normalize()(as_module(graph)))()
    arrays = results if isinstance(results, tuple) else [results]
    values = dict(zip(map(key, wanted), arrays, strict=True))

    @relax.expr_functor.mutator
    class Substitute(relax.PyExprMutator):  # type: ignore[misc]
        def visit_var_binding_(self, binding: Node) -> None:
            if (array := values.get(key(binding.var))) is not None:
                binding = relax.VarBinding(binding.var, relax.const(array, array.dtype.name))
            super().visit_var_binding_(binding)

    return _without_dead_code(with_main(module, Substitute(module).visit_expr(func)))


def _is_plain_operator(binding: Node) -> bool:
    """Return whether a binding gets tensors from one of Relax's own pure operators."""
    value = binding.value
    if not isinstance(binding, relax.VarBinding) or not isinstance(value, tvm.ir.Call):
        return isinstance(value, relax.TupleGetItem)
    gives_tensors = isinstance(value.ty, relax.TensorType | relax.TupleType)
    return gives_tensors and isinstance(value.op, tvm.ir.Op) and bool(value.op.get_attr("FPurity"))


def _may_change_operands(module: Module) -> bool:
    """Return whether a graph calls a kernel or a function, which could write to a shared value."""
    calls = find_in_graphs(module, tvm.ir.Call)
    return bool(find(calls, tvm.ir.GlobalVar, relax.ExternFunc))


def _fold_views(module: Module) -> Module:
    """Reshape and transpose constants with NumPy, which is quicker than compiling a kernel."""

    def rule(builder: Any, expr: Node) -> Node | None:
        array = _array(builder, expr)
        return None if array is None else relax.const(array.copy())

    return _rewrite(module, rule)


def fold_batch_norm(module: Module) -> Module:
    """Replace each BatchNorm with a scale and a shift, and move the scale into a convolution.

    TVM's FoldBatchnormToConv2D misses a convolution with a bias, and folds a BatchNorm that is in
    training mode, which changes its result.
    """

    def rule(builder: Any, item: Node) -> Node | None:
        if not isinstance(item, relax.TupleGetItem) or item.index != 0:
            return None
        norm = _call_of(builder, item.tuple_value, "nn.batch_norm")
        if norm is None or norm.attrs.training:
            return None
        x = norm.args[0]
        arrays = [_array(builder, each) for each in norm.args[1:]]
        statistics = [array.astype(float) for array in arrays if array is not None]
        if len(statistics) < 4:
            return None
        gamma, beta, mean, variance = statistics
        scale = (gamma if norm.attrs.scale else 1) / np.sqrt(variance + norm.attrs.epsilon)
        shift = (beta if norm.attrs.center else 0) - mean * scale
        shape = [1] * x.ty.ndim
        shape[norm.attrs.axis] = -1
        scale, shift = (each.reshape(shape) for each in (scale, shift))

        biased = _call_of(builder, x, "add")
        if biased is not None and (bias := _array(builder, biased.args[1])) is not None:
            x = biased.args[0]
            shift = shift + bias * scale
        conv = _call_of(builder, x, "nn.conv2d")
        weights = None if conv is None else _array(builder, conv.args[1])
        if weights is not None and scale.shape[conv.attrs.out_layout.index("C")] == scale.size:
            by_output = [-1 if axis == "O" else 1 for axis in conv.attrs.kernel_layout]
            weights = relax.const(weights * scale.reshape(by_output), "float32")
            scaled = relax.Call(conv.op, [conv.args[0], weights], conv.attrs)
        else:
            scaled = relax.op.multiply(x, relax.const(scale, "float32"))
        return relax.op.add(builder.emit(scaled), relax.const(shift, "float32"))

    return _rewrite(module, rule)


def convert_to_channels_last(module: Module) -> Module:
    """Give every image the layout NHWC, so that one vector holds several channels of a pixel."""
    calls = find_in_graphs(module, tvm.ir.Call)
    convolutions = [call for call in calls if op_name(call) == "nn.conv2d"]
    if not convolutions or not all(
        isinstance(call.args[1], tvm.ir.GenericConst) and _has_fixed_shape(call)
        for call in convolutions
    ):
        return module  # their weights cannot be packed
    prepared = _rewrite(_rewrite(module, _in_any_layout), _keep_layout)
    try:
        converted = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OIHW"]})(prepared)
    except (RuntimeError, IndexError):  # one of its rules fails even in the old layout
        return module
    module = _rewrite(converted, _without_barrier)
    if not _may_change_operands(module):  # ConvertLayout transposes a value for each of its uses
        module = relax.transform.EliminateCommonSubexpr()(module)
    return _fold_views(module)


def _keep_layout(builder: Any, call: Node) -> Node | None:
    """Keep an operator in its own layout, unless TVM's rule for converting it is known to be right.

    ConvertLayout has no rule for a reshape, so one to the same shape is a barrier to it.
    """
    if not isinstance(call, tvm.ir.Call) or not isinstance(call.op, tvm.ir.Op):
        return None
    name = op_name(call)
    is_safe = name in ANY_LAYOUT or (name == "nn.layer_norm" and len(call.attrs.axes) == 1)
    if is_safe or call.op.get_attr("FRelaxInferLayout") is None:
        return None

    def behind_barrier(operand: Node) -> Node:
        if isinstance(operand, relax.Tuple):
            return relax.Tuple(list(map(behind_barrier, operand.fields)))
        if isinstance(operand.ty, relax.TupleType):
            items = (relax.TupleGetItem(operand, n) for n in range(len(operand.ty.fields)))
            return relax.Tuple([behind_barrier(builder.emit(item)) for item in items])
        if getattr(operand.ty, "ndim", 0) < 2 or getattr(operand.ty, "shape", None) is None:
            return operand
        return builder.emit(relax.op.reshape(operand, operand.ty.shape))

    return relax.Call(call.op, list(map(behind_barrier, call.args)), call.attrs, call.ty_args)


def _without_barrier(builder: Any, expr: Node) -> Node | None:
    reshape = _call_of(builder, expr, "reshape")
    if reshape is not None and tvm_ffi.structural_equal(reshape.ty, reshape.args[0].ty):
        return reshape.args[0]
    return None


def _in_any_layout(builder: Any, call: Node) -> Node | None:
    """Rewrite the common operators around which ConvertLayout would go back to NCHW."""
    if not isinstance(call, tvm.ir.Call) or not _has_fixed_shape(call):
        return None
    op = relax.op
    name = op_name(call)
    if name == "clip" and all(hasattr(limit, "value") for limit in call.args[1:]):
        low, high = (relax.const(limit.value, "float32") for limit in call.args[1:])
        return op.maximum(builder.emit(op.minimum(call.args[0], high)), low)
    if name == "stack" and isinstance(parts := call.args[0], relax.Tuple):  # its rule always fails
        axis = call.attrs.axis or 0
        return op.concat([builder.emit(op.expand_dims(each, axis)) for each in parts.fields], axis)
    if name == "nn.leakyrelu" and 0 < call.attrs.alpha <= 1:
        leaked = op.multiply(call.args[0], relax.const(call.attrs.alpha, "float32"))
        return op.maximum(call.args[0], builder.emit(leaked))
    if name == "nn.conv2d" and (pad := _call_of(builder, call.args[0], "nn.pad")) is not None:
        *outer, top, bottom, left, right = map(int, pad.attrs.pad_width)
        more = top, left, bottom, right
        conv = call.attrs
        with_zeros = pad.attrs.pad_mode == "constant" and pad.attrs.pad_value == 0
        if with_zeros and not any(outer) and min(more) >= 0 and conv.data_layout == "NCHW":
            padding = [int(own) + extra for own, extra in zip(conv.padding, more, strict=True)]
            window = conv.strides, padding, conv.dilation, conv.groups
            layouts = conv.data_layout, conv.kernel_layout, conv.out_layout
            return op.nn.conv2d(pad.args[0], call.args[1], *window, *layouts)
    return None


def pack_weights(module: Module, cpu: Processor) -> Module:
    """Replace each product with constant weights by a kernel that reads them in packed panels."""

    def rule(builder: Any, call: Node) -> Node | None:
        if not is_call(call, "matmul", "nn.conv2d"):
            return None
        x = call.args[0]
        weights = _array(builder, call.args[1])
        if weights is None or not (_has_fixed_shape(x) and _has_fixed_shape(call)):
            return None
        if op_name(call) == "matmul":
            is_dense = weights.ndim == 2 and x.ty.ndim > 1
            return packed.dense(builder, x, weights.T, cpu) if is_dense else None
        layouts = call.attrs.data_layout, call.attrs.kernel_layout, call.attrs.out_layout
        if layouts != ("NHWC", "OIHW", "NHWC"):
            return None
        return packed.convolution(builder, call, weights, cpu)

    return _rewrite(module, rule)


def fuse_operators(module: Module) -> Module:
    """Give each operator its loops, and merge elementwise work into the kernel before it."""
    passes = relax.transform
    module = legalized(passes.FuseTransposeMatmul()(module))
    for name in function_names(module):
        if not _can_be_fused(module[name]):
            module[name] = as_scheduled(module[name])
    for fusing in (passes.AnnotateTIROpPattern, passes.FuseOps, passes.FuseTIR):
        module = fusing()(module)
    return passes.DeadCodeElimination()(module)


def _can_be_fused(func: Node) -> bool:
    """Return whether a kernel is unscheduled, and has 64-bit sizes as TVM's own kernels do."""
    if any(str(size.ty.dtype) != "int64" for p in func.params for size in getattr(p, "shape", ())):
        return False
    try:
        sch = Schedule(as_module(func))
        sch.work_on("main")
        return bool(stages.stages(sch))
    except stages.Mismatch:
        return False


def schedule_kernels(module: Module, recipes: Sequence[Callable[[Node], Schedule]]) -> Module:
    """Schedule each kernel with the first recipe that suits it."""
    module = module.clone()
    for name in function_names(module):
        for recipe in recipes:
            with suppress(ValueError):
                module[name] = as_scheduled(recipe(module[name]).mod["main"])
                break
    return module


def vectorize_math(module: Module) -> Module:
    """Replace exp, erf, tanh and sigmoid in float32 with TOPI's polynomials.

    LLVM would call the C library once for each lane of a vector.
    """
    module = module.clone()
    for name in function_names(module):
        body = tvm_ffi.structural_map(module[name].body, (tvm.ir.Call, _as_polynomial))
        module[name] = module[name].with_body(body)
    return module


def _as_polynomial(call: Node) -> Node:
    name = op_name(call)
    if name not in ("exp", "erf", "tanh", "sigmoid") or str(call.ty.dtype) != "float32":
        return call
    if name == "sigmoid":
        return 1 / (1 + _as_polynomial(tirx.exp(-call.args[0])))
    x = tirx.Var("x", "float32")
    if name == "exp":  # squaring reaches the largest and smallest floats, which TOPI's does not
        root = tirx.Var("root", "float32")
        value = tirx.Let(root, _formula(topi.fast_exp, x * 0.5), root * root)
    elif name == "tanh":  # TOPI's holds only up to 9, where the result has reached 1
        value = _formula(topi.fast_tanh, tirx.max(tirx.min(x, 9.0), -9.0))
    else:
        value = _formula(topi.fast_erf, x)
    is_a_number = tirx.abs(x) >= 0  # TVM cannot vectorize isnan
    return tirx.Let(x, call.args[0], tirx.Select(is_a_number, value, x))


def _formula(operator: Callable[[Any], Any], argument: Node) -> Node:
    """Return the expression that one of TOPI's elementwise operators applies to an element."""
    return tvm_ffi.structural_map(
        operator(te.placeholder((1,))).op.body[0],
        (tvm.ir.Call, lambda part: argument if op_name(part) == "tensor_load" else part),
    )


def plan_memory(module: Module) -> Module:
    """Allocate the kernels' results explicitly, and let those that never coexist share storage."""
    passes = relax.transform
    for step in (
        passes.RewriteDataflowReshape,
        passes.ToNonDataflow,
        passes.RemovePurityChecking,
        passes.CallTIRRewrite,
        passes.StaticPlanBlockMemory,
    ):
        module = step()(module)
    return module
