"""A real model, beside Transformers. It is downloaded once, and takes 270 MB."""

import gc
from pathlib import Path

import llama
import numpy as np
import pytest
from helpers import require, unavailable

import mlckit as mk
from mlckit.library.llm import checkpoint as hub
from mlckit.library.llm.loading import EXERCISES

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is a compiler?",
    "Write a short poem about rain.",
    "Give me a recipe for pancakes.",
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Translate into French: the cat sleeps on the table.",
    "Name five animals, each with an emoji 🐘.",
    "Wie spät ist es in München?",
    "What is 17 times 23? Explain each step.",
    "Summarise this. " + "The river rose in the night, and the town moved up the hill. " * 4,
]


def load(weights, **options):
    try:
        return mk.llm(NAME, weights, **options)
    except ConnectionError as error:
        unavailable(str(error))


@pytest.fixture(scope="module")
def exact():
    return load("float32")


@pytest.fixture(scope="module")
def int8():
    return load("int8")


def test_a_download_reports_its_bytes_and_draws_no_bars(int8, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    seen = []
    folder = hub.download(NAME, ["tokenizer.json"], on_progress=lambda *sizes: seen.append(sizes))
    size = (folder / "tokenizer.json").stat().st_size
    assert seen[-1] == (size, size)
    assert "%|" not in capfd.readouterr().err

    seen.clear()
    gc.collect()  # A bar that was left open would report again now.
    hub.download(NAME, ["tokenizer.json"], on_progress=lambda *sizes: seen.append(sizes))
    assert seen == []


def test_float32_agrees_with_transformers(exact):
    require("transformers", "torch")
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        made = exact.generate(prompt, 64, stop=False)
        assert exact.encode(prompt) == ids
        assert made.text == "".join(made.pieces)
        assert made.text == tokenizer.decode(made.ids, skip_special_tokens=True)
        # If each of our tokens is its likeliest after the earlier ones, its greedy text is ours.
        with torch.inference_mode():
            logits = theirs(torch.tensor([ids + made.ids])).logits[0].numpy()
        assert made.ids == logits[len(ids) - 1 : -1].argmax(axis=1).tolist()
        np.testing.assert_allclose(exact.logits(ids + made.ids), logits, rtol=0, atol=5e-3)


def test_a_conversation(int8):
    require("transformers")
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(NAME)
    messages = [{"role": "system", "content": "Answer in one sentence."}]
    said = 0
    for question in ("What is the capital of France?", "Which river runs through it? 🐟"):
        messages.append({"role": "user", "content": question})
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        made = int8.generate(messages)
        assert int8.encode(messages) == ids and made.reused_tokens >= said
        messages.append({"role": "assistant", "content": made.text})
        said = len(ids) + len(made.ids) - 1
    assert "Paris" in messages[2]["content"] and not made.stopped_at_limit


def test_int8_is_hardly_more_perplexed(exact, int8):
    ids = exact.encode(Path(__file__).with_name("english.txt").read_text("utf-8"), chat=False)
    full, ours = (llama.perplexity(model.logits(ids), ids) for model in (exact, int8))
    assert len(ids) > 1500 and full < 50 and ours == pytest.approx(full, rel=0.01)


def test_the_solutions_write_the_same_text(int8):
    swapped = load("int8", kernels={name: mk.exercise(name).solution for name in EXERCISES})
    assert swapped.summary.unused == ("matvec_int4",)
    assert swapped.generate(PROMPTS[0]).text == int8.generate(PROMPTS[0]).text
