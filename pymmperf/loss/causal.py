"""`causal_lm_loss`: any normalisation, with any context parallelism, packing and sharding of the head."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.distributed.agreement import Claim, agree
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.loss.denominator import Denominator, mean_denominator
from pymmperf.loss.modes import GLOBAL_MODES, MODES, Targets, make_targets
from pymmperf.loss.reshard import deal_tokens
from pymmperf.loss.vocabulary import AgreedHead, Operands, agree_on_head, needs_gradient
from pymmperf.ops.checks import Integers, as_float, as_int_array, first_true
from pymmperf.ops.cross_entropy.arguments import checked_settings
from pymmperf.ops.cross_entropy.chunks import Settings
from pymmperf.ops.cross_entropy.tokens import label_error


class _Checked(NamedTuple):
    targets: Targets
    denominator: float | None
    gradient_scale: float


@run_eagerly
def causal_lm_loss(
    hidden: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    *,
    mode: str | None = None,
    denominator: float | Tensor | None = None,
    dp_group: GroupLike = None,
    sharding: SequenceSharding | None = None,
    reshard: bool = True,
    gradient_scale: float | None = None,
    cu_seqlens: Integers | None = None,
    shifted: bool = False,
    ignore_index: int = -100,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
    vocab_group: GroupLike = None,
) -> tuple[Tensor, Tensor]:
    """The next-token loss of one micro-batch, from hidden states or from logits.

    Once DDP or FSDP2 has averaged over the data- and context-parallel ranks, gradients equal those of one process.
    Under FSDP2, call it inside the forward of the module that owns `weight`. Under torch.compile it runs eagerly.

    Args:
        hidden: [..., tokens, H], or the logits [..., tokens, V]. With `sharding`, this rank's shard.
        weight: [V, H], or None for logits.
        labels: [..., tokens], always of the whole sequence. They are read on the host, so may stay on the CPU.
        mode: "micro_batch_mean" (the default), "sample_mean", "token_sum", "token_mean" or "sqrt_weighted".
        denominator: replaces that of `mode`, which must be given; `loss_denominator` gives the one for a whole step.
        dp_group: the ranks whose counts "token_mean" and "sqrt_weighted" average if there is no `denominator`.
            None is all ranks.
        sharding: how the sequence is shared among context-parallel ranks.
        reshard: deal the labelled tokens evenly over those ranks before the head. It does not apply to logits.
        gradient_scale: multiplies this rank's share of the loss. The default, the number of context-parallel
            ranks, suits gradients that are averaged over them; 1 suits gradients that are summed.
        cu_seqlens: the bounds of packed documents (default: those of `sharding`). Each document is a sample.
        shifted: whether each label is already that of the next token.
        ignore_index, bias, label_smoothing, z_loss, softcap, workspace_bytes, vocab_group: as for
            `linear_cross_entropy`. With `vocab_group`, logits are sharded like the weight that made them.

    Returns:
        The loss to differentiate, and a detached one to log: that of the whole micro-batch, without the scale.
    """
    if sharding is not None:
        check_sharding(sharding)
    is_mode_missing, mode = mode is None, "micro_batch_mean" if mode is None else mode
    cp_group = SOLO if sharding is None else sharding.group
    reshards = bool(reshard) and weight is not None and cp_group.size() > 1

    # The three checks nest, one for each group, so that one rank's fault reaches all of them.
    def check_this_rank(operands: Operands) -> tuple[_Checked, Settings, dict[str, Any]]:
        options = "sum", ignore_index, label_smoothing, z_loss, softcap, workspace_bytes
        settings = checked_settings(operands.hidden, operands.weight, operands.bias, *options)
        targets = _targets_for(operands, labels, sharding, cu_seqlens, mode, ignore_index, shifted)
        scale = as_float("gradient_scale", cp_group.size() if gradient_scale is None else gradient_scale)
        if scale <= 0:
            raise ValueError(f"gradient_scale must be positive, got {scale}")
        if denominator is not None and is_mode_missing:
            raise ValueError("denominator needs a mode; to divide the summed loss by a count, use mode='token_mean'")
        checked = _Checked(targets, _checked_denominator(denominator, targets, mode), scale)
        tokens = {
            "labels": targets.labels.numpy(),
            "shard of the sequence": cp_group.rank(),
            **_shared_data(checked, sharding),
            "mode": MODES.index(mode),
            "reshard": reshards,
        }
        return checked, settings, tokens

    def check_the_head() -> tuple[tuple[_Checked, AgreedHead], Claim]:
        checked, head = agree_on_head(hidden, weight, bias, vocab_group, check_this_rank)
        _check_range(checked.targets, head, shifted)
        return (checked, head), _sequence_claim(checked, head, sharding, mode, reshards)

    def check_the_sequence() -> tuple[tuple[_Checked, AgreedHead], list[int | float]]:
        (checked, head), _ = agree(cp_group, "the sharding's group", check_the_head)
        return (checked, head), [checked.targets.divisor_share]

    is_global = denominator is None and mode in GLOBAL_MODES
    counting_group = resolve_group(dp_group, "dp_group") if is_global else SOLO
    ((targets, given_divisor, scale), head), own_divisor = mean_denominator(counting_group, mode, check_the_sequence)
    divisor = own_divisor if given_divisor is None else given_divisor

    states, own_labels = head.operands.hidden, targets.labels
    weights = torch.from_numpy(targets.weights * (scale / divisor if divisor else 0))
    if sharding is not None and reshards:
        states, tokens = deal_tokens(states, np.flatnonzero(targets.weights), sharding)
        own_labels, weights = (whole.take(torch.from_numpy(tokens)) for whole in (own_labels, weights))
    elif sharding is not None:
        own_labels, weights = sharding.split(own_labels, dim=-1, fill=ignore_index), sharding.split(weights, dim=-1)
    weights = weights.to(accumulation_dtype(head.settings.operand_dtype))  # Some devices have no fp64.
    loss = head.loss(states, own_labels.to(states.device), weights.to(states.device))
    return loss, all_gather_equal(loss.detach() / scale, cp_group).sum()


def _sequence_claim(
    checked: _Checked, head: AgreedHead, sharding: SequenceSharding | None, mode: str, reshards: bool
) -> Claim:
    """What the context-parallel ranks must have in common."""
    hidden = head.operands.hidden
    options: dict[str, Any] = {"mode": mode, "reshard": reshards, "the dtype of hidden": hidden.dtype}
    options |= {name: getattr(head.settings, name) for name in ("label_smoothing", "z_loss", "softcap")}
    if reshards:
        options["the width of hidden"] = hidden.shape[-1]
        options["requires_grad of hidden"] = needs_gradient(hidden)
    return Claim(options, {"whole labels": checked.targets.labels.numpy(), **_shared_data(checked, sharding)})


def _shared_data(checked: _Checked, sharding: SequenceSharding | None) -> dict[str, Any]:
    return {
        "gradient_scale": checked.gradient_scale,
        "cu_seqlens": checked.targets.bounds,
        "denominator": -1.0 if checked.denominator is None else checked.denominator,
        "sharding": () if sharding is None else sharding._division.runs,
    }


def _targets_for(
    operands: Operands,
    labels: Tensor,
    sharding: SequenceSharding | None,
    cu_seqlens: Integers | None,
    mode: str,
    ignore_index: int,
    shifted: bool,
) -> Targets:
    """Checked against the shapes of the other arguments."""
    if sharding is not None:
        sharding._check_whole("labels, which must not be sharded,", labels, -1)
        if cu_seqlens is None:
            cu_seqlens = sharding._bounds
        elif sharding._bounds is not None:
            cu_seqlens = as_int_array("cu_seqlens", cu_seqlens)  # Read from the device once.
            sharding._check_bounds("cu_seqlens", cu_seqlens, labels.shape[:-1].numel())
    targets = make_targets(labels, mode, cu_seqlens, ignore_index, shifted)
    expected = [*labels.shape[:-1], labels.shape[-1] if sharding is None else sharding.sizes[sharding.group.rank()]]
    if list(operands.hidden.shape[:-1]) != expected:
        name = "logits" if operands.weight is None else "hidden"
        shard = "" if sharding is None else f", of which this rank's shard is {expected}"
        raise ValueError(
            f"{name} has shape {list(operands.hidden.shape)}, but labels has shape {list(labels.shape)}{shard}"
        )
    return targets


def _checked_denominator(denominator: float | Tensor | None, targets: Targets, mode: str) -> float | None:
    if denominator is None:
        return None
    if isinstance(denominator, Denominator):
        if denominator.mode != mode:
            raise ValueError(f"the denominator was counted for mode={denominator.mode!r}, but the mode is {mode!r}")
        if not denominator.is_packed and targets.is_packed:
            raise ValueError("the batch is packed, but loss_denominator was not given cu_seqlens")
    if isinstance(denominator, Tensor):
        if denominator.numel() != 1 or denominator.requires_grad:
            raise ValueError(f"denominator must be one constant number, got {denominator!r}")
        denominator = denominator.item()
    if (value := as_float("denominator", denominator)) < 0 or (value == 0 and targets.weights.any()):
        raise ValueError(f"denominator must be positive, or 0 where there are no labels, got {value}")
    return value


def _check_range(targets: Targets, head: AgreedHead, shifted: bool) -> None:
    """On the whole labels: the fused loss would find the fault only on the rank that gets the token."""
    labels, ignore_index = targets.labels.numpy(), head.settings.ignore_index
    if (index := first_true((labels != ignore_index) & ((labels < 0) | (labels >= head.vocabulary)))) is not None:
        position = [int(i) for i in np.unravel_index(index + (not shifted), labels.shape)]
        raise label_error(position, int(labels.flat[index]), head.vocabulary, ignore_index)
