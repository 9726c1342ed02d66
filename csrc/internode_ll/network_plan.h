// How calls of one shape launch the kernels that serve remote peers, or that only wait.
#pragma once

#include "internode_ll/bundle_choice.h"
#include "internode_ll/handle_layout.h"

namespace ll_ep::internode_ll {

class NetworkPlan {
 public:
  NetworkPlan(const Endpoint& endpoint, const Shape& shape, int cap)
      : shape_(shape), bundles_(endpoint, shape, cap), sums_(node_sums_of(endpoint, shape, cap)) {}

  const BundleChoice& bundles() const { return bundles_; }

  // For each of the handle's sums. Zero if it has none.
  uint32_t most_terms() const { return sums_.most_terms; }

  NodeSums sums_in(const HandleLayout& handles, const Handle& handle, int tokens) const {
    NodeSums sums = sums_;
    sums.choices = tokens * shape_.topk.value;
    handles.place_sums(handle, sums);
    return sums;
  }

  void put_dispatch(const Endpoint& endpoint, const Launcher& launcher, const WaitKernel& wait, char* outbox,
                    const DispatchedTokens& tokens) const {
    const NetworkWindow& network = endpoint.network;
    const bool has_bundles = bundles_.has_bundles(tokens.tokens);
    const int messages = has_bundles ? network.forwarding.remote_nodes : network.remote_peers;
    const int most_lines = shape_.rows_offset + tokens.tokens * shape_.row_size;
    const int most_parts = ceil_div(most_lines, network.least_part(kDispatch));
    // A bundle's first parts make its parcels.
    const int parts = has_bundles
                          ? std::clamp(launcher.max_sms / messages, 1,
                                       network.forwarding.node_size + std::min(most_parts, kMostBundleParts))
                          : endpoint.parts_for_sms(std::min(network.parts, most_parts), launcher.max_sms);
    const RowSplit values = shape_.split_values();
    const Divisor pieces =
        is_quantised_in_send(shape_.format) ? quantised_pieces(tokens.tokens, parts) : values.pieces;
    Grid grid = put_grid(messages * parts, launcher.max_sms);
    grid.shared_bytes = shape_.is_token_major() ? 0 : shape_.experts.first_of(1) * kTallyBytesPerExpert;
    const NetworkKernels& kernels = endpoint.network_kernels;
    launcher.launch(has_bundles ? kernels.put_bundles : kernels.put_dispatch, grid,
                    PutDispatch{tokens, wait, shape_, outbox, parts, Divisor(shape_.row_size), pieces, values,
                                RowSplit(shape_.row_size * kLineBytes / sizeof(uint4))});
  }

  void put_combine(const Endpoint& endpoint, const Launcher& launcher, const WaitKernel& wait,
                   const ExpertRows& x, bool is_first, bool has_hook) const {
    const NetworkWindow& network = endpoint.network;
    const bool offers_sum = sums_.room_rows && is_first && !has_hook;
    const int parts = endpoint.parts_for_sms(network.parts, launcher.max_sms);
    const int sum_parts =
        offers_sum ? std::clamp(launcher.max_sms / network.forwarding.remote_nodes, 1, network.parts) : 0;
    const Grid grid = put_grid(network.remote_peers * parts, launcher.max_sms);
    launcher.launch(endpoint.network_kernels.put_combine, grid,
                    PutCombine{wait, is_first, offers_sum, shape_, x, Divisor(shape_.row_size),
                               RowSplit(shape_.hidden * sizeof(uint16_t) / sizeof(uint4)), parts, sum_parts});
  }

 private:
  static NodeSums node_sums_of(const Endpoint& endpoint, const Shape& shape, int cap) {
    const Forwarding& forwarding = endpoint.network.forwarding;
    if (!forwarding.may_sum || !shape.returns_per_rank()) return {};
    const Lines row_size = ceil_div(shape.hidden * sizeof(uint16_t), kLineBytes);
    const int64_t own_rows = 2 * int64_t{cap} * shape.topk.value;  // Of same-node peers, and of remote ones.
    const int64_t room_rows =
        (endpoint.window.combine_slot_size / row_size - own_rows) / forwarding.remote_nodes;
    return {static_cast<uint32_t>(std::min(shape.topk.value, forwarding.node_size)),
            static_cast<uint32_t>(std::max<int64_t>(room_rows, 0)),
            static_cast<Lines>(own_rows * row_size),
            Divisor(row_size),
            static_cast<uint32_t>(cap),
            0,
            shape.experts};
  }

  // A warp has as many chunks in flight as it can hold, unless that would leave others with none.
  Divisor quantised_pieces(int tokens, int parts) const {
    const int chunks = ceil_div(shape_.hidden, kChunkValues);
    return Divisor(
        std::clamp(parts * kPutWarps / std::max(tokens, 1), ceil_div(chunks, kChunksInFlight), chunks));
  }

  // If SMs allow, the first block has only the waiting to do.
  static Grid put_grid(int items, int most_blocks) {
    return Grid::of(std::min(items + 1, most_blocks), kPutWarps);
  }

  Shape shape_;
  BundleChoice bundles_;
  NodeSums sums_;
};

}  // namespace ll_ep::internode_ll
