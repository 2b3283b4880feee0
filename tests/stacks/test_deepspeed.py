"""DeepSpeed's ZeRO 1 to 3 on two CPU ranks, against the stock model in one process."""

import os
from contextlib import contextmanager
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from pymmperf import PatchCallback, patch_model
from tests.support.padded_batches import collate, free_exchanges, uneven_steps
from tests.support.per_token import EVERYTHING, assert_same_scores, preference_loss, stock_scores
from tests.support.ranks import on_ranks
from tests.support.stock_models import ADAPTED_HEADS, MODELS, MULTIMODAL, make_batch, tiny
from tests.support.stock_reference import MIXED, batches_of
from tests.support.stock_trainer import RATE, assert_trained_as, job, make_trainer, samples_of

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is optional, and takes minutes to build.


def config(stage):
    """No parameter is small enough to stay gathered, or is kept for its next use, and there are many buckets."""
    zero = {"stage": stage, "reduce_bucket_size": 2000}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_prefetch_bucket_size": 500}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "gradient_clipping": 0.0}


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=RATE)


@contextmanager
def engine_of(model, stage, **more):
    with job():
        settings = config(stage) | {"zero_allow_untested_optimizer": True, **more}
        engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=settings)
        yield engine


def gathered(model):
    return deepspeed.zero.GatheredParameters(list(model.parameters()))


def fused_loss(model, batch):
    output = model(**batch)
    assert output.logits is None
    return output.loss


def stock_loss(model, batch):
    return model(**batch).loss


def assert_trains_as(model, stock, stage, steps, loss_of=fused_loss, expected_of=stock_loss):
    optimizer = sgd(stock)
    with engine_of(model, stage) as engine:
        for batches in steps:
            losses = torch.stack([expected_of(stock, batch) for batch in batches])
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            loss = loss_of(engine, batches[dist.get_rank() % len(batches)])
            engine.backward(loss)
            engine.step()
            torch.testing.assert_close(loss, losses[dist.get_rank() % len(batches)], rtol=1e-4, atol=1e-4)
        assert (model.get_output_embeddings().weight.numel() == 0) == (stage == 3)
        with gathered(model):
            torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)


@on_ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", MULTIMODAL)
def test_every_family_with_trainable_towers(name, stage):
    handle = patch_model(model := tiny(name), balance_encoder=True)
    assert_trains_as(model, tiny(name), stage, batches_of(name, MIXED[:4]))
    assert handle.total.items_moved


@on_ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["qwen3_vl", "llava", "omni", "qwen3_5"])
@free_exchanges()
def test_balanced_tokens_with_checkpointing(name, stage):
    model, stock = (tiny(name, tie_word_embeddings=stage != 2) for _ in range(2))
    handle = patch_model(model, balance_tokens=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_as(model, stock, stage, uneven_steps(name, 2))
    assert handle.calls["balance_tokens"] == 3 and handle.tokens.total.labels_moved


def partitioned(stock):
    """As `from_pretrained` returns it once `TrainingArguments` has a ZeRO-3 config: with no hooks yet to gather it."""
    with job(), deepspeed.zero.Init(config_dict_or_path=config(3), dtype=torch.float32):
        model = type(stock)(stock.config)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(stock.state_dict())
    return model.train()


@on_ranks(2)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "llava_next"])
@free_exchanges()
def test_a_model_that_is_partitioned_before_the_patch(name):
    handle = patch_model(model := partitioned(tiny(name)), balance_tokens=True, share_prefixes=True)
    steps = [[make_batch(name, 0, images=2, words=30)] * 2, [make_batch(name, 1)]]
    assert_trains_as(model, tiny(name), 3, [[collate(steps[0]), collate(steps[1])]] * 3)
    assert not handle.skipped and handle.calls["balance_tokens"] == 3
    assert bool(handle.shared.total.items) == (dist.get_rank() == 0)


@on_ranks(2)
def test_a_partitioned_model_of_no_family_says_why_it_stays_unfused():
    stock = transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**MODELS["llama"][1]))
    with pytest.warns(RuntimeWarning, match="ZeRO-3 has partitioned .* register_family"):
        assert patch_model(partitioned(stock)).applied == ()


@on_ranks(2)
@free_exchanges()
def test_bf16_under_zero_3():
    losses = []
    for options in ({"balance_tokens": True}, None):
        model = tiny("qwen2_5_vl")
        if options is not None:
            patch_model(model, **options)
        with engine_of(model, 3, bf16={"enabled": True}) as engine:
            for _ in range(3):  # The stock model needs an image on every rank.
                batch = collate([make_batch("qwen2_5_vl", 0, images=1, words=3 + 40 * dist.get_rank())])
                losses.append(engine(**batch).loss)
                engine.backward(losses[-1])
                engine.step()
    assert losses[2] < 0.9 * losses[0]
    torch.testing.assert_close(losses[:3], losses[3:], rtol=0.02, atol=0)


@on_ranks(2)
def test_context_parallelism_under_zero_3():
    handle = patch_model(model := tiny("qwen2_5_vl"), cp_group=dist.group.WORLD)
    assert_trains_as(model, tiny("qwen2_5_vl"), 3, batches_of("qwen2_5_vl", [[{"images": 3}], [{}], [{"videos": 1}]]))
    assert handle.calls["context_parallel"] == 3


@on_ranks(2)
@pytest.mark.parametrize("kind", ADAPTED_HEADS)
@free_exchanges()
def test_an_adapted_head_under_zero_3(kind):
    model, stock = (ADAPTED_HEADS[kind](tiny("qwen2_5_vl", tie_word_embeddings=False)) for _ in range(2))
    patch_model(model, balance_tokens=True)
    assert_trains_as(model, stock, 3, uneven_steps("qwen2_5_vl", 2))


@on_ranks(2)
@pytest.mark.parametrize("head", [None, "lora"])
@free_exchanges()
def test_log_probabilities_under_zero_3(head):
    model, stock = (ADAPTED_HEADS.get(head, lambda x: x)(tiny("qwen2_5_vl")) for _ in range(2))
    handle, steps = patch_model(model, balance_tokens=True, parallel_evaluation=True), uneven_steps("qwen2_5_vl", 2)

    def loss_of(engine, batch):
        with torch.no_grad():
            before = engine(**batch, **EVERYTHING)
        assert_same_scores(output := engine(**batch, **EVERYTHING), before)
        return preference_loss(output)

    def expected_of(stock, batch):
        return preference_loss(stock_scores(stock, **batch, **EVERYTHING))

    assert_trains_as(model, stock, 3, steps, loss_of, expected_of)
    assert handle.calls["fuse_loss"] == handle.calls["balance_tokens"] == 6


@on_ranks(2)
@pytest.mark.parametrize("name, stage", [("qwen2_5_vl", 1), ("omni", 2), ("llava", 3), ("omni", 3)])
@free_exchanges()
def test_under_the_trainer(name, stage):
    model, samples = tiny(name), samples_of(name, 12)
    # Left to itself, accelerate starts DeepSpeed only on accelerators.
    on_gloo = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
    with job() as folder, on_gloo:
        settings = config(stage) | {"gradient_accumulation_steps": "auto"}
        trainer = make_trainer(model, samples, folder, deepspeed=settings, use_cpu=False)
        trainer.add_callback(callback := PatchCallback(balance_tokens=True, loss_mode="token_mean"))
        trainer.train()
        handle = callback.handle
        unset_hf_deepspeed_config()
        assert trainer.model_wrapped.zero_optimization_stage() == stage and set(handle.calls.values()) == {6}
        with gathered(model):
            assert_trained_as(trainer, name, samples, "token_mean")
