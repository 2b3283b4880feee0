"""One rank's trouble with a balanced encoder strands no other."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import pymmperf
from pymmperf.distributed.transfers import Transfers
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_model import (
    IMAGE_SPEC,
    LARGE,
    ImageEncoder,
    Model,
    assert_follows_one_process,
    balanced,
    forward_and_backward,
    make_batch,
    random_steps,
)
from tests.support.training import ddp


@on_ranks(3)
@pytest.mark.parametrize("failing", ["audio_encoder", "image_encoder"])
def test_the_loop_that_skips_a_step_after_running_out_of_memory(failing):
    model, rank = balanced(), dist.get_rank()
    wrapped, batch = ddp(model), make_batch(rank, *([[LARGE] * 3, [6, 6, 6]] if rank == 0 else []))
    for is_first in (True, False):
        with running_out_of_memory(getattr(model, failing).block, rank == 1):
            has_raised, loss = skips_step(lambda: wrapped(**batch))
        # The audio encoder comes first, so its error stops the other ranks at the image encoder.
        assert has_raised == (rank == 1 or is_first or failing == "audio_encoder")
        assert has_raised or loss.isnan() == (rank == 0)  # Only the owner of the lost features is affected.
        wrapped(**batch).backward()
    model.zero_grad()
    assert_follows_one_process(model, forward_and_backward(wrapped), random_steps(3, 3), rank)


@on_ranks(2)
def test_options_that_differ_or_are_wrong_on_one_rank_raise_on_all():
    changes = [
        ({"tolerance": 0.5}, ValueError, "tolerance is 0.01 on rank 0 .* 0.5 on rank 1"),
        ({"tolerance": -1}, ValueError, "rank 1 .* tolerance must not be negative"),
        ({"spec": "image"}, TypeError, "rank 1 .* spec must be an EncoderSpec"),
        ({"spec": dataclasses.replace(IMAGE_SPEC, split_slices=False)}, ValueError, "spec.split_slices is True"),
        ({"spec": dataclasses.replace(IMAGE_SPEC, outputs=pymmperf.Rows())}, ValueError, "spec.outputs is"),
    ]
    for change, kind, pattern in changes:
        with pytest.raises(kind, match=pattern):
            pymmperf.balance_encoder(ImageEncoder(), **{"spec": IMAGE_SPEC} | (change if dist.get_rank() else {}))


@on_ranks(2)
def test_a_frozen_encoder_encodes_nothing_when_no_rank_has_items():
    encoder, calls = balanced(Model().requires_grad_(False)).image_encoder, []
    encoder.embed.register_forward_hook(lambda *_: calls.append(1))
    some, none = make_batch(0, [LARGE]), make_batch(0)
    encoder(some["pixels"], some["grid"])
    with counted_collectives() as counts:
        features = encoder(none["pixels"], none["grid"])
    assert len(calls) == 1 and counts == {"all_gather": 1}
    assert [(x.shape, x.dtype) for x in (features.pooled, *features.deepstack)] == [((0, 8), torch.float64)] * 3
    encoder.requires_grad_(True)(none["pixels"], none["grid"]).pooled.sum().backward()
    assert len(calls) == 2 and not encoder.embed.weight.grad.any()


@on_ranks(2)
@pytest.mark.parametrize("method, call", [("_pack", 1), ("_assemble", 1), ("_pack", 2), ("_assemble", 2)])
def test_running_out_of_memory_inside_an_exchange(method, call):
    encoder, rank = torch.nn.Linear(2, 2), dist.get_rank()
    pymmperf.balance_encoder(encoder, pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}))
    x, stock, calls = torch.ones(6 * (rank == 0), 2), getattr(Transfers, method), itertools.count(1)
    expected = encoder(x)

    def failing(*args):
        if rank == 1 and next(calls) == call:
            raise torch.OutOfMemoryError
        return stock(*args)

    with mock.patch.object(Transfers, method, failing):
        assert skips_step(lambda: encoder(x))[0] == (rank == 1)
    assert torch.equal(encoder(x), expected)


@on_ranks(2)
def test_ranks_remember_the_same_shapes_after_an_error():
    encoder = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1))
    pymmperf.balance_encoder(encoder, pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}))
    for shape in ((2, 2, 4), (0, 2, 4), (2, 2, 8)):
        encoder(torch.ones(shape))
    with running_out_of_memory(encoder[0], dist.get_rank() == 1):
        skips_step(lambda: encoder(torch.ones(2, 2, 4)))
    assert encoder(None).shape == (0, 2, 4)


@on_ranks(2)
def test_a_recomputation_that_stops_early_is_no_error():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for encoder in (first, second):
        pymmperf.balance_encoder(encoder, pymmperf.EncoderSpec(inputs={0: pymmperf.Rows()}))
    x = torch.ones(6 * (dist.get_rank() == 0), 2)
    for _ in range(2):
        features = checkpoint(lambda x: y.sin() if len(y := first(x)) else y, x, use_reentrant=False)
        (features.sum() + second(x).sum()).backward()
    assert second.bias.grad.tolist() == [6, 6]
