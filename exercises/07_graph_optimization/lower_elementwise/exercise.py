from collections import Counter

from mlckit.grading import Requirement, Spec
from mlckit.grading.sketches import Sketch
from mlckit.grading.structure import used_calls

GRAPHS = {
    "a chain": [("multiply", 0, 1), ("subtract", 2, 0), ("nn.relu", 3)],
    "with a matmul": [("matmul", 0, 1), ("add", 2, 1), ("tanh", 3)],
    "with a transpose": [("permute_dims", 0, None), ("subtract", 1, 2), ("subtract", 3, 0)],
    "nothing to lower": [("matmul", 0, 1), ("tanh", 2)],
}
ELEMENTWISE = ["add", "subtract", "multiply", "nn.relu"]


def sketch(graph):
    return (
        Sketch(GRAPHS[graph])
        if graph in GRAPHS
        else Sketch.drawn(graph, [*ELEMENTWISE, "matmul", "tanh"], 6)
    )


def lowered_exactly(work):
    steps = sketch(**work.case).steps
    others = Counter(name for name, *_ in steps if name not in ELEMENTWISE)
    left = Counter(call.op for call in work.graph.calls if call.kind != "kernel")
    for name in left - others:
        used = any(call.op == name for call in used_calls(work.graph) if call.kind != "kernel")
        return f"{name} is not lowered yet." if used else f"An unused {name} is still in main."
    for name in others - left:
        return f"{name} should stay a Relax operator."
    if len(work.graph.calls) != len(steps):
        found = len(work.graph.calls)
        return f"main had {len(steps)} calls, and now has {found}. Replace each by one call."
    return None


SPEC = Spec(
    format=1,
    kind="module",
    order=3,
    title="Lower the elementwise operators",
    statement="""
`lower_elementwise(mod)` returns the model with each `add`, `subtract`, `multiply` and `nn.relu`
replaced by a call to a TensorIR function. Leave every other operator as it is, for a later pass.

Write the pass yourself: TVM's `LegalizeOps` is not allowed.

It is also tried on graphs that you have not seen.
""",
    hints=[
        'Make a table from `tvm.ir.Op.get("relax.add")` and the others to TOPI\'s functions.',
        "`self.builder_.call_te(topi.add, *call.args)` adds the function, and gives the call.",
        "The new functions are in `builder_`, so take the module from there.",
    ],
    cases=[{"graph": name} for name in GRAPHS],
    start=lambda graph: sketch(graph).module(),
    reference=lambda x, y, *, case: sketch(**case)(x, y),
    requirements=[Requirement("Exactly those four are lowered", 6, lowered_exactly)],
    forbids=["tvm.relax.transform.LegalizeOps"],
)
