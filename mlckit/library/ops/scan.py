"""A running sum that can be scheduled.

TOPI's is one opaque block with its loops already decided. Here each line is a block, with the
dependent loop inside, so that the loops around it are free to be split and bound.
"""

from typing import Any

from tvm import te, tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder


def running_sum(a: Any, axis: int) -> Any:
    shape = [int(size) for size in a.shape]
    length = shape[axis]
    # A vector gets a loop of one turn, so that there is always a loop to bind.
    others = shape[:axis] + shape[axis + 1 :] or [1]

    def body(inputs: Any, outputs: Any) -> Any:
        (source,), (sums,) = inputs, outputs
        with IRBuilder() as builder, T.grid(*others) as grid, T.sblock("line"):
            loops = [grid] if len(others) == 1 else list(grid)
            line = [T.axis.spatial(size, loop) for size, loop in zip(others, loops, strict=True)]
            for n, (loop, var) in enumerate(zip(loops, line, strict=True)):
                IRBuilder.name(f"i{n}", loop)
                IRBuilder.name(f"v_i{n}", var)

            def at(t: Any) -> tuple[Any, ...]:
                return (*line[:axis], t, *line[axis : len(shape) - 1])

            T.reads(source[at(slice(0, length))])
            T.writes(sums[at(slice(0, length))])
            T.buffer_store(sums, source[at(0)], list(at(0)))
            with T.serial(0, length - 1) as t:
                IRBuilder.name("t", t)
                T.buffer_store(sums, sums[at(t)] + source[at(t + 1)], list(at(t + 1)))
        return builder.get()

    # Left to itself, te.extern gives each buffer an unknown offset.
    given, made = (tirx.decl_buffer(a.shape, str(a.dtype), name) for name in (a.name, "C"))
    return te.extern([a.shape], [a], body, name="C", in_buffers=[given], out_buffers=[made])
