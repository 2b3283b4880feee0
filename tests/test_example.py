import json
import re

import numpy as np
import pytest

from tests.support.helpers import run_python


def test_the_example_trains_every_variant_to_the_same_loss(tmp_path):
    printed = run_python("examples/train_vlm.py", "--steps", 1, "--output", tmp_path / "results.json").stdout
    results = json.loads((tmp_path / "results.json").read_text())
    stock, native = results["variants"]["stock"], results["variants"]["native"]
    assert stock["losses"][-1] < stock["losses"][0]
    assert min(results["shares"]["encoder"], results["shares"]["decoder"]) >= 0.3 > results["shares"]["head"]
    for name, variant in results["variants"].items():
        assert name in printed
        np.testing.assert_allclose(variant["losses"], stock["losses"], rtol=1e-5)
    assert native["peak_bytes"] < stock["peak_bytes"] and native["busiest_over_mean"] <= stock["busiest_over_mean"]
    assert np.max(native["tokens_by_rank"]) < np.max(stock["tokens_by_rank"])


def test_the_example_of_dpo_and_grpo():
    printed = run_python("examples/train_dpo_grpo.py", "--steps", 2).stdout
    first, second = map(float, re.findall(r"DPO step \d: loss (.*)", printed))
    assert second < first == pytest.approx(np.log(2), abs=1e-4) and "GRPO step 1" in printed
    # Each of two prompts has 23 tokens, which the first of its answers computes for the others.
    assert re.findall(r"spared rank 0 (\d+) tokens", printed) == [str(2 * 23), str(2 * 7 * 23)]


def test_captions_are_read_as_editors_save_them(tmp_path):
    from examples.finetune_smolvlm import Image, folder_samples

    Image.new("RGB", (4, 4)).save(tmp_path / "cat.PNG")
    (tmp_path / "._cat.PNG").write_bytes(b"not a picture")
    (tmp_path / "cat.txt").write_bytes("a café\r\ncat\r\n".encode("utf-8-sig"))
    assert [sample.answer for sample in folder_samples(tmp_path)] == ["a café\ncat"]
    (tmp_path / "cat.txt").write_text("a cat", encoding="utf-16")
    with pytest.raises(ValueError, match=r"cat\.txt must be saved as UTF-8"):
        folder_samples(tmp_path)
