"""Running the stock decoder on the tokens that `balance_tokens` gives this rank, as one packed row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pymmperf._utils.eager import is_recomputing, profiled, run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf.balance.encoder.arguments import innermost_module, positional_names
from pymmperf.balance.encoder.fsdp import has_own_collectives
from pymmperf.balance.tokens.attention import DocumentAttention, Kernel
from pymmperf.balance.tokens.head import HeadPlan
from pymmperf.balance.tokens.layout import TokenLayout
from pymmperf.integrations.transformers import attention
from pymmperf.integrations.transformers.batch import CACHES
from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.integrations.transformers.padding import Tokens
from pymmperf.integrations.transformers.two_way import read_reach

if TYPE_CHECKING:
    from pymmperf.integrations.transformers.tokens import TokenBalancer

# These describe the owner's batch, and not the packed row.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_LAYOUT_KEYWORDS = ("input_ids", "cache_position", "logits_to_keep", *_BOUNDS, *CACHES)


class CallFormat(NamedTuple):
    """What has to be equal on all ranks for them to trade tokens."""

    kernel: Kernel
    dtype: torch.dtype
    autocast: torch.dtype | None
    outputs: tuple[str, ...]


def sliding_window_of(module: Any) -> int | None:
    return vars(module).get("sliding_window", getattr(module.config, "sliding_window", None))


class PackedDecoder:
    """The decoder's plan for one call. It reaches attention in a keyword, so checkpointed layers find it again.

    Args:
        head: the plan for the fused loss, if the ranks share that too.
        needs_gradient, trains_embeddings, has_media, has_blind_tokens: whether these hold on any rank, since all send
            the same tensors.
    """

    def __init__(
        self,
        balancer: "TokenBalancer",
        decoder: Any,
        family: ModelFamily,
        call_format: CallFormat,
        tokens: Tokens,
        layout: TokenLayout,
        *,
        head: HeadPlan | None,
        needs_gradient: bool,
        trains_embeddings: bool,
        has_media: bool,
        has_blind_tokens: bool,
    ) -> None:
        self._balancer, self._decoder, self._family, self._format = balancer, decoder, family, call_format
        self._tokens, self._layout, self.head, self.prefixes = tokens, layout, head, layout.prefixes
        self._needs_gradient, self._has_blind_tokens = needs_gradient, has_blind_tokens
        self._marked_rows = family.marked_rows if has_media else {}
        self.attention = DocumentAttention(layout, call_format.kernel)
        self._is_blind: Tensor | None = None
        self._reach: Tensor | None = None
        self._trains_embeddings, self._has_attended = trains_embeddings, False
        self._windows: list[int | None] = []
        self.watches_padding = True
        """Whether anything but the fused loss may read the last hidden state."""

    def run(self, decoder: Any, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._note_autocast(decoder)
        # Ranks that share the head must agree on whether hidden states need gradients, which packing ensures.
        if self._layout.is_stock and (self.head is None or not self._needs_gradient):
            return forward(*args, **kwargs)
        return self._combine(forward(**self._dispatch(decoder, args, kwargs)))

    @run_eagerly
    def _note_autocast(self, decoder: Any) -> None:
        """accelerate may turn autocast on inside the model's `forward`, after the call has been planned."""
        kind = next(decoder.parameters()).device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._balancer.seen_autocast[self._format] = dtype

    @run_eagerly
    def record(self) -> None:
        """Add the call to the reports, once its forward pass has ended."""
        if is_recomputing():
            return
        report = self._layout.report()
        if self.head is not None:
            moved = report.bytes_moved + self.head.exchange.bytes_moved
            report = replace(report, bytes_moved=moved, labels_moved=self.head.labels_moved)
        self._balancer.record(report)

    @run_eagerly
    def _dispatch(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        kwargs = dict(zip(positional_names(type(decoder).forward)[1:], args, strict=False)) | kwargs
        if (hidden := kwargs.get("inputs_embeds")) is None:
            hidden = decoder.get_input_embeddings()(kwargs["input_ids"])
        if hidden.shape[:2] != self._tokens.is_blind.shape:
            raise RuntimeError(
                f"balance_tokens planned for the batch's {list(self._tokens.is_blind.shape)} tokens, "
                f"but the decoder got {list(hidden.shape[:2])}"
            )
        with profiled("tokens.dispatch"):
            values = [hidden]
            for name, mask_name in self._marked_rows.items():
                values += self._spread(kwargs.get(name), kwargs.get(mask_name), hidden)
            if self._needs_gradient and torch.is_grad_enabled():  # Every rank has to join the backward exchange.
                values = [x if x.requires_grad else x.detach().requires_grad_() for x in values]
            else:  # No encoder trains, but a hook may have made the rows of some ranks require gradients.
                values[1:] = [x.detach() for x in values[1:]]
                if self._trains_embeddings and torch.is_grad_enabled() and not hidden.requires_grad:
                    values[0] = hidden.detach().requires_grad_()
            values += [kwargs[name] for name in self._family.token_inputs]
            hidden, *rows, positions = self._send(values, kwargs.get("position_ids"), kwargs.get("attention_mask"))

        packed = {name: x for name, x in kwargs.items() if name not in _LAYOUT_KEYWORDS}
        packed |= {name: rows.pop() for name in reversed(list(self._family.token_inputs))}
        count = self._family.marked_layers
        for index, (name, mask_name) in enumerate(self._marked_rows.items()):
            packed[name] = [x.squeeze(0) for x in rows[index * count : (index + 1) * count]]
            packed[mask_name] = hidden.new_ones(hidden.shape[:2], dtype=torch.bool)
        return packed | {
            "inputs_embeds": hidden.clone(),  # For a view, a compiled first layer would need graphs of its own.
            "position_ids": positions.movedim(2, 0) if self._family.position_axes > 1 else positions[..., 0],
            # transformers passes on any 4-D mask as it is, so it builds no dense one. Attention ignores this.
            "attention_mask": hidden.new_zeros(1, 1, 1, 1),
            "use_cache": False,
            "return_dict": True,
            attention.KEYWORD: self,
        }

    def _spread(self, given: list[Tensor] | None, mask: Any, hidden: Tensor) -> list[Tensor]:
        """Give every token a row, so that no rank has to know which of another's tokens are marked."""
        zeros = hidden.new_zeros(()).expand_as(hidden)
        if given is None:
            return [zeros] * self._family.marked_layers
        if len(given) != self._family.marked_layers:
            raise RuntimeError(
                f"the family has marked_layers={self._family.marked_layers}, but got {len(given)} tensors"
            )
        return [zeros.masked_scatter(mask[..., None].to(hidden.device), x.to(hidden)) for x in given]

    def _send(self, values: list[Tensor], positions: Tensor | None, masks: Any) -> list[Tensor]:
        """Return the packed values, and then the positions as [1, packed, axes]."""
        (rows, tokens), axes, device = self._tokens.is_blind.shape, self._family.position_axes, values[0].device
        positions = torch.arange(tokens, device=device)[None] if positions is None else positions
        positions = (positions[-axes:] if positions.dim() == 3 else positions).expand(axes, rows, tokens)
        # M-RoPE's positions are fractions for some videos. The rotary embedding reads them as fp32.
        tensors = [*values, positions.movedim(0, 2).to(device, torch.float32 if axes > 1 else torch.int64)]
        relative = len(values) if self._family.relative_positions else None
        if self._has_blind_tokens:
            tensors.append(torch.from_numpy(self._tokens.is_blind).to(device, non_blocking=True))
        if self._layout.longest_block:
            tensors.append(read_reach(masks, self._tokens.blocks, (rows, tokens), device))
        packed = self._layout.dispatch(tensors, relative)
        self._reach = packed.pop()[0] if self._layout.longest_block else None
        self._is_blind = packed.pop()[:, None, :, None] if self._has_blind_tokens else None
        return packed

    @run_eagerly
    def attend(
        self, stock: attention.Stock, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any
    ) -> Tensor:
        self._has_attended = True
        options.pop("position_ids", None)  # FlashAttention would look for documents in them.
        if self._is_blind is not None:  # Such a token is its own only key, so this makes its output zero.
            value = value.masked_fill(self._is_blind, 0)
        with profiled("tokens.attention"):
            window = self._window(options.get("sliding_window"), query.device)
            self._windows.append(window)
            reach = None if self._reach is None else self._reach[:, int(window is not None)]
            return self.attention(partial(stock, **options), query, key, value, window, reach)

    def _window(self, window: int | None, device: torch.device) -> int | None:
        """transformers' FlashAttention for NPUs ignores windows, and so it needs all the earlier keys."""
        return None if self._format.kernel == "flash" and device.type == "npu" else window

    @run_eagerly
    def _combine(self, output: Any) -> Any:
        if not self._has_attended:
            raise RuntimeError(
                f"{type(self._decoder).__name__} does not pass its keywords on to the attention interface"
            )
        # Hidden states are [1, packed, H], and a router's logits are [packed, experts].
        fields = {name: value for name, value in output.items() if name not in CACHES}
        listed = (x for value in fields.values() for x in (value if isinstance(value, tuple) else [value]))
        packed = {id(x): x for x in listed if x is not None}
        rows = [x.flatten(0, -2) for x in packed.values()]
        self._balancer.result_metas[self._format] = [(x.shape[1:], x.dtype) for x in rows]
        if not is_recomputing():
            self._balancer.seen_windows = list(self._windows)
        is_watched = (self.watches_padding or len(fields) > 1) and not self._tokens.documents.is_real.all()
        with profiled("tokens.combine"):  # A square that reads padding would have no gradient at zeros.
            results = self._layout.combine(rows, fill=float(is_watched))
        if is_watched and not is_recomputing():
            is_dropped = torch.from_numpy(~self._tokens.documents.is_real).to(results[0].device, non_blocking=True)
            for x in filter(lambda x: x.requires_grad, results):
                x.register_hook(partial(_note_padding_gradient, self._balancer, is_dropped))
        own = {key: x if packed[key].dim() == 3 else x.flatten(0, 1) for key, x in zip(packed, results, strict=True)}
        for name, value in fields.items():
            fields[name] = tuple(own.get(id(x)) for x in value) if isinstance(value, tuple) else own[id(value)]
        result = type(output)()
        for name, value in fields.items():  # Older releases add keys that are no fields of the class.
            result[name] = value
        return result

    @torch.no_grad()
    def join_after_error(self, error: Exception) -> bool:
        """Send NaN in the exchanges that are left, so that no rank mistakes this one's tokens for results."""
        config, layout, (_, dtype, autocast, outputs) = self._decoder.config, self._layout, self._format
        device, width = self._decoder.get_input_embeddings().weight.device, config.hidden_size
        autocast = self._balancer.seen_autocast.get(self._format, autocast)

        def nans(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)

        if layout.tokens_moved and layout.exchange.started < 2:
            metas = self._balancer.result_metas.get(self._format)
            if metas is None and set(outputs) != {"False"}:
                return False  # Only a call that has succeeded shows what the other ranks will send.
            if layout.exchange.started == 0:
                count = 1 + len(self._marked_rows) * self._family.marked_layers
                shapes = [*[(width,)] * count, *self._family.token_inputs.values()]
                self._send([nans(*self._tokens.is_blind.shape, *shape) for shape in shapes], None, None)
            modules = attention.attention_modules(self._decoder)
            windows = self._balancer.seen_windows or [self._window(sliding_window_of(x), device) for x in modules]
            for module, window in (
                list(zip(modules, windows, strict=True))[self.attention.exchanges :] if layout.needs_keys else ()
            ):
                keys = layout.key_exchange(window)
                heads = config.num_attention_heads // module.num_key_value_groups
                key = nans(layout.tokens, heads, module.head_dim, dtype=autocast or dtype)
                keys.plan.dispatch([key, key], [keys.lengths] * 2)
            results = [nans(layout.tokens, *shape, dtype=own) for shape, own in metas or [((width,), dtype)]]
            layout.exchange.combine(results, [layout.lengths] * len(results))
        if self.head is not None:
            self.head.join_after_error(nans(0, width, dtype=autocast or dtype))
        return True


def _note_padding_gradient(balancer: "TokenBalancer", is_dropped: Tensor, gradient: Tensor) -> None:
    """The next call reads the flag, so the backward pass needs no host sync. NaN from an overflow does not count."""
    found = ((gradient.abs() > 0).any(-1) & is_dropped).any()
    balancer.padding_gradient = found if balancer.padding_gradient is None else balancer.padding_gradient | found


def route_recurrent_modules(decoder: Any, family: ModelFamily) -> list[Override]:
    overrides = []
    for layer in map(innermost_module, decoder.layers):
        for module in (getattr(layer, name, None) for name in family.recurrent_modules):
            if module is not None:
                route = _RecurrentRoute(module)
                overrides.append(Override(module, "forward", partial(route.run_module, module.forward)))
                overrides.append(Override(layer, "forward", partial(route.run_layer, layer.forward)))
    return overrides


class _RecurrentRoute:
    """Runs a module that carries a state from token to token on each document of a packed row."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._plan: PackedDecoder | None = None

    def run_layer(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The layers of older releases do not pass their keywords on to the module."""
        with Override(self, "_plan", kwargs.get(attention.KEYWORD)):
            return stock(*args, **kwargs)

    def run_module(self, stock: Callable[..., Tensor], /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (plan := kwargs.pop(attention.KEYWORD, self._plan)) is None:
            return stock(hidden_states, *args, **kwargs)
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = None
        # A part that gathers its own weights has to run equally often on all ranks.
        at_once = any(map(has_own_collectives, self._module.children()))
        return plan.attention.by_document(lambda rows: stock(rows, *args, **kwargs), hidden_states, at_once)
