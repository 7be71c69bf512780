"""The backward problems: a forward one with a d_out, and the fp64 gradients of a sampled head."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import torch

from foveal.bench import dense_problem, inputs, video_problem

# Twice the error that the library promises, as for the forward pass.
TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3, torch.float32: 2e-5}
# The fp64 answer takes this many query rows at a time, to bound its memory.
ROWS_AT_ONCE = 4096
SAMPLED_SEQUENCES = 3


def _normal_like(x: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(x.device).manual_seed(x.numel())
    return torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)


def _largest_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    return float(torch.tensor(list(map(inputs.relative_error, actual, expected))).max())


def _leaves(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.double().requires_grad_() for x in tensors]


def _gradients_of(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.grad for x in leaves if x.grad is not None]


class Dense:
    """The sample is the last key head of a few sequences."""

    def __init__(self, shape: dense_problem.Shape, device: str) -> None:
        self.forward = forward = dense_problem.Problem(shape, device)
        self.device = device
        self.d_out = forward.normal(*forward.q.shape[:3], shape.out_dim)
        # Where one key takes most of a row's weight, the gradient is a small difference.
        self.tolerance = TOLERANCES[shape.dtype] * (1 if shape.logits == "flat" else 2)
        self.flops = forward.flops * 5 // 2  # five products for the forward's two
        self.bytes_moved = 2 * forward.bytes_moved
        self._sequences = forward.sampled_sequences(SAMPLED_SEQUENCES)

    def with_unknown_seed(self) -> "Dense":
        problem = copy.copy(self)
        problem.forward = self.forward.with_unknown_seed()
        problem.tolerance = problem.forward.tolerance
        return problem

    def error_of(self, *gradients: torch.Tensor) -> float:
        """Takes the gradients of q, k and v, and then the bias's if the shape has that."""
        samples = [self._sampled(each, *gradients[:3]) for each in self._sequences]
        actual, expected = list(map(torch.cat, zip(*samples, strict=True))), self._answer
        if self.forward.shape.bias_gradient:
            actual, expected = [*actual, gradients[3][0, -1]], [*expected, self._bias_answer]
        return _largest_error(actual, expected)

    @cached_property
    def _bias_answer(self) -> torch.Tensor:
        """Of the last head, over the whole batch. A learned bias comes with no other option."""
        problem = self.forward
        assert problem.bias is not None
        (bias,) = _leaves(problem.bias[0, -1])
        q, k, v, d_out = (
            x[:, :, -1].double() for x in (problem.q, problem.k, problem.v, self.d_out)
        )
        out = (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1) @ v
        return torch.autograd.grad(out, bias, d_out)[0]

    def _sampled(self, where: dense_problem.Sequence, *qkv: torch.Tensor) -> list[torch.Tensor]:
        q, k, v = (x[where.batch_index] for x in qkv)
        return [
            q[where.queries, -self.forward.shape.group :],
            k[where.keys, -1:],
            v[where.keys, -1:],
        ]

    @cached_property
    def _answer(self) -> list[torch.Tensor]:
        problem, samples = self.forward, []
        for each in self._sequences:
            q, k, v = leaves = _leaves(*self._sampled(each, problem.q, problem.k, problem.v))
            d_out = self._sampled(each, self.d_out, problem.k, problem.v)[0].double()
            for rows in problem.arange(len(q)).split(ROWS_AT_ONCE // problem.shape.group):
                torch.autograd.backward(problem.attend(each, rows, q[rows], k, v), d_out[rows])
            samples.append(_gradients_of(leaves))
        return list(map(torch.cat, zip(*samples, strict=True)))


class Video:
    """The fine stage in padded tiles, or the layer in raster order. The sample is the last head.

    `d_out` and the gradients are [1, tokens or slots, heads, channels].
    """

    def __init__(self, shape: video_problem.Shape, device: str, padding_counts: bool) -> None:
        """Untiling leaves zeros in d_out's padded rows. With `padding_counts` they are random."""
        self.forward = problem = video_problem.Problem(shape, device)
        self.device, self.tolerance = device, TOLERANCES[torch.bfloat16]
        places = torch.arange(shape.volume, device=device)
        self._padding = places >= problem.sizes[:, None]
        if shape.form == "layer":
            self.d_out = _normal_like(problem.raster[0])
        else:
            self.d_out = _normal_like(problem.tiled[0]).transpose(1, 2)
            if not padding_counts:
                self.d_out.masked_fill_(self._padding.view(-1, 1, 1), 0)
        rows = shape.volume if padding_counts else problem.sizes
        scores = int((problem.sizes[problem.blocks].sum(-1) * rows).sum())
        self.flops = 10 * shape.head_dim * scores
        self.bytes_moved = 2 * shape.bytes_moved

    def error_of(self, *gradients: torch.Tensor) -> float:
        return _largest_error(list(map(self._sampled, gradients)), self._answer)

    def _sampled(self, x: torch.Tensor) -> torch.Tensor:
        """[tiles, slots, channels]"""
        shape, head = self.forward.shape, x[0, :, -1]
        if shape.form == "layer":
            padded = head.new_zeros(shape.tiles * shape.volume, shape.head_dim)
            head = padded.index_copy(0, self.forward.slots, head)
        return head.reshape(shape.tiles, shape.volume, shape.head_dim)

    @cached_property
    def _answer(self) -> list[torch.Tensor]:
        problem, shape = self.forward, self.forward.shape
        tiled = problem.tiled[:, 0, -1].unflatten(1, (shape.tiles, shape.volume))
        q, k, v, gate = leaves = _leaves(*tiled)
        d_out, scale = self._sampled(self.d_out).double(), shape.head_dim**-0.5
        for tiles in torch.arange(shape.tiles, device=q.device).split(ROWS_AT_ONCE // shape.volume):
            chosen = problem.blocks[-1, tiles]
            keys, values = (
                x.index_select(0, chosen.flatten()).view(len(tiles), -1, shape.head_dim)
                for x in (k, v)
            )
            hidden = self._padding[chosen].flatten(1)[:, None]
            scores = (scale * q[tiles] @ keys.mT).masked_fill(hidden, -math.inf)
            torch.autograd.backward(scores.softmax(-1) @ values, d_out[tiles])
        if shape.form == "layer":
            # The coarse stage's roundings move its gradient by far less than the tolerance.
            shares = (~self._padding / problem.sizes[:, None].double())[..., None]
            q_means, k_means, v_means = ((x * shares).sum(1) for x in (q, k, v))
            coarse = (scale * q_means @ k_means.T).softmax(-1) @ v_means
            torch.autograd.backward(gate * coarse[:, None], d_out)
        return _gradients_of(leaves)
