"""A patched Qwen2.5-VL on two gloo ranks, against the stock model running both ranks' batches in one process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from tests.support.helpers import gradients
from tests.support.ranks import on_ranks
from tests.support.stock_reference import assert_follows
from tests.support.tiny_qwen import PATCH_WIDTH, make_batch, tiny_model
from tests.support.training import assert_same_gradients, ddp

SMALL, MEDIUM, LARGE, CLIP = (1, 2, 4), (1, 6, 4), (1, 10, 8), (3, 4, 4)
UNEVEN = [{"images": [LARGE, SMALL, MEDIUM, LARGE]}, {"images": [SMALL]}]
STEPS = [
    UNEVEN,
    [{}, {"images": [MEDIUM, LARGE, SMALL]}],
    [{"images": [MEDIUM, SMALL], "videos": [CLIP]}, {}],
    [{}, {}],
    [{"videos": [CLIP, CLIP]}, {"images": [SMALL]}],
    [{}, {"images": [LARGE]}],
    [{"images": [MEDIUM]}, {"images": [MEDIUM], "videos": [CLIP]}],
]


def batches_of(step, contents):
    return [make_batch(2 * step + rank, **content) for rank, content in enumerate(contents)]


def patched(**options):
    model = tiny_model(**options)
    pymmperf.patch_model(model)
    return model


def sharded(model, tied=False, **options):
    for block in (*model.model.visual.blocks, *model.model.language_model.layers):
        fully_shard(block, **options)
    for unit in (model.model.visual, *(() if tied else (model.get_input_embeddings(), model.lm_head)), model):
        fully_shard(unit, **options)
    return model


def train(model, wrapped, reference, steps=STEPS):
    batches = [batches_of(step, contents) for step, contents in enumerate(steps)]
    assert_follows(model, partial(wrapped, use_cache=False), reference, batches, tolerance=2e-5, lr=0.01)


@on_ranks(2)
def test_ddp_on_either_back_end_and_on_both_at_once():
    for backends in (["native", "native"], ["python", "python"], ["native", "python"]):
        with pymmperf.use_backend(backends[dist.get_rank()]):
            model = patched()
            train(model, ddp(model), tiny_model())


@on_ranks(2)
def test_the_encoder_loads_even_out():
    model, seen = patched(), []
    model.model.visual.patch_embed.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    model(**batches_of(0, UNEVEN)[dist.get_rank()]).loss.backward()
    assert seen == [[96], [104]][dist.get_rank()] or seen == [[104], [96]][dist.get_rank()]  # From 192 and 8.


@on_ranks(2)
def test_a_frozen_encoder():
    model, reference = patched(), tiny_model()
    for each in (model, reference):
        each.model.visual.requires_grad_(False)
    train(model, ddp(model), reference)


@on_ranks(2)
def test_gradient_checkpointing():
    # DDP refuses a reentrant checkpoint that runs twice, so that kind gets no image beside a video.
    for reentrant, steps in ((False, STEPS[:4]), (True, [STEPS[0], STEPS[1], STEPS[3], STEPS[4]])):
        model = patched()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train(model, ddp(model), tiny_model(), steps)


@on_ranks(2)
def test_a_deep_copy_under_torch_compile():
    model = copy.deepcopy(patched())
    for part in (model.model.language_model, *model.model.visual.blocks):
        part.forward = torch.compiler.disable(part.forward)  # Only the patch is under test.
    compiled = torch.compile(DistributedDataParallel(model), backend="eager")
    # The first step's graph must not be reused unchanged when only the peer's batch differs.
    steps = [[{"images": [MEDIUM]}, {"images": [SMALL]}], STEPS[-1], STEPS[1]]
    train(model, compiled, tiny_model(), steps)


@on_ranks(2)
def test_fsdp2_with_a_head_of_its_own_and_a_tied_one():
    for tied, steps in ((False, STEPS), (True, STEPS[1:4])):
        model = sharded(patched(tied=tied), tied)
        train(model, model, tiny_model(tied), steps)


@on_ranks(2)
def test_fsdp2_with_bf16_compute_matches_the_unfused_model():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.bfloat16)
    model, stock = sharded(patched(), mp_policy=policy), sharded(tiny_model(), mp_policy=policy)
    losses = [each(**batches_of(0, UNEVEN)[dist.get_rank()]).loss for each in (model, stock)]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses)
    ours, theirs = (torch.cat([g.flatten() for g in gradients(each).values()]) for each in (model, stock))
    assert (ours - theirs).norm() <= 0.02 * theirs.norm()
    model(**batches_of(0, STEPS[2])[dist.get_rank()]).loss.backward()


def assert_summed_gradients_match(model, reference):
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, reference, 1e-4)


@on_ranks(2)
def test_several_forward_passes_before_their_backward():
    model, reference = patched(), tiny_model()
    steps = [batches_of(step, contents) for step, contents in enumerate(STEPS[:3])]
    for loss in [model(**batches[dist.get_rank()]).loss for batches in steps]:
        loss.backward()
    sum(reference(**batch).loss for batches in steps for batch in batches).backward()
    assert_summed_gradients_match(model, reference)


@on_ranks(2)
def test_unusual_inputs_on_one_rank():
    from transformers.vision_utils import get_vision_cu_seqlens

    model, reference = patched(), tiny_model()
    batches = batches_of(0, STEPS[1])
    pixels = batches[1]["pixel_values"] = batches[1]["pixel_values"][None].requires_grad_()
    batches[1]["image_cu_seqlens"] = get_vision_cu_seqlens(batches[1]["image_grid_thw"])
    sum(reference(**batch).loss for batch in batches).backward()
    expected, pixels.grad = pixels.grad, None

    batches[0] |= {"pixel_values": torch.empty(0, PATCH_WIDTH), "image_grid_thw": torch.empty(0, 3)}
    batches[0]["inputs_embeds"] = model.get_input_embeddings()(batches[0].pop("input_ids"))
    model(**batches[dist.get_rank()]).loss.backward()
    assert_summed_gradients_match(model, reference)
    if dist.get_rank() == 1:
        torch.testing.assert_close(pixels.grad, expected)


@on_ranks(2)
def test_one_ranks_bad_batch_raise_on_both():
    model, batch = patched(), batches_of(0, UNEVEN)[dist.get_rank()]
    mistakes = [
        ({"pixel_values": torch.zeros(7, PATCH_WIDTH)}, ValueError, r"rank 1 .* \[7, 24\], .* \[8, 24\]"),
        ({"image_grid_thw": None}, TypeError, r"rank 1 .* image_grid_thw must be a tensor"),
        ({"image_grid_thw": torch.tensor([[1, 1, 8]])}, ValueError, r"rank 1 .* multiple of \(1, 2, 2\)"),
        ({"pixel_values": torch.empty(0, PATCH_WIDTH)}, ValueError, r"rank 1 .* \[0, 24\], .* \[8, 24\]"),
        ({"image_grid_thw": torch.tensor([MEDIUM])}, ValueError, r"rank 1 .* \[8, 24\], .* \[24, 24\]"),
        (make_batch(1, [MEDIUM]) | {"input_ids": batch["input_ids"], "labels": None}, ValueError, "2 places .* 6"),
        ({"labels": batch["labels"].clamp(min=500)}, IndexError, r"rank 1 .* labels holds 500"),
        ({"labels": batch["labels"][:, 1:]}, ValueError, r"rank 1 .* labels has shape"),
        ({"pixel_values": [1.0]}, TypeError, r"rank 1 .* pixel_values must be a tensor"),
    ]
    for change, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            model(**{**batch, **(change if dist.get_rank() == 1 else {})})
    train(model, ddp(model), tiny_model(), STEPS[:1])


@on_ranks(2)
def test_one_rank_may_evaluate_and_generate_alone():
    model, batch = patched(), make_batch(0, images=[SMALL])
    if dist.get_rank() == 0:
        prompt = {name: value for name, value in batch.items() if name != "labels"}
        assert torch.equal(
            model.generate(**prompt, max_new_tokens=2), tiny_model().generate(**prompt, max_new_tokens=2)
        )
        assert torch.equal(model.eval()(**batch).logits, tiny_model().eval()(**batch).logits)
    train(model.train(), ddp(model), tiny_model(), STEPS[:1])
