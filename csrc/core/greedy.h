// Largest-first assignment, and the fixed rank-table algorithms that MindSpeed-MM users rely on.
// pymmperf/ops/rank_table/fallback_greedy.py gives the same results.
#pragma once

#include <vector>

#include "checks.h"

namespace pymmperf {

using IntVector = std::vector<int64_t>;

inline Ints view(const IntVector& values) { return {values.data(), static_cast<int64_t>(values.size())}; }

// Indices of non-negative values, largest first; the lower index wins a tie.
IntVector descending_order(Ints values);

// Gives each item of `order` in turn to the lightest bucket with a free place (the lowest on a tie), and
// writes that bucket to buckets[item]. There must be enough places, and loads must fit int64.
void assign_greedily(Ints weights, const IntVector& order, const IntVector& loads, IntVector places,
                     IntVector& buckets);

struct Buckets {
  IntVector items;   // Bucket by bucket, each in the order of assignment.
  IntVector counts;  // Items in each bucket.
};

// Assigns items, longest first, by their squared lengths.
Buckets assign_by_squares(Ints lengths, int64_t bucket_count, int64_t places);

struct Transfers {
  IntVector senders, receivers, rows;  // An entry for each pair of ranks that exchanges rows.
  IntVector targets;                   // Rows on each rank afterwards.
};

// Evens out row counts, moving as few rows as possible.
Transfers dist_sort(Ints counts);

}  // namespace pymmperf
