"""Opens a results folder of format 1, which kept each student's result but not their files.

Each result becomes an upload that stands in for those files, until they or newer ones are given.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlckit.classroom.intake.names import Owner, original_name, owner_of
from mlckit.classroom.intake.roster import Submission
from mlckit.classroom.intake.uploads import Upload, Uploads, last_two_parts
from mlckit.classroom.results.marked_answers import versions_of
from mlckit.classroom.results.memory import Memory
from mlckit.classroom.results.records import Records, record_in
from mlckit.classroom.runner.record import Record

_FOLDER = "000-earlier-results"


def class_in(run: dict[str, Any], folder: Path, memory: Memory) -> tuple[list[Any], Memory]:
    """The students as run.json lists them. The first release listed them only in results.json."""
    if "students" in run:
        return run["students"], memory
    with suppress(FileNotFoundError, ValueError):
        rows = json.loads((folder / "results.json").read_bytes())["submissions"]
        students = [row | {"where": row["file"]} for row in rows]
        exercises = tuple(each["id"] for row in rows[:1] for each in row["exercises"])
        return students, replace(memory, exercises=exercises)
    return [], memory


def keep_results(students: list[Any], records: Records, uploads: Uploads, memory: Memory) -> Memory:
    """Add an upload for each student's result, and return what the folder must now remember."""
    kept, shown = [], {}
    for student in students:
        name, where, id = student["student"], student["where"], student["id"]
        path = records.path(name, id)
        data = path.read_bytes() if path.exists() else b""
        answers = (record_in(data) or Record({})).exercises
        shown[name] = versions_of(answers.values())
        owner = replace(_owner(name, where, id), late=student["late"])
        result = uploads.keep(data, _FOLDER)
        graded_at = path.stat().st_mtime if data else None
        kept.append(
            Upload(owner, {}, {}, where, graded_at, student="" if id else where, result=result)
        )
    if not any(upload.result for upload in uploads.all):  # or this was interrupted before
        uploads.write_list(_FOLDER, kept)
    return replace(memory, shown=shown)


def with_earlier_result(work: Submission, record: Record) -> tuple[Record, bool]:
    """A record with the answers from files that were not given again; and whether it has any."""
    earlier = Record({})
    with suppress(OSError):
        earlier = (work.result and record_in(work.uploads.read(work.result))) or earlier
    if work.has_only_a_result:
        return earlier, True
    given = {original_name(name)[0] for name in work.files}
    kept = {
        exercise: answer
        for exercise, answer in earlier.exercises.items()
        if answer.file and original_name(answer.file)[0] not in given
        if exercise in record.exercises and answer.merit > record.exercises[exercise].merit
    }
    return replace(record, exercises=record.exercises | kept), bool(kept)


def _owner(name: str, where: str, id: str) -> Owner:
    name = name.removesuffix(f" ({id or last_two_parts(where)})")
    if not id:
        return Owner(name, Path(where).name)
    owners = filter(None, map(owner_of, re.split(r"[/\\]", where)))
    system = "moodle" if "_assignsubmission_" in where else "canvas"
    return next((owner for owner in owners if owner.system == system), Owner(name, "", system, id))
