import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pymmperf

ROOT = Path(__file__).resolve().parents[2]


def assert_same_error(call, kind, pattern):
    messages = []
    for backend in ("native", "python"):
        with pymmperf.use_backend(backend), pytest.raises(kind, match=pattern) as caught:
            call()
        messages.append((caught.type, str(caught.value)))
    assert messages[0] == messages[1]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_bytes = [
        x.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format) for x in (actual, expected)
    ]
    assert torch.equal(*[x.view(torch.uint8) if x.numel() else torch.empty(0) for x in as_bytes])


def gradients(model):
    """By name. A parameter that the step did not use counts as having a zero gradient."""
    found = {
        name: torch.zeros(p.shape, dtype=p.dtype) if p.grad is None else p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in found.items()}


def run_python(*arguments, cwd=ROOT, check=True, timeout=600, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def copy_of_the_project(folder):
    """To build from, without leaving anything in the checkout."""
    leftovers = shutil.ignore_patterns("__pycache__", "*.so", "_native.json", "_ascend.json")
    for name in ("pymmperf", "csrc", "cmake", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def golden(name):
    return json.loads((ROOT / "tests" / "support" / "mindspeed_golden.json").read_text())[name]


def attributes(model):
    return {
        name: (sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for name, m in model.named_modules()
    }
