"""Whole training steps at a real model's width, on one card or under DDP on several."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from bench.device_shapes import StepShape
from bench.harness import Case, on_both_backends

STEP_BASELINE = "stock"
_HEAD_WIDTH = 128
_TOLERANCE = 0.05


def cases(shape: StepShape, size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, Callable[[torch.device], Case]]]:
    for name, sizes in size_lists.items():
        yield f"steps of {shape.micro_batch} samples, {name}", partial(_step_case, shape, sizes)


def _make_model(shape: StepShape, device: torch.device) -> Any:
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    from bench.tokens import job

    width, depth = shape.text["hidden_size"], shape.vision["depth"]
    text = {
        **shape.text,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": 2,
        "use_cache": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    vision = {**shape.vision, "out_hidden_size": width, "fullatt_block_indexes": [depth - 1]}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=job.IMAGE)
    torch.manual_seed(0)
    with device:
        return Qwen2_5_VLForConditionalGeneration._from_config(config, dtype=torch.bfloat16).train()


def _batches(shape: StepShape, image_sizes: np.ndarray, model: Any) -> list[dict[str, Tensor]]:
    """The benchmark's job, with patches of the real size."""
    from bench.tokens import job

    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    samples = job.draw_samples(shape.steps * ranks * shape.micro_batch, image_sizes)
    batches = [job.collate(step[rank]) for step in job.as_drawn(samples, ranks, shape.micro_batch)]
    width = model.model.visual.patch_embed.proj.weight[0].numel()
    for batch in (batch for batch in batches if "pixel_values" in batch):
        batch["pixel_values"] = torch.randn(len(batch["pixel_values"]), width).bfloat16()
    return [{name: x.to(model.device) for name, x in batch.items()} for batch in batches]


def _stepper(model: Any, batches: Sequence[dict[str, Tensor]], options: dict[str, bool] | None) -> Callable[[], Tensor]:
    """Return a function that runs all the steps, and gives the last one's loss and its gradient's norm."""
    if options is not None:
        pymmperf.patch_model(model, **options)
    wrapped = model
    if dist.is_initialized():
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=options is None)
    # With a rate of 0, an update costs the same, and all contenders keep equal weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def run() -> Tensor:
        for batch in batches:
            (loss := wrapped(**batch).loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack([loss.detach().float(), norm.float()])

    return run


def _step_case(shape: StepShape, image_sizes: np.ndarray, device: torch.device) -> Case:
    model = _make_model(shape, device)
    batches = _batches(shape, image_sizes, model)
    contenders = {
        **on_both_backends(_stepper(copy.deepcopy(model), batches, {"balance_tokens": True})),
        "default patch": _stepper(copy.deepcopy(model), batches, {}),
        STEP_BASELINE: _stepper(model, batches, None),
    }
    found, expected = (contenders[name]() for name in ("native", STEP_BASELINE))
    if not (error := float((found / expected - 1).abs().max())) <= _TOLERANCE:
        raise RuntimeError(f"with balance_tokens, the loss or the gradient's norm is {error:.2g} off the stock model's")
    masks = [batch["attention_mask"] for batch in batches]
    facts = {
        "model": shape.name,
        "steps in each call": shape.steps,
        "share of padding on rank 0": round(1 - sum(int(x.sum()) for x in masks) / sum(x.numel() for x in masks), 2),
        "relative error of the loss and the gradient's norm": float(f"{error:.2g}"),
    }
    return Case(contenders, STEP_BASELINE, rounds=5, facts=facts)
