"""`select_tokens` beyond the checker's cases: its definition, its memory and its errors."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import foveal
from foveal import Latents, _frameworks, reference
from foveal._select_tokens import score_tokens_into
from foveal.check.paged.batch import decode
from foveal.check.paged.token_case import TokenCase
from foveal.reference import tokens
from support import assert_refuses, assert_same, emulated, indices, zeros

FP8 = float8_e4m3fn


def select(index_q, weights, cache, block_table=None, seq_lens=None, keys=None, **options):
    latents = Latents(cache, block_table, seq_lens, **keys or {})
    return foveal.select_tokens(index_q, weights, latents, **options)


def placed(back_end, case):
    return {name: back_end.put(array) for name, array in case.inputs().items()}


def test_the_reference_by_hand():
    q, cache = zeros(2, 2, 128), zeros(3, 2, 128)
    q[:, 0, 0], q[:, 1, 1] = 1, 1
    weights = np.array([[1, -1], [1, 2]], np.float32)
    # The first token scores the rows 3, -1, 0, NaN and 0, and the second 3, 2, 0, NaN, 6 and 2.
    cache[[2, 0, 1], :, :2] = [[[3, -9], [-5, 1]], [[0, 0], [np.nan, 0]], [[2, 2], [2, 0]]]

    def lists(topk, length=6, **options):
        keys = Latents(cache, indices([2, 0, 1]), indices(length), **options)
        return reference.select_tokens(q, weights, keys, topk=topk, request_tokens=2).tolist()

    assert lists(2) == [[0, 2], [0, 4]]
    assert lists(3) == [[0, 2, 4], [0, 1, 4]]
    assert lists(5) == [[0, 1, 2, 3, 4], [0, 1, 2, 4, 5]]
    assert lists(3, length=8, ratio=4) == [[0, -1, -1], [0, 1, -1]]


@pytest.mark.usefixtures("kernel_set")
def test_lists_are_exact_on_the_scores_in_any_batch(back_end):
    case = TokenCase("real", requests=decode(700, 300, rows=3), scores="gaussian")
    arrays = placed(back_end, case)
    lists = select(**arrays, topk=99, request_tokens=3)
    q, weights, cache, table, lengths = arrays.values()
    alone = select(q[5:], weights[5:], cache, table[1:], lengths[1:], topk=99)
    assert_same(alone, lists[5:])

    ends = [698, 699, 700, 298, 299, 300]
    scores = back_end.put(zeros(6, 700, dtype=np.float32))
    score_tokens_into(q, weights, scores, cache=cache, block_table=table, ends=back_end.put(ends))
    rows = zip(reference.to_numpy(scores), ends, strict=True)
    assert_same(lists, np.array([tokens.best_tokens(row[:end], 99) for row, end in rows]))


@pytest.mark.usefixtures("kernel_set")
def test_pages_two_gigabytes_apart(back_end):
    case = TokenCase("far", requests=decode(150), heads=8)
    arrays = case.inputs()
    table, page_bytes = arrays["block_table"], 64 * 132
    pages = arrays["cache"][table[0, :3]]
    if back_end.name == "gpu":
        storage = back_end.put(pages).new_empty(2**32 + page_bytes)
    else:
        storage = np.empty(2**32 + page_bytes, np.uint8)  # of which three pages are touched
    far = back_end.device.view(storage, pages.dtype, 0, pages.shape, [2**31, 132, 132, 1])
    far[...] = back_end.put(pages)
    moved = placed(back_end, case) | {"cache": far, "block_table": back_end.put([[0, 1, 2]])}
    keys = Latents(arrays["cache"], table, arrays["seq_lens"])
    wanted = reference.select_tokens(arrays["index_q"], arrays["weights"], keys, topk=9)
    assert_same(select(**moved, topk=9), wanted)


@pytest.mark.emulator
@pytest.mark.parametrize(("count", "keys"), [(8192, 2**18), (16384, 2**20)])
def test_scratch_does_not_grow_with_tokens_times_keys(count, keys):
    q = np.broadcast_to(zeros(1, 64, 128, dtype=FP8), (count, 64, 128))
    batch = (
        zeros(1, 64, 1, 132, dtype=np.uint8),
        zeros(1, keys // 64, dtype=np.int32),
        indices(keys),
    )
    refusal = mock.Mock(side_effect=MemoryError)
    with (
        emulated(),
        mock.patch.object(_frameworks.NumPy, "scratch", refusal),
        pytest.raises((MemoryError, RuntimeError)),
    ):
        select(q, zeros(count, 64, dtype=np.float32), *batch, topk=8, request_tokens=count)
    assert 0 < refusal.call_args.args[-1] < 289 << 20


def test_appended_keys_are_found_and_attended_to(back_end):
    put, slots = back_end.put, np.arange(100)
    index_k, rows = zeros(100, 128), zeros(100, 512)
    index_k[[7, 70], 0], index_k[8, 0], rows[:] = (2, 3), -9, slots[:, None]
    caches = put(zeros(2, 64, 1, 132, dtype=np.uint8)), put(zeros(2, 64, 1, 512))
    for new, cache in zip((index_k, rows), caches, strict=True):
        foveal.append_latent(put(new), cache, put(slots))
    batch = put([[0, 1]]), put([100])
    chosen = select(
        put(zeros(1, 2, 128) + 1, FP8), put([[1, 1]], np.float32), caches[0], *batch, topk=2
    )
    assert_same(chosen, np.array([[7, 70]]))
    keys = Latents(caches[1], *batch, tokens=chosen)
    out = foveal.latent_attention(put(zeros(1, 1, 512)), keys, scale=1.0)
    assert_same(out, np.full((1, 1, 512), 38.5))


def test_no_tokens_and_no_requests(back_end):
    arrays = placed(back_end, TokenCase("none", requests=[(0, 5)]))
    assert select(**arrays, topk=3).shape == (0, 3)
    arrays = placed(back_end, TokenCase("padding", requests=[], margins=(2, 0)))
    assert_same(select(**arrays, topk=3), np.full((2, 3), -1))


@pytest.mark.usefixtures("kernel_set")
def test_bad_offsets_stay_in_bounds(kernels):
    """Tokens whose group is torn apart rank whatever the scratch holds."""
    case = TokenCase("torn", requests=[(5, 200), (4, 17_000), (3, 100)], heads=2)
    for offsets in ([9, 2, 11, 5], [0, 12, 3, 99]):
        arrays = placed(kernels, case) | {"cu_seqlens_q": kernels.put(offsets)}
        select(**arrays, topk=20)
        with pytest.raises(ValueError, match="select_tokens on cuda:0, cu_seqlens_q"):
            foveal.raise_pending_errors()


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_set")
def test_a_graph_replays_with_new_lengths(gpu):
    torch = pytest.importorskip("torch")
    case = TokenCase("graph", requests=decode(20_000, 60))
    arrays = placed(gpu, case)
    lengths = arrays["seq_lens"]
    lengths.fill_(60)
    select(**arrays, topk=50)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lists = select(**arrays, topk=50)
    lengths.copy_(torch.tensor([20_000, 1]))
    graph.replay()
    assert_same(lists, select(**arrays, topk=50))


VALID = replace(TokenCase("valid"), requests=decode(70, 9), heads=2).inputs()
VALID |= {"topk": 3, "out": zeros(2, 3, dtype=np.int32)}
PAGES = len(VALID["cache"])
BAD = [
    ({"index_q": zeros(2, 128)}, ValueError, r"index_q .*\[T, H, 128\]"),
    ({"index_q": zeros(2, 2, 64)}, ValueError, "index_q .* 128 channels"),
    ({"index_q": zeros(2, 129, 128)}, ValueError, "index_q .* 1 to 128 heads"),
    ({"index_q": zeros(2, 2, 128, dtype=float8_e5m2)}, TypeError, "index_q has dtype"),
    ({"weights": zeros(2, 2, dtype=bfloat16)}, TypeError, "weights has dtype"),
    ({"weights": zeros(2, 3, dtype=np.float32)}, ValueError, "weights has shape"),
    ({"weights": None}, TypeError, "weights must be"),
    ({"cache": zeros(PAGES, 64, 1, 656, dtype=np.uint8)}, ValueError, "keys.cache .* 132 bytes"),
    ({"cache": zeros(PAGES, 64, 1, 68, dtype=np.uint8)}, NotImplementedError, "Blackwell"),
    (
        {"index_q": zeros(2, 2, 128), "cache": zeros(PAGES, 64, 128, dtype=np.float16)},
        TypeError,
        "keys.cache has dtype",
    ),
    ({"block_table": None, "seq_lens": None}, ValueError, "keys.block_table is absent"),
    ({"seq_lens": None}, ValueError, "keys.seq_lens is absent"),
    ({"keys": {"window": (5, 0)}}, NotImplementedError, "keys.window is given"),
    ({"keys": {"ratio": 0}}, ValueError, "keys.ratio is 0"),
    ({"topk": 0}, ValueError, "topk is 0"),
    ({"topk": 2.0}, TypeError, "topk must be"),
    ({"topk": 4}, ValueError, "out has shape"),
    ({"out": zeros(2, 3, dtype=np.int64)}, TypeError, "out has dtype"),
    ({"request_tokens": 2}, ValueError, "index_q has 2 tokens"),
    ({"seq_lens": indices(70, 999)}, ValueError, r"keys.seq_lens\[1\] is 999"),
    ({"block_table": indices([1, -1], [2, 0])}, ValueError, r"keys.block_table\[0, 1\] is -1"),
    ({"cu_seqlens_q": indices(0, 2, 1)}, ValueError, "cu_seqlens_q"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[each[2] for each in BAD])
def test_bad_input(back_end, monkeypatch, changes, error, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    assert_refuses(back_end, select, VALID | changes, error, message)


def test_lists_of_candidates_are_refused(back_end):
    arguments = VALID | {"keys": {"tokens": back_end.put([[0], [0]])}}
    assert_refuses(back_end, select, arguments, NotImplementedError, "keys.tokens is given")


def test_keys_must_be_latents():
    with pytest.raises(TypeError, match=r"keys must be a foveal\.Latents"):
        foveal.select_tokens(VALID["index_q"], VALID["weights"], VALID["cache"], topk=3)


def test_a_gpu_takes_no_fp32(kernels):
    arguments = VALID | {"index_q": zeros(2, 2, 128, dtype=np.float32)}
    assert_refuses(kernels, select, arguments, TypeError, "index_q has dtype float32")
