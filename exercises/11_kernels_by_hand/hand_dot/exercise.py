from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import executed, idle_threads, other_launch, too_many_steps
from mlckit.grading.budgets import IN_TIRX, once_each, requests_at_most

TREE = "Add as a tree, so that many threads add at once."
FEW_REQUESTS = requests_at_most(lambda n: n // 2, "Few read requests", points=0, advice=TREE)


def a_thread_a_product(work):
    n = work.case["n"]
    return other_launch(work, blocks=1, threads=n) or idle_threads(work, "input", n)


def as_a_tree(work):
    if executed(work, "cuda.cta_reduce"):
        return "T.cuda.cta_sum adds the products for you.\nWrite the tree yourself."
    levels = work.case["n"].bit_length() - 1
    return FEW_REQUESTS.test(work) or too_many_steps(work, 3 * levels, TREE)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=6,
    title="A dot product",
    statement="""
Put the sum of `A[i] * B[i]` in `Out[0]`. Use one block of `n` threads, with a thread for each
product. `n` is a power of two, from 64 to 1,024.

One thread could add up all the products, but it would read memory `n` times while the others wait.
Add them as a tree of your own, without `T.cuda.cta_sum`, and store the result once. There are two
budgets:

- `n / 2` read requests, where a request is one warp's read of global or shared memory;
- `3 * log2(n)` steps of arithmetic, one after another. Additions that threads make at once are one
  step, but atomics on one element are a step each.
""",
    hints=[
        "Each thread puts its own product in shared memory. Then the block waits.",
        "In each of the `steps` steps, the first `half` threads add the element `half` "
        "places further on to their own. `half` is `n >> (step + 1)`.",
        "End each step with a barrier, outside the `if`. After the last step, thread 0 "
        "stores `S[0]`.",
    ],
    cases=[{"n": 64}, {"n": 256}],
    inputs=lambda n: [(n,), (n,)],
    reference=lambda a, b: (a * b).sum(keepdims=True),
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("One block, with a thread for each product", 1, a_thread_a_product),
        Requirement("A tree, within both budgets", 2, as_a_tree),
        once_each(
            "output",
            "The result is stored once",
            points=1,
            advice="Finish the sum in shared memory, and let one thread store it.",
        ),
    ],
)
