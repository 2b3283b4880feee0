"""Deciding, for each call of a patched model or of one of its parts, which features run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pymmperf._utils.eager import is_recomputing
from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import is_inside_ddp_join, makes_loss_in_forward
from pymmperf.balance.encoder.arguments import positional_names
from pymmperf.distributed.groups import SOLO
from pymmperf.integrations.transformers import stacks, trl_head
from pymmperf.integrations.transformers.call import KEYWORD, Features, ModelCall
from pymmperf.integrations.transformers.context_parallel import ShardedDecoder
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.forward import Forward, PartForward, runs_forward_of
from pymmperf.integrations.transformers.loss import (
    DENOMINATOR,
    CallLoss,
    check_not_dropped,
    warn_bypassed,
    why_not_fused,
)
from pymmperf.integrations.transformers.outputs import explain_missing_logits
from pymmperf.integrations.transformers.packed_decoder import PackedDecoder
from pymmperf.integrations.transformers.per_token import PerTokenLoss, Request, pop_request
from pymmperf.integrations.transformers.readers import ReaderLoss, Reading, find_reading
from pymmperf.integrations.transformers.releases import mask_labels, through_loss_function
from pymmperf.integrations.transformers.sharing import is_decoding, may_want_cache

_FEATURES = (
    "balance_encoder",
    "fuse_loss",
    "loss_mode",
    "context_parallel",
    "balance_tokens",
    "balance_samples",
    "share_prefixes",
)


class CallRouter:
    """Gets the calls that `PatchHandle`'s overrides of `forward` catch, and counts the features that have run."""

    def __init__(self, model: Any, stock_class: Any, family: ModelFamily, features: Features) -> None:
        self.__setstate__({})
        self._model, self._features = model, features
        self._family = replace(family, towers=(), check=None)  # Without its functions, the model can be pickled.
        self._has_stock_forward = runs_forward_of(model, stock_class)
        self._makes_own_loss = self._has_stock_forward and makes_loss_in_forward(stock_class)
        self._argument_names = positional_names(type(model).forward)[1:] or positional_names(stock_class.forward)[1:]
        self._overrides: list[Override | Forward] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Models that an earlier release has pickled lack the attributes that are set here."""
        self._parts: list[PartForward] = []
        self._call: ModelCall | None = None
        self._is_paused = self._makes_own_loss = self._covers_encoders = self._needs_only_loss = False
        self._warned: dict[str, None] = {}
        self._counts = torch.zeros(16, dtype=torch.int64, device="cpu")  # Python integers would cause recompilation.
        vars(self).update(state)
        for part in self._parts:
            part.patch = self
        # The compiler then warns as it traces, and keeps one graph.
        torch.compiler.assume_constant_result(warn_bypassed)
        torch.compiler.assume_constant_result(stacks.why_not_fused_in_graph)

    def _calls_by_feature(self) -> dict[str, int]:
        return dict(zip(_FEATURES, self._counts.tolist(), strict=False))

    def _balances_call(self, wrapper: nn.Module) -> bool:
        is_step = self._model.training and torch.is_grad_enabled() and not self._is_paused
        return is_step and stacks.contains(wrapper, self._model)

    def _find_caller(self) -> stacks.Caller | None:
        """Ask at each call, so that it does not matter when the trainer was made, nor which is the latest."""
        if torch.compiler.is_compiling() or (caller := stacks.calling_trainer()) is None:
            return None
        return caller if stacks.runs(caller.trainer, self._model) else None

    def _scores_together(self, caller: stacks.Caller) -> bool:
        """Whether all ranks make this call of a known trainer. They must if it is to work with sharded weights."""
        is_step, features = self._model.training and torch.is_grad_enabled(), self._features
        return is_step or features.parallel_evaluation or (caller.is_in_step and features.tokens is not None)

    def _find_reading(self, caller: stacks.Caller | None, args: Any, kwargs: dict[str, Any]) -> Reading | None:
        if caller is None or caller.reader is None or args or not (caller.is_in_step or caller.needs_only_loss):
            return None
        if (
            self._is_paused
            or "context_parallel" in self._features.applied
            or not self._can_fuse(caller, gets_scores=True)
        ):
            return None
        return find_reading(caller.reader, kwargs, self._features.loss.mode is not None)

    def _reader_forward(
        self, reading: Reading, caller: stacks.Caller, denominator: Any, stock: Callable[..., Any], kwargs: Any
    ) -> Any:
        """The trainer expects logits, and gets the scores that it would take from them."""
        model, features, inputs = self._model, self._features, kwargs | {"labels": reading.labels}
        if reading.request.return_log_probs:  # These labels span the whole rows.
            inputs.pop("logits_to_keep", None)
        ranks = features.ranks if self._scores_together(caller) else None
        loss = ReaderLoss(
            reading, model, inputs, features.loss, denominator, SOLO if ranks is None else ranks.all, True
        )
        call = ModelCall(model, self._family, features, inputs, ranks, True)
        return self._run_with_loss(call, loss, stock, [], (), inputs)

    def _forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._overrides:  # A wrapper added after the patch may still call it once it is removed.
            return stock(*args, **kwargs)
        model, features, denominator = self._model, self._features, kwargs.pop(DENOMINATOR, None)
        if (request := pop_request(kwargs)) is not None:
            return self._per_token_forward(request, denominator, stock, args, kwargs)
        if kwargs.get(trl_head.KEYWORD):  # TRL's forward lies inside this one, and goes on to the base model.
            check_not_dropped(model, denominator)
            return stock(*args, **kwargs)
        caller = self._find_caller()
        if (reading := self._find_reading(caller, args, kwargs)) is not None and caller is not None:
            return self._reader_forward(reading, caller, denominator, stock, kwargs)
        may_fuse = model.training or self._needs_only_loss or (caller is not None and caller.needs_only_loss)
        if self._is_paused or not (may_fuse or features.parallel_evaluation or features.sharing):
            check_not_dropped(model, denominator)
            return stock(*args, **kwargs)
        names = self._argument_names[: len(args)]
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        has_labels = inputs.get("labels") is not None
        # Without gradients this is no training step, so the other ranks may not be making the call.
        is_step = model.training and torch.is_grad_enabled()
        ranks = features.ranks if is_step or (features.parallel_evaluation and has_labels) else None
        if is_step and not has_labels and denominator is None:
            self._warn_of_no_loss(
                "a training call without labels. A Trainer with label smoothing or a compute_loss_func withholds them, "
                "and makes the loss itself"
            )
        fuses = may_fuse and has_labels and self._can_fuse(caller)
        loss = CallLoss(model, inputs, features.loss, denominator, SOLO if ranks is None else ranks.all, fuses)
        call = ModelCall(model, self._family, features, inputs, ranks, self._shares(inputs, is_step or bool(ranks)))
        return self._run_with_loss(call, loss, stock, names, args, kwargs)

    def _per_token_forward(
        self, request: Request, denominator: Any, stock: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The caller has said that it needs no logits, so this is fused in any mode, and under any trainer."""
        model, features, names = self._model, self._features, self._argument_names[: len(args)]
        if request.return_log_probs and "use_cache" not in names and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        is_together = (model.training and torch.is_grad_enabled()) or features.parallel_evaluation
        ranks = features.ranks if is_together and not self._is_paused else None
        options = features.loss._replace(mode=None) if self._is_paused else features.loss
        group = SOLO if ranks is None else ranks.all
        loss = PerTokenLoss(
            request, model, inputs, options, denominator, group, self._can_fuse(None, asks_trainer=False)
        )
        shares = not self._is_paused and self._shares(inputs, is_together)
        call = ModelCall(model, self._family, features, inputs, ranks, shares)
        return self._run_with_loss(call, loss, stock, names, args, kwargs)

    def _run_with_loss(
        self, call: ModelCall, loss: CallLoss, stock: Callable[..., Any], names: list[str], args: Any, kwargs: Any
    ) -> Any:
        if self._makes_own_loss and (loss.fuses or loss.mode is not None):
            mask_labels(call.inputs)
            stock = partial(through_loss_function, self._model, stock, names)
        with ExitStack() as stack:
            call.plan(loss)
            loss.enter(stack)
            output = self._run(call, stock, names, args, kwargs, {"return_dict": True} if loss.needs_dict else {})
        output = loss.finish(output)
        self._count(fuse_loss=loss.fuses, loss_mode=loss.mode is not None)
        return explain_missing_logits(output) if loss.fuses and not torch.compiler.is_compiling() else output

    def _part_forward(self, part: PartForward, args: Any, kwargs: dict[str, Any]) -> Any:
        carried, forward = kwargs.pop(KEYWORD, None), part.stock
        call = self._call or carried
        if part is vars(self).get("_decoder"):

            def forward(*args: Any, **kwargs: Any) -> Any:
                return self._decoder_forward(part, self._call or carried, args, kwargs)

        if self._call is None and carried is not None and part.is_base:  # Checkpointing is repeating the call.
            with Override(self, "_call", carried):
                return carried.run(forward, args, kwargs)
        caller = self._find_caller() if call is None and part.is_base and not self._is_paused else None
        if caller is not None and caller.has_trl_head:
            return self._base_forward(forward, part.module, args, kwargs, caller)
        is_step = (part.module if part.is_base else self._model).training and torch.is_grad_enabled()
        if call is None and is_step and not self._is_paused:
            if part.is_base:
                return self._base_forward(forward, part.module, args, kwargs)
            if part.tower is not None:
                return self._encoder_forward(part, part.tower, args, kwargs)
            self._warn_once(
                f"does not apply {' or '.join(self._features.applied)} to a call of {self._family.decoder} alone"
            )
        elif call is None and part.is_base and self._features.sharing is not None and not self._is_paused:
            names = positional_names(type(part.module).forward)[1 : len(args) + 1]
            if self._shares(inputs := {**dict(zip(names, args, strict=False)), **kwargs}, False):
                call = ModelCall(self._model, self._family, self._features, inputs, None, True)
                call.plan(CallLoss(self._model, {}, self._features.loss, None, SOLO, False))
                return self._run(call, forward, names, args, kwargs, {})
        return forward(*args, **kwargs)

    def _base_forward(
        self,
        forward: Callable[..., Any],
        base: nn.Module,
        args: Any,
        kwargs: dict[str, Any],
        trl: stacks.Caller | None = None,
    ) -> Any:
        """A trainer has gone round the model's `forward`, and makes the loss itself: with its own head, if `trl`."""
        names = positional_names(type(base).forward)[1 : len(args) + 1]
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        cause = f"a training call that goes straight to the base model, {type(base).__name__}"
        if not self._covers_encoders:
            self._warn_once(f"does not apply balance_encoder to {cause}, which lacks the encoders")
        ranks = self._features.ranks if self._covers_encoders and (trl is None or self._scores_together(trl)) else None
        call = ModelCall(self._model, self._family, self._features, inputs, ranks, True)
        denominator = inputs.get(DENOMINATOR)
        # Only a denominator matters here, and is refused: whoever gives one no longer divides the loss.
        call.plan(CallLoss(self._model, {}, self._features.loss, denominator, SOLO, False))
        fuses = trl is not None and self._features.fuses and trl_head.has_known_kernel()
        if (not fuses or self._features.loss.mode is not None) and torch.is_grad_enabled():
            self._warn_of_no_loss(f"{cause}. The caller makes the loss itself", fuses)
        output = self._run(call, forward, names, args, kwargs, {})
        if fuses:
            trl_head.NextKernel(self._features.loss.workspace_bytes, self._note_trl_head)
        return output

    def _note_trl_head(self, why_not_fused: str | None) -> None:
        self._count(fuse_loss=why_not_fused is None)
        if why_not_fused is not None:
            self._warn_once(f"leaves the loss to TRL's own kernel, since {why_not_fused}")

    def _shares(self, inputs: dict[str, Any], is_planned: bool) -> bool:
        """Outside a step, sharing must leave alone the calls whose cache may be used."""
        if self._features.sharing is None or is_planned:
            return self._features.sharing is not None
        if is_decoding(inputs):
            return False
        if wants_cache := may_want_cache(self._model, inputs):
            self._warn_once("does not apply share_prefixes to a call that returns a cache; pass use_cache=False")
        return not wants_cache

    def _decoder_forward(self, part: PartForward, call: ModelCall | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if call is None or call.decoder is None:
            return part.stock(*args, **kwargs)
        call.has_run_decoder, as_tuple = True, kwargs.get("return_dict") is False
        output = call.decoder.run(part.module, part.stock, args, kwargs | ({"return_dict": True} if as_tuple else {}))
        return output.to_tuple() if as_tuple else output

    def _encoder_forward(self, part: PartForward, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        """The encoder is called outside any call of the model, which one rank may well do alone."""
        encoders = self._features.encoders
        assert encoders is not None
        path = encoders.family.towers[index].encoder
        if not encoders.family.towers[index].balance:
            return part.stock(*args, **kwargs)
        if not self._features.parallel_encoder_calls:
            advice = "pass parallel_encoder_calls=True if all ranks make such calls together"
        elif resolve(self._model, path) is not part.module:
            advice = "it has been wrapped since the patch, so call patch_model again"
        else:
            runner, arguments = encoders.begin_call(index, args, kwargs)
            output = runner.run(part.module, part.stock, arguments)
            self._count(balance_encoder=True)
            return output
        self._warn_once(f"does not balance a call of {path} from outside the model; {advice}")
        return part.stock(*args, **kwargs)

    def _run(
        self, call: ModelCall, forward: Callable[..., Any], names: list[str], args: Any, kwargs: Any, more: Any
    ) -> Any:
        """Planning may have tidied the call's `inputs`, so the arguments are read from those."""
        if call.communicates and is_inside_ddp_join():
            self._warn_once(
                "makes a collective in every training call, so the job hangs if one rank joins early. For DDP's join, "
                "pass balance_encoder=False, no balance_tokens, no cp_group, and no loss_mode that counts the labels "
                "of all ranks"
            )
        if any(tower.is_refused for tower in call.towers):
            self._warn_once("does not balance items whose shapes differ between ranks; each rank encodes its own")
        if call.why_not_balanced is not None:
            if call.is_balanced:
                self._warn_once(
                    f"does not apply balance_tokens to a call in which, on some rank, {call.why_not_balanced}"
                )
            if call.sharing is not None:
                self._warn_once(f"does not share any tokens in a call in which {call.why_not_balanced}")
        for note in () if call.sharing is None else call.sharing.notes:
            self._warn_once(f"does not share {note}")
        args = *(call.inputs[name] for name in names), *args[len(names) :]
        with Override(self, "_call", call):
            output = call.run(forward, args, {name: call.inputs[name] for name in kwargs} | more)
        is_balanced = any(tower.can_trade and tower.announcements for tower in call.towers)
        if isinstance(call.decoder, PackedDecoder):
            call.decoder.record()
            self._count(balance_tokens=call.is_balanced)
        if call.sharing is not None:
            self._count(share_prefixes=call.sharing.record(getattr(call.decoder, "prefixes", None)))
        self._count(balance_encoder=is_balanced, context_parallel=isinstance(call.decoder, ShardedDecoder))
        return output

    def _can_fuse(self, caller: stacks.Caller | None, gets_scores: bool = False, asks_trainer: bool = True) -> bool:
        """Ask at each call, since adapters and hooks may have come after the patch."""
        if not self._features.fuses:
            return False
        reason = None
        if asks_trainer and not (self._features.always_fuses and self._model.training):
            if torch.compiler.is_compiling():
                reason = stacks.why_not_fused_in_graph()
            elif caller is not None:
                reason = stacks.why_not_fused_under(caller.trainer, gets_scores)
        if (reason := reason or why_not_fused(self._model, self._has_stock_forward)) is not None:
            self._warn_once(f"leaves the loss unfused: {reason}")
        return reason is None

    def _count(self, **has_run: bool) -> None:
        for name, ran in has_run.items():
            if ran and not is_recomputing():
                self._counts[_FEATURES.index(name)] += 1

    def _warn_of_no_loss(self, call: str, fuses: bool = False) -> None:
        mode = self._features.loss.mode
        names = [f"loss_mode={mode!r}"] * (mode is not None) + ["fuse_loss"] * (
            "fuse_loss" in self._features.applied and not fuses
        )
        if names:
            self._warn_once(f"does not apply {' or '.join(names)} to {call}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and not is_recomputing():
            self._warned[message] = None
            warn_bypassed(message)
