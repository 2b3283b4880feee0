// The owner-aware balance planner. pymmperf/ops/rank_table/fallback_balance.py explains the method; the two
// must agree exactly, because the ranks of one job may run different back ends.
#pragma once

#include <optional>

#include "greedy.h"

namespace pymmperf {

// A rank for each item. The search stops once no load is above `limit`. A plan made from scratch is taken
// only if it is better by more than `slack`. With `counts`, rank r ends with exactly counts[r] items.
IntVector plan_balance(Ints costs, Ints sizes, Ints owners, int64_t ranks, int64_t limit, int64_t slack,
                       std::optional<Ints> counts);

// Each item's rank after the search has run in each group of ranks in turn, going on past ranks that it
// cannot help. It checks nothing. A group may be over the limit on average, so the costs must add up to less
// than 2^62.
IntVector relieve(Ints costs, Ints sizes, Ints owners, int64_t ranks, int64_t limit,
                  const std::vector<IntVector>& groups);

void check_owners(Ints owners, int64_t ranks);

IntVector all_ranks(int64_t ranks);

// The busiest rank's load.
int64_t peak_of(Ints costs, const IntVector& places, int64_t ranks);

}  // namespace pymmperf
