"""`plan_tokens`: even out a decoder's work by moving documents, and by cutting them where that pays."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from pymmperf.backend.flag import native_module, requested_backend
from pymmperf.ops.checks import (
    MAX_RANKS,
    MAX_TOKENS,
    IntArray,
    Integers,
    as_int,
    as_int_array,
    as_world_size,
    check_ranks,
    checked_total,
)
from pymmperf.ops.rank_table import fallback_tokens
from pymmperf.ops.rank_table.balance import as_tolerance


class TokenPlan(NamedTuple):
    """Which rank runs each piece of each document. All are int64 arrays.

    The pieces are sorted by document and start, and cover every token once. An uncut document is one piece, even if
    it is empty, and adjacent pieces of a document are on different ranks.
    """

    documents: IntArray
    """[pieces]: the index of each piece's document."""
    starts: IntArray
    """[pieces]: its first token, counted from the beginning of the document."""
    stops: IntArray
    """[pieces]: the token after its last."""
    ranks: IntArray
    """[pieces]: the rank that runs it."""
    loads_before: IntArray
    """[world_size]: summed work by owner."""
    loads_after: IntArray
    """[world_size]: summed work under the plan. It leaves out the exchanges, so the total is the same."""


def plan_tokens(
    lengths: Integers,
    owners: Integers,
    world_size: int,
    *,
    linear: int,
    quadratic: int,
    move_cost: int = 0,
    key_cost: int = 0,
    window: int | None = None,
    can_cut: bool | Sequence[bool] | npt.NDArray[np.bool_] | Tensor = True,
    nodes: Integers | None = None,
    tolerance: float = 0.01,
) -> TokenPlan:
    """Choose a rank for every token of a causal decoder, given each document's length and the rank that holds it.

    A deterministic heuristic with bounded work, which makes no collective. It moves whole documents first, and cuts
    only if that lowers the estimated time by more than `tolerance` of the mean load. The estimate is the busiest
    rank's work, plus `move_cost` for the most tokens that a rank sends or receives, plus `key_cost` for the most keys
    that a rank sends or receives. Nothing moves unless the estimate falls. A document that is too much for one rank,
    and whose later tokens cost clearly more than its earlier ones, is cut in zigzag order.

    Args:
        lengths: [documents], in tokens.
        owners: [documents], the rank that holds each.
        world_size: The number of ranks.
        linear: The work of one token outside attention, in any unit.
        quadratic: The work of one query with one key. The first n tokens of a document cost
            `linear * n + quadratic * n * n // 2`, and a piece costs the difference between two such beginnings.
        move_cost: The cost of sending one token to another rank and back.
        key_cost: The cost of fetching one token's keys and values in all layers.
        window: The most keys that a token attends to, its own included.
        can_cut: Whether documents may be cut: one answer for all, or [documents].
        nodes: [world_size], a number for each rank's node. Work goes to ranks of the same node first.
        tolerance: The share by which a rank's load may exceed the mean and be left alone.

    Returns:
        A `TokenPlan`, the same on every machine and back end.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A value is out of range, the arrays' lengths disagree, or the total work is 2**62 or more.

    Example:
        >>> from pymmperf.ops.rank_table import plan_tokens
        >>> plan = plan_tokens([700, 100], [0, 1], 2, linear=1, quadratic=0, tolerance=0)
        >>> [field.tolist() for field in (plan.documents, plan.starts, plan.stops, plan.ranks)]
        [[0, 0, 1], [0, 300, 0], [300, 700, 100], [1, 0, 1]]
        >>> plan.loads_after.tolist()
        [400, 400]
    """
    world_size = as_world_size("world_size", world_size)
    length_array, owner_array = as_int_array("lengths", lengths), as_int_array("owners", owners)
    cuttable = _as_flags(can_cut, len(length_array))
    for name, array in (("owners", owner_array), ("can_cut", cuttable)):
        if len(array) != len(length_array):
            raise ValueError(f"lengths has {len(length_array)} entries, but {name} has {len(array)}")
    if (tokens := checked_total("lengths", length_array)) > MAX_TOKENS:
        raise ValueError(f"lengths add up to {tokens} tokens, more than the limit of {MAX_TOKENS}")
    check_ranks("owners", owner_array, world_size)
    node_array = np.zeros(world_size, dtype=np.int64) if nodes is None else as_int_array("nodes", nodes)
    if len(node_array) != world_size:
        raise ValueError(f"nodes has {len(node_array)} entries, but world_size is {world_size}")
    costs = (
        as_int("linear", linear, minimum=0),
        as_int("quadratic", quadratic, minimum=0),
        MAX_TOKENS if window is None else as_int("window", window, minimum=1),
        as_int("move_cost", move_cost, minimum=0),
        as_int("key_cost", key_cost, minimum=0),
    )
    # No load is more than MAX_RANKS times the mean, so a larger tolerance would change nothing.
    tolerance_ppm = int(Fraction(repr(min(as_tolerance(tolerance), MAX_RANKS))) * fallback_tokens.MILLION)
    planner = native_module(requested_backend()) or fallback_tokens
    return TokenPlan(*planner.plan_tokens(length_array, owner_array, cuttable, node_array, *costs, tolerance_ppm))


def _as_flags(can_cut: bool | Sequence[bool] | npt.NDArray[np.bool_] | Tensor, documents: int) -> IntArray:
    flags = can_cut.numpy(force=True) if isinstance(can_cut, Tensor) else np.asarray(can_cut)
    if flags.ndim > 1 or (flags.dtype != np.bool_ and flags.size > 0):
        raise TypeError(f"can_cut must be a bool, or one for each document, got {flags.dtype} {list(flags.shape)}")
    return np.full(documents, flags, dtype=np.int64) if flags.ndim == 0 else flags.astype(np.int64)
