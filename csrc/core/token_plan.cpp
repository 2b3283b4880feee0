#include "token_plan.h"

#include <algorithm>
#include <map>
#include <queue>
#include <tuple>

namespace pymmperf {
namespace {

using Wide = __int128;                      // Holds any cost times any squared count of tokens.
using Entry = std::pair<int64_t, int64_t>;  // (load, rank)

constexpr int64_t kMillion = 1000000, kMaxWork = (int64_t{1} << 62) - 1;
constexpr int64_t kZigzagSkew = 8, kWideGap = 4, kNotableDelay = 8;

struct Piece {
  int64_t document, start, stop, rank;
};

struct Draft {
  std::vector<Piece> pieces;
  IntVector loads;
  Wide time;
};

// A part of one document's work, before its tokens are chosen.
struct Share {
  int64_t document, work, rank;
};

int64_t max_of(const IntVector& values) { return *std::max_element(values.begin(), values.end()); }

class Planner : TokenProblem {
 public:
  explicit Planner(const TokenProblem& problem) : TokenProblem(problem), ranks_(nodes.size) {
    costs_.reserve(lengths.size);
    for (int64_t document = 0; document < lengths.size; ++document) {
      const Wide cost = wide_work(lengths[document]);
      require(cost <= kMaxWork - total_,
              "the documents' total work overflows 2**62: give the costs in a larger unit");
      costs_.push_back(cost);
      total_ += costs_.back();
    }
    std::map<int64_t, IntVector> by_node;
    for (int64_t rank = 0; rank < ranks_; ++rank) by_node[nodes[rank]].push_back(rank);
    if (by_node.size() > 1) {
      for (auto& node : by_node) groups_.push_back(std::move(node.second));
    }
    groups_.push_back(all_ranks(ranks_));
  }

  // The best draft, and the loads before it.
  std::pair<Draft, IntVector> plan() const {
    const int64_t mean = (total_ + ranks_ - 1) / ranks_;
    const int64_t slack = std::min<Wide>(total_, Wide{mean} * tolerance_ppm / kMillion);
    int64_t longest = 0, max_uncut = 0;
    bool can_cut_any = false;
    for (int64_t document = 0; document < lengths.size; ++document) {
      longest = std::max(longest, lengths[document]);
      if (!can_cut[document]) max_uncut = std::max(max_uncut, costs_[document]);
      can_cut_any |= can_cut[document] != 0;
    }
    const int64_t dearest_token = work(longest) - work(std::max<int64_t>(0, longest - 1));
    const int64_t limit = std::min(total_, std::max({mean, dearest_token, max_uncut}) + slack);
    const int64_t whole_limit = std::max(limit, std::min(total_, work(longest) + slack));

    Draft best = whole(owners);
    const IntVector before = best.loads;
    if (best.time <= limit) return {std::move(best), before};
    const auto consider = [&best](Draft draft, int64_t margin) {
      if (draft.time + margin < best.time) best = std::move(draft);
    };

    Draft searched = whole(view(relieve(view(costs_), lengths, owners, ranks_, whole_limit, groups_)));
    const int64_t searched_peak = max_of(searched.loads);
    consider(std::move(searched), 0);
    if (searched_peak - slack > whole_limit) {
      const IntVector places = plan_balance(view(costs_), lengths, owners, ranks_, whole_limit, slack, {});
      consider(whole(view(places)), slack);
    }
    if (searched_peak - slack > limit && can_cut_any) {
      consider(cut(limit), slack);
      int64_t delay = best.time - limit;
      while (delay > std::max<int64_t>(1, limit / kNotableDelay)) {
        delay /= 2;
        consider(cut(limit + delay), slack);
      }
    }
    return {std::move(best), before};
  }

 private:
  Wide wide_work(int64_t tokens) const {
    const Wide beyond = std::max<int64_t>(0, tokens - window);
    return Wide{linear} * tokens + quadratic * (Wide{tokens} * tokens - beyond * beyond) / 2;
  }

  // The cost of a document's first `tokens` tokens. The constructor has checked that it fits.
  int64_t work(int64_t tokens) const { return wide_work(tokens); }

  Draft whole(Ints places) const {
    std::vector<Piece> pieces(lengths.size);
    for (int64_t document = 0; document < lengths.size; ++document) {
      pieces[document] = whole_piece(document, places[document]);
    }
    return estimate(std::move(pieces));
  }

  Piece whole_piece(int64_t document, int64_t rank) const {
    return {document, 0, lengths[document], lengths[document] ? rank : owners[document]};
  }

  Draft cut(int64_t limit) const {
    std::vector<bool> zigzags(lengths.size);
    int64_t excess = 0;
    for (int64_t document = 0; document < lengths.size; ++document) {
      zigzags[document] = needs_zigzag(document, limit);
      if (zigzags[document]) excess += costs_[document] - limit;
    }
    const bool has_wide_gaps = excess / ranks_ >= limit / kWideGap;
    std::vector<Share> shares = move_shares(has_wide_gaps ? zigzags : std::vector<bool>(lengths.size), limit);
    const int64_t in_order = shares.size();
    wrap_around(shares, separate_uncut(shares, limit));

    const auto by_document = [](const Share& a, const Share& b) { return a.document < b.document; };
    std::sort(shares.begin() + in_order, shares.end(), by_document);
    std::inplace_merge(shares.begin(), shares.begin() + in_order, shares.end(), by_document);
    std::vector<Piece> pieces;
    pieces.reserve(shares.size());
    for (auto first = shares.begin(), last = first; first != shares.end(); first = last) {
      while (last != shares.end() && last->document == first->document) ++last;
      if (last - first == 1) {
        pieces.push_back(whole_piece(first->document, first->rank));
        continue;
      }
      std::map<int64_t, int64_t> works;
      for (auto share = first; share != last; ++share) works[share->rank] += share->work;
      add_pieces(first->document, works, zigzags[first->document], pieces);
    }
    return estimate(std::move(pieces));
  }

  bool needs_zigzag(int64_t document, int64_t limit) const {
    if (costs_[document] - limit <= limit / 2) return false;
    const int64_t half = lengths[document] / 2, first = work(half), second = work(2 * half) - first;
    return second - first > first / kZigzagSkew;
  }

  std::vector<Share> move_shares(const std::vector<bool>& is_spread, int64_t limit) const {
    IntVector loads(ranks_), documents, works, sizes, places;
    for (int64_t document = 0; document < lengths.size; ++document) {
      if (!is_spread[document]) loads[owners[document]] += costs_[document];
    }
    for (int64_t document = 0; document < lengths.size; ++document) {
      const int64_t cost = costs_[document], length = lengths[document], owner = owners[document];
      const auto add = [&](int64_t part, int64_t size) {
        documents.push_back(document);
        works.push_back(part);
        sizes.push_back(size);
        places.push_back(owner);
      };
      if (is_spread[document]) {
        add(std::max<int64_t>(0, limit - loads[owner]), length);
        loads[owner] += works.back();
      } else if (cost <= limit) {
        add(cost, length);
      } else {
        for (int64_t left = cost; left > 0; left -= limit) {
          add(std::min(left, limit), Wide{length} * std::min(left, limit) / cost);
        }
      }
    }
    places = relieve(view(works), view(sizes), view(places), ranks_, limit, groups_);
    std::vector<Share> shares(documents.size());
    for (size_t i = 0; i < shares.size(); ++i) {
      shares[i] = {documents[i], is_spread[documents[i]] ? costs_[documents[i]] : works[i], places[i]};
    }
    return shares;
  }

  // Returns the limit that the documents which cannot be cut allow.
  int64_t separate_uncut(std::vector<Share>& shares, int64_t limit) const {
    IntVector works, sizes, places;
    for (const Share& share : shares) {
      if (can_cut[share.document]) continue;
      works.push_back(share.work);
      sizes.push_back(lengths[share.document]);
      places.push_back(share.rank);
    }
    places = plan_balance(view(works), view(sizes), view(places), ranks_, limit, 0, {});
    auto place = places.begin();
    for (Share& share : shares) {
      if (!can_cut[share.document]) share.rank = *place++;
    }
    return std::max(limit, peak_of(view(works), places, ranks_));
  }

  void wrap_around(std::vector<Share>& shares, int64_t limit) const {
    IntVector loads(ranks_);
    for (const Share& share : shares) loads[share.rank] += share.work;
    std::vector<IntVector> held(ranks_);  // Indices, since `shares` grows.
    for (size_t i = 0; i < shares.size(); ++i) {
      if (can_cut[shares[i].document] && loads[shares[i].rank] > limit) held[shares[i].rank].push_back(i);
    }
    const auto turn = [&](int64_t i) { return std::tuple(shares[i].work == limit, -shares[i].work, i); };
    for (const IntVector& group : groups_) {
      std::priority_queue<Entry, std::vector<Entry>, std::greater<>> receivers;
      std::vector<Entry> senders;
      for (int64_t rank : group) {
        if (loads[rank] < limit) receivers.push({loads[rank], rank});
        if (loads[rank] > limit) senders.push_back({-loads[rank], rank});
      }
      std::sort(senders.begin(), senders.end());
      for (const Entry& entry : senders) {
        const int64_t sender = entry.second;
        std::sort(held[sender].begin(), held[sender].end(),
                  [&](int64_t a, int64_t b) { return turn(a) < turn(b); });
        for (int64_t i : held[sender]) {
          while (!receivers.empty() && shares[i].work > 0 && loads[sender] > limit) {
            const auto [load, receiver] = receivers.top();
            receivers.pop();
            const int64_t part = std::min({shares[i].work, loads[sender] - limit, limit - load});
            shares.push_back({shares[i].document, part, receiver});
            shares[i].work -= part;
            loads[sender] -= part;
            loads[receiver] += part;
            if (loads[receiver] < limit) receivers.push({loads[receiver], receiver});
          }
        }
      }
    }
  }

  void add_pieces(int64_t document, const std::map<int64_t, int64_t>& works, bool zigzag,
                  std::vector<Piece>& pieces) const {
    const int64_t length = lengths[document];
    const auto back = [&](int64_t tokens) { return length - (zigzag ? tokens / 2 : 0); };
    const auto front = [&](int64_t tokens) { return tokens - (zigzag ? tokens / 2 : 0); };
    const auto work_of = [&](int64_t tokens) {
      return work(front(tokens)) + costs_[document] - work(back(tokens));
    };

    std::vector<Entry> order;
    for (const auto& [rank, part] : works) order.push_back({zigzag ? -part : part, rank});
    std::sort(order.begin(), order.end());
    std::vector<Piece> runs(2 * order.size());
    int64_t taken = 0, target = 0;
    for (size_t i = 0; i < order.size(); ++i) {
      const int64_t rank = order[i].second;
      target += works.at(rank);
      int64_t tokens = length;
      if (i + 1 < order.size()) {
        for (int64_t low = taken; low < tokens;) {
          const int64_t middle = (low + tokens) / 2;
          if (work_of(middle) < target) {
            low = middle + 1;
          } else {
            tokens = middle;
          }
        }
        if (tokens > taken && target - work_of(tokens - 1) < work_of(tokens) - target) --tokens;
      }
      runs[i] = {document, front(taken), front(tokens), rank};
      runs[runs.size() - 1 - i] = {document, back(tokens), back(taken), rank};
      taken = tokens;
    }
    const size_t first = pieces.size();
    for (const Piece& run : runs) {
      if (pieces.size() > first && pieces.back().rank == run.rank) {
        pieces.back().stop = run.stop;
      } else if (run.start < run.stop) {
        pieces.push_back(run);
      }
    }
  }

  Draft estimate(std::vector<Piece> pieces) const {
    IntVector loads(ranks_), sent(ranks_), received(ranks_), keys_sent(ranks_), keys_received(ranks_);
    size_t first = 0;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const auto [document, start, stop, rank] = pieces[i];
      loads[rank] += stop - start == lengths[document] ? costs_[document] : work(stop) - work(start);
      if (rank != owners[document]) {
        sent[owners[document]] += stop - start;
        received[rank] += stop - start;
      }
      if (start == 0) {
        first = i;
      } else if (stop == lengths[document]) {
        count_keys(&pieces[first], i + 1 - first, keys_sent, keys_received);
      }
    }
    const Wide time = max_of(loads) + Wide{move_cost} * std::max(max_of(sent), max_of(received)) +
                      Wide{key_cost} * std::max(max_of(keys_sent), max_of(keys_received));
    return {std::move(pieces), std::move(loads), time};
  }

  // Adds the keys that one document's pieces exchange. A rank fetches each key once.
  void count_keys(const Piece* pieces, int64_t count, IntVector& sent, IntVector& received) const {
    std::map<int64_t, int64_t> known;
    IntVector reader_steps(count);
    for (int64_t i = 0; i < count; ++i) {
      const Piece& piece = pieces[i];
      const int64_t begin = std::max(known[piece.rank], piece.start - window + 1);
      known[piece.rank] = piece.stop;
      if (begin >= piece.start) continue;
      const Piece* source =
          std::partition_point(pieces, pieces + i, [&](const Piece& p) { return p.stop <= begin; });
      received[piece.rank] += piece.start - begin;
      sent[source->rank] += source->stop - begin;
      ++reader_steps[source - pieces + 1];
      --reader_steps[i];
    }
    for (int64_t i = 0, readers = 0; i < count; ++i) {
      readers += reader_steps[i];
      sent[pieces[i].rank] += readers * (pieces[i].stop - pieces[i].start);
    }
  }

  const int64_t ranks_;
  IntVector costs_;
  int64_t total_ = 0;
  std::vector<IntVector> groups_;  // The sets of ranks that even out their work, in turn.
};

}  // namespace

TokenPlan plan_tokens(const TokenProblem& problem) {
  check_owners(problem.owners, problem.nodes.size);
  require(problem.owners.size == problem.lengths.size && problem.can_cut.size == problem.lengths.size,
          "lengths, owners and can_cut have ", problem.lengths.size, ", ", problem.owners.size, " and ",
          problem.can_cut.size, " entries");
  require(checked_total("lengths", problem.lengths) <= kMaxTokens, "lengths add up to too many tokens");
  require(std::min({problem.linear, problem.quadratic, problem.move_cost, problem.key_cost,
                    problem.tolerance_ppm}) >= 0,
          "costs and the tolerance must not be negative");
  require(problem.window > 0, "window must be at least 1, got ", problem.window);

  auto [best, before] = Planner(problem).plan();
  TokenPlan plan{{}, {}, {}, {}, std::move(before), std::move(best.loads)};
  for (IntVector* column : {&plan.documents, &plan.starts, &plan.stops, &plan.ranks})
    column->reserve(best.pieces.size());
  for (const Piece& piece : best.pieces) {
    plan.documents.push_back(piece.document);
    plan.starts.push_back(piece.start);
    plan.stops.push_back(piece.stop);
    plan.ranks.push_back(piece.rank);
  }
  return plan;
}

}  // namespace pymmperf
