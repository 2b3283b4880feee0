"""What the kernels move, and how evenly, at the sizes of the benchmark."""

import pytest

from tests.ascend.programs import CHIPS, Program
from tests.ascend.traffic import by_core, table_row, worst
from tests.support.helpers import ROOT


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    return Program("counts", tmp_path_factory.mktemp("model"), ["-O1", "-fsanitize=undefined", "-fno-sanitize-recover"])


@pytest.mark.parametrize("chip", CHIPS)
def test_the_least_traffic_is_spread_evenly(counts, chip):
    copies, losses = worst(counts.path, CHIPS[chip])
    for traffic in (copies, losses):
        assert traffic.over_least == 1 and traffic.scalar_share < 1e-3 and traffic.spread <= 1.1
    assert table_row(chip, copies, losses) in (ROOT / "docs/ascend.md").read_text()


def test_offsets_beyond_32_bits(counts):
    """The model checks each transfer's bounds, and the sanitizer each sum and product."""
    chip, rows = CHIPS["A2 and A3, 48 cores"], 5 << 20
    moved = by_core(counts.path, chip, "copy", 1, 2 * rows, rows + 7, 1024, 1, rows, 7, rows).sum(0)
    assert moved.tolist() == [rows * 1024, (rows + 7) * 1024, 0]
    assert by_core(counts.path, chip, "gradient", 16384, 262144).sum(0)[:2].tolist() == [2**33, 2**33]
