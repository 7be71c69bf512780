"""The cases of `paged_attention`: "paged-" without lists, and "topk-" with them.

Requests of few rows and of many go to different kernels, so most options meet a batch of each kind.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foveal.check.case import ALIGNED_GAPS, FP8_TYPES, HEADS_FIRST, UNALIGNED, Options, ragged
from foveal.check.memory import Layout
from foveal.check.paged.attention_case import PagedCase as Paged
from foveal.check.paged.batch import decode
from foveal.check.paged.caches import PER_SLOT, Scales
from foveal.check.paged.lists import drawn, fixed, mostly_empty, partly_alike, ranked

DECODE: Options = {"requests": decode(300, 77, 640)}
DRAFTS: Options = {"requests": decode(258, 700, rows=4)}
PREFILL: Options = {"requests": [(150, 650)], "kv_heads": 1}
MIXED: Options = {"requests": [(1, 400), (3, 130), (90, 560)]}
KINDS = {"decode": DECODE, "prefill": PREFILL}


def batches() -> Iterator[Paged]:
    yield Paged("decode", group=16, **DECODE)
    yield Paged("decode-edges", requests=decode(1, 2, 63, 64, 65, 127, 128, 129, 256), kv_heads=1)
    yield Paged("decode-one-long", requests=decode(5000), kv_heads=1, group=8)
    yield Paged("decode-one-long-of-many", requests=decode(3, 3000, 40, 0, 130), kv_heads=1)
    yield Paged("decode-many", requests=decode(*ragged(70, 200, 1)), kv_heads=1)
    yield Paged("decode-padded", requests=decode(300, 0, 0, 140, 0))
    yield Paged("decode-all-padded", requests=decode(0, 0))
    yield Paged("decode-margins", margins=(2, 3), **DECODE)
    yield Paged("decode-wide-table", spare_columns=8000, **DECODE)
    yield Paged("decode-full-table", requests=decode(512, 512), spare_columns=0)
    yield Paged("decode-shared-pages", shared_pages=2, **DECODE)
    for rows, group in ((2, 8), (4, 16), (8, 4)):
        yield Paged(f"drafts-{rows}", requests=decode(257, 600, rows, rows=rows), group=group)
    yield Paged("drafts-padded", requests=decode(300, 0, 2, rows=4))
    yield Paged("drafts-ragged", requests=[(3, 500), (0, 90), (1, 129), (7, 260)], margins=(0, 5))
    yield Paged("prefill-from-empty", requests=[(530, 530)], kv_heads=1, group=2)
    yield Paged("prefill-after-prefix", requests=[(300, 1111)], kv_heads=1)
    yield Paged("prefill-whole-blocks", requests=[(256, 768)], kv_heads=1, spare_columns=0)
    yield Paged("prefill-after-long-prefix", requests=[(70, 4500)], kv_heads=1, group=2)
    yield Paged("prefill-model", requests=[(75, 700)], group=16)
    yield Paged("prefill-several", requests=[(210, 500), (130, 130), (65, 900)], group=1)
    yield Paged("prefill-more-rows-than-keys", requests=[(200, 70), (100, 0)], kv_heads=1)
    yield Paged("prefill-shared-pages", requests=[(80, 400), (70, 460)], shared_pages=2, group=2)
    yield Paged("prefill-wide-table", spare_columns=8000, **PREFILL)
    yield Paged("mixed", **MIXED)
    gaps = [(0, 0), (1, 300), (0, 200), (140, 420), (1, 0), (5, 129), (70, 70), (0, 0)]
    yield Paged("mixed-empty-and-padded", requests=gaps, margins=(3, 70), kv_heads=1)
    every = [(rows, 250 + rows) for rows in (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65)]
    yield Paged("mixed-row-counts", requests=every, kv_heads=1, group=2)
    many = [*decode(*ragged(40, 150, 2)), (100, 300)]
    yield Paged("mixed-many", requests=many, kv_heads=1)
    yield Paged("mixed-keeps-padding", margins=(3, 70), keep_padding=True, **MIXED)
    yield Paged("mixed-given-prefixes", prefix_lens=[100, 129, 300], **MIXED)
    yield Paged("mixed-prefixes-past-the-keys", prefix_lens=[600, 0, 520], **MIXED)
    yield Paged("no-requests", requests=[])
    yield Paged("no-rows", requests=[(0, 100), (0, 0)])
    yield Paged("only-padding", requests=[(0, 100)], margins=(0, 5))


def groups() -> Iterator[Paged]:
    for group in (1, 2, 3, 5, 6, 8, 12, 16, 24, 71):
        heads: Options = {"group": group, "kv_heads": 3 if group < 4 else 1}
        requests = [(1, 400), (3, 130), (90 if group < 12 else 41, 520)]
        yield Paged(f"group-{group}-decode", requests=decode(300, 530), **heads)
        yield Paged(f"group-{group}-mixed", requests=requests, **heads)


def head_sizes() -> Iterator[Paged]:
    for (kind, batch), size in itertools.product(KINDS.items(), (16, 64, 96, 192, 256)):
        yield Paged(f"head-{size}-{kind}", head_dim=size, **batch)
    for size, fp8 in ((64, "e4m3"), (80, "e4m3"), (256, "e5m2")):
        yield Paged(f"head-{size}-{fp8}", head_dim=size, fp8=fp8, scales=PER_SLOT, **MIXED)


def fp8_caches() -> Iterator[Paged]:
    forms: dict[str, Scales] = {"scalar": ("", ""), "slot": PER_SLOT, "unscaled": (None, None)}
    for fp8, (form, scales) in itertools.product(FP8_TYPES, forms.items()):
        for kind, batch in (KINDS | {"drafts": DRAFTS}).items():
            yield Paged(f"{fp8}-{form}-{kind}", fp8=fp8, scales=scales, **batch)
    others: dict[str, Scales] = {"head": ("h", "h"), "page": ("ph", "p"), "token": ("pt", "pt")}
    others |= {"slot-and-scalar": ("pth", ""), "head-and-slot": ("h", "pth")}
    for form, scales in others.items():
        yield Paged(f"e4m3-{form}-mixed", fp8="e4m3", scales=scales, **MIXED)
    yield Paged("e4m3-padded", fp8="e4m3", scales=PER_SLOT, requests=decode(130, 0, 1))


def scores() -> Iterator[Paged]:
    far: Options = {"score_size": 300}
    options: dict[str, Options] = {
        "softcap": {"softcap": 2.0},
        "softcap-e4m3": {"softcap": 2.0, "fp8": "e4m3", "scales": PER_SLOT},
        "alibi": {"alibi": "bh"},
        "alibi-softcap-e4m3": {"alibi": "h", "softcap": 2.0, "fp8": "e4m3", "scales": PER_SLOT},
        "sinks": {"sinks": "float32"},
        "scale": {"scale": 0.2},
        "no-lse": {"lse": False},
        "rising-scores": {"trend": lambda j: j // 100 * 40, **far},
        "falling-scores": {"trend": lambda j: j // 100 * -40, **far},
        "low-scores": {"trend": lambda j: j * 0 - 300, **far},
    }
    for (name, option), (kind, batch) in itertools.product(options.items(), KINDS.items()):
        yield Paged(f"{name}-{kind}", **option, **batch)
    yield Paged("alibi-split-keys", alibi="h", requests=decode(3000), kv_heads=1)
    yield Paged("alibi-lists", alibi="bh", lists=drawn(3), **MIXED)
    yield Paged("sinks-split-keys", sinks="bfloat16", requests=decode(3000), kv_heads=1)
    yield Paged("sinks-padded", sinks="float32", requests=[(1, 0), (80, 70), (2, 200)])
    yield Paged("negative-scale", scale=-0.1, **MIXED)
    yield Paged("zero-scale", scale=0.0, **MIXED)


def layouts() -> Iterator[Paged]:
    fp8: Options = {"fp8": "e4m3", "scales": PER_SLOT}
    vllm: Options = {"joined": True, "lists_layout": HEADS_FIRST, "scale_layout": HEADS_FIRST}
    options: dict[str, Options] = {
        "heads-first": {"cache_layout": HEADS_FIRST},
        "joined": vllm,
        "joined-heads-first": {"cache_layout": HEADS_FIRST, **vllm},
        "joined-e4m3": {**vllm, **fp8},
        "joined-heads-first-e4m3": {"cache_layout": HEADS_FIRST, **vllm, **fp8},
        "pages-innermost": {"cache_layout": Layout(swapped=(-4, -2))},
        "cache-gaps": {"cache_layout": Layout(gap=16), "scale_layout": UNALIGNED, **fp8},
        "rows-heads-first": {"q_layout": HEADS_FIRST, "out_layout": HEADS_FIRST},
        "rows-gaps": {"q_layout": ALIGNED_GAPS, "out_layout": ALIGNED_GAPS},
        "rows-unaligned": {"q_layout": UNALIGNED, "out_layout": UNALIGNED},
        "indices-unaligned": {"index_layout": UNALIGNED, "lists_layout": UNALIGNED},
        "indices-64": {"index_dtype": "int64", "lists_layout": Layout(swapped=(-3, -1))},
    }
    for name, option in options.items():
        yield Paged(f"layout-{name}", **option, **MIXED)


def page_sizes() -> Iterator[Paged]:
    for size in (1, 2, 4, 8, 16, 32, 64, 256, 1024):
        yield Paged(f"page-{size}-decode", page_size=size, **DECODE)
        yield Paged(f"page-{size}-mixed", page_size=size, cache_layout=HEADS_FIRST, **MIXED)
    for size, head_dim in ((48, 128), (48, 192), (80, 64), (96, 96), (112, 256), (528, 128)):
        yield Paged(f"page-{size}-head-{head_dim}", page_size=size, head_dim=head_dim, **MIXED)
    yield Paged("page-48-window", page_size=48, window=100, **MIXED)
    for size, head_dim in ((1, 128), (144, 64), (16, 64), (16, 256), (512, 128)):
        shape: Options = {"page_size": size, "head_dim": head_dim, **MIXED}
        yield Paged(f"page-{size}-head-{head_dim}", **shape)
        yield Paged(f"page-{size}-head-{head_dim}-e4m3", fp8="e4m3", scales=PER_SLOT, **shape)


def windows() -> Iterator[Paged]:
    for left, page_size in ((0, 128), (37, 16), (127, 1), (128, 128), (300, 256), (2**40, 16)):
        for kind, batch in (KINDS | {"drafts": DRAFTS}).items():
            yield Paged(f"window-{left}-{kind}", window=left, page_size=page_size, **batch)
    yield Paged("window-split-keys", window=2500, requests=decode(4000), kv_heads=1)
    everything: Options = {"softcap": 3.0, "sinks": "float32", "fp8": "e5m2", "scales": PER_SLOT}
    yield Paged("window-with-everything", window=100, page_size=16, **everything, **MIXED)


def later_keys() -> Iterator[Paged]:
    """Calls that are not causal."""
    ahead: Options = {"causal": False, "page_size": 16}
    for kind, batch in (KINDS | {"drafts": DRAFTS, "mixed": MIXED}).items():
        yield Paged(f"not-causal-{kind}", **ahead, **batch)
        yield Paged(f"not-causal-window-{kind}", window=70, window_right=2, **ahead, **batch)
    crossing = [(200, 70), (9, 4), (100, 0), (30, 900)]
    yield Paged("not-causal-more-rows-than-keys", requests=crossing, kv_heads=1, **ahead)
    yield Paged("not-causal-right-side", requests=crossing, window_right=50, kv_heads=1, **ahead)
    yield Paged("not-causal-split-keys", requests=decode(3000, rows=5), kv_heads=1, **ahead)
    yield Paged("not-causal-alibi", alibi="bh", sinks="float32", **ahead, **MIXED)
    yield Paged("not-causal-e4m3", fp8="e4m3", scales=PER_SLOT, **ahead, **MIXED)
    early: Options = {"prefix_lens": [100, 20, 300], **ahead, **MIXED}
    yield Paged("not-causal-given-prefixes", **early)
    yield Paged("not-causal-window-given-prefixes", window_right=33, **early)
    yield Paged("right-side-hides-nothing", window_right=9, **MIXED)


def value_sizes() -> Iterator[Paged]:
    for head_dim, value_dim in ((192, 128), (128, 64), (256, 16), (64, 48), (96, 256)):
        sizes: Options = {"head_dim": head_dim, "value_dim": value_dim, "margins": (1, 2)}
        yield Paged(f"values-{value_dim}-head-{head_dim}", page_size=16, **sizes, **MIXED)
    narrow: Options = {"head_dim": 192, "value_dim": 128, "kv_heads": 1}
    yield Paged("values-split-keys", requests=decode(3000), **narrow)
    yield Paged("values-long-prefix", requests=[(40, 3000)], joined=True, **narrow)
    yield Paged("values-window", window=150, page_size=64, **narrow, **MIXED)
    yield Paged("values-softcap", softcap=2.0, out_layout=UNALIGNED, **narrow, **MIXED)
    yield Paged("values-e4m3", fp8="e4m3", scales=PER_SLOT, joined=True, **narrow, **MIXED)
    yield Paged("values-lists", lists=ranked(2), head_dim=128, value_dim=64, **MIXED)
    yield Paged("values-lists-decode", lists=ranked(2), head_dim=128, value_dim=64, **DECODE)


def invariant() -> Iterator[Paged]:
    far: Options = {"score_size": 300, **MIXED}
    options: dict[str, Options] = {
        "decode": DECODE,
        "drafts": {"requests": decode(258, 0, 2, rows=4), "group": 7, "page_size": 16},
        "head-64-margins": {"margins": (3, 70), "head_dim": 64, "page_size": 4, **MIXED},
        "keeps-padding": {"margins": (3, 70), "keep_padding": True, "head_dim": 96, **MIXED},
        "full-table": {"requests": [(30, 208), (1, 208)], "page_size": 16, "spare_columns": 0},
        "window": {"window": 100, "page_size": 48, "sinks": "float32", **MIXED},
        "given-prefixes": {"prefix_lens": [100, 129, 300], "page_size": 32, **MIXED},
        "not-causal": {"causal": False, "head_dim": 192, "value_dim": 128, **MIXED},
        "alibi": {"alibi": "bh", "head_dim": 256, "page_size": 16, **MIXED},
        "rising-scores": {"trend": lambda j: j // 100 * 40, **far},
        "falling-scores": {"trend": lambda j: j // 100 * -40, **far},
        "e4m3": {"fp8": "e4m3", **MIXED},
        "e4m3-slot": {"fp8": "e4m3", "scales": PER_SLOT, **DRAFTS},
        "lists": {"lists": ranked(3), "requests": [(1, 900), (20, 560)]},
    }
    for name, option in options.items():
        yield Paged(f"invariant-{name}", batch_invariant=True, **option)


def _searched(case: Paged) -> Paged:
    """Only a batch that may be large is searched for shared prefixes."""
    padding = max(8 - len(case.requests), 0)
    return replace(
        case,
        requests=[*case.requests, *decode(*[0] * padding, rows=case.requests[0][0])],
        prefix_lens=case.prefix_lens and [*case.prefix_lens, *[0] * padding],
        spare_columns=200_000 // case.page_size,
    )


def prefixes() -> Iterator[Paged]:
    """On Hopper, requests whose tables begin alike read those pages together."""
    small: Options = {"page_size": 16, "kv_heads": 1}
    alike: Options = {"shared_pages": 40, **small}
    steps: Options = {"requests": decode(700, 641, 900, 650), **alike}
    options: dict[str, Options] = {
        "decode": {"kv_heads": 2},
        "everything": {"alibi": "bh", "softcap": 3.0, "sinks": "float32", "margins": (1, 2)},
        "e4m3": {"fp8": "e4m3", "scales": ("h", "h")},
        "e5m2-slot": {"fp8": "e5m2", "scales": PER_SLOT},
        "page-1": {"page_size": 1, "shared_pages": 601},
        "indices-64": {"index_dtype": "int64", "index_layout": UNALIGNED},
        "page-48": {"page_size": 48, "shared_pages": 13, "head_dim": 256},
        "window": {"window": 400},
        "whole-tables": {"requests": decode(640, 640, 600)},
        "drafts-within-it": {"requests": decode(700, 580, 643, rows=7), "group": 3},
        "drafts-not-causal": {"requests": decode(700, 580, rows=7), "causal": False},
        "given-positions": {"prefix_lens": [699, 300, 100, 660]},
        "some-too-short": {"requests": decode(700, 100, 0, 300, 900, 270, 520)},
        "several-tiles": {"requests": decode(*range(640, 700, 3), rows=2), "group": 7},
        "mixed": {"requests": [(1, 700), (90, 800), (0, 700), (3, 660), (20, 700), (1, 900)]},
    }
    for name, option in options.items():
        yield Paged(f"prefix-{name}", **(steps | option))
    samples = [(index % 3, slice(20 + 25 * (index % 3))) for index in range(8)]
    yield Paged("prefix-groups", requests=decode(*range(1150, 1230, 10)), forks=samples, **small)
    tree = [(0, slice(0)), (0, slice(17)), (0, slice(70)), (1, slice(40)), (2, slice(72))]
    yield Paged("prefix-tree", requests=decode(*[1200] * 5), forks=tree, **small)
    # The tables agree wherever one would look first.
    holed = [(0, slice(0)), (0, slice(1, None)), (0, slice(1, None, 2)), (0, slice(50))]
    yield Paged("prefix-only-in-places", requests=decode(*[1100] * 4), forks=holed, **small)


def slices() -> Iterator[Paged]:
    """Hopper takes 512 requests at a time."""
    tiny: Options = {"kv_heads": 1, "head_dim": 16, "page_size": 16, "alibi": "bh"}
    lengths = ragged(520, 40, 6)
    yield Paged("slices-equal", requests=decode(*lengths, rows=3), group=11, **tiny)
    mixed = [*decode(*lengths), (50, 90)]
    yield Paged("slices-mixed", requests=mixed, margins=(2, 3), **tiny)


def paged_tiles() -> Iterator[Paged]:
    """Without lists, prefill's tiles of 64, 96 or 128 keys are put together from pages."""
    requests = [(40, 333), (1, 90), (70, 256)]
    for head_dim, page_size in itertools.product((64, 96, 128, 256), (4, 32, 64, 512)):
        shape: Options = {"head_dim": head_dim, "page_size": page_size, "kv_heads": 1}
        yield Paged(f"tiles-{head_dim}-page-{page_size}", requests=requests, window=210, **shape)
    equal: Options = {"requests": decode(301, 0, 20, 512, rows=37), "page_size": 16}
    yield Paged("tiles-equal-requests", **equal)
    yield Paged("tiles-equal-requests-heads-first", q_layout=HEADS_FIRST, **equal)
    yield Paged("tiles-equal-requests-given-prefixes", prefix_lens=[5, 0, 30, 490], **equal)
    many = [(17 if index % 3 == 0 else 1, keys) for index, keys in enumerate(ragged(70, 90, 5))]
    yield Paged("tiles-many-requests", requests=[*many, (260, 260)], kv_heads=1, group=1)


def lists() -> Iterator[Paged]:
    makers = {
        "top-1": ranked(1),
        "top-6": ranked(6),
        "top-16": ranked(16),
        "correlated": ranked(4, own=0.2, common=1),
        "identical": ranked(4, own=0, common=1),
        "without-local": ranked(3, local_blocks=0),
        "repeats": drawn(7),
        "negative": drawn(4, negative=9),
        "future": drawn(5, future=2),
        "future-first": fixed(10, 0, 9, -1, 0),
        "one-block-always": fixed(1, 1, 1, 1),
        "mostly-empty": mostly_empty(ranked(3)),
        "all-empty": fixed(-1, -1),
    }
    shapes: dict[str, Options] = {
        "decode": {"requests": decode(2300, 77, 640)},
        "drafts": {"requests": decode(1282, 257, rows=4), "group": 16, "kv_heads": 1},
        "prefill": {"requests": [(140, 1200)], "kv_heads": 1},
    }
    for (name, maker), (kind, batch) in itertools.product(makers.items(), shapes.items()):
        yield Paged(f"lists-{name}-{kind}", lists=maker, **batch)
    long: Options = {"requests": [(1, 6000), (3, 5000), (66, 5500)], "kv_heads": 1, "group": 2}
    yield Paged("lists-top-33", lists=ranked(33), **long)
    yield Paged("lists-70-with-duplicates", lists=drawn(70, negative=3, future=1), **long)
    short: Options = {"lists": drawn(8), "stop_at_live_count": True, "kv_heads": 1}
    yield Paged("lists-live-count-decode", requests=decode(200, 300, 500, 1200, rows=2), **short)
    yield Paged("lists-live-count-prefill", requests=[(300, 500), (1, 300)], **short)
    yield Paged("lists-and-sliding-window", lists=ranked(3), window=200, **MIXED)
    for left in (0, 70, 128):
        yield Paged(f"lists-window-{left}-prefill", lists=drawn(6), window=left, **PREFILL)
    everything: Options = {"softcap": 3.0, "sinks": "float32", "fp8": "e4m3", "scales": PER_SLOT}
    yield Paged("lists-window-with-everything", lists=drawn(6), window=100, **everything, **MIXED)
    yield Paged("lists-window-e5m2", lists=drawn(6), window=50, fp8="e5m2", head_dim=64, **MIXED)


def unions() -> Iterator[Paged]:
    """On Hopper, a tile of tokens that choose alike walks the union of their lists."""
    model: Options = {"group": 16, "kv_heads": 1}
    yield Paged("union-of-some", lists=partly_alike(3), requests=[(100, 3000)], **model)
    yield Paged("union-of-40", lists=ranked(16), requests=[(41, 5100)], **model)
    yield Paged("union-from-empty", lists=ranked(2), requests=[(400, 400)], group=8, kv_heads=1)
    yield Paged("union-equal-requests", lists=ranked(3), requests=decode(500, 0, 77, rows=37))
    # One tile has tokens of two blocks, and each token sees its own alone.
    late: Options = {"requests": [(60, 164)], "prefix_lens": [100], "group": 5, "kv_heads": 2}
    yield Paged("union-across-blocks", lists=ranked(1), **late)
    far: Options = {"requests": [(50, 900)], "score_size": 300, **model}
    yield Paged("union-unchosen-peak", lists=drawn(5), trend=lambda j: (j == 300) * 300, **far)


def _filling_a_gpu(cases: list[Paged]) -> Iterator[Paged]:
    """A GPU forms unions only if each of its multiprocessors gets one."""
    for case in cases:
        rows = case.kv_heads * case.group * sum(rows for rows, _ in case.requests if rows > 16)
        plain = not (case.fp8 or case.softcap or case.alibi or case.window is not None)
        if rows and plain and 4 <= case.group <= 64 and 64 < case.head_dim <= 128:
            yield replace(case, name=f"copied-{case.name}", copies=40_000 // rows, gpu_only=True)


def large() -> Iterator[Paged]:
    """Enough work for every multiprocessor of a GPU."""
    shapes: dict[str, Options] = {
        "decode-1": {"requests": decode(10_000), "group": 16, "copies": 4},
        "decode-60": {"requests": decode(*ragged(60, 700, 3)), "group": 8, "copies": 6},
        "drafts": {"requests": decode(*ragged(8, 4000, 4), rows=4), "group": 16, "copies": 6},
        "mixed": {"requests": [(1, 1500), (4, 300), (400, 2500), (300, 300)], "copies": 8},
    }
    for name, shape in shapes.items():
        yield Paged(f"large-{name}", kv_heads=1, gpu_only=True, **shape)
    yield Paged("large-mixed-e4m3", kv_heads=1, gpu_only=True, fp8="e4m3", **shapes["mixed"])


def _beyond_float16() -> Iterator[Paged]:
    """Parts of a bfloat16 result must keep its range."""
    for name, size in (("huge", 1e12), ("tiny", 1e-12)):
        yield Paged(f"{name}-values", value_size=size, **MIXED)


def _typed(family: str, cases: list[Paged]) -> list[Paged]:
    """The cases take turns at the 16-bit types, and some run in fp32 as well."""
    turns = itertools.cycle(("bfloat16", "float16", "bfloat16", "bfloat16", "float16"))
    typed = [case.named(family, next(turns)) for case in cases]
    return typed + [case.named(family, "float32") for case in cases[::4] if not case.gpu_only]


def all_cases() -> list[Paged]:
    common = [*batches(), *groups(), *head_sizes(), *fp8_caches(), *scores(), *layouts()]
    listed = [replace(case, lists=ranked(3, common=1)) for case in common]
    with_own_lists = [*lists(), *unions()]
    copied = list(_filling_a_gpu([*listed, *with_own_lists]))
    listed += [replace(case, lists=ranked(16, common=1)) for case in large()]
    cases = _typed("paged", [*common, *large(), *page_sizes(), *windows(), *paged_tiles()])
    cases += _typed("paged", [*later_keys(), *value_sizes(), *invariant()])
    cases += _typed("paged", [*map(_searched, prefixes()), *slices()])
    cases += _typed("topk", [*listed, *with_own_lists, *copied])
    for size, fp8 in ((64, "e5m2"), (256, "e4m3")):
        cases.append(Paged(f"head-{size}-{fp8}", head_dim=size, fp8=fp8).named("paged", "float16"))
    for size, dtype in itertools.product((64, 96, 128, 256), ("bfloat16", "float16")):
        cases.append(Paged(f"head-{size}-mixed", head_dim=size, **MIXED).named("paged", dtype))
    alike = Paged("union-head-128", lists=ranked(2), requests=[(48, 300)], group=16, kv_heads=1)
    cases += [alike.named("topk", dtype) for dtype in ("bfloat16", "float16")]
    wide = Paged("group-200", requests=[(2, 130)], group=200, kv_heads=1, lists=fixed(1))
    cases.append(wide.named("topk", "float32"))
    for case in _beyond_float16():
        cases.append(case.named("paged", "bfloat16"))
        cases.append(replace(case, lists=ranked(3)).named("topk", "bfloat16"))
    return cases
