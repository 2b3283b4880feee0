"""TRL's trainers with its own collators, against themselves without the patch."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset, Image, List
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import pymmperf
from tests.stacks.job import ARGUMENTS, SAMPLES, SPECIAL, assert_same_run, conversation, write_checkpoint
from tests.support.padded_batches import free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_trainer import fsdp_on_cpu, job

METRICS = {
    "sft": ("loss", "entropy", "mean_token_accuracy", "num_tokens", "eval_loss", "eval_mean_token_accuracy"),
    "dpo": ("loss", "entropy", "rewards/margins", "logps/chosen", "logits/chosen", "mean_token_accuracy"),
    "grpo": ("loss", "entropy", "reward", "kl"),
}
METRICS["lora dpo"] = METRICS["dpo"]
# Beside the six micro-batches: evaluation, or the reference's passes with the adapters turned off.
FUSED_CALLS = {"sft": 6 + 2, "dpo": 6, "grpo": 6, "lora dpo": 6 + 6}


def dataset(kind, count=SAMPLES):
    """Stock GRPO and FSDP2 cannot mix prompts with and without images. They get the odd seeds, which have some."""
    rows, has_images = [], kind in ("grpo", "fsdp dpo")
    for images, question, *answers in map(conversation, range(1, 2 * count, 2) if has_images else range(count)):
        chosen, rejected = ([{"role": "assistant", "content": answer}] for answer in answers)
        own = {"dpo": {"chosen": chosen, "rejected": rejected}, "grpo": {}}.get(
            kind.split()[-1], {"completion": chosen}
        )
        rows.append({"images": images, "prompt": [{"role": "user", "content": question}], **own})
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(kind, order=None, **options):
    """Return the weights and the log, the weights before, and the handle."""
    with job() as folder, fsdp_on_cpu():
        if dist.get_rank() == 0:
            write_checkpoint(folder)
        dist.barrier()
        model, handle = transformers.AutoModelForImageTextToText.from_pretrained(folder), None
        callbacks = [pymmperf.PatchCallback(**options)] if order == "callback" else []
        if order == "before":
            handle = pymmperf.patch_model(model, **options)
        common = {
            "train_dataset": dataset(kind),
            "processing_class": transformers.AutoProcessor.from_pretrained(folder),
        }
        common |= {"model": model, "callbacks": callbacks}
        arguments = {**ARGUMENTS, "output_dir": folder, "save_strategy": "no", "ddp_find_unused_parameters": True}
        arguments["bf16"] = "bf16" in kind
        if "fsdp" in kind:
            arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
        if kind.endswith("dpo"):
            arguments["use_weighting"] = "weighted" in kind
            torch.manual_seed(0)
            lora = LoraConfig(r=2, target_modules=["qkv", "v_proj"], init_lora_weights=False)
            trainer = DPOTrainer(args=DPOConfig(**arguments), peft_config=lora if "lora" in kind else None, **common)
        elif kind == "grpo":
            sampling = {"suppress_tokens": [256 + index for index in range(3, len(SPECIAL))]}
            arguments |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "generation_kwargs": sampling}
            arguments |= {"temperature": 0.7, "steps_per_generation": 1}
            common["processing_class"].tokenizer.padding_side = "left"
            trainer = GRPOTrainer(args=GRPOConfig(**arguments), reward_funcs=reward, **common)
        else:
            common["eval_dataset"] = dataset(kind, 8)
            trainer = SFTTrainer(args=SFTConfig(**arguments, eval_strategy="steps", eval_steps=3), **common)
            trainer.model_accepts_loss_kwargs |= kind == "step mean"
        if order in ("after", "with trainer"):
            handle = pymmperf.patch_model(model, trainer=trainer if order == "with trainer" else None, **options)
        start = {name: x.clone() for name, x in trainer.model.state_dict().items()}
        trainer.train()
    weights = {name: x.full_tensor() if "fsdp" in kind else x for name, x in trainer.model.state_dict().items()}
    return (weights, trainer.state.log_history), start, callbacks[0].handle if callbacks else handle


stock_run = cache(train)


@on_ranks(2)
@pytest.mark.parametrize(
    "kind, order",
    [
        *(("sft", order) for order in ("before", "after", "with trainer", "callback")),
        *((kind, order) for kind in ("dpo", "grpo") for order in ("before", "callback")),
        ("lora dpo", "callback"),
    ],
)
@free_exchanges()
def test_three_steps_give_the_stock_weights_and_metrics(kind, order):
    run, start, handle = train(kind, order, balance_tokens=True, share_prefixes=kind != "sft")
    assert_same_run(
        run, stock_run(kind)[0], start, METRICS[kind], ["visual", "v_proj" if "lora" in kind else "lm_head"]
    )
    assert handle.calls["balance_encoder"] == handle.calls["balance_tokens"] == (12 if "lora" in kind else 6)
    assert handle.calls["fuse_loss"] == FUSED_CALLS[kind]
    if kind != "sft":
        assert handle.shared.total.items and handle.shared.total.tokens
    if kind in ("dpo", "grpo") and order == "callback":
        assert set(handle.reference.calls.values()) == {6} and len(handle.reference.calls) == 4
    assert handle.total.items_moved and handle.tokens.total.items_moved


@on_ranks(2)
def test_a_loss_that_needs_more_than_the_scores_is_left_unfused():
    with pytest.warns(RuntimeWarning, match="leaves the loss (unfused|to TRL's own kernel)"):
        run, start, handle = train("weighted dpo", "callback", balance_tokens=True)
    assert_same_run(run, stock_run("weighted dpo")[0], start, METRICS["dpo"])
    assert handle.calls["balance_tokens"] == 6 and not handle.calls.get("fuse_loss")


@on_ranks(2)
@free_exchanges()
def test_dpo_under_fsdp2():
    run, start, handle = train("fsdp dpo", "callback", balance_tokens=True, share_prefixes=True)
    assert_same_run(run, stock_run("fsdp dpo")[0], start, METRICS["dpo"])
    assert set(handle.calls.values()) == set(handle.reference.calls.values()) == {6}


@on_ranks(2)
def test_mixed_precision():
    (_, logs), _, handle = train("bf16 sft", "callback", balance_tokens=True)
    for own, stock in zip(logs[:3], stock_run("sft")[0][1], strict=False):
        for name in ("loss", "entropy", "grad_norm"):
            assert own[name] == pytest.approx(stock[name], rel=0.03)
    assert handle.calls["fuse_loss"] == FUSED_CALLS["sft"]


@on_ranks(2)
@pytest.mark.parametrize("samples", [True, {"pack": True}])
def test_balanced_samples(samples):
    (weights, logs), start, handle = train("step mean", "callback", balance_samples=samples)
    expected, stock_logs = stock_run("step mean")[0]
    # Entropy and accuracy are means over micro-batches, so they depend on the grouping.
    losses = [
        [{name: x for name, x in entry.items() if "loss" in name} for entry in each] for each in (logs, stock_logs)
    ]
    assert_same_run((weights, losses[0]), (expected, losses[1]), start, ["loss", "eval_loss"])
    assert handle.calls["balance_samples"] == 3 and handle.samples.total.items_moved


@on_ranks(2)
def test_what_would_change_the_loss_is_refused():
    with pytest.raises(ValueError, match="would change the loss of DPOTrainer"):
        train("dpo", "callback", balance_samples=True)
    if not trl.__version__.startswith("0."):
        with pytest.raises(ValueError, match="SFTTrainer normalises the loss itself"):
            train("sft", "callback", loss_mode="token_mean")
