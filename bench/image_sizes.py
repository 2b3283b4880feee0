"""Lists of image sizes, and the encoder work that they stand for."""

import math
from pathlib import Path

import numpy as np

from pymmperf.balance.costs import PATCHES_AT_EQUAL_COST
from pymmperf.cli.patches import PatchGrid
from pymmperf.cli.size_lists import read_size_list


def synthetic_sizes(count: int = 2000) -> np.ndarray:
    """[count, 2] widths and heights with a long tail: sides are log-normal around 450 pixels."""
    random = np.random.default_rng(0)
    side, aspect = random.lognormal(math.log(450), 0.6, count), random.lognormal(0.1, 0.2, count)
    return np.stack([side * aspect, side / aspect], axis=1).round().astype(np.int64)


def patches(width: int, height: int) -> int:
    """Qwen2.5-VL's count, with at most 1,280 cells of 28 pixels."""
    return int(PatchGrid().count((width, height)))


def cost(patch_counts: np.ndarray) -> np.ndarray:
    """Linear layers plus full attention, in the proportion of Qwen2.5-VL's encoder."""
    return patch_counts + patch_counts**2 // PATCHES_AT_EQUAL_COST


def read_sizes(path: Path) -> np.ndarray:
    """[images, 2] from a delimited text file with `width` and `height` columns, or with just two columns."""
    return read_size_list(path, images_only=True).sizes
