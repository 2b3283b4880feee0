"""`install` and `pymmperf run`, on a small host package."""

import importlib
import sys
import textwrap

import pytest
import torch

from pymmperf.compat import mindspeed, vila
from pymmperf.compat.mindspeed import chunkloss, data_balance, hetero_parallel, utils
from tests.support.helpers import run_python

HOST = {
    "mindspeed_mm/utils/utils.py": """
        import torch

        held = [None, None]
        class Registry: pass
        def get_dtype(dtype): return "the host's"
        def dist_sort(image_num_list): return "the host's"
        def reorder_output(attn_output, cp_rank, cp_size, cp_group, dim=0, layout="thd"): return "the host's"
        def set_context_parallel_group(size, group): held[:] = size, group
        def is_context_parallel_initialized(): return held[1] is not None
        def get_context_parallel_group(): return held[1]
        def get_context_parallel_world_size(): return held[0]
        class EncoderBalanceComm(torch.autograd.Function):
            @staticmethod
            def forward(ctx, input_tensor, group, transfer=None, nopadding=False, skip=False): pass
    """,
    "mindspeed_mm/utils/hetero_parallel.py": """
        _ParallelStatesDict = {}
        def change_parallel_state(module): pass
        def initial_modules_mpu(config, kwargs): _ParallelStatesDict[config] = kwargs
        def image_encoder_forward_pre_hook(module, input): pass
        def image_encoder_forward_hook(module, input, output, extra): pass
    """,
    "mindspeed_mm/utils/data_balance/balance_sorting_algo.py": """
        def post_mbs_balancing_greedy_without_pad(global_data_length, num_replicas, **kwargs): pass
        SORTING_ALGO_FUNC = {"post_mbs_balancing_greedy_without_pad": post_mbs_balancing_greedy_without_pad}
        SORTING_ALGO_FUNC["mine"] = len
    """,
    "mindspeed_mm/utils/data_balance/data_balance.py": """
        from mindspeed_mm.utils.data_balance.balance_sorting_algo import SORTING_ALGO_FUNC
        class MBSImageDataBalance:
            def __init__(self, sorting_algo_name, spatial_merge_size=1.): pass
            def reverse_img_balance_data(self, hidden_state, deepstack_feature_lists, require_grad=False): pass
        class GBSImageDataBalance:
            def rebalance(self): pass
    """,
    "mindspeed_mm/models/common/chunkloss.py": """
        def chunk_loss(hidden_states, head_weight, head_bias, loss_forward, loss_kwargs_chunks, chunk_size): pass
    """,
    "mindspeed_mm/models/transformers_model.py": """
        from mindspeed_mm.models.common.chunkloss import chunk_loss
        class TransformersModel(dict):
            def build_loss_ctx(self, labels, ignore_index=-100, chunk_size=1024): return "the host's"
    """,
    "llava/train/utils.py": """
        def rprint(*args, **kwargs): pass
        def calculate_loss_weight(shift_labels, ignore_index=-100): return "the host's"
    """,
    "their_script.py": """
        import sys
        from llava.train.utils import calculate_loss_weight
        from mindspeed_mm.models.transformers_model import TransformersModel, chunk_loss
        from mindspeed_mm.utils import data_balance, hetero_parallel, utils
        from mindspeed_mm.utils.data_balance.data_balance import SORTING_ALGO_FUNC, MBSImageDataBalance
        from mindspeed_mm.utils.utils import EncoderBalanceComm, Registry, dist_sort as even_out
        if __name__ == "__main__":
            print(sys.argv[1:], even_out([3, 1])[1], calculate_loss_weight(None))
            raise ValueError("the script's own")
    """,
}
pytestmark = pytest.mark.filterwarnings("ignore:pymmperf left")


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name, source in HOST.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for package in (mindspeed, vila):
        package.install().remove()
    for name in [name for name in sys.modules if name.startswith(("mindspeed_mm", "llava", "their_script"))]:
        del sys.modules[name]
    data_balance.SORTING_ALGO_FUNC.pop("mine", None), data_balance.SORTING_ALGO_FUNC.pop("later", None)
    hetero_parallel._ParallelStatesDict.clear()
    utils.set_context_parallel_group(None, None)


@pytest.mark.parametrize("imported_first", [True, False])
def test_names_are_rebound_everywhere_and_given_back(host, imported_first):
    if imported_first:
        importlib.import_module("their_script")
    installation, of_vila = mindspeed.install(), vila.install()
    assert (
        "mindspeed_mm.utils.utils" in installation.waiting
    ) != imported_first and mindspeed.install() is installation
    script = importlib.import_module("their_script")

    assert script.even_out is script.utils.dist_sort is utils.dist_sort and script.chunk_loss is chunkloss.chunk_loss
    assert script.EncoderBalanceComm is utils.EncoderBalanceComm and script.calculate_loss_weight(None) == 1
    assert (
        script.MBSImageDataBalance("mine").sorting_algo is len and "owner_aware_balancing" in script.SORTING_ALGO_FUNC
    )
    loss_ctx, _ = script.TransformersModel().build_loss_ctx(torch.tensor([[0, 1]]))
    assert loss_ctx(torch.ones(1, 2, 1), torch.ones(2, 1), None) == pytest.approx(0.693147)
    assert script.Registry is not utils.Registry and script.utils.get_dtype(1) == "the host's"
    assert {name.rpartition(".")[2] for name in installation.left_alone} == {
        *("reorder_output", "GBSImageDataBalance"),
        *("image_encoder_forward_hook", "image_encoder_forward_pre_hook"),
    }
    assert "replaced mindspeed_mm.utils.utils.dist_sort\n" in str(installation) and "layout='thd'" in str(installation)
    assert of_vila.replaced == ["llava.train.utils.calculate_loss_weight"]

    script.SORTING_ALGO_FUNC["later"] = max
    for each in (installation, of_vila, installation):
        each.remove()
    assert (
        script.even_out(1)
        == script.calculate_loss_weight(1)
        == script.TransformersModel().build_loss_ctx(1)
        == "the host's"
    )
    assert list(script.SORTING_ALGO_FUNC) == ["post_mbs_balancing_greedy_without_pad", "mine", "later"]
    assert utils.dist_sort([2])[1] == [2] and not installation.is_active


def test_the_hosts_state_is_adopted_and_handed_back(host):
    script = importlib.import_module("their_script")
    script.utils.set_context_parallel_group(2, "a group")
    script.hetero_parallel.initial_modules_mpu("text_decoder", {})
    with pytest.warns(RuntimeWarning, match="left mindspeed_mm.utils.utils.reorder_output alone"):
        installation = mindspeed.install()
    with pytest.warns(RuntimeWarning, match="does not know how this initial_modules_mpu"):
        script.hetero_parallel.initial_modules_mpu("image_encoder", {})
    assert utils.get_context_parallel_group() == "a group" and len(hetero_parallel._ParallelStatesDict) == 2
    script.utils.set_context_parallel_group(4, "another")
    installation.remove()
    assert script.utils.held == [4, "another"] and len(script.hetero_parallel._ParallelStatesDict) == 2


def test_running_a_script_unchanged(host):
    result = run_python(
        "-m", "pymmperf", "run", "--verbose", host / "their_script.py", "--help", "-m", "x", check=False
    )
    assert result.stdout == "['--help', '-m', 'x'] [2, 2] 1.0\n" and result.returncode == 1
    assert "pymmperf: replaced mindspeed_mm.utils.utils.dist_sort" in result.stderr
    assert "Traceback" in result.stderr and result.stderr.endswith("ValueError: the script's own\n")
