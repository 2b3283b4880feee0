"""`pymmperf run --patch-trainer`. tests/stacks runs it on modules, under torchrun."""

import sys

import pytest
from transformers import Trainer

from pymmperf.cli import main
from pymmperf.compat import mindspeed, vila

SCRIPT = """
from tests.support.stock_models import tiny
from tests.support.stock_trainer import assert_trained_as, job, make_trainer, samples_of

with job() as folder:
    trainer = make_trainer(tiny("llama"), samples := samples_of("llama", 3), folder)
    trainer.train()
    assert_trained_as(trainer, "llama", samples, "sample_mean")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "train.py"
    for host in (mindspeed, vila):
        host.install().remove()


def test_the_flags_reach_the_trainer_of_an_unchanged_script(script, capsys):
    stock = Trainer.__init__
    script.write_text(SCRIPT)
    main(["run", "--patch-trainer", "--balance-tokens", "--no-fuse-loss", "--loss-mode=sample_mean", str(script)])
    printed = capsys.readouterr().err
    assert "each feature ran: loss_mode 3, balance_tokens 3" in printed and "MindSpeed" not in printed
    assert Trainer.__init__ is stock


def test_a_run_that_patches_nothing_says_so(script, capsys):
    script.write_text("")
    main(["run", "--patch-trainer", str(script)])
    assert "no Trainer was made" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["run", "--balance-tokens", str(script)])
    assert "setting balance_tokens needs --patch-trainer" in capsys.readouterr().err
