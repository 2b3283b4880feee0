"""`share_prefixes`: which items and tokens of one rank's batch are certain to give equal results."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf._utils.eager import is_recomputing, run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf._utils.tree import tensors_in
from pymmperf._utils.versions import aligns_causal_masks_top_left
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.duplicates import encode_once, first_copies
from pymmperf.balance.rows import read_sizes
from pymmperf.balance.tokens.attention import Kernel
from pymmperf.balance.tokens.layout import DecoderCost, RankBatch
from pymmperf.balance.tokens.prefixes import Prefixes, find_prefixes
from pymmperf.balance.tokens.report import SharingReport, SharingReports
from pymmperf.context_parallel.documents import DOCUMENT_FIELDS
from pymmperf.integrations.transformers.batch import CACHES, present_modalities, text_name
from pymmperf.integrations.transformers.encoders import encoder_parameters
from pymmperf.integrations.transformers.family import Modality, ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.padding import Tokens
from pymmperf.integrations.transformers.registry import find_model
from pymmperf.integrations.transformers.releases import without_unsupported
from pymmperf.integrations.transformers.tokens import TokenBalancer, why_not_balanced
from pymmperf.integrations.transformers.two_way import runs_of
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of

# A branch takes an attention call of its own, which a chat template's few tokens would not repay.
_MIN_TOKENS, _MIN_SHARE = 8, 1 / 8
_UNDERSTOOD = {"input_ids", "inputs_embeds", "labels", "shift_labels", "logits_to_keep", "seq_idx", *DOCUMENT_FIELDS}
# transformers' own arguments, which may have as many entries as there are rows, but do not act on a row's text.
_NOT_BY_ROW = {
    *("second_per_grid_ts", "video_second_per_grid", "pixel_attention_mask", "image_sizes", "batch_num_images"),
    *("audio_feature_lengths", "rope_deltas", "cache_position", "cu_seq_lens_k"),
}
_RANDOM_SETTING = re.compile("dropout|drop_prob|drop_path|layerdrop|jitter|noise")
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class PrefixSharing(SharingReports):
    """Lasts as long as the patch."""

    def __init__(self, model: Any, family: ModelFamily) -> None:
        self.why_not_tokens = why_not_balanced(model, family)
        self.tokens = TokenBalancer(model, family) if self.why_not_tokens is None else None
        """For the calls that a rank plans alone."""
        self._towers: Sequence[Tower] | None = family.towers
        self.parameters = [encoder_parameters(model, tower) for tower in family.towers]

    def __getstate__(self) -> dict[str, Any]:
        """Towers hold functions that cannot be pickled, so a copy looks them up again."""
        return vars(self) | {"_towers": None}

    def towers(self, model: Any) -> Sequence[Tower]:
        if self._towers is None:
            _, stock_class, family = find_model(model)
            self._towers = without_unsupported(model, stock_class, family or ModelFamily())[0].towers
        return self._towers


def is_decoding(inputs: Mapping[str, Any]) -> bool:
    """Whether a call outside training is a step of generation, which stays the stock one."""
    keeps_one = isinstance(kept := inputs.get("logits_to_keep"), int) and kept == 1
    return keeps_one or bool(inputs.get("use_cache")) or any(inputs.get(name) is not None for name in CACHES)


def may_want_cache(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether the stock model returns a cache, and nothing shows that the caller only scores the tokens."""
    is_open = inputs.get("use_cache") is None and inputs.get("labels") is None
    return is_open and any(getattr(x, "use_cache", False) for x in (model.config, model.config.get_text_config()))


class CallSharing:
    """What one call shares. Nothing here involves another rank."""

    @run_eagerly
    def __init__(self, sharing: PrefixSharing, model: Any, family: ModelFamily, inputs: dict[str, Any]) -> None:
        self._sharing, self._model, self._family, self._inputs = sharing, model, family, inputs
        self.towers = sharing.towers(model)
        self._modalities = [each for tower in self.towers for each in tower.modalities]
        known = _UNDERSTOOD | {name for each in self._modalities for name in (each.data, each.sizes)}
        shape = getattr(inputs.get(text_name(inputs)), "shape", ())[:2]
        others = {name: _as_tensor(x) for name, x in inputs.items() if name not in known and name not in CACHES}
        self.token_fields = [
            name
            for name, x in others.items()
            if isinstance(x, Tensor) and x.shape == shape and not x.is_floating_point()
        ]
        """Further arguments with an integer for each token, such as token types."""
        self._unexplained = {name: x for name, x in others.items() if name not in self.token_fields}
        self._by_row = {
            name: x
            for name, x in self._unexplained.items()
            if isinstance(x, Tensor) and x.shape[:1] == shape[:1] and name not in _NOT_BY_ROW
        }
        """Further arguments with an entry for each row, such as a task's number, which may act on all of its tokens."""
        self._item_keys: list[tuple[int, Callable[[], IntArray | None]]] = []
        self._has_unknown_places: str | None = None
        self._seeks_copies: list[list[bool]] = []
        self._items_shared = 0
        self.notes: list[str] = []
        """What is not shared, and why."""

    @property
    def changes_items(self) -> list[bool]:
        """For each tower, whether its encoder may get fewer items than the batch shows."""
        return [any(calls) for calls in self._seeks_copies]

    def compare_media(self, host: Mapping[str, Tensor]) -> None:
        self._host, extras = host, dict(self._unexplained)
        for tower in self.towers:
            present = present_modalities(tower, self._inputs, host)
            self._seeks_copies.append([self._compare(tower, modality, extras) for modality in present])

    def _compare(self, tower: Tower, modality: Modality, extras: Mapping[str, Any]) -> bool:
        """Note which placeholders get equal features, and return whether the encoder's call should look for copies."""
        data, sizes = self._inputs[modality.data], self._host.get(modality.sizes or "")
        if modality.token_id is None:
            self._has_unknown_places = f"the family gives no token_id for {modality.data}"
        parts = _split_items(tower, modality, data, sizes)
        # An argument with an entry for each item, such as a video's frame rate, counts as a part of the items.
        by_item = {name: x for name, x in extras.items() if getattr(x, "shape", ())[:1] == (len(parts),)}
        constants = {name for name, x in by_item.items() if not getattr(x, "requires_grad", False)}
        self._unexplained = {name: x for name, x in self._unexplained.items() if name not in constants}
        own_sizes = [None] * len(parts) if sizes is None else sizes.split(1)[: len(parts)]
        firsts = first_copies(
            [[part, *(x[index] for x in by_item.values())] for index, part in enumerate(parts)],
            [None if x is None else x.numpy().tobytes() for x in own_sizes],
        )
        has_copies = bool((firsts != np.arange(len(firsts))).any())
        if not has_copies and modality.item_sizes is not None:
            return False
        encoder = resolve(self._model, tower.encoder)
        if data.requires_grad and torch.is_grad_enabled():
            reason: str | None = "each needs a gradient of its own"
        elif modality.can_move is not None and not modality.can_move(data, sizes):
            reason = "their features depend on their neighbours"
        else:
            reason = why_random(encoder)
        if reason is not None:
            self.notes += [f"the equal items of {modality.data}, or what follows them, because {reason}"] * has_copies
            return False
        if has_copies and modality.token_id is not None:
            keys = partial(self._placeholder_keys, modality, parts, own_sizes, firsts)
            self._item_keys.append((modality.token_id, keys))
        return True

    def _placeholder_keys(
        self, modality: Modality, parts: Sequence[Tensor], sizes: Sequence[Any], firsts: IntArray
    ) -> IntArray | None:
        """For each placeholder, the index of the first one that gets the same features."""
        is_place = self._host["input_ids"].numpy() == modality.token_id
        if modality.count is None:
            counts = np.diff(runs_of(is_place))[:, 0]
        else:
            of_first = {index: int(modality.count(parts[index], sizes[index])) for index in set(firsts.tolist())}
            counts = np.array([of_first[index] for index in firsts.tolist()])
        encoders = [resolve(self._model, tower.encoder) for tower in self.towers]
        if len(counts) != len(firsts) or counts.sum() != is_place.sum() or (counts != counts[firsts]).any():
            reason: str | None = "the placeholders cannot be matched with the items"
        else:
            skipped = [*encoders, resolve(self._model, self._family.decoder), self._model.get_output_embeddings()]
            reason = why_random(self._model, skipped)
        if reason is not None:
            self.notes.append(f"the tokens from {modality.data} on, because {reason}")
            return None
        return np.arange(counts.sum()) + np.repeat(starts_of(counts)[firsts] - starts_of(counts), counts)

    def find_prefixes(
        self, tokens: Tokens, own: RankBatch, kernel: Kernel, cost: Callable[[], DecoderCost]
    ) -> Prefixes | None:
        if len(own.lengths) < 2:
            return None
        if (text := self._inputs[text_name(self._inputs)]).is_floating_point():
            self.notes.append("any tokens, because equal inputs_embeds may come from different sources")
            return None
        cost = cache(cost)

        def pays(shared: int, length: int) -> bool:
            if shared < max(_MIN_TOKENS, _MIN_SHARE * length):
                return False
            # A branch then needs a mask, under which SDPA computes twice as many of its own pairs.
            is_masked = kernel == "sdpa" and not text.is_cuda
            return not is_masked or 2 * shared * cost().linear > cost().quadratic * (length - shared) ** 2

        keys = self._token_keys(np.flatnonzero(tokens.documents.is_real), own.lengths)
        can_branch = np.ones(len(keys), dtype=bool)
        for start, stop in own.blocks.tolist():
            can_branch[start + 1 : stop] = False
        prefixes = find_prefixes(keys, own.lengths, can_branch, pays)
        if prefixes is not None and (reason := self._why_not_exact(kernel)) is not None:
            self.notes.append(f"any tokens, because {reason}")
            return None
        return prefixes

    def _token_keys(self, real: IntArray, lengths: IntArray) -> IntArray:
        """[real tokens, k]: all that the decoder's input at a token depends on."""
        ids = self._host["input_ids"].numpy()
        places = np.isin(ids, [each.token_id for each in self._modalities if each.token_id is not None]).ravel()
        items = np.where(places, np.arange(ids.size), -1)  # A placeholder equals no other, unless its item does.
        for token_id, make_keys in self._item_keys:
            if (keys := make_keys()) is not None:
                own = np.flatnonzero(ids == token_id)
                items[own] = own[keys]
        if (given := self._inputs.get("position_ids")) is None:
            # Whatever the model derives follows from the tokens and items so far, and from the column.
            given = torch.arange(ids.shape[1], device="cpu")
        else:  # The host's copy has lost any fractions.
            given = given.cpu() if given.is_floating_point() else self._host["position_ids"]
        positions = given.double().expand(*given.shape[:-2], *ids.shape).reshape(-1, ids.size).numpy()[:, real]
        if self._family.relative_positions:
            positions = positions - np.repeat(positions[:, starts_of(lengths)], lengths, axis=1)
        fields = (self._host[name].numpy() for name in self.token_fields)
        columns = [x.ravel()[real] for x in (ids, items, self._row_keys(len(ids)).repeat(ids.shape[1]), *fields)]
        return np.column_stack([*columns, np.ascontiguousarray(positions.T).view(np.int64)])

    def _row_keys(self, rows: int) -> IntArray:
        """For each row, the first one whose further arguments are equal."""
        if not self._by_row:
            return np.zeros(rows, dtype=np.int64)
        firsts = first_copies(list(zip(*self._by_row.values(), strict=True)), [None] * rows)
        if firsts.any():
            self.notes.append(f"any tokens between rows that differ in {' or '.join(self._by_row)}")
        return firsts

    def _why_not_exact(self, kernel: Kernel) -> str | None:
        family = self._family
        if kernel == "flash" and aligns_causal_masks_top_left():
            return "NPU_FA2_SPARSE_MODE=2 aligns causal masks with the first key"
        if family.position_axes > 1 and not family.relative_positions and self._inputs.get("position_ids") is None:
            return "the model makes its own positions, and its family does not say that only their differences count"
        for name, value in self._unexplained.items():
            if any(x.dim() > (0 if x.is_floating_point() else 2) for _, x in tensors_in(value)):
                return f"no family says which of them {name} affects"
        return self._has_unknown_places or why_random(resolve(self._model, family.decoder))

    def enter(self, stack: ExitStack) -> None:
        """Call it after the balancing's, which then gets only the distinct items."""
        for index, (tower, calls) in enumerate(zip(self.towers, self._seeks_copies, strict=True)):
            if any(calls):
                encoder = resolve(self._model, tower.encoder)
                forward = partial(self._encode, index, iter(calls), encoder.forward)
                stack.enter_context(Override(encoder, "forward", forward))

    def _encode(
        self, index: int, calls: Iterator[bool], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not _next_call(calls):
            return forward(*args, **kwargs)
        arguments = Arguments(self._sharing.parameters[index], args, kwargs)
        output, dropped = encode_once(self.towers[index].spec, forward, arguments)
        self._count_items(dropped)
        return output

    @run_eagerly
    def _count_items(self, dropped: int) -> None:
        self._items_shared += dropped

    @run_eagerly
    def record(self, prefixes: Prefixes | None) -> bool:
        """Add the call to the reports, once its forward pass has ended. Return whether it has shared anything."""
        report = SharingReport(1, self._items_shared, 0 if prefixes is None else int(prefixes.shared.sum()))
        if not is_recomputing():
            self._sharing.record(report)
        return bool(report.items or report.tokens)


@run_eagerly
def _next_call(seeks_copies: Iterator[bool]) -> bool:
    """Dummy calls come after those of the batch, and have nothing to share."""
    return next(seeks_copies, False)


def why_random(module: nn.Module, skipped: Sequence[nn.Module] = ()) -> str | None:
    """Name a part that draws random numbers, so that equal inputs would give different results."""
    if module in skipped:
        return None
    if module.training:
        name = type(module).__name__
        if isinstance(module, _DROPOUTS) and module.p > 0:
            return f"there is a {name} with p={module.p}"
        for key, value in vars(module).items():
            if type(value) in (int, float) and value > 0 and _RANDOM_SETTING.search(key):
                return f"{name} has {key}={value}"
    return next(filter(None, (why_random(child, skipped) for child in module.children())), None)


def _as_tensor(value: Any) -> Any:
    """Processors give frame rates as lists of numbers of any kind. Strings are numbered, to be compared."""
    if not isinstance(value, (list, tuple)) or not value:
        return value
    if all(isinstance(x, str) for x in value):
        return torch.tensor([value.index(x) for x in value])
    numbers = [x.item() if isinstance(x, (Tensor, np.generic)) and x.ndim == 0 else x for x in value]
    return torch.from_numpy(np.array(numbers)) if all(isinstance(x, (int, float)) for x in numbers) else value


def _split_items(tower: Tower, modality: Modality, data: Tensor, sizes: Tensor | None) -> Sequence[Tensor]:
    """Return the data of each image, video or clip, or nothing if the family does not tell them apart."""
    if sizes is None or len(sizes) == len(data):
        return data.split(1)
    if modality.item_sizes is None:
        return ()
    rows, seen = next(iter(tower.spec.inputs.values())), read_sizes("item_sizes", modality.item_sizes(data, sizes))
    if len(seen) == len(sizes):
        counts = rows.counts(modality.data, seen).tolist()
    else:  # The encoder sees tiles or frames.
        each = (read_sizes("item_sizes", modality.item_sizes(data, size)) for size in sizes.split(1))
        counts = [int(rows.counts(modality.data, own).sum()) for own in each]
    return data.split(counts) if sum(counts) == len(data) else ()
