"""bench/run_on_gpu.sh runs these tests with whatever Python a GPU's machine has."""

from tests.support.helpers import run_python

_WITHOUT_OPTIONAL_PACKAGES = """
import sys, pytest
sys.modules.update(dict.fromkeys(["accelerate", "matplotlib", "megatron", "peft", "PIL", "transformers", "yaml"]))
sys.exit(pytest.main(["tests/cuda", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


def test_these_tests_load_without_the_optional_packages():
    listed = run_python("-c", _WITHOUT_OPTIONAL_PACKAGES, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).stdout
    assert "test_ranks_compat.py" in listed and "test_ranks_transformers.py" not in listed
