"""Reports an uncaught TVMScript error in a `.py` script. Importing this must not import TVM.

`import tvm` wraps `sys.excepthook` in a hook that discards a DiagnosticError, without calling the
hook that it wraps. Ours therefore has to be installed after TVM's, whichever is imported first.
"""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, TracebackType

from mlckit.notebook import hints


def install() -> None:
    """Wrap TVM's hook now, or as soon as TVM has been imported."""
    if "tvm" in sys.modules:
        _wrap_excepthook()
    elif PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _TvmFinder())


class _TvmFinder:
    """Finds TVM where Python would, and gives it a `_TvmLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "tvm":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _TvmLoader(name, spec.loader.path)
        return spec


class _TvmLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_excepthook()


def _wrap_excepthook() -> None:
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if kind is not getattr(sys.modules.get("tvm.error"), "DiagnosticError", None):
            previous(kind, error, trace)
            return
        # TVM's hook still ends child processes, and prints the traceback under TVM_BACKTRACE=1.
        # Only its note about that variable goes to standard output.
        with redirect_stdout(io.StringIO()):
            previous(kind, error, trace)

        from mlckit.errors.uncaught import report

        print(report(error, explained=hints.are_on()), file=sys.stderr)

    sys.excepthook = excepthook
