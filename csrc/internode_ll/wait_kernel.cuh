// A block that does a phase's waiting ahead of its kernel, which then finds every peer ready or masked.
// A buffer has wait kernels if it has remote peers, whose flags only NVSHMEM may read, or if it shrinks,
// since all blocks of a receive must then agree on who is absent. Its dispatches name no slot.
#pragma once

#include "internode_ll/forwarder.cuh"
#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

// A peer that is held up by a silent one must not be masked too. So in a buffer that shrinks, a waiting
// rank sends heartbeats, and each heartbeat restarts its peers' clocks for it, up to a limit.
constexpr int kHeartbeatsPerTimeout = 4;
constexpr int kMostTimeouts = 3;

// Thread p watches peer p. `Link` is the network's, and is not called if no peer is remote.
template <typename Link>
class PeerWaiter {
 public:
  __device__ __forceinline__ explicit PeerWaiter(const WaitKernel& params)
      : params_(params),
        window_(params.window),
        network_{Link(params.window), params.network.mailboxes},
        forwarder_(params.window, params.network),
        kind_(params.phase <= Phase::kDispatchReceive ? kDispatch : kCombine),
        peer_(threadIdx.x) {}

  __device__ __forceinline__ void run() {
    LocalState& state = window_.state();
    const bool is_send = params_.phase == Phase::kDispatchSend || params_.phase == Phase::kCombineSend;
    const Epoch epoch = is_send ? number_of_send(state.send_counters[kind_]) : *params_.epoch;
    if (!is_send && !is_in_its_slot(epoch, state.send_counters[kind_])) return;
    remote_ = peer_ < window_.ranks && window_.topology().is_remote[peer_];
    forwards_ = forwarder_.exists() && remote_ && forwarder_.forwards_for(peer_);
    if (is_send && peer_ == 0) *params_.epoch = epoch;

    // As drop_unreceived_call(): a send first waits for the call in its slot, if no receive has.
#pragma unroll 1
    for (bool drops = is_send && !is_slot_free(state.drained[kind_], epoch);; drops = false) {
      sending_ = is_send && !drops;
      epoch_ = drops ? epoch - kSlots : epoch;
      wait_for_peers();
      if (!drops) break;
      if (peer_ == 0) state.drained[kind_].word[slot_of(epoch_)] = epoch_;
      __syncthreads();
    }
    if (forwards_ && params_.phase == Phase::kDispatchSend) forwarder_.prepare(peer_, epoch);
  }

 private:
  // For their credits if `sending_`, and otherwise for their calls.
  __device__ __forceinline__ void wait_for_peers() {
    __shared__ bool arrived[kMaxRanks];
    const bool live = peer_ < window_.ranks && !is_masked(window_, kind_, peer_);
    if (sending_ && live && remote_) network_.return_credits(peer_, window_.state().drained);

    bool waiting = live;
    for (bool first_look = true;; first_look = false) {
      if (!sending_) look_for_same_node_calls(arrived);
      if (waiting) {
        waiting = !(sending_ ? has_credit() : remote_ ? take_remote_call() : arrived[peer_]);
        if (!first_look && waiting && is_overdue()) give_up(), waiting = false;
        if (!first_look && !waiting) params_.waited_ns.add(peer_, ptx::wall_clock_ns() - start_ns_);
      }
      if (!__syncthreads_or(waiting)) return;
      if (first_look) start_waiting();
      if (live && (window_.writer_region || forwards_)) send_heartbeat_when_due();
      if (forwarder_.exists()) forwarder_.forward_a_part();
    }
  }

  __device__ __forceinline__ bool has_credit() const {
    return remote_ ? network_.has_credit(kind_, peer_, epoch_)
                   : protocol_of(window_).has_credit(kind_, peer_, epoch_);
  }

  __device__ __forceinline__ void look_for_same_node_calls(bool* arrived) const {
#pragma unroll 1
    for (int peer = warp_index(); peer < window_.ranks; peer += warps_per_block()) {
      if (window_.topology().is_remote[peer]) continue;
      Header header;
      const bool all =
          __all_sync(kAllLanes, protocol_of(window_).has_arrived(kind_, peer, epoch_, lane_index(), header));
      if (lane_index() == 0) arrived[peer] = all;
    }
    __syncthreads();
  }

  // Passes its header on to where the receive looks for a same-node peer's.
  __device__ __forceinline__ bool take_remote_call() const {
    if (needs_forwarder() && is_masked(window_, kind_, its_forwarder())) return take_empty_call(), true;
    const bool is_direct = network_.has_landed(kind_, peer_, epoch_);
    if (!is_direct && !(kind_ == kDispatch && forwarder_.exists() && forwarder_.has_delivered(peer_, epoch_)))
      return false;
    if (forwards_ && kind_ == kDispatch && is_direct) forwarder_.attend(peer_, slot_of(epoch_), epoch_);
    const MessageHeader message_header = network_.message_header(kind_, peer_, epoch_);
    Mailbox& mailbox = protocol_of(window_).from(peer_, kind_);
    mailbox.headers[slot_of(epoch_)] = message_header.header;
    mailbox.global_scales[slot_of(epoch_)] = message_header.global_scale;
    if (kind_ == kDispatch) params_.remote_routes[peer_].first_return_row = message_header.first_return_row;
    return true;
  }

  // Whether the call that this thread waits for may be coming through another rank.
  __device__ __forceinline__ bool needs_forwarder() const {
    return forwarder_.exists() && params_.may_have_bundles && kind_ == kDispatch && !sending_ && remote_ &&
           !forwards_;
  }

  __device__ __forceinline__ int its_forwarder() const {
    return params_.network.forwarding.forwarder(peer_, window_.rank);
  }

  // The masked forwarder makes the result NaN. This peer is not at fault, so the receive must not wait for
  // it.
  __device__ __forceinline__ void take_empty_call() const {
    const int slot = slot_of(epoch_);
    const Mailbox& ours = protocol_of(window_).from(window_.rank, kDispatch);
    Mailbox& theirs = protocol_of(window_).from(peer_, kDispatch);
    theirs.headers[slot] = {{ours.headers[slot].word[0], header_words(epoch_, {}).word[1]}};
    theirs.global_scales[slot] = ours.global_scales[slot];
  }

  __device__ __forceinline__ void give_up() const {
    const bool blames_forwarder = needs_forwarder() && !forwarder_.was_attended(peer_, epoch_);
    mask_peer(window_, blames_forwarder ? its_forwarder() : peer_, {Cause::kSilence, params_.phase, epoch_});
    if (blames_forwarder) take_empty_call();
    for (int slot = 0; forwards_ && slot < kSlots; ++slot) forwarder_.attend(peer_, slot, ~Epoch{0});
  }

  __device__ __forceinline__ void start_waiting() {
    if (sending_ && warp_index() == 0) return_credits_to_same_node_peers(window_, kind_, epoch_);
    start_ns_ = heard_ns_ = heartbeat_sent_ns_ = ptx::wall_clock_ns();
    if (peer_ < window_.ranks) heartbeat_ = ptx::load_relaxed(heartbeat_of(peer_));
  }

  __device__ __forceinline__ bool is_overdue() {
    const uint64_t now = ptx::wall_clock_ns();
    if (const uint64_t heartbeat = ptx::load_relaxed(heartbeat_of(peer_)); heartbeat != heartbeat_)
      heartbeat_ = heartbeat, heard_ns_ = now;
    if (now - start_ns_ >= kLongWaitNs) {
      __nanosleep(kLongPauseNs);
      if (interrupts_.has_come(window_.report->interrupts)) return true;
    }
    return now - heard_ns_ >= window_.timeout_ns || (now - start_ns_) / kMostTimeouts >= window_.timeout_ns;
  }

  __device__ __forceinline__ void send_heartbeat_when_due() {
    const uint64_t now = ptx::wall_clock_ns();
    if (now - heartbeat_sent_ns_ < window_.timeout_ns / kHeartbeatsPerTimeout) return;
    heartbeat_sent_ns_ = now;
    if (forwards_) {
      if (is_masked(window_, kind_, peer_)) return;
      for (int slot = 0; slot < kSlots; ++slot) forwarder_.attend(peer_, slot, forwarder_.last_sent(slot));
    } else if (remote_) {
      network_.link.set(peer_, heartbeat_of(window_.rank), now);
    } else {
      protocol_of(window_).link.signal(peer_, heartbeat_of(window_.rank), now);
    }
  }

  __device__ __forceinline__ uint64_t* heartbeat_of(int writer) const {
    return &protocol_of(window_).from(writer, kDispatch).heartbeat;
  }

  const WaitKernel& params_;
  const Window& window_;
  const NetworkProtocol<Link> network_;
  const Forwarder<Link> forwarder_;
  const Kind kind_;
  const int peer_;
  bool remote_, forwards_, sending_;
  Epoch epoch_;
  uint64_t start_ns_ = 0, heard_ns_ = 0, heartbeat_sent_ns_ = 0, heartbeat_ = 0;
  InterruptWatch interrupts_;
};

// A dispatch's receive has further blocks, which only forward. The first bounds their wait, by a mask.
template <typename Link>
__device__ __forceinline__ void wait_and_forward(const WaitKernel& params) {
  ptx::follow_previous_kernel();
  if (!Link::kExists || blockIdx.x == 0) return PeerWaiter<Link>(params).run();
  const Epoch epoch = *params.epoch;
  if (!is_in_its_slot(epoch, params.window.state().send_counters[kDispatch])) return;
  const Forwarder<Link> forwarder(params.window, params.network);
  while (forwarder.may_have_parts(epoch)) forwarder.forward_a_part();
}

}  // namespace ll_ep::internode_ll
