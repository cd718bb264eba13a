from mlckit.grading import Requirement, Spec


def reads_single_elements(work):
    if work.array_operations:
        return (
            f"np.{work.array_operations[0]} does the looping here.\n"
            "Write out the loops, and read one number at a time, as in a[i, j]."
        )
    if work.element_reads < work.case["m"] * work.case["n"]:
        return (
            "The inputs are not read element by element.\n"
            "Write out the loops, and read one number at a time, as in a[i, j]."
        )
    return None


SPEC = Spec(
    format=1,
    kind="numpy",
    order=1,
    title="A matrix times a vector, in low-level NumPy",
    statement="""
Write `loop_matvec(a, x, out)`, which fills `out` with `a @ x`. The shapes are `a[m, n]`, `x[n]` and
`out[m]`.

Use the low-level style of the lesson: explicit loops, one number at a time, and no array
operations such as `@`, `np.dot` or `np.sum`. As in a compiled kernel, `out` arrives holding
garbage.
""",
    hints=[
        "`out[i]` is the sum, over `j`, of `a[i, j] * x[j]`. That takes two loops.",
        "`m, n = a.shape` gives the two extents.",
        "Set `out[i] = 0` inside the loop over `i`, just before the loop over `j` adds to it.",
    ],
    cases=[{"m": 4, "n": 4}, {"m": 3, "n": 7}, {"m": 6, "n": 2}],
    inputs=lambda m, n: [(m, n), (n,)],
    reference=lambda a, x: a @ x,
    value_points=6,
    requirements=[Requirement("One element at a time", 0, reads_single_elements)],
    forbids=["numpy.sum", "numpy.dot", "numpy.einsum"],
)
