import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import operations, used_calls


def three_kernels(work):
    calls = used_calls(work.graph)
    if left := [call.op for call in calls if call.kind != "kernel"]:
        return f"{left[0]} is not a TensorIR function. Make that step with emit_te."
    steps = [call for call in calls if operations(work.lowered(call.op))]  # a copy is no step
    if len(steps) != 3:
        return (
            "The result should come from 3 TensorIR calls that calculate, "
            f"but comes from {len(steps)}."
        )
    return None


SPEC = Spec(
    format=1,
    kind="program",
    model=True,
    order=1,
    title="Build a model with emit_te",
    statement="""
`residual_block(m, n)` builds a model with `BlockBuilder`. It takes `x[m, n]` and `w[n, n]`, and
returns `x + relu(x @ w)`.

Make each of the three steps a TensorIR function, with `emit_te`. Write the Tensor Expressions
yourself, or take them from `topi`. `LegalizeOps` and TVMScript are not allowed.
""",
    hints=[
        "`builder.emit_te(f, a, b)` calls `f` on placeholders shaped like `a` and `b`.",
        "TOPI has `topi.matmul`, `topi.nn.relu` and `topi.add`. `x` is used twice.",
    ],
    cases=[{"m": 4, "n": 4}, {"m": 3, "n": 6}],
    inputs=lambda m, n: [(m, n), (n, n)],
    reference=lambda x, w: x + np.maximum(x @ w, 0),
    value_points=4,
    requirements=[Requirement("Three TensorIR functions", 2, three_kernels)],
    forbids=["tvm.relax.transform.LegalizeOps", "tvm.script.parser"],
)
