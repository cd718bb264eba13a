"""Marks reach the right row. No answer here is run: only who gets its mark is in question."""

import ast
import io
import zipfile
from pathlib import Path

import nbformat
import pytest
from helpers import Page
from markdown_it import MarkdownIt
from sample_class import zipped

MOODLE = """\
Identifier,Full name,Group,Grade,Maximum Grade,Grade can be changed,Last modified (grade)
Participant 7,Student A,Red,,4,Yes,-
Participant 8,Student B,Blue,,4,Yes,-
Participant 9,Student C,Blue,,4,Yes,-
"""
CANVAS = """\
Student,ID,SIS Login ID,Section,Quiz (4),Homework (5),Current Score
    Points Possible,,,,5,4,(read only)
"A, Student",1,ann,S1,2,,40
"B, Student",2,mary-ann,S1,3,,60
"C, Student",3,lee,S1,4,1,80
"Student, Test",99,,S1,,,
"""
GROUPS = "name,canvas_user_id,group_name\nA,1,Team 2\nB,2,Team_1\nC,3,Team_1\n"
HOMEWORK = ("--column", "Homework")


pytestmark = pytest.mark.usefixtures("a_file_holds_its_score")


def homework(term):
    return term.column("Homework (5)")[1:]


def test_each_member_of_a_moodle_group_gets_its_score(term):
    files = {"Blue_7_assignsubmission_file/a.py": "3", "Red_8_assignsubmission_file/a.py": "1"}
    term.grade(files, *term.export(MOODLE))
    assert term.column("Grade") == ["1", "3", "3"]


def test_a_moodle_group_of_unknown_members_fills_nothing(term):
    export = MOODLE.replace(",Group", "").replace(",Red", "").replace(",Blue", "")
    run = term.grade({"Blue_7_assignsubmission_file/a.py": "3"}, *term.export(export))
    assert term.column("Grade") == [""] * 3
    assert "the row with that number is Student A" in run.output


def test_blind_marking_goes_by_number(term):
    export = "Identifier,Status,Grade,Last modified (grade)\nParticipant 7,Submitted,,-\n"
    term.grade({"Participant_7_assignsubmission_file/a.py": "3"}, *term.export(export))
    assert term.column("Grade") == ["3"]


def test_a_canvas_group_needs_its_members(term):
    files = {"team_1_3_120_work.py": "3", "team2_1_13_work.py": "2"}
    run = term.grade(files, *term.export(CANVAS), *HOMEWORK)
    assert (homework(term), run.output.count("--groups")) == (["", "", "1", ""], 2)
    Path("groups.csv").write_text(GROUPS)
    term.grade("class.zip", "--groups", "groups.csv")
    assert homework(term) == ["2", "3", "3", ""]
    term.override("mary-ann,,1,,Did less.", "team_1,vector_add,4,,")
    term.grade("class.zip")
    assert homework(term) == ["2", "1", "4", ""]


def test_a_list_of_groups_as_people_save_it(term):
    Path("groups.csv").write_text("canvas_user_id,group_name\n1.0,Team 2\n2.0,TEAM 1\n3.0,Team 1\n")
    files = {"team_1_3_120_work.py": "3", "team2_1_13_work.py": "2"}
    run = term.grade(files, *term.export(CANVAS), *HOMEWORK, "--groups", "groups.csv")
    assert homework(term) == ["2", "", "1", ""]  # the 1 was there before
    assert "the groups TEAM 1 and Team 1 are spelt alike" in run.output


def test_a_number_is_told_from_an_id_without_a_gradebook(term):
    term.grade({"team_1_4711_90210_work.py": "1", "astudent_12_90211_10_compute_at.py": "2"})
    assert {name: row["id"] for name, row in term.results.items()} == {
        "team_1": "4711",
        "astudent": "12",
    }


def test_github_classroom_folders_match_by_login(term):
    files = {f"hw-1-{login}/a.py": score for login, score in {"Mary-Ann": "3", "lee": "2"}.items()}
    run = term.grade(files | {"hw-1-not-ann/a.py": "1"}, *term.export(CANVAS), *HOMEWORK)
    assert homework(term) == ["", "3", "2", ""]
    assert "Not in the gradebook: hw-1-not-ann" in run.output


def test_entries_and_the_test_student_make_no_phantom_rows(term):
    files = {"astudent_1_11_a.py": "3", "astudent_1_link.html": "<a>", "studenttest_99_9_a.py": "4"}
    run = term.grade(files | {"bstudent_LATE_2_text.html": "<p>"}, *term.export(CANVAS), *HOMEWORK)
    assert (term.scores, run.exit_code) == ({"astudent": 3, "bstudent": None}, 0)
    assert (homework(term), "Student, Test" in run.output) == (["3", "", "1", ""], False)


def test_canvas_gets_a_sheet_that_can_undo_nothing(term):
    run = term.grade({"bstudent_2_12_a.py": "3"}, *term.export(CANVAS), *HOMEWORK)
    assert Path("out/gradebook-one-column.csv").read_text().splitlines() == [
        "Student,ID,SIS Login ID,Section,Homework (5)",
        "    Points Possible,,,,4",
        '"B, Student",2,mary-ann,S1,3',
    ]
    assert "gradebook-one-column.csv, ready to upload" in run.output


def test_canvas_is_not_given_its_custom_columns_back(term):
    export = "Student,ID,SIS User ID,Section,Notes,Lab,Homework (5)\nB,2,s2,S1,old,Monday,\n"
    term.grade({"b_2_12_a.py": "3"}, *term.export(export))
    assert Path("out/gradebook-one-column.csv").read_text().splitlines() == [
        "Student,ID,SIS User ID,Section,Homework (5)",
        "B,2,s2,S1,3",
    ]


def test_names_as_moodle_cleans_them_for_a_download(term):
    export = "ID,Status,Bewertung,Bestwertung\nTeilnehmer/in101,Abgegeben,,4\n"
    term.grade({"Teilnehmerin_101_assignsubmission_file/a.py": "3"}, *term.export(export))
    assert term.column("Bewertung") == ["3"]
    export = MOODLE.replace("Red", "R&D_1").replace("Blue", "RD1")
    term.grade({"RD 1_50_assignsubmission_file/a.py": "2"}, *term.export(export))
    assert term.column("Grade") == ["2", "", ""]


def test_moodle_does_not_import_a_0(term):
    run = term.grade({"Student A_7_assignsubmission_file/a.py": "0"}, *term.export(MOODLE))
    assert "Moodle will skip Student A (7): the score is 0" in run.output


def test_each_row_that_moodle_would_skip_is_named(term):
    files = {f"Student {n}_{id}_assignsubmission_file/a.py": "3" for n, id in ("A7", "B8", "C9")}
    first = term.grade(files, *term.export(MOODLE.replace("Red,,4,Yes", "Red,,4,No")))
    assert first.output.count("will skip") == first.output.count("A (7): the grade is locked") == 1
    term.override("8,,5,,", "9,,2,,")
    second = term.grade("class.zip").output
    assert "Student B (8): the score is above the maximum" in second
    assert "Student C (9): its score has changed" in second
    scale = term.grade("class.zip", *term.export(MOODLE.replace("Maximum Grade", "Scale")))
    assert (term.column("Grade"), scale.output.count("a scale's item")) == ([""] * 3, 3)


def with_names_in(encoding, files):
    """A zip as Windows makes it, with nothing to say what its names are in."""
    raw = {name.encode(encoding): data for name, data in files.items()}
    stand_ins = {chr(ord("A") + n) * len(name): name for n, name in enumerate(raw)}
    data = zipped({ascii: raw[name] for ascii, name in stand_ins.items()})
    for ascii, name in stand_ins.items():
        data = data.replace(ascii.encode(), name)
    return data


@pytest.mark.parametrize(
    ("encoding", "names", "options"),
    [
        ("shift_jis", ["能登太郎", "能登花子", "山田十郎"], ()),
        ("gbk", ["张伟", "王芳", "刘洋"], ()),
        ("cp437", ["Zoë", "Müller", "François"], ()),
        ("utf-8", ["Zoë", "张伟", "Иван"], ()),
        ("cp866", ["Иван", "Ольга", "Пётр"], ("--encoding", "cp866")),
    ],
)
def test_names_in_a_zip_and_a_sheet_from_another_locale(term, encoding, names, options):
    files = {f"{name}/work.py": str(score) for score, name in enumerate(names, 1)}
    Path("class.zip").write_bytes(with_names_in(encoding, files))
    export = "Student,ID,Homework (5)\n" + "".join(f"{n},{id},\n" for id, n in enumerate(names))
    in_sheets = encoding.replace("cp437", "cp1252")
    Path("export.csv").write_bytes(export.encode(in_sheets))
    output = term.grade("class.zip", "--gradebook", "export.csv", *options).output
    assert ("export.csv is not UTF-8, and was read as" in output) == (encoding != "utf-8")
    assert term.scores == {name: score for score, name in enumerate(names, 1)}
    filled = Path("out/gradebook.csv").read_bytes().decode(in_sheets)
    assert filled.splitlines()[1:] == [f"{n},{id},{id + 1}" for id, n in enumerate(names)]


def test_an_unknown_encoding_is_refused(term):
    run = term.grade({"a.py": "1"}, "--encoding", "klingon")
    assert (run.exit_code, "'klingon' is not an encoding" in run.stderr) == (2, True)


def test_feedback_goes_back_under_the_downloads_own_names(term):
    names = {
        "a_LATE_1_11_work.py": "a_LATE_1_11_feedback.py",
        "LATE_anon_x7_12_work.ipynb": "LATE_anon_x7_12_feedback.ipynb",
        "team_1_4711_90210_work.py": "team1_4711_90210_feedback.py",
        "B B_2_assignsubmission_file/work.py": "B B_2_assignsubmission_file/feedback.html",
        "C_3_assignsubmission_file_/work.py": "C_3_assignsubmission_file_/feedback.html",
        "D_4_assignsubmission_file_work.py": "D_4_assignsubmission_file_feedback.html",
    }
    term.grade(dict.fromkeys(names, "1"))
    with zipfile.ZipFile("out/feedback.zip") as archive:
        assert set(archive.namelist()) == set(names.values())
        assert b"Feedback for B B" in archive.read("B B_2_assignsubmission_file/feedback.html")


def test_feedback_opens_under_the_name_that_canvas_gives_it(term):
    files = {"a_1_11_w.ipynb": "1", "b_2_12_w.py": "2", "c_3_13_w.zip": zipped({"w.py": "3"})}
    term.grade(files | {"d_4_14_w.pdf": "%PDF"})
    note = "```\n<b>Good.</b> coding: ascii é"
    term.override(*(f'{name},vector_add,,,"{note}"' for name in "ab"))
    output = term.grade("class.zip").output
    with zipfile.ZipFile("out/feedback.zip") as archive:
        book, script, packed = map(archive.read, archive.namelist())
    nbformat.validate(book := nbformat.reads(book, 4))
    page = Page(MarkdownIt().render("\n\n".join(cell.source for cell in book.cells)))
    assert ("1 of 4 points" in page.text, note in page.text, "b" in page.tags) == (
        True,
        True,
        False,
    )
    assert (ast.parse(script).body, b"2 of 4 points" in script) == ([], True)
    assert b"3 of 4 points" in zipfile.ZipFile(io.BytesIO(packed)).read("feedback.html")
    assert "feedback.zip has nothing for d, since Canvas would name it after their .pdf" in output
