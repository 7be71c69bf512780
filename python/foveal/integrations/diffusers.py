"""Video Sparse Attention in diffusers' `WanTransformer3DModel`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel

import foveal
from foveal.integrations._wan_gates import GATE, Checkpoint, Weights, load_gates

__all__ = ["WanVideoSparseProcessor", "disable_vsa", "enable_vsa"]

_UNDO = "_foveal_undo"  # a transformer's hooks, and the processors that it had
_SOURCE = "_foveal_source"  # what `from_single_file` read


def rotated(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Turns each pair of neighbouring channels."""
    even, odd = states.unflatten(-1, (-1, 2)).unbind(-1)
    quarter_turn = torch.stack((-odd, even), -1).flatten(-2)
    return torch.addcmul(states * cos, quarter_turn, sin)


class WanVideoSparseProcessor:
    """A block's self-attention. `enable_vsa` installs it, with the hook that gives it the grid.

    `sparsity`, `topk` and `tile` are as in `foveal.video_sparse_attention`, and may be changed
    between calls.
    """

    _parallel_config = None  # diffusers sets it only on processors that have it

    def __init__(
        self,
        *,
        sparsity: float | None = None,
        topk: int | None = None,
        tile: Sequence[int] = (4, 4, 4),
    ) -> None:
        self.sparsity, self.topk, self.tile = sparsity, topk, tile
        token = torch.zeros(1, 1, 1, 16, device="cpu")
        self.attend(token, token, token, (1, 1, 1), 0.0)  # refuses bad settings now

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        grid: Sequence[int],
        gate: torch.Tensor | float,
    ) -> Any:
        return foveal.video_sparse_attention(
            q, k, v, grid=grid, tile=self.tile, topk=self.topk, sparsity=self.sparsity, gate=gate
        )

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        rotary_emb: tuple[Any, ...] | None = None,
    ) -> Any:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise NotImplementedError(
                "Video Sparse Attention takes no encoder_hidden_states or attention_mask;"
                " it serves a block's attn1 alone"
            )
        if self._parallel_config is not None:
            raise NotImplementedError(
                "Video Sparse Attention needs the whole video, which enable_parallelism splits"
            )
        if rotary_emb is None or len(rotary_emb) != 3:
            raise ValueError("rotary_emb carries no grid; call enable_vsa on the transformer first")
        cos, sin, grid = rotary_emb

        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        heads = (attn.heads, -1)
        q = rotated(attn.norm_q(q).unflatten(2, heads), cos, sin).to(v.dtype)
        k = rotated(attn.norm_k(k).unflatten(2, heads), cos, sin).to(v.dtype)
        to_gate = getattr(attn, GATE, None)
        gate = 0.0 if to_gate is None else to_gate(hidden_states).unflatten(2, heads)
        out = self.attend(q, k, v.unflatten(2, heads), grid, gate)
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))


# The grid travels with the rotary embedding and is stored nowhere, so a block that activation
# checkpointing runs again sees its own video's, whatever has run since.
def _add_grid(rope: Any, args: tuple[Any, ...], rotary_emb: tuple[Any, ...]) -> tuple[Any, ...]:
    sides = zip(args[0].shape[2:], rope.patch_size, strict=True)
    return (*rotary_emb, tuple(side // patch for side, patch in sides))


def _hide_grid_from_others(attn: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(attn.processor, WanVideoSparseProcessor) or len(args) < 4 or args[3] is None:
        return args
    return (*args[:3], args[3][:2], *args[4:])


def _set_gate(attn: Any, weights: Weights) -> None:
    """What `weights` lacks is zero."""
    width = attn.inner_dim
    like = attn.norm_q.weight  # a projection's own weight may be quantized
    gate = torch.nn.Linear(width, width, device="meta")
    shapes = {"weight": (width, width), "bias": (width,)}
    for name, shape in shapes.items():
        values = like.new_zeros(shape)
        if name in weights:
            values.copy_(weights[name].detach())
        setattr(gate, name, torch.nn.Parameter(values, like.requires_grad))
    setattr(attn, GATE, gate)


_from_single_file = inspect.getattr_static(WanTransformer3DModel, "from_single_file").__func__


@functools.wraps(_from_single_file)
def _load_and_note_source(
    cls: type, pretrained_model_link_or_path_or_dict: Any = None, **kwargs: Any
) -> Any:
    """diffusers drops the gates, and unlike `from_pretrained` forgets where they were."""
    source = pretrained_model_link_or_path_or_dict
    if isinstance(source, Mapping):  # loading empties it
        source = {key: tensor for key, tensor in source.items() if GATE in key}
    transformer = _from_single_file(cls, pretrained_model_link_or_path_or_dict, **kwargs)
    setattr(transformer, _SOURCE, source)
    return transformer


WanTransformer3DModel.from_single_file = classmethod(_load_and_note_source)  # type: ignore[arg-type]


def _require_wan(transformer: object) -> None:
    if not isinstance(transformer, WanTransformer3DModel):
        raise TypeError(
            "transformer must be a WanTransformer3DModel, such as a pipeline's .transformer,"
            f" got {type(transformer).__name__}"
        )


def enable_vsa(
    transformer: Any,
    *,
    sparsity: float | None = None,
    topk: int | None = None,
    tile: Sequence[int] = (4, 4, 4),
    checkpoint: Checkpoint | None = None,
    gates: bool | None = None,
) -> None:
    """Makes each block's self-attention Video Sparse Attention. Give `sparsity` or `topk`.

    Calling it again changes the settings, and keeps the gates that the model has.

    Args:
        transformer: a `WanTransformer3DModel`.
        sparsity: the share of key tiles that each query tile drops, from 0 to 1.
        topk: the key tiles that each query tile attends to.
        tile: (time, height, width), of 64, 128 or 256 tokens.
        checkpoint: where to read gates: a folder, a safetensors file, a downloaded hub name or a
            state dict. The default is where the model was loaded from.
        gates: None uses the checkpoint's if it has any; without gates there is no coarse term.
            True adds gates of zeros if it has none, to be trained. False uses none.
    """
    _require_wan(transformer)
    if (sparsity is None) == (topk is None):
        raise ValueError(f"give one of sparsity and topk, got {sparsity} and {topk}")
    if gates is False and checkpoint is not None:
        raise ValueError("checkpoint is given, but gates=False would not read it")
    layers = [block.attn1 for block in transformer.blocks]
    processors = [WanVideoSparseProcessor(sparsity=sparsity, topk=topk, tile=tile) for _ in layers]
    for layer, processor in zip(layers, processors, strict=True):
        processor._parallel_config = getattr(layer.processor, "_parallel_config", None)

    wants_gates = gates is not False and not hasattr(layers[0], GATE)
    if checkpoint is None and wants_gates:
        checkpoint = getattr(transformer, _SOURCE, transformer.config.get("_name_or_path"))
        # Only a configuration that has been in a file has this key.
        if checkpoint is None and "_class_name" in transformer.config:
            raise ValueError(
                "checkpoint must say where transformer's weights came from, since diffusers drops "
                "any gates; pass its folder, file or state dict, or {} if it has no gates"
            )
    weights = [] if checkpoint is None else load_gates(checkpoint, len(layers), layers[0].inner_dim)
    if gates and wants_gates and not weights:
        weights = [{}] * len(layers)
    if weights and layers[0].norm_q.weight.is_meta:
        raise ValueError("transformer's weights are offloaded; call enable_vsa before offloading")

    if not hasattr(transformer, _UNDO):
        hooks = [layer.register_forward_pre_hook(_hide_grid_from_others) for layer in layers]
        hooks.append(transformer.rope.register_forward_hook(_add_grid))
        setattr(transformer, _UNDO, (hooks, [layer.processor for layer in layers]))
    for index, layer in enumerate(layers):
        layer.set_processor(processors[index])
        if weights:
            _set_gate(layer, weights[index])
        elif gates is False and hasattr(layer, GATE):
            delattr(layer, GATE)


def disable_vsa(transformer: Any) -> None:
    """Undoes `enable_vsa`. The model loses its gates, so save trained ones first."""
    _require_wan(transformer)
    if not hasattr(transformer, _UNDO):
        return
    hooks, processors = vars(transformer).pop(_UNDO)
    for hook in hooks:
        hook.remove()
    for block, processor in zip(transformer.blocks, processors, strict=True):
        block.attn1.set_processor(processor)
        if hasattr(block.attn1, GATE):
            delattr(block.attn1, GATE)
