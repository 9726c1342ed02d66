// Writes each row of the experts' output to its token's rank, at the place of that token and k.
#include "common/row_piece.cuh"
#include "internode_ll/handshake.cuh"

namespace ll_ep::internode_ll {

// A dispatch that timed out can leave routes unwritten. They must not turn into stray writes.
__device__ __forceinline__ bool is_in_bounds(const CombineSend& params, const Route& route) {
  const auto below = [](int value, int limit) {
    return static_cast<unsigned>(value) < static_cast<unsigned>(limit);
  };
  const int64_t row_end =
      (static_cast<uint32_t>(route.combine_row) + int64_t{1}) * params.shape.combine_row_bytes;
  return below(route.local_expert, params.shape.local_experts) &&
         below(route.expert_row, params.shape.expert_rows) && below(route.rank, params.window.ranks) &&
         row_end <= params.window.combine_slot_bytes;
}

__global__ void __launch_bounds__(kMaxThreads, 1) combine_send(const __grid_constant__ CombineSend params) {
  __shared__ Send send;
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const Divisor& pieces = params.split.pieces;
  const Deal deal;
  // A route is loaded before it is known to exist, so that it does not wait for the count.
  const auto load_route = [&](int item) {
    return params.handle.routes[min(pieces.quotient(item), shape.max_routes - 1)];
  };

  ptx::follow_previous_kernel();
  Route next = load_route(deal.first);
  const int routes = *params.handle.route_count;
  const Header header{shape.signature, static_cast<uint32_t>(*params.handle.epoch)};
  open_send<kCombine>(window, send);
  char* const slot = window.combine_slot(send.epoch);

#pragma unroll 1
  for (int item = deal.first; item < min(routes, shape.max_routes) * pieces.value; item += deal.step) {
    const Route route = next;
    next = load_route(item + deal.step);
    if (!is_in_bounds(params, route) || !send.live[route.rank]) continue;
    const char* row =
        params.x + route.local_expert * params.expert_stride + route.expert_row * params.row_stride;
    const RowPiece<uint4> piece(row, params.split, pieces.remainder(item));
    piece.store(on_peer(window, route.rank, slot) + int64_t{route.combine_row} * shape.combine_row_bytes);
  }

  if (blockIdx.x == gridDim.x - 1) {
#pragma unroll 1
    for (int peer = threadIdx.x; peer < window.ranks; peer += blockDim.x)
      if (send.live[peer]) protocol_of(window).post_header(kCombine, peer, send.epoch, header);
    if (threadIdx.x == 0) *params.epoch = send.epoch;
  }
  close_send<kCombine>(window, params.stamps, send);
}

void launch_combine_send(const Launcher& launcher, CombineSend params, int expected_routes) {
  params.split = RowSplit(params.shape.hidden * sizeof(uint16_t) / sizeof(uint4));
  const int blocks = std::min(launcher.max_sms, kStamps);
  const Grid grid =
      Grid::for_items(std::max(expected_routes * params.split.pieces.value, blocks), blocks, kMinCopyWarps);
  params.stamps = StampSplit(grid.blocks);
  launcher.launch(combine_send, grid, params);
}

void preload_combine_send() { preload(combine_send); }

}  // namespace ll_ep::internode_ll
