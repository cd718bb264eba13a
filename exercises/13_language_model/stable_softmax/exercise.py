import numpy as np

from mlckit.grading import Spec


def inputs(rows, columns, *, rng):
    # Even in float64, exp overflows in one row, and is 0 in the next.
    shifts = np.resize([1000, -1000, 0], (rows, 1))
    x = 3 * rng.standard_normal((rows, columns)) + shifts
    x[2::3, ::3] -= 3000  # so that a row's first, least or mean is no stand-in for its largest
    for row in range(3, rows):  # nor is any other one column
        x[row, row % columns] += 3000
    return [x.astype("float32")]


def reference(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


SPEC = Spec(
    format=1,
    kind="program",
    order=3,
    title="A softmax that cannot overflow",
    statement="""
Write `stable_softmax(rows, columns)`, which returns a program over `X[rows, columns]` and
`Y[rows, columns]`. Each row of `Y` is `exp` of that row of `X`, divided by its sum.

Some rows are near 1000, some are near −1000, and some have values that are thousands apart. In
float32, `exp` is infinite above 89, and 0 below −104.

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        "Taking the same number from a whole row does not change its softmax. Which is safe?",
        "Use four stages: each row's largest, the exponentials, their sum, and the division.",
        "`te.max(X[r, k], axis=k)` finds the largest. It must be the whole of its compute.",
    ],
    cases=[{"rows": 3, "columns": 64}, {"rows": 5, "columns": 7}],
    inputs=inputs,
    reference=reference,
    value_points=4,
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
