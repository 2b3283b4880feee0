#include "host.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <sys/mman.h>
#include <torch/library.h>

namespace pymmperf::cpu {
namespace {

// Follows torch's choice, and with it ATEN_CPU_CAPABILITY. torch takes that variable on trust; we do not.
const InstructionSet& choose_instruction_set() {
#if defined(__x86_64__)
  const std::string capability = at::get_cpu_capability();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (capability == "AVX512" && has_avx512) return kAvx512;
  if ((capability == "AVX512" || capability == "AVX2") && has_avx2) return kAvx2;
#endif
  return kBaseline;
}

std::string instruction_set_name() { return instruction_set().name; }

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet& chosen = choose_instruction_set();
  return chosen;
}

const RowLoops& row_loops(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return instruction_set().loops[kFloat32];
    case at::kDouble:
      return instruction_set().loops[kFloat64];
    case at::kBFloat16:
      return instruction_set().loops[kBFloat16];
    case at::kHalf:
      return instruction_set().loops[kFloat16];
    default:
      C10_THROW_ERROR(TypeError, c10::str("expected fp32, fp64, bf16 or fp16, got ", dtype));
  }
}

at::Tensor empty_in_huge_pages(at::IntArrayRef shape, at::ScalarType dtype) {
  at::Tensor tensor = at::detail::empty_cpu(shape, dtype);
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  if (tensor.nbytes() >= 4 * kHugePage) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
    const uintptr_t last = (start + tensor.nbytes()) & ~(kHugePage - 1);
    // Only advice: failure is harmless.
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

TORCH_LIBRARY_FRAGMENT(pymmperf_native, m) {
  m.def("instruction_set() -> str", &instruction_set_name);
  m.def("empty_in_huge_pages(int[] shape, ScalarType dtype) -> Tensor", &empty_in_huge_pages);
}

}  // namespace pymmperf::cpu
