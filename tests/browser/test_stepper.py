import subprocess
import sys
import urllib.error
import urllib.request

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

pytestmark = pytest.mark.slow

CELL = """\
import mlckit as mk
exercise = mk.exercise("bmm_relu_schedule")
sch = mk.schedule(exercise.program)
exercise.solution(sch)
mk.steps(sch)"""
HOSTILE = """\
from tvm import te
A = te.placeholder((8,), name="A")
name = "<script>hacked = 1</script><img src=x onerror='hacked = 1'>$x$"
other = mk.schedule([A, te.compute((8,), lambda i: A[i], name=name)])
other.split(other.get_loops(name)[0], [2, 4])
other.cache_read(name, 0, "local")
other"""


def write_notebook(path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        new_notebook(cells=[new_code_cell(CELL), new_code_cell(HOSTILE)], metadata=kernel), path
    )


def nbconvert(path, *options):
    subprocess.run([sys.executable, "-m", "nbconvert", "--execute", *options, path], check=True)


def drive(page, expect):
    stepper, other = (page.locator(".mk-stepper").nth(n) for n in (0, 1))
    call, count = stepper.locator(".mk-call:visible"), stepper.locator(".mk-count")
    expect(call).to_have_text("j_0, j_1 = sch.split(j, factors=[None, 8])")
    expect(stepper.locator(".mk-sentence:visible")).to_have_text(
        "j (128) became j_0 (16) × j_1 (8)."
    )
    expect(stepper.locator(".mk-before:visible .mk-gone .mk-chip")).to_have_text(["j"])
    expect(stepper.locator(".mk-after:visible .mk-new .mk-chip")).to_have_text(["j_0", "j_1"])
    colours = stepper.locator(".mk-chip:visible").evaluate_all(
        "chips => Object.fromEntries(chips.map(c => [c.textContent, "
        "getComputedStyle(c).backgroundImage]))"
    )
    assert colours["j"] == colours["j_0"] == colours["j_1"] != colours["k"]

    stepper.get_by_role("button", name="Next step").click()
    expect(count).to_have_text("Step 2 of 9")
    stepper.locator(".mk-after:visible").click()
    page.keyboard.press("ArrowRight")
    expect(call).to_have_text("sch.reorder(j_0, k_0, k_1, j_1)")
    page.keyboard.press("ArrowLeft")
    expect(count).to_have_text("Step 2 of 9")
    stepper.get_by_role("slider").fill("4")
    expect(stepper.locator(".mk-after:visible .mk-annotated")).to_contain_text("parallel")
    stepper.get_by_role("slider").press("ArrowRight")
    expect(count).to_have_text("Step 6 of 9")

    stepper.get_by_role("button", name="TVMScript diff").press("Enter")
    expect(stepper.locator("ins:visible")).to_contain_text(["T.unroll(4)"])
    expect(stepper.locator(".mk-panes:visible")).to_have_count(0)

    expect(other.locator(".mk-count")).to_have_text("Step 2 of 2")
    expect(other.locator(".mk-call:visible")).to_contain_text("<script>hacked = 1</script>")
    assert page.evaluate("window.hacked") is None


def test_in_jupyterlab(lab, page, expect):
    write_notebook(lab.folder / "live.ipynb")
    lab.open(page, "live.ipynb")
    expect(page.locator("#jp-main-statusbar")).to_contain_text("| Idle")
    for number in (0, 1):
        page.locator(".jp-Cell .cm-content").nth(number).click()
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".mk-live")).to_have_count(number + 1)
    drive(page, expect)

    background = "getComputedStyle(document.querySelector('.mk')).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    page.evaluate("document.body.dataset.jpThemeLight = 'false'")
    assert page.evaluate(background) == "rgb(23, 25, 30)"


def test_in_nbconvert_html_with_no_network(page, expect, tmp_path):
    write_notebook(tmp_path / "saved.ipynb")
    nbconvert(tmp_path / "saved.ipynb", "--to", "html")
    page.route("http*://**", lambda route: route.abort())
    page.goto((tmp_path / "saved.html").as_uri())
    drive(page, expect)
    # nbconvert's own page asks for Mermaid, and fails without it.
    assert [error for error in page.errors if "mermaid" not in str(error)] == []


def test_an_untrusted_notebook_stays_readable(lab, page, expect):
    write_notebook(lab.folder / "untrusted.ipynb")
    nbconvert(lab.folder / "untrusted.ipynb", "--to", "notebook", "--inplace")
    lab.open(page, "untrusted.ipynb")
    stepper = page.locator(".mk-stepper").first
    expect(stepper).to_contain_text("j (128) became")
    expect(page.locator(".mk-live")).to_have_count(0)
    stepper.get_by_text("3. reorder").click()
    expect(stepper.get_by_text("sch.reorder(j_0, k_0, k_1, j_1)")).to_be_visible()
    outer, inner = (stepper.locator(".mk-loop").nth(n).bounding_box()["x"] for n in (0, 1))
    assert inner > outer


def test_authentication_stays_on(lab):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{lab.url}api/contents")
    assert urllib.request.urlopen(f"{lab.url}api/contents?token={lab.token}").status == 200
