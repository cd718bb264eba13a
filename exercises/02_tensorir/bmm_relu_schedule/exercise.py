import numpy as np
from tvm.script import tirx as T

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import extents, loops_over, reduction, shared_loops, writers

BATCH, J, K = 0, 2, 3  # positions among a block's axes


def start():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((16, 128, 128), "float32"),
        B: T.Buffer((16, 128, 128), "float32"),
        C: T.Buffer((16, 128, 128), "float32"),
    ):
        T.func_attr({"tirx.noalias": True})
        Y = T.sblock_alloc_buffer((16, 128, 128), "float32")
        for n, i, j, k in T.grid(16, 128, 128, 128):
            with T.sblock("Y"):
                vn, vi, vj, vk = T.axis.remap("SSSR", [n, i, j, k])
                with T.init():
                    Y[vn, vi, vj] = T.float32(0)
                Y[vn, vi, vj] = Y[vn, vi, vj] + A[vn, vi, vk] * B[vn, vk, vj]
        for n, i, j in T.grid(16, 128, 128):
            with T.sblock("C"):
                vn, vi, vj = T.axis.remap("SSS", [n, i, j])
                C[vn, vi, vj] = T.max(Y[vn, vi, vj], T.float32(0))

    return main


def product_loops(work, axis):
    return loops_over(work.nest, reduction(work.nest), axis)


def batch_parallel(work):
    if not any(loop.kind == "parallel" for loop in product_loops(work, BATCH)):
        return "The batch loop is not parallel yet."
    return None


def split_by(axis, name, factor):
    def test(work):
        sizes = extents(product_loops(work, axis))
        if len(sizes) < 2:
            return f"Loop {name} is not split yet."
        if sizes[-1] != factor:
            return f"The inner part of {name} has {sizes[-1]} iterations, but should have {factor}."
        return None

    return test


def relu_at_outer_j(work):
    shared = shared_loops(work.nest, reduction(work.nest), writers(work.nest, "C")[-1])
    outer_j = product_loops(work, J)[:-1]
    if not shared:
        return "Block C still has a loop nest of its own. It belongs under the outer part of j."
    if not outer_j or shared[-1] != outer_j[-1]:
        return f"Block C is computed at loop {shared[-1].name}, not at the outer part of j."
    if any(loop in shared for loop in product_loops(work, K)):
        return "Block C runs inside the loop over k, before its sums are finished."
    return None


def relu_vectorized(work):
    if loops_over(work.nest, writers(work.nest, "C")[-1], J)[-1].kind != "vectorized":
        return "Block C's loop over j is not vectorized yet."
    return None


def inner_k_unrolled(work):
    loops = product_loops(work, K)
    if len(loops) < 2 or loops[-1].kind != "unrolled":
        return "The inner part of k is not unrolled yet."
    return None


def init_split_off(work):
    for block in work.nest.blocks:
        if block.has_init:
            return f"The init is still inside block {block.name}."
    return None


def init_vectorized(work):
    init = writers(work.nest, reduction(work.nest).writes[0])[0]
    inner_j = loops_over(work.nest, init, J)[-1]
    complaint = "The init does not have a vectorized loop over j yet."
    if init_split_off(work):
        return complaint
    if inner_j.kind == "vectorized":
        return None
    if inner_j in product_loops(work, J):
        return (
            f"{complaint} It shares loop {inner_j.name} with the update.\n"
            "Before decompose_reduction, use reorder to move the inner part of j inside k."
        )
    return complaint


SPEC = Spec(
    format=1,
    kind="schedule",
    order=4,
    title="Schedule the batched matmul",
    statement="""
`bmm_relu_schedule(sch)` is given a schedule of `bmm_relu` at 16 × 128 × 128, with the blocks `"Y"`
and `"C"`. Transform it in place, so that:

- the batch loop is parallel;
- `j` is split by 8, and `C` is computed at the outer part of `j`, outside `k`, and vectorized;
- `k` is split by 4, and its inner part is unrolled;
- the init is split off, and vectorized.

The loops' names do not matter. Here is a nest that does all this, and in a good order:

```text
for n in range(16):                  # parallel
  for i in range(128):
    for j_0 in range(16):
      for j_1_init in range(8):      # vectorized
        block "Y_init"
      for k_0 in range(32):
        for k_1 in range(4):         # unrolled
          for j_1 in range(8):
            block "Y_update"
      for ax0 in range(8):           # vectorized
        block "C"
```

Each requirement earns its own points. To watch your steps, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("bmm_relu_schedule").program)
bmm_relu_schedule(sch)
mk.steps(sch)
```
""",
    hints=[
        "First split `j` and `k`, then `reorder`. Annotate them afterwards.",
        '`sch.reverse_compute_at("C", j_0)` moves `C`. Its new loop is `sch.get_loops("C")[-1]`.',
        "TVM refuses `parallel` once the init is split off, so call `decompose_reduction` late.",
        '`init = sch.decompose_reduction("Y", k_0)`, then vectorize `sch.get_loops(init)[-1]`.',
    ],
    start=start,
    reference=lambda a, b: np.maximum(a @ b, 0),
    requirements=[
        Requirement("The batch loop is parallel", 2, batch_parallel),
        Requirement("j is split by 8", 1, split_by(J, "j", 8)),
        Requirement("C is computed at the outer j", 2, relu_at_outer_j),
        Requirement("C is vectorized", 1, relu_vectorized),
        Requirement("k is split by 4", 1, split_by(K, "k", 4)),
        Requirement("The inner k is unrolled", 1, inner_k_unrolled),
        Requirement("The init is split off", 1, init_split_off),
        Requirement("The init is vectorized", 1, init_vectorized),
    ],
)
