"""Shows folders and archives as one tree of entries."""

import os
import re
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import IO

from mlckit.classroom.intake import members
from mlckit.classroom.intake.members import ARCHIVE, MAX_FILE_MB, MB, Budget, Member, Unreadable
from mlckit.files import naming

MAX_ARCHIVE_DEPTH = 3
MAX_FOLDER_DEPTH = 12
OUTER_LIMITS, INNER_LIMITS = (100_000, 8192), (10_000, 1024)  # files, and megabytes

_JUNK = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "node_modules")
_SEPARATOR = re.compile(r"/|\\")


@dataclass(eq=False)
class Entry:
    """A file, or with `children` a folder or an archive."""

    name: str
    where: str  # its whole path, for people
    size: int = 0
    children: dict[str, "Entry"] | None = None
    problem: str = ""  # with the file itself
    fault: OSError | None = None  # of this machine
    load: Callable[[], bytes] = field(default=bytes, repr=False)
    saved: float | None = None  # when a file was last changed, in seconds since 1970
    is_in_archive: bool = False

    @property
    def stem(self) -> str:
        if ARCHIVE.search(self.name) or self.children is not None:
            return ARCHIVE.sub("", self.name)
        return Path(self.name).stem

    @property
    def last_saved(self) -> float | None:
        """When a file, or the newest file in a folder, was last changed."""
        times = (child.last_saved for child in (self.children or {}).values())
        return self.saved or max(filter(None, times), default=None)

    def read(self) -> bytes:
        """Raises Unreadable for a problem with the file, and OSError for one with this machine."""
        if self.fault or self.problem:
            raise self.fault or Unreadable(self.problem)
        return self.load()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as problem:
            self.problem = str(problem)
        except OSError as error:
            self.fault = error


class FileOpener:
    """Opens paths. Its entries can be read until it is closed."""

    def __init__(self, leave_out: Collection[Path] = (), encoding: str | None = None) -> None:
        self._leave_out, self._encoding = {path.resolve() for path in leave_out}, encoding
        self._folder = tempfile.TemporaryDirectory(
            prefix="mlckit-zips-", ignore_cleanup_errors=True
        )
        self._numbers = count()
        self._zip = lru_cache(maxsize=16)(zipfile.ZipFile)  # a class has too many to hold open

    def close(self) -> None:
        self._zip.cache_clear()
        self._folder.cleanup()

    def open(self, path: Path, depth: int = 0) -> Entry:
        entry = Entry(_tidy(path.name or path.resolve().name), str(path))
        with entry.noting_errors():
            if depth and path.is_symlink():  # it could lead to a classmate's work
                raise Unreadable(members.A_LINK)
            if path.is_dir():
                if depth > MAX_FOLDER_DEPTH:
                    raise Unreadable(f"Folders are nested over {MAX_FOLDER_DEPTH} deep.")
                paths = filter(self._wanted, sorted(path.iterdir()))
                entry.children = {e.name: e for e in (self.open(p, depth + 1) for p in paths)}
            elif not path.is_file():
                raise Unreadable("This is not an ordinary file.")
            elif ARCHIVE.search(path.name):
                entry.saved = path.stat().st_mtime
                self._list(entry, path, 1, Budget(*OUTER_LIMITS))
            else:
                entry.saved = path.stat().st_mtime
                entry.size, entry.load = path.stat().st_size, path.read_bytes
                _check_size(entry.size)
        return entry

    def _wanted(self, path: Path) -> bool:
        is_environment = os.path.exists(path / "pyvenv.cfg")  # noqa: PTH110 (Path.exists can raise)
        return not (_is_junk(path.name) or is_environment or path.resolve() in self._leave_out)

    def _list(self, root: Entry, path: Path, depth: int, budget: Budget) -> None:
        if root.name.lower().endswith(".zip"):
            found = members.zip_members(partial(self._zip, path), budget, self._encoding)
        else:
            found = members.tar_members(path, budget, self._encoding, self._spool)
        top = Entry(root.name, root.where, children={})
        environments = tuple(m.name[:-10] for m in found if m.name.endswith("/pyvenv.cfg"))
        for member in (m for m in found if not m.name.startswith(environments)):
            parts = _parts(member.name)
            kept = next((parts[:n] for n, part in enumerate(parts) if _is_junk(part)), parts)
            is_file = kept == parts and not member.is_dir and 0 < len(parts) <= MAX_FOLDER_DEPTH
            folder = _descend(top, kept[:-1] if is_file else kept[:MAX_FOLDER_DEPTH])
            if is_file:
                entry = Entry(parts[-1], f"{folder.where}/{parts[-1]}", member.size)
                entry.saved, entry.is_in_archive = member.saved, True
                with entry.noting_errors():
                    self._fill(entry, member, depth, budget)
                assert folder.children is not None
                folder.children[entry.name] = entry
        root.children = top.children

    def _fill(self, entry: Entry, member: Member, depth: int, budget: Budget) -> None:
        if member.problem:
            raise Unreadable(member.problem)
        if not ARCHIVE.search(entry.name):
            _check_size(member.size)
            entry.load = partial(_read, member)
            return
        if depth >= MAX_ARCHIVE_DEPTH:
            raise Unreadable(f"Archives are nested over the limit of {MAX_ARCHIVE_DEPTH} deep.")
        inner = Budget(*INNER_LIMITS) if depth == 1 else budget  # each student's has its own
        inner.spend(0, member.size)
        if depth == 1 and member.size > MAX_FILE_MB * MB:
            budget.spend(0, member.size)
        with members.damage_means("The archive is damaged"):
            stream = member.open()
        copy = self._spool(stream)
        try:
            self._list(entry, copy, depth + 1, inner)
        finally:
            if entry.children is None:
                self._zip.cache_clear()  # Windows cannot remove a file that is open
                copy.unlink()

    def _spool(self, stream: IO[bytes]) -> Path:
        """Copy a member to a temporary file. A failure to write is not the archive's fault."""
        copy = Path(self._folder.name, str(next(self._numbers)))
        with stream, naming(copy), copy.open("wb") as target:
            while True:
                with members.damage_means("The archive is damaged"):
                    chunk = stream.read(MB)
                if not target.write(chunk):
                    return copy


def _read(member: Member) -> bytes:
    with members.damage_means("The file cannot be read"), member.open() as stream:
        return stream.read(member.size + 1)  # with no bound, a false size would be a bomb


def _check_size(size: int) -> None:
    if size > MAX_FILE_MB * MB:
        raise Unreadable(f"The file is over the limit of {MAX_FILE_MB} MB.")


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _tidy(name: str) -> str:
    """Normalise a name: macOS stores accents apart, and a disk can hold names that are not text."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _parts(name: str) -> list[str]:
    parts = _SEPARATOR.split(_tidy(name).partition("\0")[0].replace(":", "_"))
    return [part for part in parts if part not in ("", ".", "..")]


def _descend(folder: Entry, parts: list[str]) -> Entry:
    for part in parts:
        assert folder.children is not None
        child = folder.children.get(part)
        if child is None or child.children is None:
            child = Entry(part, f"{folder.where}/{part}", children={}, is_in_archive=True)
            folder.children[part] = child
        folder = child
    return folder
