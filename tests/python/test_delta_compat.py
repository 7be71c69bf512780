"""The SGLang and FLA drop-ins, called as those libraries are."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from delta_support import assert_near  # noqa: E402
from foveal import Bounded, Softplus, reference  # noqa: E402
from foveal.compat import fla, sglang  # noqa: E402
from support import assert_same  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def offsets(*lengths, dtype=torch.int32):
    return torch.tensor(np.cumsum([0, *lengths]), dtype=dtype)


class Kimi:
    """Packed inputs as SGLang's own tests draw them."""

    def __init__(self, lengths, heads=8, mean_a_log=-1.5, state_size=0.05):
        shape = (sum(lengths), heads, 128)
        q, k = torch.nn.functional.normalize(torch.randn(2, *shape), dim=-1)
        self.qkv = [x.bfloat16() for x in (q, k, torch.randn(shape))]
        self.raw, self.beta = torch.randn(shape), torch.randn(shape[:2]).sigmoid()
        self.a_log = mean_a_log + 0.5 * torch.randn(heads)
        self.dt_bias = 0.1 * torch.randn(heads, 128)
        self.g = -self.a_log.exp()[:, None] * torch.nn.functional.softplus(self.raw + self.dt_bias)
        self.h0 = state_size * torch.randn(len(lengths), heads, 128, 128)
        self.cu = offsets(*lengths)

    def exact(self, g=None, **options):
        arrays = (*self.qkv, self.g if g is None else g, self.beta)
        return reference.delta_rule(*arrays, **{"state": self.h0, "cu_seqlens": self.cu} | options)

    def chunked(self, g=None, **options):
        g, h0 = self.g if g is None else g, options.pop("h0", self.h0)
        return sglang.chunk_kda_cutedsl(*self.qkv, g, self.beta, h0, self.cu, 128**-0.5, **options)

    def recurrent(self):
        q, k, v = (x.float()[None] for x in self.qkv)
        o, state = sglang.fused_recurrent_kda(
            q=q,
            k=k,
            v=v,
            g=self.g[None],
            beta=self.beta[None],
            initial_state=self.h0,
            inplace_final_state=False,
            use_qk_l2norm_in_kernel=False,
            cu_seqlens=self.cu.long(),
        )
        return o[0], state


def assert_both_near(actual, expected, dtype="bfloat16"):
    for one, wanted in zip(actual, expected, strict=True):
        assert_near(one, wanted, dtype)


@pytest.mark.parametrize("sequences", [1, 5, 257])
def test_sglang_chunks_agree_with_its_recurrence(device, sequences):
    lengths = np.random.default_rng(sequences).integers(1, 130, sequences).tolist()
    data = Kimi(lengths, heads=8 if sequences < 100 or device == "cuda" else 1)
    h0 = data.h0.clone()
    indices, chunk_offsets, total_chunks, total = sglang.prepare_metadata(data.cu)
    assert total == total_chunks.item() == sum(-(-length // 64) for length in lengths)
    torch.testing.assert_close(chunk_offsets, sglang.prepare_chunk_offsets(data.cu, 64).int())
    torch.testing.assert_close(indices[:total], sglang.prepare_chunk_indices(data.cu, 64))

    o, ht = data.chunked()
    recurrent = data.recurrent()
    assert (o.dtype, ht.dtype, recurrent[0].dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_both_near((o, ht), recurrent)
    assert torch.equal(data.h0, h0)
    if sequences < 100:
        assert_both_near(recurrent, data.exact(), "float32")


def test_sglang_activates_a_raw_gate(device):
    data = Kimi([256], state_size=0)
    raw = data.chunked(data.raw, A_log=data.a_log, dt_bias=data.dt_bias)
    assert_both_near(raw, data.exact())
    torch.testing.assert_close(raw, data.chunked(), atol=2e-3, rtol=1e-2)
    bounded = data.chunked(data.raw, A_log=data.a_log, lower_bound=-5.0)
    assert_both_near(bounded, data.exact(data.raw, decay=Bounded(-5, data.a_log)))


def test_sglang_activates_a_raw_beta(device):
    data = Kimi([70], heads=2, state_size=0)
    batched = [x[None] for x in (*data.qkv, data.g, data.beta.logit())]
    assert_near(sglang.chunk_kda(*batched, beta_is_raw=True)[0], data.exact()[0])


def test_sglang_with_a_realistically_strong_gate(device):
    data = Kimi([128], mean_a_log=1.5, state_size=0)
    assert_both_near(data.chunked(), data.exact())


def test_sglang_numbers_the_chunks_after_an_empty_sequence(device):
    cu = offsets(128, 0, 128, dtype=torch.int64)
    indices = sglang.prepare_chunk_indices(cu, 64)
    assert (indices.tolist(), indices.dtype) == ([[0, 0], [0, 1], [2, 0], [2, 1]], torch.int64)
    assert sglang.prepare_chunk_offsets(cu, 64).tolist() == [0, 2, 2, 4]
    indices, chunk_offsets, _, total = sglang.prepare_metadata(offsets(0, 0))
    assert (indices.shape, chunk_offsets.tolist(), total) == ((0, 2), [0, 0, 0], 0)


def test_sglang_updates_only_the_indexed_slots(device):
    data = Kimi([70, 5, 130], heads=2)
    before, slots = torch.randn(5, 2, 128, 128), torch.tensor([3, -1, 0], dtype=torch.int32)
    expected = data.exact(state=before, state_slots=slots)
    first, second = before.clone(), before.clone()
    o, ht = data.chunked(h0=first, h0_indices=slots)
    assert ht is first
    batched = [x[None] for x in (*data.qkv, data.g, data.beta)]
    other_o, h = sglang.chunk_kda(
        *batched, None, second, slots, cu_seqlens=data.cu, output_intermediate_states=True
    )
    for results in ((o, first), (other_o[0], second)):
        assert_both_near(results, expected)
        assert torch.equal(results[1][[1, 2, 4]], before[[1, 2, 4]])
    assert (h.shape, h.dtype) == ((1, 6, 2, 128, 128), torch.bfloat16)
    assert_near(h[0, [0, 3]], before[[3, 0]])


@pytest.mark.parametrize("returns_chunks", [False, True])
def test_sglang_tracks_states_with_the_padded_tables_of_its_graphs(device, returns_chunks):
    data = Kimi([130, 64, 70, 5, 0, 20], heads=1, mean_a_log=-4)
    cu = data.cu[:-1]  # the last 20 tokens fill the bucket
    pool, slots = data.h0.clone(), torch.tensor([1, 0, 2, 3, -1], dtype=torch.int32)
    where = {"state": pool.clone(), "state_slots": slots, "cu_seqlens": cu}
    expected = reference.delta_rule_results(
        *data.qkv, data.g, data.beta, **where, chunk_states=np.zeros((7, 1, 128, 128))
    )
    tracked, chunks = torch.full((5, 1, 128, 128), 7.0), torch.tensor([2, 1, 0, -1, 0]).int()
    results = sglang.chunk_kda(
        *(x[None] for x in (*data.qkv, data.g, data.beta)),
        initial_state=pool,
        initial_state_indices=slots,
        cu_seqlens=cu,
        output_intermediate_states=returns_chunks,
        track_state=tracked,
        track_chunk_idx=chunks,
        chunk_indices=sglang.prepare_chunk_indices(cu, 64, 9),
        chunk_offsets=sglang.prepare_chunk_offsets(cu, 64),
    )
    assert_near((results[0] if returns_chunks else results)[0], expected["out"])
    assert_near(pool, expected["state"])
    assert_near(tracked[0], expected["chunk_states"][2])
    assert torch.equal(tracked[2], data.h0[2])  # unrounded
    assert (tracked[[1, 3, 4]] == 7).all()
    if returns_chunks:
        assert (results[1].shape, results[1].dtype) == ((1, 9, 1, 128, 128), torch.bfloat16)
        assert_near(results[1][0, :7], expected["chunk_states"])


def test_sglang_tracks_states_of_a_batch_that_is_not_packed(device):
    arrays = raw_inputs(True, tokens=70)
    arrays["g"] = -arrays["g"].abs() / 50
    tracked = torch.full((2, 2, 64, 64), torch.nan)
    options = {"use_qk_l2norm_in_kernel": True, "beta_is_raw": True}
    sglang.chunk_kda(**arrays, **options, track_state=tracked, track_chunk_idx=offsets(1))
    _, expected = reference.delta_rule(**{n: x[:, :64] for n, x in arrays.items()}, **OUR_FUSED)
    assert not tracked[0].any()
    assert_near(tracked[1], expected[1])


def test_sglang_pads_its_table_of_chunks(device):
    indices = sglang.prepare_chunk_indices(offsets(65, 0, 3), 64, max_num_chunks=5)
    assert indices.tolist() == [[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]]
    with pytest.raises(ValueError, match=r"max_num_chunks.* got 3"):
        sglang.prepare_chunk_indices(offsets(65, 0, 3).cpu(), 64, max_num_chunks=2)


def test_sglang_recurs_in_place_and_normalises_by_default(device):
    q, k, v, g = torch.randn(4, 3, 2, 2, 32)
    state = torch.randn(3, 2, 32, 32)
    expected = reference.delta_rule(
        q, k, v, -g.abs(), np.ones((3, 2, 2)), state=state, normalize_qk=True
    )
    results = sglang.fused_recurrent_kda(q, k, v, -g.abs(), initial_state=state)
    assert results[1] is state
    assert_both_near(results, expected, "float32")


def raw_inputs(per_channel, batch=2, tokens=70, key_dim=64):
    q, k = torch.randn(2, batch, tokens, 1, key_dim).bfloat16()
    g = torch.randn(batch, tokens, 2, *[key_dim] * per_channel).bfloat16()
    v, beta = torch.randn(batch, tokens, 2, 64).bfloat16(), torch.randn(batch, tokens, 2).bfloat16()
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta}


FUSED = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
OUR_FUSED = {"normalize_qk": True, "sigmoid_beta": True}


@pytest.mark.filterwarnings("ignore:transpose_state_layout")
@pytest.mark.parametrize("layout", [None, "state_v_first", "transpose_state_layout"])
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
@pytest.mark.parametrize(
    "name", ["chunk_kda", "fused_recurrent_kda", "chunk_gdn", "fused_recurrent_gdn"]
)
def test_fla(device, name, packed, layout):
    arrays = raw_inputs(name.endswith("kda"), 1 if packed else 2, key_dim=64 if packed else 32)
    a_log, dt_bias = torch.randn(2) - 3, torch.randn(arrays["g"][0, 0].numel())
    cu = offsets(66, 4, dtype=torch.int64) if packed else None
    state = torch.randn(2, 2, 64, arrays["k"].shape[-1])
    initial = state.clone() if layout else state.mT.contiguous()
    o, final = getattr(fla, name)(
        **arrays,
        **FUSED,
        **{layout or "a_keyword_of_the_model": True},
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=dt_bias,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=cu,
    )
    unbatched = {n: x[0] if packed else x for n, x in arrays.items()}
    options = {"decay": Softplus(a_log, dt_bias), "state": state, "cu_seqlens": cu}
    expected = reference.delta_rule(**unbatched, **OUR_FUSED, **options)
    assert final.is_contiguous()
    assert_both_near((o[0] if packed else o, final if layout else final.mT), expected)
    assert_same(initial if layout else initial.mT, state)


def test_fla_warns_of_the_layouts_old_name():
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        fla.chunk_kda(**raw_inputs(True, tokens=3), transpose_state_layout=True)


def test_fla_bounded_gate_and_intermediate_states(device):
    arrays = raw_inputs(True, key_dim=32)
    gate = {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -0.1}
    both = {"allow_neg_eigval": True, "scale": 0.5}
    o, final, h = fla.chunk_kda(**arrays, **FUSED, **gate, **both, return_intermediate_states=True)
    expected = reference.delta_rule_results(
        **arrays, **OUR_FUSED, **both, decay=Bounded(-0.1), chunk_states=np.zeros((4, 2, 64, 32))
    )
    assert (final, h.shape, h.dtype) == (None, (2, 2, 2, 32, 64), torch.bfloat16)
    assert_both_near((o, h.flatten(0, 1).mT), (expected["out"], expected["chunk_states"]))


@pytest.mark.parametrize("packed", [False, True])
def test_fla_returns_gated_deltanets_intermediate_states(device, packed):
    arrays = {n: x.half() for n, x in raw_inputs(False, 1, tokens=140, key_dim=32).items()}
    arrays["g"] = -arrays["g"].abs() / 20
    cu = offsets(70, 70) if packed else None
    o, _, h = fla.chunk_gated_delta_rule(
        **arrays, **FUSED, cu_seqlens=cu, return_intermediate_states=True, use_graph=False
    )
    chunks, unbatched = 4 if packed else 3, {n: x[0] if packed else x for n, x in arrays.items()}
    expected = reference.delta_rule_results(
        **unbatched, **OUR_FUSED, cu_seqlens=cu, chunk_states=np.zeros((chunks, 2, 64, 32))
    )
    assert (h.shape, h.dtype) == ((1, chunks, 2, 32, 64), torch.half)
    assert_both_near((o[0] if packed else o, h[0].mT), (expected["out"], expected["chunk_states"]))


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.fused_recurrent_kda, sglang.chunk_kda])
def test_a_gates_parameters_may_have_kimi_linears_shapes(device, function):
    arrays, a_log, dt_bias = raw_inputs(True), torch.randn(2) - 3, torch.randn(2, 64)
    arrays["beta"] = arrays["beta"].sigmoid()
    gate = {"A_log": a_log.view(1, 1, 2, 1), "dt_bias": dt_bias[None, None]}
    if function is not sglang.chunk_kda:
        gate["use_gate_in_kernel"] = True
    o = function(**arrays, **gate, use_qk_l2norm_in_kernel=True)
    expected, _ = reference.delta_rule(**arrays, decay=Softplus(a_log, dt_bias), normalize_qk=True)
    assert_near(o if function is sglang.chunk_kda else o[0], expected)


@pytest.mark.parametrize("q_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "like"),
    [
        (fla.fused_recurrent_kda, "v"),
        (fla.fused_recurrent_gdn, "v"),
        (fla.chunk_kda, "q"),
        (sglang.fused_recurrent_kda, "q"),
    ],
)
def test_inputs_of_different_types(device, function, like, q_dtype):
    arrays = raw_inputs(function is not fla.fused_recurrent_gdn, tokens=9)
    arrays |= {"q": arrays["q"].to(q_dtype), "v": arrays["v"].half()}
    arrays |= {"g": -arrays["g"].abs(), "beta": arrays["beta"].sigmoid()}
    o, _ = function(**arrays, use_qk_l2norm_in_kernel=True)
    assert o.dtype == arrays[like].dtype
    expected, _ = reference.delta_rule(**arrays, normalize_qk=True)
    assert_near(o, expected, str(o.dtype).removeprefix("torch."))


@pytest.mark.parametrize("given", [(), ("g",), ("gk",), ("g", "gk")], ids=str)
def test_fla_adds_the_decays_that_are_given(device, given):
    q, k, v, gk, beta = raw_inputs(True, tokens=5).values()
    decays = {"g": -beta.abs(), "gk": -gk.abs()}
    o, _ = fla.fused_recurrent_gdn(
        q, k, v, **{n: decays[n] for n in given}, use_qk_l2norm_in_kernel=True
    )
    g = decays["g"].float()[..., None] * ("g" in given) + decays["gk"] * ("gk" in given)
    assert_near(o, reference.delta_rule(q, k, v, g, torch.ones_like(beta), normalize_qk=True)[0])


SOME, STATES = torch.zeros(1), torch.zeros(2, 2, 64, 64)
TRACKED = {"track_state": STATES, "track_chunk_idx": offsets(0)}
REFUSED = [
    (fla.chunk_kda, {"cu_seqlens": offsets(3, 3)}, ValueError, "batch size of 1"),
    (fla.chunk_kda, {"initial_state": torch.zeros(3, 2, 64, 64)}, ValueError, "has 3 states"),
    (fla.chunk_kda, {"allow_neg_eigval": True}, ValueError, "^allow_neg_eigval"),
    (fla.chunk_kda, {"chunk_size": 16}, ValueError, "^`chunk_size` .*got 16"),
    (fla.chunk_gdn, {"chunk_size": 8}, ValueError, "^`chunk_size` .*got 8"),
    (fla.chunk_kda, {"state_v_first": True, "transpose_state_layout": True}, ValueError, "both"),
    (fla.chunk_kda, {"use_gate_in_kernel": True}, ValueError, "A_log or lower_bound"),
    (
        fla.chunk_kda,
        {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": -6},
        ValueError,
        "^safe_gate .*-6",
    ),
    (fla.chunk_kda, {"cp_context": object()}, NotImplementedError, "^cp_context"),
    (fla.chunk_gdn, {"head_first": True}, NotImplementedError, "^head_first"),
    (fla.chunk_gdn, {"gk": SOME}, NotImplementedError, "^gk"),
    (fla.fused_recurrent_gdn, {"gv": SOME}, NotImplementedError, "^gv"),
    (fla.fused_recurrent_kda, {"ssm_state_indices": SOME}, NotImplementedError, "^ssm_state"),
    (fla.fused_recurrent_kda, {"beta": 0.5}, TypeError, "^beta .*float"),
    (sglang.fused_recurrent_kda, {"cu_seqlens": offsets(3, 3)}, ValueError, "batch size of 1"),
    (sglang.fused_recurrent_kda, {"A_log": SOME}, NotImplementedError, "^A_log"),
    (sglang.fused_recurrent_kda, {"beta_is_raw": True}, NotImplementedError, "^beta_is_raw"),
    (fla.fused_recurrent_kda, {"inplace_final_state": True}, NotImplementedError, "^inplace_"),
    (fla.fused_recurrent_gdn, {"return_intermediate_states": True}, NotImplementedError, "^return"),
    (fla.chunk_kda, {"track_state": SOME}, NotImplementedError, "^track_state"),
    (sglang.chunk_kda, TRACKED | {"track_state": SOME}, ValueError, "^track_state .*shape"),
    (sglang.chunk_kda, TRACKED | {"track_state": None}, TypeError, "^track_state"),
    (sglang.chunk_kda, TRACKED | {"track_chunk_idx": None}, TypeError, "^track_chunk_idx"),
    (sglang.chunk_kda, TRACKED | {"track_chunk_idx": torch.zeros(2)}, TypeError, "^track_chunk"),
    (sglang.chunk_kda, TRACKED | {"track_state": STATES.half()}, TypeError, "^track_state .*32"),
    (sglang.chunk_kda, {"cp_context": object()}, NotImplementedError, "^cp_context"),
    (sglang.chunk_kda, {"initial_state_indices": offsets(1)}, ValueError, "no state"),
]


@pytest.mark.parametrize(("function", "changes", "kind", "message"), REFUSED)
def test_refusals(function, changes, kind, message):
    with pytest.raises(kind, match=message):
        function(**raw_inputs(True, tokens=3) | changes)
