"""Routes the linear attention of transformers' models through foveal.

There is no registry for it. A layer looks its function up among its module's globals on each call.
"""

import functools
import importlib
import inspect
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from foveal.compat import fla
from foveal.integrations import _transformers_stand_ins as stand_ins
from foveal.integrations._transformers_models import names_used_by

# Such as torch_chunk_gated_delta_rule, recurrent_kimi_delta_attention and FLA's chunk_kda
_RULE = re.compile(r"\w*(?:chunk|recurrent)_(?:\w+_)?(?:delta_rule|delta_attention|kda|gdn)")
_CONVOLUTION = "causal_conv1d_fn"
_CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    _CONVOLUTION: stand_ins.convolve,
    "causal_conv1d_update": stand_ins.convolve_step,
}
_IDLE = "no model called a delta rule under route_delta_rule()"

_stock: dict[tuple[Any, str], Any] = {}  # by module or layer, and name
_routes: list["Route"] = []
_checked: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()  # models that have reached foveal
_compiled: set[str] = set()  # the modules whose rules a graph holds, and may call uncounted


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count(home: str, is_in_graph: bool) -> None:
    """A graph runs this only as it is traced. One that read the count could not be reused."""
    for route in tuple(_routes):
        route.calls += 1
    if is_in_graph:
        _compiled.add(home)


def _counted(function: Callable[..., Any], home: str) -> Any:
    def counting(*args: Any, **kwargs: Any) -> Any:
        _count(home, torch.compiler.is_compiling())
        return function(*args, **kwargs)

    return counting


def _fla_name(function: Any) -> str | None:
    is_flas = str(getattr(function, "__module__", "")).startswith("fla.")
    return getattr(function, "__name__", None) if is_flas else None


def _is_rule(name: str, value: Any) -> bool:
    return callable(value) and _RULE.fullmatch(_fla_name(value) or name) is not None


def _stand_in(name: str, function: Any, home: str) -> Any:
    """None for another rule than foveal's, such as one without a gate."""
    if fla_name := _fla_name(function):
        return _counted(getattr(fla, fla_name), home) if fla_name in fla.__all__ else None
    is_gated = re.search("gated|kimi|kda|gdn", name)
    return _counted(stand_ins.delta_rule_forward, home) if is_gated else None


def _is_stock_convolution(function: Any) -> bool:
    """The causal-conv1d package has the same names, with other arguments."""
    function = getattr(function, "forward", function)  # the kernels package makes a layer of it
    return callable(function) and "hidden_states" in inspect.signature(function).parameters


def _route(owner: Any) -> None:
    """Replaces the delta rules that a Python module or a layer holds, and their convolution."""
    members = dict(vars(owner))
    home = owner.__name__ if inspect.ismodule(owner) else type(owner).__module__
    rules = {name: _stand_in(name, f, home) for name, f in members.items() if _is_rule(name, f)}
    replacements = {name: each for name, each in rules.items() if each is not None}
    for name, stand_in in _CONVOLUTIONS.items():
        if replacements and _is_stock_convolution(members.get(name)):
            replacements[name] = functools.partial(stand_in, members[name])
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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_built_in_and_routed(layer_class: type) -> bool:
    homes = _homes_of_rules(layer_class)
    return bool(homes) and all(
        home.__name__.startswith("transformers.models.") and (home, _CONVOLUTION) in _stock
        for home in homes
    )


def takes_offsets(layer: torch.nn.Module) -> bool:
    """Whether one call keeps documents apart, since the layer hands its keywords to foveal."""
    convolutions = [each for each in layer.children() if isinstance(each, torch.nn.Conv1d)]
    are_short = all(stand_ins.is_short(c.kernel_size[0], c.dilation[0]) for c in convolutions)
    return is_routing() and are_short and _is_built_in_and_routed(type(layer))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _route_homes(layer_class: type) -> bool:
    """Returns whether the class calls a rule."""
    if found := calls_a_rule(layer_class):
        for home in _homes(layer_class):
            _route(home)
    return found


def is_routing() -> bool:
    return len(_routes) > 0  # torch 2.11 cannot trace bool() of it


def call_routed(call: Callable[[], Any], model: torch.nn.Module) -> Any:
    """On a model's first call, routes its layers wherever their code is, and checks that."""
    if torch.compiler.is_compiling():
        for layer in model.modules():
            _route_homes(type(layer))
        return call()
    if model in _checked:
        return call()
    layers = [layer for layer in model.modules() if _route_homes(type(layer))]
    for layer in layers:
        _route(layer)
    route = _routes[0]
    before = route.calls
    output = call()
    homes = {home.__name__ for layer in layers for home in _homes(type(layer))}
    if layers and route.calls == before and not homes & _compiled:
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
        self.calls = 0  # of `foveal.delta_rule` by any model; in a graph, only as it is traced

    def undo(self) -> None:
        if self._end():
            warnings.warn(_IDLE, stacklevel=2)

    def _end(self) -> bool:
        """Returns whether it has ended without serving a call."""
        was_idle = self in _routes and not self.calls and not _compiled
        _routes[:] = [route for route in _routes if route is not self]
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
    """Makes every model that calls Gated DeltaNet or KDA use foveal for it and its convolution.

    It applies to each such model in the process, loaded or not, until the result's `undo()` or the
    end of its `with` block. A route that ends without having served a call gives a warning.
    """
    modules = [importlib.import_module(name) for name in _built_in_modules()]
    from_hubs = [name for name in sys.modules if name.startswith("transformers_modules.")]
    for module in (*modules, *(sys.modules[name] for name in from_hubs)):
        _route(module)
    route = Route()
    _routes.append(route)
    return route
