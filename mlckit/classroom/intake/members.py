"""Lists what a zip or a tar file holds, within limits. Nothing is unpacked under its own name."""

import calendar
import io
import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from mlckit.text import decode

MB = 2**20
MAX_FILE_MB = 50
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
A_LINK = "This is a link. Only real files and folders are graded."

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
_NAME_GAP = re.compile(rb"[/\x00-\x1f]|_\d+_")
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1


class Unreadable(Exception):
    """A file cannot be read, through a fault in the file itself. The text says why."""


@contextmanager
def damage_means(problem: str) -> Iterator[None]:
    """Turn the errors of a damaged archive into Unreadable."""
    try:
        yield
    except PermissionError:
        raise
    except (*_DAMAGE, EOFError, OSError, NotImplementedError, ValueError) as error:
        raise Unreadable(f"{problem}: {getattr(error, 'strerror', None) or error}.") from error


@dataclass
class Budget:
    """What an archive may hold, with all the archives inside it."""

    entries: int
    megabytes: int

    def __post_init__(self) -> None:
        limit = f"{self.entries:,} files or {self.megabytes:,} MB unpacked"
        self._refusal = f"The archive is over the limit of {limit}."
        self._bytes = self.megabytes * MB

    def spend(self, entries: int, size: int) -> None:
        self.entries, self._bytes = self.entries - entries, self._bytes - size
        if self.entries < 0 or self._bytes < 0:
            raise Unreadable(self._refusal)


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    is_dir: bool
    problem: str
    open: Callable[[], IO[bytes]]
    saved: float | None  # when, in seconds since 1970


def zip_members(
    archive: Callable[[], zipfile.ZipFile], budget: Budget, encoding: str | None
) -> list[Member]:
    with damage_means("The zip is damaged"):
        infos = archive().infolist()
    # A file that is too large is never read, so it costs its owner alone.
    budget.spend(len(infos), sum(i.file_size for i in infos if i.file_size <= MAX_FILE_MB * MB))
    unmarked = [info for info in infos if not info.flag_bits & _UTF8_NAME]
    raw = [info.orig_filename.encode("cp437") for info in unmarked]
    names = dict(zip(unmarked, _decoded(raw, encoding, western="cp437"), strict=True))

    def member(info: zipfile.ZipInfo) -> Member:
        name, problem = names.get(info, info.filename), ""
        if info.flag_bits & _ENCRYPTED:
            problem = "The file is locked with a password."
        elif stat.S_ISLNK(info.external_attr >> 16):
            problem = A_LINK
        elif info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python unpacks the others with no bound on memory.
            problem = "The zip has an unusual compression. Make it again with Deflate."
        size, saved = info.file_size, _zip_time(info)
        return Member(name, size, info.is_dir(), problem, lambda: archive().open(info), saved)

    return list(map(member, infos))


def _zip_time(info: zipfile.ZipInfo) -> float | None:
    """A zip does not say in which time zone, and a file with no date has the year 1980."""
    year, month = info.date_time[:2]
    return calendar.timegm(info.date_time) if year > 1980 and 1 <= month <= 12 else None


def tar_members(
    path: Path, budget: Budget, encoding: str | None, spool: Callable[[IO[bytes]], Path]
) -> list[Member]:
    """A compressed tar can only be read from end to end, so each file is copied to the spool."""
    infos, openers = [], list[Callable[[], IO[bytes]]]()
    with damage_means("The tar file is damaged"):
        archive = tarfile.open(path, encoding="utf-8")  # noqa: SIM115 (closed below)
    with archive:
        while True:
            with damage_means("The tar file is damaged"):
                if not (info := archive.next()):
                    break
            budget.spend(1, info.size)
            wanted = info.isfile() and (info.size <= MAX_FILE_MB * MB or ARCHIVE.search(info.name))
            stream = archive.extractfile(info) if wanted else None
            openers.append(partial(io.FileIO, spool(stream)) if stream else io.BytesIO)
            infos.append(info)
    raw = [info.name.encode(errors="surrogateescape") for info in infos]
    return [
        Member(
            name,
            info.size,
            info.isdir(),
            "" if info.isfile() else A_LINK,
            opener,
            info.mtime or None,
        )
        for info, name, opener in zip(infos, _decoded(raw, encoding), openers, strict=True)
    ]


def _decoded(names: list[bytes], encoding: str | None, western: str = "cp1252") -> list[str]:
    """Decode an archive's names together: one is too short to show its encoding."""
    parts = {part for name in names for part in _NAME_GAP.split(name) if not part.isascii()}
    found = decode(b" ".join(sorted(parts)), encoding, western).encoding
    return [name.decode(found, "replace") for name in names]
