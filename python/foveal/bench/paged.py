"""The named cases on a paged cache. Those with lists have MiniMax-M3's shape."""

from dataclasses import replace

from foveal.bench import dense_contenders, dense_problem
from foveal.bench.case import Case, Result
from foveal.bench.harness import throughput
from foveal.bench.inputs import lengths
from foveal.bench.paged_contenders import workload
from foveal.bench.paged_problem import Attention, Selection, Shape


def case(name: str, shape: Shape, kind: type[Attention | Selection] = Attention) -> Case:
    def run(device: str, rounds: int) -> Result:
        return throughput(workload(kind(shape, device)), rounds, replayed=shape.decode)

    scores = f"scores and top {shape.topk}, {shape.batch_text}, {shape.kv_heads} heads"
    scores += ", e4m3 cache" if shape.fp8 else ""
    return Case(name, str(shape) if kind is Attention else scores, run)


def against_contiguous(name: str, shape: Shape) -> Case:
    sizes = (shape.requests, max(shape.all_keys), shape.heads, shape.head_dim)
    group, rows = shape.heads // shape.kv_heads, max(shape.all_rows)
    contiguous = dense_problem.Shape(*sizes, group, queries=rows, causal=True)

    def run(device: str, rounds: int) -> Result:
        baseline = dense_contenders.workload(contiguous, device)
        return throughput(workload(Attention(shape, device)), rounds, baseline)

    return Case(name, str(shape), run, baseline="our contiguous kernel")


LONG = Shape(keys=131_072)
MILLION = Shape(keys=2**20)
DECODE = Shape(requests=32, rows=1, keys=32_768)
DENSE = Shape(heads=32, kv_heads=8, topk=None, page_size=16)


def serving(keys: tuple[int, ...], rows: int | tuple[int, ...] = 1, shape: Shape = DENSE) -> Shape:
    return replace(shape, requests=len(keys), rows=rows, keys=keys)


def tp8(shape: Shape) -> Shape:
    """One GPU's share when eight serve the model."""
    return replace(shape, heads=8, kv_heads=1)


def fp8(shape: Shape) -> Shape:
    return replace(shape, fp8=True)


CHAT = serving(lengths(64, 200, 16000))
SHAPES = {
    "topk-prefill": Shape(),
    "topk-prefill-long": LONG,
    "topk-prefill-correlated": replace(LONG, lists="correlated"),
    "topk-prefill-fp8": fp8(LONG),
    "topk-prefill-tp8": tp8(LONG),
    "topk-prefill-million": MILLION,
    "topk-decode-1": replace(DECODE, requests=1),
    "topk-decode-32": DECODE,
    "topk-decode-256": replace(DECODE, requests=256),
    "topk-decode-tp8-32": tp8(DECODE),
    "topk-decode-drafts": fp8(replace(DECODE, rows=4, lists="correlated")),
    "topk-decode-fp8-32": fp8(DECODE),
    "topk-decode-fp8-256": fp8(replace(DECODE, requests=256)),
    "topk-decode-million": replace(MILLION, rows=1),
    "paged-decode-32": replace(DENSE, requests=32, rows=1),
    "paged-step-1": serving((2000,)),
    "paged-step-8": serving(lengths(8, 200, 4000)),
    "paged-step-chat": CHAT,
    "paged-step-512-short": serving(lengths(512, 30, 600)),
    "paged-step-chat-fp8": fp8(CHAT),
    "paged-step-tp8": tp8(CHAT),
    "paged-step-shared-prefix": replace(serving((8192 + 200,) * 64), shared_keys=8192),
    "paged-drafts-8-group-8": replace(CHAT, rows=8, heads=64),
    "paged-drafts-32": serving(lengths(16, 2000, 16000), 32),
    "paged-short-extend": serving((30000,), 100),
    "paged-mixed": serving((*lengths(63, 200, 16000), 6000), (*[1] * 63, 1985)),
    "paged-mixed-small": serving((*lengths(63, 200, 4000), 20000), (*[1] * 63, 200)),
    "paged-prefill-fp8": fp8(serving((16384,), 4096)),
    "paged-prefill-page-1": replace(serving((16384,), 4096), page_size=1),
    "paged-step-chat-192-128": replace(CHAT, head_dim=192, value_dim=128),
    "paged-prefill-192-128": replace(serving((16384,), 4096), head_dim=192, value_dim=128),
}
INVARIANT = {
    **{
        name: SHAPES[f"paged-{name}"]
        for name in (
            "step-1",
            "step-8",
            "step-chat",
            "step-512-short",
            "step-tp8",
            "drafts-32",
            "short-extend",
            "mixed",
            "mixed-small",
        )
    },
    "prefill": DENSE,
}

CASES = [
    *(case(name, shape) for name, shape in SHAPES.items()),
    *(
        case(f"paged-invariant-{name}", replace(shape, batch_invariant=True))
        for name, shape in INVARIANT.items()
    ),
    against_contiguous("paged-prefill-128", replace(DENSE, page_size=128)),
    against_contiguous("paged-prefill-16", DENSE),
    case("index-prefill-long", LONG, Selection),
    case("index-prefill-million", MILLION, Selection),
    case("index-decode-32", DECODE, Selection),
    case("index-prefill-long-fp8", fp8(LONG), Selection),
    case("index-decode-32-fp8", fp8(DECODE), Selection),
    case("index-decode-million", replace(MILLION, rows=1), Selection),
]
