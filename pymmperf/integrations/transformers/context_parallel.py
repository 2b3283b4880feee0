"""Running the decoder's layers on this rank's shard of the tokens.

The sequence is split as late as possible, at the first layer. The stock code has by then merged the images and made the
positions, the rotary tables and the masks, all for the whole sequence.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf._utils.versions import (
    has_activated_lora,
    hook_before_checkpointing,
    records_layers_from_outside,
    transformers_release,
)
from pymmperf.balance.encoder.arguments import innermost_module
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.metadata import Metadata
from pymmperf.integrations.transformers import attention
from pymmperf.integrations.transformers.batch import CACHES, text_name
from pymmperf.integrations.transformers.family import ModelFamily, resolve

SAME_BATCH_HINT = "; give all ranks of cp_group the same whole batch, and the patch shards it"
_COMPARED = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "cu_seq_lens_q")


def check_model(model: Any, family: ModelFamily, inputs: Mapping[str, Any]) -> None:
    if has_activated_lora(model):
        raise ValueError("context parallelism cannot run activated LoRA, which counts tokens in the whole row")
    decoder = innermost_module(resolve(model, family.decoder))
    wanted = inputs.get("output_hidden_states", getattr(model.config, "output_hidden_states", False))
    if wanted and records_layers_from_outside(model, decoder):
        raise ValueError(f"context parallelism cannot return this model's hidden_states in {transformers_release()}")


def describe_sequence(metadata: Metadata, inputs: Mapping[str, Any], host: Mapping[str, Tensor], fuses: bool) -> None:
    """Set what the ranks of one sequence must have in common."""
    if any(inputs.get(name) is not None for name in CACHES):
        raise ValueError("context parallelism cannot continue from a cache; call the model in evaluation mode")
    if inputs.get("output_attentions"):
        raise ValueError("context parallelism cannot return attention weights: each rank has only some of the heads")
    mask, given = inputs.get("attention_mask"), sorted(name for name, value in inputs.items() if value is not None)
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1] != 1:
        raise ValueError(f"context parallelism needs one attention_mask for all heads, got shape {list(mask.shape)}")
    metadata.same = {"the list of arguments": given, "fuse_loss": fuses}
    metadata.same_data = {"shape of the text": inputs[text_name(inputs)].shape}
    metadata.same_data |= {name: host[name].long().numpy() for name in _COMPARED if name in host}


class ShardedDecoder:
    """The decoder's plan under context parallelism. Unless it `gathers`, the last hidden state stays sharded."""

    def __init__(self, family: ModelFamily, inputs: Mapping[str, Any], group: dist.ProcessGroup, gathers: bool) -> None:
        self._family, self._gathers = family, gathers
        # Equal shards leave no rank without tokens, which the stock layers would refuse.
        self.sharding = SequenceSharding(inputs[text_name(inputs)].shape[1], group, pad_multiple=group.size())
        self._attention = attention.AttentionSharding(self.sharding)

    def run(self, decoder: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        splits: list[tuple[Any, Any]] = []
        with ExitStack() as stack:
            for index, layer in enumerate(decoder.layers):
                hook = partial(self._before_layer, index == 0, splits)
                stack.enter_context(hook_before_checkpointing(layer, hook))
            output = forward(*args, **kwargs | self._shard_marked_rows(kwargs))
        return self._gather(decoder, output, splits)

    def join_after_error(self, error: Exception) -> bool:
        return False  # The other ranks wait in attention, whose shapes this rank does not know.

    @run_eagerly
    def _shard_marked_rows(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        sharded: dict[str, Any] = {}
        for name, mask_name in self._family.marked_rows.items():
            if kwargs.get(name) is None:
                continue
            mask = kwargs[mask_name]
            rows = self.sharding.split(
                torch.where(mask, mask.flatten().cumsum(0, dtype=torch.int32).view_as(mask) - 1, -1), fill=-1
            )
            sharded[mask_name] = rows >= 0
            own = rows[sharded[mask_name]]
            sharded[name] = [x.index_select(0, own.to(x.device)) for x in kwargs[name]]
        return sharded

    @run_eagerly
    def _before_layer(
        self, is_first: bool, splits: list[Any], layer: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        # In 4.57, Gemma 3 passes a global and a local pair of tables.
        given = {name: x for name, x in kwargs.items() if name.startswith("position_embeddings") and x is not None}
        if not args or not given:
            raise TypeError(
                f"context parallelism needs {type(layer).__name__} to be called with the hidden states first "
                "and with the keyword position_embeddings"
            )
        replaced: dict[str, Any] = {name: None for name in CACHES if name in kwargs}
        with profiled("context_parallel.split"):
            if is_first:
                splits.append((args[0], self.sharding.split(args[0])))
                args = splits[-1][1], *args[1:]
            for name, whole in given.items():  # Layers share their rotary tables, so each is split once.
                if (own := next((shards for each, shards in splits if each is whole), None)) is None:
                    splits.append((whole, own := tuple(self.sharding.split(table, dim=-2) for table in whole)))
                replaced[name] = own
        return args, kwargs | replaced | {attention.KEYWORD: self._attention}

    @run_eagerly
    def _gather(self, decoder: nn.Module, output: Any, splits: list[Any]) -> Any:
        if not self._attention.was_used:
            raise RuntimeError(f"{type(decoder).__name__} does not pass its keywords on to the attention interface")
        fields = {name: value for name, value in output.items() if name not in CACHES}
        with profiled("context_parallel.gather"):
            if self._gathers:
                fields["last_hidden_state"] = self.sharding.gather(fields["last_hidden_state"])
            if "hidden_states" in fields:
                # Older decoders note the first layer's input before it is split.
                states = (splits[0][1] if x is splits[0][0] else x for x in fields["hidden_states"])
                fields["hidden_states"] = tuple(None if x is None else self.sharding.gather(x) for x in states)
        return type(output)(**fields)
