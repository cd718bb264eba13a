"""Makes the zip for Gradescope. It carries the kit itself, so that it grades as this copy does."""

import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import requires
from pathlib import Path

import mlckit
from mlckit.classroom.runner.settings import new_seed
from mlckit.files import zipped
from mlckit.grading.catalogue import Source

FORMAT = 1

_SCRIPTS = Path(__file__).with_name("gradescope_scripts")
_NOT_FOR_GRADING = re.compile(r"(jupyterlab|ipykernel)(?![\w-])")
_ALWAYS = "python_version > '3'"


def seed_for(path: Path) -> int:
    """The seed of the autograder that is already there, so that scores stay; or else a new one."""
    with suppress(OSError, zipfile.BadZipFile, KeyError, ValueError), zipfile.ZipFile(path) as old:
        if seed := int(json.loads(old.read("autograder.json"))["seed"]):  # 0 is the students' own
            return seed
    return new_seed()


def autograder_zip(sources: Sequence[Source], seed: int) -> bytes:
    package = Path(mlckit.__file__).parent
    paths = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    files = {
        f"mlckit/{path.as_posix()}": (package / path).read_bytes()
        for path in paths
        if not {"__pycache__", "_course"} & set(path.parts)
    }
    for source in sources:
        folder = f"exercises/{source.chapter}/{source.id}"
        files |= {f"{folder}/{name}": data for name, data in source.grading_files().items()}
    needs = requires("mlckit") or []
    for extra in {extra for source in sources for extra in source.spec.needs}:
        needs = [re.sub(f"extra == .{extra}.", _ALWAYS, line) for line in needs]
    needs = [line for line in needs if "extra ==" not in line and not _NOT_FOR_GRADING.match(line)]
    files |= {
        "requirements.txt": "\n".join([*needs, ""]).encode(),
        "autograder.json": json.dumps({"format": FORMAT, "seed": seed}).encode(),
    }
    scripts = {path.name: path.read_text("utf-8").encode() for path in _SCRIPTS.iterdir()}
    return zipped(files | scripts, executable=list(scripts))
