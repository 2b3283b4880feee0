// Run tables: which rows of a source go to which rows of a target.
#pragma once

#include <optional>
#include <vector>

#include "checks.h"

namespace pymmperf {

// One row of an int64 [n, 3] table.
struct Run {
  int64_t source;
  int64_t target;
  int64_t length;
};

struct RunTable {
  std::vector<Run> runs;  // In target order; target rows that no run covers are padding.
  int64_t extent;         // Rows in the target; for pad_table, rows in each padded item.
};

RunTable take_table(Ints starts, Ints lengths, int64_t rows);
RunTable pad_table(Ints lengths, int64_t rows, std::optional<int64_t> length, bool left);
RunTable unpad_table(Ints lengths, int64_t items, int64_t length, bool left);

// The table of the opposite copy, or nothing if runs overlap in the source, so that no copy can undo them.
std::optional<std::vector<Run>> reverse_table(const Run* runs, int64_t count);

// Throws unless every run is inside both tensors, and the targets ascend without overlap.
void check_table(const Run* runs, int64_t count, int64_t source_rows, int64_t target_rows);

}  // namespace pymmperf
