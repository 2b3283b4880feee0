import json

import numpy as np

from tests.helpers import run_python


def test_the_example_trains_every_variant_to_the_same_loss(tmp_path):
    printed = run_python("examples/train_vlm.py", "--steps", 1, "--output", tmp_path / "results.json").stdout
    results = json.loads((tmp_path / "results.json").read_text())
    stock, native = results["variants"]["stock"], results["variants"]["native"]
    assert stock["losses"][-1] < stock["losses"][0] and min(results["shares"].values()) >= 0.2
    for name, variant in results["variants"].items():
        assert name in printed
        np.testing.assert_allclose(variant["losses"], stock["losses"], rtol=1e-5)
    assert native["peak_bytes"] < stock["peak_bytes"] and native["busiest_over_mean"] <= stock["busiest_over_mean"]
