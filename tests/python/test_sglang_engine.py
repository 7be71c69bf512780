"""SGLang's real engine on the CPU with `--attention-backend foveal`, against transformers."""

import contextlib
import json
from pathlib import Path

import pytest

from engine_support import ENGINES, run_in_engine
from torch_support import torch
from transformers_support import GROUPED, LINEAR, SIZES, config_of, transformers, with_long_memory

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}

LONG = {"max_position_embeddings": 512}
WINDOWED = GROUPED | LONG | {"sliding_window": 20}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}
KDA = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 16}
# Each with the fields that only SGLang reads.
MODELS = {
    "llama": (GROUPED | LONG, {}),
    "gemma2": (
        WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": None},
        {"hidden_act": "gelu_pytorch_tanh"},
    ),
    "gpt_oss": (WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2}, {}),
    "qwen3_5_text": (LINEAR["qwen3_5_text"] | LONG, {"full_attention_interval": 2}),
    "kimi_linear": (
        LINEAR["kimi_linear"] | LONG,
        {
            "linear_attn_config": KDA | {"short_conv_kernel_size": 4},
            "first_k_dense_replace": 2,
            "mla_use_nope": True,
        },
    ),
    "bert": (SIZES | LONG, {"position_embedding_type": "absolute"}),
    "deepseek_v3": (SIZES | LONG | {"num_key_value_heads": 4}, {}),
    "llama4_text": (GROUPED | LONG | {"attention_chunk_size": 32, "moe_layers": []}, {}),
}
FP8_SCALES = [0.37, 0.011]  # the second makes large keys saturate

TOKENS, STEPS = 7, 3
GRAPHS = {
    "cuda_graph_bs_decode": [1, 4],  # three requests are padded to four
    "cuda_graph_backend_prefill": "breakable",
    "cuda_graph_bs_prefill": [32, 112],
}
STATES = {"mamba_radix_cache_strategy": "extra_buffer", "max_mamba_cache_size": 32}


def drafts(model):
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": model,
        "speculative_num_steps": STEPS,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": STEPS + 1,
    }


# Each starts an engine. Here and below, a path is a key of the fixture `folders`.
STARTS = {
    "pretrained": ("pretrained", {"chunked_prefill_size": 32, "context_length": 8192}),
    "softcap": (
        "gemma2",
        GRAPHS
        | {"page_size": 24, "chunked_prefill_size": 48, "enable_mixed_chunk": True}
        | {"enable_deterministic_inference": True},
    ),
    "sinks": ("gpt_oss", GRAPHS | drafts("gpt_oss") | {"page_size": 16}),
    "fp8": ("llama", {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": "scales"}),
    "gdn": ("qwen3_5_text", GRAPHS | STATES),
    "gdn-drafts": ("qwen3_5_text", GRAPHS | STATES | drafts("llama")),
    "kda": ("kimi_linear", STATES),
    "encoder": ("bert", {"is_embedding": True, "disable_radix_cache": True}),
    "not-chosen": ("llama", {"attention_backend": "torch_native"}),
}
REFUSALS = {
    "--speculative-eagle-topk 2": ("llama", drafts("llama") | {"speculative_eagle_topk": 2}),
    "--speculative-algorithm NGRAM": ("llama", {"speculative_algorithm": "NGRAM"}),
    "--enable-unified-memory": ("qwen3_5_text", {"enable_unified_memory": True}),
    "latent attention": ("deepseek_v3", {}),
}
# The back ends of the softmax layers and of the delta rule's prefill that SGLang ends up with.
DECISIONS = {
    "own-flag": ({"linear_attn_decode_backend": "triton"}, ["foveal", None]),
    "deterministic": ({"enable_deterministic_inference": True}, ["foveal", None]),
    "another": ({"attention_backend": "torch_native"}, ["torch_native", None]),
}


def prompts_of(tokens):
    """Two rounds. The second shares 70 tokens with the first."""
    return [[tokens[:75], tokens[75:80], tokens[80:105]], [tokens[:70] + tokens[105:110]]]


@pytest.fixture(scope="module")
def models():
    if not (ENGINES / "sglang").is_dir():
        pytest.skip(f"sglang is not in {ENGINES}")
    built = {}
    for kind, (sizes, _) in MODELS.items():
        torch.manual_seed(0)
        if kind != "deepseek_v3":
            auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
            model = auto.from_config(config_of(kind, sizes), attn_implementation="eager")
            built[kind] = with_long_memory(model.eval().requires_grad_(False))
    for name, weight in built["gpt_oss"].named_parameters():
        if name.endswith("sinks"):
            weight.copy_(torch.tensor([2.0, -1.0, 0.5, 4.0]))  # SGLang keeps them in bf16
    # Embeddings that outweigh their layers, so that some of Llama's drafts suit Qwen.
    hybrid, draft = built["qwen3_5_text"], built["llama"]
    hybrid.model.embed_tokens.weight.mul_(40)
    draft.model.embed_tokens.weight.copy_(hybrid.model.embed_tokens.weight)
    draft.lm_head.weight.copy_(hybrid.lm_head.weight)
    with contextlib.suppress(OSError):
        built["pretrained"] = transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED, dtype=torch.float32, attn_implementation="eager"
        ).requires_grad_(False)
    return built


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    from safetensors.torch import load_file, save_file

    root = tmp_path_factory.mktemp("models")
    paths = {kind: root / kind for kind in MODELS} | {"scales": root / "scales.json"}
    for kind, (sizes, fields) in MODELS.items():
        if kind in models:
            models[kind].save_pretrained(paths[kind])
        else:
            config = config_of(kind, sizes | {"architectures": ["DeepseekV3ForCausalLM"]})
            config.save_pretrained(paths[kind])
        config = paths[kind] / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    file = paths["kimi_linear"] / "model.safetensors"
    save_file({k.replace("block_sparse_moe", "mlp"): v for k, v in load_file(file).items()}, file)
    scales = {"dtype": "float8_e4m3fn", "scaling_factor": {0: dict(enumerate(FP8_SCALES))}}
    paths["scales"].write_text(json.dumps({"model_type": "llama", "kv_cache": scales}))
    if "pretrained" in models:
        paths["pretrained"] = Path(transformers.utils.cached_file(PRETRAINED, "config.json")).parent
    return paths


@pytest.fixture(scope="module")
def rounds(models):
    tokens = torch.randint(1, 64, (110,), generator=torch.Generator().manual_seed(0)).tolist()
    each = dict.fromkeys(STARTS, prompts_of(tokens))
    each["encoder"] = each["encoder"][:1]
    if "pretrained" in models:
        text = (Path(__file__).parents[2] / "LICENSE").read_text()
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        each["pretrained"] = prompts_of(tokenizer(" ".join(text.split()[:200])).input_ids)
    return each


@pytest.fixture(scope="module")
def results(folders, rounds, tmp_path_factory):
    def job(model, arguments):
        arguments = {"model_path": model, **arguments}
        paths = {k: str(folders[v]) for k, v in arguments.items() if k.endswith("_path")}
        return {"arguments": arguments | paths}

    jobs = {
        name: job(*start) | {"rounds": rounds[name], "tokens": TOKENS}
        for name, start in STARTS.items()
        if start[0] in folders
    }
    jobs["softcap"]["triton"] = False  # SGLang's Triton allocator needs a power of two
    jobs["chunks"] = job("llama4_text", {}) | {"rounds": []}
    jobs |= {name: job(*start) for name, start in REFUSALS.items()}
    jobs |= {name: job("qwen3_5_text", given) for name, (given, _) in DECISIONS.items()}
    folder = tmp_path_factory.mktemp("sglang")
    (folder / "jobs.json").write_text(json.dumps(jobs))
    return run_in_engine(
        "sglang",
        folder,
        Path(__file__).parent / "in_sglang/serve.py",
        folder / "jobs.json",
        entry_points={"sglang.srt.platforms": {"cpu": "in_sglang:cpu_platform_name"}},
        environment=ENVIRONMENT,
    )


@pytest.fixture
def served(models, rounds, results):
    """Holds a job's tokens and their logprobs to transformers', and returns what else it showed."""

    def check(name, tolerance=1e-3):
        result, model = results[name], models[STARTS[name][0]]
        assert "answers" in result, result["log"]
        prompts = [prompt for each in rounds[name] for prompt in each]
        for prompt, answer in zip(prompts, result["answers"], strict=True):
            logits = model(torch.tensor([prompt + answer["tokens"][:-1]])).logits[0, -TOKENS:]
            logprobs, tokens = logits.log_softmax(-1).max(-1)
            assert answer["tokens"] == tokens.tolist()
            assert answer["logprobs"] == pytest.approx(logprobs.tolist(), abs=tolerance)
            answer["prompt"] = prompt
        return result["answers"], set(result["notes"])

    return check


def test_a_pretrained_model_with_chunked_prefill_and_a_cached_prefix(models, served):
    if "pretrained" not in models:
        pytest.skip("the pretrained model could not be downloaded")
    answers, notes = served("pretrained")
    assert answers[-1]["cached"] == 70
    assert {"append_kv", "paged_attention"} <= notes


def test_a_softcap_and_a_window_pool_in_graphs_with_odd_pages(served):
    answers, notes = served("softcap")
    assert answers[-1]["cached"] == 48
    assert {"prefill graph", "decode graph", "padded decode graph"} <= notes
    assert {f"paged_attention {name}" for name in ("softcap", "window", "batch_invariant")} <= notes


def test_sinks_and_chains_of_drafts_in_graphs(models, served):
    answers, notes = served("sinks")
    assert {"paged_attention sinks", "padded draft graph", "padded target_verify graph"} <= notes
    # Wrong drafts would change no token, only the number of steps. SGLang's draft model never sees
    # the first token, so not all are right.
    for answer in answers:
        tokens = answer["tokens"]
        logits = models["gpt_oss"](torch.tensor([answer["prompt"][1:] + tokens[:-1]])).logits
        is_right = (logits[0, -TOKENS:].argmax(-1) == torch.tensor(tokens)).tolist()
        known, steps = 1, 0
        while known < TOKENS:
            known += [*is_right[known : known + STEPS], False].index(False) + 1
            steps += 1
        assert answer["verifications"] == steps


def test_an_fp8_cache_with_the_models_scales(models, served, monkeypatch):
    module = transformers.models.llama.modeling_llama
    exact = module.eager_attention_forward

    def rounded(layer, q, k, v, *others, **options):
        scale = FP8_SCALES[layer.layer_idx]
        k, v = ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in (k, v))
        return exact(layer, q, k * scale, v * scale, *others, **options)

    monkeypatch.setattr(module, "eager_attention_forward", rounded)
    served("fp8", tolerance=5e-3)  # a number on the edge may round either way


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gdn", {"paged_attention", "prefill graph", "padded decode graph"}),
        ("gdn-drafts", {"delta_rule step_states", "padded target_verify graph"}),
        ("kda", set()),
    ],
)
def test_a_hybrid_resumes_from_a_state_in_mid_prompt(served, name, expected):
    answers, notes = served(name)
    assert answers[-1]["cached"] == 64
    assert {"delta_rule chunk_states", *expected} <= notes
    if name == "gdn-drafts":
        assert 2 * len(answers) < sum(a["verifications"] for a in answers) < 5 * len(answers)


def test_an_encoder_sees_both_ways(models, rounds, results):
    assert "answers" in results["encoder"], results["encoder"]["log"]
    for prompt, got in zip(rounds["encoder"][0], results["encoder"]["answers"], strict=True):
        first = models["bert"](torch.tensor([prompt])).last_hidden_state[0, 0]
        assert got == pytest.approx((first / first.norm()).tolist(), abs=1e-4)


def test_foveal_is_not_imported_unless_it_is_chosen(served):
    assert served("not-chosen")[1] == set()


@pytest.mark.parametrize("name", REFUSALS)
def test_unsupported_arguments_are_refused_by_name(results, name):
    message = results[name]["log"].partition("foveal does not support")[2]
    assert name in message, results[name]["log"]


def test_an_unsupported_layer_is_refused_at_the_start(results):
    assert "foveal does not support attention in chunks (layer 0)" in results["chunks"]["log"]


@pytest.mark.parametrize("name", DECISIONS)
def test_when_the_delta_rule_stays_sglangs(results, name):
    assert results[name].get("answers") == DECISIONS[name][1], results[name]["log"]
