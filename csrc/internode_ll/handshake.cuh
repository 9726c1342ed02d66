// The protocol's steps as a block runs them. Every wait on a peer is in this file.
#pragma once

#include "common/peer_link.cuh"
#include "common/warp.cuh"
#include "internode_ll/faults.cuh"

namespace ll_ep::internode_ll {

__device__ __forceinline__ Protocol<PeerLink> protocol_of(const Window& window) {
  return {{window.rank, window.rank_stride}, window.mailboxes};
}

template <typename T>
__device__ __forceinline__ T* on_peer(const Window& window, int peer, T* ours) {
  return protocol_of(window).link.on(peer, ours);
}

// In shared memory.
struct Send {
  Epoch epoch;
  EpochPerSlot drained[kKinds];
  bool live[kMaxRanks];
};

template <Kind kKind>
__device__ __forceinline__ bool wait_for_credit(const Window& window, int peer, Epoch epoch) {
  const auto protocol = protocol_of(window);
  // The peer may be waiting for ours in the same way.
  protocol.link.release();
  protocol.return_credits(peer, window.state->drained);
  for (Patience patience; patience.pause(window);)
    if (protocol.has_credit(kKind, peer, epoch)) return true;
  constexpr Phase kPhase = kKind == kDispatch ? Phase::kDispatchSend : Phase::kCombineSend;
  mask_peer(window, peer, {Cause::kSilence, kPhase, epoch});
  return false;
}

// Learns the call's epoch, and returns when its slot is free on every live peer.
template <Kind kKind>
__device__ __forceinline__ void open_send(const Window& window, Send& send) {
#pragma unroll 1
  for (int peer = threadIdx.x; peer < window.ranks; peer += blockDim.x) {
    const Epoch epoch = epoch_of_send(ptx::load_between_blocks(&window.state->send_counters[kKind]));
    const EpochPerSlot dispatches = window.state->drained[kDispatch];
    const EpochPerSlot combines = window.state->drained[kCombine];
    bool live = !is_masked(window, peer);
    const bool ready = protocol_of(window).has_credit(kKind, peer, epoch);
    if (LL_EP_UNLIKELY(live && !ready)) live = wait_for_credit<kKind>(window, peer, epoch);
    send.live[peer] = live;
    if (peer == 0) {
      send.epoch = epoch;
      send.drained[kDispatch] = dispatches;
      send.drained[kCombine] = combines;
    }
  }
  __syncthreads();
}

// Tells every live peer that this block's payload is complete. The same fence returns the credits
// for all that earlier kernels drained, so a receive needs neither a fence nor a last block.
template <Kind kKind>
__device__ __forceinline__ void close_send(const Window& window, const StampSplit& split, const Send& send) {
  const StampRange range(blockIdx.x, split.blocks);
  if (threadIdx.x == 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(&window.state->send_counters[kKind]), range.share());
  __syncthreads();
  if (warp_index() != 0) return;

  const auto protocol = protocol_of(window);
  protocol.link.release();
#pragma unroll 1
  for (int i = lane_index(); i < window.ranks * split.widest_share.value; i += kWarpSize) {
    const int peer = split.widest_share.quotient(i);
    const int stamp = range.begin + split.widest_share.remainder(i);
    if (stamp < range.end && send.live[peer]) protocol.post_stamp(kKind, peer, send.epoch, stamp);
  }
  if (blockIdx.x != gridDim.x - 1) return;
#pragma unroll 1
  for (int peer = lane_index(); peer < window.ranks; peer += kWarpSize)
    if (send.live[peer]) protocol.return_credits(peer, send.drained);
}

// In shared memory.
struct Arrivals {
  static constexpr int kAbsent = -1;
  int entries[kMaxRanks];

  __device__ __forceinline__ bool has(int peer) const { return entries[peer] != kAbsent; }
};

// Returns when the call has arrived from every peer, or that peer is masked. A warp watches a peer.
// A combine's headers must match `expected` whole, a dispatch's in the signature.
template <Kind kKind>
__device__ __forceinline__ void open_receive(const Window& window, Epoch epoch, Header expected,
                                             Counters<int64_t> waited_ns, Arrivals& arrivals) {
  static_assert(kStampGroups == kWarpSize);
  constexpr Phase kPhase = kKind == kDispatch ? Phase::kDispatchReceive : Phase::kCombineReceive;
  Patience patience;
#pragma unroll 1
  for (int peer = warp_index(); peer < window.ranks; peer += warps_per_block()) {
    Header header;
    const auto poll = [&] {
      return __all_sync(kAllLanes, protocol_of(window).has_arrived(kKind, peer, epoch, lane_index(), header));
    };
    const bool masked = is_masked(window, peer);
    bool arrived = poll();
    const bool live = !__any_sync(kAllLanes, masked);
    if (LL_EP_UNLIKELY(live && !arrived)) {
      while (!arrived && __all_sync(kAllLanes, patience.pause(window))) arrived = poll();
      if (blockIdx.x == 0 && lane_index() == 0) waited_ns.add(peer, patience.waited_ns());
    }
    if (lane_index() != 0) continue;

    const bool same_shape = header.signature == expected.signature;
    const bool sound = arrived && same_shape && (kKind == kDispatch || header.detail == expected.detail);
    arrivals.entries[peer] = !(live && sound)     ? Arrivals::kAbsent
                             : kKind == kDispatch ? static_cast<int>(header.detail)
                                                  : 0;
    if (LL_EP_UNLIKELY(live && !sound)) {
      const Cause cause = !arrived ? Cause::kSilence : same_shape ? Cause::kOtherHandle : Cause::kOtherShape;
      const int64_t ours = same_shape ? expected.detail : expected.signature;
      const int64_t theirs = same_shape ? header.detail : header.signature;
      mask_peer(window, peer, {cause, kPhase, epoch, ours, theirs});
    }
  }
  // Only a later kernel reads this, and by then the slot is drained.
  if (blockIdx.x == 0 && threadIdx.x == 0) window.state->drained[kKind].word[slot_of(epoch)] = epoch;
  __syncthreads();
}

}  // namespace ll_ep::internode_ll
