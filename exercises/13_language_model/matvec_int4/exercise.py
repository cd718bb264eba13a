import numpy as np

from mlckit.grading import Spec
from mlckit.grading.catalogue import find


def inputs(n, k, *, rng):
    w = rng.integers(0, 256, (n // 16, k // 2, 16), "uint8")
    scales = rng.uniform(-0.1, 0.1, (n // 16, k // 32, 16)).astype("float16")
    return [(1, k), w, scales]


def reference(x, w, s):
    w = np.stack([w % 16, w // 16], axis=2).astype("int8") - 8
    sums = np.einsum("gj,bgjc->bgc", x.reshape(-1, 32), w.reshape(len(w), -1, 32, 16))
    return (sums * s).sum(axis=1).reshape(1, -1)


SPEC = Spec(
    format=1,
    kind="program",
    order=7,
    title="A product with weights of 4 bits",
    statement="""
Write `matvec_int4(n, k)`. It is `matvec_int8` with two weights in each byte, so `W` is
`uint8[n / 16, k / 2, 16]`. The same three rules hold: for the sums, for scratch buffers, and for
the loops.

`W[b, p, c]` holds column `2 * p` in its low four bits, and column `2 * p + 1` in its high four.
Each is stored plus 8, so take 8 away to get a weight from −8 to 7. A scale still covers 32 columns,
which is 16 bytes.

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        'Start from your `matvec_int8`. With `byte = W[b, p, c].astype("int32")`, the halves are '
        "`byte & 15` and `byte >> 4`.",
        "Take 8 from each half after you have split the byte, and not before.",
        "Sum over the bytes `p`, with two products a step. Their scale is `S[b, p // 16, c]`.",
    ],
    cases=[{"n": 144, "k": 64}, {"n": 48, "k": 160}],
    inputs=inputs,
    reference=reference,
    value_points=3,
    requirements=find("matvec_int8").spec.requirements,
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
