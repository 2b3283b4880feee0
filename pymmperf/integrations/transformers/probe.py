"""Finding out by a trial call whether a model does nothing with its logits but hand them to its loss."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pymmperf._overrides import Override
from pymmperf.integrations.transformers.head import replace_head

_TOKENS, _LABEL_COUNT = 4, 12345
_KEEP_VALUES = (Tensor.float, Tensor.contiguous)


class _LogitsRead(BaseException):
    """Not an Exception, so that the model's own handlers let it pass."""


class _Untouchable(Tensor):
    """Stands in for the logits. Unlike a test of values, this also sees a change too small or too rare to show."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KEEP_VALUES:
            return args[0]
        if func.__name__ == "__get__" and getattr(func, "__self__").__name__ in ("device", "dtype"):  # noqa: B009
            return super().__torch_function__(func, types, args, kwargs)
        raise _LogitsRead(func.__name__)


def logits_obstacle(model: Any) -> str | None:
    """Why the loss cannot be computed in the place of the head; None if it can. Runs the model on a few tokens."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]  # Running statistics must not see the trial.
    try:
        device = model.get_input_embeddings().weight.device
        devices, kind = ([], "cpu") if device.type in ("cpu", "meta") else ([device], device.type)
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=kind):
            return _trial(model.train(), torch.arange(_TOKENS, device=device)[None])
    except _LogitsRead as read:
        return f"the model changes or reads its head's logits (with {read})"
    except Exception as error:
        return f"a trial call on {_TOKENS} tokens, to see what becomes of the logits, raised {error!r}"
    finally:
        for module, was_training in modes:
            module.training = was_training
        with torch.no_grad():
            for buffer, before in buffers:
                if not buffer.is_meta and not torch.equal(buffer, before):
                    buffer.copy_(before)


def _trial(model: Any, ids: Tensor) -> str | None:
    labels, stand_in = ids.clone(), torch.zeros(1, _TOKENS, 1, device=ids.device).as_subclass(_Untouchable)
    head_inputs, loss_inputs = [], []

    def head(hidden: Tensor) -> Tensor:
        head_inputs.append(tuple(hidden.shape[:-1]))
        return stand_in

    def loss_function(logits: Tensor, labels: Tensor, vocab_size: int | None = None, **options: Any) -> Tensor:
        loss_inputs.append((logits, labels, options))
        return torch.zeros((), device=ids.device)

    with ExitStack() as call:
        replace_head(call, model.get_output_embeddings(), head)
        call.enter_context(Override(model, "_loss_function", loss_function))
        model(input_ids=ids, labels=labels, num_items_in_batch=_LABEL_COUNT, return_dict=True)
    if head_inputs != [(1, _TOKENS)] or len(loss_inputs) != 1 or loss_inputs[0][0] is not stand_in:
        return "the model does not make one call of its head and hand the result to its loss_function"
    _, given_labels, options = loss_inputs[0]
    if not torch.equal(given_labels, ids) or "shift_labels" in options or "ignore_index" in options:
        return "the model changes the labels before its loss_function"
    if options.get("num_items_in_batch") != _LABEL_COUNT:
        return "the model does not hand its keywords on to its loss_function"
    return None
