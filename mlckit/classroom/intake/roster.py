"""Makes one submission for each student out of all the uploads. The newest of each file counts."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

from mlckit.classroom.intake.cells import is_code
from mlckit.classroom.intake.members import ARCHIVE
from mlckit.classroom.intake.names import Fits, original_name, with_group_number
from mlckit.classroom.intake.uploads import (
    ITSELF,
    OVER_THE_LIMIT,
    File,
    Upload,
    Uploads,
    is_too_large,
    last_two_parts,
)

_TEST_STUDENT = ("studenttest", "teststudent")
_SAME_TIME_SECONDS = 60  # dates that are closer than this do not show which file is newer
_TIME_ZONES_SECONDS = 26 * 3600  # the same, between a zip's date and the disk's


@dataclass(frozen=True)
class Files:
    """A submission's files, by their paths in the scratch folder."""

    contents: dict[str, bytes]
    problems: dict[str, str]  # what is wrong with each file that could not be read
    ages: dict[str, int]  # higher is newer


@dataclass
class Submission:
    """The work of a student, or of a group."""

    uploads: Uploads
    student: str  # unique in a class
    where: str
    system: str = ""
    id: str = ""
    late: bool = False
    notes: list[str] = field(default_factory=list)
    files: dict[str, File] = field(default_factory=dict)  # by their paths in the scratch folder
    ages: dict[str, int] = field(default_factory=dict)  # for each file; higher is newer
    fault: str = ""  # why this machine lacks one of the files
    result: File | None = None  # in place of the files, from a release that did not keep those

    def read(self) -> Files:
        """Raises OSError if this machine cannot give the files."""
        if self.fault:
            raise OSError(self.fault)
        readable = {name: file for name, file in self.files.items() if not file.problem}
        if is_too_large([file.size for file in readable.values()]):
            return Files({}, {"": OVER_THE_LIMIT}, self.ages)
        contents = {name: self.uploads.read(file) for name, file in readable.items()}
        problems = {name: file.problem for name, file in self.files.items() if file.problem}
        return Files(contents, problems, self.ages)


def submissions(
    uploads: Uploads, fits: Fits | None = None, is_group: Callable[[str], bool] | None = None
) -> tuple[list[Submission], list[str]]:
    """A submission for each student, and notes for the instructor.

    A group is known by its name, since Canvas may give it another member's id each time.
    """
    given = [replace(each, owner=with_group_number(each.owner, fits)) for each in uploads.all]
    real = [u for u in given if u.owner.system != "canvas" or u.owner.name not in _TEST_STUDENT]
    notes = ["Canvas's Test Student was left out."] if 0 < len(real) < len(given) else []
    by_student: dict[tuple[str, str], list[Upload]] = {}
    for upload in real or given:
        owner = upload.owner
        who = owner.id or upload.student
        if owner.system == "canvas" and is_group and is_group(owner.name):
            who = owner.name
        by_student.setdefault((owner.system, who), []).append(upload)

    earlier_downloads = {_download(upload) for upload in given if upload.result}
    found = []
    for own in by_student.values():
        ordered = _oldest_first(own, earlier_downloads)
        work = _combined(uploads, ordered)
        # Several downloads may hold the same upload. Which is named must not depend on their order.
        named = next(upload for upload in reversed(ordered) if upload.where == work.where)
        found.append(replace(work, where=min(upload.where for upload in own if upload == named)))
        notes += (f"{work.student}: {doubt}" for doubt in _doubts(own, ordered))
    firsts = [own[0].where for own in by_student.values()]
    return _with_unique_names(found, firsts), notes


def _download(upload: Upload) -> Path:
    return Path(upload.where).parent


def _oldest_first(given: Sequence[Upload], earlier_downloads: Collection[Path]) -> list[Upload]:
    """Order a student's uploads. One that was given later is newer, unless it shows otherwise."""
    ordered: list[Upload] = []
    for position, new in enumerate(given):
        is_change = any(upload.where == new.where for upload in given[:position])
        ordered = [upload for upload in ordered if not (upload.fault and upload.owner == new.owner)]
        copy = next((upload for upload in reversed(ordered) if upload == new), None)
        # Copying a file changes its date on the disk, but not its date in an archive.
        if copy and not is_change and not (new.is_in_archive and _is_dated_before(copy, new)):
            merged = replace(copy, files=new.files, helpers=new.helpers)  # in case its own are lost
            ordered = [merged if upload is copy else upload for upload in ordered]
            continue
        if is_change and not new.is_in_archive:  # a file or a folder that was edited where it lies
            ordered = [upload for upload in ordered if upload.where != new.where]
        place = len(ordered)
        while place and _is_older(new, ordered[place - 1], earlier_downloads):
            place -= 1
        ordered.insert(place, new)
    return ordered


def _is_older(new: Upload, held: Upload, earlier_downloads: Collection[Path]) -> bool:
    if new.where == held.where:
        return False
    if new.owner.upload != held.owner.upload:
        return new.owner.upload < held.owner.upload
    if held.result:  # it has no date, but replaced any upload in a download that was graded before
        return not new.owner.upload and _download(new) in {*earlier_downloads} - {_download(held)}
    return _download(new) != _download(held) and _is_dated_before(new, held)


def _is_dated_before(first: Upload, second: Upload) -> bool:
    if first.saved is None or second.saved is None:
        return False
    has_one_clock = first.is_in_archive == second.is_in_archive
    margin = _SAME_TIME_SECONDS if has_one_clock else _TIME_ZONES_SECONDS
    return first.saved + margin < second.saved


def _doubts(given: Sequence[Upload], ordered: Sequence[Upload]) -> Iterator[str]:
    """Say which download was taken as the newest, where no number from Canvas settles it."""
    newest = ordered[-1]
    beside_it = [upload for upload in given if _download(upload) == _download(newest)]
    others = [upload for upload in given if upload not in beside_it]
    if others and not newest.owner.upload:
        yield f"{newest.where} was taken as newer than {others[-1].where}."


def _combined(uploads: Uploads, ordered: Sequence[Upload]) -> Submission:
    """Combine one student's uploads. Of several under one name, the newest replaces the rest."""
    newest = ordered[-1]
    work = Submission(
        uploads, newest.owner.name, newest.where, newest.owner.system, newest.owner.id
    )
    if newest.result:
        return replace(work, late=newest.owner.late, result=newest.result)
    ordered = [upload for upload in ordered if not upload.result]
    names = list(map(_name_of, ordered))
    for position, (name, upload) in enumerate(zip(names, ordered, strict=True)):
        owner = upload.owner
        age = owner.upload or _downloads_before(ordered, position)
        if name in names[position + 1 :]:
            later = ordered[position + 1 :]
            if upload.fault or any(_replaces(other, upload) for other in later):
                if all(other.where != upload.where for other in later) and not upload.fault:
                    work.notes.append(f"{name} was replaced by a later upload.")
                continue
            name = owner.file or name  # `part-1` and `part-2` may be two pieces of work
        work.late |= owner.late
        work.fault = work.fault or upload.fault
        work.where = upload.where if is_code(name) else work.where
        work.files |= upload.helpers
        for path, file in upload.files.items():
            place = name if path == ITSELF else path
            work.files[place] = file
            copy_number = original_name(PurePosixPath(place).name)[1]
            work.ages[place] = 100 * age + copy_number
    work.notes = list(dict.fromkeys(work.notes))
    return work


def _downloads_before(ordered: Sequence[Upload], position: int) -> int:
    """How many downloads came before an upload's own. One may come twice under the same name."""
    pairs = pairwise(ordered[: position + 1])
    return sum(_download(a) != _download(b) or a.where == b.where for a, b in pairs)


def _name_of(upload: Upload) -> str:
    """An upload's name, without the number that Canvas adds to that of a resubmission."""
    owner = upload.owner
    if owner.system == "canvas":
        return original_name(owner.file)[0]
    return owner.file or Path(upload.where).name


def _replaces(later: Upload, upload: Upload) -> bool:
    """Whether nothing of an upload counts any more. A later folder replaces it file by file."""
    if _name_of(later) != _name_of(upload):
        return False
    if later.owner.file == upload.owner.file:
        is_folder = ITSELF not in upload.files and not ARCHIVE.search(upload.where)
        return not is_folder or upload.files.keys() <= later.files.keys()
    return upload.owner.file == _name_of(upload)


def _with_unique_names(found: Sequence[Submission], firsts: Sequence[str]) -> list[Submission]:
    """Tell namesakes apart by their ids, or else by where their first uploads lay."""
    counts = Counter(work.student for work in found)
    taken: Counter[str] = Counter()
    named = []
    for work, first in zip(found, firsts, strict=True):
        name = work.student
        if counts[name] > 1:
            name = f"{name} ({work.id or last_two_parts(first)})"
        taken[name] += 1
        named.append(replace(work, student=f"{name} {taken[name]}" if taken[name] > 1 else name))
    return named
