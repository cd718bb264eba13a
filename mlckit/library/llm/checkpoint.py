"""Finds a model's files, in a folder or on Hugging Face, and reads its tensors."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np

from mlckit.files import how_to_install, is_installed
from mlckit.library.llm.config import Config
from mlckit.library.llm.hub import Arrived, download
from mlckit.library.llm.text import Bytes, Words
from mlckit.library.llm.tokenizer import Tokenizer
from mlckit.records.params import Array

TINY = "tiny-random"
_SETTINGS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SETTINGS += ["special_tokens_map.json", "chat_template.jinja", "model.safetensors.index.json"]
_TENSORS = "model.safetensors"
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


class Checkpoint(Protocol):
    config: Config

    def words(self) -> Words: ...

    def fetch(self, arrived: Arrived) -> None:
        """Download any missing tensors, and correct `config.tied` if they contradict it."""

    def read(self, name: str, shape: tuple[int, ...]) -> Array: ...


class TinyRandom:
    """A model that needs no download, and has learnt nothing. Its tokens are bytes."""

    config = Config(2, 64, 128, 4, 2, 16, vocabulary=256, context=512, eps=1e-5)

    def words(self) -> Words:
        return Bytes()

    def fetch(self, arrived: Arrived) -> None:
        pass

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        drawn = np.random.default_rng(list(name.encode())).standard_normal(shape, "float32")
        return drawn * 2 / np.sqrt(np.float32(shape[1])) if shape[1:] else 1 + drawn / 10


@dataclass
class Folder:
    path: Path
    hub_name: str = ""  # where its tensors have yet to be fetched from

    def __post_init__(self) -> None:
        if not (self.path / "config.json").is_file():
            raise ValueError("It has no config.json.")
        self.config = Config.read(self._json("config.json"), self._json("generation_config.json"))

    def words(self) -> Words:
        settings = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # This key replaced special_tokens_map.json.
            settings |= self._json("special_tokens_map.json")
        if not settings.get("tokenizer_class"):
            settings["tokenizer_class"] = self._json("config.json").get("tokenizer_class")
        if (template := self.path / "chat_template.jinja").is_file():
            with _reading("chat_template.jinja"):
                settings["chat_template"] = template.read_text("utf-8-sig")
                if not settings["chat_template"].strip():
                    raise ValueError("it is empty")
        if not (described := self._json("tokenizer.json")):
            return Words()
        with _reading("tokenizer.json or tokenizer_config.json"):
            return Tokenizer(described, settings)

    def fetch(self, arrived: Arrived) -> None:
        missing = [file for file in self._tensor_files() if not (self.path / file).is_file()]
        if self.hub_name and missing:
            download(self.hub_name, missing, self.path.name, arrived)
        # Like Transformers, trust the tensors over the flag. A fine-tune can leave it stale.
        if self.config.tied and _EMBEDDING in self._files and _HEAD in self._files:
            shape = (self.config.vocabulary, self.config.width)
            same = np.array_equal(self.read(_EMBEDDING, shape), self.read(_HEAD, shape))
            self.config = replace(self.config, tied=same)

    def read(self, name: str, shape: tuple[int, ...]) -> Array:
        from safetensors import safe_open

        if self.config.tied and name == _EMBEDDING and name not in self._files:
            name = _HEAD if _HEAD in self._files else name  # A tied tensor can have either name.
        if name not in self._files:
            raise ValueError(f"It has no tensor {name}.")
        file = self._files[name]
        # Opened for each tensor, or the whole file would stay in memory.
        with _reading(file), safe_open(self.path / file, "np") as tensors:
            tensor = tensors.get_tensor(name)
        if tensor.shape != shape or "float" not in tensor.dtype.name:
            found = f"{tensor.dtype}{list(tensor.shape)}"
            raise ValueError(f"{name} is {found}, but config.json calls for floats {list(shape)}.")
        return np.asarray(tensor)

    @cached_property
    def _files(self) -> dict[str, str]:
        """The file that holds each tensor, according to the files' own headers."""
        from safetensors import safe_open

        files: dict[str, str] = {}
        for file in self._tensor_files():
            if not (self.path / file).is_file():
                why = " mk.llm reads only safetensors, since opening a .bin file can run code."
                may_have_bin = self.hub_name or any(self.path.glob("*.bin"))
                raise ValueError(f"It has no {file}.{why if may_have_bin else ''}")
            with _reading(file), safe_open(self.path / file, "np") as tensors:
                files |= dict.fromkeys(tensors.keys(), file)
        return files

    def _tensor_files(self) -> list[str]:
        """Return the single file if it is here, as Transformers does, or else the shards."""
        if (self.path / _TENSORS).is_file():
            return [_TENSORS]
        shards = self._json("model.safetensors.index.json").get("weight_map")
        if not shards or not isinstance(shards, dict):
            return [_TENSORS]
        for tensor, file in shards.items():
            if not isinstance(file, str) or Path(file).name != file:
                raise ValueError(f"model.safetensors.index.json names no file here for {tensor}.")
        return sorted(set(shards.values()))

    def _json(self, name: str) -> dict[str, Any]:
        if not (self.path / name).is_file():
            return {}
        with _reading(name):
            if not isinstance(found := json.loads((self.path / name).read_bytes()), Mapping):
                raise ValueError("it does not hold a JSON object")
        return dict(found)


def find(name: str | Path) -> Checkpoint:
    """Only the small files are fetched yet, so that a model can be refused before its download."""
    folder = Path(name).expanduser()
    if name == TINY and not folder.is_dir():
        return TinyRandom()
    if not folder.is_dir() and (isinstance(name, Path) or not re.fullmatch(_HUB_NAME, name)):
        example = '"HuggingFaceTB/SmolLM2-135M-Instruct"'
        raise ValueError(f"That is neither a folder, nor a name on Hugging Face like {example}.")
    if not is_installed("llm"):
        raise ImportError(f"mk.llm needs more packages to read a model. {how_to_install('llm')}")
    return Folder(folder) if folder.is_dir() else Folder(download(str(name), _SETTINGS), str(name))


@contextmanager
def _reading(file: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # safetensors and tokenizers raise plain ones
        why = f"it is not valid JSON. {error}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"{file} is damaged or cut off, and cannot be read: {why}") from None
