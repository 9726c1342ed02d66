// Packs and puts a combine's message for each remote peer. If it may offer a sum within the node, a second
// round does what follows from the verdict.
#pragma once

#include "common/block_sum.cuh"
#include "internode_ll/message_part.cuh"
#include "internode_ll/returning_rows.cuh"

namespace ll_ep::internode_ll {

template <typename Link>
class CombinePutter {
 public:
  __device__ __forceinline__ CombinePutter(const PutCombine& params, Epoch epoch)
      : params_(params),
        wait_(params.wait),
        window_(wait_.window),
        forwarding_(wait_.network.forwarding),
        epoch_(epoch) {}

  __device__ __forceinline__ void run() const {
    const bool could_offer = is_sum_possible();
    if (params_.is_first) wait_until_opened<kCombine>(window_, epoch_);
    const bool offers = could_offer && !has_masks();
    if (!offers && forwarding_.may_sum && blockIdx.x == 0 && warp_index() == 0)
      post_offer(wait_, epoch_, {kLostDispatchSignature});
#pragma unroll 1
    for (SumVerdict verdict = kNoOffer;;) {
      const bool is_first_round = verdict == kNoOffer;
      const int items = verdict == kAllOffer ? forwarding_.remote_nodes * params_.sum_parts
                                             : wait_.network.remote_peers * params_.parts;
      // A block that waits for the verdict must not depend on one that has yet to get an SM.
      const bool claims = could_offer && is_first_round;
#pragma unroll 1
      for (int item = claims ? claim(items) : first_put_item(); item < items;
           item = claims ? claim(items) : item + gridDim.x) {
        put_part(item, offers, verdict);
        if (offers && is_first_round) offer_if_last(items);
      }
      if (!claims || (verdict = wait_for_verdict<Link>(wait_, epoch_)) == kNoOffer) return;
    }
  }

 private:
  using Part = MessagePart<Link, kCombine>;

  __device__ __forceinline__ void put_part(int item, bool offers, SumVerdict verdict) const {
    const bool sums = verdict == kAllOffer, follows_verdict = verdict != kNoOffer;
    const int parts = sums ? params_.sum_parts : params_.parts;
    const int index =
        sums ? forwarding_.remote_index(forwarding_.partner(window_.rank, item / parts), window_.rank)
             : Part::remote_index_of(wait_, item / parts);
    Part message(wait_, epoch_, index, item % parts, parts);
    const bool wants_sum = (offers || follows_verdict) && wants_a_sum(message.peer);
    if (follows_verdict && !wants_sum) return;
    // A neighbour may have summed despite a silence, and rows that nobody awaits could land on later ones.
    const Returning what = sums                            ? Returning::kNodeSums
                           : verdict == kSomeAreSilent     ? Returning::kNone
                           : wants_sum && !follows_verdict ? Returning::kOwnToRoom
                                                           : Returning::kOwn;
    const ReturningRows rows(params_, epoch_, message.peer, what);
    const auto pack = [&](const Stretch& stretch) { rows.pack(stretch); };
    if (what == Returning::kOwnToRoom) {
      pack(Stretch::part_of(rows.size, message.part, parts, advance(room_for(message.peer), rows.offset())));
    } else if (message.take_share(rows.size) && !is_masked(window_, kCombine, message.peer)) {
      message.put(pack, window_.combine_rows(slot_of(epoch_), window_.rank) + rows.offset(),
                  rows.message_header());
    }
  }

  __device__ __forceinline__ bool wants_a_sum(int peer) const {
    return wait_.handle.remote_routes[peer].first_summed_row != kNotSummed;
  }

  // The whole block calls these four.
  __device__ __forceinline__ bool is_sum_possible() const {
    if (!params_.offers_sum || !params_.shape.is_whole(*wait_.handle.receipt)) return false;
    const int peer = threadIdx.x;
    const bool wants = peer < window_.ranks && window_.topology().is_remote[peer] && wants_a_sum(peer);
    const RemoteRoutes routes = wants ? wait_.handle.remote_routes[peer] : RemoteRoutes{};
    const bool overflows = uint64_t{routes.first_summed_row} + routes.count > wait_.sums.room_rows;
    return __syncthreads_or(wants) && !__syncthreads_or(overflows);
  }

  __device__ __forceinline__ bool has_masks() const {
    return __syncthreads_or(threadIdx.x < window_.ranks && is_masked(window_, kCombine, threadIdx.x));
  }

  // Each block ends on a claim past the items, and the last of those leaves the counter at zero.
  __device__ __forceinline__ int claim(int items) const {
    const int item = threadIdx.x == 0 ? atomicAdd(&window_.state().claimed_offer_parts, 1) : 0;
    if (item == items + gridDim.x - 1 && threadIdx.x == 0)
      ptx::store_relaxed(&window_.state().claimed_offer_parts, 0u);
    return block_sum(item).total;
  }

  __device__ __forceinline__ void offer_if_last(int items) const {
    __syncthreads();
    if (warp_index() == 0 && is_last_part(&window_.state().offered_parts, items))
      post_offer(wait_, epoch_, {params_.shape.signature, static_cast<uint32_t>(*wait_.handle.epoch)});
  }

  __device__ __forceinline__ char* room_for(int source) const {
    return peer_link(window_).on(forwarding_.forwarder(source, window_.rank), room_of(wait_, source, epoch_));
  }

  const PutCombine& params_;
  const WaitKernel& wait_;
  const Window& window_;
  const Forwarding& forwarding_;
  const Epoch epoch_;
};

template <typename Link>
__device__ __forceinline__ void put_combine(const PutCombine& params) {
  if (!params.is_first) ptx::follow_previous_kernel();
  CombinePutter<Link>(params, params.is_first ? start_put<Link, kCombine>(params.wait) : *params.wait.epoch)
      .run();
}

}  // namespace ll_ep::internode_ll
