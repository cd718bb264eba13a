"""Lazy and unusual answers to the exercises on models and graph passes."""

import pytest
import tvm
from cpu_answers import Answers, check_marks
from other_answers import from_starter, layer
from tvm import relax, te, topi
from tvm.relax.dpl import is_op, wildcard
from tvm.script import relax as R

import mlckit as mk

answer = Answers()
passes = relax.transform


def model(steps, **shapes):
    builder = relax.BlockBuilder()
    params = [relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in shapes.items()]
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(steps(builder, *params))
        builder.emit_func_output(result)
    return builder.get()


def linear(x, w, b):
    return topi.matmul(x, w) + b


@answer("dense_layer", how="other names")
@answer("dense_layer", ["linear, then relu"], "should come from", how="relu unused")
def two_calls(m, k, n, how):
    def steps(builder, x, w, b):
        if how == "other names":
            y = builder.emit_te(linear, x, w, b, primfunc_name_hint="affine")
            return builder.emit_te(topi.nn.relu, y, primfunc_name_hint="activate")
        y = builder.emit_te(
            lambda *a: topi.nn.relu(linear(*a)), x, w, b, primfunc_name_hint="linear"
        )
        builder.emit_te(topi.nn.relu, y)
        return y

    return model(steps, x=(m, k), w=(k, n), b=(n,))


@answer("library_layer", how="transposed")
@answer("library_layer", ["library"], "nn.relu is neither", how="an operator does the ReLU")
def with_a_library(m, n, how):
    def steps(builder, x, w):
        if how == "transposed":
            factors = [builder.emit(relax.op.permute_dims(each)) for each in (w, x)]
            y = builder.emit(relax.call_dps_packed("numpy.matmul", factors, factors[1].ty))
            return builder.emit_te(topi.nn.relu, builder.emit(relax.op.permute_dims(y)))
        y = builder.emit(relax.call_dps_packed("numpy.matmul", (x, w), x.ty))
        return relax.op.nn.relu(builder.emit_te(topi.identity, y, primfunc_name_hint="relu"))

    return layer(m, n, steps)


@answer("small_cnn", legalized=False)
@answer("small_cnn", ["operators"], "is a TensorIR function", legalized=True)
def pooled_by_a_reshape(legalized):
    def steps(builder, x, filters, bias, weights):
        tiles = relax.op.reshape(relax.op.nn.conv2d(x, filters), (3, 4, 4, 2, 2, 2))
        y = relax.op.max(tiles, axis=[3, 5]) + relax.op.expand_dims(bias, [1, 2])
        return relax.op.matmul(relax.op.reshape(relax.op.nn.relu(y), (3, 32)), weights)

    mod = model(steps, x=(3, 1, 10, 6), filters=(4, 1, 3, 3), bias=(4,), weights=(32, 10))
    return passes.LegalizeOps()(mod) if legalized else mod


@answer("schedule_in_model")
def scheduled_apart_and_put_back(mod):
    sch = tvm.s_tir.Schedule(mod["hidden"])
    i, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, [None, 8])
    sch.reorder(j_0, k, i, j_1)
    sch.vectorize(j_1)
    sch.decompose_reduction("Y", k)
    mod["hidden"] = sch.mod["main"]
    return mod


@answer("replace_function", ["tuned", "alone"], "not the tuned", by="output")
@answer("replace_function", ["tuned", "alone"], "not the tuned", by="memory")
@answer("replace_function", by="weights")
def chosen_by_size(mod, by):
    def size(name):
        sizes = [int(p.shape[0]) * int(p.shape[1]) for p in mod[name].params]
        return {"output": sizes[2], "memory": sum(sizes), "weights": sizes[1]}[by]

    names = ["first", "second", "third"]
    chosen, tune = max(names, key=size), from_starter("replace_function", "pretend_to_tune")

    def steps(builder, x, *weights):
        for name, w in zip(names, weights, strict=True):
            func = tune(mod[name]).mod["main"] if name == chosen else mod[name]
            new_name = f"{name}_tuned" if name == chosen and by == "weights" else name
            callee = builder.add_func(func.without_attr("global_symbol"), new_name)
            result = relax.TensorType((x.ty.shape[0], w.ty.shape[1]), "float32")
            x = builder.emit(relax.call_tir(callee, (x, w), result))
        return x

    return model(steps, **{param.name: param.ty.shape for param in mod["main"].params})


@answer("residual_block", how="the weights transposed first")
@answer("residual_block", ["Three"], "comes from 1", how="one function and two copies")
@answer("residual_block", ["values"], "may not use", how="LegalizeOps")
def residual(m, n, how):
    def steps(builder, x, w):
        if how == "LegalizeOps":
            return x + relax.op.nn.relu(relax.op.matmul(x, w))
        if how == "the weights transposed first":
            y = builder.emit_te(topi.nn.dense, x, builder.emit_te(topi.transpose, w))
            y = builder.emit_te(lambda y: te.compute(y.shape, lambda *at: te.max(y(*at), 0)), y)
            return builder.emit_te(topi.add, y, x)
        y = builder.emit_te(lambda x, w: x + topi.nn.relu(topi.matmul(x, w)), x, w)
        return builder.emit_te(topi.identity, builder.emit_te(topi.identity, y))

    mod = layer(m, n, steps)
    return passes.LegalizeOps()(mod) if how == "LegalizeOps" else mod


@answer("residual_block", ["values"], "may not use tvm.script")
def in_tvmscript(m, n):
    @tvm.script.ir_module
    class Block:
        @R.function
        def main(x: R.Tensor((m, n), "float32"), w: R.Tensor((n, n), "float32")):
            return R.emit_te(topi.add, x, R.emit_te(topi.nn.relu, R.emit_te(topi.matmul, x, w)))

    return Block


def imported(network, shape):
    from torch import fx
    from tvm.relax.frontend.torch import from_fx

    return from_fx(fx.symbolic_trace(network), [(shape, "float32")])


answer("translate_conv", ["values"], "may not use tvm.relax.frontend")(imported)


@answer("translate_conv", how="padded first")
@answer("translate_conv", ["values"], how="always a ReLU")
def translated(network, shape, how):
    conv = network[0]

    def steps(builder, x):
        down, across = conv.padding
        x = relax.op.nn.pad(x, [0, 0, 0, 0, down, down, across, across])
        weight = relax.const(conv.weight.detach().numpy())
        y = builder.emit_te(topi.nn.conv2d_nchw, builder.emit(x), weight, conv.stride, 0, 1)
        if conv.bias is not None:
            y = y + relax.op.expand_dims(relax.const(conv.bias.detach().numpy()), [1, 2])
        return relax.op.nn.relu(y) if len(network) == 2 or how == "always a ReLU" else y

    return model(steps, x=shape)


@answer("import_cnn")
def folded_and_fused(network, shape):
    return relax.get_pipeline("zero")(imported(network, shape))


@answer("import_cnn", ["beforehand"], "reads only constants")
def the_transpose_hidden_in_a_function(network, shape):
    filters, bias, matrix, offsets = (relax.const(p.detach().numpy()) for p in network.parameters())

    def features(x, filters, bias):
        y = topi.nn.conv2d_nchw(x, filters, 1, 0, 1)
        y = te.compute(y.shape, lambda b, c, i, j: te.max(y[b, c, i, j] + bias[c], 0))
        return topi.nn.flatten(topi.nn.pool2d(y, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), "max"))

    def steps(builder, x):
        y = builder.emit_te(features, x, filters, bias)
        return builder.emit_te(lambda y, w, b: linear(y, topi.transpose(w), b), y, matrix, offsets)

    return model(steps, x=shape)


def rebuilt(mod, rewrite):
    """The model, with each call replaced by `rewrite(builder, call)`."""
    main = mod["main"]

    def steps(builder, *params):
        new = dict(zip(main.params, params, strict=True))
        for binding in main.body.blocks[0].bindings:
            call = binding.value
            if isinstance(call, relax.Call):
                call = relax.Call(call.op, [new[arg] for arg in call.args], call.attrs)
                value = rewrite(builder, call)
                new[binding.var] = value if isinstance(value, relax.Var) else builder.emit(value)
            else:
                new[binding.var] = new[call]
        return new[main.body.body]

    mod = model(steps, **{param.name: param.ty.shape for param in main.params})
    return passes.DeadCodeElimination()(mod)


@answer("cancel_transposes", only_neighbours=False)
@answer("cancel_transposes", ["pairs"], "a step between", only_neighbours=True)
def cancelled_while_building(mod, only_neighbours):
    def axes(call):
        return [int(axis) for axis in call.attrs.axes or (2, 1, 0)]

    emitted = []

    def rewrite(builder, call):
        inner = builder.lookup_binding(call.args[0])
        if all(isinstance(c, relax.Call) and "permute" in c.op.name for c in (call, inner)):
            is_near = not only_neighbours or call.args[0] in emitted[-1:] or emitted[-1] is None
            if is_near and [axes(inner)[axis] for axis in axes(call)] == [0, 1, 2]:
                emitted.append(None)
                return inner.args[0]
        emitted.append(builder.emit(call))
        return emitted[-1]

    return rebuilt(mod, rewrite)


@answer("fuse_add_relu", ["values", "hidden"], "may not use")
def fused_by_tvm(mod):
    pattern = is_op("relax.nn.relu")(is_op("relax.add")(wildcard(), wildcard()))
    return passes.FuseOpsByPattern([("add_relu", pattern)])(mod)


@answer("fuse_add_relu", users="all")
@answer("fuse_add_relu", ["pairs"], "an earlier user", users="later")
def fused_while_building(mod, users):
    bindings = mod["main"].body.blocks[0].bindings
    params = [relax.Var(name, mod["main"].ret_ty) for name in "ab"]
    inner = relax.BlockBuilder()
    with inner.function("both", params, attrs={"Primitive": 1}, private=True):
        inner.emit_func_output(relax.op.nn.relu(params[0] + params[1]))
    calls = [(b.var, b.value) for b in bindings if isinstance(b.value, relax.Call)]

    def steps(main, *inputs):
        new, made = dict(zip(mod["main"].params, inputs, strict=True)), dict(calls)
        callee = main.add_func(inner.get()["both"], "both")
        for position, (var, call) in enumerate(calls):
            first = made.get(call.args[0])
            seen = calls[position:] if users == "later" else calls
            count = sum(arg.same_as(call.args[0]) for _, each in seen for arg in each.args)
            if (
                "relu" in call.op.name
                and first is not None
                and "add" in first.op.name
                and count == 1
            ):
                new[var] = main.emit(callee(*(new[arg] for arg in first.args)))
            else:
                new[var] = main.emit(relax.Call(call.op, [new[arg] for arg in call.args]))
        return new[var]

    return passes.DeadCodeElimination()(model(steps, x=(3, 3, 3), y=(3, 3, 3)))


@answer("lower_elementwise", how="by hand")
@answer("lower_elementwise", ["lowered"], "permute_dims should stay", how="all but two")
def lowered_while_building(mod, how):
    rules = {"add": lambda a, b: a + b, "subtract": lambda a, b: a - b}
    rules |= {"multiply": lambda a, b: a * b, "nn.relu": lambda a: te.max(a, 0)}

    def rewrite(builder, call):
        name = call.op.name.removeprefix("relax.")
        if name in rules:

            def elementwise(*tensors):
                return te.compute((3, 3, 3), lambda *at: rules[name](*(t(*at) for t in tensors)))

            return builder.call_te(elementwise, *call.args)
        if how == "all but two" and name not in ("matmul", "tanh"):
            return builder.call_te(topi.transpose, *call.args)
        return call

    return rebuilt(mod, rewrite)


@answer("matmul_strategy", how="conditions that exclude each other")
@answer("matmul_strategy", ["Vectors"], "not the starter's", how="both schedules at once")
def strategy(mod, how):
    def rows(sch):
        sch.parallel(sch.get_loops("T_matmul_NN")[0])

    def vectors(sch):
        if how == "both schedules at once":
            rows(sch)
        _, j, k = sch.get_loops("T_matmul_NN")
        outer, lanes = sch.split(j, [None, 8])
        sch.reorder(k, outer, lanes)
        sch.vectorize(lanes)

    choice = mk.Strategy("matmul")
    choice.add("tall", topi.nn.matmul, rows, when=lambda a, b: a[0] > 15 and b[1] % 8 > 0)
    choice.add("wide", topi.nn.matmul, vectors, when=lambda a, b: b[1] % 8 == 0)
    return passes.LegalizeOps({"relax.matmul": choice.legalizer()})(mod)


@pytest.mark.slow
@pytest.mark.parametrize("entry", answer)
def test_an_answer_loses_only_what_it_misses(entry):
    check_marks(*entry)
