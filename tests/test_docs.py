import re

from tests.helpers import ROOT


def test_the_api_pages_examples_run(backend):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    assert len(blocks) >= 4
    exec("\n".join(blocks), {})
