"""Writes one student's feedback, as a web page or in the file type that Canvas will return."""

import io
import json
import re
import tarfile
import textwrap
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from markupsafe import Markup

from mlckit.classroom.results.result import Result
from mlckit.classroom.runner.settings import TOTAL, Answer, Record
from mlckit.core.display import render
from mlckit.core.listing import nest_html
from mlckit.files import zipped
from mlckit.grading.grade import GLYPHS, Grade, grade_card, round_score
from mlckit.grading.prose import answer_html
from mlckit.models.graph import Model, graph_html

# A notebook's "To do" and "Not right yet" are for work that can still change.
_FINAL_HEADLINES = {"missing": "No answer", "failed": "Not right"}
_TEXT_SUFFIXES = (".txt", ".md", ".json")
_TAR_COMPRESSION = {".tar": "", ".tgz": "gz", ".gz": "gz", ".bz2": "bz2", ".xz": "xz"}
_COLUMNS = 90


def remarks(result: Result, per_exercise: bool = True) -> Iterator[str]:
    """Yield the remarks on a result, such as overrides, lateness and notes.

    `per_exercise=False` leaves out the overrides and comments that belong to one exercise.
    """
    if result.problem:
        yield result.problem
    for name, score in result.overrides.items():
        if per_exercise or name == TOTAL:
            what = "the total" if name == TOTAL else name
            yield f"The instructor set {what} to {round_score(score)}."
    if result.late:
        cost = f", which cost {result.penalty} points" if result.penalty else ""
        yield f"Handed in late{cost}."
    yield from result.all_notes if per_exercise else result.notes + result.comments.get(TOTAL, ())
    yield from result.discrepancies


def as_page(result: Result, record: Record) -> str:
    """Return a student's feedback as an HTML page."""
    sections = []
    for grade, own in zip(result.marks, result.grades, strict=True):
        answer = record.exercises.get(grade.id, Answer(grade))
        facts = {
            "picture": answer.structure and _program_html(answer.structure),
            "file": answer.file,
            "shown": answer.shown,
            "prose": answer_html(answer.prose, answer.pictures),
        }
        sections.append(_card(result, grade, own) | facts)
    notes = list(remarks(result, per_exercise=False))
    return render(
        "feedback.html", result=result, total=_total_text(result), sections=sections, notes=notes
    )


def feedback_file(name: str, result: Result, page: str) -> bytes | None:
    """Return the feedback in the file type that `name` implies, or None if it is unsupported."""
    suffix = PurePosixPath(name).suffix.lower()
    html = page.encode(errors="replace")
    if suffix in (".html", ".htm"):
        return html
    if suffix == ".zip":
        return zipped({"feedback.html": html})
    if suffix in _TAR_COMPRESSION:
        return _in_a_tar_file(html, _TAR_COMPRESSION[suffix])
    sections = _text_sections(result)
    if suffix == ".ipynb":
        return _as_notebook(sections)
    text = "\n\n".join(f"{heading}\n\n{body}".strip() for heading, body in sections)
    if suffix == ".py":
        text = "\n".join(f"# {line}".rstrip() for line in text.splitlines())
        text = f"# coding: utf-8\n{text}"  # a student's name must not act as a coding line
    elif suffix not in _TEXT_SUFFIXES:
        return None
    return f"{text}\n".encode(errors="replace")


def _total_text(result: Result) -> str:
    if result.score is None:
        return result.total
    so_far = ", so far" if result.pending else ""
    return f"{result.score} of {result.max_score} points{so_far}"


def _card(result: Result, grade: Grade, own: Grade) -> dict[str, Any]:
    """Return one exercise's card. `grade` includes any override, and `own` is the grader's."""
    card: dict[str, Any] = grade_card(grade)
    card["headline"] = _FINAL_HEADLINES.get(grade.status, card["headline"])
    if grade.id in result.overrides:
        card["headline"] = "Marked by the instructor"
        card["notes"] = [f"The grader gave {own.score}."] if own.parts else []
    return card | {"comments": result.comments.get(grade.id, ())}


def _program_html(model: Model) -> Markup:
    if model.graphs:
        return graph_html(model.graph)
    return Markup().join(map(nest_html, model.nests.values()))


def _text_sections(result: Result) -> Iterator[tuple[str, str]]:
    """Yield a heading and a body for the total, and then for each exercise.

    Text from a student never goes into a heading, where a notebook would render it as markup.
    """
    yield (
        f"Feedback: {_total_text(result)}",
        _wrap(f"For {result.student}.", *remarks(result, per_exercise=False)),
    )
    for grade, own in zip(result.marks, result.grades, strict=True):
        card = _card(result, grade, own)
        lines = [f"{card['headline']}.", *filter(None, [grade.message])]
        lines += [f"{GLYPHS[status]} {title} ({marks})" for status, title, marks in card["parts"]]
        lines += [f"\n{finding}" for finding in grade.findings]
        lines += card["notes"]
        lines += [f"\nFrom the instructor: {comment}" for comment in card["comments"]]
        yield card["detail"], _wrap(*lines)


def _wrap(*paragraphs: str) -> str:
    """Join paragraphs and wrap their lines, keeping each line's indentation."""
    lines = "\n".join(paragraphs).replace("\0", "").splitlines()
    wrapped = []
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip()))
        wrapped.append(textwrap.fill(line, _COLUMNS, subsequent_indent=indent[: _COLUMNS // 2]))
    return "\n".join(wrapped)


def _as_notebook(sections: Iterator[tuple[str, str]]) -> bytes:
    """Return the sections as a notebook of Markdown cells, with each body in a code fence."""
    cells: list[object] = []
    for heading, body in sections:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
        source = f"{'##' if cells else '#'} {heading}\n\n{fence}text\n{body}\n{fence}"
        cells.append({"cell_type": "markdown", "metadata": {}, "source": source})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"cells": cells, "metadata": {"kernelspec": kernel}}
    return json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 4}, indent=1).encode()


def _in_a_tar_file(html: bytes, compression: str) -> bytes:
    stream = io.BytesIO()
    with tarfile.TarFile.open(fileobj=stream, mode=f"w:{compression}") as archive:  # type: ignore[call-overload]
        member = tarfile.TarInfo("feedback.html")
        member.size = len(html)
        archive.addfile(member, io.BytesIO(html))
    return stream.getvalue()
