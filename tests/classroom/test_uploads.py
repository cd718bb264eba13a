"""The results folder is the class: it keeps every upload, and the newest of each file counts."""

import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import mlckit

pytestmark = pytest.mark.usefixtures("a_file_holds_its_score")
NAMES = {
    "canvas": ("a_1_11_work.py", "a_1_25_work-1.py", "b_2_12_work.py"),
    "moodle": ("a_1_assignsubmission_file/w.py",) * 2 + ("b_2_assignsubmission_file/w.py",),
    "flat moodle": ("a_1_assignsubmission_file_w.py",) * 2 + ("b_2_assignsubmission_file_w.py",),
    "files": ("a.py", "a.py", "b.py"),
    "folders": ("a/work.py", "a/work.py", "b/work.py"),
}
each_layout = pytest.mark.parametrize(("first", "again", "other"), NAMES.values(), ids=list(NAMES))


def download(name, files, day=1):
    with zipfile.ZipFile(name, "w") as archive:
        for file, text in files.items():
            archive.writestr(zipfile.ZipInfo(file, (2026, 3, day, 12, 0, 0)), text)
    return name


@each_layout
@pytest.mark.parametrize(
    "day", [1, pytest.param(2, marks=pytest.mark.slow)], ids=["the same date", "a later date"]
)
def test_no_way_of_giving_the_first_download_again_undoes_a_resubmission(
    term, first, again, other, day
):
    term.grade(download("all.zip", {first: "3", other: "4"}))
    term.grade(download("late.zip", {again: "1"}, day), "--add")  # a lower score, so not "the best"
    shutil.copy("all.zip", "copy.zip")
    shutil.unpack_archive("all.zip", "unpacked")
    for path in ("all.zip", "copy.zip", "unpacked"):
        term.grade(path)
        assert term.scores == {"a": 1, "b": 4}, path


@each_layout
def test_an_older_download_that_is_given_later_does_not_count(term, first, again, other):
    term.grade(download("late.zip", {again: "1"}, day=2))
    output = term.grade(download("all.zip", {first: "3", other: "4"})).output
    assert term.scores == {"a": 1, "b": 4}
    assert ("was taken as newer than all.zip" in output) == (first == again)


def test_a_student_may_go_back_to_an_earlier_version(term):
    name = NAMES["moodle"][0]
    for day, score in enumerate("313", 1):
        term.grade(download(f"{day}.zip", {name: score}, day))
        assert term.scores == {"a": int(score)}


def test_a_folder_that_is_edited_where_it_lies_counts_as_it_stands(term):
    Path("class/a").mkdir(parents=True)
    Path("class/b.py").write_text("2")
    for files in ({"w.py": "1"}, {"w.py": "2", "stray.py": "4"}, {"w.py": "1"}):
        shutil.rmtree("class/a")
        Path("class/a").mkdir()
        for name, text in files.items():
            Path("class/a", name).write_text(text)
        term.grade("class")
        assert term.scores == {"a": int(max(files.values())), "b": 2}


def test_a_later_folder_replaces_only_the_files_that_it_has(term):
    folder = "a_1_assignsubmission_file"
    term.grade(download("1.zip", {f"{folder}/x.py": "2", f"{folder}/y.py": "4"}))
    term.grade(download("2.zip", {f"{folder}/y.py": "1"}))
    assert term.scores == {"a": 2}


def test_namesakes_in_two_sections_stay_apart(term):
    for section, score in (("one", "1"), ("two", "2")):
        Path(section).mkdir()
        Path(section, "a.py").write_text(score)
    term.grade("one", "two")
    Path("two/a.py").write_text("3")
    term.grade(Path("two").resolve())
    assert term.scores == {"a (one/a.py)": 1, "a (two/a.py)": 3}


def test_an_extension_in_a_later_download_lifts_the_penalty(term):
    term.grade(download("1.zip", {"a_LATE_1_11_w.py": "4"}), "--late-penalty", 50)
    term.grade(download("2.zip", {"a_1_11_w.py": "4"}, day=2))
    term.grade("1.zip")
    assert term.scores == {"a": 4}
    term.grade({"a_LATE_1_21_w-1.py": "4"})
    term.grade({"a_1_31_w-2.py": "4"})
    assert term.scores == {"a": 4}


def test_an_older_download_under_the_same_name_does_not_count(term):
    for day, score in ((1, "1"), (9, "4"), (1, "1")):
        output = term.grade(download("hw.zip", {NAMES["moodle"][0]: score}, day)).output
    assert (term.scores, "is dated before" in output) == ({"a": 4}, True)


def test_a_known_students_folder_is_not_taken_for_a_class(term):
    term.grade(download("all.zip", {"a/x.py": "1", "b/x.py": "1"}))
    term.grade(download("late.zip", {"a/x.py": "2", "a/y.py": "3"}))
    assert term.scores == {"a": 3, "b": 1}


def test_scaling_is_remembered_for_a_new_export(term):
    export = "Student,ID,Homework (5)\nPoints Possible,,100\nA,1,\n"
    term.grade({"a_1_11_w.py": "2"}, *term.export(export), "--scale")
    term.grade("class.zip", *term.export(export, "new.csv"))
    assert term.column("Homework (5)")[1] == "50"
    term.grade("class.zip", "--no-scale")
    assert term.column("Homework (5)")[1] == "2"


def test_limits_and_the_choice_of_exercises_are_remembered(term):
    term.grade({"a.py": "1"}, "--timeout", 99, "--memory", 300, "--target", "sim")
    run = term.grade(download("late.zip", {"b.py": "2"}), exercises="")
    assert ("1 graded, 1 unchanged" in run.output, term.results["b"]["max_score"]) == (True, 4)


def test_a_removed_student_stays_out_until_the_row_is_deleted(term):
    export = term.export("Student,ID,Homework (5)\nA,1,\nB,2,\n")
    term.grade({"a_1_11_w.py": "1", "b_2_12_w.py": "2"}, *export)
    term.override("b,vector_add,4,,", "2,,Remove,,Left the course.")
    term.grade("class.zip")
    assert (term.scores, term.column("Homework (5)")) == ({"a": 1}, ["1", ""])
    assert len([*Path("out/feedback").iterdir()]) == 1
    assert len(zipfile.ZipFile("out/feedback.zip").filelist) == 1
    term.override()
    mlckit("grade", "--out", "out")
    assert term.scores == {"a": 1, "b": 2}


def test_a_download_that_was_given_by_mistake_can_be_taken_back(term):
    term.grade({"a_1_11_w.py": "3", "z_9_10_w.py": "1"})
    term.grade({"a_1_11_w.py": "3", "y_8_9_w.py": "2"})
    shutil.rmtree("out/uploads/001-class.zip")
    term.grade(download("other week.zip", {"a_1_90_w.py": "0", "b_2_91_w.py": "0"}))
    shutil.rmtree("out/uploads/003-other-week.zip")
    mlckit("grade", "--out", "out")
    assert term.scores == {"a": 3, "y": 2}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("4")])
def test_a_damaged_upload_is_never_a_mark_and_can_be_given_again(term, damage):
    term.grade({"a_1_11_w.py": "3"})
    (kept,) = (path for path in Path("out/uploads").glob("*/*") if not path.suffix)
    damage(kept)
    run = mlckit("grade", "--out", "out")
    assert (run.exit_code, term.scores, "lost or damaged" in run.stderr) == (1, {"a": None}, True)
    assert (term.grade("class.zip").exit_code, term.scores) == (0, {"a": 3})


def test_two_rows_for_one_answer_and_a_row_for_older_work_are_questioned(term):
    term.grade({"a_1_11_w.py": "1"})
    term.override("a,vector_add,2,,", "1,vector_add,3,,")
    output = term.grade("class.zip").output
    assert "row 3: this replaces" in output and "row 2, which also scores vector_add" in output
    term.override("1,vector_add,3,,", "1,,3,,")
    output = term.grade({"a_1_12_w.py": "4"}).output
    assert (output.count("a has uploaded other work since"), term.scores) == (2, {"a": 3})
