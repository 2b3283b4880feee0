"""peft's adapters in the decoder, where they meet the features that move tokens and items."""

import peft
import pytest
import torch
import torch.distributed as dist

from pymmperf import patch_model
from tests.support.padded_batches import collate, free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_models import make_batch, shard_by_block, tiny, with_lora
from tests.support.stock_reference import assert_follows, assert_same_gradients, batches_of

LAYERS = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
BY_PLACE = {
    "activated": (peft.LoraConfig(**LAYERS, alora_invocation_tokens=[3, 4]), {}),
    "poly": (peft.PolyConfig(**LAYERS, n_tasks=2, n_skills=2), {"task_ids": torch.tensor([0, 1])}),
    "names": (peft.LoraConfig(**LAYERS), {"adapter_names": ["default", "__base__"]}),
    "prompt": (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"), {}),
}


def adapted(kind):
    model = peft.get_peft_model(tiny("llama"), BY_PLACE[kind][0])
    torch.manual_seed(0)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.3)
    return model.train(kind != "names")


def rows_with_one_beginning():
    rows = [torch.tensor([[1, 2, 5, 3, 4, 6, *rest]]) for rest in ([7, 8, 9], [9])]
    return collate([{"input_ids": x, "labels": x.masked_fill(x < 3, -100)} for x in rows], "left")


@pytest.mark.parametrize("kind", BY_PLACE)
def test_adapters_that_act_by_row_or_position_keep_the_stock_decoder(kind):
    model, stock, batch = adapted(kind), adapted(kind), rows_with_one_beginning() | BY_PLACE[kind][1]
    patch_model(model, balance_tokens=True, share_prefixes=True, parallel_evaluation=True)
    losses = []
    with pytest.warns(RuntimeWarning, match="adapters act by row or by position"):
        for each in (model, stock):
            torch.manual_seed(1)  # Poly draws its routes.
            losses.append(each(**batch, use_cache=False).loss)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(model, stock)


@on_ranks(2)
def test_context_parallelism_refuses_activated_lora():
    patch_model(model := adapted("activated"), cp_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="cannot run activated LoRA"):
        model(**make_batch("llama", 0))


@pytest.mark.parametrize(
    "name, more, balances_tokens",
    [("qwen2_5_vl", "videos", False), ("qwen3_vl", "videos", True), ("omni", "clips", False)],
)
@on_ranks(2)
@free_exchanges()
def test_a_frozen_embedding_under_fsdp2_and_checkpointing_beside_a_dummy_call(name, more, balances_tokens):
    model, stock = tiny(name), tiny(name)
    model.gradient_checkpointing_enable()
    wrapped, stock = (with_lora(each, "q_proj", "qkv") for each in (model, stock))
    patch_model(wrapped, balance_tokens=balances_tokens)
    shard_by_block(model)
    assert_follows(wrapped, wrapped, stock, batches_of(name, [[{"images": 1}, {"images": 1, more: 1}]] * 2))
