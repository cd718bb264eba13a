from mlckit.grading import Spec


def reference(a, *, case):
    n, c, h, w = a.shape
    size = case["size"]
    return a.reshape(n, c, h // size, size, w // size, size).mean(axis=(3, 5))


SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="An operator with its requirements",
    statement="""
Write `pool_operator(n, c, h, w, size)`, which returns a program over the NCHW image `A[n, c, h, w]`
and `P[n, c, h / size, w / size]`. Each element of `P` is the mean of one `size × size` square of
`A`. The squares do not overlap. You may use `te.compute`, or find the compute in TOPI.

The operator must never drop a pixel in silence. If `size` is less than 1, or does not divide both
`h` and `w`, raise a `ValueError` with a message of your own. A good one gives the sizes.
""",
    hints=[
        "Test the requirements before anything else, and `size < 1` before you divide by `size`.",
        "A `te.sum` must be the whole of its compute. So sum in one stage, and divide in the next.",
        "Square `(y, x)` starts at row `y * size`. It needs two reduce axes of extent `size`.",
    ],
    cases=[
        {"n": 1, "c": 2, "h": 4, "w": 4, "size": 2},
        {"n": 2, "c": 3, "h": 6, "w": 9, "size": 3},
        {"n": 1, "c": 1, "h": 2, "w": 5, "size": 1},
    ],
    refuses=[
        {"n": 1, "c": 2, "h": 5, "w": 4, "size": 2},
        {"n": 1, "c": 2, "h": 6, "w": 7, "size": 3},
        {"n": 1, "c": 1, "h": 2, "w": 2, "size": 4},
        {"n": 1, "c": 1, "h": 4, "w": 4, "size": 0},
        {"n": 1, "c": 1, "h": 4, "w": 4, "size": -2},
    ],
    inputs=lambda n, c, h, w, size: [(n, c, h, w)],
    reference=reference,
    value_points=3,
    refusal_points=3,
)
