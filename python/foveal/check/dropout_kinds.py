"""What dropout meets in the cases of both passes."""

from foveal.check import masks
from foveal.check.case import Options
from foveal.check.patterns import Pattern, uneven

_GROUPED: Options = {"heads": 6, "kv_heads": 2}

DROPOUT_KINDS: dict[str, Options] = {
    "grouped": {"batch": 2, "queries": 50, **_GROUPED},
    "packed": {"queries": [70, 0, 131, 1], "keys": [201, 5, 130, 77], "margins": (3, 9)},
    "lens": {"batch": 2, "q_lens": [100, 31], "kv_lens": [99, 150], "causal": True},
    "split-keys": {"queries": 2, "keys": 2100, **_GROUPED},
    "short": {"batch": 9, "queries": 49, "keys": 49, "head_dim": 32},
    "window": {"window": (91, 13), "queries": 260, "keys": 333, "heads": 1},
    "softcap-alibi-sinks": {"softcap": 3.0, "alibi": "h", "sinks": "float32"},
    "padding-mask": {"batch": 2, "mask": masks.left_padding},
    "bias": {"mask": masks.additive("float32", masks.random("hqk"))},
    "block-64": {"blocks": Pattern(64, "counted", uneven(0.7), padded=True), "keys": 330},
    "bsr": {"blocks": Pattern((16, 24), "bsr", uneven(0.02)), "keys": 3000, "heads": 1},
    "most": {"dropout": 0.9, "seed": -7, "seed_dtype": "int32"},
    "all": {"dropout": 1.0},
    "stored-seed": {"seed_dtype": "int64", "head_dim": 36},
}
