"""Routes the linear attention of transformers' models through `foveal.delta_rule`.

There is no registry for it. A layer looks its function up among its module's globals on each call.
"""

import functools
import importlib
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from foveal.compat import fla
from foveal.integrations._transformers_models import names_used_by

# Such as torch_chunk_gated_delta_rule, recurrent_kimi_delta_attention and FLA's chunk_kda
_RULE = re.compile(r"\w*(?:chunk|recurrent)_(?:\w+_)?(?:delta_rule|delta_attention|kda|gdn)")
_CONVOLUTION = "causal_conv1d_fn"
_IDLE = "no model called a delta rule under route_delta_rule()"

_stock: dict[tuple[Any, str], Any] = {}  # by module or layer, and name
_routes: set["Route"] = set()
_checked: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()  # models that have reached foveal


def counted(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def counting(*args: Any, **kwargs: Any) -> Any:
        for route in tuple(_routes):
            route.calls += 1
        return function(*args, **kwargs)

    return torch.compiler.disable(counting)


@counted
def delta_rule_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,  # Kimi Linear does not rename it
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Stands in for transformers' own functions. States are [B, H, K, V], as in FLA."""
    rule = fla.fused_recurrent_kda if g.ndim == 4 else fla.fused_recurrent_gated_delta_rule
    offsets = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
    return rule(query, key, value, g=g, beta=beta, cu_seqlens=offsets, **keywords)


def convolve_documents(
    convolve: Callable[..., Tensor], states: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The short convolution of [B, channels, S], with zeros between packed documents."""
    offsets = kwargs.get("cu_seq_lens_q")
    if offsets is None:
        return convolve(states, weight, *args, **kwargs)
    gap = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    offsets = offsets.to(states.device, torch.long)
    tokens = torch.arange(states.shape[-1], device=states.device)
    places = tokens + gap * torch.searchsorted(offsets, tokens, right=True)
    spread = states.new_zeros(len(states), len(tokens) + gap * len(offsets), states.shape[1])
    spread[:, places] = states.mT
    kwargs.pop("seq_idx", None)
    return convolve(spread.mT, weight, *args, **kwargs).mT[:, places].mT


def _fla_name(function: Any) -> str | None:
    is_flas = str(getattr(function, "__module__", "")).startswith("fla.")
    return getattr(function, "__name__", None) if is_flas else None


def _is_rule(name: str, value: Any) -> bool:
    return callable(value) and _RULE.fullmatch(_fla_name(value) or name) is not None


def _stand_in(name: str, function: Any) -> Any:
    """None for another rule than foveal's, such as one without a gate."""
    if fla_name := _fla_name(function):
        return counted(getattr(fla, fla_name)) if fla_name in fla.__all__ else None
    return delta_rule_forward if re.search("gated|kimi|kda|gdn", name) else None


def _route(owner: Any) -> None:
    """Replaces the delta rules that a Python module or a layer holds."""
    members = dict(vars(owner))
    rules = {name: _stand_in(name, each) for name, each in members.items() if _is_rule(name, each)}
    replacements = {name: each for name, each in rules.items() if each is not None}
    if replacements and callable(members.get(_CONVOLUTION)):
        replacements[_CONVOLUTION] = functools.partial(convolve_documents, members[_CONVOLUTION])
    for name, replacement in replacements.items():
        if (owner, name) not in _stock:
            _stock[owner, name] = members[name]
            vars(owner)[name] = replacement


def _homes(layer_class: type) -> list[Any]:
    """The Python modules in which a layer looks up its functions."""
    names = {base.__module__ for base in layer_class.__mro__ if "forward" in vars(base)}
    return [sys.modules[name] for name in names if name in sys.modules]


def _homes_of_rules(layer_class: type) -> list[Any]:
    return [
        home
        for home in _homes(layer_class)
        for name in names_used_by(layer_class) & vars(home).keys()
        if _is_rule(name, _stock.get((home, name), vars(home)[name]))
    ]


def calls_a_rule(layer_class: type) -> bool:
    is_named = any(map(_RULE.fullmatch, names_used_by(layer_class)))
    return is_named or bool(_homes_of_rules(layer_class))


def takes_offsets(layer: torch.nn.Module) -> bool:
    """Whether one call with `cu_seq_lens_q` keeps documents apart, as in transformers' layers."""
    homes = _homes_of_rules(type(layer))
    return bool(homes) and all(
        home.__name__.startswith("transformers.models.") and (home, _CONVOLUTION) in _stock
        for home in homes
    )


def is_routing() -> bool:
    return bool(_routes)


def call_routed(call: Callable[[], Any], model: torch.nn.Module) -> Any:
    """On a model's first call, routes its layers wherever their code is, and checks that."""
    if torch.compiler.is_compiling() or model in _checked:
        return call()
    layers = [layer for layer in model.modules() if calls_a_rule(type(layer))]
    for layer in layers:
        for home in (layer, *_homes(type(layer))):
            _route(home)
    route = next(iter(_routes))
    before = route.calls
    output = call()
    if layers and route.calls == before:
        raise NotImplementedError(
            f"route_delta_rule cannot serve {type(layers[0]).__name__}, which calls no gated delta"
            " rule that its module holds; load the model without use_kernels, or undo the route"
        )
    _checked.add(model)
    return output


@functools.cache
def _built_in_modules() -> list[str]:
    """Read from their source, since importing every model would take minutes."""
    names = []
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = file.read_bytes()
        if b"delta_" in source or b"_kda" in source or b"_gdn" in source:
            functions = re.findall(r"\ndef (\w+)", source.decode())
            if any(map(_RULE.fullmatch, functions)):
                names.append(f"transformers.models.{file.parent.name}.{file.stem}")
    return names


class Route:
    """What `route_delta_rule` returns. The stock functions come back when the last one ends."""

    def __init__(self) -> None:
        self.calls = 0  # of `foveal.delta_rule`, by any model

    def undo(self) -> None:
        if self._end():
            warnings.warn(_IDLE, stacklevel=2)

    def _end(self) -> bool:
        """Returns whether it has ended without serving a call."""
        was_idle = self in _routes and not self.calls
        _routes.discard(self)
        if not _routes:
            _checked.clear()
            while _stock:
                (owner, name), function = _stock.popitem()
                vars(owner)[name] = function
        return was_idle

    def __enter__(self) -> "Route":
        return self

    def __exit__(self, kind: object, *_details: object) -> None:
        if self._end() and kind is None:
            warnings.warn(_IDLE, stacklevel=2)


def route_delta_rule() -> Route:
    """Makes every model that calls Gated DeltaNet or KDA compute it with foveal.

    It applies to each such model in the process, loaded or not, until the result's `undo()` or the
    end of its `with` block. A route that ends without having served a call gives a warning.
    """
    modules = [importlib.import_module(name) for name in _built_in_modules()]
    from_hubs = [name for name in sys.modules if name.startswith("transformers_modules.")]
    for module in (*modules, *(sys.modules[name] for name in from_hubs)):
        _route(module)
    route = Route()
    _routes.add(route)
    return route
