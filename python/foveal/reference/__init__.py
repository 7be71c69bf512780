"""Each operation's definition, in fp64 NumPy. It shares no code with the library, and is slow.

The functions take NumPy arrays or torch tensors on any device, return fp64 NumPy arrays, and do not
validate their arguments.
"""

from foveal.reference.arrays import relative_error, to_numpy
from foveal.reference.backward import attention_backward, video_sparse_attention_backward
from foveal.reference.blocks import mask_from_blocks, mask_from_bsr, mask_from_indices
from foveal.reference.convolution import short_conv, short_conv_backward
from foveal.reference.delta import delta_rule, delta_rule_results
from foveal.reference.delta_backward import delta_rule_backward
from foveal.reference.dense import attention, attention_state
from foveal.reference.dropout import dropout_mask
from foveal.reference.latent import latent_attention, latent_values, packed_latents
from foveal.reference.paged import appended, block_scores, paged_attention, select_blocks
from foveal.reference.quantization import dequantize, quantize
from foveal.reference.state import State, merge
from foveal.reference.tokens import select_tokens
from foveal.reference.video import coarse_scores, top_blocks, video_sparse_attention

__all__ = [
    "State",
    "appended",
    "attention",
    "attention_backward",
    "attention_state",
    "block_scores",
    "coarse_scores",
    "delta_rule",
    "delta_rule_backward",
    "delta_rule_results",
    "dequantize",
    "dropout_mask",
    "latent_attention",
    "latent_values",
    "mask_from_blocks",
    "mask_from_bsr",
    "mask_from_indices",
    "merge",
    "packed_latents",
    "paged_attention",
    "quantize",
    "relative_error",
    "select_blocks",
    "select_tokens",
    "short_conv",
    "short_conv_backward",
    "to_numpy",
    "top_blocks",
    "video_sparse_attention",
    "video_sparse_attention_backward",
]
