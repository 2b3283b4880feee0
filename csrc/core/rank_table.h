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

}  // namespace pymmperf
