"""What the calls on a latent cache refuse, and the bad indices that a GPU reports."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2

import foveal
from foveal import Latents, Quantized, reference
from latent_support import SCALE, attend, cache_of, moved, normal
from support import assert_same, indices, reports, zeros

Q = normal(2, 4, 576)
KEYS = Latents(cache_of(pages=4), indices([0, 1], [2, 3]), indices(20, 32))
LISTS = indices([0, 5, -1], [31, 2, 2])
SLOTS = {"block_table": None, "seq_lens": None, "tokens": LISTS}


def keys(**changes):
    return {"keys": replace(KEYS, **changes)}


REFUSED = {
    "rank": ({"q": Q[0]}, ValueError, "q .*T, H, D"),
    "channels": ({"q": Q[..., :512]}, ValueError, "q .* must have 576 channels"),
    "three parts": ({"q": (Q, Q, Q)}, ValueError, "q must be an array or a pair"),
    "rope": ({"q": (Q[..., :512], Q[:1, :, 512:])}, ValueError, "q_rope has shape"),
    "rope without room": (
        {"q": (Q[..., :448], Q[..., 512:]), **keys(cache=cache_of(584))},
        ValueError,
        "q_rope is given",
    ),
    "no Latents": ({"keys": KEYS.cache}, TypeError, "keys must be a foveal.Latents"),
    "no scale": ({"scale": None}, TypeError, "scale must be a number"),
    "infinite scale": ({"scale": np.inf}, ValueError, "scale"),
    "last axis": (keys(cache=zeros(4, 16, 1, 600)), ValueError, "keys.cache .* last axis"),
    "Blackwell": (keys(cache=zeros(4, 16, 1, 352, dtype="u1")), NotImplementedError, "Blackwell"),
    "index cache": (keys(cache=cache_of(132)), ValueError, "keys.cache has rows of 128"),
    "two heads": (keys(cache=zeros(4, 16, 2, 576)), ValueError, "keys.cache has shape"),
    "page size": (keys(cache=zeros(4, 3, 1, 576)), ValueError, "keys.cache has 4 pages of 3"),
    "fp16 cache": (keys(cache=zeros(4, 16, 1, 576, dtype="f2")), TypeError, "keys.cache has dtype"),
    "e5m2": (keys(cache=zeros(4, 16, 1, 576, dtype=float8_e5m2)), TypeError, "keys.cache"),
    "packed scale": (keys(cache=Quantized(KEYS.cache, 2.0)), ValueError, "keys.cache.scale is"),
    "many scales": (
        keys(cache=Quantized(zeros(4, 16, 576, dtype=float8_e4m3fn), np.ones((4, 1, 1), "f4"))),
        ValueError,
        "keys.cache.scale has shape",
    ),
    "no lengths": (keys(seq_lens=None), ValueError, "keys.seq_lens is absent"),
    "nothing": (keys(block_table=None, seq_lens=None), ValueError, "are both absent"),
    "window of slots": (keys(**SLOTS, window=(3, 0)), ValueError, "keys.window is given"),
    "ratio of slots": (keys(**SLOTS, ratio=4), ValueError, "keys.ratio is given"),
    "ratio": (keys(ratio=0), ValueError, "keys.ratio is 0"),
    "window": (keys(window=(-2, 0)), ValueError, "keys.window is"),
    "lists": (keys(tokens=LISTS[:1]), ValueError, "keys.tokens has shape"),
    "empty lists": (keys(tokens=LISTS[:, :0]), ValueError, "keys.tokens has shape"),
    "float lists": (keys(tokens=LISTS.astype("f4")), TypeError, "keys.tokens"),
    "counts alone": (keys(counts=indices(1, 1)), ValueError, "keys.counts is given"),
    "extra format": ({"extra": replace(KEYS, cache=cache_of(576))}, ValueError, "extra.cache"),
    "extra requests": (
        {"extra": Latents(KEYS.cache, indices([0]), indices(3))},
        ValueError,
        "q has 2 tokens",
    ),
    "request_tokens": ({"request_tokens": 3}, ValueError, "q has 2 tokens"),
    "sinks": ({"sinks": zeros(3)}, ValueError, "sinks has shape"),
}


def put_all(value, put):
    if isinstance(value, Latents):
        return moved(value, lambda x: put_all(x, put))
    if isinstance(value, tuple):
        parts = [put_all(each, put) for each in value]
        return Quantized(*parts) if isinstance(value, Quantized) else tuple(parts)
    return put(value) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(("changes", "error", "message"), REFUSED.values(), ids=REFUSED)
def test_attention_refuses(back_end, changes, error, message):
    arguments = {"q": Q, "keys": KEYS, "scale": SCALE, "out": zeros(2, 4, 512) + 3} | changes
    arguments["out"] = arguments["out"].astype(Q.dtype)
    arguments = {name: put_all(value, back_end.put) for name, value in arguments.items()}
    with pytest.raises(error, match=message):
        foveal.latent_attention(**arguments)
    assert (reference.to_numpy(arguments["out"]) == 3).all()


def test_a_page_with_its_scales_last_must_be_contiguous():
    cache = np.zeros((4, 16, 1, 592), np.uint8)[..., :584]
    with pytest.raises(ValueError, match="each page must be contiguous"):
        foveal.latent_attention(Q[..., :512], replace(KEYS, cache=cache), scale=SCALE)


def test_the_kernels_refuse_fp32_and_unaligned_rows(kernels):
    with pytest.raises(TypeError, match="q has dtype float32"):
        attend(kernels, Q.astype(np.float32), KEYS)
    with pytest.raises(NotImplementedError, match="aligned to 16 bytes"):
        attend(kernels, Q[..., :512], Latents(cache_of(584, page_size=1), tokens=LISTS[:, :1]))


BAD_INDICES = {
    "long": ("seq_lens", {"seq_lens": indices(20, 33)}),
    "negative": ("seq_lens", {"seq_lens": indices(-1, 32)}),
    "long at a ratio": ("seq_lens", {"seq_lens": indices(20, 132), "ratio": 4}),
    "page": ("block_table", {"block_table": indices([0, 4], [2, 3])}),
    "listed page": ("block_table", {"block_table": indices([0, 1], [2, -1]), "tokens": LISTS}),
    "row": ("tokens", {"tokens": indices([0, 32], [1, 2])}),
    "wide row": ("tokens", {"tokens": indices([0, 2**32], [1, 2], dtype=np.int64)}),
    "slot": ("tokens", SLOTS | {"tokens": indices([0, 64], [1, 2])}),
    "count": ("counts", {"tokens": LISTS, "counts": indices(4, 1)}),
    "negative count": ("counts", SLOTS | {"counts": indices(-1, 1)}),
}


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.delenv("FOVEAL_CHECK", raising=False)


def expecting(back_end, operation, name):
    if back_end.name == "cpu":
        return pytest.raises(ValueError, match=rf"{name}\[")
    return reports(operation, name)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("as_extra", [False, True])
@pytest.mark.parametrize(("name", "changes"), BAD_INDICES.values(), ids=BAD_INDICES)
def test_a_bad_index_is_reported(back_end, name, changes, as_extra):
    sources = [KEYS] * as_extra + [replace(KEYS, **changes)]
    with expecting(back_end, "latent_attention", name):
        assert np.isfinite(attend(back_end, Q, *sources)[0]).all()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("offsets", [(0, 2, 1), (0, 1, 3), (-1, 1, 2), (2, 0, 2)])
def test_bad_offsets_are_reported(back_end, offsets):
    with expecting(back_end, "latent_attention", "cu_seqlens_q"):
        attend(back_end, Q, KEYS, cu_seqlens_q=indices(*offsets))


def test_a_checked_call_raises_at_once(kernels, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    with pytest.raises(ValueError, match=r"extra.tokens\[0, 1\] is 32"):
        attend(kernels, Q, KEYS, replace(KEYS, tokens=indices([0, 32], [1, 2])))


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("slots", [(3, 64), (5, 5)])
def test_a_bad_slot_is_reported(back_end, slots):
    with expecting(back_end, "append_latent", "slots"):
        foveal.append_latent(*map(back_end.put, (Q[:, 0], KEYS.cache, indices(*slots))))


@pytest.mark.parametrize(
    ("x", "slots", "error", "message"),
    [
        (Q, (0, 1), ValueError, "x has shape"),
        (Q[:, 0, :512], (0, 1), ValueError, "x .* must have 576 channels"),
        ((Q[:, 0, :512], Q[:, 0, :32]), (0, 1), ValueError, "x_rope has shape"),
        ((Q[:, 0, :512], zeros(2, 64, dtype="f2")), (0, 1), TypeError, "x_rope has dtype"),
        (Q[:, 0], (0,), ValueError, "slots has shape"),
    ],
)
def test_append_refuses(back_end, x, slots, error, message):
    cache = back_end.put(KEYS.cache)
    with pytest.raises(error, match=message):
        foveal.append_latent(put_all(x, back_end.put), cache, back_end.put(indices(*slots)))
    assert_same(cache, KEYS.cache)
