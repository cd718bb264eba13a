from dataclasses import replace

import tvm
from tvm import relax, te

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import reduction, unchanged

LAYERS = ("first", "second", "third")


def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]), name="k")
    shape = (a.shape[0], b.shape[1])
    return te.compute(shape, lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")


def weights(widths):
    return [(widths[n], widths[n + 1]) for n in range(len(LAYERS))]


def start(widths) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    shapes = [(8, widths[0]), *weights(widths)]
    names = ("x", "w0", "w1", "w2")
    x, *ws = params = [
        relax.Var(name, relax.TensorType(shape, "float32"))
        for name, shape in zip(names, shapes, strict=True)
    ]
    with builder.function("main", params):
        with builder.dataflow():
            for name, w in zip(LAYERS, ws, strict=True):
                x = builder.emit_te(matmul, x, w, primfunc_name_hint=name)
            result = builder.emit_output(x)
        builder.emit_func_output(result)
    return builder.get()


def costliest(work):
    sizes = [rows * columns for rows, columns in weights(work.case["widths"])]
    return LAYERS[sizes.index(max(sizes))]


def layer(work, name):
    """The function that main now calls in that one's place, whatever it is called."""
    return replace(work.nests[work.graph.ops[LAYERS.index(name)]], name=name)


def is_tuned(nest):
    """Whether it has the tile that pretend_to_tune gives, with its init split off."""
    product = reduction(nest)
    tile = [(loop.extent, loop.kind) for loop in nest.loops_around(product)[-2:]]
    return tile == [(4, "serial"), (8, "vectorized")] and not product.has_init


def same_graph(work):
    if [call.kind for call in work.graph.calls] != ["kernel"] * len(LAYERS):
        called = ", ".join(work.graph.ops)
        return f"main should still call {', '.join(LAYERS)}, but calls {called}."
    return None


def costliest_is_tuned(work):
    name = costliest(work)
    if not is_tuned(layer(work, name)):
        return f"Function {name} does the most arithmetic, but it is not the tuned version."
    return None


def only_that_one(work):
    original = start(**work.case)
    changed = [name for name in LAYERS if not unchanged(layer(work, name), original)]
    if others := [name for name in changed if name != costliest(work)]:
        return f"Function {others[0]} should be left as it was."
    return None if changed else costliest_is_tuned(work)  # doing nothing earns nothing


SPEC = Spec(
    format=1,
    kind="module",
    order=3,
    title="Replace a function in a model",
    statement="""
`replace_function(mod)` is given a Relax model with three matmuls: `"first"`, `"second"` and
`"third"`. There is time to tune only one. Find the one that does the most arithmetic, and return
the model with that function replaced by its tuned version. Leave the rest as it is.

So that no score depends on a clock, the starter's `pretend_to_tune(func)` stands in for a search.
It takes one function, and returns a Schedule. The model's sizes differ from case to case.
""",
    hints=[
        "`mod[name]` is a function, and `tvm.s_tir.analysis.estimate_tir_flops(func.body)` counts "
        "its arithmetic.",
        'A Schedule made from a single function keeps it as `sch.mod["main"]`, whatever its name.',
        '`result = mod.clone()`, then `result[name] = pretend_to_tune(mod[name]).mod["main"]`.',
    ],
    # Neither the largest input nor the largest output marks the costliest in all of these.
    cases=[{"widths": (64, 8, 16, 8)}, {"widths": (8, 16, 40, 8)}, {"widths": (80, 8, 24, 32)}],
    start=start,
    reference=lambda x, w0, w1, w2: x @ w0 @ w1 @ w2,
    requirements=[
        Requirement("The graph is unchanged", 0, same_graph),
        Requirement("The costliest function is tuned", 4, costliest_is_tuned),
        Requirement("The others are left alone", 2, only_that_one),
    ],
)
