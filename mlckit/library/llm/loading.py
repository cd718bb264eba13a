"""Loads a language model: reads its checkpoint, schedules its kernels, and reports the progress."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlckit.core.backend import Backend, resolve
from mlckit.core.display import Progress
from mlckit.grading.catalogue import Answer, find
from mlckit.grading.exercise import checked_program
from mlckit.ir.program import Program
from mlckit.library.llm import checkpoint
from mlckit.library.llm.cache import MB, require_memory
from mlckit.library.llm.checkpoint import Summary
from mlckit.library.llm.config import Config
from mlckit.library.llm.instructions import dot_products
from mlckit.library.llm.kernels import scheduled_kernels
from mlckit.library.llm.model import BATCH, LanguageModel
from mlckit.library.llm.weights import Formats, load_weights, model_weights
from mlckit.text import listed

EXERCISES = (
    "rms_norm",
    "rope",
    "stable_softmax",
    "decode_attention",
    "flash_attention",
    "matvec_int8",
    "matvec_int4",
)
_UNTIED = (
    "Its config.json ties lm_head to the embedding, but the two tensors differ. "
    "The checkpoint's own lm_head is used."
)


def load_model(
    name: str | Path, format: str, target: Any, answers: Mapping[str, Answer]
) -> LanguageModel:
    """Check the student's kernels, and load a model that runs them. See `mk.llm`."""
    if not isinstance(name, str | Path):
        raise TypeError(f"mk.llm takes a name or a folder, not {type(name).__name__}.")
    _check_answers(answers, target)
    backend = resolve(target)
    with _naming_the_model(name):
        source = checkpoint.find(name)
        tokenizer = source.tokenizer()
    declared = source.config
    formats = _formats(declared, format, backend, answers)
    summary = _summary(name, declared, formats, backend)  # a refusal would waste the download
    used = set()
    with Progress(wanted=True, stays=False) as progress:

        def report(doing: str) -> None:
            progress.update(replace(summary, doing=doing))

        def swap(exercise: str, arguments: Sequence[Any]) -> Program | None:
            report("scheduling and checking its kernels")
            if exercise not in answers:
                return None
            used.add(exercise)
            return checked_program(find(exercise), answers[exercise], arguments)

        report("reading weights")
        with _naming_the_model(name):
            source.fetch(lambda n, of: report(f"downloading, {n // MB:,} of {of // MB:,} MB"))
            c = source.config
            if tokenizer.end_token is not None and tokenizer.end_token not in c.stops:
                c = replace(c, stops=(*c.stops, tokenizer.end_token))
            summary = _summary(name, c, formats, backend)
            if c.tied != declared.tied:
                summary = replace(summary, note=f"{_UNTIED} {summary.note}".strip())
            weights = load_weights(
                list(model_weights(c, formats)),
                source.read,
                lambda done: report(f"reading weights, {done:.0%}"),
            )
        kernels = {n: scheduled_kernels(c, formats, n, target, swap) for n in (1, BATCH)}
        progress.finish(replace(summary, doing="compiling"))
        summary = replace(
            summary,
            swapped=tuple(exercise for exercise in answers if exercise in used),
            unused=tuple(exercise for exercise in answers if exercise not in used),
        )
        return LanguageModel(summary, tokenizer, formats, weights, kernels, target)


def _check_answers(answers: Mapping[str, Answer], target: Any) -> None:
    """Check each of the student's kernels on its exercise's test cases."""
    if not isinstance(answers, Mapping):
        raise TypeError('kernels= takes a dict of your answers, such as {"rope": rope}.')
    for name in answers:
        if name not in EXERCISES:
            raise ValueError(f"The model has no kernel {name!r}. It has {listed(EXERCISES)}.")
    if answers and resolve(target).is_gpu:
        raise ValueError('Those exercises\' answers are for a CPU, so kernels= needs target="cpu".')
    for name, answer in answers.items():
        for case in find(name).spec.cases:
            checked_program(find(name), answer, case.values())


def _formats(c: Config, weights: str, backend: Backend, answers: Mapping[str, Answer]) -> Formats:
    """Choose the fastest formats that the target and the student's kernels can read."""
    if backend.is_gpu or weights == "float32":
        return Formats(weights)
    has_attention = bool({"decode_attention", "flash_attention"} & answers.keys())
    dots = dot_products(backend.tvm_target())
    dots = {format: dot for format, dot in dots.items() if f"matvec_{format}" not in answers}
    # A bias can make the keys so large that float16 loses the differences between them.
    return Formats(weights, "float32" if has_attention or c.qkv_bias else "float16", dots)


def _summary(name: str | Path, c: Config, formats: Formats, backend: Backend) -> Summary:
    """Describe a model, and raise MemoryError if it does not fit."""
    weights = list(model_weights(c, formats))
    size = sum(weight.nbytes for weight in weights)
    converting = 8 * c.vocabulary * c.width  # the embedding, as it is read and packed
    require_memory(f"{name} in {formats.weights}", size + converting)
    if not c.tied:
        size -= weights[0].nbytes  # a token reads only one row of the embedding
    packings = (weight.packing for weight in weights if weight.packing)
    instructions = next((formats.dots[p.format].name for p in packings if p.depth > 1), "")
    return Summary(str(name), c, formats.weights, size, backend.name, backend.note, instructions)


@contextmanager
def _naming_the_model(name: str | Path) -> Iterator[None]:
    """Add the model's name to any ValueError that is raised while it loads."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name} cannot be loaded. {error}") from None
