// The vector instructions. Poison spreads from element to element, and is a fault where it reaches a result.
#include <cmath>
#include <cstring>

#include "state.h"

namespace model {
namespace {

constexpr int32_t kLanes = 64;
constexpr int kNoRounding = 0, kToNearestEven = 1, kTowardsZero = 5;

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

template <class T>
T get(const uint8_t* bytes, int64_t index = 0) {
  T value;
  std::memcpy(&value, bytes + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void put(uint8_t* bytes, int64_t index, T value) {
  std::memcpy(bytes + index * sizeof(T), &value, sizeof(T));
}

template <class To, class From>
To bits_as(From value) {
  return get<To>(reinterpret_cast<const uint8_t*>(&value));
}

void start(int32_t count) {
  check(count > 0, "operand", "a count of 0 is not a no-op on every generation");
  issue(kVector);
}

void check_apart(Local a, uint64_t a_bytes, Local b, uint64_t b_bytes) {
  check(a.offset + a_bytes <= b.offset || b.offset + b_bytes <= a.offset, "operand", "operands overlap");
}

float apply(Operation operation, float a, float b) {
  switch (operation) {
    case Operation::kAdd:
      return a + b;
    case Operation::kMultiply:
      return a * b;
    case Operation::kDivide:
      return a / b;
    case Operation::kMax:
      return std::isnan(a) || a > b ? a : b;
    case Operation::kMin:
      return std::isnan(a) || a < b ? a : b;
    default:
      const float power = std::exp(a);
      return std::fpclassify(power) == FP_SUBNORMAL ? 0 : power;  // As the 950 does.
  }
}

// A tree within each repeat.
float reduce_lanes(Operation operation, const uint8_t* values, int32_t first, int32_t count) {
  if (count == 1) return get<float>(values, first);
  return apply(operation, reduce_lanes(operation, values, first, count / 2),
               reduce_lanes(operation, values, first + count / 2, count - count / 2));
}

}  // namespace

uint16_t to_half(float value) { return bits_as<uint16_t>(Half(value)); }
float from_half(uint16_t bits) { return bits_as<Half>(bits); }
float from_bfloat16(uint16_t bits) { return bits_as<float>(uint32_t(bits) << 16); }

uint16_t to_bfloat16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void elementwise(Operation operation, Local to, Local a, const Local* b, float scalar, int32_t count) {
  start(count);
  const uint64_t bytes = count * sizeof(float);
  for (const Local* source : {static_cast<const Local*>(&a), b}) {
    if (source && source->offset != to.offset) check_apart(to, bytes, *source, bytes);
  }
  const Bytes left = read(a, bytes), right = b ? read(*b, bytes) : left, result = write(to, bytes);
  if (settings.only_counts) return;
  for (int32_t i = 0; i < count; ++i) {
    put(result.values, i,
        apply(operation, get<float>(left.values, i), b ? get<float>(right.values, i) : scalar));
    put(result.is_defined, i, get<uint32_t>(left.is_defined, i) & get<uint32_t>(right.is_defined, i));
  }
}

void reduce(Operation operation, Local to, Local from, Local work, int32_t count) {
  start(count);
  const int32_t repeats = (count + kLanes - 1) / kLanes;
  const uint64_t work_bytes = whole_blocks(repeats * (operation == Operation::kMax ? 2 : 1) * sizeof(float));
  const Bytes source = read(from, count * sizeof(float)), used = write(work, work_bytes);
  const Bytes result = write(to, sizeof(float), 2 * sizeof(float));
  if (settings.only_counts) return;
  check(!std::memchr(source.is_defined, 0, count * sizeof(float)), "poison", "a reduction reads padding");
  float total = 0;
  for (int32_t first = 0; first < count; first += kLanes) {
    const float part =
        reduce_lanes(operation, source.values, first, count - first < kLanes ? count - first : kLanes);
    total = first ? apply(operation, total, part) : part;
  }
  std::memset(used.is_defined, 0, work_bytes);
  put(result.values, 0, total);
  std::memset(result.is_defined, 1, sizeof(float));
}

void cast(Local to, Type to_type, Local from, Type from_type, int mode, int32_t count) {
  start(count);
  const bool widens = to_type == Type::kFloat;
  const Type narrow = widens ? from_type : to_type;
  check((narrow == Type::kHalf || narrow == Type::kBFloat16) && (widens || from_type == Type::kFloat),
        "unmodelled", "this pair of types");
  check(widens ? mode == kNoRounding : mode != kNoRounding || narrow == Type::kHalf, "operand",
        "this cast has no such rounding mode");
  check(mode <= kToNearestEven || (mode == kTowardsZero && narrow == Type::kBFloat16), "unmodelled",
        "this rounding");
  const uint32_t from_size = widens ? 2 : 4, to_size = widens ? 4 : 2;
  check_apart(to, count * to_size, from, count * from_size);
  const Bytes source = read(from, count * from_size), result = write(to, count * to_size);
  if (settings.only_counts) return;
  for (int32_t i = 0; i < count; ++i) {
    if (widens) {
      put(result.values, i,
          (narrow == Type::kHalf ? from_half : from_bfloat16)(get<uint16_t>(source.values, i)));
      put(result.is_defined, i, get<uint16_t>(source.is_defined, i) == 0x0101 ? 0x01010101u : 0u);
    } else {
      const uint16_t rounded = (narrow == Type::kHalf ? to_half : to_bfloat16)(get<float>(source.values, i));
      put<uint16_t>(result.values, i, mode == kTowardsZero ? get<uint32_t>(source.values, i) >> 16 : rounded);
      put<uint16_t>(result.is_defined, i, get<uint32_t>(source.is_defined, i) == 0x01010101u ? 0x0101 : 0);
    }
  }
}

void duplicate_words(Local to, uint32_t word, uint64_t lanes, int repeats, int block_stride,
                     int repeat_stride) {
  start(repeats);
  check(block_stride == 1 && repeat_stride == 8, "unmodelled", "a strided Duplicate");
  const Bytes result = write(to, repeats * kLanes * sizeof(word));
  if (settings.only_counts) return;
  for (int32_t i = 0; i < repeats * kLanes; ++i) {
    if (!(lanes >> i % kLanes & 1)) continue;
    put(result.values, i, word);
    put(result.is_defined, i, 0x01010101u);
  }
}

}  // namespace model
