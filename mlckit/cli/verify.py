"""`mlckit verify`."""

from typing import Annotated

import typer

from mlckit.cli.arguments import OwnFolder, usage_errors
from mlckit.cli.terminal import say
from mlckit.files import how_to_install


def verify(
    folder: OwnFolder = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=1000, help="How many draws of the random inputs to try.")
    ] = 20,
) -> None:
    """Self-test exercises: solutions pass, starters score 0, and wrong answers fail as meant."""
    from mlckit.classroom.authoring.verify import lacking_extras
    from mlckit.classroom.authoring.verify import verify as verdicts_on
    from mlckit.grading.catalogue import here_or_course, sources

    with usage_errors():
        found = sources(folder or here_or_course())
    problems = untested = 0
    for source in found.values():
        say(source.id)
        if extras := lacking_extras(source):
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
    say(
        f"{len(found)} exercises, {problems} problems."
        + (f" {untested} not tested." if untested else "")
    )
    raise typer.Exit(1 if problems else 2 if untested else 0)
