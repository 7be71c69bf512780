"""How an `Operation` becomes torch ops: a mutating one, and functional ones that allocate."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._operation import EAGER_OPS, TORCH_OPS, Arguments, Operation, parse_options
from foveal._tracing import is_eager

# A call's arguments, and after it its results too, by name.
Call: TypeAlias = SimpleNamespace
# A new buffer for each result, or None for one that this call does not have.
Allocate: TypeAlias = Callable[[Call], dict[str, Tensor | None]]
# From a call and its results' gradients, of which unused ones are None, to its inputs' gradients.
Backward: TypeAlias = Callable[..., dict[str, Any]]

_LIBRARY = torch.library.Library("foveal", "DEF")
# For each op, a kind of `Call` in which what was left out has its default.
_CALLS: dict[str, type[Call]] = {}
_DEFAULTS: dict[str, Arguments] = {}  # in the order of the op's parameters


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Or else it is traced when a compiled function runs eager code, such as a `backward()`."""
    try:  # as torch.compiler.disable does, but that spends seconds on importing Dynamo
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        function = torch.compiler.disable(function)
    return function


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, hidden_from_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"foveal::{name}", fake, lib=_LIBRARY)
    TORCH_OPS[name] = op = getattr(torch.ops.foveal, name).default
    _DEFAULTS[name] = {
        sys.intern(each.name): False if str(each.type) == "bool" else None
        for each in op._schema.arguments
    }
    _CALLS[name] = type(name, (Call,), _DEFAULTS[name])


def buffers_schema(names: Sequence[str]) -> list[str]:
    return [f"Tensor(a{index}!)? {name}" for index, name in enumerate(names)]


def note_writes(buffers: Sequence[Tensor | None]) -> None:
    torch.autograd.graph.increment_version([each for each in buffers if each is not None])


def define_mutating(operation: Operation) -> None:
    def run(*arguments: Any) -> None:
        note_writes(arguments[len(operation.inputs) : len(operation.arrays)])
        operation.launch(dict(zip(operation.names, arguments, strict=True)))

    parameters = [
        *(f"Tensor? {name}" for name in operation.inputs),
        *buffers_schema(operation.outputs),
        *(f"{kind} {name}" for kind, name in operation.options),
    ]
    define(operation.mutating_op, f"({', '.join(parameters)}) -> ()", run, lambda *_: None)


def define_functional(
    name: str,
    operation: Operation,
    results: tuple[str, ...],
    allocate: Allocate,
    options: str = "",
    prepare: Callable[[Call], None] | None = None,
) -> None:
    """The op takes the operation's inputs and options, and then `options`, which are its own.

    A result that a call does not have is an empty tensor. `prepare` may change the arguments of a
    real call, at the time that it runs.
    """
    parameters = [("Tensor?", each) for each in operation.inputs]
    parameters += [*operation.options, *parse_options(options)]
    names = [each for _, each in parameters]
    own = [each for each in names if each not in operation.names]

    def returned(like: Tensor, buffers: dict[str, Tensor | None]) -> Any:
        tensors = [like.new_empty(0) if buffers[n] is None else buffers[n] for n in results]
        return tuple(tensors) if len(tensors) > 1 else tensors[0]

    def fake(*arguments: Any) -> Any:
        return returned(arguments[0], allocate(Call(**dict(zip(names, arguments, strict=True)))))

    @hidden_from_dynamo
    def compute(arguments: Arguments) -> Any:
        call = _CALLS[name](**arguments)
        if prepare is not None:
            prepare(call)
        buffers = allocate(call)
        values = vars(call) | buffers
        for each in own:
            values.pop(each, None)
        operation.launch(values)
        return returned(arguments[names[0]], buffers)

    def run(*arguments: Any) -> Any:
        return compute(dict(zip(names, arguments, strict=True)))

    define(name, functional_schema(parameters, results), run, fake)
    EAGER_OPS[name] = compute


def functional_schema(parameters: Sequence[tuple[str, str]], results: Sequence[str]) -> str:
    arguments = ", ".join(f"{kind} {name}" for kind, name in parameters)
    return f"({arguments}) -> ({', '.join(f'Tensor {name}' for name in results)})"


def new_call(name: str, /, **arguments: Any) -> Call:
    return _CALLS[name](**arguments)


def require_first_derivative(name: str) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"create_graph is True, but foveal's {name} has no second derivative"
        )


def call_by_name(name: str, call: Call, **others: Any) -> Any:
    """Calls an op with what it takes of `others`, or else of `call`."""
    defaults = _DEFAULTS[name]
    given = {key: value for key, value in (vars(call) | others).items() if key in defaults}
    if is_eager(given[next(iter(defaults))], given.values()):
        return EAGER_OPS[name](given)
    return TORCH_OPS[name](*(defaults | given).values())


def define_backward(
    name: str,
    backward: Backward,
    constants: tuple[str, ...] = (),
    choose: Callable[[Arguments], None] | None = None,
) -> None:
    """Saves the op's tensors for `backward`. The results named in `constants` have no gradient.

    `choose` may replace values, by name, before they are saved.
    """
    op, parameters = TORCH_OPS[name], tuple(_DEFAULTS[name])
    results = [sys.intern(each.name) for each in op._schema.returns]

    def save(ctx: Any, inputs: Sequence[str], arguments: Arguments, output: Any) -> None:
        """`inputs` names what autograd takes for the call's inputs."""
        values = arguments | dict(zip(results, output, strict=True))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[values[each] for each in constants])
        if choose is not None:
            choose(values)
        tensors: list[Tensor] = []
        places: dict[str, int | slice] = {}
        others = {}
        for key, value in values.items():
            if value is None:
                continue
            if isinstance(value, Tensor):
                places[key] = len(tensors)
                tensors.append(value)
            elif isinstance(value, list):  # of tensors
                places[key] = slice(len(tensors), len(tensors) + len(value))
                tensors += value
            else:
                others[key] = value
        ctx.inputs, ctx.places, ctx.others = inputs, places, others
        ctx.save_for_backward(*tensors)

    @hidden_from_dynamo
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        save(ctx, parameters, dict(zip(parameters, inputs, strict=True)), output)

    @hidden_from_dynamo
    def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        require_first_derivative(name)
        tensors = ctx.saved_tensors
        saved = {key: tensors[place] for key, place in ctx.places.items()}
        call = _CALLS[name](**ctx.others, **saved)
        call.needs_gradient = dict(zip(ctx.inputs, ctx.needs_input_grad, strict=True))
        return tuple(map(backward(call, *gradients).get, ctx.inputs))

    torch.library.register_autograd(op, differentiate, setup_context=setup_context, lib=_LIBRARY)
    if name in EAGER_OPS:
        EAGER_OPS[name] = _with_autograd(name, EAGER_OPS[name], save, differentiate)


def _with_autograd(
    name: str, compute: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[[Arguments], Any]:
    """An eager op, of whose arguments autograd sees only those that need a gradient."""

    def forward(ctx: Any, arguments: Arguments, inputs: list[str], *_: Tensor) -> Any:
        output = compute(arguments)
        save(ctx, ("arguments", "inputs", *inputs), arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"foveal_{name}", (torch.autograd.Function,), methods)

    @hidden_from_dynamo
    def apply(arguments: Arguments) -> Any:
        inputs = [key for key, value in arguments.items() if getattr(value, "requires_grad", False)]
        return function.apply(arguments, inputs, *[arguments[key] for key in inputs])

    return apply
