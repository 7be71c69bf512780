"""Block-sparse patterns. A mask only holds its arrays: each call checks and reads them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from foveal._frameworks import Array, Framework
from foveal._integers import integer, sides
from foveal._operation import Arguments
from foveal._tracing import Tensor, is_traced, torch

if TYPE_CHECKING:
    from foveal._flex import SharedBlocks

Block: TypeAlias = int | Sequence[int]

ARRAY_NAMES = ("keep", "indices", "counts", "indptr", "inner", "kv_block_sizes", "inner_indices")
SIZE_NAMES = ("block_rows", "block_keys", "mask_rows", "mask_keys", "kv_blocks")
_INNER_NAMES = ("inner", "inner_indices")
PRIVATE_FIELDS = ("_copies", "_shared", "_clear_diagonals")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class BlockMask:
    """Which blocks of the score matrix exist, for `attention(mask=...)`. Use a `from_` method.

    `block` is a number of tokens, or (rows, keys). There are ceil(Lq / rows) rows of blocks and
    ceil(Lk / keys) columns. A column listed twice counts once, and a negative one pads.
    `kv_block_sizes` has a size for each column; a block's later keys are padding.
    """

    block: tuple[int, ...]
    shape: tuple[int, ...] | None = None
    kv_blocks: int | None = None
    keep: Array | None = None
    indices: Array | None = None
    counts: Array | None = None
    indptr: Array | None = None
    inner: Array | None = None
    kv_block_sizes: Array | None = None
    inner_indices: Array | None = None  # as `indices`: each entry's place in `inner`, or -1 if full
    # Only for a mask from SciPy, which has no device: its arrays on each device that has used it.
    _copies: dict[object, list[Array | None]] | None = field(default=None, repr=False)
    # Only for a mask from FlexAttention. `inner` hides no score whose key - query is in this range.
    _clear_diagonals: tuple[int, int] | None = field(default=None, repr=False)
    _shared: "SharedBlocks | None" = field(default=None, repr=False)

    @classmethod
    def from_blocks(
        cls, keep: Array, *, block: Block, kv_block_sizes: Array | None = None
    ) -> "BlockMask":
        """`keep` is boolean [B or 1, H or 1, rows, columns], and true where a block exists."""
        return cls(block=_block_sides(block), keep=keep, kv_block_sizes=kv_block_sizes)

    @classmethod
    def from_indices(
        cls,
        indices: Array,
        counts: Array | None = None,
        *,
        kv_blocks: int,
        block: Block,
        kv_block_sizes: Array | None = None,
    ) -> "BlockMask":
        """`indices` is [B or 1, H or 1, rows, any]: each row's columns, of `kv_blocks` in all.

        With `counts`, [B or 1, H or 1, rows], a row's later entries may hold anything.
        """
        return cls(
            block=_block_sides(block),
            kv_blocks=integer("kv_blocks", kv_blocks),
            indices=indices,
            counts=counts,
            kv_block_sizes=kv_block_sizes,
        )

    @classmethod
    def from_bsr(
        cls,
        indptr: Any,
        indices: Array | None = None,
        *,
        shape: Sequence[int] | None = None,
        block: Block | None = None,
        inner: Array | None = None,
    ) -> "BlockMask":
        """One pattern for every batch entry and head: row r has indices[indptr[r]:indptr[r + 1]].

        `shape` is (Lq, Lk). `inner` is boolean [len(indices), rows, keys], and true where a block's
        score is visible.

        The only argument may instead be a SciPy sparse matrix, or a torch BSR or CSR tensor, of
        shape (Lq, Lk). Its nonzero elements are visible.
        """
        if hasattr(indptr, "tobsr") or _is_sparse_tensor(indptr):
            others = {"indices": indices, "shape": shape, "block": block, "inner": inner}
            for name, value in others.items():
                if value is not None:
                    raise ValueError(f"{name} is given with a sparse matrix, which has its own")
            if len(indptr.shape) != 2:
                raise ValueError(f"the matrix must have shape (Lq, Lk), got {tuple(indptr.shape)}")
            return cls._from_scipy(indptr) if hasattr(indptr, "tobsr") else cls._from_torch(indptr)
        for name, value in {"indices": indices, "shape": shape, "block": block}.items():
            if value is None:
                raise TypeError(
                    f"{name} must be given, unless the first argument is a sparse matrix; "
                    f"got {type(indptr).__name__}"
                )
        return cls(
            block=_block_sides(block),
            shape=sides("shape", shape, ("Lq", "Lk"), least=0),
            indptr=indptr,
            indices=indices,
            inner=inner,
        )

    @classmethod
    def _from_scipy(cls, matrix: Any) -> "BlockMask":
        if matrix.format != "bsr":
            matrix = matrix.tobsr(blocksize=(1, 1))
        visible = matrix.data != 0
        return cls(
            block=tuple(matrix.blocksize),
            shape=tuple(matrix.shape),
            indptr=matrix.indptr.copy(),
            indices=matrix.indices.copy(),
            inner=None if visible.all() else visible,
            _copies={},
        )

    @classmethod
    def _from_torch(cls, matrix: Any) -> "BlockMask":
        layout = str(matrix.layout)
        if layout not in ("torch.sparse_bsr", "torch.sparse_csr") or matrix.dense_dim() != 0:
            raise TypeError(
                f"the matrix must be a BSR or CSR tensor of numbers, got {layout}. "
                "Convert it with to_sparse_bsr(block) or to_sparse_csr()."
            )
        visible = matrix.detach().values().bool()
        if layout == "torch.sparse_csr":
            visible = visible[:, None, None]
        return cls(
            block=tuple(visible.shape[1:]),
            shape=tuple(matrix.shape),
            indptr=matrix.crow_indices(),
            indices=matrix.col_indices(),
            inner=visible,
        )

    @classmethod
    def from_flex(cls, flex_block_mask: Any) -> "BlockMask":
        """What a FlexAttention `BlockMask` shows.

        This runs its `mask_mod` on the partial blocks and keeps the result. It waits for the
        device, so make the mask before a CUDA graph is captured.
        """
        flex = flex_block_mask
        if not hasattr(flex, "full_kv_num_blocks"):
            raise TypeError(
                f"flex_block_mask must be FlexAttention's BlockMask, got {type(flex).__name__}"
            )
        from foveal._flex import lists_of  # which needs torch

        lists = lists_of(flex, _block_sides(flex.BLOCK_SIZE))
        return cls(
            block=lists.block,
            shape=lists.shape,
            kv_blocks=-(-flex.seq_lengths[1] // lists.block[1]),
            indices=lists.indices,
            inner=lists.inner,
            inner_indices=lists.inner_indices,
            _shared=lists.shared,
            _clear_diagonals=lists.clear_diagonals,
        )

    def arguments_for(self, framework: Framework, call: Arguments) -> Arguments:
        """The mask as C++ reads it, in a call that has these other arguments."""
        sizes = (*self.block, *(self.shape or (None, None)), self.kv_blocks)
        values = (*self._arrays_for(framework, call), *sizes)
        return dict(zip(ARRAY_NAMES + SIZE_NAMES, values, strict=True))

    def for_sizes(self, batch: int, heads: int) -> "BlockMask":
        """The mask, with all the arrays that a call of these sizes needs."""
        if self._shared is None:
            return self
        inner, inner_indices = self._shared.inner_for(batch, heads, self.inner, self.inner_indices)
        return BlockMask(
            block=self.block,
            shape=self.shape,
            indices=self.indices,
            inner=inner,
            inner_indices=inner_indices,
        )

    def _is_whole_within(self, call: Arguments) -> bool:
        """Whether the call's own window hides all that the inner masks do."""
        if self._clear_diagonals is None or self.shape is None:
            return False
        lowest, highest = _diagonals(self.shape, call)
        return self._clear_diagonals[0] <= lowest and highest <= self._clear_diagonals[1]

    def _arrays_for(self, framework: Framework, call: Arguments) -> list[Array | None]:
        q = call["q"]
        if self._shared is not None and isinstance(q, Tensor) and q.ndim == 4:
            return self.for_sizes(q.shape[0], q.shape[2])._arrays_for(framework, call)
        if self._is_whole_within(call):  # which the faster kernels take
            return [None if name in _INNER_NAMES else getattr(self, name) for name in ARRAY_NAMES]
        arrays = [getattr(self, name) for name in ARRAY_NAMES]
        if self._copies is None:
            return arrays
        place = (type(q), q.device if isinstance(q, Tensor) else q.__dlpack_device__())
        if place in self._copies:
            return self._copies[place]

        def copies() -> list[Array | None]:
            return [None if each is None else framework.from_numpy(q, each) for each in arrays]

        if not isinstance(q, Tensor):
            return self._copies.setdefault(place, copies())
        if is_traced():
            return copies()
        with torch.inference_mode(False):  # a later call may have to save them for its gradient
            return self._copies.setdefault(place, copies())


def _diagonals(shape: tuple[int, ...], call: Arguments) -> tuple[int, int]:
    """Bounds on key - query among the scores that a call sees. C++ checks the arguments later."""
    queries, keys = shape
    lowest, highest = 1 - queries, keys - 1
    q_offset = call.get("q_offset")
    if q_offset is None:
        least_offset = keys - queries if call.get("kv_lens") is None else -queries
        most_offset = keys - queries if call.get("q_lens") is None else keys
    elif isinstance(q_offset, int):
        least_offset = most_offset = q_offset
    else:
        return lowest, highest
    left = call.get("window_left")
    right = 0 if call.get("causal") is True else call.get("window_right")
    if isinstance(left, int) and left >= 0:
        lowest = max(lowest, least_offset - left)
    if isinstance(right, int) and right >= 0:
        highest = min(highest, most_offset + right)
    return lowest, highest


def _block_sides(block: Any) -> tuple[int, ...]:
    return sides(
        "block", block if isinstance(block, Iterable) else (block, block), ("rows", "keys")
    )


def _is_sparse_tensor(value: object) -> bool:
    return str(getattr(value, "layout", "")).startswith("torch.sparse")
