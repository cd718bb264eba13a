import numpy as np

from mlckit.grading import Requirement, Spec


def three_kernels(work):
    kinds = [call.kind for call in work.graph.calls]
    if kinds != ["kernel"] * 3:
        return f"main should make 3 calls to TensorIR functions, but makes {kinds.count('kernel')}."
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
yourself, or take them from `topi`.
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
)
