"""The manual's examples."""

import re

import pytest

from tests.helpers import ROOT
from tests.ranks import on_ranks


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("page", ["api.md", "migration.md", "balancing.md", "losses.md", "transformers.md"])
def test_in_one_process(backend, page, monkeypatch):
    monkeypatch.setattr("pymmperf.integrations.transformers.registry._registered", {})  # A page registers a family.
    run_examples(page)


@on_ranks(4)
def test_the_layouts_page():
    run_examples("layouts.md")


@on_ranks(4)
def test_the_losses_page():
    run_examples("losses.md")
