"""What `pymmperf run` prints about the calls of the replaced functions, on a small host package."""

import re
import sys
import textwrap

import pytest
import torch

from pymmperf import use_backend
from pymmperf.cli import main
from pymmperf.compat import configure, mindspeed, vila
from pymmperf.compat._hot_paths import HotPath
from pymmperf.compat.mindspeed import chunkloss, utils

HOST = {
    "mindspeed_mm/models/common/chunkloss.py": """
        def chunk_loss(hidden_states, head_weight, head_bias, loss_forward, loss_kwargs_chunks, chunk_size): pass
    """,
    "mindspeed_mm/utils/utils.py": """
        import torch

        def is_context_parallel_initialized(): pass
        class EncoderBalanceComm(torch.autograd.Function):
            @staticmethod
            def forward(ctx, input_tensor, group, transfer=None, nopadding=False, skip=False): pass
    """,
    "mindspeed_mm/utils/hetero_parallel.py": """
        def initial_modules_mpu(config, kwargs): pass
        def apply_hetero_parallel_hooks(model): pass
    """,
}
SCRIPT = """
    import sys
    import torch
    from mindspeed_mm.models.common.chunkloss import chunk_loss
    from mindspeed_mm.utils import hetero_parallel, utils
    from pymmperf.compat.mindspeed.chunkloss import calculate_lm_loss

    weight, labels = torch.ones(5, 4, requires_grad=True), torch.zeros(1, 2, dtype=torch.int64)
    weight.grad = torch.zeros_like(weight)
    torch.optim.SGD([weight], lr=0).step()
    print("loaded", file=sys.stderr)
    weight.grad += 1
    optimizer = torch.optim.SGD([weight], lr=int("--warm-up" not in sys.argv))
    for step in range(3):
        utils.is_context_parallel_initialized()
        for _ in range(2 * ("--chunked" in sys.argv)):
            chunk_loss(torch.ones(1, 4, 4), weight, None, calculate_lm_loss, [{"shift_labels": labels}] * 2, 2)
        optimizer.step()
        print("step", step, file=sys.stderr)
    sys.exit(int("--fail" in sys.argv))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for name, source in HOST.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, flags=(), script=SCRIPT):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        with pytest.raises(SystemExit):
            main(["run", *flags, str(tmp_path / "train.py"), *arguments])
        return re.sub(" +", " ", capsys.readouterr().err)

    stock = chunkloss.chunk_loss, vars(utils.EncoderBalanceComm).get("apply")
    yield run
    for package in (mindspeed, vila):
        package.install().remove()
    configure()
    for name in [name for name in sys.modules if name.startswith("mindspeed_mm")]:
        del sys.modules[name]
    assert (chunkloss.chunk_loss, vars(utils.EncoderBalanceComm).get("apply")) == stock


@pytest.mark.parametrize(("backend", "ending"), [("native", []), ("python", ["--fail"])])
def test_a_table_follows_the_first_step_and_the_end(run, backend, ending):
    with use_backend(backend):
        assert run("--chunked", *ending) == (
            f"loaded\npymmperf: after the first step, on rank 0\n hot path calls back end\n chunk_loss 2 {backend}\n"
            "step 0\nstep 1\nstep 2\n"
            f"pymmperf: at exit, on rank 0\n hot path calls back end\n chunk_loss 6 {backend}\n"
        )


@pytest.mark.parametrize("arguments", [[], ["--warm-up"]])
def test_a_job_that_calls_nothing_is_told_so_once_and_at_once(run, arguments):
    warning, rest = run(*arguments).split("step 0\n")
    assert warning.startswith("loaded\npymmperf: warning: after the first step, rank 0 has called none of the replaced")
    assert "--hetero-parallel" in warning and "chunk" in warning and rest == "step 1\nstep 2\n"


def test_the_names_are_listed_on_request(run):
    assert "pymmperf: replaced mindspeed_mm.utils.utils.EncoderBalanceComm\n" in run(flags=["--verbose"])


def test_other_ranks_print_nothing(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert run("--chunked", flags=["--verbose"]) == "loaded\nstep 0\nstep 1\nstep 2\n"


@pytest.mark.parametrize("status", [0, 1])
def test_a_script_without_a_host_is_told_so_unless_it_fails(run, status):
    assert ("imported nothing of MindSpeed-MM or VILA" in run(script=f"raise SystemExit({status})")) == (status == 0)


def test_counting_neither_breaks_a_compiled_graph_nor_recompiles_it():
    graphs, path = [], HotPath("double")
    double = path.counting(lambda x: 2 * x)
    compiled = torch.compile(lambda x: double(x) + 1, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert [compiled(torch.tensor(1.0)) for _ in range(3)] == [3] * 3
    assert len(graphs) == 1 and path.was_called and path.calls == 0
