// Argument checks for torch-free code. pybind11 turns std::invalid_argument into ValueError and
// std::out_of_range into IndexError.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace pymmperf {

// tests/ops/test_limits.py keeps these equal to the limits in pymmperf/ops/checks.py.
constexpr int64_t kMaxRanks = 1 << 20, kMaxItems = 1 << 26;
constexpr int64_t kMaxTokens = int64_t{1} << 32;

// A borrowed, contiguous array of integers.
struct Ints {
  const int64_t* data;
  int64_t size;

  int64_t operator[](int64_t index) const { return data[index]; }
};

template <class Error, class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <class Error = std::invalid_argument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Error>(parts...);
}

// The sum of values that must not be negative.
inline int64_t checked_total(const char* name, Ints values) {
  int64_t total = 0;
  bool overflowed = false;
  for (int64_t i = 0; i < values.size; ++i) {
    require(values[i] >= 0, name, "[", i, "] must not be negative, got ", values[i]);
    overflowed |= __builtin_add_overflow(total, values[i], &total);
  }
  require(!overflowed, "the sum of ", name, " overflows int64");
  return total;
}

}  // namespace pymmperf
