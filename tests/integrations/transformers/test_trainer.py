"""Loss modes, in a plain loop and under the real Trainer."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import Trainer

from pymmperf import loss_denominator, patch_model
from pymmperf._utils.versions import fixed_loss_divisor, trainer_counts_first_labels
from pymmperf.loss.modes import MODES
from tests.support.helpers import ROOT
from tests.support.padded_batches import free_exchanges
from tests.support.ranks import on_ranks
from tests.support.stock_models import make_batch, tiny
from tests.support.stock_reference import assert_same_gradients, ddp, packed, step_loss
from tests.support.stock_trainer import assert_trained_as, check_trainer, job, logged_losses, make_trainer, samples_of


@on_ranks(2)
def test_the_trainer_accumulates_uneven_labels_in_every_mode():
    for name, mode in zip(("llama", "qwen2", "qwen2_vl", "qwen2_5_vl", "gemma2"), MODES, strict=True):
        check_trainer(name, mode, mode, gets_trainer=True)


@on_ranks(2)
@pytest.mark.parametrize("name, mode", [("qwen2_5_vl", "sample_mean"), ("llava", None)])
@free_exchanges()
def test_the_trainer_with_balanced_tokens(name, mode):
    model, samples = tiny(name), samples_of(name, 10)
    with job() as folder:
        trainer = make_trainer(model, samples, folder)
        handle = patch_model(model, balance_tokens=True, loss_mode=mode, trainer=trainer)
        trainer.train()
        assert_trained_as(trainer, name, samples, mode or "token_mean")
    assert handle.calls["balance_tokens"] == 5 and handle.tokens.total.cuts


@on_ranks(2)
def test_a_trainer_that_is_made_after_the_patch():
    # Trainer gives LLaVA the step's count of labels, and the Qwen-VL models none.
    check_trainer("llava", None, "token_mean", gets_trainer=False)
    check_trainer("qwen3_vl", "token_mean", "token_mean", gets_trainer=False, ddp_find_unused_parameters=None)


@pytest.mark.parametrize(
    "name, mode, expected, gets_trainer",
    [
        ("qwen2_5_vl", None, "micro_batch_mean", True),
        ("llama", "sample_mean", "sample_mean", False),
        ("llama", "sqrt_weighted", "sqrt_weighted", True),
    ],
)
def test_the_trainer_in_one_process(name, mode, expected, gets_trainer):
    check_trainer(name, mode, expected, gets_trainer=gets_trainer)


@on_ranks(2)
def test_evaluation_saving_and_resuming():
    samples, held_out = samples_of("qwen3_vl", 8), [make_batch("qwen3_vl", 3 * seed, images=1) for seed in range(2)]

    def metrics(prediction):
        logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        logits, labels = torch.tensor(logits), torch.tensor(prediction.label_ids)
        return {"from_logits": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).item()}

    def train(folder, checkpoint=None):
        model = tiny("qwen3_vl")
        trainer = make_trainer(
            model, samples, folder, metrics, save_strategy="steps", save_steps=1, optim="adamw_torch"
        )
        patch_model(model, loss_mode="sqrt_weighted", trainer=trainer)
        trainer.train(checkpoint)
        return trainer

    with job() as folder:
        whole = train(folder)
        dist.barrier()
        stock = type(whole.model).from_pretrained(f"{folder}/checkpoint-2")
        torch.testing.assert_close(stock.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
        found = whole.evaluate(held_out, ignore_keys=["cache", "image_outputs"])
        expected = sum(stock(**sample).loss.item() for sample in held_out) / 2
        assert [found["eval_loss"], found["eval_from_logits"]] == pytest.approx([expected] * 2, rel=1e-5)
        dist.barrier()
        resumed = train(folder, f"{folder}/checkpoint-1")
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_trainer_with_bf16_and_checkpointing_logs_the_stock_losses():
    curves, outputs = [], []
    for is_patched in (False, True):
        model = tiny("internvl")
        model.register_forward_hook(lambda _module, _args, output: outputs.append(output.logits is None))
        if is_patched:
            patch_model(model)
        with job() as folder:
            trainer = make_trainer(model, samples_of("internvl", 4), folder, bf16=True, activation_checkpointing=True)
            trainer.train()
        curves.append(logged_losses(trainer))
    assert outputs == [False] * 4 + [True] * 4
    torch.testing.assert_close(*curves, rtol=5e-3, atol=0)
    # The trainer has left its autocast around the patch.
    assert patch_model(model).applied == ("fuse_loss",) and model(**make_batch("internvl", 0)).logits is None


def test_a_copy_of_a_model_prepared_for_mixed_precision_runs_its_own_parameters():
    model, batch = tiny("llama"), make_batch("llama", 0)
    signature, handle = inspect.signature(model.forward), patch_model(model)
    with job() as folder:
        accelerator = make_trainer(model, [batch], folder, bf16=True).accelerator
        twin = copy.deepcopy(accelerator.prepare(model))
        assert inspect.signature(model.forward) == signature
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    handle.remove()
    assert "forward" not in vars(model)
    output = twin(**batch)
    output.loss.backward()
    assert output.logits is None and twin.lm_head.weight.grad is not None and model.lm_head.weight.grad is None


def test_a_denominator_that_would_have_no_effect_is_refused():
    model, batch = tiny("llama"), make_batch("llama", 0)
    with job() as folder:
        trainer = make_trainer(model, [batch], folder)
        trainer.compute_loss = lambda model, inputs, **_: model(**inputs | {"labels": None}).logits.mean()
        patch_model(model, loss_mode="token_mean", trainer=trainer)
        with pytest.raises(ValueError, match="no effect on a call without labels"):
            trainer.train()
        renewing = Trainer(args=trainer.args, model_init=lambda: tiny("llama"))
        with pytest.raises(ValueError, match="inside model_init"):
            patch_model(renewing.model, loss_mode="token_mean", trainer=renewing)
    with pytest.raises(ValueError, match=r"call model\.train"):
        model.eval()(**batch, loss_denominator=3)
    with torch.no_grad():  # As a teacher, which gets the student's inputs.
        assert model(**batch, loss_denominator=3).loss == model(**batch).loss


@pytest.mark.filterwarnings("error:pymmperf")
def test_a_later_trainer_that_makes_the_loss_itself_runs_with_a_warning():
    model, batch = tiny("llama"), make_batch("llama", 0)
    patch_model(model, loss_mode="sample_mean")
    model.generate(batch["input_ids"], max_new_tokens=1)
    with job() as folder, pytest.warns(RuntimeWarning, match="does not apply loss_mode='sample_mean'"):
        make_trainer(model, [batch], folder, label_smoothing_factor=0.1).train()
    assert model.eval()(batch["input_ids"]).logits.requires_grad


def test_a_patch_that_the_first_release_pickled_still_runs():
    model, batch = tiny("llama"), make_batch("llama", 0)
    expected = model(**batch)
    with open(ROOT / "tests/support/patch_0_1_0.pickle", "rb") as file:  # The attributes that it adds to the model.
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda *_: model})(file)
        vars(model).update(unpickler.load())
    with pytest.warns(RuntimeWarning, match="does not apply loss_mode"):
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(batch["input_ids"]).logits, expected.logits)
    torch.testing.assert_close(model(**batch).loss, 5 * expected.loss)
    patch_model(model).remove()
    assert "forward" not in vars(model) and model(**batch).loss == expected.loss


def test_the_trainer_is_restored_and_not_copied():
    model = tiny("llama")
    with job() as folder:
        trainer = make_trainer(model, samples_of("llama", 2), folder)
        before = dict(vars(trainer))
        handle = patch_model(model, loss_mode="token_sum", trainer=trainer)
        patch_model(copy.deepcopy(model))
        assert vars(trainer) != before
        handle.remove()
        assert vars(trainer) == before and "accepts_loss_kwargs" not in vars(model)


def test_a_mode_that_would_be_wrong_in_silence_is_refused():
    model, batch = tiny("llama"), make_batch("llama", 0)
    with job() as folder:
        smoothing, earlier = (make_trainer(model, [batch], folder, label_smoothing_factor=x) for x in (0.1, 0))
        with pytest.raises(ValueError, match="the trainer computes the loss itself"):
            patch_model(model, loss_mode="token_mean", trainer=smoothing)
        with pytest.raises(ValueError, match="another model"):
            patch_model(tiny("llama"), trainer=earlier)
        patch_model(model, loss_mode="sample_mean")
        with pytest.raises(ValueError, match="give patch_model the trainer"):
            earlier.train()
    with pytest.raises(ValueError, match="counted for mode='token_mean'"):
        model(**batch, loss_denominator=loss_denominator([batch["labels"]], mode="token_mean"))
    model.loss_function = lambda logits, *_, **__: logits.mean()
    with pytest.raises(ValueError, match="custom loss_function"):
        model(**batch)
    with pytest.raises(ValueError, match="loss_mode must be"):
        patch_model(model, loss_mode="mean")
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        patch_model(model, trainer="trainer")
    patch_model(model := tiny("llama"))
    with pytest.raises(ValueError, match="loss_denominator needs a loss_mode"):
        model(**batch, loss_denominator=3)


@on_ranks(2)
def test_every_mode_on_packed_samples_fused_or_not():
    samples = samples_of("gemma2", 4)
    for sample in samples:
        sample["labels"][:, 0] = -100
    by_rank = [[samples[:2]], [samples[2:]]]
    for mode in MODES:
        for fuse_loss in (True, False):
            model, stock = tiny("gemma2"), tiny("gemma2")
            patch_model(model, loss_mode=mode, fuse_loss=fuse_loss)
            wrapped = ddp(model)
            wrapped(**packed(by_rank[dist.get_rank()][0])).loss.backward()
            step_loss(stock, by_rank, mode).backward()
            assert_same_gradients(model, stock, 2e-4)


def test_micro_batches_of_one_and_nine_labels_give_the_gradient_of_ten():
    model, stock = tiny("llama"), tiny("llama")
    samples = [make_batch("llama", 0, words=words) for words in (1, 9)]
    patch_model(model, loss_mode="token_mean")
    denominator = loss_denominator([sample["labels"] for sample in samples], mode="token_mean")
    for sample in samples:
        model(**sample, loss_denominator=denominator).loss.backward()
    step_loss(stock, [[samples]], "token_mean").backward()
    assert denominator == 10
    assert_same_gradients(model, stock)


class AlwaysDividing(Trainer):
    """Like the Trainer of transformers 5.6, it does not ask whether the loss is scaled already."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
        loss = loss / self.current_gradient_accumulation_steps
        loss.backward()
        return loss.detach()


@on_ranks(1, 2)
def test_a_trainer_that_always_divides_by_its_micro_batches():
    for index, mode in enumerate(MODES):
        options = {"kind": AlwaysDividing, "average_tokens_across_devices": index % 2 == 0}
        check_trainer("llama", mode, mode, gets_trainer=True, **options)


def test_a_dividing_trainer_still_knows_its_micro_batches_and_is_restored():
    model, counts = tiny("llama"), []
    with job() as folder:
        trainer = make_trainer(model, samples_of("llama", 3), folder, kind=AlwaysDividing)
        model.register_forward_pre_hook(lambda *_: counts.append(trainer.current_gradient_accumulation_steps))
        handle = patch_model(model, loss_mode="token_sum", trainer=trainer)
        trainer.train()
        handle.remove()
    assert counts == [2, 2, 1] and not {"training_step", "compute_loss"} & vars(trainer).keys()


def test_a_trainer_that_divides_by_its_argument_is_refused():
    class Ancient(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps

    with job() as folder, pytest.raises(NotImplementedError, match=r"Ancient on transformers 5\.\d+"):
        trainer = make_trainer(tiny("llama"), [], folder, kind=Ancient)
        patch_model(trainer.model, loss_mode="token_mean", trainer=trainer)


def test_the_pinned_trainer_needs_no_correction():
    with job() as folder:
        assert fixed_loss_divisor(make_trainer(tiny("llama"), [], folder)) is None
    assert not trainer_counts_first_labels()
