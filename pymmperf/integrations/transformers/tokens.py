"""`balance_tokens`: what a rank tells the others of its batch, and the plan that they all derive from that."""

import math
import socket
import zlib
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.versions import aligns_causal_masks_top_left, attention_name, has_tensor_parallel_mark
from pymmperf.balance.encoder.arguments import innermost_module
from pymmperf.balance.tokens.attention import Kernel
from pymmperf.balance.tokens.head import HeadPlan
from pymmperf.balance.tokens.layout import DecoderCost, RankBatch, TokenLayout
from pymmperf.balance.tokens.prefixes import Prefixes
from pymmperf.balance.tokens.report import TokenReport, TokenReports
from pymmperf.integrations.transformers.attention import attention_modules
from pymmperf.integrations.transformers.batch import CACHES, keeps_all_logits, text_name
from pymmperf.integrations.transformers.family import ModelFamily, resolve
from pymmperf.integrations.transformers.packed_decoder import CallFormat, PackedDecoder, sliding_window_of
from pymmperf.integrations.transformers.padding import NeedsStockDecoder, Tokens, find_tokens, next_token_labels
from pymmperf.integrations.transformers.two_way import two_way_tokens
from pymmperf.ops.checks import IntArray

if TYPE_CHECKING:
    from pymmperf.integrations.transformers.sharing import CallSharing

WORK_PER_BYTE = {"cpu": 16, "accelerator": 1000}
"""Roughly the multiply-adds that a device does while it sends one byte."""


def kernel_of(config: Any) -> Kernel | None:
    name = attention_name(config) or "eager"
    if "flash" in name and "paged" not in name:
        return "flash"
    return "sdpa" if name == "sdpa" else "eager" if name == "eager" else None


def why_not_balanced(model: Any, family: ModelFamily) -> str | None:
    if not family.balance_tokens:
        return "no family says how its decoder mixes tokens"
    decoder = resolve(model, family.decoder)
    if kernel_of(decoder.config) is None:
        return f"the attention is {attention_name(decoder.config)}, and not SDPA, eager or FlashAttention"
    if not all(getattr(each, "is_causal", True) for each in (decoder.config, *attention_modules(decoder))):
        return "the decoder's attention is not causal"
    return None


def why_not_cut(model: Any, family: ModelFamily) -> str | None:
    if family.recurrent_modules:
        return f"{' and '.join(family.recurrent_modules)} mixes tokens outside attention"
    if kernel_of(resolve(model, family.decoder).config) == "flash" and aligns_causal_masks_top_left():
        return "NPU_FA2_SPARSE_MODE=2 aligns causal masks with the first key"
    return None


class Description(NamedTuple):
    """One rank's part of the call's all-gather."""

    format: CallFormat | str
    """Or why this batch needs the stock decoder."""
    sizes: IntArray
    """Whether media and embeddings need gradients, there are media, and padding is run; the labels; a `RankBatch`."""
    tokens: Tokens | None = None
    prefixes: Prefixes | None = None


class TokenBalancer(TokenReports):
    """Lasts as long as the patch."""

    def __init__(self, model: Any, family: ModelFamily) -> None:
        decoder = resolve(model, family.decoder)
        self._windows = [sliding_window_of(each) for each in attention_modules(decoder)]
        self._media = [each.data for tower in family.towers for each in tower.modalities] + ["mm_encoder_outputs"]
        self.padding_gradient: Tensor | None = None
        """The backward pass sets this on the device if the loss has read outputs at padding that was dropped."""
        self._keeps_padding = False
        self.result_metas: dict[CallFormat, list[tuple[tuple[int, ...], torch.dtype]]] = {}
        self.seen_windows: list[int | None] | None = None
        self.seen_autocast: dict[CallFormat, torch.dtype | None] = {}
        """These three are from earlier calls. They show a rank that has raised what the others will send."""

    def describe(
        self,
        model: Any,
        family: ModelFamily,
        inputs: Mapping[str, Any],
        host: Mapping[str, Tensor],
        fuses: bool,
        sharing: "CallSharing | None" = None,
    ) -> Description:
        """Raise for a bad batch. One that is merely unsuitable makes all ranks run the stock decoder."""
        decoder, text, batch = resolve(model, family.decoder), inputs[text_name(inputs)], {**inputs, **host}
        _check_positions(inputs.get("position_ids"), text.shape[:2], family.position_axes)
        try:
            call_format = _format_of(model, family, inputs)
            tokens = self._find_tokens(model, family, batch, call_format.kernel)
        except NeedsStockDecoder as reason:
            return Description(str(reason), np.zeros(0, dtype=np.int64))
        head, labels = model.get_output_embeddings(), next_token_labels(batch)
        shares_head = fuses and keeps_all_logits(inputs) and not has_tensor_parallel_mark(head)
        count = (labels != inputs.get("ignore_index", -100)).sum() if shares_head and labels is not None else -1
        media = [inputs[name] for name in self._media if inputs.get(name) is not None]
        needs_gradient = any(getattr(x, "requires_grad", True) for x in (text, *media))
        may_have_media = bool(media) or not family.towers  # An encoder that no family describes may still run.
        needs_gradient = needs_gradient or (may_have_media and _trains_outside(model, (decoder, head)))
        trains_embeddings = any(each.requires_grad for each in decoder.get_input_embeddings().parameters())
        own = RankBatch.of(tokens.documents, zlib.crc32(socket.gethostname().encode()), tokens.blocks)
        cost = partial(self.cost, model, family, call_format, text.is_cpu)
        prefixes = None if sharing is None else sharing.find_prefixes(tokens, own, call_format.kernel, cost)
        if prefixes is not None:
            own = own.sharing(prefixes)
        flags = [needs_gradient, trains_embeddings, bool(media), bool(tokens.is_blind.any()), int(count)]
        return Description(call_format, np.append(flags, own.as_sizes()), tokens, prefixes)

    def _find_tokens(self, model: Any, family: ModelFamily, batch: dict[str, Any], kernel: Kernel) -> Tokens:
        decoder, positions = resolve(model, family.decoder), batch.get("position_ids")
        last_position = batch[text_name(batch)].shape[1] if positions is None else int(positions.max())
        if last_position >= _fixed_rope_length(decoder.config):
            raise NeedsStockDecoder("the rotary frequencies depend on the length of the batch")
        if positions is not None and positions.dim() < 3 and family.hides_text_positions:
            batch = batch | {"position_ids": None}
        reads_time = versions.takes_time_for_text_positions(innermost_module(decoder))
        if reads_time and positions is not None and positions.dim() == 3:
            batch = batch | {"position_ids": positions[0]}
        window, is_recurrent = min(filter(None, self._windows), default=None), bool(family.recurrent_modules)
        is_two_way = two_way_tokens(family, batch, batch[text_name(batch)].shape[:2])
        find = partial(find_tokens, batch, kernel, window=window, is_recurrent=is_recurrent, is_two_way=is_two_way)
        has_unseen_positions = reads_time and positions is None and any(batch.get(x) is not None for x in self._media)
        ignores_cache = family.makes_masks or (positions is None and not has_unseen_positions)
        choices = {False} if ignores_cache else _cache_choices(model, decoder, batch.get("use_cache"))
        if has_unseen_positions and False in choices and kernel != "flash" and batch.get("attention_mask") is None:
            raise NeedsStockDecoder("this release takes an image's tokens for documents; pass an attention_mask")
        tokens, *others = (find(has_cache=each) for each in choices)
        if others and not np.array_equal(tokens.documents.bounds, others[0].documents.bounds):
            raise NeedsStockDecoder("a cache may hide the packed documents from attention; pass use_cache=False")
        found, self.padding_gradient = self.padding_gradient, None
        self._keeps_padding = self._keeps_padding or bool(found)
        if self._keeps_padding and not tokens.documents.is_real.all():
            raise NeedsStockDecoder(
                "the loss reads outputs at padding. Those were made up in the step before, whose gradients were "
                "therefore not the stock ones"
            )
        return tokens

    def plan(
        self,
        model: Any,
        family: ModelFamily,
        inputs: Mapping[str, Any],
        own: Description,
        formats: list[CallFormat | str],
        sizes: list[IntArray],
        group: dist.ProcessGroup,
    ) -> PackedDecoder | str:
        """From the ranks' distinct formats and all their sizes. Return the plan, or why there is none."""
        if len(formats) > 1 or own.tokens is None or isinstance(own.format, str):
            self.record(TokenReport(calls=1, stock_calls=1))
            reasons = (each for each in formats if isinstance(each, str))
            return next(reasons, "the dtype or the outputs that are asked for differ from another rank's")
        needs_gradient, trains_embeddings, has_media, is_blind, labels = np.stack([row[:5] for row in sizes]).T
        cost = self.cost(model, family, own.format, inputs[text_name(inputs)].is_cpu)
        layout = TokenLayout(
            [RankBatch.from_sizes(row[5:]) for row in sizes], own.tokens.documents.is_real, cost, group, own.prefixes
        )
        shares_head = labels.min() >= 0 and HeadPlan.pays(labels, model.get_output_embeddings().weight.requires_grad)
        return PackedDecoder(
            self,
            resolve(model, family.decoder),
            family,
            own.format,
            own.tokens,
            layout,
            head=HeadPlan(labels, group) if shares_head else None,
            needs_gradient=bool(needs_gradient.any()),
            trains_embeddings=bool(trains_embeddings.any()),
            has_media=bool(has_media.any()),
            has_blind_tokens=bool(is_blind.any()),
        )

    def cost(self, model: Any, family: ModelFamily, call_format: CallFormat, is_cpu: bool) -> DecoderCost:
        """Count a forward pass in multiply-adds over `head_dim`, so that the sum of the largest jobs fits int64."""
        decoder = resolve(model, family.decoder)
        config, first = decoder.config, attention_modules(decoder)[0]  # Gemma 4's heads differ from layer to layer.
        width, heads = config.hidden_size, config.num_attention_heads
        head_dim = getattr(first, "head_dim", None) or width // heads
        key_width = 2 * head_dim * heads // first.num_key_value_groups
        experts = getattr(config, "num_experts_per_tok", 0) * (getattr(config, "moe_intermediate_size", None) or 0)
        moved = (2 + len(family.marked_rows) * family.marked_layers) * width
        moved += sum(map(math.prod, family.token_inputs.values()))
        layer = width * (2 * heads * head_dim + key_width + 3 * (experts or config.intermediate_size))
        per_value = (
            WORK_PER_BYTE["cpu" if is_cpu else "accelerator"] * (call_format.autocast or call_format.dtype).itemsize
        )
        # The planner knows one window. Where layers differ, the full ones are what makes long documents expensive.
        full = self._windows.count(None)
        return DecoderCost(
            linear=config.num_hidden_layers * layer // head_dim,
            quadratic=(full or len(self._windows)) * 2 * heads * (2 if call_format.kernel == "eager" else 1),
            move_cost=moved * per_value // head_dim,
            key_cost=len(self._windows) * key_width * per_value // head_dim,
            window=None if full else max(filter(None, self._windows)),
            can_cut=why_not_cut(model, family) is None,
        )


def _format_of(model: Any, family: ModelFamily, inputs: Mapping[str, Any]) -> CallFormat:
    decoder, text = resolve(model, family.decoder), inputs[text_name(inputs)]

    def option(name: str) -> Any:
        return getattr(decoder.config, name, None) if inputs.get(name) is None else inputs[name]

    if (kernel := kernel_of(decoder.config)) is None or option("is_causal") is False:
        raise NeedsStockDecoder(why_not_balanced(model, family) or "is_causal is False")
    if any(inputs.get(name) is not None for name in CACHES):
        raise NeedsStockDecoder("the decoder continues from a cache")
    if option("output_attentions") or inputs.get("return_shared_kv_states"):
        raise NeedsStockDecoder("attention weights or keys are asked for")
    if given := [name for name in family.token_inputs if inputs.get(name) is not None]:
        raise NeedsStockDecoder(f"the batch brings its own {given[0]}")
    if versions.has_adapters_by_place(decoder):
        raise NeedsStockDecoder("peft's adapters act by row or by position")
    if option("output_hidden_states") and versions.records_layers_from_outside(model, innermost_module(decoder)):
        raise NeedsStockDecoder("hidden_states are asked for, which this release reads off the layers")
    return CallFormat(
        kernel,
        text.dtype if text.is_floating_point() else decoder.get_input_embeddings().weight.dtype,
        torch.get_autocast_dtype(text.device.type) if torch.is_autocast_enabled(text.device.type) else None,
        tuple(repr(option(name) or False) for name in ("output_hidden_states", "output_router_logits")),
    )


def _cache_choices(model: Any, decoder: Any, given: bool | None) -> set[bool]:
    """Whether the stock decoder gets a cache. Both answers are returned where models differ in how they decide."""
    if versions.makes_no_cache_in_training(innermost_module(decoder)):
        return {False}
    if getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled():
        wanted = getattr(model.config, "use_cache", False) if given is None else given
        return {False, bool(wanted) and model.base_model is not decoder}
    inner = getattr(decoder.config, "use_cache", False)
    return {bool(inner), bool(getattr(model.config, "use_cache", inner))} if given is None else {bool(given)}


def _check_positions(positions: Any, shape: torch.Size, axes: int) -> None:
    if positions is None:
        return
    found = list(positions.shape) if isinstance(positions, Tensor) else []
    leading = ([], [axes], [axes + 1]) if axes > 1 else ([],)
    if found[:-2] not in leading or found[-2:] not in (list(shape), [1, shape[1]]):
        raise ValueError(f"position_ids must end in the text's shape {list(shape)}, got {found or type(positions)}")


def _fixed_rope_length(config: Any) -> float:
    """Dynamic and long RoPE change their frequencies when the largest position of a call reaches this."""
    given = versions.rope_parameters(config)
    limits = [float("inf")]
    for each in (given, *(value for value in given.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif "dynamic" in each.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits)


def _trains_outside(module: nn.Module, skipped: tuple[nn.Module, ...]) -> bool:
    if module in skipped:
        return False
    is_trained = any(each.requires_grad for each in module.parameters(recurse=False))
    return is_trained or any(_trains_outside(child, skipped) for child in module.children())
