import numpy as np

from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="program",
    order=2,
    title="Add two vectors in TVMScript",
    statement="""
Write `vector_add(n)`, which returns a program that computes `C = A + B`. All three buffers hold `n`
float32 numbers. Write it in TVMScript, and not with Tensor Expression (`te`).

It is tried at several sizes, so use `n` and not a fixed number.

Put each statement in a block, and declare its axes. That earns points of its own.
""",
    hints=[
        "You need one loop, and one block inside it. Compare with `scale_add` in the lesson.",
        'The block starts with `with T.sblock("C"):`, then `vi = T.axis.spatial(n, i)`.',
        "Inside the block, index with the axis and not the loop: `C[vi] = A[vi] + B[vi]`.",
    ],
    cases=[{"n": 16}, {"n": 7}, {"n": 100}],
    inputs=lambda n: [(n,), (n,)],
    reference=np.add,
    value_points=3,
    declaration_points=1,
    forbids=["tvm.te.placeholder"],
)
