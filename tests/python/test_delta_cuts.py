"""How the chunked delta rule shares a sequence among blocks."""

import pytest

import foveal
from foveal.check.delta_case import DeltaCase
from foveal.check.delta_cases import SLOW


def launches_of(back_end, **options):
    with foveal.trace() as launches:
        DeltaCase("cuts", heads=1, key_dim=32, a_log=SLOW, **options).check(back_end.device)
    return [launch for launch in launches if "delta::chunked" in launch.kernel]


def count(launches, name):
    return sum(f"{name}_kernel" in launch.kernel for launch in launches)


@pytest.mark.parametrize(("tokens", "passes"), [(100, 1), (3000, 2)])
def test_only_a_long_sequence_is_cut(kernels, tokens, passes):
    launches = launches_of(kernels, tokens=tokens)
    assert count(launches, "chunked") == passes
    assert count(launches, "plan") == 0


def test_a_ragged_batch_is_planned_on_the_device(kernels):
    launches = launches_of(kernels, tokens=(1, 3000, 1, 20))
    assert count(launches, "plan") == 1
    assert count(launches, "chunked") == 2


@pytest.mark.parametrize(("value_dim", "has_halves"), [(64, False), (128, True)])
def test_hopper_halves_a_head_that_is_too_short_to_cut(kernels, value_dim, has_halves):
    (launch,) = launches_of(kernels, tokens=330, value_dim=value_dim)
    assert launch.blocks == (2 if has_halves and launch.route.endswith("sm90") else 1)
