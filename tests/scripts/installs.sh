#!/usr/bin/env bash
# Installs the last commit in each way that the manual offers, each into a new environment, and runs the native ops
# from outside the checkout. The wheel and the git URL also run the demo, on both ends of the range of transformers.
# Usage: installs.sh PYTHON
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PIP_DISABLE_PIP_VERSION_CHECK=1 PYMMPERF_BACKEND=native
unset PYTHONPATH

cat > check.py <<'CHECK'
import sys, torch, pymmperf
from pymmperf.backend import loader

assert pymmperf.__file__.startswith(sys.prefix) and loader.load().__file__.startswith(sys.argv[1]), loader.load()
hidden, weight, labels = torch.randn(600, 8), torch.randn(2000, 8), torch.randint(2000, (600,))
plain = torch.nn.functional.cross_entropy(hidden @ weight.T, labels)
torch.testing.assert_close(pymmperf.linear_cross_entropy(hidden, weight, labels), plain)
assert pymmperf.pad_segments(torch.arange(3), [1, 2], fill=9).tolist() == [[0, 9], [1, 2]]
assert pymmperf.zigzag_shard(torch.arange(4), rank=0, world_size=2).tolist() == [0, 3]
assert pymmperf.plan_balance([1, 1], [0, 0], 2).loads_after.tolist() == [1, 1]
CHECK

# Each has only the torch that a user brings, and an empty cache.
new_environment() {
  rm -rf environment cache clone
  git clone --quiet "$checkout" clone
  "$python" -m venv environment
  pip install --no-compile "$(grep '^torch==' clone/requirements-demo.txt)"
}
pip() { "$scratch/environment/bin/python" -m pip --quiet "$@"; }
export PYMMPERF_CACHE_DIR=$scratch/cache

# Takes the way's name, and the folder that the library must come from.
check() {
  rm -rf clone
  environment/bin/python check.py "$scratch/$2"
  environment/bin/pymmperf info > /dev/null
  test -f environment/lib/python*/site-packages/pymmperf/py.typed
  echo "ok: $1"
}

# The copy has the demo's model and samples, but not the package.
mkdir demo
git -C "$checkout" archive HEAD examples bench | tar -x -C demo
check_demo() {
  for release in "$(grep '^transformers==' "$checkout/requirements-demo.txt")" transformers==4.57.0; do
    pip install --no-compile "$release" tqdm
    environment/bin/python demo/examples/train_vlm.py --steps 1 > /dev/null
    echo "ok: its demo, with $release"
  done
}

new_environment
pip install "setuptools>=70.1" ninja build
pip wheel --no-build-isolation --no-deps --wheel-dir dist ./clone
environment/bin/python -m build --sdist --outdir dist clone > /dev/null

new_environment
pip install dist/*.whl
PATH=/nonexistent environment/bin/python check.py "$scratch/environment"
check "a wheel, with no compiler on the PATH" environment
check_demo
test ! -e cache

new_environment
pip install dist/*.tar.gz
check "an sdist" cache

new_environment
(cd clone && pip install .)
check "pip install ." cache

new_environment
pip install "git+file://$scratch/clone"
check "a git URL" cache
check_demo
