"""The companion kit for Machine Learning Compilation. Use it as `import mlckit as mk`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlckit.notebook import hints

if TYPE_CHECKING:
    from mlckit.notebook.api import *

__version__ = "0.1.0"
__all__ = [
    "KernelError",
    "accesses",
    "bench",
    "build",
    "check",
    "exercise",
    "explain",
    "explain_errors",
    "explore",
    "playground",
    "progress",
    "schedule",
    "show",
    "steps",
    "threads",
]

hints.install()


def __getattr__(name: str) -> Any:
    # TVM is loaded on first use, so that `mlckit doctor` still runs when TVM is broken.
    if name in __all__:
        return getattr(import_module("mlckit.notebook.api"), name)
    raise AttributeError(f"module 'mlckit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
