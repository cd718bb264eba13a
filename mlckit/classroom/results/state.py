"""The state that a results folder keeps between commands, and its migration from format 1.

run.json holds a `RunState`. records/ holds each student's last `Record`, which saves grading them
again while nothing has changed. The field names of both are part of the stored format.

A folder of format 1 kept each student's record but not their files. Migration turns each such
record into an upload that stands in for the files, until those or newer ones are submitted.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlckit.classroom.intake.downloads import Owner, original_name, owner_of
from mlckit.classroom.intake.roster import Submission
from mlckit.classroom.intake.uploads import Upload, Uploads, last_two_parts
from mlckit.classroom.results.result import versions_of
from mlckit.classroom.runner.settings import Record, digest
from mlckit.core.wire import DEFAULT_MEMORY_MB, from_plain
from mlckit.grading.grade import STORED

RECORD_FORMAT = 1

_MIGRATED_FOLDER = "000-earlier-results"


@dataclass(frozen=True, kw_only=True)
class RunState:
    """The options that a results folder remembers, and the answer versions behind overrides."""

    seed: int
    source: str | None = None  # like the other paths here, an absolute one
    exercises: tuple[str, ...] = ()
    chapter: str | None = None
    target: str = "cpu"
    timeout: float = 30.0
    memory_mb: int = DEFAULT_MEMORY_MB
    late_penalty: float = 0
    gradebook: str | None = None
    column: str | None = None
    scale: bool = False
    groups: str | None = None
    encoding: str | None = None
    # The version of each answer on the pages, by student and exercise; and the version for which
    # each row of overrides.csv was written. See `OverrideVersions`.
    shown: dict[str, dict[str, str]] = field(default_factory=dict)
    marked: dict[str, str] = field(default_factory=dict)


def record_path(folder: Path, student: str, id: str) -> Path:
    """Return the path of a student's record in a results folder."""
    return folder / f"records/{file_name(student, id)}.json"


def parse_record(contents: bytes) -> Record:
    """Parse a stored record. Return an empty one if it is damaged or has another format."""
    with suppress(ValueError, KeyError, TypeError):
        data = json.loads(contents)
        is_whole = data["format"] == RECORD_FORMAT and data.pop("digest") == digest({}, data)
        if is_whole and not data.get("unmarked"):  # older releases stored grader failures so
            return from_plain(data, Record, STORED)
    return Record({})


def file_name(student: str, id: str) -> str:
    """Return a file name for a student that is valid everywhere, and unique for similar names."""
    readable = re.sub(r"\W+", "-", student).strip("-")[:40]
    return f"{readable or 'student'}-{digest({}, student, id)[:8]}"


def format_1_students(
    run: dict[str, Any], folder: Path, state: RunState
) -> tuple[list[Any], RunState]:
    """Return the students of a format-1 folder, and the state with its exercises filled in.

    The first release listed the students and exercises only in results.json, and not in run.json.
    """
    if "students" in run:
        return run["students"], state
    with suppress(FileNotFoundError, ValueError):
        rows = json.loads((folder / "results.json").read_bytes())["submissions"]
        students = [row | {"where": row["file"]} for row in rows]
        exercises = tuple(each["id"] for row in rows[:1] for each in row["exercises"])
        return students, replace(state, exercises=exercises)
    return [], state


def migrate_results(
    students: list[Any], folder: Path, uploads: Uploads, state: RunState
) -> RunState:
    """Add an upload that holds each student's format-1 record, and return the new state."""
    kept = []
    shown = {}
    for student in students:
        name = student["student"]
        where = student["where"]
        id = student["id"]
        path = record_path(folder, name, id)
        data = path.read_bytes() if path.exists() else b""
        answers = parse_record(data).exercises
        shown[name] = versions_of(answers.values())
        owner = replace(_format_1_owner(name, where, id), late=student["late"])
        result = uploads.keep(data, _MIGRATED_FOLDER)
        graded_at = path.stat().st_mtime if data else None
        kept.append(
            Upload(owner, {}, {}, where, graded_at, student="" if id else where, result=result)
        )
    if not any(upload.result for upload in uploads.all):  # an interrupted run may have written it
        uploads.write_list(_MIGRATED_FOLDER, kept)
    return replace(state, shown=shown)


def with_earlier_result(work: Submission, record: Record) -> tuple[Record, bool]:
    """Merge in the format-1 answers whose files have not been submitted again.

    Returns the merged record, and whether any format-1 answer was used.
    """
    earlier = Record({})
    with suppress(OSError):
        if work.result:
            earlier = parse_record(work.uploads.read(work.result))
    if work.has_only_a_result:
        return earlier, True
    given = set(map(original_name, work.files))
    kept = {
        exercise: answer
        for exercise, answer in earlier.exercises.items()
        if answer.file and original_name(answer.file) not in given
        if exercise in record.exercises and answer.rank > record.exercises[exercise].rank
    }
    return replace(record, exercises=record.exercises | kept), bool(kept)


def _format_1_owner(name: str, where: str, id: str) -> Owner:
    """Rebuild an upload's owner from the name, path and id that format 1 stored."""
    name = name.removesuffix(f" ({id or last_two_parts(where)})")
    if not id:
        return Owner(name, Path(where).name)
    owners = filter(None, map(owner_of, re.split(r"[/\\]", where)))
    system = "moodle" if "_assignsubmission_" in where else "canvas"
    return next((owner for owner in owners if owner.system == system), Owner(name, "", system, id))
