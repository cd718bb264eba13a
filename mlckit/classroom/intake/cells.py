"""Reads a student's notebook or script into cells, and finds the written answers in them.

The handout's question cells are built here too, because a written answer is whatever a student has
added after one of them.
"""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from mlckit.classroom.intake.archives import MB, Unreadable
from mlckit.grading.catalogue import Source
from mlckit.text import decode_python, notebook_cells

MAX_CODE_CHARACTERS = 10**6

_CODE_NAME = re.compile(r"\.(ipynb|py)( ?\(\d+\))?(\.txt|\.json)?$", re.IGNORECASE)
_IMPORTED = re.compile(
    r"^[ \t]*(?:from +(\w+)|import +([\w., ]+)|%run +(?:-\w +)*(?:\./)?(\w+))", re.M
)
_NOTEBOOK_START = re.compile(r'\s*\{\s*"(cells|metadata|nbformat|nbformat_minor|worksheets)"')
_CHECK = re.compile(
    r'(?:"|\\n)(\w+): (?:passed|partial|failed|missing), (\d{1,9}(?:\.\d+)?)/\d+ on '
)

MAX_ANSWER_CHARACTERS = 20_000
MAX_PICTURES_MB = 5

_HIDDEN_CASES = "*This is also graded on hidden cases, which your own check does not try.*"
_IN_WORDS = "*Answer in words. Your instructor marks this one.*"
_PLACEHOLDER = "*Double-click this cell, and write your answer here.*"
_HEADING = re.compile(r"\s*## (\d+\. (?P<title>.*) \(\d+ points\)|Your progress)")
_LINES = re.compile(r"<!-- lines: ((?:\d{1,6}:\w+ ){0,500})-->")
_PASTED = re.compile(r"\]\(\s*(attachment:(?P<name>[^)\n]+)|(?P<url>data:[^)\s]*))\s*\)")
_PICTURE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=\s]*")


@dataclass(frozen=True)
class Cell:
    """One cell of a notebook, or a whole script."""

    name: str  # "cell 3", counting every cell as Jupyter shows them
    code: str
    prose: str = ""  # the text of a cell that Jupyter does not run
    is_script: bool = False  # a whole .py file
    checks: tuple[tuple[str, str], ...] = ()  # the exercises and scores in its saved output
    attachments: dict[str, str] = field(default_factory=dict, hash=False)  # data URLs, by name


def is_code(name: str) -> bool:
    """Return whether a name looks like a notebook's or a script's, even after a download."""
    return bool(_CODE_NAME.search(name))


def imported_modules(code: str) -> set[str]:
    """Return the top-level names of the modules that code imports or runs with `%run`."""
    lists = ("".join(found) for found in _IMPORTED.findall(code))
    return {word for text in lists for word in re.findall(r"(?:^|,) *(\w+)", text)}


def saved_score(cells: Sequence[Cell], exercise: str) -> float | None:
    """Return an exercise's last score in the notebook's saved output, or None."""
    return {name: float(score) for cell in cells for name, score in cell.checks}.get(exercise)


def read_cells(name: str, data: bytes) -> list[Cell]:
    """Read a notebook or a script, or raise Unreadable. The contents decide which it is."""
    # As json.loads would read it, except that a stray byte in a comment does not stop it.
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        cells = (
            list(_notebook_cells(text)) if _is_notebook(name, text) else [_script_cell(name, data)]
        )
    except ValueError as error:
        raise Unreadable(str(error)) from error
    if sum(len(cell.code) for cell in cells) > MAX_CODE_CHARACTERS:
        raise Unreadable(f"The code is over the limit of {MAX_CODE_CHARACTERS:,} characters.")
    return cells


def question_cell(number: int, source: Source) -> str:
    """Return the Markdown of the handout cell that states an exercise."""
    spec = source.spec
    parts = [f"## {number}. {spec.title} ({spec.points} points)"]
    for extra in spec.needs:
        parts.append(f"*This one needs the extra `{extra}`. Its check says how to install that.*")
    parts.append(spec.statement.strip())
    if source.hidden_cases:
        parts.append(_HIDDEN_CASES)
    if source.is_written:
        # The statement may be edited before grading, so the cell records a hash of each line.
        stripped = map(str.strip, "\n".join(parts[1:]).splitlines())
        lines = " ".join(_line_fingerprint(line) for line in stripped if line)
        parts += [_IN_WORDS, f"{_question_marker(source.id)} <!-- lines: {lines} -->"]
    return "\n\n".join(parts)


def answer_cell(exercise: str) -> str:
    """Return the Markdown of the handout cell in which a student writes an answer."""
    return f"{_answer_label(exercise)}\n\n{_PLACEHOLDER}"


@dataclass
class WrittenAnswer:
    """A student's answer to a written question, with its pictures."""

    text: str = ""  # Markdown
    pictures: dict[str, str] = field(default_factory=dict)  # data URLs, by their addresses in it

    def add_pictures(self, text: str, attachments: dict[str, str]) -> str:
        """Collect a cell's pictures, and return its text with their new addresses."""
        unused = dict(attachments)

        def address(pasted: re.Match[str]) -> str:
            name = unquote(pasted["name"] or "").strip()
            unused.pop(name, None)
            return f"]({self._add(pasted['url'] or attachments.get(name, ''))})"

        text = _PASTED.sub(address, text)
        return "\n\n".join([text, *(f"![picture]({self._add(url)})" for url in unused.values())])

    def _add(self, url: str) -> str:
        """Store a picture, and return its address. One that is invalid or too large is blank."""
        address = f"picture-{len(self.pictures) + 1}"
        size = sum(map(len, [url, *self.pictures.values()])) * 3 / 4
        fits = size <= MAX_PICTURES_MB * MB and _PICTURE.fullmatch(url)
        self.pictures[address] = "".join(url.split()) if fits else ""
        return address


def written_answer(cells: Sequence[Cell], source: Source) -> WrittenAnswer:
    """Return all that a student added between a question and the next, in cells of any type."""
    answer = WrittenAnswer()
    parts = []
    for cell, is_question in _question_cells(cells, source):
        text = cell.prose or cell.code
        if is_question:
            text = _without_the_question(text, source)
        text = text.replace(_answer_label(source.id), "").replace(_PLACEHOLDER, "").strip()
        if text and cell.code:
            text = "```````\n" + text + "\n```````"
        parts.append(answer.add_pictures(text, cell.attachments).strip())
    answer.text = "\n\n".join(filter(None, parts))
    if len(answer.text) > MAX_ANSWER_CHARACTERS:
        cut = f"\n\n[Cut at {MAX_ANSWER_CHARACTERS:,} characters. The notebook has the rest.]"
        answer.text = answer.text[:MAX_ANSWER_CHARACTERS] + cut
    return answer


def _is_notebook(name: str, text: str) -> bool:
    """Tell a notebook from a script. Raise Unreadable for a file that is neither."""
    if _NOTEBOOK_START.match(text):
        return True
    if not is_code(name) and not (name.lower().endswith(".txt") and "\ndef " in f"\n{text}"):
        raise Unreadable("This is neither a notebook (.ipynb) nor a Python file (.py).")
    start = text.lstrip()[:1]
    if not start:
        raise Unreadable("The file is empty.")
    if start == "<":
        raise Unreadable("The file is a web page. Download the notebook itself, and not its page.")
    return ".ipynb" in name.lower() and (start == "{" or "def " not in text)


def _script_cell(name: str, data: bytes) -> Cell:
    text = decode_python(data).text
    if "\0" in text:
        raise Unreadable("The file is not text.")
    return Cell(name, _unix_lines(text.encode(errors="replace").decode()), is_script=True)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _notebook_cells(text: str) -> Iterator[Cell]:
    for number, (cell, source) in enumerate(notebook_cells(text), 1):
        name = f"cell {number}"
        if cell.get("cell_type") == "code":
            found = _CHECK.findall(json.dumps(cell.get("outputs")))
            yield Cell(name, _unix_lines(source), checks=tuple(found))
        else:
            attachments = _attachments(cell.get("attachments"))
            yield Cell(name, "", _unix_lines(source), attachments=attachments)


def _attachments(bundles: Any) -> dict[str, str]:
    """Return a cell's pasted files as data URLs, by name. Damaged attachments are ignored."""
    with suppress(TypeError, AttributeError):
        return {
            name: f"data:{media_type};base64,{''.join(data)}"
            for name, bundle in bundles.items()
            for media_type, data in bundle.items()
        }
    return {}


def _question_marker(exercise: str) -> str:
    """Return the invisible comment that identifies a question if its answer cell is replaced."""
    return f"<!-- question: {exercise} -->"


def _line_fingerprint(line: str) -> str:
    return f"{len(line)}:{zlib.crc32(line.encode(errors='replace')):x}"


def _answer_label(exercise: str) -> str:
    return f"**Your answer to `{exercise}`:**"


def _question_cells(cells: Sequence[Cell], source: Source) -> Iterator[tuple[Cell, bool]]:
    """Yield each cell in a question's section, and whether it is the question's own cell."""
    is_inside = False
    for cell in cells:
        text = cell.prose or cell.code
        heading = _HEADING.match(text)
        is_question = _question_marker(source.id) in text
        if heading and _IN_WORDS in text and "<!-- question: " not in text:  # the mark was deleted
            is_question = heading["title"] == source.spec.title
        if is_question or _answer_label(source.id) in text:
            is_inside = True
        elif heading or "**Your answer to `" in text or "<!-- question: " in text:
            is_inside = False
        if is_inside:
            yield cell, is_question


def _without_the_question(text: str, source: Source) -> str:
    """Remove the statement from a question's cell, leaving what the student typed there."""
    listed = _LINES.search(text) or _LINES.search(question_cell(0, source))
    asked = listed[1].split() if listed else []
    typed = []
    for line in _LINES.sub("", text).splitlines():
        if heading := _HEADING.match(line):
            line = line[heading.end() :]
        line = line.replace(_question_marker(source.id), "").replace(_IN_WORDS, "")
        lengths = sorted({int(each.partition(":")[0]) for each in asked}, reverse=True)
        for length in lengths:
            if (start := _line_fingerprint(line.strip()[:length])) in asked:
                asked.remove(start)  # only once, since the answer may repeat a line such as $$
                line = line.strip()[length:]
                break
        typed.append(line)
    return "\n".join(typed)
