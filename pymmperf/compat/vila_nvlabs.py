"""The two functions of `llava.train.utils` in which NVlabs' own VILA differs from the fork that `vila` follows."""

import json
from typing import Any

from torch import Tensor

from pymmperf.compat._vila_config import fill_config
from pymmperf.compat._vila_sequence import share_of_labels
from pymmperf.distributed.groups import resolve_group

__all__ = ["calculate_loss_weight", "prepare_config_for_training"]


def calculate_loss_weight(labels: Tensor, ignore_index: int = -100) -> Tensor:
    """Turns this rank's mean loss into its share of all ranks', for gradients that are averaged over them all.

    The `labels` [..., S] are not shifted yet, so the first of each row does not count. With none anywhere it is 0.
    """
    world = resolve_group(None)
    return world.size() * share_of_labels(labels[..., 1:], ignore_index, world)


def prepare_config_for_training(config: Any, model_args: Any, training_args: Any, data_args: Any) -> None:
    """Copy the arguments that belong in a checkpoint's config into it. Model arguments that hold JSON are parsed."""
    copied = {name: getattr(training_args, name) for name in ["ps3_grad_checkpointing"] if hasattr(training_args, name)}
    copied |= {name: _parsed(value) for name, value in vars(model_args).items()}
    fill_config(config, model_args, training_args, data_args, {}, copied)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value
