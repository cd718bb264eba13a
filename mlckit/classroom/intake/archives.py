"""Reads folders, zips and tar files as one tree of `Entry` objects.

Archives are untrusted. Their size, file count and nesting are limited, links are refused, and no
member is ever unpacked under its own name. A problem with a file is recorded on its entry, so that
it affects only the student who sent it.
"""

import calendar
import io
import lzma
import os
import re
import stat
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count, takewhile
from pathlib import Path
from typing import IO

from mlckit.files import errors_with_path
from mlckit.text import decode

MB = 2**20
MAX_FILE_MB = 50
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_LINK_PROBLEM = "This is a link. Only real files and folders are graded."

_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
_NAME_GAP = re.compile(rb"[/\x00-\x1f]|_\d+_")
_UTF8_NAME = 0x800
_ENCRYPTED = 0x1

MAX_ARCHIVE_DEPTH = 3
MAX_FOLDER_DEPTH = 12
OUTER_LIMITS = (100_000, 8192)  # the files and megabytes in a whole download
INNER_LIMITS = (10_000, 1024)  # the same, for each archive inside it

_JUNK = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "node_modules")
_SEPARATOR = re.compile(r"/|\\")


class Unreadable(Exception):
    """A file cannot be read because of its own contents. The message says why."""


@dataclass(eq=False)
class Entry:
    """A file, or a folder or an archive if it has `children`."""

    name: str
    where: str  # the full path, as shown in messages
    size: int = 0
    children: dict[str, "Entry"] | None = None
    problem: str = ""  # why the file itself cannot be read
    os_error: OSError | None = None  # a failure of this machine, which must not cost marks
    load: Callable[[], bytes] = field(default=bytes, repr=False)
    saved: float | None = None  # when a file was last changed, in seconds since 1970
    is_in_archive: bool = False

    @property
    def stem(self) -> str:
        """The name without its file or archive extension."""
        if ARCHIVE.search(self.name) or self.children is not None:
            return ARCHIVE.sub("", self.name)
        return Path(self.name).stem

    @property
    def last_saved(self) -> float | None:
        """The modification time of a file, or of the newest file in a folder."""
        times = (child.last_saved for child in (self.children or {}).values())
        return self.saved or max(filter(None, times), default=None)

    def read(self) -> bytes:
        """Return the contents. Raise Unreadable for a bad file, or OSError for a local failure."""
        if self.os_error or self.problem:
            raise self.os_error or Unreadable(self.problem)
        return self.load()

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Store an error from the block on this entry, to be raised when the entry is read."""
        try:
            yield
        except Unreadable as problem:
            self.problem = str(problem)
        except OSError as error:
            self.os_error = error


class _Budget:
    """The remaining file count and size allowed for an archive and the archives inside it."""

    def __init__(self, entries: int, megabytes: int) -> None:
        self._limit = f"{entries:,} files or {megabytes:,} MB unpacked"
        self._entries = entries
        self._bytes = megabytes * MB

    def spend(self, entries: int, size: int) -> None:
        """Deduct files and bytes from the budget. Raise Unreadable if it is exceeded."""
        self._entries -= entries
        self._bytes -= size
        if self._entries < 0 or self._bytes < 0:
            raise Unreadable(f"The archive is over the limit of {self._limit}.")


@dataclass(frozen=True)
class _Member:
    """A file or a folder inside a zip or a tar file."""

    name: str
    size: int
    is_dir: bool
    problem: str
    open: Callable[[], IO[bytes]]
    saved: float | None  # when, in seconds since 1970


class FileOpener:
    """Opens paths as `Entry` trees, which stay readable until the opener is closed."""

    def __init__(self, leave_out: Collection[Path] = (), encoding: str | None = None) -> None:
        self._leave_out = {path.resolve() for path in leave_out}
        self._encoding = encoding
        self._folder = tempfile.TemporaryDirectory(
            prefix="mlckit-zips-", ignore_cleanup_errors=True
        )
        self._numbers = count()
        self._zip = lru_cache(maxsize=16)(zipfile.ZipFile)  # a class has too many zips to keep open

    def close(self) -> None:
        self._zip.cache_clear()
        self._folder.cleanup()

    def open(self, path: Path, depth: int = 0) -> Entry:
        """Return the entry for a path. `depth` counts the folders that were opened above it."""
        entry = Entry(_normalize_name(path.name or path.resolve().name), str(path))
        with entry.recording_errors():
            if depth and path.is_symlink():  # it could lead to a classmate's work
                raise Unreadable(_LINK_PROBLEM)
            if path.is_dir():
                if depth > MAX_FOLDER_DEPTH:
                    raise Unreadable(f"Folders are nested over {MAX_FOLDER_DEPTH} deep.")
                paths = filter(self._is_wanted, sorted(path.iterdir()))
                entry.children = {e.name: e for e in (self.open(p, depth + 1) for p in paths)}
            elif not path.is_file():
                raise Unreadable("This is not an ordinary file.")
            else:
                status = path.stat()
                entry.saved = status.st_mtime
                if ARCHIVE.search(path.name):
                    self._list_archive(entry, path, 1, _Budget(*OUTER_LIMITS))
                else:
                    entry.size = status.st_size
                    entry.load = path.read_bytes
                    _check_size(entry.size)
        return entry

    def _is_wanted(self, path: Path) -> bool:
        is_environment = os.path.exists(path / "pyvenv.cfg")  # noqa: PTH110 (Path.exists can raise)
        return not (_is_junk(path.name) or is_environment or path.resolve() in self._leave_out)

    def _list_archive(self, root: Entry, path: Path, depth: int, budget: _Budget) -> None:
        """Fill `root.children` with the tree of files in the archive at `path`."""
        if root.name.lower().endswith(".zip"):
            found = _zip_members(partial(self._zip, path), budget, self._encoding)
        else:
            found = _tar_members(path, budget, self._encoding, self._spool)
        top: dict[str, Entry] = {}
        environments = tuple(m.name[:-10] for m in found if m.name.endswith("/pyvenv.cfg"))
        for member in (m for m in found if not m.name.startswith(environments)):
            parts = _path_parts(member.name)
            kept = list(takewhile(lambda part: not _is_junk(part), parts))
            is_file = kept == parts and not member.is_dir and 0 < len(parts) <= MAX_FOLDER_DEPTH
            folder = _make_folders(
                top, root.where, kept[:-1] if is_file else kept[:MAX_FOLDER_DEPTH]
            )
            if is_file:
                where = "/".join([root.where, *parts])
                entry = Entry(parts[-1], where, member.size, saved=member.saved, is_in_archive=True)
                with entry.recording_errors():
                    self._open_member(entry, member, depth, budget)
                folder[entry.name] = entry
        root.children = top

    def _open_member(self, entry: Entry, member: _Member, depth: int, budget: _Budget) -> None:
        """Make a member's entry readable, or list its contents if it is a nested archive."""
        if member.problem:
            raise Unreadable(member.problem)
        if not ARCHIVE.search(entry.name):
            _check_size(member.size)
            entry.load = partial(_read_member, member)
            return
        if depth >= MAX_ARCHIVE_DEPTH:
            raise Unreadable(f"Archives are nested over the limit of {MAX_ARCHIVE_DEPTH} deep.")
        inner = _Budget(*INNER_LIMITS) if depth == 1 else budget  # one budget for each student
        inner.spend(0, member.size)
        if depth == 1 and member.size > MAX_FILE_MB * MB:
            budget.spend(0, member.size)
        with _as_unreadable("The archive is damaged"):
            stream = member.open()
        copy = self._spool(stream)
        try:
            self._list_archive(entry, copy, depth + 1, inner)
        finally:
            if entry.children is None:
                self._zip.cache_clear()  # Windows cannot remove a file that is open
                copy.unlink()

    def _spool(self, stream: IO[bytes]) -> Path:
        """Copy a stream to a temporary file. A write error stays an OSError of this machine."""
        copy = Path(self._folder.name, str(next(self._numbers)))
        with stream, errors_with_path(copy), copy.open("wb") as target:
            while True:
                with _as_unreadable("The archive is damaged"):
                    chunk = stream.read(MB)
                if not target.write(chunk):
                    return copy


@contextmanager
def _as_unreadable(problem: str) -> Iterator[None]:
    """Convert the errors of a damaged archive into Unreadable, starting with `problem`."""
    try:
        yield
    except PermissionError:
        raise
    except (*_ARCHIVE_ERRORS, EOFError, OSError, NotImplementedError, ValueError) as error:
        raise Unreadable(f"{problem}: {getattr(error, 'strerror', None) or error}.") from error


def _zip_members(
    archive: Callable[[], zipfile.ZipFile], budget: _Budget, encoding: str | None
) -> list[_Member]:
    """List a zip's members without unpacking them. `archive` opens the zip on demand."""
    with _as_unreadable("The zip is damaged"):
        infos = archive().infolist()
    # A file that is too large is never read, so it costs its owner alone.
    budget.spend(len(infos), sum(i.file_size for i in infos if i.file_size <= MAX_FILE_MB * MB))
    unmarked = [info for info in infos if not info.flag_bits & _UTF8_NAME]
    raw = [info.orig_filename.encode("cp437") for info in unmarked]
    names = dict(zip(unmarked, _decode_names(raw, encoding, western="cp437"), strict=True))

    def member(info: zipfile.ZipInfo) -> _Member:
        name = names.get(info, info.filename)
        problem = ""
        if info.flag_bits & _ENCRYPTED:
            problem = "The file is locked with a password."
        elif stat.S_ISLNK(info.external_attr >> 16):
            problem = _LINK_PROBLEM
        elif info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python unpacks the others with no bound on memory.
            problem = "The zip has an unusual compression. Make it again with Deflate."
        return _Member(
            name,
            info.file_size,
            info.is_dir(),
            problem,
            lambda: archive().open(info),
            _zip_time(info),
        )

    return list(map(member, infos))


def _zip_time(info: zipfile.ZipInfo) -> float | None:
    """Return a member's timestamp, read as UTC, or None if it has no valid date.

    A zip records no time zone, and gives the year 1980 to a file without a date.
    """
    year, month = info.date_time[:2]
    return calendar.timegm(info.date_time) if year > 1980 and 1 <= month <= 12 else None


def _tar_members(
    path: Path, budget: _Budget, encoding: str | None, spool: Callable[[IO[bytes]], Path]
) -> list[_Member]:
    """List a tar file's members, and copy each file to a temporary one with `spool`.

    A compressed tar file has no random access, so it is read once from start to end.
    """
    infos = []
    openers: list[Callable[[], IO[bytes]]] = []
    with _as_unreadable("The tar file is damaged"):
        archive = tarfile.open(path, encoding="utf-8")  # noqa: SIM115 (closed below)
    with archive:
        while True:
            with _as_unreadable("The tar file is damaged"):
                if not (info := archive.next()):
                    break
            budget.spend(1, info.size)
            wanted = info.isfile() and (info.size <= MAX_FILE_MB * MB or ARCHIVE.search(info.name))
            stream = archive.extractfile(info) if wanted else None
            openers.append(partial(io.FileIO, spool(stream)) if stream else io.BytesIO)
            infos.append(info)
    raw = [info.name.encode(errors="surrogateescape") for info in infos]
    return [
        _Member(
            name,
            info.size,
            info.isdir(),
            "" if info.isfile() else _LINK_PROBLEM,
            opener,
            info.mtime or None,
        )
        for info, name, opener in zip(infos, _decode_names(raw, encoding), openers, strict=True)
    ]


def _decode_names(names: list[bytes], encoding: str | None, western: str = "cp1252") -> list[str]:
    """Decode an archive's file names together, since one is too short to show its encoding."""
    parts = {part for name in names for part in _NAME_GAP.split(name) if not part.isascii()}
    found = decode(b" ".join(sorted(parts)), encoding, western).encoding
    return [name.decode(found, "replace") for name in names]


def _read_member(member: _Member) -> bytes:
    with _as_unreadable("The file cannot be read"), member.open() as stream:
        return stream.read(member.size + 1)  # the limit guards against a false size


def _check_size(size: int) -> None:
    if size > MAX_FILE_MB * MB:
        raise Unreadable(f"The file is over the limit of {MAX_FILE_MB} MB.")


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


def _normalize_name(name: str) -> str:
    """Return a name as valid NFC text. macOS decomposes accents, and Linux allows any bytes."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _path_parts(name: str) -> list[str]:
    """Split a member's path into its parts, dropping any that could leave the archive."""
    parts = _SEPARATOR.split(_normalize_name(name).partition("\0")[0].replace(":", "_"))
    return [part for part in parts if part not in ("", ".", "..")]


def _make_folders(children: dict[str, Entry], where: str, parts: list[str]) -> dict[str, Entry]:
    """Return the children of the subfolder at `parts`, creating the entries along the way."""
    for part in parts:
        where += f"/{part}"
        inside = children[part].children if part in children else None
        if inside is None:
            inside = {}
            children[part] = Entry(part, where, children=inside, is_in_archive=True)
        children = inside
    return children
