"""That the benchmark reads its inputs and writes its results. Nothing here depends on a timing."""

import json

import pytest

from bench import compat
from bench.image_sizes import patches, read_sizes
from tests.support.helpers import run_python


def test_the_size_list_helpers(tmp_path):
    (tmp_path / "sizes.csv").write_text("tokens,height,width\n9,480,640\n")
    assert read_sizes(tmp_path / "sizes.csv").tolist() == [[640, 480]]
    (tmp_path / "sizes.csv").write_text("tokens\n9\n")
    with pytest.raises(ValueError, match="line 1: no width column"):
        read_sizes(tmp_path / "sizes.csv")


def test_patch_counts():
    assert [patches(*size) for size in [(1, 1), (640, 480), (2800, 2800), (10**6, 1)]] == [4, 1564, 4900, 5120]


def test_the_command_writes_a_result_file(tmp_path):
    (tmp_path / "mine.csv").write_text("width,height\n640,480\n100,90\n")
    options = "--only", "64x16|zigzag_shard 4 ", "--rounds", 2, "--image-sizes", tmp_path / "mine.csv"
    printed = run_python("-m", "bench", *options, "--output", tmp_path / "results.json").stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["format_version"] == 1 and results["device"]["type"] == "cpu" and "torch" in results["versions"]
    assert [case["name"] for case in results["cases"]] == ["plan_balance 64x16 mine", "zigzag_shard 4 MiB"]
    for case in results["cases"]:
        assert case["name"] in printed and {"native", "fallback"} < {row["name"] for row in case["contenders"]}
        assert all(len(row["samples_seconds"]) == 2 for row in case["contenders"])


def test_a_folder_without_the_host_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compat", str(tmp_path)])
    with pytest.raises(SystemExit):
        compat.main()
    assert "loss_func.py; name a checkout of MindSpeed-MM" in capsys.readouterr().err
