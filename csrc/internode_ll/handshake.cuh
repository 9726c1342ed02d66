// The protocol's steps as a block runs them. Every wait on a peer is in this file or in gate.cuh.
#pragma once

#include "common/peer_link.cuh"
#include "common/warp.cuh"
#include "internode_ll/faults.cuh"

namespace ll_ep::internode_ll {

__device__ __forceinline__ Protocol<PeerLink> protocol_of(const Window& window) {
  return {{window.rank, window.topology().offsets}, window.mailboxes};
}

// In shared memory. Thread p of a send's block deals with peer p, so a block has at least that many.
struct Send {
  Epoch epoch;
  uint32_t live_peers[kMaxRanks / kWarpSize];  // Near, and not masked.
  // These and the far ones. With an offset of zero, a far peer's row lands in our own inbox, to be shipped.
  uint32_t row_takers[kMaxRanks / kWarpSize];
  EpochPerSlot drained[kKinds];
  int offsets[kMaxRanks];

  __device__ __forceinline__ bool is_live(unsigned peer) const {
    return live_peers[peer / kWarpSize] >> peer % kWarpSize & 1;
  }
  __device__ __forceinline__ bool takes_rows(unsigned peer) const {
    return row_takers[peer / kWarpSize] >> peer % kWarpSize & 1;
  }
  __device__ __forceinline__ Protocol<PeerLink> protocol(const Window& window) const {
    return {{window.rank, offsets}, window.mailboxes};
  }
  template <typename T = char>
  __device__ __forceinline__ T* on(const Window& window, int peer, Lines place) const {
    return protocol(window).link.on(peer, advance<T>(window.base, place));
  }
};

// The first warp that has no credits to gather.
__device__ __forceinline__ bool follows_the_peer_warps(const Window& window) {
  return warp_index() == ceil_div(window.ranks, kWarpSize);
}

// A warp does this before it waits for any credit, or several ranks could wait for each other in a ring.
__device__ __forceinline__ void return_credits_to_near_peers(const Window& window) {
  const auto protocol = protocol_of(window);
  protocol.link.release();
#pragma unroll 1
  for (int peer = lane_index(); peer < window.ranks; peer += kWarpSize)
    if (!window.topology().is_far(peer) && !is_masked(window, kDispatch, peer))
      protocol.return_credits(peer, window.state().drained);
}

template <Kind kKind>
__device__ __forceinline__ bool wait_for_credit(const Window& window, int peer, Epoch epoch) {
  for (Patience patience; patience.pause(window);)
    if (protocol_of(window).has_credit(kKind, peer, epoch)) return true;
  constexpr Phase kPhase = kKind == kDispatch ? Phase::kDispatchSend : Phase::kCombineSend;
  mask_peer(window, peer, {Cause::kSilence, kPhase, epoch});
  return false;
}

// The block's first threads learn the call's epoch, and wait until its slot is free on every live peer.
template <Kind kKind>
__device__ __forceinline__ void gather_credits(const Window& window, Send& send) {
  LocalState& state = window.state();
  if (warp_index() * kWarpSize < window.ranks) {
    const int peer = min(static_cast<int>(threadIdx.x), window.ranks - 1);
    const Epoch epoch = epoch_of_send(ptx::load_between_blocks(&state.send_counters[kKind]));
    const EpochPerSlot drained = state.drained[threadIdx.x % kKinds];
    const int offset = window.topology().offsets[peer];
    const bool masked = is_masked(window, kKind, peer);
    const bool ready = protocol_of(window).has_credit(kKind, peer, epoch);
    const bool far = (offset == 0) & (peer != window.rank);
    bool live = !masked & !far & (peer == threadIdx.x);
    if (LL_EP_UNLIKELY(__any_sync(kAllLanes, live && !ready))) {
      return_credits_to_near_peers(window);
      if (live && !ready) live = wait_for_credit<kKind>(window, peer, epoch);
    }
    const uint32_t live_peers = __ballot_sync(kAllLanes, live);
    const uint32_t row_takers = __ballot_sync(kAllLanes, live | far);
    if (lane_index() == 0)
      send.live_peers[warp_index()] = live_peers, send.row_takers[warp_index()] = row_takers;
    send.offsets[threadIdx.x] = offset;
    if (threadIdx.x == 0) send.epoch = epoch;
    if (threadIdx.x < kKinds) send.drained[threadIdx.x] = drained;
  }
}

// Follows gather_credits(). From here on, the whole block may read `Send` and write to live peers.
template <Kind kKind>
__device__ __forceinline__ void open_send(const Window& window) {
  __syncthreads();
  if (threadIdx.x == 0)
    ptx::add_between_blocks(&window.state().send_counters[kKind], share_of_counter(blockIdx.x, gridDim.x));
}

// The ranks of a token's experts. Lane k holds that of choice k, or -1.
class Targets {
 public:
  Targets() = default;
  __device__ __forceinline__ explicit Targets(int peer)
      : peer_(max(peer, 0)), is_first_(!twins_below(peer) & (peer >= 0)) {}

  // Calls `visit(offset)` in the whole warp, once for each that takes rows. Several offsets are fetched
  // together, or each store would wait for its own.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Send& send, Visit visit) const {
    constexpr int kTogether = 4;
    const int offset = send.offsets[peer_];
    unsigned lanes = __ballot_sync(kAllLanes, is_first_ & send.takes_rows(peer_));
#pragma unroll 1
    for (int first = 0; lanes; first += kTogether, lanes >>= kTogether) {
      PeerOffset offsets[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) offsets[i] = {__shfl_sync(kAllLanes, offset, first + i)};
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        if (lanes >> i & 1) visit(offsets[i]);
    }
  }

  __device__ __forceinline__ bool is_first_for_its_rank() const { return is_first_; }

 private:
  unsigned peer_;
  bool is_first_;
};

// One block posts the headers, and leaves the epoch where the hook will look for it.
template <Kind kKind>
__device__ __forceinline__ void announce(const Window& window, const Send& send, Header header,
                                         Epoch* for_hook) {
  if (threadIdx.x >= window.ranks) return;
  if (send.is_live(threadIdx.x)) send.protocol(window).post_header(kKind, threadIdx.x, send.epoch, header);
  if (threadIdx.x == 0) *for_hook = send.epoch;
}

// Tells every live peer that this block's payload is complete. Only the first `stamps` blocks call it.
// The same fence returns the credits for all that earlier kernels drained, so a receive needs no fence.
template <Kind kKind>
__device__ __forceinline__ void close_send(const Window& window, const Send& send, int stamps) {
  const int peer = threadIdx.x;
  const bool signals = peer < window.ranks && send.is_live(peer);
  // Read before the fence, so that only stores follow it.
  const Epoch epoch = send.epoch;
  const EpochPerSlot drained[kKinds] = {send.drained[kDispatch], send.drained[kCombine]};
  const Protocol<MappedLink<PeerOffset>> protocol{{window.rank, {signals ? send.offsets[peer] : 0}},
                                                  window.mailboxes};
  // No sooner: its blocks would crowd onto the SMs that a send leaves free, which a GEMM beside it may need.
  ptx::admit_next_kernel();
  __syncthreads();
  if (!signals) return;
  protocol.link.release();
  protocol.post_stamp(kKind, peer, epoch, blockIdx.x);
  if (blockIdx.x != 0) return;
  protocol.refresh_stamp(kKind, peer, epoch, stamps);
  protocol.return_credits(peer, drained);
}

// threadIdx.y is zero, which the compiler cannot know. Given one address for all lanes, it would move the
// value to a uniform register, and so wait for it before it issues the loads that follow.
__device__ __forceinline__ Epoch load_epoch(const Epoch* epoch) { return epoch[threadIdx.y]; }

// The rest of watch_peers(), for a peer that is late or disagrees.
template <Kind kKind>
__device__ __forceinline__ bool wait_for_peer(const Window& window, int peer, Epoch epoch, Header expected,
                                              Counters<int64_t> waited_ns, Patience& patience,
                                              Header& header) {
  bool arrived, patient;
  do {
    patient = __all_sync(kAllLanes, patience.pause(window));
    arrived =
        __all_sync(kAllLanes, protocol_of(window).has_arrived(kKind, peer, epoch, lane_index(), header));
  } while (!arrived && patient);

  const bool same_shape = header.signature == expected.signature;
  const bool sound = arrived && agrees<kKind>(header, expected);
  if (lane_index() == 0) {
    if (blockIdx.x == 0) waited_ns.add(peer, patience.waited_ns());
    if (!sound) {
      constexpr Phase kPhase = kKind == kDispatch ? Phase::kDispatchReceive : Phase::kCombineReceive;
      const Cause cause = !arrived ? Cause::kSilence : same_shape ? Cause::kOtherHandle : Cause::kOtherShape;
      const int64_t ours = same_shape ? expected.detail : expected.signature;
      const int64_t theirs = same_shape ? header.detail : header.signature;
      mask_peer(window, peer, {cause, kPhase, epoch, ours, theirs});
    }
  }
  return sound;
}

// Waits until the call has arrived from every peer, or that peer is masked. A warp watches a peer, and
// then calls `on_verdict(peer, present, header)`. The caller follows it with a barrier.
template <Kind kKind, typename OnVerdict>
__device__ __forceinline__ void watch_peers(const Window& window, Epoch epoch, Header expected,
                                            Counters<int64_t> waited_ns, OnVerdict on_verdict) {
  static_assert(kStampGroups == kWarpSize);
  Patience patience;
#pragma unroll 1
  for (int peer = uniform_warp_index(); peer < window.ranks; peer += warps_per_block()) {
    Header header;
    const bool masked = is_masked(window, kKind, peer);
    const bool arrived = protocol_of(window).has_arrived(kKind, peer, epoch, lane_index(), header);
    bool present = __all_sync(kAllLanes, arrived & !masked & agrees<kKind>(header, expected));
    if (LL_EP_UNLIKELY(!present) && !__any_sync(kAllLanes, masked))
      present = wait_for_peer<kKind>(window, peer, epoch, expected, waited_ns, patience, header);
    on_verdict(peer, present, header);
  }
}

// Only a later kernel reads this, and by then the slot is drained.
template <Kind kKind>
__device__ __forceinline__ void mark_drained(const Window& window, Epoch epoch) {
  if (blockIdx.x == 0 && threadIdx.x == 0) window.state().drained[kKind].word[slot_of(epoch)] = epoch;
}

}  // namespace ll_ep::internode_ll
