"""What `balance_samples` learns from a patched model."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils.versions import base_model_of
from pymmperf.balance.costs import Cost, CostModel
from pymmperf.balance.samples.media import STANDARD_MEDIA
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve

_KINDS = {next(iter(media.fields)): kind for kind, media in STANDARD_MEDIA.items()}


def sample_options(model: Any, family: ModelFamily, balances_encoders: bool, pack: bool) -> dict[str, Any]:
    config = model.config.get_text_config()
    token_ids, costs = {}, {"text": CostModel.from_config(config), **dict.fromkeys(STANDARD_MEDIA, CostModel(linear=0))}
    for tower in family.towers:
        for modality in (each for each in tower.modalities if each.data in _KINDS):
            if modality.token_id is not None:
                token_ids[_KINDS[modality.data]] = modality.token_id
            if not balances_encoders:  # Otherwise all ranks spend equally long there, wherever a sample goes.
                costs[_KINDS[modality.data]] = _cost_of(model, tower)
    if pack and (not family.balance_tokens or family.recurrent_modules):
        raise ValueError(f"pack=True needs attention alone to mix tokens, which is not known of {type(model).__name__}")
    if pack and family.position_axes > 1 and len(family.towers) > 1:
        raise ValueError(f"pack=True cannot make the positions of {type(model).__name__}, which depend on its audio")
    positions = partial(_rope_positions, model, family) if pack and family.position_axes > 1 else None
    return {"token_ids": token_ids, "costs": costs, "positions": positions}


def _cost_of(model: Any, tower: Tower) -> Any:
    cost: Cost = tower.spec.cost
    if not isinstance(cost, CostModel) or cost == CostModel():  # It only counts tiles, which all cost the same.
        config = resolve(model, tower.encoder).config
        if hasattr(config, "image_size"):
            side, patch = (x[0] if isinstance(x, (list, tuple)) else x for x in (config.image_size, config.patch_size))
            cost = CostModel(linear=float(CostModel.from_config(config)([(side // patch) ** 2])))
    is_trained = any(each.requires_grad for each in resolve(model, tower.encoder).parameters())
    # The backward pass, which a frozen encoder lacks, is two thirds of the work.
    return cost if is_trained else lambda sizes: torch.as_tensor(cost(sizes)) / 3


def _rope_positions(model: Any, family: ModelFamily, batch: Mapping[str, Any]) -> Tensor | None:
    """Return M-RoPE's [3, samples, tokens] for a padded batch, or None if it has only text."""
    if not any(batch.get(each.data) is not None for tower in family.towers for each in tower.modalities):
        return None
    find = base_model_of(model).get_rope_index
    return find(**{name: batch[name] for name in inspect.signature(find).parameters if name in batch})[0]
