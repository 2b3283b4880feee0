"""Trainers that go round the model's `forward`, or wrap its parts after the patch."""

import copy
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.modeling_outputs import CausalLMOutput

from pymmperf import patch_model
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import make_batch, shard_by_block, tiny
from tests.support.stock_reference import MIXED, assert_follows, batches_of
from tests.support.training import ddp


def with_a_head_of_the_trainers(model):
    """Like TRL, this replaces `forward` by one that calls the base model."""

    def forward(labels, **inputs):
        logits = model.lm_head(model.model(**inputs).last_hidden_state)
        return CausalLMOutput(F.cross_entropy(logits[0, :-1], labels[0, 1:]))

    model.forward = forward
    return model


@on_ranks(2)
@pytest.mark.parametrize("name, wrap", [("qwen3_vl", ddp), ("omni", shard_by_block), ("llava", ddp)])
def test_a_call_of_the_base_model_is_balanced_and_says_what_it_bypasses(name, wrap):
    model = tiny(name)
    handle = patch_model(model, loss_mode="sample_mean")
    with pytest.warns(RuntimeWarning, match="loss_mode='sample_mean' or fuse_loss .* base model") as caught:
        assert_follows(model, wrap(with_a_head_of_the_trainers(model)), tiny(name), batches_of(name, MIXED[:3]))
    assert len([each for each in caught if "pymmperf" in str(each.message)]) == 1
    assert handle.calls == {"balance_encoder": 3, "fuse_loss": 0, "loss_mode": 0} and handle.total.items_moved
    with pytest.raises(ValueError, match="loss_denominator has no effect"):
        model(**make_batch(name, 0), loss_denominator=2)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:pymmperf")
def test_a_call_of_the_base_model_under_context_parallelism():
    for name in ("llama", "qwen2_vl"):
        model, prompt = tiny(name), {k: x for k, x in make_batch(name, 0, images=2).items() if k != "labels"}
        handle = patch_model(model, cp_group=dist.group.WORLD)
        torch.testing.assert_close(model.model(**prompt, return_dict=False)[0], tiny(name).model(**prompt)[0])
        steps = batches_of(name, [[{"images": 2}]] * 3)
        assert_follows(model, ddp(with_a_head_of_the_trainers(model)), tiny(name), steps, replica=0)
        assert handle.calls["context_parallel"] == 4


@on_ranks(2)
def test_a_bare_encoder_call_is_balanced_only_when_asked():
    model, rank = tiny("qwen2_vl"), dist.get_rank()
    batch = make_batch("qwen2_vl", rank, images=4 - 3 * rank)
    arguments = batch["pixel_values"], batch["image_grid_thw"]
    expected, handle = model.model.visual(*arguments).pooler_output, patch_model(model)
    if rank == 0:
        with counted_collectives() as counts, pytest.warns(RuntimeWarning, match="parallel_encoder_calls=True"):
            assert torch.equal(model.model.visual(*arguments).pooler_output, expected)
            with handle.paused():
                assert model(**batch).logits is not None and model.model(input_ids=batch["input_ids"])
        assert not counts
    handle = patch_model(model, parallel_encoder_calls=True)
    torch.testing.assert_close(model.model.visual(*arguments).pooler_output, expected)
    assert handle.last.items_moved and handle.calls["balance_encoder"] == 1
    model.model.visual = checkpoint_wrapper(model.model.visual)
    with pytest.warns(RuntimeWarning, match="wrapped since the patch"):
        model.model.visual(*arguments).pooler_output.sum().backward()


@on_ranks(2)
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    "name, path, is_early",
    [
        ("qwen3_vl", "model", False),
        ("qwen3_vl", "model", True),
        ("qwen3_vl", "model.language_model", False),
        ("qwen3_vl", "model.visual", False),
        ("llama", "model", False),
    ],
)
def test_a_checkpoint_wrapper_around_a_whole_part(name, path, is_early, is_sharded):
    model, reference = tiny(name), tiny(name)

    def wrap():
        for each in (model, reference):
            each.set_submodule(path, checkpoint_wrapper(each.get_submodule(path)))

    if is_early:
        wrap()
    handle = patch_model(model, cp_group=dist.group.WORLD if is_sharded else None)
    if not is_early:
        wrap()
    steps = batches_of(name, [contents[1:] if is_sharded else contents for contents in MIXED[:3]])
    steps = [[batch | {"use_cache": False} for batch in batches] for batches in steps]
    assert_follows(model, ddp(model), reference, steps, replica=0 if is_sharded else None)
    assert set(handle.calls.values()) == {3}


@pytest.mark.parametrize("unwraps", [False, True])
def test_accelerate_unwraps_a_model_that_was_patched_after_it_was_prepared(unwraps):
    model, batch = tiny("llama"), make_batch("llama", 0)
    AcceleratorState._reset_state(reset_partial_state=True)  # An earlier Trainer may have left its own.
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        accelerator.prepare(model)
        handle = patch_model(model, loss_mode="token_sum")
        if unwraps:
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    expected, tolerance = tiny("llama")(**batch).loss, 1e-6 if unwraps else 0.02
    assert model(**batch).loss.item() == pytest.approx(5 * expected.item(), rel=tolerance)
    assert handle.calls == {"fuse_loss": 1, "loss_mode": 1}
    handle.remove()
    assert model(**batch).loss.item() == pytest.approx(expected.item(), rel=tolerance)
    assert not [name for name in vars(model) if "pymmperf" in name]


@on_ranks(2)
def test_a_part_can_be_copied_and_saved_without_the_rest():
    model, batch = tiny("qwen2_vl"), make_batch("qwen2_vl", 0, images=1)
    patch_model(model)
    with pytest.raises(TypeError, match="save its state_dict"):
        torch.save(model, io.BytesIO())
    for twin in (copy.deepcopy(model.model.visual), pickle.loads(pickle.dumps(model.model.visual))):
        with counted_collectives() as counts, warnings.catch_warnings():
            warnings.simplefilter("error")
            twin(batch["pixel_values"], batch["image_grid_thw"]).pooler_output.sum().backward()
        assert not counts and twin.patch_embed.proj.weight.grad is not None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_counting_does_not_recompile():
    model, batch = tiny("llama", num_hidden_layers=1), make_batch("llama", 0)
    handle, graphs = patch_model(model), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = [compiled(**batch) and len(graphs) for _ in range(3)]
    assert counts[0] == counts[2] > 0 and handle.calls == {"fuse_loss": 3}


def test_a_class_that_is_patched_later_runs_its_new_forward():
    model = tiny("llama")
    patch_model(model)
    kind = type(model.model)
    with mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as forward:
        model(**make_batch("llama", 0))
    assert forward.call_count == 1
