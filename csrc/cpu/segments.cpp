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

bool is_all_zero_bits(const at::Scalar& value) {
  return !value.isComplex() && value.toDouble() == 0 && !std::signbit(value.toDouble());
}

at::Tensor copy_segments(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                         at::IntArrayRef row_shape, const at::Scalar& fill, double scale) {
  TORCH_CHECK_INDEX(dim >= 0 && dim < source.dim(), "dim ", dim, " is outside shape ", source.sizes());
  TORCH_CHECK_TYPE(table.scalar_type() == at::kLong, "table must be int64, got ", table.scalar_type());
  TORCH_CHECK_VALUE(table.dim() == 2 && table.size(1) == 3 && table.is_contiguous(),
                    "table must be a contiguous [runs, 3], got ", table.sizes());
  const at::ScalarType dtype = source.scalar_type();
  const auto scale_loop = scale == 1 ? nullptr : row_loops(c10::toRealValueType(dtype)).scale;

  const at::IntArrayRef sizes = source.sizes(), strides = source.strides();
  at::DimVector shape(sizes.slice(0, dim));
  shape.append(row_shape.begin(), row_shape.end());
  shape.append(sizes.begin() + dim + 1, sizes.end());
  const at::Tensor target = empty_in_huge_pages(shape, dtype);  // Rejects negative and overflowing shapes.
  if (target.numel() == 0) return target;

  const auto* runs = reinterpret_cast<const Run*>(table.const_data_ptr<int64_t>());
  const int64_t target_rows = c10::multiply_integers(row_shape);
  check_table(runs, table.size(0), sizes[dim], target_rows);
  if (source.numel() == 0) return target.fill_(fill);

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
                         scale_loop,
                         scale,
                         source.is_complex() ? 2 : 1};
  at::parallel_for(0, target.numel(), kBytesPerThread / element_bytes,
                   [&](int64_t begin, int64_t end) { copy.write(begin, end); });
  return target;
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, CPU, m) { m.impl("copy_segments", &copy_segments); }

}  // namespace pymmperf::cpu
