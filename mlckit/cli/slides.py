"""`mlckit slides`: turns a notebook into slides. `deck` does the conversion."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlckit.cli.common import progress_bar, say, usage_errors
from mlckit.files import write_atomically


def slides(
    path: Annotated[Path, Argument(metavar="NOTEBOOK", help="A demo, a lesson, or your own.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: NAME.slides.html, in this folder.")
    ] = None,
    run: Annotated[bool, Option(help="Run the notebook, or else use its saved outputs.")] = True,
) -> None:
    """Run a notebook, and write it as one HTML file of slides that works offline."""
    from mlckit.cli.deck import make_deck, read_notebook, run_notebook

    out = out or Path(f"{path.stem}.slides.html")
    with usage_errors():
        notebook = read_notebook(path)
        if out.suffix.lower() != ".html" or out.is_dir():
            raise ValueError(f"--out must name a file that ends in .html, but is {out}.")
        if out.exists() and out.samefile(path):
            raise ValueError(f"{out} is the notebook itself. Choose another --out.")
        if run:
            with progress_bar(len(notebook.cells), "Running") as advance:
                run_notebook(notebook, path, advance)
        page, missing_pictures = make_deck(notebook, path)
        write_atomically(out, page.encode(errors="replace"))
    for source in missing_pictures:
        say(f"Left out the picture {source}. Save it beside the notebook.", error=True)
    say(f"Open {out} in a browser. The arrow keys turn the slides.")
