import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, other_patch, too_many_steps
from mlckit.grading.budgets import IN_TIRX, once_each


def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def rows(m, n, *, rng):
    """Far from 0 and from each other, with outliers: only the maximum is safe to take off."""
    x = rng.normal(np.resize([100, -300, 400], (m, 1)), 2, (m, n))
    x[np.arange(m), rng.integers(3, n // 2, size=m)] -= 200
    # After the first two, each row has its largest value where a reduction may miss it.
    for row, column in zip(x[2:], np.resize([n - 1, 0, n // 2 + 1], m), strict=False):
        row[column] += 150
    return [x.astype("float32")]


def a_block_a_row(work):
    m, n = work.case["m"], work.case["n"]
    return (
        other_launch(work, blocks=m, threads=n)
        or other_patch(work, (1, n))
        or idle_threads(work, "input", m * n)
        or idle_threads(work, "output", m * n)
    )


def reduced_together(work):
    advice = "Make each reduction a tree, or call T.cuda.cta_max and T.cuda.cta_sum."
    return too_many_steps(work, work.case["n"] - 1, advice)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=15,
    title="Softmax in one kernel",
    statement="""
`Y[i, j]` is `exp(X[i, j])`, divided by the sum of those over row `i`. Give each row a block of `n`
threads, with a thread for each element. `n` is a power of two, from 32 to 1,024.

The inputs are in the hundreds, where `T.exp` overflows. Subtract the row's largest value first,
which does not change the result. So there are two reductions, and every thread needs the result of
both. The threads share each reduction, so that the arithmetic takes fewer than `n` steps, one after
another. Read each element of `X` once, and store each of `Y` once.
""",
    hints=[
        "Keep `X[i, t]` in a variable. Find the row's largest value, take `T.exp` of the "
        "difference, find the row's sum, and divide.",
        "With `S = T.alloc_shared((n // 32,))`, `T.cuda.cta_max(x, n // 32, S.ptr_to([0]))` "
        "gives the block's largest `x` to every thread. `T.cuda.cta_sum` is called in the "
        "same way. Your own trees will do too.",
        "If both reductions use the same shared buffer, put a barrier between them. A slow "
        "thread may still be reading the first result.",
    ],
    cases=[{"m": 6, "n": 128}, {"m": 5, "n": 256}],
    inputs=rows,
    reference=softmax,
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("A block for each row, and a thread for each element", 1, a_block_a_row),
        Requirement("The threads share both reductions", 1, reduced_together),
        once_each(
            "input",
            "Each element of X is read once",
            points=1,
            advice="Keep a thread's element in a variable.",
        ),
        once_each(
            "output",
            "Each element of Y is stored once",
            points=1,
            advice="Keep the exponential in a variable until you have the sum.",
        ),
    ],
)
