"""Late uploads, overrides, written questions and handouts, over a whole term."""

import shutil
from pathlib import Path

import nbformat
import pytest
from helpers import Page, mlckit

import mlckit as mk
from mlckit.grading.catalogue import find

pytestmark = pytest.mark.slow
RIGHT = find("vector_add").text("solution.py")
WRONG = RIGHT.replace("+ B[", "- B[")
CLASS = {"a_1_11_work.py": RIGHT, "b_2_12_work.py": WRONG}
EXPORT = "Student,ID,Quiz (4),Homework (5)\nA,1,,\nB,2,,\nC,3,,\n"


def page(pattern):
    (path,) = Path("out").glob(pattern)
    return " ".join(Page(path.read_text("utf-8")).text.split())


def test_a_late_upload_joins_the_class_and_its_gradebook(term):
    term.grade(CLASS, *term.export(EXPORT), "--column", "Homework", "--late-penalty", 50)
    Path("class.zip").unlink()
    Path("b_LATE_2_13_work.py").write_text(RIGHT)
    term.grade("b_LATE_2_13_work.py", exercises="")
    assert (term.scores, term.column("Homework (5)")) == ({"a": 4, "b": 2}, ["4", "2", ""])
    run = mlckit("grade", "--out", "out", "--seed", 10**7)
    assert ("2 graded" in run.output, term.scores) == (True, {"a": 4, "b": 2})


def test_adding_needs_a_class_and_a_lost_result_is_made_again(term):
    assert term.grade(CLASS, "--add").exit_code == 2
    term.grade(CLASS)
    next(Path("out/records").glob("a-*")).unlink()
    run = term.grade({"a_7_13_work.py": RIGHT}, "--add")
    assert (run.exit_code, term.scores) == (0, {"a (1)": 4, "a (7)": 4, "b": 0})


def test_a_gradebook_that_cannot_be_refilled_is_set_aside(term):
    term.grade(CLASS, *term.export(EXPORT), "--column", "Homework")
    Path("export.csv").unlink()
    assert "gradebook.csv was out of date" in term.grade("class.zip").output
    assert not list(Path("out").glob("gradebook*.csv"))


def test_overrides_show_everywhere_and_doubtful_ones_are_questioned(term):
    files = CLASS | {"twin_4_14_work.py": "", "twin_5_15_work.py": ""}
    term.grade(files, *term.export(EXPORT), "--column", "Homework")
    term.override("2,vector_add,4,,", "C,,2.5,,On paper.", "twin,,3,,", "a,vector_add,35,,")
    output = term.grade("class.zip").output
    assert term.column("Homework (5)") == ["35", "4", "2.5"]
    assert "overrides.csv, row 4 was not used: twin could be twin (4) and twin (5)" in output
    assert "overrides.csv, row 5: 35 is above the maximum of 4" in output
    (exercise,) = term.results["b"]["exercises"]
    assert exercise.items() >= {"status": "passed", "score": 4, "earned": 0}.items()
    assert "Marked by the instructor vector_add: 4 of 4" in page("feedback/b-*")
    assert "2 passed" in page("class.html") and "4*" in page("class.html")
    assert term.results["C"]["notes"] == ["On paper."]


@pytest.fixture
def course(term):
    mlckit("new", "relu", "--from", "course")
    mlckit("new", "why", "--from", "course", "--kind", "written")
    return find("relu", "course")


def test_a_written_answer_waits_for_its_marks(term, course):
    assert mlckit("release", "course").exit_code == 0
    files = {}
    for name, id, write in [
        ("a", 1, lambda text: text.replace("Double-click", "Caches <b>help</b>.")),
        ("b", 2, lambda text: "Typed over\nthe whole cell."),
        ("c", 3, str),
    ]:
        book = nbformat.read("release/homework.ipynb", 4)
        for cell in book.cells:
            if cell.source.startswith("def relu"):
                cell.source = course.text("solution.py")
            elif cell.source.startswith("**Your answer"):
                cell.source = write(cell.source)
        files[f"{name}_{id}_1{id}_homework.ipynb"] = nbformat.writes(book)
    options = "--from", "course", *term.export(EXPORT), "--column", "Homework"
    assert term.grade(files, *options, exercises="").exit_code == 0
    written = [
        (row["exercises"][1]["status"], row["exercises"][1]["score"])
        for row in term.results.values()
    ]
    assert written == [("unmarked", None), ("unmarked", None), ("missing", 0)]
    assert term.column("why", "grades.csv") == ["unmarked", "unmarked", "0"]
    assert term.column("Homework (5)") == ["", "", "10"]
    answers = page("written.html")
    assert "Caches <b>help</b>." in answers and "Typed over the whole cell." in answers
    assert answers.count("why tiling can") == 1

    term.override("a,why,4,,Good.")
    term.grade("class.zip", *options, exercises="")
    assert term.column("Homework (5)") == ["14", "", "10"]


def test_a_handout_tells_of_hidden_cases_and_counts_its_own_progress(course, monkeypatch):
    mlckit("release", "course")
    cells = nbformat.read("release/homework.ipynb", 4).cells
    assert sum("hidden cases" in cell.source for cell in cells) == 1
    monkeypatch.chdir("release")
    mk.exercise("vector_add").check(find("vector_add").answer("wrong/one_short.py"))
    progress = eval(cells[-1].source)
    assert [entry.id for entry in progress.entries] == ["relu", "why"]
    assert "0 of 1 exercises passed, 0/15 points. Your instructor marks 1" in repr(progress)


@pytest.mark.parametrize("disguise", [str, lambda text: text.replace("vi", "row")])
def test_a_starter_that_is_an_answer_is_not_released(course, disguise):
    (course.folder / "starter.py").write_text(disguise(course.text("solution.py")))
    run = mlckit("release", "course")
    assert (run.exit_code, "starter.py" in run.stderr, Path("release").exists()) == (2, True, False)
    assert mlckit("verify", "course", "--seeds", 1).exit_code == 1


@pytest.mark.parametrize("out", [".", "course"])
def test_a_release_never_goes_among_the_solutions(course, out):
    run = mlckit("release", "course", "--out", out, "--force")
    assert (run.exit_code, "solutions" in run.stderr) == (2, True)


@pytest.mark.parametrize("left", ["exercises/old/relu/starter.py", "exercises/old/x/solution.py"])
def test_a_solution_left_in_the_folder_stops_a_release(course, left):
    Path("release", left).parent.mkdir(parents=True)
    shutil.copy(course.folder / "solution.py", Path("release", left))
    run = mlckit("release", "course", "--force")
    assert (run.exit_code, Path(left).name in run.stderr) == (2, True)


def test_a_folder_of_exercises_under_a_tilde_is_remembered(term, tmp_path, monkeypatch):
    """A shell leaves the ~ of `--from=~/own` as it is."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    mlckit("new", "why", "--kind", "written", "--from", "own")
    assert term.grade({"a.py": "pass"}, "--from=~/own", exercises="why").exit_code == 0
    assert mlckit("grade", "--out", "out").exit_code == 0
