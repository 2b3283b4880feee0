"""Which family a model belongs to."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import (
    gemma3,
    gemma4,
    glm4v,
    qwen,
    qwen3_5,
    qwen3_omni,
    qwen3_vl_moe,
    tiled,
)

Description: TypeAlias = ModelFamily | Callable[[Any], ModelFamily]

_TEXT = ModelFamily(trust_head=True, context_parallel=True, balance_tokens=True)
_SOFT_CAPPED_TEXT = replace(_TEXT, softcap="final_logit_softcapping")

# By name, so that no model is imported before it is used.
_BUILT_IN: dict[str, Description] = {
    "Qwen2VLForConditionalGeneration": qwen.qwen2_vl,
    "Qwen2_5_VLForConditionalGeneration": qwen.qwen2_5_vl,
    "Qwen3VLForConditionalGeneration": qwen.qwen3_vl,
    "Qwen2_5OmniThinkerForConditionalGeneration": qwen.omni_thinker,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl_moe.qwen3_vl_moe,
    "Qwen3OmniMoeThinkerForConditionalGeneration": qwen3_omni.qwen3_omni_thinker,
    "Qwen3_5ForConditionalGeneration": qwen3_5.qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.qwen3_5,
    "Glm4vForConditionalGeneration": glm4v.glm4v,
    "Glm4vMoeForConditionalGeneration": glm4v.glm4v_moe,
    "Gemma3ForConditionalGeneration": gemma3.gemma3,
    "Gemma4ForConditionalGeneration": gemma4.gemma4,
    "InternVLForConditionalGeneration": tiled.internvl,
    "LlavaForConditionalGeneration": tiled.llava,
    "SmolVLMForConditionalGeneration": tiled.smolvlm,
    "Idefics3ForConditionalGeneration": tiled.smolvlm,  # The class of the first SmolVLM checkpoints.
    "LlamaForCausalLM": _TEXT,
    "MistralForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT,
    "Qwen3MoeForCausalLM": replace(_TEXT, context_parallel=False),  # Its router's loss needs the whole sequence.
    "Qwen3_5ForCausalLM": qwen3_5.TEXT,
    "Qwen3_5MoeForCausalLM": qwen3_5.TEXT,
    "GemmaForCausalLM": _TEXT,
    "Gemma2ForCausalLM": _SOFT_CAPPED_TEXT,
    "Gemma3ForCausalLM": _SOFT_CAPPED_TEXT,
}
_registered: dict[type, Description] = {}


def register_family(model_class: type, family: Description) -> None:
    """Describe a transformers class and its subclasses to `patch_model`. It replaces any earlier description.

    Args:
        family: a `ModelFamily`, or a function from the model's config to one.

    Raises:
        TypeError: if an argument has the wrong type.

    Example:
        >>> import transformers
        >>> class MyLlama(transformers.LlamaForCausalLM): ...
        >>> pymmperf.register_family(MyLlama, pymmperf.ModelFamily(trust_head=True, context_parallel=True))
    """
    if not isinstance(model_class, type) or not _is_pretrained(model_class):
        raise TypeError(f"model_class must be a subclass of transformers' PreTrainedModel, got {model_class!r}")
    if not isinstance(family, ModelFamily) and not callable(family):
        raise TypeError(f"family must be a ModelFamily or a function from a config to one, got {family!r}")
    _registered[model_class] = family


def is_built_in(stock_class: type) -> bool:
    return stock_class not in _registered and _description_of(stock_class) is not None


class Found(NamedTuple):
    model: Any
    stock_class: Any
    """The class whose `forward` the family describes."""
    family: ModelFamily | None


def find_model(wrapper: nn.Module) -> Found:
    """The outermost transformers model that is described or has a head; failing that, the outermost one."""
    modules = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    models: list[Any] = [module for module in modules if _is_pretrained(type(module))]
    if not models:
        raise TypeError(f"model must be a transformers model or hold one, got a {type(wrapper).__name__}")
    for model in models:
        for base in type(model).__mro__:
            if (description := _description_of(base)) is not None:
                return Found(model, base, _family_from(description, model.config))
        if model.get_output_embeddings() is not None:
            return Found(model, type(model), None)
    return Found(models[0], type(models[0]), None)


def _is_pretrained(kind: type) -> bool:
    # Whoever has such a class has imported this.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and issubclass(kind, modeling.PreTrainedModel)


def _description_of(kind: type) -> Description | None:
    # A model's remote code may reuse the name of a stock class for different code.
    is_stock = kind.__module__.startswith("transformers.models.")
    return _registered.get(kind, _BUILT_IN.get(kind.__name__) if is_stock else None)


def _family_from(description: Description, config: Any) -> ModelFamily:
    with torch.device("cpu"):  # The caller may be building its model on the meta device.
        family = description if isinstance(description, ModelFamily) else description(config)
    if not isinstance(family, ModelFamily):
        raise TypeError(f"the registered function must return a ModelFamily, got {family!r}")
    return family
