"""Fills one column of a gradebook that the instructor exported from Canvas or Moodle.

Every other byte of the export stays as it was. A row is filled only if it matches one submission
beyond doubt; every other row gets a warning.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlckit.classroom.results.people import Match, People, Person
from mlckit.classroom.results.result import Result
from mlckit.classroom.results.sheets import (
    FORMATS,
    Format,
    Sheet,
    as_number,
    encoding_notes,
    plain_title,
    read_sheet,
)
from mlckit.grading.grade import round_score

_PERSON = re.compile(r"student|.*name|.*login.*|.*github.*|sis user id|.*mail.*|.*courriel.*|nom.*")
_GROUP = re.compile(
    r"group(.?name)?|gruppe|groupe|grupo|gruppo|groep|grupa|группа|小组|分组|组|グループ"
)
_TEST_STUDENT = ("student, test", "test student")


@dataclass(frozen=True)
class FilledGradebook:
    """The filled copy of an export, with the number of rows that were filled."""

    data: bytes
    count: int
    warnings: list[str]
    column_alone: bytes | None  # a copy without other scores, if an import would apply them too


class Gradebook:
    """An exported gradebook. Raises ValueError if its layout or its column is unclear."""

    def __init__(
        self,
        path: Path,
        column: str | None,
        scale: bool = False,
        encoding: str | None = None,
        groups: Path | None = None,
    ) -> None:
        wanted = ", or ".join(each.known_by for each in FORMATS)
        self._path = path
        self._scale = scale
        self._sheet = sheet = read_sheet(path, _detect_format, wanted, encoding)
        self.notes = encoding_notes(path, sheet)
        self._format, self._id_column = _detect_format(sheet) or (FORMATS[0], 0)
        self._titles = sheet.titles
        self._column = self._find_column(column)
        ids = {n: found for n in sheet.body if (found := self._id_in(n))}
        if repeated := [id for id, count in Counter(ids.values()).items() if count > 1]:
            raise ValueError(f"{path} has more than one row for the id {repeated[0]}.")
        possible = self._format.full_marks(sheet, ids, self._column)
        self._points_possible = next(filter(None, map(as_number, possible)), 0)
        if scale and not self._points_possible:
            raise ValueError(f"--scale needs the points possible, which {path} does not give.")
        self._first_row = min(ids, default=len(sheet.raw))
        people = [self._person(row, id) for row, id in ids.items()]
        anonymous = re.sub(r"\d+$", "", sheet.row(self._first_row)[self._id_column]) if ids else ""
        if groups:
            wanted = "group_name, and canvas_user_id or name"
            listing = read_sheet(groups, lambda s: all(_group_columns(s)), wanted, encoding)
            self.notes += encoding_notes(groups, listing)
            people = _with_groups(People(people, self._format), listing)
        self.people = People(people, self._format, anonymous)

    def fill(
        self, results: Sequence[Result], earlier: "Gradebook | None" = None
    ) -> FilledGradebook:
        """Write the scores into the sheet. `earlier` is the copy that the last run filled."""
        sheet = self._sheet
        comma = self._uses_decimal_comma()
        matches = self.people.match(results)
        owners, warnings = _results_by_person(results, matches)
        filled = []
        for person, result in owners.items():
            who = result.label if person.id == result.id or not person.group else person.label
            cells = self._cells(person.row)
            if sheet.row(person.row)[self._column].upper() == "EX":
                warnings.append(f"Left excused: {who}.")
            elif result.pending or result.score is None:
                waiting = ", ".join(f"{grade.id} is {grade.status}" for grade in result.pending[:3])
                warnings.append(f"Left as it was: {who}, whose {waiting}.")
            elif not self._format.takes_numbers(cells):
                warnings.append(f"Left as it was, since its grade is a scale's item: {who}.")
            else:
                factor = (
                    self._points_possible / result.max_score
                    if self._scale and result.max_score
                    else 1
                )
                score = round_score(result.score * factor)
                resent = earlier is not None and earlier._has_other_score(person, cells, score)
                if why := self._format.why_skipped(cells, score, self._points_possible, resent):
                    warnings.append(f"{self._format.system.title()} will skip {who}: {why}.")
                text = str(score).replace(".", ",") if comma else str(score)
                sheet.put(person.row, self._column, text)
                filled.append(person.row)
        matched = {person for match in matches for person in match.people}
        for person in self.people.all:
            if person not in matched and plain_title(person.name) not in _TEST_STUDENT:
                warnings.append(f"No submission, so left as it was: {person.label}.")
        if results and self._points_possible not in (0, results[0].max_score) and not self._scale:
            warnings.append(
                f"The gradebook's column is out of {self._points_possible:g}, but these scores "
                f"are out of {results[0].max_score}. They went in as they are; "
                "--scale converts them."
            )
        warnings += self._format.header_warnings(self._titles)
        return FilledGradebook(sheet.to_bytes(), len(filled), warnings, self._column_alone(filled))

    def _column_alone(self, filled: Sequence[int]) -> bytes | None:
        """Return the filled rows, with only the identifying columns and the score column."""
        if not (known := self._format.student_columns):
            return None
        sheet = self._sheet
        named = (n for n, title in enumerate(self._titles) if title in known)
        identity = {self._id_column, max(0, self._id_column + self._format.name_offset), *named}
        heading = [sheet.header, *(n for n in sheet.body if n < self._first_row)]
        return sheet.cut([*heading, *sorted(filled)], sorted({*identity, self._column})).to_bytes()

    def _has_other_score(self, person: Person, export: dict[str, str], score: float) -> bool:
        """Return whether this copy was filled from the same export, but with another score."""
        if not (same := self.people.by_id.get(person.id)):
            return False
        cells = self._cells(same.row)
        title = self._titles[self._column]
        changed = [column for column in cells | export if cells.get(column) != export.get(column)]
        return changed == [title] and as_number(cells[title]) != score

    def _cells(self, row: int) -> dict[str, str]:
        """Return a row's cells by column title."""
        return dict(zip(self._titles, self._sheet.row(row), strict=False))

    def _find_column(self, wanted: str | None) -> int:
        """Return the index of the column to fill. Raise ValueError unless exactly one matches."""
        titles = dict(enumerate(self._titles))
        header = self._sheet.row(self._sheet.header)
        short_titles = self._format.short_titles
        assignments = {n: short for n, title in titles.items() if (short := short_titles(title))}
        if wanted is not None:
            wanted = plain_title(wanted)
            columns = [n for n, title in titles.items() if title == wanted]
            columns = columns or [n for n, short in assignments.items() if wanted in short]
        else:
            columns = [n for n, title in titles.items() if self._format.takes_scores(title)]
        if len(columns) == 1 and columns[0] != self._id_column:
            return columns[0]
        choices = ", ".join(repr(header[n]) for n in assignments or titles if titles[n])
        problem = "which column to fill" if wanted is None else f"which column is {wanted!r}"
        advice = f"Pass --column with one of: {choices}."
        raise ValueError(f"It is not clear {problem} in {self._path}. {advice}")

    def _id_in(self, row: int) -> str:
        """Return the student id in a row, or "" if the row is not a student's."""
        cell = self._sheet.row(row)[self._id_column]
        if re.fullmatch(r"\d[.,]?\d*E\+\d+", cell, re.IGNORECASE):
            raise ValueError(
                f"{self._path}, row {row + 1}: a spreadsheet has rounded the ID to {cell}. "
                "Export the gradebook again, and use it unchanged."
            )
        return self._format.id_in(cell)

    def _uses_decimal_comma(self) -> bool:
        """Return whether the sheet writes its decimals with a comma."""
        rows = map(self._sheet.row, self._sheet.body)
        cells = (cell for row in rows for cell in row[self._id_column + 1 :])
        marks = Counter(m[1] for cell in cells if (m := re.fullmatch(r"\d+([.,])\d\d?", cell)))
        return marks.most_common(1)[0][0] == "," if marks else self._sheet.separator == ";"

    def _person(self, row: int, id: str) -> Person:
        names = []
        group = ""
        for n, (title, cell) in enumerate(zip(self._titles, self._sheet.row(row), strict=False)):
            beside_id = n == self._id_column + self._format.name_offset != self._column
            if _GROUP.fullmatch(title):
                group = cell
            elif cell and (beside_id or _PERSON.fullmatch(title)):
                names.append(cell.partition("@")[0])
        return Person(row, id, tuple(names), group)


def _results_by_person(
    results: Sequence[Result], matches: Sequence[Match]
) -> tuple[dict[Person, Result], list[str]]:
    """Return each person's result, and a warning for each result that matches no row.

    A student's own submission takes priority over their group's.
    """
    owners = {}
    warnings = []
    claims = Counter((person, m.is_group) for m in matches for person in m.people)
    for result, match in zip(results, matches, strict=True):
        people = [p for p in match.people if not (match.is_group and claims[p, False])]
        clash = any(claims[person, match.is_group] > 1 for person in people)
        if clash or not match.people:
            why = "two submissions match one row" if clash else match.why_not
            warnings.append(f"Not in the gradebook: {result.label}, with {result.total}; {why}.")
        else:
            owners.update(dict.fromkeys(people, result))
    return owners, warnings


def _detect_format(sheet: Sheet) -> tuple[Format, int] | None:
    """Return the sheet's format and its id column, or None if `sheet.header` is not a header."""
    titles = sheet.titles
    if sum(map(bool, titles)) > 1:
        for each in FORMATS:
            if (column := each.id_column(sheet, titles)) is not None:
                return each, column
    return None


def _group_columns(sheet: Sheet) -> tuple[list[int], list[int]]:
    """Return the columns that may name a group, and those that may identify its member."""
    titles = list(enumerate(sheet.titles))
    group = [n for n, title in titles if _GROUP.fullmatch(title)]
    ids = [n for n, title in titles if title in ("canvas_user_id", "id")]
    return group, ids + [n for n, title in titles if _PERSON.fullmatch(title) and n not in group]


def _with_groups(people: People, sheet: Sheet) -> list[Person]:
    """Return the people with their groups set from a sheet, such as a Canvas group export."""
    groups = {}
    (group, *_), who = _group_columns(sheet)
    for cells in map(sheet.row, sheet.body):
        named = next(filter(None, (cells[n] for n in who)), "")
        found = people.find_by_name(named) or people.find_by_name(
            people.format.id_in(named) or named
        )
        if len(found) == 1:
            groups[found[0]] = cells[group]
    return [replace(person, group=groups.get(person, person.group)) for person in people.all]
