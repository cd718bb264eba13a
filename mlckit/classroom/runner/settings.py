"""The input and the output of grading a submission: its `Settings`, and its `Record`.

A record is stored under `--out`, so the field names of `Record` and `Answer` must not change. The
digests here decide whether a stored record is still valid.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import mlckit
from mlckit.core.wire import Rules
from mlckit.grading.grade import Grade
from mlckit.models.graph import Model
from mlckit.sandbox import PROTECTIONS, protections
from mlckit.text import listed

_FIRST_SEED = 1000  # a student's own check uses 0, and adds each case's position to it

TOTAL = ""  # in place of an exercise's id, for what concerns a whole submission


def new_seed() -> int:
    """Return a random seed for grading, whose inputs no student has seen."""
    return _FIRST_SEED + secrets.randbelow(10**6)


@dataclass(frozen=True)
class Settings:
    """The options that apply to running every submission."""

    seed: int
    timeout: float
    target: str
    memory_mb: int
    secret: tuple[str, ...]  # the folders of the submissions, the exercises and the results
    timed: bool = False  # whether right answers are also timed, which needs a quiet machine
    trusted: bool = False  # whether students' code may run where it cannot be isolated

    def require_isolation(self) -> None:
        """Raise ValueError if untrusted code could reach this machine's files or network."""
        if self.trusted:
            return
        inactive = [name for name in PROTECTIONS if name not in protections()]
        if not inactive:
            return
        needs = "Linux 5.13 or later with Landlock enabled, and the library libseccomp2"
        raise ValueError(
            f"This machine cannot isolate students' code: it lacks the protections for "
            f"{listed(inactive)}. Grade on a machine that has {needs}. Or, if you trust every "
            "submission as you would your own code, pass --trust-submissions."
        )

    @property
    def rules(self) -> Rules:
        """The sandbox rules for a student's code."""
        return Rules(self.memory_mb, self.secret)

    def digest(self) -> str:
        """Return a digest of the settings and the kit's code, which can both affect a score."""
        return digest({}, self.seed, self.timeout, self.target, self.memory_mb, kit_digest())


def digest(files: Mapping[str, bytes], *facts: object) -> str:
    """Return a short hash of some files and of any values that JSON can encode."""
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return hashlib.sha256(json.dumps([hashes, facts], sort_keys=True).encode()).hexdigest()[:32]


@cache
def kit_digest() -> str:
    """Return a digest of the kit's source code that is the same on every platform."""
    package = Path(mlckit.__file__).parent
    paths = (path.relative_to(package) for path in package.rglob("*.py"))
    code = {p.as_posix(): (package / p).read_bytes() for p in paths if p.parts[0] != "_course"}
    return digest({name: text.replace(b"\r\n", b"\n") for name, text in code.items()})


@dataclass(frozen=True)
class Answer:
    """One student's graded answer to one exercise, with what the feedback shows of it."""

    grade: Grade
    file: str = ""  # empty where the student has no such function
    structure: Model | None = None  # the program's loops, in the case labelled `shown`
    shown: str = ""
    protections: tuple[str, ...] = ()
    stamp: str = ""  # a digest of all that the grade depends on
    remark: str = ""  # how the notebook was run to earn the mark, if not from top to bottom
    saved_score: float | None = None  # as the notebook's own saved output has it
    prose: str = ""  # the answer to a written question, in Markdown
    pictures: dict[str, str] = field(default_factory=dict)  # the prose's data URLs, by address

    @property
    def rank(self) -> tuple[bool, bool, float, bool]:
        """A sort key for answers to one exercise. The highest answer counts."""
        return bool(self.file), self.grade.status != "missing", self.grade.score, self.grade.ok


@dataclass(frozen=True)
class Record:
    """One student's answers, as they are stored under `--out`."""

    exercises: dict[str, Answer]
    problem: str | None = None  # why nothing could be graded
    notes: tuple[str, ...] = ()

    def without_ungraded(self) -> "Record":
        """Return the record without the exercises on which the grader failed."""
        kept = {name: a for name, a in self.exercises.items() if a.grade.status != "not graded"}
        return self if len(kept) == len(self.exercises) else Record(kept)
