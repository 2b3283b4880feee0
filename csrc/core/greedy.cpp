#include "greedy.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace pymmperf {
namespace {

// A tournament tree. Unlike a heap's, its update follows a known path and has no branch to mispredict.
class LightestBucket {
 public:
  static constexpr uint64_t kFull = ~uint64_t{0};

  LightestBucket(const IntVector& loads, const IntVector& places) {
    while (leaves_ < loads.size()) leaves_ *= 2;
    loads_.assign(2 * leaves_, kFull);
    buckets_.assign(2 * leaves_, 0);
    for (size_t bucket = 0; bucket < loads.size(); ++bucket) {
      if (places[bucket] > 0) loads_[leaves_ + bucket] = loads[bucket];
      buckets_[leaves_ + bucket] = bucket;
    }
    for (size_t node = leaves_ - 1; node > 0; --node) {
      const size_t winner = 2 * node + (loads_[2 * node + 1] < loads_[2 * node]);
      loads_[node] = loads_[winner];
      buckets_[node] = buckets_[winner];
    }
  }

  uint64_t bucket() const { return buckets_[1]; }
  uint64_t load() const { return loads_[1]; }

  void set_load(uint64_t load) {
    uint64_t bucket = buckets_[1];
    size_t node = leaves_ + bucket;
    loads_[node] = load;
    for (; node > 1; node /= 2) {
      const uint64_t rival = loads_[node ^ 1];
      const uint64_t rival_wins = -uint64_t((rival < load) | ((rival == load) & node & 1));
      bucket ^= (bucket ^ buckets_[node ^ 1]) & rival_wins;
      load = std::min(load, rival);
      loads_[node / 2] = load;
      buckets_[node / 2] = bucket;
    }
  }

 private:
  size_t leaves_ = 1;
  std::vector<uint64_t> loads_, buckets_;
};

}  // namespace

IntVector descending_order(Ints values) {
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  IntVector order(values.size), sorted(values.size);
  std::iota(order.begin(), order.end(), 0);
  const int64_t used_bits =
      std::accumulate(values.data, values.data + values.size, int64_t{0}, std::bit_or<>());
  // A radix sort: stable, and several times faster than comparing.
  for (int shift = 0; shift < 63 && used_bits >> shift; shift += kDigitBits) {
    const auto digit = [&](int64_t item) { return ~(values[item] >> shift) & (kDigits - 1); };
    int64_t starts[kDigits] = {};
    for (int64_t item = 0; item < values.size; ++item) ++starts[digit(item)];
    std::exclusive_scan(starts, starts + kDigits, starts, int64_t{0});
    for (int64_t item : order) sorted[starts[digit(item)]++] = item;
    order.swap(sorted);
  }
  return order;
}

void assign_greedily(Ints weights, const IntVector& order, const IntVector& loads, IntVector places,
                     IntVector& buckets) {
  LightestBucket lightest(loads, places);
  for (int64_t item : order) {
    require(lightest.load() != LightestBucket::kFull, "the buckets have no place for item ", item);
    const int64_t bucket = buckets[item] = lightest.bucket();
    lightest.set_load(--places[bucket] ? lightest.load() + weights[item] : LightestBucket::kFull);
  }
}

Buckets assign_by_squares(Ints lengths, int64_t bucket_count, int64_t places) {
  require(bucket_count > 0 && bucket_count <= kMaxItems, "bucket_count is out of range: ", bucket_count);
  checked_total("lengths", lengths);
  IntVector squares(lengths.size), buckets(lengths.size);
  bool overflowed = false;
  int64_t total = 0;
  for (int64_t i = 0; i < lengths.size; ++i) {
    overflowed |= __builtin_mul_overflow(lengths[i], lengths[i], &squares[i]);
    overflowed |= __builtin_add_overflow(total, squares[i], &total);
  }
  require(!overflowed, "the sum of squared lengths overflows int64");

  const IntVector order = descending_order(lengths);
  assign_greedily(view(squares), order, IntVector(bucket_count), IntVector(bucket_count, places), buckets);

  Buckets result{IntVector(lengths.size), IntVector(bucket_count)};
  for (int64_t bucket : buckets) ++result.counts[bucket];
  IntVector next(bucket_count);
  std::exclusive_scan(result.counts.begin(), result.counts.end(), next.begin(), int64_t{0});
  for (int64_t item : order) result.items[next[buckets[item]]++] = item;
  return result;
}

Transfers dist_sort(Ints counts) {
  const int64_t ranks = counts.size;
  require(ranks > 0, "counts must have an entry for each rank, got none");
  const int64_t total = checked_total("counts", counts), share = total / ranks;
  Transfers result{{}, {}, {}, IntVector(ranks, share)};

  // Spare rows stay on ranks that have them, and then go to the emptiest.
  IntVector claimants(ranks);
  std::iota(claimants.begin(), claimants.end(), 0);
  const auto claim = [&](int64_t rank) { return counts[rank] > share ? -1 : counts[rank]; };
  std::stable_sort(claimants.begin(), claimants.end(),
                   [&](int64_t a, int64_t b) { return claim(a) < claim(b); });
  for (int64_t i = 0; i < total % ranks; ++i) ++result.targets[claimants[i]];

  IntVector surplus(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) surplus[rank] = counts[rank] - result.targets[rank];
  int64_t receiver = ranks - 1;
  for (int64_t sender = ranks - 1; sender >= 0; --sender) {
    while (surplus[sender] > 0) {
      while (surplus[receiver] >= 0) --receiver;
      const int64_t rows = std::min(surplus[sender], -surplus[receiver]);
      result.senders.push_back(sender);
      result.receivers.push_back(receiver);
      result.rows.push_back(rows);
      surplus[sender] -= rows;
      surplus[receiver] += rows;
    }
  }
  return result;
}

}  // namespace pymmperf
