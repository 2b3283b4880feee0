// Checks of the kernels' arguments, which are the same on every device.
#pragma once

#include <ATen/core/Tensor.h>

#include "../core/segments.h"

namespace pymmperf {

inline at::DimVector target_shape(const at::Tensor& source, int64_t dim, at::IntArrayRef row_shape) {
  const at::IntArrayRef sizes = source.sizes();
  TORCH_CHECK_INDEX(dim >= 0 && dim < source.dim(), "dim ", dim, " is outside shape ", sizes);
  at::DimVector shape(sizes.slice(0, dim));
  shape.append(row_shape.begin(), row_shape.end());
  shape.append(sizes.begin() + dim + 1, sizes.end());
  return shape;
}

inline int64_t checked_rows(at::IntArrayRef row_shape) {
  int64_t rows = 1;
  for (int64_t size : row_shape) {
    TORCH_CHECK_VALUE(size >= 0 && !__builtin_mul_overflow(rows, size, &rows), "invalid row_shape ",
                      row_shape);
  }
  return rows;
}

// Each is inside both tensors.
inline const Run* checked_runs(const at::Tensor& table, int64_t source_rows, int64_t target_rows) {
  TORCH_CHECK_TYPE(table.scalar_type() == at::kLong, "table must be int64, got ", table.scalar_type());
  TORCH_CHECK_VALUE(table.dim() == 2 && table.size(1) == 3 && table.is_contiguous(),
                    "table must be a contiguous [runs, 3], got ", table.sizes());
  TORCH_CHECK_VALUE(table.is_cpu(), "table must be on the CPU, got ", table.device());
  const auto* runs = static_cast<const Run*>(table.const_data_ptr());
  check_table(runs, table.size(0), source_rows, target_rows);
  return runs;
}

inline void check_beside(const char* name, const at::Tensor& tensor, const at::Tensor& first) {
  TORCH_CHECK_VALUE(tensor.device() == first.device(), name, " must be on ", first.device(), ", got ",
                    tensor.device());
}

inline void check_target(const at::Tensor& source, const at::Tensor& table, int64_t dim,
                         const at::Tensor& target) {
  check_beside("target", target, source);
  TORCH_CHECK_TYPE(target.scalar_type() == source.scalar_type(), "target is ", target.scalar_type(),
                   ", but source is ", source.scalar_type());
  TORCH_CHECK_VALUE(
      target.sizes().equals(target_shape(source, dim, target.size(dim))) && target.is_contiguous(),
      "target must be contiguous and match source ", source.sizes(), ", got ", target.sizes());
  TORCH_CHECK_VALUE(!target.is_alias_of(source) && !target.is_alias_of(table),
                    "target shares memory with an input");
}

inline at::ScalarType accumulation_dtype(const at::Tensor& logits) {
  return logits.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Of the statistics and of the factors.
inline at::DimVector per_row_shape(const at::Tensor& logits, bool with_entropy) {
  return {logits.size(0), with_entropy ? 5 : 4};
}

inline void check_rows(const at::Tensor& logits, const at::Tensor& labels, double softcap) {
  TORCH_CHECK_VALUE(logits.dim() == 2 && logits.size(1) > 0, "logits must be [rows, columns > 0], got ",
                    logits.sizes());
  TORCH_CHECK_VALUE((logits.size(1) == 1 || logits.stride(1) == 1) &&
                        (logits.size(0) <= 1 || logits.stride(0) >= logits.size(1)),
                    "each row of logits must be contiguous and apart from the others, got strides ",
                    logits.strides());
  check_beside("labels", labels, logits);
  TORCH_CHECK_TYPE(labels.scalar_type() == at::kLong, "labels must be int64, got ", labels.scalar_type());
  TORCH_CHECK_VALUE(labels.dim() == 1 && labels.size(0) == logits.size(0) && labels.is_contiguous(),
                    "labels must be a contiguous [", logits.size(0), "], got ", labels.sizes());
  TORCH_CHECK_VALUE(softcap >= 0, "softcap must not be negative, got ", softcap);
}

// Returns whether they include the tilt.
inline bool check_factors(const at::Tensor& logits, const at::Tensor& factors) {
  check_beside("factors", factors, logits);
  TORCH_CHECK_TYPE(factors.scalar_type() == accumulation_dtype(logits), "factors must be ",
                   accumulation_dtype(logits), ", got ", factors.scalar_type());
  const bool with_entropy = factors.sizes().equals(per_row_shape(logits, true));
  TORCH_CHECK_VALUE(
      (with_entropy || factors.sizes().equals(per_row_shape(logits, false))) && factors.is_contiguous(),
      "factors must be a contiguous [", logits.size(0), ", 4 or 5], got ", factors.sizes());
  return with_entropy;
}

}  // namespace pymmperf
