"""Shows a search as it runs: a card in a notebook, one line on a terminal, nothing in a pipe."""

import sys
import time
from typing import Any

from mlckit import display
from mlckit.library.tuning.history import History

_INTERVAL_SECONDS = 1.0  # drawing a chart takes as long as a trial


class Progress:
    def __init__(self, wanted: bool) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._in_notebook = wanted and hasattr(shell, "kernel")
        self._on_terminal = wanted and not self._in_notebook and sys.stderr.isatty()
        self._card: Any = None
        self._width, self._due = 0, 0.0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(file=sys.stderr)

    def update(self, history: History) -> None:
        if time.monotonic() >= self._due:
            self.finish(history)
            self._due = time.monotonic() + _INTERVAL_SECONDS

    def finish(self, history: History) -> None:
        if self._on_terminal:
            line = display.text(history).partition("\n")[0]
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        elif self._card is not None:
            self._card.update(history)
        elif self._in_notebook:
            show = sys.modules["IPython"].display.display
            self._card = show(history, display_id=True)
