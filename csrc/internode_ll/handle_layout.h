// Where the parts of a Handle lie in its one allocation.
#pragma once

#include <cstddef>

#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

class HandleLayout {
 public:
  // The epoch and the receipt come first. The epoch of the first combine follows them.
  static constexpr int kHeadBytes = sizeof(Epoch) + sizeof(uint64_t);

  HandleLayout(const Shape& shape, int cap, int ranks, int remote_peers, int remote_nodes, int most_terms)
      : has_remote_peers_(remote_peers) {
    take(kHeadBytes + sizeof(Epoch));
    sent_ = take(sizeof(Sent) * cap * shape.topk.value);
    ranges_ = take(sizeof(int64_t) * shape.local_experts * ranks);
    sources_ = take(sizeof(int) * shape.local_experts * shape.expert_rows);
    routes_ = take(sizeof(Route) * shape.max_routes);
    remote_routes_ = take(sizeof(RemoteRoutes) * ranks);
    summands_ = take(shape.is_weighted * sizeof(Summand) * shape.max_routes);
    choices_ = take(shape.is_weighted * sizeof(Pick) * cap * shape.topk.value);
    outbox_ = take(size_t{kLineBytes} * shape.rows_offset * remote_peers);
    terms_ = take(sizeof(RowPlace) * remote_nodes * cap * most_terms);
    sum_rows_ = take(bool(most_terms) * sizeof(uint32_t) * cap * shape.topk.value);
    returned_ = take(bool(most_terms) * sizeof(Sent) * cap * shape.topk.value);
  }

  size_t bytes() const { return bytes_; }
  size_t ranges_offset() const { return ranges_; }
  size_t sources_offset() const { return sources_; }

  Handle at(char* base) const {
    return {reinterpret_cast<Epoch*>(base),
            reinterpret_cast<uint64_t*>(base + sizeof(Epoch)),
            reinterpret_cast<Sent*>(base + sent_),
            reinterpret_cast<int64_t*>(base + ranges_),
            reinterpret_cast<int*>(base + sources_),
            reinterpret_cast<Route*>(base + routes_),
            has_remote_peers_ ? reinterpret_cast<RemoteRoutes*>(base + remote_routes_) : nullptr,
            reinterpret_cast<Summand*>(base + summands_),
            reinterpret_cast<Pick*>(base + choices_)};
  }

  char* outbox_of(const Handle& handle) const { return reinterpret_cast<char*>(handle.epoch) + outbox_; }

  void place_sums(const Handle& handle, NodeSums& sums) const {
    char* const base = reinterpret_cast<char*>(handle.epoch);
    sums.terms = reinterpret_cast<RowPlace*>(base + terms_);
    sums.sum_rows = reinterpret_cast<uint32_t*>(base + sum_rows_);
    sums.sent = handle.sent, sums.returned = reinterpret_cast<Sent*>(base + returned_);
  }

 private:
  static Lines lines_for(size_t bytes) { return (bytes + kLineBytes - 1) / kLineBytes; }

  size_t take(size_t bytes) {
    const size_t start = bytes_;
    bytes_ += size_t{lines_for(bytes)} * kLineBytes;
    return start;
  }

  bool has_remote_peers_;
  size_t bytes_ = 0, sent_, ranges_, sources_, routes_, remote_routes_, summands_, choices_, outbox_;
  size_t terms_, sum_rows_, returned_;
};

}  // namespace ll_ep::internode_ll
