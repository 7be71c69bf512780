"""A bad index given to a drop-in is an error, and changes nothing stored."""

import contextlib

import pytest

import foveal
from torch_support import gaussians, integers, on_each_device, torch

# isort: split
from foveal.compat import _indices, fastvideo_kernel, flash_attn, flashinfer, sglang
from foveal.compat.fastvideo_kernel.triton_kernels.fused_compress_topk import fused_block_mean
from foveal.compat.fastvideo_kernel.triton_kernels.index import invert_indices


def check_as_on_a_gpu(monkeypatch):
    def flag(_name, values, largest):
        return ((values < 0) | (values > largest)).any()

    monkeypatch.setattr(_indices, "is_readable", lambda _: False)
    monkeypatch.setattr(_indices, "_require_range_in_graph", flag)


@pytest.fixture
def device(back_end, device, monkeypatch):
    if back_end.name == "emulator":
        check_as_on_a_gpu(monkeypatch)
    return device


@contextlib.contextmanager
def refused(message=None):
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        yield
        foveal.raise_pending_errors()
    foveal.raise_pending_errors()  # it is reported once


TABLE = [[0, 1], [2, 3]]
# The argument that is at fault, and the indices, for a cache of four rows or pages of 16 slots.
FAULTS = {
    "a negative row": ("cache_batch_idx", {"cache_batch_idx": [2, -1]}),
    "a row past the last": ("cache_batch_idx", {"cache_batch_idx": [2, 4]}),
    "a full row": ("cache_seqlens", {"cache_seqlens": [3, 16]}),
    "a full chosen row": ("cache_seqlens", {"cache_seqlens": [16, 3], "cache_batch_idx": [2, 1]}),
    "a negative length": ("cache_seqlens", {"cache_seqlens": [3, -1]}),
    "negative padding": ("cache_leftpad", {"cache_leftpad": [0, -1]}),
    "a full table": ("cache_seqlens", {"cache_seqlens": [3, 32], "block_table": TABLE}),
    "a negative paged length": ("cache_seqlens", {"cache_seqlens": [3, -1], "block_table": TABLE}),
    "a negative page": ("block_table", {"block_table": [[0, 1], [-1, 3]]}),
    "an old page past the last": (
        "block_table",
        {"cache_seqlens": [3, 20], "block_table": [[0, 1], [4, 3]]},
    ),
    "a position past the rotation": ("rotary_cos", {"cache_seqlens": [3, 12]}),
}


class Step:
    def __init__(self, device, indices, head_size=64, tokens=1):
        self.new = gaussians(device, *[(2, tokens, 2, head_size)] * 3)
        self.caches = gaussians(device, *[(4, 16, 2, head_size)] * 2, seed=1)
        self.before = [x.clone() for x in self.caches]
        indices = {"cache_seqlens": [3, 5]} | indices
        self.options = {name: integers(values, device) for name, values in indices.items()}

    @classmethod
    def with_fault(cls, device, fault, **sizes):
        name, indices = FAULTS[fault]
        step = cls(device, indices, **sizes)
        if name == "rotary_cos":
            tables = gaussians(device, (12, 8), (12, 8))
            step.options |= dict(zip(("rotary_cos", "rotary_sin"), tables, strict=True))
        return step

    def run(self, function=flash_attn.flash_attn_with_kvcache):
        return function(self.new[0], *self.caches, *self.new[1:], **self.options)

    def stored_nothing(self):
        return all(map(torch.equal, self.caches, self.before))


def compiled(backend):
    torch.compiler.reset()
    return torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend=backend)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_bad_step_stores_nothing(device, fault, tokens):
    step = Step.with_fault(device, fault, tokens=tokens)
    with refused():
        step.run()
    assert step.stored_nothing()


def test_a_full_row_of_odd_heads_stores_nothing(device):
    step = Step.with_fault(device, "a full row", head_size=20)
    with refused():
        step.run()
    assert step.stored_nothing()


@pytest.mark.parametrize(
    "indices",
    [
        {"cache_seqlens": [3, 17]},
        {"cache_batch_idx": [2, -1]},
        {"cache_leftpad": [0, 17]},
        {"block_table": [[0, 1], [4, 3]]},
        {"block_table": TABLE, "cache_seqlens": [3, 33]},
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_bad_indices_without_new_keys(device, indices, causal):
    step = Step(device, indices, tokens=2)
    with refused():
        flash_attn.flash_attn_with_kvcache(step.new[0], *step.caches, causal=causal, **step.options)


@on_each_device
@pytest.mark.parametrize("fault", ["a negative row", "a full row", "a negative page"])
def test_a_compiled_step_stores_a_good_token_and_no_bad_one(device, fault):
    name, indices = FAULTS[fault]
    function = compiled("aot_eager")
    good = {name: {"cache_batch_idx": [2, 0], "cache_seqlens": [15, 0], "block_table": TABLE}[name]}
    ours, eager = Step(device, good), Step(device, good)
    assert torch.equal(ours.run(function), eager.run())
    assert all(map(torch.equal, ours.caches, eager.caches))
    assert not ours.stored_nothing()

    step = Step(device, indices)
    with refused(name if device == "cpu" else None):
        step.run(function)
    assert step.stored_nothing()


def test_requests_may_share_a_spare_row(device):
    step = Step(device, {"cache_batch_idx": [3, 3], "cache_seqlens": [0, 0]})
    step.new = [x[[0, 0]] for x in step.new]
    assert torch.equal(step.run(), step.new[2])


@pytest.mark.parametrize(
    "pattern",
    [
        {"indices": [0, -1]},
        {"indices": [0, 2]},
        {"packed_mask": [255, 255, 255]},  # each row of blocks has 9 bits, in 2 bytes
        {"indptr": None, "indices": None, "q2k_indices": [[[0], [-1]]]},
    ],
    ids=str,
)
def test_flashinfers_patterns(device, pattern):
    pattern = {"indptr": [0, 1, 2], "indices": [0, 1]} | pattern
    tensors = {name: values and integers(values, device) for name, values in pattern.items()}
    if "packed_mask" in tensors:
        tensors["packed_mask"] = tensors["packed_mask"].byte()
    (x,) = gaussians(device, (6, 1, 64), dtype=torch.half)
    wrapper = flashinfer.BlockSparseAttentionWrapper(x)
    sizes = {"M": 6, "N": 6, "R": 3, "C": 3, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 64}
    with refused():
        wrapper.plan(**tensors, **sizes)
        wrapper.run(x, x, x)


@pytest.mark.parametrize(("index", "count"), [(2**32, 1), (0, 2**32 + 1)])
def test_fastvideos_wide_indices_do_not_wrap(device, index, count):
    (x,) = gaussians(device, (1, 1, 64, 64))
    lists, counts = (torch.full((1,) * n, i, device=device) for n, i in ((4, index), (3, count)))
    with refused():
        fastvideo_kernel.block_sparse_attn_from_indices(
            x, x, x, lists, counts, integers([64], device)
        )


@pytest.mark.parametrize(
    "change",
    [
        {"cu_seqlens_q": [0, 64, 129]},
        {"cu_seqlens_kv": [-1, 63, 127]},
        {"cu_seqlens_kv": [0, 64, 60]},
        {"cu_seqlens_q": [0, 65, 128]},
        {"variable_block_sizes_list": [[64], [65, 0]]},
        {"variable_block_sizes_list": [[64], [60, 3]]},
        {"q2k_num_list": [[[[2]]], [[[1]]]]},
    ],
    ids=str,
)
def test_fastvideos_packed_sequences(device, change):
    def run(arguments):
        tensors = {
            name: [integers(x, device) for x in each] if "list" in name else integers(each, device)
            for name, each in arguments.items()
        }
        fastvideo_kernel.block_sparse_attn_varlen(
            *gaussians(device, *[(128, 1, 64)] * 3), **tensors
        )

    good = {
        "cu_seqlens_q": [0, 64, 128],
        "cu_seqlens_kv": [0, 64, 128],
        "q2k_idx_list": [[[[[0]]]], [[[[0, 1]]]]],
        "q2k_num_list": [[[[1]]], [[[2]]]],
        "variable_block_sizes_list": [[64], [60, 4]],
    }
    run(good)
    foveal.raise_pending_errors()
    with refused():
        run(good | change)


HELPERS = {
    "q2k_idx": lambda: invert_indices(torch.tensor([[[[0, 2]]]]), torch.tensor([[[2]]]), 2)[1],
    "q2k_num": lambda: invert_indices(torch.tensor([[[[0, 1]]]]), torch.tensor([[[3]]]), 2)[1],
    "variable_block_sizes": lambda: fused_block_mean(torch.ones(1, 1, 4, 8), torch.tensor([5]), 4),
    "cu_seqlens": lambda: sglang.prepare_chunk_offsets(torch.tensor([0, 70, 60]), 64),
}


@pytest.mark.parametrize("name", HELPERS)
def test_helpers_raise_or_give_nothing_plausible(name, monkeypatch):
    with pytest.raises(ValueError, match=name):
        HELPERS[name]()
    check_as_on_a_gpu(monkeypatch)
    assert not (HELPERS[name]() >= 0).any()


def test_helpers_that_synchronise_raise_at_once(device):
    with pytest.raises(ValueError, match=r"^variable_block_sizes must be from 0 to 64, got 65"):
        fastvideo_kernel.get_non_pad_index(integers([65], device), 64)
