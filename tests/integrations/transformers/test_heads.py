"""Heads as people use them."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_module

from pymmperf import patch_model
from tests.support.grid import grid
from tests.support.helpers import gradients
from tests.support.older_torch import IS_2_7
from tests.support.padded_batches import free_exchanges, uneven_steps
from tests.support.ranks import on_ranks
from tests.support.stock_models import ADAPTED_HEADS, make_batch, shard_by_block, tensor_parallel, tiny, with_lora
from tests.support.stock_reference import MIXED, assert_follows, batches_of, ddp


def relative_error(model, reference):
    ours, theirs = (torch.cat([g.flatten() for g in gradients(each).values()]) for each in (model, reference))
    return (ours - theirs).norm() / theirs.norm()


def test_a_frozen_head_and_one_that_is_replaced_after_the_patch():
    model, stock = tiny("qwen2"), tiny("qwen2")
    patch_model(model)
    for each in (model, stock):
        torch.manual_seed(0)
        each.resize_token_embeddings(120, mean_resizing=False)
        each.set_output_embeddings(torch.nn.Linear(24, 120).requires_grad_(False))
    assert_follows(model, model, stock, batches_of("qwen2", [[{}]] * 2), replica=0)
    model(**make_batch("qwen2", 0)).loss.backward()
    assert model.lm_head.weight.grad is None and model.lm_head.bias is not None


class Halved(torch.Tensor):
    """Like a quantised weight, it has a product of its own."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            return func(args[0], args[1].as_subclass(torch.Tensor)) / 2
        return super().__torch_function__(func, types, args, kwargs)


def test_a_weight_of_a_tensor_subclass_stays_unfused():
    model, batch = tiny("llama"), make_batch("llama", 0)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().as_subclass(Halved))
    expected = model(**batch).loss
    assert "weight is a Halved" in patch_model(model).skipped["fuse_loss"]
    with pytest.warns(RuntimeWarning, match="unfused"):
        assert model(**batch).loss == expected != tiny("llama")(**batch).loss


@pytest.mark.parametrize("kind", ADAPTED_HEADS)
@pytest.mark.parametrize("name", ["gemma2", "qwen2_5_vl"])
def test_a_head_that_peft_wraps_after_the_patch_stays_fused(name, kind):
    patch_model(model := tiny(name, tie_word_embeddings=False))
    model, stock = (ADAPTED_HEADS[kind](each) for each in (model, tiny(name, tie_word_embeddings=False)))
    assert_follows(model, model, stock, batches_of(name, [[{"images": 1}]] * 2), replica=0)


@pytest.mark.parametrize("kind", ["lora", "copy"])
def test_a_head_follows_the_state_of_its_adapters(kind):
    model, stock = (ADAPTED_HEADS[kind](tiny("llama", tie_word_embeddings=False)) for _ in range(2))
    batch, handle = make_batch("llama", 0), patch_model(model)
    assert_follows(model, model, stock, [[batch]], replica=0, lr=1)

    def loss():
        output = model(**batch)
        assert output.logits is None
        torch.testing.assert_close(output.loss, stock(**batch).loss)
        return output.loss.item()

    adapted = loss()
    with model.disable_adapter(), stock.disable_adapter():
        assert loss() != pytest.approx(adapted)
    model.merge_adapter(), stock.merge_adapter()
    assert loss() == pytest.approx(adapted, rel=1e-5) and handle.calls == {"fuse_loss": 4}


def test_two_adapters_with_dropout_and_biases_on_a_half_precision_head():
    losses, models = [], []
    for is_patched in (True, False):
        model = tiny("llama")
        model.lm_head = torch.nn.Linear(24, model.config.vocab_size)
        model.lm_head.load_state_dict({"weight": tiny("llama").lm_head.weight, "bias": torch.arange(101.0).sin()})
        model = with_lora(model.bfloat16(), "lm_head", lora_dropout=0.5, lora_bias=True)
        model.add_adapter("second", replace(model.peft_config["default"], r=3, use_rslora=True))
        model.base_model.set_adapter(["default", "second"])
        if is_patched:
            patch_model(model)
        output = model.train()(**make_batch("llama", 0, words=30))
        output.loss.backward()
        assert (output.logits is None) == is_patched
        losses.append(output.loss), models.append(model)
    torch.testing.assert_close(*losses, rtol=5e-3, atol=0)
    assert relative_error(*models) < 0.03


def test_dora_on_the_head_stays_unfused():
    model, stock = (with_lora(tiny("llama", tie_word_embeddings=False), "lm_head", use_dora=True) for _ in range(2))
    assert "DoRA" in patch_model(model).skipped["fuse_loss"]
    with pytest.warns(RuntimeWarning, match="unfused: the head's adapter 'default' is DoRA"):
        assert_follows(model, model, stock, batches_of("llama", [[{}]]), replica=0, is_fused=False)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["lora", "copy"])
@free_exchanges()
def test_an_adapted_head_on_ranks(kind):
    def shard_leaves(model):
        """As peft's own policy does, this makes a unit of each trainable linear layer."""
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module.weight.requires_grad:
                fully_shard(module)
        shard_by_block(model.get_base_model())
        return model

    name, whole = "qwen2_5_vl", {"cp_group": dist.group.WORLD, "loss_mode": "micro_batch_mean"}
    for wrap, options, replica in ((shard_leaves, {"balance_tokens": True}, None), (ddp, whole, 0)):
        model, stock = (ADAPTED_HEADS[kind](tiny(name, tie_word_embeddings=False)) for _ in range(2))
        handle = patch_model(model, **options)
        assert_follows(model, wrap(model), stock, uneven_steps(name, 2 if replica is None else 1), replica=replica)
        assert replica == 0 or handle.tokens.total.labels_moved


@on_ranks(2)
@free_exchanges()
def test_a_rank_that_raises_sends_the_adapters_columns_too():
    model, batch = ADAPTED_HEADS["lora"](tiny("llama")), uneven_steps("llama", 2)[0][dist.get_rank()]
    handle = patch_model(model, balance_tokens=True)
    if dist.get_rank():
        hook = mock.Mock(side_effect=torch.OutOfMemoryError)
        with model.get_output_embeddings().register_forward_pre_hook(hook), pytest.raises(torch.OutOfMemoryError):
            model(**batch)
    else:
        model(**batch)
        assert handle.tokens.last.labels_moved


@on_ranks(2)
def test_lora_with_checkpointing_and_mixed_batches():
    for wrap in (ddp, shard_by_block):
        model, stock = (with_lora(tiny("qwen3_vl"), "q_proj", "qkv") for _ in range(2))
        patch_model(model)
        model.activation_checkpointing_enable()
        if wrap is shard_by_block:
            shard_by_block(model.get_base_model())
        assert_follows(model, ddp(model) if wrap is ddp else model, stock, batches_of("qwen3_vl", MIXED[:2] * 2))


@on_ranks(2)
def test_fsdp2_with_mixed_precision_and_a_loss_that_is_scaled_in_place():
    # fp16 makes the head's gradient in the backward pass, for which FSDP2 has to gather the weight again.
    for dtype, is_tied in ((torch.bfloat16, True), (torch.float16, False)):
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        model, stock = (tiny("gemma3", tie_word_embeddings=is_tied) for _ in range(2))
        patch_model(model)
        losses = []
        for each in (model, stock):
            losses.append(shard_by_block(each, mp_policy=policy)(**make_batch("gemma3", dist.get_rank())).loss)
            losses[-1] *= 8
            losses[-1].backward()
        torch.testing.assert_close(*losses, rtol=5e-3, atol=0)
        assert relative_error(model, stock) < 0.02


@on_ranks(2)
def test_autocast_with_a_rank_that_stands_in():
    for name in ("omni", "internvl"):
        model, stock, (batches,) = tiny(name), tiny(name), batches_of(name, MIXED[:1])
        patch_model(model)
        wrapped = ddp(model)
        with torch.autocast("cpu", torch.bfloat16):
            losses = wrapped(**batches[dist.get_rank()]).loss, sum(stock(**batch).loss for batch in batches) / 2
        for loss in losses:
            loss.backward()
        assert relative_error(model, stock) < 0.03


@on_ranks(2)
def test_a_head_sharded_by_parallelize_module():
    for name in ("gemma2", "qwen2_vl"):
        model, stock = (tiny(name, tie_word_embeddings=False) for _ in range(2))
        patch_model(model)
        tensor_parallel(model, grid(2)["inner"])
        steps = batches_of(name, [[{"images": 3}]] * 3)
        assert_follows(model, model, stock, steps, replica=0)
        torch.testing.assert_close(model.eval()(**steps[0][0]).logits, stock.eval()(**steps[0][0]).logits)


@on_ranks(2)
def test_a_head_sharded_by_the_plan_of_transformers():
    model, stock = tiny("llama"), tiny("llama")
    style = transformers.distributed.tensor_parallel.ALL_PARALLEL_STYLES[model._tp_plan["lm_head"]]
    style.shard_param(model.lm_head, "weight", grid(2)["inner"])
    style.install_forward(model.lm_head, grid(2)["inner"])
    assert patch_model(model).applied == ("fuse_loss",)
    assert_follows(model, model, stock, batches_of("llama", [[{}]] * 3), replica=0)


@on_ranks(2)
def test_a_distributed_head_that_changes_its_logits_stays_unfused():
    model, stock, mesh = tiny("llama"), tiny("llama"), init_device_mesh("cpu", (2,))
    patch_model(model)
    distribute_module(
        model.lm_head,
        mesh,
        input_fn=lambda _, inputs, mesh: torch.distributed.tensor.DTensor.from_local(inputs[0], mesh),
        output_fn=lambda _, logits, __: logits.to_local() / 2,
    )
    stock.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits / 2)
    with pytest.warns(RuntimeWarning, match="hooks that expect logits"):
        assert_follows(model, model, stock, batches_of("llama", [[{}]]), replica=0, is_fused=False)


@pytest.mark.skipif(IS_2_7, reason="its FSDP2 refuses uneven tensor-parallel shards")
@on_ranks(4)
def test_tensor_parallelism_beside_fsdp2():
    mesh, steps = grid(2), batches_of("qwen2_vl", MIXED[:3])
    model, stock = tiny("qwen2_vl"), tiny("qwen2_vl")
    patch_model(model)
    tensor_parallel(model, mesh["inner"])
    with pytest.raises(ValueError, match=r"dp_group holds the tensor-parallel ranks \[0, 1\]"):
        model(**steps[0][dist.get_rank() // 2])

    handle = patch_model(model, dp_group=mesh["outer"])
    for unit in (model.lm_head, *(layer.mlp for layer in model.model.language_model.layers), model):
        fully_shard(unit, mesh=mesh["outer"])
    assert_follows(model, model, stock, steps, replica=dist.get_rank() // 2)
    assert handle.total.items_moved > 0
