// The segment copy on NPU tensors.
#include <ATen/ATen.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <cstring>

#include "../ops/arguments.h"
#include "kernels/launchers.h"
#include "npu.h"

namespace pymmperf::ascend {
namespace {

// In elements, if the kernel can read `source` where it is: contiguous from `dim` on, in evenly spaced slabs.
std::optional<int64_t> slab_stride(const at::Tensor& source, int64_t dim) {
  std::optional<int64_t> between_slabs;
  int64_t expected = 1;
  for (int64_t i = source.dim() - 1; i >= 0; --i) {
    if (source.size(i) == 1) continue;
    if (i < dim && !between_slabs) between_slabs = expected = source.stride(i);
    if (source.stride(i) != expected) return std::nullopt;
    expected *= source.size(i);
  }
  return between_slabs.value_or(0);
}

void write_fill(const at::Scalar& fill, at::ScalarType dtype, CopyTiling& tiling) {
  if (fill.isIntegral(true) && fill.toLong() == 0) return;
  const int64_t count = sizeof(tiling.fill) / c10::elementSize(dtype);
  std::memcpy(tiling.fill, at::full({count}, fill, at::dtype(dtype)).const_data_ptr(), sizeof(tiling.fill));
}

// From pinned memory, so that the transfer joins the queue instead of waiting for it to empty.
at::Tensor send_to(at::Device device, const std::vector<Piece>& pieces) {
  if (pieces.empty()) return {};
  const int64_t words = pieces.size() * kWordsPerPiece;
  const at::Tensor staged = at::empty({words}, at::dtype(at::kLong).pinned_memory(true));
  std::memcpy(staged.data_ptr(), pieces.data(), staged.nbytes());
  return staged.to(device, at::kLong, /*non_blocking=*/true);
}

void write_target(const at::Tensor& given, const at::Tensor& table, int64_t dim, const at::Tensor& target,
                  int64_t target_rows, const at::Scalar& fill, double scale) {
  const at::ScalarType dtype = given.scalar_type();
  const Number number = scale == 1 ? kBytes : number_of(c10::toRealValueType(dtype));
  const Run* runs = checked_runs(table, given.size(dim), target_rows);
  TORCH_CHECK_VALUE(given.device().is_privateuseone(), "source must be on an NPU, got ", given.device());
  if (target.numel() == 0) return;

  at::Tensor source = in_plain_format(given);
  if (source.numel() > 0 && !slab_stride(source, dim)) source = source.contiguous();
  const at::IntArrayRef sizes = source.sizes();
  const int64_t element_bytes = source.element_size();
  const CopyShape shape{c10::multiply_integers(sizes.slice(0, dim)),
                        slab_stride(source, dim).value_or(0) * element_bytes, sizes[dim], target_rows,
                        c10::multiply_integers(sizes.slice(dim + 1)) * element_bytes};
  CopyPlan plan = plan_copy(chip_of(source.device()), shape, runs, table.size(0), number, scale);
  write_fill(fill, dtype, plan.tiling);
  // Temporaries may be freed before the launch: the allocator reuses memory only later on the same stream.
  const at::Tensor pieces = send_to(source.device(), plan.pieces);
  enqueue("pymmperf_copy_segments", [from = address_of("source", source), table = address_of("table", pieces),
                                     to = address_of("target", target), tiling = plan.tiling](void* stream) {
    pymmperf_copy_segments(stream, from, table, to, &tiling);
  });
}

at::Tensor copy_segments(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                         at::IntArrayRef row_shape, const at::Scalar& fill, double scale) {
  const c10::DeviceGuard on_device(source.device());
  const int64_t rows = checked_rows(row_shape);
  at::Tensor target = at::empty(target_shape(source, dim, row_shape), source.options());
  write_target(source, table, dim, target, rows, fill, scale);
  return target;
}

void copy_segments_into(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                        const at::Tensor& target, const at::Scalar& fill, double scale) {
  const c10::DeviceGuard on_device(source.device());
  check_target(source, table, dim, target);
  write_target(source, table, dim, target, target.size(dim), fill, scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, PrivateUse1, m) {
  m.impl("copy_segments", &copy_segments);
  m.impl("copy_segments_into", &copy_segments_into);
}

}  // namespace pymmperf::ascend
