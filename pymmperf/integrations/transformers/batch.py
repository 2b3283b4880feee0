"""Checking one rank's batch at the start of a call, while an error can still reach the other ranks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf.integrations.transformers.family import Modality, Tower
from pymmperf.ops.checks import check_tensor, check_token_count
from pymmperf.ops.cross_entropy.arguments import check_label_dtype

CACHES = ("cache", "past_key_values")


def has_stock_loss(model: Any) -> bool:
    return model.loss_function is versions.stock_loss_function()


def text_name(inputs: Mapping[str, Any]) -> str:
    return "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"


def on_host(inputs: Mapping[str, Any], towers: Sequence[Tower], more: Sequence[str]) -> dict[str, Tensor]:
    """Copy the small integer fields that planning reads to the host, in one host sync.

    Of the fields in `more`, dense masks and anything that is no tensor are left out.
    """
    sizes: Iterable[Any] = (modality.sizes for tower in towers for modality in tower.modalities)
    fields = {
        name: inputs[name] for name in ("input_ids", "labels", "shift_labels", *sizes) if inputs.get(name) is not None
    }
    for name, value in fields.items():
        check_tensor(name, value)
        check_token_count(name, value.numel())
    fields |= {name: x for name in more if isinstance(x := inputs.get(name), Tensor) and x.dim() < 4}
    if away := {name: value for name, value in fields.items() if value.device.type != "cpu"}:
        device = next(iter(away.values())).device
        joined = torch.cat([value.to(device, torch.int64).flatten() for value in away.values()]).cpu()
        for (name, value), part in zip(away.items(), joined.split([x.numel() for x in away.values()]), strict=True):
            fields[name] = part.view(value.shape)
    return fields


def check_text(model: Any, inputs: Mapping[str, Any], host: Mapping[str, Tensor]) -> None:
    name = text_name(inputs)
    check_tensor(name, inputs.get(name))
    if inputs.get("labels") is None or not has_stock_loss(model):
        return
    field = "shift_labels" if "shift_labels" in host else "labels"
    labels, vocabulary = host[field], model.config.get_text_config().vocab_size
    check_label_dtype(inputs[field])
    if keeps_all_logits(inputs) and labels.numel() != inputs[name].shape[:2].numel():
        raise ValueError(f"{field} has shape {list(labels.shape)}, but {name} has shape {list(inputs[name].shape)}")
    targets = labels[..., 1:] if field == "labels" else labels
    outside = targets[(targets != inputs.get("ignore_index", -100)) & ((targets < 0) | (targets >= vocabulary))]
    if len(outside):
        raise IndexError(f"{field} holds {int(outside[0])}, which is outside the vocabulary [0, {vocabulary})")


def keeps_all_logits(inputs: Mapping[str, Any]) -> bool:
    kept = inputs.get("logits_to_keep")
    return kept is None or (isinstance(kept, int) and kept == 0)


def present_modalities(tower: Tower, inputs: dict[str, Any], host: Mapping[str, Tensor]) -> list[Modality]:
    """Return the modality of each call that the model will make of the tower.

    Also tidies `inputs`: data loses extra leading dims, and empty data, which the stock model refuses, is removed.
    """
    found, blank_dims = [], tower.blank[tower.modalities[0].data].dim()
    for modality in tower.modalities:
        if (data := inputs.get(modality.data)) is None:
            continue
        check_tensor(modality.data, data)
        if inputs.get("mm_encoder_outputs") is not None and modality.data.startswith("pixel_values"):
            raise ValueError(f"the batch has both {modality.data} and mm_encoder_outputs")
        dims = modality.max_dims or blank_dims
        data = data.flatten(0, data.dim() - dims) if data.dim() > dims else data
        features = _count_features(modality, data, host)
        if features is not None and modality.token_id is not None and "input_ids" in host:
            places = int((host["input_ids"] == modality.token_id).sum())
            if places != features:
                source = modality.sizes or "its shape"
                raise ValueError(
                    f"input_ids has {places} places for {modality.data}, but {source} describes {features}"
                )
        if features == 0:
            inputs.update({name: None for name in (modality.data, modality.sizes) if name in inputs})
        else:
            inputs[modality.data] = data
            found.append(modality)
    return found


def _count_features(modality: Modality, data: Tensor, host: Mapping[str, Tensor]) -> int | None:
    """None if there are some, but the family does not say how many."""
    sizes = None if modality.sizes is None else host.get(modality.sizes)
    if data.numel() == 0 and (sizes is None or sizes.numel() == 0):
        return 0
    if modality.sizes is not None and sizes is None:
        raise TypeError(f"{modality.sizes} must be a tensor, since the batch has {modality.data}")
    try:
        return None if modality.count is None else int(modality.count(data, sizes))
    except ValueError as error:
        raise ValueError(f"{modality.data}: {error}") from error
