"""Ulysses attention: trade a shard of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Callable

from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.orders import divide_heads
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.distributed.scatter_gather import Axis, all_to_all
from pymmperf.ops.checks import check_element_count, check_tensor, wrap_dim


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
        query, key, value: this rank's shards, by default [batch, heads, sharding.sizes[rank], width].
        sequence_dim, head_dim: where the tokens and the heads are.

    Returns:
        A tensor laid out like `query`. It takes four all-to-alls, and so does the backward pass.

    Raises:
        ValueError: on this rank alone, if the shapes do not fit the sharding, or there are fewer heads than ranks.

    Example:
        >>> attend, x = torch.nn.functional.scaled_dot_product_attention, torch.randn(1, 2, 6, 4)
        >>> pymmperf.ulysses_attention(attend, x, x, x, pymmperf.SequenceSharding(6, None)).shape
        torch.Size([1, 2, 6, 4])
    """
    tokens, heads, inputs = _to_heads(query, key, value, sharding, sequence_dim, head_dim)
    return _to_tokens(attend(*inputs), inputs[0].shape, tokens, heads)


@run_eagerly
def _to_tokens(output: Tensor, query_shape: tuple[int, ...], tokens: Axis, heads: Axis) -> Tensor:
    check_tensor("the result of attend", output)
    if output.dim() != len(query_shape) or any(output.shape[d] != query_shape[d] for d in (tokens.dim, heads.dim)):
        raise ValueError(
            f"attend returned shape {list(output.shape)} for a query of shape {list(query_shape)}; "
            f"they must agree along dims {tokens.dim} and {heads.dim}"
        )
    return all_to_all(output, tokens, heads)


@run_eagerly
def _to_heads(
    query: Tensor, key: Tensor, value: Tensor, sharding: SequenceSharding, sequence_dim: int, head_dim: int
) -> tuple[Axis, Axis, list[Tensor]]:
    """Return the axes of the tokens and of the query heads, and the three inputs for this rank's heads."""
    check_sharding(sharding)
    for name, x in (("query", query), ("key", key), ("value", value)):
        dim = sharding.check_shard(name, x, sequence_dim)
        check_element_count(x.numel())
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
    tokens = Axis(dim, sharding.division, sharding.group)
    of_queries, of_keys = (Axis(head_dim, each, sharding.group) for each in divide_heads(heads, key_heads, ranks))
    pairs = (query, of_queries), (key, of_keys), (value, of_keys)
    return tokens, of_queries, [all_to_all(x, axis, tokens) for x, axis in pairs]
