"""Chooses the explanation for an exception.

An older spelling of TVM's API is looked for first, and then `RULES` are tried in order. Nothing is
guessed: an error that no rule recognises is only quoted.
"""

import linecache
import re
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from traceback import StackSummary, walk_tb
from types import FrameType, ModuleType

from tvm.error import InternalError

from mlckit.core.jobs import raised_by_the_kit, raised_by_the_program
from mlckit.explanations import (
    arguments,
    compiling,
    elements,
    first_explanation,
    functions,
    messages,
    names,
    primitives,
    scheduling,
    script,
)
from mlckit.explanations.site import (
    MAX_LINES,
    MAX_WIDTH,
    UNREADABLE,
    Explanation,
    Site,
    frames,
    is_library_frame,
    is_tvm_object,
    package_of,
    reason_lines,
)
from mlckit.explanations.syntax import lines_of
from mlckit.explanations.upgrade import GONE, Rename, rows
from mlckit.explanations.upgrade.source import EXECUTABLE, FOREIGN, TVM_VALUE, Leftover
from mlckit.explanations.upgrade.walker import Change, Upgraded, upgrade
from mlckit.ir.findings import Finding

# The first rule to find a mistake wins, so within each phase the most certain rules come first.
RULES = (
    functions.indented_too_far,
    functions.indented_too_little,
    functions.buffer_from_a_block,
    functions.missing_return,
    script.miscounted_loop_names,
    primitives.miscounted_results,
    script.miscounted_axes,
    script.unnamed_axis,
    names.undefined_name,
    names.no_such_member,
    names.not_a_reduction,
    names.assignment_in_block,
    script.loop_in_block,
    names.empty_number,
    functions.ill_formed,
    functions.wrong_parameter_type,
    script.misplaced_declaration,
    script.context_not_called,
    functions.bare_return,
    script.function_not_called,
    script.extent_without_a_list,
    script.miscounted_indices,
    script.not_in_a_graph,
    arguments.wrong_operand,
    arguments.wrong_lambda,
    elements.foreign_function,
    elements.whole_arrays,
    elements.wrong_indexing,
    elements.indexed_number,
    elements.outside_array,
    functions.double_star,
    functions.caret,
    elements.missing_operator,
    script.not_a_loop,
    *messages.SCRIPT_RULES,
    arguments.not_a_function,
    arguments.fractional_size,
    arguments.wrong_call,
    *messages.OPERAND_RULES,
    *messages.CALL_RULES,
    *primitives.RULES,
    *scheduling.RULES,
    *messages.SCHEDULE_RULES,
    *compiling.RULES,
)


_UPGRADE_HINT = "`mlckit upgrade FILE` rewrites older spellings for you."

# TVM's message for each older spelling whose error does not quote the old word itself.
_FAIL_LATER = ("s_tir_flag", "tirx_flag", "target_string")  # on another line than their own
_MAX_CHARACTERS = 200_000


def explain(error: BaseException) -> Explanation | None:
    """Return a few lines on why TVM raised an error, or None if the error is not TVM's.

    Args:
        error: A caught exception, with its traceback.

    Example:
        try:
            mk.schedule(mk.ops.matmul(8, 8, 8)).get_sblock("D")
        except Exception as error:
            print(mk.explain(error))
    """
    if not isinstance(error, Exception):
        return None
    site = found = others = None
    with suppress(Exception):  # a failure to explain must never hide the error itself
        site = Site(error)
    with suppress(Exception):
        found, others = _explain_old_spelling(error, site)
    found = found or first_explanation(RULES, site)
    if not found and not _raised_by_tvm(error):
        return None
    found = found or _explain_tvm_error(error, site)
    lines = tuple(filter(None, found.lines))
    room = MAX_LINES - len(lines) - 1
    if others and room > 0:
        lines += (*(f"Also: {other}" for other in others[:room]), _UPGRADE_HINT)
    full = "".join(traceback.format_exception(error, chain=False))
    return replace(found, lines=lines, full=full)


def describe_error(error: BaseException, found: Explanation | None = None) -> str:
    """Describe any exception in a few lines. `found` is its explanation, if already known."""
    found = found or explain(error)
    if found and found.has_headline:
        return found.text
    lines = found.lines[1:] if found else str(error).splitlines()
    kept = "\n".join(line[:MAX_WIDTH] for line in lines[:6] if line)
    return kept if isinstance(error, InternalError) else f"{type(error).__name__}: {kept}"


def error_as_finding(error: Exception) -> Finding:
    """Convert an error from compiling or running a program into a finding for a Report."""
    if own := raised_by_the_kit(error):
        return own
    if (found := explain(error)) and found.understood and found.lines[1:]:
        cause, *evidence, advice = found.text.split("\n")
        return Finding("error", cause, "\n".join(evidence), advice)
    return raised_by_the_program(error, describe_error(error))


def script_traceback(error: BaseException, explained: bool) -> str:
    """Format the traceback without TVM's frames, then the explanation or TVM's message."""
    own_frames = [entry for entry in walk_tb(error.__traceback__) if not is_library_frame(entry[0])]
    lines = ["Traceback (most recent call last):\n", *StackSummary.extract(own_frames).format()]
    # TVMScript is parsed and never run, so the line that fails has no frame of its own.
    if place := re.search(r"^ --> (.*):(\d+):\d+$", str(error), re.MULTILINE):
        lines.append(f'  File "{place[1]}", line {place[2]}, in TVMScript\n')
    found = explain(error) if explained else None
    message = found.text if found and found.understood else str(error).removeprefix("error: ")
    return f"{''.join(lines)}{type(error).__name__}: {message}"


def _explain_tvm_error(error: Exception, site: Site | None) -> Explanation:
    """Try the rules that need no source code. If none applies, quote TVM's reason."""
    place = site.place(site.node) if site else ""
    found: Explanation | None = first_explanation(
        RULES, messages.FailedCall(error, str(error), place)
    )
    with suppress(Exception):
        if not found and (attempt := primitives.failed_primitive(error)):
            found = first_explanation(RULES, attempt) or attempt.explain(None)
    with suppress(Exception):
        for build in compiling.failed_builds(error):
            found = found or first_explanation(RULES, build)
    if found:
        return found
    lines = reason_lines(error)[:4]
    if site and site.in_script:
        return Explanation((UNREADABLE, place, *lines[:3]), understood=False)
    return Explanation(
        ("TVM raised an error.", *lines, place), understood=False, has_headline=False
    )


def _raised_by_tvm(error: Exception) -> bool:
    """Return whether TVM raised the error itself, and not student code that it called."""
    packages = [package for package in map(package_of, frames(error)) if package != "inspect"]
    return is_tvm_object(error) or packages[-1:] == ["tvm"]


@lru_cache(maxsize=8)  # a student often meets several errors in one file
def _upgraded(code: str, known: tuple[tuple[str, str], ...]) -> Upgraded:
    return upgrade([code], dict(known))[0]


def _explain_old_spelling(
    error: Exception, site: Site | None
) -> tuple[Explanation | None, list[str]]:
    """Run the upgrade on the failing file, to see whether an older spelling caused the error.

    Return the explanation if one did, and a sentence for each other older spelling, nearest first.
    """
    if "te.ScanOp" in str(error):  # it fails far from where it was written
        return Explanation(("te.scan cannot be compiled.", GONE["tvm.te.scan"].new)), []
    libraries = ("tvm", "importlib", "contextlib")
    stack = walk_tb(error.__traceback__)
    frame, line = [entry for entry in stack if package_of(entry[0]) not in libraries][-1]
    file = site.file if site else frame.f_code.co_filename
    near = lines_of(site.statement) if site else [line]
    code = "".join(linecache.getlines(file))
    known = _meanings(frame)
    if len(code) > _MAX_CHARACTERS or (not known and "tvm" not in code):
        return None, []
    result = _upgraded(code, known)
    spellings: dict[Change | Leftover, str] = {change: f"{change}." for change in result.changes}
    for left in result.leftovers:
        if left.row.kind == "gone":
            spellings[left] = f"{left.old} is gone. {left.advice}"
    nearest = sorted(spellings, key=lambda each: abs(each.line - near[0]))
    # A spelling elsewhere in the file did not fail here, however alike the message.
    suspects = (each for each in nearest if each.line in near or each.row.name in _FAIL_LATER)
    culprit = next((each for each in suspects if _is_cause(each.old, each.row, error)), None)
    cause = spellings[culprit] if culprit else _renamed_member(error)
    others = [text for text in dict.fromkeys(spellings[each] for each in nearest) if text != cause]
    if not cause:
        return None, others
    source = linecache.getline(file, near[0]).strip()
    quoted = f"In:  {source}" if source and not source.startswith(("class ", "def ", "@")) else ""
    hint = "" if others or isinstance(culprit, Leftover) else _UPGRADE_HINT
    return Explanation(("This code was written for an older TVM.", quoted, cause, hint)), others


def _is_cause(old: str, row: Rename, error: Exception) -> bool:
    """Return whether the error is the one that this older spelling produces."""
    message = str(error).partition("\n --> ")[0]
    about_tvm = _mentions_tvm(error) or row.kind == "keyword" or row.name == "tirx_flag"
    if row.silent or not about_tvm:
        return False
    if row.symptom:
        return bool(re.search(row.symptom, message))
    # The message quotes the one word that is missing.
    quoted = r"(?:attribute|import name|module named|argument) '(?:[\w.]+\.)?(\w+)'"
    words = re.findall(r"\w+", f"{row.old} {old if row.kind != 'member' else ''}")
    return any(missing in words for missing in re.findall(quoted, message))


def _mentions_tvm(error: Exception) -> bool:
    in_tvm = "tvm" in map(package_of, frames(error))
    return in_tvm or "'tvm" in str(error) or is_tvm_object(getattr(error, "obj", None))


def _renamed_member(error: Exception) -> str:
    """Describe a renamed attribute from the live object, when the source cannot tell."""
    names = re.findall(r"'(\w+)'", str(error))
    if not (isinstance(error, AttributeError) and names and _mentions_tvm(error)):
        return ""
    name = names[-1]
    if _meaning(error.obj) == EXECUTABLE and hasattr(error.obj.mod, name):  # type: ignore[attr-defined]
        return f"After tvm.compile, .{name} is now .mod.{name}."
    row = rows("member").get(name)
    return f"{name} is now {row.new}." if row else ""


def _meanings(frame: FrameType) -> tuple[tuple[str, str], ...]:
    """Pair each name in a frame with the upgrade's meaning for it, unless all are foreign."""
    names = {**frame.f_globals, **frame.f_locals}
    meanings = list(map(_meaning, names.values()))
    return tuple(zip(names, meanings, strict=True)) if set(meanings) - {FOREIGN} else ()


def _meaning(value: object) -> str:
    """Return a module's dotted path, or the upgrade's marker for any other value."""
    if isinstance(value, ModuleType):
        # tvm.script.tirx is another name for tvm.tirx.script.
        return re.sub(r"^tvm\.(\w+)\.script(\.parser)?$", r"tvm.script.\1", value.__name__)
    if not is_tvm_object(value):
        return FOREIGN
    return EXECUTABLE if type(value).__name__.endswith("Executable") else TVM_VALUE
