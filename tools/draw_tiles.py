"""Draws the tiles that one query tile selects in a made-up video of a moving ball.

python tools/draw_tiles.py > docs/tiles.svg
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import foveal

GRID = (14, 18, 30)
TILE = (4, 4, 4)
TILES = tuple(math.ceil(length / side) for length, side in zip(GRID, TILE, strict=True))
TOPK = 16
CHANNELS = 64
BALL_RADIUS = 3.5
QUERY_TILE = (1, 1, 3)

TOKEN_PIXELS = 6
MARGIN = 16
TOP = 30
PANEL_STEP = GRID[2] * TOKEN_PIXELS + MARGIN
PLAIN = 'fill="#eef1f4" stroke="#fff" stroke-width="1.5"'
SELECTED = 'fill="#6aa9e0" stroke="#fff" stroke-width="1.5"'
QUERY = 'fill="none" stroke="#d1491f" stroke-width="2.5"'
BALL = 'fill="none" stroke="#24292f" stroke-dasharray="3 2"'


def ball_centre(frame: float) -> tuple[float, float]:
    return 5 + 0.055 * frame**2, 4 + 1.7 * frame


def video_features() -> NDArray[np.float32]:
    """[1, tokens, 1, channels]: noise, plus one vector wherever the ball is."""
    random = np.random.default_rng(0)
    features = random.standard_normal((*GRID, CHANNELS))
    ball = random.standard_normal(CHANNELS)
    rows, columns = np.indices(GRID[1:]) + 0.5
    for frame in range(GRID[0]):
        row, column = ball_centre(frame)
        features[frame, np.hypot(rows - row, columns - column) < BALL_RADIUS] += ball
    return features.reshape(1, -1, 1, CHANNELS).astype(np.float32)


def selected_tiles() -> set[int]:
    x = video_features()
    _, blocks = foveal.video_sparse_attention(
        x, x, x, grid=GRID, tile=TILE, topk=TOPK, return_blocks=True
    )
    return set(blocks[0, 0, np.ravel_multi_index(QUERY_TILE, TILES)].tolist())


def position(panel: int, row: float, column: float) -> tuple[float, float]:
    return MARGIN + panel * PANEL_STEP + column * TOKEN_PIXELS, TOP + row * TOKEN_PIXELS


def rectangle(tile: tuple[int, ...], style: str) -> str:
    row, column = tile[1] * TILE[1], tile[2] * TILE[2]
    x, y = position(tile[0], row, column)
    height = min(TILE[1], GRID[1] - row) * TOKEN_PIXELS
    width = min(TILE[2], GRID[2] - column) * TOKEN_PIXELS
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" {style}/>'


def panels() -> Iterator[str]:
    selected = selected_tiles()
    for index, tile in enumerate(itertools.product(*map(range, TILES))):
        yield rectangle(tile, SELECTED if index in selected else PLAIN)
    for panel in range(TILES[0]):
        first, last = panel * TILE[0], min((panel + 1) * TILE[0], GRID[0]) - 1
        x, y = position(panel, *ball_centre((first + last) / 2))
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{BALL_RADIUS * TOKEN_PIXELS}" {BALL}/>'
        yield f'<text x="{position(panel, 0, 0)[0]}" y="{TOP - 8}">frames {first} to {last}</text>'
    yield rectangle(QUERY_TILE, QUERY)


def legend(y: int) -> Iterator[str]:
    entries = {
        "a query tile": (QUERY, 0),
        f"the {TOPK} tiles that it selects": (SELECTED, 0),
        "tiles that it skips": (PLAIN, 0),
        "a moving ball": (BALL, 7),
    }
    for panel, (label, (style, rounding)) in enumerate(entries.items()):
        x = position(panel, 0, 0)[0]
        yield f'<rect x="{x}" y="{y}" width="14" height="14" rx="{rounding}" {style}/>'
        yield f'<text x="{x + 20}" y="{y + 12}">{label}</text>'


def main() -> None:
    legend_top = TOP + GRID[1] * TOKEN_PIXELS + MARGIN
    width, height = MARGIN + TILES[0] * PANEL_STEP, legend_top + 2 * MARGIN
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' font-family="sans-serif" font-size="12" fill="#24292f">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        *panels(),
        *legend(legend_top),
        "</svg>",
        sep="\n",
    )


if __name__ == "__main__":
    main()
