// The softmax cross-entropy kernel pair. One thread does a whole row, so the thread count changes no result.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include "../ops/arguments.h"
#include "host.h"

namespace pymmperf::cpu {
namespace {

char* row_of(const at::Tensor& matrix, int64_t row) {
  return static_cast<char*>(matrix.data_ptr()) + row * matrix.stride(0) * matrix.element_size();
}

template <class Function>
void for_each_row(const at::Tensor& logits, const at::Tensor& labels, const Function& function) {
  const int64_t* label = labels.const_data_ptr<int64_t>();
  at::parallel_for(0, logits.size(0), 1 + kLogitsPerThread / logits.size(1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) function(row, label[row]);
  });
}

at::Tensor softmax_statistics(const at::Tensor& logits, const at::Tensor& labels, double softcap,
                              bool with_entropy) {
  check_rows(logits, labels, softcap);
  const auto loop = row_loops(logits.scalar_type()).statistics[with_entropy];
  const at::Tensor statistics =
      empty_in_huge_pages(per_row_shape(logits, with_entropy), accumulation_dtype(logits));
  for_each_row(logits, labels, [&](int64_t row, int64_t label) {
    loop(row_of(logits, row), logits.size(1), label, softcap, row_of(statistics, row));
  });
  return statistics;
}

void softmax_gradient_(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                       double softcap) {
  check_rows(logits, labels, softcap);
  const bool with_entropy = check_factors(logits, factors);
  const auto loop = row_loops(logits.scalar_type()).gradient[with_entropy];
  for_each_row(logits, labels, [&](int64_t row, int64_t label) {
    loop(row_of(logits, row), logits.size(1), label, softcap, row_of(factors, row));
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(pymmperf_native, CPU, m) {
  m.impl("softmax_statistics", &softmax_statistics);
  m.impl("softmax_gradient_", &softmax_gradient_);
}

}  // namespace pymmperf::cpu
