"""`mlckit release`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mlckit.cli.arguments import Chapter, Exercises, From, OwnFolder, exercise_ids, usage_errors
from mlckit.cli.terminal import say


def release(
    folder: OwnFolder = None,
    source: From = None,
    exercises: Exercises = "",
    chapter: Chapter = None,
    out: Annotated[Path, Option(help="Where the release goes.")] = Path("release"),
    gradescope: Annotated[
        bool, Option("--gradescope", help="Make autograder.zip instead.")
    ] = False,
    seed: Annotated[
        int, Option(min=0, help="For the autograder's inputs. 0 stands for a new, secret seed.")
    ] = 0,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Make the students' notebooks, without solutions or hidden cases."""
    from mlckit.classroom.authoring.autograder import autograder_zip, seed_for
    from mlckit.classroom.authoring.release import (
        AUTOGRADER,
        require_no_solution_in,
        student_files,
        write_release,
    )
    from mlckit.grading import catalogue

    with usage_errors():
        root = folder or source or catalogue.here_or_course()
        sources = catalogue.choose(root, exercise_ids(exercises), chapter)
        if gradescope:
            student_files(sources)  # which tries each exercise
            seed = seed or seed_for(out / AUTOGRADER)
            files = {AUTOGRADER: autograder_zip(sources, seed)}
        else:
            files = student_files(sources)
            require_no_solution_in(out, files, catalogue.in_course_order(root))
        write_release(out, files, force)
    if gradescope:
        say(f"Upload {out / AUTOGRADER} to Gradescope. It holds the hidden cases.")
    else:
        say(f"Give students the folder {out}: {', '.join(source.id for source in sources)}.")
    if (out / AUTOGRADER).exists() and any(out.glob("*.ipynb")):
        say(f"Take {AUTOGRADER} out of {out} before students get that folder.")
