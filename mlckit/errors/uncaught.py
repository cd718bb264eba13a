"""The text that a script prints when a TVMScript error ends it."""

import re
from traceback import StackSummary

from mlckit.errors.explain import explain
from mlckit.errors.explanation import frames, is_library


def report(error: BaseException, explained: bool) -> str:
    """The traceback without TVM's frames, then the explanation or else TVM's own message."""
    own_frames = [(frame, line) for frame, line in frames(error) if not is_library(frame)]
    lines = ["Traceback (most recent call last):\n", *StackSummary.extract(own_frames).format()]
    # TVMScript is parsed and never run, so the line that fails has no frame of its own.
    if place := re.search(r"^ --> (.*):(\d+):\d+$", str(error), re.MULTILINE):
        lines.append(f'  File "{place[1]}", line {place[2]}, in TVMScript\n')
    found = explain(error) if explained else None
    message = found.text if found and found.understood else str(error).removeprefix("error: ")
    return f"{''.join(lines)}{type(error).__name__}: {message}"
