// A receive's steps as a block runs them: it waits for each peer's header and stamps, and judges that peer.
#pragma once

#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

template <Kind kKind>
constexpr Phase kReceivePhase = kKind == kDispatch ? Phase::kDispatchReceive : Phase::kCombineReceive;

// What a receive knows of its rank's own send, if that was an earlier kernel.
template <Kind kKind>
class SentBefore {
 public:
  static constexpr bool kOneKernel = false;

  __device__ __forceinline__ SentBefore(const Window& window, const Epoch* epoch, int = kAnySlot)
      : window_(window), place_(epoch), epoch_(load_epoch(epoch)) {}

  __device__ __forceinline__ Epoch epoch() const { return epoch_; }
  // To be loaded with a mailbox. Given it earlier, the compiler works on it first, and so waits twice.
  __device__ __forceinline__ Epoch epoch_again() const {
    return ptx::load_between_blocks(place_ + threadIdx.y);
  }
  __device__ __forceinline__ bool is_in_its_slot(Epoch epoch) const {
    return is_still_in_its_slot<kKind>(window_, epoch);
  }
  __device__ __forceinline__ bool has_opened() const { return true; }
  __device__ __forceinline__ void count_block() const {}
  __device__ __forceinline__ void wait_until_opened() const {}

 private:
  const Window& window_;
  const Epoch* place_;
  Epoch epoch_;
};

// The same, where other blocks of this kernel are sending. Those come first and never wait for these.
template <Kind kKind>
class SentAlongside {
 public:
  static constexpr bool kOneKernel = true;

  __device__ __forceinline__ SentAlongside(const Window& window, const Epoch*, int slot = kAnySlot)
      : window_(window) {
    if constexpr (kKind == kDispatch) {
      DispatchSlots slots;
      slots.load(window);
      epoch_ = slots.take(window, slot).epoch;
    } else {
      epoch_ = number_of_send(ptx::load_between_blocks(&window.state().send_counters[kKind] + threadIdx.y));
    }
  }

  __device__ __forceinline__ Epoch epoch() const { return epoch_; }
  __device__ __forceinline__ Epoch epoch_again() const { return epoch_; }
  __device__ __forceinline__ bool is_in_its_slot(Epoch) const { return true; }

  // Until then the send is waiting for credits, which has its own time limit.
  __device__ __forceinline__ bool has_opened() const {
    return ptx::load_between_blocks(&window_.state().opened.word[kKind]) == epoch_;
  }

  // Follows a barrier.
  __device__ __forceinline__ void count_block() const {
    if (threadIdx.x == 0) internode_ll::count_block<kKind, Delivery::kFlagsInOneKernel>(window_);
  }

  // From then on a mask cannot keep the header from a peer, and the handle's count of NaN slices is valid.
  __device__ __forceinline__ void wait_until_opened() const {
    while (ptx::acquire_between_blocks(&window_.state().opened).word[kKind] != epoch_) __nanosleep(100);
  }

 private:
  const Window& window_;
  Epoch epoch_;
};

// For a peer that is silent or disagrees.
template <Kind kKind>
__device__ __forceinline__ void report_peer(const Window& window, int peer, Epoch epoch, bool arrived,
                                            const Header& header, const Header& expected) {
  constexpr Phase kPhase = kReceivePhase<kKind>;
  if (kKind == kCombine && arrived && header.signature == kLostDispatchSignature) {
    // That peer is still in step, so it is not masked.
    if (blockIdx.x == 0)
      publish(window, window.report->lost_dispatch, {Cause::kLostDispatch, kPhase, epoch, peer});
    return;
  }
  const bool same_shape = header.signature == expected.signature;
  const Cause cause = !arrived ? Cause::kSilence : same_shape ? Cause::kOtherHandle : Cause::kOtherShape;
  const int64_t ours = same_shape ? expected.detail : expected.signature;
  const int64_t theirs = same_shape ? header.detail : header.signature;
  mask_peer(window, peer, {cause, kPhase, epoch, ours, theirs});
}

// The rest of watch_peers(), for a peer that is late or disagrees.
template <Kind kKind, typename OwnSend>
__device__ __forceinline__ bool wait_for_peer(const Window& window, int peer, Epoch epoch,
                                              const OwnSend& own_send, Header expected,
                                              Counters<int64_t> waited_ns, Deadline& deadline,
                                              Header& header) {
  // A later send has taken the slot, and so has replaced at least this rank's own header.
  if (!__all_sync(kAllLanes, own_send.is_in_its_slot(epoch))) return false;
  bool arrived, in_time = true, has_opened = !OwnSend::kOneKernel;
  do {
    if (has_opened) in_time = __all_sync(kAllLanes, deadline.pause(window));
    const bool opens = own_send.has_opened(), masked = OwnSend::kOneKernel && is_masked(window, kKind, peer);
    arrived =
        __all_sync(kAllLanes, protocol_of(window).has_arrived(kKind, peer, epoch, lane_index(), header));
    if constexpr (OwnSend::kOneKernel) {
      if (__any_sync(kAllLanes, masked)) return false;
      has_opened = __all_sync(kAllLanes, opens);
    }
  } while (!arrived && in_time);

  const bool sound = arrived && agrees<kKind>(header, expected);
  if (!sound) own_send.wait_until_opened();
  if (lane_index() == 0) {
    if (blockIdx.x == 0) waited_ns.add(peer, deadline.waited_ns());
    if (!sound) report_peer<kKind>(window, peer, epoch, arrived, header, expected);
  }
  return sound;
}

// Waits until the call has arrived from every peer, or that peer is masked. A warp watches a peer, and
// then calls `on_verdict(peer, present, header)`. The caller follows it with a barrier.
// `dispatch` is the one that a combine answers.
template <Kind kKind, typename OwnSend, typename OnVerdict>
__device__ __forceinline__ void watch_peers(const Window& window, const OwnSend& own_send, uint64_t signature,
                                            const Epoch* dispatch, Counters<int64_t> waited_ns,
                                            OnVerdict on_verdict) {
  static_assert(kStampGroups == kWarpSize);
  Epoch epoch;
  Header expected{signature}, header;
  bool masked;
  const auto is_present = [&](int peer) {
    epoch = own_send.epoch_again();
    if (kKind == kCombine) expected.detail = ptx::load_between_blocks(dispatch + threadIdx.y);
    masked = is_masked(window, kKind, peer);
    const bool arrived = protocol_of(window).has_arrived(kKind, peer, epoch, lane_index(), header);
    return __all_sync(kAllLanes, arrived & !masked & agrees<kKind>(header, expected));
  };

  // Two loops, so that peers that are there cost no jump over the code that waits.
  int peer = uniform_warp_index();
#pragma unroll 1
  for (; peer < window.ranks && is_present(peer); peer += warps_per_block()) on_verdict(peer, true, header);
#pragma unroll 1
  for (Deadline deadline; LL_EP_UNLIKELY(peer < window.ranks); peer += warps_per_block()) {
    const bool present = is_present(peer) || (!__any_sync(kAllLanes, masked) &&
                                              wait_for_peer<kKind>(window, peer, epoch, own_send, expected,
                                                                   waited_ns, deadline, header));
    on_verdict(peer, present, header);
  }
}

struct Verdict {
  Header header;
  bool is_present;
};

// The rest of watch_header(), out of line like wait_for_credits().
template <Kind kKind, typename OwnSend>
__device__ __noinline__ Verdict wait_for_header(const Window& window, int peer, OwnSend own_send,
                                                Header expected, Counters<int64_t> waited_ns) {
  if (!own_send.is_in_its_slot(own_send.epoch())) return {};
  const Protocol<PeerLink> protocol = protocol_of(window);
  Deadline deadline;
  Header header;
  bool arrived = false;
  for (bool in_time = true, has_opened = !OwnSend::kOneKernel; !arrived && in_time;) {
    if (has_opened) in_time = deadline.pause(window);
    const HeaderWords headers = protocol.load_headers(kKind, peer);
    has_opened = own_send.has_opened();
    if (is_masked(window, kKind, peer)) return {};
    arrived = headers.read(own_send.epoch(), header);
  }
  if (blockIdx.x == 0) waited_ns.add(peer, deadline.waited_ns());
  if (arrived && agrees<kKind>(header, expected)) return {header, true};
  own_send.wait_until_opened();
  report_peer<kKind>(window, peer, own_send.epoch(), arrived, header, expected);
  return {};
}

// As watch_peers(), for payload that has flags: one thread watches a peer, and only for its header.
template <Kind kKind, typename OwnSend>
__device__ __forceinline__ Verdict watch_header(const Window& window, int peer, const OwnSend& own_send,
                                                uint64_t signature, const Epoch* dispatch,
                                                Counters<int64_t> waited_ns) {
  // As long as a send that starts with this kernel usually takes.
  constexpr int kQuickPolls = OwnSend::kOneKernel ? 8 : 1;
  Header expected{signature}, header;
  if (kKind == kCombine) expected.detail = ptx::load_between_blocks(dispatch + threadIdx.y);
  const bool masked = is_masked(window, kKind, peer);
  bool arrived = false;
#pragma unroll 1
  for (int poll = 0; poll < kQuickPolls && !arrived; ++poll) {
    const HeaderWords headers = protocol_of(window).load_headers(kKind, peer);
    arrived = headers.read(own_send.epoch_again(), header);
  }
  if (LL_EP_UNLIKELY(!arrived | masked | !agrees<kKind>(header, expected)))
    return wait_for_header<kKind>(window, peer, own_send, expected, waited_ns);
  return {header, true};
}

// Only a later kernel reads this, and by then the slot is drained.
template <Kind kKind>
__device__ __forceinline__ void mark_drained(const Window& window, Epoch epoch) {
  if (blockIdx.x == 0 && threadIdx.x == 0) window.state().drained[kKind].word[slot_of(epoch)] = epoch;
}

}  // namespace ll_ep::internode_ll
