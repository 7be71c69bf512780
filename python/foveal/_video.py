"""Video Sparse Attention. This allocates results; C++ validates and does the rest."""

import math
from collections.abc import Sequence
from typing import Any

from foveal._frameworks import Array, Framework, framework_of
from foveal._integers import integer, sides
from foveal._operation import Arguments, Operation, parse_options
from foveal._tracing import is_number, takes_op, torch

_AXES = ("time", "height", "width")
TILING_OPTIONS = (
    "SymInt tile_time, SymInt tile_height, SymInt tile_width, "
    "SymInt? grid_time, SymInt? grid_height, SymInt? grid_width"
)
_TILING_NAMES = tuple(name for _, name in parse_options(TILING_OPTIONS))
VIDEO = Operation(
    "video_sparse_attention",
    ("q", "k", "v", "q_block_sizes", "kv_block_sizes", "blocks", "gate"),
    ("out", "fine", "lse", "selected"),
    f"SymInt? topk, {TILING_OPTIONS}",
    differentiable=("q", "k", "v", "gate"),
)


def video_sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    grid: Sequence[int] | None = None,
    tile: Sequence[int] = (4, 4, 4),
    topk: int | None = None,
    sparsity: float | None = None,
    gate: Array | float | None = None,
    blocks: Array | None = None,
    return_lse: bool = False,
    return_blocks: bool = False,
    out: Array | None = None,
    fine: Array | None = None,
    q_block_sizes: Array | None = None,
    kv_block_sizes: Array | None = None,
    deterministic: bool = False,
) -> Any:
    """gate * coarse + fine. Coarse is attention among the means of a video's tiles. Fine is each
    query tile's attention over the key tiles with the highest coarse scores.

    Give one of `topk`, `sparsity` and `blocks`.

    Args:
        q: [B, Lq, H, D].
        k: [B, Lk, Hkv, D]. Hkv divides H.
        v: as k.
        grid: (time, height, width) of tokens in raster order. Without it the tokens are in tiles
            already, each padded to the tile's volume, and the two size vectors are needed.
        tile: (time, height, width), of 64, 128 or 256 tokens. Tiles at an edge are clipped.
        topk: the key tiles that each query tile attends to. More than there are means all.
        sparsity: from 0 to 1. It makes topk ceil((1 - sparsity) * key tiles), and at least 1.
        gate: a number, or an array of q's type that broadcasts to q's shape. The default is 1.
        blocks: [B or 1, H or 1, query tiles, any]: the caller's choice. A negative entry pads.
        return_lse: also return the fine stage's fp32 natural-log LSE, [B, Lq, H].
        return_blocks: also return the choice: int32 [B, H, query tiles, topk], or else `blocks`.
        out: a buffer for the output, of q's shape and type.
        fine: a buffer like `out`, which receives the fine stage's output for
            `video_sparse_attention_backward`. Autograd keeps that by itself.
        q_block_sizes: [query tiles]: the real tokens of each padded tile, which come first.
        kv_block_sizes: [key tiles], likewise.
        deterministic: torch's gradients repeat bit for bit, whatever torch's own setting.

    Returns:
        out, or a tuple of out and what was asked for, in the order (out, lse, blocks).
    """
    call = VideoCall(
        q, k, v, grid=grid, tile=tile, topk=topk, sparsity=sparsity, gate=gate, blocks=blocks,
        q_block_sizes=q_block_sizes, kv_block_sizes=kv_block_sizes,
    )  # fmt: skip
    if out is None and fine is None and takes_op(call.inputs):
        out, lse, selected = call.compute(deterministic)
    else:
        out, lse, selected = call.run(out, return_lse, return_blocks, fine)
    results = [out]
    if return_lse:
        results.append(lse)
    if return_blocks:
        results.append(selected if blocks is None else blocks)
    return tuple(results) if len(results) > 1 else out


class VideoCall:
    """The inputs and options of `VIDEO`."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        tile: Sequence[int],
        grid: Sequence[int] | None = None,
        sparsity: float | None = None,
        **options: Any,
    ) -> None:
        topk, blocks = options.get("topk"), options.get("blocks")
        self._framework = framework = framework_of("q", q)
        framework.require("k", k)
        tiling = tiling_options(tile, grid)
        choices = {"topk": topk, "sparsity": sparsity, "blocks": blocks}
        given = [name for name, value in choices.items() if value is not None]
        if len(given) != 1:
            received = " and ".join(given) or "none"
            raise ValueError(f"one of topk, sparsity and blocks must be given, got {received}")

        key_tiles = _count_tiles(k, tiling)
        if sparsity is not None:
            topk = _topk_at(sparsity, key_tiles)
        elif topk is not None:
            topk = min(integer("topk", topk), key_tiles)
        self._call = {"q": q, "k": k, "v": v, **options, "topk": topk, **tiling}
        gate = options.get("gate")
        self._has_coarse_term = not (isinstance(gate, int | float) and gate == 0)
        if len(q.shape) == 4:  # or else C++ refuses it by name
            self._call["gate"] = full_gate(framework, q, gate, q.shape[-1])
        self.inputs = tuple(self._call.values())

    def run(
        self, out: Array | None, return_lse: bool, return_blocks: bool, fine: Array | None = None
    ) -> list[Array | None]:
        """Returns out, the LSE and the selected blocks, or None for one that is not asked for."""
        framework, q = self._framework, self._call["q"]
        for name, buffer in (("out", out), ("fine", fine)):
            if buffer is not None:
                framework.adopt_output(name, buffer)
        buffers = (
            framework.empty_output(q, q, None) if out is None else out,
            fine,
            framework.empty_per_row(q) if return_lse else None,
            empty_selection(framework, self._call) if return_blocks else None,
        )
        VIDEO.run({**self._call, **dict(zip(VIDEO.outputs, buffers, strict=True))})
        others = [None if each is None else framework.result(q, each) for each in buffers[2:]]
        return [framework.result(q, buffers[0]) if out is None else out, *others]

    def compute(self, deterministic: bool, heads_first: bool = False) -> Any:
        """As `run`, by the functional op. With `heads_first`, out is laid out as [B, H, L, D]."""
        self._framework.require("v", self._call["v"])
        trains = torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in self.inputs
        )
        out, _, lse, selected = VIDEO.compute(
            VIDEO.name,
            self._call,
            heads_first=heads_first,
            deterministic=deterministic,
            keep_fine=trains and self._has_coarse_term,
        )
        return out, lse, selected


def tiling_options(tile: Sequence[int], grid: Sequence[int] | None) -> Arguments:
    tile = sides("tile", tile, _AXES)
    values = (*tile, *((None, None, None) if grid is None else sides("grid", grid, _AXES)))
    return dict(zip(_TILING_NAMES, values, strict=True))


def empty_selection(framework: Framework, call: Arguments) -> Array | None:
    """A buffer for the tiles that a call of `VIDEO` chooses, if it does."""
    q, topk = call["q"], call["topk"]
    if topk is None or len(q.shape) != 4:
        return None
    batch, _, heads, _ = q.shape
    return framework.empty(q, (batch, heads, _count_tiles(q, call), max(topk, 0)), "int32")


def _count_tiles(tokens: Array, options: Arguments) -> int:
    """0 for lengths that C++ will refuse, so that nothing large is allocated for them."""
    length: int = tokens.shape[1] if len(tokens.shape) == 4 else 0
    tiling = [options[name] for name in _TILING_NAMES]
    tile, grid = tiling[:3], tiling[3:]
    if grid[0] is None:
        return length // _volume(tile)
    if _volume(grid) != length or _volume(tile) not in (64, 128, 256):
        return 0
    return _volume([(side + step - 1) // step for side, step in zip(grid, tile, strict=True)])


def _volume(box: Sequence[int]) -> int:
    return box[0] * box[1] * box[2]  # math.prod would fix symbolic sizes


def _topk_at(sparsity: Any, key_tiles: int) -> int:
    if not is_number(sparsity):
        raise TypeError(f"sparsity must be a number, got {sparsity!r}")
    if not 0 <= float(sparsity) <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, got {sparsity}")
    return min(max(math.ceil((1 - float(sparsity)) * key_tiles), 1), key_tiles)


def full_gate(framework: Framework, q: Array, gate: Any, channels: int) -> Array | None:
    """C++ broadcasts every axis but the channels."""
    if gate is None:
        return None
    if is_number(gate):
        return framework.full(q, (channels,), None, float(gate))
    framework.require("gate", gate)
    if tuple(gate.shape)[-1:] not in ((), (1,), (channels,)):
        return gate  # C++ refuses it by name
    return framework.with_channels(gate, channels)
