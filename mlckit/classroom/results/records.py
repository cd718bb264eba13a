"""Each student's stored result, which saves grading them again while nothing has changed."""

import json
import re
from contextlib import suppress
from pathlib import Path

from mlckit.classroom.runner.record import Record
from mlckit.classroom.runner.settings import digest
from mlckit.files import write_atomically
from mlckit.records.serialize import STORED, from_plain

FORMAT = 1


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, student: str, id: str) -> Path:
        return self._folder / f"{file_name(student, id)}.json"

    def recall(self, student: str, id: str) -> Record | None:
        with suppress(OSError):
            return record_in(self.path(student, id).read_bytes())
        return None

    def keep(self, student: str, id: str, record: Record) -> None:
        """Store a record, less what was not graded, which must never be taken for a result."""
        data = STORED.unstructure(record.without_faults()) | {"format": FORMAT}
        if data["exercises"]:
            text = json.dumps(data | {"digest": digest({}, data)})
            write_atomically(self.path(student, id), text.encode())
        else:
            self.path(student, id).unlink(missing_ok=True)


def record_in(contents: bytes) -> Record | None:
    """The record in a file. None if it is damaged or in another format: then it is made again."""
    with suppress(ValueError, KeyError, TypeError):
        data = json.loads(contents)
        is_whole = data["format"] == FORMAT and data.pop("digest") == digest({}, data)
        if is_whole and not data.get("unmarked"):  # as a fault of the grader once was stored
            return from_plain(data, Record, STORED)
    return None


def file_name(student: str, id: str) -> str:
    """A file name for a student, safe on every disk, and distinct even for lookalike names."""
    readable = re.sub(r"\W+", "-", student).strip("-")[:40]
    return f"{readable or 'student'}-{digest({}, student, id)[:8]}"
