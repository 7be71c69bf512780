"""Reverse-mode rules for the operations that have a backward pass, and a refusal for the rest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.interpreters import ad

import foveal
from foveal import _library
from foveal._delta_backward import saved_size
from foveal._delta_rule import Decay
from foveal.jax._custom_call import Cell, is_array, trace, varying_like

Arguments: TypeAlias = dict[str, Any]
# Gives the call's results, and what else the backward pass takes.
Forward: TypeAlias = Callable[[Arguments], tuple[Any, Arguments]]
# From the arguments, what was saved and the results' gradients, gives gradients by name.
Backward: TypeAlias = Callable[[Arguments, Arguments, Any], Arguments]


def constants(operation: str, arguments: Arguments, but: Sequence[str] = ()) -> Arguments:
    """The same arguments. To differentiate with respect to one of them is an error."""
    for name in ("out", "fine", "saved"):
        if arguments.get(name) is not None:
            raise TypeError(f"{name} must be None, since JAX's arrays never change; got an array")

    def guard(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, jax.core.Tracer) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf

        def refuse(*_: Any) -> NoReturn:
            raise NotImplementedError(
                f"{operation} has no gradient with respect to {name}. "
                f"Pass jax.lax.stop_gradient({name})."
            )

        identity = jax.custom_jvp(lambda array: array)
        identity.defjvp(refuse)
        return identity(leaf)

    return {
        name: value if name in but else jax.tree.map(functools.partial(guard, name), value)
        for name, value in arguments.items()
    }


def _has_gradient(value: Any) -> bool:
    return is_array(value) or isinstance(value, Decay)


def _differentiable(
    function: Callable[..., Any],
    forward: Forward,
    backward: Backward,
    arguments: Arguments,
    inputs: Sequence[str],
    costly: Sequence[str] = (),
) -> Any:
    """If the gradient of a `costly` input is wanted, what was saved has its name too."""
    inputs = [name for name in inputs if _has_gradient(arguments.get(name))]
    arguments = constants(function.__name__, arguments, but=inputs)
    # A rule must be given every array, and only arrays.
    leaves, structure = jax.tree.flatten_with_path(arguments)
    paths = [path for path, leaf in leaves if is_array(leaf)]
    given = [jnp.asarray(leaf) for _, leaf in leaves if is_array(leaf)]

    def with_arrays(arrays: Sequence[jax.Array]) -> Arguments:
        rest = iter(arrays)
        rebuilt: Arguments = jax.tree.unflatten(
            structure, [next(rest) if is_array(leaf) else leaf for _, leaf in leaves]
        )
        return rebuilt

    def forward_rule(*primals: Any) -> Any:
        arrays = [primal.value for primal in primals]
        results, saved = forward(with_arrays(arrays))
        wanted = {path[0].key for path, x in zip(paths, primals, strict=True) if x.perturbed}
        return results, (arrays, saved | {f"d_{name}": None for name in costly if name in wanted})

    def backward_rule(residuals: Any, d_results: Any) -> tuple[Any, ...]:
        arrays, saved = residuals
        gradients = backward(with_arrays(arrays), saved, jax.tree.map(_as_array, d_results))
        by_path = dict(jax.tree.leaves_with_path({name: gradients[name] for name in inputs}))
        return tuple(map(by_path.get, paths))

    call = jax.custom_vjp(lambda *arrays: trace(function, **with_arrays(arrays)))
    call.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return call(*varying_like(given, given))


def _as_array(gradient: Any) -> Any:
    is_zero = isinstance(gradient, jax.custom_derivatives.SymbolicZero)
    return ad.zeros_like_aval(gradient.aval) if is_zero else gradient


def seed_array(seed: Any) -> Any:
    """A key or an integer that JAX traces, as the two halves of 64 bits."""
    if not is_array(seed):
        return seed
    seed = jnp.asarray(seed)
    is_raw_key = seed.dtype == jnp.uint32 and seed.ndim == 1
    if is_raw_key or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.bits(seed, (2,), jnp.uint32).view(jnp.int32)
    if seed.dtype == jnp.int32 and seed.size == 1:
        return jnp.stack([seed, seed >> 31]).reshape(2)
    return seed


def _without(arguments: Arguments, *names: str) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in names}


def attention(arguments: Arguments, deterministic: bool) -> Any:
    return_lse = arguments.get("return_lse", False)

    def with_mask_gradient(**cells: Any) -> Arguments:
        if "d_mask" in cells:
            cells["d_mask"] = Cell("d_mask", cells["mask"].shape, cells["mask"].dtype)
        return foveal.attention_backward(**cells)._asdict() | {"mask": cells.get("d_mask")}

    def forward(arguments: Arguments) -> tuple[Any, Arguments]:
        out, lse = trace(foveal.attention, **arguments | {"return_lse": True})
        return (out, lse) if return_lse else out, {"out": out, "lse": lse}

    def backward(arguments: Arguments, saved: Arguments, d_results: Any) -> Arguments:
        d_out, d_lse = d_results if return_lse else (d_results, None)
        gradients: Arguments = trace(
            with_mask_gradient,
            d_out=d_out,
            d_lse=d_lse,
            deterministic=deterministic,
            **saved,
            **_without(arguments, "return_lse", "out", "out_dtype", "batch_invariant"),
        )
        if gradients["sinks"] is not None:
            gradients["sinks"] = gradients["sinks"].astype(arguments["sinks"].dtype)
        return gradients

    inputs = ("q", "k", "v", "mask", "sinks")
    return _differentiable(foveal.attention, forward, backward, arguments, inputs, ("mask",))


def video_sparse_attention(arguments: Arguments, deterministic: bool) -> Any:
    asked = (True, arguments.get("return_lse", False), arguments.get("return_blocks", False))

    def keeping_fine(**cells: Any) -> Any:
        fine = Cell("fine", cells["q"].shape, cells["q"].dtype)
        everything: Arguments = {"return_lse": True, "return_blocks": True, "fine": fine}
        return *foveal.video_sparse_attention(**cells | everything), fine

    def forward(arguments: Arguments) -> tuple[Any, Arguments]:
        out, lse, blocks, fine = trace(keeping_fine, **arguments)
        results = tuple(x for x, wanted in zip((out, lse, blocks), asked, strict=True) if wanted)
        # With fine, out is not read.
        saved = {"out": fine, "fine": fine, "lse": lse, "blocks": blocks}
        return results if len(results) > 1 else out, saved

    def backward(arguments: Arguments, saved: Arguments, d_results: Any) -> Arguments:
        if asked[1]:
            raise NotImplementedError(
                "return_lse must be False to differentiate video_sparse_attention, got True"
            )
        d_out = d_results[0] if asked[2] else d_results
        choice = ("topk", "sparsity", "blocks")
        options = _without(arguments, *choice, "return_lse", "return_blocks", "out", "fine")
        gradients: Arguments = trace(
            foveal.video_sparse_attention_backward,
            d_out=d_out,
            deterministic=deterministic,
            **saved,
            **options,
        )._asdict()
        if is_array(arguments.get("gate")):
            gradients["gate"] = _sum_to(gradients["gate"], arguments["gate"].shape)
        return gradients

    inputs = ("q", "k", "v", "gate")
    return _differentiable(foveal.video_sparse_attention, forward, backward, arguments, inputs)


def delta_rule(arguments: Arguments) -> Any:
    """For a call without slots or buffers."""

    def saving(**cells: Any) -> Any:
        on_gpu = _library.current.is_emulated or jax.default_backend() != "cpu"
        size = saved_size(cells["q"], cells["v"], cells["beta"], cells.get("cu_seqlens"), on_gpu)
        cells["saved"] = Cell("saved", (size,), jnp.dtype(jnp.bfloat16)) if size else None
        return foveal.delta_rule(**cells), {"saved": cells["saved"]}

    def forward(arguments: Arguments) -> tuple[Any, Arguments]:
        results, saved = trace(saving, **arguments)
        return results, saved

    def backward(arguments: Arguments, saved: Arguments, d_results: Any) -> Arguments:
        d_out, d_final_state = d_results
        given = {name: value for name, value in arguments.items() if value is not None}
        gradients: Arguments = trace(
            foveal.delta_rule_backward,
            d_out=d_out,
            d_final_state=d_final_state,
            **saved,
            **_without(given, "output_final_state"),
        )._asdict()
        if "decay" in given:
            in_fp32 = replace(
                given["decay"], A_log=gradients["A_log"], dt_bias=gradients["dt_bias"]
            )
            gradients["decay"] = jax.tree.map(
                lambda d, x: d.astype(x.dtype), in_fp32, given["decay"]
            )
        return gradients

    inputs = ("q", "k", "v", "g", "beta", "state", "decay")
    return _differentiable(foveal.delta_rule, forward, backward, arguments, inputs)


def _sum_to(gradient: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The gradient of an array of `shape` that was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    return gradient.sum(axes, jnp.float32).reshape(shape).astype(gradient.dtype)
