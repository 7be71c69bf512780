"""foveal.jax under jit, against the fp64 reference."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.case import gaussian
from foveal.check.paged.token_case import TokenCase
from support import assert_close, assert_lse_close, assert_same, emulated, indices, qkv

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

import foveal.jax as fj  # noqa: E402

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
# The emulator takes its scratch from the handler, as a GPU does.
with_emulator = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("emulator", marks=pytest.mark.emulator), GPU], indirect=True
)


@pytest.fixture(params=["cpu", GPU])
def platform(request):
    kind = "gpu" if request.param == "gpu" else "cpu"
    if kind == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX cannot use the GPU")
    library = emulated() if request.param == "emulator" else contextlib.nullcontext()
    with library, jax.default_device(jax.devices(kind)[0]):
        yield request.param


def normal(*shape, dtype="bfloat16", seed=1):
    return gaussian(np.random.default_rng(seed), shape, dtype)


def to_host(tree):
    return jax.tree.map(np.asarray, tree)


def jitted(function, *arrays, **options):
    """Traces every array, in options too, and keeps the rest static."""
    traced = {
        name: value
        for name, value in options.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    }
    static = {name: value for name, value in options.items() if name not in traced}
    return to_host(jax.jit(functools.partial(function, **static))(*arrays, **traced))


def assert_gradients_close(actual, expected):
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.shape == exact.shape
        assert reference.relative_error(np.asarray(ours), exact) <= 6e-3


OPTIONS = {
    "plain": {},
    "options": {"causal": True, "window": (20, None), "q_offset": 7, "scale": 0.1, "softcap": 3},
    "arrays": {"sinks": normal(4, dtype="float32"), "kv_lens": indices(70, 9)},
    "alibi": {"alibi_slopes": abs(normal(2, 4, dtype="float32")) / 8},
    "boolean": {"mask": normal(2, 1, 40, 70) > 0},
    "additive": {"mask": normal(1, 4, 40, 70)},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_attention(platform, case):
    out, lse = jitted(fj.attention, *qkv(), return_lse=True, **OPTIONS[case])
    expected, expected_lse = reference.attention(*qkv(), return_lse=True, **OPTIONS[case])
    assert_close(out, expected)
    assert_lse_close(lse, expected_lse)


def test_packed(platform):
    arrays = qkv((90,), (90,), dtype="float16")
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), indices(0, 30, 30, 90))
    out = jitted(fj.attention, *arrays, out_dtype=jnp.float32, **offsets)
    assert out.dtype == np.float32
    assert_close(out, reference.attention(*arrays, **offsets), "float16")


@with_emulator
def test_block_mask(platform):
    keep = normal(2, 4, 3, 5) > 0
    out = jitted(fj.attention, *qkv(), mask=foveal.BlockMask.from_blocks(keep, block=16))
    dense = keep.repeat(16, 2).repeat(16, 3)[..., :40, :70]
    assert_close(out, reference.attention(*qkv(), mask=dense))


def test_scipy_mask_outside_jit(platform):
    sparse = pytest.importorskip("scipy.sparse")
    visible = normal(40, 70) > 0
    out = fj.attention(*qkv(), mask=foveal.BlockMask.from_bsr(sparse.csr_array(visible)))
    assert_close(np.asarray(out), reference.attention(*qkv(), mask=visible[None, None]))


def test_states_pass_between_programs(platform):
    q, k, v = qkv()
    sinks = normal(4, dtype="float32")
    first = jax.jit(fj.attention_state)(q, k[:, :30], v[:, :30])

    @jax.jit
    def finish(first):
        second = fj.State.from_output(*fj.attention(q, k[:, 30:], v[:, 30:], return_lse=True))
        merged = fj.merge([first, second], sinks=sinks)
        return merged.out, merged.lse, second.row_sum

    out, lse, row_sum = to_host(finish(first))
    expected, expected_lse = reference.attention(q, k, v, sinks=sinks, return_lse=True)
    assert_close(out, expected)
    assert_lse_close(lse, expected_lse)
    assert (row_sum == 1).all()


def test_fp8(platform):
    @jax.jit
    def attend(q, k, v):
        stored = fj.quantize(q), fj.quantize(k, per="tensor"), fj.quantize(v, scale=0.5)
        return stored, fj.attention(*stored)

    stored, out = to_host(attend(*qkv()))
    for ours, original in zip(stored, qkv(), strict=True):
        assert reference.relative_error(reference.dequantize(ours), original) < 3e-2
    assert reference.relative_error(out, reference.attention(*stored)) < 3e-2


@with_emulator
def test_video(platform):
    arrays, options = qkv((1, 175), (1, 175), 2, 1), {"grid": (5, 5, 7), "gate": 0.5}
    out, blocks = jitted(fj.video_sparse_attention, *arrays, topk=3, return_blocks=True, **options)
    assert blocks.shape == (1, 2, 8, 3)
    assert_close(out, reference.video_sparse_attention(*arrays, blocks=blocks, **options))


def test_paged_step_updates_a_donated_cache_in_place(platform):
    q, k, v = qkv((2,), (2,))
    caches = [normal(6, 128, 2, 64, seed=seed) for seed in (1, 2)]
    index_q, index_cache = normal(2, 2, 64), normal(6, 128, 64, seed=3)
    batch = np.array([[4, 0, 2], [1, 5, 3]], np.int32), indices(300, 130)
    slots = indices(2 * 128 + 43, 5 * 128 + 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(caches):
        caches = fj.append_kv(k, v, *caches, slots)
        blocks = fj.select_blocks(index_q, index_cache, *batch, topk=2)
        return caches, blocks, fj.paged_attention(q, *caches, *batch, blocks=blocks)

    donated = tuple(jnp.array(cache).copy() for cache in caches)
    addresses = [cache.unsafe_buffer_pointer() for cache in donated]
    results = step(donated)
    assert [cache.unsafe_buffer_pointer() for cache in results[0]] == addresses
    updated, blocks, out = to_host(results)
    for new, old, rows in zip(updated, caches, (k, v), strict=True):
        assert_same(new, reference.appended(rows, old, slots)[0])
    assert_same(blocks, reference.select_blocks(index_q, index_cache, *batch, topk=2))
    assert_close(out, reference.paged_attention(q, *updated, *batch, blocks=blocks))


@with_emulator
def test_a_latent_step(platform):
    q, x, slots = normal(2, 4, 576), normal(40, 576, seed=2), np.arange(40, dtype=np.int32)
    empty = np.zeros((3, 16, 1, 656), np.uint8)
    keys = foveal.Latents(empty, indices([0, 1, 2]), indices(40), window=(20, 0))
    options = {"scale": 0.05, "request_tokens": 2}

    @jax.jit
    def step(keys):
        keys = dataclasses.replace(keys, cache=fj.append_latent(x, keys.cache, slots))
        return keys, fj.latent_attention((q[..., :512], q[..., 512:]), keys, **options)

    keys, out = jax.tree.map(np.asarray, step(keys))
    assert_same(keys.cache[:2], reference.packed_latents(x[:32].reshape(2, 16, 576), 656))
    assert_close(out, reference.latent_attention(q, keys, **options))


def test_select_tokens(platform):
    case = TokenCase("jax", requests=[(2, 90), (1, 70)], heads=4, ratio=2)
    q, weights, cache, table, lengths, offsets = case.inputs().values()
    keys = foveal.Latents(cache, table, lengths, ratio=2)
    lists = jax.jit(lambda *x: fj.select_tokens(*x, topk=5, cu_seqlens_q=offsets))(q, weights, keys)
    assert_same(lists, reference.select_tokens(q, weights, keys, topk=5, cu_seqlens_q=offsets))


def test_narrow_values_and_an_fp8_cache_of_keys_alone(platform):
    q, index_q, index_k = normal(2, 4, 64), normal(2, 2, 64), normal(130, 1, 64, seed=1)
    caches = normal(3, 48, 2, 64, seed=2), normal(3, 48, 2, 32, seed=3)
    batch, options = (indices([1, 0, 2]), indices(130)), {"request_tokens": 2, "causal": False}
    out = jitted(fj.paged_attention, q, *caches, *batch, batch_invariant=True, **options)
    assert_close(out, reference.paged_attention(q, *caches, *batch, **options))

    @jax.jit
    def select(cache):
        cache, _ = fj.append_kv(index_k, None, cache, None, np.arange(130, dtype=np.int32))
        return cache, fj.select_blocks(index_q, cache, *batch, **choice)

    batch, choice = (
        (indices([0, 1]), indices(130)),
        {"request_tokens": 2, "topk": 2, "local_blocks": 0},
    )
    empty = np.zeros((2, 128, 1, 64), jnp.float8_e4m3fn), np.ones((2, 128, 1, 1), np.float32)
    cache, blocks = to_host(select(foveal.Quantized(*empty)))
    keys = reference.dequantize(cache)[:, :, 0]
    assert reference.relative_error(keys.reshape(-1, 1, 64)[:130], index_k) < 0.03
    assert_same(blocks, reference.select_blocks(index_q, keys, *batch, **choice))


def test_append_leaves_its_inputs_as_they_were(platform):
    _, k, v = qkv((2,), (2,))
    data, scale = jnp.zeros((1, 16, 2, 64), jnp.float8_e4m3fn), jnp.ones((1, 16, 2, 1))
    cache = foveal.Quantized(data, scale)
    updated = to_host(fj.append_kv(k, v, cache, cache, indices(3, 9)))
    for new, rows in zip(updated, (k, v), strict=True):
        assert reference.relative_error(reference.dequantize(new)[0, [3, 9]], rows) < 3e-2
    assert not np.asarray(data).astype(np.float32).any()
    assert (np.asarray(scale) == 1).all()


def test_delta_rule_and_its_pool(platform):
    q, k, v, g = (normal(2, 70, 2, 64, seed=seed) for seed in range(4))
    inputs, pool = (q, k, v, g, normal(2, 70, 2)), normal(3, 2, 64, 64, dtype="float32")
    decay = foveal.Bounded(-1.0, normal(2, dtype="float32"))
    options = {"decay": decay, "normalize_qk": True, "sigmoid_beta": True}
    expected, expected_state = reference.delta_rule(*inputs, state=pool[[2, 0]], **options)

    out, state = jitted(fj.delta_rule, *inputs, state=pool[[2, 0]], **options)
    chunks = np.full((4, 2, 64, 64), np.nan, np.float32)
    pooled = {"state": pool, "state_slots": indices(2, 0), "chunk_states": chunks}
    pooled_out, new_pool, chunks = jitted(fj.delta_rule, *inputs, **pooled, **options)
    for ours, exact in zip(
        (out, pooled_out, state, new_pool[[2, 0]]),
        (expected, expected, expected_state, expected_state),
        strict=True,
    ):
        assert reference.relative_error(ours, exact) < 5e-3
    assert_same(new_pool[1], pool[1])
    assert_same(chunks[[0, 2]], pool[[2, 0]])


def test_step_states_may_be_the_pool(platform):
    q, k, v = (normal(1, 2, 2, 64, seed=seed) for seed in range(3))
    inputs = q, k, v, -abs(normal(1, 2, 2)), normal(1, 2, 2)
    pool, options = normal(3, 2, 64, 64, dtype="float32"), {"normalize_qk": True}
    slots = {"state_slots": indices(0), "step_slots": indices(2, 1)[None]}

    @jax.jit
    def step(pool):
        pools = {"state": pool, "step_states": pool, "output_final_state": False}
        return fj.delta_rule(*inputs, **pools, **slots, **options)

    _, nothing, new_pool = to_host(step(pool))
    assert nothing is None
    assert_same(new_pool[0], pool[0])
    _, expected = reference.delta_rule(*inputs, state=pool[:1], **options)
    assert reference.relative_error(new_pool[1:2], expected) < 5e-3


def test_attention_gradients(platform):
    inputs = *qkv(), normal(4, dtype="float32")
    d_out, d_lse = normal(2, 40, 4, 64), normal(2, 40, 4, dtype="float32")
    keep = normal(2, 4, 3, 5) > 0

    @jax.jit
    def gradients(keep, *inputs):
        @jax.checkpoint
        def attend(q, k, v, sinks):
            mask = foveal.BlockMask.from_blocks(keep, block=16)
            return fj.attention(q, k, v, sinks=sinks, mask=mask, causal=True, return_lse=True)

        return jax.vjp(attend, *inputs)[1]((d_out, d_lse))

    dense = keep.repeat(16, 2).repeat(16, 3)[..., :40, :70]
    options = {"sinks": inputs[3], "mask": dense, "causal": True}
    results = reference.attention(*qkv(), return_lse=True, **options)
    expected = reference.attention_backward(d_out, *qkv(), *results, d_lse=d_lse, **options)
    assert_gradients_close(gradients(keep, *inputs), expected)


@with_emulator
@pytest.mark.parametrize("seed", [-7, np.int32(-7)], ids=["static", "traced"])
def test_gradients_with_dropout_and_a_bias(platform, seed):
    inputs, d_out = (*qkv(), normal(1, 4, 40, 70, dtype="float32")), normal(2, 40, 4, 64)

    def gradients(seed, *inputs):
        def attend(q, k, v, bias):
            return fj.attention(q, k, v, mask=bias, dropout=0.3, seed=seed, return_lse=True)[0]

        return jax.vjp(attend, *inputs)[1](d_out)

    actual = jax.jit(gradients, static_argnums=(0,) * (type(seed) is int))(seed, *inputs)
    options, d_bias = {"mask": inputs[3], "dropout": 0.3, "seed": -7}, np.empty(inputs[3].shape)
    results = reference.attention(*qkv(), return_lse=True, **options)
    expected = reference.attention_backward(d_out, *qkv(), *results, d_mask=d_bias, **options)
    assert_gradients_close(actual, (*expected[:3], d_bias))


def test_an_invariant_call_has_gradients(platform):
    d_out = normal(2, 40, 4, 64)
    attend = functools.partial(fj.attention, batch_invariant=True)
    actual = jax.jit(lambda *inputs: jax.vjp(attend, *inputs)[1](d_out))(*qkv())
    results = reference.attention(*qkv(), return_lse=True)
    assert_gradients_close(actual, reference.attention_backward(d_out, *qkv(), *results)[:3])


def test_a_constant_bias_costs_no_gradient():
    def loss(q, bias):
        return fj.attention(q, *qkv()[1:], mask=bias).astype("float32").sum()

    inputs = qkv()[0], normal(1, 4, 40, 70)
    programs = [str(jax.make_jaxpr(jax.grad(jax.jit(loss), n))(*inputs)) for n in (0, (0, 1))]
    assert [" r3 " in program for program in programs] == [False, True]


@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_is_a_seed(platform, new_key):
    attend = jax.jit(lambda key: fj.attention(*qkv(), dropout=0.3, seed=key))
    for key in jax.random.split(new_key(0)):
        seed = np.asarray(jax.random.bits(key, (2,), jnp.uint32))
        assert_close(np.asarray(attend(key)), reference.attention(*qkv(), dropout=0.3, seed=seed))
    with pytest.raises(ValueError, match=r"^seed must be given"):
        fj.attention(*qkv(), dropout=0.3)


def test_video_gradients(platform):
    arrays, gate, d_out = qkv((1, 175), (1, 175)), normal(4, 1), normal(1, 175, 4, 64)

    @jax.jit
    def gradients(*inputs):
        def attend(q, k, v, gate):
            options = {"grid": (5, 5, 7), "sparsity": 0.5, "return_blocks": True}
            return fj.video_sparse_attention(q, k, v, gate=gate, **options)

        _, backward, blocks = jax.vjp(attend, *inputs, has_aux=True)
        return backward(d_out), blocks

    actual, blocks = to_host(gradients(*arrays, gate))
    *expected, d_gate = reference.video_sparse_attention_backward(
        d_out, *arrays, blocks=blocks, grid=(5, 5, 7), gate=gate
    )
    assert_gradients_close(actual, [*expected, d_gate.sum((0, 1, 3))[:, None]])


def delta_rows(*rows):
    q, k, v, g = (normal(*rows, 2, 32, seed=seed) for seed in range(4))
    return q, k, v, g, normal(*rows, 2)


@with_emulator
def test_delta_rule_gradients(platform):
    rows, state = delta_rows(90), normal(2, 2, 32, 32)
    decay = foveal.Bounded(-1.0, normal(2), normal(64, dtype="float32"))
    d_out, d_state = normal(90, 2, 32, seed=5), normal(2, 2, 32, 32, dtype="float32", seed=6)
    options = {"cu_seqlens": indices(0, 70, 88), "normalize_qk": True, "sigmoid_beta": True}

    @jax.jit
    def gradients(*inputs):
        def rule(rows, state, decay):
            return fj.delta_rule(*rows, state=state, decay=decay, **options)

        return jax.vjp(rule, *inputs)[1]((d_out, d_state))

    actual = jax.tree.leaves(gradients(rows, state, decay))
    expected = reference.delta_rule_backward(
        d_out, *rows, d_final_state=d_state, state=state, decay=decay, **options
    )
    leaves = jax.tree.leaves((rows, state, decay))
    for ours, leaf, (name, exact) in zip(actual, leaves, expected.items(), strict=True):
        assert (ours.shape, ours.dtype) == (leaf.shape, leaf.dtype)
        bound = 5e-2 if name in ("A_log", "dt_bias") else 8e-3  # of only two heads
        assert reference.relative_error(np.asarray(ours), exact) <= bound, name


@with_emulator
def test_delta_rule_gradients_under_vmap(platform):
    rows = delta_rows(3, 70)
    options = {"decay": foveal.Bounded(-0.5), "normalize_qk": True, "sigmoid_beta": True}

    def loss(*rows):
        out, _ = fj.delta_rule(*(x[None] for x in rows), output_final_state=False, **options)
        return out.sum()

    actual = jax.jit(jax.vmap(jax.grad(loss, range(5))))(*rows)
    expected = reference.delta_rule_backward(np.ones(rows[2].shape), *rows, **options)
    for ours, exact in zip(actual, expected.values(), strict=False):
        assert reference.relative_error(np.asarray(ours), exact) <= 8e-3


def test_vmap_and_shard_map_with_gradients(platform):
    q, k, v = qkv()
    sinks = normal(4, dtype="float32")
    mesh = jax.sharding.Mesh([jax.config.jax_default_device], ("batch",))
    split, whole = jax.P("batch"), jax.P()

    @jax.shard_map(mesh=mesh, in_specs=(split, split, split, whole), out_specs=split)
    def attend(q, k, v, sinks):
        one = jax.vmap(lambda *x: fj.attention(*x, sinks=sinks, deterministic=True))
        out = one(q[:, None], k[:, None], v[:, None])[:, 0]
        assert jax.typeof(out).manual_axis_type.varying == {"batch"}
        return out

    actual = jax.jit(jax.grad(lambda *x: attend(*x).sum(), range(4)))(q, k, v, sinks)
    results = reference.attention(q, k, v, sinks=sinks, return_lse=True)
    expected = reference.attention_backward(np.ones(q.shape), q, k, v, *results, sinks=sinks)
    assert_gradients_close(actual, expected)


POOL = {"state": normal(2, 4, 64, 64), "state_slots": indices(1, 0)}


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: fj.attention(*qkv(), alibi_slopes=x[0, 0, :, 0]), "attention .* alibi_slopes"),
        (lambda x: fj.attention_state(x, x, x).out, "attention_state .* q"),
        (lambda x: fj.quantize(x).scale, "quantize .* x"),
        (lambda x: fj.delta_rule(x, x, x, x, x[..., 0], **POOL)[0], "with state_slots .* q"),
    ],
)
def test_a_missing_gradient_is_an_error_that_stop_gradient_lifts(call, name):
    with pytest.raises(NotImplementedError, match=name):
        jax.eval_shape(jax.grad(jax.jit(lambda x: call(x).sum())), qkv()[0])
    stopped = jax.grad(jax.jit(lambda x: call(jax.lax.stop_gradient(x)).sum() * x.sum()))
    assert jax.eval_shape(stopped, qkv()[0]).shape == qkv()[0].shape


@pytest.mark.parametrize("name", ["causal", "scale", "return_lse", "out"])
def test_options_must_be_static(name):
    with pytest.raises(TypeError, match=f"{name} must be (a Python value|None)"):
        jax.jit(fj.attention)(*qkv(), **{name: 1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": normal(2, 70, 3, 64)}, "heads"),
        ({"softcap": "high"}, "softcap must be a number or None"),
        ({"kv_lens": indices(1, 2, dtype=np.uint16)}, "kv_lens must be .*, got uint16"),
    ],
)
def test_the_library_refuses_when_the_program_runs(platform, change, message):
    arguments = dict(zip("qkv", qkv(), strict=True)) | change
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"ARGUMENT: .*{message}"):
        jitted(fj.attention, **arguments)


@pytest.mark.parametrize("attention", [foveal.attention, fj.attention], ids=["NumPy", "JAX"])
def test_other_threads_keep_their_calls_while_one_traces(attention):
    results = []

    def while_tracing():
        thread = threading.Thread(target=lambda: results.append(attention(*qkv())))
        thread.start()
        thread.join(timeout=60)
        assert results

    fj.trace(while_tracing)
    assert_close(np.asarray(*results), reference.attention(*qkv()))


def test_the_eager_functions_neither_trace_nor_overwrite_an_array():
    with jax.default_device(jax.devices("cpu")[0]):
        q = jnp.ones((1, 4, 2, 8))
        out = jnp.zeros_like(q)
    with pytest.raises(TypeError, match=r"^q is being traced by JAX: call foveal\.jax"):
        jax.jit(foveal.attention)(q, q, q)
    with pytest.raises(TypeError, match=r"^out must be writeable, got a JAX array"):
        foveal.attention(q, q, q, out=out)
    assert not np.asarray(out).any()


def test_the_declared_abi_is_this_jaxlibs():
    """Most of what a GPU uses of it never runs on a CPU."""
    root = Path(__file__).parents[2]
    if not (root / "src").is_dir():
        pytest.skip("the sources are not here")
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{root}/src", f"-I{jax.ffi.include_dir()}"]
    done = subprocess.run([*command, root / "tests/python/xla_abi_check.cc"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.gpu
@pytest.mark.parametrize("platform", ["gpu"], indirect=True)
def test_calls_are_queued_on_xlas_stream_and_give_their_scratch_back(platform):
    q = jax.random.normal(jax.random.key(0), (1, 8192, 16, 128), jnp.bfloat16)

    def layer(x):
        mask = jnp.arange(8192)[None, None, None] < 8000  # whose digest needs scratch
        return fj.attention(x * 2, q, q, mask=mask, causal=True)

    chain = jax.jit(lambda x: jax.lax.fori_loop(0, 64, lambda _, x: layer(x), x, unroll=True))
    expected, one_layer = q, jax.jit(layer)
    for _ in range(64):
        expected = one_layer(expected).block_until_ready()
    chain(q).block_until_ready()
    device = jax.config.jax_default_device
    in_use = device.memory_stats()["bytes_in_use"]
    out = chain(q)
    assert not out.is_ready()
    assert_same(np.asarray(out[0, ::64]), np.asarray(expected[0, ::64]))
    assert device.memory_stats()["bytes_in_use"] <= in_use + 2 * out.nbytes + 2**20


@with_emulator
def test_short_conv_and_its_gradients(platform):
    arrays = {"x": normal(30, 16), "weight": normal(16, 4, dtype="float32"), "bias": normal(16)}
    arrays["state"] = normal(3, 16, 3)
    offsets, d_results = indices(0, 2, 2, 30), (normal(30, 16, seed=2), normal(3, 16, 3, seed=3))

    def step(arrays, offsets, d_results):
        results, pull = jax.vjp(lambda a: fj.short_conv(**a, cu_seqlens=offsets), arrays)
        return results, pull(d_results)[0]

    results, gradients = to_host(jax.jit(step)(arrays, offsets, d_results))
    for result, wanted in zip(
        results, reference.short_conv(**arrays, cu_seqlens=offsets), strict=True
    ):
        assert_close(result, wanted)
    expected = reference.short_conv_backward(
        d_results[0], **arrays, cu_seqlens=offsets, d_final_state=d_results[1]
    )
    for name, wanted in expected.items():
        assert_close(gradients[name], wanted, arrays[name].dtype.name)


def test_short_conv_without_states_and_with_a_pool(platform):
    x, weight, pool = normal(2, 3, 16), normal(16, 4), normal(3, 16, 4)

    def loss(x, **options):
        return fj.short_conv(x, weight, **options)[0].astype(jnp.float32).sum()

    d_x = jitted(jax.grad(loss), x, output_final_state=False)
    assert_close(d_x, reference.short_conv_backward(np.ones(x.shape), x, weight)["x"])
    where = {"state": pool, "state_slots": indices(2, -1)}
    out, updated = jitted(fj.short_conv, x, weight, **where)
    wanted, wanted_pool = reference.short_conv(x, weight, **where)
    assert_close(out, wanted)
    assert_same(updated, wanted_pool)
    with pytest.raises(NotImplementedError, match=r"^short_conv has no gradient"):
        jax.grad(loss)(x, **where)
