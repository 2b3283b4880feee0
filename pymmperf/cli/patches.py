"""How many patches an image has."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True)
class PatchGrid:
    """Sides are rounded to cells, then shrunk by one factor to fit `max_cells`. The defaults are for Qwen2.5-VL."""

    cell_size: int = 28
    max_cells: int = 1280
    patches_per_cell: int = 4

    def cells(self, sizes: npt.ArrayLike) -> npt.NDArray[np.int64]:
        """Across and down, from widths and heights [..., 2]."""
        sides = np.maximum(1, np.rint(np.asarray(sizes) / self.cell_size))
        sides /= np.maximum(1, np.sqrt(sides.prod(axis=-1, keepdims=True) / self.max_cells))
        return np.maximum(1, sides, out=sides).astype(np.int64)

    def count(self, sizes: npt.ArrayLike) -> npt.NDArray[np.int64]:
        # A thin image keeps one row of cells, so shrinking alone may leave it above the cap.
        return self.patches_per_cell * np.minimum(self.max_cells, self.cells(sizes).prod(axis=-1))
