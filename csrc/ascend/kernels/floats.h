// Arithmetic on fp32 numbers in the on-chip buffer, and the queues that bring them and take them away.
#pragma once

#include "device.h"

namespace pymmperf::ascend {

// A view. On A2 and A3 a vector instruction may overtake the one before it, so each is followed by a barrier.
struct Floats {
  LocalTensor<float> data;
  int32_t count;

  __aicore__ inline void set_sum(const Floats& a, float b) const {
    AscendC::Adds(data, a.data, b, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void set_product(const Floats& a, float b) const {
    AscendC::Muls(data, a.data, b, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void set_product(const Floats& a, const Floats& b) const {
    AscendC::Mul(data, a.data, b.data, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void add(float b) const { set_sum(*this, b); }
  __aicore__ inline void multiply(float b) const { set_product(*this, b); }
  __aicore__ inline void multiply(const Floats& b) const { set_product(*this, b); }
  __aicore__ inline void divide(const Floats& b) const {
    AscendC::Div(data, data, b.data, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void exp() const {
    AscendC::Exp(data, data, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void at_most(float bound) const {
    AscendC::Mins(data, data, bound, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void set_at_least(const Floats& a, float bound) const {
    AscendC::Maxs(data, a.data, bound, count);
    AscendC::PipeBarrier<PIPE_V>();
  }
  __aicore__ inline void clamp(float bound) const {
    at_most(bound);
    set_at_least(*this, -bound);
  }

  // These two hold up the scalar pipe until the vector pipe is idle.
  __aicore__ inline float get(int32_t index) const {
    order<HardEvent::V_S>();
    const float value = data.GetValue(index);
    order<HardEvent::S_V>();
    return value;
  }
  __aicore__ inline void set(int32_t index, float value) const {
    order<HardEvent::V_S>();
    data.SetValue(index, value);
    order<HardEvent::S_V>();
  }
};

class FloatBuffer {
 public:
  __aicore__ inline FloatBuffer() {}
  __aicore__ inline void reserve(AscendC::TPipe& pipe, int32_t count) {
    pipe.InitBuffer(buffer_, count * sizeof(float));
  }
  __aicore__ inline Floats first(int32_t count) { return {buffer_.Get<float>(), count}; }

 private:
  AscendC::TBuf<TPosition::VECCALC> buffer_;
};

// From global memory to fp32. One tile may be requested while the one before is worked on.
template <class T>
class Reader {
 public:
  __aicore__ inline Reader() {}
  __aicore__ inline void reserve(AscendC::TPipe& pipe, int32_t count) {
    pipe.InitBuffer(queue_, kBuffers, count * sizeof(T));
  }

  __aicore__ inline void request(const GlobalTensor<uint8_t>& from, const Lines& lines) {
    LocalTensor<uint8_t> arriving = queue_.AllocTensor<uint8_t>();
    load(arriving, from, lines);
    queue_.EnQue(arriving);
  }

  __aicore__ inline void receive(const Floats& to) {
    LocalTensor<T> arrived = queue_.DeQue<T>();
    if constexpr (sizeof(T) == sizeof(float)) {
      AscendC::Muls(to.data, arrived, 1.0f, to.count);
    } else {
      AscendC::Cast(to.data, arrived, AscendC::RoundMode::CAST_NONE, to.count);
    }
    AscendC::PipeBarrier<PIPE_V>();
    queue_.FreeTensor(arrived);
  }

 private:
  AscendC::TQue<TPosition::VECIN, 1> queue_;
};

// From fp32 to global memory, rounding ties to even as torch does.
template <class T>
class Writer {
 public:
  __aicore__ inline Writer() {}
  __aicore__ inline void reserve(AscendC::TPipe& pipe, int32_t count) {
    pipe.InitBuffer(queue_, kBuffers, count * sizeof(T));
  }

  __aicore__ inline void send(const GlobalTensor<uint8_t>& to, const Floats& from, const Lines& lines) {
    LocalTensor<T> rounded = queue_.AllocTensor<T>();
    if constexpr (sizeof(T) == sizeof(float)) {
      AscendC::Muls(rounded, from.data, 1.0f, from.count);
    } else {
      AscendC::Cast(rounded, from.data, AscendC::RoundMode::CAST_RINT, from.count);
    }
    AscendC::PipeBarrier<PIPE_V>();
    queue_.EnQue(rounded);
    LocalTensor<uint8_t> leaving = queue_.DeQue<uint8_t>();
    store(to, leaving, lines);
    queue_.FreeTensor(leaving);
  }

 private:
  AscendC::TQue<TPosition::VECOUT, 1> queue_;
};

}  // namespace pymmperf::ascend
