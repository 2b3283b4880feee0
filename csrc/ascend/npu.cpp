#include "npu.h"

#include <torch_npu/csrc/core/npu/NPUFormat.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

namespace pymmperf::ascend {

Chip chip_of(at::Device device) {
  int64_t cores = 0;
  const aclError error = aclGetDeviceCapability(device.index(), ACL_DEVICE_INFO_VECTOR_CORE_NUM, &cores);
  TORCH_CHECK(error == ACL_SUCCESS, "asking ", device, " for its vector cores failed with ACL error ", error);
  return Chip(PYMMPERF_NPU_ARCHITECTURE, cores);
}

Number number_of(at::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
                   "expected fp32, bf16 or fp16, got ", dtype);
  return dtype == at::kFloat ? kFloat32 : dtype == at::kHalf ? kFloat16 : kBFloat16;
}

static bool has_plain_format(const at::Tensor& tensor) {
  const int64_t format = at_npu::native::get_npu_format(tensor);
  return format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC ||
         format == ACL_FORMAT_NCDHW;
}

at::Tensor in_plain_format(const at::Tensor& tensor) {
  return has_plain_format(tensor) ? tensor : at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

uint8_t* address_of(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK_VALUE(has_plain_format(tensor), name, " must be in a plain format, got NPU format ",
                    at_npu::native::get_npu_format(tensor));
  return static_cast<uint8_t*>(const_cast<void*>(tensor.const_data_ptr()));
}

void enqueue(const char* name, std::function<void(void*)> launch) {
  // stream() would first drain the task queue. A launch straight on stream(false) would overtake it.
  void* const stream = c10_npu::getCurrentNPUStream().stream(false);
  at_npu::native::OpCommand::RunOpApiV2(name, [launch = std::move(launch), stream]() -> int {
    // A launch returns nothing, so a failure can only show as this thread's last error.
    const aclError before = aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL);
    launch(stream);
    const aclError after = aclrtPeekAtLastError(ACL_RT_THREAD_LEVEL);
    return after == before ? ACL_SUCCESS : after;
  });
}

}  // namespace pymmperf::ascend
