"""Which route a call takes, on each set of kernels."""

from dataclasses import replace

import pytest

from foveal.check import masks, route_names
from foveal.check.attention_case import AttentionCase
from foveal.check.backward.attention_case import BackwardCase
from foveal.check.backward.delta_case import DeltaBackwardCase
from foveal.check.backward.video_case import VideoBackwardCase
from foveal.check.delta_case import DeltaCase
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.batch import decode
from foveal.check.paged.lists import ranked
from foveal.check.paged.select_case import SelectCase
from foveal.check.paged.token_case import TokenCase
from foveal.check.patterns import Pattern, uneven
from foveal.check.video_case import VideoCase
from support import emulated, takes

RARE_BLOCKS = Pattern(64, "bsr", uneven(0.05))
SPARSE = AttentionCase("sparse", blocks=RARE_BLOCKS, queries=128, keys=5000, heads=1)
BACKWARD = BackwardCase("backward", queries=128)
TOKENS = PagedCase("tokens", requests=decode(300, 640), lists=ranked(3))
PROMPT = PagedCase("prompt", requests=[(64, 400)], group=16, kv_heads=1)
TOPK = replace(PROMPT, lists=ranked(2))
SELECT = SelectCase("select")
DELTA = DeltaCase("delta", heads=1)

# A call, its route on Hopper and its portable one. Then changes to it, and the route that takes
# over on Hopper, where the first does not declare the option or fit the size.
ROUTES = [
    (
        AttentionCase("dense", head_dim=128, value_dim=64),
        "forward/sm90/dense",
        "forward/sm80/dense",
    ),
    (
        AttentionCase("medium", queries=197, keys=197, causal=True),
        "forward/sm90/medium",
        "forward/sm80/dense",
        ({"mask": masks.additive("bfloat16")}, "forward/sm90/medium"),
        ({"mask": masks.additive("float32")}, "forward/sm90/dense"),
        # Its rows are not aligned, and a copy would dwarf the other arrays.
        (
            {
                "mask": masks.additive("bfloat16", masks.random("qk")),
                "queries": 2100,
                "keys": 2101,
                "heads": 1,
            },
            "forward/sm90/dense",
        ),
        ({"batch_invariant": True}, "forward/sm90/dense"),
        ({"batch_invariant": True, "mask": masks.random()}, "forward/sm80/dense"),
        ({"dropout": 0.1}, "forward/sm90/medium"),
        ({"dropout": 0.1, "head_dim": 256}, "forward/sm90/medium"),
        ({"dropout": 0.1, "head_dim": 192}, "forward/sm80/dense"),
        ({"alibi": "h"}, "forward/sm90/dense"),
        ({"alibi": "h", "dtype": "e4m3"}, "forward/sm80/dense"),
    ),
    (
        AttentionCase("step", queries=1, keys=600),
        "paged/decode/sm80",
        "paged/decode/sm80",
        ({"q_offset": 5, "alibi": "h"}, "forward/sm90/dense"),
    ),
    (
        AttentionCase("short", batch=64, heads=4, queries=16, keys=16),
        "forward/short_keys",
        "forward/short_keys",
        ({"keys": 120}, "forward/sm90/medium"),
        ({"batch": 2}, "forward/sm90/dense"),
        ({"alibi": "h"}, "forward/sm90/dense"),
    ),
    (
        SPARSE,
        "forward/sm90/block_sparse",
        "forward/sm80/gather",
        ({"blocks": replace(RARE_BLOCKS, inner=True)}, "forward/sm80/gather"),
    ),
    (VideoCase("video"), "forward/sm90/block_sparse", "forward/sm80/gather"),
    (VideoCase("coarse"), "video", "video"),
    (VideoBackwardCase("video-backward"), "video/backward", "video/backward"),
    (
        BACKWARD,
        "backward/sm90/one_pass",
        "backward/sm80",
        ({"queries": 49, "keys": 49}, "backward/sm90/one_tile"),
        ({"deterministic": True}, "backward/sm90/two_pass"),
        ({"blocks": Pattern()}, "backward/sm90/two_pass"),
        ({"blocks": Pattern(64, "bsr", inner=True)}, "backward/sm90/one_pass"),
        ({"alibi": "h"}, "backward/sm90/one_pass"),
        ({"mask": masks.random(), "head_dim": 256}, "backward/sm90/two_pass"),
        ({"mask": masks.additive("float32")}, "backward/sm90/one_pass"),
        ({"mask": masks.additive("float32"), "deterministic": True}, "backward/sm80"),
        ({"mask": masks.additive("float32"), "softcap": 2.0}, "backward/sm80"),
    ),
    (
        replace(BACKWARD, name="backward-long", queries=40, keys=512, heads=3, head_dim=128),
        "backward/sm90/one_pass",
        "backward/sm80/single_pass",
    ),
    (
        TOKENS,
        "paged/decode/sm90",
        "paged/decode/sm80",
        ({"fp8": "e4m3"}, "paged/decode/sm80"),
        ({"margins": (0, 1)}, "paged/decode/sm80"),
        ({"prefix_lens": [299, 600]}, "paged/decode/sm80"),
        ({"alibi": "h"}, "paged/decode/sm80"),
        ({"lists": None}, "paged/decode/sm80"),
        ({"value_dim": 64}, "paged/decode/sm80"),
        ({"batch_invariant": True}, "paged/decode/sm80"),
        ({"batch_invariant": True, "lists": None}, "paged/prefill/sm90"),
    ),
    (
        PROMPT,
        "paged/batch/sm90",
        "paged/prefill/sm80",
        ({"fp8": "e4m3", "page_size": 1}, "paged/batch/sm90"),
        ({"requests": decode(*[50] * 8), "spare_columns": 2000}, "paged/batch/sm90"),
        ({"batch_invariant": True}, "paged/prefill/sm90"),
    ),
    (
        TOPK,
        "paged/topk_prefill/sm90/unions",
        "paged/topk_prefill/sm80",
        ({"softcap": 3.0}, "paged/topk_prefill/sm90"),
        ({"fp8": "e4m3"}, "paged/topk_prefill/sm90"),
        ({"window": 100}, "paged/topk_prefill/sm80"),
    ),
    (
        SELECT,
        "indexer/sm90",
        "indexer/sm80",
        ({"dtype": "float32"}, "indexer/fp32"),
        ({"fp8": "e4m3"}, "indexer/sm90"),
        ({"form": "ranking", "prefix_lens": [299, 76, 639]}, "indexer/rank"),
    ),
    (
        TokenCase("tokens"),
        "indexer/tokens/sm90",
        "indexer/tokens/sm80",
        ({"fp8_queries": False}, "indexer/tokens/sm80"),
        ({"heads": 65}, "indexer/tokens/sm80"),
        ({"page_size": 16}, "indexer/tokens/sm80"),
        ({"form": "flat"}, "indexer/tokens/sm90"),
    ),
    (
        DELTA,
        "delta/chunked/sm90",
        "delta/chunked/sm80",
        ({"dtype": "float32"}, "delta/recurrent"),
        ({"beta_per_channel": True}, "delta/recurrent"),
        ({"steps": "buffer", "key_dim": 64}, "delta/recurrent"),
        ({"tokens": 1}, "delta/recurrent"),
        ({"key_dim": 256}, "delta/chunked/sm90"),
    ),
    (
        DeltaBackwardCase("delta-backward", heads=1, key_dim=40),
        "delta/backward/chunked/sm90",
        "delta/backward/chunked/sm80",
        ({"dtype": "float32"}, "delta/backward/recurrent"),
        ({"key_dim": 36}, "delta/backward/recurrent"),
    ),
]


def calls():
    for case, hopper, portable, *others in ROUTES:
        yield pytest.param(case, "best", hopper, id=f"{case.name}-best")
        yield pytest.param(case, "portable", portable, id=f"{case.name}-portable")
        for changes, route in others:
            name = "-".join([case.name, *changes])
            yield pytest.param(replace(case, **changes), "best", route, id=name)


@pytest.mark.parametrize(("case", "setting", "route"), list(calls()))
def test_a_call_takes_its_route(kernels, monkeypatch, case, setting, route):
    monkeypatch.setenv("FOVEAL_KERNELS", setting)
    if kernels.name == "gpu" and case.name == "prompt":
        case = replace(case, copies=24)  # every SM must get a union
    if kernels.name == "gpu" and case.name == "backward-long":
        case = replace(case, copies=36)  # and here several blocks
    with takes(kernels, route) as launches:
        case.check(kernels.device)
    if route.endswith("sm80") or setting == "portable":
        assert not any("sm90" in launch.route for launch in launches)


@pytest.mark.emulator
def test_every_route_has_a_call():
    with emulated():
        assert {call.values[2] for call in calls()} == route_names()
