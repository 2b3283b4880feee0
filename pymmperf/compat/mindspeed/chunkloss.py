"""`mindspeed_mm.models.common.chunkloss`: a loss over the head that never holds all logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.loss.linear import linear_cross_entropy, logits_cross_entropy
from pymmperf.ops.checks import as_int, check_choice, check_tensor, check_token_count

_MIN_WORKSPACE_BYTES = 64 << 20
LossForward = Callable[..., Any]


def calculate_chunk_size(batch_size: int, total_size: int = 4096) -> int:
    """The largest power of two that keeps `batch_size` chunks within `total_size` tokens; 1 for bad input."""
    return 1 << max(0, (total_size // batch_size).bit_length() - 1) if batch_size > 0 and total_size > 0 else 1


def workspace_for(hidden_states: Tensor, head_weight: Tensor, chunk_size: int) -> int:
    """The fp32 logits of one chunk, of which the original holds several copies."""
    return max(_MIN_WORKSPACE_BYTES, len(hidden_states) * chunk_size * len(head_weight) * 4)


def _token_weights(labels: Tensor, alpha: Any, reduction: str | None, dtype: torch.dtype) -> Tensor:
    """Shaped like `labels`: one over the alpha of each token's run, or 0 where that is 0."""
    check_token_count("the labels", labels.numel())
    check_choice("reduction", reduction or "sum", ("sum", "none"))
    alpha = torch.as_tensor(1 if alpha is None else alpha, device=labels.device).detach().to(dtype).reshape(-1, 1)
    if (len(alpha) > 1 and reduction == "sum") or len(alpha) == 0 or labels.numel() % len(alpha):
        raise ValueError(
            f"alpha has {len(alpha)} values for {labels.numel()} labels; several need reduction='none' and equal runs"
        )
    return torch.where(alpha == 0, 0, 1 / alpha).expand(-1, labels.numel() // len(alpha)).reshape(labels.shape)


def fixed_cross_entropy(
    source: Tensor,
    target: Tensor,
    alpha: Any = None,
    ignore_index: int = -100,
    reduction: str | None = "sum",
    **kwargs: Any,
) -> Tensor:
    """The summed cross-entropy over `alpha`. With "none" and K values of alpha, each of K equal runs has its own."""
    check_tensor("source", source)
    check_tensor("target", target)
    weights = _token_weights(target, alpha, reduction, accumulation_dtype(source.dtype))
    return logits_cross_entropy(source, target, weights, ignore_index)


def calculate_lm_loss(
    hidden_states: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None = None,
    *,
    shift_labels: Tensor,
    alpha: Any = None,
    ignore_index: int = -100,
    reduction: str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """(loss, logits [B·S, V] in fp32). Given to `chunk_loss`, it selects the fused kernel, which makes no logits."""
    check_token_count("hidden_states", hidden_states.shape[:-1].numel())
    logits = torch.nn.functional.linear(hidden_states.flatten(0, -2), head_weight, head_bias)
    logits = logits.to(accumulation_dtype(logits.dtype))
    return fixed_cross_entropy(logits, shift_labels.reshape(-1), alpha, ignore_index, reduction), logits


def chunk_loss(
    hidden_states: Tensor,
    head_weight: Tensor,
    head_bias: Tensor | None,
    loss_forward: LossForward,
    loss_kwargs_chunks: Sequence[Mapping[str, Any]],
    chunk_size: int,
) -> Tensor:
    """The sum over chunks of dim 1 of `loss_forward(chunk, head_weight, head_bias, **that chunk's keywords)[0]`."""
    check_tensor("hidden_states", hidden_states)
    check_token_count("hidden_states", hidden_states.shape[:-1].numel())
    chunks = hidden_states.split(as_int("chunk_size", chunk_size, minimum=1), dim=1)
    if len(chunks) != len(loss_kwargs_chunks):
        raise ValueError(
            f"hidden_states of length {hidden_states.shape[1]} makes {len(chunks)} chunks of {chunk_size}, "
            f"but loss_kwargs_chunks has {len(loss_kwargs_chunks)}"
        )
    ignored = {keywords.get("ignore_index", -100) for keywords in loss_kwargs_chunks}
    if loss_forward is not calculate_lm_loss or len(ignored) > 1:
        arguments = loss_forward, loss_kwargs_chunks, chunk_size, torch.is_grad_enabled()
        return _UsersLoss.apply(hidden_states, head_weight, head_bias, *arguments)

    labels, weights, dtype = [], [], accumulation_dtype(hidden_states.dtype)
    for index, (chunk, keywords) in enumerate(zip(chunks, loss_kwargs_chunks, strict=True)):
        check_tensor("shift_labels", own := keywords.get("shift_labels", None))
        if own.numel() != chunk.shape[:-1].numel():
            raise ValueError(f"chunk {index} has shape {list(chunk.shape)}, but its shift_labels has {list(own.shape)}")
        labels.append(own.reshape(chunk.shape[:-1]).to(chunk.device))
        weights.append(_token_weights(labels[-1], keywords.get("alpha"), keywords.get("reduction"), dtype))
    return linear_cross_entropy(
        hidden_states,
        head_weight,
        torch.cat(labels, dim=1),
        bias=head_bias,
        token_weights=torch.cat(weights, dim=1),
        reduction="sum",
        ignore_index=ignored.pop(),
        workspace_bytes=workspace_for(hidden_states, head_weight, chunk_size),
    )


class ChunkLoss:
    apply = staticmethod(chunk_loss)


class _UsersLoss(torch.autograd.Function):
    """Makes the gradients a chunk at a time during the forward pass, and scales them in the backward one."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss_forward: LossForward,
        keywords_by_chunk: Sequence[Mapping[str, Any]],
        chunk_size: int,
        has_gradients: bool,
    ) -> Tensor:
        needed = [index for index in range(3) if has_gradients and ctx.needs_input_grad[index]]
        operands, dtype = [hidden, weight, bias], accumulation_dtype(hidden.dtype)
        sums = {i: torch.zeros_like(operands[i], dtype=dtype if i else hidden.dtype) for i in needed}  # type: ignore[arg-type]
        total = hidden.new_zeros((), dtype=dtype)
        for number, keywords in enumerate(keywords_by_chunk):
            tokens = slice(None), slice(number * chunk_size, (number + 1) * chunk_size)
            leaves: list[Any] = [x if x is None else x.detach() for x in (hidden[tokens], weight, bias)]
            # The hooks keep an enclosing activation checkpoint from counting these short-lived tensors as its own.
            with torch.set_grad_enabled(bool(needed)), torch.autograd.graph.saved_tensors_hooks(_same, _same):
                wanted = [leaves[index].requires_grad_() for index in needed]
                result = loss_forward(*leaves, **keywords)
                loss = result if isinstance(result, Tensor) else result[0]
            total += loss.detach()
            found = torch.autograd.grad(loss, wanted, allow_unused=True) if loss.requires_grad and wanted else ()
            for index, gradient in zip(needed, found, strict=False):
                if gradient is not None:
                    (sums[index] if index else sums[index][tokens]).add_(gradient)
        ctx.needed, ctx.dtypes = needed, [getattr(x, "dtype", None) for x in operands]
        ctx.save_for_backward(*sums.values())
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = {i: (x * scale).to(ctx.dtypes[i]) for i, x in zip(ctx.needed, ctx.saved_tensors, strict=True)}
        return *map(gradients.get, range(3)), None, None, None, None


def _same(x: Tensor) -> Tensor:
    return x.detach()
