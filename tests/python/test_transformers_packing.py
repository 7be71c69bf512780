"""Each document of a packed batch, against the stock model on that document alone."""

import pytest

from torch_support import torch
from transformers_support import (
    GROUPED,
    HYBRID,
    INDEXED,
    LINEAR,
    SIZES,
    WINDOW,
    Routed,
    assert_close,
    assert_same_output,
    batch,
    config_of,
    linear_pair,
    packed,
    pair,
    seeded_inference,  # noqa: F401
    transformers,
    with_long_memory,
)

pytestmark = pytest.mark.filterwarnings(  # their new names are too new for 5.17
    "ignore:`past_key_values`", "ignore:`gradient_checkpointing_enable`"
)

LENGTHS = (9, 1, 2, 11)  # two are shorter than a short convolution
MAMBA = GROUPED | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
SOFTMAX = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gpt2": SIZES | {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},  # learned positions
    "gpt_oss": GROUPED
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED
    | {"attention_chunk_size": WINDOW, "num_local_experts": 1, "intermediate_size_mlp": 32},
}
RECURRENT = {
    "bamba": MAMBA | {"attn_layer_indices": [1], "mamba_chunk_size": 8},
    "jamba": GROUPED  # its blocks pass no keywords to their mixers
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    | {"use_mamba_kernels": False},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "minimax": GROUPED | HYBRID | {"num_local_experts": 2},
    "recurrent_gemma": GROUPED | {"num_hidden_layers": 3, "lru_width": 64},
}
MODELS = SOFTMAX | RECURRENT | LINEAR
COLLATORS = {
    "position_ids": {},
    "offsets": {"return_flash_attn_kwargs": True},
    "everything": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def texts():
    return [torch.randint(1, 64, (length,)) for length in LENGTHS]


def models(kind, **changes):
    return tuple(map(with_long_memory, pair(kind, MODELS[kind] | changes)))


def collated(texts, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    inputs = collate([{"input_ids": text.tolist()} for text in texts])
    del inputs["labels"]
    return inputs


def alone(model, texts):
    return torch.cat([model(text[None], use_cache=False)[0] for text in texts], 1)


@pytest.mark.parametrize("kind", MODELS)
def test_the_flattening_collator(kind, texts):
    ours, stock = models(kind)
    expected = alone(stock, texts)
    for options in COLLATORS.values():
        for use_cache in (False, True):
            inputs = collated(texts, **options) | {"use_cache": use_cache}
            assert_close(ours(**inputs).logits, expected)
            if kind in LINEAR:
                assert_close(Routed(ours)(**inputs).logits, expected)
    assert_close(alone(ours, texts), expected)  # nothing is left over


@pytest.mark.parametrize("sign", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_a_collator_that_gives_no_position_ids(sign, texts):
    ours, stock = models("qwen3_next")
    inputs = collated(texts, return_position_ids=False, **{sign: True})
    assert_close(ours(**inputs).logits, alone(stock, texts))


def test_an_encoder(texts):
    sizes = SIZES | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}
    ours, stock = pair("modernbert", sizes, transformers.AutoModel)
    assert_close(ours(**collated(texts))[0], alone(stock, texts))


def test_a_forward_that_is_called_directly_or_was_bound_earlier(texts):
    ours, stock = pair("llama", GROUPED, transformers.AutoModel)
    expected = alone(stock, texts)
    assert_close(ours.forward(**collated(texts))[0], expected)
    stock.forward = type(stock).forward.__wrapped__.__get__(stock)  # as accelerate's hooks do
    stock.set_attn_implementation("foveal")
    assert_close(stock(**collated(texts))[0], expected)


def test_a_model_that_passes_no_keywords_to_its_attention(texts):
    if not hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("this Falcon has attention code of its own")
    ours, stock = pair("falcon", SIZES)
    assert_close(ours(**collated(texts)).logits, alone(stock, texts))


def test_cross_attention_sees_the_whole_encoder(texts):
    ours, stock = models("gpt2", add_cross_attention=True)
    encoded = {"encoder_hidden_states": torch.randn(1, sum(LENGTHS), 64)}
    expected = torch.cat([stock(text[None], **encoded).logits for text in texts], 1)
    for options in COLLATORS.values():
        assert_close(ours(**collated(texts, **options), **encoded).logits, expected)


@pytest.mark.parametrize("kind", ["mistral", "llama4_text", "kimi_linear"])
def test_several_rows_with_padding(kind, texts):
    ours, stock = models(kind)
    rows, padding = (texts, texts[::-1]), torch.zeros(3, dtype=torch.long)
    first, second = (collated(row) for row in rows)
    first["attention_mask"] = second["attention_mask"] = torch.ones_like(first["input_ids"])
    inputs = {
        name: torch.stack(
            [torch.cat([first[name][0], padding]), torch.cat([padding, second[name][0]])]
        )
        for name in first
    }
    got = (Routed(ours) if kind in LINEAR else ours)(**inputs).logits
    assert_close(got[inputs["attention_mask"].bool()], alone(stock, [*rows[0], *rows[1]])[0])


def test_the_callers_own_mask_does_not_stop_recurrent_layers_from_restarting(texts):
    ours, stock = models("qwen3_next")
    visible = torch.block_diag(*(torch.ones(n, n).tril() for n in LENGTHS)).bool()
    got = ours(**collated(texts), attention_mask=visible[None, None]).logits
    assert_close(got, alone(stock, texts))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear"])
def test_a_routed_model_with_stock_softmax_layers(kind, attention, texts):
    _, stock = models(kind)
    stock.set_attn_implementation(attention)
    for options in COLLATORS.values():
        assert_close(Routed(stock)(**collated(texts, **options)).logits, alone(stock, texts))


@pytest.mark.parametrize("kind", INDEXED)
def test_a_routed_model_with_an_indexer(kind, texts):
    if not hasattr(transformers.masking_utils, "create_compression_mask"):
        pytest.skip("these indexers know of no packing")
    sizes = INDEXED[kind] | {"layer_types": ["linear_attention", "indexed_attention"]}
    model = with_long_memory(transformers.AutoModel.from_config(config_of(kind, sizes)).eval())
    assert_close(Routed(model)(**collated(texts))[0], alone(model, texts))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_next", "jamba"])
def test_training(kind, checkpointing, texts):
    ours, stock = (model.train() for model in models(kind))
    if checkpointing:
        ours.gradient_checkpointing_enable()
    with torch.enable_grad():
        logits = ours(**collated(texts)).logits
        ours(**batch("none"))  # a replay must not take this call's sequences for its own
        logits.logsumexp(-1).sum().backward()
        alone(stock, texts).logsumexp(-1).sum().backward()
    got, expected = (
        torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
        for model in (ours, stock)
    )
    assert_close(got, expected, tolerance=1e-4)


def new_cache(model, static):
    if static:
        return transformers.StaticCache(model.config, max_cache_len=30)
    return transformers.DynamicCache(config=model.config)


def in_pieces(model, inputs, cache, ends):
    pieces = [
        model(**{name: each[:, start:end] for name, each in inputs.items()}, past_key_values=cache)
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat([piece.logits for piece in pieces], 1)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_further_steps_continue_the_last_document(kind, static, texts):
    ours, stock = models(kind)
    expected = alone(stock, texts)
    for ends in ([14, 15, 16, 23], [4, 10, 11, 12, 13, 23], [9, 14, 23]):
        cache = new_cache(ours, static)
        assert_close(in_pieces(ours, collated(texts), cache, ends), expected)
    if static:
        cache.reset()
        whole = [torch.cat(texts)]
        assert_close(in_pieces(ours, collated(whole), cache, [1, 20, 23]), alone(stock, whole))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_continues_the_last_document(cache, texts):
    ours, stock = models("llama")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = ours.generate(**collated(texts), cache_implementation=cache, **options)
    expected = stock.generate(texts[-1][None], **options)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


class Reads(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        self.count += name in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_decode_step_reads_nothing_back(is_packed, static, texts):
    ours, _ = models("llama")
    inputs, cache = collated(texts if is_packed else texts[-1:]), new_cache(ours, static)
    with Reads() as prompt:
        ours(**inputs, past_key_values=cache)
    with Reads() as step:
        ours(texts[1][None], position_ids=torch.tensor([[LENGTHS[-1]]]), past_key_values=cache)
    assert prompt.count > 0
    assert step.count == 0


@pytest.mark.parametrize(
    ("kind", "fullgraph"), [("llama", True), ("llama", False), ("qwen3_next", False)]
)
def test_compiled(kind, fullgraph, texts):
    torch.compiler.reset()
    ours, stock = models(kind)
    compiled = torch.compile(ours, backend="eager", fullgraph=fullgraph)
    for each in (texts, texts[::-1], [torch.cat(texts)]):
        assert_close(compiled(**collated(each)).logits, alone(stock, each))


def test_a_graph_with_an_attention_mask_refuses_a_packed_batch(texts):
    torch.compiler.reset()
    ours, stock = models("llama", num_hidden_layers=1)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    whole, mask = [torch.cat(texts)], torch.ones(1, sum(LENGTHS))
    assert_close(compiled(**collated(whole), attention_mask=mask).logits, alone(stock, whole))
    with pytest.raises(RuntimeError, match=r"packed batch .* attention_mask"):
        compiled(**collated(texts), attention_mask=mask)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["mistral", "kimi_linear", "olmo_hybrid"])
def test_bfloat16(kind, device, texts):
    ours, stock = models(kind, initializer_range=0.05)
    ours.to(device, torch.bfloat16)
    call = Routed(ours) if kind in LINEAR else ours
    got = call(**{name: each.to(device) for name, each in collated(texts).items()}).logits
    assert_close(got.float().cpu(), alone(stock, texts), tolerance=5e-2)


@pytest.mark.parametrize(
    "positions",
    [
        [0, 1, 2, 2, 2, 2, 3, 4],  # an image's tokens share one
        [0, 0, 0, 1, 2, 2, 2, 3],
        [0, 1, 2, 20, 21, 22, 40, 41],
        [0, 1, 2, 3, 4, 3, 4, 5],  # two endings of one prefix
    ],
)
def test_ids_that_repeat_or_skip_describe_one_sequence(positions):
    tokens = torch.randint(1, 64, (1, 8))
    assert_same_output(models("llama"), input_ids=tokens, position_ids=torch.tensor([positions]))


def test_ids_of_time_height_and_width_describe_one_sequence():
    ours, stock = linear_pair("qwen3_5_text")
    grid = torch.stack([torch.zeros(12).long(), torch.arange(12) // 3, torch.arange(12) % 3])
    tokens = torch.randint(1, 64, (1, 12))
    assert_same_output((Routed(ours), stock), input_ids=tokens, position_ids=grid[:, None])


def test_an_encoders_sentence_pair_with_a_mask_is_one_sequence():
    inputs = batch("right") | {"position_ids": packed([5, 18])[None]}
    assert_same_output(pair("bert", SIZES, transformers.AutoModel), **inputs)


def test_a_recurrent_layer_refuses_to_go_on_from_a_packed_batch_or_into_one(texts):
    ours, _ = models("qwen3_next")
    for ends in ([22, 23], [4, 23]):
        with pytest.raises(NotImplementedError, match=r"packed batch .* Qwen3NextGatedDeltaNet"):
            in_pieces(ours, collated(texts), new_cache(ours, False), ends)


def test_a_model_that_takes_no_position_ids_refuses_a_packed_batch(texts):
    ours, _ = pair("bart", SIZES | {"decoder_layers": 1, "decoder_attention_heads": 4})
    with pytest.raises(NotImplementedError, match="BartDecoder, which takes no position_ids"):
        ours(**collated(texts))
