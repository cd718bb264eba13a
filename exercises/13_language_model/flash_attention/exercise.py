import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import products, writers

Q, K = 0, 1  # positions among the parameters
LONG = 3001  # keys, in the case with two heads


def inputs(tokens, heads, kv_heads, dim, *, rng):
    n = tokens if heads == kv_heads else tokens + 2 * heads + 1
    if heads == 2:
        n = max(n, LONG)
    q = rng.standard_normal((tokens, heads, dim), "float32")
    k, v = rng.standard_normal((2, n, kv_heads, dim), "float32")
    # All of a head's scores are near 100, or near -120, where a plain exp fails.
    k[:, :, 0], q[:, :, 0] = 10, np.resize([0, 10, -12], heads) * dim**0.5
    # In some heads, every third key scores far below the others.
    k[:, :, 1], q[:, 1::3, 1] = np.resize([-4, 0, 0], (n, 1)), 100 * dim**0.5
    # In the long cache, one key scores so far above the others that exp fails in float64 too.
    if n == LONG:
        k[n // 2, :, 1] = 10
        v[-1] *= n  # so that one key among so many still shows if it is masked
    return [q, k, v]


def reference(q, k, v):
    (tokens, heads, dim), n = q.shape, len(k)
    k, v = (np.repeat(cache, heads // cache.shape[1], axis=1) for cache in (k, v))
    scores = np.einsum("thd,jhd->htj", q, k) / dim**0.5
    scores = np.where(np.tri(tokens, n, n - tokens), scores, -np.inf)
    e = np.exp(scores - scores.max(axis=2, keepdims=True))
    return np.einsum("htj,jhd->thd", e / e.sum(axis=2, keepdims=True), v)


def any_length(work):
    keys = work.nest.buffers[K]
    if isinstance(keys.shape[0], int):
        return f"{keys.name} is declared with {keys.shape[0]} keys. Make that size symbolic."
    return None


def keeps_no_scores(work):
    advice = "Use each score as soon as it is known."
    growing = {buffer.name for buffer in work.lowered().scratch if buffer.grows}
    for buffer in (each for each in work.nest.buffers if each.role == "scratch"):
        is_symbolic = any(isinstance(size, str) for size in buffer.shape)
        # Only lowering shows how much of a block's buffer is left after compute_at.
        if buffer.name in growing or (is_symbolic and not writers(work.nest, buffer.name)):
            return f"{buffer.name} grows with the keys. {advice}"
        # A smaller buffer of all the scores overflows in the long case.
        if work.case["heads"] == 2 and not is_symbolic and np.prod(buffer.shape) >= LONG:
            return f"{buffer.name} has room for a score for each of {LONG:,} keys. {advice}"
    return None


def one_pass(work):
    case = work.case
    if case["heads"] != 2:  # in a short cache, most of a tile of keys may be masked
        return None
    multiplied = sum(store.runs for store in products(work.lowered(), Q, K))
    passes = multiplied / (case["tokens"] * case["heads"] * LONG * case["dim"])
    if passes >= 1.9:
        return (
            f"Each score is computed about {passes:.0f} times.\n"
            "Compute it once, and rescale both sums whenever the largest score rises."
        )
    return None


SPEC = Spec(
    format=1,
    kind="program",
    order=5,
    title="A prompt's attention, with an online softmax",
    statement="""
Write `flash_attention(tokens, heads, kv_heads, dim)`. It is `decode_attention` for the last
`tokens` of the `n` tokens at once, so `Q` and `O` are `[tokens, heads, dim]`. A token sees its own
key and the earlier ones. Query `t` is token number `n - tokens + t`.

`n` is symbolic, and has no upper limit. Keep no buffer that grows with `n`, or that has a place for
every key. Go through the keys once, with the largest score so far, the sum of the exponentials so
far, and the weighted sum of the values so far. The starter has a place for each, and one for the
score of the key at hand.

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        "Query `t` sees `n - tokens + t + 1` keys. A loop of that length needs no mask.",
        "When the largest score rises from `top` to `new_top`, both sums are too large. "
        "Multiply them by `T.exp(top[0] - new_top)`.",
        'Start `top[0]` at `T.min_value("float32")`, not 0. Divide by `total[0]` at the end.',
    ],
    cases=[
        {"tokens": 4, "heads": 6, "kv_heads": 2, "dim": 16},
        {"tokens": 7, "heads": 3, "kv_heads": 3, "dim": 6},
        {"tokens": 2, "heads": 2, "kv_heads": 1, "dim": 4},
    ],
    inputs=inputs,
    reference=reference,
    value_points=3,
    requirements=[
        Requirement("The number of keys is symbolic", 0, any_length),
        Requirement("No buffer grows with the keys", 2, keeps_no_scores),
        Requirement("One pass over the keys", 2, one_pass),
    ],
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
