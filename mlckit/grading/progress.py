"""Each exercise's best score, in a file of its own, so that two notebooks never collide."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import platformdirs

from mlckit.display import Displayed
from mlckit.files import STATE_FOLDER, write_atomically
from mlckit.grading.catalogue import Source, find, in_course_order
from mlckit.grading.grade import Grade, Status
from mlckit.records.serialize import STORED, from_plain

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    id: str
    chapter: str
    title: str
    status: Status  # "missing" until a first attempt, and "unmarked" for a written question
    score: float
    max_score: float


@dataclass(frozen=True, repr=False)
class Progress(Displayed):
    entries: tuple[Entry, ...]
    # A saved notebook keeps the picture, and not the scores that came later.
    read_at: datetime = field(default_factory=lambda: datetime.now().astimezone(), compare=False)

    @property
    def passed(self) -> list[str]:
        return [entry.id for entry in self.entries if entry.status == "passed"]


def progress_folder() -> Path:
    """Where progress is kept: in the current course folder, or with the user's app data."""
    if home := os.environ.get("MLCKIT_HOME"):
        return Path(home) / "progress"
    here = Path.cwd()
    states = (folder / STATE_FOLDER for folder in (here, *here.parents))
    state = next((s for s in states if s.is_dir()), platformdirs.user_data_path("mlckit"))
    return state / "progress"


def _file(source: Source) -> Path:
    name = source.id if source.built_in else f"{source.chapter}.{source.id}"
    return progress_folder() / f"{name}.json"


def _read(path: Path) -> Entry:
    data = json.loads(path.read_bytes())
    if data["format"] != FORMAT:
        raise NotImplementedError(f"it has format {data['format']}, from a newer mlckit")
    entry = from_plain(data, Entry, STORED)
    if not 0 <= entry.score <= entry.max_score:
        raise ValueError("its score makes no sense")
    return entry


def record(source: Source, grade: Grade) -> None:
    """Keep the best attempt. A failure to save is a warning: the grade matters more."""
    path = _file(source)
    try:
        try:
            best = _read(path)
            if (best.status == "passed", best.score) >= (grade.ok, grade.score):
                return
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            path.replace(path.with_suffix(".damaged"))
        marks = grade.status, grade.score, grade.max_score
        entry = Entry(source.id, source.chapter, source.spec.title, *marks)
        write_atomically(path, json.dumps({"format": FORMAT, **vars(entry)}, indent=1).encode())
    except (OSError, NotImplementedError) as error:
        warnings.warn(f"Your progress was not saved to {path}: {error}", stacklevel=3)


def progress(ids: Sequence[str] | None = None, source: str | Path | None = None) -> Progress:
    """Your best scores: on the exercises `ids`, or those of the folder `source`, or else on all."""
    chosen = in_course_order(source) if ids is None else [find(name, source) for name in ids]
    entries = {
        _file(s): Entry(
            s.id,
            s.chapter,
            s.spec.title,
            "unmarked" if s.is_written else "missing",
            0,
            s.spec.points,
        )
        for s in chosen
    }
    others_too = ids is None and source is None
    for path in sorted(progress_folder().glob("*.json")):
        try:
            if others_too or path in entries:
                entries[path] = _read(path)
        except (OSError, ValueError, KeyError, TypeError, NotImplementedError) as error:
            warnings.warn(f"Skipped the progress file {path}: {error!r}", stacklevel=2)
    return Progress(tuple(entries.values()))
