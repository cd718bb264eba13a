"""Reads the instructor's overrides.csv, and applies it to the results.

Each row applies to the version of the answer that the pages showed when the row was written, which
is the version in the last finished run. If a written answer changes after that, its old mark no
longer counts. If code changes, the row still counts, with a warning.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlckit.classroom.results.people import People, Person
from mlckit.classroom.results.result import Result
from mlckit.classroom.results.sheets import as_number, encoding_notes, read_sheet
from mlckit.classroom.results.state import RunState
from mlckit.classroom.runner.settings import TOTAL, digest
from mlckit.grading.grade import Grade
from mlckit.text import listed

COLUMNS = ("student", "exercise", "score", "late", "note")
_REMOVE = ("remove", "removed")  # in place of a score
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False, "": None}

NO_UPLOAD = "nothing"  # the version of each answer of a student who has handed in nothing


@dataclass(frozen=True)
class Override:
    """One row of overrides.csv. `place` gives its file and row number, for messages."""

    place: str
    student: str
    exercise: str
    score: float | None
    late: bool | None
    note: str
    removes: bool  # whether it takes the student out of the class

    def refers_to(self, result: Result) -> bool:
        """Return whether this row gives the name or the id of a result's student."""
        # grades.csv puts an apostrophe before a name that a spreadsheet would run.
        written = {self.student.casefold(), self.student.casefold().removeprefix("'")}
        return bool(
            written & {text.casefold() for text in (result.student, result.name, result.id)}
        )


class OverrideVersions:
    """Tracks which version of an answer each row of overrides.csv was written for."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._repeats: Counter[str] = Counter()
        self.marked: dict[str, str] = {}  # by row

    def key_of(self, *cells: object) -> str:
        """Return a key for a row that survives sorting. Each repeat of a row has its own key."""
        text = json.dumps(cells)
        self._repeats[text] += 1
        key = digest({}, text, self._repeats[text])
        if key in self._state.marked:
            self.marked[key] = self._state.marked[key]
        return key

    def has_changed(self, key: str, student: str, exercise: str, version: str) -> bool:
        """Return whether an answer, now at `version`, has changed since a row was written."""
        seen = self.marked.get(key) or self._state.shown.get(student, {}).get(exercise) or version
        if seen:
            self.marked[key] = seen
        return bool(version) and {*seen.split("-")}.isdisjoint(version.split("-"))


def read_overrides(path: Path, encoding: str | None) -> tuple[list[Override], list[str]]:
    """Return the rows, and any note on the file's encoding. Raise ValueError for a bad row."""

    needed = {"student", "score"}
    sheet = read_sheet(path, lambda s: needed <= {*s.titles}, "student and score", encoding)
    titles = sheet.titles
    overrides = []
    for number in sheet.body:
        row = defaultdict(str, zip(titles, sheet.row(number), strict=False))
        place = f"{path}, row {number + 1}"
        score = as_number(row["score"])
        if any(sheet.row(number)[len(titles) :]):
            raise ValueError(f"{place} has more cells than the header. Quote a cell with a comma.")
        if not row["student"]:
            raise ValueError(f"{place} names no student.")
        removes = row["score"].lower() in _REMOVE
        if removes and row["exercise"]:
            raise ValueError(f"{place}: only a whole student can be removed. Leave exercise empty.")
        if row["score"] and not removes and (score is None or score < 0):
            raise ValueError(f"{place}: the score {row['score']!r} is not a number of 0 or more.")
        if row["late"].lower() not in _YES_OR_NO:
            raise ValueError(f"{place}: late must be yes, no or empty, but is {row['late']!r}.")
        late = _YES_OR_NO[row["late"].lower()]
        overrides.append(
            Override(place, row["student"], row["exercise"], score, late, row["note"], removes)
        )
    return overrides, encoding_notes(path, sheet)


def removed_students(
    results: Sequence[Result], overrides: Sequence[Override], people: People
) -> set[str]:
    """Return the names of the submissions that the overrides remove from the class."""
    removals = (override for override in overrides if override.removes)
    found = (_matching_results(override, results, people) for override in removals)
    return {matched[0].student for matched in found if len(matched) == 1 and matched[0].file}


def apply_overrides(
    results: Sequence[Result],
    overrides: Sequence[Override],
    people: People,
    versions: OverrideVersions,
    written: Collection[str],
) -> tuple[list[Result], list[str]]:
    """Return the results with the overrides applied, and a warning for each doubtful row.

    A row that names someone in the gradebook who has no submission creates a result for them.
    `written` holds the ids of the written questions.
    """
    adjusted = {(result.student, result.id): result for result in results}
    warnings = []
    scored_at: dict[object, str] = {}  # the row that last scored each student's exercise
    unused = []
    # A member's own result starts from the group's, so the groups' overrides go first.
    for override in sorted(overrides, key=lambda each: not any(map(each.refers_to, results))):
        exercise = override.exercise
        row = versions.key_of(override.student.casefold(), exercise, override.score, override.note)
        matched = _matching_results(override, list(adjusted.values()), people)
        if problem := _why_not_used(override, matched):
            warnings.append(f"{override.place} was not used: {problem}.")
            continue
        (result,) = matched
        who = result.student, result.id
        if override.late is not None:
            result = replace(result, late=override.late)
        version = result.versions.get(exercise, "") if result.uploader[0] else NO_UPLOAD
        has_changed = versions.has_changed(row, result.uploader[0], exercise, version)
        if has_changed and exercise in written:
            if override.score is not None:
                result = replace(result, rewritten=result.rewritten | {exercise})
            unused.append((override, who))
        else:
            if override.score is not None:
                result = replace(result, overrides=result.overrides | {exercise: override.score})
                earlier_row = scored_at.get((who, exercise))
                for why in _score_warnings(override, result, has_changed, earlier_row):
                    warnings.append(f"{override.place}: {why}. It was used; is it meant?")
                scored_at[who, exercise] = override.place
            if override.note:
                notes = (*result.comments.get(exercise, ()), override.note)
                result = replace(result, comments=result.comments | {exercise: notes})
        adjusted[who] = result
    warnings += [
        f"{override.place} was not used: {who[0]} has changed the answer to {override.exercise} "
        "since. Read it in written.html, and then change that row or add a new one."
        for override, who in unused
        if override.exercise not in adjusted[who].overrides
    ]
    return list(adjusted.values()), warnings


def _score_warnings(
    override: Override, result: Result, has_changed: bool, earlier_row: str | None
) -> Iterator[str]:
    """Yield each reason why a row's score may be a mistake."""
    most = {grade.id: grade.max_score for grade in result.grades} | {TOTAL: result.max_score}
    if (override.score or 0) > most[override.exercise]:
        yield f"{override.score:g} is above the maximum of {most[override.exercise]}"
    if earlier_row:
        what = override.exercise or "the total"
        yield f"this replaces {earlier_row}, which also scores {what} for {result.student}"
    if has_changed:
        yield f"{result.student} has uploaded other work since this row was written"


def _matching_results(
    override: Override, results: Sequence[Result], people: People
) -> list[Result]:
    """Return the results that a row may refer to, using the gradebook's names if it has any."""
    matched = [result for result in results if override.refers_to(result)]
    if not results or not (persons := people.find_by_name(override.student)):
        return matched
    matches = list(zip(results, people.match(results), strict=True))
    groups = [result for result, match in matches if match.is_group]
    for person in persons:
        own = [r for r, match in matches if person in match.people and not match.is_group]
        own += [
            r
            for r in matched
            if (r.system, r.id) == (people.format.system, person.id) and r not in groups
        ]
        group = next((r for r, match in matches if person in match.people), None)
        matched += own[:1] or [_without_an_upload(person, people.format.system, group, results[0])]
    return list({(result.student, result.id): result for result in matched}.values())


def _without_an_upload(person: Person, system: str, group: Result | None, like: Result) -> Result:
    """Return a result for a person with no upload: a copy of their group's, or all zeros."""
    if group:
        return replace(group, student=person.name, system=system, id=person.id, file="")
    why = "Nothing was uploaded."
    blanks = tuple(
        Grade(g.id, "missing", 0, g.max_score, g.ran_on, message=why) for g in like.grades
    )
    return Result(person.name, "", blanks, None, system, person.id, late_penalty=like.late_penalty)


def _why_not_used(override: Override, matched: Sequence[Result]) -> str:
    """Return the reason why a row cannot be applied, or "" if it can."""
    student = override.student
    if not matched:
        return f"no submission is from {student}, and no gradebook has a row for them"
    if len(matched) > 1:
        names = listed(result.label for result in matched)
        return f"{student} could be {names}. Write the name or id that only one has"
    (result,) = matched
    if override.removes and not result.file:
        return f"{student} has no submission of their own to remove"
    if override.exercise not in (TOTAL, *(grade.id for grade in result.grades)):
        return f"{override.exercise} is not being graded"
    if override.score is None and not (result.file or result.answered or result.overrides):
        return f"{student} has no submission, so the row needs a score"
    return ""
