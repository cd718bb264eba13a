"""Older spellings in a submission cost nothing: they are upgraded in memory, with a warning."""

from collections.abc import Sequence
from dataclasses import replace

from mlckit.classroom.intake.cells import imported_modules
from mlckit.classroom.runner.statements import Statement
from mlckit.grading.grade import Grade
from mlckit.records.findings import Finding, in_order
from mlckit.text import decode_python
from mlckit.upgrade.rewrite import upgrade

Files = dict[str, bytes]
_MAX_LISTED = 5


def upgraded(
    code: list[Statement], files: Files, silent_too: bool
) -> tuple[list[Statement], Files]:
    results = upgrade([statement.code for statement in code], silent_too=silent_too)
    newer = dict(files)
    for name in _modules_used(code, files):
        file = decode_python(files[name])
        (module,) = upgrade([file.text], silent_too=silent_too)
        newer |= {name: file.encode(module.code)} if module.changes else {}
    return [replace(s, code=result.code) for s, result in zip(code, results, strict=True)], newer


def spellings(code: list[Statement], files: Files) -> dict[str, list[str]]:
    """For each statement and each imported module, by its text, the older spellings in it."""
    modules = ([decode_python(files[name]).text] for name in _modules_used(code, files))
    return {
        text: [f"{change}."[:200] for change in result.changes]
        for pieces in ([statement.code for statement in code], *modules)
        for text, result in zip(pieces, upgrade(pieces), strict=True)
    }


def with_warning(grade: Grade, found: dict[str, list[str]], needed_upgrade: bool) -> Grade:
    """Name the older spellings in the answer itself, and all of them if it failed as written."""
    own = [text for text in found if f"def {grade.id}(" in text]
    texts = [*own, *found] if needed_upgrade else own
    lines = list(dict.fromkeys(line for text in texts for line in found[text]))[:_MAX_LISTED]
    if not lines or grade.status == "missing":
        return grade
    cause = "This answer has spellings from an older TVM. They cost no marks."
    advice = "`mlckit upgrade FILE` rewrites them for you."
    warning = Finding("outdated-spelling", cause, "\n".join(lines), advice)
    return replace(grade, findings=in_order([*grade.findings, warning]))


def _modules_used(code: Sequence[Statement], files: Files) -> list[str]:
    names, used = imported_modules("\n".join(statement.code for statement in code)), list[str]()
    while found := [
        name
        for name in files
        if name.endswith(".py") and name not in used and names & {*name[:-3].split("/")}
        if _is_text(files[name])
    ]:
        used += found
        names = names.union(*(imported_modules(decode_python(files[name]).text) for name in found))
    return used


def _is_text(data: bytes) -> bool:
    try:
        decode_python(data)
    except ValueError:
        return False
    return True
