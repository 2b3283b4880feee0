"""Calls that ask for log-probabilities, entropy and metrics in place of the logits."""

import pickle
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32, recursively_apply
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import pad

from examples.train_dpo_grpo import dpo_loss, grpo_loss
from pymmperf import patch_model
from pymmperf.loss.modes import MODES
from tests.support.grid import grid
from tests.support.padded_batches import collate, free_exchanges, uneven_steps
from tests.support.per_token import EVERYTHING, assert_same_scores, preference_loss, stock_scores
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.stock_models import ADAPTED_HEADS, make_batch, shard_by_block, tensor_parallel, tiny, with_lora
from tests.support.stock_reference import assert_same_gradients, beside_one_process, ddp, packed, step_loss

METRICS = ("entropy", "top1", "mean_logits")


def assert_follows(model, wrapped, stock, steps, replica, is_fused=True):
    def expected_loss(batch):
        return preference_loss(stock_scores(stock, **batch, **EVERYTHING))

    for batches, _ in beside_one_process(model, stock, steps, expected_loss, lr=0.002):
        output = wrapped(**batches[replica], **EVERYTHING)
        preference_loss(output).backward()
        assert (output.logits is None) == is_fused and output.loss is None
        assert_same_scores(output, stock_scores(stock, **batches[replica], **EVERYTHING))
        assert_same_gradients(model, stock)


@pytest.mark.parametrize("fuse_loss", [True, False])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma2", "qwen3_moe"])
def test_values_and_gradients_equal_those_from_the_logits(name, fuse_loss):
    model, steps = tiny(name), uneven_steps(name, 1)[1:]
    patch_model(model, fuse_loss=fuse_loss)
    assert_follows(model, model, tiny(name), steps, 0, fuse_loss)


@pytest.mark.parametrize("flag", ["return_log_probs", "return_entropy", "return_metrics"])
def test_each_flag_gives_its_fields_beside_the_usual_loss(flag):
    model, stock, batch = tiny("qwen3_moe"), tiny("qwen3_moe"), uneven_steps("qwen3_moe", 1)[1][0]
    patch_model(model)
    output, expected = model(**batch, num_items_in_batch=70, **{flag: True}), stock(**batch, num_items_in_batch=70)
    names = {"return_log_probs": ("log_probs",), "return_entropy": ("log_probs", "entropy")}.get(flag, METRICS)
    assert set(output) - {"past_key_values"} == {"loss", "aux_loss", "router_logits", *names}
    assert [output[name].requires_grad for name in names] == [flag != "return_metrics"] * len(names)
    assert_same_scores(output, stock_scores(stock, **batch), names)
    torch.testing.assert_close(output.loss, expected.loss)
    (output.loss + expected.loss).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_the_results_can_be_changed_in_place(name):
    model, batch = tiny("llama"), make_batch("llama", 0)
    patch_model(model)
    log_probs = model(**batch | {name: batch["labels"]}, return_entropy=True).log_probs
    expected = 2 * log_probs
    assert torch.equal(log_probs.mul_(2), expected)


@pytest.mark.parametrize("flag", ["return_log_probs", "return_metrics"])
@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_in_the_mode(mode, flag):
    model, stock = tiny("llama"), tiny("llama")
    samples = [make_batch("llama", seed, words=2 + 5 * seed) for seed in range(3)]
    patch_model(model, loss_mode=mode)
    for batch in (collate(samples), packed(samples)):
        output, expected = model(**batch, **{flag: True}), step_loss(stock, [[samples]], mode)
        torch.testing.assert_close(output.loss, expected)
        (output.loss + expected).backward()
        assert_same_gradients(model, stock, 1e-4)
        assert flag != "return_metrics" or torch.equal(output.top1, stock_scores(stock, **batch).top1)


def test_shifted_labels_kept_logits_tuples_and_no_labelled_token():
    patch_model(model := tiny("llama"))
    batch = make_batch("llama", 0, words=9)
    expected, labels = stock_scores(tiny("llama"), **batch).log_probs, batch["labels"]
    call = partial(model, batch["input_ids"], return_log_probs=True)
    shifted = pad(labels[:, 1:], (0, 1), value=-100)
    torch.testing.assert_close(call(labels=labels, shift_labels=shifted).log_probs, expected.roll(-1, 1))
    torch.testing.assert_close(call(labels=labels[:, -4:], logits_to_keep=4).log_probs[:, 1:], expected[:, -3:])
    torch.testing.assert_close(call(labels=labels, return_dict=False)[1], expected)
    empty = call(labels=torch.full_like(labels, -100), return_metrics=True)
    empty.log_probs.sum().backward()
    assert empty.loss == 0 and not empty.log_probs.any() and (empty.top1 == -1).all()


def test_a_compiled_model_and_an_output_that_is_rebuilt():
    model, stock, batch = tiny("llama"), tiny("llama"), make_batch("llama", 0) | EVERYTHING
    patch_model(model)
    output, expected = torch.compile(model, backend="eager")(**batch), stock_scores(stock, **batch)
    (preference_loss(output) + preference_loss(expected)).backward()
    assert_same_gradients(model, stock)
    for rebuilt in (convert_to_fp32(output), pickle.loads(pickle.dumps(recursively_apply(torch.detach, output)))):
        assert_same_scores(rebuilt, expected)


def test_the_reference_pass_of_a_model_with_adapters():
    model, batch = ADAPTED_HEADS["lora"](tiny("llama", tie_word_embeddings=False)), make_batch("llama", 0)
    handle = patch_model(model)
    with torch.no_grad(), model.disable_adapter():
        output = model.eval()(**batch, **EVERYTHING)
    assert output.logits is None and output.past_key_values is None and handle.calls == {"fuse_loss": 1}
    assert_same_scores(output, stock_scores(tiny("llama", tie_word_embeddings=False), **batch, **EVERYTHING))


def test_rows_with_adapters_of_their_own_are_scored_from_the_logits():
    model, stock = (with_lora(tiny("llama", tie_word_embeddings=False), "lm_head").eval() for _ in range(2))
    batch = collate([make_batch("llama", 0)] * 2) | {"adapter_names": ["default", "__base__"]}
    patch_model(model)
    with pytest.warns(RuntimeWarning, match="chooses adapters by row"):
        assert_same_scores(model(**batch, **EVERYTHING), stock_scores(stock, **batch, **EVERYTHING))


@on_ranks(2)
@pytest.mark.parametrize("wrap, head", [(ddp, None), (shard_by_block, None), (shard_by_block, "lora")])
@free_exchanges()
def test_with_balanced_tokens(wrap, head):
    model, stock = (ADAPTED_HEADS.get(head, lambda x: x)(tiny("qwen3_vl", tie_word_embeddings=False)) for _ in range(2))
    handle, steps = patch_model(model, balance_tokens=True, parallel_evaluation=True), uneven_steps("qwen3_vl", 2)
    wrapped = wrap(model) if head is None else wrap(model.get_base_model())
    assert_follows(model, wrapped, stock, steps, dist.get_rank())
    with torch.no_grad():
        batch = steps[0][dist.get_rank()]
        assert_same_scores(wrapped.eval()(**batch, **EVERYTHING), stock_scores(stock, **batch, **EVERYTHING))
    assert handle.calls["fuse_loss"] == handle.calls["balance_tokens"] == 4 and handle.tokens.last.labels_moved


@on_ranks(2)
def test_with_context_parallelism_or_a_sharded_head():
    model, steps = tiny("qwen2_5_vl"), uneven_steps("qwen2_5_vl", 1)[1:]
    patch_model(model, cp_group=dist.group.WORLD)
    assert_follows(model, ddp(model), tiny("qwen2_5_vl"), steps, 0)
    model, stock = (tiny("gemma2", tie_word_embeddings=False) for _ in range(2))
    patch_model(model)
    assert_follows(model, tensor_parallel(model, grid(2)["inner"]), stock, uneven_steps("gemma2", 1)[1:], 0)


@on_ranks(2)
@pytest.mark.parametrize("balance_tokens", [False, True])
@free_exchanges()
def test_metrics_beside_a_loss_that_counts_the_labels_of_all_ranks(balance_tokens):
    model, stock, samples = tiny("llama"), tiny("llama"), [make_batch("llama", 0, words=n) for n in (3, 40)]
    patch_model(model, loss_mode="sqrt_weighted", balance_tokens=balance_tokens)
    output = (wrapped := ddp(model))(**samples[dist.get_rank()], return_metrics=True)
    (output.loss + step_loss(stock, [[[sample]] for sample in samples], "sqrt_weighted")).backward()
    assert_same_gradients(wrapped.module, stock)
    assert_same_scores(output, stock_scores(stock, **samples[dist.get_rank()]), METRICS)


@on_ranks(2)
def test_fsdp2_does_not_round_the_results_at_the_head():
    model, batch = tiny("llama", tie_word_embeddings=False), make_batch("llama", 0)
    patch_model(model)
    half = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mp_policy=half)
    log_probs = fully_shard(model)(**batch, return_log_probs=True).log_probs
    log_probs.sum().backward()
    assert log_probs.dtype == torch.float32 and not torch.equal(log_probs, log_probs.bfloat16().float())
    assert model.lm_head.weight.grad.to_local().any()


@on_ranks(2)
def test_one_rank_can_score_alone():
    model, batch = tiny("qwen2_vl"), make_batch("qwen2_vl", 0, images=1)
    handle = patch_model(model, balance_tokens=True, loss_mode="token_mean")
    with counted_collectives() as counts:
        for context in (torch.no_grad(), handle.paused()):
            with context:
                output = model(**batch, **EVERYTHING)
            assert_same_scores(output, stock_scores(tiny("qwen2_vl"), **batch, **EVERYTHING))
    assert not counts and handle.calls["fuse_loss"] == 2


@on_ranks(2)
@free_exchanges()
def test_one_ranks_error_leaves_no_rank_waiting():
    handle, rank = patch_model(model := tiny("llama"), balance_tokens=True), dist.get_rank()
    batch = uneven_steps("llama", 2)[0][rank] | EVERYTHING
    for change, message in (
        ({"temperature": 0}, "temperature must be positive"),
        ({"temperature": 1e-9}, "from 1e-6 to 1e6"),
        ({"labels": None}, "need labels"),
        ({"return_metrics": False}, "return_metrics=False"),
    ):
        with pytest.raises(ValueError, match=message):
            model(**batch | (change if rank else {}))
    hook = mock.Mock(side_effect=torch.OutOfMemoryError if rank else None, return_value=None)
    with (
        model.lm_head.register_forward_pre_hook(hook),
        pytest.raises(torch.OutOfMemoryError) if rank else nullcontext(),
    ):
        model(**batch)
    model(**batch)
    assert handle.tokens.last.labels_moved


@on_ranks(2)
@pytest.mark.parametrize("recipe", [dpo_loss, partial(grpo_loss, rewards=torch.tensor([[0.0, 1.0, 0.2, 0.5]]))])
@free_exchanges()
def test_the_examples_recipes_with_shared_prefixes(recipe):
    def answers_to(seed, **prompt):
        sample, rows = make_batch("qwen2_5_vl", seed, **prompt), []
        for length in (2, 9, 4, 3 + 20 * seed):
            ids = torch.cat([sample["input_ids"], answer := torch.randint(90, (1, length))], 1)
            rows.append(sample | {"input_ids": ids, "mm_token_type_ids": pad(sample["mm_token_type_ids"], (0, length))})
            rows[-1]["labels"] = pad(answer, (ids.shape[1] - length, 0), value=-100)
        return collate(rows, "left")

    steps = [[answers_to(0, images=2), answers_to(1, words=20)] for _ in range(3)]
    model, stock, reference, stock_reference = (tiny("qwen2_5_vl") for _ in range(4))
    options = {"balance_tokens": True, "share_prefixes": True}
    handles = patch_model(model, **options), patch_model(reference.eval(), **options, parallel_evaluation=True)
    policy, expected = ddp(model), partial(recipe, partial(stock_scores, stock), partial(stock_scores, stock_reference))
    for batches, losses in beside_one_process(model, stock, steps, expected):
        loss = recipe(policy, reference, batches[dist.get_rank()])
        loss.backward()
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        assert_same_gradients(model, stock)
    assert all(set(handle.calls.values()) == {3} and handle.shared.total.tokens for handle in handles)
