"""Compiles the kernels for GPUs that are not here, and prints what came out as JSON.

The real host code prepares each launch, so the kernels are specialised exactly as they would be on a GPU.
It runs as a process of its own, because a process either interprets Triton or compiles it.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pymmperf.backend.cuda import scale, segments, softmax
from pymmperf.backend.cuda.launch import WARPS

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def launches():
    labels, table = torch.zeros(2, dtype=torch.int64), torch.tensor([[1, 0, 1]])

    def copy(dtype, width, scale=1.0, rows=3):
        return partial(segments.copy_segments, torch.empty(2, width, dtype=dtype), table, 0, 1, [rows], 0, scale)

    for name, dtype in FLOATS.items():
        # An odd vocabulary, whose rows start at odd addresses.
        logits, factors = torch.empty(2, 151_655, dtype=dtype), torch.empty(2, 4, dtype=dtype)
        factors = factors if dtype == torch.float64 else factors.float()
        for cap, suffix in ((0.0, ""), (30.0, " capped")):
            yield f"statistics {name}{suffix}", partial(softmax.statistics, logits, labels, cap)
            yield f"gradient {name}{suffix}", partial(softmax.gradient_, logits, labels, factors, cap)
        if name in ("fp32", "bf16"):
            yield f"statistics {name} entropy", partial(softmax.statistics, logits, labels, 0.0, True)
            yield f"gradient {name} entropy", partial(softmax.gradient_, logits, labels, torch.empty(2, 5), 0.0)
        yield f"scale {name}", partial(scale.scale_rows_, torch.empty(2, 3584, dtype=dtype), torch.ones(2))
        yield f"copy {name} scaled", copy(dtype, 3584, 0.25)
    yield "unnormalized bf16", partial(softmax.unnormalized_gradient_, torch.empty(2, 151_655).bfloat16(), labels)
    yield "copy aligned", copy(torch.bfloat16, 3584)
    yield "copy aligned integers", copy(torch.int16, 3584)
    yield "copy odd bytes", copy(torch.uint8, 3)
    yield "copy odd scaled", copy(torch.bfloat16, 3, 0.25)
    yield "copy odd, 2**31 units", copy(torch.uint8, 3, rows=1 << 30)  # The memory is never touched.


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.run([CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    return {
        **{name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)},
        "shared": compiled.metadata.shared,
        "ptx": compiled.asm["ptx"],
    }


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled, results = [], {}

    def compile_only(kernel, programs, *arguments, **constants):
        compiled.append(kernel.run(*arguments, **constants, num_warps=WARPS, grid=(programs,), warmup=True))

    for module in (scale, segments, softmax):
        module.launch, module.check_device = compile_only, lambda *_: None
    for name, launch in launches():
        launch()
        results[name] = describe(compiled.pop())
    print(json.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]))
