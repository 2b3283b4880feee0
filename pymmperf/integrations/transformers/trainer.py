"""Making transformers' Trainer normalise each optimiser step in the patch's loss mode."""

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from itertools import islice
from typing import Any

from torch import nn

from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import (
    ACCUMULATION_STEPS,
    fixed_loss_divisor,
    trainer_counts_first_labels,
    transformers_release,
)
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
    if mode is not None and fixed_loss_divisor(trainer) not in (None, ACCUMULATION_STEPS):
        raise NotImplementedError(
            f"loss_mode={mode!r} cannot span the steps of {type(trainer).__name__} on {transformers_release()}, "
            "whose training_step divides each loss by gradient_accumulation_steps; leave trainer out"
        )


class TrainerPatch:
    """Adds the step's denominator to each micro-batch, and stops the trainer from scaling the loss once more."""

    def __init__(self, trainer: Any, mode: LossMode, dp_group: GroupLike) -> None:
        get_batches = partial(_with_denominator, trainer.get_batch_samples, mode, dp_group)
        self._overrides = [
            Override(trainer, "get_batch_samples", get_batches),
            Override(trainer, "loss_is_scaled_for_ga", True),
        ]
        if fixed_loss_divisor(trainer) == ACCUMULATION_STEPS:
            step = partial(_undivided_step, trainer, trainer.training_step)
            self._overrides.append(Override(trainer, "training_step", step))

    def __reduce__(self) -> tuple[Any, ...]:
        return _no_patch, ()  # A copy of the model must not copy the trainer, nor undo this when its patch is removed.

    def undo(self) -> None:
        while self._overrides:
            self._overrides.pop().undo()


def _no_patch() -> None:
    return None


def _undivided_step(trainer: Any, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer divides by 1, while a `compute_loss` of the user's still reads the true number of micro-batches."""
    compute_loss, count = trainer.compute_loss, getattr(trainer, ACCUMULATION_STEPS)

    def with_true_count(*args: Any, **kwargs: Any) -> Any:
        with Override(trainer, ACCUMULATION_STEPS, count):
            return compute_loss(*args, **kwargs)

    with Override(trainer, ACCUMULATION_STEPS, 1), Override(trainer, "compute_loss", with_true_count):
        return training_step(*args, **kwargs)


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


@cache
def correct_label_counts() -> None:
    """Make an older Trainer count only the labels that are predicted, for models that are patched with "token_mean".

    The trainer does not exist yet, so this wraps the class's method. Other models keep the stock count.
    """
    if trainer_counts_first_labels():
        from transformers import Trainer

        Trainer.get_batch_samples = _counting_targets(Trainer.get_batch_samples)


def _counting_targets(stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def get_batch_samples(
        trainer: Any, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        if not any(map(_takes_label_count, trainer.model.modules())):
            return stock(trainer, epoch_iterator, num_batches, *args, **kwargs)
        batches = list(islice(epoch_iterator, num_batches))
        return batches, stock(trainer, map(_only_targets, batches), num_batches, *args, **kwargs)[1]

    return get_batch_samples


def _takes_label_count(module: nn.Module) -> bool:
    return "_pymmperf_patch" in vars(module) and vars(module).get("accepts_loss_kwargs") is True


def _only_targets(batch: Any) -> Any:
    """Put the targets after an ignored label, which gives the same count whether or not the trainer shifts them."""
    if batch.get("labels") is None:
        return batch
    targets = batch["labels"][..., 1:] if batch.get("shift_labels") is None else batch["shift_labels"]
    return {"labels": nn.functional.pad(targets, (1, 0), value=-100)}
