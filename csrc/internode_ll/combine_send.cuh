// Writes each row of the experts' output, or each token's weighted sum of them, to its token's rank, if that
// is on this node.
#pragma once

#include "internode_ll/returning.cuh"

namespace ll_ep::internode_ll {

// `kInPlace` answers a dispatch whose rows were read in their slot, and frees that slot. At a few tokens
// the time goes by instructions, so the usual call with no hook has a kernel that cannot spoil pending sums.
// `kDelivery` is that of this rank's own tokens. Each peer's rows return in the way that they came.
template <typename Encoded, typename Rows, bool kInPlace, bool kMayHaveHook, Delivery kDelivery>
__device__ __forceinline__ void send_combine(const CombineSend& params) {
  __shared__ Send send;
  constexpr bool kFlags = kDelivery != Delivery::kStamps;
  if (follows_the_peer_warps(params.window)) ptx::fetch_parameters(params);
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const Divisor& pieces = params.split.pieces;
  const WarpItems warp_items(params.working_blocks);
  // The first route is loaded before it is known to exist, so that it does not wait for the count.
  const uint32_t first_route = min(pieces.quotient(warp_items.first), shape.max_routes - 1);
  const bool returns_credits = kFlags ? Courier::is_this_block() : blockIdx.x == 0;
  const auto announces = [&] { return returns_credits && warp_index() < peer_warps(window); };

  ptx::wait_for_previous_kernel();
  if (kFlags) Courier::set_out(window);
  Rows rows;
  rows.fetch(params, first_route);
  const uint64_t receipt = ptx::load_between_blocks(params.handle.receipt + threadIdx.y);
  const Epoch dispatch = load_epoch(params.handle.epoch);
  DispatchSlots slots;
  if (kInPlace && announces()) slots.load(window);
  const SendToPeer to = gather_credits<kCombine, kDelivery>(window, send);
  const bool is_whole = shape.is_whole(receipt);
  const int all_items = is_whole ? static_cast<int>(receipt & ~kInCells) * pieces.value : 0;
  const int items = !kFlags || blockIdx.x < params.working_blocks ? all_items : 0;
  bool has_rows = is_whole;
  if (kInPlace && announces()) {
    has_rows &= is_held(slots, dispatch);
    if (has_rows && threadIdx.x == kDispatch)
      send.drained[kDispatch].word[slot_of(dispatch)] = dispatch;  // A credit.
  }
  // A block with nothing to send posts no stamp, since fences slow each other down.
  const auto busy_blocks = [&] { return min(max(all_items - 1, 0) / kRun, params.working_blocks - 1) + 1; };
  const auto stamps = [&] { return kFlags && receipt & kInCells ? 0 : busy_blocks(); };
  const auto header = [&] {
    return Header{shape.combine_signature(has_rows), static_cast<uint32_t>(dispatch), stamps()};
  };
  // Before the barrier, which waits for the courier's fence.
  if (kFlags && announces()) announce<kCombine>(window, to, header());

  typename Rows::Piece piece;
  bool loaded = warp_items.first < items && rows.open(params) &&
                rows.load(params, pieces.remainder(warp_items.first), piece);
  open_send<kCombine, kDelivery>(window);
  if (kMayHaveHook) spoil_pending_sums(params);  // While the first piece is on its way.
  if (blockIdx.x >= busy_blocks() && !(kFlags && returns_credits)) return;
#pragma unroll 1
  for (int item = warp_items.first + warp_items.step;; item += warp_items.step) {
    if (loaded) return_piece<Encoded, Rows, kFlags>(params, send, rows.route(), piece);
    if (item >= items) break;
    rows.fetch(params, pieces.quotient(item));
    loaded = rows.open(params) && rows.load(params, pieces.remainder(item), piece);
  }
  if (announces()) {
    if (!kFlags) announce<kCombine>(window, to_own_peer(window, send), header());
    hand_over<kCombine, kDelivery>(window, send, params.handle, params.epoch);
    if (kInPlace && has_rows && threadIdx.x == 0) release_held_slot(window, dispatch);
  }
  finish_send<kCombine, kDelivery>(window, params.cells, send, stamps());
}

}  // namespace ll_ep::internode_ll
