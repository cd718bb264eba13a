"""`mlckit release`: the notebooks and check files that students receive.

A handout must never give away a solution or a hidden case, so each is checked for leaks before it
is written. Running this module rebuilds the course's own exercise notebooks.
"""

import ast
import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from mlckit.classroom.intake.archives import Unreadable
from mlckit.classroom.intake.cells import answer_cell, is_code, question_cell, read_cells
from mlckit.core.limits import TIMEOUT_SECONDS
from mlckit.core.worker import Worker
from mlckit.files import course_folder, write_atomically
from mlckit.grading.answers import ask_in_time
from mlckit.grading.cases import questions
from mlckit.grading.catalogue import HIDDEN, ExerciseError, Source, fingerprint, in_course_order
from mlckit.grading.rubric import GradingTargets, grade

_INTRODUCTION = """\
# Exercises for {chapter}

Each answer is a function. Keep its name and its parameters, since that is how the grader finds it.

1. Replace the `TODO`, and run the cell.
2. Run the check below it. It tries your answer, and says what is wrong if anything is.
3. If you are stuck, uncomment the cell below the check. Each run gives one more hint."""
ON_COLAB = (
    "**On Colab,** each new runtime needs the kit. In a new cell, run `%pip install git+URL` with "
    "the URL of the kit's repository, or upload its wheel and run `%pip install ./mlckit-*.whl`."
)
LINKS_ON_COLAB = (
    "Links to other notebooks do not open there. With Drive mounted, "
    "`!mlckit lab /content/drive/MyDrive/mlckit-course --no-launch` copies them all to it."
)
_PROGRESS_ON_COLAB = """\
To keep your progress when the runtime ends, run this too:

```text
from google.colab import drive
drive.mount("/content/drive")
%env MLCKIT_HOME=/content/drive/MyDrive/mlckit-course/.mlckit
```"""

_CHECKS_FOLDER = "exercises"  # the folder, beside the notebooks, that their checks read


def chapter_notebook(
    sources: Sequence[Source],
    file: str = "starter.py",
    folder: str | None = None,
    link: bool = True,
) -> str:
    """Return the JSON text of the notebook for one chapter's exercises.

    Each answer cell holds the exercise's `file`. `folder` is where the checks find the exercises,
    if they are not the course's own. `link` adds a link to the chapter's lesson.
    """
    chapter = sources[0].chapter
    lesson = f"[{chapter}](../notebooks/{chapter}.ipynb)" if link else chapter
    place = f', source="{folder}"' if folder else ""
    imports = {"import mlckit as mk"}
    cells = []
    for number, source in enumerate(sources, 1):
        cells.append(new_markdown_cell(question_cell(number, source)))
        if source.is_written:
            cells.append(new_markdown_cell(answer_cell(source.id)))
            continue
        needs, code = _split_imports(source.text(file))
        imports |= needs
        # Each cell names its exercise: after Run All, a shared variable would hold the last one.
        exercise = f'mk.exercise("{source.id}"{place})'
        cells += [new_code_cell(code), new_code_cell(f"{exercise}.check({source.id})")]
        if source.spec.hints:
            cells.append(new_code_cell(f"# {exercise}.hint()"))
    # The course's own notebooks show the whole course. A handout shows what it asks for.
    own = "" if link else json.dumps([source.id for source in sources]) + place
    colab = [ON_COLAB, f"Upload the folder `{folder}` as well."] if folder else [ON_COLAB]
    opening = [_INTRODUCTION.format(chapter=lesson), " ".join([*colab, _PROGRESS_ON_COLAB])]
    cells = [
        new_markdown_cell("\n\n".join([*opening, LINKS_ON_COLAB] if link else opening)),
        new_code_cell("\n".join(_merge_imports(imports))),
        *cells,
        new_markdown_cell("## Your progress"),
        new_code_cell(f"mk.progress({own})"),
    ]
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # random ids would make every rebuild look like a change
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return str(nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": kernel}))) + "\n"


def chapters() -> dict[str, list[Source]]:
    """Return the course's exercises, grouped by chapter."""
    return {name: list(group) for name, group in groupby(in_course_order(), lambda s: s.chapter)}


def student_files(sources: Sequence[Source]) -> dict[str, bytes]:
    """Return the files for students, by path. Raise ExerciseError if one would leak a solution."""
    files = {}
    for chapter, group in groupby(sources, lambda source: source.chapter):
        members = list(group)
        folder = None if members[0].built_in else _CHECKS_FOLDER
        files[f"{chapter}.ipynb"] = chapter_notebook(members, folder=folder, link=False).encode()
        if not folder:  # the kit already has the checks of its own exercises
            continue
        for source in members:
            public = source.public_files()
            if not source.is_written and not source.missing_extras:
                _require_self_contained(source, public)
            if leak := solution_leak(source):
                raise ExerciseError(f"{source.id} cannot be handed out. {leak}")
            files |= {f"{folder}/{chapter}/{source.id}/{n}": data for n, data in public.items()}
    return files


def solution_leak(source: Source) -> str | None:
    """Return a message if the files that students receive would give away the answer."""
    if source.is_written:
        return None
    for name in source.public_files():
        if _holds_solution(source.folder / name, [source]):
            return f"Its {name} has the solution in it."
    if source.missing_extras:
        return None
    # The grader skips an unchanged starter, so drop the fingerprint to have it graded.
    asked = questions(source, seed=0)
    starter = source.answer("starter.py")
    requests = (replace(question.request, starter=None) for question in asked)
    replies = [ask_in_time(starter, request, TIMEOUT_SECONDS) for request in requests]
    with Worker(sandbox=None) as worker:
        result = grade(asked, replies, GradingTargets.of(source, "sim"), worker, TIMEOUT_SECONDS)
    return "Its starter.py is already a right answer." if result.ok else None


def require_no_solution_in(
    folder: Path, files: Mapping[str, bytes], sources: Sequence[Source]
) -> None:
    """Raise ValueError if the output folder would still hold a solution or hidden cases.

    Students receive the whole folder, including files that this release does not overwrite.
    """
    if any(source.folder.is_relative_to(folder.resolve()) for source in sources):
        raise ValueError(f"{folder} holds the exercises' solutions. Choose another --out.")
    for path in folder.rglob("*"):
        stays = path.is_file() and path.relative_to(folder).as_posix() not in files
        if (
            stays
            and is_code(path.name)
            and (path.name in ("solution.py", HIDDEN) or _holds_solution(path, sources))
        ):
            raise ValueError(f"Students must not get {path}. Remove it, or choose another --out.")


def write_release(folder: Path, files: Mapping[str, bytes], force: bool) -> None:
    """Write the files into a folder. Without `force`, refuse to replace one that differs."""
    for name, data in files.items():
        if not force and (folder / name).exists() and (folder / name).read_bytes() != data:
            raise ValueError(f"{folder / name} exists, and differs. --force replaces it.")
    for name, data in files.items():
        write_atomically(folder / name, data)


def _merge_imports(imports: set[str]) -> list[str]:
    """Merge import lines so that each name is imported once. An `as` keeps its own line."""
    lines = set()
    names = dict[str, set[str]]()
    for line in imports:
        start, _, listed = line.partition(" import ")
        if listed and " as " not in listed:
            names.setdefault(start, set()).update(listed.split(", "))
        else:
            lines.add(line)
    lines |= {f"{start} import {', '.join(sorted(found))}" for start, found in names.items()}
    return sorted(lines, key=lambda line: (line.startswith("from"), line))


def _split_imports(text: str) -> tuple[set[str], str]:
    """Return a module's top-level import statements, and the rest of its text."""
    body = ast.parse(text).body
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    taken = {line for node in imports for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    rest = (line for number, line in enumerate(text.splitlines(), 1) if number not in taken)
    return set(map(ast.unparse, imports)), "\n".join(rest).strip()


def _holds_solution(path: Path, sources: Sequence[Source]) -> bool:
    """Return whether a notebook or a script contains the solution of any of these exercises."""
    with suppress(Unreadable):
        for cell, source in product(read_cells(path.name, path.read_bytes()), sources):
            if f"def {source.id}" in cell.code and source.has_solution:
                with suppress(SyntaxError):
                    solution = fingerprint(source.text("solution.py"), source.id)
                    if solution and fingerprint(cell.code, source.id) == solution:
                        return True
    return False


def _require_self_contained(source: Source, files: Mapping[str, bytes]) -> None:
    """Raise ExerciseError unless the exercise works with only the files that students receive."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            write_atomically(Path(folder, source.id, name), data)
        try:
            questions(Source(Path(folder, source.id)), seed=0)
        except Exception as error:  # the author's own code can raise anything
            raise ExerciseError(
                f"{source.id} does not work from {' and '.join(files)} alone, "
                f"which is all that students get: {error}"
            ) from error


if __name__ == "__main__":
    for name, group in chapters().items():
        path = course_folder("exercises") / f"{name}.ipynb"
        write_atomically(path, chapter_notebook(group).encode())
