"""The recorded speed-ups as an SVG bar chart.

It has no background, and only mid-tones, which can be read on a light page and on a dark one.
"""

import math
from collections.abc import Iterator, Sequence
from html import escape

from record_tables import Record, cases_of, sweeps_of

HEADLINES = {
    "Dense": {
        "dense-d128": "32 heads of 128, 8192 tokens",
        "dense-short-causal": "Causal, batch 16, 1024 tokens",
        "fp8-d128-causal": "FP8, causal",
        "backward-d128": "Backward",
    },
    "Sparse": {
        "vsa-480p-layer": "Video Sparse Attention layer, 480p",
        "vsa-720p": "Video Sparse Attention, 720p",
        "backward-vsa-480p": "Backward of its fine stage, 480p",
        "bsr-16x16": "BSR, a quarter of 16 x 16 blocks",
    },
    "Paged": {
        "topk-prefill-long": "Top-k prefill after 120k tokens",
        "index-prefill-long": "Indexer after 120k tokens",
        "topk-decode-32": "Top-k decode, batch 32",
        "topk-decode-fp8-32": "Top-k decode, batch 32, FP8 cache",
    },
    "Linear": {
        "kda-h32": "Kimi Delta Attention, 8192 tokens",
        "gdn": "Gated DeltaNet, 8192 tokens",
    },
    "CPU": {"cpu-fp32": "fp32, 8 heads of 64, 2048 tokens"},
}

INK, BAR, SLOWER_BAR = "#737d88", "#2f81f7", "#c9760a"
FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"
# In pixels.
WIDTH, TOP, BOTTOM = 860, 66, 28
LABEL_END, BARS_START, BARS_END = 330, 342, 670
ROW_HEIGHT, BAR_HEIGHT, GROUP_GAP = 24, 15, 12


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{content}</text>'


def bar(label: str, speedup: float, remark: str, middle: float, unit: float) -> Iterator[str]:
    colour, baseline = BAR if speedup >= 1 else SLOWER_BAR, middle + 5
    yield text(LABEL_END, baseline, escape(label), 'text-anchor="end"')
    yield (
        f'<rect x="{BARS_START}" y="{middle - BAR_HEIGHT / 2}" width="{speedup * unit:.1f}"'
        f' height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>'
    )
    value = f'<tspan fill="{colour}" font-weight="700">{speedup:.2f}&#215;</tspan>'
    peer = f'<tspan dx="6">{escape(remark)}</tspan>'
    yield text(BARS_START + max(speedup, 1) * unit + 8, baseline, value + peer)


def svg(runs: Sequence[Record]) -> str:
    """A case is shown only if a peer was timed beside it."""
    cases = {case["name"]: case for case in cases_of(runs) if case.get("speedup")}
    groups = {
        "Sweeps": [
            (f"Random {each['family']} cases", mean, f"mean of {each['compared']}")
            for each in sweeps_of(runs)
            if (mean := each.get("geometric_mean"))
        ]
    }
    for group, labels in HEADLINES.items():
        shown = [(label, cases[name]) for name, label in labels.items() if name in cases]
        groups[group] = [(label, case["speedup"], case["best_peer"]) for label, case in shown]
    hardware = {run["machine"].get(key) for run in runs for key in ("gpu", "cpu")}
    longest = max([2, *(speedup for bars in groups.values() for _, speedup, _ in bars)])
    unit = (BARS_END - BARS_START) / longest

    rows, y = [], TOP
    for group, bars in groups.items():
        if bars:
            rows.append(text(4, y + ROW_HEIGHT / 2 + 5, group, 'font-weight="700"'))
            for each in bars:
                rows += bar(*each, y + ROW_HEIGHT / 2, unit)
                y += ROW_HEIGHT
            y += GROUP_GAP

    axis = []
    for tick in range(0, math.floor(longest) + 1, math.ceil(longest / 8)):
        x = BARS_START + tick * unit
        axis.append(text(x, y + 12, f"{tick}&#215;", 'text-anchor="middle" font-size="12"'))
    parity = f"M{BARS_START + unit:.1f} {TOP - 4}V{y - 4}"
    axis.append(f'<path d="{parity}" stroke="{INK}" stroke-dasharray="3 3"/>')

    title, height = "Speed-up over the fastest peer in the same run", y + BOTTOM
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        f' role="img" font-family="{FONT}" font-size="14" fill="{INK}">',
        f"<title>{title}</title>",
        text(4, 22, title, 'font-size="18" font-weight="700"'),
        text(4, 43, escape("; ".join(sorted(filter(None, hardware), reverse=True)))),
        *rows,
        *axis,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
