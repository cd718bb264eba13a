"""CSV as spreadsheets save it. A cell can be changed while every other byte stays as it was."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlckit.text import Decoded, decode

MAX_MB = 20

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?")


@dataclass
class Sheet:
    raw: list[list[str]]  # each cell as it is written, quotes and all
    endings: list[str]
    separator: str
    file: Decoded
    header: int = 0

    def row(self, number: int) -> list[str]:
        """A row's cells, unquoted and padded to the header's width."""
        cells = [_unquoted(cell) for cell in self.raw[number]]
        return cells + [""] * (len(self.raw[self.header]) - len(cells))

    @property
    def body(self) -> list[int]:
        """The rows below the header that are not empty."""
        return [n for n in range(self.header + 1, len(self.raw)) if any(self.row(n))]

    def put(self, number: int, column: int, text: str) -> None:
        cells = self.raw[number]
        cells += [""] * (column + 1 - len(cells))
        quoted = self.separator in text or cells[column].startswith('"')
        cells[column] = f'"{text}"' if quoted else text

    def cut(self, rows: Sequence[int], columns: Sequence[int]) -> "Sheet":
        """A sheet of only these rows and columns."""
        raw = [["".join(self.raw[row][n : n + 1]) for n in columns] for row in rows]
        return Sheet(
            raw, [self.endings[self.header] or "\n"] * len(rows), self.separator, self.file
        )

    def to_bytes(self) -> bytes:
        rows = zip(self.raw, self.endings, strict=True)
        text = "".join(self.separator.join(cells) + ending for cells, ending in rows)
        return self.file.encode(text)


def read_sheet(
    path: Path, is_header: Callable[[Sheet], bool], wanted: str, encoding: str | None = None
) -> Sheet:
    """Read a CSV file, trying each separator and header row. `wanted` describes the header."""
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
    """Say how a sheet was read, unless it is in UTF-8."""
    encoding = sheet.file.encoding
    if encoding.lower().startswith(("utf-8", "ascii")):
        return []
    return [f"{path} is not UTF-8, and was read as {encoding}. --encoding chooses another."]


def _split(text: str, separator: str) -> tuple[list[list[str]], list[str]]:
    """Split text into raw cells and line endings. The csv module would forget the quoting."""
    gap = re.escape(separator)
    cell = re.compile(rf'( *"[^"]*(?:""[^"]*)*" *|[^{gap}\r\n]*)({gap}|\r\n|\r|\n|\Z)')
    rows, endings, row, position = [], [], list[str](), 0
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


def as_number(text: str) -> float | None:
    """Read a number with a decimal point or a decimal comma. None if it is not one."""
    text = unicodedata.normalize("NFKC", text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def write_table(rows: Iterable[Sequence[object]]) -> bytes:
    """Write CSV that Excel reads as UTF-8, and in which no text can act as a formula."""

    def inert(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = re.sub(r"[\x00-\x1f\x7f]", " ", value)
        # Where the separator is a semicolon, one inside a name would start a new cell.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", text)

    stream = io.StringIO()
    csv.writer(stream).writerows(map(inert, row) for row in rows)
    return stream.getvalue().encode("utf-8-sig", "replace")
