"""transformers' continuous batching and its server, with foveal as the model's attention."""

import collections
import contextlib
import inspect
import json
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import foveal
from torch_support import torch
from transformers_support import (
    GROUPED,
    KIMI,
    LINEAR,
    WINDOW,
    config_of,
    pair,
    seeded_inference,  # noqa: F401
    transformers,
)

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": GROUPED | MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": GROUPED | MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
LENGTHS = (23, 3, 9, 1, 14)
NEW_TOKENS = 12
# Its models call the cache themselves, which lets a layer compute on what the cache returns.
CALLS_THE_CACHE = "cache" in inspect.signature(transformers.LlamaModel.forward).parameters


def settings(page_size=4, **others):
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    others["page_size" if "page_size" in fields else "block_size"] = page_size
    defaults = {"num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True}
    return transformers.ContinuousBatchingConfig(**defaults | others)


def prompts(lengths=LENGTHS):
    return [torch.randint(1, 64, (length,)).tolist() for length in lengths]


def generate(model, inputs, batching=None, count=NEW_TOKENS, **options):
    greedy = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(inputs, greedy, batching or settings(), **options).values()
    assert [each.error for each in results] == [None] * len(inputs)
    return list(results)


def assert_scored_as_by(stock, results, tolerance=1e-4):
    """Near ties may go either way, so the stock model scores the very tokens that were chosen."""
    for result in results:
        chosen = torch.tensor(result.generated_tokens)
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])
        scores = stock(tokens).logits[0, -len(chosen) :].log_softmax(-1)
        expected = scores.gather(1, chosen[:, None])[:, 0]
        assert (torch.tensor(result.logprobs) - expected).abs().max() < tolerance
        assert (scores.amax(-1) - expected).max() < 2 * tolerance


@pytest.fixture
def calls(monkeypatch):
    """How often steps read pages in place, and how often transformers copies keys out of them."""
    counts = collections.Counter()

    def count(owner, name):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(foveal, "append_kv")
    count(transformers.generation.continuous_batching.PagedAttentionCache, "update")
    return counts


@pytest.mark.parametrize("kind", MODELS)
def test_chunked_prefill_and_decode_match_the_stock_model(kind, calls):
    ours, stock = pair(kind, MODELS[kind])
    assert_scored_as_by(stock, generate(ours, prompts()))
    assert ours.config._attn_implementation == "foveal"
    assert calls["append_kv"] >= NEW_TOKENS
    assert (calls["update"] == 0) == (kind == "llama")


def test_a_ring_is_decoded_in_place_and_a_table_grows(calls):
    ours, stock = pair("gemma2", MODELS["gemma2"])
    assert_scored_as_by(stock, generate(ours, prompts([1, 1]), settings(max_blocks_per_request=1)))
    assert calls == {"append_kv": 2 * NEW_TOKENS}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_padded_batches(kind, monkeypatch):
    """Graphs and compiling pad each batch. Compiling is slow, so only its padding is kept."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    ours, stock = pair(kind, MODELS[kind])
    compiled = transformers.CompileConfig(mode="default")
    padded = settings(varlen_compile_config=compiled, decode_compile_config=compiled)
    assert_scored_as_by(stock, generate(ours, prompts(), padded))


def test_requests_share_the_pages_of_a_prefix_and_wait_for_room():
    ours, stock = pair("llama", GROUPED)
    prefix = prompts([17])[0]
    inputs = [prefix + each for each in prompts()]
    assert_scored_as_by(stock, generate(ours, inputs, settings(num_blocks=24)))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", GROUPED | {"head_dim": 10}),
        ("deepseek_v3", KIMI | {"q_lora_rank": 16, "first_k_dense_replace": 2}),
        ("diffllama", GROUPED),
    ],
)
def test_keys_that_no_paged_kernel_can_read_are_gathered(kind, sizes, calls):
    if kind != "llama" and not CALLS_THE_CACHE:
        with pytest.raises(NotImplementedError, match="continuous batching"):
            generate(pair(kind, sizes)[0], prompts())
        return
    ours, stock = pair(kind, sizes)
    assert_scored_as_by(stock, generate(ours, prompts()))
    assert calls.keys() == {"update"}


def test_a_16_bit_model_is_not_switched_to_flash_attention(monkeypatch, calls):
    api = transformers.generation.continuous_batching.continuous_api
    monkeypatch.setattr(api, "is_flash_attn_3_available", lambda **_: True)
    ours, stock = pair("llama", GROUPED)
    assert_scored_as_by(stock, generate(ours.half(), prompts()), tolerance=0.05)
    assert calls.keys() == {"append_kv"}


def test_other_models_are_left_alone(calls):
    ours, stock = pair("llama", GROUPED)
    ours.set_attn_implementation("sdpa")
    assert_scored_as_by(stock, generate(ours, prompts()))
    assert calls.keys() == {"update"}


@pytest.mark.parametrize(
    ("kind", "sizes", "page_size", "message"),
    [
        ("llama", GROUPED, 12, "page_size is 12"),
        ("llama", GROUPED | {"head_dim": 512}, 4, "512"),
        ("qwen3_next", LINEAR["qwen3_next"], 4, "linear_attention"),
    ],
)
def test_refusals_come_at_start_up(kind, sizes, page_size, message):
    model, _ = pair(kind, sizes)
    with pytest.raises((NotImplementedError, ValueError), match=message):
        model.init_continuous_batching(continuous_batching_config=settings(page_size))


@pytest.mark.skipif(not CALLS_THE_CACHE, reason="this transformers leaves the cache to attention")
@pytest.mark.parametrize("kind", ["gpt_neox", "opt"])
def test_a_model_that_cannot_use_a_paged_cache_is_refused_or_right(kind):
    ours, stock = pair(kind, GROUPED)
    with contextlib.suppress(NotImplementedError):
        assert_scored_as_by(stock, generate(ours, prompts()))


def test_a_persistent_manager_is_reused_but_not_across_a_switch():
    ours, stock = pair("llama", GROUPED)
    for _ in range(2):
        assert_scored_as_by(stock, generate(ours, prompts(), persistent_manager=True))
    ours.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="destroy_cached_continuous_batching_manager"):
        generate(ours, prompts())


def test_a_pretrained_model_writes_the_stock_tokens(calls):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{PRETRAINED} could not be downloaded")
    texts = ["The fovea is", "The retina lines the back of the eye, and its most sensitive part is"]
    inputs = [tokenizer(text).input_ids for text in texts]
    expected = [
        model.generate(torch.tensor([each]), max_new_tokens=6, do_sample=False)[0, -6:].tolist()
        for each in inputs
    ]
    model.set_attn_implementation("foveal")
    assert [each.generated_tokens for each in generate(model, inputs, count=6)] == expected
    assert calls.keys() == {"append_kv"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_graphs_and_overlapped_steps_are_the_default_on_a_gpu(kind, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    sizes = MODELS[kind] | {"head_dim": 64} | ({} if kind == "llama" else {"sliding_window": 40})
    ours, stock = pair(kind, sizes)
    batching = settings(16, max_batch_tokens=128, max_blocks_per_request=4)
    inputs = prompts((150, 3, 60, 1, 33))
    results = generate(ours.to("cuda", torch.float16), inputs, batching, count=30)
    foveal.raise_pending_errors()
    assert_scored_as_by(stock, results, tolerance=0.1)
    assert len(replays) >= 15


@pytest.mark.gpu
def test_the_first_batch_waits_for_the_reset_after_the_warm_up(monkeypatch):
    """On a busy GPU the reset could run late, and erase that batch's inputs."""
    inputs_class = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    clear, late = inputs_class._reset_static_tensors, []

    def clear_late(io, full_reset=False):
        if overtook and io.input_ids.is_cuda:  # after the warm-up's batches
            torch.cuda._sleep(200_000_000)
            late.append(torch.cuda.current_stream().record_event())
        clear(io, full_reset)

    def prepare(io, *arguments, **options):
        overtook.append(bool(late) and not late[-1].query())
        return prepare_batch(io, *arguments, **options)

    prepare_batch, overtook = inputs_class.prepare_batch_tensors, []
    monkeypatch.setattr(inputs_class, "_reset_static_tensors", clear_late)
    ours, stock = pair("mistral", MODELS["mistral"] | {"head_dim": 64, "sliding_window": 40})
    ours.to("cuda", torch.float16)
    monkeypatch.setattr(inputs_class, "prepare_batch_tensors", prepare)
    results = generate(ours, prompts((150, 3)), settings(16, max_batch_tokens=128))
    assert late
    assert not any(overtook)
    assert_scored_as_by(stock, results, tolerance=0.1)


def save_tiny_model(folder):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(64)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="w0", chat_template="{{ messages[0].content }}"
    )
    sizes = MODELS["gemma2"] | {"max_position_embeddings": 64, "tie_word_embeddings": False}
    config = config_of("gemma2", sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def test_the_server_answers_with_foveal(tmp_path, monkeypatch):
    if not transformers.utils.import_utils.is_serve_available():
        pytest.skip("transformers' server needs fastapi, openai and uvicorn")
    model, tokenizer = save_tiny_model(tmp_path / "model")
    question = " ".join(f"w{number}" for number in prompts([11])[0])
    tokens = torch.tensor([tokenizer(question).input_ids])

    def greedy_answer():
        new = model.generate(tokens, max_new_tokens=8, do_sample=False)[0, 11:]
        return tokenizer.decode(new, skip_special_tokens=True)

    # The server's own choice for this model would drop the cap, so the answer shows who gave it.
    expected = greedy_answer()
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert expected != greedy_answer()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(foveal.__file__).parents[1]), prepend=":")
    command = [sys.executable, "-m", "foveal", "transformers", "serve", str(tmp_path / "model")]
    command += ["--continuous-batching", "--device", "cpu", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--cb-num-blocks", "4", "--cb-max-batch-tokens", "8"]
    body = {"model": command[5], "max_tokens": 8, "temperature": 0}
    body["messages"] = [{"role": "user", "content": question}]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 600
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(request, timeout=300) as response:
                answer = json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.terminate()
    assert answer.strip() == expected
