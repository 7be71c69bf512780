"""foveal's operations for JAX: they work under `jit`, `vmap` and `shard_map`.

Each takes the arguments of the function of its name in `foveal`, but for `out`. What that function
changes in place is returned here; donate the buffer to `jit`, and XLA makes no copy of it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax

import foveal
from foveal._block_mask import ARRAY_NAMES, PRIVATE_FIELDS
from foveal._delta_rule import without_backward
from foveal._frameworks import Array, DType
from foveal.jax import _gradients, _short_conv
from foveal.jax._custom_call import trace

__all__ = [
    "State",
    "append_kv",
    "append_latent",
    "attention",
    "attention_state",
    "delta_rule",
    "latent_attention",
    "merge",
    "paged_attention",
    "quantize",
    "select_blocks",
    "select_tokens",
    "short_conv",
    "video_sparse_attention",
]


def _forward_only(function: Callable[..., Any], **arguments: Any) -> Any:
    return trace(function, **_gradients.constants(function.__name__, arguments))


def _parts(state: foveal.State) -> tuple[Array, Array, Array | None]:
    return state.acc, state.row_max, state._row_sum


class State(foveal.State):
    """A `foveal.State` whose derived arrays can be traced."""

    __slots__ = ()

    def _derive(self, name: str) -> Array:
        state = _gradients.constants(f"State.{name}", {"state": foveal.State(*_parts(self))})
        return trace(lambda state: getattr(state, name), **state)

    @property
    def row_sum(self) -> Array:
        return self._derive("row_sum")

    @property
    def out(self) -> Array:
        return self._derive("out")

    @property
    def lse(self) -> Array:
        return self._derive("lse")


def attention(
    q: Any, k: Any, v: Any, *, seed: Any = None, deterministic: bool = False, **options: Any
) -> Any:
    """Differentiable in q, k, v, `sinks` and an additive `mask`.

    `seed` may be a key of `jax.random`. `deterministic` is the backward pass's.
    """
    arguments = {"q": q, "k": k, "v": v, "seed": _gradients.seed_array(seed), **options}
    return _gradients.attention(arguments, deterministic)


def video_sparse_attention(
    q: Array, k: Array, v: Array, *, deterministic: bool = False, **options: Any
) -> Any:
    """Differentiable in q, k, v and `gate`. `deterministic` is the backward pass's."""
    return _gradients.video_sparse_attention({"q": q, "k": k, "v": v, **options}, deterministic)


def attention_state(q: Any, k: Any, v: Any, *, seed: Any = None, **options: Any) -> State:
    options["seed"] = _gradients.seed_array(seed)
    return State(*_parts(_forward_only(foveal.attention_state, q=q, k=k, v=v, **options)))


def merge(states: Iterable[foveal.State], *, sinks: Array | None = None) -> State:
    parts = list(states) if isinstance(states, Iterable) else states
    return State(*_parts(_forward_only(foveal.merge, states=parts, sinks=sinks)))


def quantize(x: Array, dtype: DType = "e4m3", **options: Any) -> foveal.Quantized:
    result: foveal.Quantized = _forward_only(foveal.quantize, x=x, dtype=dtype, **options)
    return result


def paged_attention(
    q: Array, k_cache: Any, v_cache: Any, block_table: Array, seq_lens: Array, **options: Any
) -> Any:
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "block_table": block_table}
    return _forward_only(foveal.paged_attention, q=q, **arrays, seq_lens=seq_lens, **options)


def select_blocks(
    index_q: Array, index_cache: Any, block_table: Array, seq_lens: Array, **options: Any
) -> Array:
    arrays = {"index_q": index_q, "index_cache": index_cache, "block_table": block_table}
    return _forward_only(foveal.select_blocks, **arrays, seq_lens=seq_lens, **options)


def select_tokens(index_q: Array, weights: Array, keys: foveal.Latents, **options: Any) -> Array:
    arrays = {"index_q": index_q, "weights": weights, "keys": keys}
    return _forward_only(foveal.select_tokens, **arrays, **options)


def append_kv(k: Array, v: Array | None, k_cache: Any, v_cache: Any, slots: Array) -> Any:
    """Returns the new (k_cache, v_cache)."""

    def append_kv(**cells: Any) -> Any:
        foveal.append_kv(**cells)
        return cells["k_cache"], cells["v_cache"]

    return _forward_only(append_kv, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)


def latent_attention(
    q: Any, keys: foveal.Latents, extra: foveal.Latents | None = None, **options: Any
) -> Any:
    return _forward_only(foveal.latent_attention, q=q, keys=keys, extra=extra, **options)


def append_latent(x: Any, cache: Any, slots: Array) -> Any:
    """Returns the new cache."""

    def append_latent(**cells: Any) -> Any:
        foveal.append_latent(**cells)
        return cells["cache"]

    return _forward_only(append_latent, x=x, cache=cache, slots=slots)


def delta_rule(q: Array, k: Array, v: Array, g: Array, beta: Array, **options: Any) -> Any:
    """Returns (out, state), and then the new `chunk_states` and `step_states` if they are given.

    With `state_slots`, the state is the new pool. Without slots and those two buffers, it is
    differentiable in q, k, v, g, beta, `state` and the arrays of `decay`.
    """
    arguments = {"q": q, "k": k, "v": v, "g": g, "beta": beta, **options}
    forward_only = without_backward(options)
    if forward_only is None:
        return _gradients.delta_rule(arguments)

    saved = [name for name in ("chunk_states", "step_states") if options.get(name) is not None]
    one_pool = "step_states" in saved and options["step_states"] is options.get("state")

    def delta_rule(**cells: Any) -> Any:
        if one_pool:
            cells["step_states"] = cells["state"]
        return *foveal.delta_rule(**cells), *(cells[name] for name in saved)

    return trace(delta_rule, **_gradients.constants(f"delta_rule with {forward_only}", arguments))


def short_conv(x: Array, weight: Array, **options: Any) -> Any:
    """Returns (out, state). Differentiable in x, `weight`, `bias` and `state`.

    With `state_slots`, the state is the new pool, and there is no gradient.
    """
    if options.get("state_slots") is not None:
        return _forward_only(foveal.short_conv, x=x, weight=weight, **options)
    return _short_conv.short_conv({"x": x, "weight": weight, **options})


def _register_state(kind: type[foveal.State]) -> None:
    jax.tree_util.register_pytree_node(
        kind, lambda state: (_parts(state), None), lambda _, parts: kind(*parts)
    )


def _register_containers() -> None:
    """Makes them pytrees, so that they pass into and out of `jit`. `Quantized` is one already."""
    register = jax.tree_util.register_dataclass
    register(foveal.BlockMask, ARRAY_NAMES, ("block", "shape", "kv_blocks"), PRIVATE_FIELDS)
    indices = ("block_table", "seq_lens", "tokens", "counts")
    register(foveal.Latents, ("cache", *indices), ("window", "ratio"))
    register(foveal.Softplus, ("A_log", "dt_bias"), ())
    register(foveal.Bounded, ("A_log", "dt_bias"), ("lower_bound",))
    _register_state(foveal.State)
    _register_state(State)


_register_containers()
