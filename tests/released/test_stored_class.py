"""Results folders that release 160b817 wrote, which hold no uploads, still open whole.

In each, submissions.zip was graded and then late.zip was added, with a second upload from b.
"""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import graded_class, mlckit

pytestmark = pytest.mark.slow
SCORES = {"a": 15, "b": 14, "c": 13}


@pytest.fixture(autouse=True, params=["canvas", "moodle"])
def in_a_copy(request, tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).with_name("160b817"), tmp_path / "stored")
    monkeypatch.chdir(stored / request.param)


def scores(*paths):
    return {name: row["score"] for name, row in graded_class(*paths, "--out", "out").items()}


def test_everyone_keeps_their_score_whichever_download_is_given():
    before = Path("out/grades.csv").read_bytes()
    assert scores() == SCORES
    assert "Locality." in Path("out/written.html").read_text("utf-8")
    output = mlckit("grade", "submissions.zip", "--out", "out").output
    assert "did not keep their files: b and c." in output
    assert Path("out/grades.csv").read_bytes() == before
    assert "did not keep" not in mlckit("grade", "late.zip", "--out", "out").output
    assert scores("submissions.zip") == SCORES


def test_a_stored_mark_does_not_pass_to_a_rewritten_answer():
    with zipfile.ZipFile("late.zip") as old, zipfile.ZipFile("again.zip", "w") as new:
        for name in old.namelist():
            rewritten = old.read(name).replace(b"Caches.", b"Tiles.").replace(b"a, out", b"a,  out")
            new.writestr(re.sub(r"_(2\d)_", r"_1\1_", name), rewritten)
    rows = graded_class("again.zip", "--out", "out")
    assert [row["exercises"][1]["score"] for row in rows.values()] == [5, 4, None]


def test_a_further_file_keeps_the_answers_in_the_others():
    with zipfile.ZipFile("late.zip") as old, zipfile.ZipFile("more.zip", "w") as new:
        name = re.sub(r"_(2\d)_", r"_1\1_", old.namelist()[0])
        new.writestr(name.replace("week1.ipynb", "notes.py"), "x = 1")
    assert scores("more.zip") == SCORES
