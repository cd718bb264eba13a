from functools import reduce

import numpy as np
from tvm import relax

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import reduction


def start(m, widths):
    """x[m, widths[0]], times one matrix after another."""
    shapes = zip([m, *widths], widths, strict=False)
    params = [relax.Var(f"x{n}", relax.TensorType(s, "float32")) for n, s in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(reduce(relax.op.matmul, params))
        builder.emit_func_output(result)
    return builder.get()


def lowered(work):
    if [call.kind for call in work.graph.calls] != ["kernel"] * (len(work.case["widths"]) - 1):
        return (
            "Each matmul should have become one call of a TensorIR function.\n"
            "Return the module that LegalizeOps gives."
        )
    return None


def wanted(m, n):
    return "vectors" if n % 8 == 0 else "rows" if m >= 16 else "plain loops"


def found(nest):
    """Which of the three has the loops that are around this product."""
    product = reduction(nest)
    marked = [loop for loop in nest.loops_around(product) if loop.kind != "serial"]
    rows, columns = (nest.loops_of(axis) for axis in nest.axes(product)[:2])
    if not marked:
        return "plain loops"
    if marked == rows and rows[0].kind == "parallel":
        return "rows"
    if marked == columns[-1:] and (marked[0].kind, marked[0].extent) == ("vectorized", 8):
        return "vectors"
    return "a schedule that is not the starter's"


def gets(implementation, title):
    def test(work):
        m, widths = work.case["m"], work.case["widths"]
        for call, k, n in zip(work.graph.calls, widths, widths[1:], strict=False):
            got = found(work.nests[call.op])
            if wanted(m, n) == implementation != got:
                return (
                    f"The product of [{m}, {k}] and [{k}, {n}] got {got}, "
                    f"but should get {implementation}.\n"
                    f"Look at strategy.choose(({m}, {k}), ({k}, {n})) to see why."
                )
        return None

    return Requirement(title, 2, test)


SPEC = Spec(
    format=1,
    kind="module",
    order=3,
    title="A strategy for matmul",
    statement="""
`matmul_strategy(mod)` gets a Relax model made of matmuls. The starter has two schedules. Add them
to the strategy, each with `topi.nn.matmul` as its compute, and return the model after
`LegalizeOps`. A product of `[m, k]` and `[k, n]` must get:

1. `vectors`, whenever `n` is a multiple of 8;
2. otherwise `rows`, if `m` is at least 16;
3. otherwise TVM's own plain loops.
""",
    hints=[
        "A condition gets the shape of each input: "
        '`strategy.add("rows", topi.nn.matmul, rows, when=lambda a, b: a[0] >= 16)`.',
        "Where both conditions hold, the higher `priority` wins, and the default is 10. "
        "The third case needs no implementation.",
        'The pass is `relax.transform.LegalizeOps({"relax.matmul": strategy.legalizer()})`.',
    ],
    cases=[
        {"m": 16, "widths": (8, 24, 12)},
        {"m": 15, "widths": (5, 8, 4)},
        {"m": 21, "widths": (6, 16, 5)},
    ],
    start=start,
    reference=lambda x, v, w: np.matmul(x @ v, w),
    value_points=1,
    requirements=[
        Requirement("Every matmul is lowered", 0, lowered),
        gets("vectors", "Vectors wherever they divide the row"),
        gets("rows", "Parallel rows for the other tall products"),
        gets("plain loops", "TVM's own for the rest"),
    ],
)
