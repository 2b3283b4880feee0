"""The encoders under `balance_tokens`, against the stock model in one process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import MixedPrecisionPolicy

from pymmperf import patch_model
from tests.support.cut_images import CUTTABLE, MANY, STEPS, assert_cuts_change_nothing, image_batch, image_steps
from tests.support.flash_reference import as_flash_attention
from tests.support.helpers import gradients
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.padded_batches import free_exchanges
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import make_batch, shard_by_block, tiny, with_lora
from tests.support.stock_reference import assert_follows
from tests.support.training import assert_same_gradients, ddp


@on_ranks(2)
@pytest.mark.parametrize("name", [name for name in CUTTABLE if not name.endswith("moe")])
@free_exchanges()
def test_every_encoder(name):
    total = assert_cuts_change_nothing(name).total
    assert total.imbalance_before > 1.9 and total.imbalance_after < 1.05


def copy_of(model, name):
    stock = tiny(name)
    stock.load_state_dict(model.state_dict())
    model.zero_grad()
    return stock


def checkpointed(model, use_reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


@on_ranks(2, 3, 4)
@free_exchanges()
def test_with_fsdp2_and_checkpointing():
    assert_cuts_change_nothing("qwen2_5_vl", lambda model: shard_by_block(checkpointed(model)))


@on_ranks(4)
@pytest.mark.parametrize("reentrant", [False, True])
@free_exchanges()
def test_deepstack_with_ddp_and_checkpointing(reentrant):
    assert_cuts_change_nothing("qwen3_vl", lambda model: ddp(checkpointed(model, reentrant)))


@on_ranks(2)
@pytest.mark.parametrize("wrapped", ["TransformerPretrainedModel", "VisionBlock", "VisionAttention", "PatchEmbed"])
@free_exchanges()
def test_inside_checkpoint_wrappers(wrapped):
    model, stock, batches = tiny("qwen2_5_vl"), tiny("qwen2_5_vl"), image_steps("qwen2_5_vl", 2)[1]
    handle = patch_model(model, balance_tokens=True)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith(wrapped))
    wrapped = ddp(model)
    wrapped(**batches[dist.get_rank()]).loss.backward()
    (sum(stock(**batch).loss for batch in batches) / 2).backward()
    assert_same_gradients(model, stock, by_name=False)
    assert handle.last.cuts


@on_ranks(2)
@free_exchanges()
def test_with_lora_and_compiled_blocks():
    def compiled(model):
        for block in model.base_model.model.model.visual.blocks:
            block.compile(backend="eager")
        return torch.nn.parallel.DistributedDataParallel(model)

    assert_cuts_change_nothing(
        "qwen2_5_vl", compiled, lambda model: with_lora(model, "qkv", "patch_embed.proj"), STEPS[:2]
    )


def with_attention(name):
    def prepare(model):
        model.config.vision_config._attn_implementation = name
        return model

    return prepare


@on_ranks(2)
@pytest.mark.parametrize("attention", ["eager", "flash_attention_2"])
@free_exchanges()
def test_other_attention(attention):
    with as_flash_attention():
        assert_cuts_change_nothing("qwen2_5_vl", prepare=with_attention(attention))


@on_ranks(2)
@free_exchanges()
def test_pixels_get_their_gradients():
    model, stock, rank = tiny("qwen2_5_vl"), tiny("qwen2_5_vl"), dist.get_rank()
    handle, found = patch_model(model, balance_tokens=True), []
    for each in (model, stock):
        batch = image_steps("qwen2_5_vl", 2)[1][rank]
        found += torch.autograd.grad(
            each(**batch | {"pixel_values": (x := batch["pixel_values"].requires_grad_())}).loss, x
        )
    torch.testing.assert_close(*found)
    assert handle.last.cuts


@on_ranks(2)
@pytest.mark.parametrize("kind", ["autocast", "FSDP2"])
@free_exchanges()
def test_in_bfloat16(kind):
    model, stock, batches = tiny("qwen2_5_vl"), tiny("qwen2_5_vl"), image_steps("qwen2_5_vl", 2)[1]
    handle, policy = patch_model(model, balance_tokens=True), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    wrapped = ddp(model) if kind == "autocast" else shard_by_block(model, mp_policy=policy)
    with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
        loss = wrapped(**batches[dist.get_rank()]).loss
    loss.backward()
    (sum(stock(**batch).loss for batch in batches) / 2).backward()
    found, expected = (
        torch.cat([x.flatten() for x in gradients(each.model.visual).values()]) for each in (model, stock)
    )
    assert handle.last.cuts and (found - expected).norm() < 0.1 * expected.norm()


@on_ranks(2)
@free_exchanges()
def test_only_full_blocks_exchange_keys():
    model, batch = tiny("qwen2_5_vl"), image_steps("qwen2_5_vl", 2)[0][dist.get_rank()]
    patch_model(model, balance_tokens=True)
    exchanges = []
    with counted_collectives() as counts:
        for block in model.model.visual.blocks:
            block.register_forward_pre_hook(lambda *_: exchanges.append(-counts["all_to_all"]))
            block.register_forward_hook(lambda *_: exchanges.append(exchanges.pop() + counts["all_to_all"]))
        model(**batch)
    assert exchanges == [0, 1]


@on_ranks(2)
@free_exchanges()
def test_a_rank_embeds_what_it_keeps_before_it_waits():
    model, batch = tiny("qwen2_vl"), image_steps("qwen2_vl", 2)[1][dist.get_rank()]
    patch_model(model, balance_tokens=True)
    with torch.autograd.profiler.profile() as profile:
        model(**batch)
    marks = ("pymmperf::exchange.start", "pymmperf::exchange.wait", "aten::linear", "aten::convolution")
    names = [event.name for event in profile.function_events if event.name in marks]
    assert names[:4] == [marks[0], marks[2], marks[1], marks[2]] and marks[3] not in names


@on_ranks(4)
@pytest.mark.parametrize("name", ["qwen2_vl", "llava"])
@free_exchanges()
def test_a_frozen_encoder_gets_no_dummy_item(name):
    def frozen(model):
        getattr(model.model, "visual" if name == "qwen2_vl" else "vision_tower").requires_grad_(False)
        return model

    model, calls = frozen(tiny(name)), []
    handle = patch_model(model, balance_tokens=True)
    first = model.model.visual.blocks[0] if name == "qwen2_vl" else model.model.vision_tower.embeddings
    first.register_forward_hook(lambda *_: calls.append(1))
    with_image = image_batch(name, 0, [(2, 4)]) if name == "qwen2_vl" else make_batch(name, 0, images=1)
    step = [with_image, *(make_batch(name, rank) for rank in (1, 2, 3))]
    assert_follows(model, ddp(model), frozen(tiny(name)), [step] * 3)
    dist.all_reduce(total := torch.tensor(len(calls)))
    # The first call shows the output's form, so all ranks make it.
    assert total == 4 + 2 * (1 + handle.last.cuts) and handle.last.cuts == (name == "qwen2_vl")
    # The idle ranks owe a gradient from here on, whatever the earlier calls have shown.
    hook = first.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())
    assert_follows(model, ddp(model), frozen(copy_of(model, name)), [step])
    hook.remove()
    assert_follows(model.requires_grad_(), ddp(model), copy_of(model, name), [step])


@on_ranks(2)
@pytest.mark.parametrize(
    "where", ["model.language_model.embed_tokens", "model.visual.patch_embed", "model.visual.blocks.1"]
)
@free_exchanges()
def test_a_rank_that_raises_leaves_none_waiting(where):
    model, rank = tiny("qwen2_vl"), dist.get_rank()
    handle, batch = patch_model(model, balance_tokens=True), image_steps("qwen2_vl", 2)[1][rank]
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(**batch).loss
        with running_out_of_memory(model.get_submodule(where), rank == 1):
            assert skips_step(lambda: model(**batch))[0] == (rank == 1)
        assert model(**batch).loss == expected and handle.last.cuts


def attention_calls(model, batch):
    calls, stock = [], torch.nn.functional.scaled_dot_product_attention
    with mock.patch(
        "torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: calls.append(1) or stock(*a, **k)
    ):
        loss = model(**batch).loss
    return len(calls), loss


def test_windows_share_calls_in_training_only_and_in_copies():
    model, batch = tiny("qwen2_5_vl"), image_batch("qwen2_5_vl", 0, MANY)
    stock_calls, stock_loss = attention_calls(model, batch)
    handle = patch_model(model, balance_tokens=True)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        calls, loss = attention_calls(each, batch)
        assert calls < stock_calls / 10 and torch.isclose(loss, stock_loss)
    assert attention_calls(model.eval(), batch) == (stock_calls, stock_loss)
    handle.remove()
    assert attention_calls(model.train(), batch) == (stock_calls, stock_loss)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_replaced_attention_is_noticed():
    model, batch = tiny("qwen2_vl"), image_batch("qwen2_vl", 0, STEPS[1][0])
    patch_model(model, balance_tokens=True)
    with mock.patch.object(type(model.model.visual.blocks[0].attn), "forward", lambda self, x, **_: x):
        with pytest.raises(RuntimeError, match="VisionAttention has been replaced; call patch_model again"):
            model(**batch)
        with pytest.warns(RuntimeWarning, match="not cut_images, because model.visual has a forward that"):
            patch_model(model, balance_tokens=True)
        model(**batch).loss.backward()


def test_blocks_that_drop_their_keywords_are_noticed():
    model = tiny("qwen2_vl")
    patch_model(model, balance_tokens=True)
    for block in model.model.visual.blocks:
        block.forward = lambda x, **_: x
    with pytest.raises(RuntimeError, match="drops its keywords"):
        model(**image_batch("qwen2_vl", 0, STEPS[1][0]))
