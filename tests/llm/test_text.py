"""The text that `generate` and `stream` give, from a model whose every answer is known."""

import json
from itertools import pairwise

import llama
import numpy as np
import pytest

import mlckit as mk

SPECIAL = ["<unk>", "</s>", "<|turn|>"]
BYTES = ["▁go", "<0xF0>", "<0x9F>", "<0x8C>", "<0xB1>", "<0xE4>"]
WORDS = [*SPECIAL, "▁the", "▁cat", "▁sat", *BYTES]
# The model answers each of these words with the next one.
FOLLOWS = dict([*pairwise(["▁the", "▁cat", "▁sat", "<|turn|>", "▁the"]), *pairwise(BYTES)])


def scripted_model(folder, template=None):
    config = llama.CONFIG | {"num_hidden_layers": 1, "eos_token_id": WORDS.index("</s>")}
    tensors = {
        name: np.ones_like(array) if array.ndim == 1 else np.zeros_like(array)
        for name, array in llama.random_tensors(config).items()
    }
    np.fill_diagonal(tensors["model.embed_tokens.weight"], 1)
    for word, answer in FOLLOWS.items():
        tensors["lm_head.weight"][WORDS.index(answer), WORDS.index(word)] = 1
    llama.save(folder, config, tensors)

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": w, "special": True} | flags for n, w in enumerate(SPECIAL)]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {word: n for n, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|turn|>"}))
    if template:
        (folder / "chat_template.jinja").write_text(template, "utf-8-sig")
    return mk.llm(folder, "float32")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = (
        "{% if tools is not none or documents is not none %}go {% endif %}{{ messages[0].content }}"
    )
    return scripted_model(tmp_path_factory.mktemp("scripted"), template)


def written(model, prompt, tokens, chat):
    made = model.generate(prompt, tokens, chat=chat)
    assert made.text == "".join(made.pieces)
    assert made.text == "".join(model.stream(prompt, tokens, chat=chat))
    return made.text


def test_a_continuation_keeps_its_first_space(model):
    assert written(model, "the", 2, chat=False) == " cat sat"
    assert written(model, [WORDS.index("▁the")], 2, chat=True) == " cat sat"


def test_a_chat_answer_starts_without_a_space(model):
    assert written(model, "the", 2, chat=True) == "cat sat"


@pytest.mark.slow
def test_a_model_with_no_template_continues_the_text(tmp_path):
    assert written(scripted_model(tmp_path), "the", 2, chat=True) == " cat sat"


def test_an_answer_ends_at_the_end_token_of_the_tokenizer(model):
    assert [WORDS[n] for n in model.generate("cat", 8).ids] == ["▁sat", "<|turn|>"]
    assert written(model, "cat", 8, chat=False) == " sat"
    assert len(model.generate("cat", 8, stop=False).ids) == 8


def test_a_cut_off_character_does_not_spoil_the_one_before(model):
    assert written(model, "go", 5, chat=False) == "\N{SEEDLING}\N{REPLACEMENT CHARACTER}"


def test_a_template_adds_no_byte_order_mark_and_sees_no_tools(model):
    assert model.encode("the") == [WORDS.index("▁the")]
