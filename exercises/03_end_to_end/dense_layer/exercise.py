import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import operations, products, used_calls


def calls_both(work):
    calls = used_calls(work.graph)
    if [call.kind for call in calls] == ["kernel", "kernel"]:
        linear, relu = (work.lowered(call.op) for call in calls)
        if products(linear, 0, 1) and "Max" in operations(relu) - operations(linear):
            return None
    return "The result should come from the two TensorIR functions, linear and then relu, alone."


def in_dataflow(work):
    if not all(call.in_dataflow for call in work.graph.calls):
        return "The calls should be inside `with R.dataflow():`."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    model=True,
    order=1,
    title="A layer",
    statement="""
`dense_layer(m, k, n)` returns a module. Its two TensorIR functions are written already. Write
`main`, which takes `x[m, k]`, `w[k, n]` and `b[n]`, and returns `relu(x @ w + b)`.

Call the two functions with `R.call_tir`, inside a dataflow block.
""",
    hints=[
        "Each call needs the function, a tuple of its inputs, and the type of its output.",
        "A tuple of one input needs its comma: `(y,)`. What leaves the block goes in `R.output`.",
        '`y = R.call_tir(Layer.linear, (x, w, b), out_ty=R.Tensor((m, n), "float32"))`',
    ],
    cases=[{"m": 4, "k": 4, "n": 4}, {"m": 2, "k": 7, "n": 5}],
    inputs=lambda m, k, n: [(m, k), (k, n), (n,)],
    reference=lambda x, w, b: np.maximum(x @ w + b, 0),
    value_points=4,
    requirements=[
        Requirement("Calls linear, then relu", 0, calls_both),
        Requirement("Inside a dataflow block", 2, in_dataflow),
    ],
)
