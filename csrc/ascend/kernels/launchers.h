// The C functions that join the kernels, which Huawei's compiler builds, to the glue, which the host's does.
// Each puts one kernel on `stream` and returns. All pointers but `tiling` are the device's.
#pragma once

#include "../../core/ascend_tiles.h"

// The second argument of a launch is a pointer in CANN 8.5 and a size in 9.1. A literal 0 is right for both.
#define PYMMPERF_LAUNCHER extern "C" __attribute__((visibility("default"))) void

PYMMPERF_LAUNCHER pymmperf_copy_segments(void* stream, uint8_t* source, uint8_t* pieces, uint8_t* target,
                                         const pymmperf::ascend::CopyTiling* tiling);
PYMMPERF_LAUNCHER pymmperf_softmax_statistics(void* stream, uint8_t* logits, uint8_t* labels,
                                              uint8_t* statistics,
                                              const pymmperf::ascend::SoftmaxTiling* tiling);
PYMMPERF_LAUNCHER pymmperf_softmax_gradient(void* stream, uint8_t* logits, uint8_t* labels, uint8_t* factors,
                                            const pymmperf::ascend::SoftmaxTiling* tiling);
