"""`check_family` passes the built-in families, and names the fault in a wrong one."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from pymmperf import Modality, Rows, patch_model, register_family
from pymmperf.integrations.transformers import registry
from pymmperf.testing import check_family
from tests.support.helpers import attributes
from tests.support.stock_models import make_batch, tiny


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def batches(name):
    return [make_batch(name, 0, images=2, videos=1, clips=2)]


@pytest.mark.parametrize("name", ["omni3", "qwen3_5", "gemma4", "llava_next", "mistral3", "smolvlm"])
def test_a_built_in_family_passes_and_the_model_is_left_alone(name):
    model = tiny(name).eval().bfloat16()
    handle, before = patch_model(model), attributes(model)
    check_family(model, batches(name))
    assert attributes(model) == before and not model.training and model.dtype == torch.bfloat16
    assert not any(handle.calls.values()) and all(parameter.grad is None for parameter in model.parameters())


def in_tower(**changes):
    return lambda family: {"towers": [replace(family.towers[0], **changes), *family.towers[1:]]}


def in_spec(**changes):
    return lambda family: in_tower(spec=replace(family.towers[0].spec, **changes))(family)


def in_modality(**changes):
    return lambda family: in_tower(modalities=[replace(family.towers[0].modalities[0], **changes)])(family)


MERGED = Rows(lambda grid: grid.prod(1) // 4)
FAULTS = {
    "blank": ("llava", in_tower(blank={"pixel_values": torch.ones(1, 3, 4, 4)}), "the blank .* text-only rank"),
    "NaN": ("llava", in_tower(blank={"pixel_values": torch.full((1, 3, 8, 8), torch.nan)}), "blank .* not finite"),
    "no projector": ("llava", in_tower(features="encode"), "media give model.multi_modal_projector"),
    "path": ("llava", in_tower(projector="model.connector"), "a path is wrong.* no 'connector'"),
    "count": ("llava", in_modality(count=lambda pixels, _: len(pixels)), "48 places for pixel_values"),
    "item_sizes": ("llava", in_modality(item_sizes=lambda *_: [1]), r"gives \[1\], but the encoder gets \[1, 1, 1\]"),
    "video": ("qwen2_vl", in_tower(modalities=[Modality("pixel_values")]), r"promise the calls \['model.visual'\]"),
    "order": ("omni", lambda family: {"towers": family.towers[::-1]}, "in this order"),
    "rows": ("qwen2_vl", in_spec(outputs={"pooler_output": Rows()}), "the spec of model.visual .* rows"),
    "field": ("qwen3_vl", in_spec(outputs={"pooler_output": MERGED}), "the spec of model.visual"),
    "soft cap": ("gemma2", lambda _: {"softcap": None}, "check trust_head and softcap .* the loss is"),
    "leak": ("qwen3_5_text", lambda _: {"recurrent_modules": ()}, "balance_tokens is wrong.* the loss is"),
    "two-way": ("gemma3_vl", lambda _: {"two_way_tokens": {}}, r"balance_tokens is wrong.*batch 0 with padding"),
    "masks": ("gemma3_vl", lambda _: {"two_way_tokens": {}, "makes_masks": False}, "balance_tokens is wrong"),
    "positions": ("qwen2_vl", lambda _: {"hides_text_positions": False}, "balance_tokens is wrong.* packed text"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    name, changes, pattern = FAULTS[fault]
    model = tiny(name)
    if fault == "no projector":
        model.encode = partial(model.model.vision_tower, output_hidden_states=True)
    register_family(type(model), type(model), **changes(registry.find_model(model).family))
    with pytest.raises(AssertionError, match=pattern):
        check_family(model, batches(name))


def test_positions_that_are_not_relative_are_found():
    model = tiny("llama", initializer_range=0.5)
    rotary = model.model.rotary_emb
    rotary.register_forward_pre_hook(lambda _, x, named: (x, {k: v**2 for k, v in named.items()}), with_kwargs=True)
    with pytest.raises(AssertionError, match="check relative_positions"):
        check_family(model, batches("llama"))
    register_family(type(model), type(model), relative_positions=False)
    check_family(model, batches("llama"))


def test_items_that_depend_on_each_other_are_found():
    model, (batch,) = tiny("omni3"), batches("omni3")
    batch["feature_attention_mask"][1, 97:] = 0
    for layer in (model.model.audio_tower.conv2d1, model.model.audio_tower.conv2d2):
        torch.nn.init.ones_(layer.bias)  # With no bias, padding stays zero.
    check_family(model, [batch])
    register_family(type(model), type(model), **in_modality(can_move=None)(registry.find_model(model).family))
    with pytest.raises(AssertionError, match=r"audio_tower fails when each item is encoded alone.* the stock model's"):
        check_family(model, [batch])


def test_bad_arguments():
    llava = batches("llava")[0]
    mistakes = [
        (tiny("llama"), batches("llama")[0], TypeError, "must be a list"),
        (tiny("llama"), [{"input_ids": llava["input_ids"]}], TypeError, "input_ids and labels"),
        (tiny("llama").model, batches("llama"), ValueError, "LlamaModel has no family"),
        (tiny("llama", attention_dropout=0.5), batches("llama"), ValueError, "set every dropout"),
        (tiny("llava"), [make_batch("llava", 0)], ValueError, "no batch has pixel_values"),
        (tiny("llava"), [llava | {"pixel_values": torch.ones(1)}], ValueError, "the stock model fails on batch 0"),
    ]
    for model, given, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            check_family(model, given)
