"""One training call of a patched model: one read of the batch, one all-gather, and the plans that follow from it."""

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from pymmperf._utils.eager import is_recomputing, profiled, run_eagerly
from pymmperf._utils.versions import base_model_of
from pymmperf.balance.encoder.fsdp import has_own_collectives
from pymmperf.context_parallel.documents import DOCUMENT_FIELDS
from pymmperf.distributed.groups import SOLO
from pymmperf.distributed.metadata import all_gather_metadata, share_error
from pymmperf.integrations.transformers import batch
from pymmperf.integrations.transformers.context_parallel import (
    SAME_BATCH_HINT,
    ShardedDecoder,
    check_model,
    describe_sequence,
)
from pymmperf.integrations.transformers.encoders import EncoderCallSync, EncoderPass, TowerPlan
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.loss import CallLoss, LossOptions
from pymmperf.integrations.transformers.ranks import Ranks
from pymmperf.integrations.transformers.sharing import CallSharing, PrefixSharing
from pymmperf.integrations.transformers.tokens import TokenBalancer
from pymmperf.integrations.transformers.vision import PackedEncoders
from pymmperf.integrations.transformers.vision.host import HOST_FIELDS, HostBatch
from pymmperf.ops.checks import IntArray, check_token_count

KEYWORD = "pymmperf_call"
"""Carries a call to the base model and the decoder, so that checkpointing hands it to them again in backward."""
_ALONE = SimpleNamespace(all=SOLO, sequence=SOLO)


class Features(NamedTuple):
    """What `patch_model` has settled on. Pickled models hold this, so add fields at the end, with defaults."""

    ranks: Ranks | None
    encoders: EncoderCallSync | None
    fuses: bool
    loss: LossOptions
    parallel_evaluation: bool
    applied: tuple[str, ...]
    skipped: dict[str, str]
    parallel_encoder_calls: bool = False
    tokens: TokenBalancer | None = None
    images: PackedEncoders | None = None
    always_fuses: bool = False
    sharing: PrefixSharing | None = None


class DecoderPlan(Protocol):
    """How one call's tokens are spread over the ranks inside the decoder."""

    def run(self, decoder: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the decoder's stock `forward`. Checkpointing may repeat this in the backward pass."""

    def join_after_error(self, error: Exception) -> bool:
        """Take part in the exchanges that are left. Return whether the other ranks can carry on after them."""


class ModelCall:
    """`inputs` are the arguments by name. `ranks` is None unless all ranks make this call together."""

    def __init__(
        self,
        model: Any,
        family: ModelFamily,
        features: Features,
        inputs: dict[str, Any],
        ranks: Ranks | None,
        shares: bool = False,
    ) -> None:
        self._model, self._family, self._encoders = model, family, features.encoders
        self.inputs, self._ranks, self._tokens = inputs, ranks, features.tokens
        self._images = features.images
        self.sharing = CallSharing(features.sharing, model, family, inputs) if shares and features.sharing else None
        self._own_tokens = features.sharing.tokens if shares and features.sharing else None
        self.is_balanced = ranks is not None and features.tokens is not None
        """Whether all ranks plan the decoder together. Otherwise only `share_prefixes` gives it a plan."""
        self.towers: list[TowerPlan] = []
        self.decoder: DecoderPlan | None = None
        self.why_not_balanced: str | None = None
        self.communicates = self.has_run_decoder = False

    def plan(self, loss: CallLoss) -> None:
        """Check the batch, and agree with the other ranks on all that follows. If one raises here, all do."""
        self.loss, ranks = loss, self._ranks
        has_peers = self._encoders is not None or self.is_balanced or (self.sharing and loss.needs_all_ranks)
        if ranks is not None and (has_peers or ranks.sequence is not SOLO):
            self.communicates = True
            self._plan_together(ranks, loss)
        elif self.sharing is not None:
            self._encoders = self._ranks = None
            self._plan_together(None, loss)
        else:
            if isinstance(labels := self.inputs.get("labels"), Tensor):
                check_token_count("labels", labels.numel())
            loss.check()
            self.communicates = ranks is not None and loss.needs_all_ranks

    @run_eagerly
    def _plan_together(self, given: Ranks | None, loss: CallLoss) -> None:
        ranks: Any = given or _ALONE
        model, inputs, encoders, tokens = self._model, self.inputs, self._encoders, self._tokens
        sharing, tokens = self.sharing, tokens if self.is_balanced else self._own_tokens
        is_sharded, fuses = ranks.sequence is not SOLO, loss.fuses
        with (
            profiled("plan"),
            all_gather_metadata(ranks.all) as metadata,
            all_gather_metadata(ranks.sequence, "cp_group", SAME_BATCH_HINT) as sequence,
        ):
            loss.check()
            reads_documents = is_sharded or tokens is not None or loss.mode is not None
            towers = () if encoders is None else encoders.family.towers
            fields: tuple[str, ...] = DOCUMENT_FIELDS if reads_documents else ()
            if sharing is not None:
                towers, fields = sharing.towers, (*fields, *sharing.token_fields)
            host = self._host = batch.on_host(inputs, towers, fields + HOST_FIELDS * (self._images is not None))
            batch.check_text(model, inputs, host)
            described: dict[str, Any] = {"labels": loss.count_labels(host)}
            if ranks.all.size() > 1 and (encoders is not None or self.is_balanced):
                ranks.check_tensor_parallelism(model)
            if encoders is not None:
                described |= encoders.describe(model, inputs, host)
            if sharing is not None:
                sharing.compare_media(host)
                described["copies"] = sharing.changes_items
            if tokens is not None:
                own = tokens.describe(model, self._family, inputs, host, fuses, sharing)
            if self.is_balanced:
                metadata.info, described["tokens"] = own.format, own.sizes
            if is_sharded:
                check_model(model, self._family, inputs)
                describe_sequence(sequence, inputs, host, fuses)
            metadata.same["counting the labels of all ranks"] = loss.needs_all_ranks
            metadata.same["what the call returns for each token"] = str(loss.request)
            metadata.sizes = _join(described)

        gathered = _split(metadata.all_sizes, list(described))
        if all(map(len, gathered["labels"])):
            loss.denominator = math.fsum(np.concatenate(gathered["labels"]).view(np.float64)) / ranks.all.size()
        if encoders is not None:
            self.towers = encoders.plan(gathered, ranks.all.rank())
            for index in np.flatnonzero(np.any(gathered.get("copies", [[]]), axis=0)):  # They gather their own sizes.
                self.towers[index].announcements[:] = [None] * len(self.towers[index].announcements)
        if is_sharded:
            keeps_shard = fuses and batch.keeps_all_logits(inputs)
            self.decoder = sharded = ShardedDecoder(self._family, inputs, ranks.sequence, gathers=not keeps_shard)
            if keeps_shard:
                loss.sharding = sharded.sharding
        if tokens is not None:
            with profiled("tokens.plan"):
                if self.is_balanced:
                    plan = tokens.plan(model, self._family, inputs, own, metadata.infos, gathered["tokens"], ranks.all)
                else:
                    plan = tokens.plan(model, self._family, inputs, own, [own.format], [own.sizes], SOLO)
            if isinstance(plan, str):
                self.why_not_balanced = plan
            else:
                self.decoder, loss.head_plan, plan.watches_padding = plan, plan.head, not fuses

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run the stock `forward` of the model or of its base model. Checkpointing may repeat the latter."""
        if not self.communicates and self.sharing is None:
            return forward(*args, **kwargs)
        encoders = (
            None if self._encoders is None else EncoderPass(self._encoders, self.towers, self._model, self.inputs)
        )
        with ExitStack() as stack:
            self._enter(stack, encoders)
            try:
                output = forward(*args, **kwargs)
            except Exception as error:
                self._join_after_error(encoders, error)
                raise
        if self.decoder is not None and not self.has_run_decoder:
            raise RuntimeError(f"the forward of {self._family.decoder} has been replaced; call patch_model again")
        return output

    @run_eagerly
    def _enter(self, stack: ExitStack, encoders: EncoderPass | None) -> None:
        def add_keyword(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {KEYWORD: self}

        decoders = [] if self.decoder is None else [resolve(self._model, self._family.decoder)]
        for module in {base_model_of(self._model), *decoders} - {self._model}:
            stack.enter_context(module.register_forward_pre_hook(add_keyword, prepend=True, with_kwargs=True))
        if self._images is not None:
            self._images.enter(stack, self._model, HostBatch(self.inputs, self._host))
        if encoders is not None:
            encoders.enter(stack)
        if self.sharing is not None:
            self.sharing.enter(stack)

    @run_eagerly
    def _join_after_error(self, encoders: EncoderPass | None, error: Exception) -> None:
        """Let the other ranks finish their forward pass, unless they wait in collectives that are not ours."""
        if self._ranks is None or is_recomputing() or has_own_collectives(self._model):
            return
        traceback.clear_frames(error.__traceback__)  # After running out of memory, this frees the activations.
        for plan in (encoders, self.decoder):
            if plan is not None and not plan.join_after_error(error):
                return
        if self.loss.needs_all_ranks and not self.loss.has_started:
            share_error(self._ranks.all, error)


def _join(arrays: Mapping[str, Any]) -> IntArray:
    """Lay the arrays end to end, after their lengths."""
    parts = [np.asarray(array, dtype=np.int64).reshape(-1) for array in arrays.values()]
    return np.concatenate([[len(part) for part in parts], *parts])


def _split(by_rank: list[IntArray], names: list[str]) -> dict[str, list[IntArray]]:
    """Undo `_join`, and return every rank's array for each name."""
    ends = len(names) + np.cumsum([row[: len(names)] for row in by_rank], axis=1)
    bounds = np.pad(ends, [(0, 0), (1, 0)], constant_values=len(names)).tolist()
    return {
        name: [row[own[index] : own[index + 1]] for row, own in zip(by_rank, bounds, strict=True)]
        for index, name in enumerate(names)
    }
