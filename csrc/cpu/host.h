// What the CPU kernels need from the machine: the loops for its instruction set, and large buffers.
#pragma once

#include <ATen/core/Tensor.h>

#include "row_loops.h"

namespace pymmperf::cpu {

// Fewer are not worth another thread.
constexpr int64_t kLogitsPerThread = 16384;

const InstructionSet& instruction_set();

// Throws for anything but fp32, fp64, bf16 and fp16.
const RowLoops& row_loops(at::ScalarType dtype);

// at::empty, in huge pages where Linux grants them. Faulting in 4 KiB pages costs more than the copy or
// product that first fills a large buffer.
at::Tensor empty_in_huge_pages(at::IntArrayRef shape, at::ScalarType dtype);

}  // namespace pymmperf::cpu
