import numpy as np

from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="Broadcast add",
    statement="""
Write `broadcast_add(m, n)`, which returns a program over `A[m, n]`, `B[n]` and `C[m, n]`. It adds
`B` to every row of `A`, as `C = A + B` does in NumPy.

Put each statement in a block, and declare an axis for each loop. That earns points of its own.
""",
    hints=[
        "Write it in low-level NumPy first. Which element of `B` goes with `A[i, j]`?",
        'Both loops choose an element of `C`, so both axes are spatial: `T.axis.remap("SS", ...)`.',
        "The statement is `C[vi, vj] = A[vi, vj] + B[vj]`.",
    ],
    cases=[{"m": 4, "n": 4}, {"m": 3, "n": 7}, {"m": 9, "n": 2}],
    inputs=lambda m, n: [(m, n), (n,)],
    reference=np.add,
    value_points=3,
    declaration_points=1,
)
