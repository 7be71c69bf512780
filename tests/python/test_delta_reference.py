"""The reference's gradients of the delta rule, against autograd through the recurrence in fp64."""

import itertools

import pytest

import foveal
from foveal import reference

torch = pytest.importorskip("torch")


def recurrence(x, offsets, gate, normalize_qk, sigmoid_beta):
    """For packed inputs with two value heads to a key head. Returns out and the final states."""
    q, k, v, g, beta = (x[name] for name in ("q", "k", "v", "g", "beta"))
    if normalize_qk:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q, k = 0.7 * q.repeat_interleave(2, 1), k.repeat_interleave(2, 1)
    if gate != "given":
        g = g + x["dt_bias"]
    g, beta = (each if each.ndim == 3 else each[..., None] for each in (g, beta))
    rate = x["A_log"].exp()[:, None]
    if gate == "softplus":
        g = -rate * torch.nn.functional.softplus(g)
    elif gate == "bounded":
        g = -3 * torch.sigmoid(rate * g)
    if sigmoid_beta:
        beta = 2 * beta.sigmoid()

    rows, finals = list(torch.zeros_like(v)), []
    for state, (first, end) in zip(x["state"], itertools.pairwise(offsets), strict=True):
        for t in range(first, end):
            state = state * g[t].exp()[:, None]
            update = beta[t] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state = state + torch.einsum("hv,hk->hvk", update, k[t])
            rows[t] = torch.einsum("hvk,hk->hv", state, q[t])
        finals.append(state)
    return torch.stack(rows), torch.stack(finals)


@pytest.mark.parametrize("gate", ["given", "softplus", "bounded"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_the_reference_agrees_with_autograd(gate, per_channel):
    torch.manual_seed(0)
    offsets, tokens, gates = [1, 6, 6, 76, 80], 82, (4, 5) if per_channel else (4,)
    shapes = {"q": (tokens, 2, 5), "k": (tokens, 2, 5), "v": (tokens, 4, 3), "g": (tokens, *gates)}
    shapes |= {"beta": (tokens, 4) if per_channel else (tokens, 4, 3), "state": (4, 4, 3, 5)}
    shapes |= {"A_log": (4,), "dt_bias": gates}
    x = {name: 0.3 * torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    x = {name: each.requires_grad_() for name, each in x.items()}
    activated = gate != "given"
    results = recurrence(x, offsets, gate, activated, activated)
    d_out, d_state = map(torch.randn_like, results)
    torch.autograd.backward(results, (d_out, d_state))

    parameters = (x["A_log"], x["dt_bias"])
    decays = {"softplus": foveal.Softplus(*parameters), "bounded": foveal.Bounded(-3, *parameters)}
    gradients = reference.delta_rule_backward(
        d_out,
        *(x[name] for name in ("q", "k", "v", "g", "beta")),
        d_final_state=d_state,
        state=x["state"],
        cu_seqlens=torch.tensor(offsets),
        scale=0.7,
        decay=decays.get(gate),
        **dict.fromkeys(("normalize_qk", "sigmoid_beta", "allow_neg_eigval"), activated),
    )
    assert set(gradients) == {name for name, each in x.items() if each.grad is not None}
    for name, gradient in gradients.items():
        assert reference.relative_error(gradient, x[name].grad) < 1e-12, name
