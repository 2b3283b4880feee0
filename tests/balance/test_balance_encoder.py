"""A model with balanced encoders on gloo ranks, against the stock model running every rank's batch in one process."""

import copy
import dataclasses
import itertools
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import pymmperf
from pymmperf._utils import versions
from tests.support.older_torch import IS_2_7
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_model import (
    AUDIO_SPEC,
    IMAGE_SPEC,
    LARGE,
    PATCH,
    SMALL,
    WIDTH,
    Model,
    assert_follows_one_process,
    assert_same_gradients,
    balanced,
    forward_and_backward,
    make_batch,
    one_process_model,
    random_steps,
)
from tests.support.training import ddp


def train(model, wrapped, count=6, seed=0, reference=None):
    steps = random_steps(dist.get_world_size(), count, seed)
    assert_follows_one_process(model, forward_and_backward(wrapped), steps, dist.get_rank(), reference)


def on_rank_zero(grids):
    batch = make_batch(0, grids if dist.get_rank() == 0 else [])
    return batch["pixels"], batch["grid"]


@on_ranks(2, 3, 4)
def test_ddp_with_the_back_ends_mixed():
    with pymmperf.use_backend(["native", "python"][dist.get_rank() % 2]):
        model = balanced()
        train(model, ddp(model), count=12)
    for balancer in (model.images, model.audio):
        assert balancer.total.calls == 12 and balancer.total.busiest_after < balancer.total.busiest_before


@on_ranks(2, 3, 4)
def test_fsdp2():
    model = Model()
    for unit in (model.image_encoder.block, model.image_encoder, model.audio_encoder.block, model.decoder, model):
        fully_shard(unit)
    train(balanced(model), model, count=8, seed=1)


@on_ranks(2)
def test_a_dataclass_that_an_older_fsdp2_would_not_look_into_is_named():
    @dataclasses.dataclass
    class Boxed:
        rows: torch.Tensor

    class Encoder(torch.nn.Linear):
        def forward(self, pixels, sizes):
            return self.box(rows=super().forward(pixels))

    spec = pymmperf.EncoderSpec(inputs={"pixels": pymmperf.Rows()}, sizes="sizes")
    for box, is_old, is_sharded in itertools.product((Boxed, dict), (True, False), (True, False)):
        encoder = fully_shard(Encoder(2, 2)) if is_sharded else Encoder(2, 2)
        encoder.box = box
        pymmperf.balance_encoder(encoder, spec)
        with (
            mock.patch.object(versions, "FSDP2_MAY_MISS_DATACLASSES", is_old),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            encoder(torch.ones(3, 2), [3])
        named = [warning for warning in caught if "the output['rows']" in str(warning.message)]
        assert len(named) == (box is Boxed and is_old and is_sharded)


@pytest.mark.skipif(IS_2_7, reason="its hybrid sharding does not run on CPUs")
@on_ranks(4)
def test_hybrid_sharding_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = balanced(group=mesh)
    for unit in (model.image_encoder, model.audio_encoder, model):
        fully_shard(unit, mesh=mesh)
    train(model, model, count=4)

    model, group = balanced(group=mesh["replicate"]), mesh.get_group("replicate")
    steps = random_steps(2, 4, seed=mesh.get_local_rank("shard"))
    assert_follows_one_process(model, forward_and_backward(ddp(model, process_group=group)), steps, group.rank())


@on_ranks(3)
def test_a_rank_without_the_encoder():
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    with pytest.raises(ValueError, match=r"need the encoder, but it is a module on rank 0 .* None on rank 1"):
        pymmperf.balance_encoder(None if dist.get_rank() == 1 else Model().image_encoder, IMAGE_SPEC)
    if dist.get_rank() == 1:
        for spec in (IMAGE_SPEC, AUDIO_SPEC):
            pymmperf.balance_encoder(None, spec, group=alone).remove()
    else:
        model = balanced(group=pair)
        run = forward_and_backward(ddp(model, process_group=pair))
        assert_follows_one_process(model, run, random_steps(2, 4), pair.rank())


@on_ranks(2)
def test_a_frozen_encoder():
    model, reference = balanced(), one_process_model()
    for each in (model, reference):
        each.image_encoder.requires_grad_(False).eval()
    train(model, ddp(model), reference=reference)


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return checkpoint(self.inner, *args, use_reentrant=False, **kwargs)


@on_ranks(3)
def test_activation_checkpointing_inside_and_around():
    for wrap in (Checkpointed, composable_checkpoint, checkpoint_wrapper):
        model = Model()
        model.image_encoder.block = wrap(model.image_encoder.block)
        model.image_encoder = wrap(model.image_encoder)  # Inside the balancer, or around it.
        balanced(model)
        model.audio_encoder = wrap(model.audio_encoder)
        train(model, ddp(model), count=5)
        assert model.images.total.calls == model.audio.total.calls == 5
    model = balanced()
    train(model, ddp(Checkpointed(model)), count=5)


@on_ranks(3)
def test_reentrant_checkpointing_and_inputs_that_need_a_gradient():
    model, reference = balanced(), one_process_model()
    batches = [make_batch(rank, lengths=[[9, 4, 6, 7], [], [2]][rank]) for rank in range(3)]
    for batch in batches:
        batch["frames"].requires_grad_()
    own = batches[dist.get_rank()]
    arguments = own["frames"], own["lengths"], own["lengths"] // 2
    checkpoint(model.audio_encoder, *arguments, use_reentrant=True).sin().sum().backward()
    found, own["frames"].grad = own["frames"].grad, None
    if len(own["lengths"]):
        reference.audio_encoder(*arguments).sin().sum().backward()
        torch.testing.assert_close(found, own["frames"].grad)
    assert model.audio.last.items_moved > 0


@on_ranks(2, 3)
def test_micro_batches_whose_backward_passes_come_later():
    model, reference = balanced(), one_process_model()
    steps = list(random_steps(dist.get_world_size(), 6, seed=2))
    losses = [model(**batches[dist.get_rank()]) for batches in steps]
    for index in (2, 0, 5):
        losses[index].backward()
    (losses[1] + losses[3] + losses[4]).backward()
    sum(reference(**batch) for batches in steps for batch in batches).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, reference)


@pytest.mark.skipif(IS_2_7, reason="its compiler fails on the toy model's split")
@on_ranks(2)
def test_a_deep_copy_under_torch_compile():
    model = copy.deepcopy(balanced())
    for module in (model.decoder, model.audio_encoder.embed, model.image_encoder.embed):
        module.forward = torch.compiler.disable(module.forward)
    with torch._dynamo.config.patch(recompile_limit=2):
        train(model, torch.compile(DistributedDataParallel(model), backend="eager"), count=4)
    assert model.images.total.calls == 4


@on_ranks(2, 4)
def test_the_collectives_of_a_call():
    model, ranks = balanced(), dist.get_world_size()
    for _ in range(2):  # The first call also exchanges dtypes and shapes, and checks the output.
        with counted_collectives() as forward:
            features = model.image_encoder(*on_rank_zero([LARGE] * ranks))
        with counted_collectives() as backward:
            features.pooled.sum().backward()
    assert forward == {"all_gather": 1, "all_to_all": 2} and backward == {"all_to_all": 1}

    cost, report = 32 + 0.01 * 32**2, model.images.last
    assert (report.busiest_before, report.busiest_after, report.mean_load) == pytest.approx((ranks * cost, cost, cost))
    assert (report.items, report.items_moved) == (ranks, ranks - 1)
    assert report.bytes_moved == (ranks - 1) * 8 * (32 * PATCH + 3 * 8 * WIDTH)
    assert str(report).startswith(f"busiest rank {ranks}.00 -> 1.00 times the mean load; moved {ranks - 1} of {ranks}")

    even = make_batch(0, [LARGE, SMALL])
    for arguments in ((even["pixels"], even["grid"]), on_rank_zero([LARGE]), on_rank_zero([])):
        model.image_encoder(*arguments)
        with counted_collectives() as counts:
            model.image_encoder(*arguments).pooled.sum().backward()
        assert counts == {"all_gather": 1} and model.images.last.bytes_moved == 0


@on_ranks(3)
def test_a_video_is_shared_by_slice():
    model, seen = balanced(), []
    model.image_encoder.embed.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    pixels, grid = on_rank_zero([(6, 4, 2)])
    features = model.image_encoder(pixels, grid)
    assert seen == [16] and features.patches is None and features.attentions is None
    if dist.get_rank() == 0:
        torch.testing.assert_close(features.deepstack, one_process_model().image_encoder(pixels, grid).deepstack)


@on_ranks(2)
def test_an_empty_rank_takes_the_others_settings():
    pixels, grid = on_rank_zero([LARGE, LARGE])
    encoder = balanced().image_encoder
    features = encoder(None, None) if dist.get_rank() else encoder(pixels, grid, gain=3.0)
    if dist.get_rank() == 0:
        torch.testing.assert_close(features.pooled, Model().image_encoder(pixels, grid, gain=3.0).pooled)


@on_ranks(2)
def test_unused_outputs_get_zero_gradients_whatever_the_plan():
    encoder, even = balanced().image_encoder, make_batch(0, [LARGE])
    for arguments in (on_rank_zero([LARGE, LARGE]), (even["pixels"], even["grid"])):
        encoder.zero_grad()
        encoder(*arguments).pooled.sum().backward()
        assert not encoder.mergers[1].weight.grad.any() and encoder.mergers[0].weight.grad.any()


@on_ranks(2)
def test_under_fsdp2_all_ranks_inputs_need_a_gradient_or_none():
    encoder = fully_shard(balanced().image_encoder)
    pixels, grid = on_rank_zero([LARGE, LARGE])
    encoder(pixels.requires_grad_(), grid).pooled.sum().backward()
    with pytest.raises(ValueError, match="under FSDP2, an empty input must require a gradient"):
        encoder(None if dist.get_rank() else pixels, grid)


@on_ranks(3)
def test_ways_to_pass_nothing():
    encoder = balanced().image_encoder
    with pytest.raises(ValueError, match="no earlier call shows the shape of pixels"):
        encoder(None, None)
    pixels, grid = on_rank_zero([LARGE, SMALL, LARGE])
    for nothing in ((None, None), (torch.tensor([]), torch.tensor([])), (torch.empty(0, 99), []), (pixels, None)):
        features = encoder(pixels=pixels, grid=grid) if dist.get_rank() == 0 else encoder(*nothing)
        assert features.pooled.shape == (17 if dist.get_rank() == 0 else 0, WIDTH)
        features.pooled.sum().backward()
    assert encoder(None, None).deepstack[1].shape == (0, WIDTH)


@on_ranks(2)
def test_balancing_twice_pausing_and_removing():
    model = balanced()
    keys, first = list(model.state_dict()), model.images
    train(balanced(model), ddp(model), count=3)
    assert first.total.calls == 0 and list(model.state_dict()) == keys
    first.remove()
    arguments = on_rank_zero([LARGE, LARGE])
    with counted_collectives() as counts:
        if dist.get_rank() == 0:
            with model.images.paused():
                for encoder in (model.image_encoder, copy.deepcopy(model.image_encoder)):
                    assert encoder(*arguments).patches is not None
            model.images.remove()
            assert model.image_encoder(*arguments).patches is not None and "forward" not in vars(model.image_encoder)
    assert not counts


@on_ranks(2, 3, 4)
def test_one_ranks_bad_call_raises_the_same_error_on_all():
    model, last = balanced(), dist.get_world_size() - 1
    batch = make_batch(0, [LARGE, SMALL], [4])
    pixels, grid = batch["pixels"], batch["grid"]
    image = model.image_encoder
    mistakes = [
        (partial(image, pixels[1:], grid), ValueError, r"pixels has shape \[35, 6\], but its items have 36 rows"),
        (partial(image, pixels, None), TypeError, "grid is None, but pixels has shape"),
        (partial(image, None, grid), TypeError, "pixels must be a tensor, got NoneType"),
        (partial(image, pixels.tolist(), grid), TypeError, "pixels must be a tensor, got list"),
        (partial(image, pixels, grid[:0]), ValueError, "its items have 0 rows"),
        (partial(image, pixels, grid.float()), TypeError, "grid must hold integers"),
        (partial(image, pixels, grid[:, 1:]), ValueError, r"grid must be \[items, 3\]"),
        (partial(image, pixels, -grid), ValueError, r"grid\[0\] = \[-1, -8, -4\] is negative"),
        (partial(image, pixels, grid * 2**30), ValueError, "too large"),
        (partial(image, pixels, torch.tensor([[1, 9, 4]])), ValueError, r"must be a multiple of \(1, 2, 2\)"),
        (partial(image, pixels, torch.tensor([[1, 6, 6], [0, 2, 2]])), ValueError, "item 1, .* has no rows"),
        (partial(image, pixels.float(), grid), ValueError, r"pixels is float64 \[\*, 6\] .* but float32 \[\*, 6\]"),
        (partial(image, pixels[:, 1:], grid), ValueError, r"\[\*, 6\] on cpu on rank 0 .* \[\*, 5\]"),
        (torch.no_grad()(lambda: image(pixels, grid)), ValueError, r"is_grad_enabled\(\) is True on rank 0"),
        (partial(model.audio_encoder, batch["frames"], batch["lengths"]), ValueError, "ImageEncoder .* AudioEncoder"),
        (partial(balanced().image_encoder, pixels, grid), ValueError, r"ImageEncoder \(balancer .* ImageEncoder \("),
        (partial(image, pixels, grid, gain=2), ValueError, "gain, which the spec does not describe, is 1.0 .* but 2"),
    ]
    for call, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern) as caught:
            call() if dist.get_rank() == last else image(pixels, grid)
        messages = [None] * dist.get_world_size()
        dist.all_gather_object(messages, str(caught.value))
        assert len(set(messages)) == 1 and f"rank {last}" in messages[0]
    train(model, ddp(model), count=3)
