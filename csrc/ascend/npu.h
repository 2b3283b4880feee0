// What the glue needs of torch_npu and the ACL runtime.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "../core/ascend_tiling.h"

namespace pymmperf::ascend {

Chip chip_of(at::Device device);

// Raises unless the kernels compute in `dtype`.
Number number_of(at::ScalarType dtype);

// So that strides describe its memory. torch_npu may keep a tensor in a blocked format, such as NZ.
at::Tensor in_plain_format(const at::Tensor& tensor);

// Of a tensor in a plain format; null for an undefined one.
uint8_t* address_of(const char* name, const at::Tensor& tensor);

// Has `launch` called with the current stream once all earlier work is on that stream, without waiting for
// that. It runs later and on another thread, so it must capture by value.
void enqueue(const char* name, std::function<void(void* stream)> launch);

}  // namespace pymmperf::ascend
