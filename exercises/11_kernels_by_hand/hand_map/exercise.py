from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, uneven_work
from mlckit.grading.budgets import IN_TIRX


def a_thread_an_element(work):
    n = work.case["n"]
    return (
        idle_threads(work, "output", n)
        or other_launch(work, blocks=1, threads=n)
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=1,
    title="A thread for each element",
    statement="""
Write a kernel that computes `Y[i] = 2 * X[i] + 1`. Launch one block of `n` threads, and let each
thread do one element. `n` is at most 1,024.

Every answer in this chapter is a TIRx kernel: a plain `@T.prim_func`, without `s_tir=True`. The
function around it takes the sizes, which are plain Python numbers. To see who touches what, run
`mk.threads(hand_map(64))` in a new cell. That works for the other exercises too.
""",
    hints=[
        "`t = T.thread_id([n])` launches `n` threads in the block, and gives each its own `t`.",
        "You need no loop. Every thread runs the same line, so write it for the element `t`.",
    ],
    cases=[{"n": 32}, {"n": 100}],
    inputs=lambda n: [(n,)],
    reference=lambda x: 2 * x + 1,
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("One block, with a thread for each element", 1, a_thread_an_element),
    ],
)
