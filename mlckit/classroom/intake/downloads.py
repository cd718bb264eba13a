"""Sorts the files and folders of a download by whose they are."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mlckit.classroom.intake.archives import Entry, FileOpener
from mlckit.classroom.intake.cells import imported_modules, is_code, read_cells
from mlckit.classroom.intake.members import ARCHIVE, Unreadable
from mlckit.classroom.intake.names import Fits, Owner, owner_of, with_group_number

_PACKED = re.compile(r"\.(zip|zipx|tar|tgz|gz|bz2|xz|zst|rar|7z)$", re.IGNORECASE)


@dataclass(frozen=True)
class Found:
    """A file, a folder or an archive that one student handed in."""

    owner: Owner
    entry: Entry
    helpers: Sequence[Entry] = ()  # the modules beside it that it imports

    @classmethod
    def plain(cls, entry: Entry, helpers: Sequence[Entry] = ()) -> "Found":
        """Work that is not from Canvas or Moodle, and whose name stands for the student's."""
        return cls(Owner(entry.stem, entry.name), entry, helpers)

    def mentions(self, word: str) -> bool:
        return any(word in _code(entry) for entry in (self.entry, *self.helpers))


def gather(
    paths: Sequence[Path],
    opener: FileOpener,
    answers: Collection[str],
    fits: Fits | None = None,
    students: Collection[str] = (),
) -> list[Found]:
    """Find the students' work in these paths.

    The ids in `answers` tell work from a helper module, and the names of known `students` tell
    one student's folder from a class's.
    """
    sorter = _Sorter(answers, students)
    paths = list({path.resolve(): path for path in paths}.values())
    found: list[Found] = []
    named_alone: list[Found] = []
    for path in paths:
        entry = opener.open(path)
        if owner := owner_of(entry.name):
            named_alone.append(Found(owner, entry))
            continue
        _require_readable(entry)
        if entry.children:
            found += _without_lookalikes(sorter.class_in(entry), fits) or [Found.plain(entry)]
        else:
            found.append(Found.plain(entry, sorter.beside(path, entry, paths, opener)))
    return found + _without_lookalikes(named_alone, fits)


def _without_lookalikes(download: Sequence[Found], fits: Fits | None) -> list[Found]:
    """Canvas never gives one number to two files, nor one id to two names, so those are not its."""
    owners = [with_group_number(each.owner, fits) for each in download]
    canvas = [owner for owner in owners if owner.system == "canvas"]
    numbers = Counter(file[:2] for file in {(o.id, o.upload, o.file) for o in canvas})
    names = Counter(id for id, _ in {(owner.id, owner.name) for owner in canvas})
    return [
        Found.plain(each.entry, each.helpers)
        if owner in canvas and max(numbers[owner.id, owner.upload], names[owner.id]) > 1
        else each
        for owner, each in zip(owners, download, strict=True)
    ]


def _require_readable(entry: Entry) -> None:
    """Refuse a download that cannot be opened, which would otherwise be one student with 0."""
    files = [file for _, file in files_under(entry, PurePosixPath())]
    lone_archive = len(files) == 1 and _PACKED.search(files[0].name) and not owner_of(files[0].name)
    all_bad = _PACKED.search(entry.name) and all(f.problem or f.fault for f in files)
    if lone_archive or all_bad or (entry.fault and Path(entry.where).is_dir()):
        other = "Only zip and tar files can be read, so unpack it first."
        why = (files[0].problem or files[0].fault or other) if files else "It is empty."
        raise ValueError(f"{(files[0] if lone_archive else entry).where} cannot be graded. {why}")


class _Sorter:
    def __init__(self, answers: Collection[str], students: Collection[str]) -> None:
        self._students = students
        names = "|".join(map(re.escape, answers))
        self._answer = re.compile(rf"^(?:def +(?:{names})\b|(?:{names}) *=)", re.M)

    def class_in(self, folder: Entry) -> list[Found]:
        """The uploads of the students in a folder or a zip."""
        entries = _without_checkpoints(folder.children or {})
        owners = _owners(entries)
        uploads = [Found(owner, entry) for entry, owner in owners.items()]
        others = [entry for entry in entries if entry not in owners and not _is_handout(entry)]
        modules = {e.stem: e for e in others if e.children or e.name.endswith(".py")}
        imports = {entry: _imports(entry, modules) for entry in others}
        imported = {helper for helpers in imports.values() for helper in helpers}
        if len(others) - len(imported) > 1 or uploads:
            # In a class, a module with an answer is someone's work, which nobody else may borrow.
            imported = {e for e in imported if not self._answer.search(_code(e))}
        students = [entry for entry in others if entry not in imported] or others
        alone = not uploads and sum(e.children is not None or is_code(e.name) for e in students) < 2
        for entry in students:
            may_be_a_class = alone and entry.stem not in self._students
            inner = self.class_in(entry) if may_be_a_class or _has_owners(entry) else []
            if len(inner) > 1 or any(each.owner.system for each in inner):
                uploads += inner
            else:
                shared = {e.stem: e for e in imported}
                uploads.append(Found.plain(entry, _closure(entry, shared)))
        return uploads

    def beside(
        self, path: Path, entry: Entry, batch: Sequence[Path], opener: FileOpener
    ) -> list[Entry]:
        """The modules that a file imports from its own folder, apart from classmates' work."""
        helpers: dict[str, Entry] = {}
        pending, given = [entry], {p.resolve() for p in batch}
        while pending:
            for name in imported_modules(_code(pending.pop())) - helpers.keys():
                sibling = path.with_name(f"{name}.py")
                if sibling.is_file():
                    helper = opener.open(sibling, depth=1)
                    if sibling.resolve() not in given or not self._answer.search(_code(helper)):
                        helpers[name] = helper
                        pending.append(helper)
        return list(helpers.values())


def _owners(entries: list[Entry]) -> dict[Entry, Owner]:
    """Read owners from Canvas's or Moodle's names. One stray `plot_1_2_big.png` does not count."""
    owners = {entry: owner for entry in entries if (owner := owner_of(entry.name))}
    has_work = any(entry.children is not None or is_code(entry.name) for entry in owners)
    return owners if has_work or 2 * len(owners) > len(entries) else {}


def _has_owners(entry: Entry) -> bool:
    children = list((entry.children or {}).values())
    return 2 * len(_owners(children)) > len(children) or any(map(_has_owners, children))


def _is_handout(entry: Entry) -> bool:
    """Whether this holds only the checks that `mlckit release` puts beside the notebook."""
    names = {path.name for path, _ in files_under(entry, PurePosixPath(entry.name))}
    return names == {"exercise.py", "starter.py"}


def _without_checkpoints(children: dict[str, Entry]) -> list[Entry]:
    copies = (name for name in children if "-checkpoint." in name)
    spare = {name for name in copies if name.replace("-checkpoint.", ".") in children}
    return [entry for name, entry in children.items() if name not in spare]


def _code(entry: Entry) -> str:
    if entry.children is not None:
        return "\n".join(map(_code, entry.children.values()))
    with suppress(Unreadable, OSError):
        if is_code(entry.name):
            return "\n".join(cell.code for cell in read_cells(entry.name, entry.read()))
    return ""


def _imports(entry: Entry, modules: dict[str, Entry]) -> list[Entry]:
    if entry.children is not None or not modules:  # a student's own folder holds its own helpers
        return []
    names = sorted(imported_modules(_code(entry)) & modules.keys())
    return [modules[name] for name in names if modules[name] is not entry]


def _closure(entry: Entry, modules: dict[str, Entry]) -> list[Entry]:
    found = [entry]
    for member in found:
        found += [helper for helper in _imports(member, modules) if helper not in found]
    return found[1:]


def files_under(entry: Entry, path: PurePosixPath) -> Iterator[tuple[PurePosixPath, Entry]]:
    """Yield each file under an entry, with its path. An archive is unpacked where it lies."""
    if entry.children is None:
        yield path, entry
        return
    folder = path.parent if ARCHIVE.search(path.name) else path
    for child in _without_checkpoints(entry.children):
        yield from files_under(child, folder / child.name)
