"""`mlckit lab`: copies the course to a student's folder, and opens JupyterLab there.

A manifest records the digest of each file that was copied. A file that still has that digest can be
updated safely. Any other file has been changed by the student, and is never overwritten.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mlckit.cli.common import say, usage_errors
from mlckit.files import STATE_FOLDER, course_folder, write_atomically

FORMAT = 1
FIRST_PAGE = "notebooks/00_start.ipynb"
_STYLE = Path(__file__).with_name("lab_style")  # JupyterLab loads its custom.css


def lab(
    context: typer.Context,
    folder: Annotated[
        str | None, Argument(metavar="[DIR]", help="Default: ~/mlckit-course")
    ] = None,
    launch: Annotated[bool, Option(help="Open JupyterLab after laying out the files.")] = True,
) -> None:
    """Lay out the course in DIR, never over a changed file, and open JupyterLab there.

    Other options, such as --no-browser or --port=8899, go to JupyterLab.
    """

    options = context.args
    if folder and folder.startswith("-"):
        options.insert(0, folder)
        folder = None
    course = Path(folder or "~/mlckit-course").expanduser()
    with usage_errors():
        layout = lay_out(course)
    counts = f"{len(layout.written)} files written, {len(layout.kept)} of yours kept"
    say(f"Your course is in {course}: {counts}.")
    for name in layout.beside:
        say(f"A newer version of a notebook that you changed is in {name}")
    if launch:
        raise typer.Exit(open_jupyterlab(course, options))


@dataclass
class Layout:
    """The paths that `lay_out` wrote or left alone."""

    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # changed by the student
    beside: list[str] = field(default_factory=list)  # newer versions of those


def course_files() -> dict[str, bytes]:
    """Return the course's notebooks, by path. The exercises' solutions stay in the package."""
    files = {}
    for name in ("notebooks", "exercises"):
        for path in sorted(course_folder(name).rglob("*.ipynb")):
            if ".ipynb_checkpoints" not in path.parts:
                inside = path.relative_to(course_folder(name)).as_posix()
                files[f"{name}/{inside}"] = path.read_bytes()
    return files


def lay_out(folder: Path) -> Layout:
    """Copy the course to a folder. A newer version of a changed file is written beside it."""
    if folder.resolve() == course_folder("notebooks").parent:
        raise ValueError(f"{folder} holds the kit's own copy of the course. Choose another folder.")
    manifest = folder / STATE_FOLDER / "course.json"
    copied = _read_manifest(manifest)
    layout = Layout()
    for name, data in course_files().items():
        path = folder / name
        present = _digest(path.read_bytes()) if path.is_file() else None
        offered = _digest(data)
        if not os.path.lexists(path) or (present and present == copied.get(name) != offered):
            write_atomically(path, data)
            layout.written.append(name)
        elif present != offered:
            layout.kept.append(name)
            newer = path.with_stem(f"{path.stem}.new-{offered[:6]}")
            if copied.get(name) != offered and not os.path.lexists(newer):
                write_atomically(newer, data)
                layout.beside.append(newer.relative_to(folder).as_posix())
        copied[name] = offered
    write_atomically(manifest, json.dumps({"format": FORMAT, "files": copied}, indent=1).encode())
    return layout


def open_jupyterlab(folder: Path, options: Sequence[str]) -> int:
    """Run JupyterLab in a folder. On POSIX it replaces this process; on Windows it is awaited."""
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    if "--custom-css" not in options:  # with that option, the user's own style sheet is loaded
        command += ["--custom-css", f"--ServerApp.tornado_settings=static_custom_path={_STYLE}"]
    command += [f"--LabApp.default_url=/lab/tree/{FIRST_PAGE}", *options]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in options:
        command.append("--allow-root")  # in a container, root is the only user
    # So that `!mlckit` and `!pip` in a notebook mean this installation's.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if os.name == "posix":
        sys.stdout.flush()
        os.execv(sys.executable, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # JupyterLab gets Ctrl-C too, and ends in order
    return subprocess.call(command)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_manifest(path: Path) -> dict[str, str]:
    """Return the digest of each file as it was last copied, by path."""
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        files = dict(manifest.get("files", {}))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}  # with no record, every file that differs counts as the student's
    if version != FORMAT:
        raise ValueError(f"{path.parents[1]} was laid out by a newer mlckit. Upgrade the kit.")
    return files
