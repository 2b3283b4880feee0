// What the two softmax kernels share: walking over tiles of logits, the soft cap and reductions.
#pragma once

#include "floats.h"

namespace pymmperf::ascend {

// Tiles are numbered along a row, then row by row.
struct Tile {
  int64_t row, column;
  int32_t count;
  Lines lines;

  __aicore__ inline bool holds(int64_t label) const { return label >= column && label < column + count; }
};

__aicore__ inline int64_t tiles_per_row(const SoftmaxTiling& tiling) {
  return (tiling.columns + tiling.tile_columns - 1) / tiling.tile_columns;
}

// Delivers a range of tiles in fp32. The next one is on its way before the caller gets the current one,
// because the caller may hold up the scalar pipe, which has to start every transfer.
template <class T>
class LogitStream {
 public:
  __aicore__ inline LogitStream(AscendC::TPipe& pipe, __gm__ uint8_t* logits, const SoftmaxTiling& tiling,
                                int64_t begin, int64_t end)
      : tiling_(tiling),
        memory_(
            global<uint8_t>(logits, ((tiling.rows - 1) * tiling.row_stride + tiling.columns) * sizeof(T))),
        left_(end - begin) {
    reader_.reserve(pipe, tiling.tile_columns);
    widened_.reserve(pipe, tiling.tile_columns);
    if (left_ > 0)
      request(begin / tiles_per_row(tiling), begin % tiles_per_row(tiling) * tiling.tile_columns);
  }

  __aicore__ inline bool has_more() const { return left_ > 0; }
  __aicore__ inline const GlobalTensor<uint8_t>& memory() const { return memory_; }

  __aicore__ inline Floats next(Tile& tile) {
    tile = requested_;
    const Floats logits = widened_.first(tile.count);
    reader_.receive(logits);
    const bool ends_row = tile.column + tile.count == tiling_.columns;
    if (--left_ > 0) request(ends_row ? tile.row + 1 : tile.row, ends_row ? 0 : tile.column + tile.count);
    return logits;
  }

 private:
  __aicore__ inline void request(int64_t row, int64_t column) {
    constexpr int64_t kSize = sizeof(T);
    const auto count = static_cast<int32_t>(smaller(tiling_.tile_columns, tiling_.columns - column));
    requested_ = {row, column, count, {(row * tiling_.row_stride + column) * kSize, count * kSize, 1, 0}};
    reader_.request(memory_, requested_.lines);
  }

  const SoftmaxTiling& tiling_;
  GlobalTensor<uint8_t> memory_;
  int64_t left_;
  Tile requested_;
  Reader<T> reader_;
  FloatBuffer widened_;
};

// x = tanh(x). AscendC's own Tanh is (e^2x - 1) / (e^2x + 1), which loses the digits of a small x, and a soft
// cap multiplies that error. This is Lambert's continued fraction for x / 4, and the doubling formula twice.
__aicore__ inline void tanh_in_place(const Floats& x, const Floats& square, const Floats& term) {
  x.clamp(10.0f);  // Beyond it, tanh is 1 in fp32.
  x.multiply(0.25f);
  square.set_product(x, x);
  term.set_sum(square, 105.0f);
  term.multiply(square);
  term.add(945.0f);
  x.multiply(term);
  term.set_product(square, 15.0f);
  term.add(420.0f);
  term.multiply(square);
  term.add(945.0f);
  x.divide(term);

  term.set_product(x, x);
  term.add(1.0f);
  x.divide(term);  // Half of the first doubling's result, which the 0.25 below makes up for.
  term.set_product(x, x);
  term.add(0.25f);
  x.divide(term);
}

// A reduction instruction takes seven times as long as an addition, so the operand is first folded in halves.
class Reducer {
 public:
  __aicore__ inline Reducer() {}
  __aicore__ inline void reserve(AscendC::TPipe& pipe, int32_t count) {
    work_.reserve(pipe, 2 * (count / kLanes + 1));
    result_.reserve(pipe, kBlockBytes / sizeof(float));
  }

  __aicore__ inline float sum(const Floats& x, const Floats& scratch) { return reduce<false>(x, scratch); }
  __aicore__ inline float maximum(const Floats& x, const Floats& scratch) { return reduce<true>(x, scratch); }

  // Scalar code has no exp.
  __aicore__ inline float exp(float x) {
    const Floats one = result_.first(1);
    one.set(0, x);
    one.exp();
    return one.get(0);
  }

 private:
  static constexpr int32_t kLanes = 64;

  template <bool kLargest>
  __aicore__ inline float reduce(const Floats& x, const Floats& scratch) {
    constexpr int32_t kAlignedHalves = 2 * kBlockBytes / sizeof(float);
    LocalTensor<float> from = x.data;
    int32_t count = x.count;
    while (count > kShortestFold && count % kAlignedHalves == 0) {
      count /= 2;
      if constexpr (kLargest) {
        AscendC::Max(scratch.data, from, from[count], count);
      } else {
        AscendC::Add(scratch.data, from, from[count], count);
      }
      AscendC::PipeBarrier<PIPE_V>();
      from = scratch.data;
    }
    const Floats result = result_.first(1);
    if constexpr (kLargest) {
      AscendC::ReduceMax(result.data, from, work_.first(0).data, count, false);
    } else {
      AscendC::ReduceSum(result.data, from, work_.first(0).data, count);
    }
    return result.get(0);
  }

  FloatBuffer work_, result_;
};

}  // namespace pymmperf::ascend
