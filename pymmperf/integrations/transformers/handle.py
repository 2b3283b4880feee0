"""The patch itself: one override of `forward`, which sets up everything else for the length of a call."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf.balance.encoder.arguments import positional_names
from pymmperf.balance.report import BalanceReport
from pymmperf.distributed.agreement import Claim, agree
from pymmperf.distributed.groups import SOLO
from pymmperf.integrations.transformers import batch
from pymmperf.integrations.transformers.attention import route_attention
from pymmperf.integrations.transformers.census import Census
from pymmperf.integrations.transformers.context_parallel import SAME_BATCH_HINT, CutDecoder, claim_batch, layout_fields
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.forward import Forward, runs_forward_of
from pymmperf.integrations.transformers.head import warn_unfused
from pymmperf.integrations.transformers.loss import (
    DENOMINATOR,
    CallLoss,
    LossOptions,
    check_normalisation,
    check_not_dropped,
    fusion_obstacle,
    warn_bypassed,
    without_logits,
)
from pymmperf.integrations.transformers.ranks import Ranks
from pymmperf.integrations.transformers.trainer import TrainerPatch
from pymmperf.ops.checks import IntArray

_HANDLE = "_pymmperf_patch"


class Features(NamedTuple):
    """What `patch_model` has settled on."""

    ranks: Ranks | None
    census: Census | None
    fuses: bool
    loss: LossOptions
    parallel_evaluation: bool
    applied: tuple[str, ...]
    skipped: dict[str, str]


def remove_patch(model: Any) -> None:
    if _HANDLE in vars(model):
        vars(model)[_HANDLE].remove()


class PatchHandle:
    """What `patch_model` returns. Printing it says what was applied, and why the rest was not."""

    _warn_bypassed = staticmethod(warn_bypassed)  # For a model that was pickled without one of its own.

    def __init__(self, model: Any, stock_class: Any, family: ModelFamily, features: Features, trainer: Any) -> None:
        self._model, self._features = model, features
        self._family = replace(family, towers=(), check=None)  # Without its functions, the model can be pickled.
        self._stock_forward: Callable[..., Any] = model.forward
        self._has_stock_forward = runs_forward_of(model, stock_class)
        self._argument_names = positional_names(type(model).forward)[1:] or positional_names(stock_class.forward)[1:]
        self._has_checked_ranks = False

        ranks, mode = features.ranks, features.loss.mode
        is_cut = ranks is not None and ranks.sequence is not None
        self._overrides: list[Override | Forward] = []
        if is_cut:
            self._overrides += route_attention(resolve(model, family.decoder))
        self._overrides += [Forward(model, self._forward, self._stock_forward), Override(model, _HANDLE, self)]
        self._trainer_patch: TrainerPatch | None = None
        if mode is not None:
            # torch.compile then warns while it traces, where a plain warning would break the graph.
            self._warn_bypassed = torch.compiler.assume_constant_result(warn_bypassed)
            # A Trainer that is made later reads this, and then passes the step's count of labels or withholds it.
            self._overrides.append(Override(model, "accepts_loss_kwargs", mode == "token_mean"))
            if trainer is not None:
                self._trainer_patch = TrainerPatch(trainer, mode, SOLO if ranks is None else ranks.all.group)

    @property
    def applied(self) -> tuple[str, ...]:
        """Of "balance_encoder", "fuse_loss", "loss_mode" and "context_parallel"."""
        return self._features.applied

    @property
    def skipped(self) -> dict[str, str]:
        """Why each of the other features that were asked for could not be applied."""
        return dict(self._features.skipped)

    @property
    def last(self) -> BalanceReport:
        """What the latest call of an encoder gained."""
        return BalanceReport() if self._features.census is None else self._features.census.latest.last

    @property
    def total(self) -> BalanceReport:
        return BalanceReport() if self._features.census is None else self._features.census.total

    def __str__(self) -> str:
        reasons = "".join(f"; not {name}, because {reason}" for name, reason in self.skipped.items())
        return f"{type(self._model).__name__}: applied {', '.join(self.applied) or 'nothing'}{reasons}"

    def remove(self) -> None:
        """Restore the stock model, and the trainer. Calling it again does nothing."""
        while self._overrides:
            self._overrides.pop().undo()
        if self._trainer_patch is not None:
            self._trainer_patch.undo()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        # A wrapper added after the patch may still call it once it is removed.
        if not self._overrides:
            return self._stock_forward(*args, **kwargs)
        model, features, denominator = self._model, self._features, kwargs.pop(DENOMINATOR, None)
        if not model.training and not features.parallel_evaluation:
            check_not_dropped(model, denominator)
            return self._stock_forward(*args, **kwargs)
        positional = self._argument_names[: len(args)]
        inputs = {**dict(zip(positional, args, strict=False)), **kwargs}
        has_labels = inputs.get("labels") is not None
        trains_on_labels = model.training and has_labels
        # Without gradients this is no training step, so the other ranks may not be making the call.
        is_joint = (model.training and torch.is_grad_enabled()) or (features.parallel_evaluation and has_labels)
        ranks = features.ranks if is_joint else None

        def check_loss() -> None:
            if trains_on_labels:
                check_normalisation(model, inputs, features.loss.mode, denominator)
                return
            check_not_dropped(model, denominator)
            if features.loss.mode is not None and model.training and torch.is_grad_enabled():
                self._warn_bypassed(features.loss.mode)

        with ExitStack() as call:
            if ranks is None or (features.census is None and ranks.sequence is None):
                check_loss()
            else:
                counts = self._check_on_all_ranks(ranks, inputs, check_loss)
                if features.census is not None:
                    features.census.equalise(call, model, inputs, counts, ranks.all.group.rank())
            fuses, sharding, loss = trains_on_labels and self._can_fuse(), None, None
            if ranks is not None and ranks.sequence is not None:
                decoder = CutDecoder(self._family, inputs, ranks.sequence.group)
                sharding = decoder.sharding if fuses and batch.keeps_all_logits(inputs) else None
                decoder.enter(call, model, gathers=sharding is None)
            if fuses or (trains_on_labels and features.loss.mode is not None):
                loss = CallLoss(model, inputs, features.loss, denominator, SOLO if ranks is None else ranks.all.group)
                if fuses:
                    loss.fuse(call, sharding)
                else:
                    loss.from_logits(call)
            keywords = {name: inputs[name] for name in kwargs}
            if fuses:
                keywords["return_dict"] = True
            output = self._stock_forward(*map(inputs.get, positional), *args[len(positional) :], **keywords)
        if loss is not None:
            loss.check_taken()
        if not fuses:
            return output
        wants_dict = inputs.get("return_dict")
        return without_logits(output, as_tuple=not (model.config.return_dict if wants_dict is None else wants_dict))

    def _can_fuse(self) -> bool:
        """Asked at each call, since adapters and hooks may have come after the patch."""
        if not self._features.fuses:
            return False
        if (reason := fusion_obstacle(self._model, self._has_stock_forward)) is not None:
            warn_unfused(reason)
        return reason is None

    @run_eagerly
    def _check_on_all_ranks(self, ranks: Ranks, inputs: dict[str, Any], check_loss: Callable[[], None]) -> IntArray:
        """Each rank's counts for the census. The exchanges nest, so a bad batch on one rank raises on all."""
        model, census = self._model, self._features.census

        def check_this_rank() -> tuple[list[int], Claim]:
            check_loss()
            layout = [] if ranks.sequence is None else layout_fields(inputs)
            host = batch.on_host(inputs, () if census is None else census.family.towers, layout)
            batch.check_text(model, inputs, host)
            if census is not None and not self._has_checked_ranks:
                ranks.check_tensor_parallelism(model)
                self._has_checked_ranks = True
            counts = [] if census is None else census.count(model, inputs, host)
            return counts, Claim({}) if ranks.sequence is None else claim_batch(inputs, host)

        def check_the_sequence() -> list[int]:
            group = SOLO if ranks.sequence is None else ranks.sequence.group
            return agree(group, "cp_group", check_this_rank, SAME_BATCH_HINT)[0]

        return np.stack(ranks.all.gather(check_the_sequence))
