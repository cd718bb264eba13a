"""The controls, driven through their widgets. tests/browser drives them in JupyterLab."""

import programs
import pytest
import tvm
from gpu_programs import spread
from helpers import Page
from tvm import te

import mlckit as mk
from mlckit.notebook.moves import PRIMITIVES


def play(ground, primitive, **choices):
    ground.primitive.value = primitive
    for name, choice in choices.items():
        control = ground.fields[name]
        if name == "factor":
            control.value = choice
        else:
            labels = [
                option[0] if isinstance(option, tuple) else option for option in control.options
            ]
            control.label = next(label for label in labels if choice in (label, label.split()[0]))
    ground.apply()
    return Page(ground.message.value).text.strip()


def test_every_primitive_and_the_python_that_repeats_them():
    ground = mk.playground(programs.mm_relu())
    moves = [
        ("split", {"loop": "j", "factor": 4}),
        ("reorder", {"loop": "k", "other": "j_1"}),
        ("reverse_compute_at", {"block": "C", "loop": "j_0"}),
        ("cache_read", {"block": "Y", "buffer": "B", "scope": "local"}),
        ("compute_at", {"block": "B_local", "loop": "k"}),
        ("cache_read", {"block": "Y", "buffer": "A"}),
        ("compute_inline", {"block": "A_local"}),
        ("cache_write", {"block": "C", "buffer": "C"}),
        ("reverse_compute_inline", {"block": "C_local"}),
        ("fuse", {"loop": "i", "other": "j_0"}),
        ("parallel", {"loop": "i_j_0_fused"}),
        ("vectorize", {"loop": "j_1"}),
        ("unroll", {"loop": "k"}),
        ("decompose_reduction", {"block": "Y", "loop": "k"}),
    ]
    for primitive, choices in moves:
        assert play(ground, primitive, **choices) == "", primitive
    assert {primitive for primitive, _ in moves} | {"bind"} == set(PRIMITIVES)
    assert Page(ground.picture.value).text == Page(mk.steps(ground.sch)[-1]._repr_html_()).text

    names, sch = {}, mk.schedule(programs.mm_relu())
    exec(ground.code, names)
    names["schedule"](sch)
    tvm.ir.assert_structural_equal(sch.mod, ground.sch.mod)
    ground.check()
    assert "Passed" in Page(ground.message.value).text
    ground.time()
    assert "Time for one call" in Page(ground.message.value).text


def test_an_illegal_move_changes_nothing_and_undo_and_redo_work():
    ground = mk.playground(programs.mm_relu())
    play(ground, "unroll", loop="j")
    code, picture = ground.code, ground.picture.value
    assert "data parallel" in play(ground, "parallel", loop="k")
    assert (ground.code, ground.picture.value, len(mk.steps(ground.sch))) == (code, picture, 1)
    ground.undo()
    assert len(mk.steps(ground.sch)) == 0
    ground.redo()
    assert (ground.code, ground.picture.value) == (code, picture)
    ground.undo()
    play(ground, "parallel", loop="i")
    ground.redo()
    assert [step.primitive for step in mk.steps(ground.sch)] == ["parallel"]


def test_check_uses_the_start_and_follows_a_binding_to_the_gpu():
    ground = mk.playground(programs.mm_relu())
    play(ground, "vectorize", loop="j")
    play(ground, "reverse_compute_at", block="C", loop="j")
    ground.check()
    assert "wrong-result" in Page(ground.message.value).text

    ground = mk.playground(programs.matmul())
    play(ground, "bind", loop="j", axis="threadIdx.x")
    ground.check()
    assert "Passed" in ground.message.value and "ran on cpu" not in ground.message.value


def test_loops_inside_an_outer_block_and_a_named_function():
    sch = mk.schedule(
        tvm.IRModule({"f": te.create_prim_func(programs.matmul()), "g": programs.mm_relu()}),
        func="g",
    )
    sch.blockize(sch.get_loops("C")[1])
    ground = mk.playground(sch)
    assert play(ground, "unroll", loop="j (16) around C") == ""
    assert "j (16) will be written out" in ground.code and "work_on('g')" in ground.code
    assert len(mk.steps(sch)) == 1


def tiled(rows=2, columns=4):
    sch = mk.schedule(programs.matmul())
    i, j, _ = sch.get_loops("C")
    sch.split(i, [None, rows])
    sch.split(j, [None, columns])
    return sch


def test_explore_follows_its_sliders_and_sweeps():
    explorer = mk.explore(tiled, rows=[2, 8], columns=[4, "<b>"])
    explorer.sliders["rows"].label = "8"
    assert "for i_1 in range(8)" in Page(explorer.picture.value).text
    explorer.sliders["columns"].label = "<b>"
    assert "columns=<b> fails" in Page(explorer.picture.value).text
    results = explorer.sweep().results
    assert {choice: value is not None for choice, value in results.items()} == {
        **{(2, 4): True, (8, 4): True, (2, "<b>"): False, (8, "<b>"): False}
    }
    assert explorer.progress.value == explorer.progress.max == 4
    assert "rows and columns" in Page(explorer._repr_html_()).text


def test_explore_on_a_gpu_program():
    explorer = mk.explore(
        lambda threads: spread(programs.chain(), threads), threads=[8, 2048]
    ).sweep()
    assert [value is None for value in explorer.results.values()] == [False, True]


@pytest.mark.parametrize("choices", [{}, {"rows": 4}, {"rows": []}, {"rows": range(10**9)}])
def test_explore_refuses_unusable_choices(choices):
    with pytest.raises((TypeError, ValueError), match="values"):
        mk.explore(tiled, **choices)
