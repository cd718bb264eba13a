"""`mk.llm` on tiny random models, against NumPy."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import llama
import numpy as np
import pytest
from helpers import Page, require, require_device
from integer_products import quantized
from safetensors.numpy import save_file
from tvm import relax
from tvm.script import tirx as T

import mlckit as mk
from mlckit.core.backend import resolve
from mlckit.grading.catalogue import find
from mlckit.ir.program import function_names, opaque_calls, outside_calls
from mlckit.library.llm.fusion import with_fused_layer
from mlckit.library.llm.instructions import dot_products
from mlckit.library.llm.loading import EXERCISES

IDS = np.random.default_rng(1).integers(0, 77, 70).tolist()  # over two batches
TENSORS = llama.random_tensors(llama.CONFIG)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return llama.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def exact(folder):
    return mk.llm(folder, "float32")


@pytest.fixture(scope="module")
def tiny():
    return mk.llm("tiny-random")


def assert_agrees(model, config, tensors, prompts=(1, 32, 33, 34), tokens=12):
    np.testing.assert_allclose(model.logits(IDS), llama.logits(config, tensors, IDS), atol=2e-4)
    for length in prompts:
        made = model.generate(IDS[:length], tokens)
        e = np.exp(llama.logits(config, tensors, IDS[:length] + made.ids)[length - 1 : -1])
        assert made.ids == e.argmax(axis=1).tolist() and len(made.ids) == tokens
        np.testing.assert_allclose(made.probabilities, e.max(axis=1) / e.sum(axis=1), rtol=1e-3)


def rounded(weights):
    """The tensors as that format holds them."""

    def through(name, array):
        format = weights if "layers" in name else "int8"
        return llama.unpacked(*mk.ops.pack(array, format)) if array.ndim == 2 else array

    return {name: through(name, array) for name, array in TENSORS.items()}


def test_float32_agrees_with_numpy(exact):
    assert_agrees(exact, llama.CONFIG, TENSORS)
    assert exact.logits(IDS).dtype == np.float32
    assert_agrees(exact, llama.CONFIG, TENSORS, prompts=[32], tokens=64)


@pytest.mark.parametrize("weights", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_fewer_bits_lose_only_their_rounding(weights, folder, exact):
    model = mk.llm(str(folder), weights)
    dtype = dot_products(resolve("cpu").tvm_target())[weights].inputs
    # One value that rounds the other way moves all the later ones, so errors are compared by size.
    expected = llama.logits(llama.CONFIG, rounded(weights), IDS)
    roundings = (lambda x: quantized(x, dtype), lambda x: x.astype("float16"))
    allowed = llama.logits(llama.CONFIG, rounded(weights), IDS, *roundings) - expected
    assert (model.logits(IDS) - expected).std() < 1.3 * allowed.std()

    made = model.generate(IDS[:5], 12)
    e = np.exp(model.logits(IDS[:5] + made.ids)[4:-1])
    assert made.ids == e.argmax(axis=1).tolist()
    np.testing.assert_allclose(made.probabilities, e.max(axis=1) / e.sum(axis=1), rtol=1e-4)
    if weights == "int8":
        ours, full = (llama.perplexity(each.logits(IDS), IDS) for each in (model, exact))
        assert ours != full and ours == pytest.approx(full, rel=0.02)


@pytest.mark.slow
def test_fusing_the_layer_changes_no_value(tiny):
    step, _ = tiny.kernel_at(1)
    made = tiny.generate([7], 1)
    assert step(np.array([7], "int32"))[0, made.ids[0]] == made.probabilities[0]
    fused = with_fused_layer(tiny.module)
    calls = {row.name: row.calls for row in mk.profile(fused).rows}
    assert calls["fused_layer"] == 2 and sum(calls.values()) == 7


@pytest.mark.slow
@pytest.mark.parametrize("exercise", ["matvec_int4", "matvec_int8", "decode_attention"])
def test_one_answer_runs_beside_the_integer_products(folder, exercise):
    model = mk.llm(folder, "int4", kernels={exercise: mk.exercise(exercise).solution})
    made = model.generate(IDS[:40], 4)
    e = np.exp(llama.logits(llama.CONFIG, rounded("int4"), IDS[:40] + made.ids)[39:-1])
    assert model.summary.swapped == (exercise,) and model.summary.instructions
    np.testing.assert_allclose(made.probabilities, e[range(4), made.ids] / e.sum(axis=1), rtol=0.1)


@pytest.mark.slow
def test_odd_sizes_a_tied_embedding_and_shards_of_bfloat16(tmp_path):
    config = llama.CONFIG | {"hidden_size": 20, "intermediate_size": 22, "vocab_size": 77}
    config |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10}
    config |= {"tie_word_embeddings": True}
    tensors = {name: a.astype("bfloat16") for name, a in llama.random_tensors(config).items()}
    files = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: a for n, a in tensors.items() if files[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    newer = {name: value for name, value in config.items() if name != "rope_theta"}
    newer["rope_parameters"] = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    (tmp_path / "config.json").write_text(json.dumps(newer), "utf-8-sig")
    assert_agrees(mk.llm(tmp_path, "float32"), config, tensors, prompts=[3])


def test_an_answer_ends_at_the_models_own_token(exact, monkeypatch):
    whole = exact.generate(IDS[:4], 10).ids
    monkeypatch.setattr(exact, "config", replace(exact.config, stops=(whole[3],)))
    assert exact.generate(IDS[:4], 10).ids == whole[: whole.index(whole[3]) + 1]
    assert exact.generate(IDS[:4], 10, stop=False).ids == whole
    assert exact.generate(IDS[:4], 0).ids == []


@pytest.mark.slow
def test_streams_give_the_same_text_and_do_not_disturb_each_other(tiny):
    pairs = list(zip(tiny.stream("one", 9), tiny.stream("another", 9), strict=True))
    for prompt, pieces in zip(("one", "another"), zip(*pairs, strict=True), strict=True):
        made = tiny.generate(prompt, 9)
        assert "".join(pieces) == made.text == "".join(made.pieces) and made.tokens_per_second > 0


def test_decode_takes_any_list_of_its_ids(tiny):
    assert tiny.decode(np.array([104, 105], "int32")) == "hi" and tiny.decode([]) == ""
    with pytest.raises(ValueError, match="not 256"):
        tiny.decode([256])


def test_what_it_writes_stays_text(tiny):
    made = replace(tiny.generate("a", 2), pieces=["<script>", "&"])
    assert "<script>&" in Page(made._repr_html_()).text
    assert "2 layers of width 64" in Page(tiny._repr_html_()).text


@pytest.mark.parametrize(
    ("prompt", "tokens", "error", "message"),
    [
        ([], 1, ValueError, "The prompt is empty"),
        ([1] * 90, 7, ValueError, "90 tokens, with 7 new ones, are past the model's context of 96"),
        ([1, 80], 1, ValueError, "run from 0 to 79, not 80"),
        ([-1], 1, ValueError, "not -1"),
        ([[1, 2]], 1, TypeError, "flat list of token ids"),
        ([1.5], 1, TypeError, "flat list of token ids"),
        ([1], -1, ValueError, "tokens must be a whole number"),
        ("text", 1, ValueError, "no tokenizer.json"),
    ],
)
def test_a_bad_prompt_is_named(exact, prompt, tokens, error, message):
    with pytest.raises(error, match=message):
        exact.generate(prompt, tokens)


@pytest.mark.slow
def test_it_is_an_ordinary_module(tiny):
    assert not opaque_calls(tiny.module) and not outside_calls(tiny.module, graphs_only=True)
    assert "linear_qkv" in mk.show(tiny.module, func="layer").graph.ops
    assert mk.show(tiny.module)._repr_html_()
    assert mk.passes(tiny.module, relax.transform.DeadCodeElimination())._repr_html_()
    kernel, inputs = tiny.kernel_at(40)
    for profile in (mk.profile(tiny.module), mk.profile(kernel, inputs=inputs)):
        calls = {row.name: row.calls for row in profile.rows}
        assert set(calls) == set(function_names(tiny.module))
        assert (calls["append"], calls["rms_norm"], calls["linear_head"]) == (2, 5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["float32", "int8", "int4"])
def test_the_kits_own_kernels_are_safe_at_every_length(weights):
    """Which is why a model with no student's kernel in it can run without guards."""
    model = mk.llm("tiny-random", weights)
    for module, step in ((model.module, 1), (model.prompt_module, 32)):
        kernel = mk.build(module)
        _, *rest = kernel.sample_inputs()
        rest[:4] = [np.ones((model.config.context, 2, 16), rest[0].dtype)] * 4
        for length in range(step, model.config.context + 1, step):
            assert np.isfinite(kernel(np.arange(length, dtype="int32") % 256, *rest)).all()


@pytest.mark.slow
@pytest.mark.usefixtures("importable_jobs")
@pytest.mark.parametrize(
    ("target", "weights"), [("sim", "int4"), ("webgpu", "int4"), ("webgpu", "float32")]
)
def test_on_a_gpu(target, weights, folder):
    require_device(target)
    model = mk.llm(folder, weights, target)
    made = model.generate(IDS[:3], 3)
    tensors = TENSORS if weights == "float32" else rounded(weights)
    e = np.exp(llama.logits(llama.CONFIG, tensors, IDS[:3] + made.ids)[2:-1])
    assert made.ids == e.argmax(axis=1).tolist() and model.ran_on == target
    np.testing.assert_allclose(made.probabilities, e.max(axis=1) / e.sum(axis=1), rtol=1e-3)


@pytest.mark.slow
def test_it_compiles_for_cuda():
    require("cuda")
    module = mk.llm("tiny-random", "int4", "sim").module
    for name in function_names(module):
        assert mk.build(module, "sim", func=name).resources()[0].registers > 0


@pytest.mark.slow
def test_the_solutions_write_the_same_text(folder):
    answers = {name: mk.exercise(name).solution for name in EXERCISES}
    model = mk.llm(folder, "int4", kernels=answers)
    assert set(model.summary.swapped) == set(EXERCISES)
    assert "T_fast_exp" not in model.module["attention"].script()
    assert_agrees(model, llama.CONFIG, rounded("int4"))


@pytest.mark.parametrize(
    ("exercise", "file", "message"),
    [
        ("matvec_int4", "wrong/nibbles_swapped.py", "Your matvec_int4 fails at n=144, k=64"),
        ("rope", "starter.py", "Not started yet"),
    ],
)
def test_a_wrong_answer_is_refused(exercise, file, message):
    with pytest.raises(mk.KernelError, match=message):
        mk.llm("tiny-random", kernels={exercise: find(exercise).answer(file)})


@pytest.mark.slow
def test_an_answer_is_guarded_at_lengths_that_its_check_never_saw():
    def decode_attention(heads, kv_heads, dim):
        @T.prim_func(s_tir=True)
        def main(
            Q: T.Buffer((1, heads, dim)), k: T.handle, v: T.handle, O: T.Buffer((1, heads, dim))
        ):
            n = T.int32()
            K, V = T.match_buffer(k, (n, kv_heads, dim)), T.match_buffer(v, (n, kv_heads, dim))
            for h in range(heads):
                scores = T.alloc_buffer((3001,))
                total = T.float32(0)
                for j in range(n):
                    scores[T.Select(n == 301, 3001, j)] = 0.0  # a bug at one length alone
                    for d in range(dim):
                        scores[j] += Q[0, h, d] * K[j, h * kv_heads // heads, d]
                top = scores[0]
                for j in range(n):
                    top = T.max(top, scores[j])
                for j in range(n):
                    scores[j] = T.exp((scores[j] - top) / T.sqrt(T.float32(dim)))
                    total += scores[j]
                for d in range(dim):
                    O[0, h, d] = 0.0
                    for j in range(n):
                        O[0, h, d] += scores[j] / total * V[j, h * kv_heads // heads, d]

        return main

    model = mk.llm("tiny-random", kernels={"decode_attention": decode_attention})
    assert len(model.generate([1] * 299, 2).ids) == 2
    with pytest.raises(mk.KernelError, match=r'"attention".*writes scores\[3001\]'):
        model.generate([1] * 299, 3)


def test_two_threads_each_get_their_own_text(tiny):
    def answers(prompt):
        return {tuple(tiny.generate(prompt, 30).ids) for _ in range(5)}

    prompts = ["hello there", "a quite different prompt"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answers, prompts)) == list(map(answers, prompts))


def test_an_answer_is_also_checked_at_the_models_sizes():
    def rope(tokens, heads, dim):
        file = "wrong/turns_backwards.py" if heads == 4 else "solution.py"
        return find("rope").answer(file)(tokens, heads, dim)

    with pytest.raises(mk.KernelError, match="Your rope fails at tokens=1, heads=4, dim=16"):
        mk.llm("tiny-random", kernels={"rope": rope})
