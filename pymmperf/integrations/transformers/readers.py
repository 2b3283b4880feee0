"""The methods of TRL 0.29 and ms-swift that read logits only for a few scores of each token, and need no more."""

from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymmperf.integrations.transformers.per_token import PerTokenLoss, Request
from pymmperf.integrations.transformers.stacks import READERS
from pymmperf.loss.log_probs import linear_log_probs


class Reading(NamedTuple):
    """The per-token call that gives a method all that it will read."""

    request: Request
    labels: Tensor
    measures_unlabelled: bool = False


def find_reading(frame: FrameType, inputs: dict[str, Any], has_mode: bool) -> Reading | None:
    """`frame` is that of a method in `READERS`, which is calling the model with `inputs`. None leaves it the logits."""
    kind, known = READERS[frame.f_globals["__name__"], frame.f_code.co_name], frame.f_locals
    ids, labels, mask = (inputs.get(name) for name in ("input_ids", "labels", "attention_mask"))
    if inputs.get("shift_labels") is not None or inputs.get("return_dict") is False:
        return None
    if kind == "accuracy":
        return None if labels is None else Reading(Request(False, False, True, 1.0), labels)
    if ids is None or (mask is not None and mask.shape != ids.shape):  # As with prompt tuning.
        return None
    if kind == "sft":
        reading = None if labels is None else Reading(Request(False, False, True, 1.0), labels, True)
    elif labels is not None or mask is None or has_mode:
        return None
    elif kind == "dpo":
        reading = Reading(Request(True, False, True, 1.0), ids.where(known["completion_mask"] != 0, -100))
    else:
        is_prompt = torch.arange(ids.shape[1], device=ids.device) < ids.shape[1] - known["logits_to_keep"]
        request = Request(True, False, known["compute_entropy"], known["self"].temperature)
        reading = Reading(request, ids.where(~is_prompt & (mask != 0), -100))
    for name in frame.f_globals.keys() & {"selective_log_softmax", "entropy_from_logits"}:
        if not hasattr(stock := frame.f_globals[name], "takes_scores"):
            frame.f_globals[name] = _taking_scores(stock, name)
    return reading


def _taking_scores(stock: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    from pymmperf.integrations.transformers.scores import TokenScores  # It imports transformers.

    @wraps(stock)
    def function(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(logits, TokenScores):
            return getattr(logits, name)(*args)
        return stock(logits, *args, **kwargs)

    vars(function)["takes_scores"] = True
    return function


class ReaderLoss(PerTokenLoss):
    """Its output has `TokenScores` in the place of the logits."""

    def __init__(self, reading: Reading, *args: Any) -> None:
        super().__init__(reading.request, *args)
        self._measures_unlabelled = reading.measures_unlabelled
        self._other_entropy: Tensor | None = None

    def _from_hidden(self, hidden: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if self._measures_unlabelled:  # TRL's SFT logs the entropy of the prompts too.
            is_measured = self._next_labels(hidden.shape[:-1]).to(hidden.device) == self._ignore_index
            if (mask := self._inputs.get("attention_mask")) is not None:
                is_measured &= mask.to(hidden.device) != 0
            with torch.no_grad():
                labels = torch.where(is_measured, 0, -100)
                self._other_entropy = linear_log_probs(hidden, weight, labels, return_entropy=True, **options)[1]
        return super()._from_hidden(hidden, weight, **options)

    def finish(self, output: Any) -> Any:
        from pymmperf.integrations.transformers.scores import ScoredOutput

        output = super().finish(output)
        # Logits are about the next token, so each score moves to the position before its label.
        fields = {name: output[name].roll(-1, -1) for name in self.request.columns if getattr(output, name) is not None}
        if self._other_entropy is not None:
            fields["entropy"] = fields["entropy"] + self._other_entropy
        return ScoredOutput(output.loss, output.aux_loss, self.request.temperature, **fields)
