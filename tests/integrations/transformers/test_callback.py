"""`PatchCallback`, code that reads logits, and `balance_samples` under the real Trainer."""

import copy
import dataclasses
import logging
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import Trainer

from pymmperf import PatchCallback, balance_samples, patch_model
from pymmperf.integrations.transformers import outputs
from tests.support.padded_batches import collate, free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_models import make_batch, tiny
from tests.support.stock_trainer import assert_trained_as, fsdp_on_cpu, job, logged_losses, make_trainer, samples_of


@pytest.mark.parametrize("way", ["argument", "added", "model_init"])
def test_the_callback_patches_the_model_that_is_trained(way):
    samples, callback = samples_of("llama", 3), PatchCallback(loss_mode="sample_mean")
    with job() as folder:
        trainer = make_trainer(tiny("llama"), samples, folder)
        if way == "added":
            trainer.add_callback(callback)
        else:
            model = {"model": trainer.model} if way == "argument" else {"model_init": lambda: tiny("llama")}
            data = {"data_collator": trainer.data_collator, "train_dataset": samples}
            trainer = Trainer(args=trainer.args, callbacks=[callback], **data, **model)
        trainer.train()
        assert_trained_as(trainer, "llama", samples, "sample_mean")
    assert callback.handle.calls == {"fuse_loss": 3, "loss_mode": 3}


def test_wrong_options_are_refused():
    with pytest.raises(TypeError, match="balance_token"):
        PatchCallback(balance_token=True)
    with pytest.raises(ValueError, match="balance_samples needs trainer"):
        patch_model(tiny("llama"), balance_samples=True)
    with job() as folder:
        trainer = make_trainer(model := tiny("qwen2_vl"), samples_of("qwen2_vl", 2), folder)
        for options, message in [
            ({"fuse_loss": "yes"}, "must be"),
            ({"balance_samples": {"micro_batch_size": 1}}, "the trainer decides the micro_batch_size"),
            ({"balance_samples": True, "loss_mode": "micro_batch_mean"}, "would change the loss"),
        ]:
            with pytest.raises(ValueError, match=message):
                patch_model(model, trainer=trainer, **options)
        for name, function in ("compute_loss_func", max), ("label_smoother", lambda output, labels, shift_labels: 0):
            with mock.patch.object(trainer, name, function), pytest.raises(ValueError, match="would change the loss"):
                patch_model(model, trainer=trainer, balance_samples=True)
        trainer.model_accepts_loss_kwargs = False
        patch_model(model, trainer=trainer, balance_samples=True)
        with pytest.raises(ValueError, match="set loss_mode='token_mean'"):
            trainer.train()


@on_ranks(2)
@free_exchanges()
def test_the_trainers_own_fsdp2():
    samples, callback = samples_of("qwen2_5_vl", 12), PatchCallback(balance_tokens=True, loss_mode="token_mean")
    with job() as folder, fsdp_on_cpu():
        trainer = make_trainer(
            tiny("qwen2_5_vl"),
            samples,
            folder,
            kind=lambda *args, **kwargs: Trainer(*args, callbacks=[callback], **kwargs),
            fsdp=True,
            fsdp_config={"version": 2},
        )
        trainer.train()
        weights = trainer.model.state_dict()
        assert all(isinstance(x, DTensor) for x in weights.values())
        trainer.model = tiny("qwen2_5_vl")
        trainer.model.load_state_dict({name: x.full_tensor() for name, x in weights.items()})
        assert_trained_as(trainer, "qwen2_5_vl", samples, "token_mean")
    assert set(callback.handle.calls.values()) == {6} and len(callback.handle.calls) == 4


class LogsAccuracy(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.note(output)
        return (loss, output) if return_outputs else loss

    def note(self, output):
        self.predictions = None if output.logits is None else output.logits.argmax(-1)


@pytest.mark.parametrize("gets_trainer", [False, True])
def test_a_trainer_that_reads_logits_gets_them_unless_told_otherwise(gets_trainer):
    with job() as folder:
        trainer = make_trainer(model := tiny("llama"), samples_of("llama", 1), folder, kind=LogsAccuracy)
        options = {"trainer": trainer} if gets_trainer else {}
        with pytest.warns(RuntimeWarning, match="the training step of LogsAccuracy reads the logits"):
            handle = patch_model(model, **options)
            trainer.train()
        assert trainer.predictions is not None and not handle.calls.get("fuse_loss")
        handle = patch_model(model, fuse_loss="always", **options)
        trainer.train()
        assert trainer.predictions is None and handle.calls == {"fuse_loss": 1}


def test_a_compiled_model_gives_such_a_trainer_its_logits_too():
    patch_model(model := tiny("llama"))
    with job() as folder, mock.patch.dict(os.environ), pytest.warns(RuntimeWarning, match="reads the logits"):
        trainer = make_trainer(model, samples_of("llama", 1), folder, kind=LogsAccuracy, torch_compile_backend="eager")
        trainer.train()
    assert trainer.predictions is not None and hasattr(trainer.model_wrapped, "_orig_mod")


def test_other_readers_of_logits_are_told_what_to_pass(caplog):
    outputs._explain.cache_clear()
    model, batch = tiny("llama"), make_batch("llama", 0)
    kind = type(model(**batch))
    patch_model(model)

    def walk(output):
        return [getattr(output, field.name) for field in dataclasses.fields(output)]

    with caplog.at_level(logging.WARNING), torch.no_grad():
        output = model(**batch, use_cache=False)
        assert isinstance(output, kind) and output[0] is output["loss"] is output.loss
        assert pickle.loads(pickle.dumps(output)).loss == copy.copy(output).loss == output.loss
        assert walk(output)[0] is output.loss and "loss=" in repr(output)
        assert not caplog.text
        assert output.logits is None and "fuse_loss=False" in caplog.text
    with pytest.raises(KeyError, match="fuse_loss=False"):
        output["logits"]


def test_evaluation_is_fused_if_only_its_loss_is_wanted():
    model, samples = tiny("llama"), samples_of("llama", 2)
    with job() as folder:
        trainer = make_trainer(model, samples, folder)
        expected, handle = trainer.evaluate(samples)["eval_loss"], patch_model(model)
        assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(expected)
        assert handle.calls == {"fuse_loss": 2}
        assert trainer.predict(samples[:1], ignore_keys=["cache"]).predictions.ndim == 3
    assert model.eval()(**samples[0]).logits is not None
    with handle.loss_only():
        assert model(**samples[0]).logits is None
    assert handle.calls == {"fuse_loss": 3}


def _predictions(output):
    return output.logits.argmax(-1)


class OwnPredictionStep(Trainer):
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        assert _predictions(model(**inputs)).shape == inputs["labels"].shape
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)


class ScoresInEvaluation(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, labels, **inputs):
        output = self.model(labels=labels, **inputs)
        assert self.training or output.logits is not None
        return output


@pytest.mark.parametrize("wraps", [False, True])
def test_evaluation_keeps_the_logits_for_code_between_the_loop_and_the_model(wraps):
    handle, samples = patch_model(model := tiny("llama")), samples_of("llama", 1)
    with job() as folder:
        model, kind = (ScoresInEvaluation(model), Trainer) if wraps else (model, OwnPredictionStep)
        make_trainer(model, samples, folder, kind=kind).evaluate(samples)
    assert handle.calls == {"fuse_loss": 0 if wraps else 1}


@on_ranks(2)
@pytest.mark.parametrize("name, samples", [("llama", True), ("qwen3_vl", {"pack": True})])
def test_balanced_samples_keep_the_steps_through_epochs_and_resuming(name, samples):
    """An epoch has one step of two micro-batches and one of a single micro-batch."""

    def train(folder, samples, checkpoint=None):
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "train_sampling_strategy": "random"}
        trainer = make_trainer(tiny(name), samples_of(name, 12), folder, save_strategy="steps", save_steps=1, **options)
        trainer.data_collator = collate
        handle = patch_model(trainer.model, trainer=trainer, loss_mode="token_mean", balance_samples=samples)
        trainer.train(checkpoint)
        dist.barrier()
        return trainer, handle

    with job() as folder:
        expected, _ = train(folder, False)
        whole, handle = train(folder, samples)
        resumed, _ = train(folder, samples, f"{folder}/checkpoint-1")
    assert handle.calls["balance_samples"] == 4 and handle.samples.total.items_moved
    for trainer in (whole, resumed):
        torch.testing.assert_close(logged_losses(trainer), logged_losses(expected), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_an_empty_dict_of_options_balances_over_the_ranks():
    with job() as folder:
        trainer = make_trainer(tiny("llama"), samples_of("llama", 2), folder)
        handle = patch_model(trainer.model, trainer=trainer, balance_samples={})
        trainer.get_batch_samples(iter([collate(samples_of("llama", 2))]), 1, "cpu")
    assert handle.samples.last.items == 4


def test_a_wrapped_loader_that_shifts_the_trainers_steps_is_reported():
    model, batch = tiny("llama"), collate(samples_of("llama", 4))
    with job() as folder:
        trainer = make_trainer(model, [batch], folder)
        handle = patch_model(model, trainer=trainer)
        batches = iter(balance_samples([batch] * 2, patch=handle, batches_per_step=2, micro_batch_size=2))
        with pytest.warns(RuntimeWarning, match="ends inside a step of balance_samples"):
            trainer.get_batch_samples(batches, 2, "cpu")
