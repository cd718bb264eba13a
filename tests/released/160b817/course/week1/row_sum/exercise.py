from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="numpy",
    title="Row sums",
    statement="Write `row_sum(a, out)`, which puts the sum of each row of `a` in `out`.",
    hints=["`out` does not start as zeros."],
    cases=[{"m": 4, "n": 4}, {"m": 3, "n": 7}],  # the arguments of `inputs`
    inputs=lambda m, n: [(m, n)],
    reference=lambda a: a.sum(axis=1),  # students get this file, so it must not be the answer
    value_points=10,
)
