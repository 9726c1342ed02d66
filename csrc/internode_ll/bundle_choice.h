// Which of a rank's dispatches go in bundles. docs/protocol.md has the reason for the limit.
#pragma once

#include <climits>
#include <cmath>

#include "internode_ll/endpoint.h"

namespace ll_ep::internode_ll {

class BundleChoice {
 public:
  BundleChoice(const Endpoint& endpoint, const Shape& shape, int cap) {
    const Forwarding& forwarding = endpoint.network.forwarding;
    if (!forwarding.node_size) return;
    most_tokens_ = std::min<int64_t>(fitting_tokens(forwarding, shape), cap);

    // Of rows for one token, if its choices are uniform.
    const auto chosen = [&](int of, int among) {
      return of * (1 - std::pow(1 - 1.0 / among, shape.topk.value));
    };
    const double direct = chosen(endpoint.network.remote_peers, endpoint.window.ranks);
    const double saved =
        direct - chosen(forwarding.remote_nodes, forwarding.remote_nodes + 1) - direct / kNvlinkSpeedup;
    const double saved_bytes = std::max(saved * shape.row_size * kLineBytes, kTiny);
    least_tokens_ = std::min<double>(std::ceil(endpoint.least_saved_bytes / saved_bytes), INT_MAX);
  }

  bool has_bundles(int tokens) const { return least_tokens_ <= tokens && tokens <= most_tokens_; }
  bool may_have_bundles() const { return least_tokens_ <= most_tokens_; }

 private:
  // Over a NIC of 50 GB/s. It is 4 on an H800 and 9 on an H100.
  static constexpr int kNvlinkSpeedup = 5;
  static constexpr double kTiny = 1e-9;

  // With any routing. The places, and each rank's routing, may end in a line that is only begun.
  static int64_t fitting_tokens(const Forwarding& forwarding, const Shape& shape) {
    const int64_t token_bytes = shape.row_size * kLineBytes + shape.topk.value * shape.entry_bytes() +
                                forwarding.node_size * sizeof(RowPlace);
    const int64_t room =
        int64_t{forwarding.bundle_size} - 2 - forwarding.node_size * (2 + shape.entries_offset);
    return room < 0 ? -1 : room * kLineBytes / token_bytes;
  }

  int least_tokens_ = 0, most_tokens_ = -1;
};

}  // namespace ll_ep::internode_ll
