// The segment copy on CPU tensors. Threads share the target evenly, however uneven the runs are.
#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <cmath>

#include "../ops/arguments.h"
#include "host.h"
#include "segment_copy.h"

namespace pymmperf::cpu {
namespace {

constexpr int64_t kBytesPerThread = 128 << 10;
// Below this the data is likely to be in a cache, where memcpy is faster.
constexpr size_t kPrefetchFromBytes = 4 << 20;

bool is_all_zero_bits(const at::Scalar& value) {
  return !value.isComplex() && value.toDouble() == 0 && !std::signbit(value.toDouble());
}

void write_target(const at::Tensor& source, const at::Tensor& table, int64_t dim, const at::Tensor& target,
                  int64_t target_rows, const at::Scalar& fill, double scale) {
  const at::ScalarType dtype = source.scalar_type();
  const at::IntArrayRef sizes = source.sizes(), strides = source.strides();
  const auto scale_loop = scale == 1 ? nullptr : row_loops(c10::toRealValueType(dtype)).scale;
  const Run* runs = checked_runs(table, sizes[dim], target_rows);
  if (source.numel() == 0 || target.numel() == 0) {
    target.fill_(fill);
    return;
  }

  const int64_t element_bytes = source.element_size();
  at::Tensor fill_pattern;
  if (!is_all_zero_bits(fill)) {
    fill_pattern = empty_in_huge_pages({SegmentCopy::kFillBytes / element_bytes}, dtype).fill_(fill);
  }
  const SegmentCopy copy{static_cast<const char*>(source.const_data_ptr()),
                         static_cast<char*>(target.data_ptr()),
                         StridedIndex(sizes.data(), strides.data(), dim),
                         StridedIndex(sizes.data() + dim, strides.data() + dim, source.dim() - dim),
                         element_bytes,
                         c10::multiply_integers(sizes.slice(dim + 1)),
                         target_rows,
                         runs,
                         table.size(0),
                         fill_pattern.defined() ? static_cast<const char*>(fill_pattern.data_ptr()) : nullptr,
                         target.nbytes() >= kPrefetchFromBytes ? instruction_set().prefetching_copy : nullptr,
                         scale_loop,
                         scale,
                         source.is_complex() ? 2 : 1};
  at::parallel_for(0, target.numel(), kBytesPerThread / element_bytes,
                   [&](int64_t begin, int64_t end) { copy.write(begin, end); });
}

at::Tensor copy_segments(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                         at::IntArrayRef row_shape, const at::Scalar& fill, double scale) {
  const int64_t rows = checked_rows(row_shape);
  at::Tensor target = empty_in_huge_pages(target_shape(source, dim, row_shape), source.scalar_type());
  write_target(source, table, dim, target, rows, fill, scale);
  return target;
}

void copy_segments_into(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                        const at::Tensor& target, const at::Scalar& fill, double scale) {
  check_target(source, table, dim, target);
  write_target(source, table, dim, target, target.size(dim), fill, scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, CPU, m) {
  m.impl("copy_segments", &copy_segments);
  m.impl("copy_segments_into", &copy_segments_into);
}

}  // namespace pymmperf::cpu
