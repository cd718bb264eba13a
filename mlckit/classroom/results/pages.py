"""The pages about the whole class, which are for the instructor."""

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import get_args

from mlckit.classroom.results.feedback import remarks
from mlckit.classroom.results.leaderboard import places
from mlckit.classroom.results.result import Result, protections_of
from mlckit.classroom.results.roll import Roll, exactly
from mlckit.classroom.runner.record import Answer, Record
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import UNSCORED, Grade, Status, tidy
from mlckit.views.exercises import look_of
from mlckit.views.page import render
from mlckit.views.prose import answer_html, prose_html

_BINS = 10
_COMMONEST = 4


def written_answers(
    sources: Sequence[Source], results: Sequence[Result], record_of: Callable[[Result], Record]
) -> str:
    """Each written question, with every student's answer to it."""
    answers: dict[str, list[object]] = {source.id: [] for source in sources}
    for result in (result for result in results if result.file):
        record = record_of(result)
        for grade in (grade for grade in result.marks if grade.id in answers):
            answer = record.exercises.get(grade.id, Answer(grade))
            answers[grade.id].append((result, grade, answer_html(answer.prose, answer.pictures)))
    questions = [(s, prose_html(s.spec.statement), answers[s.id]) for s in sources]
    return render("written.html", questions=questions, look=look_of, unscored=UNSCORED)


def protection_summary(results: Sequence[Result]) -> str:
    held = protections_of(results)
    if not held:
        return "No answer was run."
    active, lacking = ([name for name in held if held[name] == on] for on in (True, False))
    warning = f" NOT active: {', '.join(lacking)}." if lacking else ""
    return f"Protections: {', '.join(active)}.{warning}"


@dataclass(frozen=True)
class Mistake:
    name: str
    count: int
    example: str


def overview(
    results: Sequence[Result],
    links: Sequence[str],
    seed: int,
    warnings: Sequence[str],
    written: Collection[str],
) -> str:
    """The class page. `written` are the ids of the written questions."""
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
            "mistakes": _commonest(grades),
        }
        for grades in zip(*(result.marks for result in uploaded), strict=True)
    ]
    return render(
        "class.html",
        students=[(r, link, " ".join(remarks(r))) for r, link in zip(results, links, strict=True)],
        mean=_mean(scores),
        median=tidy(statistics.median(scores)) if scores else "–",
        most=most,
        waiting=len(results) - len(scores),
        bins=bins,
        tallest=max(counts.values(), default=1),
        exercises=exercises,
        places=places(results),
        warnings=warnings,
        roll=Roll(results),
        look=look_of,
        exactly=exactly,
        footer=f"Seed {seed}. {protection_summary(results)}",
    )


def _mean(scores: Sequence[float]) -> float | str:
    return tidy(statistics.mean(scores)) if scores else "–"


def _commonest(grades: Sequence[Grade]) -> list[Mistake]:
    """Count each student's first finding. The others are often its symptoms."""
    firsts = [grade.findings[0] for grade in grades if grade.findings]
    mistakes = []
    for kind, count in Counter(finding.kind for finding in firsts).most_common(_COMMONEST):
        lines = Counter(f.cause for f in firsts if f.kind == kind)
        mistakes.append(Mistake(kind, count, lines.most_common(1)[0][0]))
    return mistakes
