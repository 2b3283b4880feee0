#include "row_loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define PYMMPERF_VECTOR_BYTES 64
#include "row_loops_body.h"

namespace pymmperf::cpu {
constexpr InstructionSet kAvx512 = instruction_set_named("avx512");
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
