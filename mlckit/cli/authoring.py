"""The commands for an author of exercises: `list`, `new`, `release` and `verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mlckit.cli.common import (
    AsJson,
    Chapter,
    Exercises,
    From,
    OwnFolder,
    exercise_ids,
    say,
    table,
    usage_errors,
)
from mlckit.files import how_to_install


def list_exercises(as_json: AsJson = False, source: From = None) -> None:
    """List the exercises."""
    from mlckit.grading.catalogue import in_course_order

    with usage_errors():
        rows = [
            {"id": s.id, "chapter": s.chapter, "points": s.spec.points, "title": s.spec.title}
            for s in in_course_order(source)
        ]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        table(rows[0], (row.values() for row in rows))


def new(
    exercise_id: Annotated[str, Argument(metavar="ID", help="The name of the answer's function.")],
    source: From = None,
    chapter: Annotated[str, Option(help="The assignment that it belongs to.")] = "homework",
    kind: Annotated[str, Option(help="program, schedule, numpy or written.")] = "program",
) -> None:
    """Start an exercise of your own, in this folder or the one given with --from."""
    from mlckit.classroom.authoring import new_exercise

    with usage_errors():
        folder = new_exercise(source or Path(), chapter, exercise_id, kind)
    say(f"Wrote a working example in {folder}. Edit it, then run: mlckit verify {source or '.'}")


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
    from mlckit.classroom.gradescope import AUTOGRADER, autograder_zip, seed_for
    from mlckit.classroom.handout import require_no_solution_in, student_files, write_release
    from mlckit.grading import catalogue

    with usage_errors():
        root = folder or source or catalogue.here_or_course()
        sources = catalogue.choose(root, exercise_ids(exercises), chapter)
        files = student_files(sources)  # this also validates each exercise
        if gradescope:
            seed = seed or seed_for(out / AUTOGRADER)
            files = {AUTOGRADER: autograder_zip(sources, seed)}
        else:
            require_no_solution_in(out, files, catalogue.in_course_order(root))
        write_release(out, files, force)
    if gradescope:
        say(f"Upload {out / AUTOGRADER} to Gradescope. It holds the hidden cases.")
    else:
        say(f"Give students the folder {out}: {', '.join(source.id for source in sources)}.")
    if (out / AUTOGRADER).exists() and any(out.glob("*.ipynb")):
        say(f"Take {AUTOGRADER} out of {out} before students get that folder.")


def verify(
    folder: OwnFolder = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="How many draws of the random inputs to try.")
    ] = 20,
) -> None:
    """Self-test exercises: solutions pass, starters score 0, and wrong answers fail as meant."""
    from mlckit.classroom.authoring import missing_extras
    from mlckit.classroom.authoring import verify as verdicts_on
    from mlckit.grading.catalogue import here_or_course, sources

    with usage_errors():
        found = sources(folder or here_or_course())
    problems = untested = 0
    for source in found.values():
        say(source.id)
        if extras := missing_extras(source):
            untested += 1
            say(f"--  Not tested: it needs the extra {extras[0]}.", indent=2)
            say(how_to_install(extras[0]))  # an indent would wrap the command
            continue
        for verdict in verdicts_on(source, seeds):
            mark = "FAIL" if verdict.problem else "ok"
            say(mark, f"{verdict.file:<36}", verdict.outcome, indent=2)
            if verdict.problem:
                problems += 1
                say(verdict.problem, indent=7)
    skipped = f" {untested} not tested." if untested else ""
    say(f"{len(found)} exercises, {problems} problems.{skipped}")
    raise typer.Exit(1 if problems else 2 if untested else 0)
