#include "row_loops.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#define PYMMPERF_BASELINE_NAME "neon"
#else
#define PYMMPERF_BASELINE_NAME "baseline"
#endif

#define PYMMPERF_VECTOR_BYTES 16
#include "row_loops_body.h"

namespace pymmperf::cpu {
constexpr InstructionSet kBaseline = instruction_set_named(PYMMPERF_BASELINE_NAME);
}
