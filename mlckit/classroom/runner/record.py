"""What marking makes of one submission."""

from dataclasses import dataclass, field

from mlckit.grading.grade import Grade
from mlckit.records.graph import Model

TOTAL = ""  # in place of an exercise's id, for what concerns a whole submission


@dataclass(frozen=True)
class Answer:
    grade: Grade
    file: str = ""  # empty where the student has no such function
    structure: Model | None = None  # of its program, in the case called `shown`
    shown: str = ""
    protections: tuple[str, ...] = ()
    stamp: str = ""  # a digest of all that the grade depends on
    remark: str = ""  # how the notebook was run to earn the mark, if not from top to bottom
    saved_score: float | None = None  # as the notebook's own saved output has it
    prose: str = ""  # the answer to a written question, in Markdown
    pictures: dict[str, str] = field(default_factory=dict)  # in that: data URLs, by their addresses

    @property
    def merit(self) -> tuple[bool, bool, float, bool]:
        """What decides between two answers to one exercise."""
        return bool(self.file), self.grade.status != "missing", self.grade.score, self.grade.ok


@dataclass(frozen=True)
class Record:
    """One student's answers, as they are stored under `--out`."""

    exercises: dict[str, Answer]
    problem: str | None = None  # why nothing could be graded
    notes: tuple[str, ...] = ()

    def without_faults(self) -> "Record":
        kept = {name: a for name, a in self.exercises.items() if a.grade.status != "not graded"}
        return self if len(kept) == len(self.exercises) else Record(kept)
