"""Fitting a built-in family, which describes the newest transformers, to the model that the installed release makes.

Everything is found from the model, and nothing from the version number.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from pymmperf._utils.versions import names_its_outputs, transformers_release
from pymmperf.balance.encoder.arguments import innermost_module
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.registry import is_built_in


def check_paths(model: Any, family: ModelFamily) -> None:
    """Raise now, rather than on the one rank that first needs a path."""
    for path in (*_encoder_paths(family), *_decoder_paths(family)):
        resolve(model, path)


def without_unsupported(model: Any, stock_class: type, family: ModelFamily) -> tuple[ModelFamily, dict[str, str]]:
    """Return the family as it is on this release, and the reason for each feature that cannot run there."""
    if not is_built_in(stock_class):  # A user's family describes the user's release, so a wrong path there is an error.
        return family, {}
    towers = [_fit_tower(model, tower) for tower in family.towers]
    family = replace(family, decoder=_moved(model, family.decoder), towers=towers)
    refused = {}
    if (reason := _why_not_found(model, _encoder_paths(family))) is not None:
        refused["balance_encoder"] = reason
        if family.balance_tokens:  # It finds a batch's media through the towers.
            refused["balance_tokens"] = reason
        family = replace(family, towers=(), balance_tokens=False)
    if (reason := _why_not_found(model, _decoder_paths(family))) is not None:
        refused |= {name: reason for name in ("context_parallel", "balance_tokens") if getattr(family, name)}
        family = replace(family, context_parallel=False, balance_tokens=False)
    return family, refused


def mask_labels(inputs: dict[str, Any]) -> None:
    """A `forward` that makes the loss by itself leaves out the labels at padding. Bad input is left to the checks."""
    labels, mask = inputs.get("labels"), inputs.get("attention_mask")
    if isinstance(labels, Tensor) and isinstance(mask, Tensor) and mask.dim() == labels.dim() == 2:
        mask = mask[:, -labels.shape[1] :].to(labels.device)
        if mask.shape == labels.shape and labels.is_signed():
            inputs["labels"] = labels.where(mask != 0, -100)


def through_loss_function(model: Any, stock: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any) -> Any:
    """Run such a `forward` as later releases do, which hand the logits to the model's `loss_function`."""
    kwargs = dict(zip(names, args, strict=True)) | kwargs
    labels, as_tuple = kwargs.pop("labels"), kwargs.get("return_dict") is False
    output = stock(**kwargs | {"return_dict": True})
    output = type(output)(loss=model.loss_function(output.logits, labels), **output)
    return output.to_tuple() if as_tuple else output


def _fit_tower(model: Any, tower: Tower) -> Tower:
    spec, options, features = tower.spec, tower.options, _moved(model, tower.features)
    if _has(model, features) and not names_its_outputs(resolve(model, features)):
        options = [name for name in options if not name.startswith("output_")]  # The model did not pass these on.
        if tower.projector is None and "pooler_output" in spec.output_fields:  # The encoder returned just its features.
            spec = replace(spec, outputs=spec.output_fields["pooler_output"])
    if _has(model, path := _moved(model, tower.encoder)):
        encoder = resolve(model, path)
        taken = inspect.signature(innermost_module(getattr(encoder, "original_module", encoder)).forward).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):  # It has no precomputed inputs to drop.
            spec = replace(spec, derived={key: make for key, make in spec.derived.items() if make or key in taken})
    return replace(
        tower,
        spec=spec,
        options=options,
        features=features,
        encoder=_moved(model, tower.encoder),
        projector=tower.projector and _moved(model, tower.projector),
        unused=[_moved(model, path) for path in tower.unused],
    )


def _moved(model: Any, path: str) -> str:
    return next((each for each in _places(path) if _has(model, each)), path)


def _places(path: str) -> Iterator[str]:
    """Where a module or method is, from the newest release to the oldest."""
    yield path
    # CLIP and SigLIP had one more level.
    yield path.replace("vision_tower.", "vision_tower.vision_model.")
    # The Omni thinkers held their encoders themselves, and their `model` was the decoder.
    yield "model" if path == "model.language_model" else path.removeprefix("model.")


def _has(model: Any, path: str) -> bool:
    try:
        resolve(model, path)
    except ValueError:
        return False
    return True


def _encoder_paths(family: ModelFamily) -> list[str]:
    paths = [family.decoder] if family.towers else []
    for tower in family.towers:
        paths += [tower.encoder, tower.features, *tower.unused, *filter(None, [tower.projector])]
    return paths


def _decoder_paths(family: ModelFamily) -> list[str]:
    return [f"{family.decoder}.layers"] if family.context_parallel or family.balance_tokens else []


def _why_not_found(model: Any, paths: Iterable[str]) -> str | None:
    return next((f"it has no {path} in {transformers_release()}" for path in paths if not _has(model, path)), None)
