"""Shows TVM's errors in IPython as explanations. This module must not import TVM."""

import os
import sys
from typing import Any

_on = os.environ.get("MLCKIT_EXPLAIN", "1").lower() not in ("0", "off", "no", "false")


def explain_errors(on: bool = True) -> None:
    """Turn the explanations of TVM's errors on or off. They start on."""
    global _on
    _on = on


def are_on() -> bool:
    return _on


def install() -> None:
    """Wrap IPython's display of tracebacks. `set_custom_exc` would replace others' handlers."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or hasattr(shell.showtraceback, "explains"):
        return
    show_as_usual = shell.showtraceback

    def showtraceback(exc_tuple: Any = None, *arguments: Any, **options: Any) -> None:
        kind, error, _ = exc_tuple or sys.exc_info()
        if kind and not isinstance(error, kind):  # Colab's stand-in for an ImportError
            error = sys.exc_info()[1]
        if not (_on and error and _show(shell, error)):
            show_as_usual(exc_tuple, *arguments, **options)

    vars(showtraceback)["explains"] = True
    shell.showtraceback = showtraceback


def _show(shell: Any, error: BaseException) -> bool:
    if "tvm" not in sys.modules:
        return False
    from IPython.display import display

    from mlckit.errors.explain import explain
    from mlckit.views.errors import explanation_html

    if not (found := explain(error)):
        return False
    # For %debug and %tb.
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=error.__traceback__)
    first, *rest = found.text.split("\n")
    headline = f"\x1b[1m{type(error).__name__}: {first}\x1b[0m"
    shell._showtraceback(type(error), error, [headline, *rest])
    evidence = explanation_html(found)
    display({"text/html": evidence, "text/plain": "%tb shows TVM's full message."}, raw=True)
    if shell.call_pdb:
        shell.debugger(force=True)
    return True
