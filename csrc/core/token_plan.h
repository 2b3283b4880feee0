// The token planner. pymmperf/ops/rank_table/fallback_tokens.py explains the method; the two must agree
// exactly, because the ranks of one job may run different back ends.
#pragma once

#include "rank_table.h"

namespace pymmperf {

struct TokenProblem {
  Ints lengths, owners, can_cut;  // An entry for each document.
  Ints nodes;                     // An entry for each rank.
  int64_t linear, quadratic, window, move_cost, key_cost;
  int64_t tolerance_ppm;  // In millionths of the mean load.
};

struct TokenPlan {
  IntVector documents, starts, stops, ranks;  // An entry for each piece, sorted by document and start.
  IntVector loads_before, loads_after;        // An entry for each rank.
};

TokenPlan plan_tokens(const TokenProblem& problem);

}  // namespace pymmperf
