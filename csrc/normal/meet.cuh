// The block that starts each call: it swaps a header with every rank. A rank sends one only when its last
// call is over, so from then on all rings are empty, and may be cut up anew.
#pragma once

#include "normal/faults.cuh"
#include "normal/ptx.cuh"
#include "normal/ring.cuh"

namespace ll_ep::normal {

// What follows the header of a dispatch that makes a handle.
struct HeaderCounts {
  int* to_rank;    // [channel]
  int* to_node;    // [channel]
  int* to_expert;  // [the receiver's expert]

  __device__ __forceinline__ HeaderCounts(Header* header, int channels)
      : to_rank(reinterpret_cast<int*>(header + 1)),
        to_node(to_rank + channels),
        to_expert(to_node + channels) {}
};

// Turns counts into starts, and writes their sum after them. The whole block calls it, between barriers.
__device__ __forceinline__ void scan_in_place(int* counts, int size, int* warp_sums) {
  const int share = ceil_div(size, kMeetWarps * kWarpSize), first = threadIdx.x * share;
  const int end = min(first + share, size);
  int sum = 0;
  for (int i = first; i < end; ++i) sum += counts[i];
  int start = inclusive_sum(sum);
  if (lane_index() == kWarpSize - 1) warp_sums[warp_index()] = start;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); ++warp) start += warp_sums[warp];
  if (threadIdx.x == kMeetWarps * kWarpSize - 1) counts[size] = start;
  start -= sum;
  for (int i = first; i < end; ++i) {
    const int count = counts[i];
    counts[i] = start;
    start += count;
  }
}

template <typename Network>
class Meeting {
 public:
  __device__ __forceinline__ explicit Meeting(const Params& p)
      : p_(p),
        window_(p.window),
        link_(peer_link(p.window)),
        epoch_(p.window.state().epoch + 1),
        ours_(p.header) {
    ours_.dispatch = p.is_fresh ? 0 : *p.handle.dispatch;
  }

  __device__ __forceinline__ void run(int* warp_sums) const {
    if (__syncthreads_or(is_broken(window_))) return;
    if (threadIdx.x == 0) window_.state().epoch = epoch_;
    for (int peer = uniform_warp_index(); peer < window_.ranks; peer += kMeetWarps) post(peer);
    Deadline deadline;
    bool has_failed = false;
    for (int first = uniform_warp_index() * kWarpSize; first < window_.ranks; first += kMeetWarps * kWarpSize)
      has_failed |= !hear(first + lane_index(), deadline);
    if (__syncthreads_or(has_failed) || !p_.is_fresh) return;

    gather_counts();
    __syncthreads();
    scan_in_place(p_.handle.starts, window_.columns() * p_.rings.channels, warp_sums);
    __syncthreads();
    if (p_.handle.expert_offsets)
      scan_in_place(p_.handle.expert_offsets, experts_of(window_.rank), warp_sums);
    __syncthreads();
    if (threadIdx.x == 0) conclude();
  }

 private:
  __device__ __forceinline__ bool is_same_node(int peer) const {
    return !Network::kExists || window_.node_ranks.quotient(peer) == window_.node;
  }

  __device__ __forceinline__ int experts_of(int rank) const {
    return p_.experts.first_of(rank + 1) - p_.experts.first_of(rank);
  }

  // Two places are enough: a rank cannot send header n + 2 before this one has read its header n.
  __device__ __forceinline__ int place(int rank) const { return (epoch_ & 1) * window_.ranks + rank; }

  __device__ __forceinline__ Header* header(int64_t headers, int rank) const {
    return reinterpret_cast<Header*>(window_.base + headers + int64_t{place(rank)} * window_.header_bytes);
  }

  __device__ __forceinline__ uint64_t* stamp(int rank) const {
    return reinterpret_cast<uint64_t*>(window_.base + window_.header_stamps) + place(rank);
  }

  __device__ __forceinline__ int counts_for(int peer) const {
    return p_.is_fresh ? 2 * p_.rings.channels + experts_of(peer) : 0;
  }

  // A lane loads several before it stores any, so that it waits for memory once.
  __device__ __forceinline__ void write_counts(int* target, int peer) const {
    constexpr int kHeld = 8;
    const int channels = p_.rings.channels, count = counts_for(peer);
    const int* const to_rank = p_.handle.sent + peer * channels;
    const int* const to_node =
        p_.handle.sent + (window_.ranks + window_.node_ranks.quotient(peer)) * channels;
    const int* const to_expert = p_.tokens_per_expert + p_.experts.first_of(peer);
    for (int first = lane_index(); first < count; first += kHeld * kWarpSize) {
      int held[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int at = min(first + i * kWarpSize, count - 1);
        held[i] = *(at < channels       ? to_rank + at
                    : at < 2 * channels ? to_node + (at - channels)
                                        : to_expert + (at - 2 * channels));
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        if (first + i * kWarpSize < count) ptx::store_payload(target + first + i * kWarpSize, held[i]);
    }
  }

  __device__ __forceinline__ void post(int peer) const {
    Header* const target = header(window_.headers, window_.rank);
    Header* const written =
        is_same_node(peer) ? link_.on(peer, target) : header(window_.staged_headers, peer);
    if (p_.is_fresh) write_counts(HeaderCounts(written, p_.rings.channels).to_rank, peer);
    if (lane_index() == 0) ptx::store_payload(written, ours_);
    __syncwarp();
    link_.release();  // Its partner is in has_arrived().
    if (is_same_node(peer)) {
      if (lane_index() == 0) link_.signal(peer, stamp(window_.rank), epoch_);
    } else if constexpr (Network::kExists) {
      Network(window_).warp_start_put_and_set(peer, target, written,
                                              sizeof(Header) + counts_for(peer) * sizeof(int),
                                              stamp(window_.rank), epoch_);
    }
  }

  __device__ __forceinline__ bool has_arrived(int peer) const {
    if (!is_same_node(peer)) return Network(window_).has_reached(stamp(peer), epoch_);
    return link_.acquire(stamp(peer)) >= epoch_;
  }

  // Each lane has a peer of its own, or a number past the last.
  __device__ __forceinline__ bool hear(int peer, Deadline& deadline) const {
    bool arrived = peer >= window_.ranks;
    do {
      if (!arrived && (arrived = has_arrived(peer)) && p_.waited_ns)
        p_.waited_ns[peer] += deadline.waited_ns();
    } while (!__all_sync(kAllLanes, arrived) && __all_sync(kAllLanes, deadline.pause(window_)));
    if (peer >= window_.ranks) return true;
    const Header& theirs = *header(window_.headers, peer);
    if (!arrived)
      give_up(p_, epoch_, peer, Cause::kSilence);
    else if (theirs.shape != ours_.shape)
      give_up(p_, epoch_, peer, Cause::kOtherShape, ours_.shape, theirs.shape);
    else if (theirs.dispatch != ours_.dispatch)
      give_up(p_, epoch_, peer, Cause::kOtherHandle, ours_.dispatch, theirs.dispatch);
    else if (theirs.rings != ours_.rings)
      give_up(p_, epoch_, peer, Cause::kOtherRings, ours_.rings, theirs.rings);
    else
      return true;
    return false;
  }

  __device__ __forceinline__ HeaderCounts counts_from(int peer) const {
    return {header(window_.headers, peer), p_.rings.channels};
  }

  __device__ __forceinline__ void gather_counts() const {
    const int channels = p_.rings.channels, experts = experts_of(window_.rank);
    for (int i = threadIdx.x; i < window_.columns() * channels; i += kMeetWarps * kWarpSize) {
      const int ring = i / channels, channel = i % channels, node = ring - window_.ranks;
      const int partner = node * window_.node_ranks.value + window_.place_in_node();
      p_.handle.starts[i] = node < 0               ? counts_from(ring).to_rank[channel]
                            : node == window_.node ? 0
                                                   : counts_from(partner).to_node[channel];
    }
    if (!p_.summary && !p_.handle.expert_offsets && !p_.counted_tokens) return;
    for (int expert = threadIdx.x; expert < experts; expert += kMeetWarps * kWarpSize) {
      int count = 0;
      for (int source = 0; source < window_.ranks; ++source) {
        if (p_.handle.expert_starts) p_.handle.expert_starts[source * experts + expert] = count;
        count += counts_from(source).to_expert[expert];
      }
      if (p_.counted_tokens) p_.counted_tokens[expert] += count;
      if (p_.summary) p_.summary[kSummaryTotals + expert] = count;
      if (p_.handle.expert_offsets) {
        p_.expert_counts[expert] = count;
        p_.handle.expert_offsets[expert] = ceil_div(count, p_.alignment) * p_.alignment;
      }
    }
  }

  __device__ __forceinline__ void conclude() const {
    *p_.handle.dispatch = p_.header.dispatch + epoch_;
    const int rows = p_.handle.starts[window_.ranks * p_.rings.channels];
    const int forwarded = p_.handle.starts[window_.columns() * p_.rings.channels] - rows;
    const int expert_rows = p_.handle.expert_offsets ? p_.handle.expert_offsets[experts_of(window_.rank)] : 0;
    if (p_.summary) {
      p_.summary[0] = rows;
      p_.summary[1] = forwarded;
      p_.summary[2] = expert_rows;
      return;
    }
    if (rows > p_.row_room || forwarded > p_.forward_room) {
      // Some rank of this node gets at least its share of what is forwarded.
      const int needed = max(rows, ceil_div(forwarded, window_.node_ranks.value));
      give_up(p_, epoch_, window_.rank, Cause::kNoRoom, p_.row_room, needed);
    } else if (expert_rows > p_.expert_row_room) {
      give_up(p_, epoch_, window_.rank, Cause::kNoExpertRoom, p_.expert_row_room, expert_rows);
    } else {
      return;
    }
    // No later kernel may be led past the rows that there is room for.
    for (int expert = 0; p_.handle.expert_offsets && expert < experts_of(window_.rank); ++expert)
      p_.expert_counts[expert] = p_.handle.expert_offsets[expert + 1] = 0;
  }

  const Params& p_;
  const Window& window_;
  PeerLink link_;
  Epoch epoch_;
  Header ours_;
};

}  // namespace ll_ep::normal
