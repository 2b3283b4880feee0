#!/usr/bin/env bash
# Cross-compiles the native library for aarch64, the usual host of Ascend cards, and runs the ops' tests under qemu
# with Arm builds of Python and torch. Needs Debian 12 with g++-aarch64-linux-gnu and qemu-user.
# Usage: aarch64.sh PYTHON [pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
folder=$PWD/build/aarch64
root=$folder/root

if [[ ! -e $folder/ready ]]; then
  mkdir -p "$folder"/apt/{lists,archives}/partial "$root" && touch "$folder/apt/status"
  # With a state of its own, apt fetches the Arm packages without installing anything.
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status" -o "Dir::Cache=$folder/apt"
    -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6 libgomp1
  for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
  # Later Arm builds of torch on PyPI bring CUDA.
  "$python" -m pip install --quiet --no-compile --target "$folder/site" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
    torch==2.7.1 numpy markupsafe
  "$python" -m pip install --quiet --no-compile --target "$folder/site" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    einops filelock fsspec hypothesis jinja2 networkx pytest setuptools sympy tqdm typing-extensions
  touch "$folder/ready"
fi

# Under this name, so that the processes which Python starts are emulated too.
cat > "$folder/python" <<PYTHON
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "$folder/python" -E PYTHONHOME="$root/usr" "$root/usr/bin/python3.11" "\$@"
PYTHON
cat > "$folder/g++" <<COMPILER
#!/bin/sh
exec aarch64-linux-gnu-g++ "\$@" -I"$root/usr/include/python3.11" -idirafter "$root/usr/include"
COMPILER
chmod +x "$folder/python" "$folder/g++"
export CXX=$folder/g++ PYTHONPATH=$PWD:$folder/site PYMMPERF_CACHE_DIR=$folder/cache PROPERTY_EXAMPLES=20
"$folder/python" -m pymmperf build
exec "$folder/python" -m pytest tests/ops/properties tests/ops/test_{cpu_kernels,segments,zigzag,rank_table}.py "${@:2}"
