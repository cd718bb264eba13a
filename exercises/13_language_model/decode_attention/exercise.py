import numpy as np

from mlckit.grading import Requirement, Spec

LONG = 3001  # keys, in the case with two heads


def inputs(heads, kv_heads, dim, *, rng):
    n = LONG if heads == 2 else 4 * heads + 1
    q = rng.standard_normal((1, heads, dim), "float32")
    k, v = rng.standard_normal((2, n, kv_heads, dim), "float32")
    # All of a head's scores are near 100, or near -120, where a plain exp fails.
    k[:, :, 0], q[:, :, 0] = 10, np.resize([0, 10, -12], heads) * dim**0.5
    # In some heads, every third key scores far below the others.
    k[:, :, 1], q[:, 1::3, 1] = np.resize([-4, 0, 0], (n, 1)), 100 * dim**0.5
    # In the long cache, one key scores so far above the others that exp fails in float64 too.
    if n == LONG:
        k[n // 2, :, 1] = 10
    return [q, k, v]


def reference(q, k, v):
    _, heads, dim = q.shape
    k, v = (np.repeat(cache, heads // cache.shape[1], axis=1) for cache in (k, v))
    scores = np.einsum("thd,jhd->htj", q, k) / dim**0.5
    e = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("htj,jhd->thd", e / e.sum(axis=2, keepdims=True), v)


def any_length(work):
    keys = work.nest.buffers[1]
    if isinstance(keys.shape[0], int):
        return f"{keys.name} is declared with {keys.shape[0]} keys. Make that size symbolic."
    for buffer in (each for each in work.nest.buffers if each.role == "scratch"):
        is_fixed = all(isinstance(size, int) for size in buffer.shape)
        # A smaller buffer of all the scores overflows in the long case.
        if work.case["heads"] == 2 and is_fixed and np.prod(buffer.shape) >= LONG:
            return f"{buffer.name} has a fixed shape, {buffer.shape}, which the cache may outgrow."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    order=4,
    title="One token attends to the cache",
    statement="""
Write `decode_attention(heads, kv_heads, dim)`, which returns a program over `Q[1, heads, dim]`,
`K[n, kv_heads, dim]`, `V[n, kv_heads, dim]` and `O[1, heads, dim]`. The cache grows with each
token, so `n` is symbolic, and has no upper limit.

For each head, a key's score is its dot product with the query, over `sqrt(dim)`. `O` is the sum of
the values, each weighted by the softmax of the scores. Neighbouring heads share a head of the
cache: with 6 over 2, heads 0, 1 and 2 use the first. Scores can be large.

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        "Head `h` reads head `h // (heads // kv_heads)` of `K` and of `V`.",
        "Make `scores[heads, n]` first. Then comes your `stable_softmax`, and then one more sum.",
        "`te.reduce_axis((0, n))` works with a symbolic `n`. For the root, use `dim**0.5`.",
    ],
    cases=[
        {"heads": 6, "kv_heads": 2, "dim": 16},
        {"heads": 3, "kv_heads": 3, "dim": 6},
        {"heads": 1, "kv_heads": 1, "dim": 4},
        {"heads": 2, "kv_heads": 1, "dim": 4},
    ],
    inputs=inputs,
    reference=reference,
    value_points=4,
    requirements=[Requirement("The cache may have any length", 2, any_length)],
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
