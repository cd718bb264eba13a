"""The CPU schedule for a matmul."""

from mlckit.ir.recording import Schedule
from mlckit.library.recipes import stages
from mlckit.library.recipes.cpu import register_tiles


def matmul(sch: Schedule) -> None:
    op = stages.contraction(sch, "SSR", "global")
    i, j, _ = sch.get_loops(op.core)
    register_tiles(sch, op, [], i, j)
