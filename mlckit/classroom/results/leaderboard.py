"""The class in order of speed, for each exercise that is timed."""

from collections.abc import Sequence
from typing import NamedTuple

from mlckit.classroom.results.result import Result
from mlckit.classroom.results.sheets import write_table


class Place(NamedTuple):
    exercise: str
    rank: int
    student: str
    times_numpy: float


def places(results: Sequence[Result]) -> list[Place]:
    """Ratios are rounded to what a timing can tell, and equal ones share a rank."""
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


def as_csv(results: Sequence[Result]) -> bytes:
    return write_table([Place._fields, *places(results)])
