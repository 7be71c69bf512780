"""Routed hybrids in training and under torch.compile, against the stock models."""

import pytest

from torch_support import torch
from transformers_support import (
    LINEAR,
    Routed,
    assert_close,
    assert_same_generation,
    batch,
    integration,
    linear_pair,
    packed,
    transformers,
)

pytestmark = pytest.mark.filterwarnings(  # their new names are too new for 5.17
    "ignore:`past_key_values`", "ignore:`gradient_checkpointing_enable`"
)

LENGTHS = (9, 1, 2, 11)  # two are shorter than the convolution


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr("foveal.integrations._transformers_delta._compiled", set())


def training_pair(kind, **changes):
    return tuple(model.train() for model in linear_pair(kind, **changes))


def gradients(model, logits):
    loss = (logits.float().logsumexp(-1) - logits[..., 1]).sum()
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return {name: each.float().cpu() for name, each in zip(names, found, strict=True)}


def alone(stock, tokens, lengths):
    pieces = tokens.view(1, -1).split(lengths, 1)
    return torch.cat([stock(piece, use_cache=False).logits for piece in pieces], 1)


def assert_same_step(ours, got, stock, expected, tolerance=1e-3):
    """Each parameter is judged alone, so that the gate's small gradients count."""
    assert_close(got.float().cpu().view_as(expected), expected, tolerance=tolerance)
    found = gradients(ours, got)
    for name, wanted in gradients(stock, expected).items():
        assert (found[name] - wanted).norm() <= tolerance * wanted.norm(), name


@pytest.mark.parametrize("kind", LINEAR)
def test_gradients_with_padding(kind):
    ours, stock = training_pair(kind)
    inputs = batch("right")
    real = inputs["attention_mask"].bool()
    with integration.route_delta_rule():
        got = ours(**inputs).logits[real]
    assert_same_step(ours, got, stock, stock(**inputs).logits[real])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", LINEAR)
def test_gradients_of_a_packed_batch(kind, checkpointing):
    ours, stock = training_pair(kind)
    tokens = batch("none")["input_ids"][:1]
    expected = alone(stock, tokens, LENGTHS)
    if checkpointing:
        ours.gradient_checkpointing_enable()
    with integration.route_delta_rule() as route:
        got = ours(tokens, position_ids=packed(LENGTHS)[None]).logits
        assert route.calls == 1
        assert_same_step(ours, got, stock, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_the_convolution_is_foveals_in_a_prompt_and_in_a_step(activation, monkeypatch):
    ours, stock = linear_pair("qwen3_5_text", hidden_act=activation)
    tokens = batch("none")["input_ids"]
    expected = stock(tokens).logits
    monkeypatch.delattr(torch.nn.functional, "conv1d")
    with integration.route_delta_rule():
        for grad_mode in (torch.no_grad, torch.enable_grad):
            cache = transformers.DynamicCache(config=ours.config)
            with grad_mode():
                steps = [
                    ours(x, past_key_values=cache).logits for x in tokens.split([2, 1, 19, 1], 1)
                ]
            assert_close(torch.cat(steps, 1), expected)


@torch.no_grad()
def test_the_offsets_of_one_document_leave_the_convolution_its_cache():
    ours, stock = linear_pair("qwen3_5_text")
    tokens, offsets = torch.tensor([[5, 9]]), torch.tensor([0, 2])
    with integration.route_delta_rule():
        got = ours(tokens, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=True)
    assert_close(got.logits, stock(tokens).logits)


def test_a_convolution_that_is_too_wide_keeps_documents_apart_too():
    ours, stock = training_pair("qwen3_5_text", linear_conv_kernel_dim=5)
    tokens = batch("none")["input_ids"][:1]
    expected = alone(stock, tokens, LENGTHS)
    with integration.route_delta_rule():
        got = ours(tokens, position_ids=packed(LENGTHS)[None]).logits
    assert_same_step(ours, got, stock, expected)


def compiled(model, backend="eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize("kind", LINEAR)
def test_one_graph_trains_on_any_packing(kind):
    ours, stock = training_pair(kind, experts_implementation="batched_mm")
    graph, tokens = compiled(ours), batch("none")["input_ids"][:2]
    for number, rows in enumerate([(LENGTHS, LENGTHS[::-1]), ((23,), (20, 3))]):
        expected = alone(stock, tokens, [*rows[0], *rows[1]])
        positions = torch.stack([packed(row) for row in rows])
        stance = "fail_on_recompile" if number else "default"
        with integration.route_delta_rule(), torch.compiler.set_stance(stance):
            got = graph(tokens, position_ids=positions, use_cache=False).logits
        assert_same_step(ours, got, stock, expected)


@pytest.mark.parametrize("given", ["tokens", "mask", "offsets", "checkpoints"])
def test_other_calls_compile_whole(given, monkeypatch):
    ours, stock = training_pair("qwen3_5_text")
    tokens, lengths = batch("none")["input_ids"][:1], [23]
    inputs = {"use_cache": False}
    if given == "mask":
        inputs = {"attention_mask": torch.ones_like(tokens)}
    elif given != "tokens":
        collate = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=given == "offsets"
        )
        lengths = LENGTHS
        inputs = collate([{"input_ids": each.tolist()} for each in tokens[0].split(lengths)])
        del inputs["input_ids"], inputs["labels"]
    if given == "checkpoints":
        ours.gradient_checkpointing_enable()
        inputs["use_cache"] = False
        # The stock layers need this too, if the kernels package is installed.
        flag = "skip_fwd_side_effects_in_bwd_under_checkpoint"
        monkeypatch.setattr(torch._dynamo.config, flag, True)
    expected = alone(stock, tokens, lengths)
    with integration.route_delta_rule():
        got = compiled(ours, "aot_eager")(tokens, **inputs).logits
        assert_same_step(ours, got, stock, expected)


def test_a_graph_cuts_where_ids_skip_as_the_stock_model_does():
    ours, stock = linear_pair("olmo_hybrid")
    positions = torch.tensor([[0, 1, 2, 20, 21, 22]])
    inputs = {"input_ids": positions + 1, "position_ids": positions, "use_cache": False}
    with integration.route_delta_rule():
        got = compiled(ours)(**inputs).logits
    assert_close(got, stock(**inputs).logits)


@torch.no_grad()
def test_a_graph_leaves_a_cache_that_goes_on_unless_it_was_packed():
    ours, stock = linear_pair("kimi_linear")
    graph, tokens = compiled(ours), batch("none")["input_ids"][:1, :4]
    expected = stock(tokens).logits

    def go_on(lengths):
        with integration.route_delta_rule():
            first = graph(tokens[:, :3], position_ids=packed(lengths)[None], use_cache=True)
            last = ours(tokens[:, 3:], past_key_values=first.past_key_values)
        return torch.cat([first.logits, last.logits], 1)

    assert_close(go_on([3]), expected)
    with pytest.raises(RuntimeError, match=r"packed batch .* cache of KimiLinear"):
        go_on([2, 1])


@torch.no_grad()
def test_compiled_generation():
    ours, stock = linear_pair("qwen3_5_text")
    ours.forward = compiled(ours.forward)

    assert_same_generation((Routed(ours), stock), 3, **batch("left"), cache_implementation="static")


def test_blocks_that_are_compiled_alone_count_as_served():
    inputs = batch("none") | {"use_cache": False}
    for _ in range(2):  # the second model reuses the graph
        ours, stock = linear_pair("qwen3_5_text")
        ours.model.layers[0].compile(fullgraph=True, backend="eager")
        with integration.route_delta_rule():
            got = ours(**inputs).logits
        assert_close(got, stock(**inputs).logits)


@pytest.mark.parametrize(
    ("device", "is_compiled"),
    [
        ("cpu", False),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True)),
    ],
)
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear"])
def test_mixed_precision(kind, is_compiled, device):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes = {"linear_head_dim": 64} if kind == "kimi_linear" else sizes
    ours, stock = training_pair(kind, initializer_range=0.05, **sizes)
    lengths = (90, 1, 2, 70)
    tokens = torch.randint(1, 64, (1, sum(lengths)))
    expected = alone(stock, tokens, lengths)
    ours.to(device)
    call = compiled(ours, "aot_eager") if is_compiled else ours
    with integration.route_delta_rule(), torch.autocast(device, torch.bfloat16):
        got = call(
            tokens.to(device), position_ids=packed(lengths)[None].to(device), use_cache=False
        )
    assert_same_step(ours, got.logits, stock, expected, tolerance=0.1)
