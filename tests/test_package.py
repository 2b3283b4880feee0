"""The package as a whole: its surface, its layers and its wheel."""

import ast
import importlib
import inspect
import re
import shutil
import zipfile

import pymmperf
from pymmperf.backend import library
from tests.support.helpers import ROOT, copy_of_the_project, run_python

LAYERS = [
    "cli",
    "compat",
    "integrations",
    "layouts",
    "balance",
    "loss",
    "context_parallel",
    "distributed",
    "ops",
    "backend",
    "_utils",
]


def test_the_public_names():
    assert set(pymmperf.__all__) == {
        *("set_backend", "use_backend", "active_backend", "linear_cross_entropy", "plan_balance", "Plan"),
        *("take_segments", "pad_segments", "unpad_segments", "zigzag_shard", "zigzag_restore", "patch_model"),
        *("balance_encoder", "EncoderSpec", "Rows", "CostModel", "balance_samples", "Media", "BalanceReport"),
        *("ModuleLayouts", "bind_megatron", "ragged_all_gather", "ragged_split"),
        *("causal_lm_loss", "loss_denominator", "SequenceSharding", "shard_batch", "ulysses_attention"),
        *("linear_log_probs", "TokenMetrics"),
        *("SampleBalancer", "find_documents", "Documents"),
        *("register_family", "ModelFamily", "Tower", "Modality"),
        *("Denominator", "EncoderBalancer", "Joined", "Layout", "PatchHandle", "TokenReport"),
    }


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    package = ROOT / "pymmperf"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    for position, layer in enumerate(LAYERS):
        for path in (package / layer).rglob("*.py"):
            used = {
                name.partition(".")[2].split(".")[0] for name in imported_modules(path) if name.startswith("pymmperf")
            }
            assert used <= set(LAYERS[position:]), path


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_compat_uses_only_the_open_names_of_other_layers():
    sources = {path: path.read_text() for path in (ROOT / "pymmperf").rglob("*.py")}
    adapters = [path for path in sources if "compat" in path.relative_to(ROOT).parts]
    elsewhere = [text for path, text in sources.items() if path not in adapters]
    private = {
        name for text in elsewhere for name in re.findall(r"(?:def |self\.|^)(_[a-zA-Z]\w*)", text, re.MULTILINE)
    }
    assert adapters and private
    for path in adapters:
        imported = [name.split(".")[2:] for name in imported_modules(path) if re.match(r"pymmperf\.(?!compat)", name)]
        assert not [parts for parts in imported if any(map(is_private, parts))], path
        attributes = [node for node in ast.walk(ast.parse(sources[path])) if isinstance(node, ast.Attribute)]
        assert not [node.attr for node in attributes if node.attr in private and ast.unparse(node.value) != "self"], (
            path
        )

        # A subclass could reach private members through `self`.
        module = importlib.import_module(
            ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        )
        for kind in (
            kind for kind in vars(module).values() if inspect.isclass(kind) and kind.__module__ == module.__name__
        ):
            for base in (base for base in kind.__mro__ if re.match(r"pymmperf\.(?!compat)", base.__module__)):
                inherited = set(re.findall(r"(?:def |self\.)(_[a-zA-Z]\w*)", inspect.getsource(base)))
                assert not inherited & set(re.findall(r"\w+", inspect.getsource(kind))), kind


def test_no_test_imports_from_a_test_file():
    """Shared code belongs in tests/support."""
    imports = [(path.name, name) for path in (ROOT / "tests").rglob("*.py") for name in imported_modules(path)]
    assert imports and not [(file, name) for file, name in imports if re.match(r"tests\.(\w+\.)*test_", name)]


def test_the_core_has_no_torch_headers():
    sources = list((ROOT / "csrc" / "core").iterdir())
    assert sources and not [path for path in sources if re.search("#include <(torch|ATen|c10)/", path.read_text())]


# Only preprocesses, which finds every header, and links by copying the library that the same recipe has built.
# `make test-ascend` and `make test-installs` compile a wheel in full.
QUICK_COMPILER = """#!/bin/bash
case " $* " in
  *" -c "*) exec c++ "$@" -E ;;
  *" -shared "*) while [[ $1 != -o ]]; do shift; done; exec cp "$BUILT_LIBRARY" "$2" ;;
esac
exec c++ "$@"
"""


def test_a_wheel_runs_the_native_ops_outside_the_checkout_without_a_compiler(tmp_path):
    source, site = copy_of_the_project(tmp_path / "source"), tmp_path / "site"
    compiler = tmp_path / "g++"
    compiler.write_text(QUICK_COMPILER)
    compiler.chmod(0o755)
    options = "--no-build-isolation", "--no-deps", "--no-index", "-w", tmp_path
    run_python("-m", "pip", "wheel", *options, source, CXX=compiler, BUILT_LIBRARY=library.find_or_build())
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "pymmperf" / "py.typed").exists() and (site / "pymmperf/csrc/cpu/row_loops.h").exists()

    script = """
import sys, torch, pymmperf
from pymmperf.backend import loader
assert pymmperf.__file__.startswith(sys.argv[1]) and loader.load().__file__.startswith(sys.argv[1])
print(pymmperf.take_segments(torch.arange(4), [2], [2]).tolist(), pymmperf.plan_balance([1, 1], [0, 0], 2).moved_share)
print(round(pymmperf.linear_cross_entropy(torch.ones(1, 2), torch.ones(2, 2), torch.tensor([0])).item(), 4))
"""
    environment = {
        "PYTHONPATH": site,
        "PYMMPERF_BACKEND": "native",
        "PYMMPERF_CACHE_DIR": tmp_path / "cache",
        "PATH": "",
    }
    assert run_python("-c", script, site, cwd=tmp_path, **environment).stdout == "[2, 3] 0.5\n0.6931\n"
    assert not (tmp_path / "cache").exists()
