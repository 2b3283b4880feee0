"""`patch_model` on real older releases of transformers. `make test-older` runs this on 4.57.0 and on 5.6.0."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers

from pymmperf import patch_model
from pymmperf.integrations.transformers.registry import find_model
from pymmperf.loss.modes import MODES
from tests.support.batch_kinds import BATCHES, PACKED
from tests.support.padded_batches import collate, free_exchanges, uneven_steps
from tests.support.per_token import EVERYTHING, assert_same_scores, preference_loss, stock_scores
from tests.support.ranks import on_ranks
from tests.support.stock_models import (
    ADAPTED_HEADS,
    IS_4,
    MODELS,
    MULTIMODAL,
    QWEN_VL,
    make_batch,
    shard_by_block,
    tiny,
)
from tests.support.stock_reference import MIXED, assert_follows, assert_same_gradients, batches_of, ddp
from tests.support.stock_trainer import check_trainer, job, make_trainer

RELEASE = f"transformers {transformers.__version__}"
# The stock InternVL of 4.57 cannot read an inner layer of its encoder, and its Qwen3-Omni fails on the router's loss.
NAMES = [name for name in MODELS if not (IS_4 and name in ("internvl_inner", "omni3"))]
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


@pytest.mark.parametrize("options", [{}, {"loss_mode": "micro_batch_mean", "fuse_loss": False}])
def test_gemma_3_still_leaves_out_labels_at_padding(options):
    model, batch = tiny("gemma3_vl"), collate([make_batch("gemma3_vl", 0, images=1), make_batch("gemma3_vl", 1)])
    batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"] == 0, 7)
    patch_model(model, **options)
    assert_follows(model, model, tiny("gemma3_vl"), [[batch]], replica=0, is_fused=not options)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "omni", "gemma3_vl", "llava"])
def test_log_probabilities_under_adapters_on_the_head(name):
    model, stock = (ADAPTED_HEADS["lora"](tiny(name, tie_word_embeddings=False)) for _ in range(2))
    batch = uneven_steps(name, 1)[1][0] | EVERYTHING
    patch_model(model, balance_tokens=True)
    output, expected = model(**batch), stock_scores(stock, **batch)
    (preference_loss(output) + preference_loss(expected)).backward()
    assert output.logits is None
    assert_same_scores(output, expected)
    assert_same_gradients(model, stock, 2e-4)


@on_ranks(2)
@pytest.mark.parametrize("name", [name for name in MULTIMODAL if name in NAMES])
def test_encoders_are_balanced(name):
    model = tiny(name)
    handle = patch_model(model, balance_encoder=True)
    assert_follows(model, ddp(model), tiny(name), batches_of(name, MIXED[:3]))
    assert handle.total.items_moved


@on_ranks(2)
@pytest.mark.parametrize("name", NAMES)
@free_exchanges()
def test_tokens_are_balanced(name):
    model = tiny(name)
    handle = patch_model(model, balance_tokens=True)
    assert not handle.skipped
    assert_follows(model, ddp(model), tiny(name), uneven_steps(name, 2))
    assert handle.calls["balance_tokens"] == 3 and handle.tokens.total.bytes_moved


@on_ranks(2)
@pytest.mark.parametrize("name", NAMES)
def test_context_parallelism(name):
    model = tiny(name)
    if not find_model(model).family.context_parallel:
        return  # On no release.
    handle = patch_model(model, cp_group=dist.group.WORLD)
    assert_follows(model, ddp(model), tiny(name), batches_of(name, ALONE), replica=0)
    assert handle.calls["context_parallel"] == 2


@on_ranks(2)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "omni", "llava", "idefics3", "gemma3"])
@pytest.mark.parametrize("use_reentrant", [False, True])
@free_exchanges()
def test_under_fsdp2_with_checkpointing(name, use_reentrant):
    # With reentrant checkpointing, even the stock model has wrong gradients once FSDP2 runs an encoder twice.
    media = {"images": 3} if use_reentrant else ALONE[0][0]
    for options, replica in (({"cp_group": dist.group.WORLD}, 0), ({"balance_tokens": True}, None)):
        model, stock = tiny(name), tiny(name)
        handle = patch_model(model, **options)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        steps = batches_of(name, [[media | {"words": 30}, {}][: 2 if replica is None else 1]] * 2)
        steps = [[collate([batch]) for batch in step] for step in steps]
        assert_follows(model, shard_by_block(model), stock, steps, replica=replica)
        assert set(handle.calls.values()) == {2}


@pytest.mark.filterwarnings("ignore:pymmperf does not apply")
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gemma3", "qwen2_5_vl", "qwen3_vl", "omni", "llava"])
def test_padded_and_packed_batches_get_the_stock_result(name):
    model, stock = tiny(name), tiny(name)
    handle = patch_model(model, balance_tokens=True)
    kinds = ["right", "left", "packed", "packed, with a cache", "packed, with bounds", "blocks"]
    batches = [BATCHES[kind] for kind in kinds if name != "omni" or kind != "blocks"]
    if name in QWEN_VL:
        image = make_batch(name, 0, images=1) | {"use_cache": False}
        batches += [PACKED | {"position_ids": PACKED["position_ids"].expand(rows, 1, -1)} for rows in (3, 4)] + [image]
    assert_follows(model, model, stock, [[batch] for batch in batches], replica=0)
    assert handle.calls["balance_tokens"] >= len(batches) - 1


def test_rotary_frequencies_that_follow_the_batchs_length():
    config = tiny("llama", max_position_embeddings=8).config
    config.rope_scaling = (config.rope_scaling or {}) | {"rope_type": "dynamic", "factor": 2.0}
    model = transformers.LlamaForCausalLM(config)
    patch_model(model, balance_tokens=True)
    with pytest.warns(RuntimeWarning, match="rotary frequencies"):
        model(**BATCHES["right"])


@on_ranks(2)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "llava", "gemma3"])
@free_exchanges()
def test_hidden_states_are_the_stock_ones_or_refused(name):
    batch = collate([make_batch(name, 0, images=1, words=30)]) | {"output_hidden_states": True}
    expected, is_refused = tiny(name)(**batch).hidden_states, IS_4 and name == "qwen3_vl"
    patch_model(model := tiny(name), cp_group=dist.group.WORLD)
    with pytest.raises(ValueError, match=f"hidden_states in {RELEASE}") if is_refused else nullcontext():
        torch.testing.assert_close(model(**batch).hidden_states, expected)
    batch = collate([make_batch(name, 0, words=3 + 30 * dist.get_rank())]) | {"output_hidden_states": True}
    patch_model(model := tiny(name), balance_tokens=True)
    with pytest.warns(RuntimeWarning, match="hidden_states are asked for") if is_refused else nullcontext():
        torch.testing.assert_close(model(**batch).hidden_states, tiny(name)(**batch).hidden_states)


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
    assert handle.total.items_moved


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
