"""Combines all the stored uploads into one submission for each student.

The newest version of each file counts. Canvas's upload numbers decide which is newest, then the
files' dates, and then the order in which the uploads were given to the grader.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

from mlckit.classroom.intake.archives import ARCHIVE
from mlckit.classroom.intake.cells import is_code
from mlckit.classroom.intake.downloads import (
    IdMatcher,
    copy_number,
    original_name,
    with_group_number,
)
from mlckit.classroom.intake.uploads import (
    OVER_THE_LIMIT,
    SINGLE_FILE,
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
    """The combined work of one student or one group."""

    uploads: Uploads
    student: str  # unique in a class
    where: str
    system: str = ""
    id: str = ""
    late: bool = False
    notes: list[str] = field(default_factory=list)
    files: dict[str, File] = field(default_factory=dict)  # by their paths in the scratch folder
    ages: dict[str, int] = field(default_factory=dict)  # for each file; higher is newer
    os_error: str = ""  # why this machine could not read or store one of the files
    result: File | None = None  # from a release that did not keep the files
    has_only_a_result: bool = False  # none of its files has been given since

    def read(self) -> Files:
        """Load the submission's files. Raise OSError if this machine cannot provide them."""
        if self.os_error:
            raise OSError(self.os_error)
        readable = {name: file for name, file in self.files.items() if not file.problem}
        if is_too_large([file.size for file in readable.values()]):
            return Files({}, {"": OVER_THE_LIMIT}, self.ages)
        contents = {name: self.uploads.read(file) for name, file in readable.items()}
        problems = {name: file.problem for name, file in self.files.items() if file.problem}
        return Files(contents, problems, self.ages)


def submissions(
    uploads: Uploads, fits: IdMatcher | None = None, is_group: Callable[[str], object] | None = None
) -> tuple[list[Submission], list[str]]:
    """Return a submission for each student, and warnings for the instructor.

    A group is identified by its name, because Canvas may give it another member's id each time.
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

    earlier_downloads = {upload.download for upload in given if upload.result}
    found = []
    for own in by_student.values():
        ordered = _oldest_first(own, earlier_downloads)
        work = _combine_uploads(uploads, ordered)
        # Several downloads may hold the same upload. Which is named must not depend on their order.
        named = next(upload for upload in reversed(ordered) if upload.where == work.where)
        work.where = min(upload.where for upload in own if upload == named)
        found.append(work)
        notes += (f"{work.student}: {warning}" for warning in _order_warnings(own, ordered))
    _make_names_unique(found, [own[0].where for own in by_student.values()])
    return found, notes


def _oldest_first(given: Sequence[Upload], earlier_downloads: Collection[Path]) -> list[Upload]:
    """Sort a student's uploads from the oldest to the newest, and drop duplicates.

    This is an insertion sort in the order given, so an upload that was given later counts as newer
    unless `_is_older_than` shows otherwise. `earlier_downloads` are the folders of the downloads
    that were migrated from format 1.
    """
    ordered: list[Upload] = []
    last_given: dict[str, Upload] = {}  # by path
    for new in given:
        is_change = last_given.get(new.where, new) != new
        if not new.fault:
            last_given[new.where] = new
        ordered = [upload for upload in ordered if not _is_superseded(upload, new, is_change)]
        copy = next((upload for upload in reversed(ordered) if upload == new), None)
        if copy and not is_change and not _is_resubmission(new, copy):
            # The duplicate keeps its position, but takes the new files in case its own are lost.
            merged = replace(copy, files=new.files, helpers=new.helpers)
            ordered = [merged if upload is copy else upload for upload in ordered]
        else:
            place = len(ordered)
            while place and _is_older_than(new, ordered[place - 1], earlier_downloads):
                place -= 1
            ordered.insert(place, new)
    return ordered


def _is_resubmission(new: Upload, copy: Upload) -> bool:
    """Return whether the student handed in identical work again, in a later download.

    Only a date inside an archive can show this, because copying a file changes its date on disk.
    """
    return new.where != copy.where and new.is_in_archive and _is_dated_before(copy, new)


def _is_superseded(kept: Upload, new: Upload, is_change: bool) -> bool:
    """Return whether `new` takes the place of `kept` in the student's history.

    It does so if `kept` could not be read, or if the path's contents have changed and `kept` is a
    format-1 result or a file that was edited in place.
    """
    if kept.fault:
        return kept.owner == new.owner
    return kept.where == new.where and is_change and bool(kept.result or not new.is_in_archive)


def _is_older_than(new: Upload, kept: Upload, earlier_downloads: Collection[Path]) -> bool:
    """Return whether upload numbers or dates show that `new` is older than `kept`."""
    if new.owner.upload != kept.owner.upload:
        return new.owner.upload < kept.owner.upload
    if kept.result:  # a format-1 result is dated when it was graded, and it covers earlier uploads
        was_graded = new.download in earlier_downloads and new.download != kept.download
        return was_graded and not new.owner.upload and not _is_dated_before(kept, new)
    is_beside_it = new.download == kept.download and new.where != kept.where
    return not is_beside_it and _is_dated_before(new, kept)


def _is_dated_before(first: Upload, second: Upload) -> bool:
    """Return whether `first` is clearly older than `second`, allowing for clock differences."""
    if first.saved is None or second.saved is None:
        return False
    has_one_clock = first.is_in_archive == second.is_in_archive
    margin = _SAME_TIME_SECONDS if has_one_clock else _TIME_ZONES_SECONDS
    return first.saved + margin < second.saved


def _order_warnings(given: Sequence[Upload], ordered: Sequence[Upload]) -> Iterator[str]:
    """Yield a warning that says which download counted as newest, if Canvas does not say."""
    newest = ordered[-1]
    if newest.owner.upload:
        return
    beside_it = [upload for upload in given if upload.download == newest.download]
    others = [upload for upload in given if upload not in beside_it]
    if others:
        yield f"{newest.where} was taken as newer than {others[-1].where}."
    elif given[-1].where == newest.where and given[-1] != newest:
        yield f"{newest.where} is dated before an upload that it held earlier, so that one counts."


def _combine_uploads(uploads: Uploads, ordered: Sequence[Upload]) -> Submission:
    """Merge one student's uploads, oldest first. The newest of each name replaces the rest."""
    newest = ordered[-1]
    owner = newest.owner  # Canvas says whether the whole submission is late, as it now stands
    work = Submission(uploads, owner.name, newest.where, owner.system, owner.id, owner.late)
    work.result = next((upload.result for upload in ordered if upload.result), None)
    if newest.result:
        return replace(work, has_only_a_result=True)

    ordered = [upload for upload in ordered if not upload.result]
    counting = []
    for position, upload in enumerate(ordered):
        later = [other for other in ordered[position + 1 :] if _replaces(other, upload)]
        if not later:
            counting.append(upload)
        note = f"{_name_of(upload)} was replaced by a later upload."
        if later and later[-1].where != upload.where and note not in work.notes:
            work.notes.append(note)

    names = list(map(_name_of, counting))
    for position, (name, upload) in enumerate(zip(names, counting, strict=True)):
        if name in names[position + 1 :]:  # `part-1` and `part-2` may be two pieces of work
            name = upload.owner.file or name
        age = upload.owner.upload or _downloads_before(counting, position)
        work.os_error = work.os_error or upload.fault
        work.where = upload.where if is_code(name) else work.where
        work.files |= upload.helpers
        for path, file in upload.files.items():
            place = name if path == SINGLE_FILE else path
            work.files[place] = file
            work.ages[place] = 100 * age + copy_number(PurePosixPath(place).name)
    return work


def _downloads_before(ordered: Sequence[Upload], position: int) -> int:
    """Count the downloads before the one at `position`. A repeated path starts a new download."""
    pairs = pairwise(ordered[: position + 1])
    return sum(a.download != b.download or a.where == b.where for a, b in pairs)


def _name_of(upload: Upload) -> str:
    """Return an upload's file name, without the number that Canvas adds to a resubmission."""
    owner = upload.owner
    if owner.system == "canvas":
        return original_name(owner.file)
    return owner.file or Path(upload.where).name


def _replaces(later: Upload, upload: Upload) -> bool:
    """Return whether `later` replaces all of `upload`. A folder is replaced file by file."""
    if _name_of(later) != _name_of(upload):
        return False
    if later.owner.file == upload.owner.file or upload.fault:
        is_folder = SINGLE_FILE not in upload.files and not ARCHIVE.search(upload.where)
        return not is_folder or upload.files.keys() <= later.files.keys()
    return upload.owner.file == _name_of(upload)


def _make_names_unique(found: Sequence[Submission], firsts: Sequence[str]) -> None:
    """Make duplicate student names unique, by adding the id or the path of the first upload."""
    counts = Counter(work.student for work in found)
    taken: Counter[str] = Counter()
    for work, first in zip(found, firsts, strict=True):
        if counts[work.student] > 1:
            work.student += f" ({work.id or last_two_parts(first)})"
        taken[work.student] += 1
        if taken[work.student] > 1:
            work.student += f" {taken[work.student]}"
