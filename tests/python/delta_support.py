"""Inputs and assertions that the delta rule's tests share."""

import numpy as np

import foveal
from foveal import reference
from foveal._frameworks import FLOAT_TYPES, dtype_name
from foveal.check.compare import DELTA_BOUNDS


def inputs(rows=(2, 70), heads=2, group=1, key_dim=64, value_dim=None, dtype="bfloat16", seed=0):
    """Unit q and k, Gaussian v, a mild activated decay for each channel, and beta in (0, 1)."""
    rng = np.random.default_rng(seed)
    q, k = rng.standard_normal((2, *rows, heads, key_dim))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.standard_normal((*rows, heads * group, value_dim or key_dim))
    g = -rng.uniform(0, 0.2, (*rows, heads * group, key_dim))
    beta = rng.uniform(0.1, 0.9, v.shape[:-1])
    arrays = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    return {name: array.astype(FLOAT_TYPES[dtype]) for name, array in arrays.items()}


def states(count, heads=2, value_dim=64, key_dim=64, seed=1):
    rng = np.random.default_rng(seed)
    return 0.25 * rng.standard_normal((count, heads, value_dim, key_dim), np.float32)


def put(back_end, arrays):
    return {name: back_end.put(array) for name, array in arrays.items()}


def assert_near(actual, expected, dtype="bfloat16"):
    assert reference.relative_error(actual, expected) <= DELTA_BOUNDS[dtype]


def assert_recurs(**arguments):
    """Calls the public function, checks both its results against the reference and returns them."""
    expected = reference.delta_rule(**arguments)
    results = foveal.delta_rule(**arguments)
    for actual, wanted in zip(results, expected, strict=True):
        assert_near(actual, wanted, dtype_name(arguments["q"].dtype))
    return results
