"""The `mlckit` command. Each command imports what it needs, since loading TVM takes seconds."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mlckit.classroom.terminal import print_diff, say, table

app = typer.Typer(
    help="The companion kit for Machine Learning Compilation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
From = Annotated[Path | None, Option("--from", help="A folder of your own exercises.")]
Exercises = Annotated[str, Option(help="Exercise ids, with commas between them.")]
Chapter = Annotated[str | None, Option(help="A chapter's name or number.")]
OwnFolder = Annotated[
    Path | None,
    Argument(metavar="[DIR]", help="Default: this folder if it has exercises, or else the course."),
]


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        say(f"mlckit: {error}", error=True)
        raise typer.Exit(2) from error


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[
        str | None, Argument(metavar="[DIR]", help="Default: ~/mlckit-course")
    ] = None,
    launch: Annotated[bool, Option(help="Open JupyterLab after laying out the files.")] = True,
) -> None:
    """Lay out the course in DIR, never over a changed file, and open JupyterLab there.

    Other options, such as --no-browser or --port=8899, go to JupyterLab.
    """
    from mlckit.classroom.lab import lay_out, open_jupyterlab

    options = context.args
    if folder and folder.startswith("-"):
        options.insert(0, folder)
        folder = None
    course = Path(folder or "~/mlckit-course").expanduser()
    with _usage_errors():
        layout = lay_out(course)
    say(
        f"Your course is in {course}: "
        f"{len(layout.written)} files written, {len(layout.kept)} of yours kept."
    )
    for name in layout.beside:
        say(f"A newer version of a notebook that you changed is in {name}")
    if launch:
        raise typer.Exit(open_jupyterlab(course, options))


@app.command()
def doctor() -> None:
    """Try each capability for real, and say how to mend what fails."""
    from mlckit.classroom.doctor import diagnose

    healthy = True
    for found in diagnose():
        verdict = "ok" if found.ok else "--" if found.optional else "FAIL"
        say(verdict, f"{' ' * (4 - len(verdict))}{found.name:<11}", found.detail)
        if not found.ok:
            healthy = healthy and found.optional
            say(found.mend)
    raise typer.Exit(0 if healthy else 1)


@app.command("list")
def list_exercises(as_json: AsJson = False, source: From = None) -> None:
    """List the exercises."""
    from mlckit.grading.catalogue import in_course_order

    with _usage_errors():
        rows = [
            {"id": s.id, "chapter": s.chapter, "points": s.spec.points, "title": s.spec.title}
            for s in in_course_order(source)
        ]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        table(rows[0], (row.values() for row in rows))


@app.command()
def new(
    exercise_id: Annotated[str, Argument(metavar="ID", help="The name of the answer's function.")],
    source: From = None,
    chapter: Annotated[str, Option(help="The assignment that it belongs to.")] = "homework",
    kind: Annotated[str, Option(help="program, schedule or numpy.")] = "program",
) -> None:
    """Start an exercise of your own, in this folder or the one given with --from."""
    from mlckit.classroom.authoring.scaffold import new_exercise

    with _usage_errors():
        folder = new_exercise(source or Path(), chapter, exercise_id, kind)
    say(f"Wrote a working example in {folder}. Edit it, then run: mlckit verify {source or '.'}")


@app.command()
def verify(folder: OwnFolder = None) -> None:
    """Self-test exercises: solutions pass, starters score 0, and wrong answers fail as meant."""
    from mlckit.classroom.authoring.verify import verify as verdicts_on
    from mlckit.grading.catalogue import here_or_course, sources

    with _usage_errors():
        found = sources(folder or here_or_course())
    problems = 0
    for source in found.values():
        say(source.id)
        for verdict in verdicts_on(source):
            say(
                "FAIL" if verdict.problem else "ok",
                f"{verdict.file:<36}",
                verdict.outcome,
                indent=2,
            )
            if verdict.problem:
                problems += 1
                say(verdict.problem, indent=7)
    say(f"{len(found)} exercises, {problems} problems.")
    raise typer.Exit(1 if problems else 0)


@app.command()
def release(
    folder: OwnFolder = None,
    source: From = None,
    exercises: Exercises = "",
    chapter: Chapter = None,
    out: Annotated[Path, Option(help="Where the release goes.")] = Path("release"),
    gradescope: Annotated[
        bool, Option("--gradescope", help="Make autograder.zip instead.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="For the autograder's random inputs.")] = 0,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Make the students' notebooks, without solutions or hidden cases."""
    from mlckit.classroom.authoring.autograder import autograder_zip
    from mlckit.classroom.authoring.release import student_files, write_release
    from mlckit.grading.catalogue import choose, here_or_course

    with _usage_errors():
        sources = choose(folder or source or here_or_course(), _ids(exercises), chapter)
        files = student_files(sources)
        if gradescope:
            files = {"autograder.zip": autograder_zip(sources, seed)}
        write_release(out, files, force)
    if gradescope:
        say(f"Upload {out / 'autograder.zip'} to Gradescope. It holds the hidden cases.")
    else:
        say(f"Give students the folder {out}: {', '.join(source.id for source in sources)}.")


@app.command()
def grade(
    paths: Annotated[
        list[Path], Argument(exists=True, help="Notebooks, .py files, folders or zips.")
    ],
    exercises: Exercises = "",
    chapter: Chapter = None,
    source: From = None,
    target: Annotated[str, Option(help="cuda makes a real GPU count; sim leaves it out.")] = "cpu",
    as_json: AsJson = False,
    out: Annotated[
        Path | None, Option(file_okay=False, help="For the results. A run there can be resumed.")
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, help="For the random inputs. Default: --out's, or a new one.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=256, help="Submissions at once. Default: one for each core.")
    ] = None,
    timeout: Annotated[
        float, Option(min=0.1, max=86400, help="Seconds for each cell and answer.")
    ] = 30,
    memory: Annotated[int, Option(min=128, help="Megabytes for a student's code.")] = 1024,
    late_penalty: Annotated[
        float | None, Option(min=0, max=100, help="Per cent off a late score. --out remembers it.")
    ] = None,
    gradebook: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A Canvas or Moodle export to fill.")
    ] = None,
    column: Annotated[str | None, Option(help="The gradebook's column to fill.")] = None,
    scale: Annotated[bool, Option("--scale", help="Convert to that column's points.")] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Grade on this Dask scheduler's workers.")
    ] = None,
    leaderboard: Annotated[
        bool, Option("--leaderboard", help="Then time right answers, one at a time. No points.")
    ] = False,
) -> None:
    """Grade one student or a class. By default, every chapter that has an answer in the files."""
    from mlckit.classroom.results import pages, result, store, summary
    from mlckit.classroom.run import Options, grade_class

    options = Options(
        paths=paths,
        exercises=_ids(exercises),
        chapter=chapter,
        source=source,
        target=target,
        seed=seed,
        timeout=timeout,
        memory_mb=memory,
        jobs=jobs,
        scheduler=scheduler,
        out=out,
        late_penalty=late_penalty,
        gradebook=gradebook,
        column=column,
        scale=scale,
        leaderboard=leaderboard,
    )
    try:
        # What an exercise prints must stay out of the JSON.
        with _usage_errors(), redirect_stdout(sys.stderr):
            outcome = grade_class(options)
    except KeyboardInterrupt:
        say("Stopped." + " The same command grades the rest." * bool(out), error=True)
        os._exit(130)  # the workers end when we do
    if as_json:
        print(json.dumps(result.as_json(outcome.results, outcome.seed), indent=1))
    else:
        summary.print_results(outcome.results)
    notes = [*outcome.warnings, f"Seed {outcome.seed}. {pages.protection_summary(outcome.results)}"]
    if out:
        graded = len(outcome.results) - outcome.reused
        notes.append(f"{graded} graded, {outcome.reused} unchanged. Open {out / 'class.html'}")
    if out and gradebook:
        notes.append(f"{outcome.filled} scores are in {out / store.GRADEBOOK}, ready to upload.")
    for note in notes:
        say(note, error=as_json)


@app.command()
def upgrade(
    files: Annotated[
        list[Path], Argument(exists=True, help=".py, .ipynb or .md files, or folders.")
    ],
    write: Annotated[bool, Option("--write", help="Make the edits, and keep a backup.")] = False,
) -> None:
    """Show, or make, the edits that bring older TVM code up to date."""
    from mlckit.upgrade.documents import Document, files_in

    failed, changes, by_hand = False, 0, list[str]()
    for path in files_in(files):
        try:
            document = Document(path)
            print_diff(document.diff())
            if write and document.changes:
                say(f"Upgraded {path}. The original is in {document.write()}")
        except (ValueError, OSError) as error:
            failed = True
            say(f"mlckit: {path} was left as it is. {error}", error=True)
            continue
        changes += document.changes
        by_hand += document.leftovers()
    for line in ["To rewrite by hand:", *by_hand] if by_hand else ():
        say(line)
    if changes:
        say(
            f"Edits made: {changes}." if write else f"Edits to make: {changes}. --write makes them."
        )
    elif not failed:
        say("Nothing else to change." if by_hand else "Nothing to change.")
    raise typer.Exit(2 if failed else 0)


def _ids(text: str) -> list[str]:
    return text.replace(",", " ").split()
