"""Downloads a model's files into Hugging Face's cache."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Arrived = Callable[[int, int], None]  # the bytes so far, and of how many


def download(
    name: str, files: list[str], revision: str | None = None, arrived: Arrived = lambda *_: None
) -> Path:
    """The folder that has those of the files which exist."""
    from huggingface_hub import errors, snapshot_download

    wanted: dict[str, Any] = {"revision": revision, "allow_patterns": files}
    try:
        with _reporting_bars(arrived) as bar_class:
            return Path(snapshot_download(name, **wanted, tqdm_class=bar_class))
    except errors.GatedRepoError:
        advice = "Accept its terms on its page, and then run `hf auth login`."
        raise ValueError(f"Hugging Face gives it only to those who ask. {advice}") from None
    except errors.RepositoryNotFoundError:
        raise ValueError("There is no such folder, nor public model on Hugging Face.") from None
    except Exception as error:  # its HTTP library has changed, and has errors of its own
        why = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = 'Give a folder that has its files, or use mk.llm("tiny-random").'
        raise ConnectionError(f"{name} could not be downloaded ({why}). {advice}") from error


@contextmanager
def _reporting_bars(arrived: Arrived) -> Iterator[type]:
    """Yield a tqdm class whose bars call `arrived` instead of drawing, until the block ends.

    The hub's own bars are widgets, which a saved notebook shows as errors. The hub also leaves its
    bars open, and an open bar displays itself once more whenever it is garbage-collected.
    """
    from tqdm import tqdm

    bars: list[Any] = []

    class Reporting(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)  # which older hubs pass, and tqdm refuses
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.n and self.total:
                arrived(int(self.n), int(self.total))

    try:
        yield Reporting
    finally:
        for bar in bars:
            bar.close()
