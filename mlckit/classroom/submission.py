"""Reads a student's file into the text of its code cells. Nothing is run here."""

import codecs
import json
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 50 * 2**20
SUFFIXES = (".ipynb", ".py")


class Unreadable(Exception):
    """The text says why."""


@dataclass(frozen=True)
class Cell:
    name: str  # "cell 3", counting every cell as Jupyter shows them
    code: str


def read_cells(path: Path) -> list[Cell]:
    if path.suffix.lower() not in SUFFIXES:
        raise Unreadable("This is neither a notebook (.ipynb) nor a Python file (.py).")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Unreadable(f"The file is over the limit of {MAX_BYTES // 2**20} MB.")
        text = _decode(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"The file cannot be opened: {error.strerror}.") from error
    if not text.strip():
        raise Unreadable("The file is empty.")
    if "\0" in text:
        raise Unreadable("The file is not text.")
    # Browsers and students rename files, so the content has the last word.
    if text.lstrip().startswith("{") or path.suffix.lower() == ".ipynb":
        return _notebook_cells(text)
    return [Cell("the file", _unix_lines(text))]


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # only comments and strings can suffer


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _notebook_cells(text: str) -> list[Cell]:
    # Not nbformat's reader: it refuses notebooks over metadata and outputs that we never look at.
    try:
        notebook = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"The notebook is not valid JSON: {error}.") from error
    try:
        sheets = notebook.get("worksheets", [notebook])  # nbformat 3, 4
        cells = [cell for sheet in sheets for cell in sheet["cells"]]
        return [
            Cell(
                f"cell {number}",
                _unix_lines("".join(cell.get("source") or cell.get("input") or "")),
            )
            for number, cell in enumerate(cells, 1)
            if cell.get("cell_type") == "code"
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise Unreadable("The file is JSON, but does not have a notebook's cells.") from error
