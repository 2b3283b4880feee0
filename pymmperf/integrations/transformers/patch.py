"""`patch_model`: balanced encoders, a fused loss and context parallelism for stock transformers models."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group, warn_if_too_early
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.integrations.transformers.batch import has_stock_loss
from pymmperf.integrations.transformers.call import Features
from pymmperf.integrations.transformers.encoders import EncoderCallSync
from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.forward import runs_forward_of
from pymmperf.integrations.transformers.handle import PatchHandle, is_patched, remove_patch
from pymmperf.integrations.transformers.loss import LossOptions, warn_bypassed, why_not_fused
from pymmperf.integrations.transformers.probe import why_not_fused_by_trial
from pymmperf.integrations.transformers.ranks import Ranks
from pymmperf.integrations.transformers.registry import find_model, is_balanced_by_default
from pymmperf.integrations.transformers.releases import check_paths, without_unsupported
from pymmperf.integrations.transformers.samples import sample_options
from pymmperf.integrations.transformers.sharing import PrefixSharing
from pymmperf.integrations.transformers.stacks import why_not_fused_under
from pymmperf.integrations.transformers.tokens import TokenBalancer, why_not_balanced
from pymmperf.integrations.transformers.trainer import check_trainer, checked_sample_options, correct_label_counts
from pymmperf.integrations.transformers.vision import PackedEncoders
from pymmperf.loss.modes import MODES, LossMode
from pymmperf.ops.checks import as_int, check_choice

if TYPE_CHECKING:
    from transformers import Trainer


def patch_model(
    model: nn.Module,
    *,
    dp_group: GroupLike = None,
    cp_group: GroupLike = None,
    balance_encoder: bool | None = None,
    balance_tokens: bool = False,
    balance_samples: bool | Mapping[str, Any] = False,
    share_prefixes: bool = False,
    fuse_loss: bool | Literal["always"] = True,
    loss_mode: LossMode | None = None,
    trainer: "Trainer | None" = None,
    parallel_evaluation: bool = False,
    parallel_encoder_calls: bool = False,
    workspace_bytes: int | None = None,
) -> PatchHandle:
    """Speed up the training of a transformers model, with the same loss and gradients.

    Call it on every rank, after `init_process_group` and before DDP or `fully_shard`. It changes no parameter
    and no checkpoint key, and only training calls differ: evaluation and `generate` make no collective, and
    return the stock logits unless a Trainer wants only the loss. Patching again replaces the earlier patch. A model of
    no known family gets what is safe, and a warning says what that is; `register_family` describes further ones.

    With `balance_encoder`, `cp_group` or `loss_mode`, it makes a process group and all-gathers the options. A training
    call then makes one all-gather of sizes, and for each encoder call in which items move, an all-to-all each way.
    Calls of the base model, `model.model(...)`, are training calls too.

    A call with labels also takes `return_log_probs`, `return_entropy`, `return_metrics` and `temperature`. In any mode,
    it then returns no logits, but `log_probs`, `entropy`, or `entropy`, `top1` and `mean_logits`, shaped like labels.

    Args:
        model: a transformers model with a language-model head, or a wrapper around one.
        dp_group: the ranks that share images. The default is all ranks, or none without torch.distributed. It may
            hold the ranks of `cp_group` or not, but no tensor-parallel ones. Under FSDP2, the two groups together
            must span every rank that an encoder is sharded over.
        cp_group: the ranks that share each sequence, with Ulysses attention. They are all given the same whole
            batch, and DDP or FSDP2 must average over them too. None is no context parallelism.
        balance_encoder: share images, videos and audio among the ranks by their cost. All ranks of the group then
            have to make equally many training calls, which rules out DDP's `join`. In a step with no items on
            any rank, a trainable encoder gets zero gradients rather than none, as default DDP requires. None is
            True for Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen2.5-Omni, InternVL, LLaVA, SmolVLM and registered families, and
            with `balance_tokens`, `balance_samples`, `cp_group` or `parallel_encoder_calls`. Otherwise it is False.
        balance_tokens: compute no padding, and move and cut samples so that the ranks of `dp_group` do equal work in
            the decoder. Large images are cut too. Results return to the rank whose batch they belong to, with ones at
            padding and no cache. All ranks have to make equally many training calls. It does not combine with
            `cp_group`.
        balance_samples: regroup the samples of each of `trainer`'s steps among the ranks and micro-batches. A dict
            holds keywords of `balance_samples`, such as {"pack": True}.
        fuse_loss: compute the loss without the logits. A training call with labels then returns `logits=None`. Under a
            Trainer whose code reads logits, the loss stays unfused unless this is "always".
        share_prefixes: encode equal images once a call, and compute equal beginnings of rows once, as for the answers
            to one prompt. It drops padding as `balance_tokens` does, but makes no collective, so it also serves
            evaluation and calls without gradients, unless they return a cache. It does not combine with `cp_group`.
        loss_mode: a mode of `causal_lm_loss`; None normalises as the stock model does. With a mode, a training call
            takes the keyword `loss_denominator`, for gradient accumulation.
        trainer: the model's `transformers.Trainer`, which then applies `loss_mode` and `balance_samples` to each whole
            optimiser step. Its `ref_model`, if it has one, is patched too. `PatchCallback` passes it for you.
        parallel_evaluation: evaluation calls with labels are balanced and context-parallel too, so all ranks must
            make them together. FSDP2 needs that to evaluate batches whose modalities differ between ranks.
        parallel_encoder_calls: calls of an encoder from outside the model are balanced too while the model trains,
            so all ranks must make them together.
        workspace_bytes: the fused loss's memory budget; the default is that of `linear_cross_entropy`.

    Returns:
        A handle that says what was applied and how often it has run, and that removes the patch.

    Raises:
        TypeError, ValueError: if an option is wrong or differs between ranks; on all ranks, if they communicate.
        NotImplementedError: for `cp_group` with a model that is not known to allow it, and for `cp_group` or
            `trainer` on a release of transformers that does not.

    Example:
        >>> import transformers
        >>> config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> model, ids = transformers.LlamaForCausalLM(config), torch.arange(4)[None]  # [samples, tokens]
        >>> print(pymmperf.patch_model(model))
        LlamaForCausalLM: applied fuse_loss
        >>> model(ids, labels=ids).loss.backward()
    """
    target, stock_class, described = find_model(model)
    family, name = described or ModelFamily(), type(target).__name__
    if isinstance(cp_group, (dist.ProcessGroup, DeviceMesh)) and cp_group.size() == 1:
        cp_group = None
    regroups = balance_samples is not False  # An empty dict of options turns it on too.
    communicates = balance_tokens or regroups or cp_group is not None or parallel_encoder_calls
    awaits_request = balance_encoder is None and not (communicates or is_balanced_by_default(stock_class))
    balance_encoder = not awaits_request if balance_encoder is None else balance_encoder
    balances = bool(balance_encoder and family.towers)
    if balances or balance_tokens or loss_mode is not None:
        warn_if_too_early("patch_model", dp_group)
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    needs_ranks = balance_tokens or (has_peers and (balances or cp_group is not None or loss_mode or regroups))
    moves_tensors = balances or balance_tokens or regroups or cp_group is not None
    ranks = Ranks(dp_group, cp_group, metadata_only=not moves_tensors) if needs_ranks else None

    with all_gather_metadata(SOLO if ranks is None else ranks.all, "patch_model") as metadata:
        if workspace_bytes is not None:
            workspace_bytes = as_int("workspace_bytes", workspace_bytes, minimum=1)
        if loss_mode is not None:
            check_choice("loss_mode", loss_mode, MODES)
            if not has_stock_loss(target) or getattr(target.config, "is_encoder_decoder", False):
                raise ValueError(f"loss_mode needs transformers' next-token loss, but {name} has another loss_function")
        if trainer is not None:
            check_trainer(trainer, target, loss_mode, bool(balance_tokens or regroups))
        if isinstance(fuse_loss, str):
            check_choice("a string for fuse_loss", fuse_loss, ("always",))
        if (samples := checked_sample_options(balance_samples, trainer, loss_mode)) is not None:
            if cp_group is not None:
                raise ValueError("balance_samples does not combine with cp_group, whose ranks share one batch")
            sample_options(target, family, balances, bool(samples.get("pack")))  # It refuses some models.
        if cp_group is not None:
            resolve_group(cp_group, "cp_group")
        family, refused = without_unsupported(target, stock_class, family)
        balances = balances and "balance_encoder" not in refused
        if cp_group is not None and "context_parallel" in refused:
            raise NotImplementedError(f"{name} cannot run with cp_group: {refused['context_parallel']}")
        if cp_group is not None and not family.context_parallel:
            raise NotImplementedError(
                f"{name} is not known to mix tokens in attention alone, which context parallelism needs; "
                "if it does, say so with register_family"
            )
        if cp_group is not None and balance_tokens:
            raise ValueError(
                "balance_tokens does not combine with cp_group, whose ranks share one batch; "
                "leave cp_group out, since balance_tokens spreads long samples over dp_group by itself"
            )
        if cp_group is not None and share_prefixes:
            raise ValueError("share_prefixes does not combine with cp_group; balance_tokens spreads long samples too")
        check_paths(target, family)
        metadata.same = {
            "balance_encoder": balances,
            "balance_tokens": bool(balance_tokens),
            "support for balance_tokens": bool(balance_tokens and family.balance_tokens),
            "balance_samples": samples is not None,
            "fuse_loss": fuse_loss if fuse_loss == "always" else bool(fuse_loss),
            "share_prefixes": bool(share_prefixes),
            "loss_mode": loss_mode,
            "giving a trainer with loss_mode": trainer is not None and loss_mode is not None,
            "parallel_evaluation": bool(parallel_evaluation),
            "parallel_encoder_calls": bool(parallel_encoder_calls),
            "the size of cp_group": 1 if ranks is None else ranks.sequence.size(),
        }
        metadata.sizes = 0 if ranks is None or not has_peers else ranks.leader()
    remove_patch(target)
    encoders = None
    if balances and ranks is not None and ranks.all.size() > 1:
        encoders = EncoderCallSync(target, family, ranks.placement(np.concatenate(metadata.all_sizes)), ranks.all)

    skipped, is_surprise = {}, described is None
    if awaits_request and "balance_encoder" not in refused:
        skipped["balance_encoder"] = "this family is balanced only with balance_encoder=True"
        is_surprise = has_peers
    elif balance_encoder and "balance_encoder" in refused:
        skipped["balance_encoder"], is_surprise = refused["balance_encoder"], has_peers
    elif balance_encoder and not family.towers and (configs := _encoder_configs(target.config)):
        skipped["balance_encoder"] = f"no family describes its {' and '.join(configs)}"
        is_surprise = True
    elif balances and encoders is None:
        skipped["balance_encoder"] = "there is no other rank to share with"
    tokens = images = None
    if balance_tokens and (reason := refused.get("balance_tokens") or why_not_balanced(target, family)) is not None:
        skipped["balance_tokens"], is_surprise = reason, True
    elif balance_tokens:
        tokens, images = TokenBalancer(target, family), PackedEncoders(target, family)
        if images.skipped is not None:
            skipped["cut_images"], is_surprise = images.skipped, True
        if encoders is not None:
            encoders.cut_images(images.cuttings)
    sharing = PrefixSharing(target, family) if share_prefixes else None
    if sharing is not None and sharing.why_not_tokens is not None:
        is_surprise = True
        if not family.towers:
            skipped["share_prefixes"] = sharing.why_not_tokens
            sharing = None
    fuses = bool(fuse_loss)
    if fuse_loss and fuse_loss != "always" and trainer is not None and (reason := why_not_fused_under(trainer)):
        fuses, skipped["fuse_loss"] = False, reason
        warn_bypassed(f"leaves the loss unfused: {reason}")
    elif fuse_loss:
        reason = why_not_fused(target, runs_forward_of(target, stock_class))
        if not family.trust_head and (reason := reason or why_not_fused_by_trial(target)) is not None:
            fuses, is_surprise = False, True
        if reason is not None:
            skipped["fuse_loss"] = reason

    is_applied = {
        "balance_encoder": encoders is not None,
        "fuse_loss": fuse_loss and "fuse_loss" not in skipped,
        "loss_mode": loss_mode is not None,
        "context_parallel": cp_group is not None,
        "balance_tokens": tokens is not None,
        "balance_samples": samples is not None,
        "share_prefixes": sharing is not None,
    }
    applied = tuple(feature for feature, holds in is_applied.items() if holds)
    loss = LossOptions(loss_mode, workspace_bytes, family.softcap)
    features = Features(
        ranks,
        encoders,
        fuses,
        loss,
        bool(parallel_evaluation),
        applied,
        skipped,
        bool(parallel_encoder_calls),
        tokens,
        images=images,
        always_fuses=fuse_loss == "always",
        sharing=sharing,
    )

    def patch_reference(reference: nn.Module) -> PatchHandle | None:
        """Only `balance_tokens` lets its calls communicate. A patch of the user's own is left alone."""
        found = next((each for each in reference.modules() if isinstance(each, stock_class)), None)
        if found is None or is_patched(found) or cp_group is not None or not family.trust_head:
            return None
        return patch_model(
            found,
            dp_group=dp_group,
            balance_encoder=balances and tokens is not None,
            balance_tokens=tokens is not None,
            share_prefixes=sharing is not None,
            fuse_loss=fuses,
            parallel_evaluation=parallel_evaluation and tokens is not None,
            workspace_bytes=workspace_bytes,
        )

    handle = PatchHandle(target, stock_class, family, features, trainer, samples, patch_reference)
    if loss_mode == "token_mean" and trainer is None:
        correct_label_counts()
    if is_surprise:
        knows = "does not know" if described is None else "knows only part of"
        warnings.warn(f"patch_model {knows} {handle}.", RuntimeWarning, stacklevel=2)
    return handle


def _encoder_configs(config: Any) -> list[str]:
    kinds = ("vision", "visual", "image", "video", "audio", "speech")
    return [name for name in config.sub_configs if name.startswith(kinds) and getattr(config, name, None) is not None]
