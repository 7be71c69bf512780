"""The reverse-mode rule for the short convolution."""

from typing import Any

import foveal
from foveal.jax._custom_call import trace
from foveal.jax._gradients import Arguments, _differentiable, _without


def short_conv(arguments: Arguments) -> Any:
    def forward(arguments: Arguments) -> tuple[Any, Arguments]:
        return trace(foveal.short_conv, **arguments), {}

    def backward(arguments: Arguments, _: Arguments, d_results: Any) -> Arguments:
        d_out, d_final_state = d_results
        inputs = _without(arguments, "out", "output_final_state", "state_columns", "state_slots")
        gradients: Arguments = trace(
            foveal.short_conv_backward, d_out=d_out, d_final_state=d_final_state, **inputs
        )._asdict()
        return gradients

    inputs = foveal.ShortConvGradients._fields
    return _differentiable(foveal.short_conv, forward, backward, arguments, inputs)
