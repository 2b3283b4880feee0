#include "segments.h"

#include <algorithm>
#include <limits>

namespace pymmperf {
namespace {

bool inside(int64_t start, int64_t length, int64_t rows) {
  return start >= 0 && length >= 0 && start <= rows && length <= rows - start;
}

std::vector<Run> packed_to_padded(Ints lengths, int64_t length, bool left) {
  int64_t padded_rows;
  require(length >= 0, "length must not be negative, got ", length);
  require(!__builtin_mul_overflow(lengths.size, length, &padded_rows), lengths.size, " items of length ",
          length, " overflow int64");
  std::vector<Run> runs(lengths.size);
  int64_t packed = 0;
  for (int64_t i = 0; i < lengths.size; ++i) {
    require(lengths[i] <= length, "lengths[", i, "] is ", lengths[i], ", more than the padded length ",
            length);
    runs[i] = {packed, i * length + (left ? length - lengths[i] : 0), lengths[i]};
    packed += lengths[i];
  }
  return runs;
}

}  // namespace

RunTable take_table(Ints starts, Ints lengths, int64_t rows) {
  require(starts.size == lengths.size, "starts has ", starts.size, " entries, but lengths has ",
          lengths.size);
  RunTable table{std::vector<Run>(starts.size), checked_total("lengths", lengths)};
  int64_t target = 0;
  for (int64_t i = 0; i < starts.size; ++i) {
    require<std::out_of_range>(inside(starts[i], lengths[i], rows), "starts[", i, "] = ", starts[i],
                               " with lengths[", i, "] = ", lengths[i], " is outside the ", rows,
                               " rows of x");
    table.runs[i] = {starts[i], target, lengths[i]};
    target += lengths[i];
  }
  return table;
}

RunTable pad_table(Ints lengths, int64_t rows, std::optional<int64_t> length, bool left) {
  const int64_t total = checked_total("lengths", lengths);
  require(total == rows, "lengths add up to ", total, ", but x has ", rows, " rows");
  if (!length) length = lengths.size ? *std::max_element(lengths.data, lengths.data + lengths.size) : 0;
  return {packed_to_padded(lengths, *length, left), *length};
}

RunTable unpad_table(Ints lengths, int64_t items, int64_t length, bool left) {
  require(lengths.size == items, "lengths has ", lengths.size, " entries, but padded has ", items, " items");
  const int64_t total = checked_total("lengths", lengths);
  RunTable table{packed_to_padded(lengths, length, left), total};
  for (Run& run : table.runs) std::swap(run.source, run.target);
  return table;
}

std::optional<std::vector<Run>> reverse_table(const Run* runs, int64_t count) {
  constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();
  check_table(runs, count, kAnySize, kAnySize);
  std::vector<Run> reversed;
  reversed.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    if (runs[i].length > 0) reversed.push_back({runs[i].target, runs[i].source, runs[i].length});
  }
  const auto by_target = [](const Run& a, const Run& b) { return a.target < b.target; };
  if (!std::is_sorted(reversed.begin(), reversed.end(), by_target)) {
    std::sort(reversed.begin(), reversed.end(), by_target);
  }
  const auto overlap = [](const Run& a, const Run& b) { return a.target + a.length > b.target; };
  if (std::adjacent_find(reversed.begin(), reversed.end(), overlap) != reversed.end()) return std::nullopt;
  return reversed;
}

void check_table(const Run* runs, int64_t count, int64_t source_rows, int64_t target_rows) {
  int64_t covered = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Run& run = runs[i];
    require<std::out_of_range>(inside(run.source, run.length, source_rows), "run ", i, " reads ", run.length,
                               " rows from row ", run.source, " of ", source_rows);
    require<std::out_of_range>(inside(run.target, run.length, target_rows), "run ", i, " writes ", run.length,
                               " rows from row ", run.target, " of ", target_rows);
    require(run.target >= covered, "run ", i, " starts at target row ", run.target,
            ", before the previous run's end at ", covered);
    covered = run.target + run.length;
  }
}

}  // namespace pymmperf
