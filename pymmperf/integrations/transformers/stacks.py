"""What a Trainer, or a subclass from TRL, LLaMA-Factory or ms-swift, does with the model that it calls."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from pymmperf.integrations.transformers import trl_head

_ENTRIES = ("__init__", "train", "evaluation_loop", "prediction_step")
_LLAMA_FACTORY_SFT = "llamafactory.train.sft.trainer"
# Their `compute_loss` takes each row as a sample of its own, which that of DPO, say, does not.
_SUPERVISED = ("transformers.trainer", "trl.trainer.sft_trainer", _LLAMA_FACTORY_SFT, "swift.trainers.seq2seq_trainer")
# These read logits for the loss only with label smoothing or a `compute_loss_func`.
_NOT_READING = ("transformers.", "builtins", _LLAMA_FACTORY_SFT)

READERS = {
    ("trl.trainer.sft_trainer", "compute_loss"): "sft",
    ("trl.trainer.dpo_trainer", "_compute_loss"): "dpo",
    ("trl.trainer.grpo_trainer", "_get_per_token_logps_and_entropies"): "grpo",
    ("swift.trainers.seq2seq_trainer", "compute_loss"): "accuracy",
}
"""The methods that `readers.py` can serve without logits, by module and name."""
_READING_MODULES = {module for module, _ in READERS} | {"swift.trainers.mixin"}
# No inspection can tell what a method does with the logits, so this goes by the releases that are tested.
_READING_RELEASES = {"trl": "0.29.", "swift": "4.6."}


class Caller(NamedTuple):
    trainer: Any
    needs_only_loss: bool
    """It is evaluating, and will drop the logits."""
    is_in_step: bool
    """All ranks are in `training_step`."""
    reader: FrameType | None
    """The frame of the method in `READERS` that makes the call."""
    has_trl_head: bool
    """The call is the one of the base model that TRL's own head makes."""


def calling_trainer() -> Caller | None:
    """Find the Trainer on the call stack, since it tells neither its callbacks nor its model who it is."""
    frame: Any = sys._getframe(1) if "transformers.trainer" in sys.modules else None
    reader, is_in_step, has_trl_head = None, False, False
    between: list[tuple[str, CodeType]] = []
    while frame is not None:
        place = module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module == "transformers.trainer" and name in _ENTRIES:
            # A callback, or a `prediction_step` of the user's own, may want more of its call than the loop does.
            is_known = name == "prediction_step" or reader is not None
            needs_only_loss = is_known and bool(frame.f_locals.get("prediction_loss_only"))
            needs_only_loss = needs_only_loss and not any(_may_read_logits(*each) for each in between)
            return Caller(frame.f_locals["self"], needs_only_loss, is_in_step, reader, has_trl_head)
        between.append((module, frame.f_code))
        is_in_step = is_in_step or name == "training_step"
        if reader is None and place in READERS and _is_served(module):
            reader = frame
        elif place == (trl_head.MODULE, trl_head.FORWARD):
            has_trl_head = bool(frame.f_locals.get(trl_head.KEYWORD))
        frame = frame.f_back
    return None


def _is_served(module: str) -> bool:
    package = module.partition(".")[0]
    return module in _READING_MODULES and sys.modules[package].__version__.startswith(_READING_RELEASES[package])


def _may_read_logits(module: str, code: CodeType) -> bool:
    is_known = module.startswith(("pymmperf.", "torch.", *_NOT_READING)) or _is_served(module)
    return not is_known and "logits" in (*code.co_names, *code.co_consts)


def contains(wrapper: nn.Module, model: Any) -> bool:
    return any(module is model for module in wrapper.modules())


def trains(trainer: Any, model: Any) -> bool:
    return contains(trainer.model, model)


def reference_of(trainer: Any) -> nn.Module | None:
    """The frozen model that a preference or RL trainer compares with, unless it turns its adapters off for that."""
    found = getattr(trainer, "ref_model", None)
    return found if isinstance(found, nn.Module) and found is not trainer.model else None


def runs(trainer: Any, model: Any) -> bool:
    reference = reference_of(trainer)
    return trains(trainer, model) or (reference is not None and contains(reference, model))


def why_not_fused_under(trainer: Any, gets_scores: bool = True) -> str | None:
    """Why the trainer needs the logits of a call; None if it does not. `gets_scores` is for the `READERS`."""
    if has_own_head(trainer) and not trl_head.has_known_kernel():
        return f"{type(trainer).__name__} makes the loss with a fused head of its own"
    # GRPO only sets a `compute_loss_func` to keep the Trainer from scaling its loss.
    if trainer.label_smoother is not None or callable(trainer.compute_loss_func):
        return "with label smoothing or a compute_loss_func, the trainer makes the loss from the logits"
    if has_own_head(trainer):
        return None
    needs_more = getattr(trainer, "use_weighting", False) or "sft" in getattr(trainer, "loss_types", ())  # Of DPO.
    gets_scores = gets_scores and not needs_more and not trainer.args.use_liger_kernel
    readers = [module for module, name in _names_in_step(trainer.__class__) if name == "logits"]
    is_read = not all(gets_scores and _is_served(module) for module in readers)
    own = vars(trainer).get("compute_loss"), getattr(getattr(trainer, "template", None), "compute_sft_loss", None)
    if is_read or any("logits" in _names_in(method) for method in own):
        return f"the training step of {type(trainer).__name__} reads the logits"
    return None


def why_not_fused_in_graph() -> str | None:
    """The compiler calls this as it traces, with the trainer on the stack. A graph cannot return scores as logits."""
    return None if (caller := calling_trainer()) is None else why_not_fused_under(caller.trainer, gets_scores=False)


def has_own_head(trainer: Any) -> bool:
    """TRL 1.20 asks for its head with this keyword."""
    return trl_head.MODULE in sys.modules and any(x == trl_head.KEYWORD for _, x in _names_in_step(trainer.__class__))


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
def _names_in_step(kind: type) -> frozenset[tuple[str, str]]:
    """The attributes and strings in the subclasses' methods that a training step can reach, each with its module."""
    subclasses = [each for each in kind.__mro__ if not each.__module__.startswith(_NOT_READING)]
    found: set[tuple[str, str]] = set()
    seen, waiting = set(), {"training_step", "compute_loss"}
    while waiting:
        seen |= waiting
        found |= {(x.__module__, name) for x in subclasses for own in waiting for name in _names_in(vars(x).get(own))}
        waiting = {name for _, name in found} - seen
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
