"""The registered ops: opcheck, torch.compile, tracing and CUDA graphs."""

import numpy as np
import pytest

from torch_programs import PROGRAMS, dense_inputs, qkv, results_of
from torch_support import captured, gaussians, integers, on_each_device, relative_error, torch
from vllm_support import Batch

# isort: split
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import foveal
from foveal._operation import EAGER_OPS, TORCH_OPS
from foveal.compat import fastvideo_kernel, flash_attn, flash_attn_interface, flashinfer, sglang

pytestmark = pytest.mark.filterwarnings("error:.*Dynamo")


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "foveal":
            self.calls.setdefault(op, arguments)
        return op(*arguments, **(keywords or {}))


def assert_alike(actual, expected):
    """Gradients from several uses of a tensor may be summed in another order."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(ours, theirs.double()) < (1e-2 if ours.is_floating_point() else 1e-9)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@on_each_device
def test_every_op_passes_opcheck(device):
    with Recorder() as recorder:
        for name in PROGRAMS:
            results_of(name, device, 130)
    assert set(recorder.calls) >= set(TORCH_OPS.values())  # the drop-ins add one
    for op, arguments in recorder.calls.items():
        checks = ["test_faketensor", "test_autograd_registration"]
        if not has_fp8(arguments) and "quantize" not in op.name():  # which opcheck cannot compare
            checks.append("test_schema")
        if op is TORCH_OPS["attention"] and device == "cpu":  # compiling covers it for the others
            checks.append("test_aot_dispatch_dynamic")
        learns = "backward" not in op.name()
        arguments = tree_map_only(
            torch.Tensor,
            lambda x, on=learns: x.detach().requires_grad_(on and x.requires_grad),
            arguments,
        )
        torch.library.opcheck(op, arguments, test_utils=checks)


def has_fp8(arguments):
    return any(getattr(x, "dtype", None) == torch.float8_e4m3fn for x in arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_every_length(name):
    # With duck shapes, torch gives one symbol to any sizes that happen to be equal.
    patch = torch.fx.experimental._config.patch
    compiled = torch.compile(PROGRAMS[name][0], fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((390, "default"), (680, "fail_on_recompile")):
        with torch.compiler.set_stance(stance), patch(use_duck_shape=False):
            actual = results_of(name, "cpu", length, compiled)
        assert_alike(actual, results_of(name, "cpu", length))


def test_the_other_drop_ins_and_constructors_trace():
    q, k, v = (x[0] for x in qkv("cpu", 128, kv_heads=4))
    offsets, rows = integers([0, 128], "cpu"), integers([0, 1, 2], "cpu")
    wrapper = flashinfer.BlockSparseAttentionWrapper(q)
    flex = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 128, 128, "cpu", 64)
    batch = Batch.of("cpu", "decode")

    def program(q, k, v, cache):
        wrapper.plan(rows, rows[:2], 128, 128, 64, 64, 4, 4, 64, causal=True, q_data_type=q.dtype)
        sizes = fastvideo_kernel.build_vsa_metadata((4, 4, 8), device="cpu")["variable_block_sizes"]
        lists = [rows[:2].view(1, 1, 2, 1)], [rows[1].expand(1, 1, 2)], [sizes]
        tables = {
            "rotary_cos": k[:, 0, :16],
            "rotary_sin": k[:, 1, :16],
            "cache_seqlens": rows[1:2],
        }
        q, k, v, step = q[None], k[None], v[None], q[None, :2]
        return (
            wrapper.run(q[0], k[0], v[0]),
            foveal.attention(q, k, v, mask=foveal.BlockMask.from_flex(flex)),
            fastvideo_kernel.block_sparse_attn_varlen(q[0], k[0], v[0], offsets, offsets, *lists),
            *flash_attn_interface.flash_attn_combine(q, k[..., 0].float()),
            flash_attn.flash_attn_with_kvcache(step, *cache.unbind(), step, step, **tables),
            sglang.fused_recurrent_kda(q, k, v, -q.abs(), k[..., 0].sigmoid())[0],
            batch.attend(batch.select(2)),
        )

    compiled = torch.compile(program, fullgraph=True, backend="eager")
    assert_alike(*(f(q, k, v, q.new_zeros(2, 1, 8, 4, 64)) for f in (compiled, program)))


def decode_step(q, k, k_cache, v_cache, table, lengths, slots):
    foveal.append_kv(k, k, k_cache, v_cache, slots)
    return foveal.paged_attention(q, k_cache, v_cache, table, lengths)


@on_each_device
def test_inductor_updates_a_cache_in_place(device):
    q, k, *caches = gaussians(device, (1, 4, 64), (1, 2, 64), *[(2, 16, 2, 64)] * 2)
    copies = [x.clone() for x in caches]
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    # The graph has no loop of Inductor's own, so it need not probe the C++ compiler.
    options = {"triton.cudagraphs": device == "cuda", "cpp.vec_isa_ok": False}
    compiled = torch.compile(decode_step, fullgraph=True, options=options)
    for length in (15, 16, 17, 18):
        indices = [integers(x, device) for x in ([[0, 1]], [length], [length - 1])]
        with torch.no_grad():
            out = compiled(q, k * length, *caches, *indices)
        assert torch.equal(out, decode_step(q, k * length, *copies, *indices))
        assert torch.equal(caches[0], copies[0])


def test_descriptors_cross_a_graphs_edges():
    scipy = pytest.importorskip("scipy.sparse")
    q, k, v, _, visible, keep, _ = dense_inputs("cpu", 70)
    matrix = foveal.BlockMask.from_bsr(scipy.csr_array(visible[0, 0].numpy()))

    def first(q, k, v, keep):
        state = foveal.attention_state(q, k, v, mask=matrix)
        return state, foveal.quantize(q), foveal.BlockMask.from_blocks(keep, block=32)

    def second(state, fp8, mask):
        return state.out, foveal.attention(fp8, fp8, fp8, mask=mask)

    one, two = (torch.compile(f, fullgraph=True, backend="eager") for f in (first, second))
    assert_alike(two(*one(q, k, v, keep)), second(*first(q, k, v, keep)))


@pytest.mark.parametrize(
    ("scale", "fullgraph"), [(np.float64(0.1), True), (np.float32(0.1), False)]
)
def test_numpy_scalars_compile(scale, fullgraph):
    q, k, v = qkv("cpu", 9)
    left = np.int64(3)

    def layer(q):
        return foveal.attention(q, k, v, scale=scale, window=(left, 0))

    assert torch.equal(torch.compile(layer, fullgraph=fullgraph, backend="eager")(q), layer(q))


def test_a_compiled_step_runs_an_eager_backward_pass():
    q, k, v = qkv("cpu", 9)
    loss = foveal.attention(q.requires_grad_(), k, v).sum()

    def step(loss):
        return torch.autograd.grad(loss, q, retain_graph=True)[0]

    assert torch.equal(torch.compile(step, backend="eager")(loss), step(loss))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_a_transform_is_refused_by_name(transform):
    q, k, v = qkv("cpu", 9)
    lse = q[..., 0].float()
    calls = {
        "q": lambda x: foveal.attention(x.view_as(q), k, v).sum(),
        "acc": lambda x: foveal.State.from_output(x.view_as(q), lse).out.sum(),
    }
    for name, call in calls.items():
        with pytest.raises(NotImplementedError, match=f"^{name} is inside a torch.func"):
            transform(call)(q)


def test_a_trace_of_real_tensors_holds_the_op():
    q, k, v = qkv("cpu", 9)
    graph = make_fx(lambda q, k, v: foveal.attention(q, k, v))(q, k, v)
    assert torch.equal(graph(-q, k, v), foveal.attention(-q, k, v))


def test_subclasses_see_the_op_and_meta_tensors_get_shapes():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords)

    q, k, v = qkv("cpu", 9)
    assert torch.equal(foveal.attention(q, k, v.as_subclass(Watched)), foveal.attention(q, k, v))
    assert TORCH_OPS["attention"] in seen
    out, lse = foveal.attention(*(x.to("meta") for x in (q, k, v[..., :8])), return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((1, 9, 4, 8), (1, 9, 4), True)


def test_eager_inference_takes_no_op(monkeypatch):
    for op in TORCH_OPS:
        monkeypatch.setitem(TORCH_OPS, op, None)
        monkeypatch.setitem(EAGER_OPS, op, None)
    with torch.no_grad():
        for program, make_inputs, _ in PROGRAMS.values():
            assert all(x.isfinite().all() for x in program(*make_inputs("cpu", 130)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": torch.tensor(1.0)}, TypeError, "^scale must be a number, got Tensor"),
        ({"q_offset": 1.5}, TypeError, "^q_offset must be an integer, got float"),
        ({"kv_lens": [3]}, TypeError, "^kv_lens must be a torch.Tensor"),
        ({"kv_lens": torch.tensor([10])}, ValueError, r"^kv_lens\[0\] is 10"),
        ({"sinks": torch.ones(4, device="meta")}, ValueError, "^sinks must be on q's .* got meta"),
        ({"out_dtype": torch.int32}, TypeError, "^out_dtype must be"),
    ],
)
def test_bad_input_to_an_op(options, error, message):
    q, k, v = qkv("cpu", 9)
    v = v.as_subclass(type("Subclass", (torch.Tensor,), {}))
    with pytest.raises(error, match=message):
        foveal.attention(q.requires_grad_(), k, v, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_cuda_graph_replays_the_ops(name):
    program, make_inputs, learned = PROGRAMS[name]
    inputs = make_inputs("cuda", 390)

    def step():
        fresh = [x.clone().requires_grad_(index < learned) for index, x in enumerate(inputs)]
        with Recorder():  # so that every call takes its op
            results = program(*fresh)
        if learned:
            results = torch.autograd.grad(results, fresh[:learned], [x.detach() for x in results])
        return [x.detach() for x in results]

    replay = captured(step)
    inputs[0].neg_()
    assert_alike(replay(), step())
