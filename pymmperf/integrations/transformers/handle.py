"""The patch as its user holds it: it installs and removes the overrides of `forward`, and reports their gains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import base_model_of
from pymmperf.balance.encoder.arguments import innermost_module
from pymmperf.balance.report import BalanceReport, Reporting
from pymmperf.balance.tokens.report import SharingReports, TokenReports
from pymmperf.distributed.groups import SOLO
from pymmperf.integrations.transformers.attention import route_attention
from pymmperf.integrations.transformers.call import Features
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.forward import Forward, PartForward
from pymmperf.integrations.transformers.packed_decoder import route_recurrent_modules
from pymmperf.integrations.transformers.registry import find_model
from pymmperf.integrations.transformers.routing import CallRouter
from pymmperf.integrations.transformers.samples import sample_options
from pymmperf.integrations.transformers.tokens import why_not_cut
from pymmperf.integrations.transformers.trainer import TrainerPatch

_HANDLE = "_pymmperf_patch"


def is_patched(model: Any) -> bool:
    return _HANDLE in vars(model)


def remove_patch(model: Any) -> None:
    if is_patched(model):
        vars(model)[_HANDLE].remove()


class PatchHandle(CallRouter):
    """What `patch_model` returns. Printing it says what was applied, and why the rest was not.

    Example:
        >>> import transformers
        >>> config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> model, ids = transformers.LlamaForCausalLM(config), torch.arange(4)[None]
        >>> handle = pymmperf.patch_model(model)
        >>> output = model(ids, labels=ids)
        >>> handle.calls
        {'fuse_loss': 1}
    """

    def __init__(
        self,
        model: Any,
        stock_class: Any,
        family: ModelFamily,
        features: Features,
        trainer: Any,
        samples: Mapping[str, Any] | None = None,
        patch_reference: Callable[[nn.Module], "PatchHandle | None"] | None = None,
    ) -> None:
        super().__init__(model, stock_class, family, features)
        self._patch_parts(family)
        self._overrides += [Forward(model, self._forward), Override(model, _HANDLE, self)]
        self._trainer_patch: TrainerPatch | None = None
        if (mode := features.loss.mode) is not None:
            # A Trainer that is made later reads this, and then passes the step's count of labels or withholds it.
            self._overrides.append(Override(model, "accepts_loss_kwargs", mode == "token_mean"))
        if trainer is not None:
            self._trainer_patch = TrainerPatch(
                trainer,
                mode,
                SOLO if features.ranks is None else features.ranks.all,
                None if samples is None else {**samples, "patch": self},
                self._balances_call if features.encoders is not None and len(family.towers) == 1 else None,
                patch_reference,
            )

    def _patch_parts(self, family: ModelFamily) -> None:
        """Inside any wrappers, so that a checkpoint wrapper repeats the patched `forward` and not the stock one."""
        model = self._model
        if self._features.images is not None:
            self._overrides += self._features.images.route(model)
        parts: dict[nn.Module, PartForward] = {}

        def part_of(module: nn.Module) -> PartForward:
            return parts.setdefault(module, PartForward(module))

        base = innermost_module(base_model_of(model))
        if base is not model:
            part_of(base).is_base = True
        encoders = [] if self._features.encoders is None else [resolve(model, each.encoder) for each in family.towers]
        self._covers_encoders = set(encoders) <= set(base.modules())
        for index, encoder in enumerate(encoders):
            part_of(encoder).tower = index
        packs = (self._features.tokens or getattr(self._features.sharing, "tokens", None)) is not None
        if packs or "context_parallel" in self.applied:
            self._decoder = part_of(innermost_module(resolve(model, family.decoder)))
            self._overrides += route_attention(self._decoder.module)
        if packs:
            self._overrides += route_recurrent_modules(self._decoder.module, family)
        for module, part in parts.items():
            part.patch = self
            self._overrides.append(Override(module, "forward", part))
        self._parts = list(parts.values())

    @property
    def applied(self) -> tuple[str, ...]:
        """The features in effect, by the names of their keywords. That of `cp_group` is "context_parallel"."""
        return self._features.applied

    @property
    def skipped(self) -> dict[str, str]:
        """Why each of the other features that were asked for could not be applied."""
        return dict(self._features.skipped)

    @property
    def calls(self) -> dict[str, int]:
        """For each applied feature, the number of calls in which it has run on this rank, or for samples, steps."""
        counts = self._calls_by_feature() | {"balance_samples": self.samples.total.calls}
        return {name: counts[name] for name in self.applied}

    @property
    def last(self) -> BalanceReport:
        """What the latest call of an encoder gained."""
        return BalanceReport() if self._features.encoders is None else self._features.encoders.latest.last

    @property
    def total(self) -> BalanceReport:
        """What all calls of the encoders gained."""
        return BalanceReport() if self._features.encoders is None else self._features.encoders.total

    @property
    def tokens(self) -> TokenReports:
        """What `balance_tokens` gained: `tokens.last` in the latest call, and `tokens.total` in all of them."""
        return self._features.tokens or TokenReports()

    @property
    def samples(self) -> Reporting:
        """What `balance_samples` gained under the trainer: `samples.last` in the latest step, and `samples.total`."""
        return self._trainer_patch or Reporting()

    @property
    def reference(self) -> "PatchHandle | None":
        """The patch of the trainer's `ref_model`, from the first step on."""
        return None if self._trainer_patch is None else self._trainer_patch.reference

    def sample_options(self, pack: bool = False) -> dict[str, Any]:
        """Return the token ids, costs and positions that `balance_samples(..., patch=handle)` takes from the model."""
        family = find_model(self._model).family or ModelFamily()
        options = sample_options(self._model, family, "balance_encoder" in self.applied, pack)
        # This mode's weights count a document's first label, and its loss keeps documents apart by itself.
        return options | {"keeps_first_labels": pack and self._features.loss.mode == "sqrt_weighted"}

    @property
    def shared(self) -> SharingReports:
        """The `items` and `tokens` that `share_prefixes` has spared this rank: `shared.last` and `shared.total`."""
        return self._features.sharing or SharingReports()

    def __str__(self) -> str:
        reasons = "".join(f"; not {name}, because {reason}" for name, reason in self.skipped.items())
        if "balance_tokens" in self.applied and (reason := why_not_cut(self._model, self._family)) is not None:
            reasons += f"; documents are not cut, because {reason}"
        if (sharing := self._features.sharing) is not None and sharing.why_not_tokens is not None:
            reasons += f"; only media are shared, because {sharing.why_not_tokens}"
        elif sharing is not None and self._family.recurrent_modules:
            reasons += f"; {' and '.join(self._family.recurrent_modules)} computes shared beginnings for each row"
        return f"{type(self._model).__name__}: applied {', '.join(self.applied) or 'nothing'}{reasons}"

    def remove(self) -> None:
        """Restore the stock model, and the trainer. Calling it again does nothing.

        Finish the backward passes first, since checkpointed layers need the patch when they run again.
        """
        while self._overrides:
            self._overrides.pop().undo()
        while self._parts:
            self._parts.pop().patch = None
        if self._trainer_patch is not None:
            self._trainer_patch.undo()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block, calls are the stock ones and make no collective, so one rank can make them alone."""
        with Override(self, "_is_paused", True):
            yield

    @contextmanager
    def loss_only(self) -> Iterator[None]:
        """Inside the block, evaluation calls with labels are fused too, and so return no logits."""
        with Override(self, "_needs_only_loss", True):
            yield
