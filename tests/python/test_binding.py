"""The tables of src/binding, and the two ways from Python to them."""

import numpy as np
import pytest

import foveal
from foveal import _library, reference
from foveal._attention import attention_into
from foveal._operation import TORCH_OPS

torch = pytest.importorskip("torch")


def test_each_operation_has_its_tables_names_in_their_order():
    from foveal._torch.ops import OPERATIONS

    lines = [line.split() for line in _library.current.operations().splitlines()]
    tables = {name: tuple(fields) for name, *fields in lines}
    assert {operation.export for operation in OPERATIONS} == set(tables) - {"merge"}
    for operation in OPERATIONS:
        assert operation.names == tables[operation.export], operation.name


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def test_a_name_that_no_table_has_is_refused(kind):
    q, out = kind(np.ones((1, 2, 1, 8), np.float32)), kind(np.zeros((1, 2, 1, 8), np.float32))
    with pytest.raises(TypeError, match="unexpected arguments: casual"):
        attention_into(q, q, q, out=out, casual=True)
    assert not out.any()


def test_a_direct_call_raises_its_error_and_is_not_repeated(monkeypatch):
    q = torch.ones(1, 2, 1, 8)
    monkeypatch.setattr(_library.current, "attention", None)
    with pytest.raises(TypeError, match="causal must be True or False, got None"):
        foveal.attention(q, q, q, causal=None)
    with pytest.raises(ValueError, match="softcap"):
        foveal.attention(q, q, q, softcap=-1.0)


def test_eager_training_takes_neither_an_op_nor_the_general_way(monkeypatch):
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 1, 9, 2, 8)
    options = {"causal": True, "window": (3, 0), "sinks": torch.nn.Parameter(torch.randn(2))}
    for name in ("attention", "attention_backward"):
        monkeypatch.setattr(_library.current, name, None)
        monkeypatch.setattr(TORCH_OPS[name], "_op", None)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = foveal.attention(*leaves, **options)
    actual = torch.autograd.grad(out, [*leaves, options["sinks"]], d_out)
    options["sinks"] = options["sinks"].detach()
    results = reference.attention(q, k, v, return_lse=True, **options)
    expected = reference.attention_backward(d_out, q, k, v, *results, **options)
    for gradient, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=1e-5)


def test_a_batch_of_gradients_is_taken_one_by_one():
    torch.manual_seed(0)
    q, d_outs = torch.randn(1, 5, 2, 8, requires_grad=True), torch.randn(3, 1, 5, 2, 8)
    out = foveal.attention(q, q, q)
    expected = [torch.autograd.grad(out, q, each, retain_graph=True)[0] for each in d_outs]
    (actual,) = torch.autograd.grad(out, q, d_outs, is_grads_batched=True)
    assert torch.equal(actual, torch.stack(expected))


def test_a_tentative_call_leaves_a_refusal_to_the_general_way():
    q, direct = torch.ones(1, 2, 1, 8), _library.current.direct["attention"]
    call = {"q": q, "k": q, "v": q, "softcap": -1.0}
    assert direct(call, False, _library.TENTATIVE) is None


def test_a_tentative_call_raises_an_earlier_calls_error(back_end, device):
    if back_end.name == "cpu":
        pytest.skip("the CPU raises at once")
    q = torch.ones(1, 2, 1, 64, dtype=torch.bfloat16, device=device)
    foveal.attention(q, q, q, kv_lens=torch.tensor([3], device=device)).cpu()
    with pytest.raises(ValueError, match="in an earlier call of attention"):
        foveal.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize("heads_first", [False, True])
def test_transposed_attention_lays_its_result_out_as_the_query(heads_first, monkeypatch):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 16)
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    inputs = [x.contiguous() for x in inputs] if heads_first else inputs
    monkeypatch.setattr(torch.Tensor, "transpose", None)
    out = foveal.scaled_dot_product_attention(*inputs, enable_gqa=True)
    assert (out if heads_first else out.swapaxes(1, 2)).is_contiguous()
    np.testing.assert_allclose(out.swapaxes(1, 2), reference.attention(q, k, v), atol=1e-5)
