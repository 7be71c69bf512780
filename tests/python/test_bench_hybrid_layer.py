"""The benchmark of a whole hybrid layer, at a small size."""

from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from foveal.bench import delta_problem, harness, hybrid_layer  # noqa: E402

RULE = delta_problem.Shape(tokens=150, heads=4, head_dim=64)
SHAPES = {
    "kda": hybrid_layer.Shape("KDA", 96, RULE),
    "gdn": hybrid_layer.Shape("GDN", 96, replace(RULE, group=2, per_channel=False)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_our_step_is_right(name, monkeypatch):
    monkeypatch.setattr(harness.CpuClock, "FILLER_BYTES", 8)
    result = hybrid_layer.case(name, SHAPES[name]).run("cpu", 1)
    assert result.ours.status == "ok", result.ours


def test_a_wrong_gradient_is_noticed():
    problem = hybrid_layer.Problem(SHAPES["gdn"], "cpu")
    results = hybrid_layer.ours(problem)()
    results[2 + list(problem.weights).index("k_conv")].mul_(1.1)
    assert problem.error_of(*results) > problem.tolerance
