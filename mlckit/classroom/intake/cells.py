"""Reads a student's file into the text of its cells."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlckit.classroom.intake.members import Unreadable
from mlckit.text import decode_python

MAX_CODE_CHARACTERS = 10**6

_CODE_NAME = re.compile(r"\.(ipynb|py)( ?\(\d+\))?(\.txt|\.json)?$", re.IGNORECASE)
_IMPORTED = re.compile(
    r"^[ \t]*(?:from +(\w+)|import +([\w., ]+)|%run +(?:-\w +)*(?:\./)?(\w+))", re.M
)
_NOTEBOOK_START = re.compile(r'\s*\{\s*"(cells|metadata|nbformat|nbformat_minor|worksheets)"')
_CHECK = re.compile(
    r'(?:"|\\n)(\w+): (?:passed|partial|failed|missing), (\d{1,9}(?:\.\d+)?)/\d+ on '
)


@dataclass(frozen=True)
class Cell:
    name: str  # "cell 3", counting every cell as Jupyter shows them
    code: str
    prose: str = ""  # the text of a cell that Jupyter does not run
    is_script: bool = False  # a whole .py file
    checks: tuple[tuple[str, float], ...] = ()  # the exercises and scores in its saved output
    attachments: dict[str, str] = field(default_factory=dict, hash=False)  # data URLs, by name


def is_code(name: str) -> bool:
    return bool(_CODE_NAME.search(name))


def imported_modules(code: str) -> set[str]:
    lists = ("".join(found) for found in _IMPORTED.findall(code))
    return {word for text in lists for word in re.findall(r"(?:^|,) *(\w+)", text)}


def saved_score(cells: Sequence[Cell], exercise: str) -> float | None:
    """What the student last saw for an exercise, going by the notebook's saved output."""
    return dict(check for cell in cells for check in cell.checks).get(exercise)


def read_cells(name: str, data: bytes) -> list[Cell]:
    """Read a notebook or a script. The content decides which, since files get renamed."""
    # As json.loads would read it, except that a stray byte in a comment does not stop it.
    text = data.decode(json.detect_encoding(data), "replace")
    if _NOTEBOOK_START.match(text):
        cells = _notebook_cells(text)
    elif not is_code(name) and not (name.lower().endswith(".txt") and "\ndef " in f"\n{text}"):
        raise Unreadable("This is neither a notebook (.ipynb) nor a Python file (.py).")
    elif not text.strip():
        raise Unreadable("The file is empty.")
    elif text.lstrip().startswith("<"):
        raise Unreadable("The file is a web page. Download the notebook itself, and not its page.")
    elif ".ipynb" in name.lower() and (text.lstrip().startswith("{") or "def " not in text):
        cells = _notebook_cells(text)
    else:
        cells = [_script(name, data)]
    if sum(len(cell.code) for cell in cells) > MAX_CODE_CHARACTERS:
        raise Unreadable(f"The code is over the limit of {MAX_CODE_CHARACTERS:,} characters.")
    return cells


def _script(name: str, data: bytes) -> Cell:
    try:
        text = decode_python(data).text
    except ValueError as error:
        raise Unreadable(str(error)) from error
    if "\0" in text:
        raise Unreadable("The file is not text.")
    return Cell(name, _unix_lines(text.encode(errors="replace").decode()), is_script=True)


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
        return [_cell(f"cell {number}", cell) for number, cell in enumerate(cells, 1)]
    except (KeyError, TypeError, AttributeError) as error:
        raise Unreadable("The file is JSON, but does not have a notebook's cells.") from error


def _cell(name: str, cell: Any) -> Cell:
    text = _unix_lines("".join(cell.get("source") or cell.get("input") or ""))
    if cell.get("cell_type") != "code":
        return Cell(name, "", text, attachments=_attachments(cell.get("attachments")))
    found = _CHECK.findall(json.dumps(cell.get("outputs")))
    return Cell(name, text, checks=tuple((exercise, float(score)) for exercise, score in found))


def _attachments(bundles: Any) -> dict[str, str]:
    """The files that were pasted into a cell. Damaged ones must not cost the notebook its marks."""
    with suppress(TypeError, AttributeError):
        return {
            name: f"data:{media_type};base64,{''.join(data)}"
            for name, bundle in bundles.items()
            for media_type, data in bundle.items()
        }
    return {}
