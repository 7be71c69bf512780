"""Ulysses and ring attention on several processes, against fp64 on the whole sequence in one."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import foveal
import large_logits
from foveal import reference
from torch_support import coin_flips, gaussians, torch

dist = pytest.importorskip("torch.distributed")

from distributed_support import Processes, Setup  # noqa: E402
from foveal import distributed  # noqa: E402
from foveal.distributed import Shards  # noqa: E402
from foveal.distributed._ring import Hop  # noqa: E402
from foveal.distributed._ring_plan import RingPlan  # noqa: E402

SETUPS = [
    pytest.param(Setup(2), id="2"),
    pytest.param(Setup(3), id="3"),
    pytest.param(Setup(4), id="4"),
    pytest.param(Setup(1, "nccl", "cuda"), id="nccl-1", marks=pytest.mark.gpu),
    pytest.param(Setup(2, "gloo", "cuda"), id="one-card-2", marks=pytest.mark.gpu),
]
# Of the output, and of the gradients.
BOUNDS = {torch.float32: (2e-6, 5e-6), torch.bfloat16: (3e-3, 6e-3)}


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    started = Processes(lambda: tmp_path_factory.mktemp("ranks"))
    yield started
    started.stop()


@pytest.fixture(params=SETUPS)
def on_ranks(request, processes):
    return lambda function, **arguments: processes.run(function, request.param, **arguments)


def divided(length, layout, group):
    if layout == "ragged":  # the first rank has one token, and the last has most
        lengths = [1, 40, 7][: dist.get_world_size(group) - 1]
        return Shards([*lengths, length - sum(lengths)], group=group)
    return Shards(length, zigzag=layout == "zigzag", group=group)


def leaf(x):
    return x.detach().clone().requires_grad_()


def summed(x, group):
    x = x.float().contiguous()
    dist.all_reduce(x, group=group)
    return x


def assert_near(name, actual, expected, bound):
    error = reference.relative_error(actual, expected)
    assert error <= bound, f"{name}: {error}"


def assert_lse_near(actual, expected):
    np.testing.assert_allclose(reference.to_numpy(actual), expected, rtol=0, atol=3e-5)


def masks(kind, device, heads, length):
    """For foveal, and for the reference."""
    count = -(-length // 16)
    keep = coin_flips(device, (1, heads, count, count), 0.5)
    if kind == "boolean":
        return (coin_flips(device, (1, heads, length, length), 0.5),) * 2
    if kind == "flex":
        from torch.nn.attention.flex_attention import create_block_mask, create_mask

        def near(_batch, head, query, key):
            return (query - key).abs() <= 14 - head  # no block is full, so each head has its own

        sizes = (length, length, device)
        mask = foveal.BlockMask.from_flex(create_block_mask(near, 1, 1, *sizes, 16))
        return mask, create_mask(near, 1, heads, *sizes)
    if kind == "blocks":
        mask = foveal.BlockMask.from_blocks(keep, block=16)
    else:
        indices = keep.int().argsort(dim=-1, descending=True, stable=True)
        mask = foveal.BlockMask.from_indices(indices, keep.sum(-1), kv_blocks=count, block=16)
    dense = keep.repeat_interleave(16, 2).repeat_interleave(16, 3)
    return mask, dense[..., :length, :length]


def check_attention(
    group, device, method, layout="plain", heads=(8, 4), lengths=(101, 101), half=False, **options
):
    dtype = torch.bfloat16 if half or device == "cuda" else torch.float32
    packed = "cu_seqlens_q" in options
    batch, dim = ((), 0) if packed else ((2,), 1)
    rows, keys = (*batch, lengths[0], heads[0]), (*batch, lengths[1], heads[1])
    shapes = (*rows, 64), (*keys, 64), (*keys, 64), (*rows, 64), rows, heads[:1]
    q, k, v, d_out, d_lse, sinks = gaussians(device, *shapes, dtype=dtype)
    d_lse, sinks = d_lse.float(), sinks.float() if options.pop("sinks", False) else None
    for name, value in options.items():
        options[name] = torch.tensor(value, device=device) if isinstance(value, list) else value
    mask = dense_mask = {}
    if kind := options.pop("mask", None):
        mask, dense_mask = ({"mask": each} for each in masks(kind, device, heads[0], lengths[0]))

    shards, kv_shards = (divided(length, layout, group) for length in lengths)
    local = [leaf(shards.shard(q, dim)), *(leaf(kv_shards.shard(x, dim)) for x in (k, v))]
    local_sinks = None if sinks is None else leaf(sinks)
    out, lse = getattr(distributed, f"{method}_attention")(
        *local, shards, kv_shards=kv_shards, sinks=local_sinks, return_lse=True, **mask, **options
    )
    ((out * shards.shard(d_out, dim)).sum() + (lse * shards.shard(d_lse, dim)).sum()).backward()
    assert out.dtype == dtype
    out, lse, d_q = (shards.gather(x.detach(), dim) for x in (out, lse, local[0].grad))
    d_k, d_v = (kv_shards.gather(x.grad, dim) for x in local[1:])
    d_sinks = None if sinks is None else summed(local_sinks.grad, group)
    if shards.rank != shards.ranks - 1:
        return

    options |= dense_mask | {"sinks": sinks}
    expected = reference.attention(q, k, v, return_lse=True, **options)
    assert_near("out", out, expected[0], BOUNDS[dtype][0])
    assert_lse_near(lse, expected[1])
    gradients = reference.attention_backward(d_out, q, k, v, *expected, d_lse=d_lse, **options)
    for name, actual in zip(gradients._fields, (d_q, d_k, d_v, d_sinks), strict=True):
        if actual is not None:
            assert_near(name, actual, getattr(gradients, name), BOUNDS[dtype][1])


SHARED_CASES = {
    "uneven": {},
    "even-bf16": {"lengths": (96, 96), "half": True},
    "causal-zigzag": {"layout": "zigzag", "causal": True},
    "causal-zigzag-bf16": {"layout": "zigzag", "causal": True, "half": True, "heads": (4, 1)},
    "causal-ragged": {"layout": "ragged", "causal": True},
    "tiny-zigzag": {"layout": "zigzag", "causal": True, "lengths": (5, 5)},
    "window-sinks": {"layout": "zigzag", "window": (30, 5), "sinks": True},
    "softcap": {"softcap": 2.0, "scale": 0.3, "causal": True, "window": (9, -1)},
    "more-keys": {"lengths": (37, 90), "causal": True, "layout": "zigzag"},
    "rows-with-no-key": {"lengths": (90, 21), "causal": True},
    "alibi": {"alibi_slopes": [2.0**-head for head in range(8)], "causal": True},
    "alibi-zigzag": {"alibi_slopes": [0.1] * 8, "layout": "zigzag", "lengths": (37, 90)},
}
ULYSSES_CASES = {
    "fewer-kv-heads-than-ranks": {"heads": (6, 2), "sinks": True},
    "uneven-heads": {"heads": (10, 5)},
    "boolean-mask": {"mask": "boolean", "kv_lens": [101, 33]},
    "block-mask": {"mask": "blocks", "heads": (6, 3)},
    "flex-mask": {"mask": "flex"},
    "block-lists": {"mask": "lists", "layout": "ragged"},
    "packed": {"cu_seqlens_q": [0, 9, 9, 101], "cu_seqlens_k": [0, 9, 9, 101], "causal": True},
}


@pytest.mark.parametrize("case", SHARED_CASES)
def test_ring(on_ranks, case):
    on_ranks(check_attention, method="ring", **SHARED_CASES[case])


@pytest.mark.parametrize("case", SHARED_CASES | ULYSSES_CASES)
def test_ulysses(on_ranks, case):
    on_ranks(check_attention, method="ulysses", **(SHARED_CASES | ULYSSES_CASES)[case])


def check_dropout(group, device, method, seed):
    """With the identity for v, the output shows the mask, which the gradients must follow too."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    q, k, d_out = gaussians(device, *[(1, 64, 4, 64)] * 3, dtype=dtype)
    v = torch.eye(64, device=device, dtype=dtype)[None, :, None].expand(q.shape)
    shards = divided(64, "zigzag", group)
    local = [leaf(shards.shard(x)) for x in (q, k, v)]
    torch.manual_seed(0)
    out = getattr(distributed, f"{method}_attention")(*local, shards, dropout=0.5, seed=seed)
    out.backward(shards.shard(d_out))
    out, *gradients = (shards.gather(x) for x in (out.detach(), *(x.grad for x in local)))

    kept = out.transpose(1, 2) != 0
    assert 0.48 < kept.double().mean() < 0.52
    patches = kept.unfold(2, 8, 8).unfold(3, 8, 8).reshape(-1, 64)
    assert len(patches.unique(dim=0)) == len(patches)  # no two calls have the same mask
    exact = [leaf(x.double()) for x in (q, k, v)]
    weights = (torch.einsum("bqhd,bkhd->bhqk", *exact[:2]) / 8).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", 2 * weights * kept, exact[2])
    assert_near("out", out, expected, BOUNDS[dtype][0])
    wanted = torch.autograd.grad(expected, exact, d_out.double())
    for name, actual, gradient in zip("qkv", gradients, wanted, strict=True):
        assert_near(name, actual, gradient, BOUNDS[dtype][1])


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_dropout(on_ranks, method, seed):
    on_ranks(check_dropout, method=method, seed=seed)


def check_huge_scores(group, device):
    """Every score is 3072^2 * 8, and ranks hold unequal numbers of keys."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    d_out, q, k, v = large_logits.inputs(device, dtype, 61, 61)
    q, k = torch.full_like(q, 3072), torch.full_like(k, 3072)
    options = {"causal": True, "sinks": torch.tensor([8 * 3072.0**2, 1], device=device)}
    shards = divided(61, "ragged", group)
    local = large_logits.differentiate(
        functools.partial(distributed.ring_attention, shards=shards, return_lse=True),
        *map(shards.shard, (d_out, q, k, v)),
        **options,
    )
    actual = {name: shards.gather(local[name]) for name in ("out", "k", "v")}
    actual["sinks"] = summed(local["sinks"], group)
    d_q = shards.gather(local["q"])
    expected = large_logits.differentiate(large_logits.math_attention, d_out, q, k, v, **options)
    large_logits.assert_match(actual, expected, dtype)
    # The keys' mean cancels in d_q, so its rounding is measured against d_k.
    assert (d_q - expected["q"]).norm() <= BOUNDS[dtype][1] * expected["k"].norm()


def test_ring_with_huge_scores(on_ranks):
    on_ranks(check_huge_scores)


def check_video(group, device, gate_per_token):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    grid, rows, keys = (5, 5, 7), (1, 175, 6, 64), (1, 175, 2, 64)
    gate_shape = (1, 175, 1, 64) if gate_per_token else (6, 64)
    q, k, v, gate, d_out = gaussians(device, rows, keys, keys, gate_shape, rows, dtype=dtype)
    shards = Shards(175, group=group)
    local = [leaf(shards.shard(x)) for x in (q, k, v)]
    local_gate = leaf(shards.shard(gate) if gate_per_token else gate)
    out, own_blocks = distributed.ulysses_video_sparse_attention(
        *local, shards, gate=local_gate, grid=grid, topk=3, return_blocks=True
    )
    (out * shards.shard(d_out)).sum().backward()
    _, blocks = foveal.video_sparse_attention(q, k, v, grid=grid, topk=3, return_blocks=True)
    with torch.no_grad():
        again = distributed.ulysses_video_sparse_attention(
            *local, shards, gate=local_gate, grid=grid, blocks=blocks
        )
    out, again, *gradients = (
        shards.gather(x.detach()) for x in (out, again, *(y.grad for y in local))
    )
    d_gate = shards.gather(local_gate.grad) if gate_per_token else summed(local_gate.grad, group)

    own = distributed.ulysses_heads(6, 2, shards)[shards.rank].own
    assert torch.equal(own_blocks, blocks[:, own.start : own.stop])
    options = {"grid": grid, "gate": gate, "blocks": blocks}
    expected = reference.video_sparse_attention(q, k, v, **options)
    assert_near("out", out, expected, BOUNDS[dtype][0])
    assert_near("out from blocks", again, expected, BOUNDS[dtype][0])
    *exact, exact_gate = reference.video_sparse_attention_backward(d_out, q, k, v, **options)
    exact.append(exact_gate.sum(2, keepdims=True) if gate_per_token else exact_gate.sum((0, 1)))
    for name, actual, wanted in zip("qkvg", (*gradients, d_gate), exact, strict=True):
        assert_near(name, actual, wanted, BOUNDS[dtype][1])


@pytest.mark.parametrize("gate_per_token", [True, False])
def test_ulysses_video(on_ranks, gate_per_token):
    on_ranks(check_video, gate_per_token=gate_per_token)


def check_delta_rule(group, device, packed_kda):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    bound, gradient_bound, gate_bound = (
        (5e-3, 8e-3, 4e-2) if device == "cuda" else (1e-5, 2e-5, 1e-4)
    )
    rows, dim = ((75,), 0) if packed_kda else ((2, 75), 1)
    gates = (*rows, 4, 32) if packed_kda else (*rows, 4)
    shapes = (*rows, 2, 32), (*rows, 2, 32), (*rows, 4, 16), gates, (*rows, 4)
    *inputs, d_out = gaussians(device, *shapes, shapes[2], dtype=dtype)
    others = (4,), (4 * 32 if packed_kda else 4,), (2, 4, 16, 32), (2, 4, 16, 32)
    a_log, dt_bias, state, d_final = gaussians(device, *others, dtype=torch.float32, seed=1)
    gate = {"A_log": leaf(a_log - 2), "dt_bias": leaf(dt_bias)}
    options = {"decay": foveal.Softplus(**gate), "normalize_qk": True, "sigmoid_beta": True}
    if packed_kda:
        options["cu_seqlens"] = torch.tensor([0, 30, 75], device=device)
    shards = Shards(75, zigzag=packed_kda, group=group)
    own = list(distributed.ulysses_heads(4, 2, shards)[shards.rank].own)
    local, own_state = [leaf(shards.shard(x, dim)) for x in inputs], leaf(state[:, own])
    out, final = distributed.ulysses_delta_rule(*local, shards, state=own_state, **options)
    torch.autograd.backward((out, final), (shards.shard(d_out, dim), d_final[:, own]))
    out = shards.gather(out, dim)
    names = ("q", "k", "v", "g", "beta")
    gradients = {name: shards.gather(x.grad, dim) for name, x in zip(names, local, strict=True)}
    gradients |= {name: summed(x.grad, group) for name, x in gate.items()}

    expected, expected_state = reference.delta_rule(*inputs, state=state, **options)
    assert_near("out", out, expected, bound)
    assert_near("state", final, expected_state[:, own], bound)
    expected = reference.delta_rule_backward(
        d_out, *inputs, state=state, d_final_state=d_final, **options
    )
    assert_near("d_state", own_state.grad, expected["state"][:, own], gradient_bound)
    for name, gradient in gradients.items():
        assert_near(name, gradient, expected[name], gate_bound if name in gate else gradient_bound)


@pytest.mark.parametrize("packed_kda", [True, False])
def test_ulysses_delta_rule(on_ranks, packed_kda):
    on_ranks(check_delta_rule, packed_kda=packed_kda)


def check_shards(group, device):
    shards = Shards(4 * dist.get_world_size(group), zigzag=True, group=group)
    positions, rank = torch.arange(shards.length, device=device), shards.rank
    local = shards.shard(positions, 0)
    x = leaf(local.float()[None])
    (shards.gather(x, -1) * positions * (rank + 1)).sum().backward()
    whole = shards.gather(local, 0)
    last = shards.length - 1
    assert local.tolist() == [2 * rank, 2 * rank + 1, last - 2 * rank - 1, last - 2 * rank]
    assert torch.equal(whole, positions)
    assert torch.equal(x.grad[0], local.float() * sum(range(shards.ranks + 1)))


def test_shard_and_gather(on_ranks):
    on_ranks(check_shards)


@pytest.fixture
def alone(monkeypatch):
    """A group of this process, where torch.compile has often started already."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_transfers_stay_out_of_compiled_graphs(alone):
    shards = Shards(torch.tensor([7]))
    (x,) = gaussians("cpu", (1, 7, 2, 16), dtype=torch.float32)
    traced = []

    def recording(graph, _inputs):
        traced.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    @torch.compile(backend=recording)
    def layer(x):
        return shards.gather(distributed.ring_attention(2 * x, x, x, shards))

    assert torch.allclose(layer(x), foveal.attention(2 * x, x, x), atol=1e-5)
    assert "mul" in traced
    assert not [name for name in traced if "attention" in name or "as_strided" in name]


def check_hop(group, device):
    """With one rank it sends to itself, which is as much of NCCL's ring as one card can run."""
    shards = Shards(8, group=group)
    before = (shards.rank - 1) % shards.ranks

    def tokens(rank):
        return gaussians(device, (2, 100 + rank, 8), (2, 100 + rank, 16), seed=rank)

    received = Hop(tokens(shards.rank), shards, 100 + before).wait()
    assert all(map(torch.equal, received, tokens(before)))


def test_a_hop_reaches_the_next_rank(on_ranks):
    on_ranks(check_hop)


def check_refusals(group, device):
    shards = Shards(8, group=group)
    q = torch.zeros(1, 2, 4, 16)
    ring, ulysses = distributed.ring_attention, distributed.ulysses_attention
    video, delta = distributed.ulysses_video_sparse_attention, distributed.ulysses_delta_rule
    refusals = [
        (lambda: Shards(3), "length must be at least the 4 ranks, got 3"),
        (lambda: Shards([1, 2]), r"for each of 4 ranks, got \[1, 2\]"),
        (lambda: Shards([1, 2, 3, 4], zigzag=True), "one integer with zigzag"),
        (lambda: Shards(8, group=[0, 1]), "group must be a ProcessGroup"),
        (lambda: shards.shard(q), "x must have the whole length, 8, on axis 1"),
        (lambda: ring(q[:, :1], q, q, shards), r"q must have rank \d's length, 2, on axis 1"),
        (lambda: ring(q, q, q, 8), "shards must be a Shards, got int"),
        (lambda: ring(q, q, q, shards, window=(-5, 0)), "window"),
        (lambda: ring(q, q[:, :, :3], q[:, :, :3], shards), "heads"),
        (lambda: ring(q, foveal.quantize(q), q, shards), "k must be a torch.Tensor, got Quantized"),
        (lambda: ulysses(*[q[:, :, :3]] * 3, shards), "a head for each of 4 ranks, got 3"),
        (lambda: ulysses(q, q, q[:, :, :2], shards), "v must have 4 heads on axis 2"),
        (lambda: ulysses(q, q, q, shards, sinks=torch.zeros(5)), "sinks must have all 4 heads"),
        (lambda: ulysses(q, q, q, shards, sinks=torch.zeros(1)), "sinks must have all 4 heads"),
        (lambda: ulysses(q, q, q, shards, mask=torch.ones(8, 8)), "mask must have 4 axes"),
        (lambda: ulysses(q, q, q, shards, out=q), "out must be None"),
        (lambda: video(q, q, q, shards, gate=torch.ones(1, 8, 4, 16)), "gate must broadcast"),
        (lambda: delta(q, q, q, q[..., :2, 0], q[..., 0], shards), "g must have 4 heads"),
    ]
    for call, message in refusals:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    check_shards(group, device)  # the group still works


def test_bad_input(processes):
    processes.run(check_refusals, Setup(4))


def test_every_head_has_one_rank_and_reads_its_own_kv_head():
    for kv_heads, size, ranks in itertools.product(range(1, 10), range(1, 10), range(1, 17)):
        if kv_heads * size < ranks:
            continue
        shares = distributed.ulysses_heads(kv_heads * size, kv_heads, SimpleNamespace(ranks=ranks))
        assert len(shares) == ranks
        assert [head for each in shares for head in each.own] == list(range(kv_heads * size))
        for own, shared in shares:
            local_size = len(own) // len(shared)
            assert [h // size for h in own] == [shared[i // local_size] for i in range(len(own))]


def check_zigzag_balance(group, device):
    shards = Shards(80, zigzag=True, group=group)
    for step in range(1, shards.ranks):
        ((rows, keys, options),) = RingPlan(shards, shards, None, 0).calls(step)
        assert ((rows.stop - rows.start) * (keys.stop - keys.start), options) == (200, {})


def test_a_causal_zigzag_has_one_unmasked_call_of_one_size_at_each_later_step(processes):
    processes.run(check_zigzag_balance, Setup(4))
