"""`mk.llm`: a Llama-style language model. Start with `graph.py`, which defines the decoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlckit.grading.catalogue import Answer
    from mlckit.library.llm.model import LanguageModel


def llm(
    name_or_folder: str | Path,
    weights: str = "int8",
    target: Any = "cpu",
    kernels: Mapping[str, "Answer"] | None = None,
) -> "LanguageModel":
    """Load and compile a Llama or Qwen language model.

    Args:
        name_or_folder: A model's name on Hugging Face, or a folder with its files. The name
            "tiny-random" gives an untrained model that needs no download.
        weights: The format of the matrices: "float32", "int8" or "int4".
        target: Where the model runs.
        kernels: Your answers to chapter 13's exercises, by exercise id. Each is checked, and then
            runs in place of the kit's own kernel.

    Example:
        model = mk.llm("tiny-random")
        print(model.generate("Hello", tokens=8).text)
    """
    # Imported here, because the grader's sandbox hides the operators that the model is built from.
    from mlckit.library.llm.loading import load_model

    return load_model(name_or_folder, weights, target, {} if kernels is None else kernels)
