"""What differs between gradebooks. A new system is one class, and an entry in `FORMATS`."""

import re
import unicodedata
from collections.abc import Collection
from typing import Protocol

from mlckit.classroom.results.sheets import Sheet

_ASSIGNMENT = re.compile(r"(.*\S) *\((\d+)\)")  # "Homework 1 (4711)"
_PARTICIPANT = re.compile(r"[^\W\d]\D*?(\d+)")  # "Participant 123", in any language
_MOODLE_GRADE = "grade bewertung note calificación nota valutazione cijfer ocena оценка 成绩 評点"
_MOODLE_UNLOCKED = (
    *("grade can be changed", "bewertung kann geändert werden", "la note peut être modifiée"),
    *("la calificación puede cambiarse", "a nota pode ser alterada.", "оценка может быть изменена"),
)
_NO = ("no", "nein", "non", "não", "нет")


def plain_title(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class Format(Protocol):
    system: str  # as `intake/names.py` gives it for a download
    known_by: str  # its columns, for the message when no header is found
    name_offset: int  # from the column of ids to the column of names
    # If an import applies every column of a sheet, the titles of those that only name a student.
    student_columns: tuple[str, ...] = ()
    group_source: str = "--groups"  # where the members of a group come from
    groups_have_numbers: bool = False  # else a group's files carry one member's id

    def id_column(self, sheet: Sheet, titles: list[str]) -> int | None:
        """The column of the students' ids, or None if `titles` are not this system's header."""

    def id_in(self, cell: str) -> str:
        """The id in a cell of that column, or "" in a row that is not a student's."""

    def takes_scores(self, title: str) -> bool:
        """Whether a column of this title may be filled when `--column` is not given."""

    def full_marks(self, sheet: Sheet, student_rows: Collection[int], column: int) -> list[str]:
        """The cells that may hold a column's points possible."""

    def short_titles(self, title: str) -> tuple[str, ...]:
        """What else `--column` may call a column of this title."""
        return ()

    def takes_numbers(self, row: dict[str, str]) -> bool:
        return True

    def why_skipped(self, row: dict[str, str], score: float, most: float, resent: bool) -> str:
        """Why an import would pass over this row in silence. `resent`: it was filled before."""
        return ""

    def header_doubts(self, titles: list[str]) -> list[str]:
        return []


class Canvas(Format):
    system, known_by, name_offset = "canvas", "Canvas's Student and ID", -1
    # The reserved names in Canvas's gradebook_importer.rb. It writes any other, such as Notes.
    student_columns = (
        *("student", "lastname", "firstname", "id", "sis user id", "sis login id"),
        *("integration id", "root account", "section"),
    )

    def id_column(self, sheet: Sheet, titles: list[str]) -> int | None:
        is_canvas = "student" in titles or any(map(self.takes_scores, titles))
        return titles.index("id") if is_canvas and "id" in titles else None

    def id_in(self, cell: str) -> str:
        digits = re.sub(r"[.,]00?$|[\s.,'’]", "", cell)  # as in 1.234 or 1234,00
        return str(int(digits)) if digits.isdecimal() else ""

    def takes_scores(self, title: str) -> bool:
        return bool(self.short_titles(title))

    def short_titles(self, title: str) -> tuple[str, ...]:
        return found.groups() if (found := _ASSIGNMENT.fullmatch(title)) else ()

    def full_marks(self, sheet: Sheet, student_rows: Collection[int], column: int) -> list[str]:
        first_student = min(student_rows, default=len(sheet.raw))
        return [sheet.row(n)[column] for n in sheet.body if n < first_student]


class Moodle(Format):
    system, known_by, name_offset = "moodle", "Moodle's Identifier and Grade", 1
    group_source, groups_have_numbers = "a worksheet with its Group column", True

    def id_column(self, sheet: Sheet, titles: list[str]) -> int | None:
        if "identifier" in titles:
            return titles.index("identifier")
        # Moodle translates its headers, but always starts with the participant's number.
        first = next(n for n, title in enumerate(titles) if title)
        ids = [self.id_in(sheet.row(n)[first]) for n in sheet.body[:3]]
        return first if ids and all(ids) and not re.search(r"\d", titles[first]) else None

    def id_in(self, cell: str) -> str:
        return found[1] if (found := _PARTICIPANT.fullmatch(cell)) else ""

    def takes_scores(self, title: str) -> bool:
        return title in _MOODLE_GRADE.split()

    def full_marks(self, sheet: Sheet, student_rows: Collection[int], column: int) -> list[str]:
        return [cell for n in student_rows for cell in sheet.row(n)[column + 1 : column + 2]]

    def takes_numbers(self, row: dict[str, str]) -> bool:
        return not row.get("scale")

    def why_skipped(self, row: dict[str, str], score: float, most: float, resent: bool) -> str:
        if any(plain_title(row.get(title, "")) in _NO for title in _MOODLE_UNLOCKED):
            return "the grade is locked"
        if score > most > 0:
            return "the score is above the maximum"
        if score == 0:  # $grademodified, in mod/assign/feedback/offline/locallib.php
            return "the score is 0, which its newest versions do not import. Enter it by hand"
        again = "its score has changed. If you uploaded from this export before, make a new export"
        return again if resent else ""

    def header_doubts(self, titles: list[str]) -> list[str]:
        lacks_it = "identifier" in titles and "last modified (grade)" not in titles
        return ["Moodle refuses a worksheet without Last modified (grade)."] if lacks_it else []


FORMATS = (Canvas(), Moodle())  # the first that knows a header reads the file
