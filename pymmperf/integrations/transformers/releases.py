"""What the installed release of transformers does not allow, found from the model rather than the version number."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pymmperf._utils.versions import can_look_up_attention, takes_return_dict, transformers_release
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.registry import is_built_in


def check_paths(model: Any, family: ModelFamily) -> None:
    """Raise now, rather than on the one rank that first needs a path."""
    for path in (*_encoder_paths(family), *_decoder_paths(family)):
        resolve(model, path)


def without_unsupported(model: Any, stock_class: type, family: ModelFamily) -> tuple[ModelFamily, dict[str, str]]:
    """Return the part of the family that works on this release, and the reason for each feature that does not."""
    encoder = decoder = None
    if is_built_in(stock_class):  # A user's family describes the user's release, so a wrong path there is an error.
        encoder = _why_not_found(model, _encoder_paths(family)) or _why_not_named_outputs(model, family)
        decoder = _why_not_found(model, _decoder_paths(family))
    if _decoder_paths(family) and not can_look_up_attention():
        decoder = f"the attention interface of {transformers_release()} has no get_interface"
    refused = {}
    if encoder is not None:
        refused["balance_encoder"] = encoder
        if family.balance_tokens:  # It finds a batch's media through the towers.
            refused["balance_tokens"] = encoder
        family = replace(family, towers=(), balance_tokens=False)
    if decoder is not None:
        refused |= {name: decoder for name in ("context_parallel", "balance_tokens") if getattr(family, name)}
        family = replace(family, context_parallel=False, balance_tokens=False)
    return family, refused


def _encoder_paths(family: ModelFamily) -> list[str]:
    paths = [family.decoder] if family.towers else []
    for tower in family.towers:
        paths += [tower.encoder, tower.features, *tower.unused, *filter(None, [tower.projector])]
    return paths


def _decoder_paths(family: ModelFamily) -> list[str]:
    return [f"{family.decoder}.layers"] if family.context_parallel or family.balance_tokens else []


def _why_not_found(model: Any, paths: Iterable[str]) -> str | None:
    for path in paths:
        try:
            resolve(model, path)
        except ValueError:
            return f"it has no {path} in {transformers_release()}"
    return None


def _why_not_named_outputs(model: Any, family: ModelFamily) -> str | None:
    """Qwen's encoders began to name their outputs in the release whose `get_*_features` took `return_dict`."""
    for tower in family.towers:
        is_named = isinstance(tower.spec.outputs, Mapping) and "pooler_output" in tower.spec.outputs
        if is_named and not takes_return_dict(resolve(model, tower.features)):
            return f"{tower.encoder} returns no pooler_output in {transformers_release()}"
    return None
