"""The instructor's reports on the whole class: the overview, written answers and leaderboard."""

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, get_args

from mlckit.classroom.results.feedback import remarks
from mlckit.classroom.results.result import Result, protections_of, shown_score
from mlckit.classroom.runner.settings import Answer, Record
from mlckit.core.display import render
from mlckit.grading.cases import has_right_values
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import GLYPHS, UNSCORED, Grade, Status, color_of, round_score
from mlckit.grading.prose import answer_html, prose_html

_BINS = 10
_MAX_MISTAKES = 4

_TABLE_WIDTH = 980  # pixels, after the name and the total
# The widths below are in pixels, for a wide font.
_LETTER = 8.4
_POINT = 4.2
_NARROWEST = 14
_PADDING = 20
_HOVER_ADVICE = "Point at a mark for the exact score."

_NOT_TIMED = "It is new. Pass --leaderboard to time it."


def written_answers(
    sources: Sequence[Source], results: Sequence[Result], record_of: Callable[[str, str], Record]
) -> str:
    """Return the page that shows each written question with every student's answer."""
    answers: dict[str, list[object]] = {source.id: [] for source in sources}
    for result in (result for result in results if result.file):
        record = record_of(*result.uploader)
        for grade in (grade for grade in result.marks if grade.id in answers):
            answer = record.exercises.get(grade.id, Answer(grade))
            answers[grade.id].append((result, grade, answer_html(answer.prose, answer.pictures)))
    questions = [(s, prose_html(s.spec.statement), answers[s.id]) for s in sources]
    return render("written.html", questions=questions, look=color_of, unscored=UNSCORED)


def protection_summary(results: Sequence[Result]) -> str:
    """Return a sentence that says which sandbox protections were active for every submission."""
    held = protections_of(results)
    if not held:
        return "No answer was run."
    active, inactive = ([name for name in held if held[name] == on] for on in (True, False))
    warning = f" NOT active: {', '.join(inactive)}." if inactive else ""
    return f"Protections: {', '.join(active)}.{warning}"


def overview(
    results: Sequence[Result],
    links: Sequence[str],
    seed: int,
    warnings: Sequence[str],
    written: Collection[str],
) -> str:
    """Return the class page. `written` holds the ids of the written questions."""
    scores = [r.score for r in results if r.score is not None and not r.pending]
    most = results[0].max_score
    counts = Counter(min(_BINS - 1, int(_BINS * score / (most or 1))) for score in scores)
    bins = [(100 * n // _BINS, 100 * (n + 1) // _BINS, counts[n]) for n in range(_BINS)]
    uploaded = [result for result in results if result.file] or results
    exercises = [
        {
            "id": grades[0].id,
            "is_written": grades[0].id in written,
            "mean": _mean([grade.score for grade in grades if grade.status not in UNSCORED]),
            "most": grades[0].max_score,
            "statuses": [(s, sum(grade.status == s for grade in grades)) for s in get_args(Status)],
            "mistakes": _common_mistakes(grades),
        }
        for grades in zip(*(result.marks for result in uploaded), strict=True)
    ]
    return render(
        "class.html",
        students=[(r, link, " ".join(remarks(r))) for r, link in zip(results, links, strict=True)],
        mean=_mean(scores),
        median=round_score(statistics.median(scores)) if scores else "–",
        most=most,
        waiting=len(results) - len(scores),
        bins=bins,
        tallest=max(counts.values(), default=1),
        exercises=exercises,
        places=places(results),
        warnings=warnings,
        roll=ScoreTable(results),
        look=color_of,
        exactly=_exact_score,
        footer=f"Seed {seed}. {protection_summary(results)}",
    )


class ScoreTable:
    """Formats the class page's scores in as much detail as fits across a laptop's screen.

    If the full form does not fit, the table is dense: its headings are vertical, and it uses the
    first of the shorter forms that fits.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self._rows = [(result, result.marks) for result in results]
        self._form = "full"
        names = (_width(grade.id) for grade in results[0].grades)
        self.is_dense = (
            sum(width + _PADDING for width in map(max, names, self._widths())) > _TABLE_WIDTH
        )
        if self.is_dense:
            for form in ("short", "rounded", "symbols"):
                self._form = form
                if sum(max(_NARROWEST, width + 4) for width in self._widths()) <= _TABLE_WIDTH:
                    break

    def cell(self, result: Result, grade: Grade) -> str:
        """Return the text for one score. An overridden number gets a star, but a symbol none."""
        if self._form == "symbols" or (self._form != "full" and grade.status in UNSCORED):
            return GLYPHS[grade.status]
        text = round_score(round(grade.score, 1)) if self._form == "rounded" else shown_score(grade)
        return f"{text}*" if grade.id in result.overrides else str(text)

    @property
    def notes(self) -> list[str]:
        """The legend for the symbols that the table uses."""
        used = {self.cell(result, grade) for result, marks in self._rows for grade in marks}
        signs = [f"{glyph} {status}" for status, glyph in GLYPHS.items() if glyph in used]
        if any("*" in text for text in used):
            signs.append("* set in overrides.csv")
        advice = [_HOVER_ADVICE] if self._form in ("rounded", "symbols") else []
        return [", ".join(signs), *advice] if signs else advice

    def _widths(self) -> Iterator[float]:
        """Yield the width in pixels of each exercise's widest score."""
        rows = ([_width(self.cell(result, g)) for g in marks] for result, marks in self._rows)
        return map(max, zip(*rows, strict=True))


class Place(NamedTuple):
    """One row of the leaderboard. The field names are the columns of leaderboard.csv."""

    exercise: str
    rank: int
    student: str
    times_numpy: float


def places(results: Sequence[Result]) -> list[Place]:
    """Rank the answers by speed. Ratios are rounded to two places, and equal ones share a rank."""
    ratios = [
        (grade.id, round(grade.speed.ratio, 2), result.student)
        for result in results
        for grade in result.grades
        if grade.speed and grade.speed.ratio
    ]
    return sorted(
        Place(name, 1 + sum(other == name and r > ratio for other, r, _ in ratios), student, ratio)
        for name, ratio, student in ratios
    )


def leaderboard_warnings(results: Sequence[Result], sources: Sequence[Source]) -> Iterator[str]:
    """Yield a line for each correct answer that is not on the leaderboard, with the reason."""
    timed = {source.id for source in sources if source.spec.timed is not None}
    for result in results:
        for grade in (g for g in result.grades if g.id in timed and has_right_values(g)):
            if not grade.speed or grade.speed.problem:
                why = grade.speed.problem if grade.speed else _NOT_TIMED
                first_line = str(why).partition("\n")[0]
                yield f"{result.student} is not on the leaderboard of {grade.id}. {first_line}"


def _mean(scores: Sequence[float]) -> float | str:
    return round_score(statistics.mean(scores)) if scores else "–"


def _common_mistakes(grades: Sequence[Grade]) -> Iterator[tuple[str, int, str]]:
    """Yield the commonest kinds of first finding, each with its count and its commonest cause.

    A student's later findings are often symptoms of the first.
    """
    firsts = [grade.findings[0] for grade in grades if grade.findings]
    for kind, count in Counter(finding.kind for finding in firsts).most_common(_MAX_MISTAKES):
        yield kind, count, statistics.mode(f.cause for f in firsts if f.kind == kind)


def _exact_score(grade: Grade) -> str:
    return grade.status if grade.status in UNSCORED else f"{grade.score} of {grade.max_score}"


def _width(text: str) -> float:
    return sum(_POINT if letter == "." else _LETTER for letter in text)
