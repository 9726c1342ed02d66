// Unpacks the bundles that land on this rank into its neighbours' inboxes, just as direct puts would fill
// them. Every kernel that waits for remote peers does so meanwhile, for any call, or ranks whose hooks run in
// other orders would deadlock.
#pragma once

#include "comm/peer_link.cuh"
#include "common/row_piece.cuh"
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
    for (int on_node = 0; on_node < forwarding_.node_size; ++on_node)
      peer_link(window_).signal(neighbour(on_node), &of(source).attended[slot], epoch);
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
    if (claim.epoch) copy_routings(claim), copy_rows(claim);
    __syncthreads();
    if (claim.epoch && warp_index() == 0) announce_if_last(claim);
  }

  __device__ __forceinline__ Bundle landed(int source, Epoch epoch) const {
    const Lines landing = forwarding_.landing(slot_of(epoch), forwarding_.remote_node(source, window_.rank));
    return {advance(window_.base, landing), forwarding_.node_size};
  }

 private:
  struct Claim {
    Epoch epoch;  // Zero if there was no part.
    int source, part;
  };

  __device__ __forceinline__ ForwardingMailbox& of(int source) const { return forwarding_.mailboxes[source]; }
  __device__ __forceinline__ int neighbour(int on_node) const {
    return forwarding_.first_of_node(window_.rank) + on_node;
  }

  __device__ __forceinline__ bool has_unclaimed_parts(int source, int slot) const {
    return (ptx::load_between_blocks(&of(source).claimed_parts[slot]) < forwarding_.parts) &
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

  __device__ __forceinline__ Claim claim_from(int source, Epoch epoch) const {
    if (!Link(window_).equals(&of(source).bundles[slot_of(epoch)], epoch)) return {};
    const int part = atomicAdd(&of(source).claimed_parts[slot_of(epoch)], 1);
    return part < forwarding_.parts ? Claim{epoch, source, part} : Claim{};
  }

  // The source had the neighbour's credit for it, unless it has masked that rank.
  __device__ __forceinline__ char* inbox_on(int on_node, const Claim& claim) const {
    char* const ours = advance(window_.base, window_.inbox(slot_of(claim.epoch), claim.source));
    return peer_link(window_).on(neighbour(on_node), ours);
  }

  // A warp takes one, from the block's last on, which have the fewest rows.
  __device__ __forceinline__ void copy_routings(const Claim& claim) const {
    const Bundle bundle = landed(claim.source, claim.epoch);
#pragma unroll 1
    for (int on_node = (warps_per_block() - 1 - warp_index()) * forwarding_.parts + claim.part;
         on_node < forwarding_.node_size; on_node += warps_per_block() * forwarding_.parts) {
      const Parcel& parcel = bundle.parcel(on_node);
      const uint32_t vectors = parcel.is_sent ? parcel.routing_size * kLineVectors : 0;
      const uint4* const routing = advance<uint4>(bundle.start, parcel.routing);
      uint4* const inbox = reinterpret_cast<uint4*>(inbox_on(on_node, claim));
      for (uint32_t vector = lane_index(); vector < vectors; vector += kWarpSize)
        inbox[vector] = routing[vector];
    }
  }

  // A warp loads a piece of a row once, and stores it on each neighbour that wants it. A lane stands for one.
  __device__ __forceinline__ void copy_rows(const Claim& claim) const {
    const Bundle bundle = landed(claim.source, claim.epoch);
    const Lines row_size = bundle.head().row_size;
    const RowSplit split = bundle.head().split;
    const int items = bundle.head().rows * split.pieces.value;
    const RowPlace* const places = bundle.places(bundle.head());
#pragma unroll 1
    for (int on_node = lane_index(); on_node - lane_index() < forwarding_.node_size; on_node += kWarpSize) {
      const bool is_sent = on_node < forwarding_.node_size && bundle.parcel(on_node).is_sent;
      char* const rows =
          is_sent ? advance(inbox_on(on_node, claim), bundle.parcel(on_node).routing_size) : nullptr;
#pragma unroll 1
      for (int item = uniform_warp_index() * forwarding_.parts + claim.part; item < items;
           item += warps_per_block() * forwarding_.parts) {
        const int row = split.pieces.quotient(item);
        RowPiece<uint4> piece;
        piece.load(advance(bundle.start, bundle.rows_offset() + row * row_size), split,
                   split.pieces.remainder(item));
        const RowPlace place = is_sent ? places[row * forwarding_.node_size + on_node] : kNoPlace;
        const auto target = reinterpret_cast<uint64_t>(advance(rows, place * row_size));
#pragma unroll 1
        for (unsigned takers = __ballot_sync(kAllLanes, place != kNoPlace); takers; takers &= takers - 1)
          piece.store(reinterpret_cast<char*>(__shfl_sync(kAllLanes, target, __ffs(takers) - 1)));
      }
    }
  }

  // A whole warp calls it.
  __device__ __forceinline__ void announce_if_last(const Claim& claim) const {
    const Bundle bundle = landed(claim.source, claim.epoch);
    if (!is_last_part(&bundle.head().forwarded_parts, forwarding_.parts)) return;
    const PeerLink link = peer_link(window_);
    const int slot = slot_of(claim.epoch);
    RemoteMailbox& mailbox = network_.mailboxes[mailbox_index(claim.source, kDispatch)];
#pragma unroll 1
    for (int on_node = lane_index(); on_node < forwarding_.node_size; on_node += kWarpSize) {
      if (!bundle.parcel(on_node).is_sent) continue;
      *link.on(neighbour(on_node), &mailbox.message_headers[slot]) = bundle.parcel(on_node).message_header;
      link.release();
      link.signal(neighbour(on_node), &of(claim.source).forwarded[slot], claim.epoch);
    }
  }

  const Window& window_;
  const NetworkWindow& network_;
  const Forwarding& forwarding_;
};

}  // namespace ll_ep::internode_ll
