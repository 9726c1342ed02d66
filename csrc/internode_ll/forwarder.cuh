// Unpacks the bundles that land on this rank into its neighbours' inboxes, just as direct puts would fill
// them. Every wait kernel does so while it waits, for any call, or ranks whose hooks run in other orders
// would deadlock.
#pragma once

#include "comm/peer_link.cuh"
#include "common/warp.cuh"
#include "internode_ll/masks.cuh"
#include "internode_ll/packing.cuh"

namespace ll_ep::internode_ll {

// Blocks claim parts from a counter, so that any number of them can do the work, in one kernel or several.
template <typename Link>
class Forwarder {
 public:
  __device__ __forceinline__ Forwarder(const Window& window, const NetworkWindow& network)
      : window_(window), network_(network), forwarding_(network.forwarding) {}

  __device__ __forceinline__ bool exists() const { return Link::kExists && forwarding_.node_size; }

  __device__ __forceinline__ bool forwards_for(int source) const {
    return forwarding_.forwarder(source, window_.rank) == window_.rank;
  }

  // Before this rank sends the call, which is the earliest that it forwards it.
  __device__ __forceinline__ void prepare(int source, Epoch epoch) const {
    ptx::store_relaxed(&of(source).claimed_parts[slot_of(epoch)], 0u);
  }

  // Whether the source's packed message is in this rank's inbox, and its header in the mailbox.
  __device__ __forceinline__ bool has_delivered(int source, Epoch epoch) const {
    return peer_link(window_).acquire(&of(source).forwarded[slot_of(epoch)]) == epoch;
  }

  // Tells the neighbours that if they lack this source's call, that is not for want of forwarding.
  __device__ __forceinline__ void attend(int source, int slot, Epoch epoch) const {
    const int first = forwarding_.first_of_node(window_.rank);
    for (int neighbour = first; neighbour < first + forwarding_.node_size; ++neighbour)
      peer_link(window_).signal(neighbour, &of(source).attended[slot], epoch);
  }

  __device__ __forceinline__ bool was_attended(int source, Epoch epoch) const {
    return ptx::load_relaxed(&of(source).attended[slot_of(epoch)]) >= epoch;
  }

  // Zero if there has been none.
  __device__ __forceinline__ Epoch last_sent(int slot) const {
    const Epoch last = number_of_send(window_.state().send_counters[kDispatch]) - 1;
    return slot_of(last) == slot || !last ? last : last - 1;
  }

  // The whole block calls these two.
  __device__ __forceinline__ bool may_have_parts(Epoch epoch) const {
    bool may = false;
    if (static_cast<int>(threadIdx.x) < forwarding_.remote_nodes) {
      const int source = forwarding_.partner(window_.rank, threadIdx.x), slot = slot_of(epoch);
      const uint64_t landed =
          ptx::load_relaxed(&network_.mailboxes[mailbox_index(source, kDispatch)].landed[slot]);
      may = (landed != total_after(epoch)) & has_unclaimed_parts(source, slot);
    }
    return __syncthreads_or(may);
  }

  __device__ __forceinline__ void forward_a_part() const {
    __shared__ Claim shared_claim;
    if (warp_index() == 0) claim_a_part(shared_claim);
    __syncthreads();
    const Claim claim = shared_claim;
    if (claim.epoch) copy(claim);
    __syncthreads();
    if (claim.epoch && threadIdx.x == 0) announce_if_last(claim);
  }

 private:
  struct Claim {
    Epoch epoch;  // Zero if there was no part.
    int source, neighbour, part;
  };

  __device__ __forceinline__ ForwardingMailbox& of(int source) const { return forwarding_.mailboxes[source]; }
  __device__ __forceinline__ uint32_t parts() const { return forwarding_.node_size * forwarding_.parts; }

  __device__ __forceinline__ bool has_unclaimed_parts(int source, int slot) const {
    return (ptx::load_between_blocks(&of(source).claimed_parts[slot]) < parts()) &
           !is_masked(window_, kDispatch, source);
  }

  // A lane looks at one slot of one source. Blocks start at different ones.
  __device__ __forceinline__ void claim_a_part(Claim& claim) const {
    const int places = kSlots * forwarding_.remote_nodes;
#pragma unroll 1
    for (int index = lane_index(); index - lane_index() < places; index += kWarpSize) {
      const int place = (index + kSlots * blockIdx.x) % places, slot = place % kSlots;
      const int source = forwarding_.partner(window_.rank, place / kSlots);
      const Epoch epoch = last_sent(slot);
      const bool has_landed = ptx::load_relaxed(&of(source).bundles[slot]) == epoch;
      const unsigned ready =
          __ballot_sync(kAllLanes, has_unclaimed_parts(source, slot) & has_landed & (epoch != 0));
      if (!ready) continue;
      if (lane_index() == __ffs(ready) - 1) claim = claim_from(source, epoch);
      return;
    }
    if (lane_index() == 0) claim = {};
  }

  // This rank's own parts come last. So once it has its message, no part is left, and it may drain the slot.
  __device__ __forceinline__ Claim claim_from(int source, Epoch epoch) const {
    if (!Link(window_).equals(&of(source).bundles[slot_of(epoch)], epoch)) return {};
    const uint32_t index = atomicAdd(&of(source).claimed_parts[slot_of(epoch)], 1);
    if (index >= parts()) return {};
    const int on_node = (window_.rank + 1 + index / forwarding_.parts) % forwarding_.node_size;
    return {epoch, source, forwarding_.first_of_node(window_.rank) + on_node,
            static_cast<int>(index % forwarding_.parts)};
  }

  __device__ __forceinline__ char* bundle_of(const Claim& claim) const {
    return advance(window_.base, forwarding_.landing(slot_of(claim.epoch),
                                                     forwarding_.remote_node(claim.source, window_.rank)));
  }

  __device__ __forceinline__ Parcel& parcel_of(const Claim& claim) const {
    return *advance<Parcel>(bundle_of(claim), claim.neighbour % forwarding_.node_size);
  }

  // The source had the neighbour's credit for this inbox, unless it has masked that rank.
  __device__ __forceinline__ void copy(const Claim& claim) const {
    const Parcel& parcel = parcel_of(claim);
    if (!parcel.is_sent) return;
    char* const bundle = bundle_of(claim);
    const RowPlace* const places = advance<RowPlace>(bundle, parcel.routing + parcel.routing_size);
    const auto place_of = [&](uint32_t row) { return places[row]; };
    char* const inbox = advance(window_.base, window_.inbox(slot_of(claim.epoch), claim.source));
    pack_part(RoutingAndRows{advance(bundle, parcel.routing), parcel.routing_size,
                             advance(bundle, forwarding_.node_size), parcel.row_size, place_of},
              parcel.message_size, claim.part, forwarding_.parts,
              peer_link(window_).on(claim.neighbour, inbox));
  }

  __device__ __forceinline__ void announce_if_last(const Claim& claim) const {
    Parcel& parcel = parcel_of(claim);
    if (!parcel.is_sent || ptx::count_arrival(&parcel.forwarded_parts) + 1 != forwarding_.parts) return;
    const PeerLink link = peer_link(window_);
    const int slot = slot_of(claim.epoch);
    RemoteMailbox& mailbox = network_.mailboxes[mailbox_index(claim.source, kDispatch)];
    *link.on(claim.neighbour, &mailbox.message_headers[slot]) = parcel.message_header;
    link.release();
    link.signal(claim.neighbour, &of(claim.source).forwarded[slot], claim.epoch);
  }

  const Window& window_;
  const NetworkWindow& network_;
  const Forwarding& forwarding_;
};

}  // namespace ll_ep::internode_ll
