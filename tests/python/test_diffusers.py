"""Video Sparse Attention in a small random Wan, against the stock model and the fp64 reference."""

import copy
import importlib
import runpy
import sys
from pathlib import Path

import pytest

from foveal import reference
from torch_support import relative_error, torch

diffusers = pytest.importorskip("diffusers")
wan = importlib.import_module("diffusers.models.transformers.transformer_wan")

from safetensors.torch import save_file  # noqa: E402

from foveal.integrations.diffusers import (  # noqa: E402
    WanVideoSparseProcessor,
    disable_vsa,
    enable_vsa,
)

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")  # RMSNorm under autocast

GRID = (5, 6, 9)  # twelve tiles, clipped on every axis
WIDTH = 128
SIZES = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 32, "num_layers": 2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def stock():
    torch.manual_seed(0)
    model = wan.WanTransformer3DModel(**SIZES, text_dim=8, freq_dim=8, rope_max_seq_len=16).eval()
    with torch.no_grad():
        for block in model.blocks:  # sharp scores and a large share of the output, so faults show
            block.attn1.norm_q.weight.uniform_(1, 3)
            block.scale_shift_table[:, 2] = 3
    return model


@pytest.fixture
def ours(stock):
    return copy.deepcopy(stock)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def run(model, grid=GRID):
    generator = torch.Generator().manual_seed(1)
    latents = torch.randn(2, 16, grid[0], 2 * grid[1], 2 * grid[2], generator=generator)
    text = torch.randn(2, 3, 8, generator=generator)
    latents, text = (each.to(model.proj_out.weight) for each in (latents, text))
    timestep = torch.tensor([100, 700], device=text.device)
    return model(hidden_states=latents, timestep=timestep, encoder_hidden_states=text).sample


def random_gates():
    """Under FastVideo's names."""
    return {
        f"blocks.{block}.to_gate_compress.{name}": torch.randn(shape) * spread
        for block in range(2)
        for name, shape, spread in (("weight", (WIDTH, WIDTH), 0.1), ("bias", (WIDTH,), 1))
    }


def gate_of(model, block):
    return model.blocks[block].attn1.to_gate_compress


@pytest.mark.parametrize("fused", [False, True])
def test_with_nothing_dropped_it_is_the_stock_model(ours, stock, fused):
    enable_vsa(ours, sparsity=0)
    if fused:
        ours.fuse_qkv_projections()
    for grid in (GRID, (1, 9, 6)):
        assert 0 < relative_error(run(ours, grid), run(stock, grid)) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_in_the_stock_model(ours, stock, autocast, device):
    expected = run(stock)
    enable_vsa(ours, sparsity=0, gates=True)
    errors = []
    for model in (ours, stock):
        torch.nn.Module.to(model, device, torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            errors.append(relative_error(run(model).cpu(), expected))
    assert errors[0] < 1.3 * errors[1] < 0.1


@pytest.mark.parametrize("tile", [(4, 4, 4), (4, 4, 8)])
def test_against_the_reference_inside_the_stock_processor(ours, stock, tile, monkeypatch):
    gates = random_gates()
    enable_vsa(ours, topk=3, tile=tile, checkpoint=gates)
    got = run(ours)

    pending = []
    for index, block in enumerate(stock.blocks):
        weights = [gates[f"blocks.{index}.to_gate_compress.{name}"] for name in ("weight", "bias")]
        block.attn1.register_forward_pre_hook(
            lambda _, args, w=weights: pending.append(torch.nn.functional.linear(args[0], *w))
        )
    dense = wan.dispatch_attention_fn

    def attend(q, k, v, **options):
        if not pending:  # cross-attention
            return dense(q, k, v, **options)
        arrays = [each.numpy() for each in (q, k, v)]
        gate = pending.pop().reshape(q.shape).numpy()
        out = reference.video_sparse_attention(*arrays, grid=GRID, tile=tile, topk=3, gate=gate)
        return torch.from_numpy(out)

    monkeypatch.setattr(wan, "dispatch_attention_fn", attend)
    assert relative_error(got, run(stock)) < 1e-5


def save_with_gates(model, folder, gates):
    model.save_pretrained(folder)
    save_file(model.state_dict() | gates, folder / "diffusion_pytorch_model.safetensors")


@pytest.mark.parametrize("subfolder", ["", "transformer", "unusual"])
def test_gates_are_found_where_the_model_came_from(stock, tmp_path, subfolder):
    gates = random_gates()
    save_with_gates(stock, tmp_path / subfolder, gates)
    loaded = wan.WanTransformer3DModel.from_pretrained(tmp_path, subfolder=subfolder)
    enable_vsa(loaded, sparsity=0.5)
    assert torch.equal(gate_of(loaded, 1).weight, gates["blocks.1.to_gate_compress.weight"])
    assert torch.equal(gate_of(loaded, 0).bias, gates["blocks.0.to_gate_compress.bias"])


def test_gates_are_found_in_the_hubs_cache(ours, stock, tmp_path, monkeypatch):
    gates, repository, commit = random_gates(), tmp_path / "models--owner--wan", "0" * 40
    save_with_gates(stock, repository / "snapshots" / commit / "transformer", gates)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    enable_vsa(ours, sparsity=0.5, checkpoint="owner/wan")
    assert torch.equal(gate_of(ours, 1).weight, gates["blocks.1.to_gate_compress.weight"])


def test_cached_revisions_with_unlike_gates_are_not_guessed_between(stock, tmp_path, monkeypatch):
    gates, snapshots = random_gates(), tmp_path / "models--owner--wan" / "snapshots"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for commit in "01":
        save_with_gates(stock, snapshots / (commit * 40) / "transformer", gates)
    enable_vsa(copy.deepcopy(stock), sparsity=0.5, checkpoint="owner/wan")
    save_with_gates(stock, snapshots / ("2" * 40) / "transformer", random_gates())
    with pytest.raises(ValueError, match="holds 3 transformers"):
        enable_vsa(stock, sparsity=0.5, checkpoint="owner/wan")


@pytest.mark.parametrize("as_dict", [False, True])
def test_gates_are_found_in_a_single_file(stock, tmp_path, as_dict):
    gates = random_gates()
    save_with_gates(stock, tmp_path, gates)
    source = str(tmp_path / "diffusion_pytorch_model.safetensors")
    loaded = wan.WanTransformer3DModel.from_single_file(
        stock.state_dict() | gates if as_dict else source,
        config=str(tmp_path),
        low_cpu_mem_usage=False,
    )
    enable_vsa(loaded, sparsity=0.5)
    assert torch.equal(gate_of(loaded, 1).weight, gates["blocks.1.to_gate_compress.weight"])


def test_a_model_that_forgot_its_file_needs_a_checkpoint(stock, tmp_path):
    save_with_gates(stock, tmp_path, random_gates())
    model = wan.WanTransformer3DModel
    unpatched = model.from_single_file.__wrapped__
    file = str(tmp_path / "diffusion_pytorch_model.safetensors")
    loaded = unpatched(model, file, config=str(tmp_path), low_cpu_mem_usage=False)
    with pytest.raises(ValueError, match=r"^checkpoint must say where"):
        enable_vsa(loaded, sparsity=0.5)
    enable_vsa(loaded, sparsity=0.5, checkpoint={}, gates=True)
    assert not gate_of(loaded, 1).weight.any()


def test_gates_survive_saving_in_shards(ours, tmp_path):
    enable_vsa(ours, sparsity=0.5, checkpoint=random_gates())
    ours.save_pretrained(tmp_path, max_shard_size="500KB")
    loaded = wan.WanTransformer3DModel.from_pretrained(tmp_path)
    enable_vsa(loaded, sparsity=0.5)
    assert torch.equal(run(loaded), run(ours))


def test_a_checkpoint_without_gates_has_no_coarse_term(stock, tmp_path):
    stock.save_pretrained(tmp_path)
    loaded = wan.WanTransformer3DModel.from_pretrained(tmp_path)
    enable_vsa(loaded, sparsity=0)
    assert relative_error(run(loaded), run(stock)) < 1e-5


@pytest.mark.parametrize("other", ["transformer_2", "ema", ""])
def test_two_transformers_in_one_folder_are_not_guessed_between(ours, stock, tmp_path, other):
    for subfolder in (other, "transformer"):
        save_with_gates(stock, tmp_path / subfolder, random_gates())
    with pytest.raises(ValueError, match="holds 2 transformers"):
        enable_vsa(ours, sparsity=0.5, checkpoint=tmp_path)


def test_variants_are_not_guessed_between_unless_they_only_round(ours, stock, tmp_path):
    enable_vsa(ours, sparsity=0.5, checkpoint=random_gates())
    ours.save_pretrained(tmp_path)
    ours.bfloat16().save_pretrained(tmp_path, variant="bf16")
    enable_vsa(stock, sparsity=0.5, checkpoint=tmp_path)
    gate_of(ours, 1).weight.neg_()
    ours.save_pretrained(tmp_path, variant="ema")
    with pytest.raises(ValueError, match="variants with unlike gates"):
        enable_vsa(stock, sparsity=0.5, checkpoint=tmp_path)


def test_new_settings_keep_the_gates_and_disabling_leaves_no_trace(ours, stock):
    enable_vsa(ours, sparsity=0.5, checkpoint=random_gates())
    gate, before = gate_of(ours, 0), run(ours)
    enable_vsa(ours, topk=1, gates=True)
    assert gate_of(ours, 0) is gate
    assert relative_error(run(ours), before) > 1e-2
    twin = copy.deepcopy(ours)
    disable_vsa(twin)
    assert twin.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(run(twin), run(stock))
    assert run(ours).isfinite().all()


def test_a_block_can_go_back_to_the_stock_processor(ours, stock):
    enable_vsa(ours, sparsity=0)
    ours.blocks[0].attn1.set_processor(wan.WanAttnProcessor())
    assert 0 < relative_error(run(ours), run(stock)) < 1e-5


ONE_GATE = {"blocks.0.to_gate_compress.weight": torch.zeros(WIDTH, WIDTH)}
BAD_ARGUMENTS = {
    "one of sparsity and topk": {"sparsity": None},
    "from 0 to 1, got 80": {"sparsity": 80},
    "tile": {"tile": (3, 3, 3)},
    "no safetensors at '/no/such'": {"checkpoint": "/no/such"},
    "must be a .safetensors": {"checkpoint": __file__},
    "a state dict, got int": {"checkpoint": 3},
    r"for blocks \[0\]": {"checkpoint": ONE_GATE},
    r"got \(3,\)": {"checkpoint": {"blocks.0.to_gate_compress.bias": torch.zeros(3)}},
    "its 'model' is another": {"checkpoint": {"model": ONE_GATE}},
    "plain weight and bias": {"checkpoint": {"blocks.0.to_gate_compress.scale": torch.ones(1)}},
    "gates=False would not": {"checkpoint": ONE_GATE, "gates": False},
}


def test_bad_arguments_leave_the_model_as_it_was(ours, stock):
    for message, arguments in BAD_ARGUMENTS.items():
        with pytest.raises((ValueError, TypeError), match=message):
            enable_vsa(ours, **{"sparsity": 0.5} | arguments)
    with pytest.raises(TypeError, match="got ModuleList"):
        enable_vsa(ours.blocks, sparsity=0.5)
    assert torch.equal(run(ours), run(stock))


def test_what_the_processor_refuses(ours):
    ours.blocks[0].attn1.set_processor(WanVideoSparseProcessor(topk=1))
    with pytest.raises(ValueError, match="call enable_vsa"):
        run(ours)
    enable_vsa(ours, topk=1)
    ours.blocks[1].attn2.set_processor(ours.blocks[1].attn1.processor)
    with pytest.raises(NotImplementedError, match="encoder_hidden_states"):
        run(ours)
    ours.blocks[0].attn1.processor._parallel_config = diffusers.ParallelConfig(
        diffusers.ContextParallelConfig(ulysses_degree=2)
    )
    with pytest.raises(NotImplementedError, match="enable_parallelism"):
        run(ours)


def test_the_example_times_every_contender(monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wan_block.py"))
    for name, size in SIZES.items():
        if name in example["WAN_1_3B"]:
            monkeypatch.setitem(example["WAN_1_3B"], name, size)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["wan_block.py"])
    example["main"]()
    rows = [row.split()[-4:] for row in capsys.readouterr().out.splitlines()[2:]]
    assert all(float(row[0]) > 0 for row in rows)
    stock, whole, sparse, sparser = (float(row[-1]) for row in rows)
    assert stock == 0 < whole < 1e-5 < sparse < sparser


def gradients_of(model, *grids):
    with torch.enable_grad():
        sum(run(model, grid).float().square().mean() for grid in grids).backward()
    return {name: each.grad.cpu() for name, each in model.blocks[0].attn1.named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
def test_training_with_nothing_dropped_follows_the_stock_model(ours, stock, device):
    expected = gradients_of(stock, GRID)
    enable_vsa(ours, sparsity=0, gates=True)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        got = gradients_of(ours.to(device), GRID)
    assert got["to_gate_compress.weight"].norm() > 0
    for name in ("to_q.weight", "to_k.weight", "to_v.weight"):
        assert relative_error(got[name], expected[name]) < (5e-2 if device == "cuda" else 1e-4)


def test_checkpointed_blocks_see_their_own_videos_grid(ours):
    enable_vsa(ours, topk=2, checkpoint=random_gates())
    checkpointed = copy.deepcopy(ours)
    checkpointed.enable_gradient_checkpointing()
    got, expected = (gradients_of(model, (2, 5, 9), (2, 9, 5)) for model in (checkpointed, ours))
    for name, gradient in expected.items():
        assert relative_error(got[name], gradient) < 1e-5
