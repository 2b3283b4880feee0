#!/usr/bin/env bash
# Builds, tests and benchmarks on an NVIDIA GPU with the Python that is there. It installs and downloads nothing.
# Arguments go to the benchmark, as in: bench/run_on_gpu.sh --output results/h100.json
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

stage() {
  echo "== ${SECONDS} s: python $*"
  "$python" "$@"
}

"$python" -c 'import einops, numpy, pytest, torch, tqdm, triton
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} finds no CUDA device")'
stage -m pymmperf build
# A failed test does not cost the measurements: the benchmark checks each result before it times it.
status=0
stage -m pytest tests/cuda || status=$?
stage -m bench --device cuda "$@" || status=$?
echo "== ${SECONDS} s: $([ "$status" = 0 ] && echo "all passed" || echo "some tests FAILED")"
exit "$status"
