"""The real SmolVLM and SmolLM2. These download 0.8 GB and take minutes: `pytest -m pretrained`."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from torch.nn.parallel import DistributedDataParallel

from examples import finetune_smolvlm as example
from pymmperf import patch_model
from tests.support.helpers import gradients, run_python
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.pretrained

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_step(loss, model, stock_loss, stock):
    torch.testing.assert_close(loss, stock_loss, rtol=1e-5, atol=0)
    ours, theirs = gradients(model), gradients(stock)
    # A key's bias cannot change the attention weights, so its gradient is rounding noise.
    floor = 1e-6 * torch.stack([gradient.norm() for gradient in theirs.values()]).norm()
    assert floor > 0
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= 1e-3 * expected.norm() + floor, name


@on_ranks(2)
def test_smolvlm_with_a_text_only_rank():
    processor = transformers.AutoProcessor.from_pretrained(example.MODEL, size={"longest_edge": example.TILE_PIXELS})
    stock = transformers.AutoModelForImageTextToText.from_pretrained(example.MODEL, dtype=torch.float32).train()
    batches = [example.encode(processor, [sample]) for sample in example.drawn_samples(3)[1:]]
    assert ["pixel_values" in batch for batch in batches] == [False, True]
    handle = patch_model(model := copy.deepcopy(stock))
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    output = wrapped(**batches[dist.get_rank()])
    output.loss.backward()
    assert output.logits is None and (handle.last.items, handle.last.items_moved) == (2, 1)

    stock_losses = torch.stack([stock(**batch).loss for batch in batches])
    stock_losses.mean().backward()
    assert_same_step(output.loss, model, stock_losses[dist.get_rank()], stock)


@on_ranks(2)
def test_smolvlm_with_balanced_tokens():
    processor = transformers.AutoProcessor.from_pretrained(example.MODEL, size={"longest_edge": example.TILE_PIXELS})
    stock = transformers.AutoModelForImageTextToText.from_pretrained(example.MODEL, dtype=torch.float32).train()
    samples = example.drawn_samples(3)
    batches = [example.encode(processor, samples[1:]), example.encode(processor, samples[1:2])]
    handle = patch_model(model := copy.deepcopy(stock), balance_tokens=True)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    loss = wrapped(**batches[dist.get_rank()]).loss
    loss.backward()
    report = handle.tokens.last
    assert report.padding_dropped and report.cuts and report.imbalance_after < 1.1 < 2 < report.imbalance_before

    stock_losses = torch.stack([stock(**batch).loss for batch in batches])
    stock_losses.mean().backward()
    assert_same_step(loss, model, stock_losses[dist.get_rank()], stock)


def check_smollm2(**options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()
    texts = ["The slowest rank sets the pace of a step, so the work has to be shared evenly.", "Gradients are exact."]
    batch = dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    patch_model(model := copy.deepcopy(stock), **options)
    wrapped = DistributedDataParallel(model) if options else model
    output, stock_loss = wrapped(**batch), stock(**batch).loss
    (output.loss + stock_loss).backward()
    assert output.logits is None
    assert_same_step(output.loss, model, stock_loss, stock)


def test_smollm2():
    check_smollm2()


@on_ranks(2)
def test_smollm2_with_context_parallelism():
    check_smollm2(cp_group=dist.group.WORLD)


def test_the_example_learns_from_a_folder_and_saves(tmp_path):
    Image.new("RGB", (64, 48), "red").save(tmp_path / "red.png")
    command = "examples/finetune_smolvlm.py", "--folder", tmp_path, "--steps", 2, "--output", tmp_path / "tuned"
    assert "red.png needs a caption" in run_python(*command, check=False).stderr
    (tmp_path / "red.txt").write_text("Nothing but red.\n")
    printed = run_python(*command).stdout
    first, second = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert second < first and "applied fuse_loss" in printed and (tmp_path / "tuned" / "model.safetensors").exists()


def test_the_example_labels_just_the_answers():
    processor = transformers.AutoProcessor.from_pretrained(example.MODEL, size={"longest_edge": example.TILE_PIXELS})
    samples = example.drawn_samples(3)
    for sample, labels in zip(samples, example.encode(processor, samples)["labels"], strict=True):
        assert processor.decode(labels[labels != -100]) == f" {sample.answer}<end_of_utterance>\n"
