// Dividing the work of the AscendC kernels among a chip's vector cores, in tiles that fit their buffers.
#pragma once

#include <vector>

#include "ascend_tiles.h"
#include "segments.h"

namespace pymmperf::ascend {

struct Chip {
  // `architecture` is the number in the compiler's --npu-arch, such as 2201.
  Chip(int64_t architecture, int64_t vector_cores);

  int32_t cores;
  int32_t buffer_bytes;  // What a kernel may use of one core's on-chip buffer.
};

// The source is [slabs, source_rows, row_bytes] with its slabs `source_stride` bytes apart.
struct CopyShape {
  int64_t slabs, source_stride, source_rows, target_rows, row_bytes;
};

struct CopyPlan {
  CopyTiling tiling;          // With a fill of zero bits.
  std::vector<Piece> pieces;  // To be sent to the device, unless they are few.
};

// The target must not be empty. Checks the table.
CopyPlan plan_copy(const Chip& chip, const CopyShape& shape, const Run* runs, int64_t run_count,
                   Number number, float scale);

struct SoftmaxShape {
  int64_t rows, columns, row_stride;
  Number number;
  bool with_entropy = false;
};

// Neither rows nor columns may be 0.
SoftmaxTiling plan_statistics(const Chip& chip, const SoftmaxShape& shape, double softcap);
SoftmaxTiling plan_gradient(const Chip& chip, const SoftmaxShape& shape, double softcap);

}  // namespace pymmperf::ascend
