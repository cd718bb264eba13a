import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import mostly, products

X, W = 0, 1  # positions among the parameters
GROUP = 32  # columns that share a scale


def inputs(n, k, *, rng):
    w = rng.integers(-127, 128, (n // 16, k, 16), "int8")
    scales = rng.uniform(-0.1, 0.1, (n // 16, k // 32, 16)).astype("float16")
    return [(1, k), w, scales]


def reference(x, w, s):
    sums = np.einsum("gj,bgjc->bgc", x.reshape(-1, 32), w.reshape(len(w), -1, 32, 16))
    return (sums * s).sum(axis=1).reshape(1, -1)


def sums_in_float32(work):
    for dtype in work.lowered().sum_dtypes:
        if dtype not in ("float32", "float64"):
            return f"A sum is kept in {dtype}. Convert each term to float32 before you add it."
    return None


def never_stored(work):
    n, k = work.case["n"], work.case["k"]
    for buffer in work.lowered().scratch:
        if buffer.size > GROUP * n:
            return (
                f"At n={n}, k={k}, {buffer.name} holds {buffer.size:,} values at once, which is "
                f"more than {GROUP} columns of the matrix.\nConvert each weight where it is used."
            )
    return None


def threads_and_vectors(work):
    stores = products(work.lowered(), X, W)
    has_many_tiles = work.case["n"] > 128  # a thread may take several tiles at once
    if has_many_tiles and not mostly(stores, lambda store: store.in_parallel):
        return "The products of X and the weights are in no parallel loop of 2 or more iterations."
    if mostly(stores, lambda store: store.on_vectors):
        return None
    if any(loop.kind == "vectorized" for store in stores for loop in store.loops):
        return "TVM makes the vectorized loop a plain loop again, as when a guard tests each lane."
    return "The products of X and the weights are in no vectorized loop."


SPEC = Spec(
    format=1,
    kind="program",
    order=6,
    title="A product with weights of 8 bits",
    statement="""
Write `matvec_int8(n, k)`, which returns a program or a schedule over `X[1, k]`, `W`, `S` and
`Y[1, n]`. It computes `Y = X @ M.T`, for a matrix `M[n, k]` that is stored in tiles of 16 rows:

```text
M[16 * b + c, j] = W[b, j, c] * S[b, j // 32, c]
```

`W` is `int8[n / 16, k, 16]`, and `S` is `float16[n / 16, k / 32, 16]`.

- Keep every sum in float32, and never in a narrower type.
- Never store `M`, since reading few bytes is the whole point. No scratch buffer may hold more than
  `32 * n` values at once.
- Multiply `X` by the weights inside a parallel loop and a vectorized one.

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        "Compute `tiles[n // 16, 16]` first, with one `te.sum`, and let `Y` copy from that.",
        'Convert both `W[b, j, c]` and its scale with `.astype("float32")` before you multiply.',
        "In `mk.schedule([X, W, S, Y])`, reorder the loops of the sum to `b, j, c`. "
        "Make `b` parallel, and vectorize `c`.",
    ],
    cases=[{"n": 144, "k": 64}, {"n": 48, "k": 160}],
    inputs=inputs,
    reference=reference,
    value_points=3,
    requirements=[
        Requirement("The sums are kept in float32", 1, sums_in_float32),
        Requirement("The matrix is never stored", 2, never_stored),
        Requirement("The products use threads and vectors", 2, threads_and_vectors),
    ],
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
