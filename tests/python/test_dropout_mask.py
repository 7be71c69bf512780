"""The statistics of dropout's mask. `test_dropout.py` shows that the library uses this very mask.

Each statistic is in standard deviations of what independent draws would give.
"""

import itertools

import numpy as np
import pytest

from foveal import reference

SIDE = 768
BOUND = 5  # for a few hundred statistics
MANY_BOUND = 7  # for a million, whose terms are skewed

pytestmark = pytest.mark.parametrize("rate", [0.1, 0.5])


def centred(rate, seed=0, sequence=0, head=0, queries=SIDE, keys=SIDE):
    """The mask, with the mean 0 and the variance 1 that it should have."""
    kept = reference.dropout_mask(rate, seed, sequence, head, queries, keys)
    return ((kept - (1 - rate)) / np.sqrt(rate * (1 - rate))).astype(np.float32)


def deviations(terms, axis=None):
    sums = terms.sum(axis, np.float64)
    return sums / np.sqrt(terms.size / sums.size)


def assert_standard_normal(values, bound):
    assert abs(values).max() < bound
    assert abs(values.std() - 1) < max(BOUND / np.sqrt(2 * values.size), 0.02)


def test_the_rate_holds_overall_and_in_each_row_and_column(rate):
    for seed in range(4):
        mask = centred(rate, seed)
        assert abs(deviations(mask)) < BOUND
        for axis in (0, 1):
            assert_standard_normal(deviations(mask, axis), BOUND + 0.5)


def test_no_two_rows_or_columns_are_alike(rate):
    mask = centred(rate)
    for lines in (mask, mask.T):
        products = lines @ lines.T / np.sqrt(SIDE)
        assert_standard_normal(products[np.triu_indices(SIDE, 1)], MANY_BOUND)


def test_no_shift_of_the_mask_is_like_it(rate):
    mask = centred(rate)
    shifted = np.fft.irfft2(abs(np.fft.rfft2(mask)) ** 2) / SIDE
    assert_standard_normal(shifted[: SIDE // 2, 1:], MANY_BOUND)


@pytest.mark.parametrize("along", ["keys", "queries"])
def test_a_long_line_does_not_repeat(rate, along):
    length = 2**17
    sizes = {"queries": 8, "keys": 8, along: length}
    lines = centred(rate, **sizes) if along == "keys" else centred(rate, **sizes).T
    shifted = np.fft.irfft(abs(np.fft.rfft(lines)) ** 2) / np.sqrt(length)
    assert_standard_normal(shifted[:, 1 : length // 2], MANY_BOUND)


def test_the_corners_of_rectangles_are_independent(rate):
    """A mask that joined a query's word and a key's by a sum or an exclusive or would fail."""
    mask = centred(rate)
    for rows, columns in itertools.product((1, 2, 3, 8, 64), repeat=2):
        low, high = mask[:-rows], mask[rows:]
        sides = low * high
        assert abs(deviations(sides[:, :-columns] * sides[:, columns:])) < BOUND
        assert abs(deviations(sides[:, :-columns] * low[:, columns:])) < BOUND


@pytest.mark.parametrize("places", [(0, 1, 2), (0, 1, 2, 3), (0, 8, 16, 24), (0, 4, 5, 1, 2, 6)])
def test_evenly_spaced_weights_are_independent(rate, places):
    """Words that were polynomials in the token would fail."""
    mask = centred(rate)
    for lines in (mask, mask.T):
        terms = np.prod([lines[:, place : place + SIDE - 24] for place in places], axis=0)
        assert abs(deviations(terms)) < BOUND


@pytest.mark.parametrize("name", ["seed", "sequence", "head"])
def test_heads_sequences_and_seeds_are_independent(rate, name):
    values = [*range(12), 2**20, 2**30] + ([2**32, 2**62, -1] if name == "seed" else [])
    masks = np.stack([centred(rate, **{name: x}, queries=256, keys=256) for x in values])
    flat = masks.reshape(len(values), -1)
    assert abs((flat @ flat.T / 256)[np.triu_indices(len(values), 1)]).max() < BOUND
    # Heads share their keys' words.
    sides = masks[:-1] * masks[1:]
    assert abs(deviations(sides[..., 1:] * sides[..., :-1], (1, 2))).max() < BOUND


def test_one_weight_has_the_rate_over_seeds(rate):
    corners = np.stack([centred(rate, seed, queries=2, keys=2).ravel() for seed in range(4000)])
    assert abs(deviations(corners, 0)).max() < BOUND
    assert abs(deviations(corners.prod(1))) < BOUND
