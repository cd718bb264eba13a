"""The animation, the richer stepper, the playground and explore, in real JupyterLab."""

import re
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

pytestmark = pytest.mark.slow

SETUP = """\
import mlckit as mk
from tvm import te
A, B = te.placeholder((4, 3), name="A"), te.placeholder((3, 8), name="B")
r = te.reduce_axis((0, 3), name="k")
program = [A, B, te.compute((4, 8), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")]
def tiled(width):
    sch = mk.schedule(program)
    i, j, k = sch.get_loops("C")
    sch.vectorize(sch.split(j, [None, width])[1])
    return sch
"""
STILL = ["mk.accesses(program)", "mk.accesses(tiled(4))", 'mk.steps(tiled(4), show="all")']


def write(path, *cells):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        new_notebook(cells=list(map(new_code_cell, [SETUP, *cells])), metadata=kernel), path
    )


def run_all(lab, page, expect, name):
    lab.open(page, name)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("| Idle")
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.locator(".lm-MenuBar").get_by_text("Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def drive(page, expect):
    plain, vector = (page.locator(".mk-film").nth(n) for n in (0, 1))
    count, grids = plain.locator(".mk-count"), plain.locator(".mk-grids")
    expect(count).to_have_text("Step 1 of 128")
    expect(plain.locator(".mk-running")).to_contain_text("init:")
    plain.get_by_role("slider").press("ArrowRight")
    plain.get_by_role("button", name="Step forward").press("Enter")
    expect(plain.locator(".mk-value")).to_have_text(["= 0", "= 0", "= 1"])
    expect(grids).to_contain_text("reads [1, 0]")

    plain.get_by_label("Step by").press("ArrowDown")  # loop i
    plain.get_by_role("button", name="Step forward").press("Space")
    expect(count).to_have_text("Step 33 of 128")
    expect(grids.locator(".mk-label")).to_contain_text(["touches 3", "touches 24", "touches 8"])
    plain.locator(".mk-loop").nth(1).hover()
    expect(grids.locator(".mk-label")).to_contain_text(["touches 3", "touches 3", "touches 1"])
    plain.get_by_role("button", name="Play").click()
    expect(count).to_have_text("Step 128 of 128")
    plain.get_by_label("Step by").select_option("statement")
    plain.get_by_label("Show").select_option("cache")
    expect(grids.locator(".mk-label")).to_contain_text(["so far: 1", "so far: 2", "so far: 2"])

    expect(vector.locator(".mk-count")).to_have_text("Step 1 of 32")
    expect(vector.locator(".mk-grids")).to_contain_text("writes 4 elements")
    expect(vector.locator(".mk-value").nth(2)).to_have_text("= 0…3")

    stepper = page.locator(".mk-stepper")
    stepper.get_by_role("button", name="Python").press("Enter")
    stepper.get_by_role("slider").press("End")
    expect(stepper.locator(".mk-after pre:visible")).to_contain_text("# vectorized")


def test_still_views_live_and_after_reopening(lab, page, expect):
    write(lab.folder / "still.ipynb", *STILL)
    run_all(lab, page, expect, "still.ipynb")
    drive(page, expect)
    assert page.errors == []
    page.locator(".jp-Cell .cm-content").last.click()
    with page.expect_response(
        lambda r: "contents/still.ipynb" in r.url and r.request.method == "PUT"
    ):
        page.keyboard.press("Control+s")
    lab.open(page, "still.ipynb")
    drive(page, expect)


def test_still_views_exported_and_untrusted(lab, page, expect):
    path = lab.folder / "exported.ipynb"
    write(path, *STILL, 'mk.accesses(program).save("one.html");')
    for options in (["--execute", "--to", "notebook", "--inplace"], ["--to", "html"]):
        subprocess.run([sys.executable, "-m", "nbconvert", *options, path], check=True)
    lab.open(page, "exported.ipynb")
    expect(page.locator(".mk").first).to_contain_text("A model, not a measurement")
    expect(page.locator(".mk-loop").first).to_be_visible()
    expect(page.locator(".mk-live")).to_have_count(0)

    page.route("http*://**", lambda route: route.abort())
    page.goto(path.with_suffix(".html").as_uri())
    drive(page, expect)
    page.goto((lab.folder / "one.html").as_uri())
    expect(page.locator(".mk-count")).to_have_text("Step 1 of 128")


def test_the_playground_and_explore(lab, page, expect):
    write(
        lab.folder / "controls.ipynb",
        "mk.playground(program)",
        "mk.explore(tiled, width=[2, 4, 8])",
    )
    run_all(lab, page, expect, "controls.ipynb")
    ground, explorer = (page.locator(".jp-Cell").nth(n).locator(".jp-OutputArea") for n in (1, 2))
    expect(explorer).to_contain_text("width=2")

    ground.get_by_label("Loop", exact=True).press("ArrowDown")
    ground.get_by_label("Factor").fill("4")
    ground.get_by_label("Factor").press("Tab")
    page.keyboard.press("Enter")  # Apply is next
    expect(ground).to_contain_text("j (8) became j_0 (2) × j_1 (4).")
    ground.get_by_label("Primitive").select_option("parallel")
    ground.get_by_label("Loop", exact=True).select_option("k (3) around C")
    ground.get_by_role("button", name="Apply").click()
    expect(ground.get_by_role("alert")).to_contain_text("parallel was refused")
    ground.get_by_role("button", name="Undo").press("Enter")
    expect(ground).not_to_contain_text("j_0 (2) ×")
    ground.get_by_role("button", name="Redo").press("Enter")
    expect(ground.get_by_label("Python")).to_have_value(
        re.compile(r"get_loops\('C'\)\[1\], \[None, 4\]")
    )
    ground.get_by_role("button", name="Check").press("Enter")
    expect(ground).to_contain_text("Passed")

    explorer.get_by_role("slider").press("ArrowRight")
    expect(explorer).to_contain_text("width=4")
    explorer.get_by_role("button", name="Sweep").press("Enter")
    expect(explorer.get_by_role("img", name="A sweep over width")).to_be_visible()
    assert page.errors == []


def test_an_error_is_explained_with_the_full_message_a_click_away(lab, page, expect, tmp_path):
    cell = 'sch = mk.schedule(program)\ni, j, k = sch.get_loops("C")\nsch.parallel(k)'
    write(lab.folder / "error.ipynb", cell)
    run_all(lab, page, expect, "error.ipynb")
    output = page.locator(".jp-Cell").nth(1)
    expect(output).to_contain_text("A reduction loop cannot be parallel")
    expect(output.locator(".mk-here")).to_have_count(2)
    full = output.get_by_text("The IR with diagnostic")
    expect(full).to_be_hidden()
    output.screenshot(path=tmp_path / "error.png")
    output.get_by_text("TVM's full message").click()
    expect(full).to_be_visible()


def test_a_call_in_a_graph_opens_into_its_loops(lab, page, expect, tmp_path):
    model = 'model = mk.exercise("schedule_in_model").program\nmk.show(model)'
    passes = "from tvm.relax import transform as t\n"
    passes += "mk.passes(model, t.AnnotateTIROpPattern(), t.FuseOps(), t.FuseTIR())"
    write(lab.folder / "graph.ipynb", model, passes)
    run_all(lab, page, expect, "graph.ipynb")
    graph = page.locator(".mk-model")
    loops = graph.locator('[data-function="scores"] .mk-nest')
    expect(graph.get_by_role("button", name="Open scores")).to_be_visible()
    expect(loops).to_be_hidden()
    graph.get_by_role("button", name="Open scores").press("Enter")
    expect(loops).to_contain_text("range(10)")
    expect(loops).to_be_visible()
    graph.screenshot(path=tmp_path / "model.png")
    page.get_by_role("button", name="Next step").click()
    expect(page.locator(".mk-step[open] .mk-box-new")).to_contain_text("fused_hidden_relu")
    assert page.errors == []
