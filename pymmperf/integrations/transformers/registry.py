"""Which family a model belongs to."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.models import (
    gemma3,
    gemma4,
    glm4v,
    llava_next,
    llava_onevision,
    mistral3,
    qwen,
    qwen3_5,
    qwen3_omni,
    qwen3_vl_moe,
    tiled,
)

Description: TypeAlias = ModelFamily | Callable[[Any], ModelFamily]

_TEXT = ModelFamily(trust_head=True, context_parallel=True, balance_tokens=True, relative_positions=True)
_SOFT_CAPPED_TEXT = replace(_TEXT, softcap="final_logit_softcapping")

# Programs written for 0.1.0 make no collective for these models, and could hang on one. New families belong here.
_BALANCED_ON_REQUEST: dict[str, Description] = {
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl_moe.qwen3_vl_moe,
    "Qwen3OmniMoeThinkerForConditionalGeneration": qwen3_omni.qwen3_omni_thinker,
    "Qwen3_5ForConditionalGeneration": qwen3_5.qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.qwen3_5,
    "Glm4vForConditionalGeneration": glm4v.glm4v,
    "Glm4vMoeForConditionalGeneration": glm4v.glm4v_moe,
    "Gemma3ForConditionalGeneration": gemma3.gemma3,
    "Gemma4ForConditionalGeneration": gemma4.gemma4,
    "LlavaNextForConditionalGeneration": llava_next.llava_next,
    "LlavaOnevisionForConditionalGeneration": llava_onevision.llava_onevision,
    "Mistral3ForConditionalGeneration": mistral3.mistral3,
}
# By name, so that no model is imported before it is used.
_BUILT_IN: dict[str, Description] = {
    "Qwen2VLForConditionalGeneration": qwen.qwen2_vl,
    "Qwen2_5_VLForConditionalGeneration": qwen.qwen2_5_vl,
    "Qwen3VLForConditionalGeneration": qwen.qwen3_vl,
    "Qwen2_5OmniThinkerForConditionalGeneration": qwen.omni_thinker,
    "InternVLForConditionalGeneration": tiled.internvl,
    "LlavaForConditionalGeneration": tiled.llava,
    "SmolVLMForConditionalGeneration": tiled.smolvlm,
    "Idefics3ForConditionalGeneration": tiled.smolvlm,  # The class of the first SmolVLM checkpoints.
    **_BALANCED_ON_REQUEST,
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


def register_family(model_class: type, family: Description | type, **changes: Any) -> None:
    """Describe a transformers class and its subclasses to `patch_model`. It replaces any earlier description.

    Args:
        family: a `ModelFamily`, a function from the model's config to one, or a model class whose family to take.
        changes: fields of `ModelFamily` to replace in that family.

    Raises:
        TypeError: if an argument has the wrong type, or a change names no field.
        ValueError: if `family` is a class that has none.

    Example:
        >>> import transformers
        >>> class MyLlama(transformers.LlamaForCausalLM): ...
        >>> pymmperf.register_family(MyLlama, pymmperf.ModelFamily(trust_head=True, context_parallel=True))
        >>> pymmperf.register_family(transformers.Olmo2ForCausalLM, transformers.LlamaForCausalLM, trust_head=False)
    """
    if not isinstance(model_class, type) or not _is_pretrained(model_class):
        raise TypeError(f"model_class must be a subclass of transformers' PreTrainedModel, got {model_class!r}")
    if not isinstance(family, ModelFamily) and not callable(family):
        raise TypeError(
            f"family must be a ModelFamily or a function from a config to one, or a model class, got {family!r}"
        )
    if unknown := changes.keys() - (known := [each.name for each in fields(ModelFamily)]):
        raise TypeError(f"ModelFamily has no field {min(unknown)!r}; it has {known}")
    if isinstance(family, type):
        if (base := next((each for each in family.__mro__ if _description_of(each)), None)) is None:
            raise ValueError(f"{family.__name__} has no family to extend")
        # Paths that the user gives are those of the user's release, so they must not be fitted to it.
        keeps_paths = is_built_in(base) and not changes.keys() & {"decoder", "towers"}
        _registered[model_class] = _Extension(_description_of(base), changes, keeps_paths)
    else:
        _registered[model_class] = _Extension(family, changes, False) if changes else family


@dataclass(frozen=True)
class _Extension:
    base: Any
    changes: dict[str, Any]
    is_built_in: bool

    def __call__(self, config: Any) -> ModelFamily:
        return replace(_family_from(self.base, config), **self.changes)


def is_built_in(stock_class: type) -> bool:
    """Such a family describes the newest transformers, and is fitted to the installed release."""
    if isinstance(registered := _registered.get(stock_class), _Extension):
        return registered.is_built_in
    return stock_class not in _registered and _description_of(stock_class) is not None


def is_balanced_by_default(stock_class: type) -> bool:
    return stock_class in _registered or stock_class.__name__ not in _BALANCED_ON_REQUEST


def built_in_names() -> list[str]:
    return list(_BUILT_IN)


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
