"""What `mk` is inside a student's process: cheap where it can be, and without ready answers."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import mlckit
import mlckit.notebook.api  # loaded once, before the fork
from mlckit.classroom.runner.deferred import Deferred, deferring
from mlckit.classroom.runner.versions import Versions
from mlckit.grading.catalogue import Answer, ExerciseError, find
from mlckit.grading.exercise import Exercise
from mlckit.grading.forbidden import Refused
from mlckit.library import READY_MADE

# `mk.build` is not among them, since code may depend on whether it raises.
_DEFERRED = (
    *("show", "steps", "passes", "accesses", "threads", "playground", "explore", "progress"),
    *("check", "bench", "profile", "roofline", "tune"),
)


class _WatchedExercise(Exercise):
    """Tells the grader of each check, and has no solution."""

    versions: Versions

    def check(self, answer: Answer, *arguments: Any, **options: Any) -> Any:
        self.versions.note_check(self.id, answer)
        as_it_stands, check = self.versions.globals_of(answer), super().check

        def grade() -> object:
            with self.versions.restored(as_it_stands):
                return check(answer, *arguments, **options)

        return Deferred(grade)

    def _solution_file(self) -> NoReturn:
        raise PermissionError("An answer may not use mk.exercise(...).solution or its source.")


def install(allows: Sequence[str], handout: Path, versions: Versions) -> None:
    """Change `mk` in this process. `handout` has the exercises, as students are given them."""

    def exercise(id: str, source: str | Path | None = None) -> Exercise:
        with suppress(ExerciseError):
            source = find(id, handout).folder
        watched = _WatchedExercise(find(id, source))
        watched.versions = versions
        return watched

    vars(mlckit).update({name: deferring(_real(name)) for name in _DEFERRED}, exercise=exercise)
    for name in READY_MADE:  # whose files the sandbox does not let this process read
        if f"mk.{name}" not in allows:
            vars(mlckit)[name] = sys.modules[f"mlckit.library.{name}"] = Refused(f"mk.{name}")


def _real(name: str) -> Callable[..., object]:
    function: Callable[..., object] = mlckit.__getattr__(name)
    return function
