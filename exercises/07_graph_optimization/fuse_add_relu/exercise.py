from mlckit.grading import Requirement, Spec
from mlckit.grading.sketches import Sketch

GRAPHS = {
    "one pair": [("add", 0, 1), ("nn.relu", 2), ("multiply", 3, 0)],
    "two pairs": [("add", 0, 1), ("nn.relu", 2), ("add", 3, 0), ("nn.relu", 4), ("nn.relu", 5)],
    "a shared sum": [("add", 0, 1), ("nn.relu", 2), ("multiply", 3, 2)],
    "a step between": [("add", 0, 1), ("multiply", 0, 1), ("nn.relu", 2), ("subtract", 4, 3)],
    "an earlier user": [("add", 0, 1), ("multiply", 2, 1), ("nn.relu", 2), ("subtract", 4, 3)],
}


def sketch(graph):
    return (
        Sketch(GRAPHS[graph])
        if graph in GRAPHS
        else Sketch.drawn(graph, ["add", "add", "nn.relu", "nn.relu", "subtract"])
    )


def fused_exactly(work):
    start = sketch(**work.case)
    sums = [n for n, step in enumerate(start.steps, 2) if step[0] == "add"]
    wanted = sum([step[0] for step in start.users(n)] == ["nn.relu"] for n in sums)
    calls = [call for call in work.graph.calls if call.kind == "function"]
    fused = sum(work.model.graphs[call.op].ops == ["add", "nn.relu"] for call in calls)
    if fused != wanted:
        return f'Pairs fused in "{work.case["graph"]}": {fused}, but it should be {wanted}.'
    for call in calls:
        if not work.model.graphs[call.op].primitive:
            return f'Function {call.op} needs the attribute "Primitive", or FuseTIR will ignore it.'
    if len(work.graph.calls) > len(start.steps) - wanted:
        return "main still has calls that the fused function has made unnecessary."
    return None


SPEC = Spec(
    format=1,
    kind="module",
    order=2,
    title="Fuse add and ReLU",
    statement="""
`fuse_add_relu(mod)` returns the model with each `add` that feeds only a `nn.relu` fused with it:
the two become one call to a new Relax function, with the attribute `"Primitive"`.

If anything else uses the sum, leave the pair alone. Fusing it would compute the sum twice.

Write the pass yourself: TVM's `FuseOps` and `FuseOpsByPattern` are not allowed.

It is also tried on graphs that you have not seen.
""",
    hints=[
        "The lesson's linear and ReLU pass has the same shape. Only the pattern and the new "
        "function differ.",
        "`relax.analysis.udchain(block)` maps each variable to the variables that use it.",
        "Count the users before you start to rewrite, and look them up by `call.args[0]` before "
        "visiting it.",
    ],
    cases=[{"graph": name} for name in GRAPHS],
    start=lambda graph: sketch(graph).module(),
    reference=lambda x, y, *, case: sketch(**case)(x, y),
    requirements=[Requirement("Exactly the right pairs are fused", 8, fused_exactly)],
    forbids=["tvm.relax.transform.FuseOps", "tvm.relax.transform.FuseOpsByPattern"],
)
