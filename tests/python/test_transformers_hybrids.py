"""The models with linear attention, and MiniMax-M3's chosen blocks, against the stock code."""

import importlib
import sys
import types
from pathlib import Path

import pytest

from torch_support import torch
from transformers_support import (
    GROUPED,
    INDEXED,
    LINEAR,
    TOKENS,
    Routed,
    assert_close,
    assert_same_generation,
    assert_same_output,
    batch,
    config_of,
    integration,
    linear_pair,
    pair,
    seeded_inference,  # noqa: F401
    transformers,
    with_long_memory,
)

MINIMAX = GROUPED | {
    "sparse_attention_config": {"sparse_attention_freq": [1, 0]},
    "mlp_layer_types": ["dense"] * 2,
    "dense_intermediate_size": 32,
    "rotary_dim": 8,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_block_size": 4,
    "index_topk_blocks": 2,
}


@pytest.mark.parametrize("kind", LINEAR)
def test_linear_attention(kind):
    ours, stock = linear_pair(kind)
    inputs = batch("right")
    assert_same_output((Routed(ours), stock), **inputs)
    assert not torch.equal(Routed(stock)(**inputs).logits, stock(**inputs).logits)
    assert_same_generation((Routed(ours), stock), 4, **batch("left"))


@pytest.mark.parametrize("kind", INDEXED)
def test_linear_attention_beside_stock_softmax_layers(kind):
    config = config_of(kind, INDEXED[kind] | {"layer_types": ["linear_attention"] * 2})
    model = with_long_memory(transformers.AutoModel.from_config(config).eval())
    inputs = batch("right") | {"use_cache": False}
    with integration.route_delta_rule() as route:
        got = model(**inputs)[0]
    assert route.calls == 2
    assert_close(got, model(**inputs)[0], inputs["attention_mask"])


def model_from_a_copy(monkeypatch, edit=lambda source: source):
    """Qwen3-Next's code under another name, imported only now."""
    original = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    module = types.ModuleType("a_users_model")
    module.__package__, module.__file__ = original.__package__, original.__file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(
        "transformers.utils.auto_docstring", lambda *own, **_: next(iter(own), unchanged)
    )
    exec(edit(Path(original.__file__).read_text()), vars(module))
    return with_long_memory(module.Qwen3NextModel(config_of("qwen3_next", LINEAR["qwen3_next"])))


def unchanged(each):
    return each


@pytest.mark.filterwarnings("ignore:__package__")
def test_a_model_from_elsewhere_is_routed_by_what_it_calls(monkeypatch):
    inputs = batch("none")
    with integration.route_delta_rule() as route:
        model = model_from_a_copy(monkeypatch).eval()
        got = model(**inputs)[0]
    assert route.calls == 1
    assert_close(got, model(**inputs)[0])


@pytest.mark.filterwarnings("ignore:__package__")
def test_a_rule_that_cannot_be_routed_is_refused_by_name(monkeypatch):
    model = model_from_a_copy(
        monkeypatch, lambda source: source.replace("chunk_gated_delta_rule", "chunk_delta_rule")
    )
    with pytest.raises(NotImplementedError, match="cannot serve Qwen3NextGatedDeltaNet"):
        Routed(model.eval())(**batch("none"))


@pytest.mark.filterwarnings("ignore:__package__")
def test_flas_function_is_routed_under_any_name(monkeypatch):
    def chunk_gated_delta_rule(*_args, **_kwargs):
        raise AssertionError("FLA's function was called")

    chunk_gated_delta_rule.__module__ = "fla.ops.gated_delta_rule.chunk"
    call = "= torch_chunk_gated_delta_rule("
    model = model_from_a_copy(monkeypatch, lambda source: source.replace(call, "= scan(")).eval()
    module, inputs = sys.modules["a_users_model"], batch("none")
    module.scan = module.torch_chunk_gated_delta_rule
    expected = model(**inputs)[0]
    module.scan = chunk_gated_delta_rule
    assert_close(Routed(model)(**inputs)[0], expected)


def test_a_route_that_served_no_call_says_so(monkeypatch):
    monkeypatch.setattr("foveal.integrations._transformers_delta._compiled", set())
    model, _ = pair("llama", GROUPED)
    with pytest.warns(UserWarning, match="no model called a delta rule"):
        Routed(model)(**batch("none"))


@pytest.mark.filterwarnings("ignore:no model called")
def test_the_last_route_to_end_restores_the_stock_functions():
    module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    before = dict(vars(module))
    first, second = integration.route_delta_rule(), integration.route_delta_rule()
    first.undo()
    first.undo()
    assert vars(module) != before
    second.undo()
    assert vars(module) == before


def minimax_pair(**changes):
    return pair("minimax_m3_vl_text", MINIMAX | changes)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_chosen_blocks(padding):
    assert_same_output(minimax_pair(), **batch(padding))


def test_the_choice_of_blocks_matters():
    ours, _ = minimax_pair()
    _, dense = minimax_pair(index_topk_blocks=TOKENS)
    dense.load_state_dict(ours.state_dict())
    with pytest.raises(AssertionError):
        assert_same_output((ours, dense), **batch("none"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_chosen_blocks(cache):
    # Before it had this mask, the indexer chose blocks of padding alone for a left-padded prompt.
    padding = "left" if hasattr(transformers.masking_utils, "create_compression_mask") else "none"
    assert_same_generation(minimax_pair(), 6, **batch(padding), cache_implementation=cache)


def test_an_indexer_that_takes_positions_for_slots_refuses_left_padded_generation():
    if hasattr(transformers.masking_utils, "create_compression_mask"):
        pytest.skip("this indexer counts the padding")
    with pytest.raises(NotImplementedError, match="indexer chooses wrong blocks"):
        minimax_pair()[0].generate(**batch("left"), max_new_tokens=2)


def test_chosen_blocks_refuse_a_packed_batch():
    ours, _ = minimax_pair()
    offsets = torch.tensor([0, 9, TOKENS])
    with pytest.raises(NotImplementedError, match=r"block_indices .* packing"):
        ours(batch("none")["input_ids"][:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with pytest.raises(NotImplementedError, match=r"packed batch .* block_indices"):
        ours(**batch("none"), position_ids=torch.arange(TOKENS)[None] % 9)


def logits_in_two_steps(model, inputs, device):
    """A prompt, and then one token from the cache."""
    tokens, keep = (inputs[name].to(device) for name in ("input_ids", "attention_mask"))
    cache = model(tokens[:, :-1], attention_mask=keep[:, :-1], use_cache=True)
    last = model(tokens[:, -1:], attention_mask=keep, past_key_values=cache.past_key_values)
    return torch.cat([cache.logits, last.logits], 1).float().cpu()


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # its new name is too new for 5.17
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["kimi_linear", "qwen3_next", "qwen3_5_text", "minimax"])
def test_bfloat16(kind, device):
    """Both models are in bf16, so that MiniMax-M3's indexer makes the same choice in each."""
    mild = {"initializer_range": 0.1}
    models = minimax_pair(**mild) if kind == "minimax" else linear_pair(kind, **mild)
    ours, stock = (model.to(device, torch.bfloat16) for model in models)
    inputs = batch("left")
    ours = ours if kind == "minimax" else Routed(ours)
    got, expected = (logits_in_two_steps(model, inputs, device) for model in (ours, stock))
    assert_close(got, expected, inputs["attention_mask"], tolerance=3e-2)
