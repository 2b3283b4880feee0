"""The real Trainer on a tiny model, and the stock model's steps to compare it with."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers import Trainer, TrainingArguments

from pymmperf import patch_model
from tests.support.stock_models import IS_4, make_batch, tiny
from tests.support.stock_reference import step_loss

RATE = 0.05
# The numbers of labels differ between all samples, and the first has no image.
CONTENTS = [{"words": 1}, {"images": 3, "words": 9}, {"videos": 1, "words": 2}, {"images": 1, "words": 14}]


def samples_of(name, count):
    return [make_batch(name, seed, **CONTENTS[seed % 4]) for seed in range(count)]


@contextmanager
def job():
    """A folder that all ranks share, and the environment that a launcher would have set."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    folder = [tempfile.mkdtemp() if rank == 0 else None]
    launched = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
    if ranks > 1:
        dist.broadcast_object_list(folder)
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launched.items() if ranks > 1}):
        try:
            yield folder[0]
        finally:
            AcceleratorState._reset_state()
            PartialState._reset_state()
    if ranks > 1:
        dist.barrier()
    if rank == 0:
        shutil.rmtree(folder[0])


@contextmanager
def fsdp_on_cpu():
    """accelerate takes its FSDP path only on accelerators, so it is told that it is on it."""
    stock_init = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock_init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", init), mock.patch.dict(os.environ):
        yield


def make_trainer(model, samples, folder, compute_metrics=None, kind=Trainer, **options):
    """Plain SGD on the samples in their order, one to a micro-batch and two micro-batches to a step."""
    defaults = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    defaults |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 2}
    defaults |= {"report_to": [], "num_train_epochs": 1, "save_strategy": "no"}
    defaults |= {"logging_steps": 1, "disable_tqdm": True, "ddp_find_unused_parameters": False, "use_cpu": True}
    defaults |= {} if IS_4 else {"train_sampling_strategy": "sequential"}
    arguments = TrainingArguments(folder, remove_unused_columns=False, **defaults | options)
    trainer = kind(model, arguments, lambda batch: batch[0], samples, compute_metrics=compute_metrics)
    if IS_4:
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def logged_losses(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def assert_trained_as(trainer, name, samples, mode):
    ranks, stock, losses = trainer.args.world_size, tiny(name), []
    optimizer = torch.optim.SGD(stock.parameters(), lr=RATE)
    for start in range(0, len(samples), 2 * ranks):
        step = samples[start : start + 2 * ranks]
        by_rank = [[[sample] for sample in step[rank::ranks]] for rank in range(ranks)]
        if mode == "token_mean of each rank":
            losses.append(sum(step_loss(stock, [own], "token_mean") for own in by_rank) / ranks)
        else:
            losses.append(step_loss(stock, by_rank, mode))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(logged_losses(trainer), torch.stack(losses).detach(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)


def check_trainer(name, mode, expected, *, gets_trainer, **options):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model, samples = tiny(name), samples_of(name, 3 * ranks)  # The last step has one micro-batch.
    with job() as folder:
        if not gets_trainer:
            patch_model(model, loss_mode=mode)
        trainer = make_trainer(model, samples, folder, **options)
        if gets_trainer:
            patch_model(model, loss_mode=mode, trainer=trainer)
        trainer.train()
        assert_trained_as(trainer, name, samples, expected)
