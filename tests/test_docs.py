"""The manual's examples and links."""

import ast
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pymmperf
from pymmperf.layouts.config import read_layouts
from tests.support import tiny_qwen
from tests.support.helpers import ROOT
from tests.support.ranks import on_ranks
from tests.support.stock_trainer import job
from tests.support.training import assert_same_gradients

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
NEEDS_RANKS = re.compile("# on four ranks", re.IGNORECASE)


def examples(page, need_ranks=False, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    return "\n".join(block for block in blocks if bool(NEEDS_RANKS.search(block)) == need_ranks)


# The later examples of the layouts page go on from its first, which needs ranks.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in ("layouts.md", "training-loop.md")]
)
def test_in_one_process(backend, page, monkeypatch, tmp_path):
    monkeypatch.setattr("pymmperf.integrations.transformers.registry._registered", {})  # A page registers a family.
    monkeypatch.chdir(tmp_path)
    exec(examples(page), names := {})
    if page == "migration.md":
        assert names["switch"].is_active
        names["switch"].remove()


def test_the_layouts_config(tmp_path):
    (path := tmp_path / "model.yaml").write_text(examples("layouts.md", language="yaml"))
    assert read_layouts(path)["text_decoder"] == {"tp": 4, "pp": 2}


@on_ranks(4)
def test_on_four_ranks():
    exec(examples("layouts.md", True) + examples("layouts.md"), {})
    exec(examples("losses.md"), {})
    names = {}
    exec(examples("transformers.md", True), names)
    assert all(parameter.grad is not None for parameter in names["model"].parameters())


@on_ranks(4)
def test_the_trainers_example():
    with job() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(examples("trainers.md", True), {})


@on_ranks(2)
def test_the_readmes_before_and_after():
    lines = examples("README.md", language="diff").splitlines()
    models = []
    for marks in (" -", " +"):
        names = {
            "Qwen2_5_VLForConditionalGeneration": mock.Mock(
                from_pretrained=lambda name: tiny_qwen.tiny_model().train()
            ),
            "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
            "batch": tiny_qwen.make_batch(dist.get_rank(), [(1, 4, 4)] * (1 + 2 * dist.get_rank())),
            "name": "",
            "pymmperf": pymmperf,
        }
        exec("\n".join(line[1:] for line in lines if line[0] in marks), names)
        models.append(names["model"].module)
    assert ["forward" in vars(model) for model in models] == [False, True]
    assert_same_gradients(*models, 2e-5)


@on_ranks(2)
@pytest.mark.parametrize("index, balancer", [(0, "handle"), (1, "balancer")])
def test_the_training_loops_move_work_and_keep_the_weights(index, balancer):
    script = re.findall(r"```python\n(.*?)```", PAGES["training-loop.md"].read_text(), re.DOTALL)[index]
    unbalanced = script.replace("balance_tokens=True", "balance_encoder=False, fuse_loss=False")
    unbalanced = unbalanced.replace("model.encoder, spec", "Encoder(), spec").replace(", handle.tokens.total", "")
    unbalanced = unbalanced.replace("Parallel(model)", "Parallel(model, find_unused_parameters=True)")
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        exec(script, ours := {})
        exec(unbalanced, theirs := {})
    assert ours[balancer].total.items_moved > 0 == theirs[balancer].total.items_moved
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict())


def test_the_reference_lists_every_public_name_and_the_index_every_page():
    listed = dict(re.findall(r"\[`([\w.]+)`\]\(\.\./(.*?)\)", PAGES["api.md"].read_text()))
    assert set(pymmperf.__all__) <= set(listed)
    for name, path in listed.items():
        assert re.search(rf"^(def|class) {name.rpartition('.')[2]}\b", (ROOT / path).read_text(), re.MULTILINE), name
    assert set(re.findall(r"([\w-]+\.md)\)", PAGES["index.md"].read_text())) == set(PAGES) - {"index.md"}


def test_the_guides_are_short():
    guides = PAGES["index.md"].read_text().partition("## Guides")[2].partition("If you get")[0]
    assert 1000 < sum(len(PAGES[page].read_text().split()) for page in re.findall(r"\((.*?\.md)\)", guides)) < 6000


def test_each_message_of_the_troubleshooting_page_is_in_the_source():
    messages = []
    for path in (ROOT / "pymmperf").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in set(nodes) - docstrings:
            if isinstance(node, ast.JoinedStr):
                messages.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                messages.append(node.value)
    quoted, source = (
        re.findall(r"^\| `(.*?)` \|", PAGES["troubleshooting.md"].read_text(), re.MULTILINE),
        "\n".join(messages),
    )
    assert len(quoted) > 40 and [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
