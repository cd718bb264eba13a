import pytest
from gpu_programs import shared_matmul
from helpers import solution_of

import mlckit as mk
from mlckit.grading.catalogue import find

pytestmark = pytest.mark.slow


def test_picking_threads_warps_and_blocks(page, expect):
    transpose = mk.schedule(mk.exercise("gpu_transpose").program)
    find("gpu_transpose").answer("wrong/no_padding.py")(transpose)
    padded = solution_of(find("gpu_transpose"), {"m": 64, "n": 96})
    page.set_content(
        "".join(mk.threads(p)._repr_html_() for p in (shared_matmul(64, 2), transpose, padded))
    )
    matmul, conflicted, mended = (page.locator(".mk-threads").nth(n) for n in range(3))
    writes_to_c = matmul.locator(".mk-buffer-box", has=page.get_by_text("C", exact=True))

    expect(matmul.locator(".mk-who")).to_have_text("Warp 0 of block (0, 0)")
    expect(writes_to_c).to_contain_text("writes 128 elements")
    matmul.get_by_label("One block").check()
    expect(writes_to_c).to_contain_text("writes 256 elements")
    matmul.get_by_label("One thread").check()
    matmul.locator(".mk-cell").nth(6).click()
    matmul.get_by_role("slider", name="Thread").press("ArrowRight")
    expect(matmul.locator(".mk-who")).to_have_text("Thread 1 of block (2, 1)")
    # C[16:18, 34:36], at 4 pixels an element.
    expect(writes_to_c.locator(".mk-writes")).to_have_attribute(
        "d", "M136 64h8v4h-8zM136 68h8v4h-8z"
    )

    expect(conflicted.locator(".mk-who")).to_have_text("Warp 0 of block (0, 0)")
    expect(conflicted).to_contain_text("reads A: 4 sectors of 32 bytes, 100% used")
    expect(conflicted).to_contain_text("reads A_shared: a 32-way bank conflict")
    expect(mended).to_contain_text("reads A_shared: no bank conflict")
    assert page.errors == []
