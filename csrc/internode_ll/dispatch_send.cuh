// Encodes each token once and writes it once to every rank that holds one of its experts.
#pragma once

#include "internode_ll/dispatch_formats.cuh"
#include "internode_ll/kernels.h"
#include "internode_ll/routing.cuh"

namespace ll_ep::internode_ll {

// A block past the token blocks sends none.
template <typename Chunk, Delivery kDelivery>
__device__ __forceinline__ void send_tokens(const DispatchSend& params, Send& send) {
  const Window& window = params.window;
  const Shape& shape = params.shape;
  const WarpItems warp_items(params.token_blocks);
  const bool has_tokens = kDelivery == Delivery::kStamps || blockIdx.x < params.token_blocks;
  const int items = has_tokens ? params.tokens * params.chunks.value : 0;

  Chunk chunk;
  Targets targets;
  const auto prepare = [&](int item) {
    if (item >= items) return;
    const uint32_t token = params.chunks.quotient(item);
    chunk.load(params.x + uint64_t{token} * params.token_stride, params.chunks.remainder(item), shape.hidden);
    const int k = min(lane_index(), shape.topk.value - 1);
    const int expert = params.ids.narrow(params.ids.load(token * shape.topk.value + k));
    targets = Targets(shape.experts.contains(expert) ? shape.experts.rank_of(expert) : -1);
    chunk.encode({shape.format, static_cast<unsigned>(shape.hidden), params.global_scale});
  };

  ptx::wait_for_previous_kernel();
  prepare(warp_items.first);
  if (kDelivery != Delivery::kStamps) Courier::set_out(window);
  gather_credits<kDispatch, kDelivery>(window, send);
  open_send<kDispatch, kDelivery>(window);
  const Lines rows = window.inbox(slot_of(send.epoch), window.rank) + shape.rows_offset;

#pragma unroll 1
  for (int item = warp_items.first; item < items; prepare(item += warp_items.step)) {
    const uint32_t token = params.chunks.quotient(item);
    if constexpr (kDelivery == Delivery::kStamps) {
      char* const row = advance(window.base, rows + token * shape.row_size);
      chunk.aim(row, reinterpret_cast<uint32_t*>(row + shape.scales_offset), shape.hidden);
      targets.for_each(send, [&](PeerOffset target) { chunk.store(target); });
    } else {
      put_part(params, send, targets, chunk, token);
    }
  }
}

// Until its hook has run, a dispatch shows no rows.
__device__ __forceinline__ void clear_pending_counts(const DispatchSend& params) {
  if (blockIdx.x != 0 || !params.pending_counts || !follows_the_peer_warps(params.window)) return;
#pragma unroll 1
  for (uint32_t expert = lane_index(); expert < params.shape.local_experts; expert += kWarpSize)
    params.pending_counts[expert] = 0;
}

// The token blocks come first, and then the one that routes.
template <typename Chunk, bool kWeighted, Delivery kDelivery>
__device__ __forceinline__ void send_dispatch(const DispatchSend& params) {
  __shared__ Send send;
  const Window& window = params.window;
  const int stamps = kDelivery == Delivery::kStamps ? params.token_blocks + 1 : 0;
  if (follows_the_peer_warps(window)) ptx::fetch_parameters(params);
  if (blockIdx.x == params.token_blocks) {
    send_routing<kWeighted, kDelivery>(params, send);
    if constexpr (std::is_same_v<Chunk, QuantisedChunk<Nvfp4>>)
      send_global_scale<kDelivery>(window, params.cells, send, params.global_scale);
  } else {
    send_tokens<Chunk, kDelivery>(params, send);
  }
  finish_send<kDispatch, kDelivery>(window, params.cells, send, stamps);
  if (kDelivery != Delivery::kFlagsInOneKernel) clear_pending_counts(params);
}

}  // namespace ll_ep::internode_ll
