// The segment copy on CPU tensors. Threads share the target evenly, however uneven the runs are.
#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <cmath>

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

at::DimVector target_shape(const at::Tensor& source, int64_t dim, at::IntArrayRef row_shape) {
  const at::IntArrayRef sizes = source.sizes();
  TORCH_CHECK_INDEX(dim >= 0 && dim < source.dim(), "dim ", dim, " is outside shape ", sizes);
  at::DimVector shape(sizes.slice(0, dim));
  shape.append(row_shape.begin(), row_shape.end());
  shape.append(sizes.begin() + dim + 1, sizes.end());
  return shape;
}

void write_target(const at::Tensor& source, const at::Tensor& table, int64_t dim, const at::Tensor& target,
                  int64_t target_rows, const at::Scalar& fill, double scale) {
  TORCH_CHECK_TYPE(table.scalar_type() == at::kLong, "table must be int64, got ", table.scalar_type());
  TORCH_CHECK_VALUE(table.dim() == 2 && table.size(1) == 3 && table.is_contiguous(),
                    "table must be a contiguous [runs, 3], got ", table.sizes());
  const at::ScalarType dtype = source.scalar_type();
  const at::IntArrayRef sizes = source.sizes(), strides = source.strides();
  const auto scale_loop = scale == 1 ? nullptr : row_loops(c10::toRealValueType(dtype)).scale;
  const auto* runs = static_cast<const Run*>(table.const_data_ptr());
  check_table(runs, table.size(0), sizes[dim], target_rows);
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
  int64_t rows = 1;
  for (int64_t size : row_shape) {
    TORCH_CHECK_VALUE(size >= 0 && !__builtin_mul_overflow(rows, size, &rows), "invalid row_shape ",
                      row_shape);
  }
  at::Tensor target = empty_in_huge_pages(target_shape(source, dim, row_shape), source.scalar_type());
  write_target(source, table, dim, target, rows, fill, scale);
  return target;
}

void copy_segments_into(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                        const at::Tensor& target, const at::Scalar& fill, double scale) {
  const int64_t rows = target.size(dim);
  TORCH_CHECK_TYPE(target.scalar_type() == source.scalar_type(), "target is ", target.scalar_type(),
                   ", but source is ", source.scalar_type());
  TORCH_CHECK_VALUE(target.sizes().equals(target_shape(source, dim, rows)) && target.is_contiguous(),
                    "target must be contiguous and match source ", source.sizes(), ", got ", target.sizes());
  TORCH_CHECK_VALUE(!target.is_alias_of(source) && !target.is_alias_of(table),
                    "target shares memory with an input");
  write_target(source, table, dim, target, rows, fill, scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, CPU, m) {
  m.impl("copy_segments", &copy_segments);
  m.impl("copy_segments_into", &copy_segments_into);
}

}  // namespace pymmperf::cpu
