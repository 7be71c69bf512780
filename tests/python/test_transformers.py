"""Small random models of several classes, through foveal and through eager attention."""

import importlib

import pytest

import foveal
from torch_support import torch
from transformers_support import (
    GROUPED,
    SIZES,
    TOKENS,
    WINDOW,
    assert_close,
    assert_same_generation,
    assert_same_output,
    batch,
    integration,
    packed,
    pair,
    seeded_inference,  # noqa: F401
    transformers,
)

masking_utils = transformers.masking_utils
attention_forward = integration.attention_forward

DECODERS = {
    "llama": GROUPED,
    "gpt2": SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": GROUPED  # sinks
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED  # chunks, which have no form but a full mask
    | {"attention_chunk_size": WINDOW, "num_local_experts": 1, "intermediate_size_mlp": 32},
}
BANDED_DECODERS = [name for name in DECODERS if name != "llama4_text"]
ENCODERS = {
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call that reaches foveal."""
    seen = []
    attention = foveal.attention

    def recording(*tensors, **keywords):
        seen.append(keywords)
        return attention(*tensors, **keywords)

    monkeypatch.setattr(foveal, "attention", recording)
    return seen


def decoder(kind):
    return pair(kind, DECODERS[kind])


def assert_no_full_mask(calls):
    assert calls
    assert all(call.get("mask") is None or call["mask"].shape[1:3] == (1, 1) for call in calls)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_decoder(kind, padding, calls):
    assert_same_output(decoder(kind), **batch(padding))
    assert len(calls) == SIZES["num_hidden_layers"]
    if kind in BANDED_DECODERS:
        assert_no_full_mask(calls)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_encoder(kind, padding, calls):
    assert_same_output(pair(kind, ENCODERS[kind], transformers.AutoModel), **batch(padding))
    assert_no_full_mask(calls)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_decoder_made_bidirectional(kind):
    assert_same_output(pair(kind, DECODERS[kind] | {"is_causal": False}), **batch("right"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", BANDED_DECODERS)
def test_generation(kind, cache, calls):
    assert_same_generation(decoder(kind), **batch("left"), cache_implementation=cache)
    assert_no_full_mask(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("t5", {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2}),  # a position bias
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "forced_eos_token_id": None}),
    ],
)
def test_encoder_decoder_generation(kind, sizes, cache, calls):
    sizes = SIZES | sizes | {"decoder_start_token_id": 1}
    models = pair(kind, sizes, transformers.AutoModelForSeq2SeqLM)
    assert_same_generation(models, **batch("right"), cache_implementation=cache)
    assert calls


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # its new name is too new for 5.17
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", DECODERS)
def test_prefill_in_pieces(kind, static, padding):
    """The pieces start below a sliding window's width, cross it, and go on past it."""
    ours, stock = decoder(kind)
    inputs = batch(padding)
    keep = inputs.get("attention_mask")
    if static:
        cache = transformers.StaticCache(ours.config, max_cache_len=TOKENS + 9)
    else:
        cache = transformers.DynamicCache(config=ours.config)
    pieces = [
        ours(
            inputs["input_ids"][:, start:end],
            attention_mask=None if keep is None else keep[:, :end],
            past_key_values=cache,
        ).logits
        for start, end in [(0, 2), (2, 3), (3, 5), (5, 16), (16, 17), (17, TOKENS)]
    ]
    assert_close(torch.cat(pieces, 1), stock(**inputs).logits, keep)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_packed_by_position_ids(kind, calls):
    positions = torch.stack([packed([9, 1, 13]), packed([TOKENS]), packed([2, 21])])
    assert_same_output(decoder(kind), **batch("none"), position_ids=positions, use_cache=False)
    assert [call["cu_seqlens_q"].tolist() for call in calls] == [[0, 9, 10, 23, 46, 48, 69]] * 2


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_callers_mask_replaces_the_models_pattern(kind, additive):
    ours, stock = decoder(kind)
    visible = (torch.rand(3, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    bias = torch.where(visible, additive * torch.randn(visible.shape), torch.finfo().min)
    inputs = batch("none")
    got = ours(**inputs, attention_mask=bias if additive else visible).logits
    assert_close(got, stock(**inputs, attention_mask=bias).logits)


OVERLAYS = {
    "prefix": {"or_mask_function": lambda batch, head, q, kv: kv < 7},
    "stride": {"and_mask_function": lambda batch, head, q, kv: (q - kv) % 3 == 0},
    "two windows": {"and_mask_function": masking_utils.sliding_window_overlay(3)},
    "blocks": {"block_sequence_ids": (torch.arange(TOKENS) // 5 - 1).expand(3, -1)},
    "interleaved sequences": {
        "and_mask_function": masking_utils.packed_sequence_mask_function(
            (torch.arange(TOKENS) % 2).expand(3, -1)
        )
    },
}


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_mask_function_overlay(overlay, padding):
    inputs = batch(padding)
    keep = inputs.get("attention_mask")
    logits = []
    for model in decoder("mistral"):
        mask = masking_utils.create_sliding_window_causal_mask(
            model.config, torch.empty(3, TOKENS, 0), keep, None, **OVERLAYS[overlay]
        )
        logits.append(model(inputs["input_ids"], attention_mask=mask).logits)
    assert_close(*logits, keep)


def test_vision_model_without_a_mask(calls):
    models = pair("vit", SIZES | {"image_size": 16, "patch_size": 4}, transformers.AutoModel)
    assert_same_output(models, pixel_values=torch.randn(2, 3, 16, 16))
    assert calls


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_layers_flags_count(causal):
    layer = torch.nn.Module()
    layer.is_causal = causal
    q, k, v = torch.randn(3, 1, 2, TOKENS, 16)
    distance = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    visible = (distance.abs() < WINDOW) & (distance >= 0 if causal else True)
    weights = (q.double() @ k.double().mT / 4).masked_fill(~visible, -torch.inf).softmax(-1)
    got, _ = attention_forward(layer, q, k, v, None, sliding_window=WINDOW)
    assert_close(got, (weights @ v.double()).transpose(1, 2))


def test_a_layer_that_names_a_window_but_sees_every_key():
    text = GROUPED | {"sliding_window": WINDOW, "global_head_dim": 16}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    text |= {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16}
    sizes = {"text_config": text, "vision_config": GROUPED | {"model_type": "gemma4_vision"}}
    models = pair("diffusion_gemma", sizes | {"canvas_length": TOKENS}, transformers.AutoModel)
    tokens = batch("none")["input_ids"]
    assert_same_output(models, input_ids=tokens[:, :5], decoder_input_ids=tokens)


def vision_language_pair(kind, text, vision, **sizes):
    sizes |= {
        "text_config": GROUPED | {"model_type": text},
        "vision_config": SIZES | {"model_type": vision, "image_size": 8, "patch_size": 4},
        "image_token_index": 63,
    }
    return pair(kind, sizes, transformers.AutoModelForImageTextToText)


def texts_with_images(count):
    tokens = torch.randint(1, 63, (count, TOKENS))
    tokens[:, 2:6] = 63
    return tokens, torch.randn(count, 3, 8, 8)


def test_a_prepared_mask_passed_to_an_inner_model_without_a_cache():
    models = vision_language_pair("paligemma", "gemma", "siglip_vision_model", projection_dim=64)
    tokens, images = texts_with_images(2)
    suffix = (torch.arange(TOKENS) > 9).long().expand(2, -1)
    assert_same_output(
        models, input_ids=tokens, pixel_values=images, token_type_ids=suffix, use_cache=False
    )


def test_the_texts_packing_does_not_apply_to_images():
    ours, stock = vision_language_pair("llava", "llama", "clip_vision_model")
    tokens, images = texts_with_images(2)
    offsets = torch.tensor([0, TOKENS, 2 * TOKENS])
    got = ours(
        input_ids=tokens.view(1, -1),
        pixel_values=images,
        position_ids=packed([TOKENS, TOKENS])[None],
        cu_seq_lens_q=offsets,
        cu_seq_lens_k=offsets,
    )
    assert_close(got.logits[0], stock(input_ids=tokens, pixel_values=images).logits.flatten(0, 1))


def test_a_padding_mask_made_for_other_queries_and_a_false_causal_flag():
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    sizes = SIZES | {"text_config": SIZES, "vision_config": vision}
    models = pair("bridgetower", sizes, transformers.AutoModel)
    inputs = batch("right") | {"pixel_values": torch.randn(3, 3, 8, 8)}
    assert_close(*(model(**inputs).image_features for model in models))


def test_a_models_request_for_repeatable_gradients_is_passed_on(calls):
    sizes = ENCODERS["modernbert"] | {"deterministic_flash_attn": True}
    ours, _ = pair("modernbert", sizes, transformers.AutoModel)
    ours(**batch("none"))
    assert [call["deterministic"] for call in calls] == [True, True]


def test_states_whose_channels_are_strided():
    states = torch.randn(3, 1, 2, 16, TOKENS).mT
    q, k, v = states.double()
    got, _ = attention_forward(torch.nn.Module(), *states, None)
    assert_close(got, ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_autocast(layout, device):
    ours, stock = pair("mistral", DECODERS["mistral"] | {"initializer_range": 0.05})
    inputs = batch("left")
    if layout == "packed":
        inputs = batch("none") | {"position_ids": packed([9, 1, 13])[None]}
    expected = stock(**inputs, use_cache=False).logits
    on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
    ours.to(device)
    with torch.autocast(device, torch.bfloat16):
        got = ours(**on_device, use_cache=False).logits.cpu()
    assert_close(got, expected, inputs.get("attention_mask"), tolerance=2e-2)


def gradients_of(model, inputs, device="cpu"):
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    keep = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    with torch.enable_grad():
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model.to(device).train()(**inputs, use_cache=False).logits
        logits[keep].float().logsumexp(-1).mean().backward()
    return {n: p.grad.cpu() for n, p in model.named_parameters() if "self_attn" in n}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # 5.17 has no other name
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", "left"), ("mistral", "packed"), ("gemma2", "right"), ("gpt_oss", "none")],
)
def test_training(kind, layout, device):
    on_gpu = device == "cuda"
    sizes = {"initializer_range": 0.05, "experts_implementation": "eager"} if on_gpu else {}
    ours, stock = pair(kind, DECODERS[kind] | sizes)
    inputs = batch("none" if layout == "packed" else layout)
    if layout == "packed":
        inputs["position_ids"] = packed([9, 1, 13])[None]
        ours.gradient_checkpointing_enable()
    got, expected = gradients_of(ours, inputs, device), gradients_of(stock, inputs)
    for name in expected:
        if name.endswith(("proj.weight", "sinks")):
            assert_close(got[name], expected[name], tolerance=6e-2 if on_gpu else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generation_on_the_gpu(kind, static):
    """Rounding may change a token, so the stock model reads what ours has written."""
    ours, stock = pair(kind, DECODERS[kind] | {"initializer_range": 0.05})
    inputs = batch("left")
    written = ours.to("cuda", torch.bfloat16).generate(
        **{name: tensor.cuda() for name, tensor in inputs.items()},
        max_new_tokens=4,
        cache_implementation="static" if static else "dynamic",
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    keep = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    positions = (keep.cumsum(-1) - 1).clamp(min=0)
    expected = stock(written.sequences[:, :-1].cpu(), attention_mask=keep, position_ids=positions)
    assert_close(torch.stack(written.logits, 1).cpu(), expected.logits[:, -4:], tolerance=3e-2)


def test_compiled_generation():
    """`generate` compiles the model by itself when it has a static cache on a GPU."""
    ours, stock = pair("llama", GROUPED | {"num_hidden_layers": 1})
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    assert_same_generation((ours, stock), 3, **batch("left"), cache_implementation="static")


@pytest.mark.parametrize(
    "keywords",
    [
        {"block_indices": torch.zeros(3, 1, TOKENS, 1)},
        {"indices": torch.zeros(3, TOKENS, 1)},
        {"output_attentions": True},
        {"cu_seq_lens_q": torch.tensor([0, 69]), "cu_seq_lens_k": torch.tensor([0, 69])},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_refused_keywords(keywords):
    ours, _ = decoder("llama")
    with pytest.raises(NotImplementedError, match=next(iter(keywords))):
        ours(**batch("left"), **keywords)


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo", "roformer", "xlm", "deepseek_v4"])
def test_a_model_that_would_not_call_foveal_is_refused_as_it_loads(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(NotImplementedError, match=r"Model .* cannot serve"):
        transformers.AutoModel.from_config(config, attn_implementation="foveal")


@pytest.mark.parametrize("kind", ["git", "sam"])
def test_a_part_that_looks_its_class_up_by_our_name_is_refused_as_it_loads(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(NotImplementedError, match="code of its own"):
        transformers.AutoModel.from_config(config, attn_implementation="foveal")


@pytest.mark.parametrize(("kind", "sizes"), [("gptj", {"rotary_dim": 8}), ("falcon", {})])
def test_a_model_that_came_late_to_the_interface_is_served_or_refused(kind, sizes, calls):
    modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    if hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        assert_same_output(pair(kind, SIZES | sizes), **batch("left"))
        assert calls
    else:
        with pytest.raises(NotImplementedError, match="attention code of its own"):
            pair(kind, SIZES | sizes)


@pytest.mark.parametrize("kind", ["mpt", "doge"])
def test_a_model_that_computes_with_its_mask_is_refused(kind):
    ours, _ = pair(kind, SIZES)
    with pytest.raises((NotImplementedError, AttributeError), match="mask itself"):
        ours(**batch("left"))


def test_a_mask_made_for_other_lengths_is_refused():
    ours, _ = decoder("llama")
    mask = masking_utils.create_causal_mask(ours.config, torch.empty(3, 5, 0), None, None)
    with pytest.raises(ValueError, match="made for 5 queries"):
        ours(**batch("none"), attention_mask=mask)
