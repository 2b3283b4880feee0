#include "row_loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define PYMMPERF_VECTOR_BYTES 32
#include "row_loops_body.h"

namespace pymmperf::cpu {
constexpr InstructionSet kAvx2 = instruction_set_named("avx2");
}

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
