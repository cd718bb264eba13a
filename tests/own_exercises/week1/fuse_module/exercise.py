from tvm import te

from mlckit.grading import Requirement, Spec


def start(n):
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + A[i], name="B")
    return [A, te.compute((n,), lambda i: B[i] + 1, name="C")]


def one_block(work):
    return None if len(work.nest.blocks) == 1 else "There is still more than one block."


SPEC = Spec(
    format=1,
    kind="module",
    title="Fuse a module",
    statement="Return the module with its two blocks fused. <b>Not bold.</b>",
    hints=["Inline `B`."],
    cases=[{"n": 5}, {"n": 8}],
    start=start,
    reference=lambda a: 2 * a + 1,
    value_points=1,
    requirements=[Requirement("One block", 3, one_block)],
)
