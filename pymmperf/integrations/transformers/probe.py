"""Finding out by a trial call what a model does with its head's output, and so whether the loss can be fused."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf._utils.overrides import Override
from pymmperf.integrations.transformers.batch import text_name
from pymmperf.integrations.transformers.lm_head import replace_head

_TOKENS, _LABEL_COUNT = 4, 12345
_KEEP_VALUES = (Tensor.float, Tensor.contiguous)
# Exact in every dtype, and wide enough to meet any usual cap.
_TRIAL_LOGITS = (-1024.0, -8.0, 0.5, 8.0, 1024.0)


@contextmanager
def _trial(model: Any, head_forward: Callable[[Tensor], Tensor], device: torch.device) -> Iterator[None]:
    """Replaces the head, and leaves no trace in the modules' modes, running statistics or random numbers."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices, kind = ([], "cpu") if device.type in ("cpu", "meta") else ([device], device.type)
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=kind), ExitStack() as call:
        replace_head(call, model.get_output_embeddings(), head_forward)
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # Older torch would reuse these casts, which have no gradient.
            for module, was_training in modes:
                module.training = was_training
            for buffer, before in buffers:
                if not buffer.is_meta and not torch.equal(buffer, before):
                    buffer.copy_(before)


def returns_heads_logits(model: Any, inputs: Mapping[str, Any], softcap: float | None) -> bool:
    """For a caller that makes the loss itself: whether `logits` is the head's output, changed by `softcap` alone.

    It compares values, since the model may be sharded by now, and FSDP2's hooks do touch the logits.
    """
    width, made = model.get_output_embeddings().out_features, []

    def head(hidden: Tensor) -> Tensor:
        made.append(hidden.new_tensor(_TRIAL_LOGITS).repeat(width)[None, None, :width])
        return made[-1].clone()

    with _trial(model, head, inputs[text_name(inputs)].device):
        logits = model(**inputs).logits
    if len(made) != 1 or logits.shape != made[0].shape:
        return False
    found, given = logits.float().cpu(), made[0].float().cpu()
    if softcap is None:
        return torch.equal(found, given)
    rounding = max(torch.finfo(x.dtype).eps for x in (logits, made[0], given))
    return torch.allclose(found, softcap * torch.tanh(given / softcap), rtol=8 * rounding, atol=0)


class _LogitsRead(BaseException):
    """Not an Exception, so that the model's own handlers let it pass."""


class _Untouchable(Tensor):
    """Takes the place of the logits. Unlike a test of values, this also sees a second use of them, such as a z-loss."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KEEP_VALUES:
            return args[0]
        if func.__name__ == "__get__" and getattr(func, "__self__").__name__ in ("device", "dtype"):  # noqa: B009
            return super().__torch_function__(func, types, args, kwargs)
        raise _LogitsRead(func.__name__)


def why_not_fused_by_trial(model: Any) -> str | None:
    """Why the model's own loss cannot be computed in the place of the head; None if it can."""
    if any(map(versions.is_zero3_parameter, model.parameters())):  # A trial would fail, or be a collective.
        return (
            "ZeRO-3 has partitioned the weights, so no trial call can show what becomes of the logits; "
            "if they go straight to the loss, say so with register_family and trust_head=True"
        )
    try:
        return _follow_the_logits(model)
    except _LogitsRead as read:
        return f"the model changes or reads its head's logits (with {read})"
    except Exception as error:
        return f"a trial call on {_TOKENS} tokens, to see what becomes of the logits, raised {error!r}"


def _follow_the_logits(model: Any) -> str | None:
    device = model.get_input_embeddings().weight.device
    ids = torch.arange(_TOKENS, device=device)[None]
    placeholder = torch.zeros(1, _TOKENS, 1, device=device).as_subclass(_Untouchable)
    head_inputs, loss_inputs = [], []

    def head(hidden: Tensor) -> Tensor:
        head_inputs.append(tuple(hidden.shape[:-1]))
        return placeholder

    def loss_function(logits: Tensor, labels: Tensor, vocab_size: int | None = None, **options: Any) -> Tensor:
        loss_inputs.append((logits, labels, options))
        return torch.zeros((), device=device)

    with _trial(model, head, device), Override(model, versions.LOSS_FUNCTION, loss_function):
        model.train()(input_ids=ids, labels=ids.clone(), num_items_in_batch=_LABEL_COUNT, return_dict=True)
    if head_inputs != [(1, _TOKENS)] or len(loss_inputs) != 1 or loss_inputs[0][0] is not placeholder:
        return "the model does not make one call of its head and hand the result to its loss_function"
    _, given_labels, options = loss_inputs[0]
    if not torch.equal(given_labels, ids) or "shift_labels" in options or "ignore_index" in options:
        return "the model changes the labels before its loss_function"
    if options.get("num_items_in_batch") != _LABEL_COUNT:
        return "the model does not hand its keywords on to its loss_function"
    return None
