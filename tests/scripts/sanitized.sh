#!/usr/bin/env bash
# Builds the whole native library with the address and undefined-behaviour sanitizers, and runs the ops' tests on it.
# Usage: sanitized.sh PYTHON [pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
folder=$PWD/build/sanitized
mkdir -p "$folder"

# Last, so that they override the recipe's. torch's own classes have no type information for the vptr check.
cat > "$folder/g++" <<'COMPILER'
#!/bin/sh
exec g++ "$@" -O1 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all
COMPILER
chmod +x "$folder/g++"
export CXX=$folder/g++ PYMMPERF_CACHE_DIR=$folder/cache
"$python" -c "from pymmperf.backend import library; library.find_or_build()"

# Python itself is not instrumented: the runtime has to come first, and must find the C++ library to follow exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
# A report goes straight to the terminal, since it ends the process before pytest could show it.
exec "$python" -m pytest --capture=sys tests/scripts/sanitizer_canary.py tests/ops/properties \
  tests/ops/test_{cpu_kernels,segments,zigzag,rank_table,token_plan,limits,cross_entropy}.py "${@:2}"
