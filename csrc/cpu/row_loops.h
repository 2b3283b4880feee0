// The inner loops of the CPU kernels. They use no torch headers, and are compiled once per instruction set.
#pragma once

#include <cstdint>

namespace pymmperf::cpu {

enum FloatType { kFloat32, kFloat64, kBFloat16, kFloat16, kFloatTypeCount };

// csrc/ops/schemas.cpp defines the `statistics` and `factors`: doubles for kFloat64, otherwise floats.
// Loop 0 of each pair has four of them, and loop 1 also the entropy's.
struct RowLoops {
  void (*statistics[2])(const void* logits, int64_t count, int64_t label, double softcap, void* statistics);
  void (*gradient[2])(void* logits, int64_t count, int64_t label, double softcap, const void* factors);
  void (*scale)(const void* source, void* target, int64_t count, double scale);
};

struct InstructionSet {
  const char* name;
  // Faster than memcpy for data that comes from main memory.
  void (*prefetching_copy)(const char* source, char* target, int64_t bytes);
  RowLoops loops[kFloatTypeCount];
};

extern const InstructionSet kBaseline;  // SSE2 on x86-64, NEON on aarch64.
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

}  // namespace pymmperf::cpu
