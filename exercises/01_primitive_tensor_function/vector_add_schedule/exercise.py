import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import loops_over


def start(n):
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    return te.create_prim_func([A, B, te.compute((n,), lambda i: A[i] + B[i], name="C")])


def loops(work):
    add = next(block for block in work.nest.innermost_blocks if len(block.reads) == 2)
    return loops_over(work.nest, add, axis=0)


def split_by_16(work):
    if len(loops(work)) < 2:
        return "The loop is not split yet."
    if loops(work)[-1].extent != 16:
        return f"The inner loop has {loops(work)[-1].extent} iterations, but should have 16."
    if loops(work)[-1].depth < loops(work)[0].depth:
        return "The part with 16 iterations should be inside the other."
    return None


def inner_vectorized(work):
    if len(loops(work)) < 2:
        return "The loop is not split yet."
    if loops(work)[-1].kind != "vectorized":
        return "The inner loop is not vectorized yet."
    return None


def outer_parallel(work):
    if len(loops(work)) < 2:
        return "The loop is not split yet."
    if loops(work)[0].kind != "parallel":
        return "The outer loop is not parallel yet."
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    order=3,
    title="A first schedule",
    statement="""
`vector_add_schedule(sch)` is given a schedule of a vector add, with one block, `"C"`. Transform it
in place:

1. Split the loop, so that the inner part has 16 iterations.
2. Vectorize the inner part.
3. Make the outer part parallel.

It is tried at more than one length. To watch your steps, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("vector_add_schedule").program)
vector_add_schedule(sch)
mk.steps(sch)
```
""",
    hints=[
        "The three primitives are `sch.split`, `sch.vectorize` and `sch.parallel`.",
        "In `factors=[None, 16]`, the `None` asks TVM to work out the outer extent.",
        "`outer, inner = sch.split(i, factors=[None, 16])` gives the two loops to use next.",
    ],
    cases=[{"n": 1024}, {"n": 4000}],
    start=start,
    reference=np.add,
    requirements=[
        Requirement("The inner loop has 16 iterations", 2, split_by_16),
        Requirement("The inner loop is vectorized", 2, inner_vectorized),
        Requirement("The outer loop is parallel", 2, outer_parallel),
    ],
)
