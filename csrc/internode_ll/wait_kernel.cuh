// The kernel that waits ahead of a receive, and ahead of a send that no put precedes.
#pragma once

#include "internode_ll/node_sums.cuh"

namespace ll_ep::internode_ll {

template <typename Link>
__device__ __forceinline__ void wait_for_peers(const WaitKernel& params) {
  PeerWaiter<Link> waiter(params);
  if (params.phase == Phase::kDispatchSend || params.phase == Phase::kCombineSend) {
    const Kind kind = params.phase == Phase::kDispatchSend ? kDispatch : kCombine;
    const Epoch epoch = number_of_send(params.window.state().send_counters[kind]);
    if (threadIdx.x == 0) *params.epoch = epoch;
    return waiter.open_send(epoch);
  }
  if (!waiter.receive(*params.epoch) || !Link::kExists || !params.sums.most_terms) return;
  if (params.phase == Phase::kDispatchReceive) return keep_terms<Link>(params, *params.epoch);
  list_returned_rows(params, waiter.has_come_summed());
}

// A dispatch's receive has further blocks, which only forward. The first bounds their wait, by a mask.
template <typename Link>
__device__ __forceinline__ void wait_and_forward(const WaitKernel& params) {
  ptx::follow_previous_kernel();
  const Forwarder<Link> forwarder(params.window, params.network);
  if (Link::kExists && params.forwards_first) {
    if (blockIdx.x == 0) NodeCredits<Link>(params.window, params.network.forwarding).relay();
    forwarder.forward_a_part();
  }
  if (!Link::kExists || blockIdx.x == 0) return wait_for_peers<Link>(params);
  const Epoch epoch = *params.epoch;
  if (!is_in_its_slot(epoch, params.window.state().send_counters[kDispatch])) return;
  while (forwarder.may_have_parts(epoch)) forwarder.forward_a_part();
}

}  // namespace ll_ep::internode_ll
