// Loads, stores, exp and tanh on the compiler's portable vector types.
//
// The including file defines PYMMPERF_VECTOR_BYTES and selects the instruction set. Everything here has
// internal linkage and calls no library templates, so the linker cannot hand AVX code to a baseline caller.
#pragma once

namespace pymmperf::cpu {
namespace {

#define PYMMPERF_INLINE inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(PYMMPERF_VECTOR_BYTES)));
typedef double Doubles __attribute__((vector_size(PYMMPERF_VECTOR_BYTES)));
typedef uint32_t Bits32 __attribute__((vector_size(PYMMPERF_VECTOR_BYTES)));
typedef uint64_t Bits64 __attribute__((vector_size(PYMMPERF_VECTOR_BYTES)));
typedef uint16_t Bits16 __attribute__((vector_size(PYMMPERF_VECTOR_BYTES / 2)));

// exp returns 0 below kExpFloor (2^-80 or 2^-900). Smaller probabilities would become denormal numbers in
// the matrix products, which then run many times slower.
struct SinglePrecision {
  using Scalar = float;
  using Vector = Floats;
  using Bits = Bits32;
  static constexpr int kLanes = sizeof(Vector) / sizeof(Scalar);
  static constexpr int kMantissaBits = 23, kExponentBias = 127, kExpTerms = 7;
  static constexpr Scalar kLowest = -__FLT_MAX__, kExpFloor = -55.451774f;
  static constexpr Scalar kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
};

struct DoublePrecision {
  using Scalar = double;
  using Vector = Doubles;
  using Bits = Bits64;
  static constexpr int kLanes = sizeof(Vector) / sizeof(Scalar);
  static constexpr int kMantissaBits = 52, kExponentBias = 1023, kExpTerms = 13;
  static constexpr Scalar kLowest = -__DBL_MAX__, kExpFloor = -623.8324625039508;
  static constexpr Scalar kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
};

template <class Precision>
struct FullWidth : Precision {
  using Stored = typename Precision::Scalar;
  using Packed = typename Precision::Vector;
  static PYMMPERF_INLINE Packed widen(Packed x) { return x; }
  static PYMMPERF_INLINE Packed narrow(Packed x) { return x; }
};
using Float32 = FullWidth<SinglePrecision>;
using Float64 = FullWidth<DoublePrecision>;

// Compilers split the generic conversions into several shuffles where x86 has one instruction.
PYMMPERF_INLINE Bits32 extend(Bits16 x) {
#if PYMMPERF_VECTOR_BYTES == 64
  return (Bits32)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif PYMMPERF_VECTOR_BYTES == 32
  return (Bits32)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits32);
#endif
}

PYMMPERF_INLINE Bits16 truncate(Bits32 x) { return __builtin_convertvector(x, Bits16); }

struct BFloat16 : SinglePrecision {
  using Stored = uint16_t;
  using Packed = Bits16;
  static PYMMPERF_INLINE Floats widen(Bits16 x) { return (Floats)(extend(x) << 16); }
  // To the nearest even, in the high half of each lane.
  static PYMMPERF_INLINE Bits32 round(Floats x) { return (Bits32)x + 0x7fff + (((Bits32)x >> 16) & 1); }
  static PYMMPERF_INLINE Bits16 narrow(Floats x) {
    return truncate(x == x ? round(x) >> 16 : Bits32{} + 0x7fc0);
  }
};

struct Float16 : SinglePrecision {
  using Stored = uint16_t;
  using Packed = Bits16;
#if PYMMPERF_VECTOR_BYTES == 64
  static PYMMPERF_INLINE Floats widen(Bits16 x) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)x); }
  static PYMMPERF_INLINE Bits16 narrow(Floats x) { return (Bits16)_mm512_maskz_cvtps_ph(0xffff, x, 0); }
#elif PYMMPERF_VECTOR_BYTES == 32
  static PYMMPERF_INLINE Floats widen(Bits16 x) { return _mm256_cvtph_ps((__m128i)x); }
  static PYMMPERF_INLINE Bits16 narrow(Floats x) { return (Bits16)_mm256_cvtps_ph(x, 0); }
#elif defined(__aarch64__)
  static PYMMPERF_INLINE Floats widen(Bits16 x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
  static PYMMPERF_INLINE Bits16 narrow(Floats x) { return (Bits16)vcvt_f16_f32((float32x4_t)x); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  // Next to 0.5, floats are 2^-24 apart, as fp16's denormals are: adding or removing 0.5 converts those.
  static constexpr uint32_t kOneHalf = 0x3f000000;

  static PYMMPERF_INLINE Floats widen(Bits16 x) {
    const Bits32 bits = extend(x), magnitude = bits & 0x7fff;
    const Bits32 normal = (magnitude << 13) + kRebias;
    const Bits32 denormal = (Bits32)((Floats)(magnitude + kOneHalf) - 0.5f);
    const Bits32 wide = magnitude < 0x400 ? denormal : magnitude < 0x7c00 ? normal : normal + kRebias;
    return (Floats)(wide | ((bits & 0x8000) << 16));
  }

  static PYMMPERF_INLINE Bits16 narrow(Floats x) {
    const Bits32 bits = (Bits32)x & 0x7fffffff;
    const Floats magnitude = (Floats)bits;
    const Bits32 normal = (bits - kRebias + 0xfff + ((bits >> 13) & 1)) >> 13;
    const Bits32 denormal = (Bits32)(magnitude + 0.5f) - kOneHalf;
    const Bits32 special = x == x ? Bits32{} + 0x7c00 : Bits32{} + 0x7e00;
    const Bits32 half = magnitude < 0x1p-14f ? denormal : magnitude < 0x1p16f ? normal : special;
    return truncate(half | (((Bits32)x >> 16) & 0x8000));
  }
#endif
};

// Lanes beyond `count` hold 0.
template <class T>
PYMMPERF_INLINE typename T::Vector load(const typename T::Stored* from, int64_t count = T::kLanes) {
  typename T::Packed packed{};
  __builtin_memcpy(&packed, from, count * sizeof(*from));
  return T::widen(packed);
}

template <class T>
PYMMPERF_INLINE void store(typename T::Vector x, typename T::Stored* to, int64_t count = T::kLanes) {
  const typename T::Packed packed = T::narrow(x);
  __builtin_memcpy(to, &packed, count * sizeof(*to));
}

constexpr double kInverseFactorials[] = {
    1.0,        1.0,         1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,
    1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};

// For x <= 0, clamped to kExpFloor: exp(x) = power * (1 + the result). NaN stays NaN.
template <class T>
PYMMPERF_INLINE typename T::Vector split_exp(typename T::Vector x, typename T::Vector& power) {
  using Scalar = typename T::Scalar;
  using Vector = typename T::Vector;
  // Adding this rounds to an integer and leaves that integer, biased, in the lowest bits.
  constexpr Scalar kRounder = Scalar(3ull << (T::kMantissaBits - 1)) + T::kExponentBias;
  x = x < T::kExpFloor ? Vector{} + T::kExpFloor : x;
  const Vector rounded = x * Scalar(1.4426950408889634) + kRounder;
  const Vector exponent = rounded - kRounder;
  const Vector rest = x - exponent * T::kLn2High - exponent * T::kLn2Low;
  power = (Vector)((typename T::Bits)rounded << T::kMantissaBits);
  Vector series = Vector{} + Scalar(kInverseFactorials[T::kExpTerms]);
#pragma GCC unroll 16
  for (int term = T::kExpTerms - 1; term > 0; --term)
    series = series * rest + Scalar(kInverseFactorials[term]);
  return series * rest;
}

template <class T>
PYMMPERF_INLINE typename T::Vector exp_nonpositive(typename T::Vector x) {
  typename T::Vector power;
  const auto fraction = split_exp<T>(x, power);
  return x < T::kExpFloor ? typename T::Vector{} : power * fraction + power;
}

// Through exp(-2|x|) - 1, which keeps its relative accuracy near 0.
template <class T>
PYMMPERF_INLINE typename T::Vector tanh(typename T::Vector x) {
  typename T::Vector power;
  const auto fraction = split_exp<T>(x < 0 ? x + x : -(x + x), power);
  const auto exp_minus_one = power * fraction + (power - 1);
  const auto negative = exp_minus_one / (exp_minus_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace pymmperf::cpu
