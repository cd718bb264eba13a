"""Text helpers: decoding files, parsing Python and notebooks, and formatting messages.

`import mlckit` loads this module, so it imports third-party packages only inside functions.
"""

import ast
import io
import json
import threading
import tokenize
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_ASCII_FALLBACKS = dict(zip("✓✗○◐◀↕−–→×÷…µ·≥", "+xo~<|-->x/.u.>", strict=True))
_MAX_NAMED = 5  # the most items that `some_of` lists

# In some Pythons, such as 3.11.7, two threads that build syntax trees at once get a SystemError.
PARSE_LOCK = threading.RLock()


@dataclass(frozen=True)
class Decoded:
    """A file's text, with the encoding that it was read in."""

    text: str
    encoding: str

    def encode(self, text: str) -> bytes:
        """Encode `text` in the same encoding as the original file."""
        return text.encode(self.encoding, "surrogateescape")


def decode(data: bytes, encoding: str | None = None, western: str = "cp1252") -> Decoded:
    """Decode a file whose encoding is not known. Raise ValueError if it is not text.

    A byte-order mark takes priority, and then `encoding`. With neither, the candidates are UTF-8,
    the Western code page `western`, GBK and Shift-JIS.
    """
    import chardet  # a notebook never needs it

    candidates = [encoding] if encoding else ["utf-8", western, "gb18030", "cp932"]
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=["ascii", "utf-8-sig", "utf-16", *candidates],
        no_match_encoding=encoding or western,
        empty_input_encoding=candidates[0],
    )["encoding"]
    if not found:
        raise ValueError("The file is not text.")
    return Decoded(data.decode(found, "surrogateescape"), found)


def decode_python(data: bytes) -> Decoded:
    """Decode source code as Python does, and fall back to `decode` if that fails."""
    with suppress(SyntaxError, ValueError, LookupError):
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return Decoded(data.decode(encoding), encoding)
    return decode(data)


def require_encoding(name: str | None) -> None:
    """Raise ValueError unless `name` is None or an encoding that `decode` supports."""
    try:
        decode(b"", name)
    except ValueError:
        raise ValueError(
            f"{name!r} is not an encoding that the kit reads. Try gbk, shift_jis or cp1252."
        ) from None


def printable(text: str, stream: object) -> str:
    """Replace the characters that a stream cannot encode, using ASCII lookalikes where possible.

    On Windows, output to a file or a pipe uses the ANSI code page.
    """
    encoding = getattr(stream, "encoding", None) or "utf-8"
    fallbacks = {ord(k): v for k, v in _ASCII_FALLBACKS.items() if not k.encode(encoding, "ignore")}
    return text.translate(fallbacks).encode(encoding, "backslashreplace").decode(encoding)


def plural(number: int, noun: str) -> str:
    """Return a count with its noun, such as "1 thread" or "2 threads"."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {noun[:-2]}es" if noun.endswith("axis") else f"{number} {noun}s"


def listed(items: Iterable[str], word: str = "and") -> str:
    """Join items as in a sentence, such as "a, b and c"."""
    *most, last = list(items) or [""]
    return f"{', '.join(most)} {word} {last}" if most else last


def some_of(items: Sequence[str]) -> str:
    """Join the first few items as in a sentence, and say how many more there are."""
    more = [f"{len(items) - _MAX_NAMED} more"] if len(items) > _MAX_NAMED else []
    return listed([*items[:_MAX_NAMED], *more])


def numbered(name: str, count: int) -> list[str]:
    """Return `count` names, such as `["out"]` for one or `["out0", "out1"]` for two."""
    return [name] if count == 1 else [f"{name}{number}" for number in range(count)]


def parse(code: str, filename: str = "<unknown>") -> ast.Module:
    """Parse Python source code while holding the `PARSE_LOCK` lock."""
    with PARSE_LOCK:
        return ast.parse(code, filename)


def notebook_cells(text: str) -> list[tuple[dict[str, Any], str]]:
    """Return the JSON object and the source text of each cell in a notebook of format 3 or 4.

    This is more lenient than nbformat, which rejects a notebook for invalid metadata or outputs.
    Raises ValueError if the text is not JSON or has no list of cells.
    """
    try:
        notebook = json.loads(text)
        sheets = notebook.get("worksheets", [notebook])
        cells = (cell for sheet in sheets for cell in sheet["cells"])
        return [(cell, "".join(cell.get("source") or cell.get("input") or "")) for cell in cells]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The notebook is not valid JSON: {error}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("The file is JSON, but does not have a notebook's cells.") from error


def unit_for(seconds: float) -> tuple[float, str]:
    """Return the time unit that suits a duration, as its length in seconds and its symbol."""
    units = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"))
    return next((unit for unit in units if seconds >= unit[0]), (1e-9, "ns"))


def format_number(number: float) -> str:
    """Format a number with three significant figures, or as a whole number from 100 up."""
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def duration(seconds: float) -> str:
    """Format a time in a suitable unit, such as "1.25 ms"."""
    size, name = unit_for(seconds)
    return f"{format_number(seconds / size)} {name}"
