"""Models whose default configurations train with attention dropout or a learned bias."""

from dataclasses import replace
from unittest import mock

import pytest

import foveal
from foveal import reference
from foveal.bench import training
from torch_support import on_each_device, torch
from transformers_support import assert_close

TEXT = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES = {
    "train-bert": TEXT | {"intermediate_size": 32},
    "train-gpt2": TEXT | {"bos_token_id": 0, "eos_token_id": 0},
    "train-t5": TEXT | {"num_decoder_layers": 2, "d_ff": 32, "d_kv": 32},
    "train-swin": {"image_size": 56, "embed_dim": 32, "depths": [2, 1], "num_heads": [1, 2]},
}


def small(name):
    shape = training.SHAPES[name]
    sizes = {"batch": 3, "tokens": 56, "labels": shape.labels and 9}
    return replace(shape, **sizes, changes=shape.changes | SIZES[name])


def gradients(problem, implementation):
    model = problem.model(implementation).train()
    model(**problem.batch).loss.backward()
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("name", SIZES)
def test_gradients_are_eager_attentions_under_the_same_masks(name):
    """Both models take their seeds from a counter, so that their other dropouts agree too."""
    problem = training.Problem(small(name), "cpu")
    seeds = []

    def new_seed(_):
        seeds.append(len(seeds))
        return seeds[-1]

    def dropout(x, p=0.5, training=True, inplace=False):
        if x.ndim != 4 or x.shape[1] > 2 or not p:  # only attention weights have heads there
            return stock_dropout(x, p, training, inplace)
        seed, (batch, heads, *sizes) = new_seed(x), x.shape
        kept = [
            torch.as_tensor(reference.dropout_mask(p, seed, *divmod(index, heads), *sizes))
            for index in range(batch * heads)
        ]
        return x * torch.stack(kept).view(x.shape) / (1 - p)

    with mock.patch.object(foveal._dropout, "new_seed", new_seed):
        actual = gradients(problem, "foveal")
    assert len(seeds) == {"train-t5": 6, "train-swin": 0}.get(name, 2)
    seeds.clear()
    stock_dropout = torch.nn.functional.dropout
    with mock.patch.object(torch.nn.functional, "dropout", dropout):
        expected = gradients(problem, "eager")
    for key, wanted in expected.items():
        if not key.endswith(("key.bias", "k_proj.bias")):  # the softmax cancels theirs
            assert_close(actual[key], wanted, tolerance=1e-4)


@on_each_device
@pytest.mark.parametrize("name", SIZES)
def test_the_benchmarks_step(name, device):
    result = training.case(name, small(name)).run(device, 1)
    assert [each.status for each in result.measurements] == ["ok", "ok"], result
