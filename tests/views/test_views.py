import re

import numpy as np
import programs
import pytest
import tvm
from helpers import Page
from tvm import te
from tvm.script import tirx as T

import mlckit as mk

HOSTILE = "<script>alert(1)</script><img src=x>"


def test_the_listing_shows_extents_kinds_axes_and_scopes():
    sch = mk.schedule(programs.matmul(4, 6, 8))
    i, j, _ = sch.get_loops("C")
    sch.bind(i, "blockIdx.x")
    sch.unroll(j)
    sch.compute_at(sch.cache_read("C", 0, "shared"), i)
    expected = """\
function main
A: float32[4, 8]  # input, global
B: float32[8, 6]  # input, global
C: float32[4, 6]  # output, global
A_shared: float32[4, 8]  # scratch, shared
for i in range(4):  # blockIdx.x
  for ax0 in range(8):
    block "A_shared":
      v0 = i  # spatial 4
      v1 = ax0  # spatial 8
      A_shared[v0, v1] = A[v0, v1]
  for j in range(6):  # unrolled
    for k in range(8):
      block "C":
        v_i = i  # spatial 4
        v_j = j  # spatial 6
        v_k = k  # reduce 8
        init: C[v_i, v_j] = 0.0
        C[v_i, v_j] = C[v_i, v_j] + A_shared[v_i, v_k] * B[v_k, v_j]"""
    assert repr(mk.show(sch)) == expected
    text = Page(mk.show(sch)._repr_html_()).text
    assert all(words in text for words in ("blockIdx.x", "unrolled", "reduce 8", "shared"))


def test_control_flow_and_symbolic_sizes_are_shown():
    @T.prim_func(s_tir=True)
    def main(a: T.handle, scale: T.float32):
        n = T.int32()
        A = T.match_buffer(a, (n,))
        for i in T.serial(1, n):
            if A[i] > 0 and not i % 2 == 0:  # noqa: SIM201
                A[i] = (A[i] - (A[0] - 1)) * scale
            else:
                while A[i] < 0:
                    A[i] = T.exp(A[i])

    text = repr(mk.show(main))
    assert "A: float32[n]" in text
    assert "  if A[i] > 0.0 and not i % 2 == 0:\n    A[i] = (A[i] - (A[0] - 1.0)) * scale\n" in text
    assert "  else:\n    while A[i] < 0.0:\n      A[i] = T.exp(A[i])" in text


def test_a_hostile_name_stays_text_in_every_view():
    program = programs.elementwise(lambda A, i, j: A[i, j + 1], name=HOSTILE)
    sch = mk.schedule(program)
    sch.cache_write(HOSTILE, 0, "local")
    sch.annotate(sch.get_loops(HOSTILE)[0], HOSTILE, HOSTILE)
    harmless = programs.elementwise(lambda A, i, j: A[i, j], name=HOSTILE)
    views = {
        mk.show(program): 0,
        mk.steps(sch): 1,  # the stepper's own script
        sch: 1,
        mk.check(program, np.negative): 0,
        mk.check(harmless, np.negative): 0,
        mk.build(harmless): 0,
    }
    for view, scripts in views.items():
        page = Page(view._repr_html_())
        assert (page.tags.count("script"), page.tags.count("img")) == (scripts, 0)
        assert HOSTILE in page.text
    page = Page(mk.bench({HOSTILE + "$\\frac": harmless}, repeats=1)._repr_html_())
    assert (page.tags.count("script"), page.tags.count("img")) == (0, 1)  # the chart


def test_marks_have_words_as_well_as_colours():
    text = Page(mk.steps(programs.tile(mk.schedule(programs.mm_relu())))._repr_html_()).text
    assert all(mark in text for mark in ("+ new", "− gone", "↕ moved", "* annotated", "~ changed"))


def test_a_schedule_opens_at_its_newest_step_and_steps_at_the_first():
    sch = programs.tile(mk.schedule(programs.mm_relu()))
    opened = r"<details[^>]* open>\s*<summary>(.*?)<"
    assert re.findall(opened, sch._repr_html_()) == ["6. decompose_reduction"]
    assert re.findall(opened, mk.steps(sch)._repr_html_()) == ["1. split"]


def test_views_are_stable_and_need_no_network():
    first, second = (programs.tile(mk.schedule(programs.mm_relu())) for _ in range(2))
    assert (first._repr_html_(), repr(first)) == (second._repr_html_(), repr(second))
    assert not re.search(r"https?:|url\(|@import", first._repr_html_())


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.ones(3), "got ndarray"),
        (programs.mm_relu, "Call it first"),
        (te.placeholder((3,)), "List every tensor"),
        (tvm.IRModule(), "no TensorIR function"),
    ],
)
def test_what_is_no_program_is_named(value, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mk.show(value)
