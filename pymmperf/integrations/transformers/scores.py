"""What takes the place of the logits for the methods in `readers.py`: the few scores that they take from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers.utils import ModelOutput

from pymmperf.integrations.transformers.outputs import ADVICE


class TokenScores:
    """Follows the indexing of logits [..., V], and answers the reductions over V that were computed. The rest raises.

    `temperature` is what the scores have been divided by, and the caller's logits have not yet.
    """

    def __init__(self, scores: dict[str, Tensor], temperature: float) -> None:
        self._scores, self._temperature = scores, temperature

    def _map(self, function: Callable[[Tensor], Tensor]) -> "TokenScores":
        return TokenScores({name: function(x) for name, x in self._scores.items()}, self._temperature)

    def _read(self, name: str, dim: int = -1) -> Tensor:
        if name not in self._scores or self._temperature != 1 or dim != -1:
            _refuse(name)
        return self._scores[name]

    def __getitem__(self, index: Any) -> "TokenScores":
        parts, dims = index if isinstance(index, tuple) else (index,), next(iter(self._scores.values())).dim()
        if len(parts) > dims or any(each is ... for each in parts):
            if parts[-1] is not ... and (not isinstance(parts[-1], slice) or parts[-1] != slice(None)):
                _refuse("single logits")
            parts = parts[:-1]
        return self._map(lambda x: x[parts])

    def __truediv__(self, temperature: float) -> "TokenScores":
        return TokenScores(self._scores, self._temperature / temperature)

    def contiguous(self) -> "TokenScores":
        return self

    def detach(self) -> "TokenScores":
        return self._map(Tensor.detach)

    def chunk(self, chunks: int, dim: int = 0) -> list["TokenScores"]:
        if dim != 0:
            _refuse(f"chunks of dim {dim}")
        parts = zip(*(x.chunk(chunks) for x in self._scores.values()), strict=True)
        return [TokenScores(dict(zip(self._scores, each, strict=True)), self._temperature) for each in parts]

    def argmax(self, dim: int) -> Tensor:
        return self._read("top1", dim)

    def mean(self, dim: int) -> Tensor:
        return self._read("mean_logits", dim)

    def selective_log_softmax(self, labels: Tensor) -> Tensor:
        if labels.shape != (log_probs := self._read("log_probs")).shape:
            _refuse("other tokens' log-probabilities")
        return log_probs.clone()  # TRL writes into it.

    def entropy_from_logits(self) -> Tensor:
        return self._read("entropy")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"pymmperf has fused the loss, so this call has no logits to take .{name} of. {ADVICE}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(getattr(function, "__name__", "that"))


def _refuse(wanted: str) -> NoReturn:
    raise TypeError(f"pymmperf has fused the loss, so this call has no logits for {wanted}. {ADVICE}")


@dataclass
class ScoredOutput(ModelOutput):
    """The scores are fields, since DDP and FSDP2 must find the tensors that the backward pass starts from."""

    loss: Tensor | None = None
    aux_loss: Tensor | None = None
    temperature: float | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    top1: Tensor | None = None
    mean_logits: Tensor | None = None

    @property
    def logits(self) -> TokenScores:
        scores = {name: x for name, x in self.items() if name not in ("loss", "aux_loss", "temperature")}
        return TokenScores(scores, self.temperature or 1.0)
