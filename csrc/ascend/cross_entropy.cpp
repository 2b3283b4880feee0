// The softmax cross-entropy kernel pair on NPU tensors. Neither waits for the device.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "../ops/arguments.h"
#include "kernels/launchers.h"
#include "npu.h"

namespace pymmperf::ascend {
namespace {

SoftmaxShape shape_of(const at::Tensor& logits, bool with_entropy) {
  return {logits.size(0), logits.size(1), logits.stride(0), number_of(logits.scalar_type()), with_entropy};
}

at::Tensor softmax_statistics(const at::Tensor& logits, const at::Tensor& labels, double softcap,
                              bool with_entropy) {
  check_rows(logits, labels, softcap);
  const SoftmaxShape shape = shape_of(logits, with_entropy);
  const c10::DeviceGuard on_device(logits.device());
  const at::Tensor statistics =
      at::empty(per_row_shape(logits, with_entropy), logits.options().dtype(at::kFloat));
  if (shape.rows == 0) return statistics;
  enqueue("pymmperf_softmax_statistics",
          [z = address_of("logits", logits), y = address_of("labels", labels),
           out = address_of("statistics", statistics),
           tiling = plan_statistics(chip_of(logits.device()), shape, softcap)](void* stream) {
            pymmperf_softmax_statistics(stream, z, y, out, &tiling);
          });
  return statistics;
}

void softmax_gradient_(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                       double softcap) {
  check_rows(logits, labels, softcap);
  const SoftmaxShape shape = shape_of(logits, check_factors(logits, factors));
  const c10::DeviceGuard on_device(logits.device());
  if (shape.rows == 0) return;
  enqueue("pymmperf_softmax_gradient",
          [z = address_of("logits", logits), y = address_of("labels", labels),
           per_row = address_of("factors", factors),
           tiling = plan_gradient(chip_of(logits.device()), shape, softcap)](void* stream) {
            pymmperf_softmax_gradient(stream, z, y, per_row, &tiling);
          });
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, PrivateUse1, m) {
  m.impl("softmax_statistics", &softmax_statistics);
  m.impl("softmax_gradient_", &softmax_gradient_);
}

}  // namespace pymmperf::ascend
