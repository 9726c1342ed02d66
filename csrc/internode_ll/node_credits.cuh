// Where nodes are equal runs of ranks, each rank passes its whole node's credits on to its partners. So a
// call costs one signal for each remote node, and not one for each remote peer.
#pragma once

#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

template <typename Link>
class NodeCredits {
 public:
  __device__ __forceinline__ NodeCredits(const Window& window, const Forwarding& forwarding)
      : window_(window), forwarding_(forwarding) {}

  // Whether every rank of the peer's node has drained the last call in this slot.
  __device__ __forceinline__ bool covers(Kind kind, int peer, Epoch epoch) const {
    ForwardingMailbox& mailbox = forwarding_.mailboxes[forwarding_.forwarder(window_.rank, peer)];
    return epoch <= kSlots ||
           Link(window_).has_reached(&mailbox.node_credits[kind][slot_of(epoch)], epoch - kSlots);
  }

  // A kernel's first block calls it. It sends what the credits have grown by, so signals may swap.
  __device__ __forceinline__ void relay() const {
    if (warp_index() != warps_per_block() - 1) return;
    EpochPerSlot* const relayed = window_.state().relayed;
    uint32_t least_growth[kKinds * kSlots] = {~0u, ~0u, ~0u, ~0u};
    const int first = forwarding_.first_of_node(window_.rank);
#pragma unroll 1
    for (int index = lane_index(); index < kKinds * forwarding_.node_size; index += kWarpSize) {
      const Kind kind = static_cast<Kind>(index % kKinds);
      const EpochPerSlot credits = protocol_of(window_).credits_from(kind, first + index / kKinds);
#pragma unroll
      for (int word = 0; word < kKinds * kSlots; ++word)
        if (word / kSlots == kind)
          least_growth[word] = min(least_growth[word],
                                   uint32_t(credits.word[word % kSlots] - relayed[kind].word[word % kSlots]));
    }
    __syncwarp();  // Puts every lane's acquire before the signals.
#pragma unroll
    for (int word = 0; word < kKinds * kSlots; ++word)
      if (const uint32_t growth = __reduce_min_sync(kAllLanes, least_growth[word]))
        add(word / kSlots, word % kSlots, growth);
  }

 private:
  __device__ __forceinline__ void add(int kind, int slot, uint32_t growth) const {
    if (lane_index() == 0) window_.state().relayed[kind].word[slot] += growth;
#pragma unroll 1
    for (int node = lane_index(); node < forwarding_.remote_nodes; node += kWarpSize) {
      const int partner = forwarding_.partner(window_.rank, node);
      if (!is_masked(window_, kDispatch, partner))
        Link(window_).add(partner, &forwarding_.mailboxes[window_.rank].node_credits[kind][slot], growth);
    }
  }

  const Window& window_;
  const Forwarding& forwarding_;
};

}  // namespace ll_ep::internode_ll
