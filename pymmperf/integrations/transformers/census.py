"""Making every rank call each encoder equally often and in one order, whatever its own batch holds."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf.balance.encoder.arguments import Parameters
from pymmperf.balance.encoder.outputs import tensors_in
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.runner import Runner
from pymmperf.balance.encoder.stand_in import run_stand_in
from pymmperf.balance.report import BalanceReport
from pymmperf.integrations.transformers.batch import present_data
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.ops.checks import IntArray
from pymmperf.ops.cross_entropy.arguments import is_dtensor


class Census:
    """The modalities of a tower share its encoder and one format, so only the number of calls has to agree."""

    def __init__(self, model: Any, family: ModelFamily, placement: Placement) -> None:
        self.family = family
        self.runners = [Runner(tower.encoder, tower.spec, placement) for tower in family.towers]
        self.latest = self.runners[0]
        self.parameters = [_parameters_of(resolve(model, tower.encoder), tower) for tower in family.towers]

    @property
    def total(self) -> BalanceReport:
        return sum((runner.total for runner in self.runners), BalanceReport())

    def count(self, model: Any, inputs: dict[str, Any], host: Mapping[str, Tensor]) -> list[int]:
        """For each tower: this rank's calls, the least that it needs, and a digest of its items' shape."""
        if self.family.check is not None:
            self.family.check(inputs)
        counts = []
        for tower in self.family.towers:
            data = present_data(tower, inputs, host)
            shapes = {tuple(x.shape[x.dim() - tower.uniform_dims :]) for x in data}
            # DDP waits for every trainable parameter's gradient, even in a step with no items anywhere.
            modules = [resolve(model, path) for path in (tower.encoder, tower.projector) if path is not None]
            trains = torch.is_grad_enabled() and any(p.requires_grad for each in modules for p in each.parameters())
            counts += [len(data), trains, zlib.crc32(repr(sorted(shapes)).encode())]
        return counts

    @run_eagerly
    def equalise(self, call: ExitStack, model: Any, inputs: Mapping[str, Any], counts: IntArray, rank: int) -> None:
        """Until `call` ends, balance the encoders and add the calls that this rank lacks. `counts` has all ranks'."""
        calls, least, shapes = counts.reshape(len(counts), -1, 3).T  # Each is [towers, ranks].
        missing = np.maximum(calls, least).max(axis=1) - calls[:, rank]
        can_trade = [len(set(digests[own > 0])) <= 1 for own, digests in zip(calls, shapes, strict=True)]
        forward_pass = _ForwardPass(self, model, inputs, missing.tolist())
        for index, tower in enumerate(self.family.towers):
            encoder = resolve(model, tower.encoder)
            if can_trade[index]:
                forward = partial(forward_pass.encode, index, encoder, encoder.forward)
                call.enter_context(Override(encoder, "forward", forward))
            # Ahead of FSDP2's hooks, which need one order of modules on all ranks. They are set even with nothing
            # missing, because compiled code does not notice a hook that comes and goes.
            if index > 0:
                hook = partial(forward_pass.before_encoder, index)
                call.enter_context(encoder.register_forward_pre_hook(hook, prepend=True))
        decoder = resolve(model, self.family.decoder)
        call.enter_context(
            decoder.register_forward_pre_hook(forward_pass.before_decoder, prepend=True, with_kwargs=True)
        )


def _parameters_of(encoder: nn.Module, tower: Tower) -> Parameters:
    # peft's wrapper for `modules_to_save` passes its arguments on, under other names.
    return Parameters.of(getattr(encoder, "original_module", encoder), tower.spec.argument_keys)


class _ForwardPass:
    """A tower's missing calls come after its real ones: just before the next tower's, or before the decoder."""

    def __init__(self, census: Census, model: Any, inputs: Mapping[str, Any], missing: list[int]) -> None:
        self._census, self._model, self._inputs, self._missing = census, model, inputs, missing
        self._is_standing_in = False
        self._loose_ends: list[Tensor] = []

    def encode(self, index: int, encoder: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runner = self._census.latest = self._census.runners[index]
        run = partial(run_stand_in, runner) if self._is_standing_in else runner.run
        output = run(encoder, forward, self._census.parameters[index], *args, **kwargs)
        features = [x for _, x in tensors_in(output)]
        if len({x.requires_grad for x in features}) > 1:
            # A stand-in's features all enter at the first layer. Were only the real ones that enter later to need
            # a gradient, the ranks' backward passes would end at different layers.
            self._loose_ends += features
        return output

    @run_eagerly
    def before_encoder(self, index: int, _encoder: nn.Module, _args: Any) -> None:
        if not self._is_standing_in:
            self._catch_up(index)

    @run_eagerly
    def before_decoder(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._catch_up(len(self._missing))
        ends = [x for x in (*self._loose_ends, *self._unused_parameters()) if x.requires_grad]
        self._loose_ends = []
        if not ends or not torch.is_grad_enabled():
            return args, kwargs
        if (embeddings := kwargs.get("inputs_embeds")) is None:
            raise TypeError(f"the family's decoder, a {type(decoder).__name__}, is not called with inputs_embeds")
        # The sum of no elements is 0 whatever the tensor holds, but it brings the tensor into the backward pass.
        zero = sum(x.flatten()[:0].sum().to(embeddings) for x in ends)
        return args, {**kwargs, "inputs_embeds": embeddings + zero}

    def _catch_up(self, towers: int) -> None:
        for index, tower in enumerate(self._census.family.towers[:towers]):
            while self._missing[index]:
                self._missing[index] -= 1
                self._stand_in(tower)

    def _stand_in(self, tower: Tower) -> None:
        """Through the model's own method, so that the projector runs too."""
        text = self._inputs.get("input_ids")
        device = (self._inputs["inputs_embeds"] if text is None else text).device
        blank = {name: x.to(device) for name, x in tower.blank.items()}
        options = {name: self._inputs[name] for name in tower.options if self._inputs.get(name) is not None}
        self._is_standing_in = True
        try:
            output = resolve(self._model, tower.features)(**blank, **options, return_dict=True)
        finally:
            self._is_standing_in = False
        # Only what the model would go on to use: FSDP2 needs the same backward pass on every rank.
        if tower.projector is not None and getattr(output, "pooler_output", None) is not None:
            output = output.pooler_output
        self._loose_ends += [x for _, x in tensors_in(output)]

    def _unused_parameters(self) -> list[Tensor]:
        """Less those that FSDP2 has sharded: it does not wait for them."""
        modules = (resolve(self._model, path) for tower in self._census.family.towers for path in tower.unused)
        return [p for module in modules for p in module.parameters() if not is_dtensor(p)]
