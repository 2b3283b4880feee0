"""What one training call exchanges, and what becomes of the other ranks when one is in trouble."""

import gc
import weakref
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor

from pymmperf import loss_denominator, patch_model
from pymmperf.integrations.transformers import batch as batch_module
from tests.support.grid import grid
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import make_batch, tiny
from tests.support.stock_reference import MIXED, assert_follows, batches_of
from tests.support.training import ddp

EVERYTHING = {"images": 3, "videos": 1, "clips": 3}


@on_ranks(2)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "omni", "llava"])
def test_a_step_makes_one_all_gather_and_reads_the_batch_once(name):
    model = tiny(name)
    patch_model(model, loss_mode="token_mean")
    for batches in batches_of(name, MIXED):  # The first call of each kind also compares dtypes and shapes.
        model(**batches[dist.get_rank()])
    for batches in batches_of(name, MIXED[::-1]):
        with counted_collectives() as counts, mock.patch.object(batch_module, "on_host", wraps=batch_module.on_host):
            model(**batches[dist.get_rank()]).loss.backward()
            assert (counts["all_gather"], batch_module.on_host.call_count) == (1, 1)


@on_ranks(2)
def test_a_frozen_encoder_encodes_nothing_in_a_step_without_images():
    for name, path in (("qwen2_5_vl", "model.visual"), ("llava", "model.vision_tower")):
        model, calls = tiny(name), []
        encoder = model.get_submodule(path).requires_grad_(False)
        next(encoder.children()).register_forward_hook(lambda *_, calls=calls: calls.append(1))
        patch_model(model)
        wrapped = ddp(model)
        wrapped(**make_batch(name, 0, images=1)).loss.backward()
        for _ in range(2):
            wrapped(**make_batch(name, 0)).loss.backward()
        assert len(calls) == 1


@on_ranks(2)
def test_every_phase_shows_in_the_profiler():
    model = tiny("qwen2_vl")
    patch_model(model, cp_group=dist.group.WORLD)
    with torch.profiler.profile() as profile:
        model(**make_batch("qwen2_vl", 0, images=2))
    phases = {"plan", "loss", "context_parallel.split", "context_parallel.gather"}
    phases |= {f"encoder.{step}" for step in ("plan", "dispatch", "combine")}
    assert {f"pymmperf::{phase}" for phase in phases} <= {event.name for event in profile.events()}


@on_ranks(2)
@pytest.mark.parametrize(
    "name, path, options",
    [
        ("omni", "model.language_model.embed_tokens", {}),
        ("omni", "model.audio_tower.layers.0", {}),
        ("omni", "model.visual.blocks.1", {"loss_mode": "token_mean"}),
        ("omni", "model.language_model.layers.1", {"loss_mode": "token_mean", "fuse_loss": False}),
        ("smolvlm", "model.text_model.embed_tokens", {}),
        ("llava", "model.multi_modal_projector", {}),
        ("llama", "model.layers.0", {"loss_mode": "sqrt_weighted"}),
    ],
)
def test_the_loop_that_skips_a_step_after_running_out_of_memory(name, path, options):
    model, rank = tiny(name), dist.get_rank()
    patch_model(model, **options)
    wrapped, batch = ddp(model), make_batch(name, rank, **(EVERYTHING if rank == 0 else {}))
    for failing in (1, 0, 1):  # The first error comes before any call has succeeded.
        with running_out_of_memory(model.get_submodule(path), rank == failing):
            has_raised, _ = skips_step(lambda: wrapped(**batch))
        assert has_raised or rank != failing
        wrapped(**batch).loss.backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    if not options:
        model.zero_grad()
        assert_follows(model, wrapped, tiny(name), batches_of(name, MIXED[:2]))


@on_ranks(2)
def test_features_that_a_failed_rank_owed_are_nan():
    model, rank = tiny("qwen2_5_vl"), dist.get_rank()
    patch_model(model)
    batch = make_batch("qwen2_5_vl", rank, images=3 * (rank == 0))
    model(**batch)
    with running_out_of_memory(model.model.visual.blocks[0], rank == 1):
        has_raised, output = skips_step(lambda: model(**batch))
    assert has_raised if rank == 1 else output.loss.isnan()


@on_ranks(2)
def test_options_that_differ_or_are_wrong_on_one_rank_raise_on_all():
    world, model = dist.group.WORLD, tiny("qwen2_vl")
    cases = [
        ({"loss_mode": "sample_mean"}, {"loss_mode": "token_sum"}, "loss_mode is sample_mean .* token_sum on rank 1"),
        ({"cp_group": world}, {"cp_group": world, "fuse_loss": False}, "fuse_loss is True .* False on rank 1"),
        ({"loss_mode": "token_mean"}, {"loss_mode": "token_maen"}, "rank 1 .* loss_mode must be"),
        ({}, {"workspace_bytes": 0}, "rank 1 .* workspace_bytes must be"),
        ({}, {"parallel_evaluation": True}, "parallel_evaluation is False"),
        ({}, {"cp_group": world}, "giving a cp_group of several ranks is False"),
        ({"dp_group": world, "cp_group": world}, {"cp_group": world}, "giving dp_group beside cp_group is True"),
        ({"loss_mode": "token_sum"}, {"loss_mode": "token_sum", "balance_encoder": False}, "balance_encoder is True"),
    ]
    for *options, pattern in cases:
        with pytest.raises(ValueError, match=pattern):
            patch_model(model, **options[dist.get_rank()])
    assert "forward" not in vars(model)

    batch = make_batch("qwen2_vl", 0)
    patch_model(model, loss_mode="token_mean")
    with pytest.raises(ValueError, match="counting the labels of all ranks is True on rank 0"):
        model(**batch, loss_denominator=3 if dist.get_rank() else None)
    patch_model(model, cp_group=world)
    if dist.get_rank():
        model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="fuse_loss is True on rank 0"):
        model(**batch)


@on_ranks(2)
def test_join_is_warned_of_where_it_could_hang_and_works_elsewhere():
    batch = make_batch("qwen2_vl", 0, images=1)
    for options in ({}, {"balance_encoder": False, "loss_mode": "token_mean"}):
        patch_model(model := tiny("qwen2_vl"), **options)
        with pytest.warns(RuntimeWarning, match="hangs if one rank joins early"), (wrapped := ddp(model)).join():
            wrapped(**batch).loss.backward()
    handle = patch_model(model := tiny("qwen2_vl"), balance_encoder=False, loss_mode="sample_mean")
    with (wrapped := ddp(model)).join():
        for _ in range(1 + dist.get_rank()):
            wrapped(**batch).loss.backward()
    assert not handle._warned


@on_ranks(4)
def test_tensor_parallelism_of_an_unknown_kind_is_refused():
    model, batch = tiny("qwen2_vl"), make_batch("qwen2_vl", 0)
    patch_model(model)
    model._tp_size = 2
    with pytest.raises(ValueError, match="tp_size=2, so a dp_group of 4 ranks holds tensor-parallel ones"):
        model(**batch)
    model._tp_size = None
    model.lm_head.weight = torch.nn.Parameter(distribute_tensor(model.lm_head.weight, grid(2)["inner"], [Replicate()]))
    with pytest.raises(ValueError, match=r"dp_group holds the tensor-parallel ranks \[0, 1\]"):
        model(**batch)


@on_ranks(2)
def test_bad_bounds_on_one_rank_raise_on_all():
    model, ids = tiny("llama"), torch.arange(8)[None]
    patch_model(model, loss_mode="token_mean")
    with pytest.raises(ValueError, match="cu_seqlens ends at 7"):
        model(ids, labels=ids, cu_seq_lens_q=torch.tensor([0, 3, 8 - dist.get_rank()]))


@on_ranks(2)
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name, fuse_loss", [("qwen2_vl", True), ("llama", False)])
def test_a_skipped_step_is_freed_without_a_collection(name, fuse_loss, fails):
    model, activations = tiny(name), []
    patch_model(model, loss_mode="token_mean", fuse_loss=fuse_loss)
    decoder, batch = model.get_decoder(), make_batch(name, 0, images=2)
    model(**batch)
    decoder.layers[0].register_forward_hook(lambda _m, _a, output: activations.append(weakref.ref(output)))
    gc.disable()
    try:
        with running_out_of_memory(decoder.norm, fails and dist.get_rank() == 1), suppress(torch.OutOfMemoryError):
            model(**batch)
        assert activations[0]() is None
    finally:
        gc.enable()


def test_calls_whose_labels_do_not_show_every_document():
    model, ids = tiny("llama"), torch.arange(8)[None]
    kept = {"input_ids": ids, "labels": ids[:, -4:], "logits_to_keep": 4}
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]])
    packed = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    packed["attention_mask"] = torch.ones_like(ids)
    expected = model(**kept).loss, model(**packed).loss
    patch_model(model, loss_mode="token_mean")
    denominator = loss_denominator([packed["labels"]], mode="token_mean")
    torch.testing.assert_close((model(**kept).loss, model(**packed, loss_denominator=denominator).loss), expected)


def test_a_denominator_that_has_counted_padding_as_a_sample_is_refused():
    model, ids = tiny("llama"), torch.zeros(1, 8, dtype=torch.int64)
    patch_model(model, loss_mode="sample_mean")
    dummy = {"input_ids": ids, "labels": ids - 100, "attention_mask": (torch.arange(8) == 0)[None]}
    with pytest.raises(ValueError, match="only padding, but loss_denominator has counted it"):
        model(**dummy, loss_denominator=loss_denominator([dummy["labels"]], mode="sample_mean"))
