"""The cases of `select_blocks`."""

import itertools
from collections.abc import Iterator
from typing import get_args

from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, UNALIGNED, Options, ragged
from foveal.check.memory import Layout
from foveal.check.paged.batch import decode
from foveal.check.paged.select_case import Scores
from foveal.check.paged.select_case import SelectCase as Select

DECODE: Options = {"requests": decode(2500, 77, 900)}
PREFILL: Options = {"requests": [(140, 1500)]}
MIXED: Options = {"requests": [(1, 1400), (3, 770), (70, 1060)]}
KINDS = {"decode": DECODE, "prefill": PREFILL}


def batches() -> Iterator[Select]:
    yield Select("decode", topk=16, **DECODE)
    yield Select("decode-edges", requests=decode(1, 127, 128, 129, 512, 513, 641), local_blocks=0)
    yield Select("decode-one-long", requests=decode(20_000), topk=16)
    yield Select("decode-many", requests=decode(*ragged(40, 700, 1)), topk=2)
    yield Select("decode-padded", requests=decode(900, 0, 0, 140, 0))
    yield Select("decode-all-padded", requests=decode(0, 0))
    yield Select("decode-margins", margins=(2, 3), **DECODE)
    yield Select("decode-wide-table", spare_columns=8000, **DECODE)
    yield Select("decode-full-table", requests=decode(1024, 1024), spare_columns=0)
    yield Select("decode-shared-pages", shared_pages=5, **DECODE)
    for rows in (2, 4, 8):
        yield Select(f"drafts-{rows}", requests=decode(1281, 900, 0, 1, rows=rows), local_blocks=0)
    yield Select("drafts-ragged", requests=[(3, 900), (0, 90), (1, 129), (7, 770)], margins=(0, 5))
    yield Select("prefill-from-empty", requests=[(700, 700)], heads=1, topk=3, local_blocks=0)
    yield Select("prefill-after-prefix", requests=[(300, 2711)], topk=16)
    yield Select("prefill-whole-blocks", requests=[(256, 1024)], heads=2, spare_columns=0)
    yield Select("prefill-after-long-prefix", requests=[(40, 12_000)], topk=16)
    yield Select("prefill-several", requests=[(210, 900), (130, 130), (65, 1300)], heads=2)
    yield Select("prefill-more-rows-than-keys", requests=[(200, 70), (100, 0)], heads=1)
    yield Select("prefill-wide-table", spare_columns=8000, **PREFILL)
    gaps = [(0, 0), (1, 900), (0, 200), (140, 820), (1, 0), (5, 641), (70, 70), (0, 0)]
    yield Select("mixed-empty-and-padded", requests=gaps, margins=(3, 70))
    every = [(rows, 635 + rows) for rows in (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 65)]
    yield Select("mixed-row-counts", requests=every, heads=2, topk=3)
    yield Select("no-requests", requests=[])
    yield Select("no-rows", requests=[(0, 100), (0, 0)])


def sizes() -> Iterator[Select]:
    for kind, batch in KINDS.items():
        for heads in (1, 2, 3, 6, 9):
            yield Select(f"heads-{heads}-{kind}", heads=heads, **batch)
        for size in (16, 64, 96, 256):
            yield Select(f"head-{size}-{kind}", head_dim=size, **batch)
    yield Select("heads-70", heads=70, requests=[(1, 900), (5, 700)], head_dim=64)
    long: Options = {"requests": [(1, 10_000), (4, 300), (20, 9000)], "head_dim": 64, "heads": 2}
    for topk in (1, 6, 17, 32, 33, 64, 100):
        yield Select(f"top-{topk}", topk=topk, **long)


def ranking() -> Iterator[Select]:
    forcing = {"none": (0, 0), "both": (1, 2), "beyond-topk": (3, 3), "everything": (40, 40)}
    for kind, batch in KINDS.items():
        for name, (first, last) in forcing.items():
            yield Select(f"forced-{name}-{kind}", init_blocks=first, local_blocks=last, **batch)
        for scores in get_args(Scores)[1:]:
            yield Select(f"scores-{scores}-{kind}", scores=scores, topk=6, local_blocks=0, **batch)
    yield Select(
        "forced-overlapping", requests=[(400, 400)], init_blocks=2, local_blocks=2, heads=1
    )
    kinds: tuple[Scores, ...] = ("ties", "equal", "rising")
    for scores in kinds:
        yield Select(f"scores-{scores}-split-keys", scores=scores, requests=decode(15_000), topk=16)


def forms() -> Iterator[Select]:
    """vLLM's interface has the scores in memory, and gives each request's first position."""
    forcing: Options = {"init_blocks": 1, "local_blocks": 2, "topk": 5}
    padded: Options = {"requests": decode(2500, 0, 258, rows=4)}
    for form in ("scores", "forced-scores", "both"):
        yield Select(f"{form}-decode", form=form, **padded, **forcing)
        yield Select(f"{form}-mixed", form=form, out_layout=HEADS_FIRST, **MIXED, **forcing)
    yield Select("both-blocks-outermost", form="both", out_layout=Layout(swapped=(-3, -1)), **MIXED)
    yield Select("both-given-prefixes", form="both", prefix_lens=[700, 769, 1020], **MIXED)
    ranking: Options = {"form": "ranking", "prefix_lens": [1399, 767, 990], **MIXED}
    yield Select("ranking", margins=(0, 3), out_layout=HEADS_FIRST, **ranking, **forcing)
    kinds: tuple[Scores, ...] = ("ties", "close", "nan")
    for scores in kinds:
        yield Select(f"ranking-{scores}", scores=scores, local_blocks=0, **ranking)
    long: Options = {"requests": [(2, 20_000)], "prefix_lens": [19_998], "head_dim": 16}
    for topk in (16, 70):
        yield Select(f"ranking-long-top-{topk}", form="ranking", topk=topk, **long)


def layouts() -> Iterator[Select]:
    options: dict[str, Options] = {
        "heads-first": {"q_layout": HEADS_FIRST, "out_layout": HEADS_FIRST},
        "gaps": {"q_layout": ALIGNED_GAPS, "cache_layout": ALIGNED_GAPS, "out_layout": UNALIGNED},
        "pages-innermost": {"cache_layout": HEADS_FIRST},
        "entries-outermost": {"out_layout": Layout(swapped=(-3, -1))},
        "unaligned": {"q_layout": UNALIGNED, "index_layout": UNALIGNED},
        "indices-64": {"index_dtype": "int64"},
    }
    for name, option in options.items():
        yield Select(f"layout-{name}", **option, **MIXED)


def fp8_caches() -> Iterator[Select]:
    forms = (("e4m3", None), ("e4m3", ""), ("e4m3", "pt"), ("e5m2", "p"))
    for (fp8, scale), (kind, batch) in itertools.product(forms, KINDS.items()):
        yield Select(
            f"{fp8}-{'unscaled' if scale is None else scale or 'scalar'}-{kind}",
            fp8=fp8,
            scale=scale,
            **batch,
        )
    scaled: Options = {"fp8": "e4m3", "scale": "pt", **MIXED}
    for size in (16, 80, 256):
        yield Select(f"e4m3-head-{size}", head_dim=size, form="both", **scaled)
    yield Select("e4m3-nan", scores="nan", topk=6, local_blocks=0, **scaled)
    yield Select("e4m3-gaps", cache_layout=Layout(gap=16), **scaled)
    yield Select("e5m2-many", fp8="e5m2", requests=decode(*ragged(40, 700, 1)), topk=2)


def large() -> Iterator[Select]:
    """Enough work for every multiprocessor of a GPU."""
    shapes = {
        "decode-1": decode(100_000),
        "decode-40": decode(*ragged(40, 6000, 2)),
        "mixed": [(1, 9000), (4, 5000), (1500, 4000), (60, 20_000)],
    }
    for name, requests in shapes.items():
        yield Select(f"large-{name}", requests=requests, topk=16, gpu_only=True)
    scaled: Options = {"fp8": "e4m3", "scale": "pt", "gpu_only": True}
    yield Select("large-mixed-e4m3", requests=shapes["mixed"], topk=16, **scaled)


def all_cases() -> list[Select]:
    cases = [*batches(), *sizes(), *ranking(), *forms(), *layouts(), *fp8_caches()]
    turns = itertools.cycle(("bfloat16", "float16", "bfloat16"))
    typed = [case.named("select", next(turns)) for case in (*cases, *large())]
    typed.append(Select("head-256-mixed", head_dim=256, **MIXED).named("select", "float16"))
    return typed + [case.named("select", "float32") for case in cases[::4]]
