"""Lazy and unusual answers to the fast matmul."""

from dataclasses import replace

import pytest
from cpu_answers import Answers, check_marks
from other_answers import tile
from tvm import te
from tvm.script import tirx as T

import mlckit as mk

answer = Answers()


@answer("fast_matmul", how="packed beforehand")
@answer("fast_matmul", how="a row in registers")
@answer("fast_matmul", ["packed"], "same long rows", how="only reshaped")
@answer("fast_matmul", ["packed"], "side by side", how="transposed")
@answer("fast_matmul", ["Whole vectors"], "plain loop", how="a choice in each lane")
def panels(m, n, k, how):
    A, B, r = te.placeholder((m, k)), te.placeholder((k, n)), te.reduce_axis((0, k))
    count = (n + 15) // 16
    order = {"only reshaped": (1, 0, 2), "transposed": (0, 2, 1)}.get(how, (0, 1, 2))

    def laid_out(*at):
        return tuple(at[axis] for axis in order)

    def copied(*at):
        p, step, c = laid_out(*at)  # each order is its own inverse
        return te.if_then_else(16 * p + c < n, B[step, 16 * p + c], 0.0)

    def element(p, i, c):
        term = A[i, r] * P[laid_out(p, r, c)]
        guarded = te.if_then_else(16 * p + c < n, term, 0.0)
        return te.sum(guarded if how == "a choice in each lane" else term, r)

    P = te.compute(laid_out(count, k, 16), copied, "P")
    sums = te.compute((count, m, 16), element, "sums")
    sch = mk.schedule([A, B, te.compute((m, n), lambda i, j: sums[j // 16, i, j % 16])])
    panel, i, column, step = sch.get_loops("sums")
    _, row = sch.split(i, [None, 4])
    sch.reorder(step, row, column)
    if how == "a row in registers":
        sch.compute_at(sch.cache_read("sums", 1, "local"), step)
    sch.parallel(panel)
    sch.vectorize(column)
    return sch


@answer("fast_matmul", ["packed"], "copied again", at="each step")
@answer("fast_matmul", at="each panel")
def the_edge_apart(m, n, k, at):
    sch = mk.schedule(mk.ops.matmul(m, n, k))
    if n < 256:
        return sch
    strip, panel, row, column = tile(sch, "C", 4, 16)
    step = sch.get_loops("C")[-1]
    sch.reorder(panel, strip, step, row, column)
    sch.compute_at(sch.cache_read("C", 1, "global"), step if at == "each step" else panel)
    sch.vectorize(column)
    sch.parallel(panel)
    sch.annotate(panel, "pragma_loop_partition_hint", 1)
    return sch


@answer("fast_matmul", ["tile"], "no tile")
def the_tile_outside_k(m, n, k):
    sch = mk.schedule(mk.ops.matmul(m, n, k))
    if n < 256:
        return sch
    width = 16 if n % 16 == 0 else 7
    strip, panel, _, column = tile(sch, "C", 4, width)
    sch.reorder(panel, strip)
    sch.reorder(sch.get_loops("C")[-1], column)
    sch.compute_at(sch.cache_read("C", 1, "global"), panel)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), strip)
    sch.parallel(panel)
    sch.vectorize(column)
    return sch


@answer("fast_matmul", ["Axes"], "declares no axis")
def without_blocks(m, n, k):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((m, k)), B: T.Buffer((k, n)), C: T.Buffer((m, n))):
        for p in T.parallel((n + 7) // 8):
            panel = T.alloc_buffer((k, 8))
            sums = T.alloc_buffer((2, 8))
            for r, c in T.grid(k, 8):
                panel[r, c] = B[r, T.min(8 * p + c, n - 1)]
            for strip in range((m + 1) // 2):
                for i, c in T.grid(2, 8):
                    sums[i, c] = 0.0
                for r, i in T.grid(k, 2):
                    for c in T.vectorized(8):
                        sums[i, c] += A[T.min(2 * strip + i, m - 1), r] * panel[r, c]
                for i, c in T.grid(2, 8):
                    if 2 * strip + i < m and 8 * p + c < n:
                        C[2 * strip + i, 8 * p + c] = sums[i, c]

    return main


@pytest.mark.slow
@pytest.mark.parametrize("entry", answer)
def test_an_answer_loses_only_what_it_misses(entry):
    check_marks(*entry)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "registers", "threads"), [(4, 16, 1), (4, 32, 8), (16, 32, 64)])
def test_the_solution_passes_on_other_processors(monkeypatch, lanes, registers, threads):
    cpu = replace(mk.processor(), vector_bytes=4 * lanes, registers=registers, threads=threads)
    monkeypatch.setattr(mk, "processor", lambda: cpu)
    check_marks("fast_matmul", mk.exercise("fast_matmul").solution, (), "")
