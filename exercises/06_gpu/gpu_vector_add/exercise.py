import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads
from mlckit.grading.budgets import AUTO_SCHEDULERS, side_by_side, threads_a_block
from mlckit.grading.structure import writers


def start(n):
    A, B = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    return te.create_prim_func([A, B, te.compute((n,), lambda i: A[i] + B[i], name="C")])


def one_element_each(work):
    n, launch = work.case["n"], work.launches[-1]
    blocks, threads = np.prod(launch.grid), np.prod(launch.block)
    if blocks * threads < n:
        needed = -(-n // threads)
        return f"{n:,} elements need {needed} blocks of {threads}, but the grid has {blocks}."
    for loop in work.nest.loops_around(writers(work.nest, "C")[-1]):
        if loop.extent != 1 and not (loop.thread or "").startswith(("blockIdx", "threadIdx")):
            return f"Each thread runs all {loop.extent} iterations of loop {loop.name}."
    if threads >= 32 and (complaint := side_by_side(points=0).test(work)):
        return complaint  # a smaller block loses the mark for its size instead
    return idle_threads(work, "input", n)


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=1,
    title="Vector add with a ragged tail",
    statement="""
`gpu_vector_add(sch)` is given a vector add with one block, `"C"`. Give each element its own thread,
in blocks of 128 threads. The length is not always a multiple of 128.

Write the schedule yourself: dlight and MetaSchedule are not allowed.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_vector_add").program)
gpu_vector_add(sch)
mk.threads(sch)
```
""",
    hints=[
        "Split the loop in two. One part counts blocks, "
        "and the other counts the threads in a block.",
        "With `factors=[None, 128]`, TVM rounds up, and guards the threads past the end.",
        'Bind the outer loop to `"blockIdx.x"`, and the inner one to `"threadIdx.x"`.',
    ],
    cases=[{"n": 1000}, {"n": 4096}, {"n": 129}],
    start=start,
    reference=np.add,
    value_points=2,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        threads_a_block(128, points=1),
        Requirement("One thread an element", 1, one_element_each),
    ],
)
