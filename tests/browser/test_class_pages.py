"""The class page and the feedback pages, on a phone and on a laptop."""

import big_class
import pytest

from mlckit.classroom.results import feedback, pages

pytestmark = pytest.mark.slow
# The text that is off the screen, beyond its own box, or squeezed to a few letters a line.
UNREADABLE = """() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
  for (let text; (text = texts.nextNode()); ) {
    const owner = text.parentElement, range = new Range();
    if (!text.data.trim() || !owner.checkVisibility()) continue;
    if (owner.closest("svg, .mk-map, .mk-dense th")) continue; // pictures, and upright names
    range.selectNode(text);
    const box = range.getBoundingClientRect(), lines = range.getClientRects().length;
    const room = owner.closest("td, .mk-histogram > div, .mk, body").getBoundingClientRect();
    const isOutside = box.left < room.left - 1 || box.right > Math.min(room.right + 1, innerWidth);
    if (isOutside || (lines > 2 && text.length / lines < 8)) found.push(text.data);
  }
  for (const part of document.querySelectorAll("html, .mk, .mk div"))
    if (part.scrollWidth > part.clientWidth + 1) found.push(`scrolls: ${part.className}`);
  return found.slice(0, 5);
}"""


def class_page(exercises):
    results = big_class.results(exercises)
    links = [f"feedback/{n}.html" for n in range(len(results))]
    return results, pages.overview(results, links, 1, [f"{results[0].file} is unknown."], ())


def unreadable(page, html, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.set_content(html)
    return page.evaluate(UNREADABLE)


@pytest.mark.parametrize("exercises", [3, 12, 37, 65])
def test_the_class_page_reads_on_a_phone_and_on_a_laptop(page, exercises):
    results, html = class_page(exercises)
    assert unreadable(page, html, 390) == []
    assert unreadable(page, html, 1265) == []  # 1280, less a scroll bar
    marks = page.locator(".mk-roll tbody").first.locator("[data-id]")
    assert len(set(marks.evaluate_all("(cells) => cells.map((cell) => cell.offsetTop)"))) == 1
    for text, grade in zip(marks.all_inner_texts(), results[0].marks, strict=True):
        if exercises <= 37 and grade.status != "unmarked":
            assert float(text) == pytest.approx(grade.score, abs=0.05)


def test_feedback_reads_on_a_phone(page):
    result = big_class.results(37)[0]
    html = feedback.as_page(result, big_class.record(result))
    assert unreadable(page, html.replace('class="mk-more">', 'class="mk-more" open>'), 390) == []
    text = page.inner_text("body")
    assert ("No answer" in text, "To do" in text, "`" in text) == (True, False, False)
