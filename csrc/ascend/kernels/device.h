// What all kernels need of AscendC: ordering pipes and moving bytes.
#pragma once

#include "kernel_operator.h"
#include "launchers.h"

namespace pymmperf::ascend {

using AscendC::GlobalTensor;
using AscendC::HardEvent;
using AscendC::LocalTensor;
using AscendC::TPosition;

__aicore__ inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
__aicore__ inline int64_t padded(int64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

// Where `part` of `parts` even shares of `total` starts.
__aicore__ inline int64_t share_start(int64_t total, int64_t part, int64_t parts) {
  return total * part / parts;
}

// The event's second pipe waits for all that its first has been given. Queues do this for their own buffers,
// but never for the scalar pipe.
template <HardEvent kEvent>
__aicore__ inline void order() {
  const int32_t id = GetTPipePtr()->FetchEventID(kEvent);
  AscendC::SetFlag<kEvent>(id);
  AscendC::WaitFlag<kEvent>(id);
}

template <class T>
__aicore__ inline GlobalTensor<T> global(__gm__ uint8_t* address, int64_t count) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address), count);
  return tensor;
}

// `lines` of `bytes` each, which in global memory start `stride` apart at any address. In the on-chip buffer
// each is padded to whole blocks.
struct Lines {
  int64_t offset, bytes, lines, stride;
};

__aicore__ inline AscendC::DataCopyExtParams transfer_of(const Lines& lines) {
  AscendC::DataCopyExtParams transfer;
  transfer.blockCount = static_cast<uint16_t>(lines.lines);
  transfer.blockLen = static_cast<uint32_t>(lines.bytes);
  transfer.srcStride = 0;
  transfer.dstStride = 0;
  return transfer;
}

__aicore__ inline uint32_t gap_of(const Lines& lines) {
  return lines.lines > 1 ? static_cast<uint32_t>(lines.stride - lines.bytes) : 0;
}

__aicore__ inline void load(const LocalTensor<uint8_t>& to, const GlobalTensor<uint8_t>& from,
                            const Lines& lines) {
  AscendC::DataCopyExtParams transfer = transfer_of(lines);
  transfer.srcStride = gap_of(lines);
  AscendC::DataCopyPad(to, from[lines.offset], transfer,
                       AscendC::DataCopyPadExtParams<uint8_t>(false, 0, 0, 0));
}

__aicore__ inline void store(const GlobalTensor<uint8_t>& to, const LocalTensor<uint8_t>& from,
                             const Lines& lines) {
  AscendC::DataCopyExtParams transfer = transfer_of(lines);
  transfer.dstStride = gap_of(lines);
  AscendC::DataCopyPad(to[lines.offset], from, transfer);
}

}  // namespace pymmperf::ascend
