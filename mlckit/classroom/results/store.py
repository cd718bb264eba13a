"""The results folder that `--out` names: the class's uploads, and the reports made from them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mlckit.classroom.intake.downloads import feedback_name
from mlckit.classroom.intake.uploads import Uploads
from mlckit.classroom.results import feedback, pages
from mlckit.classroom.results.overrides import COLUMNS
from mlckit.classroom.results.result import Result, as_csv, as_json
from mlckit.classroom.results.sheets import write_table
from mlckit.classroom.results.state import (
    RECORD_FORMAT,
    RunState,
    file_name,
    format_1_students,
    migrate_results,
    parse_record,
    record_path,
)
from mlckit.classroom.runner.settings import Record, digest
from mlckit.core.wire import from_plain
from mlckit.files import errors_with_path, write_atomically, zipped
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import STORED

FORMAT = 2
GRADEBOOK = "gradebook.csv"
COLUMN_ALONE = "gradebook-one-column.csv"
LEADERBOARD = "leaderboard.csv"
WRITTEN = "written.html"
FEEDBACK_ZIP = "feedback.zip"
_RESERVED_NAMES = (
    *("results.json", "grades.csv", "class.html", "feedback", "uploads"),
    *(GRADEBOOK, COLUMN_ALONE, LEADERBOARD, WRITTEN, FEEDBACK_ZIP),
)
_FEEDBACK_PAGE = re.compile(r".*-[0-9a-f]{8}\.html")


class Store:
    """A results folder. Opening one changes nothing; call `begin` before writing to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.overrides_file = folder / "overrides.csv"
        self.state: RunState | None = None
        self._run_file = folder / "run.json"
        self._students_of_format_1: list[object] = []
        if self._run_file.exists():
            self.state = self._read_run()
        elif foreign := [name for name in _RESERVED_NAMES if (folder / name).exists()]:
            raise ValueError(f"{folder / foreign[0]} is not from mlckit. Choose another --out.")
        self.uploads = Uploads(folder / "uploads")

    def _read_run(self) -> RunState:
        """Read run.json. Raise ValueError if it is damaged, or is from a newer release."""
        try:
            run = json.loads(self._run_file.read_bytes())
            state = from_plain(run, RunState, STORED) if run["format"] <= FORMAT else None
            if state and run["format"] == 1:
                self._students_of_format_1, state = format_1_students(run, self.folder, state)
        except (ValueError, KeyError, TypeError) as error:
            problem = f"{self._run_file} is damaged ({error!r})."
            raise ValueError(f"{problem} Choose another --out.") from error
        if not state:
            raise ValueError(f"{self.folder} was written by a newer mlckit. Upgrade the kit.")
        return state

    def begin(self, state: RunState) -> RunState:
        """Create the folder or migrate it to the current format, and return the saved state."""
        if students := self._students_of_format_1:
            state = migrate_results(students, self.folder, self.uploads, state)
        self.save_state(state)
        if not self.overrides_file.exists():
            write_atomically(self.overrides_file, write_table([COLUMNS]))
        return state

    def save_state(self, state: RunState) -> None:
        _write_json(self._run_file, {"format": FORMAT} | STORED.unstructure(state))

    def load_record(self, student: str, id: str) -> Record:
        """Return a student's stored record, or an empty one if it is absent or unusable."""
        with suppress(OSError):
            return parse_record(record_path(self.folder, student, id).read_bytes())
        return Record({})

    def save_record(self, student: str, id: str, record: Record) -> None:
        """Store a record. Exercises that the grader failed on are left out, to be retried."""
        path = record_path(self.folder, student, id)
        data = STORED.unstructure(record.without_ungraded()) | {"format": RECORD_FORMAT}
        if data["exercises"]:
            write_atomically(path, json.dumps(data | {"digest": digest({}, data)}).encode())
        else:
            path.unlink(missing_ok=True)

    def write_scores(self, results: Sequence[Result], seed: int, complete: bool) -> None:
        """Write results.json and grades.csv. `complete` is false while grading is under way."""
        _write_json(self.folder / "results.json", as_json(results, seed, complete))
        write_atomically(self.folder / "grades.csv", as_csv(results))

    def write_gradebook(self, sheets: Mapping[str, bytes | None]) -> Iterator[str]:
        """Write the filled gradebook. Rename any stale copy, and yield a warning about it."""
        for name in (GRADEBOOK, COLUMN_ALONE):
            path = self.folder / name
            if data := sheets.get(name):
                write_atomically(path, data)
            elif path.exists():
                with errors_with_path(path):
                    old = path.replace(path.with_suffix(".stale"))
                yield f"{name} was out of date, so it is now {old.name}. Pass --gradebook again."

    def write_feedback(self, results: Sequence[Result]) -> Iterator[str]:
        """Write each student's page and feedback.zip. Yield a warning for each one left out."""
        returned: dict[str, bytes | Path] = {}
        for result in results:
            link = _feedback_path(result)
            page = feedback.as_page(result, self.load_record(*result.uploader))
            self._write_page(link, page)
            if not result.file or result.score is None:
                continue
            name = feedback_name(result.file, result.system, result.id)
            if not name or name.endswith(".html"):
                returned[name or link] = self.folder / link
            elif data := feedback.feedback_file(name, result, page):
                returned[name] = data
            else:
                yield (
                    f"{FEEDBACK_ZIP} has nothing for {result.student}, since Canvas would name it "
                    f"after their {Path(name).suffix or 'last'} file. Send them {link} yourself."
                )
        write_atomically(self.folder / FEEDBACK_ZIP, zipped(returned))
        current = {self.folder / _feedback_path(result) for result in results}
        for path in set(self.folder.glob("feedback/*")) - current:
            if _FEEDBACK_PAGE.fullmatch(path.name):  # of someone who was removed or renamed
                path.unlink()

    def write_class_pages(
        self, results: Sequence[Result], sources: Sequence[Source], seed: int, warnings: list[str]
    ) -> None:
        """Write class.html, and written.html if any written question was graded."""
        graded = {grade.id for grade in results[0].grades}
        written = [source for source in sources if source.is_written and source.id in graded]
        if written:
            self._write_page(WRITTEN, pages.written_answers(written, results, self.load_record))
        else:
            (self.folder / WRITTEN).unlink(missing_ok=True)
        links = list(map(_feedback_path, results))
        overview = pages.overview(results, links, seed, warnings, [s.id for s in written])
        self._write_page("class.html", overview)

    def _write_page(self, name: str, html: str) -> None:
        write_atomically(self.folder / name, html.encode(errors="replace"))


def _feedback_path(result: Result) -> str:
    return f"feedback/{file_name(result.student, result.id)}.html"


def _write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode())
