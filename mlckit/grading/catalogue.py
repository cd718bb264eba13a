"""Finds and loads exercises.

An exercise is a folder `<chapter>/<id>/` that holds exercise.py, starter.py and solution.py. It may
also hold hidden.py, with hidden cases, and wrong/, with answers that are known to be wrong.
"""

import ast
import hashlib
import sys
import tokenize
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from mlckit.files import course_folder, how_to_install, is_installed
from mlckit.grading import Case, Spec
from mlckit.text import parse

Answer = Callable[..., Any]
HIDDEN = "hidden.py"
_PATTERNS = ("exercise.py", "*/exercise.py", "*/*/exercise.py")


class ExerciseError(ValueError):
    """An exercise cannot be found or loaded."""


@dataclass(frozen=True, eq=False)  # a folder's files may change between two loads
class Source:
    """One exercise's folder, whose files are loaded on first use.

    Args:
        folder: The folder. Its name is the exercise's id, and its parent's name is the chapter.

    Example:
        source = find("vector_add")
        print(source.spec.title, source.text("starter.py"))
    """

    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def chapter(self) -> str:
        return self.folder.parent.name

    @property
    def built_in(self) -> bool:
        """Whether the exercise comes with the course."""
        return self.folder.is_relative_to(course_folder("exercises"))

    @cached_property
    def spec(self) -> Spec:
        """The `SPEC` that exercise.py defines."""
        spec = self._load_name("exercise.py", "SPEC")
        if not isinstance(spec, Spec):
            raise ExerciseError(f"SPEC in {self.folder / 'exercise.py'} must be a Spec.")
        return spec

    @property
    def is_written(self) -> bool:
        return self.spec.kind == "written"

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution.py").exists()

    @property
    def missing_extras(self) -> list[str]:
        """The extras that the exercise needs and that are not installed."""
        return [extra for extra in self.spec.needs if not is_installed(extra)]

    def require_extras(self) -> None:
        """Raise ExerciseError if an extra that the exercise needs is not installed."""
        for extra in self.missing_extras:
            problem = f"{self.id} needs the extra {extra}, which is not installed."
            raise ExerciseError(f"{problem} {how_to_install(extra)}")

    @cached_property
    def hidden_cases(self) -> list[Case]:
        """The cases in hidden.py, which students never receive."""
        if not (self.folder / HIDDEN).exists():
            return []
        cases = self._load_name(HIDDEN, "CASES")
        names = list(self.spec.cases[0])
        is_list = isinstance(cases, list | tuple)
        if not is_list or not all(isinstance(c, Mapping) and set(c) == set(names) for c in cases):
            form = f"a list of dicts with the keys {names}"
            raise ExerciseError(f"CASES in {self.folder / HIDDEN} must be {form}.")
        return [{name: case[name] for name in names} for case in cases]

    def grading_files(self) -> dict[str, bytes]:
        """Return the files that can affect a score: all but the solution and wrong answers."""
        paths = (path.relative_to(self.folder) for path in sorted(self.folder.rglob("*")))
        return {
            path.as_posix(): (self.folder / path).read_bytes()
            for path in paths
            if (self.folder / path).is_file()
            and path.parts[0] not in ("solution.py", "wrong")
            and not any(part.startswith((".", "__pycache__")) for part in path.parts)
        }

    def public_files(self) -> dict[str, bytes]:
        """Return the files that students receive. Listing them by name prevents leaks."""
        paths = (self.folder / name for name in ("exercise.py", "starter.py"))
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def answer(self, file: str) -> Answer:
        """Load the answer function from a file of the exercise, such as "solution.py"."""
        answer: Answer = self._load_name(file, self.id)
        return answer

    def text(self, file: str) -> str:
        """Return the source text of a file of the exercise."""
        try:
            with tokenize.open(self.folder / file) as stream:
                return stream.read()
        except (OSError, SyntaxError, UnicodeError) as error:
            raise ExerciseError(f"Cannot read {self.folder / file}: {error}") from error

    @cached_property
    def starter_fingerprint(self) -> str | None:
        """The fingerprint of the starter function, which identifies an untouched answer."""
        return fingerprint(self.text("starter.py"), self.id)

    def _load_name(self, file: str, name: str) -> Any:
        """Run a file of the exercise as a module, and return the value of one of its names."""
        path = self.folder / file
        text = self.text(file)
        # TVMScript finds a function's text through its module.
        module = ModuleType(f"mlckit_exercise_{hashlib.sha1(bytes(path)).hexdigest()}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        try:
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise ExerciseError(f"{path} fails to load: {type(error).__name__}: {error}") from error
        if not hasattr(module, name):
            raise ExerciseError(f"{path} does not define {name}.")
        return getattr(module, name)


def fingerprint(code: str, name: str) -> str | None:
    """Return a function's syntax tree as text, so that comments and layout are ignored.

    Returns None if the code has no top-level function called `name`.
    """
    functions = [node for node in parse(code).body if isinstance(node, ast.FunctionDef)]
    return next((ast.dump(node) for node in functions if node.name == name), None)


def sources(folder: str | Path | None = None) -> dict[str, Source]:
    """Return the exercises in a folder by id, without loading them.

    Args:
        folder: A folder of exercises or of chapters. The default is the course's own.

    Example:
        sources()["vector_add"].chapter
    """
    root = course_folder("exercises") if folder is None else Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise ExerciseError(f"{root} is not a folder.")
    found: dict[str, Source] = {}
    for pattern in _PATTERNS:
        for source in (Source(path.parent) for path in sorted(root.glob(pattern))):
            if source.id.startswith("."):  # JupyterLab's checkpoint copies
                continue
            if source.id in found:
                raise ExerciseError(f"Two exercises in {root} are called {source.id}.")
            found[source.id] = source
    if not found:
        raise ExerciseError(f"{root} has no exercises. Each is a folder with an exercise.py.")
    return found


def here_or_course() -> Path | None:
    """Return the working directory if it has exercises, or else None for the course's own."""
    return Path() if any(any(Path().glob(pattern)) for pattern in _PATTERNS) else None


def in_course_order(folder: str | Path | None = None) -> list[Source]:
    """Return the exercises in a folder, sorted by chapter and then by their `order`.

    Args:
        folder: A folder of exercises or of chapters. The default is the course's own.

    Example:
        [source.id for source in in_course_order()]
    """
    return sorted(sources(folder).values(), key=lambda s: (s.chapter, s.spec.order, s.id))


def find(exercise_id: str, folder: str | Path | None = None) -> Source:
    """Return one exercise. Raise ExerciseError, with the closest id, if there is none.

    Args:
        exercise_id: The name of the exercise's folder.
        folder: A folder of exercises or of chapters. The default is the course's own.

    Example:
        find("vector_add").spec.points
    """
    known = sources(folder)
    if exercise_id not in known:
        close = get_close_matches(str(exercise_id), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`mlckit list` shows them all."
        raise ExerciseError(f"There is no exercise {exercise_id!r}. {hint}")
    return known[exercise_id]


def choose(folder: str | Path | None, ids: Sequence[str], chapter: str | None) -> list[Source]:
    """Return the exercises with these ids and those of a chapter, or all if neither is given.

    A chapter may be given as `02_tensorir`, `02` or `2`.
    """
    every = in_course_order(folder)
    if not ids and chapter is None:
        return every
    chosen = {find(exercise_id, folder).id for exercise_id in ids}
    if chapter is not None:
        number = chapter.lstrip("0")
        numbers = {source.chapter: source.chapter.split("_")[0].lstrip("0") for source in every}
        found = {s.id for s in every if chapter == s.chapter or number == numbers[s.chapter]}
        if not found:
            known = ", ".join(numbers)
            raise ExerciseError(f"There is no chapter {chapter!r}. The chapters are: {known}.")
        chosen |= found
    return [source for source in every if source.id in chosen]
