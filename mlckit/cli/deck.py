"""Runs a notebook, and converts it to one HTML page of slides. The notebook is not changed.

Only a browser knows how tall the content is, so `templates/slides.js` cuts the page into slides.
"""

import base64
import json
import mimetypes
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import nbformat
from bs4 import BeautifulSoup
from bs4.element import NavigableString
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from markupsafe import Markup, escape
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer
from rich.text import Text

from mlckit.classroom.handout import LINKS_ON_COLAB, ON_COLAB
from mlckit.core.display import render
from mlckit.grading.prose import prose_html

MAX_PRINTED_LINES = 200
_IMPORT = re.compile(r"^(import|from \S+ import) ", re.MULTILINE)

Notebook = Any  # nbformat's NotebookNode


def make_deck(notebook: Notebook, path: Path) -> tuple[str, list[str]]:
    """Return the page of slides, and the pictures that are not in the notebook or on this disk.

    Raises ValueError if no cell belongs on a slide.
    """
    marks = [cell.metadata.get("slideshow", {}).get("slide_type") for cell in notebook.cells]
    is_marked = "slide" in marks or "subslide" in marks
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    setup = code[0] if code and not is_marked and _IMPORT.search(code[0].source) else None
    renderer = _CellRenderer(path.parent)
    cells = []
    for cell, mark in zip(notebook.cells, marks, strict=True):
        tags = {tag.replace("_", "-") for tag in cell.metadata.get("tags", ())}
        if mark in ("skip", "notes") or "remove-cell" in tags:
            continue
        if cell is setup:
            tags.add("remove-input")
        if html := Markup().join(renderer.render_cell(cell, tags)):
            cells.append((mark or "", html))
    if not cells:
        raise ValueError(f"{path} has nothing to put on a slide.")
    page = render("slides.html", title=path.stem, cells=cells, is_marked=is_marked)
    return page, renderer.missing_pictures


def read_notebook(path: Path) -> Notebook:
    """Read and validate a notebook, converting it to format 4. Raise ValueError if invalid."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    data = path.read_bytes()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about cells without ids
            notebook = nbformat.reads(json.dumps(json.loads(data)), 4)
            nbformat.validate(notebook, relax_add_props=True)
    except (ValueError, TypeError, AttributeError, KeyError, nbformat.ValidationError) as error:
        why = str(error).partition("\n")[0][:200]
        raise ValueError(f"{path} is not a Jupyter notebook ({why}).") from None
    return notebook


def run_notebook(notebook: Notebook, path: Path, advance: Callable[[], None]) -> None:
    """Run a notebook in its own folder to fill in its outputs. Call `advance` at each cell."""
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if language.lower() != "python":
        raise ValueError(f"{path} is in {language}. Run it in Jupyter, save it, and use --no-run.")
    started = []

    def on_cell_start(cell: Any, cell_index: int) -> None:
        started.append(f"Cell {cell_index + 1} of {path}")
        advance()

    manager = AsyncKernelManager(kernel_spec_manager=_CurrentPythonKernel())
    client = NotebookClient(notebook, manager, startup_timeout=300, on_cell_start=on_cell_start)
    try:
        client.execute(cwd=path.parent, cleanup_kc=True, stderr=subprocess.DEVNULL)
    except CellExecutionError as error:
        if error.ename == "SystemExit":  # how a lesson asks for an extra
            raise ValueError(f"{started[-1]} stopped the run. {error.evalue}") from None
        advice = 'To show an error on a slide, give its cell the tag "raises-exception".'
        raised = f"{error.ename}: {error.evalue.strip()[:1000]}"
        raise ValueError(f"{started[-1]} raised {raised}\n{advice}") from None
    except DeadKernelError:
        raise ValueError(f"{started[-1]} ended the kernel.") from None


class _CellRenderer:
    """Renders cells as HTML. A slide may end after any top-level element."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.missing_pictures: list[str] = []

    def render_cell(self, cell: Any, tags: set[str]) -> Iterator[Markup]:
        """Yield the HTML of a cell's text or code, and of its outputs."""
        if cell.cell_type == "markdown":
            text = cell.source.replace(ON_COLAB, "").replace(LINKS_ON_COLAB, "")
            yield self.prose(text, cell.get("attachments", {}))
        elif cell.cell_type == "code":
            if cell.source.strip() and "remove-input" not in tags:
                code = highlight(cell.source, PythonLexer(), HtmlFormatter(nowrap=True))
                yield _pre_block("deck-code", Markup(code))
            if "remove-output" not in tags:
                for kind, outputs in groupby(cell.outputs, lambda output: output.output_type):
                    if kind == "stream":  # a kernel may split printed text in the middle of a line
                        yield _printed_html("".join(output.text for output in outputs))
                    else:
                        yield from map(self.output, outputs)

    def output(self, output: Any) -> Markup:
        """Render one output of a code cell, in the richest form that works without a kernel."""
        if output.output_type == "error":
            return _printed_html("\n".join(output.traceback))
        if html := output.data.get("text/html"):
            return Markup('<div class="deck-output">{}</div>').format(Markup(html))
        if picture := _data_url(output.data):
            return Markup('<img src="{}" alt="{}">').format(picture, output.data.get("text/plain"))
        if text := output.data.get("text/markdown") or output.data.get("text/latex"):
            return self.prose(text, {})
        if "application/vnd.jupyter.widget-view+json" in output.data:
            return Markup()  # a widget needs a kernel; the kit's controls also output a static view
        return _printed_html(output.data.get("text/plain", ""))

    def prose(self, text: str, attachments: dict[str, Any]) -> Markup:
        """Render Markdown with its pictures embedded, and without its links to local files."""
        soup = BeautifulSoup(prose_html(text, allow_html=True), "html.parser")
        for link in soup.select("a[href]"):
            if not re.match("https?:|mailto:", str(link["href"])):
                link.unwrap()
        for image in soup.select("img[src]:not([src^='data:'])"):
            source = unquote(str(image["src"]))
            attached = attachments.get(source.removeprefix("attachment:"))
            if picture := _data_url(attached or self._read_picture(source)):
                image["src"] = picture
            else:
                self.missing_pictures.append(source)
                image.replace_with(f"[{image.get('alt') or source}]")
        for loose in soup.find_all(string=True, recursive=False):
            if type(loose) is NavigableString and loose.strip():
                loose.wrap(soup.new_tag("p"))
        return Markup(str(soup).strip())

    def _read_picture(self, source: str) -> dict[str, str]:
        """Return a local picture as a MIME bundle, which is empty if there is no such file."""
        path = self.folder / source
        kind = mimetypes.guess_type(source)[0]
        if urlsplit(source).netloc or not kind or not path.is_file():
            return {}
        return {kind: base64.b64encode(path.read_bytes()).decode()}


def _data_url(bundle: dict[str, str]) -> str | None:
    """Return the first image in a MIME bundle as a data URL, or None if it has no image."""
    for kind, data in bundle.items():
        if kind.startswith("image/"):
            if data.lstrip().startswith("<"):  # an output's SVG is kept as text
                data = base64.b64encode(data.encode()).decode()
            return f"data:{kind};base64,{data}"
    return None


def _printed_html(text: str) -> Markup:
    """Render printed text without its ANSI codes, cut to `MAX_PRINTED_LINES` lines."""
    lines = Text.from_ansi(text.replace("\r\n", "\n").rstrip()).plain.splitlines()
    if (more := len(lines) - MAX_PRINTED_LINES) > 1:
        lines[MAX_PRINTED_LINES:] = [f"… and {more:,} more lines"]
    return _pre_block("deck-printed", escape("\n".join(lines))) if lines else Markup()


def _pre_block(kind: str, html: Markup) -> Markup:
    """Wrap HTML in a `<pre>` of the class `kind`, with a `<div>` for each line."""
    lines = Markup().join(Markup("<div>{}</div>").format(line) for line in html.splitlines())
    return Markup('<pre class="{}">{}</pre>').format(kind, lines)


class _CurrentPythonKernel(KernelSpecManager):
    """Runs every notebook in the current Python, whichever kernel the notebook names."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")
