"""Times a marked submission for the leaderboard. Its scores are already made, and stay."""

from collections.abc import Sequence
from dataclasses import replace

from mlckit.classroom.intake.roster import Submission
from mlckit.classroom.marking.settings import Settings
from mlckit.classroom.marking.submission import Files, Record, mark
from mlckit.grading.catalogue import Source
from mlckit.grading.rubric import Grade
from mlckit.grading.speed import worth_timing


def untimed(record: Record, sources: Sequence[Source]) -> list[Source]:
    """The exercises in which this submission has a place to earn, and no ratio yet."""
    grades = (Grade.from_dict(record["exercises"][source.id]["grade"]) for source in sources)
    return [
        source
        for source, grade in zip(sources, grades, strict=True)
        if source.spec.timed is not None
        and worth_timing(grade)
        and not (grade.speed and grade.speed.ratio)
    ]


def add_speeds(
    work: Submission, record: Record, sources: Sequence[Source], settings: Settings
) -> None:
    """Marking again finds the same answers in the files. Only their speed is taken from it."""
    files = Files(*work.read(), work.ages)
    again = mark(files, untimed(record, sources), replace(settings, timed=True))
    for name, answer in again["exercises"].items():
        record["exercises"][name]["grade"]["speed"] = answer["grade"]["speed"]
