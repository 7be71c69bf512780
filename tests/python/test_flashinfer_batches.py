"""The FlashInfer drop-in's decode, and its wrappers for batches."""

import itertools
import math

import pytest

import foveal
from autograd_support import plain_attention
from torch_support import (
    captured,
    coin_flips,
    gaussians,
    integers,
    on_each_device,
    parameters_of,
    relative_error,
    torch,
)

# isort: split
from foveal.compat import flashinfer

Decode = flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper
Paged = flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper
Ragged = flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper
HEADS, KV_HEADS = 4, 2
FP8 = torch.float8_e4m3fn
ROWS = {Decode: (1, 1, 1), Paged: (20, 0, 3), Ragged: (20, 0, 3)}
each_wrapper = pytest.mark.parametrize("kind", ROWS, ids=["decode", "paged", "ragged"])


def offsets_of(counts, device):
    return integers([0, *itertools.accumulate(counts)], device)


class Batch:
    """Requests as plain tensors, and as a wrapper takes them."""

    def __init__(self, kind, device, rows=None, keys=(45, 7, 16), page=16, layout="NHD", **others):
        self.kind, self.device, self.page, self.layout = kind, device, page, layout
        self.rows, self.keys = rows or ROWS[kind], keys
        self.sizes = others.get("sizes", (64, 64))
        self.types = others.get("types", (torch.half, torch.half))
        (self.q,) = gaussians(device, (sum(self.rows), HEADS, self.sizes[0]), dtype=self.types[0])
        shapes = [(sum(keys), KV_HEADS, size) for size in self.sizes]
        self.k, self.v = gaussians(device, *shapes, dtype=self.types[1], seed=1)
        self.pages = [-(-length // page) for length in keys]
        self.order = torch.randperm(100, device=device)[: sum(self.pages)].int()
        self.inputs = self.q, *self.stored(self.k, self.v)

    def stored(self, k, v):
        if self.kind is not Ragged:
            k, v = self.in_pages(k), self.in_pages(v)
        if self.layout == "HND":
            k, v = (x.transpose(-3, -2).contiguous() for x in (k, v))
        if self.kind is Ragged:
            return k, v
        return (torch.stack((k, v), 1) if k.shape == v.shape else (k, v),)

    def in_pages(self, x):
        pages = torch.full((100, self.page, *x.shape[1:]), torch.nan, device=x.device).to(x.dtype)
        for own, rows in zip(self.order.split(self.pages), x.split(self.keys), strict=True):
            for page, part in zip(own.tolist(), rows.split(self.page), strict=False):
                pages[page, : len(part)] = part
        return pages

    def indices(self):
        rows = offsets_of(self.rows, self.device)
        if self.kind is Ragged:
            return [rows, offsets_of(self.keys, self.device)]
        last = integers([(length - 1) % self.page + 1 for length in self.keys], self.device)
        lists = [offsets_of(self.pages, self.device), self.order, last]
        return lists if self.kind is Decode else [rows, *lists]

    def wrapper(self, **options):
        return self.kind(torch.empty(0, device=self.device), self.layout, **options)

    def planned(self, wrapper=None, indices=None, **options):
        wrapper = wrapper or self.wrapper()
        sizes = (HEADS, KV_HEADS, self.sizes[0], *(() if self.kind is Ragged else (self.page,)))
        options |= {"q_data_type": self.types[0], "kv_data_type": self.types[1]}
        if self.kind is Decode:
            options["q_len_per_req"] = self.rows[0]
        else:
            options["head_dim_vo"] = self.sizes[1]
        wrapper.plan(*indices or self.indices(), *sizes, **options)
        return wrapper

    def check(self, results, scales=(1, 1, 1), masks=None, left=-1, bound=3e-3, **options):
        real = [
            x.double() * scale for x, scale in zip((self.q, self.k, self.v), scales, strict=True)
        ]
        parts = real[0].split(self.rows), real[1].split(self.keys), real[2].split(self.keys)
        expected = []
        for index, (q, k, v) in enumerate(zip(*parts, strict=True)):
            visible = torch.ones(len(q), len(k), dtype=torch.bool, device=self.device)
            visible = visible if masks is None else masks[index]
            visible = visible if left < 0 else visible.triu(len(k) - len(q) - left)
            expected.append(plain_attention(q[None], k[None], v[None], visible=visible, **options))
        out, lse = (torch.cat(each, 1)[0] for each in zip(*expected, strict=True))
        assert relative_error(results[0], out) < bound
        assert relative_error(results[1], lse / math.log(2)) < bound


def test_single_decode_has_the_peers_parameters():
    assert parameters_of(flashinfer.single_decode_with_kv_cache) == (
        "q k v kv_layout='NHD' pos_encoding_mode='NONE' use_tensor_cores=False q_scale=None "
        "k_scale=None v_scale=None window_left=-1 logits_soft_cap=None sm_scale=None "
        "rope_scale=None rope_theta=None return_lse=False"
    )


@on_each_device
def test_single_decode(device):
    batch = Batch(Ragged, device, (1,), (45,), layout="HND", types=(torch.half, FP8))
    scales = {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 0.25}
    options = {"window_left": 9, "logits_soft_cap": 2.0, "return_lse": True, **scales}
    out, lse = flashinfer.single_decode_with_kv_cache(
        batch.q[0], *batch.inputs[1:], "HND", **options
    )
    assert (out.shape, lse.shape) == ((HEADS, 64), (HEADS,))
    batch.check((out[None], lse[None]), scales.values(), left=9, softcap=2.0)


@on_each_device
@each_wrapper
@pytest.mark.parametrize(
    ("page", "layout", "size"), [(16, "NHD", 64), (1, "HND", 64), (5, "NHD", 64), (6, "HND", 40)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_layouts_and_options(device, kind, page, layout, size, causal):
    rows = (3, 3, 3) if kind is Decode else None
    batch = Batch(kind, device, rows, page=page, layout=layout, sizes=(size, size))
    options = {"is_causal" if kind is Decode else "causal": causal}
    wrapper = batch.planned(window_left=11, logits_soft_cap=3.0, sm_scale=0.2, **options)
    batch.check(
        wrapper.run_return_lse(*batch.inputs), left=11, softcap=3.0, scale=0.2, causal=causal
    )


@on_each_device
@pytest.mark.parametrize("kind", [Paged, Ragged])
def test_narrow_values_and_the_forms_of_the_results(device, kind):
    batch = Batch(kind, device, sizes=(192, 128))
    wrapper = batch.planned(o_data_type="float32")
    out, lse = wrapper.run(*batch.inputs, return_lse=True)
    assert out.dtype == torch.float32
    batch.check((out, lse))
    buffers = {"out": torch.empty_like(out), "lse": lse.new_empty(HEADS, len(lse))}
    assert wrapper.run(*batch.inputs, lse_base="ln", lse_layout="HN", **buffers) is buffers["out"]
    batch.check((buffers["out"], buffers["lse"].T / math.log(2)))


@on_each_device
@each_wrapper
@pytest.mark.parametrize("stored", [torch.half, FP8])
def test_scales_of_whole_tensors(device, kind, stored):
    batch = Batch(kind, device, types=(torch.half, stored))
    scales = {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 0.25}
    batch.check(batch.planned().run_return_lse(*batch.inputs, **scales), scales.values())


@on_each_device
@each_wrapper
def test_fp8_queries_with_scales_for_each_head(device, kind):
    batch = Batch(kind, device, types=(FP8, FP8))
    scales = [torch.linspace(0.5, 1.5, count, device=device) for count in (4, 2, 2)]
    results = batch.planned(o_data_type=torch.half).run_return_lse(*batch.inputs, *scales)
    assert results[0].dtype == torch.half
    batch.check(results, [each[:, None] for each in scales], bound=3e-2)


@on_each_device
@each_wrapper
@pytest.mark.parametrize(("page", "layout"), [(16, "HND"), (5, "NHD")])
def test_scales_for_each_token(device, kind, page, layout):
    batch = Batch(kind, device, page=page, layout=layout, types=(torch.half, FP8))
    scales = [x.abs() + 0.5 for x in gaussians(device, *[(68, 2, 1)] * 2, dtype=torch.float32)]
    stored = batch.stored(*scales)
    pair = tuple(x[..., 0] for x in (stored if kind is Ragged else stored[0].unbind(1)))
    wrapper = batch.planned(use_token_head_sf=True)
    batch.check(wrapper.run_return_lse(*batch.inputs, kv_cache_sf=pair), (1, *scales))


@on_each_device
@pytest.mark.parametrize("kind", [Paged, Ragged])
@pytest.mark.parametrize("packed", [False, True])
def test_custom_masks_replace_causal(device, kind, packed):
    batch = Batch(kind, device)
    masks = [coin_flips(device, shape, 0.6) for shape in zip(batch.rows, batch.keys, strict=True)]
    options = {"custom_mask": torch.cat([each.flatten() for each in masks])}
    if packed:
        padded = [torch.nn.functional.pad(x.flatten(), (0, -x.numel() % 8)) for x in masks]
        bits = torch.cat(padded).view(-1, 8) << torch.arange(8, device=device)
        options = {"packed_custom_mask": bits.sum(-1).to(torch.uint8)}
    batch.check(batch.planned(causal=True, **options).run_return_lse(*batch.inputs), masks=masks)


@pytest.mark.parametrize("kind", [Decode, Paged])
def test_sinks(kind):
    batch, sinks = Batch(kind, "cpu"), torch.linspace(-1, 3, HEADS)
    batch.check(batch.planned().run_return_lse(*batch.inputs, sinks=sinks), sinks=sinks.double())


@each_wrapper
def test_the_old_forward_replaces_the_plans_options(kind):
    batch = Batch(kind, "cpu")
    wrapper = batch.planned(logits_soft_cap=1.0)
    batch.check(wrapper.forward_return_lse(*batch.inputs, window_left=4), left=4)


@each_wrapper
def test_a_plan_keeps_no_tensor_of_the_callers_and_run_adds_no_work(kind):
    batch = Batch(kind, "cpu")
    indices = [x.clone() for x in batch.indices()]
    wrapper = batch.planned(indices=indices)
    for each in indices:
        each.zero_()
    batch.check(wrapper.run_return_lse(*batch.inputs))
    out = torch.empty_like(batch.q)
    with torch.profiler.profile() as profile:
        wrapper.run(*batch.inputs, out=out)
    views = {"aten::unbind", "aten::select", "aten::as_strided"}
    assert {event.name for event in profile.events()} <= views


def graph_wrapper(batch):
    sizes = [4, 4] if batch.kind is Ragged else [4, 4, 100, 3][batch.kind is Decode :]
    buffers = [torch.zeros(size, dtype=torch.int32, device=batch.device) for size in sizes]
    leading = (True, False) if batch.kind is Decode else (True,)
    return batch.kind(torch.empty(0, device=batch.device), "NHD", *leading, *buffers), buffers


@on_each_device
@each_wrapper
def test_a_graph_replays_a_later_plan(device, kind):
    first = Batch(kind, device, None if kind is Decode else (8, 8, 7), keys=(8, 8, 8), page=4)
    batch = Batch(kind, device, page=4)
    wrapper, buffers = graph_wrapper(batch)
    first.planned(wrapper)

    def call():
        return wrapper.run_return_lse(*batch.inputs)

    replay = captured(call) if device == "cuda" else call
    foveal.raise_pending_errors()
    batch.planned(wrapper)
    batch.check(replay())
    for buffer, given in zip(buffers, batch.indices(), strict=True):
        assert torch.equal(buffer[: len(given)], given)
    with pytest.raises(ValueError, match="has 4 entries, but the plan has 3"):
        Batch(kind, device, batch.rows[:2], (3, 3)).planned(wrapper)
    batch.check(replay())


def test_a_graphs_table_does_not_grow(monkeypatch):
    monkeypatch.setattr(flashinfer._batch, "GRAPH_TOKENS", 8)
    batch = Batch(Decode, "cpu", page=1)
    wrapper = Batch(Decode, "cpu", keys=(2, 2, 2), page=1).planned(graph_wrapper(batch)[0])
    with pytest.raises(ValueError, match=r"a request has 45 pages, but .* room for 33"):
        batch.planned(wrapper)


@pytest.mark.parametrize(
    ("place", "values", "message"),
    [
        (0, [0, 20, 19, 23], "qo_indptr must not decrease"),
        (1, [0, 3, 4], "paged_kv_indptr must have 4 entries"),
        (1, [0, 3, 4, 6], "paged_kv_indices must have at least 6"),
        (2, [0, 1, -1, 2, 3], "paged_kv_indices must be from 0"),
        (3, [13, 17, 16], "paged_kv_last_page_len must be from 0 to 16"),
    ],
)
def test_a_bad_plan_leaves_the_last_one(place, values, message):
    batch = Batch(Paged, "cpu")
    wrapper, indices = batch.planned(), batch.indices()
    indices[place] = integers(values, "cpu")
    with pytest.raises(ValueError, match=f"^{message}"):
        batch.planned(wrapper, indices)
    batch.check(wrapper.run_return_lse(*batch.inputs))


def test_bad_runs():
    batch = Batch(Paged, "cpu")
    (q, cache), wrapper = batch.inputs, batch.planned()
    for arguments, error, message in [
        ((q[:5], cache), ValueError, r"q must have shape \[23, 4, 64\]"),
        ((q.float(), cache), TypeError, "q must be torch.float16, as planned"),
        ((q, cache[:, :, :8]), ValueError, r"shape of k must end in \[16, 2, 64\]"),
        ((q, cache[:, 0]), ValueError, "paged_kv_cache must have keys and values"),
        ((q, cache[:1]), ValueError, "block_table"),
        ((q, cache, 1.0), NotImplementedError, "positional arguments"),
    ]:
        with pytest.raises(error, match=message):
            wrapper.run(*arguments)
    with pytest.raises(ValueError, match="call plan before run"):
        batch.wrapper().run(q, cache)


def test_what_would_change_the_result_is_refused():
    batch, anything = Batch(Paged, "cpu"), torch.ones(1)
    for name, call in {
        "pos_encoding_mode": lambda: batch.planned(pos_encoding_mode="ROPE_LLAMA"),
        "prefix_len_ptr": lambda: batch.planned(prefix_len_ptr=anything),
        "jit_args": lambda: batch.wrapper(jit_args=[]),
        "custom_mask_buf": lambda: batch.wrapper(use_cuda_graph=True, custom_mask_buf=anything),
        "kv_cache_sf": lambda: batch.planned().run(*batch.inputs, kv_cache_sf=anything),
        "k_scale": lambda: batch.planned().run(*batch.inputs, k_scale=torch.ones(3)),
        "window_right": lambda: Batch(Decode, "cpu").planned(window_right=2),
    }.items():
        with pytest.raises(NotImplementedError, match=f"^{name} "):
            call()
