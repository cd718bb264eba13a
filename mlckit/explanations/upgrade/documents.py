"""Upgrades the code inside a script, a notebook or a Markdown page.

Only the code changes: every other byte of the file stays as it was. Names that the upgrade table
does not cover are looked up in the installed TVM, and reported if they no longer exist.
"""

import difflib
import importlib
import inspect
import json
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

from mlckit.explanations.upgrade.source import Leftover, Use
from mlckit.explanations.upgrade.walker import upgrade
from mlckit.files import write_atomically
from mlckit.text import decode, decode_python, notebook_cells

MAX_MB = 50
SUFFIXES = (".py", ".ipynb", ".md", ".markdown")

_FENCE = re.compile(
    r"^[ \t]*(`{3,}|~{3,})([^`\r\n]*)\r?\n(.*?)(?:^[ \t]*\1[`~]*[ \t]*\r?$|\Z)", re.M | re.S
)
_PYTHON = re.compile(r"\s*(\{\s*\.?|\{code-cell\}\s*)?i?(python3?|py)\b", re.IGNORECASE)
_BETWEEN_TOKENS = re.compile(r"[\s,:]*")

_ABSENT = object()  # the installed TVM does not have the name
_UNKNOWN = object()  # the name cannot be looked up here
_SLOW_MODULE = "tvm.s_tir.tensor_intrin"  # importing it takes over 20 s
_RETURN_TYPES = {
    **dict.fromkeys(("tvm.runtime.tensor", "tvm.runtime.empty"), "tvm.runtime.Tensor"),
    **dict.fromkeys(("tvm.cpu", "tvm.cuda", "tvm.device"), "tvm.runtime.Device"),
    "tvm.te.create_prim_func": "tvm.tirx.PrimFunc",
    "tvm.relax.const": "tvm.ir.GenericConst",
    "mlckit.schedule": "tvm.s_tir.Schedule",
}
_PUBLIC = re.compile(r"tvm(\.[^_.]\w*){0,2}")  # the modules that are searched for a moved name
_MAX_SUGGESTIONS = 3


@dataclass(frozen=True)
class CodeSpan:
    """A stretch of a file that holds Python code: a script, a fenced block or a cell's source."""

    start: int  # in the file's text
    end: int
    code: str
    cell: int | None = None
    first_line: int = 1

    def place(self, line: int) -> str:
        """Return the position in the file of a line of this code, such as "cell 3, line 2"."""
        number = self.first_line + line - 1
        return f"cell {self.cell}, line {number}" if self.cell else f"line {number}"


class Document:
    """A file and its upgraded code. Raises ValueError or OSError if it cannot be read."""

    def __init__(self, path: Path) -> None:
        if (suffix := path.suffix.lower()) not in SUFFIXES:
            raise ValueError(f"Only {', '.join(SUFFIXES)} files can be upgraded.")
        if path.stat().st_size > MAX_MB * 2**20:
            raise ValueError(f"It is over the limit of {MAX_MB} MB.")
        self.path = path
        self._data = path.read_bytes()
        self._file = decode_python(self._data) if suffix == ".py" else decode(self._data)
        text = self._file.text
        find = _cell_spans if suffix == ".ipynb" else _fence_spans
        spans = [CodeSpan(0, len(text), text)] if suffix == ".py" else list(find(text))
        results = upgrade([span.code for span in spans])
        self.parts = list(zip(spans, results, strict=True))
        self.changes = sum(len(result.changes) for result in results)

    def diff(self) -> Iterator[str]:
        """Yield the lines of a unified diff of the upgrade. A notebook is compared cell by cell."""
        if not any(span.cell for span, _ in self.parts):
            pairs = [(str(self.path), self._file.text, self._new_text())]
        else:
            pairs = [(f"{self.path}, cell {p.cell}", p.code, new.code) for p, new in self.parts]
        for name, old, new in pairs:
            sides = old.splitlines(), new.splitlines()
            yield from difflib.unified_diff(*sides, name, name, n=1, lineterm="")

    def leftovers(self) -> Iterator[str]:
        """Yield a line of advice for each use of an old API that must be rewritten by hand."""
        for span, result in self.parts:
            missing = [Leftover(use.line, use.text, _advice_for(use)) for use in result.uses]
            for left in sorted(dict.fromkeys(result.leftovers + missing), key=attrgetter("line")):
                if left.advice:
                    yield f"{self.path}, {span.place(left.line)}: {left.old}. {left.advice}"

    def write(self) -> Path:
        """Write the upgraded file, and return the path of a new backup of the original."""
        data = self._file.encode(self._new_text())
        names = (self.path.name + (f".{n}.bak" if n > 1 else ".bak") for n in count(1))
        backup = next(path for path in map(self.path.with_name, names) if not path.exists())
        write_atomically(backup, self._data)
        shutil.copymode(self.path, backup)
        write_atomically(self.path.resolve(), data)
        shutil.copymode(backup, self.path)
        return backup

    def _new_text(self) -> str:
        """Return the file's text with the upgraded code put in."""
        text = self._file.text
        for span, result in reversed(self.parts):
            if result.code != span.code:
                old = text[span.start : span.end]
                new = _as_json(result.code, old, text.isascii()) if span.cell else result.code
                text = text[: span.start] + new + text[span.end :]
        return text


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files at or under these paths, skipping hidden ones and virtual environments."""
    for path in paths:
        if not path.is_dir():
            yield path
        elif not (path / "pyvenv.cfg").exists():
            inside = (p for p in sorted(path.iterdir()) if p.name[0] != "." and not p.is_symlink())
            yield from files_in(p for p in inside if p.is_dir() or p.suffix.lower() in SUFFIXES)


def _fence_spans(text: str) -> Iterator[CodeSpan]:
    for fence in _FENCE.finditer(text):
        if _PYTHON.match(fence[2]):
            yield CodeSpan(*fence.span(3), fence[3], None, text.count("\n", 0, fence.start(3)) + 1)


def _cell_spans(text: str) -> Iterator[CodeSpan]:
    """Yield the span of each code cell's source in a notebook's JSON text.

    The text is edited in place, because serialising the notebook again would change its layout.
    """
    cells = notebook_cells(text)
    top = _members(text, 0)
    sheets = _items(text, top["worksheets"][0]) if "worksheets" in top else [top]
    places = [place for sheet in sheets for place in _items(text, sheet["cells"][0])]
    for number, ((cell, code), place) in enumerate(zip(cells, places, strict=True), 1):
        if code and cell.get("cell_type") == "code":
            yield CodeSpan(*place["source" if cell.get("source") else "input"], code, number)


def _items(text: str, position: int) -> list[dict[Any, tuple[int, int]]]:
    """Return the members of each object in the JSON array at `position`."""
    return [_members(text, start) for start, _ in _members(text, position).values()]


def _members(text: str, position: int) -> dict[Any, tuple[int, int]]:
    """Return where each value of the JSON object or array at `position` starts and ends."""

    def next_token(position: int) -> int:
        gap = _BETWEEN_TOKENS.match(text, position)
        return gap.end() if gap else position

    read = json.JSONDecoder().raw_decode
    spans: dict[Any, tuple[int, int]] = {}
    position = next_token(position)
    has_keys = text[position] == "{"
    position += 1
    while text[position := next_token(position)] not in "]}":
        key, position = read(text, position) if has_keys else (len(spans), position)
        start = next_token(position)
        position = read(text, start)[1]
        spans[key] = start, position
    return spans


def _as_json(code: str, old: str, ascii_only: bool) -> str:
    """Return code as a cell's JSON source, in the same layout as the `old` source."""
    if old.startswith('"'):
        return json.dumps(code, ensure_ascii=ascii_only)
    inside = old[1:-1]
    before = inside[: -len(inside.lstrip())]
    after = inside[len(inside.rstrip()) :]
    lines = (json.dumps(line, ensure_ascii=ascii_only) for line in re.findall(r".*\n|.+", code))
    return f"[{before}{(',' + (before or ' ')).join(lines)}{after}]"


def _advice_for(use: Use) -> str:
    """Return advice for one use of TVM's API, or "" if it is valid or cannot be checked."""
    if use.member:
        kind = _resolve(_RETURN_TYPES.get(use.path, use.path))
        if not inspect.isclass(kind) or hasattr(kind, "__getattr__"):
            return ""
        if not hasattr(kind, use.member) and not _init_sets(kind, use.member) and not use.keyword:
            advice = _suggest(_similar_members(use.member, kind), "members", kind.__name__)
            return f"TVM's {kind.__name__} has no {use.member}.{advice}"
        return _keyword_problem(getattr(kind, use.member, None), use.keyword)
    if _resolve(use.path) is not _ABSENT:
        return _keyword_problem(_resolve(use.path), use.keyword)
    if use.keyword or (use.through and _resolve(use.through) is _ABSENT):
        return ""  # this name has already been reported
    owner = use.path
    name = ""
    while _resolve(owner) is _ABSENT:
        owner, _, name = owner.rpartition(".")
    near = [f"{owner}.{other}" for other in _similar_members(name, _resolve(owner))]
    leaf = use.path.rpartition(".")[2]
    newer = leaf.replace("block", "sblock").replace("Block", "SBlock").replace("StructInfo", "Type")
    elsewhere = _same_name_in_tvm(leaf) or _same_name_in_tvm(newer)
    return f"This TVM has no {owner}.{name}.{_suggest(elsewhere + near, 'names', owner)}"


@cache
def _resolve(path: str) -> Any:
    """Return the object that a dotted name refers to, or else `_ABSENT` or `_UNKNOWN`."""
    parent, _, name = path.rpartition(".")
    if path.partition(".")[0] not in ("tvm", "tvm_ffi") or path == _SLOW_MODULE:
        return _UNKNOWN
    if parent and _resolve(parent) is _UNKNOWN:
        return _UNKNOWN
    try:
        if parent:
            # A function can hide the module of the same name.
            for owner in (_resolve(parent), sys.modules.get(parent)):
                if hasattr(owner, name):
                    return getattr(owner, name)
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        words = str(error.name).split(".")
        is_this = len(words) > 1 and words[0].startswith("tvm") and words[-1] in path.split(".")
        return _ABSENT if is_this else _UNKNOWN
    except Exception:  # it is there, but needs a library or a device that is not
        return _UNKNOWN


def _init_sets(kind: type, member: str) -> bool:
    """Return whether a class's constructor may set this attribute on its instances."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in kind.__mro__)
    return any(member in code.co_names for code in codes if code)


def _keyword_problem(function: Any, keyword: str) -> str:
    """Return advice if a function does not accept this keyword argument, and otherwise ""."""
    if not keyword:
        return ""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return ""
    # TVMScript's wrappers drop `dtype`, which their signatures do not show.
    wrapper = inspect.signature(function, follow_wrapped=False).parameters
    is_open = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if keyword in parameters or is_open or (keyword == "dtype" and wrapper != parameters):
        return ""
    names = ", ".join(name for name in parameters if name != "self")
    return f"There is no such argument now. It takes {names or 'none'}."


def _same_name_in_tvm(name: str) -> list[str]:
    """Return the shortest dotted path to each public object of this name in TVM."""
    found: dict[int, str] = {}
    for path in sorted(filter(_PUBLIC.fullmatch, [*sys.modules]), key=lambda p: (p.count("."), p)):
        thing = getattr(sys.modules[path], "__dict__", {}).get(name)
        if str(getattr(thing, "__module__", "")).startswith("tvm"):
            found.setdefault(id(thing), f"{path}.{name}")
    return list(found.values())


def _similar_members(name: str, owner: object) -> list[str]:
    return difflib.get_close_matches(name, [n for n in dir(owner) if n[0] != "_"], cutoff=0.75)


def _suggest(similar: list[str], noun: str, owner: str) -> str:
    if similar:
        return f" Similar {noun}: {', '.join(similar[:_MAX_SUGGESTIONS])}."
    return f" Look for what replaces it under {owner}, at https://tvm.apache.org/docs."
