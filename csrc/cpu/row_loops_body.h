// The bodies of RowLoops. Each row_loops_*.cpp includes this once, for its own instruction set.
#pragma once

#include "vector_math.h"

namespace pymmperf::cpu {
namespace {

// A block is read from memory once, and stays in the L1 cache for its second pass. Its length also bounds
// the rounding error of the sums, which continue in double precision between blocks.
constexpr int64_t kBlockVectors = 128;

template <class T, bool kCapped>
struct SoftCap {
  using Scalar = typename T::Scalar;
  using Vector = typename T::Vector;
  Scalar cap, inverse;

  PYMMPERF_INLINE Vector apply(Vector logits, Vector& slope) const {
    if constexpr (!kCapped) return logits;
    const Vector squashed = tanh<T>(logits * inverse);
    slope = 1 - squashed * squashed;
    return squashed * cap;
  }
};

template <class T>
PYMMPERF_INLINE double add_lanes(typename T::Vector x) {
  double total = 0;
  for (int lane = 0; lane < T::kLanes; ++lane) total += x[lane];
  return total;
}

// Finite, so that its product with an exp of 0 is 0.
template <class T>
PYMMPERF_INLINE typename T::Vector floored(typename T::Vector x) {
  return x < T::kExpFloor ? typename T::Vector{} + T::kExpFloor : x;
}

template <class T, bool kCapped, bool kEntropy>
void statistics_of(const typename T::Stored* logits, int64_t count, int64_t label, SoftCap<T, kCapped> cap,
                   typename T::Scalar* statistics) {
  using Scalar = typename T::Scalar;
  using Vector = typename T::Vector;
  constexpr int64_t kBlock = kBlockVectors * T::kLanes;
  Vector block[kBlockVectors], unused_slope;
  Scalar row_max = T::kLowest;  // Finite, so that a block of -inf adds 0 rather than NaN.
  double sum_exp = 0, logit_total = 0, moment = 0;

  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t size = count - start < kBlock ? count - start : kBlock;
    const typename T::Stored* from = logits + start;
    Vector peaks = Vector{} + row_max, logit_sums{}, exp_sums{}, moments{};
    int64_t vectors = size / T::kLanes;
    for (int64_t i = 0; i < vectors; ++i) {
      block[i] = cap.apply(load<T>(from + i * T::kLanes), unused_slope);
      logit_sums += block[i];
      peaks = peaks > block[i] ? peaks : block[i];
    }
    if (const int64_t rest = size % T::kLanes) {
      Vector last = cap.apply(load<T>(from + vectors * T::kLanes, rest), unused_slope);
      logit_sums += last;
      for (int64_t lane = rest; lane < T::kLanes; ++lane) last[lane] = -__builtin_inff();
      peaks = peaks > last ? peaks : last;
      block[vectors++] = last;
    }
    Scalar peak = row_max;
    for (int lane = 0; lane < T::kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    if (peak > row_max) {
      const double drop = double(row_max) - double(peak), shrink = __builtin_exp(drop);
      if constexpr (kEntropy) moment = shrink > 0 ? (moment + sum_exp * drop) * shrink : 0;
      sum_exp *= shrink;
    }
    row_max = peak;

    for (int64_t i = 0; i < vectors; ++i) {
      // Memory would otherwise sit idle during this pass.
      if (start + kBlock + i * T::kLanes < count) __builtin_prefetch(from + kBlock + i * T::kLanes);
      const Vector shifted = block[i] - row_max, exps = exp_nonpositive<T>(shifted);
      exp_sums += exps;
      if constexpr (kEntropy) moments += exps * floored<T>(shifted);
    }
    if constexpr (kEntropy) moment += add_lanes<T>(moments);
    sum_exp += add_lanes<T>(exp_sums);
    logit_total += add_lanes<T>(logit_sums);
  }
  statistics[0] = row_max;
  statistics[1] = Scalar(sum_exp);
  statistics[2] = label >= 0 && label < count ? cap.apply(load<T>(logits + label, 1), unused_slope)[0] : 0;
  statistics[3] = Scalar(logit_total);
  if constexpr (kEntropy) statistics[4] = Scalar(moment);
}

template <class T, bool kCapped, bool kEntropy>
struct Gradient {
  SoftCap<T, kCapped> cap;
  typename T::Scalar shift, scale, offset, tilt;

  PYMMPERF_INLINE typename T::Vector operator()(typename T::Vector logits) const {
    typename T::Vector slope;
    auto shifted = cap.apply(logits, slope) - shift;
    shifted = shifted > 0 ? typename T::Vector{} : shifted;
    auto factor = typename T::Vector{} + scale;
    if constexpr (kEntropy) factor += floored<T>(shifted) * tilt;
    const auto gradient = exp_nonpositive<T>(shifted) * factor - offset;
    if constexpr (kCapped) return gradient * slope;
    return gradient;
  }
};

template <class T>
struct Multiply {
  typename T::Scalar factor;

  PYMMPERF_INLINE typename T::Vector operator()(typename T::Vector x) const { return x * factor; }
};

// The hardware's own prefetcher stops at every 4 KiB page. Prefetching beyond an array is harmless.
PYMMPERF_INLINE void prefetch_ahead(const void* from, const void* to) {
  constexpr uintptr_t kDistance = 2048;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + kDistance));
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(to) + kDistance));
}

void prefetching_copy(const char* from, char* to, int64_t bytes) {
  constexpr int64_t kCacheLine = 64;
  const int64_t to_alignment = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  int64_t i = to_alignment < bytes ? to_alignment : bytes;
  __builtin_memcpy(to, from, i);
  for (; i + kCacheLine <= bytes; i += kCacheLine) {
    prefetch_ahead(from + i, to + i);
    for (int64_t part = i; part < i + kCacheLine; part += sizeof(Bits32)) {
      Bits32 bits;
      __builtin_memcpy(&bits, from + part, sizeof(bits));
      __builtin_memcpy(to + part, &bits, sizeof(bits));
    }
  }
  __builtin_memcpy(to + i, from + i, bytes - i);
}

// Two numbers to a lane, which needs no shuffles. Returns how many it has done. NaN needs no care here: its
// low bits are 0, so rounding leaves it alone.
PYMMPERF_INLINE int64_t scale_bfloat16_pairs(const uint16_t* from, uint16_t* to, int64_t count,
                                             float factor) {
  constexpr int64_t kStep = 2 * BFloat16::kLanes;
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    prefetch_ahead(from + i, to + i);
    Bits32 pairs;
    __builtin_memcpy(&pairs, from + i, sizeof(pairs));
    const Bits32 low = BFloat16::round((Floats)(pairs << 16) * factor);
    const Bits32 high = BFloat16::round((Floats)(pairs & 0xffff0000) * factor);
    pairs = (low >> 16) | (high & 0xffff0000);
    __builtin_memcpy(to + i, &pairs, sizeof(pairs));
  }
  return i;
}

template <class T, class Function>
PYMMPERF_INLINE void transform(const typename T::Stored* from, typename T::Stored* to, int64_t count,
                               const Function function) {
  int64_t i = 0;
  for (; i + T::kLanes <= count; i += T::kLanes) {
    prefetch_ahead(from + i, to + i);
    store<T>(function(load<T>(from + i)), to + i);
  }
  if (i < count) store<T>(function(load<T>(from + i, count - i)), to + i, count - i);
}

template <class T, bool kCapped, bool kEntropy>
void gradient_of(typename T::Stored* logits, int64_t count, int64_t label, SoftCap<T, kCapped> cap,
                 const typename T::Scalar* factors) {
  const typename T::Scalar tilt = kEntropy ? factors[4] : 0;
  const Gradient<T, kCapped, kEntropy> of_others{cap, factors[0], factors[1], factors[2], tilt};
  const Gradient<T, kCapped, kEntropy> at_label{cap, factors[0], factors[1], factors[2] + factors[3], tilt};
  const bool has_label = label >= 0 && label < count;
  // Taken from the logit itself: subtracting from a rounded 16-bit gradient would cancel its digits.
  const typename T::Stored label_logit = has_label ? logits[label] : 0;
  transform<T>(logits, logits, count, of_others);
  if (has_label) transform<T>(&label_logit, logits + label, 1, at_label);
}

template <class T>
struct Loops {
  using Scalar = typename T::Scalar;
  using Stored = typename T::Stored;

  template <bool kEntropy>
  static void statistics(const void* logits, int64_t count, int64_t label, double softcap, void* out) {
    const auto* row = static_cast<const Stored*>(logits);
    if (softcap == 0)
      return statistics_of<T, false, kEntropy>(row, count, label, {}, static_cast<Scalar*>(out));
    statistics_of<T, true, kEntropy>(row, count, label, {Scalar(softcap), Scalar(1 / softcap)},
                                     static_cast<Scalar*>(out));
  }

  template <bool kEntropy>
  static void gradient(void* logits, int64_t count, int64_t label, double softcap, const void* factors) {
    auto* row = static_cast<Stored*>(logits);
    if (softcap == 0)
      return gradient_of<T, false, kEntropy>(row, count, label, {}, static_cast<const Scalar*>(factors));
    gradient_of<T, true, kEntropy>(row, count, label, {Scalar(softcap), Scalar(1 / softcap)},
                                   static_cast<const Scalar*>(factors));
  }

  static void scale(const void* source, void* target, int64_t count, double factor) {
    const auto* from = static_cast<const Stored*>(source);
    auto* to = static_cast<Stored*>(target);
    int64_t done = 0;
    if constexpr (__is_same(T, BFloat16)) done = scale_bfloat16_pairs(from, to, count, float(factor));
    transform<T>(from + done, to + done, count - done, Multiply<T>{Scalar(factor)});
  }

  static constexpr RowLoops kTable{
      {statistics<false>, statistics<true>}, {gradient<false>, gradient<true>}, scale};
};

// Constant, so that loading the library runs no code of an instruction set that the CPU may lack.
constexpr InstructionSet instruction_set_named(const char* name) {
  return {name,
          prefetching_copy,
          {Loops<Float32>::kTable, Loops<Float64>::kTable, Loops<BFloat16>::kTable, Loops<Float16>::kTable}};
}

}  // namespace
}  // namespace pymmperf::cpu
