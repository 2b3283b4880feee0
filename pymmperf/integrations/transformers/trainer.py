"""Making transformers' Trainer normalise each optimiser step in the patch's loss mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pymmperf._utils.overrides import Override
from pymmperf.context_parallel.documents import find_documents
from pymmperf.distributed.groups import GroupLike
from pymmperf.integrations.transformers.loss import DENOMINATOR
from pymmperf.loss.denominator import loss_denominator
from pymmperf.loss.modes import LossMode


def check_trainer(trainer: Any, model: Any, mode: str | None) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer or None, got a {type(trainer).__name__}")
    if not any(module is model for module in trainer.model.modules()):
        raise ValueError("the trainer has another model than the one given")
    if trainer.model_init is not None:
        raise ValueError(
            "the trainer's model_init will replace this model when training starts; "
            "call patch_model inside model_init, without trainer"
        )
    if mode is not None and (trainer.label_smoother is not None or trainer.compute_loss_func is not None):
        raise ValueError(
            f"loss_mode={mode!r} would have no effect: with label smoothing or a compute_loss_func, "
            "the trainer computes the loss itself"
        )


class TrainerPatch:
    """Adds the step's denominator to each micro-batch, and stops the trainer from scaling the loss once more."""

    def __init__(self, trainer: Any, mode: LossMode, dp_group: GroupLike) -> None:
        get_batches = partial(_with_denominator, trainer.get_batch_samples, mode, dp_group)
        self._overrides = [
            Override(trainer, "get_batch_samples", get_batches),
            Override(trainer, "loss_is_scaled_for_ga", True),
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _no_patch, ()  # A copy of the model must not copy the trainer, nor undo this when its patch is removed.

    def undo(self) -> None:
        while self._overrides:
            self._overrides.pop().undo()


def _no_patch() -> None:
    return None


def _with_denominator(
    get_batches: Callable[..., tuple[list[Any], Any]],
    mode: LossMode,
    dp_group: GroupLike,
    *args: Any,
    **kwargs: Any,
) -> tuple[list[dict[str, Any]], None]:
    batches, _ = get_batches(*args, **kwargs)
    is_shifted = bool(batches) and batches[0].get("shift_labels") is not None
    denominator = loss_denominator(
        (batch.get("shift_labels" if is_shifted else "labels") for batch in batches),
        mode=mode,
        dp_group=dp_group,
        cu_seqlens=(find_documents(batch).bounds for batch in batches),
        shifted=is_shifted,
    )
    # Given a count of labels, the trainer would also multiply the loss by the number of ranks.
    return [{**batch, DENOMINATOR: denominator} for batch in batches], None
