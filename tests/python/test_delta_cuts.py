"""When the chunked delta rule cuts a sequence among blocks."""

import pytest

import foveal
from foveal.check.delta_case import DeltaCase
from foveal.check.delta_cases import SLOW


def kernels_of(back_end, **options):
    with foveal.trace() as launches:
        DeltaCase("cuts", heads=1, key_dim=32, a_log=SLOW, **options).check(back_end.device)
    return " ".join(launch.kernel for launch in launches)


@pytest.mark.parametrize(("tokens", "is_cut"), [(100, False), (3000, True)])
def test_only_a_long_sequence_is_cut(kernels, tokens, is_cut):
    launched = kernels_of(kernels, tokens=tokens)
    assert ("compose" in launched) == is_cut
    assert "plan" not in launched


def test_a_ragged_batch_is_planned_on_the_device(kernels):
    launched = kernels_of(kernels, tokens=(1, 3000, 1, 20))
    assert "plan" in launched
    assert "compose" in launched
