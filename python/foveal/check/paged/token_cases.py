"""The cases of `select_tokens`."""

from collections.abc import Iterator
from dataclasses import replace

from foveal.check.case import ALIGNED_GAPS, HEADS_FIRST, UNALIGNED, Case, Options, ragged
from foveal.check.paged.batch import decode
from foveal.check.paged.token_case import TokenCase as Tokens

MIXED: Options = {"requests": [(1, 400), (3, 170), (0, 90), (17, 260)]}
LONG: Options = {"requests": decode(20_000), "heads": 4, "topk": 2048}


def batches() -> Iterator[Tokens]:
    yield Tokens("decode", requests=decode(1500, 77, 900))
    yield Tokens("decode-edges", requests=decode(1, 47, 48, 49, 63, 64, 65, 128, 129))
    yield Tokens("decode-padded", requests=decode(70, 0, rows=2))
    yield Tokens("decode-all-padded", requests=decode(0, 0))
    yield Tokens("decode-full-table", requests=decode(256, 256), spare_columns=0)
    yield Tokens("decode-many", requests=decode(*ragged(40, 200, 1)), topk=9, heads=32)
    for rows in (2, 3, 6):
        yield Tokens(f"drafts-{rows}", requests=decode(321, 0, 1, 200, rows=rows))
    yield Tokens("prefill-from-empty", requests=[(100, 100)], heads=32)
    yield Tokens("prefill-more-rows-than-keys", requests=[(30, 20)], topk=7)
    yield Tokens("mixed", **MIXED)
    yield Tokens("mixed-margins", margins=(2, 3), **MIXED)
    yield Tokens("mixed-shared-pages", shared_pages=1, **MIXED)
    yield Tokens("mixed-slices", spare_columns=100_000, **MIXED)
    for ratio in (2, 4):
        yield Tokens(f"mixed-ratio-{ratio}", ratio=ratio, **MIXED)


def inputs() -> Iterator[Tokens]:
    for heads in (1, 12, 32, 33, 64, 96, 128):
        yield Tokens(f"head-count-{heads}", heads=heads, **MIXED)
    for size in (1, 2, 16, 32, 48, 96, 256):
        yield Tokens(f"page-{size}", page_size=size, **MIXED)
    yield Tokens("page-gaps", page_gap=4, **MIXED)
    yield Tokens("page-gaps-unaligned", page_gap=1, **MIXED)
    yield Tokens("cache-e4m3", cache="e4m3", **MIXED)
    yield Tokens("cache-scaled", cache="scaled", page_gap=1, **MIXED)
    for name, layout in (("first", HEADS_FIRST), ("gaps", ALIGNED_GAPS), ("unaligned", UNALIGNED)):
        yield Tokens(f"layout-{name}", q_layout=layout, **MIXED)
    yield Tokens("strided-indices", out_layout=UNALIGNED, index_layout=UNALIGNED, **MIXED)
    yield Tokens("int64", index_dtype="int64", **MIXED)


def typed() -> Iterator[Tokens]:
    yield Tokens("head-128-plain", cache="plain", fp8_queries=False, heads=20, **MIXED)
    yield Tokens("wide-queries", fp8_queries=False, **MIXED)
    yield Tokens("wide-keys", cache="plain", **MIXED)


def choices() -> Iterator[Tokens]:
    for scores in ("ties", "equal", "close", "falling", "special"):
        yield Tokens(f"scores-{scores}", scores=scores, heads=8, **MIXED)
        yield Tokens(f"long-{scores}", scores=scores, **LONG)
    yield Tokens("topk-1", topk=1, **MIXED)
    yield Tokens("topk-past-the-table", topk=3000, **MIXED)
    yield Tokens("long", **LONG)
    yield replace(Tokens("long-few-runs", **LONG), topk=2600)
    yield Tokens("long-many-steps", requests=decode(34_000), heads=4, topk=4000, scores="ties")


def scores_alone() -> Iterator[Tokens]:
    drafts: Options = {"requests": decode(321, 0, 1, 200, rows=3)}
    yield Tokens("form-paged", form="paged", **drafts)
    yield Tokens("form-paged-gaussian", form="paged", scores="gaussian", heads=32, **drafts)
    yield Tokens("form-flat", form="flat", **MIXED)
    yield Tokens("form-flat-gaussian", form="flat", scores="gaussian", **MIXED)
    yield Tokens("form-flat-no-keys", form="flat", requests=decode(0, 0))
    yield Tokens("form-from-start", form="from-start", heads=32, **MIXED)


def large() -> Iterator[Tokens]:
    yield Tokens("prefill", requests=[(1100, 2500)], heads=32, topk=2048)
    yield Tokens("prefill-long", requests=[(14, 40_000), (1, 20_000)], topk=2048)
    yield Tokens("decode-long", requests=decode(140_000), heads=8, topk=512)
    for scores in ("close", "equal"):
        many: Options = LONG | {"requests": decode(*[20_000] * 33), "shared_pages": 312}
        yield Tokens(f"batch-{scores}", scores=scores, **many)
    yield Tokens("requests", requests=decode(*[2] * 65_536), page_size=2, heads=1, topk=1)
    yield Tokens("tokens", requests=[(65_536, 8)], ratio=8192, heads=1, topk=1)


def all_cases() -> list[Case]:
    families = (batches, inputs, choices, scores_alone)
    cases = [replace(c, name=f"tokens-{c.name}/e4m3") for family in families for c in family()]
    for dtype in ("bfloat16", "float16", "float32"):
        cases += [case.named("tokens", dtype) for case in typed()]
    return [*cases, *(replace(c, name=f"tokens-large-{c.name}", gpu_only=True) for c in large())]
