"""Checkpoints whose config.json says that lm_head is tied to the embedding."""

import json
from types import SimpleNamespace

import llama
import numpy as np
import psutil
import pytest
from helpers import require
from safetensors.numpy import save_file

import mlckit as mk
from mlckit.library.llm import checkpoint

TIED = llama.CONFIG | {"tie_word_embeddings": True}
TENSORS = llama.random_tensors(llama.CONFIG)
HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
IDS = [3, 1, 4, 1, 5]


def save_shards(folder, tensors, indexed=True):
    (folder / "config.json").write_text(json.dumps(TIED))
    files = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: a for n, a in tensors.items() if files[n] == file}, folder / file)
    if not indexed:
        del files[HEAD]
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def is_tied(folder):
    source = checkpoint.find(folder)
    source.fetch(lambda *_: None)
    return source.config.tied


def test_a_different_head_is_used(tmp_path):
    model = mk.llm(llama.save(tmp_path, TIED, TENSORS), "float32")
    np.testing.assert_allclose(model.logits(IDS), llama.logits(TIED, TENSORS, IDS), atol=2e-4)
    assert not model.config.tied
    assert "own lm_head is used" in repr(model)
    read = sum(array.nbytes for name, array in TENSORS.items() if name != EMBEDDING)
    assert model.summary.bytes_a_token == read


@pytest.mark.parametrize("indexed", [True, False])
def test_a_different_head_is_found_in_any_shard(tmp_path, indexed):
    assert not is_tied(save_shards(tmp_path, TENSORS, indexed))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_only_an_exact_copy_stays_tied(tmp_path, dtype):
    table = np.round(TENSORS[EMBEDDING] * 64) / 64  # exact in each of the types
    tensors = TENSORS | {EMBEDDING: table.astype("bfloat16"), HEAD: table.astype(dtype)}
    assert is_tied(save_shards(tmp_path, tensors))
    tensors[HEAD][-1, -1] += 1
    assert not is_tied(save_shards(tmp_path, tensors))


def test_the_single_file_wins_over_an_old_index(tmp_path):
    save_shards(tmp_path, TENSORS)
    assert is_tied(llama.save(tmp_path, TIED))


def test_the_memory_check_counts_a_different_head(tmp_path, monkeypatch):
    weights = sum(array.nbytes for array in TENSORS.values())
    needed = weights + 2 * TENSORS[EMBEDDING].nbytes  # while the embedding is converted
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=needed - 1))
    with pytest.raises(MemoryError, match="in float32 needs"):
        mk.llm(llama.save(tmp_path, TIED, TENSORS), "float32")


@pytest.mark.slow
def test_shards_with_a_different_head_agree_with_transformers(tmp_path):
    require("transformers", "torch")
    import torch
    from transformers import AutoModelForCausalLM

    folder = save_shards(tmp_path, TENSORS)
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits[0]
    np.testing.assert_allclose(mk.llm(folder, "float32").logits(IDS), expected, atol=2e-4)
