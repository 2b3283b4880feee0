"""Cutting images into pieces for the ranks. Sizes go in and a plan comes out, with no tensor and no collective.

A cell is the square of patches that the encoder merges into one feature. An image's cells are numbered row by row.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymmperf.balance.costs import FloatArray
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.rank_table import plan_tokens

_MIN_GAIN = 0.02  # A cut adds a collective to every block with full attention, so it has to save this share.
_MEAN_CELL = 1 << 10  # The planner's integer cost of an average cell.


class Geometry(NamedTuple):
    """How an encoder divides its images."""

    merge: int
    """The side of a cell, in patches."""
    window: int | None
    """The side of a window, in cells."""
    full_blocks: int
    """The number of blocks that attend to the whole image."""
    width: int
    patch: int = 1
    """The side of a patch, in the unit of the sizes."""

    def shapes(self, sizes: IntArray) -> IntArray:
        """Return each image's rows and columns of cells, from sizes that end in a height and a width."""
        return sizes[:, -2:] // (self.merge * self.patch) if len(sizes) else np.zeros((0, 2), dtype=np.int64)

    def windows(self, cells: IntArray, columns: IntArray) -> IntArray:
        """Number the windows of these cells, row by row. Without windows, each cell stands alone."""
        side = self.window or 1
        return cells // columns // side * -(-columns // side) + cells % columns // side


class Runs(NamedTuple):
    """Runs of consecutive cells, sorted by image and start. A piece is all that one rank has of one image."""

    images: IntArray
    starts: IntArray
    lengths: IntArray
    ranks: IntArray

    @classmethod
    def whole(cls, shapes: IntArray, ranks: IntArray) -> "Runs":
        return cls(np.arange(len(shapes)), np.zeros(len(shapes), dtype=np.int64), shapes.prod(axis=1), ranks)

    def select(self, indices: IntArray) -> "Runs":
        return Runs(*(column[indices] for column in self))

    def pieces(self, world_size: int) -> tuple[IntArray, IntArray, IntArray]:
        """Return each piece's image, rank and number of cells, sorted by image and rank."""
        keys, piece_of = np.unique(self.images * world_size + self.ranks, return_inverse=True)
        return keys // world_size, keys % world_size, np.bincount(piece_of, self.lengths).astype(np.int64)


def plan_runs(
    geometry: Geometry,
    shapes: IntArray,
    costs: FloatArray,
    owners: IntArray,
    world_size: int,
    move_cost: float,
    key_cost: float,
) -> Runs:
    """Even out the `costs` of the images. The last two are those of moving a cell, and of fetching its keys.

    In two-way attention all cells of an image cost the same. So `plan_tokens` is given documents that are as long as
    their images are dear, with no quadratic term, and its cuts then move to the nearest edge of a window.
    """
    cells, total = shapes.prod(axis=1), math.fsum(costs)
    if total == 0:
        return Runs.whole(shapes, owners)
    unit = total / int(cells.sum())
    lengths = np.maximum(np.rint(costs / unit), 1).astype(np.int64)

    def draft(can_cut: bool) -> Runs:
        # The planner counts the keys before a piece, and a piece of an image needs those after it too.
        move, key = (round(_MEAN_CELL * cost / unit) for cost in (move_cost, 2 * key_cost))
        options = {"linear": _MEAN_CELL, "quadratic": 0, "move_cost": move, "key_cost": key}
        plan = plan_tokens(lengths, owners, world_size, can_cut=can_cut, window=None, **options)  # type: ignore[arg-type]
        firsts = np.searchsorted(plan.documents, np.arange(len(shapes) + 1))
        is_cut = np.diff(firsts) > 1
        parts = [Runs.whole(shapes, plan.ranks[firsts[:-1]]).select(np.flatnonzero(~is_cut))]
        for image in np.flatnonzero(is_cut).tolist():
            own = slice(firsts[image], firsts[image + 1])
            parts.append(_cut(geometry, image, shapes[image], plan.stops[own] / lengths[image], plan.ranks[own]))
        runs = Runs(*map(np.concatenate, zip(*parts, strict=True)))
        return runs.select(np.argsort(runs.images, kind="stable"))

    def time(runs: Runs) -> float:
        images, ranks, counts = runs.pieces(world_size)
        moved = counts * (ranks != owners[images])
        work, received, sent, keys = (
            float(np.bincount(by, weights).max())
            for by, weights in (
                (ranks, costs[images] * counts / cells[images]),
                (ranks, moved),
                (owners[images], moved),
                (ranks, cells[images] - counts),
            )
        )
        return work + move_cost * max(received, sent) + key_cost * keys

    cut = draft(True)
    if len(cut.images) == len(shapes):
        return cut
    whole = draft(False)
    return cut if time(cut) * (1 + _MIN_GAIN) < time(whole) else whole


def _cut(geometry: Geometry, image: int, shape: IntArray, stops: FloatArray, ranks: IntArray) -> Runs:
    """Give each window to the rank whose share of the image holds its middle. `stops` end those shares."""
    count = int(shape.prod())
    windows = geometry.windows(np.arange(count), shape[1])
    sizes = np.bincount(windows)
    by_cell = ranks[np.searchsorted(stops * count, sizes.cumsum() - sizes / 2)][windows]
    starts = np.flatnonzero(np.diff(by_cell, prepend=-1))
    return Runs(np.full(len(starts), image), starts, np.diff(starts, append=count), by_cell[starts])


class Share:
    """The cells that one rank encodes, piece after piece. The `runs` of a piece must follow each other."""

    def __init__(self, geometry: Geometry, shapes: IntArray, runs: Runs) -> None:
        self.geometry, begins = geometry, np.diff(runs.images, prepend=-1) != 0
        self.images = runs.images[begins]
        """[pieces]"""
        self.shapes = shapes[self.images]
        """[pieces, 2]: of their whole images."""
        self.pieces = np.repeat(begins.cumsum() - 1, runs.lengths)
        """[cells]"""
        self.cells = np.arange(len(self.pieces)) + np.repeat(runs.starts - starts_of(runs.lengths), runs.lengths)
        """[cells]: their numbers in their images."""
        self.counts = np.bincount(self.pieces)
        """[pieces]: their numbers of cells."""
        self.patches = len(self.cells) * geometry.merge**2

    @property
    def is_cut(self) -> np.ndarray:
        return self.counts < self.shapes.prod(axis=1)

    @cached_property
    def windows(self) -> IntArray:
        """[cells]: their windows, numbered through all pieces."""
        within = self.geometry.windows(self.cells, self.shapes[self.pieces, 1])
        return np.unique(starts_of(self.shapes.prod(axis=1))[self.pieces] + within, return_inverse=True)[1]

    def positions(self) -> IntArray:
        """Return each patch's row and column in its image, [patches, 2]."""
        merge = self.geometry.merge
        corners = np.stack(np.divmod(self.cells, self.shapes[self.pieces, 1]), axis=1) * merge
        return (corners[:, None] + np.stack(np.divmod(np.arange(merge**2), merge), axis=1)).reshape(-1, 2)

    def grids(self) -> IntArray:
        """Return (1, height, width) of the pieces' whole images, in patches."""
        return np.column_stack([np.ones(len(self.shapes), dtype=np.int64), self.shapes * self.geometry.merge])

    def rows(self) -> IntArray:
        """Return each patch's place among all patches of those images."""
        size = self.geometry.merge**2
        cells = starts_of(self.shapes.prod(axis=1))[self.pieces] + self.cells
        return (cells[:, None] * size + np.arange(size)).ravel()
