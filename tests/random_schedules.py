"""Random legal schedules, for Hypothesis."""

import programs
import tvm
from hypothesis import strategies as st

import mlckit as mk
from mlckit.ir.nest import read_nest

PROGRAMS = [
    (lambda: programs.mm_relu(12, 16, 6), programs.mm_relu_reference),
    (programs.chain, programs.chain_reference),
    (programs.blur, programs.blur_reference),
    (lambda: programs.matmul(5, 8, 12), lambda a, b: a @ b),
]
PRIMITIVES = [
    *("split", "split", "fuse", "reorder", "parallel", "vectorize", "unroll", "add_unit_loop"),
    *("compute_at", "compute_at", "reverse_compute_at", "reverse_compute_at", "compute_inline"),
    *("reverse_compute_inline", "cache_read", "cache_write", "decompose_reduction", "rfactor"),
    *("sampled_split", "annotate", "blockize"),
]


def apply_one(sch, pick):
    names = [block.name for block in read_nest(sch.mod, "main").blocks]
    primitive, block = pick(PRIMITIVES), sch.get_sblock(pick(names))
    loops = list(sch.get_loops(block)) or [None]
    loop = pick(loops)
    if primitive == "split":
        sch.split(loop, [None, pick([2, 3, 4, 5])])
    elif primitive == "sampled_split":
        sch.split(loop, sch.sample_perfect_tile(loop, 2))
    elif primitive == "fuse":
        position = loops.index(loop)
        sch.fuse(*loops[position : position + 2])
    elif primitive == "reorder":
        sch.reorder(pick(loops), loop)
    elif primitive.endswith("compute_at"):
        getattr(sch, primitive)(pick(names), loop)
    elif primitive.endswith("inline"):
        getattr(sch, primitive)(block)
    elif primitive.startswith("cache"):
        getattr(sch, primitive)(block, 0, pick(["global", "local"]))
    elif primitive == "decompose_reduction":
        sch.decompose_reduction(block, loop)
    elif primitive == "rfactor":
        sch.rfactor(loop, 0)
    elif primitive == "annotate":
        sch.annotate(loop, "note", 1)
    else:
        getattr(sch, primitive)(loop)


@st.composite
def schedules(draw, attempts=14):
    """A schedule, its reference, and the module as it stood after each accepted primitive."""
    rng = draw(st.randoms(use_true_random=True))
    make, reference = rng.choice(PROGRAMS)
    sch, modules = mk.schedule(make(), seed=1), []
    for _ in range(attempts):
        trial = sch.copy()
        try:
            apply_one(trial, rng.choice)
        except (tvm.s_tir.ScheduleError, tvm.error.InternalError, TypeError, ValueError):
            continue
        sch = trial
        modules.append(sch.mod)
    return sch, reference, modules
