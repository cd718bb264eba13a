"""Runs a loaded language model's graph: a prompt in batches, and then one token at a time."""

import reprlib
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from mlckit.core.backend import resolve
from mlckit.core.display import Progress
from mlckit.core.kernel import Kernel, build
from mlckit.ir.program import Module, Program
from mlckit.ir.records import Array
from mlckit.library.llm import graph
from mlckit.library.llm.cache import Cache, require_memory
from mlckit.library.llm.checkpoint import Summary
from mlckit.library.llm.fusion import FusedDecoder
from mlckit.library.llm.generation import Generation, Sampler, as_conversation, require_finite
from mlckit.library.llm.tokenizer import BaseTokenizer
from mlckit.library.llm.weights import Formats
from mlckit.measure.machine import memory_bandwidth

BATCH = 32  # prompt tokens that are processed together, with one pass over the weights
_SPARE_TOKENS = 256  # of room in a new cache, for the turns that follow
_REDRAW_SECONDS = 0.15
Messages = Sequence[Mapping[str, str]]
Prompt = str | Messages | Sequence[int] | Array


class LanguageModel:
    """A compiled language model, as `mk.llm` returns it.

    `module` computes the probabilities of one new token. `prompt_module` computes the logits for a
    batch of prompt tokens.
    """

    def __init__(
        self,
        summary: Summary,
        tokenizer: BaseTokenizer,
        formats: Formats,
        weights: Mapping[str, Array],
        kernels: Mapping[int, Mapping[str, Program]],  # by the tokens that they take at a time
        target: Any,
    ) -> None:
        self.summary = summary
        self.config = summary.config
        self._tokenizer = tokenizer
        self._formats = formats
        self._weights = weights
        self._kernels = kernels
        self._target = target
        self._backend = resolve(target)
        self.module = self._decoder(1, "probabilities")
        self._step = self._compile(self.module)
        self._prefill = self._compile(self._decoder(BATCH, "hidden"))
        # `build` may have fallen back to another device.
        self._device = self._step.backend if isinstance(self._step, Kernel) else self._backend
        self.ran_on = self._device.name
        self._last_cache: deque[Cache] = deque(maxlen=1)  # empty while an answer is using it

    @cached_property
    def prompt_module(self) -> Module:
        return self._decoder(BATCH, "logits")

    @cached_property
    def _batch_logits(self) -> Kernel | FusedDecoder:
        return self._compile(self.prompt_module)

    @cached_property
    def _guarded_step(self) -> Kernel:
        return build(self.module, self._target).bind(**self._weights)

    def _decoder(self, tokens: int, result: graph.Result) -> Module:
        return graph.decoder(self.config, self._formats, tokens, self._kernels[tokens], result)

    def _compile(self, module: Module) -> Kernel | FusedDecoder:
        # The kit's own kernels are safe on the ids and lengths that `_prompt_ids` lets through.
        is_guarded = bool(self.summary.swapped)
        if not (is_guarded or self._backend.is_gpu or self._backend.without_running(module)):
            return FusedDecoder(module, self._backend.tvm_target(), self._weights)
        return build(module, self._target, sanitize=is_guarded).bind(**self._weights)

    def _repr_html_(self) -> str | None:
        return self.summary._repr_html_()

    def __repr__(self) -> str:
        return repr(self.summary)

    def encode(self, text: str | Messages, *, chat: bool = True) -> list[int]:
        """Return the token ids of a text or a conversation.

        Args:
            text: A text, or a list of messages, each with a "role" and a "content".
            chat: Whether to use the model's chat template. A text is then a user's message.

        Example:
            ids = model.encode("Hello", chat=False)
        """
        if isinstance(text, str):
            return self._tokenizer.encode(text, chat)
        if not (messages := as_conversation(text)):
            raise TypeError(f"encode takes a text or a list of messages, not {reprlib.repr(text)}.")
        if not chat:
            raise ValueError("A conversation needs the chat template, so leave chat=True.")
        return self._tokenizer.encode(messages, chat)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of some token ids.

        Args:
            ids: A flat sequence of token ids.

        Example:
            text = model.decode([72, 105])
        """
        return self._tokenizer.decode(self._validated_ids(ids).tolist())

    def logits(self, ids: Prompt) -> Array:
        """Return the scores of the next token at each position: float32[len(ids), vocabulary].

        Args:
            ids: Token ids, a conversation, or a text, which gets no chat template.

        Example:
            likeliest = model.logits([72, 105])[-1].argmax()
        """
        given = self._prompt_ids(ids, 0, chat=not isinstance(ids, str))
        require_memory("The result", 4 * len(given) * self.config.vocabulary)
        logits = np.empty((len(given), self.config.vocabulary), "float32")
        for start, rows in _in_batches(self._batch_logits, given, self._new_cache(len(given))):
            logits[start : start + BATCH] = rows[: len(given) - start]
            require_finite(logits[start : start + BATCH])
        return logits

    def generate(
        self,
        prompt: Prompt,
        tokens: int = 64,
        *,
        chat: bool = True,
        stop: bool = True,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Generation:
        """Answer or continue a prompt. In a notebook, the text appears as it is made.

        Args:
            prompt: A text, token ids, or a list of messages, each with a "role" and a "content".
            tokens: The largest number of new tokens.
            chat: Whether to wrap a text in the model's chat template.
            stop: Whether to stop early at an end-of-sequence token.
            temperature: What the logits are divided by. With 0, the likeliest token is taken.
            top_p: Only the likeliest tokens that add up to this probability can be drawn.
            seed: A number that makes the draws repeatable.

        Example:
            messages = [{"role": "user", "content": "Hello"}]
            print(model.generate(messages, tokens=8, temperature=0.7, seed=0).text)
        """
        sampler = Sampler(temperature, top_p, seed, stop, self.config.stops)
        ids = self._prompt_ids(prompt, tokens, chat)
        begun = time.perf_counter()
        cache, reused = self._read_prompt(ids, tokens)
        prompt_seconds = time.perf_counter() - begun
        new: list[int] = []
        probabilities: list[float] = []
        pieces: list[str] = []
        seconds = 0.0

        def recorded() -> Iterator[int]:
            nonlocal seconds
            resumed = time.perf_counter()
            for token, probability in self._steps(ids, tokens, sampler, cache):
                seconds += time.perf_counter() - resumed
                new.append(token)
                probabilities.append(probability)
                yield token
                resumed = time.perf_counter()

        def so_far(stopped_at_limit: bool = False) -> Generation:
            progress = (new, probabilities, pieces, seconds, stopped_at_limit)
            prompted = (len(ids), reused, prompt_seconds)
            return Generation(*progress, *prompted, self.ran_on, self._device.simulated)

        with Progress(wanted=not sys.stderr.isatty(), stays=False) as display:
            shown = time.perf_counter()
            for piece in self._tokenizer.pieces(recorded(), self._context(prompt, ids, chat)):
                pieces.append(piece)
                if time.perf_counter() - shown > _REDRAW_SECONDS:
                    display.finish(so_far())
                    shown = time.perf_counter()
        return so_far(stopped_at_limit=not new or new[-1] not in sampler.stops)

    def stream(
        self,
        prompt: Prompt,
        tokens: int = 64,
        *,
        chat: bool = True,
        stop: bool = True,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the text of `generate` piece by piece, as it is produced.

        Args:
            prompt, tokens, chat, stop, temperature, top_p, seed: As for `generate`.

        Example:
            for piece in model.stream("Hello", tokens=8):
                print(piece, end="")
        """
        sampler = Sampler(temperature, top_p, seed, stop, self.config.stops)
        ids = self._prompt_ids(prompt, tokens, chat)
        cache, _ = self._read_prompt(ids, tokens)
        new = (token for token, _ in self._steps(ids, tokens, sampler, cache))
        return self._tokenizer.pieces(new, self._context(prompt, ids, chat))

    def memory_limit(self) -> float:
        """Return the tokens per second that this CPU's measured memory bandwidth allows.

        Example:
            ceiling = model.memory_limit()
        """
        return memory_bandwidth() * 1e9 / self.summary.bytes_a_token

    def kernel_at(self, length: int) -> tuple[Kernel, list[Array]]:
        """Return one decoding step as a kernel with its inputs, for `mk.profile`.

        Args:
            length: The number of tokens in the context.

        Example:
            kernel, inputs = model.kernel_at(16)
        """
        ids = self._prompt_ids([0] * length, 0, chat=False)
        return self._guarded_step.bind(**self._new_cache(length).arrays), [ids]

    def _read_prompt(self, prompt: Array, tokens: int) -> tuple[Cache, int]:
        """Return a cache of all but the prompt's last token, and how many of those it reused."""
        length = len(prompt) + tokens
        try:
            cache = self._last_cache.pop()
        except IndexError:
            cache = self._new_cache(length + _SPARE_TOKENS)
        cache.keep_start_of(prompt[:-1])
        if cache.room < length + BATCH:
            smaller = cache
            cache = self._new_cache(length + _SPARE_TOKENS)
            if not self._backend.is_real_gpu:  # there, the rows are on the device
                cache.copy_from(smaller)
        reused = len(cache.ids)
        for _ in _in_batches(self._prefill, prompt[:-1], cache):
            pass
        return cache, reused

    def _steps(
        self, prompt: Array, tokens: int, sampler: Sampler, cache: Cache
    ) -> Iterator[tuple[int, float]]:
        """Yield new tokens with their probabilities, and leave the cache for the next turn."""
        ids = np.pad(prompt, (0, tokens))
        step = self._step.bind(**cache.arrays)
        try:
            for length in range(len(prompt), len(ids)):
                (probabilities,) = step(ids[:length])
                cache.ids = ids[:length]
                ids[length] = token = sampler.pick(probabilities)
                yield token, float(probabilities[token])
                if token in sampler.stops:
                    return
        finally:
            self._last_cache.append(cache)

    def _new_cache(self, length: int) -> Cache:
        """Allocate a cache for `length` tokens, and the padding of a last batch."""
        return Cache(self.config, self._formats.cache, min(length, self.config.context) + BATCH)

    def _context(self, prompt: Prompt, ids: Array, chat: bool) -> list[int]:
        """Return the ids whose text the new tokens continue. A chat answer starts a new text."""
        if chat and _is_text(prompt) and self._tokenizer.has_template:
            return []
        return list(ids.tolist())

    def _prompt_ids(self, prompt: Any, tokens: int, chat: bool) -> Array:
        """Return a prompt's ids, after checking that it and `tokens` more fit in the context."""
        if not isinstance(tokens, Integral) or tokens < 0:
            raise ValueError(f"tokens must be a whole number from 0 up, not {tokens!r}.")
        given = self.encode(prompt, chat=chat) if _is_text(prompt) else prompt
        ids = self._validated_ids(given, "a text, a list of messages or a flat list of token ids")
        if not ids.size:
            raise ValueError("The prompt is empty. The model needs at least one token.")
        if len(ids) + tokens > self.config.context:
            more = f", with {tokens:,} new ones," if tokens else ""
            limit = f"the model's context of {self.config.context:,}"
            raise ValueError(f"The prompt's {len(ids):,} tokens{more} are past {limit}.")
        return ids

    def _validated_ids(self, given: Any, expected: str = "a flat list of token ids") -> Array:
        """Return token ids as int32, after checking that each is in the vocabulary."""
        ids = np.asarray(given, object)
        if ids.ndim != 1 or not all(np.issubdtype(kind, np.integer) for kind in {*map(type, ids)}):
            raise TypeError(f"Expected {expected}, and not {reprlib.repr(given)}.")
        if (strays := ids[(ids < 0) | (ids >= self.config.vocabulary)]).size:
            raise ValueError(
                f"Token ids run from 0 to {self.config.vocabulary - 1}, not {strays[0]}."
            )
        return ids.astype("int32")


def _in_batches(
    kernel: Kernel | FusedDecoder, ids: Array, cache: Cache
) -> Iterator[tuple[int, Array]]:
    """Add the `ids` that the cache lacks, and yield each batch's offset and result.

    The last id pads the last batch. No real token attends to its copies, which are overwritten.
    """
    padded = np.concatenate([ids, ids[-1:].repeat(BATCH)])
    batch = kernel.bind(**cache.arrays)
    for start in range(len(cache.ids), len(ids), BATCH):
        yield start, batch(padded[: start + BATCH])
    cache.ids = ids


def _is_text(prompt: Prompt) -> bool:
    return isinstance(prompt, str) or as_conversation(prompt) is not None
