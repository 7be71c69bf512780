"""Small random models for the tests of transformers. Importing this skips a module without it."""

import copy
import importlib

import pytest

from torch_support import torch

transformers = pytest.importorskip("transformers")
integration = importlib.import_module("foveal.integrations.transformers")

TOKENS = 23
WINDOW = 6
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,  # sharp scores, so that a wrong mask or cap shows
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 16}

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}  # both: no choice can flip
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,  # unlike the values', so that a transposed state shows
    "linear_value_head_dim": 16,
    **GROUPED,
    **HYBRID,
}
QWEN_EXPERTS = QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}
KIMI = (
    SIZES
    | {"num_key_value_heads": 4, "linear_num_heads": 2, "linear_head_dim": 16}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"mlp_layer_types": ["dense"] * 2}
)
LINEAR = {
    "kimi_linear": KIMI | HYBRID,
    "bailing_hybrid": KIMI | HYBRID | {"head_dim": 16},
    "olmo_hybrid": QWEN,  # its beta reaches 2
    "lara_mini": QWEN_EXPERTS,
    "qwen3_next": QWEN | {"mlp_only_layers": [0, 1]},
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_EXPERTS,
}
# Their softmax layers attend to selected keys, which foveal does not serve.
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "hc_lowrank": 8}
INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
INDEXED = {
    "qwen4_text": QWEN | INDEXER,
    "qwen4_moe_text": QWEN_EXPERTS | INDEXER,
    "qwen4_exp_text": QWEN_EXPERTS | INDEXER,
    "glm5_next_text": KIMI
    | {"qk_rope_head_dim": 0, "q_lora_rank": 16, "index_head_dim": 16, "index_n_heads": 2},
}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def config_of(kind, sizes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    return transformers.AutoConfig.for_model(kind, **sizes)


def pair(kind, sizes, auto=transformers.AutoModelForCausalLM):
    """One random model twice: with foveal, and with eager attention."""
    config = config_of(kind, sizes)
    ours, stock = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("foveal", "eager")
    )
    ours.load_state_dict(stock.state_dict())
    return ours, stock


class Routed:
    """A model whose calls go through `foveal.delta_rule`."""

    def __init__(self, model):
        self.model = model

    def __call__(self, *args, **kwargs):
        with integration.route_delta_rule():
            return self.model(*args, **kwargs)

    def generate(self, **kwargs):
        with integration.route_delta_rule():
            return self.model.generate(**kwargs)


def with_long_memory(model):
    """Its states last for many tokens. With the initial gates they would be gone after one."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)
    return model


def linear_pair(kind, **changes):
    return tuple(map(with_long_memory, pair(kind, LINEAR[kind] | changes)))


def batch(padding):
    inputs = {"input_ids": torch.randint(1, 64, (3, TOKENS))}
    if padding == "none":
        return inputs
    keep = torch.arange(TOKENS) < torch.tensor([[TOKENS], [9], [1]])
    return inputs | {"attention_mask": (keep.flip(1) if padding == "left" else keep).long()}


def assert_close(got, expected, keep=None, tolerance=2e-5):
    if keep is not None:
        assert got.isfinite().all()
        got, expected = got[keep.bool()], expected[keep.bool()]
    assert (got - expected).norm() / expected.norm() < tolerance


def assert_same_output(models, **inputs):
    got, expected = (model(**inputs)[0] for model in models)
    keep = inputs.get("attention_mask")
    assert_close(got, expected, keep if keep is not None and keep.ndim == 2 else None)


def assert_same_generation(models, count=8, **arguments):
    got, expected = (
        model.generate(
            **arguments, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
        )
        for model in models
    )
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


def packed(lengths):
    return torch.cat([torch.arange(length) for length in lengths])
