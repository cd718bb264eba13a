"""`mk.progress`: a student's best score on each exercise.

Each score is saved in a file of its own, so two notebooks never overwrite each other's progress.
"""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from pathlib import Path

import platformdirs

from mlckit.core.display import Displayed, render
from mlckit.core.wire import from_plain
from mlckit.files import STATE_FOLDER, write_atomically
from mlckit.grading.catalogue import Source, find, in_course_order
from mlckit.grading.grade import GLYPHS, STORED, Grade, Status, color_of, round_score
from mlckit.text import plural

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """The best score on one exercise. Its fields are the keys of the saved file."""

    id: str
    chapter: str
    title: str
    status: Status  # "missing" until a first attempt, and "unmarked" for a written question
    score: float
    max_score: float


@dataclass(frozen=True, repr=False)
class Progress(Displayed):
    """The best scores on a set of exercises, displayed by chapter."""

    entries: tuple[Entry, ...]
    # The view shows this time, because a saved notebook's output can be out of date.
    read_at: datetime = field(default_factory=lambda: datetime.now().astimezone(), compare=False)

    @property
    def passed(self) -> list[str]:
        """The ids of the exercises that have been passed."""
        return [entry.id for entry in self.entries if entry.status == "passed"]

    def as_html(self) -> str:
        groups = groupby(self.entries, lambda entry: entry.chapter)
        chapters = [list(entries) for _, entries in groups]
        return render(
            "progress.html",
            summary=_summary(self),
            read_at=self.read_at,
            chapters=chapters,
            current=_current_chapter(chapters),
            glyphs=GLYPHS,
            marks=_entry_marks,
            points=_points,
            look=color_of,
        )

    def as_text(self) -> str:
        lines = (f"  {GLYPHS[e.status]} {e.id} ({_entry_marks(e)})" for e in self.entries)
        return "\n".join([_summary(self), *lines])


def progress_folder() -> Path:
    """Return the progress folder: under MLCKIT_HOME, the course folder or the user's app data."""
    if home := os.environ.get("MLCKIT_HOME"):
        return Path(home) / "progress"
    here = Path.cwd()
    states = (folder / STATE_FOLDER for folder in (here, *here.parents))
    state = next((s for s in states if s.is_dir()), platformdirs.user_data_path("mlckit"))
    return state / "progress"


def save_best_score(source: Source, grade: Grade) -> None:
    """Save a grade if it beats the saved one. A failure to save gives only a warning."""
    path = _path_of(source)
    try:
        try:
            best = _read_entry(path)
            if (best.status == "passed", best.score) >= (grade.ok, grade.score):
                return
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            path.replace(path.with_suffix(".damaged"))
        entry = _entry(source, grade.status, grade.score)
        write_atomically(path, json.dumps({"format": FORMAT, **vars(entry)}, indent=1).encode())
    except (OSError, NotImplementedError) as error:
        warnings.warn(f"Your progress was not saved to {path}: {error}", stacklevel=3)


def progress(ids: Sequence[str] | None = None, source: str | Path | None = None) -> Progress:
    """Return your best score on each exercise.

    Args:
        ids: The exercises to show. The default is all of them.
        source: A folder of an instructor's own exercises. The default is the course's.

    Example:
        mk.progress(["vector_add"])
    """
    chosen = in_course_order(source) if ids is None else [find(name, source) for name in ids]
    entries = {_path_of(s): _entry(s, "unmarked" if s.is_written else "missing") for s in chosen}
    include_all = ids is None and source is None
    for path in sorted(progress_folder().glob("*.json")):
        try:
            if include_all or path in entries:
                entries[path] = _read_entry(path)
        except (OSError, ValueError, KeyError, TypeError, NotImplementedError) as error:
            warnings.warn(f"Skipped the progress file {path}: {error!r}", stacklevel=2)
    return Progress(tuple(entries.values()))


def _path_of(source: Source) -> Path:
    name = source.id if source.built_in else f"{source.chapter}.{source.id}"
    return progress_folder() / f"{name}.json"


def _read_entry(path: Path) -> Entry:
    """Read a progress file. Raise NotImplementedError if it is from a newer release."""
    data = json.loads(path.read_bytes())
    if data["format"] != FORMAT:
        raise NotImplementedError(f"it has format {data['format']}, from a newer mlckit")
    entry = from_plain(data, Entry, STORED)
    if not 0 <= entry.score <= entry.max_score:
        raise ValueError("its score makes no sense")
    return entry


def _entry(source: Source, status: Status, score: float = 0) -> Entry:
    return Entry(source.id, source.chapter, source.spec.title, status, score, source.spec.points)


def _points(entries: Sequence[Entry]) -> str:
    """Format the total score of some entries, such as "7/12"."""
    score = round_score(sum(entry.score for entry in entries))
    return f"{score}/{round_score(sum(entry.max_score for entry in entries))}"


def _current_chapter(chapters: Sequence[list[Entry]]) -> list[Entry] | None:
    """Return the chapter to show first: the last one started, or the next if that is finished."""
    last_started = 0
    for position, chapter in enumerate(chapters):
        if any(color_of(entry.status) != "missing" for entry in chapter):
            last_started = position
    for chapter in chapters[last_started:]:
        if any(entry.status not in ("passed", "unmarked") for entry in chapter):
            return chapter
    return chapters[-1] if chapters else None


def _summary(progress: Progress) -> str:
    """Return the headline, such as "3 of 10 exercises passed, 12/40 points"."""
    written = [entry for entry in progress.entries if entry.status == "unmarked"]
    passed = f"{len(progress.passed)} of {len(progress.entries) - len(written)} exercises passed"
    summary = f"{passed}, {_points(progress.entries)} points"
    if written:
        points = round_score(sum(entry.max_score for entry in written))
        summary += (
            f". Your instructor marks {plural(len(written), 'written question')}, worth {points}"
        )
    return summary


def _entry_marks(entry: Entry) -> str:
    score = "–" if entry.status == "unmarked" else entry.score
    return f"{score}/{entry.max_score}"
