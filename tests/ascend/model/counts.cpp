// Counts one launch's traffic through global memory, without touching a tensor.
// Arguments: the architecture, the vector cores, the bytes of on-chip buffer. The input is one of
//   copy SCALE SOURCE_ROWS TARGET_ROWS ROW_BYTES RUNS, then each run's source, target and length
//   statistics|gradient ROWS COLUMNS
// of bf16 numbers. Prints, for each core, the bytes that it reads, writes, and reads with the scalar pipe.
#include <iostream>

#include "ascend/kernels/launchers.h"
#include "chip.h"
#include "core/ascend_tiling.h"

using namespace pymmperf;
using namespace pymmperf::ascend;

int main(int, char** arguments) {
  model::settings = {uint32_t(std::stoul(arguments[2])), uint32_t(std::stoul(arguments[3])), true};
  const Chip chip(std::stol(arguments[1]), model::settings.cores);
  std::string kernel;
  std::cin >> kernel;
  if (kernel == "copy") {
    float scale;
    size_t count;
    CopyShape shape{1, 0, 0, 0, 0};
    std::cin >> scale >> shape.source_rows >> shape.target_rows >> shape.row_bytes >> count;
    std::vector<Run> runs(count);
    for (Run& run : runs) std::cin >> run.source >> run.target >> run.length;
    CopyPlan plan = plan_copy(chip, shape, runs.data(), count, scale == 1 ? kBytes : kBFloat16, scale);
    pymmperf_copy_segments(nullptr, nullptr, reinterpret_cast<uint8_t*>(plan.pieces.data()), nullptr,
                           &plan.tiling);
  } else {
    SoftmaxShape shape{0, 0, 0, kBFloat16};
    std::cin >> shape.rows >> shape.columns;
    shape.row_stride = shape.columns;
    std::vector<uint8_t> zeros(shape.rows * kValuesPerRow * sizeof(float));
    const bool is_gradient = kernel == "gradient";
    const SoftmaxTiling tiling = (is_gradient ? plan_gradient : plan_statistics)(chip, shape, 0);
    (is_gradient ? pymmperf_softmax_gradient : pymmperf_softmax_statistics)(nullptr, nullptr, zeros.data(),
                                                                            zeros.data(), &tiling);
  }
  for (const model::Traffic& core : model::traffic) {
    std::cout << core.read << " " << core.written << " " << core.scalar_read << "\n";
  }
}
