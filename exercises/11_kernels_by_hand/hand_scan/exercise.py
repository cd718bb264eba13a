from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, too_many_steps
from mlckit.grading.budgets import IN_TIRX, at_most, requests_at_most, shared_at_most

DOUBLE = "Double the gap at each step, so that a few steps are enough."
FEW_REQUESTS = requests_at_most(lambda n: n - 1, "Few read requests", points=0, advice=DOUBLE)
ONE_ROW = shared_at_most(
    lambda n: 4 * n,
    "One row",
    points=0,
    advice="Keep one row. A thread can hold what it has read in a variable.",
)
NO_GLOBAL_ROW = at_most(
    "global_stores",
    lambda n: n,
    "No second row",
    points=0,
    advice="Keep the partial sums in shared memory, and store only the results.",
)


def a_thread_an_element(work):
    n = work.case["n"]
    return other_launch(work, blocks=1, threads=n) or idle_threads(work, "output", n)


def in_few_steps(work):
    levels = (work.case["n"] - 1).bit_length()
    return FEW_REQUESTS.test(work) or too_many_steps(work, 3 * levels, DOUBLE)


def in_place(work):
    return ONE_ROW.test(work) or NO_GLOBAL_ROW.test(work)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=9,
    title="A prefix sum in place",
    statement="""
`Y[i]` is the sum of `X[0]` to `X[i]`, both included. Use one block of `n` threads, with a thread
for each element.

The lesson's prefix sum took turns between two rows of shared memory. Here there is room for only
one row, of `n` floats, and only the `n` results go to global memory. Double the gap at each step,
as before. Warps should make fewer than `n` read requests in all, and the additions should take at
most `3 * log2(n)` steps, one after another.
""",
    hints=[
        "At each step, thread `t` adds the element `gap` places to its left, if there is "
        "one. `gap` is `1 << step`.",
        "With one row, `S[t] = S[t] + S[t - gap]` is a race: the thread to the left is "
        "changing the element that you read.",
        "Split the step in two. Read into a variable, and wait. Then add it to `S[t]`, and "
        "wait again. Keep both barriers outside the `if`.",
    ],
    cases=[{"n": 128}, {"n": 200}],
    inputs=lambda n: [(n,)],
    reference=lambda x: x.cumsum(),
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("One block, with a thread for each element", 1, a_thread_an_element),
        Requirement("Few steps, and fewer than n read requests", 2, in_few_steps),
        Requirement("The sums take one row of shared memory", 2, in_place),
    ],
)
