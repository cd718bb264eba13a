"""A model's sizes, read from its `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "dim": "head_dim",
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
}
# The one value that mlckit has code for. It is also what a missing key means.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
_UNSCALED = {"rope_type": "default", "type": "default", "factor": 1, "partial_rotary_factor": 1}
_MAX_LAYERS = 256


@dataclass(frozen=True)
class Config:
    layers: int
    width: int  # of a token's vector, from layer to layer
    hidden: int  # of that vector inside a layer's feed-forward part
    heads: int
    kv_heads: int  # each is shared by heads / kv_heads of the queries
    dim: int  # of a head
    vocabulary: int
    context: int  # the most tokens that it can attend to
    eps: float = 1e-6
    theta: float = 10000.0  # the base of the rotary angles
    tied: bool = False  # whether the embedding is also the last matrix
    stops: tuple[int, ...] = ()  # the tokens that end an answer

    @classmethod
    def read(cls, given: Mapping[str, Any], generation: Mapping[str, Any]) -> "Config":
        """From `config.json` and `generation_config.json`, with Transformers' defaults."""
        if (kind := given.get("model_type")) != "llama":
            raise ValueError(f'Its model_type is {kind!r}. mk.llm runs only "llama" models.')
        for name, value in _FIXED.items():
            if given.get(name) not in (None, value):
                raise ValueError(f"Its {name} is {given[name]!r}. mk.llm runs only {value!r}.")
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(rope, dict) or any(
            _UNSCALED.get(key) != value for key, value in rope.items() if key != "rope_theta"
        ):
            raise ValueError(f"Its rope scaling is {rope!r}. mk.llm runs only unscaled angles.")

        sizes: dict[str, int] = {}
        for field, name in _SIZES.items():
            size = given.get(name)
            if size is None and field in ("kv_heads", "dim", "context"):
                heads = sizes["heads"]
                size = {"kv_heads": heads, "dim": sizes["width"] // heads, "context": 2048}[field]
            if type(size) is not int or size < 1:
                raise ValueError(f"Its {name} should be a whole number from 1 up, not {size!r}.")
            sizes[field] = size
        if sizes["heads"] % sizes["kv_heads"] or sizes["dim"] % 2:
            shape = "{heads} heads of {dim} over {kv_heads}".format(**sizes)
            raise ValueError(f"It has {shape}, but head_dim must be even, and the shares equal.")
        if sizes["layers"] > _MAX_LAYERS:
            raise ValueError(f"It has {sizes['layers']:,} layers; the limit is {_MAX_LAYERS}.")
        eps = _positive("rms_norm_eps", given.get("rms_norm_eps", 1e-6))
        theta = _positive("rope_theta", rope.get("rope_theta", given.get("rope_theta", 10000)))
        stops = _token_ids(generation.get("eos_token_id")) or _token_ids(given.get("eos_token_id"))
        tied = given.get("tie_word_embeddings")
        if tied not in (None, True, False):
            raise ValueError(f"Its tie_word_embeddings should be true or false, not {tied!r}.")
        return cls(**sizes, eps=eps, theta=theta, tied=bool(tied), stops=stops)


def _token_ids(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    ids = tuple(value) if isinstance(value, list) else (value,)
    if any(type(n) is not int for n in ids):
        raise ValueError(f"Its eos_token_id should be an integer or integers, not {value!r}.")
    return ids


def _positive(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e38:
        raise ValueError(
            f"Its {name} should be a number above 0 that fits a float32, not {value!r}."
        )
    return float(value)
