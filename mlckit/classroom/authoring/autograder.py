"""Makes the zip for Gradescope. It carries the kit itself, so that it grades as this copy does."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import requires
from pathlib import Path

import mlckit
from mlckit.classroom.authoring.release import zipped
from mlckit.grading.catalogue import Source

FORMAT = 1

_SETUP = """\
#!/usr/bin/env bash
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
source="$here"
[ -f "$source/autograder.json" ] || source="$here/source"

if ! python3 -c "import ensurepip" 2>/dev/null; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y python3 python3-venv libseccomp2
fi
python3 -c "import sys; sys.exit(0 if sys.version_info >= (3, 10) else 'mlckit needs Python 3.10')"
python3 -m venv "$source/venv"
"$source/venv/bin/pip" install --no-cache-dir --requirement "$source/requirements.txt"
"""
_RUN = """\
#!/usr/bin/env bash
set -euo pipefail
# Gradescope runs a copy of this script from the folder above source/.
root="$(cd "$(dirname "$0")" && pwd)"
[ -d "$root/source" ] || root="$(dirname "$root")"
python="$root/source/venv/bin/python"
[ -x "$python" ] || python=python3

cd "$root/source"
exec "$python" -m mlckit.classroom.gradescope "$root"
"""
_NOT_FOR_GRADING = ("jupyterlab",)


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
    needs = [
        line
        for line in requires("mlckit") or ()
        if "extra ==" not in line and re.split(r"[^\w-]", line)[0] not in _NOT_FOR_GRADING
    ]
    files |= {
        "setup.sh": _SETUP.encode(),
        "run_autograder": _RUN.encode(),
        "requirements.txt": "\n".join([*needs, ""]).encode(),
        "autograder.json": json.dumps({"format": FORMAT, "seed": seed}).encode(),
    }
    return zipped(files, executable=("setup.sh", "run_autograder"))
