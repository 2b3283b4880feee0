"""`patch_model` in one process."""

import copy
import inspect

import pytest
import torch

from pymmperf import patch_model
from tests.support.helpers import attributes, gradients
from tests.support.stock_models import with_lora
from tests.support.tiny_qwen import make_batch, tiny_model
from tests.support.training import assert_same_gradients

BATCH = make_batch(0, images=[(1, 4, 6)], videos=[(2, 2, 4)])


def assert_same_step(model, stock, **inputs):
    output, expected = model(**inputs), stock(**inputs)
    output.loss.backward()
    expected.loss.backward()
    torch.testing.assert_close(output.loss, expected.loss)
    assert_same_gradients(model, stock, 2e-5)
    return output


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"num_items_in_batch": 20},
        {"num_items_in_batch": torch.tensor(0.5)},
        {"shift_labels": BATCH["labels"]},
        {"labels": BATCH["labels"].clamp(min=0), "ignore_index": 0},
        {"logits_to_keep": 3, "shift_labels": BATCH["labels"][:, -3:]},
    ],
)
def test_the_fused_step_equals_the_stock_one(backend, tied, extra):
    model = tiny_model(tied)
    patch_model(model)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    assert assert_same_step(model, tiny_model(tied), **{**BATCH, **extra}).logits is None


def test_positional_arguments_and_tuples():
    model, ids = tiny_model(), make_batch(1)["input_ids"]
    expected = model(ids, labels=ids, return_dict=False)
    patch_model(model)
    output = model(ids, None, None, None, None, ids, return_dict=False)
    torch.testing.assert_close(output[0], expected[0])
    assert output[1] is None and len(output) == len(expected)


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 0}])
def test_no_labels_give_zero(extra):
    model = tiny_model()
    patch_model(model)
    loss = model(**{**BATCH, "labels": torch.full_like(BATCH["labels"], -100)}, **extra).loss
    loss.backward()
    assert loss == 0 and all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_other_calls_return_stock_logits():
    model, stock = tiny_model(), tiny_model()
    patch_model(model)
    prompt = {name: value for name, value in BATCH.items() if name != "labels"}
    assert torch.equal(model(**prompt).logits, stock(**prompt).logits)
    assert torch.equal(model.eval()(**BATCH).logits, stock.eval()(**BATCH).logits)
    assert torch.equal(model.generate(**prompt, max_new_tokens=3), stock.generate(**prompt, max_new_tokens=3))


def test_remove_restores_everything_even_after_an_error_and_a_second_patch():
    model = tiny_model()
    before, keys, signature = attributes(model), list(model.state_dict()), inspect.signature(model.forward)
    first, second = patch_model(model), patch_model(model)
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    with pytest.raises(IndexError, match="outside the vocabulary"):
        model(**{**BATCH, "labels": BATCH["labels"] + 1000})
    first.remove()
    assert model(**BATCH).logits is None
    second.remove()
    second.remove()
    assert attributes(model) == before and model(**BATCH).logits is not None


def test_a_deep_copy_trains_its_own_parameters():
    model = tiny_model()
    patch_model(model)
    assert assert_same_step(copy.deepcopy(model), tiny_model(), **BATCH).logits is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_autocast_and_gradient_checkpointing(backend):
    model, stock = tiny_model(), tiny_model()
    patch_model(model)
    model.gradient_checkpointing_enable()
    for each in (model, stock):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**BATCH, use_cache=False).loss
        loss.backward()
    ours, theirs = (torch.cat([g.flatten() for g in gradients(each).values()]) for each in (model, stock))
    assert (ours - theirs).norm() <= 0.02 * theirs.norm()


def test_lora_elsewhere_leaves_the_loss_fused():
    model = with_lora(tiny_model(), "q_proj")
    patch_model(model)
    assert assert_same_step(model, with_lora(tiny_model(), "q_proj"), **BATCH).logits is None


def test_lora_on_the_head_affects_the_loss_and_trains(backend):
    model = with_lora(tiny_model(), "lm_head")
    patch_model(model)
    output = assert_same_step(model, with_lora(tiny_model(), "lm_head"), **BATCH)
    assert output.logits is None
    assert abs(output.loss - tiny_model()(**BATCH).loss) > 1e-3
    assert all(grad.any() for grad in gradients(model).values())


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda model: model.lm_head.register_forward_hook(lambda _m, _a, logits: logits / 2), "hooks"),
        (lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()), "loss_function"),
    ],
)
def test_code_that_needs_logits_gets_them(change, reason):
    model, stock = tiny_model(), tiny_model()
    patch_model(model)
    change(model), change(stock)
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_step(model, stock, **BATCH)


def add_z_loss(output):
    output.loss = output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()
    return output


@pytest.mark.parametrize("by_subclass", [False, True])
def test_a_forward_of_the_users_own_gets_logits_and_its_arguments(by_subclass):
    model, stock = tiny_model(), tiny_model()
    base = type(model)

    class WithZLoss(base):
        def forward(self, *args, **kwargs):
            return add_z_loss(super().forward(*args, **kwargs))

    for each in (model, stock):
        if by_subclass:
            each.__class__ = WithZLoss
        else:
            each.forward = lambda *args, each=each, **kwargs: add_z_loss(base.forward(each, *args, **kwargs))
    patch_model(model)
    ids = make_batch(1)["input_ids"]
    with pytest.warns(RuntimeWarning, match="forward of its own"):
        torch.testing.assert_close(model(ids, labels=ids).loss, stock(ids, labels=ids).loss)


def test_patching_before_the_ranks_have_joined_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="before init_process_group"):
        patch_model(tiny_model())


def test_other_models_are_refused_by_name():
    with pytest.raises(TypeError, match=r"must be a transformers model.* Linear"):
        patch_model(torch.nn.Linear(1, 1))
