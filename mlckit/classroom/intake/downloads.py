"""Works out which student each file or folder in a download belongs to.

Canvas and Moodle put the student's name and id into each file name. In any other download, a file
or a folder is named after its student, unless it is a helper module that other files import.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from mlckit.classroom.intake.archives import ARCHIVE, Entry, FileOpener, Unreadable
from mlckit.classroom.intake.cells import imported_modules, is_code, read_cells

_ANONYMOUS = re.compile(r"(?P<late>LATE_)?anon_(?P<id>[^_]+)_(?P<upload>\d+)_(?P<file>.+)")
_CANVAS = re.compile(
    r"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<id>\d+)_(?P<upload>\d+)_(?P<file>.+)"
)
_CANVAS_TEXT_ENTRY = re.compile(
    r"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<id>\d+)_(?P<upload>)(?P<file>(link|text)\.html)"
)
_MOODLE = re.compile(r"(?P<name>.*)_(?P<id>\d+)_assignsubmission_(?:file|onlinetext)_?(?P<file>.*)")
_NUMBERED = re.compile(r"(.+?)(?:(?:-| ?\()(\d{1,2})\)?)?((?:\.\w+)*)")

IdMatcher = Callable[[str, str], bool]  # whether a name and an id go together in the gradebook

_PACKED = re.compile(r"\.(zip|zipx|tar|tgz|gz|bz2|xz|zst|rar|7z)$", re.IGNORECASE)


@dataclass(frozen=True)
class Owner:
    """The student, and the other details, that the name of an upload gives."""

    name: str
    file: str  # as the student named it; empty for a Moodle folder
    system: str = ""  # "canvas" or "moodle"
    id: str = ""
    upload: int = 0  # grows with time
    late: bool = False


def owner_of(name: str) -> Owner | None:
    """Parse a file name from Canvas or Moodle. Return None for any other name."""
    if found := _MOODLE.fullmatch(name):
        return Owner(found["name"], found["file"], "moodle", found["id"])
    found = (
        _ANONYMOUS.fullmatch(name) or _CANVAS.fullmatch(name) or _CANVAS_TEXT_ENTRY.fullmatch(name)
    )
    if not found:
        return None
    student = found.groupdict().get("name") or f"anon_{found['id']}"
    is_named = found.re is not _ANONYMOUS
    if is_named and (student != student.lower() or _is_date(found["id"], found["upload"])):
        return None
    upload = int(found["upload"] or 0)
    late = bool(found["late"])
    return Owner(student, found["file"], "canvas", found["id"], upload, late)


def with_group_number(owner: Owner, fits: IdMatcher | None) -> Owner:
    """Reinterpret a Canvas name whose group name ends in a number.

    For example, `team_1_4711_90210_work.py` comes from the group `team_1`, and not from the id 1.
    """
    found = re.fullmatch(r"([1-9]\d*)_(.+)", owner.file)
    if not found or owner.system != "canvas":
        return owner
    name = f"{owner.name}_{owner.id}"
    id = str(owner.upload)
    group = replace(owner, name=name, id=id, upload=int(found[1]), file=found[2])
    if fits and fits(owner.name, owner.id) != fits(name, id):
        return group if fits(name, id) else owner
    # A group's number is short, and a chapter's number is shorter than an upload's.
    return group if len(owner.id) <= 2 < len(found[1]) else owner


def is_text_entry(file: str) -> bool:
    """Return whether this is the file that a link or a text-box submission is downloaded as."""
    return file in ("link.html", "text.html", "onlinetext.html")


def feedback_name(where: str, system: str, id: str) -> str | None:
    """Return the path in feedback.zip that reaches the student who uploaded `where`, or None.

    Canvas renames the feedback after the upload, so there it must have the upload's extension.
    """
    for part in re.split(r"[/\\]", where):
        if system == "moodle" and (found := _MOODLE.fullmatch(part)):
            name = "feedback.html" if found["file"] else "/feedback.html"
            return part[: found.start("file")] + name
        if system == "canvas" and (found := re.match(rf"(.*?)(_{re.escape(id)}_\d+_)", part)):
            # Canvas reads the first two numbers as ids, so join a group's number to its name.
            name = re.sub(r"_(\d+)(?=_|$)", r"\1", found[1])
            return f"{name}{found[2]}feedback{PurePosixPath(part).suffix}"
    return None


def original_name(file: str) -> str:
    """Remove a copy number: `work-2.py` and `work (2).py` both give `work.py`."""
    found = _NUMBERED.fullmatch(file)
    return found[1] + found[3] if found else file


def copy_number(file: str) -> int:
    """Return the number that `original_name` removes, or 0 if there is none."""
    found = _NUMBERED.fullmatch(file)
    return int(found[2] or 0) if found else 0


@dataclass(frozen=True)
class FoundWork:
    """A file, a folder or an archive that one student handed in."""

    owner: Owner
    entry: Entry
    helpers: Sequence[Entry] = ()  # the modules beside it that it imports

    @classmethod
    def plain(cls, entry: Entry, helpers: Sequence[Entry] = ()) -> "FoundWork":
        """Return work that is not from Canvas or Moodle, using its name as the student's."""
        return cls(Owner(entry.stem, entry.name), entry, helpers)

    def mentions(self, word: str) -> bool:
        """Return whether a word occurs in the code of this work or of its helpers."""
        return any(word in _code_of(entry) for entry in (self.entry, *self.helpers))


def gather(
    paths: Sequence[Path],
    opener: FileOpener,
    answers: Collection[str],
    fits: IdMatcher | None = None,
    students: Collection[str] = (),
) -> list[FoundWork]:
    """Find each student's work in these paths.

    The exercise ids in `answers` distinguish a student's work from a helper module. The names of
    known `students` distinguish one student's folder from a folder that holds a whole class.
    """
    finder = _WorkFinder(answers, students)
    paths = list({path.resolve(): path for path in paths}.values())
    found: list[FoundWork] = []
    named_alone: list[FoundWork] = []
    for path in paths:
        entry = opener.open(path)
        if owner := owner_of(entry.name):
            named_alone.append(FoundWork(owner, entry))
            continue
        _require_readable(entry)
        if entry.children:
            found += _without_false_canvas_names(finder.find_students(entry), fits) or [
                FoundWork.plain(entry)
            ]
        else:
            found.append(FoundWork.plain(entry, finder.helpers_beside(path, entry, paths, opener)))
    return found + _without_false_canvas_names(named_alone, fits)


def files_under(entry: Entry, path: PurePosixPath) -> Iterator[tuple[PurePosixPath, Entry]]:
    """Yield the path and entry of each file in a tree, as if archives were unpacked in place."""
    if entry.children is None:
        yield path, entry
        return
    folder = path.parent if ARCHIVE.search(path.name) else path
    for child in _without_checkpoints(entry.children):
        yield from files_under(child, folder / child.name)


def _is_date(first: str, second: str) -> bool:
    """Return whether two numbers look like a year and a month, as in `work_2026_03_14`."""
    return 2015 <= int(first) <= 2040 and len(second) == 2 and int(second) <= 12


def _without_false_canvas_names(
    download: Sequence[FoundWork], fits: IdMatcher | None
) -> list[FoundWork]:
    """Treat files as plain work if their names only resemble those from Canvas.

    Canvas never gives one upload number to two files, or one id to two students.
    """
    owners = [with_group_number(each.owner, fits) for each in download]
    canvas = [owner for owner in owners if owner.system == "canvas"]
    numbers = Counter(file[:2] for file in {(o.id, o.upload, o.file) for o in canvas})
    names = Counter(id for id, _ in {(owner.id, owner.name) for owner in canvas})
    return [
        FoundWork.plain(each.entry, each.helpers)
        if owner in canvas and max(numbers[owner.id, owner.upload], names[owner.id]) > 1
        else each
        for owner, each in zip(owners, download, strict=True)
    ]


def _require_readable(entry: Entry) -> None:
    """Raise ValueError for a download that cannot be opened, rather than give it a score of 0."""
    files = [file for _, file in files_under(entry, PurePosixPath())]
    lone_archive = len(files) == 1 and _PACKED.search(files[0].name) and not owner_of(files[0].name)
    all_bad = _PACKED.search(entry.name) and all(f.problem or f.os_error for f in files)
    if lone_archive or all_bad or (entry.os_error and Path(entry.where).is_dir()):
        other = "Only zip and tar files can be read, so unpack it first."
        why = (files[0].problem or files[0].os_error or other) if files else "It is empty."
        raise ValueError(f"{(files[0] if lone_archive else entry).where} cannot be graded. {why}")


class _WorkFinder:
    """Separates students' work from the helper modules that it imports."""

    def __init__(self, answers: Collection[str], students: Collection[str]) -> None:
        self._students = students
        names = "|".join(map(re.escape, answers))
        self._answer = re.compile(rf"^(?:def +(?:{names})\b|(?:{names}) *=)", re.M)

    def find_students(self, folder: Entry) -> list[FoundWork]:
        """Return the work of each student in a folder or an archive, searching nested ones too."""
        entries = _without_checkpoints(folder.children or {})
        owners = _owners(entries)
        uploads = [FoundWork(owner, entry) for entry, owner in owners.items()]
        others = [entry for entry in entries if entry not in owners and not _is_handout(entry)]
        modules = {e.stem: e for e in others if e.children or e.name.endswith(".py")}
        imported = {helper for entry in others for helper in _direct_imports(entry, modules)}
        if len(others) - len(imported) > 1 or uploads:
            # In a class, a module with an answer is someone's work, which nobody else may borrow.
            imported = {e for e in imported if not self._answer.search(_code_of(e))}
        students = [entry for entry in others if entry not in imported] or others
        alone = not uploads and sum(e.children is not None or is_code(e.name) for e in students) < 2
        for entry in students:
            may_be_a_class = alone and entry.stem not in self._students
            inner = self.find_students(entry) if may_be_a_class or _has_owners(entry) else []
            if len(inner) > 1 or any(each.owner.system for each in inner):
                uploads += inner
            else:
                shared = {e.stem: e for e in imported}
                uploads.append(FoundWork.plain(entry, _transitive_imports(entry, shared)))
        return uploads

    def helpers_beside(
        self, path: Path, entry: Entry, batch: Sequence[Path], opener: FileOpener
    ) -> list[Entry]:
        """Return the modules that a file imports from its own folder, except classmates' work."""
        helpers: dict[str, Entry] = {}
        pending = [entry]
        given = {p.resolve() for p in batch}
        while pending:
            for name in imported_modules(_code_of(pending.pop())) - helpers.keys():
                sibling = path.with_name(f"{name}.py")
                if sibling.is_file():
                    helper = opener.open(sibling, depth=1)
                    if sibling.resolve() not in given or not self._answer.search(_code_of(helper)):
                        helpers[name] = helper
                        pending.append(helper)
        return list(helpers.values())


def _owners(entries: list[Entry]) -> dict[Entry, Owner]:
    """Return the owners of entries with Canvas or Moodle names, ignoring a stray lookalike."""
    owners = {entry: owner for entry in entries if (owner := owner_of(entry.name))}
    has_work = any(entry.children is not None or is_code(entry.name) for entry in owners)
    return owners if has_work or 2 * len(owners) > len(entries) else {}


def _has_owners(entry: Entry) -> bool:
    """Return whether most of the names in this folder, or in a subfolder, have owners."""
    children = list((entry.children or {}).values())
    return 2 * len(_owners(children)) > len(children) or any(map(_has_owners, children))


def _is_handout(entry: Entry) -> bool:
    """Return whether an entry holds only the check files that `mlckit release` hands out."""
    names = {path.name for path, _ in files_under(entry, PurePosixPath(entry.name))}
    return names == {"exercise.py", "starter.py"}


def _without_checkpoints(children: dict[str, Entry]) -> list[Entry]:
    """Return a folder's entries without Jupyter's checkpoint copies of them."""
    return [
        entry
        for name, entry in children.items()
        if "-checkpoint." not in name or name.replace("-checkpoint.", ".") not in children
    ]


def _code_of(entry: Entry) -> str:
    """Return all the Python code in a file or a folder. Unreadable files are skipped."""
    if entry.children is not None:
        return "\n".join(map(_code_of, entry.children.values()))
    with suppress(Unreadable, OSError):
        if is_code(entry.name):
            return "\n".join(cell.code for cell in read_cells(entry.name, entry.read()))
    return ""


def _direct_imports(entry: Entry, modules: dict[str, Entry]) -> list[Entry]:
    """Return the entries among `modules` that a file imports."""
    if entry.children is not None or not modules:  # a student's own folder holds its own helpers
        return []
    names = sorted(imported_modules(_code_of(entry)) & modules.keys())
    return [modules[name] for name in names if modules[name] is not entry]


def _transitive_imports(entry: Entry, modules: dict[str, Entry]) -> list[Entry]:
    """Return the entries among `modules` that a file imports, directly or indirectly."""
    found = [entry]
    for member in found:
        found += [helper for helper in _direct_imports(member, modules) if helper not in found]
    return found[1:]
