#include "rank_table.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace pymmperf {
namespace {

constexpr int64_t kMoveWindow = 8;
constexpr int64_t kSwapCandidates = 32;
constexpr int64_t kSwapPartners = 64;
constexpr int64_t kWorkPerItem = 64, kBaseWork = 100000, kItemsPerWorkUnit = 256;

using Entry = std::pair<int64_t, int64_t>;  // (cost, item) or (load, rank)

IntVector loads_of(Ints costs, const IntVector& places, int64_t ranks) {
  IntVector loads(ranks);
  for (int64_t item = 0; item < costs.size; ++item) loads[places[item]] += costs[item];
  return loads;
}

class Search {
 public:
  Search(Ints costs, Ints sizes, IntVector& places, int64_t ranks, int64_t limit, bool may_move)
      : costs_(costs),
        sizes_(sizes),
        places_(places),
        limit_(limit),
        may_move_(may_move),
        loads_(loads_of(costs, places, ranks)),
        held_(ranks) {
    for (auto& items : held_) items.reserve(costs.size / ranks + kMoveWindow);
    for (int64_t item = 0; item < costs.size; ++item) held_[places[item]].push_back({costs[item], item});
    for (auto& items : held_) std::sort(items.begin(), items.end());
  }

  void run(const IntVector& group, bool skips_stuck = false) {
    by_load_.clear();
    work_left_ = kBaseWork;
    for (int64_t rank : group) {
      by_load_.insert({loads_[rank], rank});
      work_left_ += kWorkPerItem * held_[rank].size();
    }
    while (work_left_ > 0 && !by_load_.empty() && by_load_.rbegin()->first > limit_) {
      const int64_t busiest = by_load_.rbegin()->second;
      best_ = {};
      if (!may_move_ || !find_move(busiest)) find_swap(busiest);
      if (best_.give >= 0) {
        apply(busiest);
      } else if (skips_stuck) {
        by_load_.erase(std::prev(by_load_.end()));
      } else {
        return;
      }
    }
  }

 private:
  struct Step {
    double score = 0;
    int64_t partner = -1, give = -1, take = -1;
  };

  static int64_t first_at_least(const std::vector<Entry>& items, int64_t cost) {
    return std::lower_bound(items.begin(), items.end(), Entry{cost, -1}) - items.begin();
  }

  void consider(int64_t excess, int64_t room, int64_t shifted, int64_t size, Step step) {
    if (shifted <= 0) return;
    const int64_t gain = std::min(shifted, excess) - std::max<int64_t>(0, shifted - room);
    step.score = static_cast<double>(gain) / static_cast<double>(std::max<int64_t>(size, 1));
    if (step.score > best_.score) best_ = step;
  }

  // Whether the best move leaves its receiver within the limit.
  bool find_move(int64_t busiest) {
    const auto [load, partner] = *by_load_.begin();
    const int64_t excess = loads_[busiest] - limit_, room = limit_ - load;
    const auto& items = held_[busiest];
    const int64_t middle = first_at_least(items, std::min(excess, room));
    const int64_t begin = std::max<int64_t>(0, middle - kMoveWindow);
    for (int64_t i = std::min<int64_t>(items.size(), middle + kMoveWindow) - 1; i >= begin; --i) {
      consider(excess, room, items[i].first, sizes_[items[i].second], {0, partner, items[i].second, -1});
    }
    work_left_ -= kMoveWindow;
    return best_.give >= 0 && costs_[best_.give] <= room;
  }

  void find_swap(int64_t busiest) {
    const auto& items = held_[busiest];
    const int64_t count = items.size(), stride = (count + kSwapCandidates - 1) / kSwapCandidates;
    const int64_t excess = loads_[busiest] - limit_;
    int64_t tried = 0;
    for (const auto& [load, partner] : by_load_) {
      const int64_t room = limit_ - load;
      if (room <= 0 || tried++ == kSwapPartners) return;
      const auto& others = held_[partner];
      for (int64_t i = count - 1; i >= 0; i -= stride, --work_left_) {
        const auto [cost, give] = items[i];
        const int64_t middle = first_at_least(others, cost - std::min(excess, room));
        const int64_t end = std::min<int64_t>(others.size(), middle + 1);
        for (int64_t j = std::max<int64_t>(0, middle - 1); j < end; ++j) {
          const auto [other_cost, take] = others[j];
          consider(excess, room, cost - other_cost, sizes_[give] + sizes_[take], {0, partner, give, take});
        }
      }
      if (best_.give >= 0) return;
    }
  }

  void apply(int64_t busiest) {
    auto sender = by_load_.extract(std::prev(by_load_.end()));
    auto receiver = by_load_.extract({loads_[best_.partner], best_.partner});
    relocate(best_.give, best_.partner);
    if (best_.take >= 0) relocate(best_.take, busiest);
    sender.value().first = loads_[busiest];
    receiver.value().first = loads_[best_.partner];
    by_load_.insert(std::move(sender));
    by_load_.insert(std::move(receiver));
    work_left_ -= (held_[busiest].size() + held_[best_.partner].size()) / kItemsPerWorkUnit;
  }

  void relocate(int64_t item, int64_t rank) {
    const Entry entry{costs_[item], item};
    auto &from = held_[places_[item]], &to = held_[rank];
    from.erase(std::lower_bound(from.begin(), from.end(), entry));
    to.insert(std::lower_bound(to.begin(), to.end(), entry), entry);
    loads_[places_[item]] -= entry.first;
    loads_[rank] += entry.first;
    places_[item] = rank;
  }

  const Ints costs_, sizes_;
  IntVector& places_;
  const int64_t limit_;
  const bool may_move_;
  int64_t work_left_ = 0;
  IntVector loads_;
  std::vector<std::vector<Entry>> held_;  // Each rank's items, ascending.
  std::set<Entry> by_load_;
  Step best_;
};

// Each rank keeps its largest items, up to its count; the rest are assigned to the free places.
IntVector meet_counts(Ints costs, Ints sizes, IntVector places, IntVector free_places) {
  IntVector loads(free_places.size());
  std::vector<bool> released(costs.size);
  for (int64_t item : descending_order(sizes)) {
    released[item] = free_places[places[item]] == 0;
    if (released[item]) continue;
    --free_places[places[item]];
    loads[places[item]] += costs[item];
  }
  IntVector order;
  for (int64_t item : descending_order(costs)) {
    if (released[item]) order.push_back(item);
  }
  assign_greedily(costs, order, loads, free_places, places);
  return places;
}

void return_needless_moves(Ints costs, Ints owners, int64_t ranks, int64_t ceiling, IntVector& places) {
  IntVector loads = loads_of(costs, places, ranks);
  for (int64_t item = 0; item < costs.size; ++item) {
    if (places[item] == owners[item] || loads[owners[item]] + costs[item] > ceiling) continue;
    loads[places[item]] -= costs[item];
    loads[owners[item]] += costs[item];
    places[item] = owners[item];
  }
}

void check_problem(Ints costs, Ints sizes, Ints owners, int64_t ranks, std::optional<Ints> counts) {
  check_owners(owners, ranks);
  require(sizes.size == costs.size && owners.size == costs.size, "costs, sizes and owners have ", costs.size,
          ", ", sizes.size, " and ", owners.size, " entries");
  checked_total("sizes", sizes);
  require(!counts || (counts->size == ranks && checked_total("counts", *counts) == costs.size),
          "counts must share ", costs.size, " items among ", ranks, " ranks");
}

}  // namespace

void check_owners(Ints owners, int64_t ranks) {
  require(ranks > 0 && ranks <= kMaxRanks, "world_size is out of range: ", ranks);
  for (int64_t i = 0; i < owners.size; ++i) {
    require(owners[i] >= 0 && owners[i] < ranks, "owners[", i, "] = ", owners[i], " is outside the world");
  }
}

IntVector all_ranks(int64_t ranks) {
  IntVector group(ranks);
  std::iota(group.begin(), group.end(), 0);
  return group;
}

int64_t peak_of(Ints costs, const IntVector& places, int64_t ranks) {
  const IntVector loads = loads_of(costs, places, ranks);
  return *std::max_element(loads.begin(), loads.end());
}

IntVector relieve(Ints costs, Ints sizes, Ints owners, int64_t ranks, int64_t limit,
                  const std::vector<IntVector>& groups) {
  IntVector places(owners.data, owners.data + owners.size);
  Search search(costs, sizes, places, ranks, limit, true);
  for (const IntVector& group : groups) search.run(group, true);
  return_needless_moves(costs, owners, ranks, limit, places);
  return places;
}

IntVector plan_balance(Ints costs, Ints sizes, Ints owners, int64_t ranks, int64_t limit, int64_t slack,
                       std::optional<Ints> counts) {
  const int64_t total = checked_total("costs", costs);
  check_problem(costs, sizes, owners, ranks, counts);
  require(limit >= 0 && slack >= 0, "limit and slack must not be negative, got ", limit, " and ", slack);
  // Otherwise the lightest rank could be the busiest too, and have less than no room.
  require(limit >= total / ranks + (total % ranks > 0), "limit ", limit, " is below the mean load");
  const IntVector capacity =
      counts ? IntVector(counts->data, counts->data + ranks) : IntVector(ranks, costs.size);
  IntVector start(owners.data, owners.data + owners.size);
  if (counts) start = meet_counts(costs, sizes, start, capacity);
  const int64_t start_peak = peak_of(costs, start, ranks);
  if (start_peak <= limit) return start;

  IntVector places = start;
  Search(costs, sizes, places, ranks, limit, !counts).run(all_ranks(ranks));
  int64_t peak = peak_of(costs, places, ranks);
  if (peak > limit) {
    IntVector fresh(costs.size);
    assign_greedily(costs, descending_order(costs), IntVector(ranks), capacity, fresh);
    Search(costs, sizes, fresh, ranks, limit, !counts).run(all_ranks(ranks));
    const int64_t fresh_peak = peak_of(costs, fresh, ranks);
    if (fresh_peak < peak - slack) {
      places = std::move(fresh);
      peak = fresh_peak;
    }
  }
  if (peak >= start_peak) return start;
  if (!counts) return_needless_moves(costs, owners, ranks, std::max(peak, limit), places);
  return places;
}

}  // namespace pymmperf
