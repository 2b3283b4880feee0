"""`causal_lm_loss`: any normalisation, with any context parallelism, packing and sharding of the head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.distributed.metadata import Metadata, all_gather_metadata
from pymmperf.loss.denominator import Denominator, encode_shares, mean_of_shares
from pymmperf.loss.modes import GLOBAL_MODES, MODES, LossMode, Targets, make_targets
from pymmperf.loss.reshard import reshard_tokens
from pymmperf.loss.vocabulary import Head, checked_head, needs_gradient
from pymmperf.ops.checks import Integers, as_float, as_int_array
from pymmperf.ops.cross_entropy.arguments import Options
from pymmperf.ops.cross_entropy.tokens import check_labels_on_host

_FORMULA_OPTIONS = ("ignore_index", "label_smoothing", "z_loss", "softcap")


@run_eagerly
def causal_lm_loss(
    hidden: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    *,
    mode: LossMode | None = None,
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
        reshard: spread the labelled tokens evenly over those ranks before the head. It does not apply to logits.
        gradient_scale: multiplies this rank's share of the loss. The default, the number of context-parallel
            ranks, suits gradients that are averaged over them; 1 suits gradients that are summed.
        cu_seqlens: the bounds of packed documents (default: those of `sharding`). Each document is a sample.
        shifted: whether each label is already that of the next token.
        ignore_index, bias, label_smoothing, z_loss, softcap, workspace_bytes, vocab_group: as for
            `linear_cross_entropy`. With `vocab_group`, logits are sharded like the weight that made them.

    Returns:
        Two scalars: the loss to differentiate, and a detached one to log, which is that of the whole micro-batch
        without the scale. There is one metadata all-gather each for `sharding`, for `vocab_group`, and for `dp_group`
        in a global mode with no `denominator`. `sharding` adds an all-gather of one number, and at most one all-to-all.

    Raises:
        IndexError: if a label is outside the vocabulary.
        ValueError: if the arguments do not fit each other, or differ between ranks that communicate. Any rank's bad
            argument is raised on all of those.

    Example:
        >>> hidden, weight, labels = torch.ones(1, 3, 4), torch.ones(2, 4), torch.tensor([[0, 1, 1]])
        >>> pymmperf.causal_lm_loss(hidden, weight, labels, mode="token_sum")
        (tensor(1.3863), tensor(1.3863))
    """
    is_mode_missing, mode = mode is None, "micro_batch_mean" if mode is None else mode
    is_global = denominator is None and _spans_ranks(mode, dp_group)
    cp_group = sharding.group if isinstance(sharding, SequenceSharding) else SOLO
    options = Options("sum", ignore_index, label_smoothing, z_loss, softcap, workspace_bytes)

    # The blocks nest, one for each group, so that one rank's error reaches the whole grid of ranks.
    over_dp = all_gather_metadata(resolve_group(dp_group, "dp_group") if is_global else SOLO, "dp_group")
    inner = [over_cp := all_gather_metadata(cp_group, "the sharding's group")]
    with _unless_disputed(over_dp, inner), over_cp:
        with checked_head(hidden, weight, bias, vocab_group, options) as (head, over_vocabulary):
            inner.append(over_vocabulary)
            over_cp.info = over_vocabulary.info = is_global
            targets = _targets_for(head, labels, sharding, cu_seqlens, mode, shifted)
            scale = as_float("gradient_scale", cp_group.size() if gradient_scale is None else gradient_scale)
            if scale <= 0:
                raise ValueError(f"gradient_scale must be positive, got {scale}")
            if denominator is not None and is_mode_missing:
                raise ValueError("denominator needs a mode; to divide the summed loss by it, use mode='token_mean'")
            divisor = checked_denominator(denominator, targets, mode)
            reshards = bool(reshard) and weight is not None and cp_group.size() > 1

            same = {name: getattr(head.settings, name) for name in _FORMULA_OPTIONS}
            same.update(mode=mode, shifted=bool(shifted), gradient_scale=None if scale == cp_group.size() else scale)
            over_dp.same, over_dp.sizes = same, [encode_shares(mode, [targets.divisor_share])]
            over_cp.same = same | {"reshard": reshards, "the dtype of hidden": head.hidden.dtype}
            over_vocabulary.same |= over_cp.same
            if reshards:
                over_cp.same["the width of hidden"] = head.hidden.shape[-1]
                over_cp.same["requires_grad of hidden"] = needs_gradient(head.hidden)
            over_cp.same_data = {
                "whole labels": targets.labels.numpy(),
                "cu_seqlens": targets.bounds,
                "denominator": -1.0 if divisor is None else divisor,
                "sharding": () if sharding is None else sharding.division.runs,
            }
            over_vocabulary.same_data = over_cp.same_data | {"shard of the sequence": cp_group.rank()}
        check_labels_on_host(targets.labels.numpy(), head.vocabulary, head.settings.ignore_index, not shifted)
    if divisor is None:
        divisor = mean_of_shares(mode, np.concatenate(over_dp.all_sizes))

    states, own_labels = head.hidden, targets.labels
    weights = torch.from_numpy(targets.weights * (scale / divisor if divisor else 0))
    if sharding is not None and reshards:
        states, tokens = reshard_tokens(states, np.flatnonzero(targets.weights), sharding)
        own_labels, weights = (whole.take(torch.from_numpy(tokens)) for whole in (own_labels, weights))
    elif sharding is not None:
        own_labels, weights = sharding.split(own_labels, dim=-1, fill=ignore_index), sharding.split(weights, dim=-1)
    weights = weights.to(accumulation_dtype(head.settings.operand_dtype))  # Some devices have no fp64.
    loss = head.results(states, own_labels.to(states.device), weights.to(states.device)).loss
    return loss, all_gather_equal(loss.detach() / scale, cp_group).sum()


@contextmanager
def _unless_disputed(over_dp: Metadata, inner: list[Metadata]) -> Iterator[None]:
    """Skip the data-parallel all-gather if the `inner` ones show that only some of their ranks would join it."""
    with ExitStack() as stack:
        stack.enter_context(over_dp)
        try:
            yield
        except ValueError:
            if any(len(set(getattr(metadata, "infos", ()))) > 1 for metadata in inner):
                stack.pop_all()
            raise


def _spans_ranks(mode: str, dp_group: GroupLike) -> bool:
    """A misspelt mode communicates like the one that it resembles, since its peers are probably in that one."""
    likely = [mode] if mode in MODES else get_close_matches(str(mode).lower(), MODES, 1)
    return likely[0] in GLOBAL_MODES if likely else dp_group is not None


def _targets_for(
    head: Head, labels: Tensor, sharding: SequenceSharding | None, cu_seqlens: Integers | None, mode: str, shifted: bool
) -> Targets:
    """Make the targets, and check them against the shapes of the other arguments."""
    if sharding is not None:
        check_sharding(sharding)
        sharding.check_whole("labels, which must not be sharded,", labels, -1)
        if cu_seqlens is None:
            cu_seqlens = sharding.bounds
        elif sharding.bounds is not None:
            cu_seqlens = as_int_array("cu_seqlens", cu_seqlens)  # Read from the device once.
            sharding.check_bounds("cu_seqlens", cu_seqlens, labels.shape[:-1].numel())
    targets = make_targets(labels, mode, cu_seqlens, head.settings.ignore_index, shifted)
    expected = [*labels.shape[:-1], labels.shape[-1] if sharding is None else sharding.sizes[sharding.group.rank()]]
    if list(head.hidden.shape[:-1]) != expected:
        name = "logits" if head.weight is None else "hidden"
        shard = "" if sharding is None else f", of which this rank's shard is {expected}"
        raise ValueError(
            f"{name} has shape {list(head.hidden.shape)}, but labels has shape {list(labels.shape)}{shard}"
        )
    return targets


def checked_denominator(denominator: float | Tensor | None, targets: Targets, mode: str) -> float | None:
    if denominator is None:
        return None
    if isinstance(denominator, Denominator):
        if denominator.mode != mode:
            raise ValueError(f"the denominator was counted for mode={denominator.mode!r}, but the mode is {mode!r}")
        if not denominator.is_packed and targets.is_packed:
            raise ValueError("the batch is packed, but loss_denominator was not given cu_seqlens")
        is_dummy = (
            mode in ("micro_batch_mean", "sample_mean") and not targets.divisor_share and targets.labels.numel() > 1
        )
        if is_dummy and not denominator.is_packed and not denominator.has_dummies:
            raise ValueError(
                "the batch is only padding, but loss_denominator has counted it as a sample; give it cu_seqlens, "
                "or the labels as balance_samples made them, before they move to a device"
            )
    if isinstance(denominator, Tensor):
        if denominator.numel() != 1 or denominator.requires_grad:
            raise ValueError(f"denominator must be one constant number, got {denominator!r}")
        denominator = denominator.item()
    if (value := as_float("denominator", denominator)) < 0 or (value == 0 and targets.weights.any()):
        raise ValueError(f"denominator must be positive, or 0 where there are no labels, got {value}")
    return value
