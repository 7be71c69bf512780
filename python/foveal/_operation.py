"""One description of each C++ call, from which come both the call and its torch ops."""

import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

from foveal import _library
from foveal._frameworks import Array, framework_of, refuse_transformed
from foveal._tracing import (
    Tensor,
    has_tangent,
    is_eager,
    is_traced,
    is_traced_scalar,
    takes_op,
    torch,
)

# A call's arguments by name. One that is left out is None, or False if it is a flag.
Arguments: TypeAlias = dict[str, Any]

# foveal._torch fills these, by name. torch's dispatcher takes longer than a short kernel, so each
# functional op has an eager form that goes round it. That form takes `Arguments`.
# "record_attention" is `_torch.eager_attention.record`.
TORCH_OPS: dict[str, Any] = {}
EAGER_OPS: dict[str, Any] = {}


class Operation:
    """An operation of src/binding, whose table has `inputs`, `outputs` and `options` in this order.

    Args:
        options: the numbers and flags, as in a torch schema.
        differentiable: the inputs to which its functional ops give a gradient.
        export: the table's name, if it is not `name`.
    """

    def __init__(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        options: str,
        *,
        differentiable: tuple[str, ...] = (),
        export: str | None = None,
    ) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.export = export or name
        self.arrays = inputs + outputs
        self.options = parse_options(options)
        self.mutating_op = f"{name}_into"
        self._defaults: Arguments = dict.fromkeys(self.arrays)
        self._defaults |= {each: False if kind == "bool" else None for kind, each in self.options}
        self.names = tuple(self._defaults)
        self._differentiable = differentiable
        self._why_none = self._why_none_in_place = f"{self.export} has no backward pass"
        if differentiable:
            self._why_none = f"only {', '.join(differentiable)} get one"
            self._why_none_in_place = "a call that writes into a given buffer has no backward pass"

    def takes_op(self, call: Arguments) -> bool:
        """Whether torch has to see the call."""
        first = call.get(self.inputs[0])
        return isinstance(first, Tensor) and takes_op((first, *call.values()))

    def run(self, call: Arguments) -> None:
        """Writes the outputs that `call` has."""
        if isinstance(call.get(self.inputs[0]), Tensor):
            if not is_traced() and _library.current.direct[self.export](call):
                return
            if self.takes_op(call):
                arrays, options = self._in_order(call)
                check_tensors(self.arrays, arrays, (), self._why_none_in_place)
                TORCH_OPS[self.mutating_op](*arrays, *self._checked(options))
                return
        self._lend_and_call(call)

    def launch(self, call: Arguments) -> None:
        """As `run`, for tensors, but unseen by torch."""
        if not _library.current.direct[self.export](call):
            self._lend_and_call(call)

    def compute(self, op: str, call: Arguments, **more: Any) -> Any:
        """The results of a functional torch op, which takes `more` options of its own."""
        arrays, options = self._in_order(call)
        inputs = arrays[: len(self.inputs)]
        check_tensors(self.inputs, inputs, self._differentiable, self._why_none)
        if is_eager(inputs[0], call.values()):
            return EAGER_OPS[op]({**call, **more})
        return TORCH_OPS[op](*inputs, *self._checked(options), **more)

    def _lend_and_call(self, call: Arguments) -> None:
        """The general way, through tvm-ffi."""
        arrays, options = self._in_order(call)
        framework = framework_of(self.inputs[0], arrays[0])
        lent = framework.lend(self.arrays, arrays, len(self.outputs))
        arguments = (*lent, *options, *framework.context(arrays[0]))
        framework.call_or_explain(self.export, arguments, self.arrays, arrays)

    def _in_order(self, call: Arguments) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """All the arrays, and all the options."""
        values = tuple({**self._defaults, **call}.values())
        if len(values) != len(self.names):
            unknown = ", ".join([name for name in call if name not in self.names])
            raise TypeError(f"{self.export} got unexpected arguments: {unknown}")
        return values[: len(self.arrays)], values[len(self.arrays) :]

    def _checked(self, options: Sequence[Any]) -> list[Any]:
        """torch would read a tensor as a number, and refuses other types less clearly."""
        return [
            value if value is None or _fits(kind, value) else _converted(kind, name, value)
            for (kind, name), value in zip(self.options, options, strict=True)
        ]


def parse_options(schema: str) -> tuple[tuple[str, str], ...]:
    """(type, name) pairs. The names are interned, as src/binding/direct.cpp needs them."""
    words = [sys.intern(word) for word in schema.replace(",", " ").split()]
    return tuple(zip(words[::2], words[1::2], strict=True))


def check_tensors(
    names: Sequence[str], arrays: Sequence[Array | None], differentiable: Sequence[str], why: str
) -> None:
    """The arrays are tensors. If one needs a gradient and is not `differentiable`, says `why`."""
    first: Any = arrays[0]
    framework, is_meta = framework_of(names[0], first), first.is_meta
    for name, array in zip(names, arrays, strict=True):
        if array is None:
            continue
        framework.require(name, array)
        if array.is_meta != is_meta:  # torch would run no kernel, and leave results unwritten
            raise ValueError(
                f"{name} must be on {names[0]}'s device {first.device}, got {array.device}"
            )
        if array.requires_grad and torch.is_grad_enabled():
            if name not in differentiable:
                raise refusal_of_gradient(name, why)
            refuse_transformed(name, array)
        if has_tangent(array):
            raise NotImplementedError(f"{name} has a tangent, but foveal has no forward mode")


def refusal_of_gradient(name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} requires a gradient, but {reason}. "
        f"Call it under torch.no_grad(), or pass {name}.detach()."
    )


_KIND_NAMES = {"bool": "True or False", "SymInt": "an integer", "float": "a number"}


def _fits(kind: str, value: Any) -> bool:
    if isinstance(value, (int, torch.SymInt, torch.SymBool, Integral)):
        return True
    return kind.startswith("float") and isinstance(value, (float, torch.SymFloat, Real))


def _converted(kind: str, name: str, value: Any) -> Any:
    if is_traced_scalar(value) and _fits(kind, number := value.item()):
        return number
    raise TypeError(f"{name} must be {_KIND_NAMES[kind.rstrip('?')]}, got {type(value).__name__}")
