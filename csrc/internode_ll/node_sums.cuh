// A combine with no hook can return one row for each token and node. Each rank writes its rows for a source
// into that source's room on its forwarder, and then tells its neighbours: that is its offer. If all offer,
// the forwarder sums and puts. Otherwise all put their own rows.
#pragma once

#include "common/block_sum.cuh"
#include "internode_ll/peer_waiter.cuh"

namespace ll_ep::internode_ll {

enum SumVerdict : uint32_t { kNoOffer, kAllOffer, kSomeDecline, kSomeAreSilent };
constexpr int kSumVerdictBits = 2;

// The end of a combine slot, which no shape with this top-k fills. So the forwarder's credit frees it.
__device__ __forceinline__ char* room_of(const WaitKernel& wait, int source, Epoch epoch) {
  const NodeSums& sums = wait.sums;
  const int node = wait.network.forwarding.remote_node(source, wait.window.rank);
  return advance(wait.window.base, wait.window.combine_rows(slot_of(epoch), 0) + sums.rooms +
                                       node * sums.room_rows * sums.row_size.value);
}

__device__ __forceinline__ RowPlace* terms_of(const WaitKernel& wait, int source, uint32_t row) {
  const int node = wait.network.forwarding.remote_node(source, wait.window.rank);
  return wait.sums.terms + (uint64_t{wait.sums.cap} * node + row) * wait.sums.most_terms;
}

// At the end of a dispatch's receive, a forwarder keeps what its bundles say of the sums that it may make.
template <typename Link>
__device__ __forceinline__ void keep_terms(const WaitKernel& wait, Epoch epoch) {
  const Forwarding& forwarding = wait.network.forwarding;
#pragma unroll 1
  for (int node = 0; node < forwarding.remote_nodes; ++node) {
    const int source = forwarding.partner(wait.window.rank, node);
    RemoteRoutes& routes = wait.handle.remote_routes[source];
    if (is_masked(wait.window, kDispatch, source) || routes.first_summed_row == kNotSummed) continue;
    const Bundle bundle = Forwarder<Link>(wait.window, wait.network).landed(source, epoch);
    const uint32_t rows = min(bundle.head().rows, wait.sums.cap);
    if (threadIdx.x == 0)
      routes.node_rows = rows,
      routes.first_node_return_row = bundle.parcel(0).message_header.first_return_row;
    for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x) {
      const RowPlace* const places = bundle.places(bundle.head()) + row * forwarding.node_size;
      RowPlace* const terms = terms_of(wait, source, row);
      uint32_t count = 0;
      for (int on_node = 0; on_node < forwarding.node_size; ++on_node)
        if (places[on_node] != kNoPlace && count < wait.sums.most_terms)
          terms[count++] = bundle.parcel(on_node).message_header.first_summed_row + places[on_node];
      while (count < wait.sums.most_terms) terms[count++] = kNoPlace;
    }
  }
}

// A whole warp calls it, with every neighbour's credit. To decline, it offers a header that no shape has.
__device__ __forceinline__ void post_offer(const WaitKernel& wait, Epoch epoch, Header offer) {
  const Forwarding& forwarding = wait.network.forwarding;
  const PeerLink link = peer_link(wait.window);
  const int first = forwarding.first_of_node(link.rank);
  link.release();
  for (int peer = first + lane_index(); peer < first + forwarding.node_size; peer += kWarpSize)
    if (peer == link.rank || !is_masked(wait.window, kCombine, peer))
      link.signal(peer, &forwarding.mailboxes[link.rank].offers[slot_of(epoch)], header_words(epoch, offer));
}

// One block judges the offers. All ranks of the node come to the same verdict, unless one times out.
template <typename Link>
__device__ __forceinline__ SumVerdict judge_offers(const WaitKernel& wait, Epoch epoch) {
  const Window& window = wait.window;
  PeerWaiter<Link> waiter(wait);
  Header ours, theirs;
  // The blocks that hold the last parts are running, and wait for no peer.
  while (!waiter.read_offer(window.rank, epoch, ours)) __nanosleep(100);
  if (ours.signature == kLostDispatchSignature) return kNoOffer;
  waiter.wait_for_offers(epoch);
  const int peer = threadIdx.x;
  const bool is_neighbour = peer < window.ranks && !window.topology().is_remote[peer];
  const bool is_silent = is_neighbour && is_masked(window, kCombine, peer);
  const bool declines =
      is_neighbour && !is_silent && waiter.read_offer(peer, epoch, theirs) && !agrees<kCombine>(theirs, ours);
  if (__syncthreads_or(declines)) return kSomeDecline;
  return __syncthreads_or(is_silent) ? kSomeAreSilent : kAllOffer;
}

// The whole block calls it. The first judges, and bounds the others' wait.
template <typename Link>
__device__ __forceinline__ SumVerdict wait_for_verdict(const WaitKernel& wait, Epoch epoch) {
  Words<Epoch>* const place = &wait.window.state().sum_verdict;
  if (blockIdx.x == 0) {
    const SumVerdict verdict = judge_offers<Link>(wait, epoch);
    if (threadIdx.x == 0) {
      ptx::fence_between_blocks();
      ptx::store_relaxed(&place->word[0], epoch << kSumVerdictBits | verdict);
    }
    return verdict;
  }
  Epoch judged = 0;
  while (threadIdx.x == 0 &&
         (judged = ptx::acquire_between_blocks(place).word[0]) >> kSumVerdictBits != epoch)
    __nanosleep(100);
  return static_cast<SumVerdict>(block_sum(judged % (1 << kSumVerdictBits)).total);
}

// Before a combine's receive: where each choice's row has come. Thread p says whether peer p's were summed.
__device__ __forceinline__ void list_returned_rows(const WaitKernel& wait, bool has_come_summed) {
  __shared__ bool is_summed[kMaxRanks];
  const NodeSums& sums = wait.sums;
  if (threadIdx.x < wait.window.ranks) is_summed[threadIdx.x] = has_come_summed;
  __syncthreads();
#pragma unroll 4
  for (uint32_t choice = threadIdx.x; choice < sums.choices; choice += blockDim.x) {
    Sent sent = sums.sent[choice];
    const uint32_t row = sums.sum_rows[choice];
    if (sums.experts.contains(sent.expert) && is_summed[sums.experts.rank_of(sent.expert)])
      sent = {row == Sent::kSummed ? -1 : sent.expert, row};
    sums.returned[choice] = sent;
  }
}

}  // namespace ll_ep::internode_ll
