"""Ulysses attention: trade a shard of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend.flag import requested_backend
from pymmperf.context_parallel.division import Division, with_rows
from pymmperf.context_parallel.orders import divide_heads
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.context_parallel.transfer import transfer
from pymmperf.distributed.collectives import all_to_all_flat
from pymmperf.ops.checks import check_tensor, wrap_dim


class Axis(NamedTuple):
    dim: int
    """Not negative."""
    division: Division


def all_to_all(x: Tensor, scatter: Axis, gather: Axis, group: dist.ProcessGroup) -> Tensor:
    """From whole along `scatter` and a shard along `gather`, to the reverse. Differentiable, in one collective."""
    backend = requested_backend()

    def exchange(held: Tensor, scatter: Axis, gather: Axis) -> Tensor:
        own_rows = int(scatter.division.sizes[group.rank()])
        shape = with_rows(with_rows(held.shape, scatter.dim, own_rows), gather.dim, gather.division.length)
        sent = scatter.division.block_sizes(held.shape, scatter.dim)
        received = gather.division.block_sizes(shape, gather.dim)
        blocks = all_to_all_flat(scatter.division.cut(held, scatter.dim, backend), sent, received, group)
        return gather.division.join(blocks, shape, gather.dim, 1.0, backend)

    return transfer(x, lambda held: exchange(held, scatter, gather), lambda held: exchange(held, gather, scatter))


def ulysses_attention(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sharding: SequenceSharding,
    *,
    sequence_dim: int = 2,
    head_dim: int = 1,
) -> Tensor:
    """This rank's shard of `attend(query, key, value)` over the whole sequence, from shards with all heads.

    `attend` gets the whole sequence, in order and without the sharding's padding, for some of the heads, and
    returns a tensor laid out like its query. Key and value may have fewer heads than query, and fewer than there
    are ranks; `attend` then gets grouped-query heads too, though perhaps in smaller groups. Padding rows of the
    result are 0. Gradients are not scaled. Under torch.compile, the exchanges run eagerly.

    Args:
        sequence_dim, head_dim: where the tokens and the heads are. The defaults fit [batch, heads, tokens, width].
    """
    tokens, heads, inputs = _to_heads(query, key, value, sharding, sequence_dim, head_dim)
    return _to_tokens(attend(*inputs), inputs[0].shape, tokens, heads, sharding.group)


@run_eagerly
def _to_heads(
    query: Tensor, key: Tensor, value: Tensor, sharding: SequenceSharding, sequence_dim: int, head_dim: int
) -> tuple[Axis, Axis, list[Tensor]]:
    tokens, query_heads, key_heads = _axes(query, key, value, sharding, sequence_dim, head_dim)
    pairs = (query, query_heads), (key, key_heads), (value, key_heads)
    return tokens, query_heads, [all_to_all(x, heads, tokens, sharding.group) for x, heads in pairs]


@run_eagerly
def _to_tokens(
    output: Tensor, query_shape: tuple[int, ...], tokens: Axis, heads: Axis, group: dist.ProcessGroup
) -> Tensor:
    check_tensor("the result of attend", output)
    if output.dim() != len(query_shape) or any(output.shape[dim] != query_shape[dim] for dim, _ in (tokens, heads)):
        raise ValueError(
            f"attend returned shape {list(output.shape)} for a query of shape {list(query_shape)}; "
            f"they must agree along dims {tokens.dim} and {heads.dim}"
        )
    return all_to_all(output, tokens, heads, group)


def _axes(
    query: Tensor, key: Tensor, value: Tensor, sharding: SequenceSharding, sequence_dim: int, head_dim: int
) -> tuple[Axis, Axis, Axis]:
    """Of the tokens, the query heads and the key heads."""
    check_sharding(sharding)
    for name, x in (("query", query), ("key", key), ("value", value)):
        dim = sharding._check_shard(name, x, sequence_dim)
        if x.dim() != query.dim():
            raise ValueError(f"{name} has shape {list(x.shape)}, but query has shape {list(query.shape)}")
    if (head_dim := wrap_dim(head_dim, query.dim())) == dim:
        raise ValueError(f"sequence_dim and head_dim must differ, but both are {dim}")
    heads, key_heads, ranks = query.shape[head_dim], key.shape[head_dim], sharding.group.size()
    if value.shape[head_dim] != key_heads:
        raise ValueError(f"key has {key_heads} heads, but value has {value.shape[head_dim]}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"query has {heads} heads, which is not a multiple of key's {key_heads}")
    if heads < ranks:
        raise ValueError(f"query has {heads} heads, fewer than the group's {ranks} ranks")
    of_queries, of_keys = divide_heads(heads, key_heads, ranks)
    return Axis(dim, sharding._division), Axis(head_dim, of_queries), Axis(head_dim, of_keys)
