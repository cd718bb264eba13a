import numpy as np
from tvm import te

from mlckit.grading import Spec
from mlckit.grading.budgets import at_most, threads_a_block

WIDTH = 9


def start(n):
    X = te.placeholder((n + WIDTH - 1,), name="X")
    r = te.reduce_axis((0, WIDTH), name="r")
    return te.create_prim_func([X, te.compute((n,), lambda i: te.sum(X[i + r], axis=r), name="S")])


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=2,
    title="Window sum through shared memory",
    statement="""
Block `"S"` computes `S[i] = X[i] + X[i + 1] + ... + X[i + 8]`, with loops `i` and `r`. Schedule it
in blocks of 128 threads, so that:

- each block reads its part of `X` from global memory once, with its threads sharing that work;
- each sum is kept in local memory, and stored once.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_window_sum").program)
gpu_window_sum(sch)
mk.threads(sch)
```
""",
    hints=[
        "There are two caches: `cache_read` into shared memory, and `cache_write` into local.",
        "Attach both to the thread loop, with `compute_at` and `reverse_compute_at`.",
        'Split the fetch\'s own loop by 128, and bind its inner part to `"threadIdx.x"` too.',
    ],
    cases=[{"n": 1024}, {"n": 700}],
    start=start,
    reference=lambda x: np.lib.stride_tricks.sliding_window_view(x, WIDTH).sum(axis=1),
    value_points=1,
    requirements=[
        threads_a_block(128, points=1),
        at_most(
            "global_loads",
            lambda n: -(-n // 128) * (128 + WIDTH - 1),
            "Each block loads its inputs once",
            points=3,
            advice="Fetch X into shared memory, with the block's threads sharing the work.",
        ),
        at_most(
            "global_stores",
            lambda n: n,
            "Each sum is stored once",
            points=1,
            advice="Keep the running sum in local memory, with cache_write.",
        ),
    ],
)
