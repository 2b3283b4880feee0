"""Models that the patch does not know, and families that users register."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM

from pymmperf import EncoderSpec, Modality, ModelFamily, Rows, Tower, patch_model, register_family
from pymmperf.integrations.transformers import registry
from tests.support.padded_batches import uneven_steps
from tests.support.ranks import on_ranks
from tests.support.stock_models import MODELS, make_batch, tiny
from tests.support.stock_reference import MIXED, assert_follows, assert_same_gradients, batches_of, ddp, step_loss

TEXT_CONFIG, STEPS = MODELS["llama"][1], batches_of("llama", [[{}]] * 2)


def text_model(kind, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **TEXT_CONFIG | options)
    ).train()


def test_a_plain_head_is_fused_and_the_trial_leaves_no_trace():
    model, stock = (text_model("olmo2", attention_dropout=0.5).eval() for _ in range(2))
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="does not know Olmo2ForCausalLM: applied fuse_loss."):
        handle = patch_model(model)
    assert handle.skipped == {} and torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())
    model.training = stock.training = True  # Without the dropout.
    assert_follows(model, model, stock, STEPS, replica=0)


@pytest.mark.parametrize("kind, options", [("cohere", {}), ("granite", {"logits_scaling": 1 + 1e-6})])
def test_a_head_whose_logits_are_changed_is_not_fused(kind, options):
    model = text_model(kind, **options)
    with pytest.warns(RuntimeWarning, match="applied nothing; not fuse_loss, because the model changes or reads"):
        patch_model(model)
    assert_follows(model, model, text_model(kind, **options), STEPS, replica=0, is_fused=False)


def test_a_loss_mode_works_from_changed_logits():
    model, stock = text_model("cohere"), text_model("cohere")
    with pytest.warns(RuntimeWarning, match="applied loss_mode; not fuse_loss"):
        patch_model(model, loss_mode="token_sum")
    model(**STEPS[0][0]).loss.backward()
    step_loss(stock, [[STEPS[0]]], "token_sum").backward()
    assert_same_gradients(model, stock)


def remote_llama(finish):
    """Other code under the name of a known class. `finish` makes the loss from the logits."""

    def forward(self, input_ids, labels, return_dict=True, **kwargs):
        logits = self.lm_head(self.model(input_ids)[0])
        return transformers.modeling_outputs.CausalLMOutput(finish(self, logits, labels, kwargs), logits)

    def __init__(self):
        transformers.PreTrainedModel.__init__(self, (stock := tiny("llama")).config)
        self.model, self.lm_head = stock.model, stock.lm_head

    return type("LlamaForCausalLM", (transformers.LlamaPreTrainedModel,), {"__init__": __init__, "forward": forward})()


def stock_loss(model, logits, labels, kwargs):
    return model.loss_function(logits.float(), labels, 101, **kwargs)


@pytest.mark.parametrize(
    "finish, reason",
    [
        (lambda m, logits, *rest: stock_loss(m, logits, *rest) + logits.logsumexp(-1).mean(), "with logsumexp"),
        (lambda m, logits, *rest: stock_loss(m, logits.clamp(-50, 50), *rest), "with clamp"),
        (lambda m, logits, labels, kwargs: stock_loss(m, logits, labels.roll(1), kwargs), "changes the labels"),
        (lambda m, logits, labels, _: stock_loss(m, logits, labels, {}), "does not hand its keywords on"),
        (lambda m, *_: m.lm_head.weight.sum(), "does not make one call of its head"),
    ],
)
def test_the_trial_sees_what_values_would_not_show(finish, reason):
    model, batch = remote_llama(finish), STEPS[0][0]
    expected = model(**batch).loss
    with pytest.warns(RuntimeWarning, match=f"does not know LlamaForCausalLM.*{reason}"):
        patch_model(model)
    assert model(**batch).loss == expected


def test_a_model_that_leaves_the_trials_path_raises():
    def finish(model, logits, labels, kwargs):
        return stock_loss(model, logits, labels if labels.shape[1] == 4 else labels.roll(1), kwargs)

    with pytest.warns(RuntimeWarning, match="applied fuse_loss"):
        patch_model(model := remote_llama(finish))
    with pytest.raises(RuntimeError, match="changed the labels"):
        model(**STEPS[0][0])
    with pytest.warns(RuntimeWarning, match="applied loss_mode"):
        patch_model(model := remote_llama(lambda _, logits, *__: logits.mean()), loss_mode="token_sum")
    with pytest.raises(RuntimeError, match="made its loss without its loss_function"):
        model(**STEPS[0][0])


def test_models_without_a_head_or_without_weights():
    with pytest.warns(RuntimeWarning, match="LlamaModel: applied nothing.* no language-model head"):
        patch_model(tiny("llama").model)
    with torch.device("meta"):
        with pytest.warns(RuntimeWarning, match="a trial call on 4 tokens.* raised"):
            patch_model(text_model("olmo2"))
        assert patch_model(LlamaForCausalLM(tiny("llama").config)).applied == ("fuse_loss",)


def vipllava():
    torch.manual_seed(0)
    config = transformers.VipLlavaConfig(**MODELS["llava"][1] | {"vision_feature_layers": [-1, -2]})
    return transformers.VipLlavaForConditionalGeneration(config).train()


def describe_vipllava(config):
    tower = Tower(
        encoder="model.vision_tower",
        spec=EncoderSpec(inputs={"pixel_values": Rows()}, outputs={"hidden_states": Rows()}),
        modalities=[Modality("pixel_values")],
        features="model.get_image_features",
        blank={"pixel_values": torch.ones(1, 3, config.vision_config.image_size, config.vision_config.image_size)},
        projector="model.multi_modal_projector",
        unused=["model.vision_tower.post_layernorm"],
    )
    return ModelFamily(decoder="model.language_model", towers=[tower])


def test_an_encoder_that_nobody_described_is_named():
    model = vipllava()
    with pytest.warns(RuntimeWarning, match="applied fuse_loss; not balance_encoder, because .* its vision_config"):
        patch_model(model)
    assert_follows(model, model, vipllava(), [[make_batch("llava", 0, images=2)]], replica=0)
    pixtral = {**MODELS["llava"][1]["vision_config"], "model_type": "pixtral", "head_dim": 4}
    config = transformers.LlavaConfig(text_config=dict(TEXT_CONFIG), vision_config=pixtral)
    with pytest.warns(RuntimeWarning, match="knows only part of Llava.*not balance_encoder"):
        patch_model(transformers.LlavaForConditionalGeneration(config))


@on_ranks(2)
def test_a_registered_family_is_balanced():
    with mock.patch.dict(registry._registered):
        register_family(transformers.VipLlavaForConditionalGeneration, describe_vipllava)
        handle = patch_model(model := vipllava())
    assert_follows(model, ddp(model), vipllava(), batches_of("llava", MIXED[:3]))
    assert handle.applied == ("balance_encoder", "fuse_loss") and handle.total.items_moved > 0


@on_ranks(2)
def test_a_family_extends_a_built_in_one():
    with mock.patch.dict(registry._registered):
        register_family(transformers.Olmo2ForCausalLM, LlamaForCausalLM, context_parallel=False)
        handle = patch_model(model := text_model("olmo2"), balance_tokens=True)
        with pytest.raises(NotImplementedError, match="not known to mix tokens in attention alone"):
            patch_model(text_model("olmo2"), cp_group=torch.distributed.group.WORLD)
    assert_follows(model, ddp(model), text_model("olmo2"), uneven_steps("llama", 2)[1:2])
    assert handle.calls == {"fuse_loss": 1, "balance_tokens": 1} and handle.tokens.total.padding_dropped


@mock.patch.dict(registry._registered)
def test_bad_descriptions():
    model = vipllava()
    (tower,) = describe_vipllava(model.config).towers
    mistakes = [
        (lambda: register_family("VipLlava", ModelFamily()), TypeError, "subclass of transformers' PreTrainedModel"),
        (lambda: register_family(type(model), {}), TypeError, "must be a ModelFamily or a function"),
        (lambda: register_family(type(model), LlamaForCausalLM, tower=tower), TypeError, "no field 'tower'"),
        (lambda: register_family(type(model), transformers.Olmo2ForCausalLM), ValueError, "no family to extend"),
        (lambda: ModelFamily(two_way_tokens={"types": [1]}), ValueError, "needs makes_masks"),
        (lambda: ModelFamily(towers=tower), TypeError, "towers must be a list of Tower"),
        (lambda: ModelFamily(softcap="cap"), ValueError, "softcap needs trust_head"),
        (lambda: dataclasses.replace(tower, blank={}), ValueError, "blank must hold a tensor for 'pixel_values'"),
        (lambda: dataclasses.replace(tower, modalities=["pixel_values"]), TypeError, "list of Modality"),
    ]
    for make, kind, pattern in mistakes:
        with pytest.raises(kind, match=pattern):
            make()
    register_family(type(model), ModelFamily(towers=[dataclasses.replace(tower, encoder="model.visual")]))
    with pytest.raises(ValueError, match=r"names 'model\.visual', but VipLlavaModel has no 'visual'"):
        patch_model(model)
    register_family(type(model), lambda config: None)
    with pytest.raises(TypeError, match="must return a ModelFamily"):
        patch_model(model)
