"""TRL's own SFT and DPO trainers on the job of `bench.tokens`, on two ranks, with `PatchCallback` and without it."""

import argparse
import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from torch import Tensor

import pymmperf
from bench import image_sizes
from bench.ranks import run_on_ranks
from bench.tokens import job

_RANKS, _ROWS, _COMPARED_STEP = 2, 4, 3
_OPTIONS = {"sft": {"balance_tokens": True}, "dpo": {"balance_tokens": True, "share_prefixes": True}}


class _Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.clocks: list[tuple[float, float]] = []
        self.weights = torch.zeros(0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == _COMPARED_STEP:
            self.weights = torch.nn.utils.parameters_to_vector(kwargs["model"].parameters()).detach()
        self.clocks.append((time.perf_counter(), time.process_time()))


def _pairs(samples: Sequence[job.Sample]) -> dict[str, Tensor]:
    """As TRL's collator lays them out: the chosen rows, and then the same prompts and images with other answers."""
    answers = (np.random.default_rng([2, each.seed]).lognormal(np.log(30), 1) for each in samples)
    batch = job.collate([*samples, *(x._replace(answer=int(n) + 1) for x, n in zip(samples, answers, strict=True))])
    batch["completion_mask"] = (batch.pop("labels") != -100).long()
    batch["input_ids"][len(samples) :] += batch["completion_mask"][len(samples) :]
    if "pixel_values" in batch:
        batch["pixel_values"] = batch["pixel_values"].chunk(2)[0].repeat(2, 1)
    return batch


def _processor() -> Any:
    """TRL insists on one, though the batches are ready."""
    tokenizer = transformers.Qwen2Tokenizer(vocab={"<|endoftext|>": job.PAD}, merges=[])
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos)


def _train(kind: str, steps: int, sizes: np.ndarray, options: dict[str, bool] | None) -> _Recorder:
    size, collate = (_ROWS, job.collate) if kind == "sft" else (_ROWS // 2, _pairs)
    samples, recorder = job.draw_samples((steps + 1) * _RANKS * size, sizes), _Recorder()
    common: dict[str, Any] = {
        "train_dataset": Dataset.from_list([{"index": index, "images": []} for index in range(len(samples))]),
        "data_collator": lambda rows: collate([samples[row["index"]] for row in rows]),
        "processing_class": _processor(),
        "callbacks": [recorder, *([] if options is None else [pymmperf.PatchCallback(**options)])],
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments: dict[str, Any] = {"output_dir": folder, "optim": "sgd", "learning_rate": 0.05, "max_length": None}
        arguments |= {"per_device_train_batch_size": size, "num_train_epochs": 1, "use_cpu": True, "bf16": False}
        arguments |= {"report_to": "none", "save_strategy": "no", "remove_unused_columns": False}
        arguments |= {"ddp_find_unused_parameters": True, "lr_scheduler_type": "constant", "disable_tqdm": True}
        if kind == "sft":
            trainer = trl.SFTTrainer(job.make_model(), trl.SFTConfig(**arguments), **common)
        else:
            trainer = trl.DPOTrainer(job.make_model(), job.make_model(), trl.DPOConfig(**arguments), **common)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return recorder


def compare(kind: str, steps: int, sizes: np.ndarray) -> str:
    """The first step is not timed. A step's CPU time is that of its busier rank."""
    rank = str(dist.get_rank())
    os.environ.update(WORLD_SIZE=str(_RANKS), LOCAL_WORLD_SIZE=str(_RANKS), RANK=rank, LOCAL_RANK=rank)
    stock, patched = (_train(kind, steps, sizes, options) for options in (None, _OPTIONS[kind]))
    torch.testing.assert_close(patched.weights, stock.weights, rtol=0, atol=1e-5)
    moved = (stock.weights - torch.nn.utils.parameters_to_vector(job.make_model().parameters())).abs().max()
    seconds = torch.from_numpy(np.diff([stock.clocks, patched.clocks], axis=1))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    (before, cpu_before), (after, cpu_after) = seconds.mean(1).tolist()
    return (
        f"TRL {trl.__version__} {kind}: {before:.2f} s a step, and {after:.2f} s patched, {before / after:.2f} times "
        f"as fast ({cpu_before / cpu_after:.2f} in CPU time). After {_COMPARED_STEP} steps the weights differ by "
        f"{(patched.weights - stock.weights).abs().max():.1e}, and have moved by {moved:.1e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.trl_step", description=__doc__)
    parser.add_argument("kind", choices=_OPTIONS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--image-sizes", type=Path, metavar="CSV", help="a width,height list")
    options = parser.parse_args()
    if options.steps < _COMPARED_STEP:
        parser.error(f"--steps must be at least {_COMPARED_STEP}")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
    sizes = image_sizes.read_sizes(options.image_sizes) if options.image_sizes else image_sizes.synthetic_sizes()
    print(run_on_ranks(partial(compare, options.kind, options.steps, sizes), _RANKS)[0])


if __name__ == "__main__":
    main()
