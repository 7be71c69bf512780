"""The back end FOVEAL in a real vLLM on the CPU, against transformers in fp32.

One process starts all the engines, because importing vLLM takes longer than any of them.
"""

import json
import os
import re
from pathlib import Path

import pytest

from engine_support import run_in_engine

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",  # it needs CUTLASS
    # These keep the engine off the network.
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather "
    "in a book. After forty years he knew each ship that passed by its lights, and"
)
NGRAMS = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
DRAFTS = {"new_tokens": 10, "speculative_config": NGRAMS | {"num_speculative_tokens": 3}}
INVARIANT = {"environment": {"VLLM_BATCH_INVARIANT": "1"}}
INVARIANT_HYBRID = "VLLM_BATCH_INVARIANT with Gated DeltaNet"
STOCK = {"attention_backend": None, "prompts": []}

PRETRAINED = {
    "smollm": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "prompts": [f"{STORY} one night", "The capital of France is", f"{STORY} he could tell"],
        "new_tokens": 12,
        "max_num_batched_tokens": 24,
    },
    "encoder": {
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "prompts": ["Hello there.", STORY],
        "new_tokens": 0,
        "max_model_len": 64,
        "enable_prefix_caching": False,
    },
    "cross-attention": {
        "model": "openai/whisper-tiny",
        "prompts": [1, 2],
        "new_tokens": 3,
        "max_model_len": 64,
        "max_num_batched_tokens": 3200,
        "enable_prefix_caching": False,
    },
}
EXACT = {
    "window-softcap": {"model": "Gemma2"},
    "alibi": {"model": "Bloom"},
    "sinks-narrow-values": {"model": "MiMoV2Flash"},
    "gdn": {"model": "OlmoHybrid"},
    "gdn-drafts": {"model": "Qwen3_5", **DRAFTS},
    "kda": {"model": "KimiLinear"},
    "kda-bounded-drafts": {"model": "KimiLinear-K3", **DRAFTS},
}
ROUNDED = {
    "fp8": {"model": "Mistral-scales", "dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "sparse": {
        "model": "MiniMaxM3VL",
        "dtype": "bfloat16",
        "prompts": [400, 1, 420],
        "block_size": 128,
        "max_num_batched_tokens": 256,
    },
}
REFUSED = {
    "kv_cache_dtype not supported": {"model": "Mistral", "kv_cache_dtype": "int8_per_token_head"},
    "block_size not supported": {"model": "Mistral", "block_size": 8},
    "--mamba-cache-dtype": {
        "model": "Qwen3_5",
        "dtype": "bfloat16",
        "mamba_cache_dtype": "float32",
    },
}
ENGINES = {
    "stock-first": {"model": "Qwen3_5", **STOCK},
    **EXACT,
    **ROUNDED,
    **REFUSED,
    **({} if os.environ.get("HF_HUB_OFFLINE") == "1" else PRETRAINED),
    "mla": {"model": "KimiLinear-MLA", "dtype": "bfloat16", "prompts": []},
    "stock-last": {"model": "Qwen3_5", **STOCK},
    "benchmark": {},
    # Last, because this mode leaves the process with slow operators of Triton's.
    "invariant": {"model": "Mistral", "prompts": [3, 3], "new_tokens": 2, **INVARIANT},
    INVARIANT_HYBRID: {"model": "Qwen3_5", **INVARIANT},
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    return run_in_engine(
        "vllm",
        folder,
        Path(__file__).parent / "in_vllm/serve.py",
        json.dumps(ENGINES),
        entry_points={"vllm.platform_plugins": {"cpu": "in_vllm:cpu_platform_name"}},
        environment=ENVIRONMENT | {"VLLM_CACHE_ROOT": str(folder / "cache")},
    )


@pytest.fixture
def report_of(reports):
    def find(name):
        if name not in ENGINES:
            pytest.skip("the test downloads a model")
        assert "error" not in reports[name], reports[name]["traceback"]
        return reports[name]

    return find


@pytest.mark.parametrize("name", ["smollm", *EXACT])
def test_greedy_tokens_with_chunked_prefill_and_a_cached_prefix(report_of, name):
    report = report_of(name)
    assert report["tokens"] == report["expected_tokens"]
    # vLLM's Bloom has the exact GELU, and transformers' has the approximation.
    assert max(report["errors"]) < (1e-3 if name == "alibi" else 1e-4)
    assert report["cached_tokens"][-1] >= 16


@pytest.mark.parametrize("name", ["encoder", "cross-attention"])
def test_attention_that_is_not_causal(report_of, name):
    assert max(report_of(name)["errors"]) < 1e-4


@pytest.mark.parametrize(("name", "bound"), [("fp8", 0.25), ("sparse", 0.05)])
def test_logprobs_in_bf16(report_of, name, bound):
    assert max(report_of(name)["errors"]) < bound


@pytest.mark.parametrize("name", ["gdn-drafts", "kda-bounded-drafts"])
def test_some_drafts_are_accepted_and_some_rolled_back(report_of, name):
    report = report_of(name)
    assert 0 < report["accepted"] < report["drafts"]


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("encoder", {"attention"}),
        ("cross-attention", {"paged_attention"}),
        ("smollm", {"paged_attention"}),
        ("sinks-narrow-values", {"paged_attention"}),
        ("gdn", {"paged_attention", "short_conv", "delta_rule"}),
        ("gdn-drafts", {"paged_attention", "short_conv", "delta_rule"}),
        ("kda", {"short_conv", "delta_rule"}),
        ("kda-bounded-drafts", {"short_conv", "delta_rule"}),
        ("sparse", {"select_blocks", "paged_attention"}),
    ],
)
def test_the_layers_run_on_foveal(report_of, name, operations):
    assert set(report_of(name)["calls"]) == operations


def test_batch_invariance_reaches_the_kernels_only_on_request(report_of):
    assert "batch_invariant" in report_of("invariant")["calls"]["paged_attention"]
    assert max(report_of("invariant")["errors"]) < 1e-4
    assert "batch_invariant" not in report_of("window-softcap")["calls"]["paged_attention"]


def test_mla_layers_stay_the_engines_own(report_of):
    assert report_of("mla")["backends"] == ["DeltaBackend", "TritonMLABackend"]


def test_another_back_end_imports_nothing_and_keeps_its_layers(report_of):
    assert not report_of("stock-first")["imported"]
    for name in ("stock-first", "stock-last"):
        assert report_of(name)["backends"] == ["QwenGDNAttentionBackend", "TritonAttentionBackend"]


@pytest.mark.parametrize("message", [*REFUSED, INVARIANT_HYBRID])
def test_refusals_at_start_up(reports, message):
    assert message in reports[message]["error"]
    assert "vllm.LLM(" in reports[message]["traceback"]


def test_the_benchmark_prints_a_rate_for_each_load(report_of):
    found = re.findall(
        r"^(\w+) +[\d,]+ (\w+) tokens a second", report_of("benchmark")["printed"], re.M
    )
    assert found == [("chat", "new"), ("prefix", "prompt")]
