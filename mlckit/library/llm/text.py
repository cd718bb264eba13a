"""Turns text into a model's token ids, and a stream of ids back into text."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 16
_CHARACTER_BYTES = 4  # the most that one character takes in UTF-8
# The setting clean_up_tokenization_spaces strips the spaces from each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_PARTLY_SPACED = re.compile(r" [ 'nrv]*\Z")


class Words:
    """For a model that came with no tokenizer. Subclasses have one."""

    has_template = False
    cleans_up = False
    end_token: int | None = None

    def encode(self, text: str, chat: bool) -> list[int]:
        raise ValueError("This model has no tokenizer.json, so it takes token ids and not text.")

    def decode(self, ids: Sequence[int]) -> str:
        return self._cleaned(self._verbatim(ids))

    def pieces(self, tokens: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text that each token adds after `context`, then any that was held back.

        Tokens cannot be decoded one at a time. SentencePiece drops the space at the start of a
        text, and one character can span several tokens.
        """
        # Only the end of the context matters, but special tokens decode to nothing.
        start = max(0, len(context) - _CONTEXT_TOKENS)
        while start and not self._verbatim(context[start:-_CHARACTER_BYTES]):
            start = max(0, start - _CONTEXT_TOKENS)
        ids = list(context[start:])
        before = self._verbatim(ids)
        text = ""
        shown = 0
        for token in tokens:
            ids.append(token)
            whole = self._verbatim(ids)
            # The context may end inside a character, which then belongs to the new text.
            text = whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071
            settled = self._cleaned(self._settled(text))
            yield settled[shown:]
            shown = max(shown, len(settled))
        if rest := self._cleaned(text)[shown:]:
            yield rest

    def _verbatim(self, ids: Sequence[int]) -> str:
        return ""

    def _cleaned(self, text: str) -> str:
        if self.cleans_up:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def _settled(self, text: str) -> str:
        """Return the part of `text` that no later token can change."""
        text = text.rstrip(REPLACEMENT)
        return _PARTLY_SPACED.sub("", text) if self.cleans_up else text


class Bytes(Words):
    def encode(self, text: str, chat: bool) -> list[int]:
        return list(text.encode())

    def _verbatim(self, ids: Sequence[int]) -> str:
        return "".join(c if c.isprintable() else "·" for c in bytes(ids).decode("latin-1"))
