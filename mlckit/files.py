"""Where the course's files are, which extras are installed, and how to write a file safely."""

import io
import os
import re
import shlex
import sys
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

STATE_FOLDER = ".mlckit"  # inside a student's course folder

_PACKAGE = Path(__file__).resolve().parent
_MODULES = {  # by extra
    "tune": ["xgboost"],
    "cluster": ["distributed"],
    "cuda": ["cuda.bindings"],
    "llm": ["huggingface_hub", "safetensors", "tokenizers"],
}


def course_folder(name: str) -> Path:
    """Find `notebooks` or `exercises`: inside an installed package, or beside a checkout's."""
    packaged = _PACKAGE / "_course" / name
    return packaged if packaged.is_dir() else _PACKAGE.parent / name


def how_to_install(extra: str) -> str:
    """Say, on one line, how to give the running Python an extra. The command ends the line.

    It names the extra's own packages. The kit's source may be gone, and a package of the kit's
    name could be a stranger's.
    """
    if not (packages := _packages_of(extra)):
        return f"The packages of mlckit[{extra}] are not made for this system."
    python, marks = _quoted(sys.executable), "in a notebook, put ! before it"
    if not find_spec("pip"):  # uv leaves it out of the environments that it makes
        command = f"uv pip install --python {python}"
    else:
        command = f"{python} -m pip install"
        marks += "; in PowerShell, &" if python.startswith('"') else ""
    return f"For mlckit[{extra}], run this ({marks}): {command} {' '.join(map(_quoted, packages))}"


def _packages_of(extra: str) -> list[str]:
    try:
        listed = map(Requirement, metadata.requires("mlckit") or ())
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        return [f"{_PACKAGE.parent}[{extra}]"]
    packages = []
    for each in listed:
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate():
            each.marker = None
            packages.append(str(each))
    return packages


def _quoted(word: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w\\:.-]+", word) else f'"{word}"'  # cmd has no single quotes


def is_installed(extra: str) -> bool:
    try:
        for module in _MODULES.get(extra, [extra]):
            import_module(module)
    except ImportError:
        return False
    return True


def name_a_home() -> None:
    """TVM does not load for a user with no home, as in a container. It needs only the name."""
    try:
        Path.home()
    except (RuntimeError, KeyError):
        os.environ["HOME"] = os.environ["USERPROFILE"] = os.devnull


def load_tvm_without_torch() -> None:
    """Import TVM, which would otherwise import any PyTorch: that takes seconds and 200 MB."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import_module("tvm")
    finally:
        del sys.modules["torch"]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put this path in an OSError. A full disk's names none, and a draft's means nothing."""
    try:
        yield
    except OSError as error:
        is_locked = isinstance(error, PermissionError) and path.exists()
        advice = " (close it, if it is open in another program)" if is_locked else ""
        raise OSError(error.errno, f"{error.strerror}{advice}", str(path)) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader sees the old one or the new one, never half of either."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def zipped(files: Mapping[str, bytes | Path], executable: Sequence[str] = ()) -> bytes:
    """Make a zip. The same files always give the same bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in sorted(files.items()):
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, or the mode would be ignored
            member.external_attr = (0o100755 if name in executable else 0o100644) << 16
            contents = data.read_bytes() if isinstance(data, Path) else data
            archive.writestr(member, contents, zipfile.ZIP_DEFLATED)
    return stream.getvalue()
