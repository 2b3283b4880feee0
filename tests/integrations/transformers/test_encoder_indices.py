"""The index math around the encoders under `balance_tokens`: the stock results, with no host sync."""

from unittest import mock

import numpy as np
import pytest
import torch

from pymmperf import patch_model, use_backend
from pymmperf.integrations.transformers import batch as batch_checks
from pymmperf.integrations.transformers.vision.indices import Permutation, Places
from tests.support.cut_images import CUTTABLE, MANY, assert_same_indices, decoder_inputs, image_batch
from tests.support.stock_models import tiny


@pytest.mark.parametrize("name", CUTTABLE)
def test_the_stock_results(name):
    assert_same_indices(name)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "omni", "omni3", "glm4v"])
@use_backend("python")
def test_nothing_is_read_from_the_device_after_the_batch(name, monkeypatch):
    """A tensor on the meta device has no values, so any host sync raises."""
    model, batch = tiny(name).to("meta"), image_batch(name, 0, MANY)
    on_device, on_host = {key: x.to("meta") for key, x in batch.items()}, batch_checks.on_host
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        decoder_inputs(model, on_device)
    patch_model(model, balance_tokens=True, fuse_loss=False)
    monkeypatch.setattr(batch_checks, "on_host", lambda _, *rest: on_host(batch, *rest))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # It refuses the meta device.
    found = decoder_inputs(model, on_device)
    assert found["position_ids"].is_meta
    with torch.autograd.profiler.profile() as profile:
        found["inputs_embeds"].sum().backward()
    assert not {"aten::masked_select", "aten::nonzero"} & {event.name for event in profile.function_events}


def test_a_permutation_gathers_by_runs_and_is_otherwise_a_tensor():
    order = np.array([3, 4, 0, 1, 2])
    index, plain, x = Permutation.of(order), torch.from_numpy(order), torch.randn(5, 5, requires_grad=True)
    for use in (lambda i: x[i, :], lambda i: x[torch.argsort(i)], lambda i: x[:, i], lambda i: x[i, i[:1]] * i):
        found, expected = use(index), use(plain)
        assert type(found) is torch.Tensor and torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(each.sin().sum(), x)[0] for each in (found, expected)))
    assert "Index" not in x[torch.argsort(index), :].grad_fn.name()


@pytest.mark.parametrize("rows", [0, 3, 4])
def test_places_scatter_as_a_mask_does(rows):
    mask = torch.tensor([[0, 1, 1], [1, 0, 0]], dtype=torch.bool)[..., None] & bool(rows)
    inputs = text, features = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (rows, 4))]
    found, expected = (text.masked_scatter(each, features) for each in (Places.of(mask, mask[..., 0].numpy()), mask))
    assert type(found) is torch.Tensor and torch.equal(found, expected)
    assert ("MaskedScatter" in found.grad_fn.name()) == (rows == 4)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))


def test_a_users_own_positions_are_left_alone():
    model, batch, calls = tiny("qwen2_vl"), image_batch("qwen2_vl", 0, MANY[1:3]), []
    stock = model.model.get_rope_index
    model.model.get_rope_index = lambda ids, **others: calls.append(ids) or stock(ids, **others)
    patch_model(model, balance_tokens=True)
    with mock.patch.object(batch_checks, "on_host", lambda *_: {key: x.clone() for key, x in batch.items()}):
        model(**batch)
    assert len(calls) == 1 and calls[0] is batch["input_ids"]


def test_a_compiled_model():
    model, batch = tiny("qwen2_5_vl"), image_batch("qwen2_5_vl", 0, MANY[:2])
    expected = decoder_inputs(model, batch)["inputs_embeds"]
    patch_model(model, balance_tokens=True)
    for block in (*model.model.visual.blocks, model.get_decoder()):
        block.forward = torch.compiler.disable(block.forward)  # Tracing these takes long, and other tests do it.
    found = []
    model.get_decoder().register_forward_pre_hook(lambda _, __, given: found.append(given), with_kwargs=True)
    torch.compile(model, backend="eager")(**batch).loss.backward()
    torch.testing.assert_close(found[0]["inputs_embeds"], expected)
