"""`balance_tokens` on ranks, against the stock model that runs every rank's padded batch in one process."""

import re
from dataclasses import replace
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from pymmperf import loss_denominator, patch_model, register_family
from pymmperf.balance.tokens.layout import TokenLayout
from pymmperf.context_parallel.documents import find_documents
from pymmperf.integrations.transformers import registry
from pymmperf.loss.modes import MODES
from tests.support.flash_reference import as_flash_attention, with_flash_attention
from tests.support.grid import grid
from tests.support.helpers import gradients
from tests.support.older_torch import IS_2_7
from tests.support.out_of_memory import running_out_of_memory, skips_step
from tests.support.padded_batches import collate, free_exchanges, uneven_steps
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import MODELS, RECURRENT, make_batch, shard_by_block, tensor_parallel, tiny, with_lora
from tests.support.stock_reference import assert_follows, packed, step_loss
from tests.support.training import assert_same_gradients, beside_one_process, ddp


def balanced(name, **options):
    model = tiny(name)
    return model, patch_model(model, balance_tokens=True, **options)


@on_ranks(2)
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("internvl_inner", "llava_siglip")])
@free_exchanges()
def test_every_family(name):
    model, handle = balanced(name)
    assert_follows(model, ddp(model), tiny(name), uneven_steps(name, 2))
    total = handle.tokens.total
    assert handle.calls["balance_tokens"] == 3 and total.items_moved and total.padding_dropped and total.labels_moved
    assert total.imbalance_before > 1.8 and bool(total.cuts) == (name not in RECURRENT)
    assert total.imbalance_after < (1.75 if name in RECURRENT else 1.05)


def with_frozen_decoder(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("multi_modal_projector" in name or "lm_head" in name)
    return model


def checkpointed(model, use_reentrant):
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


def with_wrappers(model, kind):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith(kind))
    return model


SETUPS = {
    "FSDP2, checkpointed": ("qwen3_vl", None, lambda model: shard_by_block(checkpointed(model, False))),
    "FSDP2, reentrant": ("gemma3", None, lambda model: shard_by_block(checkpointed(model, True))),
    "DDP, reentrant": ("internvl", None, lambda model: ddp(checkpointed(model, True))),
    "LoRA": ("qwen3_vl", lambda model: with_lora(model, "q_proj", "down_proj"), lambda x: ddp(checkpointed(x, False))),
    "frozen decoder": ("llava", with_frozen_decoder, ddp),
}


@on_ranks(4)
@pytest.mark.parametrize("setup", SETUPS)
@free_exchanges()
def test_training_setups(setup):
    name, prepare, wrap = SETUPS[setup]
    model, stock = (each if prepare is None else prepare(each) for each in (tiny(name), tiny(name)))
    handle = patch_model(model, balance_tokens=True)
    assert_follows(model, wrap(model), stock, uneven_steps(name, 4))
    assert handle.tokens.total.calls == 3 and handle.tokens.total.cuts > 3


@on_ranks(2)
@pytest.mark.parametrize("kind", ["DecoderLayer", "LlamaModel"])
@free_exchanges()
def test_checkpoint_wrappers(kind):
    (model, handle), stock = balanced("llama"), tiny("llama")
    wrapped = ddp(with_wrappers(model, kind))
    for batches, losses in beside_one_process(model, stock, uneven_steps("llama", 2), lambda x: stock(**x).loss):
        loss = wrapped(**batches[dist.get_rank()]).loss
        loss.backward()
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        assert_same_gradients(model, stock, by_name=False)
    assert handle.tokens.total.calls == 3 and handle.tokens.total.cuts


@on_ranks(2)
@free_exchanges()
def test_compiled_layers_are_not_compiled_again_for_each_plan():
    (model, handle), graphs, steps = balanced("llama"), [], uneven_steps("llama", 2)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(backend=backend, dynamic=True)
    wrapped, stock = DistributedDataParallel(model), tiny("llama")
    assert_follows(model, wrapped, stock, steps[:1])
    count = len(graphs)
    assert_follows(model, wrapped, stock, steps[1:])
    assert len(graphs) == count > 0 and handle.tokens.total.cuts


@on_ranks(4)
@free_exchanges()
def test_one_long_sample_takes_less_than_half_of_the_memory():
    def saved_bytes(model):
        storages, batch = {}, make_batch("llama", 0, words=16 if dist.get_rank() else 128)

        def save(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            _kept = model(**batch)
        dist.all_reduce(total := torch.tensor(sum(storages.values())), dist.ReduceOp.MAX)
        return total

    patch_model(model := tiny("llama", intermediate_size=128), balance_tokens=True)
    assert saved_bytes(model) < 0.5 * saved_bytes(tiny("llama", intermediate_size=128))


@on_ranks(2)
@free_exchanges()
def test_parallel_evaluation():
    (model, handle), batch = (
        balanced("qwen2_vl", parallel_evaluation=True),
        uneven_steps("qwen2_vl", 2)[1][dist.get_rank()],
    )
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**batch).loss, tiny("qwen2_vl").eval()(**batch).loss)
    assert handle.tokens.last.items_moved


@on_ranks(2)
@pytest.mark.parametrize("is_sharded", [False, True])
@free_exchanges()
def test_autocast_and_mixed_precision(is_sharded):
    (model, handle), stock, batches = balanced("qwen2_5_vl"), tiny("qwen2_5_vl"), uneven_steps("qwen2_5_vl", 2)[0]
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    wrapped = shard_by_block(model, mp_policy=policy) if is_sharded else ddp(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss, losses = wrapped(**batches[dist.get_rank()]).loss, torch.stack([stock(**x).loss for x in batches])
    (loss + losses.mean()).backward()
    torch.testing.assert_close(loss, losses[dist.get_rank()], rtol=0.01, atol=0)
    ours, theirs = (torch.cat([x.flatten() for x in gradients(each).values()]) for each in (model, stock))
    assert (
        (ours - theirs).norm() < (0.06 if is_sharded else 0.03) * theirs.norm()
        and handle.tokens.last.cuts
        and handle.tokens.last.labels_moved
    )


@on_ranks(2)
@pytest.mark.parametrize("name, npu_mode", [("gemma2", None), ("qwen3_vl", None), ("llama", 3), ("llama", 2)])
@free_exchanges()
def test_flash_attention_and_the_npus(name, npu_mode):
    model, stock = with_flash_attention(tiny(name)), with_flash_attention(tiny(name))
    with as_flash_attention(npu_mode):
        handle = patch_model(model, balance_tokens=True)
        assert_follows(model, ddp(model), stock, uneven_steps(name, 2, "left"))
        assert ("documents are not cut, because NPU_FA2_SPARSE_MODE" in str(handle)) == (npu_mode == 2)
    assert handle.calls["balance_tokens"] == 3 and handle.tokens.total.items_moved
    assert (handle.tokens.total.cuts == 0) == (npu_mode == 2)


@on_ranks(2)
@pytest.mark.parametrize("mode", MODES)
@free_exchanges()
def test_each_rank_keeps_its_loss_and_its_factor_while_accumulating(mode):
    (model, handle), stock, rank = balanced("qwen2", loss_mode=mode), tiny("qwen2"), dist.get_rank()
    words = [[(60, 9, 3), (4,)], [(2, 1), (50, 5)]]
    samples = [[[make_batch("qwen2", n, words=n) for n in each] for each in own] for own in words]
    batches = [collate(samples[rank][0]), packed(samples[rank][1])]
    bounds = [find_documents(batch).bounds for batch in batches]
    denominator = loss_denominator([batch["labels"] for batch in batches], mode=mode, cu_seqlens=bounds)
    wrapped = ddp(model)
    with wrapped.no_sync():
        wrapped(**batches[0], loss_denominator=denominator).loss.backward()
    wrapped(**batches[1], loss_denominator=denominator).loss.backward()
    step_loss(stock, samples, mode).backward()
    assert_same_gradients(model, stock)
    assert handle.tokens.total.labels_moved > handle.tokens.last.labels_moved > 0

    # With no denominator, and a factor that differs between ranks. The reference is a patch that moves nothing.
    patch_model(stock, loss_mode=mode)
    wrapped_stock = ddp(stock)
    losses = [each(**batches[0]).loss for each in (wrapped, wrapped_stock)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        (loss * (3 - 4 * rank)).backward()
    assert_same_gradients(model, stock, 2e-4)


@on_ranks(2)
@pytest.mark.parametrize("name, calls_base", [("qwen3_vl", False), ("qwen3_vl", True), ("qwen3_moe", False)])
@free_exchanges()
def test_owners_get_their_hidden_states_logits_and_router_logits(name, calls_base):
    (model, handle), stock, rank = balanced(name, fuse_loss=False), tiny(name), dist.get_rank()
    batches = [{key: x for key, x in batch.items() if key != "labels"} for batch in uneven_steps(name, 2)[1]]

    def outputs_of(model, batch):
        output = (model.model if calls_base else model)(**batch, output_hidden_states=True)
        routers = [x.view(*batch["input_ids"].shape, -1) for x in output.get("router_logits", ())]
        main = output.last_hidden_state if calls_base else output.logits
        return [x[batch["attention_mask"] == 1] for x in (main, *output.hidden_states, *routers)]

    ours, theirs = outputs_of(model, batches[rank]), [outputs_of(stock, batch) for batch in batches]
    torch.testing.assert_close(ours, theirs[rank], rtol=1e-4, atol=1e-4)
    # The ranks use different outputs.
    (ours[2 * rank].sin().mean() + theirs[0][0].sin().mean() + theirs[1][2].sin().mean()).backward()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, stock)
    assert handle.tokens.last.items_moved


@on_ranks(4)
@pytest.mark.parametrize("wrap", [ddp, shard_by_block])
@free_exchanges()
def test_ranks_with_no_tokens(wrap):
    (model, handle), stock = balanced("qwen3"), tiny("qwen3")
    nothing = {"input_ids": torch.zeros(1, 3, dtype=torch.int64), "attention_mask": torch.zeros(1, 3)}
    batch, nothing = make_batch("qwen3", 0, words=2), nothing | {"labels": torch.full((1, 3), -100)}
    steps = [[batch, nothing, nothing, nothing], [nothing, nothing, nothing, batch], [nothing, batch, nothing, nothing]]
    assert_follows(model, wrap(model), stock, [[x | {"num_items_in_batch": 2} for x in step] for step in steps])
    assert handle.tokens.last.items == 3 and handle.tokens.last.cuts


@on_ranks(2)
def test_collectives_and_work_with_the_real_costs():
    model, rank, seen = tiny("llama", intermediate_size=512), dist.get_rank(), []
    handle = patch_model(model, balance_tokens=True)
    model.model.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: seen.append((args[0].shape[:2], kwargs["attention_mask"])), with_kwargs=True
    )
    model(**(even := collate([make_batch("llama", 0)] * 3)))
    with counted_collectives() as counts:
        model(**even).loss.backward()
    assert counts == {"all_gather": 1} and seen[-1] == ((3, 6), None) and not handle.tokens.last.items_moved

    batch = collate([make_batch("llama", 0, words=words) for words in ([99, 9], [9])[rank]])
    with counted_collectives() as counts, torch.profiler.profile() as profile:
        model(**batch)
    assert counts == {"all_gather": 1, "all_to_all": 2 + 2 + 2}  # The decoder's ends, its layers, and the head.
    assert abs(seen[-1][0].numel() - 60) < 6 and seen[-1][1].numel() == 1
    phases = {f"pymmperf::tokens.{name}" for name in ("plan", "dispatch", "attention", "combine")}
    assert phases <= {event.name for event in profile.events()}
    assert re.fullmatch(
        r"busiest rank 3\.\d+ -> 1\.0\d .* of 120 tokens.* 1 cuts; dropped 90 .*", str(handle.tokens.last)
    )


@on_ranks(2)
@free_exchanges()
def test_one_rank_with_a_bad_or_unsuitable_batch():
    (model, handle), rank, batches = balanced("llama"), dist.get_rank(), uneven_steps("llama", 2)[1]
    with pytest.raises(ValueError, match=r"rank 1 .* position_ids must end in the text's shape"):
        model(**batches[rank], position_ids=torch.arange(3)[None] if rank else None)
    steps = [[batches[0] | {"labels": batches[0]["input_ids"]}, batches[1]], batches]
    steps.append([batches[0], batches[1] | {"output_hidden_states": True}])
    with pytest.warns(RuntimeWarning) as caught:
        assert_follows(model, ddp(model), tiny("llama"), steps)
    assert "predicted from padding" in str(caught[0].message) and "differ from another" in str(caught[1].message)
    assert (handle.calls["balance_tokens"], handle.tokens.total.stock_calls) == (1, 2)
    with pytest.raises(ValueError, match="does not combine with cp_group"):
        balanced("llama", cp_group=dist.group.WORLD)


@on_ranks(2)
@pytest.mark.parametrize(
    "path", ["model.visual.merger", *(f"model.language_model.{x}" for x in ("layers.0", "layers.1.mlp")), "lm_head"]
)
@free_exchanges()
def test_a_rank_that_raises_lets_the_others_finish(path):
    (model, _), rank, steps = balanced("qwen3_vl"), dist.get_rank(), uneven_steps("qwen3_vl", 2)
    model(**steps[1][rank])  # Until an encoder has run once, its errors are raised on all ranks.
    hook = mock.Mock(side_effect=torch.OutOfMemoryError) if rank else lambda *_: None
    with model.get_submodule(path).register_forward_pre_hook(hook):
        if rank:
            with pytest.raises(torch.OutOfMemoryError):
                model(**steps[1][rank])
        else:
            assert model(**steps[1][rank]).loss.isnan()
    assert_follows(model, ddp(model), tiny("qwen3_vl"), steps[:1])


@on_ranks(2)
@free_exchanges()
def test_a_rank_that_raises_in_its_first_call_while_keys_are_on_their_way():
    (model, _), rank, steps = balanced("gemma3"), dist.get_rank(), uneven_steps("gemma3", 2)
    with torch.autocast("cpu", torch.bfloat16):
        if rank:
            failing = mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=torch.OutOfMemoryError)
            with failing, pytest.raises(torch.OutOfMemoryError):
                model(**steps[1][rank])
        else:
            assert model(**steps[1][rank]).loss.isnan()
    assert_follows(model, ddp(model), tiny("gemma3"), steps[:1])


@on_ranks(2)
@free_exchanges()
def test_a_recurrent_family_gets_whole_documents():
    model, handle = balanced("qwen3_5_text")
    assert "documents are not cut, because linear_attn mixes tokens" in str(handle)
    steps = [uneven_steps("llama", 2, "left")[1], [packed([make_batch("llama", 0), make_batch("llama", 1)])] * 2]
    for batch in steps[0]:
        batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    with pytest.warns(RuntimeWarning, match="carry their state .* pass cu_seq_lens_q and seq_idx"):
        assert_follows(model, ddp(model), tiny("qwen3_5_text"), steps)
    assert handle.calls["balance_tokens"] == 1 and handle.tokens.total.items_moved and not handle.tokens.total.cuts


@on_ranks(2)
@free_exchanges()
def test_linear_attention_does_not_leak_between_packed_documents():
    """The reference runs each document alone. With a unit inside linear attention, ranks must call it equally often."""
    (model, handle), stock = balanced("qwen3_5_text", loss_mode="token_mean"), tiny("qwen3_5_text")
    samples = [[make_batch("llama", n, words=n) for n in words] for words in ((90, 3, 20, 80), (4, 5))]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": each["input_ids"][0].tolist()} for each in samples[dist.get_rank()]])
    fully_shard(model.model.layers[0].linear_attn.out_proj)
    fully_shard(checkpointed(model, False))(**batch, use_cache=False).loss.backward()
    step_loss(stock, [[own] for own in samples], "token_mean").backward()
    assert_same_gradients(model, stock)
    assert handle.tokens.last.items_moved


@pytest.mark.skipif(IS_2_7, reason="its FSDP2 refuses uneven tensor-parallel shards")
@on_ranks(4)
@free_exchanges()
def test_beside_tensor_parallelism():
    mesh, model = grid(2), tiny("llama")
    handle = patch_model(model, balance_tokens=True, dp_group=mesh["outer"])
    tensor_parallel(model, mesh["inner"])
    for unit in (model.lm_head, *(layer.mlp for layer in model.model.layers), model):
        fully_shard(unit, mesh=mesh["outer"])
    assert_follows(model, model, tiny("llama"), uneven_steps("llama", 2), replica=dist.get_rank() // 2)
    assert handle.tokens.total.cuts


@on_ranks(2)
@free_exchanges()
@pytest.mark.parametrize("kind", ["autocast inside", "unused window", "after the exchange"])
def test_a_rank_that_raises_sends_what_the_others_expect(kind):
    model, rank = tiny("llama", **({"sliding_window": 3} if kind == "unused window" else {})), dist.get_rank()
    if kind == "autocast inside":  # As accelerate leaves it.
        model._original_forward = model.forward
        model.forward = MethodType(torch.autocast("cpu", torch.bfloat16)(model.forward.__func__), model)
    handle, batch = patch_model(model, balance_tokens=True), uneven_steps("llama", 2)[2][rank]
    expected, copy_runs = model(**batch).loss, TokenLayout._copy_runs
    assert handle.tokens.last.cuts and handle.tokens.last.labels_moved

    def fail_to_unpack(x, table, span, *rest):
        if rank == 1 and span == 1:
            raise torch.OutOfMemoryError
        return copy_runs(x, table, span, *rest)

    if kind == "after the exchange":
        failure = mock.patch.object(TokenLayout, "_copy_runs", staticmethod(fail_to_unpack))
    else:
        failure = running_out_of_memory(model.model.layers[0], rank == 1)
    with failure:
        assert skips_step(lambda: model(**batch))[0] == (rank == 1)
    assert model(**batch).loss == expected


@on_ranks(2)
@free_exchanges()
@pytest.mark.filterwarnings("ignore:patch_model")
@pytest.mark.parametrize("trained", ["projector", "embed_tokens"])
def test_embeddings_that_need_a_gradient_on_one_rank_only(trained):
    model, stock = tiny("llava"), tiny("llava")
    for name, parameter in (*model.named_parameters(), *stock.named_parameters()):
        parameter.requires_grad_(trained in name or ("language_model" in name and "q_proj" in name))
    batches = [make_batch("llava", 0, images=1, words=40), make_batch("llava", 1)]
    if trained == "embed_tokens":
        batches[1]["inputs_embeds"] = stock.get_input_embeddings()(batches[1].pop("input_ids")).detach()
    with mock.patch.dict(registry._registered):
        if trained == "projector":  # No tower is described, as for Pixtral's.
            register_family(type(model), replace(registry.find_model(model).family, towers=()))
        handle = patch_model(model, balance_tokens=True, balance_encoder=False)
    assert_follows(model, ddp(model, find_unused_parameters=True), stock, [batches])
    assert handle.tokens.last.items_moved
