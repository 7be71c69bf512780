"""The cases that the emulator runs by default, since the whole list takes it too long.

The sample has the cheapest cases that, between them, meet each kernel instance and each option. The
rest of its budget goes to others, by a fixed lot that favours the cheap.
"""

import dataclasses
import math
import zlib

from foveal.check.attention_case import AttentionCase
from foveal.check.backward.attention_case import BackwardCase
from foveal.check.backward.video_case import VideoBackwardCase
from foveal.check.delta_case import DeltaCase
from foveal.check.paged.batch import BatchCase
from foveal.check.patterns import Pattern
from foveal.check.video_case import VideoCase
from foveal.reference.blocks import block_sides

TILE = 64
HEAD_SIZES = ("head_dim", "value_dim", "key_dim")
# With the head sizes and the shape, these choose a kernel's instance.
INSTANCE_FIELDS = ("dtype", "fp8", "target", "per_channel", "deterministic", "form")
# Each reaches an instance or a path that depends on more than those.
RARE = {
    "backward-steps-split-packed/fp16",
    "delta-keys-first-decode/fp32",
    "delta-pool-bf16-decode/bf16",
    "delta-pool-unaligned-decode/bf16",
    "delta-steps-accepted/bf16",
    "fp8-hole-split-128/e4m3",
    "fp8-hole-window-64/e5m2",
    "quantize-many-tokens/fp16-e4m3",
    "topk-union-across-blocks/bf16",
    "topk-union-of-40/fp16",
    "topk-union-unchosen-peak/bf16",
    "vsa-select-among-4200/bf16",
}

# A rough model of one core's time.
SECONDS_A_CASE = 0.008
SECONDS_A_PRODUCT = 1.4e-4  # of two 64 x 64 tiles


def tiles(count):
    return -(-count // TILE)


def lengths(tokens, batch):
    return [tokens] * batch if isinstance(tokens, int) else tokens


def products(case):
    if isinstance(case, AttentionCase):
        pairs = zip(lengths(case.queries, case.batch), lengths(case.keys, case.batch), strict=True)
        kv_heads = case.kv_heads or case.heads
        steps = sum(tiles(rows * case.heads // kv_heads) * tiles(keys) for rows, keys in pairs)
        return kv_heads * steps * (tiles(case.head_dim) + tiles(case.value_dim or case.head_dim))
    if isinstance(case, VideoCase):
        rows, keys = (len(each.sizes) for each in case.tiles)
        steps = rows * min(case.topk, keys) * tiles(math.prod(case.tile)) ** 2 + keys
        return case.batch * case.heads * steps * 2 * tiles(case.head_dim)
    if isinstance(case, BatchCase):
        heads = getattr(case, "group", None) or case.heads
        steps = sum(tiles(rows * heads) * tiles(keys) for rows, keys in case.requests)
        return getattr(case, "kv_heads", 1) * steps * 2 * tiles(case.head_dim)
    if isinstance(case, DeltaCase):
        chunks = sum(map(tiles, lengths(case.tokens, case.batch)))
        return 20 * case.heads * case.group * chunks * tiles(case.key_dim)
    return 0


def seconds(case):
    passes = 3 if isinstance(case, BackwardCase | VideoBackwardCase) else 1
    return SECONDS_A_CASE + SECONDS_A_PRODUCT * passes * products(case)


def options(value):
    """Each field that is not at its default, with its value unless that is only a quantity."""
    for field in dataclasses.fields(value):
        each = getattr(value, field.name)
        if field.name == "name" or each == field.default:
            continue
        if isinstance(each, Pattern):
            yield from options(each)
        elif isinstance(each, str) or dataclasses.is_dataclass(each) or field.name in HEAD_SIZES:
            yield field.name, each
        else:
            yield field.name, getattr(each, "__qualname__", type(each).__name__)


def shape_class(case):
    if isinstance(case, AttentionCase):
        rows = max(lengths(case.queries, case.batch), default=0)
        few = rows * case.heads // (case.kv_heads or case.heads) <= TILE
        if case.blocks:
            return "blocks", min(min(block_sides(case.blocks.block)) // TILE, 2), bool(case.softcap)
        return few, bool(case.softcap or case.mask)
    if isinstance(case, VideoCase):
        return math.prod(case.tile), case.kv_sizes is None
    if isinstance(case, BatchCase):
        most_rows = max((rows for rows, _ in case.requests), default=0)
        return most_rows > 16, bool(getattr(case, "lists", None))
    if isinstance(case, DeltaCase):
        return max(lengths(case.tokens, case.batch), default=0) > 16
    return None


def traits(case):
    sizes = tuple(tiles(getattr(case, name, 0) or 0) for name in HEAD_SIZES)
    instance = (*sizes, *(getattr(case, name, None) for name in INSTANCE_FIELDS), shape_class(case))
    return {(type(case), each) for each in (instance, *options(case))}


def sample(cases, budget_seconds, seed):
    """In the list's order. Each seed draws another lot."""
    costs = {case.name: seconds(case) for case in cases}

    def ticket(case):
        return zlib.crc32(f"{seed} {case.name}".encode()) / 2**32

    chosen, met = RARE & costs.keys(), set()
    for case in sorted(cases, key=lambda case: costs[case.name] * (1 + ticket(case))):
        # A case with nothing to compute reaches no kernel, so it stands in for no other.
        own = traits(case) if is_busy(case) else {case.name}
        if not own <= met:
            chosen.add(case.name)
            met |= own

    spent = sum(costs[name] for name in chosen)
    for case in sorted(cases, key=lambda case: costs[case.name] * ticket(case)):
        if case.name not in chosen and spent + costs[case.name] <= budget_seconds:
            chosen.add(case.name)
            spent += costs[case.name]
    return [case for case in cases if case.name in chosen]


def is_busy(case):
    """Whether its loops, if it is a kind of attention, take more than a step or two."""
    is_attention = isinstance(case, AttentionCase | VideoCase | BatchCase | DeltaCase)
    return not is_attention or products(case) > 4
