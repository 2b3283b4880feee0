// The AscendC calls that the kernels use, on the model. A call or an operand type that A2 lacks does not
// compile.
#pragma once

#include "core.h"

#define __aicore__
#define __global__
#define __vector__
#define __gm__
// launches.sed puts this in place of each launch.
#define MODEL_LAUNCH(kernel, cores, stream, ...) \
  model::launch_call(cores, stream, [&] { kernel(__VA_ARGS__); })

// Without arithmetic, which the scalar pipe does not have for them.
struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

constexpr model::Pipe PIPE_V = model::kVector;

namespace model {

void note_stream(void* stream);

template <class Call>
void launch_call(uint32_t cores, void* stream, Call call) {
  note_stream(stream);
  launch(cores, [](void* erased) { (*static_cast<Call*>(erased))(); }, &call);
}

template <class T>
constexpr Type kTypeOf = __is_same(T, float)        ? Type::kFloat
                         : __is_same(T, half)       ? Type::kHalf
                         : __is_same(T, bfloat16_t) ? Type::kBFloat16
                                                    : Type::kOther;

constexpr int event(Pipe from, Pipe to) { return from * kPipeCount + to; }

}  // namespace model

namespace AscendC {

using TPosition = model::Place;

enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC };

enum class HardEvent {
  V_S = model::event(model::kVector, model::kScalar),
  S_V = model::event(model::kScalar, model::kVector),
  V_MTE3 = model::event(model::kVector, model::kOutbound),
  S_MTE3 = model::event(model::kScalar, model::kOutbound),
  MTE3_S = model::event(model::kOutbound, model::kScalar),
};

template <HardEvent kEvent>
void SetFlag(int32_t id) {
  model::set_flag(model::Pipe(int(kEvent) / model::kPipeCount), model::Pipe(int(kEvent) % model::kPipeCount),
                  id);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id) {
  model::wait_flag(model::Pipe(int(kEvent) / model::kPipeCount), model::Pipe(int(kEvent) % model::kPipeCount),
                   id);
}

template <model::Pipe kPipe>
void PipeBarrier() {
  model::barrier(kPipe);
}

inline int64_t GetBlockIdx() { return model::core_index(); }

template <class T>
struct LocalTensor {
  model::Local span;

  LocalTensor operator[](uint32_t index) const {
    return {{uint32_t(span.offset + index * sizeof(T)), span.end, span.place}};
  }
  T GetValue(uint32_t index) const {
    T value;
    model::scalar_read((*this)[index].span, &value, sizeof(T));
    return value;
  }
  void SetValue(uint32_t index, T value) const {
    model::scalar_write((*this)[index].span, &value, sizeof(T));
  }
};

template <class T>
struct GlobalTensor {
  model::Global span;

  void SetGlobalBuffer(T* address, uint64_t count) { span = {(uint8_t*)address, advanced(address, count)}; }
  GlobalTensor operator[](uint64_t index) const { return {{advanced(span.address, index), span.end}}; }
  T GetValue(uint64_t index) const {
    T value;
    model::scalar_read((*this)[index].span, &value, sizeof(T));
    return value;
  }
  void SetValue(uint64_t index, T value) const {
    model::scalar_write((*this)[index].span, &value, sizeof(T));
  }

 private:
  // On integers: a table that travels in the arguments has a null address.
  static uint8_t* advanced(const void* address, uint64_t count) {
    return reinterpret_cast<uint8_t*>(reinterpret_cast<uintptr_t>(address) + count * sizeof(T));
  }
};

template <TPosition kFrom, TPosition kTo, int kDepth>
struct TQueBind {
  // A TQue is the case of equal positions, and has the vector pipe at one end.
  static constexpr model::Pipe kProducer = kFrom == TPosition::VECIN ? model::kInbound : model::kVector;
  static constexpr model::Pipe kConsumer = kTo == TPosition::VECOUT ? model::kOutbound : model::kVector;
  int queue = -1;

  template <class T>
  LocalTensor<T> AllocTensor() {
    return {model::allocate(queue)};
  }
  template <class T>
  void EnQue(const LocalTensor<T>& tensor) {
    model::enqueue(queue, tensor.span);
  }
  template <class T>
  LocalTensor<T> DeQue() {
    return {model::dequeue(queue)};
  }
  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    model::release(queue, tensor.span);
  }
};

template <TPosition kPosition, int kDepth>
struct TQue : TQueBind<kPosition, kPosition, kDepth> {};

template <TPosition kPosition>
struct TBuf {
  model::Local span;

  template <class T>
  LocalTensor<T> Get() {
    return {span};
  }
};

struct TPipe {
  template <TPosition kFrom, TPosition kTo, int kDepth>
  void InitBuffer(TQueBind<kFrom, kTo, kDepth>& queue, uint8_t buffers, uint32_t bytes) {
    queue.queue = model::open_queue(kFrom, queue.kProducer, queue.kConsumer, kDepth, buffers, bytes);
  }
  template <TPosition kPosition>
  void InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    buffer.span = model::reserve(kPosition, bytes);
  }
  int8_t FetchEventID(HardEvent) { return 0; }
};

struct DataCopyExtParams {
  uint16_t blockCount = 1;
  uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams(bool is_padded, uint8_t left, uint8_t right, T) {
    if (is_padded || left || right) model::fault("unmodelled", "explicit padding");
  }
};

template <class T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& copy,
                 const DataCopyPadExtParams<T>&) {
  model::load(to.span, from.span,
              {copy.blockCount, copy.blockLen, copy.srcStride, copy.dstStride, sizeof(T)});
}

template <class T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& copy) {
  model::store(to.span, from.span,
               {copy.blockCount, copy.blockLen, copy.dstStride, copy.srcStride, sizeof(T)});
}

using Floats = const LocalTensor<float>&;

#define PYMMPERF_BINARY(name, operation)                                                 \
  inline void name(Floats to, Floats a, Floats b, const int32_t& count) {                \
    model::elementwise(model::Operation::operation, to.span, a.span, &b.span, 0, count); \
  }
#define PYMMPERF_WITH_SCALAR(name, operation)                                            \
  inline void name(Floats to, Floats a, const float& b, const int32_t& count) {          \
    model::elementwise(model::Operation::operation, to.span, a.span, nullptr, b, count); \
  }
PYMMPERF_BINARY(Add, kAdd)
PYMMPERF_BINARY(Mul, kMultiply)
PYMMPERF_BINARY(Div, kDivide)
PYMMPERF_BINARY(Max, kMax)
PYMMPERF_WITH_SCALAR(Adds, kAdd)
PYMMPERF_WITH_SCALAR(Muls, kMultiply)
PYMMPERF_WITH_SCALAR(Maxs, kMax)
PYMMPERF_WITH_SCALAR(Mins, kMin)

inline void Exp(Floats to, Floats from, const int32_t& count) {
  model::elementwise(model::Operation::kExp, to.span, from.span, nullptr, 0, count);
}

inline void ReduceSum(Floats to, Floats from, Floats work, int32_t count) {
  model::reduce(model::Operation::kAdd, to.span, from.span, work.span, count);
}

inline void ReduceMax(Floats to, Floats from, Floats work, int32_t count, bool with_index) {
  if (with_index) model::fault("unmodelled", "the index of the largest");
  model::reduce(model::Operation::kMax, to.span, from.span, work.span, count);
}

template <class To, class From>
void Cast(const LocalTensor<To>& to, const LocalTensor<From>& from, const RoundMode& mode, uint32_t count) {
  model::cast(to.span, model::kTypeOf<To>, from.span, model::kTypeOf<From>, int(mode), count);
}

inline void Duplicate(const LocalTensor<uint32_t>& to, const uint32_t& word, uint64_t lanes[],
                      uint8_t repeats, uint16_t block_stride, uint8_t repeat_stride) {
  if (lanes[1] != 0 || lanes[0] == 0)
    model::fault("operand", "a 32-bit mask has its lanes in the first word");
  model::duplicate_words(to.span, word, lanes[0], repeats, block_stride, repeat_stride);
}

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  static AscendC::TPipe pipe;
  return &pipe;
}
