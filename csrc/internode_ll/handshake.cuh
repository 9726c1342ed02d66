// A send's steps as a block runs them: it takes its turn, waits for credits, and tells its peers.
#pragma once

#include "comm/deadline.cuh"
#include "comm/peer_link.cuh"
#include "common/warp.cuh"
#include "internode_ll/masks.cuh"

namespace ll_ep::internode_ll {

// Flags have been measured from sm_90 on. For older GPUs their kernels are left empty, and are never
// launched.
constexpr bool kHasFlags = ptx::kIsHopperOrLater;

// How a send's payload shows that it has arrived, and whether its receive is in the same kernel.
enum class Delivery { kStamps, kFlags, kFlagsInOneKernel };

template <Delivery kDelivery>
constexpr bool kIsBuilt = kDelivery == Delivery::kStamps || kHasFlags;

__device__ __forceinline__ Protocol<PeerLink> protocol_of(const Window& window) {
  return {peer_link(window), window.mailboxes};
}

// In shared memory. Thread p of a send's block deals with peer p, so a block has at least that many.
struct Send {
  Epoch epoch, previous;                         // As in Turn.
  uint32_t number;                               // The low bits of number_of_send().
  uint32_t live_peers[kMaxRanks / kWarpSize];    // On this node, and not masked.
  uint32_t remote_peers[kMaxRanks / kWarpSize];  // Another kernel serves them.
  EpochPerSlot drained[kKinds];
  PeerOffset offsets[kMaxRanks];

  __device__ __forceinline__ bool is_live(unsigned peer) const {
    return live_peers[peer / kWarpSize] >> peer % kWarpSize & 1;
  }
  __device__ __forceinline__ bool is_remote(unsigned peer) const {
    return remote_peers[peer / kWarpSize] >> peer % kWarpSize & 1;
  }
  __device__ __forceinline__ Protocol<PeerLink> protocol(const Window& window) const {
    return {{window.rank, offsets}, window.mailboxes};
  }
  template <typename T = char>
  __device__ __forceinline__ T* on(const Window& window, int peer, Lines place) const {
    return protocol(window).link.on(peer, advance<T>(window.base, place));
  }
};

__device__ __forceinline__ int peer_warps(const Window& window) { return ceil_div(window.ranks, kWarpSize); }

// The first warp that has no credits to gather.
__device__ __forceinline__ bool follows_the_peer_warps(const Window& window) {
  return warp_index() == peer_warps(window);
}

// Another block of the same send may have dropped a call.
__device__ __forceinline__ EpochPerSlot load_drained(const Window& window, Kind kind) {
  return ptx::load_relaxed(&window.state().drained[kind]);
}

// A warp does this before it waits for any credit, or several ranks could wait for each other in a ring.
__device__ __forceinline__ void return_credits_to_same_node_peers(const Window& window, Kind kind,
                                                                  Epoch epoch) {
  const auto protocol = protocol_of(window);
  const EpochPerSlot others = load_drained(window, static_cast<Kind>(!kind));
  EpochPerSlot ours = load_drained(window, kind);
  // A receive in this very kernel marks its slot before all its blocks have left it.
  if (in_slot(ours, slot_of(epoch)) == epoch) ours = with_slot(ours, slot_of(epoch), epoch - 1);
  protocol.link.release();
#pragma unroll 1
  for (int peer = lane_index(); peer < window.ranks; peer += kWarpSize)
    if (!window.topology().is_remote[peer] && !is_masked(window, kDispatch, peer))
      protocol.return_credits(kind, peer, ours), protocol.return_credits(!kind, peer, others);
}

template <Kind kKind>
constexpr Phase kSendPhase = kKind == kDispatch ? Phase::kDispatchSend : Phase::kCombineSend;

// Frees this turn's slot if the last call there was never received, as when its hook was not run. That call
// must first have arrived, or a late peer's rows could land on those of the new one. A whole warp calls it.
// Where there are remote peers, PeerWaiter has done this.
template <Kind kKind>
__device__ __forceinline__ void drop_unreceived_call(const Window& window, Turn turn) {
  Deadline deadline;
#pragma unroll 1
  for (int peer = 0; peer < window.ranks;) {
    // Once another block has returned the credit, peers overwrite the headers that this one looks for.
    const EpochPerSlot drained = ptx::acquire_between_blocks(&window.state().drained[kKind]);
    if (__all_sync(kAllLanes, is_slot_free(drained, turn))) return;
    Header header;
    const bool arrived = protocol_of(window).has_arrived(kKind, peer, turn.previous, lane_index(), header);
    if (__all_sync(kAllLanes, arrived | is_masked(window, kKind, peer))) {
      ++peer;
    } else if (!__all_sync(kAllLanes, deadline.pause(window))) {
      mask_peer(window, peer++, {Cause::kSilence, kSendPhase<kKind>, turn.epoch});
    }
  }
  __syncwarp();                 // Puts every lane's acquire before the credits that follow.
  ptx::fence_between_blocks();  // And before those of a block that returns above.
  // As a credit it is worth the same as `previous`, and it shows the courier that this kernel has written it.
  ptx::store_relaxed(&window.state().drained[kKind].word[slot_of(turn.epoch)], turn.previous + 1);
}

// The rest of gather_credits(), for a warp that finds its slot taken on some rank. Returns whether the lane's
// peer is still live. Inlined, it slows the usual path, which has to jump over it.
template <Kind kKind>
__device__ __noinline__ bool wait_for_credits(const Window& window, int peer, Turn turn, bool live) {
  drop_unreceived_call<kKind>(window, turn);
  return_credits_to_same_node_peers(window, kKind, turn.epoch);
  if (!live || is_masked(window, kKind, peer)) return false;
  for (Deadline deadline; !protocol_of(window).has_credit(kKind, peer, turn);) {
    if (deadline.pause(window)) continue;
    mask_peer(window, peer, {Cause::kSilence, kSendPhase<kKind>, turn.epoch});
    return false;
  }
  return true;
}

// What the next dispatch finds in the slots.
class DispatchSlots {
 public:
  // All at once, so that no load waits for another.
  __device__ __forceinline__ void load(const Window& window) {
    const LocalState& state = window.state();
    counter_ = ptx::load_between_blocks(&state.send_counters[kDispatch]);
    first_named_ = ptx::load_between_blocks(&state.first_named);
    even_ = ptx::load_relaxed(&state.histories[0].words), odd_ = ptx::load_relaxed(&state.histories[1].words);
  }

  __device__ __forceinline__ Epoch number() const { return number_of_send(counter_); }

  __device__ __forceinline__ SlotHistory history() const {
    if (!has_history()) return SlotHistory::in_turn(number() - 1);
    return {{{number() % 2 ? odd_.word[0] : even_.word[0], number() % 2 ? odd_.word[1] : even_.word[1]}}};
  }

  // Every block of a dispatch calls it, and the first records the choice.
  __device__ __forceinline__ Turn take(const Window& window, int slot) const {
    if (slot == kAnySlot && !has_history()) return number();
    const Turn turn = history().next(slot);
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
      LocalState& state = window.state();
      ptx::store_relaxed(&state.histories[(number() + 1) % 2].words,
                         history().after(turn.epoch, slot != kAnySlot).words);
      if (!has_history()) ptx::store_relaxed(&state.first_named, number());
    }
    return turn;
  }

 private:
  __device__ __forceinline__ bool has_history() const { return first_named_ && first_named_ < number(); }

  uint64_t counter_;
  Epoch first_named_;
  EpochPerSlot even_, odd_;
};

// Whether a receive can still have this call: it has been sent, and no later send has taken its slot.
template <Kind kKind>
__device__ __forceinline__ bool is_still_in_its_slot(const Window& window, Epoch epoch) {
  if (kKind == kCombine) return is_in_its_slot(epoch, window.state().send_counters[kCombine]);
  DispatchSlots slots;
  slots.load(window);
  return slots.history().last(slot_of(epoch)) == epoch;
}

// Out of line, like wait_for_credits().
inline __device__ __noinline__ Turn take_any_slot(const Window& window) {
  DispatchSlots slots;
  slots.load(window);
  return slots.take(window, kAnySlot);
}

// What thread p of a send's block knows of peer p, before the block's barrier.
struct SendToPeer {
  Epoch epoch = 0;
  bool is_live = false;
  PeerOffset offset{};

  __device__ __forceinline__ Protocol<MappedLink<PeerOffset>> protocol(const Window& window) const {
    return {{window.rank, offset}, window.mailboxes};
  }
};

__device__ __forceinline__ SendToPeer to_own_peer(const Window& window, const Send& send) {
  const bool is_live = threadIdx.x < window.ranks && send.is_live(threadIdx.x);
  return {send.epoch, is_live, is_live ? send.offsets[threadIdx.x] : PeerOffset{}};
}

// The block's first threads learn the call's epoch, and wait until its slot is free on every live peer.
// Most buffers never see a slot named, so a send that cannot name one first takes its turn to be the usual.
template <Kind kKind, Delivery kDelivery, bool kMayNameSlot = false>
__device__ __forceinline__ SendToPeer gather_credits(const Window& window, Send& send, int slot = kAnySlot) {
  LocalState& state = window.state();
  if (warp_index() * kWarpSize < window.ranks) {
    const int peer = min(static_cast<int>(threadIdx.x), window.ranks - 1);
    DispatchSlots slots;
    if (kMayNameSlot) slots.load(window);
    const Epoch number =
        kMayNameSlot ? slots.number() : number_of_send(ptx::load_between_blocks(&state.send_counters[kKind]));
    const bool is_unusual = kKind == kDispatch && !kMayNameSlot && state.first_named;
    EpochPerSlot drained = state.drained[threadIdx.x % kKinds];
    const PeerOffset offset = window.topology().offsets[peer];
    const bool remote = window.topology().is_remote[peer];
    const bool masked = is_masked(window, kKind, peer);
    const EpochPerSlot credits = protocol_of(window).credits_from(kKind, peer);
    Turn turn = kMayNameSlot ? slots.take(window, slot) : number;
    if (LL_EP_UNLIKELY(is_unusual)) turn = take_any_slot(window);
    const bool ready = is_slot_free(credits, turn);
    bool live = !masked & !remote & (peer == threadIdx.x);
    const bool is_unreceived = (threadIdx.x % kKinds == kKind) & !is_slot_free(drained, turn);
    if (threadIdx.x == 0) send.epoch = turn.epoch, send.number = number;
    if (kDelivery != Delivery::kStamps && threadIdx.x == 0) send.previous = turn.previous;
    if (LL_EP_UNLIKELY(__any_sync(kAllLanes, (live & !ready) | is_unreceived))) {
      live = wait_for_credits<kKind>(window, peer, turn, live);
      drained = load_drained(window, static_cast<Kind>(threadIdx.x % kKinds));
    }
    const uint32_t live_peers = __ballot_sync(kAllLanes, live);
    const uint32_t remote_peers = __ballot_sync(kAllLanes, remote);
    if (lane_index() == 0)
      send.live_peers[warp_index()] = live_peers, send.remote_peers[warp_index()] = remote_peers;
    send.offsets[threadIdx.x] = offset;
    if (threadIdx.x < kKinds) send.drained[threadIdx.x] = drained;
    return {turn.epoch, live, offset};
  }
  return {};
}

// One thread of each block calls it, once the whole block has read the counter.
template <Kind kKind, Delivery kDelivery>
__device__ __forceinline__ void count_block(const Window& window) {
  constexpr int kRoles = kDelivery == Delivery::kFlagsInOneKernel ? 2 : 1;
  ptx::add_between_blocks(&window.state().send_counters[kKind],
                          share_of_counter(blockIdx.x + blockIdx.y % kRoles, gridDim.x * kRoles));
}

// Follows gather_credits(). From here on, the whole block may read `Send` and write to live peers.
template <Kind kKind, Delivery kDelivery>
__device__ __forceinline__ void open_send(const Window& window) {
  __syncthreads();
  if (threadIdx.x == 0) count_block<kKind, kDelivery>(window);
}

// The ranks of a token's experts. Lane k holds that of choice k, or -1.
class Targets {
 public:
  Targets() = default;
  __device__ __forceinline__ explicit Targets(int peer)
      : peer_(max(peer, 0)), is_first_(!equal_lanes_below(peer) & (peer >= 0)) {}

  // Calls `visit(offset)` in the whole warp, once for each that is live. Several offsets are fetched
  // together, or each store would wait for its own.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Send& send, Visit visit) const {
    constexpr int kTogether = 4;
    const int strides = send.offsets[peer_].strides;
    unsigned lanes = __ballot_sync(kAllLanes, is_first_ & send.is_live(peer_));
#pragma unroll 1
    for (int first = 0; lanes; first += kTogether, lanes >>= kTogether) {
      PeerOffset offsets[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) offsets[i] = {__shfl_sync(kAllLanes, strides, first + i)};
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

// One block posts the headers.
template <Kind kKind>
__device__ __forceinline__ void announce(const Window& window, const SendToPeer& to, Header header) {
  if (to.is_live) to.protocol(window).post_header(kKind, threadIdx.x, to.epoch, header);
}

// After open_send(), the same block leaves the epoch where the receive and later calls will look for it.
template <Kind kKind, Delivery kDelivery>
__device__ __forceinline__ void hand_over(const Window& window, const Send& send, const Handle& handle,
                                          Epoch* for_receive) {
  constexpr bool kOneKernel = kDelivery == Delivery::kFlagsInOneKernel;
  if (threadIdx.x != 0) return;
  if constexpr (kKind == kDispatch && !kOneKernel) {
    // With the handle's receipt, which lies behind its epoch.
    *reinterpret_cast<Words<uint64_t>*>(for_receive) = {{send.epoch, Handle::kNotReceived}};
  } else {
    *for_receive = send.epoch;
  }
  if constexpr (kKind == kDispatch && kOneKernel) {
    *handle.nan_slices() = 0;
    ptx::fence_between_blocks();
  }
  if (kOneKernel) ptx::store_relaxed(&window.state().opened.word[kKind], send.epoch);
}

// Whether the rows of this dispatch are still held in their slot.
__device__ __forceinline__ bool is_held(const DispatchSlots& slots, Epoch dispatch) {
  return slots.history().last(slot_of(dispatch)) == dispatch && slots.history().is_held(slot_of(dispatch));
}

// One thread of their combine frees that slot, once the others have looked.
__device__ __forceinline__ void release_held_slot(const Window& window, Epoch dispatch) {
  DispatchSlots slots;
  slots.load(window);
  window.state().histories[slots.number() % 2] = slots.history().after(dispatch, false);
  ptx::store_relaxed(&window.state().drained[kDispatch].word[slot_of(dispatch)], dispatch);
}

// A flag keeps 31 bits of the epoch. So now and then a thread clears the ancient ones among a few cells, in
// rotation. A swap cannot undo a write that lands meanwhile.
constexpr uint32_t kSendsPerClearing = 1024, kCellsPerClearing = 8;

inline __device__ __noinline__ void clear_ancient_flags(const CellLayout& cells, Kind kind,
                                                        const Send& send) {
  const uint32_t first = kind == kDispatch ? 0 : cells.combine_slots;
  const uint32_t count = kind == kDispatch ? cells.combine_slots : kSlots * cells.combine_slot_size;
#pragma unroll 1
  for (uint32_t i = 0; i < kCellsPerClearing && count; ++i) {
    Cell* const place =
        cells.first + first + (send.number / kSendsPerClearing * kCellsPerClearing + i) % count;
    const Cell cell = ptx::load_relaxed(place);
    if (is_ancient(flag_in(cell), flag_of(send.epoch))) ptx::clear_if_equal(place, cell);
  }
}

// The threads that return a send's credits call it, whether or not that send has flags.
template <Kind kKind>
__device__ __forceinline__ void age_flags(const Window& window, const CellLayout& cells, const Send& send,
                                          uint32_t number, int peer) {
  if (kHasFlags && LL_EP_UNLIKELY(number % kSendsPerClearing == 0 && peer == window.rank))
    clear_ancient_flags(cells, kKind, send);
}

// A send with flags needs a fence for its credits alone. This warp starts it with the kernel, in the last
// block, which sends no payload if SMs allow.
struct Courier {
  __device__ __forceinline__ static bool is_this_block() { return blockIdx.x == gridDim.x - 1; }
  __device__ __forceinline__ static bool is_this_warp(const Window& window) {
    return is_this_block() && follows_the_peer_warps(window);
  }

  // Between wait_for_previous_kernel() and open_send().
  __device__ __forceinline__ static void set_out(const Window& window) {
    if (is_this_warp(window)) peer_link(window).release();
  }

  // Its warp calls it after open_send().
  template <Kind kKind>
  __device__ __forceinline__ static void deliver(const Window& window, const CellLayout& cells,
                                                 const Send& send, int stamps) {
    // A block that has dropped a call returns that credit itself, since it takes a later fence.
    const bool has_dropped = in_slot(send.drained[kKind], slot_of(send.epoch)) > send.previous;
    const auto protocol = send.protocol(window);
#pragma unroll 1
    for (int peer = lane_index(); peer < window.ranks; peer += kWarpSize) {
      if (!send.is_live(peer)) continue;
      protocol.return_credits(!kKind, peer, send.drained[!kKind]);
      if (!has_dropped) protocol.return_credits(kKind, peer, send.drained[kKind]);
      protocol.refresh_stamp(kKind, peer, send.epoch, stamps, send.number);
      age_flags<kKind>(window, cells, send, send.number, peer);
    }
  }
};

// Tells every live peer that this block's payload is complete. Only the first `stamps` blocks call it.
// The same fence can return the credits for all that earlier kernels drained, so a receive needs no fence.
template <Kind kKind, bool kReturnsCredits>
__device__ __forceinline__ void close_send(const Window& window, const CellLayout& cells, const Send& send,
                                           int stamps) {
  // Read before the fence, so that only stores follow it. The other warps must not hold up the barrier.
  SendToPeer to;
  uint32_t number;
  EpochPerSlot drained[kKinds];
  if (threadIdx.x < window.ranks) {
    to = to_own_peer(window, send), number = send.number;
    for (int kind = 0; kind < kKinds; ++kind) drained[kind] = send.drained[kind];
  }
  // No sooner: its blocks would crowd onto the SMs that a send leaves free, which a GEMM beside it may need.
  ptx::admit_next_kernel();
  __syncthreads();
  if (!to.is_live) return;
  const int peer = threadIdx.x;
  const auto protocol = to.protocol(window);
  protocol.link.release();
  protocol.post_stamp(kKind, peer, to.epoch, blockIdx.x);
  if (!kReturnsCredits || blockIdx.x != 0) return;
  protocol.refresh_stamp(kKind, peer, to.epoch, stamps, number);
  for (int kind = 0; kind < kKinds; ++kind) protocol.return_credits(kind, peer, drained[kind]);
  age_flags<kKind>(window, cells, send, number, peer);
}

// How every block of every send ends, once its payload is written.
template <Kind kKind, Delivery kDelivery>
__device__ __forceinline__ void finish_send(const Window& window, const CellLayout& cells, const Send& send,
                                            int stamps) {
  constexpr bool kHasCourier = kDelivery != Delivery::kStamps;
  if (kHasCourier && Courier::is_this_warp(window)) Courier::deliver<kKind>(window, cells, send, stamps);
  if (!kHasCourier || static_cast<int>(blockIdx.x) < stamps)
    close_send<kKind, !kHasCourier>(window, cells, send, stamps);
}

// threadIdx.y is zero, which the compiler cannot know. Given one address for all lanes, it would move the
// value to a uniform register, and so wait for it before it issues the loads that follow.
__device__ __forceinline__ Epoch load_epoch(const Epoch* epoch) { return epoch[threadIdx.y]; }

}  // namespace ll_ep::internode_ll
