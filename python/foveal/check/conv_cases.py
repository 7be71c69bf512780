"""The short convolution's part of the list of cases.

The sizes aim at the GPU kernels' edges: a thread has 16 bytes of a row, a warp has 512, and a
batch is cut into runs of a few tokens, wherever its sequences start.
"""

from collections.abc import Iterator

from foveal.check.case import ALIGNED_GAPS, SHORT_NAMES, UNALIGNED, Case, Options, ragged
from foveal.check.conv_case import ConvBackwardCase, ConvCase
from foveal.check.memory import Layout

TRANSPOSED = Layout(swapped=(-2, -1))  # [B, C, T] tokens, or vLLM's [count, columns, C] states
EDGES: Options = {"tokens": (0, 1, 2, 3, 4, 5, 0, 0, 33, 1, 1, 7, 64, 2, 0)}
DECODE: Options = {"tokens": 1, "batch": 37}
LARGE: Options = {"channels": 8192, "gpu_only": True}

_BOTH_PASSES: dict[str, Options] = {
    **{name: {"dtype": dtype, "channels": 264} | EDGES for dtype, name in SHORT_NAMES.items()},
    "batch": {"batch": 3},
    "long": {"batch": 1, "tokens": 700},
    "plain": {"bias": False, "silu": False, "initial": False, "final": False} | EDGES,
    "stateless": {"initial": False, "columns": 4} | EDGES,
    "margins": {"margins": (21, 30)} | EDGES,
    "nothing": {"tokens": (), "margins": (5, 0)},
    "empty": {"tokens": 0},
    "many": {"tokens": ragged(1500, 6, 0), "channels": 8, "index_dtype": "int64"},
    "skewed": {"tokens": (900, *[1] * 1100, 40), "channels": 8},
    "mixed": {"weight_dtype": "float32", "bias_dtype": "float16"},
    "odd": {"channels": 67} | EDGES,
    "gaps": {"layout": ALIGNED_GAPS, "out_layout": ALIGNED_GAPS, "state_layout": ALIGNED_GAPS},
    "unaligned": dict.fromkeys(("layout", "out_layout", "state_layout"), UNALIGNED),
    "transposed": dict.fromkeys(("layout", "weight_layout", "state_layout"), TRANSPOSED),
    "transposed-fp32": {"dtype": "float32", "layout": TRANSPOSED, "out_layout": TRANSPOSED},
    "flipped": dict.fromkeys(("layout", "out_layout", "state_layout"), Layout(flipped=(-3, -2))),
    "decode-unaligned": {"layout": UNALIGNED} | DECODE,
    **{
        f"width{width}-columns{columns}": {"width": width, "columns": columns} | EDGES
        for width in range(1, 5)
        for columns in range(width - 1, 5)
    },
    "large": {"batch": 1, "tokens": 2048} | LARGE,
    "large-packed": {"tokens": ragged(600, 12, 1)} | LARGE,
}
_POOLS: dict[str, Options] = {
    "pool": {"padding": (1, 8)} | EDGES,
    "pool-transposed": {"padding": (0,), "state_layout": TRANSPOSED} | EDGES,
    "pool-scattered": {"columns": 4, "state_layout": UNALIGNED} | EDGES,
    "pool-fp32": {"dtype": "float32", "columns": 4} | EDGES,
    "pool-read": {"final": False} | EDGES,
    "pool-decode": {"padding": (35, 36), "columns": 4} | DECODE,
    "pool-decode-packed": {"tokens": (1,) * 70, "state_layout": TRANSPOSED},
    "pool-large": {"tokens": (1,) * 500} | LARGE,
}


def all_cases() -> Iterator[Case]:
    for name, options in _BOTH_PASSES.items():
        yield ConvCase(f"conv-{name}", **options)
        yield ConvBackwardCase(f"backward-conv-{name}", **options)
    for name, options in _POOLS.items():
        yield ConvCase(f"conv-{name}", pool=True, **options)
