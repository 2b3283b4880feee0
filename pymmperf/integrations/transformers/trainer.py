"""What the patch changes on transformers' Trainer: each optimiser step's samples, and its loss mode."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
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
from pymmperf.balance.report import Reporting
from pymmperf.balance.samples import balance_samples
from pymmperf.context_parallel.documents import find_documents
from pymmperf.distributed.groups import GroupLike
from pymmperf.integrations.transformers import stacks
from pymmperf.integrations.transformers.loss import DENOMINATOR
from pymmperf.loss.denominator import loss_denominator
from pymmperf.loss.modes import LossMode

_SET_BY_TRAINER = ("batches", "group", "batches_per_step", "micro_batch_size", "prefetch", "patch", "keep_count")


def check_trainer(trainer: Any, model: Any, mode: str | None, moves_tokens: bool = False) -> None:
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer or None, got a {type(trainer).__name__}")
    if not stacks.trains(trainer, model):
        raise ValueError("the trainer has another model than the one given")
    if trainer.model_init is not None and not trainer.is_in_train:
        raise ValueError(
            "the trainer's model_init will replace this model when training starts; "
            "use PatchCallback, or call patch_model inside model_init, without trainer"
        )
    if trainer.args.n_gpu > 1:
        raise ValueError("nn.DataParallel cannot replicate the patch; launch one process for each device")
    if moves_tokens and stacks.splits_sequences(trainer):
        raise ValueError("balance_tokens and balance_samples do not combine with the trainer's sequence parallelism")
    if mode is not None and (trainer.label_smoother is not None or trainer.compute_loss_func is not None):
        raise ValueError(
            f"loss_mode={mode!r} would have no effect: with label smoothing or a compute_loss_func, "
            "the trainer computes the loss itself"
        )
    if mode is not None and (stacks.has_own_head(trainer) or stacks.is_swift(trainer)):
        raise ValueError(f"loss_mode={mode!r} cannot apply, since {type(trainer).__name__} normalises the loss itself")
    if mode is not None and fixed_loss_divisor(trainer) not in (None, ACCUMULATION_STEPS):
        raise NotImplementedError(
            f"loss_mode={mode!r} cannot span the steps of {type(trainer).__name__} on {transformers_release()}, "
            "whose training_step divides each loss by gradient_accumulation_steps; leave trainer out"
        )


def checked_sample_options(given: Any, trainer: Any, mode: str | None) -> dict[str, Any] | None:
    """From `patch_model`'s `balance_samples` to keywords of the function, or None if it is off."""
    if not isinstance(given, (bool, Mapping)):
        raise TypeError(f"balance_samples must be a bool or a dict of that function's keywords, got {given!r}")
    if given is False:
        return None
    options = {} if given is True else dict(given)
    if trainer is None:
        raise ValueError("balance_samples needs trainer; in a loop of your own, wrap the loader in balance_samples")
    if taken := [name for name in _SET_BY_TRAINER if name in options]:
        raise ValueError(
            f"the trainer decides the {taken[0]} of balance_samples, since it counts micro-batches to find its steps; "
            "set per_device_train_batch_size and gradient_accumulation_steps instead"
        )
    inspect.signature(balance_samples).bind([], **options)
    smoother = trainer.label_smoother
    if smoother is not None and "num_items_in_batch" not in inspect.signature(smoother).parameters:
        raise ValueError("balance_samples would change the loss, since label smoothing averages over each micro-batch")
    if callable(trainer.compute_loss_func):
        raise ValueError(
            "balance_samples would change the loss of a compute_loss_func, which may depend on which rows share "
            "a micro-batch"
        )
    if mode == "micro_batch_mean" or (mode is None and not stacks.is_supervised(trainer)):
        raise ValueError(
            f"balance_samples would change the loss of {type(trainer).__name__}, which may depend on which rows share "
            "a micro-batch; for supervised training, pass a loss_mode that spans the step, such as 'token_mean'"
        )
    return options


class TrainerPatch(Reporting):
    """Overrides on one trainer. Its reports are those of `balance_samples`.

    With a loss mode, it adds the step's denominator to each micro-batch, and stops the trainer from scaling the loss.
    """

    def __init__(
        self,
        trainer: Any,
        mode: LossMode | None,
        dp_group: GroupLike,
        samples: Mapping[str, Any] | None,
        balances_call: Callable[[nn.Module], bool] | None,
        patch_reference: Callable[[nn.Module], Any] | None,
    ) -> None:
        """`balances_call` says whether a call of that module is about to have its encoders balanced."""
        self._trainer, self._mode, self._group = trainer, mode, dp_group
        self._patch_reference = patch_reference
        self.reference: Any = None
        get_batches = partial(self._stock_batches, trainer.get_batch_samples)
        if samples is not None:
            get_batches = partial(self._balanced, get_batches, samples)
        if mode is not None:
            get_batches = partial(_with_denominator, get_batches, mode, dp_group)
        self._overrides = [Override(trainer, "get_batch_samples", get_batches)]
        if mode is not None:
            self._overrides.append(Override(trainer, "loss_is_scaled_for_ga", True))
        if mode is not None and fixed_loss_divisor(trainer) == ACCUMULATION_STEPS:
            step = partial(_undivided_step, trainer, trainer.training_step)
            self._overrides.append(Override(trainer, "training_step", step))
        if balances_call is not None and stacks.is_swift(trainer) and stacks.encodes_as_stock(trainer.template):
            self._overrides.append(
                Override(trainer.template, "_post_encode", _LeftToModel(trainer.template._post_encode, balances_call))
            )

    def _stock_batches(self, get_batches: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The reference model is patched at the first step, since TRL makes it after it has told its callbacks."""
        patch, self._patch_reference = self._patch_reference, None
        if patch is not None and (reference := stacks.reference_of(self._trainer)) is not None:
            self.reference = patch(reference)
        return _checking_steps(get_batches, *args, **kwargs)

    def _balanced(
        self,
        get_batches: Callable[..., Any],
        options: Mapping[str, Any],
        batches: Iterator[Any],
        count: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Each step has a balancer of its own, so the trainer's loader, epochs and resuming stay as they are."""
        trainer = self._trainer
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        fill = {} if (pad := getattr(tokenizer, "pad_token_id", None)) is None else {"input_ids": pad}
        balancer = balance_samples(
            islice(batches, count),
            group=self._group,
            batches_per_step=count,
            keep_count=True,
            **{**options, "fill": {**fill, **options.get("fill", {})}},
        )
        step = []
        while not balancer.ends_step and (batch := next(balancer, None)) is not None:
            step.append(batch)
        step, labels = get_batches(iter(step), len(step), *args, **kwargs)
        spans_ranks = trainer.args.average_tokens_across_devices or trainer.args.world_size == 1
        if step and self._mode is None and (labels is None or not spans_ranks):
            remedy = (
                "trainer.model_accepts_loss_kwargs = True" if stacks.has_own_head(trainer) else "loss_mode='token_mean'"
            )
            raise ValueError(
                "balance_samples would change the loss, since the trainer averages over each micro-batch or each "
                f"rank; set {remedy if spans_ranks else 'average_tokens_across_devices=True'}"
            )
        if step:
            self._record(balancer.last)
        return step, labels

    def __reduce__(self) -> tuple[Any, ...]:
        return _no_patch, ()  # A copy of the model must not copy the trainer, nor undo this when its patch is removed.

    def undo(self) -> None:
        while self._overrides:
            self._overrides.pop().undo()
        if self.reference is not None:
            self.reference.remove()


def _no_patch() -> None:
    return None


class _LeftToModel:
    """ms-swift encodes images in a hook, before the patch can plan the call. This leaves them to the model."""

    def __init__(self, stock: Callable[..., Any], balances_call: Callable[[nn.Module], bool]) -> None:
        self.__wrapped__, self._balances_call = stock, balances_call

    def __call__(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        return inputs if self._balances_call(model) else self.__wrapped__(model, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.__wrapped__,)  # A loader's workers get a copy of the template, but not of the model.


def _same(value: Any) -> Any:
    return value


def _checking_steps(get_batches: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
    found = get_batches(batches, *args, **kwargs)
    if found[0] and not getattr(batches, "ends_step", True):
        warnings.warn(
            "the trainer's step ends inside a step of balance_samples, so samples move between optimiser steps; "
            "give patch_model balance_samples=True instead of wrapping the loader",
            RuntimeWarning,
            stacklevel=2,
        )
    return found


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
