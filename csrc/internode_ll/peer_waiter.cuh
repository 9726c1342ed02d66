// A block that does a phase's waiting ahead of its kernel, which then finds every peer ready or masked.
// A buffer needs one if it has remote peers, whose flags only NVSHMEM may read, or if it shrinks, since all
// blocks of a receive must then agree on who is absent. Its dispatches name no slot.
#pragma once

#include "internode_ll/forwarder.cuh"
#include "internode_ll/node_credits.cuh"

namespace ll_ep::internode_ll {

// A peer that is held up by a silent one must not be masked too. So in a buffer that shrinks, or that sums
// within nodes, a waiting rank sends heartbeats. Each restarts its peers' clocks for it, up to a limit.
constexpr int kHeartbeatsPerTimeout = 4;
constexpr int kMostTimeouts = 3;

enum class Awaited { kCredits, kCalls, kOffers };

// Thread p watches peer p, and the whole block calls each public method. `Link` is the network's, and is not
// called if no peer is remote.
template <typename Link>
class PeerWaiter {
 public:
  __device__ __forceinline__ explicit PeerWaiter(const WaitKernel& params)
      : params_(params),
        window_(params.window),
        forwarding_(params.network.forwarding),
        network_{Link(params.window), params.network.mailboxes},
        forwarder_(params.window, params.network),
        node_credits_(params.window, forwarding_),
        kind_(params.phase <= Phase::kDispatchReceive ? kDispatch : kCombine),
        peer_(threadIdx.x),
        remote_(peer_ < window_.ranks && window_.topology().is_remote[peer_]),
        forwards_(forwarder_.exists() && remote_ && forwarder_.forwards_for(peer_)) {}

  __device__ __forceinline__ void open_send(Epoch epoch) {
    EpochPerSlot& drained = window_.state().drained[kind_];
    // As drop_unreceived_call(): a send first waits for the call in its slot, if no receive has.
#pragma unroll 1
    for (bool drops = !is_slot_free(drained, epoch);; drops = false) {
      wait_for(drops ? Awaited::kCalls : Awaited::kCredits, drops ? epoch - kSlots : epoch);
      if (!drops) break;
      if (peer_ == 0) drained.word[slot_of(epoch_)] = epoch_;
    }
    if (Link::kExists && peer_ == 0) {
      ptx::fence_between_blocks();
      ptx::store_relaxed(&window_.state().opened.word[kind_], epoch);
    }
    relay_credits();
    if (forwards_ && kind_ == kDispatch) forwarder_.prepare(peer_, epoch);
  }

  // False if a later send has taken the slot.
  __device__ __forceinline__ bool receive(Epoch epoch) {
    if (!is_in_its_slot(epoch, window_.state().send_counters[kind_])) return false;
    wait_for(Awaited::kCalls, epoch);
    return true;
  }

  // Each same-node thread's `offer` is then its peer's, unless that is masked.
  __device__ __forceinline__ void wait_for_offers(Epoch epoch) { wait_for(Awaited::kOffers, epoch); }

  __device__ __forceinline__ bool read_offer(int peer, Epoch epoch, Header& offer) const {
    const Words<uint64_t> words =
        peer_link(window_).acquire(&forwarding_.mailboxes[peer].offers[slot_of(epoch)]);
    return HeaderWords{words, words}.read(epoch, offer);
  }

  // Whether the peer's rows have come in a sum of its node's.
  __device__ __forceinline__ bool has_come_summed() const { return has_come_summed_; }

 private:
  __device__ __forceinline__ void wait_for(Awaited awaited, Epoch epoch) {
    __shared__ bool arrived[kMaxRanks];
    awaited_ = awaited, epoch_ = epoch;
    const bool exists = peer_ < window_.ranks, live = exists && !is_masked(window_, kind_, peer_);
    // A masked neighbour holds up the node's credits for good. The barrier also publishes a drop.
    if (awaited == Awaited::kCredits &&
        (__syncthreads_or(exists && !remote_ && !live) || !forwarder_.exists()))
      if (live && remote_) return_own_credits();

    bool waiting = live && !(awaited == Awaited::kOffers && remote_);
    for (bool first_look = true;; first_look = false) {
      if (awaited == Awaited::kCalls) look_for_same_node_calls(arrived, first_look);
      if (waiting) {
        waiting = !has_come(arrived);
        if (!first_look && waiting && is_overdue()) give_up(), waiting = false;
        if (!first_look && !waiting) params_.waited_ns.add(peer_, ptx::wall_clock_ns() - start_ns_);
      }
      if (!__syncthreads_or(waiting)) return;
      if (first_look) start_waiting();
      if (live) send_heartbeat_when_due();
      relay_credits();
      if (forwarder_.exists()) forwarder_.forward_a_part();
    }
  }

  __device__ __forceinline__ bool has_come(const bool* arrived) {
    if (awaited_ == Awaited::kCalls) return remote_ ? take_remote_call() : arrived[peer_];
    if (Header offer; Link::kExists && awaited_ == Awaited::kOffers) return read_offer(peer_, epoch_, offer);
    if (!remote_) return protocol_of(window_).has_credit(kind_, peer_, epoch_);
    return (forwarder_.exists() && node_credits_.covers(kind_, peer_, epoch_)) ||
           network_.has_credit(kind_, peer_, epoch_);
  }

  __device__ __forceinline__ void return_own_credits() const {
    network_.return_credits(peer_, window_.state().drained);
  }

  __device__ __forceinline__ void relay_credits() const {
    if (forwarder_.exists()) node_credits_.relay();
  }

  __device__ __forceinline__ void look_for_same_node_calls(bool* arrived, bool first_look) const {
#pragma unroll 1
    for (int peer = warp_index(); peer < window_.ranks; peer += warps_per_block()) {
      const bool is_settled =
          lane_index() == 0 && (first_look ? window_.topology().is_remote[peer] : arrived[peer]);
      Header header;
      const bool all =
          __any_sync(kAllLanes, is_settled) ||
          __all_sync(kAllLanes, protocol_of(window_).has_arrived(kind_, peer, epoch_, lane_index(), header));
      if (lane_index() == 0) arrived[peer] = all;
    }
    __syncthreads();
  }

  // Passes its header on to where the receive looks for a same-node peer's.
  __device__ __forceinline__ bool take_remote_call() {
    const int carrier = its_carrier();
    const uint32_t carriers_mask = mask_of(window_, kind_, carrier);
    const bool is_direct = network_.has_landed(kind_, peer_, epoch_);
    if (carrier != peer_ && carriers_mask != kUnmasked) return take_empty_call(), true;
    if (!is_direct && !has_come_indirectly(carrier)) return false;
    if (forwards_ && kind_ == kDispatch && is_direct) forwarder_.attend(peer_, slot_of(epoch_), epoch_);
    const MessageHeader header =
        network_.message_header(kind_, is_direct || kind_ == kDispatch ? peer_ : carrier, epoch_);
    Mailbox& mailbox = protocol_of(window_).from(peer_, kind_);
    mailbox.headers[slot_of(epoch_)] = header.header;
    mailbox.global_scales[slot_of(epoch_)] = header.global_scale;
    has_come_summed_ = header.is_node_sum;
    if (kind_ == kDispatch) {
      RemoteRoutes& routes = params_.handle.remote_routes[peer_];
      routes.first_return_row = header.first_return_row, routes.first_summed_row = header.first_summed_row;
    }
    return true;
  }

  __device__ __forceinline__ bool has_come_indirectly(int carrier) const {
    if (kind_ == kDispatch) return forwarder_.exists() && forwarder_.has_delivered(peer_, epoch_);
    return carrier != peer_ && network_.has_landed(kCombine, carrier, epoch_) &&
           network_.message_header(kCombine, carrier, epoch_).is_node_sum;
  }

  // The other rank that the peer's call may be coming through, or else the peer.
  __device__ __forceinline__ int its_carrier() const {
    if (!forwarder_.exists() || awaited_ != Awaited::kCalls || !remote_ || forwards_) return peer_;
    if (kind_ == kCombine) return forwarding_.may_sum ? forwarding_.forwarder(window_.rank, peer_) : peer_;
    return params_.may_have_bundles ? forwarding_.forwarder(peer_, window_.rank) : peer_;
  }

  // The masked carrier makes the result NaN. This peer is not at fault, so the receive must not wait for it.
  __device__ __forceinline__ void take_empty_call() const {
    const int slot = slot_of(epoch_);
    const Mailbox& ours = protocol_of(window_).from(window_.rank, kind_);
    Mailbox& theirs = protocol_of(window_).from(peer_, kind_);
    const uint32_t detail = kind_ == kCombine ? ours.headers[slot].word[1] : 0;
    theirs.headers[slot] = {{ours.headers[slot].word[0], header_words(epoch_, {0, detail}).word[1]}};
    theirs.global_scales[slot] = ours.global_scales[slot];
  }

  __device__ __forceinline__ bool has_done_its_part(int carrier) const {
    if (kind_ == kDispatch) return forwarder_.was_attended(peer_, epoch_);
    return network_.has_landed(kCombine, carrier, epoch_) ||
           ptx::load_relaxed(heartbeat_of(carrier)) != carrier_heartbeat_;
  }

  __device__ __forceinline__ void give_up() const {
    const int carrier = its_carrier();
    const bool blames_carrier = carrier != peer_ && !has_done_its_part(carrier);
    mask_peer(window_, blames_carrier ? carrier : peer_, {Cause::kSilence, params_.phase, epoch_});
    if (blames_carrier) take_empty_call();
    for (int slot = 0; forwards_ && slot < kSlots; ++slot) forwarder_.attend(peer_, slot, ~Epoch{0});
  }

  __device__ __forceinline__ void start_waiting() {
    if (awaited_ != Awaited::kCalls && warp_index() == 0)
      return_credits_to_same_node_peers(window_, kind_, epoch_);
    start_ns_ = heard_ns_ = heartbeat_sent_ns_ = ptx::wall_clock_ns();
    if (peer_ >= window_.ranks) return;
    heartbeat_ = ptx::load_relaxed(heartbeat_of(peer_));
    carrier_heartbeat_ = ptx::load_relaxed(heartbeat_of(its_carrier()));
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

  // With it go a rank's own credits, so that a silent neighbour does not make this rank look silent too.
  __device__ __forceinline__ void send_heartbeat_when_due() {
    const uint64_t now = ptx::wall_clock_ns();
    if (now - heartbeat_sent_ns_ < window_.timeout_ns / kHeartbeatsPerTimeout) return;
    heartbeat_sent_ns_ = now;
    if (forwarder_.exists() && is_masked(window_, kind_, peer_)) return;
    if (forwarder_.exists() && remote_) return_own_credits();
    for (int slot = 0; forwards_ && slot < kSlots; ++slot)
      forwarder_.attend(peer_, slot, forwarder_.last_sent(slot));
    if (!window_.writer_region && !forwarding_.may_sum) return;
    if (remote_) {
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
  const Forwarding& forwarding_;
  const NetworkProtocol<Link> network_;
  const Forwarder<Link> forwarder_;
  const NodeCredits<Link> node_credits_;
  const Kind kind_;
  const int peer_;
  const bool remote_, forwards_;
  bool has_come_summed_ = false;
  Awaited awaited_;
  Epoch epoch_;
  uint64_t start_ns_ = 0, heard_ns_ = 0, heartbeat_sent_ns_ = 0, heartbeat_ = 0, carrier_heartbeat_ = 0;
  InterruptWatch interrupts_;
};

// How a kernel that puts ahead of its send begins. Returns the call's epoch.
template <typename Link, Kind kKind>
__device__ __forceinline__ Epoch start_put(const WaitKernel& wait) {
  ptx::follow_previous_kernel();
  const Epoch epoch = number_of_send(wait.window.state().send_counters[kKind]);
  if (blockIdx.x == 0) PeerWaiter<Link>(wait).open_send(epoch);
  return epoch;
}

// Afterwards every peer has given its credit, or is masked. The whole block calls it.
template <Kind kKind>
__device__ __forceinline__ void wait_until_opened(const Window& window, Epoch epoch) {
  while (threadIdx.x == 0 && ptx::acquire_between_blocks(&window.state().opened).word[kKind] != epoch)
    __nanosleep(100);
  __syncthreads();
}

}  // namespace ll_ep::internode_ll
