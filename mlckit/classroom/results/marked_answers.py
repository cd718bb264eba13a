"""Remembers which version of an answer each row of overrides.csv was written for.

A new row is about the version that the pages showed when it was written, which is that of the last
finished run. A version has two parts: a digest of the student's files, and one of the written
answer alone. It is the same answer while either part is the same.
"""

import json
from collections import Counter
from collections.abc import Iterable

from mlckit.classroom.results.memory import Memory
from mlckit.classroom.runner.record import TOTAL, Answer
from mlckit.classroom.runner.settings import digest

NO_UPLOAD = "nothing"  # the version of each answer of a student who has handed in nothing


def versions_of(answers: Iterable[Answer]) -> dict[str, str]:
    """The version of each answer that was graded, and of the whole submission."""
    versions: dict[str, str] = {}
    for answer in answers:
        if files := answer.stamp.partition("-")[0]:
            text = digest({}, answer.prose.split(), answer.pictures) if answer.prose else files
            versions |= {answer.grade.id: f"{files}-{text}", TOTAL: files}
    return versions


class MarkedAnswers:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._repeats: Counter[str] = Counter()
        self.marked: dict[str, str] = {}  # by row

    def key_of(self, *cells: object) -> str:
        """Know a row by its cells, since rows get sorted. A repeat of a row is a new row."""
        text = json.dumps(cells)
        self._repeats[text] += 1
        key = digest({}, text, self._repeats[text])
        if key in self._memory.marked:
            self.marked[key] = self._memory.marked[key]
        return key

    def has_changed(self, key: str, student: str, exercise: str, version: str) -> bool:
        """Whether an answer, now at `version`, is another than the one that a row was about."""
        seen = self.marked.get(key) or self._memory.shown.get(student, {}).get(exercise) or version
        if seen:
            self.marked[key] = seen
        return bool(version) and {*seen.split("-")}.isdisjoint(version.split("-"))
