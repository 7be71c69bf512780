"""Tiny random models of transformers, and their checkpoints in the form that vLLM loads."""

import json

import safetensors.torch
import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,  # sharp scores, so that a wrong mask or cap shows
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
DENSE = {"mlp_layer_types": ["dense"] * 2}
QWEN = GROUPED | {
    "vocab_size": 6,  # so that a draft from the prompt's n-grams is often right
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,  # unlike the values', so that a transposed state shows
    "linear_value_head_dim": 32,
}
KDA = {"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4}
KIMI = SIZES | DENSE | {"num_key_value_heads": 4, "mla_use_nope": True, "first_k_dense_replace": 2}
KIMI |= {"vocab_size": 6}
# vLLM reads the names of the original checkpoint's configuration.
MIMO = {"head_dim": 64, "v_head_dim": 32, "num_key_value_heads": 1, "sliding_window": 9}
MIMO |= {"swa_head_dim": 64, "swa_v_head_dim": 32, "swa_num_key_value_heads": 2}
MIMO |= {"swa_num_attention_heads": 4, "add_swa_attention_sink_bias": True}
MIMO |= {"layer_types": ["full_attention", "sliding_attention"], "hybrid_layer_pattern": [0, 1]}
MIMO |= {"layernorm_epsilon": 1e-5, "moe_layer_freq": [0, 0]}
MINIMAX = {"head_dim": 128, "num_key_value_heads": 1, "dense_intermediate_size": 128}
MINIMAX |= {"layer_types": ["indexed_attention"] * 2, "index_n_heads": 1, "index_topk_blocks": 2}
MINIMAX |= {"max_position_embeddings": 1024, "initializer_range": 0.05}

# By transformers' name for the model, less "ForCausalLM".
CONFIGS = {
    "Bloom": {"vocab_size": 64, "hidden_size": 96, "n_head": 3, "initializer_range": 0.1},
    "Gemma2": GROUPED
    | {"tie_word_embeddings": True, "sliding_window": 10, "attn_logit_softcapping": 2.0},
    "KimiLinear": KIMI
    | {"linear_attn_config": KDA | {"kda_layers": [1, 2], "full_attn_layers": []}},
    "KimiLinear-K3": KIMI
    | {"linear_attn_config": KDA | {"kda_layers": [1, 2], "full_attn_layers": []}},
    "KimiLinear-MLA": KIMI
    | {"linear_attn_config": KDA | {"kda_layers": [1], "full_attn_layers": [2]}},
    "MiMoV2Flash": SIZES | DENSE | MIMO,
    "MiniMaxM3VL": SIZES | DENSE | MINIMAX,
    "Mistral": GROUPED,
    "Mistral-scales": GROUPED,
    "OlmoHybrid": QWEN | {"head_dim": 32},
    "Qwen3_5": QWEN,
}
LOWER_BOUND = -5.0


def build(name, folder):
    torch.manual_seed(0)
    kind = name.split("-")[0]
    cls = getattr(transformers, f"{kind}ForCausalLM")
    model = cls(cls.config_class(**CONFIGS[name], attn_implementation="eager")).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # with the initial gates, a state would be gone after a token
            parameter.data.fill_(-3)
        if "sink" in key:
            parameter.data.normal_(2)
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder, save_original_format=kind != "OlmoHybrid")
    if kind == "MiniMaxM3VL":
        edit(folder, {"architectures": ["MiniMaxM3SparseForCausalLM"]}, as_minimax_names_them)
    if kind == "MiMoV2Flash":
        thetas = {"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334}
        edit(folder, {"sliding_window_size": 9, **thetas})
    if kind == "KimiLinear":
        edit(
            folder,
            {},
            lambda all: {k.replace("block_sparse_moe", "mlp"): w for k, w in all.items()},
        )
    if name == "KimiLinear-K3":
        turn_into_k3(model, folder)
    if name == "Mistral-scales":
        add_cache_scales(folder)
    return model


def add_cache_scales(folder):
    """One for each KV head. The values grow too, so that FP8 would saturate without them."""

    def rescale(weights):
        for name, weight in weights.items():
            yield name, weight * (2**12 if "v_proj" in name else 2**-12 if "o_proj" in name else 1)
            if "v_proj" in name:
                for kind, scales in {"q": [1.0] * 4, "k": [0.1, 3.0], "v": [100.0, 300.0]}.items():
                    scale = torch.tensor(scales).view(-1, 1, 1)
                    yield name.replace("v_proj.weight", f"{kind}_scale"), scale

    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}
    method = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    edit(folder, {"quantization_config": method | {"kv_cache_scheme": scheme}}, rescale)


def turn_into_k3(model, folder):
    """transformers lacks Kimi K3, whose output gate has full rank and whose decay is bounded."""

    def join_gates(weights):
        for name in [name for name in weights if "g_a_proj" in name]:
            product = weights.pop(name.replace("g_a_", "g_b_")) @ weights.pop(name)
            weights[name.replace("g_a_", "g_")] = product
        return weights

    def bounded(gate, inputs, softplus_decay):
        raw = (gate.f_b_proj(gate.f_a_proj(inputs[0])) + gate.dt_bias).view_as(softplus_decay)
        return LOWER_BOUND * torch.sigmoid(gate.A_log.exp().view(-1, 1) * raw)

    changes = {"use_full_rank_gate": True, "gate_lower_bound": LOWER_BOUND}
    edit(folder, {"linear_attn_config": model.config.linear_attn_config | changes}, join_gates)
    for layer in model.model.layers:
        layer.self_attn.forget_gate.register_forward_hook(bounded)


def edit(folder, changes, change_weights=None):
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    if change_weights:
        changed = dict(change_weights(safetensors.torch.load(weights.read_bytes())))
        safetensors.torch.save_file(changed, weights)


def as_minimax_names_them(weights):
    for name, weight in weights.items():
        if "gate_up_proj" in name:
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                yield name.replace("gate_up", part), half.clone()
        else:
            yield name.replace("indexer.", "index_"), weight
