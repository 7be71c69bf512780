"""The named cases of `latent_attention`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, SHORT_NAMES, UNALIGNED, Options
from foveal.check.latent.attention_case import LatentCase, Source
from foveal.check.latent.caches import ATTENTION_FORMATS, Format
from foveal.check.paged.batch import decode

V32, V4 = Format(656), Format(584)
MIXED = ((5, 105), (1, 70), (0, 9), (3, 3), (2, 0), (1, 300))
WINDOW = Source(window=19)
LISTS = Source(topk=70)


def _instances() -> Iterator[LatentCase]:
    """Each format with each height of a tile."""
    sources = itertools.cycle((Source(), Source(topk=70, page_size=4)))
    for form, heads in itertools.product(ATTENTION_FORMATS, (8, 12, 32)):
        for dtype in ("bfloat16", "float16"):
            is_instance = form.last in (576, 656, 584) and (dtype == "bfloat16" or form == Format())
            name = f"{form}-{'head-count' if is_instance else 'heads'}-{heads}"
            case = LatentCase(name, form=form, heads=heads, keys=next(sources), dtype=dtype)
            yield replace(case, requests=decode(150, 33))
        next(sources)
    for form in ATTENTION_FORMATS:
        yield LatentCase(f"{form}", form=form, heads=5, dtype="float32")


def _shapes() -> dict[str, Options]:
    return {
        **{f"heads-{heads}": {"heads": heads} for heads in (1, 4, 33, 96)},
        **{f"page-{size}": {"keys": Source(page_size=size)} for size in (1, 48, 256)},
        "drafts": {"requests": decode(150, 2, 64, rows=3), "heads": 8},
        "drafts-uneven": {"requests": decode(97, 40, rows=5), "heads": 12},
        "drafts-lists": {"requests": decode(150, 2, rows=2), "keys": LISTS},
        "mixed": {"requests": MIXED, "margins": (2, 3), "heads": 4},
        "mixed-lists": {"requests": MIXED, "margins": (1, 0), "keys": LISTS, "heads": 8},
        "prefill": {"requests": ((40, 40), (9, 75)), "heads": 8},
        "padded": {"requests": decode(70, 0, rows=2), "keys": LISTS},
        "padded-sinks": {"requests": decode(0, 70), "margins": (0, 1), "sinks": "bfloat16"},
        "no-requests": {"requests": (), "margins": (2, 0)},
        "long": {"requests": decode(1300, 1), "heads": 8},
        "long-lists": {"requests": decode(200), "heads": 8, "keys": Source(topk=1200)},
        "many-requests": {"requests": decode(*[1, 0, 3] * 50), "heads": 2},
        "counts": {"keys": Source(topk=90, counts=True), "requests": MIXED, "heads": 8},
        "slots": {
            "keys": Source(topk=70, slots=True, counts=True),
            "requests": decode(90, 9, rows=2),
        },
        "slots-offsets": {"keys": Source(topk=33, slots=True), "requests": MIXED, "heads": 3},
        "window": {"keys": WINDOW, "requests": MIXED, "heads": 8},
        "window-lists": {"keys": Source(window=60, topk=40), "requests": MIXED, "heads": 8},
        "later": {"causal": False, "requests": decode(50, 2, rows=4), "heads": 8},
        "later-window": {
            "causal": False,
            "requests": ((9, 50),),
            "keys": Source(window=5, window_right=2),
            "heads": 4,
        },
        "sinks": {"sinks": "float32", "requests": MIXED, "heads": 6},
        "invariant": {"batch_invariant": True, "requests": MIXED, "heads": 8},
        "no-lse": {"lse": False},
        "indices-64": {"index_dtype": "int64", "keys": Source(topk=40, counts=True)},
        "peaked": {"score_size": 30},
        "layout-heads-first": {"q_layout": HEADS_FIRST, "out_layout": HEADS_FIRST},
        "layout-gaps": {"q_layout": ALIGNED_GAPS, "out_layout": ALIGNED_GAPS},
        "layout-unaligned": {
            **dict.fromkeys(("q_layout", "out_layout", "index_layout"), UNALIGNED),
            "keys": LISTS,
        },
    }


def _models() -> Iterator[LatentCase]:
    pooled = {"csa": Source(ratio=4, topk=40), "hca": Source(ratio=8, page_size=2)}
    for (name, extra), form in itertools.product(pooled.items(), (V4, Format(512, e4m3=True))):
        yield LatentCase(
            f"{name}-{form}", form=form, keys=WINDOW, extra=extra, requests=MIXED, sinks="float32",
            heads=8,
        )  # fmt: skip
    slots = Source(slots=True, topk=40, counts=True)
    yield LatentCase("extra-slots", form=V4, keys=slots, extra=replace(slots, page_size=2))
    yield LatentCase("extra-table", keys=slots, extra=WINDOW)
    yield LatentCase("pages-padded", form=V4, keys=Source(page_size=2, page_padding=560))
    for form in (Format(), V32):
        yield LatentCase(f"pair-{form}", form=form, pair=True, q_layout=HEADS_FIRST)
    for form in (V32, V4):
        yield LatentCase(f"spread-{form}", form=form, row_spread=1e4, score_size=20)
        yield LatentCase(f"huge-{form}", form=form, value_size=1e12)
    yield LatentCase("tiny", form=V32, value_size=1e-12)


def _wide() -> Iterator[LatentCase]:
    """Hopper has a kernel for tiles of 64 rows on a 16-bit cache."""
    for last, dtype in itertools.product((576, 512), ("bfloat16", "float16")):
        yield LatentCase(f"wide-head-count-64-{last}", form=Format(last), heads=64, dtype=dtype)
    options: dict[str, Options] = {
        "lists": {"heads": 96, "keys": Source(topk=200, counts=True), "pair": True},
        "drafts": {"requests": decode(150, 2, 0, 64, rows=3), "sinks": "float32"},
        "mixed": {"requests": MIXED, "margins": (1, 2), "heads": 40},
        "prefill": {"requests": ((50, 90),), "keys": WINDOW, "extra": Source(ratio=8), "heads": 8},
        "slots": {"heads": 33, "keys": Source(topk=70, slots=True)},
        "peaked": {"heads": 64, "score_size": 30, "requests": decode(700)},
    }
    for name, option in options.items():
        yield LatentCase(f"wide-{name}", **option)


def _large() -> Iterator[LatentCase]:
    options: dict[str, Options] = {
        "one": {"requests": decode(9000), "keys": Source(page_size=64)},
        "ragged": {"requests": decode(5000, *range(0, 400, 13)), "form": V32},
        "lists": {"requests": ((300, 900), (1, 2000)), "keys": Source(topk=256), "form": V32},
        "plain": {"requests": ((150, 900), (1, 5000)), "heads": 64, "keys": Source(page_size=64)},
        "wide": {"requests": decode(700, 3000, rows=2), "heads": 128, "form": V4},
    }
    for name, option in options.items():
        yield LatentCase(f"large-{name}", gpu_only=True, calls=3, **option)


def all_cases() -> list[LatentCase]:
    forms = itertools.cycle((V32, Format(), V4, Format(576, e4m3=True), Format(528)))
    shapes = (LatentCase(name, form=next(forms), **options) for name, options in _shapes().items())
    return [
        replace(case, name=f"latent-{case.name}/{SHORT_NAMES[case.dtype]}")
        for case in (*_instances(), *shapes, *_models(), *_wide(), *_large())
    ]
