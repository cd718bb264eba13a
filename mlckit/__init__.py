"""The companion kit for Machine Learning Compilation. Use it as `import mlckit as mk`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlckit import files
from mlckit.notebook import hints, scripts

if TYPE_CHECKING:
    from mlckit.notebook.api import *

__version__ = "0.2.0"
__all__ = [
    "KernelError",
    "Strategy",
    "accesses",
    "bench",
    "build",
    "check",
    "data",
    "exercise",
    "explain",
    "explain_errors",
    "explore",
    "llm",
    "ops",
    "passes",
    "playground",
    "processor",
    "profile",
    "progress",
    "recipes",
    "roofline",
    "schedule",
    "show",
    "steps",
    "threads",
    "tune",
    "wmma",
]

# Each is loaded only when it is asked for: an answer may be barred from `ops` and `recipes`.
_LIBRARY = {
    "Strategy": "strategy",
    "data": "data",
    "ops": "ops",
    "recipes": "recipes",
    "tune": "tuning",
    "wmma": "wmma",
}

files.name_a_home()
hints.install()
scripts.install()


def __getattr__(name: str) -> Any:
    # TVM is loaded on first use, so that `mlckit doctor` still runs when TVM is broken.
    if name not in __all__:
        raise AttributeError(f"module 'mlckit' has no attribute {name!r}")
    api = import_module("mlckit.notebook.api")
    if name not in _LIBRARY:
        return getattr(api, name)
    module = import_module(f"mlckit.library.{_LIBRARY[name]}")
    return module if name == _LIBRARY[name] else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
