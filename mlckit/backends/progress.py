"""Shows long work as it runs: a card in a notebook, one line on a terminal, nothing in a pipe."""

import sys
import time
from typing import Any

from mlckit import display

_INTERVAL_SECONDS = 1.0  # drawing a tuner's chart takes as long as a trial


class Progress:
    """Shows records that have views. Unless it `stays`, the last one is wiped at the end."""

    def __init__(self, wanted: bool, stays: bool = True) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._in_notebook = wanted and hasattr(shell, "kernel")
        self._on_terminal = wanted and not self._in_notebook and sys.stderr.isatty()
        self._card: Any = None
        self._width, self._due, self._stays = 0, 0.0, stays

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(end="\n" if self._stays else f"\r{'':{self._width}}\r", file=sys.stderr)
        elif self._card is not None and not self._stays:
            self._card.update({"text/plain": ""}, raw=True)

    def update(self, record: object) -> None:
        if time.monotonic() >= self._due:
            self.finish(record)
            self._due = time.monotonic() + _INTERVAL_SECONDS

    def finish(self, record: object) -> None:
        if self._on_terminal:
            line = display.text(record).partition("\n")[0]
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        elif self._card is not None:
            self._card.update(record)
        elif self._in_notebook:
            show = sys.modules["IPython"].display.display
            self._card = show(record, display_id=True)
