"""Written answers: where they are found, how they are shown, and which marks still hold."""

import base64
from pathlib import Path

import nbformat
import pytest
from helpers import Page, mlckit

PNG = base64.b64encode(b"\x89PNG not decoded here").decode()
EXPORT = "Student,ID,Homework (5)\nA,1,\nB,2,\n"


@pytest.fixture(autouse=True)
def handout(term):
    mlckit("new", "why", "--from", "course", "--kind", "written")
    mlckit("release", "course")


def answered(text="", edit_question=str, attachments=None, extra=""):
    book = nbformat.read("release/homework.ipynb", 4)
    question, answer = (
        cell for cell in book.cells if "why" in cell.source and cell.cell_type != "code"
    )
    question.source = edit_question(question.source)
    answer.source += f"\n\n{text}"
    book.cells[1].source += f"\n{extra}"
    if attachments:
        answer["attachments"] = attachments
    return nbformat.writes(book)


def grade(term, files):
    return term.grade(files, "--from", "course", *term.export(EXPORT), exercises="").output


def html(pattern):
    (path,) = Path("out").glob(pattern)
    return path.read_text("utf-8")


@pytest.mark.parametrize("marked_first", [True, False], ids=["graded between", "in one command"])
def test_a_rewritten_answer_goes_back_to_the_instructor(term, marked_first):
    grade(term, {"a_1_11_w.ipynb": answered("First try."), "b_2_12_w.ipynb": answered("Mine.")})
    rows = "a,why,2,,Too short.", "b,why,5,,"
    term.override(*rows)
    if marked_first:
        grade(term, "class.zip")
        assert term.column("Homework (5)") == ["2", "5"]
    again = {
        "a_1_21_w.ipynb": answered("Second try."),
        "b_2_22_w.ipynb": answered("Mine.", extra="1"),
    }
    for _ in range(2):
        assert "row 2 was not used: a has changed the answer to why" in grade(term, again)
        assert term.column("why", "grades.csv") == ["unmarked", "5"]
        assert term.column("Homework (5)") == ["", "5"]
        assert "Too short" not in html("feedback/a-*") + html("results.json")
    term.override(*reversed(rows), rows[0])  # sorted another way, and the same marks given again
    output = grade(term, "class.zip")
    assert term.column("Homework (5)") == ["2", "5"]
    assert "overrides.csv" not in output


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"{text}\nReuse.",
        lambda text: text.replace("*Answer in", "Reuse.\n\n*Answer in"),
        lambda text: text.replace("\n\n*Answer in", " Reuse.\n\n*Answer in"),
        lambda text: text.replace("points)", "points) Reuse."),
        lambda text: text.replace("<!-- question: why -->", "Reuse."),
    ],
    ids=["at the end", "in the middle", "after the statement", "after the title", "over the mark"],
)
def test_an_answer_typed_into_the_question_is_found(term, edit):
    output = grade(term, {"a_1_11_w.ipynb": answered("", edit), "b_2_12_w.ipynb": answered()})
    assert term.column("why", "grades.csv") == ["unmarked", "0"]
    assert '<div class="mk-prose mk-written"><p>Reuse.</p>\n</div>' in html("written.html")
    assert "No answer to why was found, so it counts as 0: b." in output


def test_a_statement_that_is_edited_later_is_nobodys_answer(term):
    spec = Path("course/homework/why/exercise.py")
    spec.write_text(spec.read_text().replace("a few sentences", "two sentences"))
    grade(term, {"a_1_11_w.ipynb": answered(), "b_2_12_w.ipynb": answered("Yes.")})
    assert term.column("why", "grades.csv") == ["0", "unmarked"]


def test_a_mark_for_no_upload_does_not_pass_to_a_late_answer(term):
    grade(term, {"a_1_11_w.ipynb": answered("Yes.")})
    term.override("2,why,0,,Nothing was handed in.")
    grade(term, "class.zip")
    grade(term, {"b_2_12_w.ipynb": answered("Here it is.")})
    assert term.column("why", "grades.csv") == ["unmarked", "unmarked"]


def test_an_answer_is_rendered_and_can_load_nothing(term):
    bomb = "".join(
        rf"\def\{a}{{\{b}\{b}\{b}\{b}}}"
        for a, b in zip("abcdefghijklmnopqrst", "bcdefghijklmnopqrstu", strict=True)
    )
    text = (
        f"**Bold** $n^2$ <script>x</script> ![](attachment:my%20plot.png) ${bomb}\\a$\n"
        f"![](data:image/png;base64,{PNG * 2000}) ![](https://example.invalid/a.png) "
        "![](attachment:drawing.svg) The end.\n\n\\begin{align}a &= b\\end{align}"
    )
    text += f"\n\n$\\text{{&#{'1' * 5000};}}$"
    pictures = {"my plot.png": {"image/png": PNG}, "drawing.svg": {"image/svg+xml": "<svg/>"}}
    grade(term, {"a_1_11_w.ipynb": answered(text, attachments=pictures)})
    for source in (html("written.html"), html("feedback/a-*")):
        page = Page(source)
        assert [page.tags.count(tag) for tag in ("strong", "math", "img", "script")] == [1, 2, 2, 0]
        assert "<script>x</script>" in page.text and "The end." in page.text
        assert source.count('src="') == source.count('src="data:image/png;base64,')


def test_a_note_stands_beside_its_question_and_the_mean_waits_for_marks(term):
    grade(term, {"a_1_11_w.ipynb": answered("Yes."), "b_2_12_w.ipynb": answered("No.")})
    term.override("a,why,4,,Say why.", "a,,,,Well done.")
    grade(term, "class.zip")
    top, question = html("feedback/a-*").split("<section")
    assert ("Well done." in top, "Say why." in top, "Say why." in question) == (True, False, True)
    assert "mean 4, median 4" in html("class.html")
    assert "Left out of these figures: 1 " in html("class.html")
