"""Small calls of latent attention, for the tests that change one thing about them."""

from dataclasses import replace

import numpy as np

import foveal
from foveal import reference
from foveal.check.case import gaussian
from foveal.check.latent.caches import Format
from support import assert_close, assert_lse_close

SCALE = 192**-0.5
INDICES = ("block_table", "seq_lens", "tokens", "counts")


def normal(*shape, dtype="bfloat16", seed=0):
    return gaussian(np.random.default_rng(seed), shape, dtype)


def cache_of(last=656, pages=12, page_size=16, seed=1):
    form = Format(last)
    values = normal(pages, page_size, form.channels, dtype="float32", seed=seed)
    return form.store(values, "bfloat16", np.random.default_rng(seed))


def moved(keys, put):
    arrays = {name: getattr(keys, name) for name in ("cache", *INDICES)}
    return replace(keys, **{name: put(x) for name, x in arrays.items() if x is not None})


def attend(back_end, q, *sources, **options):
    """(out, lse) on the host, of a call whose arrays are NumPy's."""
    put = back_end.put
    options = {name: put(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    sources = [moved(each, put) for each in sources]
    results = foveal.latent_attention(put(q), *sources, scale=SCALE, return_lse=True, **options)
    return tuple(map(reference.to_numpy, results))


def assert_matches(results, q, *sources, **options):
    out, lse = reference.latent_attention(q, *sources, scale=SCALE, return_lse=True, **options)
    assert_close(results[0], out)
    assert_lse_close(results[1], lse)
