"""That the benchmark reads its inputs and writes its results. Nothing here depends on a timing."""

import json

import pytest

from bench.image_sizes import patches, read_sizes
from tests.helpers import run_python


@pytest.mark.parametrize(
    "content",
    [
        b"width,height\n640,480\n28,1024\n",
        b"6.4E+02,480\r28,1024",
        b"640 480\n 28  1024\n",
        b'\xef\xbb\xbf"Width (px)"; "Height (px)"\r\n640,0; 480\r\n;\r\n28;1024\r\n',
        "width\theight\n640\t480\n28\t1024\n".encode("utf-16"),
        b"Our images\n\n# exported\nfile,height,width\ncaf\xe9.png,480,640.0\nfile,height,width\nb.png,1024,28\n",
    ],
)
def test_size_lists_as_people_save_them(tmp_path, content):
    (tmp_path / "sizes.csv").write_bytes(content)
    assert read_sizes(tmp_path / "sizes.csv").tolist() == [[640, 480], [28, 1024]]


@pytest.mark.parametrize(
    "content, pattern",
    [
        ("", "no image sizes"),
        ("width,height\n1,2\n3\n", "line 3.* ''"),
        ("width,height\n-1,2\n", "line 2.* '-1'"),
        ("width;height\n1.000;2\n", "line 2.* '1.000'"),
        ("width,height\n#N/A,2\n", "line 2.* '#N/A'"),
        ("1,640,480\n", "line 1.* header"),
    ],
)
def test_bad_size_lists_name_the_line(tmp_path, content, pattern):
    (tmp_path / "sizes.csv").write_text(content)
    with pytest.raises(ValueError, match=pattern):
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
