"""What a Trainer, or a subclass from TRL, LLaMA-Factory or ms-swift, does with the model that it calls."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

_ENTRIES = ("__init__", "train", "evaluate", "predict", "prediction_step")
_LLAMA_FACTORY_SFT = "llamafactory.train.sft.trainer"
# Their `compute_loss` takes each row as a sample of its own, which that of DPO, say, does not.
_SUPERVISED = ("transformers.trainer", "trl.trainer.sft_trainer", _LLAMA_FACTORY_SFT, "swift.trainers.seq2seq_trainer")


class Caller(NamedTuple):
    trainer: Any
    needs_only_loss: bool
    """It is evaluating, and will drop the logits."""


def calling_trainer() -> Caller | None:
    """Find the Trainer on the call stack, since it tells neither its callbacks nor its model who it is."""
    frame: Any = sys._getframe(1) if "transformers.trainer" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name in _ENTRIES and frame.f_globals.get("__name__") == "transformers.trainer":
            return Caller(frame.f_locals["self"], bool(frame.f_locals.get("prediction_loss_only")))
        frame = frame.f_back
    return None


def trains(trainer: Any, model: Any) -> bool:
    return any(module is model for module in trainer.model.modules())


def why_not_fused_under(trainer: Any) -> str | None:
    """Why the trainer needs more from a training call than the model's loss; None if it does not."""
    if has_own_head(trainer):
        return f"{type(trainer).__name__} makes the loss with a fused head of its own"
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        return "with label smoothing or a compute_loss_func, the trainer makes the loss from the logits"
    if "logits" in _names_in_step(type(trainer)) or "logits" in _names_in(vars(trainer).get("compute_loss")):
        return f"the training step of {type(trainer).__name__} reads the logits"
    return None


def has_own_head(trainer: Any) -> bool:
    """TRL 1.20 asks for its head with this keyword."""
    return "fused_lm_head" in _names_in_step(type(trainer))


def is_swift(trainer: Any) -> bool:
    return hasattr(getattr(trainer, "template", None), "_post_encode")


def is_supervised(trainer: Any) -> bool:
    return inspect.unwrap(trainer.compute_loss).__module__ in _SUPERVISED


def splits_sequences(trainer: Any) -> bool:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(config, name, 1) for name in ("cp_size", "sp_size")]
    return max(*sizes, getattr(getattr(trainer, "template", None), "sequence_parallel_size", 1)) > 1


def encodes_as_stock(template: Any) -> bool:
    """Whether the hook of an ms-swift template only does what the model would do with the pixels."""
    return "_get_inputs_embeds_hf" in _names_in(template._post_encode)


@cache
def _names_in_step(kind: type) -> frozenset[str]:
    """The attributes and strings in the subclasses' methods that a training step can reach."""
    # LLaMA-Factory reads logits there only if it has a `compute_loss_func`.
    skipped = ("transformers.", "builtins", _LLAMA_FACTORY_SFT)
    subclasses = [each for each in kind.__mro__ if not each.__module__.startswith(skipped)]
    found, waiting = set(), {"training_step", "compute_loss"}
    while waiting:
        found |= waiting
        methods = [vars(each).get(name) for each in subclasses for name in waiting]
        waiting = {name for method in methods for name in _names_in(method)} - found
    return frozenset(found)


def _names_in(method: Callable[..., Any] | None) -> Iterator[str]:
    code = None if method is None else getattr(inspect.unwrap(method), "__code__", None)
    waiting = [code]
    while waiting:
        if isinstance(value := waiting.pop(), CodeType):
            waiting += [*value.co_names, *value.co_consts]
        elif isinstance(value, tuple):  # The keywords of a call.
            waiting += value
        elif isinstance(value, str):
            yield value
