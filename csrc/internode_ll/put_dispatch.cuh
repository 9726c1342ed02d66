// Routes, packs and puts a dispatch's message for each remote peer. It comes before the send, so that the
// slower link starts first.
#pragma once

#include "internode_ll/message_part.cuh"
#include "internode_ll/message_routing.cuh"
#include "internode_ll/outgoing_rows.cuh"
#include "internode_ll/peer_waiter.cuh"

namespace ll_ep::internode_ll {

template <typename Link>
__device__ __forceinline__ void put_dispatch(const PutDispatch& params) {
  using Part = MessagePart<Link, kDispatch>;
  const Window& window = params.wait.window;
  const Epoch epoch = start_put<Link, kDispatch>(params.wait);
#pragma unroll 1
  for (int item = first_put_item(); item < params.wait.network.remote_peers * params.parts;
       item += gridDim.x) {
    Part message(params.wait, epoch, Part::remote_index_of(params.wait, item / params.parts),
                 item % params.parts, params.parts);
    const WantedTokens wanted(params.tokens, [&](int token) {
      return answered_choices(params, token, choices_on(params, token, message.peer, 1));
    });
    const MessageSizes sizes(params.shape, wanted.rows, wanted.choices);
    if (!message.take_share(sizes.whole, sizes.routing)) continue;
    char* const routing = outbox_of(params, message.remote_index);
    uint32_t first_return_row = 0;
    if (message.part == 0 && wanted.rows && RoutingWarps::include_this_one()) {
      first_return_row = first_return_row_after(params, choices_below(params, message.peer));
      MessageRouting(params, message.peer, first_return_row, routing).write([](int, unsigned, uint32_t) {});
    }
    wait_until_opened<kDispatch>(window, epoch);
    if (is_masked(window, kDispatch, message.peer)) continue;
    const auto pack = [&](const Stretch& stretch) {
      stretch.copy_front(routing, sizes.routing);
      OutgoingRows(params, wanted, sizes.routing).pack(stretch);
    };
    message.put(pack, window.inbox(slot_of(epoch), window.rank),
                message_header_of(params, epoch, sizes.entries, first_return_row));
  }
}

}  // namespace ll_ep::internode_ll
