// The bodies of RowLoops. Each row_loops_*.cpp includes this once, for its own instruction set.
#pragma once

#include "vector_math.h"

namespace pymmperf::cpu {
namespace {

// A block is read from memory once, and stays in the L1 cache for its second pass.
constexpr int64_t kBlockVectors = 8192 / PYMMPERF_VECTOR_BYTES;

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

template <class T, bool kCapped>
void statistics_of(const typename T::Stored* logits, int64_t count, int64_t label, SoftCap<T, kCapped> cap,
                   typename T::Scalar* statistics) {
  using Scalar = typename T::Scalar;
  using Vector = typename T::Vector;
  constexpr int64_t kBlock = kBlockVectors * T::kLanes;
  Vector block[kBlockVectors], unused_slope;
  Scalar largest = T::kLowest;  // Finite, so that a block of -inf adds 0 rather than NaN.
  double exp_total = 0, logit_total = 0;

  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t size = count - start < kBlock ? count - start : kBlock;
    const typename T::Stored* from = logits + start;
    Vector peaks = Vector{} + largest, logit_sums{}, exp_sums{};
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
    Scalar peak = largest;
    for (int lane = 0; lane < T::kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    if (peak > largest) exp_total *= __builtin_exp(double(largest) - double(peak));
    largest = peak;

    for (int64_t i = 0; i < vectors; ++i) {
      // Memory would otherwise sit idle during this pass.
      if (start + kBlock + i * T::kLanes < count) __builtin_prefetch(from + kBlock + i * T::kLanes);
      exp_sums += exp_nonpositive<T>(block[i] - largest);
    }
    exp_total += add_lanes<T>(exp_sums);
    logit_total += add_lanes<T>(logit_sums);
  }
  statistics[0] = largest;
  statistics[1] = Scalar(exp_total);
  statistics[2] = label >= 0 && label < count ? cap.apply(load<T>(logits + label, 1), unused_slope)[0] : 0;
  statistics[3] = Scalar(logit_total);
}

template <class T, bool kCapped>
struct Gradient {
  SoftCap<T, kCapped> cap;
  typename T::Scalar shift, scale, offset;

  PYMMPERF_INLINE typename T::Vector operator()(typename T::Vector logits) const {
    typename T::Vector slope;
    const auto gradient = exp_nonpositive<T>(cap.apply(logits, slope) - shift) * scale - offset;
    if constexpr (kCapped) return gradient * slope;
    return gradient;
  }
};

template <class T>
struct Multiply {
  typename T::Scalar factor;

  PYMMPERF_INLINE typename T::Vector operator()(typename T::Vector x) const { return x * factor; }
};

template <class T, class Function>
PYMMPERF_INLINE void transform(const typename T::Stored* from, typename T::Stored* to, int64_t count,
                               const Function function) {
  int64_t i = 0;
  for (; i + T::kLanes <= count; i += T::kLanes) store<T>(function(load<T>(from + i)), to + i);
  if (i < count) store<T>(function(load<T>(from + i, count - i)), to + i, count - i);
}

template <class T, bool kCapped>
void gradient_of(typename T::Stored* logits, int64_t count, int64_t label, SoftCap<T, kCapped> cap,
                 const typename T::Scalar* factors) {
  const Gradient<T, kCapped> of_others{cap, factors[0], factors[1], factors[2]};
  const Gradient<T, kCapped> of_label{cap, factors[0], factors[1], factors[2] + factors[3]};
  const bool has_label = label >= 0 && label < count;
  // Taken from the logit itself: subtracting from a rounded 16-bit gradient would cancel its digits.
  const typename T::Stored label_logit = has_label ? logits[label] : 0;
  transform<T>(logits, logits, count, of_others);
  if (has_label) transform<T>(&label_logit, logits + label, 1, of_label);
}

template <class T>
struct Loops {
  using Scalar = typename T::Scalar;
  using Stored = typename T::Stored;

  static void statistics(const void* logits, int64_t count, int64_t label, double softcap, void* out) {
    const auto* row = static_cast<const Stored*>(logits);
    if (softcap == 0) return statistics_of<T, false>(row, count, label, {}, static_cast<Scalar*>(out));
    statistics_of<T, true>(row, count, label, {Scalar(softcap), Scalar(1 / softcap)},
                           static_cast<Scalar*>(out));
  }

  static void gradient(void* logits, int64_t count, int64_t label, double softcap, const void* factors) {
    auto* row = static_cast<Stored*>(logits);
    if (softcap == 0)
      return gradient_of<T, false>(row, count, label, {}, static_cast<const Scalar*>(factors));
    gradient_of<T, true>(row, count, label, {Scalar(softcap), Scalar(1 / softcap)},
                         static_cast<const Scalar*>(factors));
  }

  static void scale(const void* source, void* target, int64_t count, double factor) {
    transform<T>(static_cast<const Stored*>(source), static_cast<Stored*>(target), count,
                 Multiply<T>{Scalar(factor)});
  }

  static constexpr RowLoops kTable{statistics, gradient, scale};
};

// Constant, so that loading the library runs no code of an instruction set that the CPU may lack.
constexpr InstructionSet instruction_set_named(const char* name) {
  return {name,
          {Loops<Float32>::kTable, Loops<Float64>::kTable, Loops<BFloat16>::kTable, Loops<Float16>::kTable}};
}

}  // namespace
}  // namespace pymmperf::cpu
