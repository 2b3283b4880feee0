"""`pymmperf run --balance-images`, on toy models with the calls of MindSpeed-MM's FSDP2 back end."""

import io
import re
import sys
from contextlib import redirect_stderr
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pymmperf.cli import main
from pymmperf.compat import mindspeed, vila
from pymmperf.compat.mindspeed._fsdp_images import balancing_images
from tests.support.fsdp_host import ParallelApplier, fsdp_host, live, toy, under_ulysses
from tests.support.ranks import on_ranks
from tests.support.stock_models import make_batch, tiny
from tests.support.training import assert_same_gradients, beside_one_process

# For each step and replica: images, videos and audio clips.
STEPS = [[(4, 0, 2), (0, 0, 0)], [(0, 1, 0), (3, 2, 1)], [(0, 0, 0), (0, 0, 0)], [(2, 0, 3), (0, 2, 1)]]


def mesh_of(ulysses=1):
    return init_device_mesh("cpu", (dist.get_world_size() // ulysses, ulysses), mesh_dim_names=("dp", "ulysses"))


def batches_of(name, step):
    return [make_batch(name, seed, *counts) for seed, counts in enumerate(step)]


def check_training(name, mesh, sharded=True, frozen=False):
    with fsdp_host(), balancing_images(None) as installation:
        model, reference, replica = toy(name), toy(name), mesh.get_local_rank("dp")
        for each in (model, reference):
            each.get_submodule("visual" if name == "omni3" else "model.visual").requires_grad_(not frozen)
        wrapped = ParallelApplier(mesh, sharded)(model)
        steps = [batches_of(name, step) for step in STEPS]
        for batches, losses in beside_one_process(model, reference, steps, lambda batch: reference(**batch)):
            live.patches = 0
            with under_ulysses(mesh.get_group("ulysses")):
                loss = wrapped(**batches[replica])
                loss.backward()
            torch.testing.assert_close(loss, losses[replica])
            assert_same_gradients(model, reference)
            if batches is steps[0]:  # The first replica has images of 24, 8, 32 and 4 patches.
                assert live.patches in (32, 36)
        if sharded:
            with torch.no_grad(), under_ulysses(mesh.get_group("ulysses")):
                loss = model.eval()(**steps[1][replica])
            torch.testing.assert_close(loss, reference(**steps[1][replica]))
        assert installation.hot_paths[0].calls >= 4


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5", "omni3"])
@on_ranks(2, 4)
def test_mixed_batches_match_one_process(name):
    """Four ranks are two replicas under Ulysses."""
    check_training(name, mesh_of(dist.get_world_size() // 2))


@on_ranks(2)
def test_under_ddp_and_with_a_frozen_encoder():
    check_training("qwen3_5_moe", mesh := mesh_of(), sharded=False)
    check_training("qwen3_vl_moe", mesh, frozen=True)


@on_ranks(2)
def test_a_rank_without_audio_joins_in_the_trainers_dtype():
    with fsdp_host(), balancing_images(None):
        model, batch = toy("omni3"), batches_of("omni3", STEPS[0])[dist.get_rank()]
        expected = model(**batch)
        ParallelApplier(mesh_of(), param_dtype="bf16")(model)
        loss = model(**{name: x.bfloat16() if x.is_floating_point() else x for name, x in batch.items()})
        torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)


@on_ranks(2)
def test_equal_images_that_meet_on_a_rank_do_not_attend_to_each_other():
    with fsdp_host() as host, balancing_images(None):
        model, x = ParallelApplier(mesh_of())(toy("qwen3_vl_moe")).model, torch.randn(1, 2, 6, 4)
        for module, frames in ((model.visual.block, 2), (model.language_model.layers[0], 1)):
            found, _ = host.flash_attention_forward(module, x, x, x, None, cu_seq_lens_q=torch.tensor([0, 3, 6]))
            expected = [torch.softmax(y @ y.mT / 2, -1) @ y for y in x.chunk(frames, 2)]
            torch.testing.assert_close(found, torch.cat(expected, 2).transpose(1, 2))


def train_a_stock_model():
    """The host builds the dense Qwen3-VL from transformers."""
    model, reference = ParallelApplier(mesh_of(), sharded=False)(tiny("qwen3_vl")), tiny("qwen3_vl")
    batches = batches_of("qwen3_vl", STEPS[0])
    (sum(reference(**batch).loss for batch in batches) / 2).backward()
    model(**batches[dist.get_rank()]).loss.backward()
    assert_same_gradients(model.module, reference)
    torch.optim.SGD(model.parameters()).step()


@on_ranks(2)
def test_the_command_reports_the_gain(tmp_path):
    script = tmp_path / f"train{dist.get_rank()}.py"
    script.write_text(f"from {__name__} import train_a_stock_model\ntrain_a_stock_model()")
    with fsdp_host(), redirect_stderr(io.StringIO()) as printed, mock.patch.multiple(sys, argv=[], path=[*sys.path]):
        try:
            main(["run", "--balance-images", str(script)])
        finally:
            for host in (mindspeed, vila):
                host.install().remove()
    table = r"balance_images +1 +\w+\n +balance_images: busiest rank 2\.00 -> 1\.\d\d .* moved [12] of 4 items"
    assert len(re.findall(table, printed.getvalue())) == [2, 0][dist.get_rank()], printed.getvalue()


@on_ranks(2)
def test_what_cannot_be_balanced_is_refused_before_it_is_sharded():
    with fsdp_host(), balancing_images(None):
        apply, holder = ParallelApplier(mesh_of()), torch.nn.Sequential(tiny("qwen3_vl"))
        for model in (toy("qwen3_5", called="KimiK25ForConditionalGeneration"), tiny("llama"), holder):
            with pytest.raises(
                NotImplementedError, match=rf"does not know .*\.{type(model).__name__}\. It knows Qwen3"
            ):
                apply(model)
        with pytest.raises(NotImplementedError, match="ring_attention_size"):
            ParallelApplier(mesh_of(), ring=2)(toy("qwen3_5"))
        with pytest.warns(RuntimeWarning, match="does nothing with one data-parallel rank"):
            ParallelApplier(mesh_of(ulysses=2))(toy("qwen3_5"))


def test_other_trainers_are_refused_before_their_first_step(monkeypatch):
    training, weight = ModuleType("mindspeed_mm.training"), torch.ones(1, requires_grad=True)
    training.pretrain = stock = lambda: None
    monkeypatch.setitem(sys.modules, training.__name__, training)
    with balancing_images(None):
        for start in (training.pretrain, torch.optim.SGD([weight]).step):
            with pytest.raises(NotImplementedError, match="needs MindSpeed-MM's FSDP2 trainer"):
                start()
    assert training.pretrain is stock
