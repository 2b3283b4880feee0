"""VILA's sequence-parallel loss helpers."""

import sys
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.compat import _host
from pymmperf.compat._exchange import TensorsInfo, matched_tensors
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.groups import SOLO
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.distributed.ragged import ragged_all_gather
from pymmperf.loss.modes import make_targets
from pymmperf.loss.reshard import reshard_tokens
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.lengths import positions_of

_IGNORE_INDEX = -100


def _group() -> dist.ProcessGroup | None:
    if _host.settings.sp_group is not None:
        return _host.settings.sp_group
    modules = (sys.modules.get(f"llava.train.sequence_parallel{name}") for name in (".globals", ""))
    getter = next(filter(None, (getattr(module, "get_pg_manager", None) for module in modules)), None)
    if getter is None or (manager := getter()) is None:
        return None
    # With ring attention the Ulysses group has only some of the sequence's ranks.
    has_rings = manager.ulysses_pg is None or manager.ulysses_pg.size() != manager.sp_degree
    return getattr(manager, "sp_pg", manager.ulysses_pg) if has_rings else manager.ulysses_pg


def share_of_labels(shift_labels: Tensor, ignore_index: int, group: dist.ProcessGroup) -> Tensor:
    count = (shift_labels != ignore_index).sum()
    return count / all_gather_equal(count, group).sum().clamp(min=1)


def calculate_loss_weight(shift_labels: Tensor, ignore_index: int = -100) -> Tensor | float:
    """Turns this rank's mean loss into its share of the group's, for gradients that are averaged over the group."""
    group = _group()
    return 1.0 if group is None else group.size() * share_of_labels(shift_labels, ignore_index, group)


def sp_loss_rescale(shift_labels: Tensor, loss: Tensor) -> Tensor:
    """From a local mean loss, the group's mean over tokens. Its gradient suits summing over the group."""
    if (group := _group()) is None:
        return loss
    share = share_of_labels(shift_labels, _IGNORE_INDEX, group)
    own = torch.where(share > 0, loss, 0) * share  # The mean of no labels is NaN.
    return all_gather_equal(own.detach(), group).sum(0) + (own - own.detach())


def reshard_hiddne_states_and_labels(hidden_states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From shards [B, S_r, H] and unshifted [B, S_r], this rank's run of the labelled pairs, as ([k, H], [k]).

    Each rank gets N // ranks of the N pairs, and the last also the rest. Fewer pairs than ranks are repeated.
    """
    group = _group() or SOLO
    with all_gather_metadata(group) as metadata:
        check_tensor("hidden_states", hidden_states)
        check_tensor("labels", labels)
        if hidden_states.dim() != 3 or hidden_states.shape[:2] != labels.shape:
            raise ValueError(
                f"hidden_states has shape {list(hidden_states.shape)}, but labels has {list(labels.shape)}"
            )
        metadata.info = TensorsInfo.of(given := {"hidden_states": hidden_states.transpose(0, 1)})
    hidden = matched_tensors(metadata, given)["hidden_states"].transpose(0, 1)
    whole, sizes, _ = ragged_all_gather(labels, group=group, dim=1)
    targets = make_targets(whole, "token_sum", None, _IGNORE_INDEX, False)
    tokens, ranks = np.flatnonzero(targets.weights), group.size()
    if 0 < len(tokens) < ranks:
        warnings.warn(f"{len(tokens)} labels are fewer than the {ranks} ranks, so they are repeated", stacklevel=2)
        tokens = np.tile(tokens, ranks // len(tokens) + 1)
    destinations = np.minimum(np.arange(len(tokens)) // max(1, len(tokens) // ranks), ranks - 1)
    rows, assigned = reshard_tokens(hidden, tokens, SequenceSharding(sum(sizes), group, sizes=sizes), destinations)
    wanted = tokens[destinations == group.rank()]
    if not np.array_equal(assigned, wanted):
        rows = rows.index_select(0, torch.from_numpy(positions_of(wanted, assigned)).to(rows.device))
    return rows, targets.labels.take(torch.from_numpy(wanted)).to(labels)
