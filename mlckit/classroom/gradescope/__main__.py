"""What `run_autograder` starts. Its argument is Gradescope's folder."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

from mlckit.files import load_tvm_without_torch, write_atomically

load_tvm_without_torch()  # the container has no room for one more copy

folder = Path(sys.argv[1])
results = import_module("mlckit.classroom.gradescope.autograde").autograde(folder)
write_atomically(folder / "results/results.json", json.dumps(results).encode())
os._exit(0)  # without waiting for an exercise that ran out of time
