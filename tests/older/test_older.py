"""`patch_model` on real older releases of transformers. `make test-older` runs this on 4.57.0 and on 5.6.0."""

import pytest
import torch
import torch.distributed as dist
import transformers

from pymmperf import patch_model
from pymmperf.loss.modes import MODES
from tests.support.padded_batches import free_exchanges, uneven_steps
from tests.support.ranks import on_ranks
from tests.support.stock_models import IS_4, MODELS, MULTIMODAL, make_batch, shard_by_block, tiny
from tests.support.stock_reference import MIXED, assert_follows, assert_same_gradients, batches_of, ddp
from tests.support.stock_trainer import check_trainer, job, make_trainer

RELEASE = f"transformers {transformers.__version__}"
# The stock InternVL of 4.57 cannot read an inner layer of its encoder.
NAMES = [name for name in MODELS if not (IS_4 and name == "internvl_inner")]
UNBALANCED = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "omni", "llava", "llava_siglip") if IS_4 else ("omni",)
DECODERS = ["qwen2_5_vl", "qwen3_vl", "omni", "smolvlm", "qwen2", "gemma2"]
ALONE = [[{"images": 3, "videos": 1, "clips": 2}], [{}]]


def test_the_release_is_an_older_one():
    assert not hasattr(transformers.Trainer, "loss_is_scaled_for_ga")


@pytest.mark.filterwarnings("error:patch_model")
@pytest.mark.parametrize("name", NAMES)
def test_the_fused_loss(name):
    model = tiny(name)
    assert patch_model(model).applied == ("fuse_loss",)
    assert_follows(model, model, tiny(name), batches_of(name, ALONE), replica=0)


@pytest.mark.parametrize("fuse_loss", [True, False])
def test_a_mode_honours_the_keywords_that_the_stock_model_drops(fuse_loss):
    model, batch = tiny("qwen3_vl"), make_batch("qwen3_vl", 0)
    targets = batch["input_ids"].flip(1)
    expected = torch.nn.functional.cross_entropy(model(**batch).logits[0], targets[0], reduction="sum") / 20
    patch_model(model, loss_mode="token_mean", fuse_loss=fuse_loss)
    torch.testing.assert_close(model(**batch, shift_labels=targets, num_items_in_batch=20).loss, expected)


@on_ranks(2)
@pytest.mark.parametrize("name", [name for name in MULTIMODAL if name in NAMES])
def test_encoders_are_balanced_or_skipped(name):
    model = tiny(name)
    if name in UNBALANCED:
        with pytest.warns(RuntimeWarning, match=f"not balance_encoder, because .*{RELEASE}"):
            handle = patch_model(model)
    else:
        handle = patch_model(model)
    # Without balancing, DDP is as strict as it is with the stock model.
    wrapped = ddp(model, find_unused_parameters=name in UNBALANCED)
    assert_follows(model, wrapped, tiny(name), batches_of(name, MIXED[:3]))
    assert bool(handle.total.items_moved) == (name not in UNBALANCED)


@on_ranks(2)
@pytest.mark.parametrize("name", ["internvl", "idefics3"])
def test_balancing_under_fsdp2_with_checkpointing(name):
    model = tiny(name)
    handle = patch_model(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_follows(model, shard_by_block(model), tiny(name), batches_of(name, MIXED[:3]))
    assert handle.total.items_moved


@on_ranks(2)
@pytest.mark.parametrize("name", DECODERS)
def test_context_parallelism_is_exact_or_refused(name):
    if IS_4 or name == "omni":
        with pytest.raises(NotImplementedError, match=f"cannot run with cp_group: .*{RELEASE}"):
            patch_model(tiny(name), cp_group=dist.group.WORLD)
        return
    for wrap, use_reentrant in ((ddp, None), (shard_by_block, False), (shard_by_block, True)):
        model = tiny(name)
        patch_model(model, cp_group=dist.group.WORLD)
        if use_reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        # With reentrant checkpointing, even the stock model has wrong gradients once FSDP2 runs an encoder twice.
        steps = [[{"images": 3}]] if use_reentrant else ALONE
        assert_follows(model, wrap(model), tiny(name), batches_of(name, steps), replica=0)


@on_ranks(2)
@pytest.mark.parametrize("name", DECODERS)
@free_exchanges()
def test_tokens_are_balanced_or_skipped(name):
    model = tiny(name)
    if IS_4 or name == "omni":
        with pytest.warns(RuntimeWarning, match=f"not balance_tokens, because .*{RELEASE}"):
            assert "balance_tokens" not in patch_model(model, balance_tokens=True).applied
        return
    handle = patch_model(model, balance_tokens=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_follows(model, ddp(model), tiny(name), uneven_steps(name, 2))
    assert handle.calls["balance_tokens"] == 3 and handle.tokens.total.cuts


@on_ranks(2)
@pytest.mark.parametrize("name", ["qwen3_vl", "internvl", "idefics3"])
def test_a_call_of_the_base_model(name):
    model, stock, (batches,) = tiny(name), tiny(name), batches_of(name, MIXED[:1])
    handle = patch_model(model)

    def loss_of(model, batch):
        return model.model(**{key: x for key, x in batch.items() if key != "labels"}).last_hidden_state.sin().mean()

    sum([loss_of(model, batches[dist.get_rank()]), *(loss_of(stock, batch) for batch in batches)]).backward()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(parameter.grad)
    assert_same_gradients(model, stock)
    assert bool(handle.total.items_moved) == (name not in UNBALANCED)


@pytest.mark.parametrize("mode", MODES)
def test_the_trainer_in_one_process(mode):
    check_trainer("qwen3_vl", mode, mode, gets_trainer=True)


@on_ranks(2)
@pytest.mark.parametrize("averages", [True, False])
def test_the_trainer_in_every_mode(averages):
    for name, mode in zip(("llama", "qwen2", "internvl", "idefics3", "gemma2"), MODES, strict=True):
        check_trainer(name, mode, mode, gets_trainer=True, average_tokens_across_devices=averages)


@on_ranks(2)
@pytest.mark.parametrize("averages", [True, False])
def test_a_trainer_that_is_made_after_the_patch(averages):
    options = {"gets_trainer": False, "average_tokens_across_devices": averages}
    check_trainer("internvl", "token_mean", "token_mean" if averages else "token_mean of each rank", **options)
    check_trainer("llama", "sample_mean", "sample_mean", **options)


def test_only_a_patched_model_changes_the_count_of_labels():
    model, batch = tiny("llama"), make_batch("llama", 0)
    handle, shifted = patch_model(model, loss_mode="token_mean"), batch | {"shift_labels": batch["labels"][:, :2]}
    with job() as folder:
        trainer = make_trainer(model, [batch], folder)
        batches, count = trainer.get_batch_samples(iter([batch, shifted, batch]), 2, "cpu")
        assert batches[0] is batch and batches[1] is shifted and count == 5 + 2
        handle.remove()
        assert trainer.get_batch_samples(iter([batch]), 2, "cpu")[1] == 6
