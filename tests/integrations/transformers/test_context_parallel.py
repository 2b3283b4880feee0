"""Ulysses context parallelism, against the stock model on whole sequences."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pymmperf import patch_model
from tests.support.grid import grid
from tests.support.helpers import attributes
from tests.support.older_torch import IS_2_7
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import QWEN_VL, TEXT_ONLY, make_batch, shard_by_block, tensor_parallel, tiny
from tests.support.stock_reference import (
    MIXED,
    assert_follows,
    assert_same_gradients,
    batches_of,
    ddp,
    packed,
    step_loss,
)

# The first image of the second step falls on both shards, and the last step has labels on one shard only.
ALONE = [[{"images": 3, "videos": 1, "clips": 2}], [{"images": 1, "words": 0}], [{}], [{"videos": 1, "words": 2}]]


def cut(name, **options):
    model = tiny(name)
    patch_model(model, cp_group=dist.group.WORLD, **options)
    return model


@on_ranks(2)
def test_every_kind_of_decoder():
    for name in (
        *QWEN_VL,
        "llava",
        "internvl",
        "smolvlm",
        *(name for name in TEXT_ONLY if not name.startswith(("qwen3_moe", "qwen3_5"))),
    ):
        print(name, flush=True)
        model = cut(name)
        assert_follows(
            model, ddp(model), tiny(name), batches_of(name, ALONE[: 3 if name in TEXT_ONLY else 4]), replica=0
        )


@on_ranks(2)
def test_each_rank_does_half_of_the_work():
    model, seen = cut("qwen3_vl"), {}
    parts = {"patches": model.model.visual.patch_embed, "tokens": model.model.language_model.layers[1].mlp}
    for part, module in parts.items():
        module.register_forward_pre_hook(lambda _, args, part=part: seen.update({part: args[0].shape[-2]}))
    batch = make_batch("qwen3_vl", 0, images=3, words=6)
    assert batch["input_ids"].shape == (1, 32) and len(batch["pixel_values"]) == 64
    batch["labels"][:, :-6] = -100
    with counted_collectives() as counts:
        model(**batch)
    assert seen == {"patches": 32, "tokens": 16}
    assert counts["all_to_all"] == 1 + 2 * 4 + 1  # The features, each layer's attention, and the labelled rows.


@on_ranks(4)
def test_beside_data_parallelism_with_checkpointing():
    # Each way to name the ranks, with context-parallel ranks that are neighbours and that are not.
    mesh, rank = grid(2), dist.get_rank()
    cases = [
        ("qwen3_vl", shard_by_block, {"cp_group": mesh["inner"]}, rank // 2),
        ("omni", ddp, {"cp_group": mesh["outer"], "dp_group": mesh["inner"]}, rank % 2),
    ]
    for name, wrap, groups, replica in cases:
        model = tiny(name)
        handle = patch_model(model, **groups)
        model.activation_checkpointing_enable({"use_reentrant": False})
        assert_follows(model, wrap(model), tiny(name), batches_of(name, MIXED[:3]), replica=replica)
        assert handle.applied == ("balance_encoder", "fuse_loss", "context_parallel") and handle.total.items_moved


@pytest.mark.skipif(IS_2_7, reason="its FSDP2 refuses uneven tensor-parallel shards")
@on_ranks(4)
def test_beside_tensor_parallelism():
    mesh, model = grid(2), tiny("llama")
    patch_model(model, cp_group=mesh["outer"], dp_group=mesh["outer"])
    tensor_parallel(model, mesh["inner"])
    for unit in (model.lm_head, *(layer.mlp for layer in model.model.layers), model):
        torch.distributed.fsdp.fully_shard(unit, mesh=mesh["outer"])
    assert_follows(model, model, tiny("llama"), batches_of("llama", [[{}]] * 3), replica=0)


@on_ranks(2)
def test_padded_packed_and_tiny_batches():
    long, short = make_batch("llama", 0, words=8), make_batch("llama", 1, words=3)
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    ids = torch.cat([long["input_ids"], F.pad(short["input_ids"], (4, 0))])
    padded = {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}
    padded["labels"][1, :5] = -100
    one_token = {"input_ids": ids[:1, :1], "labels": ids[:1, :1], "shift_labels": ids[:1, 1:2]}
    kept = long | {"logits_to_keep": 3, "shift_labels": long["labels"][:, -3:]}
    batches = [padded, packed([long, short]), one_token, long | {"num_items_in_batch": torch.tensor(20)}, kept]
    for name in ("llama", "gemma2"):
        model = cut(name)
        model.activation_checkpointing_enable({"use_reentrant": True})
        assert_follows(model, ddp(model), tiny(name), [[batch | {"use_cache": False}] for batch in batches], replica=0)


@on_ranks(2)
def test_a_loss_mode_on_packed_documents():
    model, stock = cut("qwen3", loss_mode="sample_mean"), tiny("qwen3")
    samples = [make_batch("qwen3", 0, words=4), make_batch("qwen3", 3, words=2)]
    wrapped = ddp(model)
    loss, expected = wrapped(**packed(samples)).loss, step_loss(stock, [[samples]], "sample_mean")
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, stock)


@on_ranks(2)
def test_whatever_needs_the_logits_gets_those_of_the_whole_sequence():
    model, stock, batch = cut("qwen3_vl"), tiny("qwen3_vl"), make_batch("qwen3_vl", 0, images=2)
    prompt = {name: value for name, value in batch.items() if name != "labels"}
    wrapped = ddp(model)
    output, expected = (each(**prompt, output_hidden_states=True) for each in (wrapped, stock))
    assert output.cache is None
    torch.testing.assert_close((output.logits, output.hidden_states), (expected.logits, expected.hidden_states))
    sum(each.logits.sin().mean() + each.hidden_states[1].sin().mean() for each in (output, expected)).backward()
    assert_same_gradients(model, stock)

    model, stock = cut("llama"), tiny("llama")
    for each in (model, stock):
        each.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits / 2)
    with pytest.warns(RuntimeWarning, match="unfused"):
        assert_follows(model, ddp(model), stock, batches_of("llama", [[{}]] * 2), replica=0, is_fused=False)


@on_ranks(2)
def test_evaluation_copies_and_removal():
    model, stock, batch = tiny("qwen2_5_vl"), tiny("qwen2_5_vl").eval(), make_batch("qwen2_5_vl", 0, images=2)
    prompt, before = {name: value for name, value in batch.items() if name != "labels"}, attributes(model)
    handle = patch_model(model, cp_group=dist.group.WORLD, balance_encoder=False)
    twin = copy.deepcopy(model)
    assert_follows(twin, ddp(twin), tiny("qwen2_5_vl"), [[batch]], replica=0)
    assert model.config.to_dict() == stock.config.to_dict()
    with counted_collectives() as counts:
        assert torch.equal(model.eval()(**batch).logits, stock(**batch).logits)
        assert torch.equal(model.generate(**prompt, max_new_tokens=2), stock.generate(**prompt, max_new_tokens=2))
    assert not counts

    handle = patch_model(model, cp_group=dist.group.WORLD, parallel_evaluation=True)
    with counted_collectives() as counts, torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)
    assert counts["all_to_all"] > 0
    handle.remove()
    text = model.model.language_model
    assert attributes(model) == before and text.layers[0].self_attn.config is text.config


@on_ranks(2)
def test_what_cannot_be_cut_raises_on_all_ranks():
    model, rank, batch = cut("llama"), dist.get_rank(), make_batch("llama", 0)
    mistakes = [
        (make_batch("llama", rank), "same shape of the text.* the same whole batch"),
        (make_batch("llama", 3 * rank), "same input_ids"),
        (batch | {"attention_mask": torch.arange(6)[None] >= rank}, "same attention_mask"),
        (batch | {"position_ids": torch.arange(6)[None] % (6 - rank)}, "same position_ids"),
        (batch | ({"labels": None} if rank else {}), "the list of arguments"),
        (batch | ({"output_attentions": True} if rank else {}), "rank 1 .* attention weights"),
        (batch | {"cache": tiny("llama")(**batch).cache}, "cannot continue from a cache"),
    ]
    for inputs, pattern in mistakes:
        with pytest.raises(ValueError, match=pattern):
            model(**inputs)
    assert_follows(model, ddp(model), tiny("llama"), [[batch]], replica=0)
    with pytest.raises(NotImplementedError, match="Qwen3MoeForCausalLM is not known to mix tokens in attention alone"):
        cut("qwen3_moe")
