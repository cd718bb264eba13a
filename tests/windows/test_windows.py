"""The installed kit on Windows, or under Wine, where each start of TVM is slow."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from sample_class import notebook, zipped

from mlckit.grading.catalogue import find

pytestmark = pytest.mark.windows
HERE = Path(__file__).parent
ADD = find("vector_add").text("solution.py")


def test_doctor(python):
    output = python("-m", "mlckit", "doctor")
    assert re.search(r"^ok +Checker", output, re.MULTILINE)
    assert "does not protect: files, network, processes" in output


def test_lab_lays_out_the_course(python, tmp_path):
    output = python("-m", "mlckit", "lab", "cours d'été 课", "--no-launch")
    assert "cours d'été \\u8bfe" in output
    assert (tmp_path / "cours d'été 课/notebooks/00_start.ipynb").exists()


def test_alarms_and_tethers(python, tmp_path):
    for name in ("test_alarm.py", "test_tether.py"):
        shutil.copy(HERE.parent / "worker" / name, tmp_path)
    assert "6 passed" in python("-m", "pytest", "--disable-plugin-autoload")


def test_checks_a_crash_and_a_timeout(python, tmp_path):
    shutil.copy(HERE / "student_script.py", tmp_path)
    output = python("student_script.py")
    shown = dict(part.strip().split("\n", 1) for part in output.split("== ")[1:])
    assert shown["encoding"] == "cp1252"
    assert shown["right"].startswith("Passed") and "wrong-result" in shown["wrong"]
    assert "x Right values" in shown["hung answer"] and "after 1 s" in shown["hung answer"]
    assert shown["first workers"] == shown["later workers"] != "[]"
    assert "access violation" in shown["crash"]
    assert "Stopped after 5 s while running" in shown["timeout"]
    assert shown["last workers"].startswith("[]")


GRADE = """
import os, sys, tempfile
from mlckit.classroom.intake import archives
from mlckit.cli import app
os.makedirs("temp", exist_ok=True)
tempfile.tempdir = os.path.abspath("temp")
archives.INNER_LIMITS = (3, 1)
app(sys.argv[1:])
"""


def test_a_class_to_a_gradebook(python, tmp_path):
    # The answer needs what the endless cell did first, so that cell must be interrupted, not lost.
    endless = "print('✓')\nready = True\nwhile True: pass"
    needs_it = f"{ADD}\nright = vector_add\ndef vector_add(n):\n    return ready and right(n)"
    crash = "import faulthandler\nfaulthandler._sigsegv()"
    wrong = ADD.replace("] + B[", "] - B[")
    odd_names = dict.fromkeys(["what?.py", "aux.py"], "")
    files = {
        "zoë_1_11_work.zip": zipped({"work.ipynb": notebook(endless, needs_it)} | odd_names),
        "李_2_12_work.ipynb": notebook(crash, ADD),
        "wrong_3_13_why?.py": wrong,
        "big_4_14_work.zip": zipped({f"{name}.py": ADD for name in "abcd"}),
    }
    (tmp_path / "class.zip").write_bytes(zipped(files))
    export = "Student,ID,Homework (5)\nZoë,1,\n李,2,\nWrong,3,\nBig,4,\n"
    (tmp_path / "export.csv").write_text(export, "utf-8")
    options = "--exercises", "vector_add", "--timeout", "4", "--jobs", "1", "--out", "out"
    command = "-c", GRADE, "grade", "class.zip", "--gradebook", "export.csv", *options

    assert "--trust-submissions" in python(*command, status=2)
    assert not (tmp_path / "out").exists()
    output = python(*command, "--trust-submissions")
    assert "zoë" in output and "\\u674e" in output and "over the limit of 3 files" in output
    sheet = csv.DictReader((tmp_path / "out/gradebook.csv").read_text("utf-8-sig").splitlines())
    scores = {row["Student"]: row["Homework (5)"] for row in sheet}
    assert scores == {"Zoë": "4", "李": "4", "Wrong": "0", "Big": "0"}
    results = json.loads((tmp_path / "out/results.json").read_bytes())["submissions"]
    (answer,) = next(row["exercises"] for row in results if row["student"] == "wrong")
    assert answer["findings"][0]["kind"] == "wrong-result"
    assert not list((tmp_path / "temp").iterdir())


def test_a_sheet_that_is_open_is_named_and_left_whole(python, tmp_path):
    (tmp_path / "grades.csv").write_text("old")
    code = (
        "from mlckit.files import *\nwith open(p := Path('grades.csv')): write_atomically(p, b'')"
    )
    assert "open in another program): 'grades.csv'" in python("-c", code, status=1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("grades.csv", "old")]
