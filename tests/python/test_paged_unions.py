"""Hopper's prefill with lists has one way for tokens that choose alike, and one for the rest."""

import numpy as np
import pytest

import foveal
from foveal import reference
from foveal.check.paged.attention_case import PagedCase
from foveal.check.paged.lists import partly_alike, ranked
from support import assert_close, emulated, takes

ROUTE = "paged/topk_prefill/sm90/unions"
SHAPE = {"requests": [(128, 3000)], "group": 16, "kv_heads": 1}


@pytest.mark.emulator
def test_only_tokens_that_choose_alike_are_united(monkeypatch):
    """The two ways round differently, and 132 multiprocessors are too many for these unions."""
    case = PagedCase("some", lists=partly_alike(3), **SHAPE)
    arrays = case.inputs()
    outs = []
    for multiprocessors, route in (("4", ROUTE), ("132", "paged/topk_prefill/sm90")):
        monkeypatch.setenv("FOVEAL_EMULATOR_SMS", multiprocessors)
        with emulated() as back_end, takes(back_end, route):
            outs.append(reference.to_numpy(case.results(back_end.device, arrays)["out"]))
        assert_close(outs[-1], case.expected(arrays).out)
    differs = (outs[0] != outs[1]).any(axis=(1, 2)).reshape(4, 32)
    assert differs[::2].all()
    assert differs[1::2].mean() <= 0.25  # a few tiles are alike by chance


@pytest.mark.emulator
def test_too_few_unions_are_given_up(monkeypatch):
    """There are 16 tiles, but only about half of them are alike."""
    monkeypatch.setenv("FOVEAL_EMULATOR_SMS", "14")
    with emulated() as back_end, takes(back_end, ROUTE):
        PagedCase("few", lists=partly_alike(3), **SHAPE).run(back_end.device)


@pytest.mark.gpu
def test_a_graph_follows_lists_that_change_in_kind(gpu):
    from torch_support import captured, torch

    case = PagedCase("graph", lists=ranked(3), copies=24, **SHAPE)
    arrays = case.inputs()
    for name in ("k_cache", "v_cache"):  # later lists choose other blocks
        arrays[name][np.isnan(arrays[name])] = 0
    inputs = {name: placed.array for name, placed in case.place(gpu.device, arrays).items()}
    with takes(gpu, ROUTE):
        replay = captured(lambda: [foveal.paged_attention(**inputs, **case.batch_options)])
    for maker in (ranked(3, own=0, common=1), ranked(3), partly_alike(3)):
        arrays["blocks"] = maker(case.generator(), case.block_counts(arrays), 1)
        inputs["blocks"].copy_(torch.from_numpy(arrays["blocks"]))
        assert_close(replay()[0], case.expected(arrays).out)
