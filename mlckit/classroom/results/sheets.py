"""Reads and edits CSV files from spreadsheets, and describes each system's gradebook layout.

A `Sheet` keeps its raw text, so one cell can change while every other byte stays the same. To
support another gradebook system, subclass `Format` and add an instance to `FORMATS`.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mlckit.text import Decoded, decode

MAX_MB = 20

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?")

_ASSIGNMENT = re.compile(r"(.*\S) *\((\d+)\)")  # "Homework 1 (4711)"
_PARTICIPANT = re.compile(r"[^\W\d]\D*?(\d+)")  # "Participant 123", in any language
_MOODLE_GRADE = "grade bewertung note calificación nota valutazione cijfer ocena оценка 成绩 評点"
_MOODLE_UNLOCKED = (
    "grade can be changed",
    "bewertung kann geändert werden",
    "la note peut être modifiée",
    "la calificación puede cambiarse",
    "a nota pode ser alterada.",
    "оценка может быть изменена",
)
_NO = ("no", "nein", "non", "não", "нет")


@dataclass
class Sheet:
    """A CSV file that keeps its quoting, line endings and encoding. `header` is a row index."""

    raw: list[list[str]]  # each cell as it is written, quotes and all
    endings: list[str]
    separator: str
    file: Decoded
    header: int = 0

    def row(self, number: int) -> list[str]:
        """Return a row's cells, unquoted and padded to the header's width."""
        cells = [_unquoted(cell) for cell in self.raw[number]]
        return cells + [""] * (len(self.raw[self.header]) - len(cells))

    @property
    def titles(self) -> list[str]:
        """The header's cells, normalised."""
        return list(map(plain_title, self.row(self.header)))

    @property
    def body(self) -> list[int]:
        """The indices of the non-empty rows below the header."""
        return [n for n in range(self.header + 1, len(self.raw)) if any(self.row(n))]

    def put(self, number: int, column: int, text: str) -> None:
        """Set one cell, and quote it if it was quoted before or contains the separator."""
        cells = self.raw[number]
        cells += [""] * (column + 1 - len(cells))
        quoted = self.separator in text or cells[column].startswith('"')
        cells[column] = f'"{text}"' if quoted else text

    def cut(self, rows: Sequence[int], columns: Sequence[int]) -> "Sheet":
        """Return a sheet with only these rows and columns."""
        raw = [["".join(self.raw[row][n : n + 1]) for n in columns] for row in rows]
        return Sheet(
            raw, [self.endings[self.header] or "\n"] * len(rows), self.separator, self.file
        )

    def to_bytes(self) -> bytes:
        rows = zip(self.raw, self.endings, strict=True)
        text = "".join(self.separator.join(cells) + ending for cells, ending in rows)
        return self.file.encode(text)


def read_sheet(
    path: Path, is_header: Callable[[Sheet], object], wanted: str, encoding: str | None
) -> Sheet:
    """Read a CSV file, trying each separator and header row until `is_header` accepts one.

    `wanted` describes the header, for the error message if none is found.
    """
    if path.stat().st_size > MAX_MB * 2**20:
        raise ValueError(f"{path} is over the limit of {MAX_MB} MB.")
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook. Save it as CSV.")
    try:
        file = decode(data, encoding)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as CSV. {error}") from error
    for separator in _SEPARATORS:
        sheet = Sheet(*_split(file.text, separator), separator, file)
        for number in range(min(_TITLE_ROWS, len(sheet.raw))):
            sheet.header = number
            if is_header(sheet):
                return sheet
    raise ValueError(f"{path} has no header row with {wanted}.")


def encoding_notes(path: Path, sheet: Sheet) -> list[str]:
    """Return a note that names the sheet's encoding, unless that is UTF-8 or ASCII."""
    encoding = sheet.file.encoding
    if encoding.lower().startswith(("utf-8", "ascii")):
        return []
    return [f"{path} is not UTF-8, and was read as {encoding}. --encoding chooses another."]


def as_number(text: str) -> float | None:
    """Parse a number with a decimal point or a decimal comma. Return None for other text."""
    text = unicodedata.normalize("NFKC", text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def write_table(rows: Iterable[Sequence[object]]) -> bytes:
    """Return rows as CSV that Excel reads as UTF-8, with text escaped so it is never a formula."""

    def escape_formula(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = re.sub(r"[\x00-\x1f\x7f]", " ", value)
        # Where the separator is a semicolon, one inside a name would start a new cell.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)

    stream = io.StringIO()
    csv.writer(stream).writerows(map(escape_formula, row) for row in rows)
    return stream.getvalue().encode("utf-8-sig", "replace")


def plain_title(text: str) -> str:
    """Normalise a column title's case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class Format(Protocol):
    """The layout and import rules of one system's gradebook. Titles are normalised."""

    system: str  # as in `Owner.system`
    known_by: str  # its columns, for the message when no header is found
    name_offset: int  # from the column of ids to the column of names
    # If an import applies every column of a sheet, the titles of those that only name a student.
    student_columns: tuple[str, ...] = ()
    group_source: str = "--groups"  # where the members of a group come from
    groups_have_numbers: bool = False  # if not, a group's files carry one member's id

    def id_column(self, sheet: Sheet, titles: list[str]) -> int | None:
        """Return the column of student ids, or None if `titles` is not this system's header."""

    def id_in(self, cell: str) -> str:
        """Return the id in a cell of the id column, or "" if the row is not a student's."""

    def takes_scores(self, title: str) -> bool:
        """Return whether this column may be filled when `--column` is not given."""

    def full_marks(self, sheet: Sheet, student_rows: Collection[int], column: int) -> list[str]:
        """Return the cells that may hold a column's points possible."""

    def short_titles(self, title: str) -> tuple[str, ...]:
        """Return the other names by which `--column` may refer to this column."""
        return ()

    def takes_numbers(self, row: dict[str, str]) -> bool:
        """Return whether a row's grade is a number, rather than an item on a scale."""
        return True

    def why_skipped(self, row: dict[str, str], score: float, most: float, resent: bool) -> str:
        """Return why an import would silently skip this row, or "" if it would not.

        `most` is the points possible. `resent` says that an earlier run gave the row another score.
        """
        return ""

    def header_warnings(self, titles: list[str]) -> list[str]:
        """Return warnings about a header that the system would refuse to import."""
        return []


class Canvas(Format):
    """Canvas's gradebook export, which has a column for each assignment."""

    system = "canvas"
    known_by = "Canvas's Student and ID"
    name_offset = -1
    # The reserved names in Canvas's gradebook_importer.rb. It writes any other, such as Notes.
    student_columns = (
        "student",
        "lastname",
        "firstname",
        "id",
        "sis user id",
        "sis login id",
        "integration id",
        "root account",
        "section",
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
    """Moodle's offline grading worksheet, which covers one assignment."""

    system = "moodle"
    known_by = "Moodle's Identifier and Grade"
    name_offset = 1
    group_source = "a worksheet with its Group column"
    groups_have_numbers = True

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

    def header_warnings(self, titles: list[str]) -> list[str]:
        lacks_it = "identifier" in titles and "last modified (grade)" not in titles
        return ["Moodle refuses a worksheet without Last modified (grade)."] if lacks_it else []


FORMATS = (Canvas(), Moodle())  # the first that knows a header reads the file


def _split(text: str, separator: str) -> tuple[list[list[str]], list[str]]:
    """Split text into raw cells and line endings. The csv module would forget the quoting."""
    gap = re.escape(separator)
    cell = re.compile(rf'( *"[^"]*(?:""[^"]*)*" *|[^{gap}\r\n]*)({gap}|\r\n|\r|\n|\Z)')
    rows = []
    endings = []
    row = list[str]()
    position = 0
    while (position < len(text) or row) and (found := cell.match(text, position)):
        row.append(found[1])
        position = found.end()
        if found[2] != separator:
            rows.append(row)
            endings.append(found[2])
            row = []
    return rows, endings


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        cell = cell[1:-1].replace('""', '"').strip()
    return cell
