"""The accelerator benchmark on an imaginary card: CPU tensors and a clock that only counts. Nothing is timed."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from bench import __main__ as command
from bench import card, device_shapes, peers
from bench.cross_entropy import eager_loss
from tests.support.loss_reference import assert_all_close, problem

FINGERPRINT = {"SoC": "Ascend910B3", "generation": "A2", "CANN": "9.1.0"}


class CountingEvent:
    """Any two consecutive events are 4 s apart."""

    ticks = itertools.count(step=4000)

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.time = next(self.ticks)

    def elapsed_time(self, end):
        return end.time - self.time


@pytest.fixture
def fingerprint(monkeypatch, tmp_path):
    """Of the card that `--device npu` then finds."""
    facts, device = dict(FINGERPRINT), SimpleNamespace(type="npu")
    idle = dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], lambda *_: None)
    memory = {"memory_allocated": lambda: 1 << 20, "max_memory_allocated": lambda: 8 << 20}
    runtime = SimpleNamespace(Event=CountingEvent, device_count=lambda: 2, **idle, **memory)

    class CardOnTheCpu(card.Card):
        def __init__(self, device):
            super().__init__(device)
            description, path = self.description(), self.result_file()
            self.description, self.result_file = (lambda: description), (lambda: path)
            self.device = torch.device("cpu")

        def selftest(self):
            return facts.get("verdict", "passed")

    def exhausted(*_):
        raise torch.OutOfMemoryError("no room\nat all")

    losses = {"eager": eager_loss, "doubled": lambda *x: 2 * eager_loss(*x), "greedy": exhausted, "absent": None}
    monkeypatch.setattr(peers, "losses", lambda _: losses)
    monkeypatch.setattr(command, "chosen_device", lambda _: device)
    monkeypatch.setattr(command, "Card", CardOnTheCpu)
    monkeypatch.setattr(card, "torch", SimpleNamespace(get_device_module=lambda _: runtime))
    monkeypatch.setattr(card, "gc", SimpleNamespace(collect=list, disable=list, enable=list))
    monkeypatch.setattr(card.accelerators, "accelerator", lambda _: SimpleNamespace(fingerprint=lambda _: facts))
    monkeypatch.setattr(device_shapes, "FULL", device_shapes.SMOKE._replace(ceiling_product_size=32))
    monkeypatch.chdir(tmp_path)
    return facts


def test_a_run_writes_its_generations_file_and_the_report_reads_it(fingerprint, tmp_path, capsys):
    (tmp_path / "small.csv").write_text("width,height\n112,168\n280,112\n")
    command.main(["--device", "npu", "--rounds", "2", "--image-sizes", "small.csv"])
    (path,) = tmp_path.glob("*.json")
    results = json.loads(path.read_text())
    assert path.name == "bench-results-npu-A2.json" and results["format_version"] == 1
    assert results["device"] == {"type": "npu", "name": "Ascend910B3", **FINGERPRINT}
    assert results["selftest"] == "passed" and results["left_out"] == []
    assert [(case["name"], case.get("ranks")) for case in results["cases"][-5:]] == [
        ("steps of 2 samples, small, one card", None),
        ("metadata all-gather, 2 cards", 2),
        ("dispatch 64x24 a rank, 2 cards", 2),
        ("ragged_all_gather 64x24 a rank, 2 cards", 2),
        ("steps of 2 samples, small, 2 cards", 2),
    ]
    loss, _, log_probs = results["cases"][-8:-5]
    assert log_probs["baseline"] == "four products" and log_probs["facts"]["eager"].startswith("agrees")
    assert [row["name"] for row in loss["contenders"]] == [
        "native",
        "fallback",
        "three products",
        "native, low memory",
        "eager",
        "doubled",
    ]
    assert {(*row["samples_seconds"], row["peak_bytes"]) for row in loss["contenders"]} == {(4, 4, 7 << 20)}
    assert loss["facts"]["floating-point operations"] == 6 * 3 * 32 * 384
    assert loss["facts"]["greedy"] == "failed: OutOfMemoryError: no room" and loss["facts"]["absent"] == "not installed"

    # The first release wrote no selftest, exchange or step.
    earlier = {name: results[name] for name in ("format_version", "date", "versions")}
    earlier |= {"device": results["device"] | {"generation": "A3"}, "cases": results["cases"][:-5]}
    (tmp_path / "earlier.json").write_text(json.dumps(earlier))
    capsys.readouterr()
    command.main(["report", str(path), "earlier.json", "--plot", "plot.svg"])
    lines = capsys.readouterr().out.splitlines()
    losses = lines.index(
        "| Card | Case | three products | native | fallback | native, low memory | eager | doubled | greedy |"
    )
    assert [line[2:4] for line in lines[losses + 2 : losses + 6]] == ["A2", "A3", "A2", "A3"]
    assert lines[losses + 5].endswith(
        "70% ignored | 4 s | 1.00, 7 | 1.00, 7 | 1.00, 7 | 1.00, 7 | 1.00, 7 (disagrees) | failed |"
    )
    assert "| Card | Case | bare collective | native | fallback | plain torch |" in lines
    assert lines[-4] == "| Card | Case | stock | native | fallback | default patch |"
    assert "| passed |" in lines[2] and "| not run |" in lines[3]
    assert "A2 (Ascend910B3)" in lines[2] and "A2 (Ascend910B3)" in (tmp_path / "plot.svg").read_text()


def test_a_failed_selftest_and_a_single_card_are_on_record(fingerprint, monkeypatch, tmp_path, capsys):
    fingerprint["verdict"] = "failed"
    monkeypatch.setattr(command.device_step, "cases", lambda *_: [])
    with pytest.raises(SystemExit, match="selftest failed"):
        command.main(["--device", "npu", "--rounds", "1", "--cards", "1", "--output", "a.json"])
    results = json.loads((tmp_path / "a.json").read_text())
    assert results["selftest"] == "failed" and results["left_out"] == ["the exchanges need two cards"]
    assert results["cases"][-1]["name"].startswith("log-probabilities")
    with pytest.raises(SystemExit):
        command.main(["--device", "npu", "--cards", "3"])
    assert "from 1 to the 2 that are visible" in capsys.readouterr().err


@pytest.mark.parametrize("is_simulated", [False, True])
def test_smoke_and_simulated_runs_are_never_saved(fingerprint, is_simulated, tmp_path, capsys):
    if is_simulated:
        fingerprint["simulated"] = "a mock"
    options = ["--device", "npu", "--only", "ceiling", *([] if is_simulated else ["--smoke"])]
    command.main(options)
    assert "Nothing was saved" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        command.main([*options, "--output", "mine.json"])
    assert "--output is refused" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be used"),
        ("[]", "not a result file"),
        ('{"format_version": 2}', "format_version is 2"),
        ('{"format_version": 1, "device": {"type": "cpu"}}', "not measured on an accelerator"),
        ('{"format_version": 1, "device": {"type": "npu", "simulated": "yes"}}', "not measured on an accelerator"),
    ],
)
def test_the_report_names_a_file_that_it_cannot_use(content, message, tmp_path, capsys):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(SystemExit):
        command.main(["report", str(tmp_path / "mine.json")])
    error = capsys.readouterr().err
    assert "mine.json" in error and message in error


def documented_torch_npu():
    """The signatures and formulas of torch_npu's manual, with the mask left unpacked."""

    def first(input, weight, target, vocab_start_index, vocab_end_index, return_logits=False):
        logits, outside = input @ weight.T, (target < vocab_start_index) | (target > vocab_end_index)
        largest, columns = logits.amax(1), (target - vocab_start_index).masked_fill(outside, 0)
        shifted = logits - largest[:, None]
        of_label = shifted.gather(1, columns[:, None])[:, 0].masked_fill(outside, 0)
        return largest, shifted.exp().sum(1), of_label, outside, columns, logits if return_logits else None

    def second(logits_max, sum_exp_logits, predicted_logits, *, vocab_parallel_logits=None):
        softmax = None
        if vocab_parallel_logits is not None:
            softmax = (vocab_parallel_logits - logits_max[:, None]).exp() / sum_exp_logits[:, None]
        return sum_exp_logits.log() - predicted_logits, softmax

    def third(grad, input, weight, target_mask, masked_target, *, logits_max=None, sum_exp_logits=None, softmax=None):
        if softmax is None:
            softmax = (input @ weight.T - logits_max[:, None]).exp() / sum_exp_logits[:, None]
        gradient = (softmax - F.one_hot(masked_target, len(weight)) * ~target_mask[:, None]) * grad[:, None]
        return gradient @ weight, gradient.T @ input

    return SimpleNamespace(
        npu_cross_entropy_loss=lambda input, target: (F.cross_entropy(input, target)[None], None, None, None),
        **dict(zip(peers._FUSED_LINEAR_TRIO, (first, second, third), strict=True)),
    )


def test_the_npu_peers_are_wired_as_documented(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", documented_torch_npu())
    monkeypatch.setattr(peers, "find_spec", lambda _: None)
    hidden, weight, _, labels = problem(tokens=(21,))
    labels[0] = len(weight) - 1
    values = [loss(hidden, weight, labels) for loss in peers.losses("npu").values() if loss]
    eager, *others = [[value.detach(), *torch.autograd.grad(value, (hidden, weight))] for value in values]
    assert len(others) == 3
    for results in others:
        assert_all_close(results, eager, 1e-5)

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace())
    assert [name for name, loss in peers.losses("npu").items() if loss] == ["eager"]
