"""Random cases on the shapes of real models, which no kernel can be tuned to.

Each family has kinds of work, and a sweep draws equally from each. Kinds may be added, but none may
be dropped or reweighted, or results could not be compared with earlier ones.
"""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from foveal.bench import (
    backward,
    blocks,
    blocks_problem,
    conv,
    delta,
    delta_backward,
    delta_problem,
    dense,
    inputs,
    models,
    paged,
    paged_problem,
    video,
    video_problem,
)
from foveal.bench.case import Case
from foveal.bench.dense_problem import Rule, Shape

Model = TypeVar("Model")
# No case has more, so that a sweep takes seconds.
MOST_ELEMENTS = 2**26  # of q
MOST_CACHED = 2**29  # elements of k


class Dice(random.Random):
    model_name = ""

    def size(self, low: int, high: int) -> int:
        return inputs.lengths(1, low, max(low, high), self)[0]

    def sizes(self, count: int, low: int, high: int) -> tuple[int, ...]:
        return inputs.lengths(count, low, high, self)

    def model(self, table: Mapping[str, Model]) -> Model:
        self.model_name = self.choice(list(table))
        return table[self.model_name]

    def logits(self) -> inputs.Logits:
        return self.choice(get_args(inputs.Logits))  # type: ignore[no-any-return]

    def shards(self, heads: int) -> int:
        """How many GPUs share a model's heads."""
        return self.choice([count for count in (1, 1, 2, 4, 8) if heads % count == 0])


def batched(dice: Dice, shape: Shape) -> Shape:
    most = MOST_ELEMENTS // (max(shape.tokens, shape.q_tokens) * shape.heads * shape.head_dim)
    return replace(shape, batch=dice.size(max(most // 32, 1), most), logits=dice.logits())


def fixed(table: Mapping[str, Shape], dice: Dice) -> Shape:
    return batched(dice, dice.model(table))


def causal(table: Mapping[str, Shape], low: int, high: int, dice: Dice) -> Shape:
    model = dice.model(table)
    tokens = dice.size(max(low, model.window or 0), high)
    return batched(dice, replace(model, tokens=tokens, causal=True))


def padded(dice: Dice) -> Shape:
    shape = fixed(models.TEXT_ENCODERS, dice)
    sizes = dice.sizes(shape.batch, shape.tokens // 8, shape.tokens)
    return replace(shape, layout="right mask", lengths=sizes)


def packed_short(dice: Dice) -> Shape:
    shape = fixed(models.PACKED_ENCODERS, dice)
    return dense.packed(shape, dice.sizes(shape.batch, 8, shape.tokens))


def packed_causal(dice: Dice) -> Shape:
    shape = replace(dice.model(models.DECODERS), causal=True, logits=dice.logits())
    return dense.packed(shape, dice.sizes(dice.size(4, 32), 60, dice.size(1000, 4000)))


def extend(low: int, high: int, dice: Dice) -> Shape:
    """A few queries at the end of a contiguous cache."""
    model, queries, keys = dice.model(models.DECODERS), dice.size(low, high), dice.size(512, 32768)
    batch = dice.size(1, min(128, MOST_CACHED // (2 * keys * model.kv_heads * model.head_dim)))
    shape = replace(model, batch=batch, tokens=keys, queries=queries, causal=queries > 1)
    return replace(shape, logits=dice.logits())


def ruled(dice: Dice) -> Shape:
    model, tokens = dice.model(models.DECODERS), 128 * dice.size(16, 64)
    ends = sorted(dice.sample(range(1, tokens), dice.size(2, 16)))
    documents = tuple(end - start for start, end in zip([0, *ends], [*ends, tokens], strict=True))
    rules = (
        Rule("documents", documents),
        Rule("prefix", (dice.size(64, tokens // 2),)),
        Rule("sink window", (dice.size(128, tokens // 2), 4)),
        Rule("neighbourhood", (dice.choice((32, 64, 128)), dice.choice((7, 13, 17)))),
    )
    return replace(model, tokens=tokens, rule=dice.choice(rules), logits=dice.logits())


def alibi(dice: Dice) -> Shape:
    # As an array, the bias is rounded. With other logits its large entries would matter.
    return replace(causal(models.ALIBI, 512, 4096, dice), bias="ALiBi", logits="flat")


def dropout(dice: Dice) -> Shape:
    """Encoders and decoders, at the rate that nearly all of them train with."""
    draw = dice.choice((padded, partial(causal, models.DECODERS, 128, 2048)))
    return replace(draw(dice), dropout=0.1)


def bias_gradient(dice: Dice) -> Shape:
    return replace(fixed(models.BIASED, dice), bias_gradient=True)


def fp8(dice: Dice) -> Case:
    shape = blocks_problem.Shape(**vars(fixed(models.DIFFUSION, dice)), fp8=True)
    return blocks.case("", replace(shape, causal=dice.random() < 0.5))


def bsr(dice: Dice) -> Case:
    model = replace(
        dice.model(models.DECODERS), tokens=128 * dice.size(16, 64), logits=dice.logits()
    )
    block, density = dice.choice((1, 4, 16, 32, 64, 128)), dice.size(5, 40) / 100
    return blocks.case("", blocks_problem.Shape(**vars(model), block=block, density=density))


def served(
    dice: Dice, requests: int, low: int, high: int, rows: int = 1, **changes: Any
) -> paged_problem.Shape:
    model = dice.model(models.WINDOWED if changes.pop("windowed", False) else models.DECODERS)
    shards = dice.shards(model.kv_heads)
    heads, kv_heads = model.heads // shards, model.kv_heads // shards
    keys = dice.sizes(requests, low, high)
    if (excess := sum(keys) * kv_heads * model.head_dim / MOST_CACHED) > 1:
        keys = keys[: max(int(requests / excess), 1)]
    shape = paged_problem.Shape(len(keys), rows, keys, heads, kv_heads, model.head_dim, topk=None)
    options: dict[str, Any] = {
        "page_size": dice.choice((1, 16, 16, 32, 64, 128)),
        "logits": dice.logits(),
    }
    return replace(shape, window=model.window, softcap=model.softcap, **(options | changes))


def chat(dice: Dice, rows: int = 1, **changes: Any) -> paged_problem.Shape:
    return served(dice, dice.size(16, 128), 200, dice.size(4000, 32000), rows, **changes)


def shared_prefix(dice: Dice) -> paged_problem.Shape:
    shape, prefix = served(dice, dice.size(16, 128), 30, 1000), 128 * dice.size(8, 128)
    return replace(shape, keys=tuple(prefix + own for own in shape.all_keys), shared_keys=prefix)


def mixed(dice: Dice) -> paged_problem.Shape:
    steps, rows = chat(dice), dice.size(100, 4096)
    keys = (*steps.all_keys, rows + dice.size(1, 20000))
    return paged.serving(keys, (*steps.all_rows, rows), steps)


def prefill(low: int, high: int, dice: Dice, **changes: Any) -> paged_problem.Shape:
    rows = dice.size(low, high)
    return served(dice, dice.size(1, 2), max(rows, 2048), 32768, rows, **changes)


def listed(kind: Any, decode: bool, dice: Dice) -> Case:
    dice.model_name, shards = "MiniMax-M3", dice.choice((1, 2, 4))
    requests, rows = (
        (dice.size(1, 64), dice.choice((1, 1, 4))) if decode else (1, dice.size(512, 8192))
    )
    keys = dice.size(8192, min(131072, 2**20 // requests))
    shape = paged_problem.Shape(requests, rows, keys, 64 // shards, 4 // shards)
    if kind is paged_problem.Attention:
        shape = replace(shape, fp8=dice.random() < 0.5, logits=dice.logits())
        shape = replace(shape, lists="correlated") if dice.random() < 0.5 else shape
    return paged.case("", shape, kind)


def recurrent(
    table: Mapping[str, delta_problem.Shape],
    tokens: Callable[[Dice], tuple[int, ...]],
    dice: Dice,
    case: Callable[..., Case] = delta.case,
    **changes: Any,
) -> Case:
    model = dice.model(table)
    shape = replace(model, heads=model.heads // dice.shards(model.heads // model.group), **changes)
    shape = delta.packed(shape, tokens(dice))
    if shape.decode:
        shape = replace(shape, tokens=shape.lengths[0])
    return case("", shape, (dice.choice(("fast", "slow")),))


def convolved(dice: Dice, backward: bool) -> Case:
    """The q, k and v of one prompt, of a packed batch, or of a step of decode."""
    model = dice.model(HYBRIDS)
    heads = model.heads + 2 * model.heads // model.group
    channels = heads // dice.shards(model.heads // model.group) * model.head_dim
    count = dice.size(2, 256)
    batches: list[tuple[int, int | tuple[int, ...]]] = [
        (1, one_prompt(dice)[0]),
        (count, dice.sizes(count, 4, 16384 // count)),
        (count, 1),
    ]
    sequences, tokens = dice.choice(batches[:2] if backward else batches)
    return conv.case("", conv.Shape(sequences, tokens, channels, backward=backward))


def clip(form: Any, dice: Dice, **changes: Any) -> video_problem.Shape:
    model = dice.model(models.VIDEO)
    frames, height, width = model.grid
    grid = (dice.size(5, min(frames, 48_000 // (height * width))), height, width)
    heads = model.heads // dice.choice([n for n in (1, 2, 4) if model.heads // n <= 24])
    selection: Any = dice.choice(("Gaussian", "correlated", *["uniform"] * (form == "fine")))
    shape = replace(model, grid=grid, heads=heads, form=form, selection=selection, **changes)
    return video.with_sparsity(shape, dice.uniform(0.75, 0.95))


Kinds = Mapping[str, Callable[[Dice], Case] | None]  # None: foveal cannot run this kind yet


def cases_of(
    case: Callable[[str, Model], Case], shapes: Mapping[str, Callable[[Dice], Model]]
) -> Kinds:
    def drawn(shape: Callable[[Dice], Model], dice: Dice) -> Case:
        return case("", shape(dice))

    return {kind: partial(drawn, shape) for kind, shape in shapes.items()}


def one_prompt(dice: Dice) -> tuple[int, ...]:
    return (dice.size(512, 16384),)


TRAINED: dict[str, Callable[[Dice], Shape]] = {
    "encoder": partial(fixed, models.ENCODERS),
    "padded": padded,
    "odd-heads": partial(fixed, models.ODD_HEADS),
    "diffusion": partial(fixed, models.DIFFUSION),
    "cross": partial(fixed, models.CROSS),
    "bias": partial(fixed, models.BIASED),
    "packed-short": packed_short,
    "packed-causal": packed_causal,
    "causal-short": partial(causal, models.DECODERS, 128, 2048),
    "causal-long": partial(causal, models.DECODERS, 2048, 12288),
    "window": partial(causal, models.WINDOWED, 1024, 12288),
    "mask": ruled,
    "alibi": alibi,
    "dropout": dropout,
}
INFERRED: dict[str, Callable[[Dice], Shape]] = {
    "temporal": partial(fixed, models.TEMPORAL),
    "chunk": partial(extend, 4, 256),
    "step": partial(extend, 1, 1),
}
SERVED: dict[str, Callable[[Dice], paged_problem.Shape]] = {
    "step-few": lambda dice: served(dice, dice.size(1, 8), 200, 8000),
    "step-chat": chat,
    "step-many-short": lambda dice: served(dice, dice.size(128, 512), 30, 600),
    "step-fp8": partial(chat, fp8=True),
    "step-window": partial(chat, windowed=True),
    "shared-prefix": shared_prefix,
    "drafts": lambda dice: chat(dice, dice.size(2, 32)),
    "short-extend": partial(prefill, 32, 256),
    "mixed": mixed,
    "prefill": partial(prefill, 512, 4096),
    "prefill-fp8": partial(prefill, 512, 4096, fp8=True),
}
CLIPS: dict[str, Callable[[Dice], video_problem.Shape]] = {
    **{form: partial(clip, form) for form in ("operator", "layer", "fine")},
    "large-tiles": partial(clip, "operator", tile=(4, 8, 8)),
}
HYBRIDS = models.KDA | models.GDN
PROMPTS: dict[str, Callable[..., Case]] = {
    "kda": partial(recurrent, models.KDA, one_prompt),
    "gdn": partial(recurrent, models.GDN, one_prompt),
    "packed": partial(recurrent, HYBRIDS, lambda dice: dice.sizes(dice.size(2, 16), 60, 2000)),
    "mixed": partial(
        recurrent, HYBRIDS, lambda dice: (dice.size(512, 8192), *[1] * dice.size(8, 64))
    ),
    "heads-of-256": partial(
        recurrent, models.KDA, lambda dice: (dice.size(256, 2048),), head_dim=256
    ),
}

FAMILIES: dict[str, Kinds] = {
    "forward": {
        **cases_of(dense.case, TRAINED | INFERRED),
        "fp8": fp8,
        "bsr": bsr,
        **dict.fromkeys(("heads-of-512", "int8")),
    },
    "backward": cases_of(backward.dense, TRAINED | {"bias-gradient": bias_gradient}),
    "paged": {
        **cases_of(paged.case, SERVED),
        "topk-prefill": partial(listed, paged_problem.Attention, False),
        "topk-decode": partial(listed, paged_problem.Attention, True),
        "indexer": lambda dice: listed(paged_problem.Selection, dice.random() < 0.5, dice),
    },
    "delta": {
        "kda": PROMPTS["kda"],
        "gdn": PROMPTS["gdn"],
        "packed": PROMPTS["packed"],
        "mixed": partial(PROMPTS["mixed"], pool=True),
        "prefix-states": partial(recurrent, HYBRIDS, one_prompt, pool=True, chunk_states=True),
        "heads-of-256": PROMPTS["heads-of-256"],
        "decode": partial(recurrent, HYBRIDS, lambda dice: (1,) * dice.size(1, 256), pool=True),
        "drafts": partial(
            recurrent, HYBRIDS, lambda dice: (dice.size(2, 8),) * dice.size(1, 128), pool=True
        ),
        "short-conv": partial(convolved, backward=False),
        "short-conv-backward": partial(convolved, backward=True),
    },
    "delta-backward": {
        kind: partial(draw, case=delta_backward.case) for kind, draw in PROMPTS.items()
    },
    "video": {
        **cases_of(video.case, CLIPS),
        "backward": lambda dice: backward.video("", clip(dice.choice(("fine", "layer")), dice)),
        "int8": None,
    },
}


def waiting(family: str) -> list[str]:
    return [kind for kind, make in FAMILIES[family].items() if make is None]


def draw(family: str, seed: int, draws: int) -> list[Case]:
    """A case depends on its name and the seed alone, so a new kind changes no other's cases."""
    cases = []
    for kind, make in FAMILIES[family].items():
        for index in range(draws) if make else ():
            name = f"{family}/{kind}/{index}"
            dice = Dice(f"{name} {seed}")
            assert make is not None
            case = make(dice)
            cases.append(
                replace(case, name=name, description=f"{dice.model_name}; {case.description}")
            )
    return cases
