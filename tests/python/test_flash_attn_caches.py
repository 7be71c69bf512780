"""Both FlashAttention drop-ins on every kind of cache, and FlashAttention-3's chunks."""

import itertools
import random

import pytest

import foveal
from autograd_support import BOUNDS, assert_same_gradients, dtype_on, plain_attention
from torch_support import (
    captured,
    gaussians,
    integers,
    on_each_device,
    parameters_of,
    relative_error,
    torch,
)

# isort: split
from foveal.compat import _indices, flash_attn, flash_attn_interface

SLOTS = 48  # of each sequence
HEADS, KV_HEADS, BATCH = 4, 2, 3
FP8 = torch.float8_e4m3fn


def test_parameters_are_the_peers():
    assert parameters_of(flash_attn_interface.flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
        "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
        "cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None "
        "q_descale=None k_descale=None v_descale=None softmax_scale=None causal=False "
        "window_size=(-1,-1) attention_chunk=0 softcap=0.0 rotary_interleaved=True "
        "scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False"
    )
    assert parameters_of(flash_attn_interface.get_scheduler_metadata) == (
        "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens "
        "qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None "
        "cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1) "
        "attention_chunk=0 has_softcap=False num_splits=0 pack_gqa=None sm_margin=0"
    )


def visible_keys(rows, keys, device, causal=False, window_size=(-1, -1), attention_chunk=0):
    positions = torch.arange(keys - rows, keys, device=device)[:, None]
    columns = torch.arange(keys, device=device)
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = (columns >= positions - left) | (left < 0)
    visible &= (columns <= positions + right) | (right < 0)
    if attention_chunk:
        visible &= columns // attention_chunk == positions // attention_chunk
    return visible


def formula(q, k, v, **pattern):
    """For one sequence. A row that sees no key gives zeros."""
    visible = visible_keys(len(q), len(k), q.device, **pattern)
    out, lse = plain_attention(*(x[None].double() for x in (q, k, v)), visible=visible)
    return out[0], lse[0]


def offsets_of(counts, device):
    return integers([0, *itertools.accumulate(counts)], device)


def turned(x, angles, interleaved):
    pairs, x = angles.shape[-1], x.double().clone()
    sides = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    real, imaginary = sides if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    result = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles.double()).exp()[:, None]
    x[..., real], x[..., imaginary] = result.real, result.imag
    return x


class Step:
    """A call of `flash_attn_with_kvcache`, and the same sequences in plain rows."""

    def __init__(self, device, page=None, sizes=(32, 32), rows=(2,) * 3, new=(2,) * 3, **choices):
        self.device, self.page, self.rows, self.new = device, page, rows, new
        self.dtype = choices.pop("dtype", dtype_on(device))
        self.lengths, self.starts = [30, 0, 17], [0] * BATCH
        self.entries = [3, 0, 1] if choices.pop("chosen", False) else [0, 1, 2]
        self.interleaved = choices.pop("interleaved", None)
        self.positions, self.packed = self.lengths, len({*rows}) > 1
        self.options = {"cache_seqlens": integers(self.lengths, device)}
        if self.entries != [0, 1, 2]:
            self.options["cache_batch_idx"] = integers(self.entries, device)
        if choices.pop("padded", False):
            self.starts = [7, 0, 16]
            self.options["cache_leftpad"] = integers(self.starts, device)
        if self.interleaved is not None:
            (self.angles,) = gaussians(device, (SLOTS, 8), dtype=torch.float32)
            self.options |= {"rotary_cos": self.angles.cos(), "rotary_sin": self.angles.sin()}
            self.options["rotary_interleaved"] = self.interleaved
        if choices.pop("moved", False) and self.interleaved is not None:
            self.positions = [5, 9, 0]
            self.options["rotary_seqlens"] = integers(self.positions, device)
        self.pattern = choices
        self._draw(sizes)

    def _draw(self, sizes):
        shapes = [(sum(self.rows), HEADS, sizes[0])]
        shapes += [(sum(self.new), KV_HEADS, size) for size in sizes]
        shapes += [(4, SLOTS, KV_HEADS, size) for size in sizes]
        self.q, self.k, self.v, *self.plain = gaussians(self.device, *shapes, dtype=self.dtype)
        for cache, index in itertools.product(self.plain, range(BATCH)):
            row = cache[self.entries[index]]
            row[: self.starts[index]], row[self.lengths[index] :] = torch.nan, torch.nan
        if self.page is not None:
            self.order = torch.randperm(4 * SLOTS // self.page, device=self.device)
            used = 4 if "cache_batch_idx" in self.options else BATCH
            self.table = self.order.argsort().view(4, -1)[:used].int()
        self.caches = [self.placed(each) for each in self.plain]

    def placed(self, rows):
        if self.page is None:
            return rows.clone()
        pages = rows.view(-1, self.page, *rows.shape[2:])[self.order]
        return pages.transpose(1, 2).contiguous().transpose(1, 2) if self.page == 6 else pages

    def arguments(self, version=3):
        options = self.options | self.pattern | {"return_softmax_lse": True}
        if self.page is not None:
            options["page_table" if version == 3 else "block_table"] = self.table
        for names, counts, offsets in (("q", self.rows, "q"), ("kv", self.new, "k_new")):
            is_packed = len({*counts}) > 1
            for name in names if any(counts) else ():
                x = getattr(self, name)
                options[name] = x if is_packed else x.unflatten(0, (BATCH, -1))
            if is_packed:
                options[f"cu_seqlens_{offsets}"] = offsets_of(counts, self.device)
        return options | {"k_cache": self.caches[0], "v_cache": self.caches[1]}

    def run(self, version=3, function=None, **changes):
        module = flash_attn_interface if version == 3 else flash_attn
        function = function or module.flash_attn_with_kvcache
        out, lse, *_ = function(**self.arguments(version) | changes)
        return out.flatten(0, -3), lse.mT.flatten(0, -2)

    def expected(self, scales=((1, 1, 1),) * BATCH):
        results, moves = [], any(x not in (False, (-1, -1)) for x in self.pattern.values())
        parts = self.q.split(self.rows), self.k.split(self.new), self.v.split(self.new)
        for index, (q, k, v) in enumerate(zip(*parts, strict=True)):
            if self.interleaved is not None:
                angles = self.angles[self.positions[index] :]
                q = turned(q, angles[: len(q) if moves else 1], self.interleaved).to(self.dtype)
                k = turned(k, angles[: len(k)], self.interleaved)
            start, held = self.starts[index], self.lengths[index]
            k_row, v_row = (cache[self.entries[index], : held + len(k)] for cache in self.plain)
            k_row[held:], v_row[held:] = k, v
            inputs = zip((q, k_row[start:], v_row[start:]), scales[index], strict=True)
            results.append(formula(*(x.double() * scale for x, scale in inputs), **self.pattern))
        return [torch.cat(each) for each in zip(*results, strict=True)]

    def check(self, results, bound=None, **expectation):
        (out, lse), (expected, expected_lse) = results, self.expected(**expectation)
        bound, sees = bound or BOUNDS[self.dtype], expected_lse.isfinite()
        assert relative_error(out, expected) < bound
        assert relative_error(lse[sees], expected_lse[sees]) < bound
        assert lse[~sees].isinf().all()
        for cache, rows in zip(self.caches, self.plain, strict=True):
            cache, rows = cache.float(), self.placed(rows).float()
            torch.testing.assert_close(cache, rows, equal_nan=True, rtol=2 * bound, atol=bound)


def drawn_step(device, seed):
    pick = random.Random(seed).choice
    new = pick([(0, 0, 0), (1, 1, 1), (4, 4, 4), (3, 5, 0)])
    return Step(
        device,
        page=pick([None, None, 1, 3, 6, 16, 24, 48]),
        sizes=pick([(32, 32), (64, 64), (48, 32), (32, 64), (40, 40)]),
        rows=pick([(1, 1, 1), (4, 4, 4), (13, 2, 0)]),
        new=new,
        chosen=pick([False, False, True]),
        padded=pick([False, False, True]),
        interleaved=pick([None, False, True]) if any(new) else None,
        moved=pick([False, True]),
        causal=pick([False, True]),
        window_size=pick([(-1, -1), (-1, -1), (9, 1), (-1, 2)]),
        attention_chunk=pick([0, 0, 1, 5, 16, 100]),
    )


@on_each_device
@pytest.mark.parametrize("seed", range(120))
def test_version_3_on_drawn_steps(device, seed):
    step = drawn_step(device, seed)
    step.check(step.run())
    foveal.raise_pending_errors()


@on_each_device
@pytest.mark.parametrize(("page", "size"), [(48, 64), (16, 40), (48, 111), (12, 16)])
@pytest.mark.parametrize("new", [0, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_version_2_takes_any_head_and_page(device, page, size, new, causal):
    rotary = True if new else None
    step = Step(device, page, (size, size), new=(new,) * 3, interleaved=rotary, causal=causal)
    step.check(step.run(version=2))


@pytest.mark.parametrize(
    "choices",
    [
        {"page": 3},
        {"page": 6, "causal": True},
        {"chosen": True},
        {"padded": True, "attention_chunk": 5},
        {"page": 16, "attention_chunk": 12, "rows": (13, 2, 0)},
    ],
    ids=str,
)
def test_the_cache_is_read_in_place(choices):
    step = Step("cpu", **choices)
    with torch.profiler.profile(profile_memory=True) as profile:
        step.run()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < step.caches[0].nbytes // 4


@on_each_device
@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("rows", [(2, 2, 2), (5, 1, 0)])
def test_fp8(device, page, rows):
    step = Step(device, page, rows=rows, dtype=FP8, causal=True)
    descales = torch.linspace(0.4, 1.5, 18, device=device).view(3, BATCH, KV_HEADS)
    results = step.run(**{f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)})
    scales = [
        (q.repeat_interleave(2)[:, None], k[:, None], v[:, None]) for q, k, v in descales.unbind(1)
    ]
    assert results[0].dtype == torch.bfloat16
    step.check(results, 1e-2, scales=scales)


def test_metadata_is_accepted():
    step = Step("cpu")
    lengths = step.options["cache_seqlens"]
    metadata = flash_attn_interface.get_scheduler_metadata(3, 2, SLOTS, 4, 2, 32, lengths)
    assert metadata.dtype == torch.int32
    step.check(step.run(scheduler_metadata=metadata))


PACKED = {"page": 3, "rows": (4, 2, 0), "new": (3, 5, 0), "interleaved": True, "causal": True}


def test_a_packed_step_compiles():
    step = Step("cpu", attention_chunk=6, **PACKED)
    function = flash_attn_interface.flash_attn_with_kvcache
    step.check(step.run(function=torch.compile(function, fullgraph=True, backend="aot_eager")))


@pytest.mark.gpu
def test_a_packed_step_is_replayed_by_a_graph():
    step = Step("cuda", attention_chunk=6, **PACKED)
    arguments = step.arguments()
    replay = captured(lambda: flash_attn_interface.flash_attn_with_kvcache(**arguments)[:2])
    out, lse = replay()
    step.check((out, lse.T))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cache_seqlens", [30, -1, 17], "cache_seqlens"),
        ("cache_seqlens", [46, 0, 17], "cache_seqlens plus the new keys"),
        ("cu_seqlens_q", [0, 4, 3, 6], "cu_seqlens_q"),
        ("cu_seqlens_k_new", [0, 3, 8, 9], "cu_seqlens_k_new"),
        ("rotary_seqlens", [0, 44, 0], "rotary_cos"),
        ("cache_leftpad", [0, -1, 0], "cache_leftpad"),
        ("cache_batch_idx", [0, 1, 3], "cache_batch_idx"),
        ("page_table", [[64] * 16] * 3, "block_table"),
    ],
)
def test_a_bad_index_stores_nothing(back_end, device, monkeypatch, name, values, message):
    if back_end.name == "emulator":  # as on a GPU
        monkeypatch.setattr(_indices, "is_readable", lambda _: False)
        flag = lambda _, x, largest: ((x < 0) | (x > largest)).any()  # noqa: E731
        monkeypatch.setattr(_indices, "_require_range_in_graph", flag)
    step = Step(device, dtype=torch.bfloat16, **PACKED)
    before = [x.clone() for x in step.caches]
    with pytest.raises(ValueError, match=message if back_end.name == "cpu" else None):  # noqa: PT012
        step.run(**{name: integers(values, device)})
        foveal.raise_pending_errors()
    foveal.raise_pending_errors()
    torch.testing.assert_close(step.caches, before, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qv": torch.ones(1)}, NotImplementedError, "qv"),
        ({"k_descale": torch.ones(3, 2)}, NotImplementedError, "k_descale"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk"),
        ({"q": torch.ones(6, 3, 32)}, ValueError, "q has 3 heads"),
        ({"q": torch.ones(3, 2, 4, 32)}, ValueError, "q must be"),
        ({"v": torch.ones(8, 2, 16)}, ValueError, "v must have shape"),
        ({"k": torch.ones(8, 2, 32).half()}, TypeError, "k must be torch.float32"),
        ({"cache_seqlens": torch.ones(3)}, TypeError, "cache_seqlens must be int32"),
        ({"cache_seqlens": 49}, ValueError, "cache_seqlens must be from 0 to 48"),
        ({"rotary_sin": None}, TypeError, "rotary_sin"),
    ],
)
def test_bad_input_leaves_the_cache_alone(change, error, message):
    step = Step("cpu", **PACKED)
    before = [x.clone() for x in step.caches]
    with pytest.raises(error, match=f"^{message}"):
        step.run(**change)
    torch.testing.assert_close(step.caches, before, equal_nan=True, rtol=0, atol=0)


@on_each_device
@pytest.mark.parametrize("lengths", [(40, 70), (70, 40)])
@pytest.mark.parametrize("pattern", [{}, {"causal": True}, {"window_size": (9, 3)}], ids=str)
def test_chunks_and_their_gradients(device, lengths, pattern):
    pattern = pattern | {"attention_chunk": 16}
    shapes = [(2, lengths[0], 4, 64), *[(2, lengths[1], 2, 64)] * 2]
    assert_same_gradients(
        lambda *inputs: (flash_attn_interface.flash_attn_func(*inputs, **pattern),),
        lambda *inputs: (
            torch.stack([formula(*each, **pattern)[0] for each in zip(*inputs, strict=True)]),
        ),
        gaussians(device, *shapes, dtype=dtype_on(device)),
    )


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_chunks_of_packed_sequences(device, dtype):
    q, k, v = gaussians(device, (100, 2, 64), *[(200, 2, 64)] * 2, dtype=dtype)
    starts, used = ([2, 30, 30, 99], [0, 50, 60, 200]), ([25, 0, 69], [50, 3, 90])
    pattern, scales = {"causal": True, "attention_chunk": 7}, torch.ones(3, 2, device=device)
    options = {"v_descale": scales.cumsum_(0)} if dtype == FP8 else {}
    indices = [integers(x, device) for x in (*starts, *used)]
    out, lse = flash_attn_interface.flash_attn_varlen_func(
        q, k, v, *indices[:2], 70, 140, *indices[2:], return_attn_probs=True, **pattern, **options
    )
    expected = torch.zeros_like(out, dtype=torch.float64)
    for index in (0, 2):
        rows, keys = (
            slice(a[index], a[index] + b[index]) for a, b in zip(starts, used, strict=True)
        )
        result, expected_lse = formula(q[rows], k[keys], v[keys], **pattern)
        expected[rows] = result * scales[index, :, None]
        assert relative_error(lse[:, rows].T, expected_lse) < 1e-2
    assert relative_error(out, expected) < (3e-2 if dtype == FP8 else BOUNDS[dtype])
    with pytest.raises(ValueError, match=r"kv_lens|cu_seqlens_k"):  # noqa: PT012
        flash_attn_interface.flash_attn_varlen_func(
            q, k, v, indices[0], indices[1].flip(0), 70, 140, **pattern
        )
        foveal.raise_pending_errors()
