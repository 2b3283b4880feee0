// The ACL runtime on host memory, as far as torch_npu needs it to hold tensors. A stream runs its work at
// once.
#include <acl/acl.h>
#include <acl/acl_op_compiler.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;

constexpr uint32_t kDevices = 2;
constexpr size_t kMemoryBytes = size_t{8} << 30, kAlignment = 512;

struct Stream {
  int32_t device;
};

int32_t contexts[kDevices] = {0, 1};
thread_local int32_t* current_context = nullptr;
std::atomic<bool> holds_copies{false};

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

aclError allocate(void** address, size_t bytes) {
  if (posix_memalign(address, kAlignment, bytes)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  std::memset(*address, 0xff, bytes);  // NaN in every format, so that unwritten memory shows.
  return ACL_SUCCESS;
}

aclError release(void* address) {
  std::free(address);
  return ACL_SUCCESS;
}

template <class T, class Value>
aclError answer(T* result, Value value) {
  *result = value;
  return ACL_SUCCESS;
}

}  // namespace

extern "C" {

// While set, an asynchronous copy does not return, and so keeps torch_npu's task queue from moving on.
void mock_hold_copies(bool holds) { holds_copies = holds; }
int32_t mock_device_of(aclrtStream stream) { return static_cast<Stream*>(stream)->device; }

const char* aclrtGetSocName() { return setting("MOCK_SOC", "Ascend910B3"); }
const char* aclGetRecentErrMsg() { return ""; }
void aclAppLog(aclLogLevel, const char*, const char*, uint32_t, const char*, ...) {}
size_t aclGetCompileoptSize(aclCompileOpt) { return sizeof("disable"); }

aclError aclGetCompileopt(aclCompileOpt, char* value, size_t room) {
  std::strncpy(value, "disable", room);
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t device, aclDeviceInfo what, int64_t* value) {
  if (device >= kDevices) return ACL_ERROR_RT_INVALID_DEVICEID;
  return answer(value, what == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 40 : 20);
}

aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) { return answer(value, 0); }
aclError aclrtGetDeviceCount(uint32_t* count) { return answer(count, kDevices); }

aclError aclrtSetDevice(int32_t device) {
  return uint32_t(device) < kDevices ? answer(&current_context, &contexts[device])
                                     : ACL_ERROR_RT_INVALID_DEVICEID;
}

aclError aclrtGetDevice(int32_t* device) {
  return current_context ? answer(device, *current_context) : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return current_context ? answer(context, current_context) : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return answer(&current_context, static_cast<int32_t*>(context));
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  return answer(free, *total = kMemoryBytes);
}
aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) { return allocate(address, bytes); }
aclError aclrtMallocAlign32(void** address, size_t bytes, aclrtMemMallocPolicy) {
  return allocate(address, bytes);
}
aclError aclrtMallocHost(void** address, size_t bytes) { return allocate(address, bytes); }
aclError aclrtFree(void* address) { return release(address); }
aclError aclrtFreeHost(void* address) { return release(address); }

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind) {
  if (bytes > room) return ACL_ERROR_INVALID_PARAM;
  std::memcpy(to, from, bytes);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream) {
  while (holds_copies) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return aclrtMemcpy(to, room, from, bytes, kind);
}

aclError aclrtCreateStream(aclrtStream* stream) {
  return current_context ? answer(stream, new Stream{*current_context}) : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}
aclError aclrtStreamQuery(aclrtStream, aclrtStreamStatus* status) {
  return answer(status, ACL_STREAM_STATUS_COMPLETE);
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  return answer(event, new Clock::time_point);
}
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return aclrtCreateEventWithFlag(event, flag);
}
aclError aclrtRecordEvent(aclrtEvent event, aclrtStream) {
  return answer(static_cast<Clock::time_point*>(event), Clock::now());
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  delete static_cast<Clock::time_point*>(event);
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus* status) {
  return answer(status, ACL_EVENT_RECORDED_STATUS_COMPLETE);
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  const auto elapsed = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
  return answer(milliseconds, std::chrono::duration<float, std::milli>(elapsed).count());
}

#define SUCCEEDS(name, ...) \
  aclError name(__VA_ARGS__) { return ACL_SUCCESS; }
SUCCEEDS(aclInit, const char*)
SUCCEEDS(aclFinalize)
SUCCEEDS(aclSetCompileopt, aclCompileOpt, const char*)
SUCCEEDS(aclrtResetDevice, int32_t)
SUCCEEDS(aclrtDestroyStream, aclrtStream)
SUCCEEDS(aclrtDestroyStreamForce, aclrtStream)
SUCCEEDS(aclrtResetEvent, aclrtEvent, aclrtStream)
SUCCEEDS(aclrtStreamWaitEvent, aclrtStream, aclrtEvent)
SUCCEEDS(aclrtSynchronizeEvent, aclrtEvent)
SUCCEEDS(aclrtSynchronizeStream, aclrtStream)
SUCCEEDS(aclrtSynchronizeStreamWithTimeout, aclrtStream, int32_t)
SUCCEEDS(aclrtSynchronizeDevice)
SUCCEEDS(aclrtSynchronizeDeviceWithTimeout, int32_t)
SUCCEEDS(aclrtSetOpExecuteTimeOut, uint32_t)
SUCCEEDS(aclrtSetOpWaitTimeout, uint32_t)
SUCCEEDS(aclrtSetDeviceSatMode, aclrtFloatOverflowMode)
SUCCEEDS(aclrtSetStreamFailureMode, aclrtStream, uint64_t)
SUCCEEDS(aclrtCtxSetSysParamOpt, aclSysParamOpt, int64_t)
SUCCEEDS(aclrtSetSysParamOpt, aclSysParamOpt, int64_t)
SUCCEEDS(aclrtPeekAtLastError, aclrtLastErrLevel)
SUCCEEDS(aclrtGetLastError, aclrtLastErrLevel)

}  // extern "C"
