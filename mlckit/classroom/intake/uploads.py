"""Stores every upload that a results folder has been given.

Each command that brings something new adds one numbered folder, which holds the files and a list of
them in uploads.json. The list is written last and never changed, so an interrupted command leaves
no partial upload. The field names of `Upload`, `File` and `Owner` are keys in that list.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from mlckit.classroom.intake.archives import MB, Entry, Unreadable
from mlckit.classroom.intake.downloads import FoundWork, Owner, files_under
from mlckit.core.wire import from_plain
from mlckit.files import write_atomically
from mlckit.grading.grade import STORED

MAX_SUBMISSION_MB = 100
MAX_SUBMISSION_FILES = 500
OVER_THE_LIMIT = (
    f"The submission is over the limit of {MAX_SUBMISSION_FILES} files or {MAX_SUBMISSION_MB} MB."
)
SINGLE_FILE = "."  # the path of the file in an upload that is a single file

_LIST_FILE = "uploads.json"
_NUMBERED = re.compile(r"(\d+)-.*")


@dataclass(frozen=True)
class File:
    """A stored file, named by the digest of its contents."""

    size: int = 0
    digest: str = ""
    problem: str = ""  # why the file itself could not be read
    folder: str = field(default="", compare=False)  # the numbered one that holds it


@dataclass(frozen=True)
class Upload:
    """A file, a folder or an archive from one student. Uploads with the same work are equal."""

    owner: Owner
    files: dict[str, File]  # by their paths within it
    helpers: dict[str, File]
    where: str = field(compare=False)  # the path under which it was given
    saved: float | None = field(default=None, compare=False)  # seconds since 1970
    is_in_archive: bool = field(default=False, compare=False)
    student: str = field(default="", compare=False)  # without an id, their first upload's path
    fault: str = ""  # why this machine could not read it or keep it
    result: File | None = None  # in place of the files, from a release that did not keep those

    @property
    def download(self) -> Path:
        """The folder or the archive in which the upload was given."""
        return Path(self.where).parent


def is_too_large(sizes: Sequence[int]) -> bool:
    return len(sizes) > MAX_SUBMISSION_FILES or sum(sizes) > MAX_SUBMISSION_MB * MB


def last_two_parts(where: str) -> str:
    return "/".join(Path(where).parts[-2:])


class Uploads:
    """The uploads in a folder, in the order in which they were given."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.all: list[Upload] = []
        for _, path in self._numbered_folders():
            if (path / _LIST_FILE).exists():
                self.all += _read_list(path / _LIST_FILE)

    def read(self, file: File) -> bytes:
        """Return a stored file's contents. Raise OSError if it is missing or has been changed."""
        path = self.folder / file.folder / file.digest
        if not path.exists() or _digest(data := path.read_bytes()) != file.digest:
            raise OSError(f"{path} is lost or damaged. Pass the submission again.")
        return data

    def add(self, found: Sequence[FoundWork], title: str) -> None:
        """Store a command's uploads in a new folder, unless every one of them is unchanged."""
        latest = {upload.where: upload for upload in self.all}
        if all(self._is_stored(each, latest.get(each.entry.where)) for each in found):
            return
        number = max((number for number, _ in self._numbered_folders()), default=0) + 1
        folder = f"{number:03}-" + re.sub(r"[^\w.]+", "-", title)[:40].rstrip(".")
        pairs = zip(found, self._students_of(found), strict=True)
        keep = partial(self.keep, folder=folder)
        self.write_list(
            folder, [replace(_make_upload(each, keep), student=who) for each, who in pairs]
        )

    def keep(self, data: bytes, folder: str) -> File:
        """Store a file's contents in a numbered folder, and return its record."""
        write_atomically(self.folder / folder / _digest(data), data)
        return File(len(data), _digest(data), folder=folder)

    def write_list(self, folder: str, uploads: Sequence[Upload]) -> None:
        """Commit a numbered folder by writing its list of uploads."""
        if uploads:
            listed = json.dumps(list(map(STORED.unstructure, uploads)), indent=1)
            write_atomically(self.folder / folder / _LIST_FILE, listed.encode())
            self.all += uploads

    def _numbered_folders(self) -> list[tuple[int, Path]]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        return sorted((int(n[1]), path) for path in paths if (n := _NUMBERED.fullmatch(path.name)))

    def _is_stored(self, found: FoundWork, kept: Upload | None) -> bool:
        """Return whether `kept` holds the same work as `found`, and its files are intact."""
        if not kept or kept != _make_upload(found, lambda data: File(len(data), _digest(data))):
            return False
        with suppress(OSError):
            files = (*kept.files.values(), *kept.helpers.values())
            return all(len(self.read(file)) == file.size for file in files if not file.problem)
        return False

    def _students_of(self, found: Sequence[FoundWork]) -> list[str]:
        """Identify the student of each upload that has no id, by its path or else by its name.

        Two uploads with the same name in one command are from different students, as happens when
        each section of a class has its own folder.
        """
        students = {n: "" for n, each in enumerate(found) if each.owner.system}
        known = [upload for upload in self.all if not upload.owner.system]
        by_path = {upload.where: upload.student for upload in known}
        for position, each in enumerate(found):
            if each.entry.where in by_path:
                students.setdefault(position, by_path[each.entry.where])
        match_keys: list[Callable[[str, Owner], str]] = [
            lambda where, owner: last_two_parts(where),
            lambda where, owner: owner.name,
        ]
        for match_key in match_keys:
            candidates = defaultdict(set)
            for upload in known:
                candidates[match_key(upload.where, upload.owner)].add(upload.student)
            given = [match_key(each.entry.where, each.owner) for each in found]
            counts = Counter(given)
            for position, value in enumerate(given):
                if counts[value] == len(candidates[value]) == 1:
                    students.setdefault(position, *candidates[value])
        return [students.get(n, each.entry.where) for n, each in enumerate(found)]


def _make_upload(found: FoundWork, keep: Callable[[bytes], File]) -> Upload:
    """Read a student's files into an `Upload`, passing the contents of each to `keep`."""
    entry = found.entry
    upload = Upload(found.owner, {}, {}, entry.where, entry.last_saved, entry.is_in_archive)
    own = dict(files_under(entry, PurePosixPath(SINGLE_FILE)))
    helpers: dict[PurePosixPath, Entry] = {}
    for helper in found.helpers:
        helpers.update(files_under(helper, PurePosixPath(helper.name)))
    if is_too_large([each.size for each in (*own.values(), *helpers.values()) if not each.problem]):
        return replace(upload, files={SINGLE_FILE: File(problem=OVER_THE_LIMIT)})

    def kept(entries: Mapping[PurePosixPath, Entry]) -> dict[str, File]:
        files = {}
        for path, each in entries.items():
            try:
                files[str(path)] = keep(each.read())
            except Unreadable as problem:
                files[str(path)] = File(problem=str(problem))
        return files

    try:
        return replace(upload, files=kept(own), helpers=kept(helpers))
    except OSError as error:
        return replace(upload, fault=str(error))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _read_list(path: Path) -> list[Upload]:
    try:
        return [from_plain(row, Upload, STORED) for row in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        advice = f"Delete the folder {path.parent}, and pass that download again."
        raise ValueError(f"{path} is damaged ({error}). {advice}") from error
