"""Running the decoder's layers on this rank's shard of the tokens.

The cut is made as late as possible, at the first layer. The stock code has by then merged the images and made the
positions, the rotary tables and the masks, all for the whole sequence.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.agreement import Claim
from pymmperf.integrations.transformers import attention
from pymmperf.integrations.transformers.batch import text_name
from pymmperf.integrations.transformers.family import ModelFamily, resolve

SAME_BATCH_HINT = "; give all ranks of cp_group the same whole batch, and the patch cuts it"
_CACHES = ("cache", "past_key_values")
_LAYOUT = ("attention_mask", "position_ids", "cu_seq_lens_q")


def layout_fields(inputs: Mapping[str, Any]) -> list[str]:
    """The arguments that say which token sees which, less dense masks, which are too large to compare."""
    tensors = {name: x for name in _LAYOUT if isinstance(x := inputs.get(name), Tensor)}
    return [name for name, x in tensors.items() if x.dim() < 4 and not x.is_floating_point()]


def claim_batch(inputs: Mapping[str, Any], host: Mapping[str, Tensor]) -> Claim:
    """What the ranks of one sequence must have in common."""
    if any(inputs.get(name) is not None for name in _CACHES):
        raise ValueError("context parallelism cannot continue from a cache; call the model in evaluation mode")
    if inputs.get("output_attentions"):
        raise ValueError("context parallelism cannot return attention weights: each rank has only some of the heads")
    mask, given = inputs.get("attention_mask"), sorted(name for name, value in inputs.items() if value is not None)
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1] != 1:
        raise ValueError(f"context parallelism needs one attention_mask for all heads, got shape {list(mask.shape)}")
    # The exchange needs equally many checksums from all ranks, so absent fields get one too.
    names = "input_ids", "labels", "shift_labels", *_LAYOUT
    data = {name: host[name].numpy() if name in host else () for name in names}
    return Claim({"the list of arguments": given}, {"shape of the text": inputs[text_name(inputs)].shape, **data})


class CutDecoder:
    """The hooks of one forward pass."""

    def __init__(self, family: ModelFamily, inputs: Mapping[str, Any], group: dist.ProcessGroup) -> None:
        self._family = family
        # Equal shards leave no rank without tokens, which the stock layers would refuse.
        self.sharding = SequenceSharding(inputs[text_name(inputs)].shape[1], group, pad_multiple=group.size())
        self._cut = attention.Cut(self.sharding)
        self._tables: list[tuple[Any, tuple[Tensor, ...]]] = []

    def enter(self, call: ExitStack, model: Any, *, gathers: bool) -> None:
        """Until `call` ends. Unless it `gathers`, the decoder returns the shard of its last hidden state."""
        decoder = resolve(model, self._family.decoder)
        call.enter_context(decoder.register_forward_pre_hook(self._before_decoder, with_kwargs=True))
        for index, layer in enumerate(decoder.layers):
            hook = partial(self._before_layer, index == 0)
            call.enter_context(layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        call.enter_context(decoder.register_forward_hook(partial(self._after_decoder, gathers)))

    @run_eagerly
    def _before_decoder(self, _decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        cut: dict[str, Any] = {}
        for name, mask_name in self._family.marked_rows.items():
            if kwargs.get(name) is None:
                continue
            mask = kwargs[mask_name]
            rows = self.sharding.split(torch.where(mask, mask.flatten().cumsum(0).view_as(mask) - 1, -1), fill=-1)
            cut[mask_name] = rows >= 0
            own = rows[cut[mask_name]]
            cut[name] = [x.index_select(0, own.to(x.device)) for x in kwargs[name]]
        return args, kwargs | cut

    @run_eagerly
    def _before_layer(
        self, is_first: bool, layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        if not args or kwargs.get("position_embeddings") is None:
            raise TypeError(
                f"context parallelism needs {type(layer).__name__} to be called with the hidden states first "
                "and with the keyword position_embeddings"
            )
        if is_first:
            args = self.sharding.split(args[0]), *args[1:]
        cut = {"position_embeddings": self._own_tables(kwargs["position_embeddings"]), attention.KEYWORD: self._cut}
        return args, kwargs | cut | {name: None for name in _CACHES if name in kwargs}

    def _own_tables(self, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Layers share their rotary tables, so each is cut once."""
        for whole, own in self._tables:
            if whole is tables:
                return own
        self._tables.append((tables, tuple(self.sharding.split(table, dim=-2) for table in tables)))
        return self._tables[-1][1]

    @run_eagerly
    def _after_decoder(self, gathers: bool, decoder: nn.Module, _args: Any, output: Any) -> Any:
        if not self._cut.was_used:
            raise RuntimeError(f"{type(decoder).__name__} does not pass its keywords on to the attention interface")
        fields = {name: value for name, value in output.items() if name not in _CACHES}
        if gathers:
            fields["last_hidden_state"] = self.sharding.gather(fields["last_hidden_state"])
        if "hidden_states" in fields:
            states = fields["hidden_states"]
            fields["hidden_states"] = tuple(None if x is None else self.sharding.gather(x) for x in states)
        return type(output)(**fields)
