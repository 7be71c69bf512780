"""How close a result must be to the reference."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from foveal import reference
from foveal.reference.arrays import Floats

# Relative L2 error against fp64 on the same stored inputs.
BOUNDS = {"bfloat16": 3e-3, "float16": 5e-4, "float32": 2e-6, "e4m3": 3e-2, "e5m2": 3e-2}
UNEVEN_FP8_BOUND = 5e-2  # with sinks, ramps or outlier channels
GRADIENT_BOUNDS = {"bfloat16": 6e-3, "float16": 1e-3, "float32": 1e-5}
DELTA_BOUNDS = {"bfloat16": 5e-3, "float16": 5e-3, "float32": 1e-5}
DELTA_GRADIENT_BOUNDS = {"bfloat16": 8e-3, "float16": 8e-3, "float32": 2e-5}

# One wrong row among thousands hardly moves the whole error, so each row has a bound too.
_ROW_ALLOWANCE = 6

# An LSE and a maximum are fp32 whatever the inputs are. Their error is absolute near zero.
_STATISTIC_BOUND = 2e-5
_STATISTIC_RELATIVE_BOUND = 2e-6

_VANISHING = 1e-10  # more than fp64 leaves of terms that cancel

# The bounds are for many rows. Among thousands of random calls, the error of n rows gets to exceed
# them by a share of about this over sqrt(n).
_CHANCE = 3
_by_chance = ContextVar("by_chance", default=False)


class Mismatch(AssertionError):
    """The library disagrees with the reference, or wrote where it must not."""


@contextlib.contextmanager
def allowing_for_chance() -> Iterator[None]:
    """For inputs that nobody has tried: a result of few rows may err by more than its bound."""
    token = _by_chance.set(True)
    try:
        yield
    finally:
        _by_chance.reset(token)


def is_allowing_for_chance() -> bool:
    return _by_chance.get()


def allowance_for_sums(wanted: Floats, redrawn: Floats) -> float:
    """A factor on the bound of numbers that are each a sum of terms with either sign.

    If a few of them outweigh the rest, those may have cancelled by chance, which their errors do
    not. `redrawn` has the same numbers for another draw of the signs.
    """
    squares = wanted**2 + redrawn**2
    if not (size := float((wanted**2).sum())):
        return 1.0
    total = float(squares.sum())
    count = 1 / float(((squares / total) ** 2).sum())
    return float(max(total / 2 / size, 1) ** 0.5 * (1 + _CHANCE / count) ** 2)


def compare(
    results: Mapping[str, Any], expected: reference.State, bound: float, score_error: float = 0
) -> float:
    """Checks `out` and `lse`, or `out`, `row_max` and `row_sum`, and returns the error of `out`.

    `score_error` is the absolute error that the case allows a score beyond the usual.
    """
    actual = {name: reference.to_numpy(array) for name, array in results.items()}
    empty = expected.row_sum == 0
    for name, values in actual.items():
        _require_empty_rows(name, values, empty)

    live = ~empty
    for name, wanted in (("lse", expected.lse), ("row_max", expected.row_max)):
        if name in actual:
            size = np.abs(np.where(live, wanted, 0))
            allowed = _STATISTIC_BOUND + score_error + _STATISTIC_RELATIVE_BOUND * size
            _require_close(name, actual[name], wanted, live, allowed)
    if "row_sum" in actual:
        allowed = (_STATISTIC_BOUND + 2 * score_error) * expected.row_sum
        _require_close("row_sum", actual["row_sum"], expected.row_sum, live, allowed)

    if "out" not in actual or not live.any():
        return 0.0
    out = actual["out"]
    if "row_sum" in actual:  # by the true sum, so that rows weigh alike and a wrong maximum shows
        out = out / np.where(live, expected.row_sum, 1)[..., None]
    return _require_rows("out", out, expected.out, live, bound, expected.row_sum)


def level_outlier(results: dict[str, Any], expected: reference.State, factor: float) -> None:
    """Takes a factor off the first channel, whose size would hide the errors of the others."""
    if factor != 1:
        results["out"] = reference.to_numpy(results["out"])
        results["out"][..., 0] /= factor
        expected.acc[..., 0] /= factor


def compare_entries(name: str, actual: Any, wanted: Floats, before: Any, bound: float) -> float:
    """Checks a buffer of which a call writes some entries along the first axis.

    An entry that the reference left as it was `before` must be untouched, bit for bit.
    """
    inner = tuple(range(1, wanted.ndim))
    old = reference.to_numpy(before)
    kept = ((wanted == old) | (np.isnan(wanted) & np.isnan(old))).all(inner)
    changed = kept & (actual.view(np.uint8) != before.view(np.uint8)).any(inner)
    if changed.any():
        raise Mismatch(f"{name}{list(_first(changed))} was changed, but must not be")
    values = reference.to_numpy(actual)
    values[kept] = 0
    return compare_values(name, values, np.where(np.expand_dims(kept, inner), 0, wanted), bound)


def compare_values(
    name: str, actual: Floats, wanted: Floats, bound: float, computed: Any = False
) -> float:
    """Rows must be exactly zero wherever the reference's are, unless they are `computed`."""
    live = wanted.any(axis=-1) | computed
    _require_empty_rows(name, actual, ~live)
    return _require_rows(name, actual, wanted, live, bound) if live.any() else 0.0


def compare_gradient(
    name: str, actual: Floats, wanted: Floats, flows: Any, bound: float, *, row_floor: Any = 0
) -> float:
    """Checks a gradient, whose rows must be exactly zero where nothing `flows`.

    Where terms cancel altogether, as with a single key, their rounding is measured against 1.
    A single row's error is measured against at least its `row_floor`.
    """
    if actual.shape != wanted.shape:
        raise Mismatch(f"{name} has shape {actual.shape}, but should have {wanted.shape}")
    _require_empty_rows(name, actual, ~flows)
    if not flows.any():
        return 0.0
    if np.abs(wanted).max() < _VANISHING:
        actual, wanted = actual + 1, wanted + 1
    return _require_rows(name, actual, wanted, flows, bound, row_floor=row_floor)


def require_within(name: str, actual: Floats, wanted: Floats, allowed: Floats) -> None:
    """Checks each element's absolute error."""
    _require_close(name, np.where(np.isnan(actual), np.inf, actual), wanted, True, allowed)


def require_equal(name: str, actual: Floats, wanted: Floats) -> None:
    if actual.shape != wanted.shape:
        raise Mismatch(f"{name} has shape {actual.shape}, but should have {wanted.shape}")
    wrong = (actual != wanted) & ~(np.isnan(actual) & np.isnan(wanted))
    if wrong.any():
        at = _first(wrong)
        raise Mismatch(
            f"{name}{list(at)} is {actual[at]:.9g}, but should be {wanted[at]:.9g} "
            f"({wrong.sum()} of {wrong.size} are wrong)"
        )


def require_same_bits(name: str, again: Any, first: Any) -> None:
    wrong = again != first
    if wrong.any():
        raise Mismatch(
            f"{name} does not repeat: {wrong.sum()} of {wrong.size} elements differ between two "
            f"calls, first {list(_first(wrong))}"
        )


def _first(wrong: Any) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())


def _require_empty_rows(name: str, values: Floats, empty: Any) -> None:
    wanted = -np.inf if name in ("lse", "row_max") else 0.0
    rows = empty[..., None] if values.ndim > empty.ndim else empty
    wrong = np.where(rows, values != wanted, ~np.isfinite(values))
    if wrong.any():
        at = _first(wrong)
        should = f"{wanted}, as the row is empty" if empty[at[: empty.ndim]] else "finite"
        raise Mismatch(
            f"{name}{list(at)} is {values[at]}, but should be {should} "
            f"({wrong.sum()} of {wrong.size} are wrong)"
        )


def _require_close(name: str, actual: Floats, wanted: Floats, live: Any, allowed: Floats) -> None:
    wrong = np.abs(np.where(live, actual, 0) - np.where(live, wanted, 0)) > allowed
    if wrong.any():
        at = _first(wrong)
        raise Mismatch(
            f"{name}{list(at)} is {actual[at]:.7g}, but should be {wanted[at]:.7g} "
            f"({wrong.sum()} of {wrong.size} are wrong)"
        )


def _require_rows(
    name: str,
    actual: Floats,
    wanted: Floats,
    live: Any,
    bound: float,
    row_sum: Any = None,
    *,
    row_floor: Any = 0,
) -> float:
    """Checks the error of the whole and of each row, and returns the former."""
    errors = np.linalg.norm(actual - wanted, axis=-1)
    sizes = np.linalg.norm(wanted, axis=-1)
    typical = np.sqrt(np.mean(sizes[live] ** 2))
    if row_sum is not None and _by_chance.get():
        # An average of many values is small, and would hide beside rows that see a few.
        spread = np.sqrt(np.mean((sizes**2 * row_sum)[live]) / np.where(live, row_sum, 1))
        typical = np.minimum(typical, spread)
    wrong = errors > _ROW_ALLOWANCE * bound * np.maximum(np.maximum(sizes, typical), row_floor)
    error = float(np.linalg.norm(errors) / (np.linalg.norm(sizes) or 1.0))
    if wrong.any():
        raise Mismatch(
            f"{name} has relative error {error:.2e}: {wrong.sum()} of {wrong.size} rows are "
            f"wrong, first {list(_first(wrong))}"
        )
    if error > bound and _by_chance.get():
        rows = float((sizes**2).sum() ** 2 / (sizes**4).sum())  # those that carry the norm
        bound *= 1 + _CHANCE / rows**0.5
    if error > bound:
        raise Mismatch(f"{name} has relative error {error:.2e}, above {bound:.1e}")
    return error
