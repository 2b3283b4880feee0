"""A call that asks for the labels' log-probabilities, the entropy or the likeliest tokens, in place of the logits."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.integrations.transformers.loss import CallLoss, divide
from pymmperf.integrations.transformers.padding import next_token_labels
from pymmperf.loss.linear import linear_cross_entropy
from pymmperf.loss.log_probs import linear_log_probs
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.cross_entropy.arguments import check_label_dtype, checked_temperature, is_dtensor

_FLAGS = ("return_log_probs", "return_entropy", "return_metrics")


class Request(NamedTuple):
    """The keywords that such a call adds to the model's `forward`."""

    return_log_probs: bool
    return_entropy: bool
    return_metrics: bool
    temperature: float

    @property
    def columns(self) -> tuple[str, ...]:
        """The results travel as one table [..., columns], so that they take one exchange and one hook of FSDP2."""
        if self.return_metrics:
            return "log_probs", "entropy", "top1", "mean_logits"
        return ("log_probs", "entropy") if self.return_entropy else ("log_probs",)


def pop_request(kwargs: dict[str, Any]) -> Request | None:
    """Without one of the flags, a `temperature` is the model's own."""
    log_probs, entropy, metrics = [bool(kwargs.pop(name, False)) for name in _FLAGS]
    if not (log_probs or entropy or metrics):
        return None
    return Request(log_probs or entropy, entropy, metrics, kwargs.pop("temperature", 1.0))


class PerTokenLoss(CallLoss):
    """Scores each label, and makes the usual loss from those scores. An unfused call is scored from its logits."""

    request: Request

    def __init__(self, request: Request, *args: Any) -> None:
        super().__init__(*args)
        self.request, self.needs_dict = request, True
        self._table: Tensor | None = None

    def check(self) -> None:
        if self._inputs.get("labels") is None:
            raise ValueError(f"{', '.join(_FLAGS[:2])} and {_FLAGS[2]} need labels, with -100 at tokens to leave out")
        check_tensor("labels", self._inputs["labels"])
        check_label_dtype(self._inputs["labels"])
        self.request = self.request._replace(temperature=checked_temperature(self.request.temperature))
        super().check()

    def enter(self, stack: ExitStack) -> None:
        super().enter(stack)
        if self.head_plan is not None:
            self.head_plan.result_shape = (len(self.request.columns),)

    @run_eagerly
    def _from_hidden(self, hidden: Tensor, weight: Tensor, **options: Any) -> Tensor:
        """Return the table, or just the loss if nothing else needs a gradient, which saves a matrix product."""
        sharding, options = self.sharding, options | {"ignore_index": self._ignore_index}
        tokens = hidden.shape[:-1] if sharding is None else torch.Size([*hidden.shape[:-2], sharding.length])
        labels = self._next_labels(tokens)
        if self.head_plan is not None:
            rows, own_labels, labelled = self._labelled_rows(hidden)
            own = self.head_plan.losses(lambda x, y: self._score(x, weight, y, options), rows, own_labels)
            table = own.new_zeros(tokens.numel(), own.shape[1]).index_copy(0, labelled.to(own.device), own)
            return table.view(*tokens, own.shape[1]).clone()  # FSDP2 warns of a view.
        if sharding is not None:
            return self._score(hidden, weight, labels, options | {"sharding": sharding})
        labels = labels.to(hidden.device)
        if self.request.return_log_probs or self.request.temperature != 1 or self._drops_labels():
            return self._score(hidden, weight, labels, options)
        weights = None if self.mode is None else self._weights_like(hidden).view(tokens)
        total, metrics = linear_cross_entropy(
            hidden, weight, labels, token_weights=weights, reduction="sum", return_metrics=True, **options
        )
        self._table = _as_table([torch.zeros_like(metrics.entropy), metrics.entropy], metrics)
        return self._as_mean(total) if self.mode is None else total

    def _score(self, hidden: Tensor, weight: Tensor, labels: Tensor, options: Mapping[str, Any]) -> Tensor:
        _, with_entropy, with_metrics, temperature = self.request
        flags: Any = {"return_entropy": with_entropy, "return_metrics": with_metrics}
        results = linear_log_probs(hidden, weight, labels, temperature=temperature, **flags, **options)
        columns = list(results) if isinstance(results, tuple) else [results]
        metrics = columns.pop() if with_metrics else None
        return _as_table(columns if metrics is None or with_entropy else [*columns, metrics.entropy], metrics)

    @run_eagerly
    def _loss_function(self, logits: Tensor, labels: Tensor, *vocab_size: int, **options: Any) -> Tensor:
        if self._head is None or self._head.result is None or self._table is not None:
            return super()._loss_function(logits, labels, *vocab_size, **options)
        self._take(labels)
        self._table = self._head.result
        losses = -self._table[..., 0].flatten()
        return self._as_mean(losses.sum()) if self.mode is None else (losses * self._weights_like(losses)).sum()

    @run_eagerly
    def finish(self, output: Any) -> Any:
        from pymmperf.integrations.transformers.per_token_output import PerTokenOutput  # It imports transformers.

        self._check_taken()
        table, self._table = self._table, None  # Kept for longer, it would hold the graph in a cycle.
        table = self._from_logits(output.logits) if table is None else table
        is_shifted = self._inputs.get("shift_labels") is not None
        labels = self._inputs["shift_labels" if is_shifted else "labels"]
        columns = dict(zip(self.request.columns, table.view(*labels.shape, table.shape[-1]).unbind(-1), strict=True))
        if self.request.return_metrics:
            counts = self._next_labels(labels.shape).to(table.device) != self._ignore_index
            columns["top1"] = columns["top1"].long().where(counts, -1)
            for name in ("mean_logits", *["entropy"] * (not self.request.return_entropy)):
                columns[name] = columns[name].detach()
        if not self.request.return_log_probs:
            del columns["log_probs"]
        # A row's last position predicts no label, so its empty entry serves for the first label, which none predicts.
        fields = {name: x.clone() if is_shifted else x.roll(1, -1) for name, x in columns.items()}
        dropped = ["logits"] * self.fuses + ["loss"] * (self.request.temperature != 1)
        fields |= {
            name: x for name, x in output.items() if name in PerTokenOutput.__annotations__ and name not in dropped
        }
        result = PerTokenOutput(**fields)
        return result if self._wants_dict() else result.to_tuple()

    def _from_logits(self, logits: Any) -> Tensor:
        logits = logits.full_tensor() if is_dtensor(logits) else logits
        labels = self._next_labels(logits.shape[:-1]).to(logits.device)
        with profiled("loss"):
            counts = labels != self._ignore_index
            scaled = logits[counts].to(accumulation_dtype(logits.dtype)) / self.request.temperature
            log_probs = scaled.log_softmax(-1)
            columns = [log_probs.gather(1, labels[counts][:, None])[:, 0]]
            if len(self.request.columns) > 1:  # A logit of -inf has a probability of 0, and adds nothing.
                columns.append(-(log_probs.exp() * log_probs.clamp(min=torch.finfo(scaled.dtype).min)).sum(1))
            if self.request.return_metrics:
                columns += [scaled.argmax(1).to(scaled.dtype), scaled.mean(1)]
            return scaled.new_zeros(*labels.shape, len(columns)).index_put((counts,), torch.stack(columns, 1))

    def _next_labels(self, tokens: torch.Size) -> Tensor:
        labels = next_token_labels(self._on_host)
        assert labels is not None
        if labels.numel() != tokens.numel():
            raise ValueError(f"labels has shape {list(self._inputs['labels'].shape)}, but the head got {list(tokens)}")
        return labels.view(tokens)

    def _label_count(self) -> Tensor:
        labels: Any = next_token_labels(self._on_host)
        return (labels != self._ignore_index).sum()

    def _drops_labels(self) -> bool:
        """A mode gives no weight to a label that is predicted from another document, but it still has metrics."""
        return self.mode is not None and bool((self._targets(self.mode).weights != 0).sum() != int(self._label_count()))

    def _as_mean(self, total: Tensor) -> Tensor:
        return divide(total, self._label_count() if self.denominator is None else self.denominator)

    def _weights_like(self, x: Tensor) -> Tensor:
        return self._token_weights().to(accumulation_dtype(x.dtype)).to(x.device, non_blocking=True)


def _as_table(columns: list[Tensor], metrics: Any) -> Tensor:
    """fp32 holds token ids exactly up to 2²⁴."""
    more = [] if metrics is None else [metrics.top_tokens.to(columns[0].dtype), metrics.mean_logits]
    return torch.stack([*columns, *more], -1)
