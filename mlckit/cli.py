"""The `mlckit` command. Each command imports what it needs, since loading TVM takes seconds."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mlckit.classroom.terminal import say, table

app = typer.Typer(
    help="The companion kit for Machine Learning Compilation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]
From = Annotated[Path | None, Option("--from", help="A folder of your own exercises.")]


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
def verify(folder: Annotated[Path | None, Argument(metavar="[DIR]")] = None) -> None:
    """Self-test the exercises in DIR, or the course's own."""
    from mlckit.classroom.verify import verify as verdicts_on
    from mlckit.grading.catalogue import sources

    with _usage_errors():
        found = sources(folder)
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
def grade(
    paths: Annotated[
        list[Path], Argument(exists=True, dir_okay=False, help="Notebooks or .py files.")
    ],
    exercises: Annotated[str, Option(help="Exercise ids, with commas between them.")] = "",
    chapter: Annotated[str | None, Option(help="A chapter's name or number.")] = None,
    source: From = None,
    target: Annotated[str, Option(help="cuda makes a real GPU count; sim leaves it out.")] = "cpu",
    as_json: AsJson = False,
    seed: Annotated[
        int | None, Option(min=0, help="For the random inputs. Default: a new one.")
    ] = None,
    timeout: Annotated[
        float, Option(min=0.1, max=86400, help="Seconds for each cell and answer.")
    ] = 30,
) -> None:
    """Grade answers. By default, every chapter that has an answer in the files."""
    from mlckit.classroom import gradebook
    from mlckit.runtime.targets import resolve

    ids = exercises.replace(",", " ").split()
    with _usage_errors():
        sources = gradebook.choose(source, ids, chapter)
        resolve(target)
    seed = secrets.randbelow(10**6) if seed is None else seed
    results = gradebook.grade_files(
        paths,
        sources,
        answered_chapters_only=not ids and chapter is None,
        target=target,
        seed=seed,
        timeout=timeout,
    )
    if as_json:
        print(json.dumps(gradebook.as_json(results, seed), indent=1))
        return
    for result in results:
        say(f"{result.file}: {result.score}/{result.max_score} (seed {seed})")
        if result.problem or not result.grades:
            say(result.problem or "No function here is named after an exercise. See `mlckit list`.")
            continue
        rows = [(g.id, g.status, f"{g.score}/{g.max_score}", g.ran_on) for g in result.grades]
        table(("exercise", "status", "score", "ran on"), rows)
        for graded in (g for g in result.grades if g.findings):
            say(f"\n{graded.id}")
            for finding in graded.findings:
                say(finding)
