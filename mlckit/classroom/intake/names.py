"""What Canvas and Moodle put in the names of a download."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

_ANONYMOUS = re.compile(r"(?P<late>LATE_)?anon_(?P<id>[^_]+)_(?P<upload>\d+)_(?P<file>.+)")
_CANVAS = re.compile(
    r"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<id>\d+)_(?P<upload>\d+)_(?P<file>.+)"
)
_ENTRY = re.compile(
    r"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<id>\d+)_(?P<upload>)(?P<file>(link|text)\.html)"
)
_MOODLE = re.compile(r"(?P<name>.*)_(?P<id>\d+)_assignsubmission_(?:file|onlinetext)_?(?P<file>.*)")
_NUMBERED = re.compile(r"(.+?)(?:(?:-| ?\()(\d{1,2})\)?)?((?:\.\w+)*)")


@dataclass(frozen=True)
class Owner:
    name: str
    file: str  # as the student named it; empty for a Moodle folder
    system: str = ""  # "canvas" or "moodle"
    id: str = ""
    upload: int = 0  # grows with time
    late: bool = False


def owner_of(name: str) -> Owner | None:
    if found := _MOODLE.fullmatch(name):
        return Owner(found["name"], found["file"], "moodle", found["id"])
    found = _ANONYMOUS.fullmatch(name) or _CANVAS.fullmatch(name) or _ENTRY.fullmatch(name)
    if not found:
        return None
    student = found.groupdict().get("name") or f"anon_{found['id']}"
    is_named = found.re is not _ANONYMOUS
    if is_named and (student != student.lower() or _is_date(found["id"], found["upload"])):
        return None
    upload, late = int(found["upload"] or 0), bool(found["late"])
    return Owner(student, found["file"], "canvas", found["id"], upload, late)


Fits = Callable[[str, str], bool]  # whether a name and an id go together in the gradebook


def with_group_number(owner: Owner, fits: Fits | None) -> Owner:
    """Read `team_1_4711_90210_work.py` as from the group `team_1`, and not from the id 1."""
    found = re.fullmatch(r"([1-9]\d*)_(.+)", owner.file)
    if not found or owner.system != "canvas":
        return owner
    name, id = f"{owner.name}_{owner.id}", str(owner.upload)
    group = replace(owner, name=name, id=id, upload=int(found[1]), file=found[2])
    if fits and fits(owner.name, owner.id) != fits(name, id):
        return group if fits(name, id) else owner
    # A group's number is short, and a chapter's number is shorter than an upload's.
    return group if len(owner.id) <= 2 < len(found[1]) else owner


def is_entry(file: str) -> bool:
    """Whether this is what a link or a text box becomes in a download."""
    return file in ("link.html", "text.html", "onlinetext.html")


def feedback_name(where: str, system: str, id: str) -> str | None:
    """The name under which a zip of feedback reaches the student who uploaded `where`.

    Canvas renames the file to that upload, so there the name ends as the upload's does.
    """
    for part in re.split(r"[/\\]", where):
        if system == "moodle" and (found := _MOODLE.fullmatch(part)):
            return part[: found.start("file")] + (
                "feedback.html" if found["file"] else "/feedback.html"
            )
        if system == "canvas" and (found := re.match(rf"(.*?)(_{re.escape(id)}_\d+_)", part)):
            # Canvas takes the first two numbers for the ids, so a group's own must not stand alone.
            name = re.sub(r"_(\d+)(?=_|$)", r"\1", found[1])
            return f"{name}{found[2]}feedback{PurePosixPath(part).suffix}"
    return None


def _is_date(first: str, second: str) -> bool:
    """Whether two numbers look like a year and a month, as in `work_2026_03_14`."""
    return 2015 <= int(first) <= 2040 and len(second) == 2 and int(second) <= 12


def original_name(file: str) -> tuple[str, int]:
    """`work-2.ipynb` and `work (2).ipynb` are both `work.ipynb`, number 2."""
    found = _NUMBERED.fullmatch(file)
    return (found[1] + found[3], int(found[2] or 0)) if found else (file, 0)
