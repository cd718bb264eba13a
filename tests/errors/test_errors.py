import random
import re
from pathlib import Path

import numpy as np
import programs
import pytest
import tvm
import tvm_ffi
from helpers import Page, graded, load_file
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from random_schedules import PROGRAMS
from tvm import tirx
from tvm.script import tirx as T

import mlckit as mk
from mlckit.explanations import hooks as hints
from mlckit.explanations.errors import describe_error
from mlckit.explanations.site import reason_lines
from mlckit.ir.nest import read_nest
from mlckit.measure.playground import PRIMITIVES, Move, loop_choices

SAMPLES = Path(__file__).parents[1] / "tvm_errors"
SAYS = {
    "all_axes_reduce_then_parallel": "vr indexes O[vr], so it must be spatial | needs T.init",
    "compute_at_direction": '"act" is the consumer of "prod" | use reverse_compute_at',
    "decompose_too_deep": "t1 is loop t_1 | outermost reduction loop, t_0, or a loop above",
    "init_inside_inner_loop": 'directly in block "sum" | Move loop c outside | reduce axis',
    "loop_var_inside_block": "loop variable c | block axis vc",
    "missing_s_tir_flag": "@T.prim_func(s_tir=True)",
    "old_get_block": "get_block is now get_sblock",
    "old_import_tir": "tvm.script.tir is now tvm.script.tirx",
    "old_t_block": "T.block is now T.sblock",
    "parallel_after_decompose": "parallel(r) | Call parallel before decompose_reduction",
    "parallel_reduction": 'Loop t | "prod" | A reduction loop cannot be parallel',
    "python_max": "max(P[vr, vc], 0) | Write T.max",
    "split_too_small": "cover the extent of loop c, which is 16 | 2 × 4",
    "stale_block_name": 'is called "prod_update"',
    "stale_loop": "split consumed loop c | returned: c_0 and c_1",
    "unfilled_template": "not attempted",
}
JARGON = re.compile(r"#\d|SRef|compact dataflow|check_well_formed|Check failed")


def explained(call):
    try:
        call()
    except Exception as error:
        return mk.explain(error)
    pytest.fail("It raised nothing.")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_sample_is_explained_in_its_own_names(path):
    def run():
        sample = load_file(path)
        sample.schedule(tvm.s_tir.Schedule(sample.Module))

    text = explained(run).text
    assert len(text.splitlines()) <= 8
    assert not JARGON.search(text)
    assert [words for words in SAYS[path.stem].split(" | ") if words not in text] == []


@pytest.mark.slow
def test_every_refusal_in_the_playground_has_words_of_its_own():
    rng, causes = random.Random(0), set()
    for _ in range(60):
        sch = mk.schedule(rng.choice(PROGRAMS)[0]())
        for _ in range(25):
            nest, primitive = read_nest(sch.mod, "main"), rng.choice(list(PRIMITIVES))
            loops = [choice for _, choice in loop_choices(nest)]
            choices = {
                "loop": loops,
                "other": loops,
                "block": [block.name for block in nest.blocks],
                "factor": [[None, 4], [None, 3], [None, 0], [None, None], [2, 2]],
                "axis": ["threadIdx.x", "blockIdx.x", "vthread.x", "warp"],
                "buffer": [0, 0, 1],
                "scope": ["local", "shared", "global", "cache"],
            }
            move = Move(primitive, tuple(rng.choice(choices[f]) for f in PRIMITIVES[primitive]))
            try:
                sch = move.applied_to(sch)
            except Exception as error:
                found, tvms = mk.explain(error), reason_lines(error)[0]
                assert found.understood and not JARGON.search(found.text), (tvms, found.text)
                causes.add(re.sub(r"\d", "", tvms)[:40])
    assert len(causes) > 20


def test_the_loop_and_the_block_are_marked_in_the_nest():
    sch = mk.schedule(programs.matmul(5, 8, 12))
    found = explained(lambda: sch.vectorize(sch.get_loops("C")[2]))
    marked = [row.name for row in found.nest.rows if row.id in found.marked]
    assert (marked, Page(found._repr_html_()).text.count("◀ here")) == ([*marked[:1], "C"], 2)


def test_the_advice_for_inlining_after_a_reduction_holds():
    sch = mk.schedule(programs.mm_relu(4, 4, 4))
    assert "use reverse_compute_at" in explained(lambda: sch.compute_inline("C")).text
    assert 'producer "Y" is a reduction' in explained(lambda: sch.reverse_compute_inline("C")).text


def test_a_failed_tensorize_says_how_the_block_differs():
    tile = mk.schedule(programs.matmul(4, 4, 4)).mod["main"]
    tvm.s_tir.TensorIntrin.register("tests.tile", tile, tile, override=True)
    sch = mk.schedule(programs.matmul(8, 4, 4))
    text = explained(lambda: sch.tensorize(sch.get_loops("C")[0], "tests.tile")).text
    assert "does not match the intrinsic's description" in text
    assert "@T.prim_func" not in text


@pytest.mark.parametrize("count", [0, 1])
def test_a_sequence_of_too_few_statements(count):
    found = explained(lambda: tirx.SeqStmt([tirx.Evaluate(0)] * count))
    assert found.understood
    assert "needs two or more statements" in found.text
    assert "use that statement itself. For none, use tirx.Evaluate(0)" in found.text


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (tirx.Mul, lambda node: 0, lambda node: T.int32(0)),
        (tirx.Mul, lambda node: 0, lambda node: tirx.const(0, node.ty.dtype)),
        (tirx.Evaluate, lambda node: node.value, lambda node: tirx.Evaluate(node.value)),
    ],
)
def test_a_rule_that_returns_the_wrong_kind_of_thing(kind, wrong, right):
    i = tirx.Var("i", "int32")
    loop = tirx.For(i, 0, 4, tirx.ForKind.SERIAL, tirx.Evaluate(i * 2))
    found = explained(lambda: tvm_ffi.structural_map(loop, (kind, wrong)))
    assert found.understood
    assert "a statement for a statement" in found.text
    assert "T.int32(0) for 0, or tirx.const(0, node.ty.dtype)" in found.text
    assert isinstance(tvm_ffi.structural_map(loop, (kind, right)).body, tirx.Evaluate)


def test_a_rule_that_fails_inside_a_pass_is_explained_too():
    @tvm.transform.module_pass(opt_level=0)
    def zeroed(mod, _):
        return tvm_ffi.structural_map(mod["main"].body, (tirx.Mul, lambda node: 0))

    @tvm.transform.module_pass(opt_level=0)
    def wrapped(mod, _):
        rule = tirx.For, lambda loop: tirx.SeqStmt([loop])
        return tvm_ffi.structural_map(mod["main"].body, rule)

    module = mk.schedule(programs.matmul(2, 2, 2)).mod
    assert "cannot take its node's place" in explained(lambda: zeroed(module)).text
    assert "needs two or more statements" in explained(lambda: wrapped(module)).text


def test_an_unknown_error_is_quoted_and_not_guessed_at():
    sch = mk.schedule(programs.matmul(5, 8, 12))
    found = explained(lambda: sch.rfactor(sch.get_loops("C")[2], 9))
    assert not found.understood
    assert "factor_axis" in found.lines[1]
    assert len(found.lines) == 2


@pytest.mark.parametrize(
    ("shapes", "dtype", "words"),
    [
        ([(5, 12), (12, 8)], "float32", "takes 3 arguments, but was given 2"),
        (
            [(5, 12), (12, 8), (5, 8)],
            "float64",
            "A should be float32[5, 12], but is float64[5, 12]",
        ),
        (
            [(5, 12), (8, 12), (5, 8)],
            "float32",
            "B should be float32[12, 8], but is float32[8, 12]",
        ),
    ],
)
def test_a_call_with_the_wrong_arrays(shapes, dtype, words):
    library = tvm.compile(mk.schedule(programs.matmul(5, 8, 12)).mod, "llvm")
    arrays = [tvm.runtime.tensor(np.zeros(shape, dtype)) for shape in shapes]
    assert words in explained(lambda: library(*arrays)).text


@pytest.fixture
def run_cell():
    shell = InteractiveShell.instance()
    hints.install_in_ipython()

    def run(code):
        with capture_output() as captured:
            result = shell.run_cell(code, store_history=True)
        pages = [output.data.get("text/html", "") for output in captured.outputs]
        return result.error_in_exec, captured.stdout, "".join(pages)

    run("import tvm, mlckit as mk\nfrom tvm import te\nfrom tvm.script import tirx as T")
    yield run
    mk.explain_errors()
    InteractiveShell.clear_instance()


def test_a_notebook_shows_the_explanation_and_keeps_the_exception(run_cell):
    cell = (SAMPLES / "parallel_reduction.py").read_text() + "schedule(mk.schedule(Module))"
    error, text, page = run_cell(cell)
    assert type(error) is tvm.s_tir.ScheduleError
    assert "SBlock#0" in str(error)
    assert ("cannot be parallel" in text, len(text.strip().splitlines())) == (True, 3)
    assert "SBlock#0" in page.partition("<details")[2]
    assert "SBlock#0" in run_cell("%tb")[1]

    mk.explain_errors(False)
    assert ("SBlock#0" in (off := run_cell(cell))[1], off[2]) == (True, "")


@pytest.mark.parametrize(
    "cell",
    [
        "1 / 0",
        "old = lambda: T.block\n[].get_block()",
        "import tir",
        "te.compute((4,), lambda i: {}['mine'])",
        "mk.show(3)",
        "None.split()",
        "a, b = [1, 2, 3]",
        "1.5 ^ 2",
        "np = __import__('numpy')\nnp.ones(2) ^ 2",
        "def nothing():\n    pass\nlen(nothing())",
        "def make(n):\n    if n:\n        return te.placeholder((n,))\nmake(0).shape",
        "def make():\n    te.placeholder((4,))\nA = make()\nA = None\nA.shape",
        "A = te.placeholder((4, 4))\n(lambda row: {}['mine'])(A[0])",
        "class Mine(tvm.s_tir.Schedule):\n    pass\nMine(tvm.IRModule()).spilt",
    ],
)
def test_other_errors_are_left_alone(run_cell, cell):
    error, text, page = run_cell(cell)
    assert (error is not None, "Traceback" in text, page) == (True, True, "")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("te.create_schedule(None)", "02_tensorir"),
        ("from tvm import relay", "03_end_to_end"),
        ("import tvm.relay", "03_end_to_end"),
        ("from tvm import (\n    te,\n    tir,\n)", "tvm.tir is now tvm.tirx"),
        ("x = tvm.nd.array([1])", "tvm.nd.array is now tvm.runtime.tensor"),
        ("tvm.tir.Schedule", "tvm.tir.Schedule is now tvm.s_tir.Schedule"),
        ("tvm.target.Target('llvm --num-cores=1')", '{"kind": "llvm", "num-cores": 1}'),
        (
            "(lambda a: a.get_block('B'))(mk.schedule(mk.exercise('bmm_relu_schedule').program))",
            "get_sblock",
        ),
        (
            "@T.prim_func\ndef f():\n    T.func_attr({'tir.noalias': True})\n"
            "    B = T.alloc_buffer((4,))\n    with T.block('b'):\n        B[0] = 1.0",
            "T.sblock. | tirx.noalias | T.sblock_alloc_buffer | s_tir=True",
        ),
        (
            "X = te.placeholder((4,))\ns = te.placeholder((4,))\n"
            "first, rest = te.compute((1,), lambda i: X[0]), te.compute((4,), lambda i: s[i - 1])\n"
            "te.create_prim_func([X, te.scan(first, rest, s)])",
            "10_compute_at",
        ),
    ],
)
def test_an_old_spelling_gets_the_new_one(run_cell, cell, words):
    text = run_cell(cell)[1]
    assert [part for part in words.split(" | ") if part not in text] == []
    assert len(text.strip().splitlines()) <= 8


@pytest.mark.slow
def test_the_graders_feedback_has_the_same_words(tmp_path):
    (tmp_path / "a.py").write_text(
        "def bmm_relu_schedule(sch):\n    *_, depth = sch.get_loops('Y')\n    sch.parallel(depth)"
    )
    (exercise,) = graded(tmp_path / "a.py", "--exercises", "bmm_relu_schedule")["exercises"]
    assert "parallel(depth) was refused (depth is loop k)" in exercise["findings"][0]["message"]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("InternalError: Check failed: (a == b) is false: Two differ.", "Two differ."),
        ("[10:01:02] /project/src/a.cc:7: No good.\nStack trace:\n  0: tvm::f()", "No good."),
        ('Traceback (most recent call last):\n  File "a.cc", line 7, in f\nNo good.', "No good."),
        ("Check failed: (n > 0) is false: ", "One of TVM's own checks does not hold: n > 0"),
    ],
)
def test_an_unknown_error_is_shown_without_tvms_internals(message, shown):
    error = tvm.error.InternalError(message)
    assert (mk.explain(error).understood, describe_error(error)) == (False, shown)


def test_an_old_spelling_on_another_line_is_not_the_cause(run_cell):
    text = run_cell(
        "from tvm.script import relax as R\n"
        "later = lambda x: R.call_tir('f', (x,), out_ty=R.Tensor((4,), 'float32'))\n"
        "X, k = te.placeholder((4, 5)), te.reduce_axis((0, 5))\n"
        "S = te.compute((4,), lambda i: te.sum(X[i, k], axis=k), name='S')\n"
        "mk.schedule([X, te.compute((4,), lambda i: S[i] + 1)]).compute_inline('S')"
    )[1]
    assert ('"S" is a reduction' in text, "written for an older TVM" in text) == (True, False)


def test_a_mistake_in_a_notebooks_cell_is_quoted_with_its_fix(run_cell):
    text = run_cell(
        "%env MLCKIT_UNUSED=1\n@T.prim_func(s_tir=True)\ndef f(Ä: T.Buffer((4,))):\n"
        "    for i in range(4):\n        Ä[i] = 2 * Ä(\n            i)"
    )[1]
    assert "At line 5:  Ä[i] = 2 * Ä( i)" in text
    assert "Write:  Ä[i] = 2 * Ä[i]" in text


def test_a_missing_return_is_traced_to_an_earlier_cell(run_cell):
    run_cell("def make():\n    @T.prim_func\n    def f(A: T.Buffer((4,))):\n        A[0] = 1.0")
    run_cell("program = make()")
    text = run_cell("program.show()")[1]
    assert "program is None, because make has no `return`" in text
    assert "`return f`" in text


def test_an_indented_return_is_found_when_an_earlier_cell_has_the_same_name(run_cell):
    run_cell("@T.prim_func\ndef main(A: T.Buffer((4,))):\n    A[0] = 0.0")
    text = run_cell("@T.prim_func\ndef main(A: T.Buffer((4,))):\n    A[0] = 1.0\n    return main")[
        1
    ]
    assert "indented inside main" in text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        # The axis with no name is valid, and the mistake is elsewhere.
        ("T.axis.spatial(1, 0)\n            Sum[vi] = A[vi]", "There is no buffer Sum"),
        # A function that is named after an operator does not refer to itself.
        ("A[vi] = exp(A[vi])", "Write:  A[vi] = T.exp(A[vi])"),
        ("exp[vi] = A[vi]", "There is no buffer exp"),
    ],
)
def test_a_lookalike_is_not_blamed(run_cell, body, words):
    text = run_cell(
        "@T.prim_func(s_tir=True)\ndef exp(A: T.Buffer((4,))):\n    for i in range(4):\n"
        f"        with T.sblock('A'):\n            vi = T.axis.spatial(4, i)\n            {body}"
    )[1]
    assert words in text


def test_a_module_of_one_function_needs_no_name():
    product = mk.schedule(programs.matmul(2, 3, 4)).mod["main"]
    function = product.with_attr("global_symbol", "product")
    sch = mk.schedule(tvm.IRModule({"product": function}))
    assert len(sch.copy().get_loops("C")) == 3
    sch.parallel(sch.get_loops("C")[0])
    assert (len(mk.steps(sch)), mk.check(sch, np.matmul).ok) == (1, True)
